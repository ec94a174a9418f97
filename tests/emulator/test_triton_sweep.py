"""A wide sweep of what Triton emits: layouts, dtypes, scans, sorts, atomics and libdevice."""

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402

from scripts.baselines.compiled import compile_triton  # noqa: E402

TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
}
both_targets = pytest.mark.parametrize("capability", [80, 90])


def launch(function, grid, args, capability, options=None, **constants):
    types = ["*" + TYPES[arg.dtype] if isinstance(arg, torch.Tensor) else "i32" for arg in args]
    return compile_triton(function, types, constants, capability, **(options or {})).launch(grid, *args)


def small_integers(*shape, dtype, bound=4):
    """Exact in every dtype, as are their dot products, so results can be compared for equality."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-bound, bound + 1, shape, generator=generator).float().to(dtype)


@triton.jit
def dot(
    a,
    b,
    c,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BK: tl.constexpr,
    TA: tl.constexpr,
    TB: tl.constexpr,
):
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, BK)
    total = tl.zeros((M, N), c.dtype.element_ty)
    for start in range(0, K, BK):
        ka, kb = start + k[None, :], start + k[:, None]
        x = tl.load(a + (ka * M + m if TA else m * K + ka))
        y = tl.load(b + (n * K + kb if TB else kb * N + n))
        total = tl.dot(x, y, total, out_dtype=c.dtype.element_ty)
    tl.store(c + m * N + n, total)


@pytest.mark.sampled(5)
@both_targets
@pytest.mark.parametrize(
    ("dtype", "result", "m", "n", "bk", "transposes", "warps"),
    [
        # The contiguous side's 32, 64 and 128 bytes select each swizzle, in both majors.
        (torch.float16, torch.float32, 64, 16, 16, (0, 0), 4),
        (torch.float16, torch.float32, 64, 32, 32, (0, 0), 4),
        (torch.float16, torch.float32, 64, 256, 64, (0, 1), 4),
        (torch.float16, torch.float16, 128, 64, 32, (1, 0), 8),
        (torch.bfloat16, torch.float32, 128, 128, 16, (1, 1), 4),
        (torch.bfloat16, torch.float32, 16, 16, 32, (0, 1), 1),
        (torch.float32, torch.float32, 64, 64, 32, (0, 1), 4),
        (torch.float32, torch.float32, 64, 32, 16, (1, 0), 4),
        (torch.float64, torch.float64, 32, 32, 16, (0, 0), 4),
        (torch.int8, torch.int32, 64, 64, 64, (0, 1), 4),
        (torch.int8, torch.int32, 128, 32, 32, (1, 0), 4),
        (torch.float8_e5m2, torch.float32, 64, 64, 128, (0, 1), 4),
    ],
)
def test_dot(capability, dtype, result, m, n, bk, transposes, warps):
    a = small_integers(m, 4 * bk, dtype=dtype, bound=2)
    b = small_integers(4 * bk, n, 1, dtype=dtype, bound=2)[..., 0]
    c = torch.empty(m, n, dtype=result)
    stored = [x.T.contiguous() if flag else x for x, flag in zip((a, b), transposes, strict=True)]
    shape = {"M": m, "N": n, "K": 4 * bk, "BK": bk, "TA": transposes[0], "TB": transposes[1]}
    launch(dot, (1,), [*stored, c], capability, {"num_warps": warps}, **shape)
    assert torch.equal(c.double(), a.double() @ b.double())


@triton.jit
def tiles(source, target, total, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = [tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS]
    tile = source.load(at)
    target.store(at, tile + tile)
    total.atomic_add([0, 0], tile)


@pytest.mark.parametrize(
    ("dtype", "rows", "columns"),
    [(torch.float16, 8, 8), (torch.bfloat16, 16, 16), (torch.int32, 16, 16), (torch.float32, 32, 64)],
)
def test_tma_tiles_over_a_ragged_edge(dtype, rows, columns):
    x = small_integers(37, 72, dtype=dtype)
    y, total = torch.zeros_like(x), torch.zeros(rows, columns, dtype=dtype)
    grid = (triton.cdiv(37, rows), triton.cdiv(72, columns))
    types = [f"tensordesc<{TYPES[dtype]}[{rows},{columns}]>"] * 3
    compile_triton(tiles, types, {"ROWS": rows, "COLUMNS": columns}).launch(grid, x, y, total)
    padded = torch.nn.functional.pad(x, (0, grid[1] * columns - 72, 0, grid[0] * rows - 37))
    assert torch.equal(y, 2 * x)
    assert torch.equal(total.double(), padded.double().view(grid[0], rows, grid[1], columns).sum((0, 2)))


@triton.jit
def persistent_matmul(a, b, c, K, tiles_down, tiles_across):
    for tile in tl.range(tl.program_id(0), tiles_down * tiles_across, tl.num_programs(0)):
        m, n = tile // tiles_across * 128, tile % tiles_across * 128
        total = tl.zeros((128, 128), tl.float32)
        for k in range(0, K, 64):
            total = tl.dot(a.load([m, k]), b.load([n, k]).T, total)
        c.store([m, n], total.to(tl.float16))


@pytest.mark.parametrize("ctas", [1, 2])
def test_persistent_matmul_in_blocks_and_in_clusters(ctas):
    a = small_integers(384, 256, dtype=torch.float16, bound=2)
    b = small_integers(256, 256, dtype=torch.float16, bound=2)
    c = torch.empty(384, 256, dtype=torch.float16)
    types = ["tensordesc<fp16[128,64]>"] * 2 + ["tensordesc<fp16[128,128]>"] + ["i32"] * 3
    kernel = compile_triton(persistent_matmul, types, {}, num_warps=4, num_ctas=ctas)
    kernel.launch((4,), a, b, c, 256, 3, 2)
    assert torch.equal(c.double(), a.double() @ b.double().T)


@triton.jit
def specialised_matmul(a, b, c, M, N, K):
    a = tl.make_tensor_descriptor(a, [M, K], [K, 1], [128, 64])
    b = tl.make_tensor_descriptor(b, [N, K], [K, 1], [128, 64])
    c = tl.make_tensor_descriptor(c, [M, N], [N, 1], [128, 128])
    m, n = tl.program_id(0) * 128, tl.program_id(1) * 128
    total = tl.zeros((128, 128), tl.float32)
    for k in tl.range(0, K // 64, warp_specialize=True):
        total = tl.dot(a.load([m, k * 64]), b.load([n, k * 64]).T, total)
    c.store([m, n], total.to(tl.float16))


@pytest.mark.parametrize("seed", [None, 1])
def test_warp_specialised_matmul(seed):
    a, b = (small_integers(rows, 512, dtype=torch.float16, bound=1) for rows in (256, 128))
    c = torch.empty(256, 128, dtype=torch.float16)
    kernel = compile_triton(specialised_matmul, ["*fp16"] * 3 + ["i32"] * 3, {}, num_warps=4)
    kernel.launch((2, 1), a, b, c, 256, 128, 512, seed=seed)
    assert torch.equal(c.double(), a.double() @ b.double().T)
    assert kernel.warps > 4, "Triton did not add producer warps"


@triton.jit
def transpose(x, y, R: tl.constexpr, C: tl.constexpr):
    r, c = tl.arange(0, R), tl.arange(0, C)
    tl.store(y + c[:, None] * R + r[None, :], tl.load(x + r[:, None] * C + c[None, :]).T)


@both_targets
@pytest.mark.parametrize(
    ("dtype", "rows", "columns"),
    [(torch.int8, 64, 32), (torch.float16, 64, 64), (torch.float32, 16, 128), (torch.int64, 32, 8)],
)
def test_transpose(capability, dtype, rows, columns):
    x, y = small_integers(rows, columns, dtype=dtype, bound=100), torch.empty(columns, rows, dtype=dtype)
    launch(transpose, (1,), [x, y], capability, R=rows, C=columns)
    assert torch.equal(y, x.T)


@triton.jit
def scans(x, sums, reversed_sums, ordered, largest, R: tl.constexpr, C: tl.constexpr):
    at = tl.program_id(0) * R * C + tl.arange(0, R)[:, None] * C + tl.arange(0, C)[None, :]
    tile = tl.load(x + at)
    tl.store(sums + at, tl.cumsum(tile, 0))
    tl.store(reversed_sums + at, tl.cumsum(tile, 1, reverse=True))
    tl.store(ordered + at, tl.sort(tile, 1))
    tl.store(largest + tl.program_id(0) * R + tl.arange(0, R), tl.argmax(tile, 1))


@both_targets
@pytest.mark.parametrize(
    ("dtype", "rows", "columns"), [(torch.int32, 2, 512), (torch.float32, 16, 32), (torch.int64, 8, 16)]
)
def test_scan_sort_and_argmax(capability, dtype, rows, columns):
    x = small_integers(3, rows, columns, dtype=dtype, bound=1000)
    outputs = [*(torch.empty_like(x) for _ in range(3)), torch.empty(3, rows, dtype=torch.int32)]
    launch(scans, (3,), [x, *outputs], capability, R=rows, C=columns)
    expected = [x.cumsum(1), x.flip(2).cumsum(2).flip(2), x.sort(2).values, x.argmax(2)]
    for actual, wanted in zip(outputs, expected, strict=True):
        assert torch.equal(actual.double(), wanted.double())


@triton.jit
def scatter(keys, values, sums, maxima, counts, lock, locked_total, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    key, value = tl.load(keys + at), tl.load(values + at)
    tl.atomic_add(sums + key, value)
    tl.atomic_max(maxima + key, value.to(tl.float32))
    tl.atomic_add(counts + tl.arange(0, 32), tl.histogram(key, 32))
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(locked_total + tl.arange(0, N), tl.load(locked_total + tl.arange(0, N)) + value)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@both_targets
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.int64])
def test_atomics_and_a_spin_lock(capability, dtype):
    keys = small_integers(5, 256, dtype=torch.int32, bound=15) + 15
    values = small_integers(5, 256, 1, dtype=dtype)[..., 0]
    sums, maxima, total = torch.zeros(32, dtype=dtype), torch.full((32,), -9.0), torch.zeros(256, dtype=dtype)
    counts, lock = torch.zeros(32, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    launch(scatter, (5,), [keys, values, sums, maxima, counts, lock, total], capability, N=256)
    index, flat = keys.flatten().long(), values.flatten().float()
    assert torch.equal(sums.float(), torch.zeros(32).index_add(0, index, flat))
    assert torch.equal(maxima, torch.full((32,), -9.0).scatter_reduce(0, index, flat, "amax"))
    assert torch.equal(counts.long(), index.bincount(minlength=32))
    assert torch.equal(total, values.sum(0))


@triton.jit
def functions(x, y, N: tl.constexpr):
    at = tl.arange(0, N)
    v = tl.load(x + at)
    positive = tl.abs(v)
    ratio = libdevice.div_rn(positive, positive + 1)  # Triton's own `/` is approximate
    results = (
        libdevice.sin(v),
        libdevice.tan(v),
        libdevice.atan(v),
        libdevice.tanh(v),
        libdevice.erf(v),
        libdevice.expm1(v),
        libdevice.log1p(positive),
        libdevice.pow(positive, ratio),
        libdevice.lgamma(positive + 3),
        libdevice.fmod(v, ratio + 1),
        libdevice.rsqrt(positive),
        libdevice.asinh(v),
        libdevice.rint(v),
    )
    for i in tl.static_range(13):
        tl.store(y + i * N + at, results[i])


@both_targets
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-14)])
def test_libdevice(capability, dtype, tolerance):
    generator = torch.Generator().manual_seed(0)
    # The large ones take sin and tan through their slow argument reduction, in local memory.
    x = (torch.randn(128, generator=generator).double() * torch.logspace(-6, 12, 128)).to(dtype)
    y = torch.empty(13, 128, dtype=dtype)
    launch(functions, (1,), [x, y], capability, N=128)
    v, ratio = x.double(), (x.abs() / (x.abs() + 1)).double()
    expected = [v.sin(), v.tan(), v.atan(), v.tanh(), v.erf(), v.expm1(), v.abs().log1p(), v.abs() ** ratio]
    expected += [(x.abs() + 3).double().lgamma(), v.fmod((ratio.to(dtype) + 1).double())]
    expected += [v.abs().rsqrt(), v.asinh(), v.round()]
    torch.testing.assert_close(y, torch.stack(expected).to(dtype), rtol=tolerance, atol=0)


@triton.jit
def casts(x, y, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(y + at, tl.load(x + at).to(y.dtype.element_ty))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.float32, torch.float8_e4m3fn),
        (torch.float16, torch.float8_e5m2),
        (torch.float8_e4m3fn, torch.bfloat16),
        (torch.bfloat16, torch.int8),
        (torch.int64, torch.float16),
        (torch.float64, torch.int32),
    ],
)
def test_casts(source, target):
    x = (torch.randn(512, generator=torch.Generator().manual_seed(0)) * 30).to(source)
    y = torch.empty(512, dtype=target)
    launch(casts, (1,), [x, y], 90, N=512)
    assert torch.equal(y.double(), x.to(target).double())
