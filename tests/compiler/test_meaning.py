"""A kernel's text means what it means in Python, on NumPy's scalars."""

import numpy as np
import pytest
import torch
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx

import tirx_cuda as tc
from scripts.fuzz.judge import bump, bump_both
from tests.compiler.support import disagreement, in_threads, parse, run

VISIT = '\n    C[t, 9] = C[t, 9] * 3 + T.Cast("int32", i)'
P = "C.ptr_to([t, 1])"

CONTROL_FLOW = [
    "for i in range(6, -1, -1):\n    A[t, i] = A[t, i] + A[t, i + 1]",
    "for i in T.unroll(0, 16, step=3):" + VISIT,
    "for i in T.unroll(9, 0, step=-4):" + VISIT,
    "for i in T.unroll(n & 7):" + VISIT,
    "for i in T.vectorized(2, 10, step=2):\n    B[t, i] = A[t, i]",
    "for i in range(t * 9, 4, 1 - t * 3):" + VISIT,
    "for i in range(T.uint32(t * 9), T.uint32(4), T.uint32(2)):" + VISIT,
    "left = 6\nfor i in range(left):\n    left = left - 1" + VISIT,
    "for r in range(3):\n  for i in T.unroll(4):\n    if i == r + t:\n      break" + VISIT,
    "for r in range(3):\n  for i in T.vectorized(4):\n    if i == r + t:\n      continue" + VISIT,
    "for r in range(3):\n  for i in range(1):\n    if r == t:\n      break" + VISIT,
    "i = 0\nfor i in range(9):\n    if i > 3 + t:\n        break\nC[t, 0] = i",
    "for i in range(4):\n    if i > t:\n        i = 7" + VISIT,
    "a, b = C[t, 0], C[t, 1]\nif a != b:\n    a, b = b, a\nC[t, 0], C[t, 1] = a, b",
    "a, b = C[t, 0], C[t, 1]\nfor i in range(3):\n    a, b = next_pair(a, b)\nC[t, 0] = C[t, 2] = a - b",
    "k = t\nk, C[t, k] = 5, 6",
    "for i in range(3):\n    n += 2\nC[t, 0] = n",
    "x: T.let = C[t, 0]\nif t == 0:\n    x = 3\nC[t, 1] = x",
    "total, count = 0, 0\nfor i in range(3):\n    total += A[t, i]\n    count += 1\nB[t, count] = total",
    'if t < 1 and T.reinterpret("int32", A[t * 99, 0]) != 5:\n    C[t, 0] = 1',
    "for j in T.vectorized(4):\n    C[t, j] = 1 if j < 1 and A[t, j * 999] != T.float32(7) else 2",
    "acc = 0\nfor i in range(3):\n    acc: T.int32 = acc + C[t, i]\nC[t, 0] = acc",
    "if t in [1, 2]:\n    C[t, 0] = 1\nif t not in range(1, 4):\n    C[t, 1] = 2",
    "C[t, 0] = 1 if t != 0 and C[t, 1] // t != 5 else 2",
    'if T.Cast("int8", T.int16(32767)) < D[t, 0]:\n    C[t, 0] = T.max(C[t, 1] & T.int32(-2147483648), n)',
    "if t == 0:\n    return\nC[t, 0] = 1",
]
EFFECTS = [
    f"C[t, 0] = C[t, 1] * 100 + bump({P})",
    f"if C[t, 1] == bump({P}) - 1:\n    C[t, 0] = 1",
    f"C[t, C[t, 1] & 7] = bump({P})",
    f"C[t, bump({P}) & 7] += 5",
    f"C[t, C[t, 1] & 7] += bump({P})",
    f"for i in range(bump({P}) & 1, (bump({P}) & 1) + 3):" + VISIT,
    f"C[t, 0] = T.abs(bump({P}))",
    f"C[t, 0] = 1 if C[t, 1] < bump({P}) < bump({P}) else 2",
    f"C[t, 0] = T.cuda.atomic_add({P}, 1) // 3 + T.cuda.atomic_add({P}, 1) * 0",
    f"C[t, 0] = C[t, 1] - bump_both({P})[1] if t > 0 else 0",
    f"@T.inline\ndef f(a, b, unused):\n    C[t, 2] = b + a\n    C[t, 3] = b\n"
    f"f(C[t, 1], bump({P}), bump({P}))",
    "@T.inline\ndef swap(a, b):\n    C[t, 0] = b\n    C[t, 1] = a\nswap(C[t, 0], C[t, 1])",
    "@T.inline\ndef f(k):\n    for i in range(3):\n        k = k * 2\n    C[t, 0] = k\nf(C[t, 1] + 1)",
]
ARITHMETIC = [
    ("int8", "(A[t, i] << T.int8(4)) >> T.int8(4)"),
    ("int8", "(A[t, i] + T.int8(100)) // T.int8(3)"),
    ("uint16", "(A[t, i] * A[t, i]) % T.uint16(7)"),
    ("uint32", "T.uint32(1) if A[t, i] + T.uint32(5) < A[t, i] else T.uint32(0) - T.uint32(1)"),
    ("int32", "(A[t, i] * 4) // 4"),
    ("int32", "1 if A[t, i] + 1 > A[t, i] else 0"),
    ("int64", "(A[t, i] & 0xFFFFFFFF) ^ 0x80000000"),
    ("uint32", "A[t, i] & 0x80000000"),
    ("uint64", "A[t, i] * T.uint64(0x9E3779B97F4A7C15)"),
    ("float32", "A[t, i] - A[t, i]"),
    ("float32", "A[t, i] * T.float32(0)"),
    ("float32", "A[t, i] + T.float32(0)"),
    ("float32", "A[t, i] / T.float32(3)"),
    ("float32", "T.float32(1) if not A[t, i] < T.float32(1) or A[t, i] != A[t, i] else T.float32(-0.0)"),
    ("float64", "A[t, i] * T.float64(1.2345678901234567e-5)"),
    ("float64", 'T.cast(T.float32(0.1), "float64")'),
    ("float16", "T.floor(T.float16(1023.9))"),
    ("float16", "T.float16(1.00048828126)"),
]


