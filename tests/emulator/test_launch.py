"""Arguments, launch limits, options, the profile, and bad input."""

import contextlib
import gc
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.emulator.harness import compile_cuda, fault, module, run
from tirx_cuda import emulator
from tirx_cuda.emulator.machine import progress
from tirx_cuda.emulator.machine.batch import Batch
from tirx_cuda.errors import Error, LaunchError

COPY = (
    "KERNEL k(const float* in, float* out, long long from, long long to) { out[to * tid] = in[from * tid]; }"
)


def test_importing_it_loads_neither_tvm_nor_torch():
    code = "import sys, tirx_cuda.emulator; sys.exit('tvm' in sys.modules or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


class TestArguments:
    def test_strided_reversed_and_overlapping_views_are_used_in_place(self):
        x, y = torch.arange(128.0).reshape(32, 4), np.zeros(32, "f4")
        run(COPY, x[:, 1], y[::-1], 4, -1)
        np.testing.assert_array_equal(y[::-1], x[:, 1])
        run(COPY, x[:, 2], x[:, 0], 4, 4)
        assert torch.equal(x[:, 0], x[:, 2])

    def test_bounds_are_the_view_s_own(self):
        x = torch.zeros(64)
        assert "offset 124 of argument 0 (124 bytes)" in fault(
            "out-of-bounds", run, COPY, x[:31], x[31:], 1, 1
        )
        assert "(0 bytes)" in fault("out-of-bounds", run, COPY, x[:0], x, 1, 1)
        assert (
            run("KERNEL k(float* x, int n) { if (tid < n) x[tid] = 0; }", torch.empty(0), 0).global_sectors
            == 0
        )

    @pytest.mark.parametrize("make", [torch.zeros, lambda n: np.zeros(n, "f4")])
    def test_a_view_keeps_its_alignment(self, make):
        source, x = "KERNEL k(float4* x) { *x = {1, 2, 3, 4}; }", make(12)
        fault("misaligned", run, source, x[1:])
        run(source, x[4:])
        assert x[4:8].tolist() == [1, 2, 3, 4]

    def test_a_read_only_array_can_only_be_read(self):
        frozen, out = np.frombuffer(np.arange(32, dtype="f4").tobytes(), "f4"), np.zeros(32, "f4")
        run(COPY, frozen, out, 1, 1)
        np.testing.assert_array_equal(out, frozen)
        assert "read-only" in fault("out-of-bounds", run, COPY, out, frozen, 1, 1)

    def test_a_huge_tensor_is_neither_touched_nor_shadowed(self):
        huge, step = np.zeros(2**30 + 2**20, "f4"), (2**30 + 2**19) // 31
        tracemalloc.start()
        run(COPY, np.arange(32, dtype="f4"), huge, 1, step)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (huge[::step] == np.arange(32)).all()
        assert 31 * step * 4 > 2**32
        assert peak < 16 << 20

    def test_distinct_bytes_count_each_byte_once(self):
        source = """KERNEL k(int* places, char* bytes, int* out) {
          out[tid % 7] = bytes[places[tid]] & *(int*)(bytes + places[tid] / 8 * 8)
            & bytes[1000] & places[200];
        }"""
        places = np.random.default_rng(0).integers(0, 300, 201, "i4")
        with emulator.record() as profiles:
            run(source, places, np.zeros(1001, "i1"), np.zeros(9, "i4"), block=128)
        touched = {*places[:128], *(place // 8 * 8 + i for place in places[:128] for i in range(4)), 1000}
        assert (profiles[0].distinct_bytes_read, profiles[0].distinct_bytes_written) == (
            129 * 4 + len(touched),
            28,
        )

    def test_scalars_structs_and_pointers_inside_them(self):
        source = """struct Job { char tag; double* out; };
        KERNEL k(Job job, signed char a, u16 b, float c, double d, u64 e, bool f, int* null) {
          double values[] = {job.tag, a, b, c, d, e, f, null == nullptr};
          job.out[tid] = values[tid];
        }"""
        out = torch.zeros(8, dtype=torch.double)
        job = np.array((7, out.data_ptr()), np.dtype("i1, u8", align=True)).tobytes()
        arguments = job, -3, np.float16(1), 0.1, 0.1, 2**63, True, None
        run(source, *arguments, block=8, reachable=[out])
        assert out.tolist() == [7, -3, 0x3C00, float(np.float32(0.1)), 0.1, 2**63, 1, 1]
        assert "in no buffer" in fault("out-of-bounds", run, source, *arguments, block=8)

    def test_a_float_parameter_takes_an_int(self):
        out = np.zeros(1, "f4")
        run("KERNEL k(float* out, float x) { *out = x; }", out, 3)
        assert out[0] == 3

    @pytest.mark.parametrize(
        ("arguments", "words"),
        [
            ((None, 1), "takes 3 arguments"),
            ((None, 2**32, 1.0), "cannot hold"),
            ((None, 1.5, 1.0), "cannot take 1.5"),
            ((None, np.zeros(1), 1.0), "a pointer of 8 bytes"),
            (([1, 2], 1, 1.0), "cannot be a list"),
            ((b"abc", 1, 1.0), "bytes of 3 bytes"),
            ((torch.zeros(1, device="meta"), 1, 1.0), "on meta"),
            ((np.zeros(1, object), 1, 1.0), "dtype object"),
        ],
    )
    def test_wrong_arguments(self, arguments, words):
        with pytest.raises(LaunchError, match=words):
            run("KERNEL k(int* p, int n, float x) {}", *arguments)


@pytest.mark.parametrize(
    ("attributes", "options", "words"),
    [
        ("", {"grid": 0}, "at least 1"),
        ("", {"grid": (1, 65536)}, "at most"),
        ("", {"grid": 10**30}, "at most"),
        ("", {"grid": (2**31 - 1, 65535, 65535)}, "max_threads"),
        ("", {"grid": (1, 1, 1, 1)}, "one to three integers"),
        ("", {"grid": 1.5}, "one to three integers"),
        ("", {"block": (32, 33)}, "at most 1024"),
        ("", {"block": (1, 1, 65)}, "at most"),
        ("__launch_bounds__(64)", {"block": 96}, "at most 64"),
        ("", {"shared_bytes": 228 * 1024}, "exceed the 232448"),
        ("", {"shared_bytes": 100 * 1024, "arch": "sm_89"}, "exceed the 101376"),
        ("", {"shared_bytes": -1}, "non-negative"),
        ("", {"grid": 3, "cluster": 2}, "multiple of cluster"),
        ("", {"grid": 32, "cluster": 32}, "too large"),
        ("", {"grid": 2, "cluster": 2, "arch": "sm_80"}, "too large"),
        ("__cluster_dims__(2)", {"grid": 4, "cluster": 4}, r"with cluster \(2, 1, 1\)"),
        ("", {"sed": 1}, "unknown emulator option 'sed'"),
        ("", {"max_steps": 0}, "positive"),
    ],
)
def test_launches_that_are_refused(attributes, options, words):
    with pytest.raises(LaunchError, match=words):
        run(f"KERNEL {attributes} k() {{}}", **options)


def test_options_nest_and_a_keyword_wins():
    racy = "KERNEL k(int* out) { *out = bid; }", np.zeros(1, "i4")
    with emulator.options(checks=False), emulator.options(seed=1):
        run(*racy, grid=2)
        fault("race", run, *racy, grid=2, checks=True)
    fault("race", run, *racy, grid=2)


def test_memory_does_not_grow_with_the_grid():
    source = """KERNEL k(int* out) {
      __shared__ int s[256];
      s[tid] = bid;
      __syncthreads();
      out[bid * 256 + tid] = s[255 - tid];
    }"""

    def peak(grid):
        tracemalloc.start()
        run(source, out, grid=grid, block=256)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    out = np.zeros((20_000, 256), "i4")
    peak(1)
    assert peak(20_000) < 1.5 * peak(2000)
    assert (np.arange(20_000) == out.T).all()


class TestSample:
    SOURCE = "KERNEL k(int* out) { out[blockIdx.y * gridDim.x + bid] += 1; }"

    @pytest.mark.parametrize("seed", [None, 1])
    @pytest.mark.parametrize("blocks", [1, 2, 7, 999, 5000])
    def test_it_is_spread_from_the_first_block_to_the_last(self, blocks, seed):
        out = np.zeros(1000, "i4")
        with emulator.options(blocks=blocks, seed=seed):
            profile = run(self.SOURCE, out, grid=(100, 10), block=1)
        assert profile.blocks == out.sum() == min(blocks, 1000)
        assert (out.max(), out[0], out[-1]) == (1, 1, blocks > 1)
        assert blocks < 3 or np.ptp(np.diff(out.nonzero()[0])) <= 1

    def test_clusters_stay_whole(self):
        out = np.zeros(12, "i4")
        assert run(self.SOURCE, out, grid=12, block=1, cluster=2, blocks=3).blocks == 4
        assert out.nonzero()[0].tolist() == [0, 1, 10, 11]

    def test_a_wait_for_a_block_that_was_left_out_is_no_fault_of_the_kernel(self):
        source = "KERNEL k(int* n) { atomicAdd(n, 1); while (*(volatile int*)n < gridDim.x); }"
        with pytest.raises(LaunchError, match="blocks=2 may have left out"):
            run(source, np.zeros(1, "i4"), grid=8, block=1, blocks=2)

    @pytest.mark.parametrize("blocks", [0, -1, 2.0, "2"])
    def test_a_bad_size_is_refused(self, blocks):
        with pytest.raises(LaunchError, match="blocks must be"):
            run(self.SOURCE, np.zeros(1, "i4"), block=1, blocks=blocks)


@pytest.mark.parametrize("period", [5, 23])
def test_blocks_whose_loops_are_equally_long_are_batched_together(period, monkeypatch):
    source = f"""KERNEL k(int* out) {{
      for (int i = 0; i <= bid % {period}; ++i) {{ __syncthreads(); if (tid == 0) out[bid] += 1; }} }}"""
    forked, fork = [], Batch.fork
    monkeypatch.setattr(Batch, "fork", lambda batch, keys: forked.extend(batch.clusters) or fork(batch, keys))
    out = np.zeros(403, "i4")
    run(source, out, grid=403, block=1024)
    assert (out == np.arange(403) % period + 1).all()
    assert max(forked) < 48


@pytest.mark.parametrize(("is_terminal", "quiet"), [(True, 0), (True, 1e9), (False, 0)])
def test_only_a_long_launch_on_a_terminal_shows_its_progress(is_terminal, quiet, capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    fault("trap", run, "KERNEL k() { if (bid == 1999) __trap(); }", grid=2000)
    shown = capsys.readouterr().err
    if is_terminal and not quiet:
        assert " of 2,000 blocks" in shown
        assert shown.endswith("  \r")  # erased, even by a fault
    else:
        assert not shown


class TestProfile:
    def test_instructions_are_counted_by_warp_with_predicated_off_ones(self):
        body = """setp.lt.u32 %p0, %t, 40; setp.eq.u32 %p1, %t, 999; @%p1 neg.s32 %r0, %t;
            @!%p0 bra end; not.b32 %r0, %t;
            end: abs.s32 %r0, %t;"""
        with emulator.record() as outer, emulator.record() as inner:
            profile = emulator.launch(module(body, 0), "k", 5, 100)
        assert outer == inner == [profile]
        counts = profile.opcodes
        assert (counts["neg.s32"], counts["not.b32"], counts["abs.s32"], counts["ret"]) == (20, 10, 20, 20)
        assert profile.warp_instructions == 7 * 20 + 10

    @pytest.mark.parametrize(
        ("start", "stride", "sectors"), [(0, 1, 4), (1, 1, 5), (0, 0, 1), (0, 2, 8), (0, 8, 32), (31, -1, 4)]
    )
    def test_sectors(self, start, stride, sectors):
        x, y = torch.zeros(256).numpy(), np.zeros(32, "f4")
        profile = run(COPY, x[start::-1] if stride < 0 else x[start:], y, stride, 1, grid=3)
        assert profile.global_sectors == 3 * (sectors + 4)
        assert profile.global_bytes_read == profile.global_bytes_written == 3 * 128

    @pytest.mark.parametrize(
        ("type_", "index", "conflicts"),
        [
            ("u32", "tid", 0),
            ("u32", "0", 0),
            ("u32", "2 * tid", 1),
            ("u32", "32 * tid", 31),
            ("u32", "33 * tid", 0),
            ("u8", "tid", 0),
            ("u64", "tid", 0),
            ("u64", "2 * tid", 2),
            ("uint4", "tid", 0),
            ("uint4", "8 * tid", 28),
            ("uint4", "8 * tid + tid % 8", 0),
        ],
    )
    def test_bank_conflicts(self, type_, index, conflicts):
        source = f"KERNEL k({type_} v) {{ extern __shared__ {type_} s[]; s[{index}] = v; }}"
        value = bytes({"u8": 1, "u32": 4, "u64": 8, "uint4": 16}[type_])
        assert run(source, value, grid=3, shared_bytes=8192).shared_bank_conflicts == 3 * conflicts

    def test_lines_lead_back_to_the_source(self):
        source = """DEVICE float fetch(const float* p) { return *p; }
        DEVICE float twice(const float* p) { return 2 * fetch(p); }
        KERNEL k(float* x) { x[tid] = twice(x + 8 * tid); }"""
        profile = run(source, np.zeros(256, "f4"))
        (load,) = (line for line in profile.lines if line.opcode.startswith("ld.global"))
        assert (load.warp_instructions, load.global_sectors, load.global_bytes_read) == (1, 32, 128)
        assert load.opcode in profile.ptx.splitlines()[load.line - 1]
        assert [source.line for source in load.sources] == [1, 2, 3]
        assert load.innermost.text.startswith("DEVICE float fetch")
        assert load.outermost.file.endswith("kernel.cu")
        assert pickle.loads(pickle.dumps(profile)) == profile


@pytest.mark.parametrize(
    ("statement", "error", "words"),
    [
        ("frobnicate.u32 %r0;", emulator.Unsupported, "frobnicate"),
        ("add.rn.magic.f32 %r0, %r0, %r0;", emulator.Unsupported, "this form of add"),
        ("cvt.rs.f16x2.f32 %r0, %r1, %r2, %r3;", emulator.InvalidPTX, "needs sm_100a or sm_103a"),
        ("cvt.f16.f32 %h0, %r1;", emulator.Unsupported, "this form of cvt"),
        ("min.abs.xorsign.f32 %r0, %r1, %r2;", emulator.InvalidPTX, "needs sm_86"),
        ("vadd.u32.u32.u32 %r0, %r1.b0, %r2;", emulator.Unsupported, "selectors"),
        ("mov.u64 %rd0, table[1];", emulator.Unsupported, "indexing"),
        ("mov.u32 %r0, %pm0;", emulator.Unsupported, "%pm0"),
        ("tcgen05.fence::before_thread_sync;", emulator.InvalidPTX, "needs sm_100f or sm_110f"),
        ("add.u32 %r0, %r1;", emulator.InvalidPTX, "takes 3 operands"),
        ("add.u32 %r0, %r1, %r160;", emulator.InvalidPTX, "%r160 is not a declared register"),
        ("add.u32 %r0, %r1, %rd1;", emulator.InvalidPTX, "%rd1 has 64 bit"),
        ("add.u32 1, %r1, %r1;", emulator.InvalidPTX, "destination"),
        ("{ inner: } bra inner;", emulator.InvalidPTX, "not a label in scope"),
        ("ld.global.v4.u32 {%r0, %r1}, [%rd0];", emulator.InvalidPTX, "vector of 4"),
        ("mov.u32 %r0 %r1;", emulator.InvalidPTX, "expected ';'"),
        ("mov.u32 %r0, 1 / 0;", emulator.InvalidPTX, "constant expression"),
        ("wgmma.fence.sync.aligned;", emulator.InvalidPTX, "needs sm_90a"),
        ("{" * 5000, emulator.InvalidPTX, "nest"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_ptx_is_refused_with_its_line(statement, error, words):
    ptx = module(statement, 0, "sm_80")
    with pytest.raises(error, match=words) as caught:
        emulator.launch(ptx, "k", 1, 32)
    assert ptx.splitlines()[caught.value.line - 1] == statement
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_wrong_entry_lists_the_right_ones_and_a_fault_pickles():
    with pytest.raises(LaunchError, match="no entry 'main'; it has: k"):
        emulator.launch(module(""), "main", 1, 1)
    with pytest.raises(emulator.KernelFault) as caught:
        emulator.launch(module("trap;", 0), "k", 1, 1)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.kind, copy.line, str(copy)) == ("trap", caught.value.line, str(caught.value))


FUZZED = """
__constant__ float table[2] = {1, 2};
__noinline__ __device__ float bump(float x) { return x + table[tid % 2]; }
KERNEL k(float* x) {
  __shared__ float4 s[32];
  __shared__ u64 bar;
  if (tid == 0) bar_init(&bar, 32);
  s[tid] = reinterpret_cast<float4*>(x)[tid];
  __syncthreads();
  bar_arrive(&bar);
  bar_wait(&bar, 0);
  atomicAdd(x, __shfl_xor_sync(~0u, bump(s[31 - tid].y), 1));
}"""
JUNK = [
    "",
    "{",
    "}",
    "[",
    "]",
    "(",
    ")",
    ";",
    ",",
    "|",
    "!",
    "@",
    "-",
    "_",
    "<",
    "1e999",
    "0x",
    "0f3",
    "99999999999",
    "/*",
    '"',
]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.randoms(use_true_random=True))
def test_damaged_ptx_runs_or_raises_one_of_our_errors(random):
    words = compile_cuda(FUZZED).replace(",", " , ").replace(";", " ; ").replace("\t", " ").split(" ")
    places = [at for at, word in enumerate(words) if word.strip()]
    for _ in range(random.randint(1, 2)):
        words[random.choice(places)] = (
            random.choice(JUNK) if random.random() < 0.3 else words[random.choice(places)]
        )
    with contextlib.suppress(Error):
        assert (
            emulator.launch(" ".join(words), "k", 2, 32, [np.zeros(128, "f4")], max_steps=2000).entry == "k"
        )


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.text(),
    st.sampled_from(["", ".version 9.0\n.target sm_90\n", ".version 9.0\n.target sm_90\n.entry k() {"]),
)
def test_arbitrary_text_is_refused(text, start):
    with pytest.raises(Error):
        emulator.launch(start + text, "other", 1, 1)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 2**64 - 1),
    st.sampled_from(["{}", "{}U", "0x{:X}", "0{:o}", "0b{:b}", "-(-{})", "~~0x{:x}"]),
)
def test_integer_literals_in_every_base(value, spelling):
    out = np.zeros(1, "u8")
    emulator.launch(
        module(f"st.global.u64 [%rd0], /* a\ncomment */ {spelling.format(value)};"), "k", 1, 1, [out]
    )
    assert out[0] == value


def test_a_batch_is_freed_as_soon_as_it_ends():
    """Python seeks cycles by counting objects, so arrays held in one would pile up with the grid."""
    ptx = """
        .version 8.0
        .target sm_90
        .address_size 64
        .entry meet() {
          .reg .b32 t;
          .reg .pred p;
          .shared .align 8 .b64 bar;
          mov.u32 t, %tid.x;
          setp.eq.u32 p, t, 32;
          @p mbarrier.init.shared.b64 [bar], 1;
          bar.sync 0;
          @p bra ARRIVE;
        WAIT:
          mbarrier.try_wait.parity.shared.b64 p, [bar], 0;
          @!p bra WAIT;
          ret;
        ARRIVE:
          mbarrier.arrive.shared.b64 _, [bar];
        }"""

    def batches():
        return sum(type(held) is Batch for held in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = batches()  # an earlier test's fault may still hold one
        emulator.launch(ptx, "meet", 1000, 64)
        assert batches() == before
    finally:
        gc.enable()
