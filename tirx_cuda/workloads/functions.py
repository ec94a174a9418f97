"""Loads and calls other people's Python: a problem's reference, and a solution."""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tirx_cuda.errors import ArchError, BuildError, Error, OperandError, RegistrationError, TraceError
from tirx_cuda.estimation.stand_ins import zeros
from tirx_cuda.runtime.custom_op import LaunchMode
from tirx_cuda.runtime.kernel import Kernel
from tirx_cuda.tools import user_files
from tirx_cuda.workloads import matching, snapshot
from tirx_cuda.workloads.definition import Definition
from tirx_cuda.workloads.inputs import EntryPoint, Values
from tirx_cuda.workloads.problem import Case
from tirx_cuda.workloads.solution import Solution
from tirx_cuda.workloads.trace import Failure, Status

_PACKAGE = "solution"
_COMPILE_ERRORS = (ArchError, BuildError, OperandError, RegistrationError, TraceError)

Outputs = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Function:
    """An implementation of a definition."""

    call: Callable[..., Any]
    definition: Definition
    file: Path  # to name a line of, when it raises
    blame: Status = Status.RUNTIME_ERROR
    takes_outputs: bool = False  # after its inputs, in place of returning them

    def __call__(self, inputs: Values, destinations: Outputs | None = None) -> Outputs:
        with blaming(self.blame, self.file):
            result = self.call(*inputs.values(), *(destinations or {}).values())
        return destinations or self.named(result)

    def named(self, result: Any) -> Outputs:
        declared = self.definition.outputs
        if isinstance(result, Mapping):
            result = [result[name] for name in declared if name in result]
        values = result if isinstance(result, tuple | list) else [] if result is None else [result]
        if len(values) != len(declared):
            status = Status.INCORRECT_SHAPE if self.blame == Status.RUNTIME_ERROR else self.blame
            wanted = f"{len(declared)} ({', '.join(declared)})"
            raise Failure(status, f"{self.file} returned {len(values)} outputs, not {wanted}")
        return {name: self._tensor(name, value) for name, value in zip(declared, values, strict=True)}

    def _tensor(self, name: str, value: Any) -> torch.Tensor:
        if isinstance(value, np.ndarray | np.generic):
            return torch.tensor(value)
        if isinstance(value, int | float):
            declared = self.definition.outputs[name]
            is_of_its_kind = isinstance(value, float) == declared.is_float  # if not, its dtype is refused
            return torch.tensor(value, dtype=getattr(torch, declared.dtype) if is_of_its_kind else None)
        if type(value) not in (torch.Tensor, torch.nn.Parameter):  # a subclass could put off its work
            raise Failure(
                self.blame, f"{self.file} returned a {type(value).__name__} as {name}, not a tensor"
            )
        return torch.Tensor.detach(value)


def load_reference(definition: Definition, folder: Path) -> tuple[Function, EntryPoint | None]:
    """From a real file, since TVMScript and Triton read their functions' source."""
    path = folder / "reference.py"
    path.write_text(definition.reference, "utf-8")
    with blaming(Status.INVALID_REFERENCE, path):
        names = user_files.load(path)

    def entry_point(values: dict[str, Any], device: torch.device) -> Any:
        with blaming(Status.INVALID_REFERENCE, path):
            return names[definition.custom_inputs_entrypoint or ""](values, device)

    run = _in_order(names["run"], list(definition.inputs))
    function = Function(run, definition, path, Status.INVALID_REFERENCE)
    return function, entry_point if definition.custom_inputs_entrypoint else None


def load_solution(definition: Definition, solution: Solution, origin: Path | None, folder: Path) -> Function:
    """A Python file's snapshot runs in that file's place, if this machine has it. All else is written out."""
    if origin and origin.suffix.lower() == ".py" and origin.is_file():
        path = origin
        with blaming(Status.COMPILE_ERROR, path):
            names = snapshot.run(solution, path)
    else:
        root = folder / _PACKAGE
        for source in solution.sources:
            (root / source.path).parent.mkdir(parents=True, exist_ok=True)
            (root / source.path).write_text(source.content, "utf-8")
        path = root / solution.spec.file
        sys.path[:0] = map(str, (folder, path.parent, root))  # for relative imports, and for plain ones
        with blaming(Status.COMPILE_ERROR, path):
            names = vars(importlib.import_module(".".join(path.relative_to(folder).with_suffix("").parts)))
    function = names.get(solution.spec.function)
    if not callable(function):
        raise Failure(Status.COMPILE_ERROR, f"{path} must define a function `{solution.spec.function}`")
    takes_outputs = solution.spec.destination_passing_style
    if takes_outputs is None:
        takes_outputs = isinstance(function, Kernel) or len(_parameters(function)) > len(definition.inputs)
    arguments = [*definition.inputs, *(definition.outputs if takes_outputs else ())]
    return Function(_in_order(function, arguments), definition, path, takes_outputs=takes_outputs)


def of_match(case: Case, match: matching.Match, arch: str) -> Function:
    def call(*values: Any) -> Any:
        return matching.call(match.solve, case, dict(zip(case.definition.inputs, values, strict=True)), arch)

    return Function(call, case.definition, Path(inspect.getfile(match.solve)))


def kernels_of(function: Function, examples: Values) -> list[Kernel]:
    """Builds those that it launches, and runs none. Its meta tensors become zeros that take no memory."""

    def blank(x: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, dtype=x.dtype).set_(zeros(x.nbytes), 0, x.shape, x.stride())

    values = {name: blank(x) if torch.is_tensor(x) else x for name, x in examples.items()}
    with (building := _Building()):
        replace(function, blame=Status.COMPILE_ERROR)(values)
    return building.kernels


class _Building(LaunchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kernels: list[Kernel] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})

    def launch(self, kernel: Kernel, args: Sequence[Any]) -> None:
        self.kernels.append(kernel)


@contextmanager
def blaming(status: Status, file: Path) -> Iterator[None]:
    try:
        with user_files.running(file):
            yield
    except Failure:
        raise
    except Error as error:
        is_ours = status == Status.RUNTIME_ERROR and isinstance(error, _COMPILE_ERRORS)
        raise Failure(Status.COMPILE_ERROR if is_ours else status, str(error)) from error


def _parameters(function: Callable[..., Any], with_defaults: bool = False) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in
        return []
    positional = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return [p.name for p in positional if with_defaults or p.default is p.empty]


def _in_order(function: Callable[..., Any], names: Sequence[str]) -> Callable[..., Any]:
    """Arguments go by position, unless the function has the same names in another order."""
    own = _parameters(function, with_defaults=True)[: len(names)]
    if own == list(names) or set(own) != set(names):
        return function
    return lambda *values: function(*(values[names.index(name)] for name in own))
