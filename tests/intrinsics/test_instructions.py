"""What a comparison of values cannot see: which instructions are chosen, and use in whole kernels."""

import pytest
import torch
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import global_accesses, is_128_bits, map_function, run_map
from tirx_cuda import ops


def source(intrinsic, arch):
    return tc.CODEGEN_REGISTRY[intrinsic.name].example_source(tc.arch.get_arch(arch))


@pytest.mark.parametrize(
    ("intrinsic", "instruction", "without", "since"),
    [
        (ops.max_nan, "max.NaN.f32", "sm_75", "sm_80"),
        (ops.warp_max, "redux.sync.max.NaN.f32", "sm_100", "sm_100f"),
        (ops.warp_min, "redux.sync.min.NaN.f32", "sm_120a", "sm_103a"),
        (ops.pack_fp8, "cvt.rn.satfinite.e4m3x2", "sm_86", "sm_89"),
        (ops.unpack_fp8, "cvt.rn.f16x2.e4m3x2", "sm_86", "sm_89"),
        (ops.pack_fp4, "cvt.rn.satfinite.e2m1x2", "sm_120", "sm_120a"),
        (ops.pack_bf16x2, "cvt.rn.bf16x2.f32", "sm_75", "sm_80"),
        (ops.atomic_add, "red.global.add.v4.f32", "sm_89", "sm_90"),
    ],
)
def test_a_target_gets_its_best_instruction(intrinsic, instruction, without, since):
    assert instruction not in source(intrinsic, without)
    assert instruction in source(intrinsic, since)


@pytest.mark.parametrize(("arch", "has_policy"), [("sm_75", False), ("sm_80", True)])
def test_cache_hints_reach_the_ptx(arch, has_policy):
    @T.prim_func
    def copy(A: T.Buffer((8,), "float16"), B: T.Buffer((8,), "float16")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        held = T.alloc_local((8,), "float16")
        ops.load_vector(held, A, l1="no_allocate", l2="evict_first", readonly=True)
        ops.store_vector(B, held, l1="evict_last")

    with tc.emulator.record() as profiles:
        tc.build(copy, arch)(torch.ones(8).half(), torch.zeros(8).half())
    assert global_accesses(profiles[0]) == {
        f"ld.global.nc.L1::no_allocate{'.L2::cache_hint' * has_policy}.v4.b32",
        "st.global.L1::evict_last.v4.b32",
    }
    assert ("createpolicy.fractional.L2::evict_first.b64" in profiles[0].opcodes) == has_policy


def test_ptxas_may_not_fuse_a_product_into_a_sum_across_lanes():
    with tc.emulator.record() as profiles:
        run_map(lambda x: ops.warp_sum(x * x), torch.ones(32))
    assert {op: n for op, n in profiles[0].opcodes.items() if op.startswith("add") and "f32" in op} == {
        "add.rn.f32": 5
    }


def calling(call):
    @T.prim_func
    def function(A: T.Buffer((128, 128), "int32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([128])
        call(A, t)

    return function


def int8_product(count):
    zero = T.uint64(0)
    return lambda A, t: ops.wgmma_int8([A[t, i] for i in range(count)], zero, zero, True)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda *_: ops.cp_async_wait(-1), "cannot be -1"),
        (lambda *_: ops.tma_store_wait(-1), "cannot be -1"),
        (lambda *_: ops.wgmma_wait(-1), "cannot be -1"),
        (lambda *_: ops.tma_load(0, 0, [0], 0, multicast=0x10001), "16 bits, not 0x10001"),
        (lambda *_: ops.tma_load(0, 0, [0], 0, multicast=-1), "16 bits"),
        (lambda *_: ops.tma_store(0, [0] * 6, 0), "at most 5 dimensions"),
        (lambda *_: ops.setmaxnreg(20), "from 24 to 256"),
        (int8_product(20), "multiple of 8 integer sums, not 20"),
        (int8_product(6), "multiple of 4 sums"),
    ],
)
def test_what_the_isa_does_not_define_is_refused(call, message):
    with pytest.raises(tc.OperandError, match=message):
        tc.build(calling(call), "sm_90a")


def test_a_vectorised_loop_of_halves_works_on_pairs():
    x = torch.linspace(-3, 3, 64).bfloat16()
    with tc.emulator.record() as profiles:
        out = run_map(lambda v: ops.half_fma(v, v, -1.0, relu=True), x, lanes=8)
    assert torch.equal(out, (x.double() ** 2 - 1).relu().bfloat16())
    assert profiles[0].opcodes["fma.rn.relu.bf16x2"] == 4
    assert all(map(is_128_bits, global_accesses(profiles[0])))


def test_pairs_inside_a_vectorised_loop():
    def double(word):
        pair = T.reinterpret("float16x2", word)
        return T.reinterpret("int32", ops.half_add(pair, pair))

    x = torch.arange(64.0).half()
    assert torch.equal(run_map(double, x.view(torch.int32), lanes=4).view(torch.half), 2 * x)


def test_bf16_fma_rounds_once_on_a_target_without_it():
    """17 * 17 = 289 is a tie in bf16, which the tiny addend decides. In float32 it would be lost."""
    x = torch.tensor([2.0**-40, -(2.0**-40), 0]).bfloat16()
    assert run_map(lambda c: ops.half_fma(17.0, 17.0, c), x, arch="sm_75").tolist() == [290, 288, 288]


@pytest.mark.parametrize("shape", [(32, 1), (8, 12), (16, 64)])
def test_block_collectives_in_a_loop_and_in_blocks_of_two_axes(shape, tirx_device):
    width, height = shape

    @T.prim_func
    def rows(A: T.Buffer((3, width * height), "int32"), B: T.Buffer((3, width * height), "int32")):
        T.device_entry()
        T.cta_id([1])
        x, y = T.thread_id([width, height])
        for row in T.serial(3, unroll=False):
            value = A[row, y * width + x]
            B[row, y * width + x] = ops.block_scan(value, exclusive=True) - ops.block_max(value)

    a = torch.randint(-99, 99, (3, width * height), generator=torch.Generator().manual_seed(0)).int()
    out = torch.zeros_like(a, device=tirx_device)
    tc.build(rows)(a.to(tirx_device), out)
    assert torch.equal(out.cpu(), a.cumsum(1) - a - a.amax(1, keepdim=True))


def test_subnormal_fp8_survives_fast_math():
    function = map_function(lambda word: ops.pack_fp8(ops.unpack_fp8(word, "e5m2"), "e5m2"), "uint32", size=1)
    words, out = torch.tensor([0x81030201], dtype=torch.uint32), torch.zeros(1, dtype=torch.uint32)
    tc.build(function, "sm_80", fast_math=True)(words, out)
    assert out.tolist() == words.tolist()


def test_gelu_is_as_near_to_the_erf_form_as_it_says():
    x = torch.linspace(-6, 6, 1024)
    errors = (run_map(ops.gelu_approx, x) - torch.nn.functional.gelu(x.double())).abs()
    assert (errors < 0.0005 + x.abs() * 2**-12).all()
