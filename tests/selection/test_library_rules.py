"""Each of our rules: what it takes, what it leaves, and that the results stay right."""

import functools
import math
import operator
import random
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tvm.script import tirx as T

import tirx_cuda as tc
from scripts import bench_selection
from tests.support import dtype_name, map_function

FULL = T.uint32(0xFFFFFFFF)
SLOPE = math.sqrt(2 / math.pi)


def integers(*shape, dtype=torch.int32):
    return torch.randint(-(2**31), 2**31, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def mapped(function, x, arch=None, fast_math=False, **options):
    kernel = tc.build(map_function(function, dtype_name(x.dtype), size=len(x), **options), arch, fast_math)
    out = torch.zeros_like(x)
    kernel(x, out)
    return kernel.rules, out


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", [name for name, case in bench_selection.CASES.items() if case.target])
def test_sass_counts(name):
    case = bench_selection.CASES[name]
    kernel = tc.build(case.function, "sm_90", case.fast_math)
    assert bench_selection.instructions(kernel.sass) <= case.target


# Activations

ACTIVATIONS = [
    ("silu", lambda x: x / (1 + T.exp(-x)), F.silu),
    ("silu", lambda x: T.sigmoid(x) * x, F.silu),
    ("silu", lambda x: x * (1 / (T.exp(0 - x) + 1)), F.silu),
    ("silu", lambda x: (x + 1) * x * T.sigmoid(x) / 3, lambda x: (x + 1) * F.silu(x) / 3),
    ("silu", lambda x: 2 * x * T.sigmoid(x * 2), lambda x: F.silu(2 * x)),
    ("silu", lambda x: x / (1 + T.exp(x)), lambda x: x * torch.sigmoid(-x)),
    ("gelu", lambda x: 0.5 * x * (1 + T.erf(x * 0.7071)), F.gelu),
    ("gelu", lambda x: (T.erf(x / math.sqrt(2)) + 1) * x / 2, F.gelu),
    ("gelu", lambda x: (x - 1) * (0.5 + 0.5 * T.erf((x - 1) * 2**-0.5)), lambda x: F.gelu(x - 1)),
    ("gelu", lambda x: 0.5 * x * (1 + T.tanh(SLOPE * (x + 0.044715 * x * x * x))), F.gelu),
    ("gelu", lambda x: 0.5 * x * (1 + T.tanh(SLOPE * (x + 0.044715 * T.pow(x, 3.0)))), F.gelu),
    ("gelu", lambda x: 0.5 * x * (1 + T.tanh(SLOPE * x * (1 + 0.044715 * x * x))), F.gelu),
    (None, lambda x: T.sigmoid(x), torch.sigmoid),
    (None, lambda x: x / (2 + T.exp(-x)), lambda x: x / (2 + torch.exp(-x))),
    (None, lambda x: x * T.sigmoid(x + 1), lambda x: x * torch.sigmoid(x + 1)),
    (None, lambda x: x * (1 + T.exp(-x)) / 400, lambda x: x * (1 + torch.exp(-x)) / 400),
    (None, lambda x: x * (1 - T.erf(x * 0.7071)), lambda x: x * (1 - torch.erf(x * 0.7071))),
]


@pytest.mark.parametrize(("rule", "function", "reference"), ACTIVATIONS)
def test_activations_however_they_are_spelled(rule, function, reference):
    x = torch.linspace(-6, 6, 256)
    rules, out = mapped(function, x, fast_math=True)
    assert rules == ({rule: 1} if rule else {})
    stated = 5e-4 + 12 * 2**-12  # GELU's change of form, and silu_approx's error at its largest operand
    torch.testing.assert_close(
        out.double(), reference(x.double()), rtol=2**-11, atol=stated if rule else 5e-4
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("rule", "function", "reference"),
    [
        ("half_tanh", T.tanh, torch.tanh),
        ("half_tanh", lambda x: T.Cast(x.ty.dtype, T.tanh(T.Cast("float32", x))), torch.tanh),
        ("silu", lambda x: x / (1 + T.exp(-x)), F.silu),
        ("gelu", lambda x: T.Cast(x.ty.dtype, 0.5 * x * (1 + T.erf(x * 0.7071))), F.gelu),
    ],
)
def test_activations_of_halves(rule, function, reference, dtype):
    x = torch.linspace(-4, 4, 256).to(dtype)
    rules, out = mapped(function, x, "sm_80", fast_math=True, lanes=8)
    assert rules == {rule: 1}
    stated = 5e-4 + 4 * 2**-12 * (rule != "half_tanh")
    torch.testing.assert_close(out, reference(x.double()).to(dtype), rtol=torch.finfo(dtype).eps, atol=stated)


def test_constants_are_not_folded_beyond_their_type():
    x, big = torch.linspace(-0.1, 0.1, 32).half(), T.float16(300)
    _, out = mapped(lambda v: v * big * T.sigmoid(v) * big, x, fast_math=True)
    torch.testing.assert_close(out, (F.silu(x.double()) * 300**2).half(), rtol=4e-3, atol=0)


def test_rounding_changes_only_with_fast_math():
    x = torch.linspace(-6, 6, 256)
    rules, out = mapped(lambda v: 0.5 * v * (1 + T.erf(v * 2**-0.5)) + v * T.sigmoid(v), x)
    assert rules == {}
    torch.testing.assert_close(out, F.gelu(x) + F.silu(x))


@pytest.mark.parametrize("seed", range(12))
def test_a_product_keeps_its_value_in_any_order(seed):
    """SiLU of a product, shuffled among other factors."""
    rng = random.Random(seed)
    scale = rng.choice([1.0, -1.0, 0.25, 3.0])
    factors = [
        lambda x, m: x,
        lambda x, m: x + 3,
        lambda x, m: m.sigmoid((x + 3) * scale * x),
        *rng.sample(
            [lambda x, m: x, lambda x, m: x * 0.5, lambda x, m: 1 / (x + 3), lambda x, m: m.cos(x)], 2
        ),
    ]
    rng.shuffle(factors)

    def product(x, module=T):
        return functools.reduce(operator.mul, (factor(x, module) for factor in factors))

    x = torch.linspace(-2, 2, 64)
    rules, out = mapped(product, x, fast_math=True)
    assert rules == {"silu": 1}
    exact, sigmoid = product(x.double(), torch), torch.sigmoid((x + 3) * scale * x)
    allowed = (exact / sigmoid).abs() * 2**-12 + 1e-5 * (
        1 + exact.abs()
    )  # the sigmoid's error, and the rest's
    assert ((out - exact).abs() <= allowed).all()


# Bits


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64])
def test_popcount_of_types_that_tvm_cannot_build(dtype):
    x = integers(32, dtype=dtype)
    rules, out = mapped(T.popcount, x, lanes=4)
    assert rules == {"popcount": 1}
    assert out.tolist() == [(value % 2 ** (8 * x.itemsize)).bit_count() for value in x.tolist()]


