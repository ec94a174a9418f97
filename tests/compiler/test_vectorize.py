"""A pure intrinsic leaves a vectorised loop vectorised."""

from typing import Literal, TypeVar

import pytest
import torch
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import dtype_name, global_accesses, is_128_bits, run_map
from tirx_cuda import emulator

Number = TypeVar(
    "Number", tc.f16, tc.bf16, tc.f32, tc.f64, tc.i8, tc.u8, tc.i16, tc.i32, tc.u32, tc.i64, tc.e4m3
)
Half = TypeVar("Half", tc.f16, tc.bf16)
X = torch.arange(64.0) % 7


@tc.register_codegen("cuda.add_any", pure=True)
def add_any(x: Number, y: Number, sign: Literal["+", "-"] = "+") -> Number:
    return tc.cpp(f"return decltype(x)(float(x) {sign} float(y));")


@tc.register_codegen("ptx.square_plus")
def square_plus(x: Half, y: Half) -> Half:
    name = x.type.name
    return tc.asm(f"fma.rn.{name} $out, $x, $x, $y;", packed=f"fma.rn.{name}x2 $out, $x, $x, $y;")


@tc.register_codegen("cuda.raw_triple", pure=True)
def raw_triple(x):
    source = "__device__ float scaled(float x, int n) { return n * x; }"
    return T.cuda.func_call("scaled", x + 1.0, 3, source_code=source, return_type="float32")


def run_wide(function, x, result=None, **options):
    with emulator.record() as profiles:
        out = run_map(function, x, result, lanes=16 // x.itemsize, **options)
    accesses = global_accesses(profiles[0])
    assert len(accesses) == 2
    assert all(is_128_bits(opcode) for opcode in accesses if result is None or opcode.startswith("ld"))
    return out, profiles[0].opcodes


@pytest.mark.parametrize(
    "dtype",
    [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.uint8, torch.int16,
     torch.int32, torch.uint32, torch.int64, torch.float8_e4m3fn],
    ids=dtype_name,
)  # fmt: skip
def test_every_type_keeps_its_128_bit_accesses(dtype):
    assert torch.equal(run_wide(lambda x: add_any(x, 2), X.to(dtype))[0].float(), X + 2)


@pytest.mark.parametrize("lanes", [2, 4])
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.int8, torch.int16, torch.float8_e4m3fn]
)
def test_narrower_vectors(dtype, lanes):
    assert torch.equal(run_map(lambda x: add_any(x, 1, "-"), X.to(dtype), lanes=lanes).float(), X - 1)


@pytest.mark.parametrize("s_tir", [False, True])
def test_tvms_own_form_and_nested_calls(s_tir):
    out, _ = run_wide(lambda x: add_any(raw_triple(x), x * 2.0), X, s_tir=s_tir)
    assert torch.equal(out, 3 * (X + 1) + 2 * X)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_packed_form_halves_the_instructions(dtype):
    out, opcodes = run_wide(lambda x: square_plus(x, 3), X.to(dtype))
    assert torch.equal(out.float(), X * X + 3)
    assert [(opcode[-2:], count) for opcode, count in opcodes.items() if "fma" in opcode] == [("x2", 4)]
    assert torch.equal(run_map(lambda x: square_plus(x, 3), X.to(dtype)).float(), X * X + 3)


def test_a_result_of_another_width():
    @tc.register_codegen("ptx.narrow")
    def narrow(x: tc.f32) -> tc.f16:
        return tc.asm("cvt.rn.f16.f32 $out, $x;")

    @tc.register_codegen("ptx.is_odd")
    def is_odd(x: tc.i32) -> tc.pred:
        return tc.asm(".reg .b32 low; and.b32 low, $x, 1; setp.eq.u32 $out, low, 1;")

    assert torch.equal(run_wide(narrow, X / 3, torch.float16)[0], (X / 3).half())
    assert torch.equal(
        run_wide(lambda x: T.Select(is_odd(x), x, -x), X.int())[0], torch.where(X % 2 == 1, X, -X).int()
    )


def test_a_type_that_the_target_lacks():
    assert torch.equal(run_map(lambda x: add_any(x, x), X.bfloat16(), arch="sm_75", lanes=4).float(), 2 * X)
