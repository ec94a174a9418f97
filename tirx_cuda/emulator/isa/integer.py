"""Integer arithmetic (PTX ISA 9.7.1 and 9.7.2)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tirx_cuda.emulator.isa.op import Op, dtype_of
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine import undefined
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.numerics.arrays import Array, pack, unpack, unsigned
from tirx_cuda.emulator.ptx.syntax import CARRY, TYPE_BITS

INTEGERS = "u16|u32|u64|s16|s32|s64"


def _divide(a: Array, b: Array) -> Array:
    """Towards zero. The ISA leaves division by zero unspecified; here it gives all ones."""
    return np.where(b == 0, ~np.zeros_like(b), (a - np.fmod(a, b)) // b)


def _remainder(a: Array, b: Array) -> Array:
    return np.where(b == 0, ~np.zeros_like(b), np.fmod(a, b))


_BINARY: dict[str, Callable[[Array, Array], Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "div": _divide,
    "rem": _remainder,
}


def _saturate(wide: Array) -> Array:
    return np.clip(wide, -(2**31), 2**31 - 1).astype(np.int32)


@form(f"add|sub|min|max {INTEGERS}")
def _binary(op: Op) -> Run:
    return op.compute(_BINARY[op.name], op.type, op.type, op.type)


@form(f"div|rem {INTEGERS}")
def _division(op: Op) -> Run:
    divide, divisor, results = _binary(op), op.source(op.operands[2], op.type), op.slots(op.operands[0])

    def run(batch: Batch, lanes: Mask) -> None:
        by_zero = divisor(batch) == 0
        divide(batch, lanes)
        if batch.checks and by_zero.any() and (culprits := batch.simplify(lanes & by_zero)) is not None:
            problem = f"an integer division by zero gives {batch.who_all(culprits)} an undefined value"
            undefined.mark(
                batch, results, [culprits], lanes, undefined.Origin("uninitialized", problem, batch.pc)
            )

    return run


@form("add|sub sat s32")
def _saturating(op: Op) -> Run:
    meaning = _BINARY[op.name]
    return op.compute(lambda a, b: _saturate(meaning(a.astype(np.int64), b)), "s32", "s32", "s32")


@form("add|min|max u16x2|s16x2", "min|max relu s16x2|s32", since="sm_90")
def _packed_or_relu(op: Op) -> Run:
    meaning, part, relu = _BINARY[op.name], dtype_of(op.type[:3]), op.has("relu")

    def apply(a: Array, b: Array) -> Array:
        results = [meaning(x, y) for x, y in zip(unpack(a, part), unpack(b, part), strict=True)]
        return pack([np.maximum(result, 0) if relu else result for result in results])

    return op.compute(apply, op.type, op.type, op.type)


@form("abs|neg s16|s32|s64")
def _unary(op: Op) -> Run:
    return op.compute(np.abs if op.name == "abs" else np.negative, op.type, op.type)


def _multiply_wide(a: Array, b: Array) -> Array:
    wide = np.dtype(f"{a.dtype.kind}{2 * a.itemsize}")
    return np.asarray(a.astype(wide) * b.astype(wide))


def _multiply_high(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return (_multiply_wide(a, b) >> 8 * a.itemsize).astype(a.dtype)
    (a_low, a_high), (b_low, b_high) = ((unsigned(x) & 0xFFFFFFFF, unsigned(x) >> 32) for x in (a, b))
    first = a_high * b_low + (a_low * b_low >> 32)
    second = a_low * b_high + (first & 0xFFFFFFFF)
    high = (a_high * b_high + (first >> 32) + (second >> 32)).view(a.dtype)
    return np.asarray(high - np.where(a < 0, b, 0) - np.where(b < 0, a, 0))


_PRODUCTS: dict[str, Callable[[Array, Array], Any]] = {
    "lo": np.multiply,
    "hi": _multiply_high,
    "wide": _multiply_wide,
}


def _multiply_24(half: str, a: Array, b: Array) -> Array:
    product = _multiply_wide(a << 8 >> 8, b << 8 >> 8)
    return (product >> 16 if half == "hi" else product).astype(a.dtype)


@form(
    f"mul|mad lo|hi {INTEGERS}",
    "mul|mad wide u16|u32|s16|s32",
    "mul24|mad24 lo|hi u32|s32",
    "mad|mad24 hi sat s32",
)
def _multiply(op: Op) -> Run:
    half, type_ = op.pick(_PRODUCTS), op.type
    result = f"{type_[0]}{2 * TYPE_BITS[type_]}" if half == "wide" else type_
    product = (lambda a, b: _multiply_24(half, a, b)) if op.name.endswith("24") else _PRODUCTS[half]
    if op.name.startswith("mul"):
        return op.compute(product, result, type_, type_)
    if op.has("sat"):
        return op.compute(lambda a, b, c: _saturate(product(a, b) + c.astype(np.int64)), *["s32"] * 4)
    return op.compute(lambda a, b, c: product(a, b) + c, result, type_, type_, result)


@form(f"sad {INTEGERS}")
def _absolute_difference(op: Op) -> Run:
    return op.compute(lambda a, b, c: c + np.where(a < b, b - a, a - b), *[op.type] * 4)


@form("dp4a u32|s32 u32|s32", "dp2a lo|hi u32|s32 u32|s32")
def _dot_product(op: Op) -> Run:
    a_part = dtype_of(op.types[0][0] + ("8" if op.name == "dp4a" else "16"))
    b_part, first = dtype_of(op.types[1][0] + "8"), 2 if op.has("hi") else 0

    def dot(a: Array, b: Array, c: Array) -> Array:
        for x, y in zip(unpack(a, a_part), unpack(b, b_part)[first:], strict=False):
            c = c + x.astype(np.int32) * y
        return c

    return op.compute(dot, "s32", "b32", "b32", "s32")


@form(
    "add|sub cc u32|s32|u64|s64",
    "addc|subc [cc] u32|s32|u64|s64",
    "mad lo|hi cc u32|s32|u64|s64",
    "madc lo|hi [cc] u32|s32|u64|s64",
)
def _with_carry(op: Op) -> Run:
    destination, *operands = op.take(4 if op.name.startswith("mad") else 3)
    write = op.target(destination, op.type)
    reads = [op.source(operand, op.type) for operand in operands]
    carry_in = op.source(CARRY, "pred") if op.name.endswith("c") else None
    carry_out = op.target(CARRY, "pred") if op.has("cc") else None
    product, subtracts = _PRODUCTS.get(op.pick(_PRODUCTS)), op.name.startswith("sub")
    op.computes = True

    def run(batch: Batch, lanes: Mask) -> None:
        *first, last = (read(batch) for read in reads)
        a, b = unsigned(product(*first) if product else first[0]), unsigned(last)
        # The hardware subtracts by adding the complement, so its flag is set when nothing was borrowed.
        carry = carry_in(batch) if carry_in else subtracts
        partial = a + (~b if subtracts else b)
        total = partial + carry
        write(batch, lanes, total)
        if carry_out:
            carry_out(batch, lanes, (partial < a) | (total < partial))

    return run
