"""cp.async, mbarriers, bulk copies, TMA and clusters: their results, and what happens without each wait."""

import numpy as np
import pytest
import torch

from tests.emulator.harness import fault, launch_body, run
from tirx_cuda import emulator
from tirx_cuda.emulator import TensorMap
from tirx_cuda.errors import LaunchError

any_order = pytest.mark.parametrize("seed", [None, 1, 2])


def numbers(*shape, dtype="i4"):
    return np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)


class TestCpAsync:
    SOURCE = """KERNEL k(const int* in, int* out) {
      __shared__ int s[2][64];
      __shared__ u64 bar;
      if (tid == 0) bar_init(&bar, 64);
      __syncthreads();
      for (int i = 0; i < 2; ++i)
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;"
                     :: "r"(shared(&s[i][tid])), "l"(in + 64 * i + tid) : "memory");
    #ifdef ON_MBARRIER
      asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(shared(&bar)) : "memory");
      bar_wait(&bar, 0);
    #else
      asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
    #endif
    #ifdef BARRIER
      __syncthreads();
    #endif
      out[tid] = s[STAGE][tid ^ OTHER];
      asm volatile("cp.async.wait_all;" ::: "memory");
    }"""

    def launch(self, define, **options):
        out = np.zeros(64, "i4")
        run(self.SOURCE, numbers(128), out, block=64, arch="sm_90", define=define, **options)
        return out

    @any_order
    def test_what_a_wait_covers_can_be_read(self, seed):
        lanes = np.arange(64)
        assert (self.launch("PENDING=1 STAGE=0 OTHER=0", seed=seed) == lanes + 1).all()
        assert (self.launch("PENDING=0 STAGE=1 OTHER=33 BARRIER", seed=seed) == (lanes ^ 33) + 65).all()
        assert (self.launch("ON_MBARRIER STAGE=1 OTHER=33", seed=seed) == (lanes ^ 33) + 65).all()

    def test_a_later_group_is_still_in_flight(self):
        assert "may still be writing" in fault("race", self.launch, "PENDING=1 STAGE=1 OTHER=0 BARRIER")
        assert (self.launch("PENDING=1 STAGE=1 OTHER=0 BARRIER", checks=False) != np.arange(65, 129)).all()

    def test_a_wait_covers_only_the_thread_s_own_copies(self):
        assert "no barrier" in fault("race", self.launch, "PENDING=0 STAGE=0 OTHER=1")

    def test_the_source_may_be_overwritten_only_after_the_wait(self):
        source = """KERNEL k(int* x) {
          __shared__ int s[32];
          asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
                       :: "r"(shared(s + tid)), "l"(x + tid) : "memory");
          if (tid < WAITERS) asm volatile("cp.async.wait_all;" ::: "memory");
          if (tid < 16) x[tid] = 0;
        }"""
        run(source, numbers(32), define="WAITERS=16")
        assert "thread 15 of block 0 writes" in fault("race", run, source, numbers(32), define="WAITERS=15")

    def test_a_short_source_is_padded_with_zeros_and_not_read_past(self):
        source = """KERNEL k(const u8* in, uint4* out, int n) {
          __shared__ uint4 s[32];
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.wait_all;"
                       :: "r"(shared(s + tid)), "l"(in + 16 * tid), "r"(max(0, min(16,
                           n - 16 * int(tid)))) : "memory");
          out[tid] = s[tid];
        }"""
        x, out = numbers(100, dtype="u1"), np.ones(512, "u1")
        assert run(source, x, out, 100).global_bytes_read == 100
        np.testing.assert_array_equal(out, np.pad(x, (0, 412)))


