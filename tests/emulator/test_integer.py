"""Integer and bit instructions against the ISA's pseudocode, written with Python's unbounded integers."""

import itertools

import numpy as np
import pytest

from tests.emulator.harness import evaluate


def operands(*dtypes):
    """Every combination of edge values, then random ones."""
    random = np.random.default_rng(0)
    edges = [0, 1, 2, 7, 31, 32, 33, 64, 255, -1, -2]
    columns = []
    for dtype in map(np.dtype, dtypes):
        top = 1 << 8 * dtype.itemsize - 1
        columns.append([value % (2 * top) for value in (*edges, top, top - 1)])
    rows = list(itertools.product(*columns))[:: 1 if len(dtypes) < 4 else 11]
    arrays = []
    for position, dtype in enumerate(map(np.dtype, dtypes)):
        chosen = np.array([row[position] for row in rows], f"u{dtype.itemsize}").view(dtype)
        arrays.append(np.concatenate([chosen, np.frombuffer(random.bytes(300 * dtype.itemsize), dtype)]))
    return arrays


def check(code, result, dtypes, reference):
    """`reference` returns None where the ISA leaves the result unspecified."""
    inputs = operands(*dtypes.split())
    actual = evaluate(code, result, *inputs, checks=False)  # which would report a division by zero
    for got, *values in zip(actual.tolist(), *(x.tolist() for x in inputs), strict=True):
        expected = reference(*values)
        assert expected is None or (got - expected) % (1 << 8 * actual.itemsize) == 0, (
            code,
            values,
            got,
            expected,
        )


def signed(value, bits):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def clamp(value, low=-(2**31), high=2**31 - 1):
    return max(low, min(high, value))


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("type_", ["u16", "s16", "u32", "s32", "u64", "s64"])
def test_arithmetic(type_):
    bits = int(type_[1:])
    kind = "ui"[type_[0] == "s"]
    t = f"{kind}{bits // 8}"
    binary = {
        "add": lambda a, b: a + b,
        "sub": lambda a, b: a - b,
        "min": min,
        "max": max,
        "mul.lo": lambda a, b: a * b,
        "mul.hi": lambda a, b: a * b >> bits,
        "div": lambda a, b: quotient(a, b) if b else None,
        "rem": lambda a, b: a - b * quotient(a, b) if b else None,
    }
    for name, reference in binary.items():
        check(f"{name}.{type_}", t, f"{t} {t}", reference)
    check(f"mad.hi.{type_}", t, f"{t} {t} {t}", lambda a, b, c: (a * b >> bits) + c)
    check(f"sad.{type_}", t, f"{t} {t} {t}", lambda a, b, c: abs(a - b) + c)
    check(f"shr.{type_}", t, f"{t} u4", lambda a, n: a >> min(n, bits))
    check(f"shl.b{bits}", t, f"{t} u4", lambda a, n: a << min(n, bits))
    if bits < 64:
        wide = f"{kind}{bits // 4}"
        check(f"mad.wide.{type_}", wide, f"{t} {t} {wide}", lambda a, b, c: a * b + c)
    for name, reference in {"lt": int.__lt__, "ge": int.__ge__, "ne": int.__ne__}.items():
        check(f"setp.{name}.{type_}", bool, f"{t} {t}", reference)


def parts(value, bits, is_signed):
    fields = [value >> shift & (1 << bits) - 1 for shift in range(0, 32, bits)]
    return [signed(field, bits) if is_signed else field for field in fields]


def dot(left, right):
    return sum(x * y for x, y in zip(left, right, strict=True))


def extract(a, start, length, bits, is_signed):
    start, length = start & 255, length & 255
    sign = a >> min(start + length - 1, bits - 1) & 1 if is_signed and length else 0
    return sum((a >> start + i & 1 if i < length and start + i < bits else sign) << i for i in range(bits))


def insert(a, b, start, length, bits):
    for i in range(length & 255):
        if (at := (start & 255) + i) < bits:
            b = b & ~(1 << at) | (a >> i & 1) << at
    return b


def nth_set(mask, base, offset):
    if base > 31:
        return None
    positions = [base] if offset == 0 else range(base, 32) if offset > 0 else range(base, -1, -1)
    found = [at for at in positions if mask >> at & 1]
    return found[max(abs(offset), 1) - 1] if len(found) >= max(abs(offset), 1) else -1


def permute(a, b, selectors):
    octets = [(b << 32 | a) >> 8 * (selector & 7) & 255 for selector in selectors]
    return sum(
        (255 * (octet >> 7) if s & 8 else octet) << 8 * i
        for i, (s, octet) in enumerate(zip(selectors, octets, strict=True))
    )


def halves(function, a, b):
    low, high = (function(x, y) & 0xFFFF for x, y in zip(parts(a, 16, True), parts(b, 16, True), strict=True))
    return high << 16 | low


