"""Blackwell's other instructions, and wmma: against NumPy, and in what Triton and CUDA's headers emit."""

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.emulator.harness import evaluate, fault, launch_body, module, run
from tests.emulator.test_async import through_tma
from tests.emulator.test_tensor_memory import packed, strided
from tirx_cuda import LaunchError, emulator
from tirx_cuda.emulator import TensorMap

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from scripts.baselines.compiled import compile_triton  # noqa: E402
from tests.emulator.test_triton_sweep import dot, launch, small_integers  # noqa: E402

RANDOM = np.random.default_rng(0)


def opcodes(profile):
    return " ".join(profile.opcodes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "result", "m", "n", "bk", "transposes"),
    [
        (torch.float16, torch.float32, 64, 16, 16, (0, 0)),
        (torch.float16, torch.float16, 128, 32, 32, (1, 0)),
        (torch.bfloat16, torch.float32, 64, 128, 64, (1, 1)),
        (torch.float32, torch.float32, 128, 64, 32, (0, 1)),
        (torch.float8_e5m2, torch.float32, 128, 64, 64, (1, 0)),
    ],
)
def test_triton_s_dots_in_each_swizzle_and_major(dtype, result, m, n, bk, transposes):
    a, b = small_integers(m, 2 * bk, dtype=dtype, bound=2), small_integers(2 * bk, n, dtype=dtype, bound=2)
    c = torch.empty(m, n, dtype=result)
    stored = [x.T.contiguous() if flag else x for x, flag in zip((a, b), transposes, strict=True)]
    shape = {"M": m, "N": n, "K": 2 * bk, "BK": bk, "TA": transposes[0], "TB": transposes[1]}
    assert "tcgen05.mma" in opcodes(launch(dot, (1,), [*stored, c], 100, {"num_stages": 1}, **shape))
    assert torch.equal(c.double(), a.double() @ b.double())