PIPELINE = """KERNEL k(const int* in, int* out, int tiles) {
  __shared__ __align__(16) int stage[2][64];
  __shared__ u64 full[2], empty[2];
  if (tid < 2) { bar_init(full + tid, 1); bar_init(empty + tid, 64); }
  __syncthreads();
  int total = 0;
  for (int i = 0; i < tiles; ++i) {
    if (tid == 64) {
      if (BUG != 1) bar_wait(empty + i % 2, i / 2 & 1 ^ 1);
      bar_expect(full + i % 2, BUG == 2 ? 272 : 256);
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 256, [%2];"
                   :: "r"(shared(stage[i % 2])), "l"(in + (bid * tiles + i) * 64),
                       "r"(shared(full + i % 2)) : "memory");
    } else if (tid < 64) {
      bar_wait(full + i % 2, BUG == 3 ? 0 : i / 2 & 1);
      if (BUG == 4) bar_arrive(empty + i % 2);
      total += stage[i % 2][63 - tid];
      if (BUG != 4) bar_arrive(empty + i % 2);
    }
  }
  if (tid < 64) out[bid * 64 + tid] = total;
}"""


@any_order
def test_a_warp_specialised_pipeline(seed):
    x, out = numbers(3, 7, 64), np.zeros((3, 64), "i4")
    run(PIPELINE, x, out, 7, grid=3, block=96, define="BUG=0", seed=seed)
    np.testing.assert_array_equal(out, x.sum(axis=1)[:, ::-1])


@pytest.mark.parametrize(
    ("bug", "kind", "words"),
    [
        (1, "race", "the bulk copy of thread 64"),
        (2, "deadlock", "lacks 0 of 1 arrivals and 16 bytes"),
        (
            3,
            "deadlock",
            "thread 64 of block 0 will wait for ever on the mbarrier at offset 0 of shared empty",
        ),
        (4, "race", "of block 0 read, with no barrier"),
    ],
    ids=["no wait for a free stage", "wrong byte count", "stale parity", "stage released before it is read"],
)
def test_a_broken_pipeline(bug, kind, words):
    assert words in fault(
        kind, run, PIPELINE, numbers(7, 64), np.zeros(64, "i4"), 7, block=96, define=f"BUG={bug}"
    )


def test_mbarrier_tokens_and_dropping_out():
    source = """KERNEL k(int* out) {
      __shared__ u64 bar;
      u64 token; int done;
      if (tid == 0) bar_init(&bar, 64);
      __syncthreads();
      if (tid >= 32) { asm volatile("mbarrier.arrive_drop.shared.b64 _, [%0];" :: "r"(shared(&bar)));
      return; }
      for (int phase = 0; phase < 3; ++phase) {
        asm volatile("mbarrier.arrive.shared.b64 %0, [%1];" : "=l"(token) : "r"(shared(&bar)) : "memory");
        do asm volatile("{ .reg .pred p; mbarrier.test_wait.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                        : "=r"(done) : "r"(shared(&bar)), "l"(token) : "memory");
        while (!done);
        ++out[tid];
      }
      if (tid == 0) asm volatile("mbarrier.arrive.noComplete.shared.b64 %1, [%2], 5;"
                                 " mbarrier.pending_count.b64 %0, %1;"
                                 : "=r"(out[32]), "=l"(token) : "r"(shared(&bar)));
    }"""
    out = np.zeros(33, "i4")
    run(source, out, block=64)
    assert out.tolist() == [3] * 32 + [32]


class TestBulkStores:
    SOURCE = """KERNEL k(float* out) {
      __shared__ __align__(16) float s[64];
      s[tid] = tid;
      if (BUG != 1) proxy_fence();
      __syncthreads();
      if (tid == 0) {
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], 256;"
                     :: "l"(out), "r"(shared(s)) : "memory");
        if (BUG == 2) s[5] = 0;
        if (BUG == 4) out[64] = out[9];
        if (BUG != 3) bulk_wait();
      }
    }"""

    def test_reduction(self):
        out = np.ones(64, "f4")
        run(self.SOURCE, out, grid=5, block=64, define="BUG=0")
        np.testing.assert_array_equal(out, 1 + 5 * np.arange(64))

    @pytest.mark.parametrize(
        ("bug", "words"),
        [
            (1, "no fence.proxy.async"),
            (2, "may still be reading"),
            (3, "exits"),
            (4, "reads offset 36 of argument 0"),
        ],
    )
    def test_faults(self, bug, words):
        assert words in fault("race", run, self.SOURCE, np.ones(64, "f4"), block=64, define=f"BUG={bug}")

    def test_an_overrun_is_reported_at_the_copy(self):
        assert "cp.reduce" in fault(
            "out-of-bounds", run, self.SOURCE, np.ones(60, "f4"), block=64, define="BUG=0"
        )


