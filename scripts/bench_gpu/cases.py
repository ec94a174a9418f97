"""Each contest: its inputs, our function, and the peers'. The first peer's result is the reference."""

import functools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tirx_cuda as tc
from scripts.bench_timings import PAGE_SIZE
from scripts.gpu_check.remote.references import FUNCTIONS
from tirx_cuda.kernels.flash import config as flash
from tirx_cuda.kernels.launches import Launches
from tirx_cuda.kernels.matmul import choice
from tirx_cuda.kernels.matmul import config as matmul
from tirx_cuda.kernels.op import BENCHMARKS

Function = Callable[..., Any]
FP8 = torch.float8_e4m3fn


@dataclass
class Contest:
    args: tuple[Any, ...]
    ours: Function
    peers: dict[str, Function]
    flops: float = 0
    bytes: int = 0  # that it must move, where memory bounds it. A copy of as many is then one more peer.
    configs: list[Any] = field(default_factory=list)  # the autotuner's candidates
    tolerance: float = 0.01  # of the difference's norm, as a share of the reference's


class Draw:
    """Random tensors on the GPU; or for an estimate, meta tensors, and tables on the CPU."""

    def __init__(self, device: str) -> None:
        self.device, self.tables = device, "cpu" if device == "meta" else device
        torch.manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        drawn = torch.float32 if dtype == torch.float32 else torch.bfloat16
        return torch.randn(shape, device=self.device, dtype=drawn).to(dtype)

    def ends(self, count: int, each: int) -> Tensor:
        return torch.arange(count + 1, dtype=torch.int32, device=self.tables) * each

    def compiled(self, function: Function) -> Function:
        return tc.compile(function, "emulator" if self.device == "meta" else "cuda")


def inductor(function: Function) -> Function:
    return torch.compile(function, dynamic=False, fullgraph=True)


