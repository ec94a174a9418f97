"""Conversions (PTX ISA, cvt and cvt.pack)."""

from collections.abc import Callable

import numpy as np

from tirx_cuda.emulator.isa.floating import RND, ROUNDINGS, clamp, format_of
from tirx_cuda.emulator.isa.op import Op, dtype_of
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.numerics import arithmetic
from tirx_cuda.emulator.numerics.arrays import Array, pack, unpack
from tirx_cuda.emulator.numerics.formats import BF16, F32, F64, FORMATS, SCALES, TO_INTEGER

_INTEGERS = "u8|u16|u32|u64|s8|s16|s32|s64"
_WHOLE = {f"{mode}i": TO_INTEGER[mode] for mode in ROUNDINGS}
_IRND = "|".join(_WHOLE)
_FP8, _FP6_FP4 = "e4m3x2|e5m2x2", "e2m3x2|e3m2x2|e2m1x2"
_FOURS = ("e4m3x4", "e5m2x4", "e2m3x4", "e3m2x4", "e2m1x4")
_STOCHASTIC = "sm_100a or sm_103a"


def _decoder(op: Op) -> Callable[[Array], Array]:
    """Here `.ftz` applies to float32 alone."""
    format = format_of(op.types[1])
    return (lambda bits: F32.decode(F32.flush(bits))) if format is F32 and op.has("ftz") else format.decode


def _encoder(op: Op) -> Callable[[Array], Array]:
    format, limit, finite = format_of(op.types[0]), clamp(op), op.has("satfinite")
    rounding, ftz = op.pick((*ROUNDINGS, "rna"), "rn"), format is F32 and op.has("ftz")

    def encode(x: Array) -> Array:
        bits = format.encode(limit(x), rounding, finite)
        return F32.flush(bits) if ftz else bits

    return encode


@form(f"cvt [sat] {_INTEGERS} {_INTEGERS}")
def _integer_to_integer(op: Op) -> Run:
    to, source = (np.iinfo(dtype_of(type_)) for type_ in op.types)
    low, high = max(to.min, source.min), min(to.max, source.max)
    if op.has("sat"):
        if (low, high) == (source.min, source.max):
            raise op.invalid(f".sat is not allowed here, as a .{op.types[0]} holds every .{op.type}")
        return op.compute(lambda a: np.clip(a, low, high).astype(to.dtype), *op.types, relaxed=True)
    return op.compute(lambda a: a.astype(to.dtype), *op.types, relaxed=True)


@form(f"cvt {RND} [ftz] [sat] f32 {_INTEGERS}", f"cvt {RND} [sat] f16|f64 {_INTEGERS}")
@form(f"cvt {RND} bf16 {_INTEGERS}", since="sm_90")
def _integer_to_float(op: Op) -> Run:
    format, rounding, encode = format_of(op.types[0]), op.pick(ROUNDINGS), _encoder(op)
    return op.compute(lambda a: encode(arithmetic.from_integer(a, format, rounding)), *op.types, relaxed=True)


@form(f"cvt {_IRND} [ftz] [sat] {_INTEGERS} f32", f"cvt {_IRND} [sat] {_INTEGERS} f16|f64")
@form(f"cvt {_IRND} {_INTEGERS} bf16", since="sm_90")
def _float_to_integer(op: Op) -> Run:
    to = np.iinfo(dtype_of(op.types[0]))
    decode = _decoder(op)
    whole = _WHOLE[op.pick(_WHOLE)]
    top_bit = to.min or to.max // 2 + 1
    for_nan = to.dtype.type(top_bit if to.bits == 64 or format_of(op.type) is F64 else 0)

    def convert(bits: Array) -> Array:
        x = whole(decode(bits))
        result = np.where(
            x >= float(to.max + 1), to.dtype.type(to.max), np.maximum(x, to.min).astype(to.dtype)
        )
        return np.where(np.isnan(x), for_nan, result)

    return op.compute(convert, *op.types, relaxed=True)


@form(
    f"cvt [{_IRND}] [ftz] [sat] f32 f32",
    f"cvt [{_IRND}] [sat] f16 f16",
    f"cvt [{_IRND}] [sat] f64 f64",
    "cvt [ftz] [sat] f32 f16",
    "cvt [ftz] [sat] f64 f32",
    "cvt [sat] f64 f16",
    f"cvt {RND} [ftz] [sat] f16 f32",
    f"cvt {RND} [ftz] [sat] f32 f64",
    f"cvt {RND} [sat] f16 f64",
    "cvt rn|rz satfinite f16 f32",
)
@form(
    f"cvt [{RND}] f32 bf16",
    f"cvt {RND} [ftz] bf16 f32",
    "cvt rn|rz relu [satfinite] f16|bf16 f32",
    "cvt rn|rz satfinite bf16 f32",
    "cvt rna [satfinite] tf32 f32",
    since="sm_80",
)
@form(
    f"cvt [{_IRND}] bf16 bf16",
    f"cvt [{RND}] ftz f32 bf16",
    f"cvt [{RND}] f16|f64 bf16",
    f"cvt [{RND}] bf16 f16",
    f"cvt {RND} bf16 f64",
    "cvt rn|rz [relu] tf32 f32",
    since="sm_90",
)
@form("cvt rn|rz [relu] satfinite tf32 f32", since="sm_100")
def _float_to_float(op: Op) -> Run:
    if op.modifiers == ["f32", "bf16"]:
        return op.compute(BF16.decode, *op.types)
    decode = _decoder(op)
    encode = _encoder(op)
    whole = _WHOLE.get(op.pick(_WHOLE), np.asarray)
    return op.compute(lambda bits: encode(whole(decode(bits))), *op.types, relaxed=True)


