"""How a call on tensors meets an intrinsic's parameters, and the call that a kernel then makes.

A register array is a tensor's last axis, and so is a pair. An array of pairs is two axes.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np
from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tirx_cuda.arch import Arch
from tirx_cuda.codegen.casts import bitcast, cast, word_of
from tirx_cuda.dtypes import BY_TVM_NAME, name_of
from tirx_cuda.errors import OperandError
from tirx_cuda.frontends.tensor.promotion import category, dtype_name, dtype_of
from tirx_cuda.graph.elements import ELEMENTS, FLOATS, limits, numpy_type
from tirx_cuda.registry.effects import Effect
from tirx_cuda.registry.intrinsic import Intrinsic
from tirx_cuda.registry.signature import Attribute, Parameter, choices_of
from tirx_cuda.registry.types import Array, Pointer, Written
from tirx_cuda.tile.language import Expr, assign, do, registers
from tirx_cuda.tvm_compat import nodes
from tirx_cuda.tvm_compat.nodes import calls_in, op_name, split_lanes

FP4_VALUES = "float32"  # torch has no dtype for single fp4 values

_FP4_PAIR = "float4_e2m1fnx2"


class Slot(NamedTuple):
    """An operand or a result."""

    dtype: str  # the intrinsic's own
    length: int | None = None  # of a register array
    is_split: bool = False  # it is a pair, and the tensor has its halves
    is_read: bool = True
    is_written: bool = False

    @property
    def axes(self) -> tuple[int, ...]:
        return (*([self.length] if self.length else []), *[2] * self.is_split)

    @property
    def registers(self) -> int:
        """How many elements of the tensor one call takes."""
        return math.prod(self.axes)

    @property
    def is_fp4(self) -> bool:
        """Whether the tensor has fp4 values, for which the graph has their codes."""
        return self.dtype == _FP4_PAIR and self.is_split

    @property
    def held(self) -> str:
        """The dtype of its node."""
        return "uint8" if self.dtype == _FP4_PAIR else split_lanes(self.dtype)[0]

    @property
    def tensor_dtype(self) -> str:
        return FP4_VALUES if self.is_fp4 else self.held

    def leading(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(shape[: len(shape) - len(self.axes)])

    def joined(self, elements: list[Expr]) -> list[Expr]:
        if not self.is_split:
            return [x if self.held == self.dtype else T.reinterpret(self.dtype, x) for x in elements]
        bits = BY_TVM_NAME[self.dtype].bits
        parts = [cast("uint32", bitcast(word_of(self.held), x)) for x in elements]
        words = (low | high << T.uint32(bits // 2) for low, high in zip(parts[::2], parts[1::2], strict=True))
        return [T.reinterpret(self.dtype, cast(f"uint{bits}", word)) for word in words]

    def split(self, values: list[Expr]) -> list[Expr]:
        if not self.is_split:
            return [x if self.held == self.dtype else T.reinterpret(self.held, x) for x in values]
        half = BY_TVM_NAME[self.dtype].bits // 2
        words = [cast("uint32", T.reinterpret(f"uint{2 * half}", x)) for x in values]
        parts = (word >> T.uint32(shift) & T.uint32(2**half - 1) for word in words for shift in (0, half))
        return [bitcast(self.held, cast(word_of(self.held), part)) for part in parts]


@dataclass(frozen=True)
class Application:
    """An intrinsic with its types and attributes settled."""

    intrinsic: Intrinsic
    attributes: tuple[tuple[int, Any], ...]  # by position
    spelling: str  # tells apart attributes that are equal, such as 0.0 and -0.0
    slots: tuple[Slot, ...]
    result: int = 0  # the one that a node of the graph gives

    @staticmethod
    def of(
        intrinsic: Intrinsic, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Application, list[Any]]:
        """And its operands in order: numbers, and tensors of any kind, of which it reads only the types."""
        codegen, signature = intrinsic._codegen, intrinsic._codegen.signature
        with codegen.named_in_errors():
            values = signature.order(tuple(args), kwargs)
            if signature.parameters is None:  # only a tensor says what type a number has
                tensors = [dtype_name(x.dtype) for x in values if _is_tensor(x)]
                words = tuple((at, x) for at, x in enumerate(values) if isinstance(x, str))
                operands = [x for x in values if not isinstance(x, str)]
                slots = [
                    Slot(dtype_name(x.dtype) if _is_tensor(x) else _beside(x, tensors)) for x in operands
                ]
                return Application(intrinsic, words, "", tuple(slots)), operands
            pairs = list(zip(signature.parameters, values, strict=True))
            attributes = tuple((at, x) for at, (p, x) in enumerate(pairs) if isinstance(p.type, Attribute))
            given = [(p, x) for p, x in pairs if not isinstance(p.type, Attribute)]
            if any(isinstance(p.type, Pointer) for p, _ in given):
                raise OperandError(
                    f"takes {signature}; one that takes a pointer cannot be applied to tensors"
                )
            if tensor := next((pairs[at][0].name for at, x in attributes if _is_tensor(x)), None):
                raise OperandError(f"{tensor!r} is a compile-time attribute, so it cannot be a tensor")
            slots = [_slot(p, x, [y for q, y in given if q.element is p.element]) for p, x in given]
        return Application(intrinsic, attributes, repr(attributes), tuple(slots)), [x for _, x in given]

    def giving(self, result: int) -> Application:
        return replace(self, result=result)

    def exists_on(self, arch: Arch) -> bool:
        return self.intrinsic._codegen.exists_on(arch)

    @property
    def results(self) -> list[Slot]:
        """Its own, and then the operands that it writes."""
        return _results(self)

    def __call__(self, operands: Sequence[Expr]) -> Expr:
        """One register of the result, in a kernel. The last operand says which."""
        slot, values = self._call(operands[:-1])[self.result]
        *others, chosen = slot.split(values)
        for place, value in enumerate(others):
            chosen = T.Select(operands[-1] == T.int64(place), value, chosen)
        return chosen

    def _call(self, operands: Sequence[Expr]) -> list[tuple[Slot, list[Expr]]]:
        left, args, written = list(operands), list[Any](), []
        for slot in self.slots:
            values = slot.joined([left.pop(0) for _ in range(slot.registers)]) if slot.is_read else []
            if slot.is_written:
                values = _in_registers(slot.dtype, values, slot.length or 1)
                written.append((slot, values))
            args.append(values if slot.length else values[0])
        for position, value in self.attributes:
            args.insert(position, value)
        returned = self.intrinsic(*args)
        if isinstance(returned, ir.Call) and not nodes.dtype_of(returned):
            do(returned)
            return written
        return [*map(_result, returned if isinstance(returned, tuple) else [returned]), *written]


def _result(value: Any) -> tuple[Slot, list[Expr]]:
    length = int(value.ty.shape[0]) if tirx.is_buffer_var(value) else None
    values = [value[i] for i in range(length)] if length else [value]
    dtype = nodes.dtype_of(values[0])
    if dtype not in BY_TVM_NAME:
        raise OperandError(f"gives {dtype}, which a tensor cannot hold")
    is_pair = BY_TVM_NAME[dtype].lanes == 2
    return Slot(dtype, length, is_pair), _in_registers(dtype, values, 1) if is_pair and not length else values


def _in_registers(dtype: str, values: list[Expr], length: int) -> list[Expr]:
    held = registers("operand", (length,), dtype)
    for place, value in enumerate(values):
        assign(held[place], value)
    return [held[place] for place in range(length)]


@functools.lru_cache(maxsize=256)
def _results(application: Application) -> list[Slot]:
    """From one call in a kernel that is then thrown away."""
    codegen, read = application.intrinsic._codegen, [slot for slot in application.slots if slot.is_read]
    with IRBuilder() as builder, T.prim_func():
        results = application._call(
            [T.arg("x", tirx.Var("x", s.held)) for s in read for _ in range(s.registers)]
        )
        for _, values in results:
            do(values[0])
    calls = [call for call in calls_in(builder.get().body) if op_name(call) == codegen.op]
    with codegen.named_in_errors():
        if not results or any(codegen.preview(list(call.args)).effect > Effect.PURE for call in calls):
            raise OperandError(
                "cannot be applied to tensors: it must be pure, and give a value. If it depends on its "
                "operands alone, register it with pure=True"
            )
    return [slot for slot, _ in results]


def _is_tensor(x: Any) -> bool:
    return hasattr(x, "shape") and not isinstance(x, numbers.Number | np.generic)


def _beside(number: Any, tensors: list[str]) -> str:
    return next((dtype for dtype in tensors if _holds(dtype, number)), dtype_of(number))


def _slot(parameter: Parameter, value: Any, alike: list[Any]) -> Slot:
    """`alike` has the values of all the parameters of its type."""
    declared, name = parameter.element, parameter.name
    dtype = _settled(declared, alike) if isinstance(declared, TypeVar) else declared.dtype.tvm
    is_bytes = dtype == _FP4_PAIR and _is_tensor(value) and name_of(value.dtype) == "uint8"
    slot = Slot(dtype, None, BY_TVM_NAME[dtype].lanes == 2 and not is_bytes)
    if isinstance(parameter.type, Written):
        slot = slot._replace(is_read=parameter.type.reads, is_written=True)
    shape = tuple(value.shape) if _is_tensor(value) else ()
    if isinstance(parameter.held, Array):
        own = slot.leading(shape)[-1:]
        slot = slot._replace(length=parameter.held.length or max(int(own[0]) if own else 1, 1))
    if slot.axes and shape[-len(slot.axes) :] != slot.axes:
        axes = ", ".join(map(str, slot.axes))
        raise OperandError(
            f"{name!r} is {parameter.held}, so its shape must be [..., {axes}], not {list(shape)}; "
            f"split its last axis with .unflatten(-1, (-1, {axes}))".replace("~", "")
        )
    if slot.is_written and not (_is_tensor(value) and name_of(value.dtype) == slot.tensor_dtype):
        raise OperandError(f"{name!r} is written, so it must be a tensor of {slot.tensor_dtype}")
    if not (_holds(slot.held, value) or (slot.is_fp4 and name_of(value.dtype) in FLOATS)):
        raise _narrowing(slot.tensor_dtype, value)
    return slot


def _settled(variable: TypeVar, values: list[Any]) -> str:
    """The type of its widest tensor, as single values if it may stand for those."""
    own = [dtype_name(x.dtype) for x in values if _is_tensor(x)]
    choices = sorted((choice.dtype for choice in choices_of(variable)), key=lambda dtype: dtype.lanes)
    fitting = [c for c in choices if all(_holds(Slot(c.tvm).tensor_dtype, x) for x in values)]
    exact = [c for c in fitting if split_lanes(c.tvm)[0] in own or not own]
    wider = sorted(fitting, key=lambda dtype: (dtype.lanes, dtype.bits)) if len(set(own)) > 1 else []
    if not (found := exact or wider):
        names = " or ".join(dict.fromkeys(split_lanes(c.tvm)[0] for c in choices))
        raise _narrowing(names, *values)
    return found[0].tvm


def _narrowing(wanted: str, *values: Any) -> OperandError:
    given = " and ".join(f"a tensor of {name_of(x.dtype)}" if _is_tensor(x) else repr(x) for x in values)
    return OperandError(
        f"takes {wanted} where it was given {given}; cast it with .to(), or take its bits with .view()"
    )


def _holds(dtype: str, value: Any) -> bool:
    """Whether it has every value of a tensor's type. A Python float is rounded, as a kernel's literal is."""
    if _is_tensor(value):
        return _has_every(dtype, dtype_name(value.dtype))
    if isinstance(value, str) or category(dtype_of(value)) > category(dtype):
        return False
    if dtype not in FLOATS:
        return bool(limits(dtype)[0] <= value <= limits(dtype)[1])
    if isinstance(value, int):
        return abs(value) < 2**64 and float(np.array(float(value)).astype(numpy_type(dtype))) == value
    return not (math.isfinite(value) and abs(value) > float(ml_dtypes.finfo(numpy_type(dtype)).max))


@functools.cache
def _has_every(wide: str, narrow: str) -> bool:
    if wide == narrow or narrow == "bool":
        return wide != "float8_e8m0fnu" or wide == narrow
    if ELEMENTS[narrow].bits >= ELEMENTS[wide].bits or category(narrow) > category(wide):
        return False
    if narrow != "float8_e8m0fnu":  # a wider type has more digits and a wider range, bar the sign
        return ELEMENTS[wide].kind != "uint" or ELEMENTS[narrow].kind == "uint"
    return wide != "float16"
