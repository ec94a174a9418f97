"""What a kernel may pass for a parameter, and the IR that it becomes.

Each parameter is one argument of the IR call. Register arrays and written registers are `Tuple`s.
"""

import contextlib
import itertools
import numbers
from typing import Any, Literal, TypeVar

import numpy as np
from tvm import ir, te, tirx

from tirx_cuda.dtypes import BY_TVM_NAME
from tirx_cuda.errors import OperandError
from tirx_cuda.registry.signature import Attribute, Parameter, choices_of
from tirx_cuda.registry.types import Array, Pointer, Scalar, Written
from tirx_cuda.tvm_compat.nodes import dtype_of, split_lanes

_CONSTANTS = (tirx.IntImm, tirx.FloatImm, ir.StringImm)


def to_ir(parameters: tuple[Parameter, ...], values: list[Any]) -> list[ir.Expr]:
    """Check a call's arguments, given by position, and convert them."""
    settled: dict[TypeVar, Scalar] = {}
    converted: dict[int, ir.Expr] = {}
    for index in _literals_last(values):
        parameter = parameters[index]
        try:
            converted[index] = _convert(parameter.type, values[index], settled)
        except OperandError as error:
            raise OperandError(f"operand {parameter.name!r} {error}") from None
    return [converted[index] for index in range(len(values))]


def constant(value: Any) -> Any:
    """The Python value of an IR constant; anything else comes back as it is."""
    if isinstance(value, tirx.Broadcast):
        return constant(value.value)
    if isinstance(value, _CONSTANTS):
        return bool(value.value) if dtype_of(value) == "bool" else value.value
    return value


def _literals_last(values: list[Any]) -> list[int]:
    """The order in which to convert values, so that expressions settle the type variables."""

    def is_literal(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_literal, value))
        return isinstance(value, numbers.Real)

    return sorted(range(len(values)), key=lambda index: is_literal(values[index]))


def _convert(expected: Any, value: Any, settled: dict[TypeVar, Scalar]) -> ir.Expr:
    match expected:
        case Attribute():
            return _attribute(expected, constant(value))
        case Pointer():
            return _pointer(expected, value, settled)
        case Array():
            elements = _elements(expected, value)
            for index in _literals_last(elements):
                elements[index] = _scalar(expected.element, elements[index], settled, "element")
            return ir.Tuple(elements)
        case Written():
            return _destination(expected.target, value, settled)
    return _scalar(expected, value, settled)


def _attribute(expected: Attribute, value: Any) -> ir.Expr:
    kinds = {int: numbers.Integral, float: numbers.Real}
    fits = isinstance(value, kinds.get(expected.kind, expected.kind))
    if not fits or isinstance(value, bool) != (expected.kind is bool):
        raise OperandError(f"must be a compile-time {expected.kind.__name__}, not {_describe(value)}")
    value = expected.kind(value)
    if expected.choices and value not in expected.choices:
        raise OperandError(f"must be one of {expected}, not {value!r}")
    if expected.kind is str:
        return ir.StringImm(value)
    if expected.kind is int and not -(2**63) <= value < 2**63:
        raise OperandError(f"must fit in 64 bits, but is {value}")
    wide = expected.kind is int and not -(2**31) <= value < 2**31
    return tirx.const(
        value, {bool: "bool", float: "float64", int: "int64" if wide else "int32"}[expected.kind]
    )


def _scalar(
    expected: Scalar | TypeVar,
    value: Any,
    settled: dict[TypeVar, Scalar],
    role: Literal["value", "element", "written"] = "value",
) -> ir.Expr:
    allowed = _allowed(expected, settled)
    if isinstance(value, tirx.IterVar):
        value = value.var
    if isinstance(value, te.TensorSlice):
        value = value.asobject()
    if tirx.is_buffer_var(value) and list(map(constant, value.ty.shape)) == [1]:
        value = value[0]  # as TVM prints it
    if ir.is_prim_expr(value) and _settle(expected, dtype_of(value), settled):
        return value
    # TVMScript has already made int32 constants of some literals, such as folded index arithmetic.
    literal = value.value if isinstance(value, tirx.IntImm) and dtype_of(value) == "int32" else value
    for scalar in allowed:
        if _holds(scalar, literal):
            kind = {"float": float, "bool": bool}.get(scalar.dtype.kind, int)
            with contextlib.suppress(ValueError, OverflowError):  # it is beyond a float type's range
                converted = tirx.const(kind(literal), scalar.dtype.tvm)
                _settle(expected, scalar.dtype.tvm, settled)
                return converted
    names = " or ".join(scalar.dtype.tvm for scalar in allowed)
    advice = ""
    if role == "written":  # a converted value is nothing that could be written
        advice = f'; pass registers of that type, from T.alloc_local(..., "{allowed[0].dtype.tvm}")'
    elif isinstance(value, tirx.IntImm) and allowed[0].dtype.kind in ("int", "uint"):
        wrapped = np.array(value.value).astype(allowed[0].dtype.tvm)  # TVM cannot cast one that does not fit
        raise OperandError(f"must be {names}, not {value}; write it as T.{allowed[0].dtype.tvm}({wrapped})")
    elif ir.is_prim_expr(value):
        lead = "; pass a list of the elements, and for each, " if role == "element" else "; "
        advice = lead + _conversion(dtype_of(value), allowed)
    raise OperandError(f"must be {names}, not {_describe(value)}{advice}")