@pytest.mark.parametrize("count_type", ["uint32", "int32"])
@pytest.mark.parametrize(
    ("rule", "shift"),
    [
        ("funnel_left", lambda high, low, n: high << n | low >> 32 - n),
        ("funnel_left", lambda high, low, n: low >> 32 - (n * 9 & 31) | high << (n * 9 & 31)),
        ("funnel_right", lambda high, low, n: low >> n | high << 32 - n),
        (None, lambda high, low, n: high << n | low >> 33 - n),
        (None, lambda high, low, n: high << 5 | low >> 27),
    ],
)
def test_funnel_shifts(rule, shift, count_type):
    @T.prim_func
    def function(
        A: T.Buffer((2, 33), "uint32"), N: T.Buffer((33,), count_type), B: T.Buffer((33,), "uint32")
    ):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([33])
        B[t] = shift(A[0, t], A[1, t], N[t])

    kernel, words, out = tc.build(function), integers(2, 33, dtype=torch.uint32), np.zeros(33, np.uint32)
    kernel(words, np.arange(33, dtype=count_type), out)
    assert kernel.rules == ({rule: 1} if rule else {})
    assert out.tolist() == [shift(*args) % 2**32 for args in zip(*words.tolist(), range(33), strict=True)]


# Warps


@pytest.mark.parametrize(("name", "reduce"), [("sum", torch.sum), ("max", torch.amax), ("min", torch.amin)])
@pytest.mark.parametrize(("arch", "width"), [("sm_80", 32), ("sm_80", 16), ("sm_75", 32)])
def test_warp_reductions(name, reduce, arch, width):
    x = integers(64)
    rules, out = mapped(lambda v: T.cuda.warp_reduce(v, name, width), x, arch)
    assert rules == ({f"warp_{name}": 1} if (arch, width) == ("sm_80", 32) else {})
    assert torch.equal(out, reduce(x.view(-1, width), 1).int().repeat_interleave(width))