@pytest.mark.sampled(9)
@pytest.mark.parametrize("scheduled", [False, True], ids=["tirx", "scheduled"])
@pytest.mark.parametrize("text", CONTROL_FLOW)
def test_control_flow(text, scheduled):
    assert disagreement(text, scheduled) is None


@pytest.mark.sampled(6)
@pytest.mark.parametrize(
    ("scheduled", "reparsed"), [(True, False), (False, True)], ids=["scheduled", "reparsed"]
)
@pytest.mark.parametrize("text", EFFECTS)
def test_effects(text, scheduled, reparsed):
    assert disagreement(text, scheduled, reparsed) is None


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("dtype", "expression"), ARITHMETIC)
def test_arithmetic(dtype, expression):
    assert disagreement(f"for i in range(32):\n    B[t, i] = {expression}", A=dtype, B=dtype) is None


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("for i in range(0, 4, 0):\n    A[i] = 1", "step must not be zero"),
        ("for i in range(4):\n    A[i] = 1\nelse:\n    A[0] = 2", "cannot have an `else`"),
        ("r = T.alloc_local((4,), 'int32')\nA[0] = r[7]", r"r\[7\] is outside its 4 elements"),
        ("r = T.alloc_local((2, 2), 'int32')\nfor i in range(3):\n    r[i, 1] = 0", r"r\[2, 1\] is outside"),
        ("p, q = A.ptr_to([0]), A.ptr_to([1])\nif A[2] > 0:\n    p = q\nA[3] = bump(p)", "names memory"),
        ("for i, j in T.grid(2, 2):\n    break", "only a grid's innermost loop"),
        ("@T.inline\ndef f(x):\n    return x\nA[0] = f(1)", "cannot return"),
        ("@T.inline\ndef f():\n    A[1] = 0\nA[0] = f()", "no value to store"),
        ("x = A[0]\nx = x * 0.5", "would lose its fraction"),
        ("A[0] = A[1] + T.max(*bump_both(A.ptr_to([1])))", "would run before what is to its left"),
    ],
)
def test_what_cannot_be_right_is_refused_at_its_line(text, reason):
    with pytest.raises(Exception, match=reason) as caught:
        tc.build(in_threads('A: T.Buffer((8,), "int32")', text, bump=bump, bump_both=bump_both))
    assert any(f".py:{line}" in str(caught.value) for line in range(6, 10))


