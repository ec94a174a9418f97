"""Each kind of fault, planted with -DBUG, and its clean twin."""

import numpy as np
import pytest

from tests.emulator.harness import fault, run
from tirx_cuda import emulator

T = np.arange(64)

# name: (kind, words of the report, the clean twin's output, the body of `k(int* out)` for 64 threads)
CASES = {
    "global overrun": (
        "out-of-bounds",
        "thread 63 of block 0 writes 4 bytes at offset 256 of argument 0 (256 bytes)",
        T,
        "out[tid + BUG] = tid;",
    ),
    "global underrun": (
        "out-of-bounds",
        "reads 4 bytes at offset -4 of",
        1,
        "out[tid] = out[int(tid) - BUG] + 1;",
    ),
    "null pointer": (
        "out-of-bounds",
        "null pointer",
        1,
        "int* volatile p = BUG ? nullptr : out; p[tid] = 1;",
    ),
    "one shared array into the next": (
        "out-of-bounds",
        "offset 256 of shared first (256 bytes)",
        63 - T + 1,
        """__shared__ int first[64], second[64];
        first[tid + BUG] = tid; second[tid] = 1; __syncthreads();
        out[tid] = first[63 - tid] + second[tid ^ 1];""",
    ),
    "local overrun": (
        "out-of-bounds",
        "local memory",
        T % 4,
        "volatile int own[4] = {0, 1, 2, 3}; out[tid] = own[tid % (4 + BUG)];",
    ),
    "misaligned global": (
        "misaligned",
        "16 bytes at offset 4 of",
        0,
        'asm volatile("st.global.v4.u32 [%0], {0, 0, 0, 0};" :: "l"(out + BUG));',
    ),
    "misaligned shared": (
        "misaligned",
        "not a multiple of 8",
        0,
        """__shared__ u64 s[2]; asm volatile("st.shared.u64 [%0], 0;" :: "r"(shared(s) + 4 * BUG));""",
    ),
    "read after write": (
        "race",
        "which thread 63 of block 0 wrote, with no barrier between",
        63 - T,
        "__shared__ int s[64]; s[tid] = tid; if (!BUG) __syncthreads(); out[tid] = s[63 - tid];",
    ),
    "write after read": (
        "race",
        "of block 0 read, with no barrier",
        63 - T,
        """__shared__ int s[64]; s[tid] = tid; __syncthreads();
        int v = s[63 - tid]; if (!BUG) __syncthreads(); s[tid] = 0; out[tid] = v;""",
    ),
    "one of many readers is not waited for": (
        "race",
        "which thread 32 of block 0 read",
        7,
        """__shared__ volatile int s; s = 7; __syncthreads();
        out[tid] = s; if (BUG) __syncwarp(); else __syncthreads(); if (tid == 0) s = 8;""",
    ),
    "within a warp": (
        "race",
        "thread 0 of block 0 reads offset 4 of shared s",
        T ^ 1,
        "__shared__ volatile int s[64]; s[tid] = tid; if (!BUG) __syncwarp(); out[tid] = s[tid ^ 1];",
    ),
    "a shuffle publishes no write": (
        "race",
        "wrote, with no barrier",
        T ^ 1,
        """__shared__ volatile int s[64]; s[tid] = tid;
        int other = __shfl_xor_sync(~0u, tid, 1); if (!BUG) __syncwarp(); out[tid] = s[other];""",
    ),
    "a shuffle ends only its own warp's reads": (
        "race",
        "read, with no barrier",
        2,
        """__shared__ volatile int s[2]; s[tid / 32] = 1; __syncthreads(); int v = s[tid / 32 ^ BUG];
        v += __shfl_xor_sync(~0u, v, 1); if (tid % 32 == 0) s[tid / 32] = v; out[tid] = v;""",
    ),
    "one lane frees a buffer for its warp": (
        "race",
        "read, with no barrier",
        T < 32,
        """__shared__ volatile int s; __shared__ u64 bar;
        if (tid == 0) { s = 1; bar_init(&bar, 1); } __syncthreads();
        if (tid < 32) { out[tid] = BUG ? s : __any_sync(~0u, s); if (tid == 0) bar_arrive(&bar); }
        if (tid == 32) { bar_wait(&bar, 0); s = 2; }""",
    ),
    "syncwarp with half a mask": (
        "race",
        "no barrier",
        T ^ 16,
        """__shared__ int s[64]; s[tid] = tid;
        __syncwarp(BUG ? 0xffffu << (tid & 16) : ~0u); out[tid] = s[tid ^ 16];""",
    ),
    "different values in one store": (
        "race",
        "write different values",
        5,
        "__shared__ volatile int s; s = 5 + BUG * tid; out[tid] = s;",
    ),
    "different values in two stores": (
        "race",
        "writes offset 0 of shared s",
        5,
        """__shared__ volatile int s; if (tid == 0) s = 5; __syncwarp(); if (tid == 40) s = 5 + BUG;
        __syncthreads(); out[tid] = s;""",
    ),
    "bytes of one word are apart": (
        "race",
        "reads offset 1 of",
        T,
        "__shared__ volatile u8 s[64]; s[tid] = tid; out[tid] = s[tid ^ BUG];",
    ),
    "an atomic against a plain read": (
        "race",
        "no barrier",
        64,
        """__shared__ int n; if (tid == 0) n = 0; __syncthreads();
        atomicAdd(&n, 1); if (!BUG) __syncthreads(); out[tid] = n;""",
    ),
    "a flag with no fence": (
        "race",
        "shared data",
        9,
        """__shared__ volatile int data, flag; if (tid == 0) flag = 0; __syncthreads();
        if (tid == 63) { data = 9; if (!BUG) __threadfence_block(); flag = 1; }
        while (!flag); __threadfence_block(); out[tid] = data;""",
    ),
    "unwritten shared memory": (
        "uninitialized",
        "thread 63 of block 0 reads offset 252 of shared s (256 bytes), which nothing has written",
        T,
        "__shared__ int s[64]; if (tid < 64 - BUG) s[tid] = tid; __syncthreads(); out[tid] = s[tid];",
    ),
    "unwritten memory that a select keeps or drops": (
        "uninitialized",
        "The value is then used by thread 60",
        np.where(T < 60, T, -1),
        """__shared__ int s[64]; if (tid < 60) s[tid] = tid; __syncthreads(); int v;
        asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(shared(s + tid)));
        out[tid] = tid < 60 + BUG ? v : -1;""",
    ),
    "unwritten memory through a shuffle and back": (
        "uninitialized",
        "offset 4 of shared s",
        1,
        """__shared__ int s[64], t[64]; if (tid % 32 == 0) s[tid] = 1; __syncthreads();
        t[tid] = __shfl_sync(~0u, s[tid], BUG); __syncthreads(); out[tid] = t[63 - tid];""",
    ),
    "unwritten memory decides a branch": (
        "uninitialized",
        "nothing has written",
        0,
        """__shared__ float s[64]; if (tid < 64 - 64 * BUG + bid) s[tid] = 1; __syncthreads();
        if (s[tid] == 2) __trap();""",
    ),
    "a barrier that half a warp skips": (
        "divergent-sync",
        "threads 0-15 of block 0 must wait at barrier 0",
        1,
        "if (tid < 16 || !BUG) __syncthreads(); out[tid] = 1;",
    ),
    "a barrier that a warp skips, where leaving is fine": (
        "divergent-sync",
        "threads 32-63 of block 0 branched around it",
        T < 32,
        "if (tid < 32) __syncthreads(); else if (!BUG) return; out[tid] = 1;",
    ),
    "a barrier in a loop of uneven length": (
        "divergent-sync",
        "barrier",
        3,
        "for (int i = 0; i < 3 + BUG * (tid & 1) + bid; ++i) __syncthreads(); out[tid] = 3;",
    ),
    "one warp at two barriers": (
        "divergent-sync",
        "in one warp but at different barriers",
        T % 2,
        """#define SYNC(x) if (BUG) asm volatile("bar.sync 0; //" #x); \\
            else asm volatile("barrier.sync 0; //" #x);
        if (tid % 2) { SYNC(a) out[tid] = 1; } else { SYNC(b) }""",
    ),
    "a shuffle that a member skips": (
        "divergent-sync",
        "other threads of their member mask",
        np.where(T % 32 < 16, T ^ 1, T),
        "int v = tid; if (tid % 32 < 16) v = __shfl_xor_sync(BUG ? ~0u : 0xffff, v, 1); out[tid] = v;",
    ),
    "a thread outside its own mask": (
        "divergent-sync",
        "not in their own member mask",
        T // 32 * 32,
        "out[tid] = __shfl_sync(BUG ? 0xffff : ~0u, tid, 0);",
    ),
    "a shuffle from a thread that has exited": (
        "divergent-sync",
        "not taking part",
        np.where(T < 39, T + 1, 0) * (T != 31),
        """if (tid >= 40) return; int v = __shfl_down_sync(~0u, tid, 1);
        out[tid] = tid < 39 + BUG && tid != 31 ? v : 0;""",
    ),
    "two named barriers": (
        "deadlock",
        "at barrier 1, which 32 of 64 have reached, and at barrier 2",
        0,
        'asm volatile("bar.sync %0, 64;" :: "r"(1 + BUG * tid / 32));',
    ),
    "an mbarrier short of an arrival": (
        "deadlock",
        "phase 0 lacks 1 of 65 arrivals",
        0,
        """__shared__ u64 bar; if (tid == 0) bar_init(&bar, 64 + BUG); __syncthreads(); bar_arrive(&bar);
        bar_wait(&bar, 0);""",
    ),
    "an mbarrier used before its init is published": (
        "race",
        "shared bar",
        0,
        "__shared__ u64 bar; if (tid == 0) bar_init(&bar, 64); if (!BUG) __syncthreads(); bar_arrive(&bar);",
    ),
    "an mbarrier with no init": (
        "uninitialized",
        "no mbarrier.init",
        0,
        "__shared__ u64 bar; if (tid == 0 && !BUG) bar_init(&bar, 64); __syncthreads(); bar_arrive(&bar);",
    ),
    "a flag that is never set": (
        "deadlock",
        "for a change at offset 0 of argument 0",
        T == 0,
        "if (tid == 63) atomicAdd(out, 1 - BUG); while (!*(volatile int*)out);",
    ),
    "a loop that never ends": (
        "deadlock",
        "raise the option max_steps",
        10,
        """int i = 0; while (i != 10) asm volatile("add.s32 %0, %0, %1;" : "+r"(i) : "n"(2 + BUG));
        out[tid] = i;""",
    ),
}


