"""An op is declared once. Its public function, its torch op and its benchmark derive from that."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, ParamSpec, TypeVar, get_args

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from tirx_cuda import _plugin
from tirx_cuda.errors import LaunchError, TraceError
from tirx_cuda.graph.node import Node
from tirx_cuda.kernels import calls, checks, derivatives, launches, shortcuts
from tirx_cuda.kernels.launches import Launches
from tirx_cuda.runtime import gradients
from tirx_cuda.runtime.custom_op import count_modes, is_tracing

P = ParamSpec("P")
F = TypeVar("F")
Shape = tuple[int, ...]
Result = Callable[..., Any]
Family = Callable[..., Hashable]
Causal = Literal[False, True, "bottom_right"]
Mod = Callable[..., Any] | None  # a user's function of one score

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (torch.float32, *HALVES)

_TORCH_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float | Tensor | None: "Tensor?",  # a number becomes a tensor
    float: "float",
    float | None: "float?",
    int: "int",
    int | None: "int?",
    bool: "bool",
    Causal: "int",  # its place among the choices
    str: "str",
    str | None: "str?",
    torch.dtype | None: "ScalarType?",
}
SEVERAL = "_results"  # ends the name of a torch op that gives a list
_MOST_SHORTCUTS = 8  # in one family


@dataclass(frozen=True)
class Benchmark:
    """How `tirx-cuda bench` and the GPU check try an op, and what they hold it to."""

    reference: Callable[..., Tensor]  # a plain function that names only `torch`, `F` and `Tensor`
    # As plain, from `draw`, which gives a random tensor of a shape, and the sizes that `axes` names.
    inputs: Callable[..., list[Tensor]]
    axes: tuple[str, ...] = ("rows", "width")
    on_gpu: Shape = (16384, 4096)  # well past the size of L2
    in_emulator: Shape = (256, 4096)
    flops: Callable[..., int] = lambda *sizes: 0  # on tensor cores
    terms: Callable[..., int] = lambda *sizes: 0  # that are added one after another
    error_floor: float = 1e-3  # see `bench.error_of`
    roundings: int = 1  # to the inputs' type, on the way to a result
    peer: str = "ATen"  # what `reference` runs on a GPU
    dtypes: tuple[torch.dtype, ...] = FLOATS
    oldest: str = "sm_75"
    exact: Callable[..., Tensor] | None = None  # for float64, where `reference` will not do

    def blanks(self, dtype: torch.dtype, *sizes: int) -> list[Tensor]:
        """Its inputs as meta tensors, except those that steer its kernels."""
        return self.inputs(lambda *shape: torch.empty(shape, dtype=dtype, device="meta"), *sizes)


def _like_first(x: Any, *_: Any) -> tuple[Any, torch.dtype]:
    return x.shape, x.dtype


class Op:
    """`launches` takes the op's arguments, with a tensor first and `arch` and `out` as the last keywords."""

    def __init__(
        self,
        launches: Callable[..., Launches],
        result: Result,
        graph: Callable[..., Node] | None,
        family: Family,
        several: bool | str,
    ) -> None:
        self.name, self.launches = launches.__name__.strip("_"), launches
        self.result, self.graph, self._family = result, graph, family
        self._several = several
        signature = inspect.signature(launches, eval_str=True)
        named = [p for p in signature.parameters.values() if p.name != "captured"]
        signature = signature.replace(parameters=named)
        self._names = list(signature.parameters)
        self._mods = [n for n, p in enumerate(named) if p.annotation == Mod]
        # Those that its torch op takes. It cannot be traced with any other but `out`.
        self.parameters = [
            p for p in signature.parameters.values() if p.annotation in _TORCH_TYPES and p.name != "out"
        ]
        self._types = {p.name: _TORCH_TYPES[p.annotation] for p in self.parameters}
        self._choices = [p.name for p in self.parameters if p.annotation == Causal]
        self.function = self._function(signature)
        self._define()
        gradients.derivatives[self.name] = derivatives.of(self.name, [*signature.parameters.values()][:-1])

    def _function(self, signature: inspect.Signature) -> Callable[..., Tensor]:
        """With the op's own signature, since `*args` would cost a tenth of a warm call."""
        parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        head, names, first = (
            f"def {self.name}{inspect.Signature(parameters)}:",
            ", ".join(self._names),
            self._names[0],
        )
        scope = {"op": self, "Tensor": Tensor, "count_modes": count_modes, "remembered": launches.remembered}
        scope["family"] = self._family
        source = f"""{head}
            if type({first}) is Tensor and not count_modes():
                if (latest := remembered.get(op)) and (result := latest({names})) is not None:
                    return result
                try:
                    shortcuts = remembered.get((op, family({names})), ())
                except (ArithmeticError, AttributeError, LookupError):  # arguments that the op will refuse
                    shortcuts = ()
                for shortcut in shortcuts:
                    if shortcut is not latest and (result := shortcut({names})) is not None:
                        remembered[op] = shortcut
                        return result
            return op.call({names})"""
        function = shortcuts.defined(self.name, source, scope)
        function.__doc__, function.__module__ = self.launches.__doc__, self.launches.__module__
        function.__annotations__ = self.launches.__annotations__ | {"return": Tensor}
        traced_as(function)(shortcuts.defined(self.name, f"{head} return op.traced({names})", dict(scope)))
        return function

    def call(self, *values: Any) -> Any:
        if is_tracing():
            return self.traced(*values)
        if any(values[n] is not None for n in self._mods):
            return self._call_with_mods(list(values))
        results, recording, varying = calls.run(self._plan, values, values[-1])
        if recording and recording.is_direct and type(values[0]) is Tensor and not count_modes():
            older = launches.remembered.get(key := (self, self._family(*values)), ())
            if len(older) < _MOST_SHORTCUTS:
                launches.remember(key, (shortcuts.shortcut(self.name, recording, values, varying), *older))
        return shortcuts.finished(self.name, results, values)

    def _call_with_mods(self, values: list[Any]) -> Any:
        """`launches` gets each as a `Loop`, and their own tensors and numbers as `captured`."""
        captured = []
        for place in self._mods:
            with checks.naming(self.name):
                values[place], args = _plugin.trace_mod(self._names[place], values[place])
            captured += args
        results, *_ = calls.run(self._plan, (*values, *captured), values[-1])
        return shortcuts.finished(f"{self.name} with a function", results, values)

    def _plan(self, *values: Any) -> Launches:
        captured = {"captured": values[len(self._names) :]} if self._mods else {}
        with checks.naming(self.name):
            return self.launches(**dict(zip(self._names, values, strict=False)), **captured)

    def traced(self, *values: Any) -> Any:
        """A call of its torch op, which Dynamo and other tracers can follow."""
        args, out = [], values[-1]
        for name, value in zip(self._names[:-1], values[:-1], strict=True):
            kind = self._types.get(name)
            if kind is None and value is not None:
                refuse_keyword(name)
            if kind == "Tensor?" and value is not None and not torch.is_tensor(value):
                value = values[0].new_full((), value, dtype=torch.float32)
            if name in self._choices:
                value = causal_of(value)
                value = 2 if isinstance(value, str) else int(value)
            if kind is not None:
                args.append(bool(value) if kind == "bool" and isinstance(value, int) else value)
        is_several = (
            self._several if isinstance(self._several, bool) else values[self._names.index(self._several)]
        )
        found = getattr(torch.ops.tirx_cuda, self.name + SEVERAL * bool(is_several))(*args)
        first, *more = found if is_several else [found]
        first = first if out is None else checks.output(out, first.shape, first.dtype).copy_(first)
        return (first, *more) if more else first

    def arguments(self, given: tuple[Any, ...]) -> dict[str, Any]:
        """By name, from those of its torch op, which leaves out trailing defaults."""
        found = {p.name: given[n] if n < len(given) else p.default for n, p in enumerate(self.parameters)}
        return found | {name: get_args(Causal)[found[name]] for name in self._choices}

    def _define(self) -> None:
        def fake(*args: Any) -> Any:
            with checks.naming(self.name):
                types = self.result(*self.arguments(args).values())
            made = [args[0].new_empty(shape, dtype=dtype) for shape, dtype in as_list(types)]
            return made if isinstance(types, list) else made[0]

        def real(*args: Any) -> Any:
            found = self.function(**self.arguments(args))
            return list(found) if isinstance(found, tuple) else found

        parts = (
            f"{self._types[p.name]} {p.name}"
            + f"={0 if p.name in self._choices else p.default!r}" * (p.default is not p.empty)
            for p in self.parameters
        )
        taken = ", ".join(parts)
        if self._several is not True:
            gradients.define(
                f"{self.name}({taken}) -> Tensor",
                real,
                fake,
                derivatives.of(self.name, self.parameters, self.arguments),
            )
        if self._several:
            gradients.define(f"{self.name}{SEVERAL}({taken}) -> Tensor[]", real, fake)


