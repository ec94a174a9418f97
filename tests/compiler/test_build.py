"""`tc.build`: NVRTC, the trimmed header and errors."""

import re

import pytest
import torch
import tvm
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import map_function, run_map, stock_source
from tirx_cuda.arch import ARCHS, get_arch
from tirx_cuda.compiler import nvrtc, toolkit


def instructions(sass):
    return re.findall(r"/\*[0-9a-f]{4}\*/\s+(.*?);", sass)


@pytest.mark.sampled(6)
@pytest.mark.parametrize("arch", ARCHS)
def test_every_architecture_builds_with_no_driver(arch):
    kernel = tc.build(map_function(T.cuda.tc.exp2_approx, "float32"), arch)
    assert f".target {arch}" in kernel.ptx
    assert kernel.cubin.startswith(b"\x7fELF")
    assert any("MUFU.EX2" in line for line in instructions(kernel.sass))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "int64", "int8"])
@pytest.mark.slow
def test_the_trimmed_header_gives_the_same_sass(dtype):
    function = map_function(lambda x: T.Cast("float16", x) * T.float16(3), dtype, "float16", lanes=4)
    kernel, stock = tc.build(function), stock_source(function, pipeline="tirx_cuda")  # lowered alike
    assert "cuda/std" in stock
    assert "cuda/std" not in kernel.cuda_source
    stock_sass = toolkit.disassemble(nvrtc.compile_source(stock, get_arch("sm_90a")).cubin)
    assert instructions(kernel.sass) == instructions(stock_sass) != []


def test_fast_math_is_opt_in():
    function = map_function(lambda x: 3.0 / x, "float32")
    assert "div.rn.f32" in tc.build(function).ptx
    assert "div.approx.ftz.f32" in tc.build(function, fast_math=True).ptx


def test_resources():
    @T.prim_func
    def hungry(A: T.Buffer((1024, 200), "float32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([1024])
        tile = T.alloc_shared((1024,), "float32")
        held = T.alloc_local((200,), "float32")
        for i in T.unroll(200):
            held[i] = A[t, i]
        tile[t] = held[0]
        T.cuda.cta_sync()
        for i in T.unroll(200):
            A[1023 - t, i] = held[199 - i] + tile[i]

    resources = tc.build(hungry).resources
    assert (resources.shared_bytes, resources.threads) == (4096, 1024)
    assert resources.registers <= 64  # so 200 values cannot stay in registers
    assert resources.spill_bytes > 0
    assert tc.build(map_function(lambda x: x, "float32")).resources.spill_bytes == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (tc.cpp("return no_such_function(x);"), "no_such_function"),
        (
            tc.cpp("return helper(x);", helpers="__device__ float helper(float x) { return x +; }"),
            "expression",
        ),
        (tc.cpp("return x;", includes="no_such_header.h"), "no_such_header.h"),
        (tc.cpp("return missing(x);", helpers="__device__ float missing(float);"), "missing"),
        (tc.asm("negate.f32 $out, $x;"), "negate.f32"),
        (tc.asm("neg.f32 $out $x;"), "syntax"),
        (tc.asm(".reg .b16 t; cvt.rn.satfinite.e4m3x2.f32 t, $x, $x; mov.f32 $out, $x;"), "sm_89"),
    ],
)
def test_a_compiler_error_names_the_intrinsic(body, message):
    @tc.register_codegen("cuda.culprit")
    def culprit(x: tc.f32) -> tc.f32:
        return body

    with pytest.raises(tc.BuildError) as caught:
        run_map(
            lambda x: T.cuda.tc.rcp_approx(culprit(T.cuda.tc.exp2_approx(x))), torch.ones(32), arch="sm_80"
        )
    assert re.match(
        r"tirx.cuda.culprit \(.*test_build.py:\d+\) does not compile for sm_80", str(caught.value)
    )
    assert message in str(caught.value)


def test_a_wrong_call_of_a_helper_names_the_intrinsic():
    source = "__device__ float takes_two(float a, float b) { return a; }"
    intrinsic = tc.register_codegen("cuda.passes_one")(
        lambda x: T.cuda.func_call("takes_two", x, source_code=source, return_type="float32")
    )
    with pytest.raises(tc.BuildError, match=r"^tirx.cuda.passes_one"):
        tc.build(map_function(intrinsic, "float32"))


@T.prim_func
def host_only(A: T.Buffer((1,), "float32")):
    T.evaluate(0)


@pytest.mark.parametrize("func", [None, "source", len, tvm.IRModule({}), host_only])
def test_what_is_no_kernel_is_refused(func):
    with pytest.raises(tc.BuildError):
        tc.build(func)


@pytest.mark.parametrize("arch", ["sm_70", "sm_80a", "90", 90, ""])
def test_an_unknown_architecture_is_refused(arch):
    with pytest.raises(tc.ArchError, match="choose one of sm_75"):
        tc.build(map_function(lambda x: x, "float32"), arch)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_converts_rightly_where_the_target_lacks_it(dtype):
    every = torch.arange(256).byte().view(dtype)
    widened = run_map(lambda x: T.Cast("float32", x), every, torch.float32, arch="sm_80")
    torch.testing.assert_close(widened, every.float(), rtol=0, atol=0, equal_nan=True)


def test_bf16_arithmetic_where_the_target_lacks_it():
    x = torch.linspace(-3, 3, 32).bfloat16()
    torch.testing.assert_close(
        run_map(lambda v: T.max(T.exp(v), v * v), x, arch="sm_75"), x.exp().maximum(x * x)
    )


@pytest.mark.sampled(3)
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_that_are_only_stored_and_cast_need_no_header(dtype, arch):
    function = map_function(lambda x: T.Cast(dtype, T.Cast("float32", x) * 1.1), dtype)
    kernel = tc.build(function, arch)
    assert "16.h>" not in kernel.cuda_source
    stock_sass = toolkit.disassemble(nvrtc.compile_source(stock_source(function, arch), get_arch(arch)).cubin)
    assert instructions(kernel.sass) == instructions(stock_sass)


@pytest.mark.parametrize(
    "use", [lambda x: x * x + x, lambda x: T.Cast("bfloat16", T.Cast("float64", x) / 3.0)]
)
def test_any_other_use_of_a_half_gets_its_header(use):
    assert "cuda_bf16.h" in tc.build(map_function(use, "bfloat16")).cuda_source


def test_a_function_may_list_its_own_launch_parameters():
    @T.prim_func
    def listed(A: T.Buffer((32,), "int32")):
        T.func_attr({"tirx.kernel_launch_params": ["blockIdx.x", "threadIdx.x"]})
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        A[t] = t

    a = torch.zeros(32, dtype=torch.int32)
    tc.build(listed)(a)
    assert a.tolist() == list(range(32))