@triton.jit
def rows_of(x, COLUMNS: tl.constexpr):
    return tl.load(x + tl.arange(0, 128)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def scaled_dot(a, a_scales, b, b_scales, c, A: tl.constexpr, B: tl.constexpr, BLOCK: tl.constexpr):
    x, y = rows_of(a, 64 if A == "e2m1" else 128), rows_of(b, 64 if B == "e2m1" else 128)
    total = tl.dot_scaled(x, rows_of(a_scales, 128 // BLOCK), A, y.T, rows_of(b_scales, 128 // BLOCK), B)
    tl.store(c + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)[None, :], total)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "a_type", "b_type", "block", "kind"),
    [
        (100, "e4m3", "e2m1", 32, "mxf8f6f4"),
        (100, "e2m1", "e2m1", 16, "mxf4nvf4"),
        (120, "e4m3", "e4m3", 32, "mxf8f6f4"),
        (120, "e2m1", "e2m1", 32, "mxf4nvf4"),
        (120, "e2m1", "e2m1", 16, "mxf4nvf4"),
    ],
)
def test_triton_s_block_scaled_dots(capability, a_type, b_type, block, kind):
    arguments, types, factors = [], [], []
    for type_ in (a_type, b_type):
        values = RANDOM.integers(-3, 4, (128, 128)).astype("f4")
        scales = 2.0 ** RANDOM.integers(-2, 3, (128, 128 // block))
        codes = values.astype(ml_dtypes.float4_e2m1fn if type_ == "e2m1" else ml_dtypes.float8_e4m3fn).view(
            "u1"
        )
        arguments.append(codes[:, ::2] | codes[:, 1::2] << 4 if type_ == "e2m1" else codes)
        arguments.append(scales.astype(ml_dtypes.float8_e8m0fnu if block == 32 else ml_dtypes.float8_e4m3fn))
        types += ["*u8" if type_ == "e2m1" else "*fp8e4nv", "*u8" if block == 32 else "*fp8e4nv"]
        factors.append(values * scales.repeat(block, axis=1))
    c, constants = np.zeros((128, 128), "f4"), {"A": a_type, "B": b_type, "BLOCK": block}
    kernel = compile_triton(scaled_dot, [*types, "*fp32"], constants, capability, num_warps=8)
    assert kind in opcodes(kernel.launch((1,), *(each.view("u1") for each in arguments), c))
    assert (c == factors[0] @ factors[1].T).all()


@triton.jit
def move_rows(source, target, rows):
    picked = source.gather(tl.load(rows + tl.arange(0, 8)), 64)
    target.scatter(picked, tl.load(rows + 8 + tl.arange(0, 8)), 0)


def test_triton_s_gather_and_scatter():
    x, y = small_integers(20, 96, dtype=torch.float16), torch.ones(12, 64, dtype=torch.float16)
    rows = torch.tensor([3, 19, 0, 3, 25, 7, -1, 8, 11, 0, 5, 2, 9, 40, 1, 6], dtype=torch.int32)
    kernel = compile_triton(move_rows, ["tensordesc<fp16[1,64]>"] * 2 + ["*i32"], {}, 100)
    assert "tile::gather4" in opcodes(kernel.launch((1,), x, y, rows))
    expected = torch.ones(41, 64).half()
    expected[rows[8:]] = torch.nn.functional.pad(x, (0, 32, 0, 10))[rows[:8], 64:]
    assert torch.equal(y, expected[:12])


def test_mma_of_fp4_and_fp6_in_bytes():
    a, b = (
        np.full(32, 0x14141414, "u4"),
        np.full(32, 0x2C2C2C2C, "u4"),
    )  # 3 as e2m1 mid-byte, and -1.5 as e2m3
    code = """mma.sync.aligned.m16n8k32.row.col.kind::f8f6f4.f32.e2m1.e2m3.f32
        {$0, $1, $2, $3}, {$4, $4, $4, $4}, {$5, $5}, {0f00000000, 0f00000000, 0f00000000, 0f00000000};"""
    assert (np.array(evaluate(code, ["f4"] * 4, a, b, target="sm_120a")) == 32 * 3 * -1.5).all()


@pytest.mark.parametrize(("dtype", "bits"), [("16u4_align16b", 4), ("16u6_align16b", 6)])
def test_tma_pads_sub_byte_elements_and_counts_only_their_bytes(dtype, bits):
    codes = RANDOM.integers(1 << bits, size=(3, 256), dtype="u1")
    memory = packed(codes, bits).reshape(-1, 16)[:, : 2 * bits].copy()
    source = TensorMap.encode_tiled(memory, dtype, [256, 3], [32 * bits], [128, 2])
    dump = through_tma(source, None, (1, 128), 32 * bits).reshape(-1, 16)
    assert (dump[:, : 2 * bits] == memory.reshape(3, 16, -1)[1:, 8:].reshape(16, -1)[: len(dump)]).all()
    assert "multiple of 128" in fault("misaligned", through_tma, source, None, (0, 64), 32 * bits)
    with pytest.raises(LaunchError, match="must hold 128"):
        TensorMap.encode_tiled(memory, dtype, [256, 3], [32 * bits], [64, 2])


def test_tma_copies_dense_fp4_and_packs_sixes_that_it_stores():
    memory, stored = RANDOM.integers(256, size=(2, 256), dtype="u1"), np.zeros((2, 96), "u1")
    source = TensorMap.encode_tiled(memory, "16u4_align8b", [512, 2], [256], [256, 2])
    target = TensorMap.encode_tiled(stored, "16u6_align16b", [128, 2], [96], [128, 2])
    assert (through_tma(source, None, (0, 256), 256) == memory[:, 128:].ravel()).all()
    through_tma(source, target, (0, 0), 256)
    assert (stored.reshape(-1, 12) == packed(memory[:, :128], 6).reshape(-1, 16)[:, :12]).all()


@pytest.mark.parametrize(
    ("mode", "lines"),
    [(4, ["01234567", "23016745", "45670123", "67452301"]), (6, ["01234567", "45670123"] * 2)],
)
def test_tma_swizzles_wider_atoms_as_the_isa_s_tables_show(mode, lines):
    x = np.arange(128, dtype="u4").reshape(4, 8, 4)
    dump = through_tma(
        TensorMap.encode_tiled(x, "uint32", [32, 4], [128], [32, 4], swizzle=mode), None, (0, 0), 512
    )
    assert (
        dump.view("u4").reshape(x.shape) == [x[i, list(map(int, line))] for i, line in enumerate(lines)]
    ).all()


def test_tma_rounds_to_tf32():
    x = np.array([1 + 2**-10, 1 + 3 * 2**-12, -1 - 2**-12, 7], "f4")
    dump = through_tma(TensorMap.encode_tiled(x, "tfloat32", [4], [], [4]), None, (0,), 16)
    assert dump.view("f4").tolist() == [1 + 2**-10, 1 + 2**-10, -1, 7]


def test_a_bulk_store_zeroes_shared_memory():
    def read_back(size):
        out = np.ones(4, "u4")
        body = f"""st.shared.u32 [s + 12], 7; st.bulk.weak.shared::cta [s], {size}, 0;
            ld.shared.u32 %r1, [s + 4]; ld.shared.u32 %r2, [s + 12]; st.global.v2.u32 [%rd0], {{%r1, %r2}};"""
        emulator.launch(module(body, 1, "sm_100", ".shared .align 8 .b8 s[16];"), "k", 1, 1, [out])
        return out[:2].tolist()

    assert (read_back(8), read_back(16)) == ([0, 7], [0, 0])
    fault("misaligned", read_back, 12)
    fault("out-of-bounds", read_back, 24)


def test_only_blackwell_may_exit_with_a_committed_store():
    def store(ending, target):
        out = np.zeros(4, "u4")
        body = f"""st.shared.v4.u32 [s], {{1, 2, 3, 4}}; fence.proxy.async;
            cp.async.bulk.global.shared::cta.bulk_group [%rd0], [s], 16; {ending}"""
        emulator.launch(module(body, 1, target, ".shared .align 16 .b8 s[16];"), "k", 1, 1, [out])
        return out.tolist()

    assert store("cp.async.bulk.commit_group;", "sm_100a") == [1, 2, 3, 4]
    assert "exits" in fault("race", store, "", "sm_100a")
    assert "exits" in fault("race", store, "cp.async.bulk.commit_group;", "sm_90a")


STEALING = """#include <cuda/ptx>
KERNEL k(int* owners, int* visits) {
  __shared__ uint4 response;
  __shared__ u64 bar;
  if (tid == 0) bar_init(&bar, 1);
  int x = bid - cluster_rank(), y = blockIdx.y;
  for (int phase = 0;; phase ^= 1) {
    proxy_fence();
    cluster_sync();
    if (tid == 0) {
      bar_expect(&bar, 16);
      if (cluster_rank() == 0)
        cuda::ptx::clusterlaunchcontrol_try_cancel_multicast(&response, (uint64_t*)&bar);
      owners[y * gridDim.x + x + cluster_rank()] = blockIdx.y * gridDim.x + bid;
      atomicAdd(visits + y * gridDim.x + x + cluster_rank(), 1);
    }
    if (WAITS) bar_wait(&bar, phase);
    if (!cuda::ptx::clusterlaunchcontrol_query_cancel_is_canceled(response)) break;
    x = cuda::ptx::clusterlaunchcontrol_query_cancel_get_first_ctaid_x<int>(response);
    y = cuda::ptx::clusterlaunchcontrol_query_cancel_get_first_ctaid_y<int>(response);
  }
  cluster_sync();
}"""


@pytest.mark.parametrize("seed", [None, 1])
def test_clusters_take_over_those_that_they_cancel(seed):
    owners, visits = np.zeros((2, 5, 14), "i4")
    options = {"grid": (14, 5), "cluster": 2, "arch": "sm_100a", "seed": seed}
    run(STEALING, owners, visits, define="WAITS=1", **options)
    assert (visits == 1).all()
    assert 2 < len(np.unique(owners)) < owners.size / 2
    assert "try_cancel" in fault("race", run, STEALING, owners, visits, define="WAITS=0", **options)


def through_matrices(code, image):
    """`code` has a row's address in `%r1`, and may leave a pair of registers in `%r2` and `%r3`."""
    image, out = image.copy(), np.zeros((32, 8), "u1")
    body = f"""mad.wide.u32 %rd0, %t, 16, %rd0; mad.wide.u32 %rd1, %t, 8, %rd1;
        mov.u32 %r1, s; mad.lo.u32 %r1, %t, 16, %r1;
        ld.global.v4.u32 {{%r2, %r3, %r4, %r5}}, [%rd0]; st.shared.v4.u32 [%r1], {{%r2, %r3, %r4, %r5}};
        bar.sync 0; {code} bar.sync 0; st.global.v2.u32 [%rd1], {{%r2, %r3}};
        ld.shared.v4.u32 {{%r2, %r3, %r4, %r5}}, [%r1]; st.global.v4.u32 [%rd0], {{%r2, %r3, %r4, %r5}};"""
    emulator.launch(module(body, 2, "sm_100a", ".shared .align 16 .b8 s[512];"), "k", 1, 32, [image, out])
    return image, out


def test_matrices_of_bytes_lie_as_cute_has_them():
    image = RANDOM.integers(256, size=(32, 16), dtype="u1")
    places = strided((4, 8), (32, 1))[:, None] + strided((2, 2, 2), (16, 8, 128))
    stored, _ = through_matrices("stmatrix.sync.aligned.m16n8.x2.trans.shared.b8 [%r1], {%r2, %r3};", image)
    assert (stored.ravel()[places] == image[:, :8]).all()
    _, loaded = through_matrices("ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {%r2, %r3}, [%r1];", image)
    rows = strided((2, 2, 4), (1, 8, 2)).argsort()  # CuTe permutes the rows, and then the bytes
    assert (loaded[:, [0, 1, 4, 5, 2, 3, 6, 7]] == image[rows].ravel()[places]).all()
    for bits, source in ((4, "b4x16_p64"), (6, "b6x16_p32")):
        codes, load = image >> 8 - bits, f"ldmatrix.sync.aligned.m8n16.x2.shared.b8x16.{source}"
        _, loaded = through_matrices(f"{load} {{%r2, %r3}}, [%r1];", packed(codes, bits))
        assert (loaded == np.hstack(codes[:16].reshape(2, 32, 4))).all()


WMMA = """#include <mma.h>
using namespace nvcuda::wmma;
template <int m, int n, int depth, class In, class Out, class A, class B, layout_t order, class T = In>
DEVICE void product(const T* a, const T* b, Out* c, int stride) {
  __shared__ __align__(32) T staged[32 * 32];
  for (int i = tid; i < 32 * 32; i += 32) staged[i] = b[i];
  __syncwarp();
  fragment<matrix_a, m, n, depth, In, A> x;
  fragment<matrix_b, m, n, depth, In, B> y;
  fragment<accumulator, m, n, depth, Out> z;
  load_matrix_sync(x, a, stride);
  load_matrix_sync(y, staged, 32);
  load_matrix_sync(z, c, 32, order);
  mma_sync(z, x, y, z);
  for (int i = 0; i < z.num_elements; i++) z.x[i] += z.x[i];
  store_matrix_sync(c, z, 32, order);
}
"""
WMMA_CASES = [
    (16, 16, 16, "half", "f2", "float", "f4", "rcr"),
    (32, 8, 16, "half", "f2", "half", "f2", "crc"),
    (8, 32, 16, "__nv_bfloat16", ml_dtypes.bfloat16, "float", "f4", "rrc"),
    (8, 32, 16, "signed char", "i1", "int", "i4", "ccr"),
    (16, 16, 8, "precision::tf32", "f4", "float", "f4", "crr"),
    (8, 8, 4, "double", "f8", "double", "f8", "rrc"),
]


def wmma(case, *arrays, stride=32):
    """All the cases are one kernel, which is compiled once."""
    calls = []
    for number, (m, n, k, inputs, _, sums, _, orders) in enumerate(WMMA_CASES):
        a, b, c = ({"r": "row_major", "c": "col_major"}[order] for order in orders)
        stored = "float" if "tf32" in inputs else inputs
        template = f"{m}, {n}, {k}, {inputs}, {sums}, {a}, {b}, mem_{c}, {stored}"
        calls.append(
            f"if (which == {number}) product<{template}>(({stored}*)a, ({stored}*)b, ({sums}*)c, s);"
        )
    source = WMMA + "KERNEL k(void* a, void* b, void* c, int which, int s) {"
    return run(source + "\n".join(calls) + "}", *arrays, case, stride, arch="sm_80")


@pytest.mark.parametrize("case", range(len(WMMA_CASES)))
def test_wmma_through_cuda_s_header(case):
    m, n, k, _, inputs, _, sums, orders = WMMA_CASES[case]
    arrays = [RANDOM.integers(-3, 4, (32, 32)).astype("f4").astype(dtype) for dtype in (inputs, inputs, sums)]
    a, b, c = (x if order == "r" else x.T for x, order in zip(arrays, orders, strict=True))
    expected = c.astype("f8")
    expected[:m, :n] = 2 * (a[:m, :k].astype("f8") @ b[:k, :n].astype("f8") + c[:m, :n])
    assert "wmma.mma" in opcodes(wmma(case, *arrays))
    assert (c == expected).all()


def test_wmma_faults():
    a, c = np.zeros((32, 32), "f2"), np.zeros((32, 32), "f4")
    assert "stride" in fault("misaligned", wmma, 0, a, a, c, stride=20)
    fault("out-of-bounds", wmma, 0, a, a, c, stride=128)
    body = "mad.wide.u32 %rd1, %t, 32, %rd0; wmma.load.a.sync.aligned.row.m8n8k4.global.f64 {%rd2}, [%rd1];"
    assert "disagree" in fault("divergent-sync", launch_body, body)
