"""Registered intrinsics on lazy tensors: one elementwise node for each result."""

from collections.abc import Sequence
from typing import Any

from tirx_cuda.frontends.tensor.application import FP4_VALUES, Application, Slot
from tirx_cuda.frontends.tensor.promotion import Fixed, converted
from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.graph import build
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node, Shape
from tirx_cuda.graph.ops import Opaque
from tirx_cuda.registry.intrinsic import Intrinsic


def apply(intrinsic: Intrinsic, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Its results, and then the new values of what it writes. At least one argument is a lazy tensor."""
    first = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))

    def lifted(x: Any) -> Any:
        return (
            x
            if isinstance(x, str) or not isinstance(found := first._operand(x), Node)
            else first._holding(found)
        )

    call, operands = Application.of(
        intrinsic, [*map(lifted, args)], {k: lifted(x) for k, x in kwargs.items()}
    )
    pairs = list(zip(operands, call.slots, strict=True))
    shape = build.broadcast_shapes(
        *(slot.leading(tuple(x.shape)) for x, slot in pairs if isinstance(x, Tensor))
    )
    nodes = [(_operand(x, slot, shape), slot) for x, slot in pairs if slot.is_read]
    results = []
    for number, result in enumerate(call.results):
        whole = (*shape, result.registers)
        inputs = [x for node, slot in nodes for x in _registers(node, slot, whole)]
        register = build.arange(result.registers) if result.registers > 1 else build.const(0, "int64")
        inputs.append(build.expand(register, whole))
        attrs = Opaque(intrinsic.name, call.giving(number)), result.held
        value = first._new(
            build.reshape(build.make("intrinsic", *inputs, attrs=attrs), (*shape, *result.axes))
        )
        results.append(_from_fp4(value) if result.is_fp4 else value)
    return results


def _operand(x: Any, slot: Slot, shape: Shape) -> Node:
    if not isinstance(x, Tensor):
        return converted(x, slot.held)
    return build.expand(converted((_to_fp4(x) if slot.is_fp4 else x)._node, slot.held), (*shape, *slot.axes))


def _registers(node: Node, slot: Slot, whole: Shape) -> list[Node]:
    """Each as a tensor of shape `whole`, the same all along its last axis."""
    if node.op in ("scalar", "const") and not node.shape:
        return [node]
    if slot.registers == 1 or not node.size:
        return [
            build.expand(build.reshape(node, (*whole[:-1], 1)), whole)
            if node.size
            else build.full(whole, build.const(0, node.dtype))
        ] * slot.registers
    # These views are not merged with the operand's own, so that a kernel can read that in order.
    strides = (*Layout.dense((*whole[:-1], slot.registers)).strides[:-1], 0)
    return [build.typed("view", (node,), Layout(whole, strides, place)) for place in range(slot.registers)]


def _from_fp4(code: Tensor) -> Tensor:
    """Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and 8 is the sign."""
    step = (code & Fixed(7)).to(FP4_VALUES)
    size = (step == Fixed(7))._select(Fixed(6.0), (step * Fixed(0.5)).maximum(step - Fixed(2)))
    return (code > Fixed(7))._select(-size, size)


def _to_fp4(x: Tensor) -> Tensor:
    """A value that fp4 does not have is an error, since rounding it would narrow the operand."""
    size = x.to(FP4_VALUES)
    step = (size.abs() * Fixed(2)).minimum(size.abs() + Fixed(2)).clamp(Fixed(0), Fixed(7)).to("uint8")
    code = step | (size.view("int32") < Fixed(0)).to("uint8") * Fixed(8)
    problem = "an e2m1x2 operand has a value other than 0, 0.5, 1, 1.5, 2, 3, 4 or 6, of either sign"
    return code._checked(
        _from_fp4(code).to("float64") == x.to("float64")
        if x._dtype == "float64"
        else _from_fp4(code) == size,
        0,
        problem,
    )