def _conversion(dtype: str, allowed: tuple[Scalar, ...]) -> str:
    """How to make one of `allowed` from a `dtype`. A cast cannot change the number of lanes."""
    element, lanes = split_lanes(dtype)
    bits = lanes * getattr(BY_TVM_NAME.get(element), "bits", 0)
    for scalar in allowed:
        if scalar.dtype.lanes == lanes:
            return f'convert it with T.Cast("{scalar.dtype.tvm}", ...)'
    ways = [f'take its bits with T.reinterpret("{s.dtype.tvm}", ...)' for s in allowed if s.bits == bits][:1]
    wanted = allowed[0].dtype
    if lanes == 1:
        half = split_lanes(wanted.tvm)[0]
        ways.append(f'repeat it with T.Broadcast(T.Cast("{half}", ...), {wanted.lanes})')
    else:
        ways.append(
            f'choose lanes with T.Cast("{wanted.tvm}", T.Shuffle([...], {list(range(wanted.lanes))}))'
        )
    return ", or ".join(ways)


def _holds(scalar: Scalar, literal: Any) -> bool:
    kind, bits = scalar.dtype.kind, scalar.bits
    if isinstance(literal, bool) or kind == "bool":
        return isinstance(literal, bool) and kind == "bool"
    if kind == "float":
        return isinstance(literal, numbers.Real) and scalar.dtype.lanes == 1
    low, high = (0, 2**bits) if kind == "uint" else (-(2 ** (bits - 1)), 2 ** (bits - 1))
    return isinstance(literal, numbers.Integral) and low <= int(literal) < high


def _allowed(expected: Scalar | TypeVar, settled: dict[TypeVar, Scalar]) -> tuple[Scalar, ...]:
    return choices_of(settled.get(expected, expected) if isinstance(expected, TypeVar) else expected)


def _settle(expected: Scalar | TypeVar, dtype: str, settled: dict[TypeVar, Scalar]) -> bool:
    """Whether `dtype` fits. The first fit settles a type variable for the rest of the call."""
    for scalar in _allowed(expected, settled):
        if scalar.dtype.tvm == dtype:
            if isinstance(expected, TypeVar):
                settled[expected] = scalar
            return True
    return False


def _pointer(expected: Pointer, value: Any, settled: dict[TypeVar, Scalar]) -> ir.Expr:
    if tirx.is_buffer_var(value):
        value = value.ptr_to([0] * len(value.ty.shape))
    if not (isinstance(value, ir.Expr) and isinstance(value.ty, ir.PointerType)):
        raise OperandError(f"must be a pointer such as A.ptr_to([i]), not {_describe(value)}")
    element, space = dtype_of(value), value.ty.storage_scope.partition(".")[0]
    if expected.space and space and space != expected.space:
        raise OperandError(f"must point to {expected.space} memory, not {space} memory")
    wanted = expected.element
    if wanted and (element or isinstance(wanted, TypeVar)) and not _settle(wanted, element, settled):
        names = " or ".join(scalar.dtype.tvm for scalar in _allowed(wanted, settled))
        raise OperandError(f"must point to {names}, not {element or 'void'}")
    return value


def _elements(expected: Array, value: Any) -> list[Any]:
    if tirx.is_buffer_var(value):
        elements = _loads(value, [(0, extent) for extent in value.ty.shape])
    elif isinstance(value, ir.TensorRegion):
        elements = _loads(value.source, [(axis.min, axis.extent) for axis in value.region])
    elif isinstance(value, list | tuple | ir.Tuple):
        elements = list(value.fields if isinstance(value, ir.Tuple) else value)
    else:
        raise OperandError(f"must be a buffer, a slice or a list of {expected}, not {_describe(value)}")
    if not elements or expected.length not in (None, len(elements)):
        raise OperandError(f"must be {expected}, but has {len(elements)} elements")
    return elements


def _loads(buffer: Any, axes: list[tuple[Any, Any]]) -> list[ir.Expr]:
    extents = [constant(extent) for _, extent in axes]
    if not all(isinstance(extent, int) for extent in extents):
        raise OperandError("must have a constant length")
    ranges = ([start + i for i in range(extent)] for (start, _), extent in zip(axes, extents, strict=True))
    return [buffer[index] for index in itertools.product(*ranges)]


def _destination(target: Any, value: Any, settled: dict[TypeVar, Scalar]) -> ir.Expr:
    if not isinstance(target, Array):
        target, value = Array(target, 1), [value] if ir.is_prim_expr(value) else value
    elements = _elements(target, value)
    for element in elements:
        if not (isinstance(element, ir.TensorLoad) or tirx.is_buffer_var(element)):
            raise OperandError(f"is written, so it must be a variable or a buffer's element, not {element}")
    return ir.Tuple([_scalar(target.element, element, settled, "written") for element in elements])


def _describe(value: Any) -> str:
    if tirx.is_buffer_var(value):
        return f"the buffer {value.name}"
    if ir.is_prim_expr(value):
        return f"a run-time {dtype_of(value)}"
    if isinstance(value, ir.Expr):
        return "a pointer" if isinstance(value.ty, ir.PointerType) else f"a {type(value).__name__}"
    return repr(value)
