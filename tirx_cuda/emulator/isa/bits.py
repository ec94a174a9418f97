"""Logic, shifts and bit fields (PTX ISA 9.7.1, 9.7.8 and prmt)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tirx_cuda.emulator.isa.op import SINK, Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.numerics.arrays import Array, pack, split, unsigned

# NumPy's shifts, like PTX's, give zeros (or the sign) once the count reaches the width.

LOGIC: dict[str, np.ufunc] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


@form("and|or|xor pred|b16|b32|b64")
def _logic(op: Op) -> Run:
    return op.compute(LOGIC[op.name], op.type, op.type, op.type)


@form("not pred|b16|b32|b64", "cnot b16|b32|b64")
def _not(op: Op) -> Run:
    return op.compute(np.invert if op.name == "not" else lambda a: (a == 0).astype(a.dtype), op.type, op.type)


@form("lop3 [and|or] b32")
def _lookup(op: Op) -> Run:
    combine = LOGIC.get(op.pick(LOGIC))
    operands = op.take(6 if combine else 5)
    result, flag = op.pair(operands[0]) if combine else (operands[0], SINK)
    write, write_flag = op.target(result, "b32"), op.target(flag, "pred")
    reads = [op.source(operand, "b32") for operand in operands[1:4]]
    table = op.immediate(operands[4], range(256))
    other = op.source(operands[5], "pred") if combine else None
    op.computes = True

    def run(batch: Batch, lanes: Mask) -> None:
        a, b, c = (read(batch) for read in reads)
        value = np.zeros((1, 1), np.uint32)
        for row in range(8):
            if table >> row & 1:
                value = value | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        write(batch, lanes, value)
        if combine and other:
            write_flag(batch, lanes, combine(value != 0, other(batch)))

    return run


@form("shl b16|b32|b64", "shr b16|b32|b64|u16|u32|u64|s16|s32|s64")
def _shift(op: Op) -> Run:
    shift = np.left_shift if op.name == "shl" else np.right_shift
    return op.compute(
        lambda a, count: shift(a, np.minimum(count, 64).astype(a.dtype)), op.type, op.type, "u32"
    )


def _limited(op: Op) -> Callable[[Array], Any]:
    return (lambda count: np.minimum(count, 32)) if op.has("clamp") else (lambda count: count & 31)


@form("shf l|r clamp|wrap b32")
def _funnel_shift(op: Op) -> Run:
    limit, left = _limited(op), op.has("l")

    def shift(low: Array, high: Array, count: Array) -> Any:
        right = 32 - limit(count) if left else limit(count)
        return high << 32 - right | low >> right

    return op.compute(shift, "b32", "b32", "b32", "u32")


def bit_length(bits: Array) -> Array:
    for step in (1, 2, 4, 8, 16, 32):
        bits = bits | bits >> step
    return np.asarray(np.bitwise_count(bits).astype(np.uint32))


def _reverse(bits: Array) -> Array:
    flipped = np.packbits(np.unpackbits(split(bits, np.uint8), axis=-1)[..., ::-1], axis=-1)
    return np.ascontiguousarray(flipped).view(bits.dtype)[..., 0]


@form("popc|clz b32|b64")
def _count(op: Op) -> Run:
    if op.name == "popc":
        return op.compute(lambda a: np.bitwise_count(a).astype(np.uint32), "u32", op.type)
    return op.compute(lambda a: 8 * a.itemsize - bit_length(a), "u32", op.type)


@form("brev b32|b64")
def _bit_reverse(op: Op) -> Run:
    return op.compute(_reverse, op.type, op.type)


@form("bfind [shiftamt] u32|u64|s32|s64")
def _find_top_bit(op: Op) -> Run:
    as_shift = op.has("shiftamt")

    def find(a: Array) -> Array:
        length = bit_length(unsigned(np.where(a < 0, ~a, a)))
        return np.where(length > 0, 8 * a.itemsize - length, length - 1) if as_shift else length - 1

    return op.compute(find, "u32", op.type)


@form("fns b32")
def _find_nth_set(op: Op) -> Run:
    def find(mask: Array, base: Array, offset: Array) -> Array:
        mask, base, offset = (x.astype(np.int64)[..., None] for x in np.broadcast_arrays(mask, base, offset))
        position: Array = base + np.sign(offset) * np.arange(32)
        is_set = (position >= 0) & (position < 32) & (mask >> position % 32 & 1 == 1)
        hit = is_set & (is_set.cumsum(axis=-1) == np.maximum(np.abs(offset), 1))
        return np.asarray(np.where(hit, position, -1).max(axis=-1).astype(np.int32))

    return op.compute(find, "b32", "b32", "u32", "s32")


def _ones(length: Array, like: Array) -> Any:
    return ~(~np.zeros((1, 1), unsigned(like).dtype) << length)


def _extract(a: Array, start: Array, length: Array) -> Array:
    """Bits past the top of `a` are copies of its sign, which is what an arithmetic shift brings in."""
    width = 8 * a.itemsize
    spare = (width - np.minimum(length, width)).astype(a.dtype)
    return np.asarray(a >> start.astype(a.dtype) << spare >> spare)


@form("bfe u32|u64|s32|s64")
def _field_extract(op: Op) -> Run:
    return op.compute(
        lambda a, at, length: _extract(a, at & 255, length & 255), op.type, op.type, "u32", "u32"
    )


@form("szext clamp|wrap u32|s32")
def _extend(op: Op) -> Run:
    limit = _limited(op)
    return op.compute(
        lambda a, length: _extract(a, np.zeros_like(length), limit(length)), op.type, op.type, "u32"
    )


@form("bfi b32|b64")
def _field_insert(op: Op) -> Run:
    def insert(field: Array, into: Array, start: Array, length: Array) -> Any:
        mask = _ones(length & 255, field) << (start & 255)
        return into & ~mask | field << (start & 255) & mask

    return op.compute(insert, op.type, op.type, op.type, "u32", "u32")


@form("bmsk clamp|wrap b32")
def _field_mask(op: Op) -> Run:
    limit = _limited(op)
    return op.compute(lambda start, length: _ones(limit(length), length) << limit(start), "b32", "u32", "u32")


# Each mode is four generic selectors, chosen by the control's two low bits.
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@form(f"prmt b32 [{'|'.join(_PERMUTE_MODES)}]")
def _permute(op: Op) -> Run:
    selectors = np.array(_PERMUTE_MODES.get(op.pick(_PERMUTE_MODES), ()), np.uint32)

    def permute(a: Array, b: Array, control: Array) -> Array:
        if len(selectors):
            control = selectors[control & 3]
        result: Array = np.zeros((1, 1), np.uint32)
        both = None if control.size == 1 else pack([a, b])
        for position in range(4):
            selector = control >> 4 * position
            if both is None:
                byte = (b if selector.item() & 4 else a) >> 8 * (selector & 3) & 255
            else:
                byte = (both >> 8 * (selector & 7)).astype(np.uint32) & 255
            if (selector & 8).any():
                byte = np.where(selector & 8, (byte >> 7) * 255, byte)
            result = result | byte << 8 * position
        return result

    return op.compute(permute, "b32", "b32", "b32", "b32")