def launch(name, bug, **options):
    out = np.zeros(64, "i4")
    run(
        f"KERNEL k(int* out) {{\n{CASES[name][3]}\n}}",
        out,
        block=64,
        define=f"BUG={bug}",
        max_steps=20_000,
        **options,
    )
    return out


@pytest.mark.parametrize("name", CASES)
def test_the_planted_fault_is_reported(name):
    kind, words, _, _ = CASES[name]
    assert words in fault(kind, launch, name, 1)


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
@pytest.mark.parametrize("name", CASES)
def test_the_clean_twin_runs(name, seed):
    np.testing.assert_array_equal(launch(name, 0, seed=seed), CASES[name][2])


def test_a_report_gives_the_threads_the_place_and_both_lines():
    source = """DEVICE int peek(int* s, int i) { return s[i]; }
    KERNEL k(int* out) {
      __shared__ int tile[64];
      tile[threadIdx.y * 32 + tid] = 1;
      out[tid] = peek(tile, bid == 2 ? 40 : threadIdx.y * 32 + tid);
    }"""
    with pytest.raises(emulator.KernelFault) as caught:
        run(source, np.zeros(32, "i4"), grid=3, block=(32, 2))
    first, load, inner, outer, second, store, origin = str(caught.value).splitlines()
    assert first.startswith("race: thread (0, 0, 0) of block 2 reads offset 160 of shared tile (256 bytes)")
    assert "thread (8, 1, 0) of block 2 wrote" in first
    assert load.startswith(f"  at PTX line {caught.value.line}: ld.shared")
    assert inner.endswith("kernel.cu:1: DEVICE int peek(int* s, int i) { return s[i]; }")
    assert "kernel.cu:5: out[tid] = peek" in outer
    assert (second, "st.shared" in store) == ("The earlier access is", True)
    assert origin.endswith("kernel.cu:4: tile[threadIdx.y * 32 + tid] = 1;")


