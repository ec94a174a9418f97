"""Floating-point arithmetic and conversions against exact fractions and ml_dtypes."""

import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.emulator.harness import evaluate

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)

DTYPES = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
MODES = ["rn", "rz", "rm", "rp"]
TO_WHOLE = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def rounded(exact, name, mode):
    """A non-zero fraction rounded to a format, as IEEE 754 defines it."""
    info = ml_dtypes.finfo(DTYPES[name])
    exponent = abs(exact).numerator.bit_length() - exact.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > abs(exact)
    unit = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    magnitude = abs(TO_WHOLE[mode](exact / unit)) * unit
    if magnitude > Fraction(float(info.max)):
        magnitude = math.inf if mode in ("rn", "rp" if exact > 0 else "rm") else info.max
    return float(magnitude) if exact > 0 else -float(magnitude)


def samples(name, count=600, seed=0):
    """Random bit patterns, numbers near 1 with short and with full significands, and the edges."""
    dtype, random = np.dtype(DTYPES[name]), np.random.default_rng(seed)
    info = ml_dtypes.finfo(dtype)
    edges = [0.0, 1.0, math.inf, math.nan, float(info.max), float(info.tiny), float(info.smallest_subnormal)]
    short = np.ldexp(random.integers(-64, 64, count // 4), random.integers(-info.nmant - 6, 3, count // 4))
    groups = [
        random.choice(edges + [-edge for edge in edges], count // 4),
        random.normal(size=count // 4),
        short,
    ]
    bits = np.frombuffer(random.bytes(count // 4 * dtype.itemsize), dtype)
    return random.permutation(np.concatenate([*(group.astype(dtype) for group in groups), bits]))


def assert_same(actual, expected):
    """Equal, with the same sign of zero; any NaN matches any other."""
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
OPERATIONS["fma"] = lambda a, b, c: a * b + c


def ieee(operation, name, mode, *values):
    function, values = OPERATIONS[operation], [np.float64(value) for value in values]
    if operation == "fma" and np.isfinite(values[:2]).all() and np.isinf(values[2]):
        return values[2]
    if not np.isfinite(values).all() or (operation == "div" and values[1] == 0):
        return function(*values)
    if exact := function(*map(Fraction, values)):
        return rounded(exact, name, mode)
    if operation in ("mul", "div"):
        return function(*values)
    first = values[0] * values[1] if operation == "fma" else values[0]
    signs = np.signbit([first, -values[-1] if operation == "sub" else values[-1]])
    return -0.0 if (signs.any() if mode == "rm" else signs.all()) else 0.0


def check_operation(operation, name, mode, *inputs):
    actual = evaluate(f"{operation}.{mode}.{name}", DTYPES[name], *inputs)
    assert_same(actual, [ieee(operation, name, mode, *values) for values in zip(*inputs, strict=True)])


@pytest.mark.parametrize(
    ("operation", "name", "mode"),
    [(operation, name, mode) for operation in OPERATIONS for name in ("f32", "f64") for mode in MODES]
    + [(operation, name, "rn") for operation in ("add", "sub", "mul", "fma") for name in ("f16", "bf16")],
)
def test_arithmetic_is_correctly_rounded(operation, name, mode):
    inputs = [samples(name, seed=seed) for seed in range(3 if operation == "fma" else 2)]
    inputs[-1][:50] = -(inputs[0] * inputs[1] if operation == "fma" else inputs[0])[:50]  # cancellation
    check_operation(operation, name, mode, *inputs)


@pytest.mark.parametrize("name", ["f32", "bf16", "f64"])
def test_fma_rounds_once(name):
    """The product is exactly a tie, and the addend is too small for a wider sum to keep."""
    dtype, bits = DTYPES[name], ml_dtypes.finfo(DTYPES[name]).nmant
    a = np.array([1 + 2.0**-bits, 1 + 3 * 2.0**-bits] * 2, dtype)
    check_operation(
        "fma", name, "rn", a, np.full(4, 1.5, dtype), np.repeat([2.0**-120, -(2.0**-120)], 2).astype(dtype)
    )


@pytest.mark.parametrize("exponent", [0, -70, 64], ids=["ordinary", "underflow", "overflow"])
@pytest.mark.parametrize("bits", [12, 13])
def test_fma_of_short_factors(bits, exponent):
    random = np.random.default_rng(0)
    a, b = np.ldexp(random.integers(2 ** (bits - 1), 2**bits, (2, 200)), exponent + 1 - bits).astype("f4")
    c = -np.minimum(np.ldexp(random.uniform(1, 4, 200), 2 * exponent), np.finfo("f4").max).astype("f4")
    check_operation("fma", "f32", "rn", a, b, c)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["f32", "f64"])
def test_square_root_and_reciprocal(name, mode):
    x = np.abs(samples(name))
    x = x[np.isfinite(x) & (x > 0)]
    scaled = [Fraction(float(value)) * 4**1200 for value in x]
    roots = [Fraction(2 * math.isqrt(int(s)) + (math.isqrt(int(s)) ** 2 != s), 2**1201) for s in scaled]
    assert_same(evaluate(f"sqrt.{mode}.{name}", x.dtype, x), [rounded(root, name, mode) for root in roots])
    assert_same(
        evaluate(f"rcp.{mode}.{name}", x.dtype, x), [ieee("div", name, mode, 1, value) for value in x]
    )


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_packed_forms_work_on_each_half(name):
    a, b, c = (samples(name, seed=seed) for seed in range(3))

    def packed(opcode, *inputs):
        return evaluate(f"{opcode}.{name}x2", "u4", *(x.view("u4") for x in inputs)).view(a.dtype)

    fused = np.array([ieee("fma", name, "rn", *values) for values in zip(a, b, c, strict=True)])
    assert_same(packed("fma.rn", a, b, c), fused)
    assert_same(packed("fma.rn.relu", a, b, c), np.where(fused <= 0, 0, fused))
    assert_same(packed("neg", a), -a)
    np.testing.assert_array_equal(packed("max.NaN", a, b).astype("f4"), np.maximum(a, b).astype("f4"))
    np.testing.assert_array_equal(packed(f"set.gt.{name}x2", a, b).astype("f4"), a > b)
    low, high = evaluate(f"setp.leu.{name}x2 $0|$1, $2, $3;", [bool, bool], a.view("u4"), b.view("u4"))
    np.testing.assert_array_equal(np.stack([low, high], axis=1).ravel(), ~(a > b))
    tolerance = float(ml_dtypes.finfo(a.dtype).eps)
    np.testing.assert_allclose(packed("tanh.approx", a).astype("f8"), np.tanh(a.astype("f8")), tolerance)


def floats(*values):
    return np.array(values, np.float32)


NAN, INF, TINY = math.nan, math.inf, 2.0**-140


@pytest.mark.parametrize(
    ("opcode", "inputs", "expected"),
    [
        ("min.f32", [(NAN, 1, NAN, 0.0, -0.0), (2, NAN, NAN, -0.0, 0.0)], (2, 1, NAN, -0.0, -0.0)),
        ("max.f32", [(NAN, 1, 0.0, -0.0), (2, NAN, -0.0, 0.0)], (2, 1, 0.0, 0.0)),
        ("max.NaN.f32", [(NAN, 1, 3), (2, NAN, 4)], (NAN, NAN, 4)),
        ("max.xorsign.abs.f32", [(-3, -1), (2, -5)], (-3, 5)),
        ("min.abs.f32", [(-3,), (2,), (-1,)], (1,)),
        ("add.f32", [(TINY,), (TINY,)], (2 * TINY,)),
        ("add.ftz.f32", [(TINY, -TINY), (TINY, -TINY)], (0.0, -0.0)),
        ("mul.ftz.f32", [(2.0**-100,), (-(2.0**-30),)], (-0.0,)),
        ("add.sat.f32", [(0.5, 0.5, -3, NAN), (0.25, 2, 1, 1)], (0.75, 1, 0, 0)),
        ("copysign.f32", [(-1, 1), (5, -7)], (-5, 7)),
        ("div.approx.f32", [(6, 2.0**127, INF), (3, 2.0**127, 2.0**127)], (2, 0, NAN)),
        ("div.full.f32", [(2.0**127,), (2.0**127,)], (1,)),
        ("ex2.approx.f32", [(-INF, 0, 3, -140, INF)], (0, 1, 8, TINY, INF)),
        ("ex2.approx.ftz.f32", [(-140,)], (0,)),
        ("lg2.approx.f32", [(0, 8, -1)], (-INF, 3, NAN)),
        ("rsqrt.approx.f32", [(0.0, -0.0, 4, INF)], (INF, -INF, 0.5, 0)),
        ("cos.approx.f32", [(0, INF)], (1, NAN)),
        ("cvt.rni.f32.f32", [(0.5, 1.5, -0.25)], (0, 2, -0.0)),
        ("cvt.rna.tf32.f32", [(1 + 2.0**-11, -1 - 2.0**-11, 1 + 2.0**-12)], (1 + 2.0**-10, -1 - 2.0**-10, 1)),
        ("cvt.rn.tf32.f32", [(1 + 2.0**-11,)], (1,)),
    ],
)
def test_cases_that_the_isa_spells_out(opcode, inputs, expected):
    assert_same(evaluate(opcode, "f4", *(floats(*values) for values in inputs)), expected)


def test_a_new_nan_is_the_gpu_s_canonical_one():
    assert evaluate("sub.f32", "u4", floats(INF), floats(INF))[0] == 0x7FFFFFFF
    assert evaluate("cvt.rn.bf16.f32", "u2", floats(-NAN))[0] == 0x7FFF


def test_comparisons_and_classes():
    a, b = samples("f32"), samples("f32", seed=1)
    unordered = np.isnan(a) | np.isnan(b)
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        ordered = getattr(operator, name)(a, b) & ~unordered
        np.testing.assert_array_equal(evaluate(f"setp.{name}.f32", bool, a, b), ordered)
        np.testing.assert_array_equal(evaluate(f"setp.{name}u.f32", bool, a, b), ordered | unordered)
    np.testing.assert_array_equal(evaluate("setp.nan.f32", bool, a, b), unordered)
    assert evaluate("testp.subnormal.f32", bool, floats(0, TINY, 1, NAN)).tolist() == [
        False,
        True,
        False,
        False,
    ]
    assert evaluate("testp.normal.f32", bool, floats(0, TINY, 1, INF)).tolist() == [True, False, True, False]


def test_blackwell_s_packed_and_mixed_forms():
    a, b, halves = samples("f32"), samples("f32", seed=1), samples("bf16")
    assert_same(evaluate("mul.rn.f32x2", "u8", a.view("u8"), b.view("u8")).view("f4"), a * b)
    assert_same(evaluate("add.rn.f32.bf16", "f4", halves, b), halves.astype("f4") + b)


def converted(value, name, mode):
    return rounded(Fraction(value), name, mode) if math.isfinite(value) and value else value


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("to", "source"), [("f32", "f64"), ("f16", "f64"), ("bf16", "f64"), ("f16", "f32"), ("bf16", "f32")]
)
@quick
@given(data=st.data())
def test_narrowing(to, source, mode, data):
    drawn = np.array(data.draw(st.lists(st.floats(width=int(source[1:])), min_size=1)), DTYPES[source])
    # The ties of the narrow format, and their neighbours in the wide one.
    exact = samples(to, 40)
    ties = (exact.astype(drawn.dtype) + np.nextafter(exact, exact.dtype.type(INF)).astype(drawn.dtype)) / 2
    x = np.concatenate([drawn, ties, np.nextafter(ties, 0), np.nextafter(ties, INF)])
    assert_same(
        evaluate(f"cvt.{mode}.{to}.{source}", DTYPES[to], x), [converted(v, to, mode) for v in x.tolist()]
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("to", ["f64", "f32", "f16", "bf16"])
@quick
@given(values=st.lists(st.integers(0, 2**64 - 1)))
def test_integers_to_floats(to, mode, values):
    bits = np.array([*values, 2**63 + 2**39 + 1, 2**64 - 1, 2**24 + 1, 0], "u8")
    for type_, x in {"u64": bits, "s64": bits.view("i8"), "s32": bits.view("i4")}.items():
        actual = evaluate(f"cvt.{mode}.{to}.{type_}", DTYPES[to], x)
        assert_same(actual, [converted(value, to, mode) for value in x.tolist()])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("to", "dtype"), [("s16", "i2"), ("u32", "u4"), ("s32", "i4"), ("u64", "u8"), ("s64", "i8")]
)
@quick
@given(values=st.lists(st.floats(width=32, allow_nan=False)))
def test_floats_to_integers_saturate(to, dtype, mode, values):
    x, info = floats(*values, 2.5, -0.5, 2.0**31, 2.0**63, 2.0**64), np.iinfo(dtype)
    expected = [
        max(info.min, min(info.max, TO_WHOLE[mode](v) if math.isfinite(v) else v)) for v in x.tolist()
    ]
    assert evaluate(f"cvt.{mode}i.{to}.f32", dtype, x).tolist() == expected


def test_nan_to_integer():
    assert evaluate("cvt.rzi.s32.f32", "i4", floats(NAN))[0] == 0
    assert evaluate("cvt.rzi.s32.f64", "i4", np.array([NAN]))[0] == -(2**31)
    assert evaluate("cvt.rzi.u64.f32", "u8", floats(NAN))[0] == 2**63


@pytest.mark.parametrize("name", ["f16", "bf16"])
def test_every_half_widens_and_comes_back(name):
    x = np.arange(2**16, dtype="u2").view(DTYPES[name])
    wide = evaluate(f"cvt.f32.{name}", "f4", x)
    assert_same(wide, x.astype("f4"))
    assert_same(evaluate(f"cvt.rn.{name}x2.f32", "u4", wide[1::2], wide[::2]).view(x.dtype), x)


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "e3m2", "e2m3"])
def test_small_formats_against_ml_dtypes(name):
    dtype, info = DTYPES[name], ml_dtypes.finfo(DTYPES[name])
    codes = np.arange(1 << info.bits, dtype="u1")
    assert_same(evaluate(f"cvt.rn.f16x2.{name}x2", "u4", codes.view("u2")).view("f2"), codes.view(dtype))
    x = np.arange(2**16, dtype="u2").view("f2")
    x = x if info.bits == 8 else x[~np.isnan(x)]
    expected = np.clip(x.astype("f4"), -float(info.max), float(info.max)).astype(dtype)
    wide = x.astype("f4")
    assert_same(evaluate(f"cvt.rn.satfinite.{name}x2.f32", "u2", wide[1::2], wide[::2]).view(dtype), expected)
    if info.bits == 8:
        assert_same(evaluate(f"cvt.rn.satfinite.{name}x2.f16x2", "u2", x.view("u4")).view(dtype), expected)


def test_fp4_and_scale_formats():
    x = np.linspace(-7, 7, 114, dtype="f4")
    packed = evaluate("cvt.rn.satfinite.e2m1x2.f32", "u1", x[1::2], x[::2])
    assert_same(evaluate("cvt.rn.f16x2.e2m1x2", "u4", packed).view("f2"), x.astype(DTYPES["e2m1"]))
    for mode, expected in {"rz": [2, 4], "rp": [4, 4]}.items():
        scales = evaluate(f"cvt.{mode}.satfinite.ue8m0x2.f32", "u2", floats(4), floats(3))
        assert_same(scales.view(ml_dtypes.float8_e8m0fnu), expected)
        assert_same(evaluate("cvt.rn.bf16x2.ue8m0x2", "u4", scales).view(DTYPES["bf16"]), expected)


@pytest.mark.parametrize(
    ("name", "dtype", "dropped"), [("f16", np.float16, 13), ("bf16", ml_dtypes.bfloat16, 16)]
)
def test_stochastic_rounding_adds_the_random_bits_to_those_that_it_drops(name, dtype, dropped):
    generator = np.random.default_rng(0)
    x = (generator.uniform(0.01, 100, (2, 500)) * generator.choice([-1, 1], (2, 500))).astype("f4")
    random = generator.integers(1 << dropped, size=(2, 500), dtype="u4")
    result = evaluate(f"cvt.rs.{name}x2.f32", "u4", x[1], x[0], random[1] << 16 | random[0])
    expected = (x.view("u4") + random >> dropped << dropped).view("f4")
    assert (result.view(dtype).reshape(-1, 2).T.astype("f4") == expected).all()


@pytest.mark.parametrize("name", ["8_e4m3fn", "8_e5m2", "6_e2m3fn", "6_e3m2fn", "4_e2m1fn"])
def test_stochastic_rounding_to_small_formats_has_no_bias(name):
    dtype, width = getattr(ml_dtypes, f"float{name}"), 4 if name[0] == "4" else 8
    every = np.arange(1 << 16, dtype="u4")
    random = every * 0x10001 if width == 8 else (every & 255) * 0x101 | (every >> 8) * 0x1010000
    values = [1.0 + 5 / 64, -2.0 - 3 / 32, 3 / 1024, 1e9]
    code = f"cvt.rs.satfinite.{name[2:6]}x4.f32 $0, {{$1, $2, $3, $4}}, $5;"
    result = evaluate(code, f"u{width // 2}", *(np.full(1 << 16, x, "f4") for x in values), random)
    codes = [(result >> width * place & (1 << width) - 1).astype("u1") for place in (3, 2, 1, 0)]
    rounded = np.array(codes).view(dtype).astype("f8")
    assert rounded.mean(axis=1).tolist() == [*values[:3], float(ml_dtypes.finfo(dtype).max)]
    assert (np.diff(np.abs(rounded[1])) >= 0).all()
    assert (np.diff(rounded[0]) < 0).any()  # it reads its bits backwards


def test_satfinite_and_relu():
    x = floats(1e9, -INF, -1, NAN)
    assert_same(evaluate("cvt.rn.satfinite.f16.f32", "f2", x), [65504, -65504, -1, NAN])
    assert_same(evaluate("cvt.rn.relu.f16.f32", "f2", x), [INF, 0, 0, NAN])


@pytest.mark.parametrize("name", ["min", "max"])
@pytest.mark.parametrize(
    ("type_", "signalling", "one"),
    [("bf16", 0x7F81, 0x3F80), ("f32", 0x7F800001, 0x3F800000), ("f64", 0x7FF0000000000001, 0x3FF << 52)],
)
def test_min_and_max_skip_a_signalling_nan_too(name, type_, signalling, one):
    bits = int(type_[-2:])
    setup = f"{{ .reg .b{bits} s, n; mov.b{bits} s, {signalling}; mov.b{bits} n, {one};"
    code = f"{setup} {name}.{type_} $0, s, n; {name}.{type_} $1, n, s; }}"
    assert (np.array(evaluate(code, [f"u{bits // 8}"] * 2)) == one).all()


def test_abs_passes_a_double_nan_through():
    bits = np.array([0xFFF8000000000123, 0xBFF << 52], "u8")
    assert evaluate("abs.f64", "u8", bits).tolist() == [0xFFF8000000000123, 0x3FF << 52]
