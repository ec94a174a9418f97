"""An op is declared once. Its public function, its torch op and its benchmark derive from that."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from tirx_cuda.errors import TraceError
from tirx_cuda.graph.node import Node
from tirx_cuda.kernels import calls, checks, launches
from tirx_cuda.kernels.launches import Launches
from tirx_cuda.runtime import gradients
from tirx_cuda.runtime.custom_op import count_modes, is_tracing

P = ParamSpec("P")
F = TypeVar("F")
Shape = tuple[int, ...]
Result = Callable[..., tuple[Any, torch.dtype]]

FLOATS = (torch.float32, torch.float16, torch.bfloat16)

_TORCH_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float | Tensor | None: "Tensor?",  # a number becomes a tensor
    float: "float",
    float | None: "float?",
    int: "int",
    int | None: "int?",
    bool: "bool",
    str | None: "str?",
    torch.dtype | None: "ScalarType?",
}
_MOST_SHORTCUTS = 8  # for one shape of an op's first tensor


@dataclass(frozen=True)
class Benchmark:
    """How `tirx-cuda bench` and the GPU check try an op, and what they hold it to."""

    reference: Callable[..., Tensor]  # a plain function that names only `torch`, `F` and `Tensor`
    input_shapes: Callable[..., list[Shape]]  # from the sizes that `axes` names
    axes: tuple[str, ...] = ("rows", "width")
    on_gpu: Shape = (16384, 4096)  # well past the size of L2
    in_emulator: Shape = (256, 4096)
    flops: Callable[..., int] = lambda *sizes: 0  # on tensor cores
    terms: Callable[..., int] = lambda *sizes: 0  # that are added one after another
    error_floor: float = 1e-3  # see `bench.error_of`
    peer: str = "ATen"  # what `reference` runs on a GPU
    dtypes: tuple[torch.dtype, ...] = FLOATS
    oldest: str = "sm_75"
    exact: Callable[..., Tensor] | None = None  # for float64, where `reference` will not do


def _like_first(x: Any, *_: Any) -> tuple[Any, torch.dtype]:
    return x.shape, x.dtype


class Op:
    """`launches` takes the op's arguments, with a tensor first and `arch` and `out` as the last keywords."""

    def __init__(
        self,
        launches: Callable[..., Launches],
        benchmark: Benchmark,
        result: Result,
        graph: Callable[..., Node] | None,
    ) -> None:
        self.name, self.launches = launches.__name__.strip("_"), launches
        self.benchmark, self.result, self.graph = benchmark, result, graph
        signature = inspect.signature(launches, eval_str=True)
        self._names = list(signature.parameters)
        # Those that its torch op takes. It cannot be traced with any other but `out`.
        self.parameters = [
            p for p in signature.parameters.values() if p.annotation in _TORCH_TYPES and p.name != "out"
        ]
        self._types = {p.name: _TORCH_TYPES[p.annotation] for p in self.parameters}
        self.function = self._function(signature)
        self._define()

    def _function(self, signature: inspect.Signature) -> Callable[..., Tensor]:
        """With the op's own signature, since `*args` would cost a tenth of a warm call."""
        parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        head, names, first = (
            f"def {self.name}{inspect.Signature(parameters)}:",
            ", ".join(self._names),
            self._names[0],
        )
        scope = {"op": self, "Tensor": Tensor, "count_modes": count_modes, "remembered": launches.remembered}
        source = f"""{head}
            if type({first}) is Tensor and not count_modes():
                if (latest := remembered.get(op)) and (result := latest({names})) is not None:
                    return result
                for shortcut in remembered.get((op, {first}.shape), ()):
                    if shortcut is not latest and (result := shortcut({names})) is not None:
                        remembered[op] = shortcut
                        return result
            return op.call({names})"""
        function = calls.defined(self.name, source, scope)
        function.__doc__, function.__module__ = self.launches.__doc__, self.launches.__module__
        function.__annotations__ = self.launches.__annotations__ | {"return": Tensor}
        traced_as(function)(calls.defined(self.name, f"{head} return op.traced({names})", dict(scope)))
        return function

    def call(self, *values: Any) -> Tensor:
        if is_tracing():
            return self.traced(*values)
        result, recording = calls.run(self._plan, values, values[-1])
        if recording and recording.is_direct and type(values[0]) is Tensor and not count_modes():
            older = launches.remembered.get(key := (self, values[0].shape), ())
            if len(older) < _MOST_SHORTCUTS:
                launches.remember(key, (calls.shortcut(self.name, recording, values), *older))
        return gradients.finished(self.name, result, values[-1], values[:-1])

    def _plan(self, *values: Any) -> Launches:
        with checks.naming(self.name):
            return self.launches(**dict(zip(self._names, values, strict=True)))

    def traced(self, *values: Any) -> Tensor:
        """A call of its torch op, which Dynamo and other tracers can follow."""
        args, out = [], values[-1]
        for name, value in zip(self._names[:-1], values[:-1], strict=True):
            kind = self._types.get(name)
            if kind is None and value is not None:
                refuse_keyword(name)
            if kind == "Tensor?" and value is not None and not torch.is_tensor(value):
                value = values[0].new_full((), value, dtype=torch.float32)
            if kind is not None:
                args.append(bool(value) if kind == "bool" and isinstance(value, int) else value)
        result: Tensor = getattr(torch.ops.tirx_cuda, self.name)(*args)
        return result if out is None else checks.output(out, result.shape, result.dtype).copy_(result)

    def arguments(self, given: tuple[Any, ...]) -> dict[str, Any]:
        """By name, from those of its torch op, which leaves out trailing defaults."""
        return {p.name: given[n] if n < len(given) else p.default for n, p in enumerate(self.parameters)}

    def _define(self) -> None:
        def fake(*args: Any) -> Tensor:
            with checks.naming(self.name):
                shape, dtype = self.result(*self.arguments(args).values())
            return args[0].new_empty(shape, dtype=dtype)  # type: ignore[no-any-return]

        parts = (
            f"{self._types[p.name]} {p.name}" + f"={p.default!r}" * (p.default is not p.empty)
            for p in self.parameters
        )
        schema = f"{self.name}({', '.join(parts)}) -> Tensor"
        gradients.define(schema, lambda *args: self.function(**self.arguments(args)), fake)


OPS: dict[str, Op] = {}


def library_op(
    benchmark: Benchmark, result: Result = _like_first, graph: Callable[..., Node] | None = None
) -> Callable[[Callable[P, Launches]], Callable[P, Tensor]]:
    """Decorate a function from an op's arguments to its launches, which must not read a tensor's values.

    result: from the arguments of its torch op to the result's shape and dtype. The default is the first's.
    graph: the op in a graph's nodes, from the same arguments but `arch`, so that compiled code can fuse it.
    """

    def declare(function: Callable[P, Launches]) -> Callable[P, Tensor]:
        op = Op(function, benchmark, result, graph)
        OPS[op.name] = op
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
