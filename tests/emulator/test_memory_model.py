"""Races in global memory and undefined values, each planted with -DBUG, and their correct twins."""

import numpy as np
import pytest

from tests.emulator.harness import fault, run
from tirx_cuda import emulator

BLOCKS, THREADS = 4, 64
ALL = BLOCKS * THREADS
INDEX = np.arange(ALL)
B, T = np.divmod(INDEX, THREADS)
MIRRORED = B * THREADS + THREADS - 1 - T

HEAD = """
DEVICE int acquire(int* p) {
  int v; asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(v) : "l"(p) : "memory"); return v;
}
#define RELEASE(p, v, scope) asm volatile("st.release." scope ".s32 [%0], %1;" :: "l"(p), "r"(v) : "memory")
#define VOLATILE(p) (*(volatile int*)(p))
DEVICE void bulk_load(int* to, int* from, u64* bar) {
  bar_expect(bar, 256);
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];"
               :: "r"(shared(to)), "l"(from), "r"(shared(bar)) : "memory");
}
KERNEL k(int* x, int* y, int* f) {
  int t = tid, b = bid, N = blockDim.x, G = gridDim.x, i = b * N + t;
"""

# name: (words of the report, the twin's y, the body). At first x counts from 0, and y and f are zeros.
RACES = {
    "a counter": (
        "block",
        (INDEX == 0) * BLOCKS,
        "if (t == 0) { if (BUG) y[0] += 1; else atomicAdd(y, 1); }",
    ),
    "a stencil in place": ("read", 2 * INDEX + THREADS, "(BUG ? x : y)[i] = x[i] + x[i + N];"),
    "another warp's write": (
        "Put a barrier",
        2 * MIRRORED,
        "x[i] *= 2; if (!BUG) __syncthreads(); y[i] = x[b * N + N - 1 - t];",
    ),
    "another warp's read": (
        "read, with nothing to order them",
        MIRRORED,
        "y[i] = x[b * N + N - 1 - t]; if (!BUG) __syncthreads(); x[i] = -1;",
    ),
    "a barrier between blocks": (
        "Only a flag orders blocks",
        1,
        "x[i] = 1; __syncthreads(); y[i] = x[(b + BUG) % G * N + N - 1 - t];",
    ),
    "zeroing while others add": (
        "updates offset 0",
        (INDEX < BLOCKS) * THREADS,
        "int* sum = y + b * !BUG; if (BUG ? i == 0 : t == 0) *sum = 0; __syncthreads(); atomicAdd(sum, 1);",
    ),
    "a plain read of what others add to": (
        "reads offset 0",
        THREADS,
        "atomicAdd(f + b, 1); if (!BUG) __syncthreads(); y[i] = f[b];",
    ),
    "atomics of block scope": ("too narrow", (INDEX < BLOCKS) * THREADS, "atomicAdd_block(y + b * !BUG, 1);"),
    "the read-only cache": (
        "ld.global.nc",
        MIRRORED + 1,
        "x[i] += 1; __syncthreads(); int* p = x + b * N + N - 1 - t; y[i] = BUG ? __ldg(p) : *p;",
    ),
    "the last block, with no fence": (
        "__threadfence",
        (INDEX == 0) * sum(range(1, BLOCKS + 1)),
        """if (t == 0) { x[b] = b + 1; if (!BUG) __threadfence();
          if (atomicAdd(f, 1) == G - 1) for (int j = 0; j < G; j++) y[0] += x[j]; }""",
    ),
    "the last block, with a fence of block scope": (
        "__threadfence",
        (INDEX < THREADS) * BLOCKS,
        """__shared__ bool last; x[i] = 1; __syncthreads();
        if (t == 0) { if (BUG) __threadfence_block(); else __threadfence(); last = atomicAdd(f, 1) == G - 1;
                      __threadfence(); }
        __syncthreads(); if (last) for (int j = 0; j < G; j++) y[t] += x[j * N + t];""",
    ),
    "the last block, announced before its threads are done": (
        "with nothing to order them",
        (INDEX < THREADS) * BLOCKS,
        """__shared__ bool last; x[i] = 1; __threadfence(); if (!BUG) __syncthreads();
        if (t == 0) { last = atomicAdd(f, 1) == G - 1; __threadfence(); }
        __syncthreads(); if (last) for (int j = 0; j < G; j++) y[t] += x[j * N + t];""",
    ),
    "the last block, through volatile memory": (
        "announced through a flag with no fence",
        (INDEX == 0) * sum(range(1, BLOCKS + 1)),
        """if (t == 0) { VOLATILE(x + b) = b + 1; if (!BUG) __threadfence();
          if (atomicAdd(f, 1) == G - 1) for (int j = 0; j < G; j++) y[0] += VOLATILE(x + j); }""",
    ),
    "a spin lock with no fence before its release": (
        "with nothing to order them",
        (INDEX == 0) * BLOCKS,
        """if (t == 0) { while (atomicCAS(f, 0, 1)); __threadfence();
          y[0] += 1; if (!BUG) __threadfence(); atomicExch(f, 0); }""",
    ),
    "a spin lock with no fence after it is taken": (
        "with nothing to order them",
        (INDEX == 0) * BLOCKS,
        """if (t == 0) { while (atomicCAS(f, 0, 1)); if (!BUG) __threadfence();
          y[0] += 1; __threadfence(); atomicExch(f, 0); }""",
    ),
    "stream-K, released in block scope": (
        "too narrow",
        (INDEX < THREADS) * BLOCKS,
        """if (t == 0) while (acquire(f) != b); __syncthreads(); y[t] += 1; __syncthreads();
        if (t == 0) { if (BUG) RELEASE(f, b + 1, "cta"); else RELEASE(f, b + 1, "gpu"); }""",
    ),
    "stream-K, with no barrier after the wait": (
        "with nothing to order them",
        (INDEX < THREADS) * BLOCKS,
        """if (t == 0) while (acquire(f) != b); if (!BUG) __syncthreads();
        y[t] += 1; __syncthreads(); if (t == 0) RELEASE(f, b + 1, "gpu");""",
    ),
    "a look-back with no acquire": (
        "with nothing to order them",
        (T == 0) * (B + 1),
        """if (t == 0) {
          x[b] = 1; __threadfence(); VOLATILE(f + b) = 1; int sum = 0;
          for (int j = b - 1; j >= 0; j--) {
            int state; while (!(state = VOLATILE(f + j))); if (!BUG) __threadfence();
            if (state == 2) { sum += x[G + j]; break; } else sum += x[j];
          }
          y[i] = x[G + b] = sum + 1; __threadfence(); VOLATILE(f + b) = 2; }""",
    ),
    "a grid barrier that opens early": (
        "with nothing to order them",
        (INDEX + THREADS) % ALL + 1,
        """x[i] += 1; __syncthreads();
        if (t == 0) { __threadfence(); atomicAdd(f + (BUG ? b : 0), 1);
                      while (VOLATILE(f + (BUG ? b : 0)) < (BUG ? 1 : G)); __threadfence(); }
        __syncthreads(); y[i] = x[(i + N) % (G * N)];""",
    ),
    "a wait for the wrong flag": (
        "Put a barrier",
        (T == 32) * 7,
        """__shared__ volatile int ready[2]; if (t < 2) ready[t] = 0; __syncthreads();
        if (t == 0) { ready[1] = 1; x[b] = 7; __threadfence_block(); ready[0] = 1; }
        if (t == 32) { while (!ready[BUG]); __threadfence_block(); y[i] = x[b]; }""",
    ),
    "a bulk copy of what threads wrote": (
        "no fence.proxy.async",
        INDEX + 1,
        """__shared__ __align__(16) int s[64]; __shared__ u64 bar; if (t == 0) bar_init(&bar, 1);
        x[i] += 1; if (!BUG) proxy_fence(); __syncthreads();
        if (t == 0) bulk_load(s, x + b * N, &bar); bar_wait(&bar, 0); y[i] = s[t];""",
    ),
}
UNDEFINED = {
    "a local array": (
        "of its local memory (64 bytes), which it has not written",
        INDEX % 16,
        "int a[16]; for (int j = 0; j < 16 - 8 * BUG; j++) a[(j + f[0]) & 15] = x[j]; y[i] = a[x[t] & 15];",
    ),
    "a register": (
        "thread 60 of block 0 reads register",
        np.where(T < 60, INDEX, -1),
        """int v; asm volatile("{ .reg .pred p; setp.lt.s32 p, %1, 60; @p ld.s32 %0, [%2]; }"
                               : "=r"(v) : "r"(t), "l"(x + i));
        y[i] = t < 60 + BUG ? v : -1;""",
    ),
    "half of a register": (
        "which it has not written",
        INDEX,
        """int v; asm volatile("{ .reg .b16 junk; mov.b32 %0, {%1, junk}; }" : "=r"(v) : "h"(short(i)));
        y[i] = v & (BUG ? 0x1ffff : 0xffff);""",
    ),
    "half of a pair, through max": (
        "which it has not written",
        0x4000,
        """int v; asm volatile("{ .reg .b16 junk; mov.b32 %0, {%1, junk}; max.f16x2 %0, %0, %2; }"
                               : "=&r"(v) : "h"(short(0)), "r"(0x40004000));
        y[i] = BUG ? v >> 16 : v & 0xffff;""",
    ),
    "through local and shared memory": (
        "which it has not written",
        MIRRORED,
        """__shared__ int s[128]; volatile int a[2], c[2]; a[f[0]] = i; c[f[0]] = a[0]; c[1 - f[0]] = a[1];
        int* volatile p = s; p[t] = c[0]; p[N + t] = c[1]; __syncthreads(); y[i] = s[BUG * N + N - 1 - t];""",
    ),
    "a quotient by zero": (
        "division by zero gives thread 0 of block 0",
        1000 // np.maximum(INDEX, 1) * (INDEX > 0),
        """int q; asm volatile("div.s32 %0, 1000, %1;" : "=r"(q) : "r"(x[i]));
        y[i] = i > 0 || BUG ? q : 0;""",
    ),
    "a remainder by zero, as an index": ("division by zero", 0, "y[i] = f[i % (f[0] + !BUG) & 1];"),
}
CASES = RACES | UNDEFINED


