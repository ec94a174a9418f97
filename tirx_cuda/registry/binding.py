"""One specialisation of a typed intrinsic: every type, length and attribute made concrete."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tvm import ir, tirx

from tirx_cuda.dtypes import DTYPES
from tirx_cuda.errors import OperandError
from tirx_cuda.registry.arguments import constant, to_ir
from tirx_cuda.registry.signature import Attribute, Signature, choices_of
from tirx_cuda.registry.syntax import cpp_name
from tirx_cuda.registry.types import Array, Pointer, Scalar, Written, f32
from tirx_cuda.tvm_compat.nodes import dtype_of, split_lanes


@dataclass(frozen=True)
class Operand:
    name: str
    type: Scalar | Pointer
    length: int | None = None  # of a register array
    reads: bool = True
    writes: bool = False

    @property
    def scalar(self) -> Scalar:
        assert isinstance(self.type, Scalar)
        return self.type

    @property
    def variable(self) -> str:
        """Its name in C++."""
        return cpp_name(self.name)

    @property
    def elements(self) -> list[str]:
        """The C++ expression for each of its registers."""
        name = self.variable
        return [name] if self.length is None else [f"{name}[{i}]" for i in range(self.length)]


class Placeholder(tirx.Var):  # type: ignore[misc]
    """What a body receives for a run-time operand. Its `type` is concrete, such as `tc.f16`."""

    def __init__(self, name: str, operand_type: Scalar | Pointer) -> None:
        if isinstance(operand_type, Scalar):
            super().__init__(name, operand_type.dtype.tvm)
        else:
            element = operand_type.element
            pointee = ir.PrimType(element.dtype.tvm if isinstance(element, Scalar) else "void")
            super().__init__(name, ir.PointerType(pointee, operand_type.space or ""))
        self.type = operand_type


@dataclass(frozen=True)
class Binding:
    operands: tuple[Operand, ...]  # the run-time parameters, then the results that are written
    attributes: tuple[tuple[str, Any], ...]
    value: Scalar | None
    variables: tuple[tuple[str, str], ...]  # each type variable's name, and its type's
    spelling: str = field(init=False)  # tells apart attributes that are equal, such as 0.0 and -0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "spelling", repr(self.attributes))

    @property
    def has_pairs(self) -> bool:
        types = (self.value, *(operand.type for operand in self.operands))
        return any(isinstance(t, Scalar) and t.dtype.lanes > 1 for t in types)

    @property
    def value_operand(self) -> tuple[Operand, ...]:
        """The call's own value as an operand that it writes, or nothing if it has none."""
        return (Operand("out", self.value, reads=False, writes=True),) if self.value else ()

    def placeholders(self) -> dict[str, Any]:
        """A `Placeholder` for each operand, or a tuple of them for an array."""
        made = {o.name: tuple(Placeholder(e, o.type) for e in o.elements) for o in self.operands}
        return {o.name: made[o.name] if o.length else made[o.name][0] for o in self.operands}

    def packed(self) -> Binding | None:
        """The same operands as pairs such as f16x2, if all of them are of one type that has pairs."""
        types = {self.value, *(o.type for o in self.operands)}
        if len(types) > 1 or not self.value or f"{self.value.name}x2" not in DTYPES:
            return None
        if any(o.length or o.writes for o in self.operands):
            return None
        pair = Scalar(DTYPES[f"{self.value.name}x2"])
        return replace(self, value=pair, operands=tuple(replace(o, type=pair) for o in self.operands))


def bind(
    signature: Signature, args: Sequence[ir.Expr], variables: Mapping[str, str] | None = None
) -> Binding:
    """The specialisation for an IR call's arguments, at any stage of lowering.

    Lowering may narrow an integer argument, so the first pass notes the type `variables` on the call.
    """
    if len(args) != len(signature.in_ir):
        raise OperandError(f"takes {signature}, but the call has {len(args)} arguments")
    settled = {name: Scalar(DTYPES[dtype]) for name, dtype in (variables or {}).items()}

    def resolve(declared: Any, arg: ir.Expr | None) -> Any:
        if not isinstance(declared, TypeVar):
            return declared
        if declared.__name__ not in settled:
            found = dtype_of(arg)
            wanted = (found, split_lanes(found)[0])  # a pair type if it has one, else a vector's element
            fits = [c for name in wanted for c in choices_of(declared) if c.dtype.tvm == name]
            if not fits:
                raise OperandError(f"takes {signature}, where {declared.__name__} cannot be {found}")
            settled[declared.__name__] = fits[0]
        return settled[declared.__name__]

    operands, attributes = [], []
    for parameter, arg in zip(signature.in_ir, args, strict=True):
        name, declared = parameter.name, parameter.type
        if isinstance(declared, Attribute):
            attributes.append((name, declared.kind(constant(arg))))
            continue
        element = resolve(parameter.element, registers(arg)[0])
        length = len(arg.fields) if isinstance(parameter.held, Array) else None
        if isinstance(declared, Pointer):
            operands.append(Operand(name, replace(declared, element=element)))
        elif isinstance(declared, Written):
            operands.append(Operand(name, element, length, reads=declared.reads, writes=True))
        else:
            operands.append(Operand(name, element, length))
    value = resolve(signature.value, None)
    return Binding(tuple(operands), tuple(attributes), value, tuple((k, v.name) for k, v in settled.items()))


def example_arguments(signature: Signature, chosen: Mapping[str, Any] | None = None) -> list[ir.Expr]:
    """Arguments for one plausible call, to check a new definition and to show its source.

    `chosen` may give, by name, a type variable's type, an attribute's value and an array's length. In TVM's
    own form it gives a parameter's type, which is otherwise float32.
    """
    chosen = chosen or {}
    if signature.parameters is None:
        required = [p.name for p in signature.python.parameters.values() if p.default is p.empty]
        return [Placeholder(name, chosen.get(name, f32)) for name in required]
    args = []
    for parameter in signature.in_ir:
        name, declared = parameter.name, parameter.type
        if isinstance(declared, Attribute):
            usual = signature.python.parameters[name].default
            if usual is inspect.Parameter.empty:
                usual = declared.choices[0] if declared.choices else declared.kind(1)
            args += to_ir((parameter,), [chosen.get(name, usual)])
            continue
        element = parameter.element
        if isinstance(element, TypeVar):
            element = chosen.get(element.__name__, choices_of(element)[0])
        if isinstance(declared, Pointer):
            args.append(Placeholder(name, replace(declared, element=element)))
        elif isinstance(parameter.held, Array):
            length = parameter.held.length or chosen.get(name, 4)
            args.append(ir.Tuple([Placeholder(name, element)] * length))
        else:
            one = Placeholder(name, element)
            args.append(ir.Tuple([one]) if isinstance(declared, Written) else one)
    return args


def registers(arg: ir.Expr) -> list[ir.Expr]:
    """The scalar expressions in one argument of an IR call."""
    return list(arg.fields) if isinstance(arg, ir.Tuple) else [arg]