def _gemm_configs(a: Tensor, n: int, kind: str, **fields: Any) -> list[Any]:
    call = Launches({"a": a if a.is_cuda else torch.empty(0)}, None, None)
    sizes = 1, len(a), n, -(-a.shape[1] * a.itemsize // 128)
    return choice.candidates(matmul.Problem(*sizes, kind, call.arch, call.clusters, **fields))


def gemm(draw: Draw, m: int, n: int, k: int) -> Contest:
    args = draw(m, k), draw(n, k).T
    configs = _gemm_configs(args[0], n, "bf16")
    return Contest(args, tc.kernels.gemm, {"cuBLAS": torch.matmul}, 2 * m * n * k, configs=configs)


def fp8(draw: Draw, m: int, n: int, k: int) -> Contest:
    """With a scale for each 128 of a row, and each 128 x 128 of the weights."""
    scales = (draw(*shape, dtype=torch.float32).abs().T for shape in ((k // 128, m), (n // 128, k // 128)))
    args = draw(m, k, dtype=FP8), draw(n, k, dtype=FP8).T, *scales
    peers = {"cuBLAS": functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16)}
    a, b, scale_a, scale_b = (x.bfloat16() for x in args)
    a, b = (
        a * scale_a.repeat_interleave(128, 1),
        b * scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1),
    )
    peers["cuBLAS in bf16"] = lambda *_: a @ b
    configs = _gemm_configs(args[0], n, "e4m3", scales="promoted", fine_scales=(True, False))
    return Contest(args, tc.kernels.scaled_gemm, peers, 2 * m * n * k, configs=configs)


def int4(draw: Draw, m: int, n: int, k: int) -> Contest:
    codes = torch.randint(16, (n, k), device=draw.tables, dtype=torch.uint8)
    scales = draw(n, k // 128)
    weight = (codes.to(draw.device).bfloat16() - 8) * scales.repeat_interleave(128, 1)
    packed = tc.kernels.pack_int4(codes).to(draw.device)
    peers = {"cuBLAS in bf16": lambda a, *_: a @ weight.T}
    return Contest(
        (draw(m, k), packed, scales), tc.kernels.int4_gemm, peers, bytes=packed.nbytes + scales.nbytes
    )


def grouped(draw: Draw, groups: int, m: int, n: int, k: int) -> Contest:
    args = draw(m, k), draw(groups, n, k).mT, draw.ends(groups, m // groups)[1:].clone()
    return Contest(args, tc.kernels.grouped_gemm, {"CUTLASS": torch._grouped_mm}, 2 * m * n * k)


def epilogue(draw: Draw, m: int, n: int, k: int) -> Contest:
    def layer(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return F.gelu(F.linear(x, weight, bias), approximate="tanh") + residual

    args = draw(m, k), draw(n, k) / k**0.5, draw(n), draw(m, n)
    return Contest(args, draw.compiled(layer), {"eager": layer, "Inductor": inductor(layer)}, 2 * m * n * k)


def _sdpa(arranged: Function, **options: Any) -> dict[str, Function]:
    """`arranged` calls its first argument with dense tensors, and lays out the result as ours is."""

    def by(backend: SDPBackend, *args: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return arranged(
                functools.partial(F.scaled_dot_product_attention, enable_gqa=True, **options), *args
            )

    backends = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
    return {name: functools.partial(by, backend) for name, backend in backends.items()}


def attention(
    draw: Draw, batch: int, heads: int, kv_heads: int, length: int, size: int, causal: int
) -> Contest:
    args = tuple(draw(batch, count, length, size) for count in (heads, kv_heads, kv_heads))
    call = Launches({"q": args[0] if args[0].is_cuda else torch.empty(0)}, None, None)
    sizes = batch * kv_heads, length * heads // kv_heads, length, size, size
    return Contest(
        args,
        functools.partial(tc.kernels.attention, causal=bool(causal)),
        _sdpa(lambda sdpa, *qkv: sdpa(*qkv), is_causal=bool(causal)),
        4 * batch * heads * length**2 * size / (1 + causal),
        configs=flash.candidates(flash.Problem(*sizes, True, call.arch, call.processors)),
    )


def ragged(draw: Draw, batch: int, heads: int, kv_heads: int, length: int) -> Contest:
    def arranged(sdpa: Function, *args: Tensor) -> Tensor:
        return sdpa(*(x.unflatten(0, (batch, -1)).transpose(1, 2) for x in args[:3])).transpose(1, 2)

    args = (
        *(draw(batch * length, count, 128) for count in (heads, kv_heads, kv_heads)),
        draw.ends(batch, length),
    )
    ours = functools.partial(tc.kernels.ragged_attention, causal=True)
    return Contest((*args, args[3]), ours, _sdpa(arranged, is_causal=True), 256 * batch * heads * length**2)


def decode(draw: Draw, batch: int, heads: int, kv_heads: int, length: int) -> Contest:
    """Our pages are shuffled. The peers have no pages, and are given dense copies."""
    pages = length // PAGE_SIZE
    q, order = draw(batch, heads, 128), torch.randperm(batch * pages, dtype=torch.int32, device=draw.tables)
    caches = [draw(batch * pages, PAGE_SIZE, kv_heads, 128) for _ in range(2)]
    dense = [x[order.to(x.device)].view(batch, length, kv_heads, 128).transpose(1, 2) for x in caches]
    peers = _sdpa(lambda sdpa, *_: sdpa(q[:, :, None], *dense))
    args = q, *caches, draw.ends(batch, pages), order
    return Contest(args, tc.kernels.paged_attention, peers, bytes=2 * caches[0].nbytes)


def rows(draw: Draw, name: str, count: int, width: int) -> Contest:
    case = BENCHMARKS[name]
    args = case.inputs(draw, count, width)
    peers = {"eager": case.reference, "Inductor": inductor(case.reference)}
    return Contest(
        tuple(args), getattr(tc.kernels, name), peers, bytes=sum(x.nbytes for x in (*args, args[0]))
    )


def _rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


_FUSED: dict[str, tuple[Function, str]] = {  # each input is a matrix, a row, or a matrix transposed
    "rmsnorm_residual": (lambda x, residual, w: F.rms_norm(x + residual, w.shape, w, 1e-6), "mmr"),
    "layernorm_gelu": (lambda x, w, b: F.gelu(F.layer_norm(x, w.shape, w, b)), "mrr"),
    "rope": (_rope, "mmm"),
    "column_sums": (FUNCTIONS["column_sums"], "m"),
    "running_sums": (lambda x: x.float().cumsum(-1).to(x.dtype), "m"),
    "transposed_add": (FUNCTIONS["transposed_add"], "mt"),
}


def fused(draw: Draw, name: str) -> Contest:
    function, kinds = _FUSED[name]
    args = tuple(draw(*{"m": (16384, 4096), "r": (4096,), "t": (4096, 16384)}[kind]) for kind in kinds)
    peers, size = (
        {"eager": function, "Inductor": inductor(function)},
        sum(x.nbytes for x in (*args, function(*args))),
    )
    return Contest(args, draw.compiled(function), peers, bytes=size)


def moe(draw: Draw, tokens: int, experts: int, top_k: int, width: int, inner: int) -> Contest:
    def by_groups(x: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        top, chosen = logits.topk(top_k)
        ordered, order = chosen.flatten().sort()
        ends = torch.searchsorted(ordered, torch.arange(experts, device=x.device), right=True, out_int32=True)
        gate, up = torch._grouped_mm(x[order // top_k], gate_up.mT, ends).chunk(2, -1)
        results = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)[order.argsort()]
        return (results.view(tokens, top_k, -1) * top.softmax(-1)[..., None].to(x.dtype)).sum(1)

    logits = torch.randn(tokens, experts).to(draw.tables)
    weights = draw(experts, 2 * inner, width).div_(width**0.5), draw(experts, width, inner).div_(inner**0.5)
    size = sum(x.nbytes for x in weights) // experts * len(logits.topk(top_k).indices.unique())
    ours, args = functools.partial(tc.kernels.moe, top_k=top_k), (draw(tokens, width), logits, *weights)
    return Contest(args, ours, {"eager": by_groups}, 6 * tokens * top_k * width * inner, size, tolerance=0.02)


def llama(draw: Draw, batch: int, length: int) -> Contest:
    """Two layers as wide as Llama 3 8B's, with random weights, through `torch.compile`."""
    import transformers

    sizes = {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=1024, use_cache=False, **sizes)
    with torch.device(draw.device):
        model = transformers.LlamaModel(config).bfloat16().eval()

    def forward(ids: Tensor) -> Tensor:
        return model(ids).last_hidden_state

    ids = torch.randint(1024, (batch, length), device=draw.device)
    ours = torch.compile(forward, backend="tirx_cuda", dynamic=False)
    return Contest((ids,), ours, {"eager": forward, "Inductor": inductor(forward)}, tolerance=0.03)


def _shapes(seed: int, count: int, least: int, grain: int) -> Iterator[tuple[int, ...]]:
    """M is spread evenly by its logarithm, up to 8,192. N and K are 1,024 to 16,384."""
    chance = random.Random(seed)
    for number in range(count):
        m = least * (8192 / least) ** ((number + chance.random()) / count)
        yield math.ceil(m / grain) * grain, *(round(2 ** chance.uniform(1, 5)) * 512 for _ in range(2))


def every(seed: int) -> Iterator[tuple[Function, tuple[Any, ...]]]:
    """Those that take longest to build come first."""
    lists: dict[Function, list[Any]] = {
        llama: [(1, 2048), (8, 1)],
        attention: [
            (16384 // length, 2048 // size, 2048 // size, length, size, causal)
            for size, length in ((64, 4096), (128, 1024), (128, 4096), (128, 16384), (256, 4096))
            for causal in (0, 1)
        ],
        epilogue: [(4096, 4096, 4096), (8192, 4096, 1024), (128, 8192, 4096)],
        moe: [
            (1, 128, 8, 2048, 768),
            (16, 128, 8, 2048, 768),
            (4096, 128, 8, 2048, 768),
            (16, 8, 2, 4096, 14336),
        ],
        fused: [(name,) for name in _FUSED],
        rows: [(name, 16384, 4096) for name in ("rmsnorm", "softmax", "silu_mul")]
        + [("rmsnorm", 65536, 1024), ("rmsnorm", 64, 4096)]
        + [("softmax", count, width) for count, width in ((4096, 32768), (1024, 131072), (16, 262144))],
        gemm: [(4096, 4096, 4096), (8192, 8192, 8192), *_shapes(seed, 40, 8, 1)],
        fp8: [(4096, 4096, 4096), *_shapes(seed, 12, 16, 16)],
        int4: [(1, 8192, 8192), (16, 8192, 8192), (64, 14336, 4096)],
        grouped: [(8, 8192, 4096, 4096), (64, 4096, 2048, 2048)],
        ragged: [(8, 32, 8, 1024), (2, 32, 8, 8192)],
        decode: [
            (batch, 32, 8, keys)
            for batch, keys in ((1, 512), (1, 32768), (16, 4096), (64, 1024), (256, 2048))
        ],
    }
    return ((make, sizes) for make, listed in lists.items() for sizes in listed)