def shuffle_loop(combine, distance, steps=5, dtype="int32"):
    @T.prim_func
    def function(A: T.Buffer((32,), dtype)):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        v = A[t]
        for i in range(steps):
            v = combine(v, T.tvm_warp_shuffle_xor(FULL, v, distance(i), 32, 32))
        A[t] = v

    return function


@pytest.mark.parametrize(
    ("fires", "combine", "on_tensors", "distance", "steps", "dtype"),
    [
        (True, operator.add, operator.add, lambda i: 16 >> i, 5, "int32"),
        (True, lambda a, b: T.max(b, a), torch.maximum, lambda i: 1 << i, 5, "int32"),
        (True, operator.add, operator.add, lambda i: 1 << i % 5, 7, "int32"),
        (False, operator.add, operator.add, lambda i: 16 >> i, 4, "int32"),
        (False, operator.add, operator.add, lambda i: i + 1, 5, "int32"),
        (False, lambda a, b: a * 3 + b, lambda a, b: a * 3 + b, lambda i: 16 >> i, 5, "int32"),
        (False, operator.add, operator.add, lambda i: 16 >> i, 5, "float32"),
    ],
)
def test_shuffle_loops(fires, combine, on_tensors, distance, steps, dtype):
    kernel, x = (
        tc.build(shuffle_loop(combine, distance, steps, dtype)),
        integers(32, dtype=getattr(torch, dtype)),
    )
    expected = x.clone()
    for i in range(steps):
        expected = on_tensors(expected, expected[torch.arange(32) ^ distance(i)])
    kernel(x)
    assert kernel.rules == ({"butterfly": 1} if fires else {})
    assert torch.equal(x, expected)


