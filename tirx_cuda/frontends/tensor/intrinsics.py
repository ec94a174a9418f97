"""Registered intrinsics as elementwise ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tirx_cuda.errors import GraphError, OperandError
from tirx_cuda.frontends.tensor.promotion import category, converted, dtype_of, promote, result_type
from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import ELEMENTS
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import Opaque
from tirx_cuda.registry import compat
from tirx_cuda.registry.effects import Effect
from tirx_cuda.registry.intrinsic import Intrinsic
from tirx_cuda.registry.signature import Attribute
from tirx_cuda.registry.types import Scalar


@dataclass(frozen=True)
class Call:
    """An intrinsic with its compile-time attributes filled in."""

    intrinsic: Intrinsic
    attributes: tuple[tuple[int, Any], ...]  # by position

    def __call__(self, operands: Sequence[Any]) -> Any:
        args = list(operands)
        for position, value in self.attributes:
            args.insert(position, value)
        return self.intrinsic(*args)


def apply(intrinsic: Intrinsic, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """At least one argument is a lazy tensor."""
    first = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))
    codegen, signature = intrinsic._codegen, intrinsic._codegen.signature
    with codegen.named_in_errors():
        if not signature.is_elementwise:
            raise OperandError(f"takes {signature}; on tensors it must take single values, and give one")
        values = signature.order(tuple(args), kwargs)
        types: list[Any] = [parameter.type for parameter in signature.parameters or ()]
        types = types or [None] * len(values)
        attributes = {at: value for at, value in enumerate(values) if isinstance(types[at], Attribute)}
        given = [(first._operand(x), types[at]) for at, x in enumerate(values) if at not in attributes]
        operands = [
            (x, _dtype(x, declared, [y for y, other in given if other is declared])) for x, declared in given
        ]
    call = Call(intrinsic, tuple(attributes.items()))
    example = call([tirx.Var(f"x{number}", dtype) for number, (_, dtype) in enumerate(operands)])
    if codegen.preview(list(example.args)).effect > Effect.PURE or compat.dtype_of(example) not in ELEMENTS:
        raise OperandError(
            f"{intrinsic.name} cannot be applied to tensors: it must be pure, and give one value. If it "
            "depends on its operands alone, register it with pure=True"
        )
    attrs = Opaque(intrinsic.name, call), compat.dtype_of(example)
    return first._new(build.elementwise("intrinsic", *(converted(*x) for x in operands), attrs=attrs))


def _dtype(operand: Any, declared: Any, alike: list[Any]) -> str:
    """A tensor is widened to a parameter's type, and never narrowed."""
    if not isinstance(declared, Scalar):
        return operand.dtype if declared is None and isinstance(operand, Node) else result_type(alike)
    wanted = declared.dtype.tvm
    if not isinstance(operand, Node):
        fits = category(dtype_of(operand)) <= category(wanted)
    else:
        try:
            fits = promote(operand.dtype, wanted) == wanted
        except GraphError:
            fits = False
    if not fits:
        raise OperandError(f"takes {wanted} where it was given {operand!r}; cast it with .to()")
    return wanted