CASES = {
    "abs.s32": ("i4", "i4", abs),
    "neg.s64": ("i8", "i8", lambda a: -a),
    "not.b16": ("u2", "u2", lambda a: ~a),
    "cnot.b32": ("u4", "u4", lambda a: a == 0),
    "add.sat.s32": ("i4", "i4 i4", lambda a, b: clamp(a + b)),
    "sub.sat.s32": ("i4", "i4 i4", lambda a, b: clamp(a - b)),
    "mad.hi.sat.s32": ("i4", "i4 i4 i4", lambda a, b, c: clamp((a * b >> 32) + c)),
    "mul24.lo.s32": ("i4", "i4 i4", lambda a, b: signed(a, 24) * signed(b, 24)),
    "mad24.hi.u32": ("u4", "u4 u4 u4", lambda a, b, c: (a % 2**24 * (b % 2**24) >> 16) + c),
    "add.s16x2": ("u4", "u4 u4", lambda a, b: halves(int.__add__, a, b)),
    "min.relu.s16x2": ("u4", "u4 u4", lambda a, b: halves(lambda x, y: max(min(x, y), 0), a, b)),
    "max.relu.s32": ("i4", "i4 i4", lambda a, b: max(a, b, 0)),
    "dp4a.s32.u32": ("i4", "u4 u4 i4", lambda a, b, c: c + dot(parts(a, 8, True), parts(b, 8, False))),
    "dp2a.hi.u32.s32": (
        "i4",
        "u4 u4 i4",
        lambda a, b, c: c + dot(parts(a, 16, False), parts(b, 8, True)[2:]),
    ),
    "popc.b64": ("u4", "u8", int.bit_count),
    "clz.b32": ("u4", "u4", lambda a: 32 - a.bit_length()),
    "clz.b64": ("u4", "u8", lambda a: 64 - a.bit_length()),
    "brev.b32": ("u4", "u4", lambda a: int(f"{a:032b}"[::-1], 2)),
    "brev.b64": ("u8", "u8", lambda a: int(f"{a:064b}"[::-1], 2)),
    "bfind.s64": ("u4", "i8", lambda a: max(a, ~a).bit_length() - 1),
    "bfind.shiftamt.u32": ("u4", "u4", lambda a: 32 - a.bit_length() if a else -1),
    "fns.b32": ("u4", "u4 u4 i4", nth_set),
    "bfe.u32": ("u4", "u4 u4 u4", lambda *x: extract(*x, 32, False)),
    "bfe.s32": ("u4", "u4 u4 u4", lambda *x: extract(*x, 32, True)),
    "bfe.s64": ("u8", "u8 u4 u4", lambda *x: extract(*x, 64, True)),
    "bfi.b32": ("u4", "u4 u4 u4 u4", lambda *x: insert(*x, 32)),
    "bfi.b64": ("u8", "u8 u8 u4 u4", lambda *x: insert(*x, 64)),
    "szext.wrap.s32": ("u4", "u4 u4", lambda a, n: signed(a, n % 32) if n % 32 else 0),
    "szext.clamp.u32": ("u4", "u4 u4", lambda a, n: a % (1 << min(n, 32))),
    "bmsk.clamp.b32": ("u4", "u4 u4", lambda at, n: (1 << min(n, 32)) - 1 << min(at, 32)),
    "bmsk.wrap.b32": ("u4", "u4 u4", lambda at, n: (1 << n % 32) - 1 << at % 32),
    "shf.l.wrap.b32": ("u4", "u4 u4 u4", lambda a, b, n: (b << 32 | a) << n % 32 >> 32),
    "shf.r.clamp.b32": ("u4", "u4 u4 u4", lambda a, b, n: (b << 32 | a) >> min(n, 32)),
    "lop3.b32 $0, $1, $2, $3, (0xF0 & 0xCC) ^ 0xAA;": ("u4", "u4 u4 u4", lambda a, b, c: a & b ^ c),
    "prmt.b32": ("u4", "u4 u4 u4", lambda a, b, c: permute(a, b, parts(c, 4, False)[:4])),
    "prmt.b32 $0, $1, $2, 0x7b40;": ("u4", "u4 u4", lambda a, b: permute(a, b, [0, 4, 11, 7])),
    "prmt.b32.f4e": ("u4", "u4 u4 u4", lambda a, b, c: (b << 32 | a) >> 8 * (c & 3)),
    "prmt.b32.b4e": ("u4", "u4 u4 u4", lambda a, b, c: permute(a, b, [(c % 4 - i) % 8 for i in range(4)])),
    "prmt.b32.ecl": ("u4", "u4 u4 u4", lambda a, b, c: permute(a, b, [max(i, c % 4) for i in range(4)])),
    "prmt.b32.ecr": ("u4", "u4 u4 u4", lambda a, b, c: permute(a, b, [min(i, c % 4) for i in range(4)])),
    "vabsdiff4.u32.u32.u32.add": (
        "u4",
        "u4 u4 u4",
        lambda a, b, c: (
            c + sum(abs(x - y) for x, y in zip(parts(a, 8, False), parts(b, 8, False), strict=True))
        ),
    ),
    "vadd2.s32.s32.s32.sat": (
        "u4",
        "u4 u4 u4",
        lambda a, b, _: halves(lambda x, y: clamp(x + y, -32768, 32767), a, b),
    ),
    "vavrg2.s32.s32.s32": (
        "u4",
        "u4 u4 u4",
        lambda a, b, _: halves(lambda x, y: x + y - quotient(x + y, 2), a, b),
    ),
    "vset2.s32.s32.lt": ("u4", "u4 u4 u4", lambda a, b, _: halves(int.__lt__, a, b)),
    "vsub.s32.u32.s32.sat": ("i4", "u4 i4", lambda a, b: clamp(a - b)),
    "slct.u32.s32": ("u4", "u4 u4 i4", lambda a, b, c: a if c >= 0 else b),
    "set.lt.u32.s32": ("u4", "i4 i4", lambda a, b: -(a < b)),
    "set.hs.f32.u64": ("u4", "u8 u8", lambda a, b: 0x3F800000 * (a >= b)),
    "cvt.s64.s8": ("i8", "u4", lambda a: signed(a, 8)),
    "cvt.s8.u32": ("i4", "u4", lambda a: signed(a, 8)),
    "cvt.sat.u8.s32": ("u4", "i4", lambda a: clamp(a, 0, 255)),
    "cvt.sat.s32.u64": ("i4", "u8", clamp),
    "cvt.pack.sat.s16.s32": (
        "u4",
        "i4 i4",
        lambda a, b: clamp(a, -32768, 32767) << 16 | clamp(b, -32768, 32767) & 0xFFFF,
    ),
    "cvt.pack.sat.u4.s32.b32": (
        "u4",
        "i4 i4 u4",
        lambda a, b, c: c << 8 | clamp(a, 0, 15) << 4 | clamp(b, 0, 15),
    ),
    "mov.b64 $0, {$1, $2};": ("u8", "u4 u4", lambda low, high: high << 32 | low),
    "mov.b64 {_, _, $0, _}, $1;": ("u2", "u8", lambda a: a >> 32),
}