def _join(op: Op, low: Array, high: Array) -> Array:
    return low | high << 4 if op.types[0] == "e2m1x2" else pack([low, high])


@form("cvt rn|rz [relu] [satfinite] f16x2|bf16x2 f32", since="sm_80")
@form(f"cvt rn satfinite [relu] {_FP8} f32", since="sm_89")
@form(f"cvt rn satfinite [relu] {_FP6_FP4} f32", since="sm_100")
def _two_floats_to_pair(op: Op) -> Run:
    encode = _encoder(op)

    def convert(high: Array, low: Array) -> Array:
        return _join(op, encode(F32.decode(low)), encode(F32.decode(high)))

    return op.compute(convert, op.types[0], "f32", "f32", relaxed=True)


@form(f"cvt rn satfinite [relu] {_FP8} f16x2", f"cvt rn [relu] f16x2 {_FP8}", since="sm_89")
@form(
    f"cvt rn satfinite [relu] {_FP8} bf16x2",
    f"cvt rn [relu] bf16x2 {_FP8}",
    f"cvt rn satfinite [relu] {_FP6_FP4} f16x2|bf16x2",
    f"cvt rn [relu] f16x2|bf16x2 {_FP6_FP4}",
    since="sm_100",
)
def _pair_to_pair(op: Op) -> Run:
    source, encode = format_of(op.type), _encoder(op)

    def convert(bits: Array) -> Array:
        low, high = (bits & 15, bits >> 4) if op.type == "e2m1x2" else unpack(bits, source.storage)
        return _join(op, encode(source.decode(low)), encode(source.decode(high)))

    return op.compute(convert, *op.types, relaxed=True)


@form("cvt rs [relu] [satfinite] f16x2|bf16x2 f32", since=_STOCHASTIC)
def _pair_stochastically(op: Op) -> Run:
    format, limit, finite = format_of(op.types[0]), clamp(op), op.has("satfinite")
    choices = 1 << F32.mantissa_bits - format.mantissa_bits

    def convert(high: Array, low: Array, random: Array) -> Array:
        halves = zip((low, high), unpack(random, np.uint16), strict=True)
        values = [(limit(F32.decode(x)), (bits & choices - 1) / choices) for x, bits in halves]
        return pack([format.encode_stochastically(*value, finite) for value in values])

    return op.compute(convert, op.types[0], "f32", "f32", "b32")


@form(f"cvt rs [relu] satfinite {'|'.join(_FOURS)} f32", since=_STOCHASTIC)
def _four_stochastically(op: Op) -> Run:
    """Two values share 16 random bits, which the upper one reads backwards.

    The ISA says only which bits a pair gets. The order is as TIRx-harness's authors measured it on a B200.
    """
    format, limit = FORMATS[op.pick(_FOURS).removesuffix("x4")], clamp(op)
    destination, values, random = op.take(3)
    width = 4 if format.name == "e2m1" else 8
    write = op.target(destination, f"b{4 * width}")
    reads, read_random = op.sources(values, "f32", 4), op.source(random, "b32")
    op.computes = True

    def run(batch: Batch, lanes: Mask) -> None:
        octets = unpack(read_random(batch), np.uint8)
        low, high = map(pack, (octets[::2], octets[1::2]) if width == 4 else (octets[:2], octets[2:]))
        result = np.zeros((1, 1), f"u{width // 2}")
        for read, bits in zip(reads, (_backwards(high), high, _backwards(low), low), strict=True):
            code = format.encode_stochastically(limit(F32.decode(read(batch))), bits / 2**16, finite=True)
            result = result << width | code
        write(batch, lanes, result)

    return run


def _backwards(halves: Array) -> Array:
    return np.asarray(sum((halves >> bit & 1) << 15 - bit for bit in range(16)))


@form("cvt rz|rp [satfinite] ue8m0x2 f32|bf16x2", since="sm_100")
def _to_scales(op: Op) -> Run:
    """ue8m0 is a bare exponent: code c is 2**(c - 127), and 255 is NaN."""
    up, top = op.has("rp"), 254 if op.has("satfinite") else 255

    def scale(x: Array) -> Array:
        fraction, exponent = np.frexp(np.abs(x))
        code = np.where(x == 0, 0, np.clip(exponent + 126 + (up & (fraction > 0.5)), 0, top))
        return np.where(np.isnan(x), 255, np.where(np.isinf(x), top, code)).astype(np.uint8)

    if op.type == "f32":
        return op.compute(
            lambda a, b: pack([scale(F32.decode(b)), scale(F32.decode(a))]), "ue8m0x2", "f32", "f32"
        )
    return op.compute(lambda a: pack([scale(BF16.decode(half)) for half in unpack(a, np.uint16)]), *op.types)


@form("cvt rn bf16x2 ue8m0x2", since="sm_100")
def _from_scales(op: Op) -> Run:
    values = BF16.encode(SCALES["ue8m0"])
    return op.compute(lambda a: pack([values[code] for code in unpack(a, np.uint8)]), *op.types)


@form("cvt pack sat u16|s16 s32", "cvt pack sat u8|s8|u4|s4|u2|s2 s32 b32")
def _saturate_and_pack(op: Op) -> Run:
    bits = int(op.types[0][1:])
    low = -(1 << bits - 1) if op.types[0][0] == "s" else 0

    def convert(a: Array, b: Array, rest: Array | int = 0) -> Array:
        high_part, low_part = (np.clip(x, low, low + (1 << bits) - 1) & (1 << bits) - 1 for x in (a, b))
        return np.asarray(rest << 2 * bits | high_part << bits | low_part)

    return op.compute(convert, "u32", *["s32"] * len(op.types))
