"""Comparison and selection (PTX ISA 9.7.6 and 9.7.7)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tirx_cuda.emulator.isa.bits import LOGIC
from tirx_cuda.emulator.isa.floating import BFLOATS, HALVES, decoder, format_of
from tirx_cuda.emulator.isa.op import SCALARS, SINK, Op, dtype_of
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.numerics.arrays import Array, pack, unpack
from tirx_cuda.emulator.numerics.formats import F32

_ORDERED: dict[str, Callable[[Array, Array], Any]] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_INTEGER: dict[str, Callable[[Array, Array], Any]] = {
    **_ORDERED,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
_FLOAT: dict[str, Callable[[Array, Array], Any]] = {
    **_ORDERED,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_FLOAT_TEST = f"{'|'.join(_FLOAT)} [and|or|xor]"
_INTEGER_TESTS = {
    "eq|ne [and|or|xor]": "b16|b32|b64",
    f"{'|'.join(_ORDERED)} [and|or|xor]": "s16|s32|s64",
    f"{'|'.join(_INTEGER)} [and|or|xor]": "u16|u32|u64",
}


def _comparison(op: Op) -> tuple[Callable[[Batch], list[Array]], Callable[[Batch, Array], Array]]:
    """The test, with a result for each packed half; and what merges a result with the third operand."""
    logic = LOGIC.get(op.pick(LOGIC))
    operands = op.take(4 if logic else 3)
    left, right = op.source(operands[1], op.type), op.source(operands[2], op.type)
    op.computes = True

    def merge(batch: Batch, result: Array) -> Array:
        return logic(result, third(batch)) if logic and third else result

    third = op.source(operands[3], "pred") if logic else None
    if "f" not in op.type:
        integer_test = _INTEGER[op.pick(_INTEGER)]
        return lambda batch: [integer_test(left(batch), right(batch))], merge
    format, test = format_of(op.type), _FLOAT[op.pick(_FLOAT)]
    decode = decoder(op, format)

    def compare(batch: Batch) -> list[Array]:
        pairs = zip(unpack(left(batch), format.storage), unpack(right(batch), format.storage), strict=True)
        return [test(decode(a), decode(b)) for a, b in pairs]

    return compare, merge


@form(
    *(f"setp {test} {types}" for test, types in _INTEGER_TESTS.items()),
    f"setp {_FLOAT_TEST} [ftz] f32|{HALVES}",
    f"setp {_FLOAT_TEST} f64",
)
@form(f"setp {_FLOAT_TEST} {BFLOATS}", since="sm_90")
def _set_predicate(op: Op) -> Run:
    compare, merge = _comparison(op)
    first, second = op.pair(op.operands[0])
    write = op.target(first, "pred")
    write_second = None if second == SINK else op.target(second, "pred")

    def run(batch: Batch, lanes: Mask) -> None:
        results = compare(batch)
        value = merge(batch, results[0])
        if write_second:
            write_second(batch, lanes, merge(batch, results[1] if len(results) > 1 else ~results[0]))
        write(batch, lanes, value)

    return run


@form(
    *(f"set {test} u32|s32|f32|f16 {types}" for test, types in _INTEGER_TESTS.items()),
    f"set {_FLOAT_TEST} [ftz] u32|s32|f32|f16 f32",
    f"set {_FLOAT_TEST} u32|s32|f32|f16 f64",
    f"set {_FLOAT_TEST} [ftz] u16|s16|u32|s32|f16 f16",
    f"set {_FLOAT_TEST} [ftz] u32|s32|f16x2 f16x2",
)
@form(
    *(f"set {test} bf16 {types}" for test, types in _INTEGER_TESTS.items()),
    f"set {_FLOAT_TEST} bf16 f16|f32|f64",
    f"set {_FLOAT_TEST} u16|s16|u32|s32|bf16 bf16",
    f"set {_FLOAT_TEST} u32|s32|bf16x2 bf16x2",
    since="sm_90",
)
def _set(op: Op) -> Run:
    compare, merge = _comparison(op)
    result, parts = op.types[0], 2 if op.type.endswith("x2") else 1
    write, size = op.target(op.operands[0], result), dtype_of(result).itemsize // parts
    true = format_of(result).encode(np.ones((1, 1))) if "f" in result else ~np.zeros((1, 1), f"u{size}")
    return lambda batch, lanes: write(
        batch, lanes, pack([true * merge(batch, part) for part in compare(batch)])
    )


@form(f"selp {SCALARS}")
def _select(op: Op) -> Run:
    def select(a: Array, b: Array, condition: Array) -> Array:
        return np.where(condition, a, b) if condition.size > 1 else a if condition[0, 0] else b

    return op.compute(select, op.type, op.type, op.type, "pred")


@form(f"slct {SCALARS} s32", f"slct [ftz] {SCALARS} f32")
def _select_by_sign(op: Op) -> Run:
    value = decoder(op, F32) if op.type == "f32" else np.asarray
    return op.compute(lambda a, b, c: np.where(value(c) >= 0, a, b), *[op.types[0]] * 3, op.type)
