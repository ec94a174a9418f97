"""Small Triton kernels, as a competent user would write them. Tested with Triton 3.7.1."""

from functools import cache

import triton
import triton.language as tl

from scripts.baselines.compiled import Baseline, compile_triton


@triton.jit
def rmsnorm(x, w, y, n, eps, BLOCK: tl.constexpr):
    """y[r] = x[r] * rsqrt(mean(x[r]^2) + eps) * w, n <= BLOCK."""
    col = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + col
    v = tl.load(x + at, col < n, 0.0).to(tl.float32)
    g = tl.load(w + col, col < n, 0.0).to(tl.float32)
    tl.store(y + at, v * tl.rsqrt(tl.sum(v * v, 0) / n + eps) * g, col < n)


@triton.jit
def softmax(x, y, n, BLOCK: tl.constexpr):
    """Row softmax, n <= BLOCK."""
    col = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + col
    v = tl.load(x + at, col < n, -float("inf")).to(tl.float32)
    e = tl.exp(v - tl.max(v, 0))
    tl.store(y + at, e / tl.sum(e, 0), col < n)


@triton.jit
def silu_mul(gate, up, y, n, BLOCK: tl.constexpr):
    """y = silu(gate) * up over n elements."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + at, at < n).to(tl.float32)
    u = tl.load(up + at, at < n).to(tl.float32)
    tl.store(y + at, g * tl.sigmoid(g) * u, at < n)


@triton.jit
def matmul(a, b, c, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """c[M,N] = a[M,K] @ b[K,N], row-major, whole tiles only."""
    m = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    k = tl.arange(0, BK)
    pa, pb = a + m * K + k[None, :], b + k[:, None] * N + n
    acc = tl.zeros((BM, BN), tl.float32)
    for _ in range(0, K, BK):
        acc = tl.dot(tl.load(pa), tl.load(pb), acc)
        pa += BK
        pb += BK * N
    tl.store(c + m * N + n, acc)


@triton.jit
def matmul_tma(a, b, c, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """c[M,N] = a[M,K] @ b[N,K].T through tensor descriptors."""
    m, n = tl.program_id(0) * BM, tl.program_id(1) * BN
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        acc = tl.dot(a.load([m, k]), b.load([n, k]).T, acc)
    c.store([m, n], acc.to(c.dtype))


@triton.jit
def matmul_tma_dev(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """matmul_tma with descriptors built on the device (uses the global scratch argument)."""
    da = tl.make_tensor_descriptor(a, [M, K], [K, 1], [BM, BK])
    db = tl.make_tensor_descriptor(b, [N, K], [K, 1], [BN, BK])
    dc = tl.make_tensor_descriptor(c, [M, N], [N, 1], [BM, BN])
    matmul_tma(da, db, dc, K, BM, BN, BK)


@triton.jit
def attention(q, k, v, o, S, scale, BM: tl.constexpr, BN: tl.constexpr, D: tl.constexpr):
    """Non-causal flash attention forward on [heads, S, D]; S a multiple of BM."""
    head = tl.program_id(1) * S * D
    d = tl.arange(0, D)[None, :]
    rows = head + (tl.program_id(0) * BM + tl.arange(0, BM)[:, None]) * D + d
    qt = tl.load(q + rows)
    top = tl.full((BM,), -float("inf"), tl.float32)
    total = tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, D), tl.float32)
    for j in range(0, S, BN):
        keys = head + (j + tl.arange(0, BN)[:, None]) * D + d
        s = tl.dot(qt, tl.load(k + keys).T) * (scale * 1.4426950408889634)
        new_top = tl.maximum(top, tl.max(s, 1))
        p = tl.exp2(s - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(p, 1)
        acc = tl.dot(p.to(qt.dtype), tl.load(v + keys), acc * shrink[:, None])
        top = new_top
    tl.store(o + rows, acc / total[:, None])


_P = "*bf16"
_TILE = {"BM": 128, "BN": 128, "BK": 64}
_PIPELINED = {"num_warps": 8, "num_stages": 3}


def _descriptors(dtype: str, depth: int) -> tuple[str, ...]:
    return (f"tensordesc<{dtype}[128,{depth}]>",) * 2 + ("tensordesc<bf16[128,128]>", "i32")


# name: function, types of its run-time arguments, constants, sizes that are multiples of 16, options
KERNELS = {
    "rmsnorm": (rmsnorm, (_P, _P, _P, "i32", "fp32"), {"BLOCK": 4096}, ["n"], {"num_warps": 8}),
    "softmax": (softmax, (_P, _P, "i32"), {"BLOCK": 4096}, ["n"], {"num_warps": 8}),
    "silu_mul": (silu_mul, (_P, _P, _P, "i32"), {"BLOCK": 1024}, ["n"], {"num_warps": 4}),
    "matmul": (matmul, (_P, _P, _P, "i32", "i32"), _TILE, ["N", "K"], _PIPELINED),
    "matmul_tma": (matmul_tma, _descriptors("bf16", 64), _TILE, ["K"], _PIPELINED),
    "matmul_tma_fp8": (matmul_tma, _descriptors("fp8e4nv", 128), _TILE | {"BK": 128}, ["K"], _PIPELINED),
    "matmul_tma_dev": (matmul_tma_dev, (_P,) * 3 + ("i32",) * 3, _TILE, ["M", "N", "K"], _PIPELINED),
    "attention": (attention, (_P,) * 4 + ("i32", "fp32"), {"BM": 128, "BN": 64, "D": 128}, ["S"], _PIPELINED),
}


@cache
def build(name: str, capability: int = 90) -> Baseline:
    """Compile one of `KERNELS` for sm_<capability>. The fp8 one needs 89 or more."""
    function, types, constants, multiples_of_16, options = KERNELS[name]
    return compile_triton(function, types, constants, capability, multiples_of_16, **options)
