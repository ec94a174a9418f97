"""Fragment layouts as the ISA's formulas give them, sums as real GPUs recorded them, and wgmma's hazards."""

import os
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.harness import evaluate, fault, module, run
from tirx_cuda import emulator

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s4": ml_dtypes.int4,
    "s8": np.int8,
    "u8": np.uint8,
    "s32": np.int32,
}
GROUP, THREAD = np.arange(32)[:, None] >> 2, np.arange(32)[:, None] % 4  # groupID, threadID_in_group

# (row, column) of a thread's element i, from the ISA's "Matrix Fragments" sections, by shape and bits.
A_FRAGMENTS = {
    (16, 8, 16): lambda i: (GROUP + 8 * (i >= 2), 2 * THREAD + i % 2),
    (16, 16, 16): lambda i: (GROUP + 8 * (i % 4 >= 2), 2 * THREAD + i % 2 + 8 * (i >= 4)),
    (16, 4, 32): lambda i: (GROUP + 8 * i, THREAD),
    (16, 8, 32): lambda i: (GROUP + 8 * (i % 2), THREAD + 4 * (i >= 2)),
    (16, 16, 8): lambda i: (GROUP + 8 * (i >= 4), 4 * THREAD + i % 4),
    (16, 32, 8): lambda i: (GROUP + 8 * (i % 8 >= 4), 4 * THREAD + i % 4 + 16 * (i >= 8)),
    (16, 64, 4): lambda i: (GROUP + 8 * (i % 16 >= 8), 8 * THREAD + i % 8 + 32 * (i >= 16)),
    (8, 16, 8): lambda i: (GROUP, 4 * THREAD + i),
    (8, 4, 64): lambda i: (GROUP, THREAD + i),
    (16, 16, 64): lambda i: (GROUP + 8 * (i % 2), np.where(i % 2, 2 * i - 2, 2 * i) + THREAD),
}


def to_registers(fragments, type_):
    """From (warps, 32, elements) to one array for each register."""
    elements = np.ascontiguousarray(fragments.astype(DTYPES[type_]))
    if type_ == "s4":
        elements = np.ascontiguousarray(
            elements.view("u1")[..., ::2] & 15 | elements.view("u1")[..., 1::2] << 4
        )
    words = elements.view("u8" if type_ == "f64" else "u4")
    return list(words.reshape(-1, words.shape[-1]).T)