def tma_source(rank, store="cp.async.bulk.tensor.{}d.global.shared::cta"):
    """Loads a box, dumps shared memory as it is, then stores the box through a second map."""
    corner = "{" + ", ".join(f"%{3 + axis}" for axis in range(rank)) + "}"
    values = ", ".join(f'"r"(at[{rank - 1 - axis}])' for axis in range(rank))
    return f"""KERNEL k(MAP source, MAP target, const int* at, u8* dump, int bytes, int stores) {{
      extern __shared__ __align__(1024) u8 s[];
      __shared__ u64 bar;
      if (tid == 0) {{
        bar_init(&bar, 1);
        bar_expect(&bar, bytes);
        asm volatile("cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {corner}], [%2];"
                     :: "r"(shared(s)), "l"(&source), "r"(shared(&bar)), {values} : "memory");
      }}
      __syncthreads();
      bar_wait(&bar, 0);
      for (int i = tid; i < bytes; i += 32) dump[i] = s[i];
      if (tid == 0 && stores) {{
        asm volatile("{store.format(rank)}.bulk_group [%1, {corner}], [%0];"
                     :: "r"(shared(s)), "l"(&target), "r"(0), {values} : "memory");
        bulk_wait();
      }}
    }}"""


def through_tma(source, target, corner, size, code=None):
    dump = np.zeros(size, "u1")
    arguments = source, target or source, np.array(corner, "i4"), dump, size, target is not None
    run(code or tma_source(len(corner)), *arguments, shared_bytes=2 * size)  # room for padding
    return dump


@pytest.mark.parametrize(
    ("shape", "box", "corner", "dtype"),
    [
        ((99,), (32,), (80,), "i4"),
        ((10, 24), (4, 16), (8, 16), "f2"),
        ((3, 5, 32), (2, 3, 16), (2, 1, 16), "u1"),
        ((2, 3, 4, 6), (2, 2, 2, 4), (1, 0, 3, 4), "f8"),
        ((2, 3, 2, 3, 8), (1, 2, 2, 2, 4), (1, 2, 0, 1, 4), "f4"),
    ],
)
def test_tma_in_every_rank_fills_and_clips_at_the_edge(shape, box, corner, dtype):
    x, y = numbers(*shape, dtype=dtype), np.zeros(shape, dtype)
    window = tuple(slice(start, start + size) for start, size in zip(corner, box, strict=True))
    expected = np.pad(x, [(0, size) for size in box])[window]
    dump = through_tma(TensorMap(x, box), TensorMap(y, box), corner, expected.nbytes)
    np.testing.assert_array_equal(dump.view(dtype).reshape(box), expected)
    np.testing.assert_array_equal(y[window], x[window])
    assert np.count_nonzero(y) == y[window].size


# The ISA's tables of swizzled 16-byte chunks (5.5.7): one line for each 128 bytes of shared memory.
SWIZZLES = ["01234567", "10325476", "23016745", "32107654", "45670123", "54761032", "67452301", "76543210"]