def test_without_checks_a_seed_makes_a_race_show_in_the_result():
    with emulator.options(checks=False):
        assert (launch("read after write", 1) == 63 - T).all()
        assert any((launch("read after write", 1, seed=seed) != 63 - T).any() for seed in range(8))
        fault("out-of-bounds", launch, "global overrun", 1)


class TestGlobalWrites:
    SOURCE = """KERNEL k(int* a, u8* b, int last, int value) {
      if (bid == 0) a[tid] = 7; if (bid == last) b[4 * tid] = value; }"""

    @pytest.mark.parametrize("last", [1, 3000], ids=["in one batch", "far apart"])
    def test_blocks_conflict_unless_they_write_the_same(self, last):
        x = np.zeros(40, "i4")
        arguments = x[8:], x.view("u1"), last
        run(self.SOURCE, *arguments, 7, grid=last + 1)
        report = fault(
            "race", run, self.SOURCE, *arguments, 8, grid=last + 1, names=["a", "b", "last", "value"]
        )
        assert f"thread 8 of block {last} and thread 0 of block 0 write different values" in report
        assert "offset 32 of argument 1 'b'" in report

    def test_a_conflict_with_a_page_filled_long_before(self):
        source = """KERNEL k(int* out, int last) {
          out[bid * 256 + tid] = 1;
          if (bid == last && tid == 0) reinterpret_cast<u8*>(out + 30 * 256 + 5)[1] = 9;
        }"""
        report = fault("race", run, source, np.zeros(4000 * 256, "i4"), 3999, grid=4000, block=256)
        assert "thread 0 of block 3999 and thread 5 of block 30" in report

    def test_in_one_instruction(self):
        fault("race", run, "KERNEL k(int* out) { out[tid] = bid; }", np.zeros(32, "i4"), grid=2)
        run("KERNEL k(int* out) { out[tid] = tid; }", np.zeros(32, "i4"), grid=2)

    def test_the_last_block_may_overwrite_what_the_others_left(self):
        source = """KERNEL k(int* parts, u32* done) {
          parts[bid] = bid + 1;
          __threadfence();
          if (atomicAdd(done, 1) == gridDim.x - 1)
            for (int i = 1; i < gridDim.x; ++i) parts[0] += parts[i];
        }"""
        parts = np.zeros(600, "i4")
        run(source, parts, np.zeros(1, "u4"), grid=600, block=1)
        assert parts[0] == 600 * 601 // 2