@pytest.mark.parametrize("code", CASES)
def test_instruction(code):
    check(code, *CASES[code])


@pytest.mark.parametrize(
    ("code", "reference"),
    [
        ("add.cc.u64 $0, $3, $5; addc.cc.u64 $1, $4, $6; addc.u64 $2, 0, 0;", lambda a, b: a + b),
        ("sub.cc.u64 $0, $3, $5; subc.cc.u64 $1, $4, $6; subc.u64 $2, 0, 0;", lambda a, b: a - b),
        (
            "mad.lo.cc.u64 $0, $3, $5, $4; madc.hi.cc.u64 $1, $3, $5, $6; addc.u64 $2, 0, 0;",
            lambda a, b: a % 2**64 * (b % 2**64) + (a >> 64) + (b >> 64 << 64),
        ),
    ],
)
def test_carry_chains(code, reference):
    inputs = operands(*["u8"] * 4)
    outputs = evaluate(code, ["u8"] * 3, *inputs)
    for low, middle, high, a0, a1, b0, b1 in zip(*(x.tolist() for x in outputs + inputs), strict=True):
        assert high << 128 | middle << 64 | low == reference(a1 << 64 | a0, b1 << 64 | b0) % 2**192


def test_setp_gives_a_result_and_its_complement_merged_with_a_third():
    a, b = operands("i4", "i4")
    c = np.arange(len(a)) % 3 == 0
    p, q = evaluate("setp.lt.and.s32 $0|$1, $2, $3, !$4;", [bool, bool], a, b, c)
    np.testing.assert_array_equal(p, (a < b) & ~c)
    np.testing.assert_array_equal(q, (a >= b) & ~c)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("~0 >> 60", 15),
        ("-1 >> 60", -1),
        ("-1U >> 60", 15),
        ("(1 << 63) >> 63", -1),
        ("0x8000000000000000 >> 63", 1),
        ("((.s64)0x8000000000000000) >> 63", -1),
        ("((.u64)-2) / 2", 2**63 - 1),
        ("-7 / 2", -3),
        ("-7 % 5", (2**64 - 7) % 5),
        ("(1 << 62) * 4 / 2", 0),
        ("(-1 < 0) + 2 * (-1 < 0U) + 4 * (1.5 >= 1.0)", 5),
        ("!5 + !0", 1),
        ("1 | 2 == 2 && 0 || 3 != 4", 1),
        ("0 ? 1 : 2 > 1 ? WARP_SZ : 4", 32),
    ],
)
def test_constant_expressions_are_signed_or_unsigned_64_bit(expression, expected):
    assert (evaluate(f"mov.s64 $0, {expression};", "i8") == expected).all()
