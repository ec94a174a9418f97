"""Arithmetic over `Values`, on the row template or the elementwise one."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.graph.elements import itemsize
from tirx_cuda.intrinsics.arithmetic import max_nan
from tirx_cuda.kernels.parts.language import Expr, assign, do, keep, traced, variable
from tirx_cuda.kernels.parts.reduction import Reduction
from tirx_cuda.kernels.parts.tile import Layout
from tirx_cuda.kernels.pointwise import PER_THREAD, element_tiles, launch_elements
from tirx_cuda.kernels.rows import Row, launch_rows, row_layout
from tirx_cuda.kernels.rowwise.values import Argument, Memory, Parameters, Values, apply

Compute = Callable[..., Values]

_LOWEST = -3.4028234663852886e38  # of float32
_UNION_VALUE = 15  # kTVMFFIAnyUnionValue, in TVM's tirx/builtin.h
_SUM, _MAX = Reduction("sum", "float32"), Reduction("max", "float32")


@dataclass(frozen=True)
class RowSpec:
    """One specialisation. The number of rows is a run-time value."""

    arguments: tuple[Argument, ...]
    dtype: str  # of the output
    width: int
    vector: int  # elements in one access; divides the width, and suits every pointer and stride
    rank: int = 2
    strided: bool = False  # rank 2, with a run-time distance between rows

    @property
    def layout(self) -> Layout:
        return row_layout(self.width, self.vector, 4 if self.dtype == "float32" else 2)


@dataclass(frozen=True)
class PointwiseSpec:
    """One specialisation. Every size is a run-time value."""

    arguments: tuple[Argument, ...]
    dtype: str  # of the output
    vector: int  # elements in one access; suits every pointer
    rank: int = 1


class Reductions:
    """Of `Values` along a row whose result has `dtype`."""

    def __init__(self, row: Row, memory: Memory, dtype: str) -> None:
        self._row, self._registers = row, memory.registers
        self.width, self.dtype = row.width, dtype

    def sum(self, values: Values) -> Expr:
        return self._row.reduce(_SUM, functools.partial(self._registers, values))

    def max(self, values: Values) -> Expr:
        return self._row.reduce(_MAX, functools.partial(self._registers, values))

    def exponentials(self, values: Values, exp: Callable[[Expr], Expr]) -> tuple[Values, Expr]:
        """`exp(values - max(values))` and its sum. A streamed row finds both in one pass."""

        def shifted(top: Expr) -> Values:
            return apply(lambda value: exp(value - top), values)

        if self._row.resident:
            weights = shifted(self.max(values))
            return weights, self.sum(weights)
        own_top, own_total = variable("top", _LOWEST), variable("total", 0.0)  # finite: -inf - -inf is NaN
        for tile in self._row.tiles():
            previous = keep("previous", own_top)
            tile.fold(own_top, max_nan, self._registers(values, tile))
            assign(own_total, own_total * exp(previous - own_top))
            tile.fold(own_total, operator.add, self._registers(shifted(own_top), tile))
        top = self._row.across_threads(_MAX, own_top)
        return shifted(top), self._row.across_threads(_SUM, own_total * exp(own_top - top))


def kernel_of(name: str, spec: RowSpec | PointwiseSpec, compute: Compute) -> tirx.PrimFunc:
    """`compute` gives the output's values. It takes `Reductions` or the `PointwiseSpec`, then the inputs."""
    return traced(name, _rows if isinstance(spec, RowSpec) else _elements, spec, compute)


def _sizes(count: int) -> list[Expr]:
    return [tirx.Var(f"size{axis}", "int64") for axis in range(count)]


def _product(name: str, sizes: list[Expr]) -> Expr:
    return T.Bind(math.prod(sizes, start=T.int64(1)), var=tirx.Var(name, "int64"))


def _require(condition: Expr, problem: str) -> None:
    """In host code."""
    with T.Assert(condition, problem, "ValueError"):
        pass


def _address(buffer: Any) -> Expr:
    """In host code, as an int64. It goes through a union, since TVM cannot lower a `reinterpret` there."""
    union = T.Bind(T.tvm_stack_alloca("tvm_ffi_any", 1))
    do(T.tvm_struct_set(union, 0, _UNION_VALUE, buffer.data))
    return T.Bind(T.tvm_struct_get(union, 0, _UNION_VALUE, "int64"))


def _check_addresses(p: Parameters, vector: int, is_dense: bool) -> None:
    """The host function compares addresses in far less time than Python takes to get them."""
    starts = {tensor: _address(buffer) for tensor, buffer in p.buffers.items()}
    ends = {}
    for tensor, buffer in p.buffers.items():
        size = itemsize(tensor.dtype)
        _require(starts[tensor] % min(vector * size, 16) == 0, f"{tensor.name} is not aligned")
        ends[tensor] = starts[tensor] + math.prod(buffer.ty.shape, start=T.int64(size))
    for tensor in p.buffers if is_dense else ():
        if tensor is not p.out:
            is_apart = tirx.any(ends[tensor] <= starts[p.out], ends[p.out] <= starts[tensor])
            _require(tirx.any(is_apart, starts[tensor] == starts[p.out]), f"out overlaps {tensor.name}")


def _rows(spec: RowSpec, compute: Compute) -> None:
    leading = _sizes(spec.rank - 1)
    p = Parameters(spec.arguments, spec.dtype, [*leading, spec.width], spec.strided)
    rows = _product("rows", leading)
    _check_addresses(p, spec.vector, not spec.strided)
    strides = {tensor: buffer.ty.strides[0] for tensor, buffer in p.buffers.items() if buffer.ty.strides}
    for stride in strides.values():
        _require(stride % spec.vector == 0, "the rows are not aligned")
    if spec.strided:
        _require(tirx.any(rows == 1, strides[p.out] >= spec.width), "the output's rows overlap")
    index, lane, active = launch_rows(spec.layout, rows)
    memory = Memory(
        p, lambda tensor: index * (0 if tensor.kind == "row" else strides.get(tensor, spec.width))
    )
    row = Row(spec.layout, spec.width, lane, active)
    result = compute(Reductions(row, memory, spec.dtype), **p.inputs)
    for tile in row.tiles():
        memory.store(result, tile)


def _elements(spec: PointwiseSpec, compute: Compute) -> None:
    shape = _sizes(spec.rank)
    p = Parameters(spec.arguments, spec.dtype, shape)
    size = _product("size", shape)
    _check_addresses(p, spec.vector, True)
    first, thread = launch_elements(size, PER_THREAD)
    memory, result = Memory(p, lambda _: first), compute(spec, **p.inputs)
    for tile in element_tiles(size - first, thread, spec.vector, PER_THREAD):
        memory.store(result, tile)
