"""Casts, and elementwise ops in general."""

from __future__ import annotations

from typing import Any, Literal, Self

from tirx_cuda.devices.table import DEVICES
from tirx_cuda.errors import GraphError
from tirx_cuda.frontends.origin import user_line
from tirx_cuda.frontends.tensor.arguments import as_number
from tirx_cuda.frontends.tensor.core import Core
from tirx_cuda.frontends.tensor.promotion import DTypeLike, Fixed, Value, converted, dtype_name, result_type
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import FLOATS, computed_in
from tirx_cuda.graph.node import Node

Operand = Any  # a lazy tensor, a number, or data for a tensor


class Elementwise(Core):
    __slots__ = ()

    def to(self, dtype: DTypeLike) -> Self:
        """Cast to a dtype."""
        if str(dtype).partition(":")[0] in DEVICES:
            raise GraphError(f"to() takes a dtype; to change device, use tc.Tensor(tensor, {str(dtype)!r})")
        name = dtype_name(dtype)
        return self if name == self._dtype else self._new(build.cast(self._node, name))

    def _in(self, dtype: DTypeLike | None) -> Self:
        """For a `dtype=` that may be left out."""
        return self if dtype is None else self.to(dtype)

    def _widened(self) -> Self:
        """In the type that torch's own kernels work in."""
        return self.to(computed_in(self._dtype) if self.is_floating_point() else "float32")

    @property
    def _is_on_host(self) -> bool:
        return self._device.name in ("cpu", "interpreter")

    def _lift(self, value: Operand) -> Self:
        """As a tensor on this one's device."""
        if not isinstance(value, Core):
            return type(self)(value, self.device, arch=self._device.named_arch)
        if value._device is not self._device and value._device.place != self._device.place:
            ours, theirs = (f"{x.device} ({x._device.arch})" for x in (self, value))
            raise GraphError(f"one tensor is on {ours} and another on {theirs}")
        return value  # type: ignore[return-value]

    def _operand(self, value: Operand) -> Value:
        if isinstance(value, Fixed):
            return value
        number = None if isinstance(value, Core) else as_number(value)
        return self._lift(value)._node if number is None else number

    def _as(self, value: Operand, dtype: str) -> Node:
        return converted(self._operand(value), dtype)

    def _common(self, *others: Operand) -> str:
        return result_type([self._node, *map(self._operand, others)])

    def _beside(self, other: Operand) -> Self:
        """A number or data as a tensor of the dtype that it has together with this one."""
        return self._holding(self._as(other, self._common(other)))

    def _apply(
        self, op: str, *values: Operand, kind: Literal["exact", "arithmetic", "float"] = "exact"
    ) -> Self:
        """Promote and broadcast. Beside narrow floats, arithmetic uses a number as eager's kernels do.

        That is in float32, except that the CPU's round it before they add or subtract.
        """
        operands = [self._operand(value) for value in values]
        dtype = result_type(operands)
        dtype = "float32" if kind == "float" and dtype not in FLOATS else dtype
        is_rounded = kind == "exact" or (op in ("add", "sub") and self._is_on_host)
        held = dtype if is_rounded else computed_in(dtype)
        nodes = [converted(x, dtype if isinstance(x, Node) else held) for x in operands]
        return self._new(build.elementwise(op, *nodes))

    def _select(self, if_true: Operand, if_false: Operand) -> Self:
        operands = [self._operand(if_true), self._operand(if_false)]
        dtype = result_type(operands)
        return self._new(build.elementwise("where", self._node, *(converted(x, dtype) for x in operands)))

    def _checked(self, is_valid: Core, fallback: int, problem: str, is_index: bool = False) -> Self:
        """Itself, but a run raises an error if it is not valid everywhere."""
        operands = (is_valid._node, self._node, build.const(fallback, self._dtype))
        return self._new(build.elementwise("check", *operands, attrs=(is_index, f"{user_line()}: {problem}")))