def test_a_guarded_index_past_an_array_is_no_fault():
    text = """
        r = T.alloc_local((2,), "int32")
        for i in range(4):
            if i < 2:
                r[i] = i + 5
        A[0] = r[1]
    """
    assert run(in_threads('A: T.Buffer((1,), "int32")', text), np.zeros(1, np.int32)).item() == 6


def test_a_step_of_zero_at_run_time_traps():
    function = in_threads('A: T.Buffer((1,), "int32")', "for i in range(0, 4, A[0]):\n    A[0] = 1")
    with pytest.raises(tc.emulator.KernelFault, match="trap"):
        run(function, np.zeros(1, np.int32))


def test_a_loop_over_the_grid_needs_no_division():
    @T.prim_func
    def kernel(A: T.Buffer((1000,), "int32"), blocks: T.int32):
        T.device_entry()
        b = T.cta_id([blocks])
        t = T.thread_id([32])
        for i in T.serial(b * 32 + t, 1000, step=blocks * 32, unroll=False):
            A[i] = i

    assert run(kernel, np.zeros(1000, np.int32), 3).tolist() == list(range(1000))
    assert "div." not in tc.build(kernel).ptx


@pytest.mark.parametrize(
    ("scheduled", "launch"),
    [
        (False, "T.device_entry(); b = T.cta_id([blocks]); T.thread_id([1]); A[b] = blocks"),
        (True, 'for b in T.thread_binding(blocks, thread="blockIdx.x"): A[b] = blocks'),
    ],
)
def test_a_variable_may_size_the_launch(scheduled, launch):
    text = f"""
        @T.prim_func(s_tir={scheduled})
        def kernel(A: T.Buffer((4,), "int32"), n: T.int32):
            padded = n + 3
            blocks = padded // 4
            {launch}
    """
    assert run(parse(text), np.zeros(4, np.int32), 9).tolist() == [3, 3, 3, 0]
    with pytest.raises(tc.BuildError, match="padded sizes a launch, so assign it just once"):
        tc.build(parse(text.replace("n + 3", "n; padded += 3")))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A[0] = (A[1] > 1) + (A[2] > 1)", 2),
        ("k = 0\nfor i, j in T.grid(2, A[1]):\n    A[1] = 0\n    k += 1\nA[0] = k", 6),
        ("m = 0\nm = T.uint32(3600000000) + T.uint32(A[0])\nA[0] = m >> 28", 13),
        ("A[0] = T.Cast('int32', T.log1p(T.Cast('float16', A[2])) * 100.0)", 160),
        ("R = T.alloc_local((3,), 'int32')\nTx.fill(R, bump(A.ptr_to([1])))\nA[0] = R[0] * R[2]", 16),
        ("R = T.alloc_local((2,), 'int32')\nR[0] = R[1] = 5\nTx.sub(R, R, R[0])\nA[0] = R[1] + 1", 1),
    ],
)
def test_what_numpy_would_not_say(text, expected):
    function = in_threads('A: T.Buffer((3,), "int32")', text, Tx=Tx, bump=bump)
    assert run(function, np.int32([0, 3, 4]))[0] == expected


def test_an_assert_traps():
    function = in_threads('A: T.Buffer((1,), "int32")', "assert A[0] > 0, 'positive'")
    run(function, np.int32([1]))
    with pytest.raises(tc.emulator.KernelFault, match="trap"):
        run(function, np.int32([0]))


def test_variables_that_are_assigned_before_the_threads_start():
    @T.prim_func
    def kernel(A: T.Buffer((4,), "int32"), n: T.int32):
        odd = n * 2 + 1
        total = 0
        if n > 2:
            total = 100
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([4])
        total += t
        A[t] = total + odd

    assert run(kernel, np.zeros(4, np.int32), 3).tolist() == [107, 108, 109, 110]
    assert "odd_ptr" not in tc.build(kernel).cuda_source


