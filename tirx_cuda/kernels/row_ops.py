"""An op that is tensor code along rows. Its kernel is the one that the graph compiler makes of that code."""

import inspect
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from tvm import tirx

from tirx_cuda.arch import CHUNK
from tirx_cuda.codegen.loops import fused
from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.graph import build
from tirx_cuda.graph.graph import reachable
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS
from tirx_cuda.kernels import checks
from tirx_cuda.kernels.launches import Launches
from tirx_cuda.kernels.op import FLOATS
from tirx_cuda.plan.describe import Task
from tirx_cuda.plan.index import Index
from tirx_cuda.plan.loop import COLUMN, ROW, Access, Buffer
from tirx_cuda.plan.lowering import LARGE, lower

_SOME_ROWS = 2  # a loop serves any number


class _Operand(NamedTuple):
    dtype: str
    is_aligned: bool
    stride: int | None  # between rows, if they are not dense
    is_row: bool  # one for all rows
    is_written: bool


@dataclass(frozen=True)
class _Spec:
    name: str
    graph: Callable[..., Node] = field(repr=False)
    operands: tuple[_Operand, ...]  # the result's is the last
    numbers: int
    width: int  # 1 for elementwise work on dense tensors
    is_large: bool


def row_op(spec: _Spec) -> tirx.PrimFunc:
    """It takes the tensors, the numbers, and how many rows and columns its loop has."""
    inputs, shape = spec.operands[:-1], (_SOME_ROWS, spec.width)
    tensors = [build.source(shape[x.is_row :], x.dtype, is_aligned=x.is_aligned) for x in inputs]
    scalars = [build.scalar(None, "float32") for _ in range(spec.numbers)]
    result = spec.graph(*tensors, *scalars)
    ops = [node for node in reachable([result]) if OPS[node.op].kind != "leaf"]
    call = lower(Task.of(ops, [result], {}), [*tensors, result], scalars)

    # With no reduction it goes over all the elements, so that a few long rows still fill the GPU.
    has_columns = bool(call.loop.reductions)
    row, column = map(Index.variable, (ROW, COLUMN))
    row, column = (row, column) if has_columns else row.digits((0, spec.width))

    def moved(access: Access) -> Access:
        operand = spec.operands[access.buffer]
        stride = 0 if operand.is_row else spec.width if operand.stride is None else operand.stride
        return Access(access.buffer, row * stride + column)

    loop = replace(
        call.loop,
        buffers=tuple(Buffer(x.dtype, x.is_aligned, x.is_written) for x in spec.operands),
        steps=tuple(s._replace(attr=moved(s.attr)) if s.op == "load" else s for s in call.loop.steps),
        stores=tuple(s._replace(access=moved(s.access)) for s in call.loop.stores),
        lanes=COLUMN if has_columns else ROW,
        width=spec.width if has_columns else None,
        is_large=spec.is_large,
    )
    return fused(loop, spec.name)


class RowOp:
    """`graph` takes `tensors` that are like its result; then `rows`, each one row for all; then numbers."""

    def __init__(
        self, graph: Callable[..., Node], tensors: int = 1, rows: int = 0, reduces: bool = True
    ) -> None:
        self.graph, self._names = graph, list(inspect.signature(graph).parameters)
        self._tensors, self._inputs, self._reduces = tensors, tensors + rows, reduces

    def result(self, *args: Any) -> tuple[Any, torch.dtype]:
        """It checks the arguments' shapes and types."""
        first = args[0]
        checks.dtype_among(self._names[0], first, FLOATS)
        if self._reduces and first.ndim == 0:
            raise LaunchError(f"{self._names[0]} must have at least one dimension")
        for n, (name, value) in enumerate(zip(self._names, args, strict=False)):
            if n < self._inputs:
                checks.dtype_among(name, value, [first.dtype] if n < self._tensors else FLOATS)
                checks.shape_is(name, value, first.shape if n < self._tensors else first.shape[-1:])
            elif not isinstance(value, numbers.Real | torch.SymFloat):
                raise LaunchError(f"{name} must be a number, not {value!r}")
        return first.shape, first.dtype

    def launches(self, *args: Any, arch: str | None, out: Any) -> Launches:
        tensors, scalars, first = args[: self._inputs], args[self._inputs :], args[0]
        call = Launches(dict(zip(self._names, tensors, strict=False)), out, arch)
        result = call.output(*self.result(*args))
        if not first.numel():
            return call

        is_flat = not self._reduces and all(x.is_contiguous() for x in (*tensors, result))
        if (width := 1 if is_flat else first.shape[-1]) > checks.MAX_EXTENT:
            raise LaunchError(f"a row has at most {checks.MAX_EXTENT} elements, not {width}")
        inputs = [_matrix(call, x, width) for x in tensors]
        target = _matrix(probe := call.afresh(), result, width)
        is_spoiling = any(checks.clobbers(target, x, n < self._tensors) for n, x in enumerate(inputs))
        with call.writing(result, not (probe.steps or is_spoiling)) as written:
            matrices = [*inputs, _matrix(call, written, width)]
            operands = tuple(
                _Operand(
                    name_of(x.dtype),
                    x.data_ptr() % CHUNK == 0,
                    None if x.is_contiguous() else x.stride(0),
                    self._tensors <= n < self._inputs,
                    x.data_ptr() == written.data_ptr(),
                )
                for n, x in enumerate(matrices)
            )
            is_large = max(first.numel(), *(checks.span(x) // x.itemsize for x in matrices)) >= LARGE
            spec = _Spec(self.graph.__name__.strip("_"), self.graph, operands, len(scalars), width, is_large)
            columns = width if self._reduces else 1
            call.launch(row_op, spec, *matrices, *map(float, scalars), first.numel() // columns, columns)
        return call


def _matrix(call: Launches, tensor: torch.Tensor, width: int) -> torch.Tensor:
    """With contiguous rows. A kernel takes only the address, so a contiguous tensor serves as it is."""
    if tensor.is_contiguous():
        return tensor
    matrix = call.reshaped(tensor, math.prod(tensor.shape) // width, width)
    return matrix if width == 1 or matrix.stride(1) == 1 else call.copied(matrix)


def widened(x: Node) -> Node:
    return build.cast(x, "float32")


def along_rows(op: str, x: Node) -> Node:
    """A reduction that keeps its axis."""
    return build.reshape(build.make(op, x), (*x.shape[:-1], 1))
