"""Divergence, calls, warp collectives, barriers, atomics and state spaces, in kernels that NVRTC compiles."""

import math

import numpy as np
import pytest

from tests.emulator.harness import evaluate, fault, launch_body, module, run
from tirx_cuda import emulator

LANES = np.arange(32)
any_order = pytest.mark.parametrize("seed", [None, 1, 2])


def collatz(n):
    steps = 0
    while n != 1:
        n, steps = 3 * n + 1 if n % 2 else n // 2, steps + 1
    return steps


@pytest.mark.parametrize("arch", ["sm_75", "sm_90a", "sm_120"])
def test_loops_that_differ_for_every_thread(arch):
    source = """KERNEL k(int* out) {
      int i = bid * blockDim.x + tid, steps = 0;
      for (u64 n = i + 1; n != 1; ++steps) n = n & 1 ? 3 * n + 1 : n / 2;
      out[i] = steps;
    }"""
    out = np.zeros(7 * 50, "i4")
    run(source, out, grid=7, block=50, arch=arch)
    assert out.tolist() == [collatz(n + 1) for n in range(len(out))]


def test_threads_reconverge_even_if_a_branch_is_placed_after_the_join():
    body = """
        setp.lt.u32 %p0, %t, 5; @%p0 bra aside;
        join: activemask.b32 %r0; mad.wide.u32 %rd0, %t, 4, %rd0; st.global.u32 [%rd0], %r0; ret;
        aside: add.u32 %r1, %t, 1; bra join;"""
    out = np.zeros(32, "u4")
    emulator.launch(module(body), "k", 1, 32, [out])
    assert (out == 0xFFFFFFFF).all()


def test_indices_in_three_dimensions():
    source = """KERNEL k(int* out) {
      int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + bid;
      int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + tid, lane;
      asm("mov.u32 %0, %%laneid;" : "=r"(lane));
      out[block * 45 + thread] = lane;
    }"""
    out = np.full((24, 45), -1, "i4")
    run(source, out, grid=(2, 3, 4), block=(5, 3, 3))
    assert (out == np.arange(45) % 32).all()


@pytest.mark.parametrize("flags", [(), ("-G",)])
def test_calls_local_arrays_and_module_variables(flags):
    source = """
    struct Pair { double scale; char tag; int values[3]; };
    __constant__ int primes[4] = {2, 3, 5, 7};
    __device__ int bias[2] = {100, 200};
    __device__ int* second = &bias[1];
    __noinline__ __device__ int pick(const int* table, int i) { return i < 0 ? -1 : table[i]; }
    __noinline__ __device__ Pair grow(Pair p, int i) { p.values[i % 3] += pick(primes, i % 4); return p; }
    KERNEL k(int* out) {
      __shared__ int squares[32];
      int own[8];
      for (int i = 0; i < 8; ++i) own[i] = i * tid;
      squares[tid] = tid * tid;
      __syncthreads();
      const int* table = tid % 3 == 0 ? own : tid % 3 == 1 ? squares : out + 32;
      Pair p = grow({2.0, 1, {10, 20, 30}}, tid);
      out[tid] = pick(table, tid % 8) + int(p.scale) * p.values[tid % 3] + p.tag + *second;
    }"""
    out = np.arange(40, dtype="i4")
    run(source, out, flags=flags)
    picked = np.choose(LANES % 3, [LANES % 8 * LANES, (LANES % 8) ** 2, 32 + LANES % 8])
    assert (out[:32] == picked + 2 * (10 + 10 * (LANES % 3) + np.array([2, 3, 5, 7])[LANES % 4]) + 201).all()


def test_recursion_and_function_pointers():
    source = """
    __noinline__ __device__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
    __noinline__ __device__ int negate(int n) { return -n; }
    __device__ int (*table[])(int) = {fibonacci, negate};
    KERNEL k(int* out, int step) { out[tid] = table[tid % 2](tid / step); }"""
    out = np.zeros(32, "i4")
    run(source, out, 4)
    assert out[::4].tolist() == [0, 1, 1, 2, 3, 5, 8, 13]
    assert (out[1::4] == -np.arange(8)).all()
    with pytest.raises(emulator.Unsupported, match="greater depth"):
        run(source, out, 1)


