"""Vectorised loops, gathers and shuffles, for every dtype and lane count."""

import numpy as np
import pytest
import torch

import tirx_cuda as tc
from tests.compiler.support import disagreement, in_threads, run
from tests.support import global_accesses, is_128_bits, run_map

DTYPES = [
    "bool",
    "int8",
    "uint16",
    "int32",
    "int64",
    "float8_e4m3fn",
    "float16",
    "bfloat16",
    "float32",
    "float64",
]


@pytest.mark.parametrize("dtype", DTYPES)
def test_fills_gathers_selects_and_shuffles(dtype):
    text = f"""
        for j in T.vectorized(16):
            B[t, j] = T.Select(D[t, j] > T.int8(0), A[t, C[t, j] & 31], A[t, j + 1])
        for j in T.vectorized(3):
            B[t, 17 + j] = T.{dtype}(1)
        B[t, T.Ramp(24, 1, 8)] = T.Shuffle(
            [A[t, T.Ramp(0, 1, 8)], B[t, T.Ramp(24, 1, 2)]], [9, 7, 6, 8, 0, 0, 1, 2]
        )
        for j in T.vectorized(8):
            A[t, (n & 7) + j] = B[t, j]
    """
    assert disagreement(text, A=dtype, B=dtype) is None


@pytest.mark.parametrize("scheduled", [False, True], ids=["tirx", "scheduled"])
@pytest.mark.parametrize(
    "body",
    [
        "v = A[t, j]\n    v = v + v\n    B[t, j] = v",
        "v: T.let = A[t, j]\n    if v > T.float32(0):\n        B[t, j] = v",
        "v = A[t, j] > T.float32(0)\n    C[t, j] = T.Select(v, 1, 2)",
        "C[t, 9] += C[t, j]",
        "A[t, j + 1] = A[t, j]",
        "C[t, D[t, j] & T.int8(1)] += 1",
    ],
)
def test_trips_that_have_variables_or_depend_on_each_other(body, scheduled):
    assert disagreement(f"for j in T.vectorized(4):\n    {body}", scheduled) is None


def test_variables_leave_the_accesses_wide():
    text = """
        for j in T.vectorized(8):
            k = t * 8 + j
            v = A[k]
            B[k] = T.Select(v > T.float16(0), v, -v)
    """
    x = torch.arange(-8, 8).half()
    with tc.emulator.record() as profiles:
        out = run(
            in_threads('A: T.Buffer((16,), "float16"), B: T.Buffer((16,), "float16")', text, 2), x, x * 0
        )
    assert torch.equal(out, x.abs())
    assert [is_128_bits(opcode) for opcode in global_accesses(profiles[0])] == [True, True]


def test_sixteen_bools_are_one_store():
    x = torch.randn(32, generator=torch.Generator().manual_seed(0))
    with tc.emulator.record() as profiles:
        assert torch.equal(run_map(lambda v: v > 0.0, x, torch.bool, lanes=16), x > 0)
    assert all(map(is_128_bits, global_accesses(profiles[0])))


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float8_e5m2", "bfloat16", "float64"])
def test_a_warp_shuffles_any_type(dtype, lanes):
    at = f"T.Ramp(t * {lanes}, 1, {lanes})" if lanes > 1 else "t"
    text = f"B[{at}] = T.tvm_warp_shuffle_xor(T.uint32(0xFFFFFFFF), A[{at}], 1, 32, 32)"
    buffer = f'T.Buffer(({32 * lanes},), "{dtype}")'
    x = torch.from_numpy(np.random.default_rng(0).integers(0, 3, 32 * lanes)).to(getattr(torch, dtype))
    out = run(in_threads(f"A: {buffer}, B: {buffer}", text, 32), x, torch.zeros_like(x))
    assert torch.equal(out.double(), x.double().view(16, 2, lanes).flip(1).flatten())