def test_shuffles_written_out():
    shuffle = getattr(T.cuda, "__shfl_xor_sync")

    @T.prim_func
    def function(A: T.Buffer((32,), "int32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        v = A[t]
        v += shuffle(FULL, v, 1, 32)
        v += shuffle(FULL, v, 2, 32)
        v += shuffle(FULL, v, 4, 32)
        v += shuffle(FULL, v, 8, 32)
        v += shuffle(FULL, v, 16, 32)
        A[t] = v + t

    kernel, x = tc.build(function), torch.arange(32).int()
    kernel(x)
    assert (kernel.rules, x.tolist()) == ({"butterfly": 1}, list(range(496, 528)))


# Atomics


def vector_additions(kernel, *args):
    with tc.emulator.record() as profiles:
        kernel(*args)
    wide = {op: n for op, n in profiles[0].opcodes.items() if re.match(r"(red|atom)\..*(\.v\d|x2)", op)}
    return {op.removeprefix("red.global.add."): n for op, n in wide.items()}


def scatter(dtype, count, index, align=64):
    @T.prim_func
    def function(A: T.Buffer((32, count), dtype), B: T.Buffer((128,), dtype, align=align)):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        for i in T.serial(T.int64(count)):
            T.cuda.atomic_add(B.ptr_to([index(t, i)]), A[t, i])

    return function


@pytest.mark.parametrize(
    ("dtype", "count", "index", "arch", "align", "vectors"),
    [
        ("float32", 4, lambda t, i: t % 4 * 4 + i, "sm_90", 64, {"v4.f32": 1}),
        ("float32", 11, lambda t, i: t % 4 * 12 + i, "sm_90", 64, {"v4.f32": 2, "v2.f32": 1}),
        ("float32", 4, lambda t, i: t * 2 + i, "sm_90", 64, {"v2.f32": 2}),
        ("float32", 4, lambda t, i: t * 4 + i, "sm_90", 8, {"v2.f32": 2}),
        ("float16", 8, lambda t, i: t % 4 * 8 + i, "sm_90", 64, {"noftz.v4.f16x2": 1}),
        ("float16", 4, lambda t, i: t % 4 * 4 + i + 1, "sm_75", 64, {"noftz.f16x2": 1}),
        ("bfloat16", 2, lambda t, i: t % 4 * 2 + i, "sm_90", 64, {"noftz.bf16x2": 1}),
        ("float32", 4, lambda t, i: t * 4 + i, "sm_80", 64, {}),
        ("float32", 4, lambda t, i: t * 4 + i, "sm_90", 4, {}),
        ("float32", 4, lambda t, i: t * 3 + i, "sm_90", 64, {}),
        ("float32", 4, lambda t, i: t % 4 * 8 + 2 * i, "sm_90", 64, {}),
        ("int32", 4, lambda t, i: t * 4 + i, "sm_90", 64, {}),
    ],
)
def test_neighbouring_atomics(dtype, count, index, arch, align, vectors):
    kernel = tc.build(scatter(dtype, count, index, align), arch)
    a, b = (integers(32, count) % 5).to(getattr(torch, dtype)), torch.ones(128, dtype=getattr(torch, dtype))
    expected = b.index_add(0, index(torch.arange(32)[:, None], torch.arange(count)).flatten(), a.flatten())
    assert vector_additions(kernel, a, b) == vectors
    assert bool(kernel.rules) == bool(vectors)
    assert torch.equal(b, expected)


@pytest.mark.parametrize("change", [None, "assignment", "intrinsic"])
def test_atomics_at_a_named_offset(change):
    @tc.register_codegen("ptx.selection_increment")
    def increment(x: tc.inout[tc.i32]) -> None:
        return tc.asm("add.s32 $x, $x, 1;")

    @T.prim_func
    def function(B: T.Buffer((32, 8), "float32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        half: T.let = t % 2
        start = half * 2
        if change == "assignment":
            start += 1
        if change == "intrinsic":
            increment(start)
        T.cuda.atomic_add(B.ptr_to([t, start]), T.float32(1))
        T.cuda.atomic_add(B.ptr_to([t, start + 1]), T.float32(2))

    kernel, b, expected = tc.build(function), torch.zeros(32, 8), torch.zeros(32, 8)
    kernel(b)
    starts = torch.arange(32) % 2 * 2 + bool(change)
    expected[range(32), starts], expected[range(32), starts + 1] = 1, 2
    assert kernel.rules == ({} if change else {"vector_atomic_add": 1})
    assert torch.equal(b, expected)


def test_a_loop_over_threads_is_no_run_of_atomics():
    @T.prim_func(s_tir=True)
    def function(A: T.Buffer((8,), "float32"), B: T.Buffer((8,), "float32")):
        for _block in T.thread_binding(1, thread="blockIdx.x"):
            for t in T.thread_binding(8, thread="threadIdx.x"):
                A[t] = T.float32(2)
            for t in T.thread_binding(8, thread="threadIdx.x"):
                T.cuda.atomic_add(B.ptr_to([t]), T.float32(1))

    b = torch.zeros(8)
    tc.build(function)(torch.zeros(8), b)
    assert b.tolist() == [1] * 8


def test_atomics_that_read_their_target_through_a_view():
    @T.prim_func
    def function(B: T.Buffer((4,), "float32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        view = T.decl_buffer((4,), "float32", B.data)
        for i in range(4):
            T.cuda.atomic_add(B.ptr_to([i]), view[T.max(i - 1, 0)])

    b = torch.ones(4)
    tc.build(function)(b)
    assert b.tolist() == [2, 3, 4, 5]


def test_atomics_that_must_stay_apart():
    @T.prim_func
    def function(B: T.Buffer((12,), "float32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        view = T.decl_buffer((4,), "float32", B.ptr_to([5]))
        cells = T.alloc_shared((4,), "float32")
        for i in range(4):
            cells[i] = 1
        for i in range(4):  # each reads the one before
            T.cuda.atomic_add(B.ptr_to([i]), B[T.max(i - 1, 0)])
        for i in range(4):
            T.cuda.atomic_add(cells.ptr_to([i]), T.float32(1))
        for i in range(4):
            T.cuda.atomic_add(view.ptr_to([i]), cells[i])

    kernel, b = tc.build(function), torch.ones(12)
    kernel(b)
    assert (kernel.rules, b.tolist()) == ({}, [2, 3, 4, 5, 1, 3, 3, 3, 3, 1, 1, 1])