def test_inline_assembly_scopes_and_indexed_branches():
    twice = "{ .reg .pred p; .reg .u32 t; mov.u32 t, 0; top: add.u32 t, t, 1; add.u32 $0, $0, 2;"
    twice += " setp.lt.u32 p, t, $1; @p bra top; }"
    counts = np.arange(1, 33, dtype="u4")
    assert (evaluate(f"mov.u32 $0, 0; {twice} {twice}", "u4", counts) == 4 * counts).all()
    switch = (
        "table: .branchtargets a, b; brx.idx $1, table; a: mov.u32 $0, 7; bra end; b: mov.u32 $0, 9; end:"
    )
    assert (evaluate(switch, "u4", counts % 2) == 7 + 2 * (counts % 2)).all()
    assert "branch targets" in fault("out-of-bounds", evaluate, switch, "u4", counts)


def test_cuda_s_half_and_math_headers():
    source = """#include <cuda_bf16.h>
    #include <cuda_fp16.h>
    #include <cuda_fp8.h>
    KERNEL k(const float* in, float* out) {
      float x = in[tid];
      __nv_bfloat162 pair = __floats2bfloat162_rn(x, -x);
      out[tid] = __high2float(__hadd2(__hmul2(pair, pair), pair)) + float(__half(x) / __half(2.f));
      out[tid] += float(__nv_fp8_e4m3(x));
      out[32 + tid] = tanhf(x) + __half2float(hexp(__half(x))) + erff(x) + float(cbrt(double(x)));
    }"""
    x = (LANES // 2 / 2 - 4).astype("f4")
    for arch in ("sm_75", "sm_80", "sm_100a"):
        out = np.zeros((2, 32), "f4")
        run(source, x, out, arch=arch)
        np.testing.assert_array_equal(out[0], x * x - x + x / 2 + x)
        expected = np.tanh(x) + np.exp(x) + np.vectorize(math.erf)(x) + np.cbrt(x)
        np.testing.assert_allclose(out[1], expected, rtol=1e-3, atol=1e-3)


def test_printf(capsys):
    source = """KERNEL k() {
      if (tid < 2) printf("%d.%u %5.2f %s %llx %c 100%%\\n", -int(tid), bid, tid / 4.0f, "ok", 1ull << 40,
          'a' + tid);
    }"""
    profile = run(source)
    assert (
        profile.output
        == capsys.readouterr().out
        == "0.0  0.00 ok 10000000000 a 100%\n-1.0  0.25 ok 10000000000 b 100%\n"
    )


def test_assert_and_trap():
    source = "KERNEL k(int limit) { assert(tid < limit); if (limit == 99) __trap(); }"
    run(source, 32)
    assert "thread 7 of block 0 failed the assertion `tid < limit`" in fault("trap", run, source, 7).replace(
        "threadIdx.x", "tid"
    )
    assert "executed trap" in fault("trap", run, source, 99)


def test_a_long_run_that_is_no_hang_finishes():
    out = np.zeros(5, "i4")
    source = (
        "KERNEL k(int* out) { int x = bid; for (int i = 0; i < 3000; ++i) x = x * 3 % 1009; out[bid] = x; }"
    )
    run(source, out, grid=5, max_steps=50_000)
    assert out.tolist() == [block * 3**3000 % 1009 for block in range(5)]


def test_the_clock_advances():
    out = np.zeros(1, "i8")
    run(
        "KERNEL k(long long* out) { auto t = clock64(); while (clock64() - t < 100); *out = clock64() - t; }",
        out,
    )
    assert out[0] >= 100


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("__shfl_down_sync(~0u, tid, 1)", np.minimum(LANES + 1, 31)),
        ("__shfl_up_sync(~0u, tid, 3, 8)", np.where(LANES % 8 < 3, LANES, LANES - 3)),
        ("__shfl_xor_sync(~0u, tid, 5)", LANES ^ 5),
        ("__shfl_sync(~0u, tid, tid * 7, 16)", LANES // 16 * 16 + LANES * 7 % 16),
        ("__ballot_sync(~0u, tid % 4 == 1)", 0x22222222),
        ("__all_sync(tid < 16 ? 0xffff : 0xffff0000, tid != 20)", LANES < 16),
        ("__any_sync(~0u, tid == 31) + 2 * __uni_sync(~0u, tid == 31)", 1),
        ("__match_any_sync(~0u, u64(tid / 8) << 40)", 0xFF << LANES // 8 * 8),
        (
            "__match_all_sync(0xffu << tid / 8 * 8, tid < 12, &flag) + flag",
            np.where(LANES // 8 == 1, 0, (0xFF << LANES // 8 * 8) + 1),
        ),
        ("__reduce_add_sync(~0u, tid)", 496),
        ("__reduce_add_sync(0x55555555u << tid % 2, tid)", 240 + 16 * (LANES % 2)),
        ("-__reduce_min_sync(0xfu << tid / 4 * 4, -int(tid))", LANES | 3),
        ("tid % 2 ? __activemask() : 0", 0xAAAAAAAA * (LANES % 2)),
        ("__syncthreads_count(tid < 5) + 100 * __syncthreads_or(tid == 9) + __syncthreads_and(tid)", 105),
    ],
)
def test_warp_collectives(expression, expected):
    out = np.zeros(32, "u4")
    run(f"KERNEL k(u32* out) {{ int flag = 0; out[tid] = {expression}; }}", out)
    np.testing.assert_array_equal(out, expected)


def test_a_shuffle_meets_its_partners_in_another_branch():
    body = """
        mad.wide.u32 %rd0, %t, 4, %rd0; setp.lt.u32 %p0, %t, 16; @%p0 bra low;
        add.u32 %r1, %t, 100; shfl.sync.bfly.b32 %r0, %r1, 16, 31, -1; bra end;
        low: shfl.sync.bfly.b32 %r0, %t, 17, 31, -1;
        end: st.global.u32 [%rd0], %r0;"""
    out = np.zeros(32, "u4")
    emulator.launch(module(body), "k", 3, 32, [out])
    np.testing.assert_array_equal(out, np.where(LANES < 16, (LANES ^ 17) + 100, LANES ^ 16))


@any_order
def test_blocks_that_disagree_on_shared_addresses_and_barriers(seed):
    source = """KERNEL k(const int* order, int* out) {
      __shared__ int slots[96];
      int value = tid;
      for (int round = 0; round < bid % 4; ++round) {
        slots[order[bid * 96 + tid]] = value;
        __syncthreads();
        value = slots[tid];
        __syncthreads();
      }
      out[bid * 96 + tid] = value;
    }"""
    order = np.random.default_rng(0).permuted(np.tile(np.arange(96, dtype="i4"), (11, 1)), axis=1)
    out, expected = np.zeros_like(order), np.tile(np.arange(96), (11, 1))
    run(source, order, out, grid=11, block=96, seed=seed)
    for block in range(11):
        for _ in range(block % 4):
            expected[block, order[block]] = expected[block].copy()
    np.testing.assert_array_equal(out, expected)


@any_order
def test_named_barriers_between_a_producer_and_a_consumer(seed):
    source = """KERNEL k(int* out) {
      __shared__ int slot[32];
      int total = 0;
      for (int i = 0; i < 5; ++i) {
        if (tid < 32) {
          if (i) asm volatile("bar.sync 2, 64;" ::: "memory");
          slot[tid] = i * tid;
          asm volatile("bar.arrive 1, 64;" ::: "memory");
        } else {
          asm volatile("bar.sync 1, 64;" ::: "memory");
          total += slot[63 - tid];
          if (i < 4) asm volatile("bar.arrive 2, 64;" ::: "memory");
        }
      }
      if (tid >= 32) out[tid - 32] = total;
    }"""
    out = np.zeros(32, "i4")
    run(source, out, block=64, seed=seed)
    np.testing.assert_array_equal(out, 10 * LANES[::-1])


@any_order
def test_atomics_take_turns(seed):
    source = """KERNEL k(u32* tickets, u32* cells, float* sums, u64* wide) {
      __shared__ u32 local;
      int i = bid * blockDim.x + tid;
      if (tid == 0) local = 0;
      __syncthreads();
      tickets[i] = atomicAdd(cells, 1);
      atomicInc(cells + 1, 6); atomicDec(cells + 2, 6); atomicMax(cells + 3, i); atomicXor(&local, tid + 1);
      atomicAdd(sums + i % 4, 0.5f);
      atomicAdd((float4*)sums + 1, make_float4(1, 2, 3, 4));
      u64 seen = *wide, old;
      do seen = atomicCAS(wide, old = seen, seen + (1ull << 32)); while (seen != old);
      __syncthreads();
      if (tid == 0) atomicAdd(cells + 4, local);
    }"""
    tickets, cells, sums, wide = np.zeros(192, "u4"), np.zeros(5, "u4"), np.zeros(8, "f4"), np.zeros(1, "u8")
    run(source, tickets, cells, sums, wide, grid=3, block=64, seed=seed)
    assert sorted(tickets) == list(range(192))
    assert cells.tolist() == [192, 192 % 7, -192 % 7, 191, 3 * 64]
    assert sums.tolist() == [24] * 4 + [192, 384, 576, 768]
    assert wide[0] == 192 << 32


def test_a_seed_changes_the_order_and_repeats_it():
    def tickets(seed):
        out, counter = np.zeros(8 * 128, "u4"), np.zeros(1, "u4")
        run(
            "KERNEL k(u32* out, u32* n) { out[bid * 128 + tid] = atomicAdd(n, 1); }",
            out,
            counter,
            grid=8,
            block=128,
            seed=seed,
        )
        return out.tolist()

    assert tickets(None) == list(range(8 * 128))
    assert tickets(1) == tickets(1) != tickets(2)


def test_global_float_atomics_flush_subnormals():
    out = np.zeros(1, "f4")
    run("KERNEL k(float* out, float x) { atomicAdd(out, x); }", out, 1e-40)
    assert out[0] == 0


@any_order
def test_a_lock_that_threads_of_one_warp_compete_for(seed):
    source = """KERNEL k(int* out) {
      __shared__ int lock, total;
      if (tid == 0) lock = total = 0;
      __syncthreads();
      while (atomicCAS(&lock, 0, 1));
      __threadfence_block();
      total += tid;
      __threadfence_block();
      atomicExch(&lock, 0);
      __syncthreads();
      *out = total;
    }"""
    out = np.zeros(1, "i4")
    run(source, out, block=64, seed=seed)
    assert out[0] == sum(range(64))


def test_blocks_may_wait_for_later_blocks_that_would_be_resident():
    source = """KERNEL k(int* arrived, int* out) {
      if (tid == 0) { atomicAdd(arrived, 1); while (*(volatile int*)arrived < gridDim.x); }
      __syncthreads();
      out[bid] = *(volatile int*)arrived;
    }"""
    out = np.zeros(100, "i4")
    run(source, np.zeros(1, "i4"), out, grid=100, block=1024)
    assert (out == 100).all()
    report = fault("deadlock", run, source, np.zeros(1, "i4"), np.zeros(400, "i4"), grid=400, block=1024)
    assert "for a change at offset 0 of argument 0" in report


def test_wide_accesses_and_cache_hints():
    body = """
        .reg .b128 q;
        mad.wide.u32 %rd0, %t, 64, %rd0; mad.wide.u32 %rd1, %t, 64, %rd1;
        createpolicy.fractional.L2::evict_last.b64 %rd9, 1.0;
        prefetch.global.L2 [%rd0]; griddepcontrol.wait;
        ld.global.nc.L1::no_allocate.L2::evict_first.v8.b32 {%r0, %r1, %r2, %r3, %r4, %r5, %r6, %r7}, [%rd0];
        st.global.v8.b32 [%rd1], {%r7, %r6, %r5, %r4, %r3, %r2, %r1, %r0};
        ld.global.L2::cache_hint.L2::128B.b128 q, [%rd0+32], %rd9; mov.b128 {%rd2, %rd3}, q;
        st.global.cs.v2.b64 [%rd1+32], {%rd3, %rd2};
        ld.global.lu.s8 %r8, [%rd0+48]; st.global.wt.v4.u32 [%rd1+48], {%r8, 0, 1, -1};"""
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (32, 16), "i4")
    y = np.zeros_like(x)
    emulator.launch(module(body, 2, "sm_100a"), "k", 1, 32, [x, y])
    np.testing.assert_array_equal(y[:, :12], x[:, [7, 6, 5, 4, 3, 2, 1, 0, 10, 11, 8, 9]])
    np.testing.assert_array_equal(y[:, 12], x[:, 12].astype("i1"))
    assert (y[:, 13:] == [0, 1, -1]).all()


def test_printf_takes_a_width_from_its_arguments():
    assert (
        run('KERNEL k() { printf("[%*d|%*.1f] %d", 4, 7, -5, 0.5, 9); }', block=1).output == "[   7|0.5  ] 9"
    )


def test_initializers_complete_their_rows_and_point_within_a_state_space():
    declarations = """.global .s32 x[3][2] = {{1}, {3, 4}};
        .const .u32 pair[2] = {41, 42};
        .global .u64 places[2] = {pair + 4, generic(pair)};"""
    body = "".join(f"ld.global.u32 %r0, [x + {at}]; st.u32 [%rd0 + {at}], %r0;" for at in range(0, 24, 4))
    body += """ld.global.u64 %rd1, [places]; ld.const.u32 %r0, [%rd1];
        ld.global.u64 %rd1, [places + 8]; ld.u32 %r1, [%rd1]; st.v2.u32 [%rd0 + 24], {%r0, %r1};"""
    out = np.ones(8, "i4")
    emulator.launch(module(body, declarations=declarations), "k", 1, 1, [out])
    assert out.tolist() == [1, 0, 3, 4, 0, 0, 42, 41]


@pytest.mark.parametrize(("target", "expected"), [("sm_75", 512), ("sm_90a", 384)])
def test_the_total_shared_size_is_in_allocation_units(target, expected):
    assert (
        evaluate("mov.u32 $0, %total_smem_size;", "u4", target=target, shared_bytes=260) == expected
    ).all()


def test_a_collective_meets_only_threads_with_the_same_mask():
    body = """setp.ge.u32 %p0, %t, 16; @%p0 bra upper;
        shfl.sync.bfly.b32 %r0, %t, 16, 31, 0xffffffff; bra end;
        upper: shfl.sync.bfly.b32 %r1, %t, 1, 31, 0xffff0000;
        shfl.sync.bfly.b32 %r0, %r1, 16, 31, 0xffffffff;
        end:"""
    np.testing.assert_array_equal(launch_body(body), np.where(LANES < 16, LANES ^ 17, LANES ^ 16))


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (
            "setp.lt.u32 %p0, %t, 32; @%p0 bar.sync 1, 64; @!%p0 bar.red.popc.u32 %r0, 1, 64, %p0;",
            "divergent-sync",
            "mixes bar.red",
        ),
        ("bar.arrive 1, 0;", "out-of-bounds", "positive multiple"),
        (
            "setp.lt.u32 %p0, %laneid, 16; selp.b32 %r1, -1, 0xffffff00, %p0; bar.warp.sync %r1;",
            "divergent-sync",
            "same mask",
        ),
        (
            "setp.lt.u32 %p0, %t, 16; @%p0 barrier.cluster.arrive.aligned;"
            "@!%p0 barrier.cluster.arrive.aligned; barrier.cluster.wait;",
            "divergent-sync",
            "rest of their warp",
        ),
        (
            "mov.u64 %rd1, s; ldmatrix.sync.aligned.m8n8.x1.b16 {%r0}, [%rd1];",
            "out-of-bounds",
            "generic address outside shared memory",
        ),
    ],
)
def test_what_the_isa_leaves_undefined_is_a_fault(body, kind, words):
    assert words in fault(kind, launch_body, body, block=64)


def test_an_aligned_cluster_barrier_does_not_wait_for_threads_that_exited():
    body = """setp.ge.u32 %p0, %t, 40; @%p0 ret;
        barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned; mov.u32 %r0, 1;"""
    assert launch_body(body, block=50, grid=2, cluster=2).tolist() == [1] * 40 + [0] * 10