def causal_of(given: Any) -> Any:
    if isinstance(given, int | np.bool_) or (isinstance(given, str) and given == "bottom_right"):
        return given if isinstance(given, str) else bool(given)
    found = repr(given) if isinstance(given, str) else f"a {type(given).__name__}"  # torch's fourth is a mask
    raise LaunchError(f"causal must be True, False or 'bottom_right', not {found}; a mask is mask=")


def as_list(types: Any) -> list[tuple[Any, torch.dtype]]:
    """What an op's `result` gives."""
    return types if isinstance(types, list) else [types]


OPS: dict[str, Op] = {}
BENCHMARKS: dict[str, Benchmark] = {}  # of those that have one


def library_op(
    benchmark: Benchmark | None,
    result: Result = _like_first,
    graph: Callable[..., Node] | None = None,
    family: Family = lambda first, *_: first.shape,
    several: bool | str = False,
) -> Callable[[Callable[P, Launches]], Callable[P, Any]]:
    """Decorate a function from an op's arguments to its launches, which must not read a tensor's values.

    result: from the arguments of its torch op to the result's shape and dtype. The default is the first's.
    graph: the op in a graph's nodes, from the same arguments but `arch`, so that compiled code can fuse it.
    family: from its arguments to a key that few kinds of call share, and all that `Launches.vary` joins.
    several: whether it has several results, or the parameter that says so. `result` then gives a list.
    """

    def declare(function: Callable[P, Launches]) -> Callable[P, Tensor]:
        op = Op(function, result, graph, family, several)
        OPS[op.name] = op
        BENCHMARKS.update({op.name: benchmark} if benchmark else {})
        return op.function

    return declare


def traced_as(function: Callable[..., Any]) -> Callable[[F], F]:
    """Dynamo follows the twin, and never looks inside the function, whose own calls so pay nothing."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))

    def register(twin: F) -> F:
        function._torchdynamo_inline = twin  # type: ignore[attr-defined]
        return twin

    return register


def refuse_keyword(keyword: str) -> NoReturn:
    """For an argument that a torch op cannot take."""
    refuse_tracing(f"cannot trace a kernel of the library with {keyword}=; leave that out")


def refuse_tracing(message: str) -> NoReturn:
    """`torch.compile` ends its graph here, and calls the function itself. Other tracers raise the message."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=message)
    raise TraceError(message)