def launch(body, bug=0, blocks=BLOCKS, threads=THREADS, head="", **options):
    count = blocks * threads
    x, y, f = np.arange(count + threads, dtype="i4"), np.zeros(count, "i4"), np.zeros(blocks, "i4")
    source = f"{head}{HEAD}{body}\n}}"
    run(source, x, y, f, grid=blocks, block=threads, define=f"BUG={bug}", max_steps=100_000, **options)
    return y


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("name", CASES)
def test_the_planted_bug_is_reported(name, seed):
    words, _, body = CASES[name]
    report = fault("race" if name in RACES else "uninitialized", launch, body, 1, seed=seed)
    assert seed or words in report


@pytest.mark.parametrize("seed", [None, 1, 2])
@pytest.mark.parametrize("name", CASES)
def test_the_correct_twin_runs(name, seed):
    _, expected, body = CASES[name]
    np.testing.assert_array_equal(launch(body, seed=seed), expected)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize(
    "name",
    [name for name in RACES if any(word in name for word in ("last", "lock", "stream", "look", "grid"))],
)
def test_flags_order_blocks_that_run_in_different_batches(name, seed):
    """Blocks of 1,024 threads run 16 at a time."""
    body = RACES[name][2]
    launch(body, 0, 40, 1024, seed=seed)
    fault("race", launch, body, 1, 40, 1024, seed=seed)