def mma(a, b, c, types, modifiers="", **options):
    """`a @ b + c`, with one warp for each matrix along the first axis."""
    (_, m, k), (d_type, a_type, b_type) = a.shape, types.split(".")
    bits = 4 if a_type == "s4" else 8 * np.dtype(DTYPES[a_type]).itemsize
    per_register, i = max(32 // bits, 1), np.arange(k // 4)
    at_c = GROUP + 8 * (np.arange(m // 4) >= 2), 2 * THREAD + np.arange(m // 4) % 2
    operands = [
        to_registers(a[:, *A_FRAGMENTS[m, k, bits](np.arange(m * k // 32))], a_type),
        to_registers(
            b[:, per_register * (THREAD + 4 * (i // per_register)) + i % per_register, GROUP], b_type
        ),
        to_registers(c[:, *at_c], d_type),
    ]
    numbers = iter(range(100))
    vectors = [
        "{" + ", ".join(f"${next(numbers)}" for _ in group) + "}" for group in (operands[2], *operands)
    ]
    code = f"mma.sync.aligned.m{m}n8k{k}.row.col{modifiers}.{types}.{d_type} {', '.join(vectors)};"
    results = evaluate(
        code, [x.dtype for x in operands[2]], *(x for group in operands for x in group), **options
    )
    d = np.empty(c.shape, DTYPES[d_type])
    d[:, *at_c] = np.stack(results, axis=-1).view(d.dtype).reshape(len(d), 32, -1)
    return d


@pytest.mark.parametrize(
    ("m", "k", "types"),
    [
        (16, 8, "f32.f16.f16"),
        (16, 16, "f16.f16.f16"),
        (16, 16, "f32.bf16.bf16"),
        (16, 4, "f32.tf32.tf32"),
        (16, 8, "f32.tf32.tf32"),
        (16, 32, "f32.e4m3.e5m2"),
        (16, 16, "s32.s8.s8"),
        (16, 32, "s32.s8.u8"),
        (8, 16, "s32.s8.s8"),
        (16, 64, "s32.s4.s4"),
        (8, 4, "f64.f64.f64"),
        (16, 16, "f64.f64.f64"),
    ],
)
def test_mma_layouts(m, k, types):
    random = np.random.default_rng(0)
    a = random.integers(-7, 8, (3, m, k))
    b = random.integers(0, 8, (3, k, 8))
    c = random.integers(-99, 99, (3, m, 8))
    np.testing.assert_array_equal(mma(a, b, c, types), a @ b + c)


def test_integer_sums_wrap_or_saturate_and_tf32_drops_low_bits():
    a, b, c = np.ones((1, 16, 16)), np.ones((1, 16, 8)), np.full((1, 16, 8), 2**31 - 1)
    assert (mma(a, b, c, "s32.s8.s8") == -(2**31) + 15).all()
    assert (mma(a, b, c, "s32.s8.s8", ".satfinite") == 2**31 - 1).all()
    assert (mma(a[..., :4] + 2.0**-10 + 2.0**-11, b[:, :4], 0 * c, "f32.tf32.tf32") == 4 + 2.0**-8).all()


def test_exact_mode_truncates_where_fast_mode_rounds():
    a, b, c = np.zeros((1, 16, 16)), np.ones((1, 16, 8)), np.ones((1, 16, 8))
    a[..., 0] = 3 * 2.0**-25
    assert (mma(a, b, c, "f32.bf16.bf16", target="sm_90") == np.float32(1 + 2.0**-23)).all()
    assert (mma(a, b, c, "f32.bf16.bf16", target="sm_90", exact=True) == 1).all()
    a[0, 1, 1], a[0, 2, :2] = np.inf, (np.inf, -np.inf)
    np.testing.assert_array_equal(
        mma(a, b, c, "f32.bf16.bf16", target="sm_80", exact=True)[0, :3, 0], [1, np.inf, np.nan]
    )
    with pytest.raises(emulator.Unsupported, match="no recorded model"):
        mma(a, b, c, "f32.f16.f16", target="sm_120", exact=True)


def test_exact_mode_rounds_a_half_accumulator_after_each_group():
    """Two terms of a little under half an ulp: an A100 adds 8 products at a time, an H100 16."""
    a, b, c = np.zeros((1, 16, 16)), np.ones((1, 16, 8)), np.ones((1, 16, 8))
    a[..., [0, 8]] = 3 * 2.0**-13
    assert (mma(a, b, c, "f16.f16.f16", target="sm_80", exact=True) == 1).all()
    assert (mma(a, b, c, "f16.f16.f16", target="sm_90", exact=True) == 1 + 2.0**-10).all()


def recorded(name):
    if "TIRX_CUDA_TEST_DATA" not in os.environ:
        pytest.skip("TIRX_CUDA_TEST_DATA does not name the folder that holds tensor-core/")
    return np.load(Path(os.environ["TIRX_CUDA_TEST_DATA"], "tensor-core", f"{name}.npz"))


@pytest.mark.parametrize("type_", ["f16", "bf16", "tf32"])
@pytest.mark.parametrize(("gpu", "target"), [("a100", "sm_80"), ("h100", "sm_90")])
def test_exact_mma_matches_the_recordings(gpu, target, type_):
    """Eight cases go on the diagonal of each warp's product."""
    cases = recorded(f"{gpu}_{'fp16' if type_ == 'f16' else type_}")
    a, b = (cases[side].reshape(-1, 8, cases[side].shape[1]) for side in "ab")
    c = np.tile(cases["c"].reshape(-1, 8, 1), (1, 2, 8))
    d = mma(np.tile(a, (1, 2, 1)), b.swapaxes(1, 2), c, f"f32.{type_}.{type_}", target=target, exact=True)
    np.testing.assert_array_equal(d[:, range(8), range(8)].ravel().view("u4"), cases["d"].view("u4"))


def wgmma(a, b, type_, tail="1, 1, 1", n_major=False, **options):
    """`a @ b.T` for (blocks, 64, K) and (blocks, N, K), from 8 x 16-byte core matrices with no swizzle."""
    blocks, n, k = b.shape
    a, b = (np.ascontiguousarray(x.astype(DTYPES[type_])) for x in (a, b))
    cores = [x.view("u1").reshape(blocks, -1, 8, 2, 16).swapaxes(2, 3) for x in (a, b)]
    if n_major:
        cores[1] = np.ascontiguousarray(b.reshape(blocks, -1, 8, 2, 8).transpose(0, 1, 3, 4, 2)).view("u1")
    image = np.zeros((blocks, 4096), "u1")
    image[:, : 2048 + 32 * n] = np.hstack([x.reshape(blocks, -1) for x in cores])
    registers = ", ".join(f"%r{10 + i}" for i in range(n // 2))
    body = f"""
        mov.u32 %r0, %ctaid.x; mad.lo.u32 %r0, %r0, 128, %t; mov.u32 %r1, s; mad.lo.u32 %r2, %t, 32, %r1;
        mad.wide.u32 %rd0, %r0, 32, %rd0; mad.wide.u32 %rd1, %r0, {2 * n}, %rd1;
        cp.async.cg.shared.global [%r2], [%rd0], 16; cp.async.cg.shared.global [%r2+16], [%rd0+16], 16;
        cp.async.wait_all; fence.proxy.async; bar.sync 0;
        shr.u32 %r1, %r1, 4; cvt.u64.u32 %rd2, %r1;
        or.b64 %rd2, %rd2, (256 >> 4 << 32) | (128 >> 4 << 16); add.u64 %rd3, %rd2, 2048 >> 4;
        {" ".join(f"mov.b32 %r{10 + i}, 0;" for i in range(n // 2))}
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n{n}k{k}.f32.{type_}.{type_} {{{registers}}}, %rd2, %rd3, {tail};
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
        {" ".join(f"st.global.b32 [%rd1+{4 * i}], %r{10 + i};" for i in range(n // 2))}"""
    out = np.zeros((blocks, 4, 32, n // 2), "f4")
    ptx = module(body, 2, declarations=".shared .align 128 .b8 s[4096];")
    emulator.launch(ptx, "k", blocks, 128, [image, out], **options)
    d, i = np.empty((blocks, 4, 16, n), "f4"), np.arange(n // 2)
    d[:, :, GROUP + 8 * (i % 4 >= 2), i // 4 * 8 + 2 * THREAD + i % 2] = out
    return d.reshape(blocks, 64, n)


@pytest.mark.parametrize("type_", ["e4m3", "e5m2"])
def test_exact_fp8_wgmma_matches_the_recordings(type_):
    cases = recorded(f"h100_{type_}")
    a, b = (cases[side].reshape(-1, 8, 32) for side in "ab")
    d = wgmma(np.tile(a, (1, 8, 1)), b, type_, exact=True)
    np.testing.assert_array_equal(d[:, range(8), range(8)].ravel().view("u4"), cases["d"].view("u4"))


@pytest.mark.parametrize(
    ("type_", "k", "tail", "sign"),
    [("tf32", 8, "0, 1, -1", -1), ("bf16", 16, "1, -1, -1, 0, 0", 1), ("f16", 16, "1, 1, 1, 0, 1", 1)],
)
def test_wgmma_with_no_swizzle(type_, k, tail, sign):
    a, b = (np.random.default_rng(rows).integers(-9, 9, (2, rows, k)) for rows in (64, 24))
    d = wgmma(a, b, type_, tail, n_major=tail.endswith("0, 1"))
    np.testing.assert_array_equal(d, sign * a @ b.swapaxes(1, 2))


CHAINS = """#define PRODUCT(a, keep) asm volatile("{ .reg .pred p; setp.ne.u32 p, %6, 0;" \\
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, {%4, %4, %4, %4}, %5, p, 1,1,0;}" \\
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a), "l"(u64(shared(b) >> 4 | 8 << 16)), "r"(keep))
#define WAIT asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" \\
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]))
KERNEL k(float* out) {
  __shared__ __align__(128) u16 b[128];
  if (tid < 128) b[tid] = 0x3c00;
  proxy_fence(); __syncthreads();
  float d[4]; int group = tid / 128, ones = 0x3c003c00 + int(out[bid * 384 + tid]);
  asm volatile("wgmma.fence.sync.aligned;");
  PRODUCT(0x40004000, 0);
  for (int i = 0; i < 5 * bid + 3 * group; ++i) PRODUCT(ones, 1);
  if (group == 1) { WAIT; d[0] *= 2; asm volatile("wgmma.fence.sync.aligned;"); }
  PRODUCT(ones, int(group != 2));
  WAIT;
  out[bid * 384 + tid] = d[0];
}"""


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"checks": False}, {"exact": True}])
def test_chains_of_wgmma_that_differ_between_blocks_and_warpgroups(options):
    """The first product starts from registers that were never written."""
    out = np.zeros((4, 3, 128), "f4")
    run(CHAINS, out, grid=4, block=384, **options)
    block, group = np.ogrid[:4, :3]
    expected = (32 + 16 * (5 * block + 3 * group)) * np.array([1, 2, 0]) + 16
    assert (out == expected[..., None]).all()


HAZARDS = """KERNEL k(float* out) {
  __shared__ __align__(128) u16 b[128];
  b[tid] = 0x3c00;
  if (BUG != 1) proxy_fence();
  if (BUG != 2) __syncthreads();
  float d[4] = {};
  u64 descriptor = shared(b) >> 4 | 8 << 16 | (BUG == 7 && tid == 40);
  if (BUG == 8 && tid >= 96) return;
  if (BUG != 3) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3},"
               " {%4, %4, %4, %4}, %5, 1, 1, 1, 0;"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(0x40004000),
                   "l"(descriptor) : "memory");
  if (BUG != 4) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  if (BUG == 5) out[tid] = d[0];
  if (BUG == 6) { __syncthreads(); b[tid] = 0; }
  asm volatile("wgmma.wait_group.sync.aligned 0;" : "+f"(d[0]) :: "memory");
  b[tid] = 0;
  out[tid] = d[0];
}"""


def test_wgmma_s_clean_twin():
    out = np.zeros(128, "f4")
    run(HAZARDS, out, block=128, define="BUG=0")
    assert (out == 32).all()


@pytest.mark.parametrize(
    ("bug", "kind", "words"),
    [
        (1, "race", "no fence.proxy.async"),
        (2, "race", "no barrier"),
        (3, "race", "no wgmma.fence"),
        (4, "race", "may still be reading"),
        (5, "race", "read an accumulator of a wgmma before"),
        (6, "race", "may still be reading"),
        (7, "divergent-sync", "different matrix descriptors"),
        (8, "divergent-sync", "rest of their warpgroup"),
    ],
)
def test_wgmma_hazards(bug, kind, words):
    assert words in fault(kind, run, HAZARDS, np.zeros(128, "f4"), block=128, define=f"BUG={bug}")


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize(("load", "store"), [("", ""), (".trans", ""), ("", ".trans")])
def test_ldmatrix_and_stmatrix(count, load, store):
    registers = "{" + ", ".join(f"%r{10 + i}" for i in range(count)) + "}"
    body = f"""
        mad.wide.u32 %rd0, %t, 16, %rd0; mad.wide.u32 %rd1, %t, 16, %rd1; mov.u32 %r0, s;
        mad.lo.u32 %r0, %t, 16, %r0;
        ld.global.v2.b64 {{%rd2, %rd3}}, [%rd0]; st.shared.v2.b64 [%r0], {{%rd2, %rd3}};
        mov.v4.b32 {{%r10, %r11, %r12, %r13}}, {{0, 0, 0, 0}};
        ldmatrix.sync.aligned.m8n8.x{count}{load}.shared.b16 {registers}, [%r0];
        st.global.v4.b32 [%rd1], {{%r10, %r11, %r12, %r13}};
        stmatrix.sync.aligned.m8n8.x{count}{store}.shared.b16 [%r0], {registers};
        ld.shared.v2.b64 {{%rd2, %rd3}}, [%r0]; st.global.v2.b64 [%rd0], {{%rd2, %rd3}};"""
    x = np.arange(256, dtype="u2").reshape(4, 8, 8)
    after, fragments = x.copy(), np.zeros((32, 4, 2), "u2")
    emulator.launch(
        module(body, 2, declarations=".shared .align 16 .b8 s[512];"), "k", 1, 32, [after, fragments]
    )
    loaded = x.swapaxes(1, 2) if load else x
    np.testing.assert_array_equal(
        fragments.swapaxes(0, 1)[:count], loaded[:count, GROUP, 2 * THREAD + [0, 1]]
    )
    np.testing.assert_array_equal(after[:count], (loaded.swapaxes(1, 2) if store else loaded)[:count])


def test_before_sm_80_ldmatrix_needs_a_valid_address_from_every_lane():
    body = """
        mov.u32 %r0, s; mad.lo.u32 %r0, %t, 16, %r0;
        ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%r0];"""
    declarations = ".shared .align 16 .b8 s[128];"
    emulator.launch(module(body, 0, declarations=declarations, target="sm_80"), "k", 1, 32)
    with pytest.raises(emulator.KernelFault, match=r"thread \(?8\b") as fault:
        emulator.launch(module(body, 0, declarations=declarations, target="sm_75"), "k", 1, 32)
    assert fault.value.kind == "out-of-bounds"


def test_movmatrix():
    x = np.arange(64, dtype="u2").reshape(8, 8)
    moved = evaluate("movmatrix.sync.aligned.m8n8.trans.b16", "u4", x.view("u4").ravel())
    np.testing.assert_array_equal(moved.view("u2").reshape(8, 8), x.T)


@pytest.mark.parametrize("side", ["rows", "columns"])
def test_unwritten_operands_spoil_only_their_own_rows_or_columns(side):
    source = """KERNEL k(float* out, int rows, int columns, int written) {
      __shared__ __align__(16) u16 a[16][8], b[8][8];
      for (int i = tid; i < 8 * (rows < 16 ? written : 16); i += 32) a[0][i] = 0x3c00;
      for (int i = tid; i < 8 * (columns < 8 ? written : 8); i += 32) b[0][i] = 0x3c00;
      __syncthreads();
      float d[4];
      asm("{ .reg .b32 a<2>, b; ldmatrix.sync.aligned.m8n8.x2.shared.b16 {a0, a1}, [%4];"
          "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {b}, [%5];"
          "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {a0, a1}, {b},"
          " {%6, %6, %6, %6}; }"
          : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]) : "r"(shared(a[tid % 16])),
              "r"(shared(b[tid % 8])), "f"(0.f) : "memory");
      for (int i = 0; i < 4; ++i) {
        int row = tid / 4 + i / 2 * 8, column = tid % 4 * 2 + i % 2;
        if (row < rows && column < columns) out[row * 8 + column] = d[i];
      }
    }"""
    out, (rows, columns, written) = np.zeros((16, 8), "f4"), (11, 8, 11) if side == "rows" else (16, 5, 5)
    run(source, out, rows, columns, written)
    assert (out[:rows, :columns] == 8).all()
    fault("uninitialized", run, source, out, rows, columns, written - 1)