@pytest.mark.parametrize(("span", "period"), [(32, 2), (64, 4), (128, 8)])
def test_tma_swizzles_as_the_isa_s_tables_show(span, period):
    x, y = numbers(2048 // span, span // 2, dtype="u2"), np.zeros((2048 // span, span // 2), "u2")
    dump = through_tma(TensorMap(x, x.shape, span), TensorMap(y, x.shape, span), (0, 0), 2048)
    expected = [line[list(map(int, SWIZZLES[i % period]))] for i, line in enumerate(x.reshape(16, 8, 8))]
    np.testing.assert_array_equal(dump.view("u2").reshape(16, 8, 8), expected)
    np.testing.assert_array_equal(y, x)


def test_tma_with_negative_coordinates_nan_fill_and_a_padded_view():
    x = torch.arange(80.0).reshape(5, 16)[:, :7]
    dump = through_tma(TensorMap(x, (4, 12), fill_nan=True), None, (-1, -4), 192)
    np.testing.assert_array_equal(
        dump.view("f4").reshape(4, 12), np.pad(x[:3], [(1, 0), (4, 1)], constant_values=np.nan)
    )
    assert "negative" in fault("out-of-bounds", through_tma, *[TensorMap(x, (4, 12))] * 2, (-1, 0), 192)
    assert "16-byte" in fault("misaligned", through_tma, TensorMap(x, (4, 12)), None, (0, 1), 192)


def test_the_driver_s_own_arguments_with_an_element_stride():
    x = numbers(9, 8)
    strided = TensorMap.encode_tiled(x.view("u1"), 3, [8, 9], [32], [4, 5], [1, 2], 0, 0, 2, 0)
    np.testing.assert_array_equal(
        through_tma(strided, None, (1, 4), 48).view("i4").reshape(3, 4), x[1:6:2, 4:]
    )
    too_tall = TensorMap.encode_tiled(x.view("u1"), "int32", [8, 10], [32], [8, 2])
    fault("out-of-bounds", through_tma, too_tall, None, (8, 0), 64)


@pytest.mark.parametrize(
    ("operation", "dtype", "expected"),
    [("add", "f2", np.add), ("min", "i4", np.minimum), ("xor", "u8", np.bitwise_xor)],
)
def test_tma_reductions(operation, dtype, expected):
    x, y = numbers(4, 8, dtype=dtype), np.full((4, 8), 9, dtype)
    code = tma_source(2, "cp.reduce.async.bulk.tensor.{}d.global.shared::cta." + operation)
    through_tma(TensorMap(x, (4, 8)), TensorMap(y, (4, 8)), (0, 0), x.nbytes, code)
    np.testing.assert_array_equal(y, expected(x, 9))


def test_bytes_that_are_no_tensor_map_or_one_of_another_rank():
    assert "invalid tensor map" in fault("trap", through_tma, bytes(128), None, (0, 0), 64)
    assert "rank" in fault("trap", through_tma, TensorMap(numbers(16), (16,)), None, (0, 0), 64)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda x: TensorMap(x, (8, 257)), "1 to 256"),
        (lambda x: TensorMap(x, (8, 4)), "not a multiple of 16"),
        (lambda x: TensorMap(x, (8, 128), swizzle=128), "more than the swizzle"),
        (lambda x: TensorMap(x, (8, 8), swizzle=16), "0, 32, 64 or 128"),
        (lambda x: TensorMap(x, (8,)), "2 box sizes"),
        (lambda x: TensorMap(x[:, 1:], (8, 8)), "address must be a multiple of 16"),
        (lambda x: TensorMap(x.T, (8, 8)), "contiguous"),
        (lambda x: TensorMap(x[:, :100].clone(), (8, 8)), "byte strides"),
        (lambda x: TensorMap(x[:0], (8, 8)), "sizes"),
        (lambda x: TensorMap(x.view(2, 2, 2, 2, 2, -1), (1, 1, 1, 1, 1, 8)), "rank"),
        (lambda x: TensorMap(x.int(), (8, 8), fill_nan=True), "floating-point"),
        (lambda x: TensorMap.encode_tiled(x, 99, [8], [], [8]), "dtype"),
        (lambda x: TensorMap.encode_tiled(x, 6, [8], [], [8], [9]), "element stride"),
        (lambda x: TensorMap.encode_tiled(x, 6, [8], [], [8], interleave=1), "rank 3"),
    ],
)
def test_maps_that_the_driver_would_refuse(make, words):
    with pytest.raises(LaunchError, match=words):
        make(torch.zeros(16, 512, dtype=torch.half))