def test_variables_inside_a_scheduled_block():
    text = """
        with T.sblock("swap"):
            k = t * 2
            A[k], A[k + 1] = A[k + 1], A[k]
            A[bump(A.ptr_to([2]))] += 5
    """
    function = in_threads('A: T.Buffer((4,), "int32")', text, 1, True, bump=bump)
    assert run(function, np.int32([7, 8, 2, 0])).tolist() == [8, 7, 3, 5]


def test_a_reduction_must_start_where_its_init_runs():
    text = """
        for j in range(3, -1, -1):
            with T.sblock("sum"):
                v = T.axis.reduce(4, j)
                with T.init():
                    B[0] = 0
                B[0] = B[0] + A[v]
    """
    with pytest.raises(tc.BuildError, match="this loop must start there"):
        tc.build(in_threads('A: T.Buffer((4,), "int32"), B: T.Buffer((1,), "int32")', text, 1, True))


@pytest.mark.parametrize("stride", ["8", "stride"])
def test_a_buffers_strides_are_followed(stride):
    function = parse(f"""
        @T.prim_func
        def kernel(a: T.handle, B: T.Buffer((3,), "int32")):
            stride = T.int32()
            A = T.match_buffer(a, (3, 4), "int32", strides=({stride}, 1))
            T.device_entry()
            T.cta_id([1])
            t = T.thread_id([3])
            B[t] = A[t, 1]
    """)
    assert run(function, torch.arange(24).int().view(3, 8)[:, :4], np.zeros(3, np.int32)).tolist() == [
        1,
        9,
        17,
    ]


def test_a_view_past_two_to_the_31():
    @T.prim_func
    def kernel(a: T.handle, B: T.Buffer((3,), "uint8")):
        m = T.int32()
        A = T.match_buffer(a, (3, m), "uint8")
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([3])
        B[t] = A.sub[t][1]

    rows = torch.empty(3, 2**30 + 16, dtype=torch.uint8)
    rows[:, 1] = torch.tensor([1, 2, 3])
    assert run(kernel, rows, np.zeros(3, np.uint8)).tolist() == [1, 2, 3]


def test_an_inline_function_may_update_its_callers_variable():
    text = "@T.inline\ndef add(x, k):\n    x = x + k\n    A[1] = x\nv = A[0]\nadd(v, 2)\nA[2] = v"
    assert run(in_threads('A: T.Buffer((3,), "int32")', text), np.int32([5, 0, 0])).tolist() == [5, 7, 7]


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize(
    ("shape", "index"),
    [
        ("(pages, 8, 128)", "page[0], 7, j"),
        ("(2**21 + 1, 8, 128)", "page[0], 7, j"),
        ("(size,)", "page[0] * 1024 + 896 + j"),
    ],
)
def test_an_offset_past_two_to_the_31(shape, index, lanes):
    """A paged cache of 4.3 GB. Its untouched pages take no memory."""
    function = parse(f"""
        @T.prim_func
        def kernel(cache: T.handle, page: T.Buffer((1,), "int32"), out: T.Buffer((8,), "bfloat16")):
            pages = T.int32()
            size = T.int64()
            K = T.match_buffer(cache, {shape}, "bfloat16")
            T.device_entry()
            T.cta_id([1])
            T.thread_id([1])
            for j in T.vectorized({lanes}):
                out[j] = K[{index}]
    """)
    cache = torch.empty(2**21 + 1, 8, 128, dtype=torch.bfloat16)
    cache[-1, 7] = torch.arange(1, 129)
    cache = cache.view(-1) if "size" in shape else cache
    with tc.emulator.record() as profiles:
        out = run(function, cache, np.int32([2**21]), torch.zeros(8).bfloat16())
    assert out[:lanes].tolist() == list(range(1, lanes + 1))
    assert sum(count for opcode, count in profiles[0].opcodes.items() if opcode.startswith("ld.global")) == 2