def test_a_read_long_before_the_write_is_remembered():
    body = "y[i] = x[i]; if (i == G * N - 1) x[BUG ? 5 : i] = -1;"
    launch(body, 0, 2000, 256)
    assert "which thread 5 of block 0 read" in fault("race", launch, body, 1, 2000, 256)


def test_a_load_that_only_guesses_for_a_swap_is_no_race():
    body = "int old = *y, seen; do { seen = old; old = atomicCAS(y, seen, seen + 2); } while (old != seen);"
    assert launch(body, blocks=2, threads=32)[0] == 128


def test_the_grid_barrier_of_cooperative_groups():
    body = "x[i] += 1; if (!BUG) cooperative_groups::this_grid().sync(); y[i] = x[(i + N) % (G * N)];"
    head = "#include <cooperative_groups.h>\n"
    np.testing.assert_array_equal(launch(body, head=head), (INDEX + THREADS) % ALL + 1)
    fault("race", launch, body, 1, head=head)


def test_as_many_blocks_as_a_gpu_holds_can_wait_for_each_other():
    """An H100 has 132 multiprocessors of 2,048 threads."""
    body = """if (t == 0) { atomicAdd(f, 1); while (acquire(f) < G); } __syncthreads(); y[i] = 1;"""
    assert launch(body, blocks=264, threads=1024).all()
    fault("deadlock", launch, body, blocks=400, threads=1024)


