"""Floating-point arithmetic that is correctly rounded (PTX ISA 9.7.3 to 9.7.5)."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine.batch import Run
from tirx_cuda.emulator.numerics import arithmetic
from tirx_cuda.emulator.numerics.arrays import Array, pack, unpack, unsigned
from tirx_cuda.emulator.numerics.formats import F32, FORMATS, Format

ROUNDINGS = ("rn", "rz", "rm", "rp")
RND = "|".join(ROUNDINGS)
HALVES = "f16|f16x2"
BFLOATS = "bf16|bf16x2"


def format_of(type_: str) -> Format:
    return FORMATS[type_.removesuffix("x2")]


def decoder(op: Op, format: Format) -> Callable[[Array], Array]:
    """Bits to values, honouring `.ftz`."""
    return (lambda bits: format.decode(format.flush(bits))) if op.has("ftz") else format.decode


def clamp(op: Op) -> Callable[[Array], Array]:
    """`.sat` or `.relu`, both of which commute with rounding."""
    if op.has("sat"):
        return lambda x: np.where(x > 0, np.minimum(x, 1), 0)
    if op.has("relu"):
        return lambda x: np.where(x <= 0, 0, x)
    return lambda x: x


def _lift(op: Op, meaning: Callable[..., Any], arity: int) -> Run:
    """Runs `meaning` on values: unpacks, flushes, clamps and rounds as the modifiers say."""
    format, rounding = format_of(op.type), op.pick(ROUNDINGS, "rn")
    decode, limit, ftz = decoder(op, format), clamp(op), op.has("ftz")

    def single(*inputs: Array) -> Array:
        bits = format.encode(limit(meaning(*map(decode, inputs))), rounding)
        return format.flush(bits) if ftz else bits

    def packed(*inputs: Array) -> Array:
        return pack(list(map(single, *(unpack(value, format.storage) for value in inputs))))

    return op.compute(packed if op.type.endswith("x2") else single, op.type, *[op.type] * arity)


_ARITY = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "rcp": 1, "sqrt": 1}


@form(
    f"add|sub|mul [{RND}] [ftz] [sat] f32",
    f"fma|mad {RND} [ftz] [sat] f32",
    f"div|rcp|sqrt {RND} [ftz] f32",
    f"add|sub|mul [{RND}] f64",
    f"fma|mad|div|rcp|sqrt {RND} f64",
    f"add|sub|mul [rn] [ftz] [sat] {HALVES}",
    f"fma rn [ftz] [sat] {HALVES}",
)
@form(f"fma rn [ftz] relu {HALVES}", f"fma rn [relu] {BFLOATS}", since="sm_80")
@form(f"add|sub|mul [rn] {BFLOATS}", since="sm_90")
@form(f"add|sub|mul [{RND}] [ftz] f32x2", f"fma {RND} [ftz] f32x2", since="sm_100")
def _arithmetic(op: Op) -> Run:
    name = "fma" if op.name == "mad" else op.name
    return _lift(
        op, partial(arithmetic.compute, name, format_of(op.type), op.pick(ROUNDINGS, "rn")), _ARITY[name]
    )


@form(f"add|sub [{RND}] [sat] f32 f16|bf16", f"fma {RND} [sat] f32 f16|bf16", since="sm_100")
def _mixed_precision(op: Op) -> Run:
    narrow, rounding, limit = format_of(op.type), op.pick(ROUNDINGS, "rn"), clamp(op)

    def apply(*inputs: Array) -> Array:
        values = [*map(narrow.decode, inputs[:-1]), F32.decode(inputs[-1])]
        return F32.encode(limit(arithmetic.compute(op.name, F32, rounding, *values)), rounding)

    return op.compute(apply, "f32", *[op.type] * (_ARITY[op.name] - 1), "f32")


@form(f"abs|neg [ftz] f32|{HALVES}", "abs|neg f64")
@form(f"abs|neg {BFLOATS}", since="sm_80")
def _sign(op: Op) -> Run:
    if op.name == "abs" and op.type == "f64":  # the one form whose NaN is specified: it is left as it is
        return _lift(op, lambda x: np.where(np.isnan(x), x, np.abs(x)), 1)
    return _lift(op, np.abs if op.name == "abs" else np.negative, 1)


@form("copysign f32|f64")
def _copy_sign(op: Op) -> Run:
    sign = format_of(op.type).sign
    return op.compute(lambda a, b: a & sign | b & sign - 1, op.type, op.type, op.type)


def extremum(name: str, keep_nan: bool, a: Array, b: Array) -> Array:
    """min or max, with -0 below +0."""
    pick = {"min": (np.fmin, np.minimum), "max": (np.fmax, np.maximum)}[name][keep_nan]
    result: Array = pick(a, b)
    least = np.minimum.reduce(np.abs(result), axis=None)
    if least > 0:  # no zero and no NaN
        return result
    if least != least and not keep_nan:  # C's fmin and fmax skip only a quiet NaN
        result = np.where(np.isnan(a), b, np.where(np.isnan(b), a, result))
    signs = unsigned(a) | unsigned(b) if name == "min" else unsigned(a) & unsigned(b)
    return np.where(a == b, signs.view(a.dtype), result)


@form("min|max [ftz] f32", "min|max f64")
@form("min|max [ftz] NaN f32", f"min|max [ftz] [NaN] {HALVES}", f"min|max [NaN] {BFLOATS}", since="sm_80")
@form(f"min|max [ftz] [NaN] xorsign abs f32|{HALVES}", f"min|max [NaN] xorsign abs {BFLOATS}", since="sm_86")
@form("min|max [ftz] [NaN] abs f32", since="sm_100")
def _min_max(op: Op) -> Run:
    pick = partial(extremum, op.name, op.has("NaN"))
    magnitudes, xorsign = op.has("abs"), op.has("xorsign")
    arity = len(op.take(3, 4) if op.type == "f32" else op.take(3)) - 1
    if xorsign != (magnitudes and arity == 2):
        raise op.invalid("two inputs take .xorsign and .abs together, and three take only .abs")
    if arity == 3:
        op.require("sm_100")

    def apply(*values: Array) -> Array:
        result = reduce(pick, map(np.abs, values) if magnitudes else values)
        return np.where(np.signbit(values[0]) ^ np.signbit(values[1]), -result, result) if xorsign else result

    return _lift(op, apply, arity)


def _is_subnormal(x: Array) -> Any:
    return (x != 0) & (np.abs(x) < np.finfo(x.dtype).tiny)


_CLASSES: dict[str, Callable[[Array], Any]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda x: ~np.isnan(x),
    "notanumber": np.isnan,
    "normal": lambda x: np.isfinite(x) & ~_is_subnormal(x),  # the ISA counts zeros as normal
    "subnormal": _is_subnormal,
}


@form(f"testp {'|'.join(_CLASSES)} f32|f64")
def _classify(op: Op) -> Run:
    test, format = _CLASSES[op.pick(_CLASSES)], format_of(op.type)
    return op.compute(lambda bits: test(format.decode(bits)), "pred", op.type)