class TestClusters:
    NEIGHBOURS = """KERNEL k(int* out) {
      __shared__ int s[32];
      s[tid] = 100 * bid + tid;
      if (BUG != 1) cluster_sync();
      out[bid * 32 + tid] = *in_block(s + tid, (cluster_rank() + 1) % 4);
      if (BUG != 2) cluster_sync();
    }"""

    @any_order
    def test_distributed_shared_memory(self, seed):
        out = np.zeros((2, 4, 32), "i4")
        run(self.NEIGHBOURS, out, grid=8, cluster=4, define="BUG=0", seed=seed)
        np.testing.assert_array_equal(
            out, np.roll(100 * np.arange(8).reshape(2, 4, 1) + np.arange(32), -1, axis=1)
        )

    @pytest.mark.parametrize(
        ("bug", "cluster", "kind", "words"),
        [(1, 4, "race", "in block 1"), (2, 4, "race", "may have exited"), (0, 2, "out-of-bounds", "shared")],
    )
    def test_faults(self, bug, cluster, kind, words):
        out = np.zeros(128, "i4")
        assert words in fault(kind, run, self.NEIGHBOURS, out, grid=4, cluster=cluster, define=f"BUG={bug}")

    def test_another_block_s_address_needs_the_cluster_window(self):
        source = """KERNEL k() {
          __shared__ int s;
          cluster_sync();
          asm volatile("st." WINDOW ".u32 [%0], 1;" :: "r"(shared(in_block(&s, 0))));
          cluster_sync();
        }"""
        run(source, grid=2, cluster=2, define='WINDOW="shared::cluster"')
        fault("out-of-bounds", run, source, grid=2, cluster=2, define='WINDOW="shared::cta"')

    def test_indices(self):
        source = """KERNEL k(int* out) {
          out += 3 * (blockIdx.y * gridDim.x + bid);
          asm("mov.u32 %0, %%clusterid.x; mov.u32 %1, %%cluster_ctaid.y;" : "=r"(out[0]), "=r"(out[1]));
          out[2] = cluster_rank();
        }"""
        out, (y, x) = np.zeros((6, 4, 3), "i4"), np.indices((6, 4))
        run(source, out, grid=(4, 6), cluster=(2, 3))
        np.testing.assert_array_equal(out, np.stack([x // 2, y % 3, y % 3 * 2 + x % 2], axis=-1))

    @any_order
    def test_multicast_remote_stores_and_copies_between_blocks(self, seed):
        source = """KERNEL k(MAP map, int* out) {
          __shared__ __align__(128) int tile[2][32], stored[32], copied[32], sum;
          __shared__ u64 bar[2];
          u32 rank = cluster_rank(), other = rank ^ 1;
          if (tid == 0) { sum = 0; bar_init(bar, 1); bar_init(bar + 1, 1); bar_expect(bar, 256);
          bar_expect(bar + 1, 384); }
          cluster_sync();
          if (tid == 0)
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         ".multicast::cluster"
                         " [%0], [%1, {0, %2}], [%3], 3;"
                         :: "r"(shared(tile[rank])), "l"(&map), "r"(bid), "r"(shared(bar)) : "memory");
          bar_wait(bar, 0);
          u32 signal = shared(in_block(bar + 1, other));
          asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
                       "red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.add.u32"
                       " [%3], %1, [%2];"
                       :: "r"(shared(in_block(stored + tid, other))), "r"(bid), "r"(signal),
                          "r"(shared(in_block(&sum, other))) : "memory");
          if (tid == 0)
            asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0],"
                         " [%1], 128, [%2];"
                         :: "r"(shared(in_block(copied, other))), "r"(shared(tile[rank])),
                             "r"(signal) : "memory");
          bar_wait(bar + 1, 0);
          reinterpret_cast<int4*>(out)[bid * 32 + tid] = {tile[other][tid], copied[tid], stored[tid], sum};
          cluster_sync();
        }"""
        x, out, partner = numbers(4, 32), np.zeros((4, 32, 4), "i4"), np.array([1, 0, 3, 2])
        profile = run(source, TensorMap(x, (1, 32)), out, grid=4, cluster=2, seed=seed)
        expected = np.broadcast_arrays(x[partner], x[partner], partner[:, None], 32 * partner[:, None])
        np.testing.assert_array_equal(out, np.stack(expected, axis=-1))
        assert profile.global_bytes_read == x.nbytes


def test_unmodelled_tensor_maps_are_refused():
    x = numbers(8, 16, dtype="f4")
    with pytest.raises(emulator.Unsupported, match="narrower than its swizzle"):
        through_tma(TensorMap(x, (8, 16), swizzle=128), None, (0, 0), 512)


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        ("st.shared.u64 [s], 1; mbarrier.arrive.shared.b64 _, [s];", "uninitialized", "overwritten"),
        ("mbarrier.arrive.noComplete.shared.b64 _, [s], 2;", "race", ".noComplete"),
        ("mbarrier.test_wait.parity.b64 %p0, [%rd1], 1;", "out-of-bounds", "can only be signalled"),
        ("mbarrier.arrive.b64 %rd2, [%rd1];", "out-of-bounds", "can only be signalled"),
        ("mbarrier.arrive.b64 _, [%rd0];", "out-of-bounds", "generic address outside shared memory"),
    ],
)
def test_misused_mbarriers(body, kind, words):
    sync = "barrier.cluster.arrive; barrier.cluster.wait;"
    start = f"""mbarrier.init.shared.b64 [s], 2; {sync} mov.u32 %r0, 0;
        xor.b32 %r1, %cluster_ctarank, 1; cvta.shared.u64 %rd1, s; mapa.u64 %rd1, %rd1, %r1;"""
    launch_body(f"{start} mbarrier.arrive.b64 _, [%rd1]; {sync}", block=1, grid=2, cluster=2)
    assert words in fault(kind, launch_body, f"{start} {body} {sync}", block=1, grid=2, cluster=2)


@pytest.mark.parametrize(
    ("release", "acquire", "ordered"),
    [
        ("release", "acquire", True),
        ("acq_rel", "sc", True),
        ("release", "release", False),
        ("acquire", "acquire", False),
    ],
)
def test_a_relaxed_arrival_and_wait_each_need_their_fence(release, acquire, ordered):
    body = f"""setp.eq.u32 %p0, %t, 0; @%p0 mbarrier.init.shared.b64 [s], 1; bar.sync 0;
        @%p0 st.shared.u32 [s + 8], 7; fence.{release}.cta;
        @%p0 mbarrier.arrive.relaxed.cta.shared.b64 _, [s];
        again: mbarrier.try_wait.parity.relaxed.cta.shared.b64 %p1, [s], 0; @!%p1 bra again;
        fence.{acquire}.cta; ld.shared.u32 %r0, [s + 8];"""
    if ordered:
        assert (launch_body(body) == 7).all()
    else:
        assert "no barrier" in fault("race", launch_body, body)


def test_a_read_wait_frees_the_source_but_not_the_destination():
    body = """st.shared.v4.u32 [s], {5, 6, 7, 8}; fence.proxy.async;
        cp.async.bulk.global.shared::cta.bulk_group [%rd0], [s], 16; cp.async.bulk.commit_group;
        cp.async.bulk.wait_group.read 0; st.shared.u32 [s + 4], 0;
        WAIT ld.global.u32 %r0, [%rd0 + 4];"""
    body = f"setp.ne.u32 %p0, %t, 0; @%p0 ret; {body}"
    assert launch_body(body.replace("WAIT", "cp.async.bulk.wait_group 0;"))[:4].tolist() == [6, 6, 7, 8]
    assert "may still be writing" in fault("race", launch_body, body.replace("WAIT", ""))


def test_a_bulk_copy_of_no_bytes_does_nothing():
    body = "cp.async.bulk.global.shared::cta.bulk_group [%rd0], [s], 0; mov.u32 %r0, %t;"
    np.testing.assert_array_equal(launch_body(body), np.arange(32))


def test_st_async_needs_a_cluster():
    body = """mbarrier.init.shared.b64 [s], 1;
        st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [s + 8], 1, [s];"""
    assert "cluster of two" in fault("trap", launch_body, body, block=1)


@pytest.mark.parametrize(("field", "code"), [("swizzle_mode", 4), ("elemtype", 16)])
def test_unknown_tensor_map_codes_are_refused(field, code):
    with pytest.raises(emulator.Unsupported, match=field):
        launch_body(f"tensormap.replace.tile.{field}.global.b1024.b32 [%rd0], {code};")