def test_a_weak_poll_is_a_race_but_no_deadlock():
    poll = 'asm volatile("ld.global.cg.s32 %0, [%1];" : "=r"(v) : "l"(f) : "memory");'
    body = f"if (t == 0) {{ atomicAdd(f, 1); int v; do {poll} while (v < G); }} __syncthreads(); y[i] = 1;"
    assert launch(body, blocks=132, threads=256, checks=False).all()
    fault("race", launch, body, blocks=132, threads=256)


@pytest.mark.parametrize(
    ("fence", "use", "is_race"),
    [
        ("mbarrier_init.release", "", False),
        ("proxy.async.shared::cluster; //", "", True),
        ("mbarrier_init.release", "y[i] = s;", True),
        ("acq_rel", "y[i] = s;", False),
    ],
)
def test_the_fence_for_mbarriers_releases_nothing_else(fence, use, is_race):
    body = f"""__shared__ u64 bar; __shared__ int s;
    if (t == 0) {{ s = x[1]; bar_init(&bar, N); asm volatile("fence.{fence}.cluster;" ::: "memory"); }}
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
    bar_arrive(&bar); {use}"""
    if is_race:
        fault("race", launch, body, cluster=2)
    else:
        assert (launch(body, cluster=2) == bool(use)).all()


def test_discard_destroys_the_data():
    body = """y[i] = 1; if (!BUG) __syncthreads();
    if (t == 0) asm volatile("discard.global.L2 [%0], 128;" :: "l"(y + i) : "memory");"""
    np.testing.assert_array_equal(launch(body), np.where(T < 32, -1, 1))
    fault("race", launch, body, 1)


def test_a_fence_of_block_scope_does_not_reach_the_rest_of_the_cluster():
    body = """if (i == 0) { x[0] = 7; if (BUG) __threadfence_block(); else asm("fence.cluster;" ::: "memory");
                        VOLATILE(f) = 1; }
    if (i == N) { while (!acquire(f)); y[0] = x[0]; }"""
    assert launch(body, cluster=2)[0] == 7
    fault("race", launch, body, 1, cluster=2)


def test_a_block_with_more_flags_than_are_kept_apart():
    body = """if (t == 0) for (int j = 0; j < 100; j++) { x[j] = 1; RELEASE(x + 100 + j, -1, "gpu"); }
    if (t == 32) for (int j = 0; j < 100; j++) {
      while (acquire(x + 100 + j) >= 0); y[0] += x[BUG && j == 90 ? 99 : j]; }"""
    assert launch(body, blocks=1, threads=128)[0] == 100
    fault("race", launch, body, 1, 1, 128)


def test_a_tensor_map_that_the_kernel_wrote_needs_its_proxy_fence():
    source = """KERNEL k(MAP given, TensorMap* copy, int* out) {
      __shared__ __align__(128) int s[32]; __shared__ u64 bar;
      if (tid == 0) {
        bar_init(&bar, 1); *copy = given;
        asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");
        if (!BUG)
          asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" :: "l"(copy) : "memory");
        bar_expect(&bar, 128);
        asm volatile("cp.async.bulk.tensor.1d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {0}], [%2];" :: "r"(shared(s)), "l"(copy), "r"(shared(&bar)) : "memory");
      }
      __syncthreads(); bar_wait(&bar, 0); out[tid] = s[tid];
    }"""
    x, out = np.arange(32, dtype="i4"), np.zeros(32, "i4")
    arguments = emulator.TensorMap(x, box=(32,)), np.zeros(128, "u1"), out
    run(source, *arguments, define="BUG=0")
    np.testing.assert_array_equal(out, x)
    assert "fence.proxy.tensormap" in fault("race", run, source, *arguments, define="BUG=1")
