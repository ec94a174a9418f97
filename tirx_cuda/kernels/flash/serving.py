"""Attention over sequences of different lengths, in FlashInfer's layouts. Only the GPU reads the lengths.

They take the keywords of `attention` except `mask`, and put a sequence's last query at its last key.
With `lse_in_base_2`, the log-sum-exp is as FlashInfer gives it.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels import checks
from tirx_cuda.kernels.flash.api import results
from tirx_cuda.kernels.flash.call import Attention, Options, any_length, check_heads
from tirx_cuda.kernels.flash.config import AttentionConfig
from tirx_cuda.kernels.launches import Launches
from tirx_cuda.kernels.matmul.product import FP8
from tirx_cuda.kernels.op import HALVES, Benchmark, Causal, Mod, library_op

_LATENT, _ROTARY = 512, 64


def _ragged_reference(q: Tensor, k: Tensor, v: Tensor, qo_indptr: Tensor, kv_indptr: Tensor) -> Tensor:
    parts = (
        torch.split(x.transpose(0, 1), ends.diff().tolist(), 1)
        for x, ends in ((q, qo_indptr), (k, kv_indptr), (v, kv_indptr))
    )
    return torch.cat(
        [F.scaled_dot_product_attention(*each) for each in zip(*parts, strict=True)], 1
    ).transpose(0, 1)


def _ragged_inputs(draw: Any, batch: int, heads: int, length: int, head_dim: int) -> list[Tensor]:
    q, ends = (
        draw(batch * length, heads, head_dim),
        [n * length - n % 2 * (n < batch) * length // 3 for n in range(batch + 1)],
    )
    indptr = torch.tensor(ends, dtype=torch.int32, device="cpu" if q.is_meta else q.device)
    return [q, draw(*q.shape), draw(*q.shape), indptr, indptr.clone()]


def _paged_reference(q: Tensor, k: Tensor, v: Tensor, kv_indptr: Tensor, kv_indices: Tensor) -> Tensor:
    k, v = (x[kv_indices.long()].view(len(q), -1, *x.shape[2:]).transpose(1, 2) for x in (k, v))
    return F.scaled_dot_product_attention(q.view(*k.shape[:2], -1, q.shape[2]), k, v).reshape(q.shape)


def _paged_inputs(draw: Any, batch: int, heads: int, length: int, head_dim: int) -> list[Tensor]:
    q, each = draw(batch, heads, head_dim), -(-length // 16)
    numbers = torch.arange(batch * each + 1, dtype=torch.int32, device="cpu" if q.is_meta else q.device)
    k, v = (draw(batch * each, 16, heads // 4 if heads % 4 == 0 else heads, head_dim) for _ in range(2))
    return [q, k, v, numbers[::each].clone(), numbers[:-1].flip(0)]


def _mla_reference(
    q: Tensor, q_pe: Tensor, ckv: Tensor, kpe: Tensor, kv_indptr: Tensor, kv_indices: Tensor
) -> Tensor:
    ckv, kpe = (x[kv_indices.long()].view(len(q), -1, x.shape[2]) for x in (ckv, kpe))
    return torch.softmax((q @ ckv.mT + q_pe @ kpe.mT) / 24, -1) @ ckv


def _mla_inputs(draw: Any, batch: int, heads: int, length: int) -> list[Tensor]:
    q, each = draw(batch, heads, 512), -(-length // 16)
    numbers = torch.arange(batch * each + 1, dtype=torch.int32, device="cpu" if q.is_meta else q.device)
    caches = [draw(batch * each, 16, size) for size in (512, 64)]
    return [q, draw(batch, heads, 64), *caches, numbers[::each].clone(), numbers[:-1].flip(0)]


def _benchmark(
    reference: Any, inputs: Any, on_gpu: Sequence[int], in_emulator: Sequence[int], flops: Any
) -> Benchmark:
    axes = ("batch", "heads", "length", "head_dim")[: len(on_gpu)]
    sizes = tuple(on_gpu), tuple(in_emulator)
    return Benchmark(
        reference,
        inputs,
        axes,
        *sizes,
        flops,
        error_floor=1.0,
        roundings=2,
        peer="SDPA",
        dtypes=HALVES,
        oldest="sm_80",
    )


def _family(q: Tensor, k: Tensor, *_: Any) -> Any:
    return q.shape, k.shape[1:]


@library_op(
    _benchmark(
        _ragged_reference,
        _ragged_inputs,
        (4, 16, 4096, 128),
        (2, 2, 200, 128),
        lambda b, h, n, d: 4 * b * h * n * n * d,
    ),
    lambda q, k, v, *rest: results(q, v.shape[-1], rest[-4]),
    several="return_lse",
)
def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    causal: Causal = False,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    score_mod: Mod = None,
    mask_mod: Mod = None,
    lse_in_base_2: bool = False,
    return_lse: bool = False,
    k_scale: float | None = None,
    v_scale: float | None = None,
    captured: Sequence[Any] = (),
    config: AttentionConfig | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Launches:
    """Attention on [tokens, heads, head_dim]. Sequence `i` has the tokens `indptr[i] : indptr[i + 1]`."""
    options = Options.among(locals())
    indices = {"qo_indptr": qo_indptr, "kv_indptr": kv_indptr}
    call = Launches({"q": q, "k": k, "v": v, **indices, **options.tensors}, out, arch, oldest="sm_80")
    _check_ranks("[tokens, heads, head_dim]", q=q, k=k, v=v)
    check_heads(q, k, v, q.shape[1], k.shape[1])
    checks.shape_is("k", k, (*k.shape[:2], q.shape[2]))
    checks.shape_is("v", v, (*k.shape[:2], v.shape[2]))
    keys = any_length(call, -3, k, v) if all(x.stride(1) < x.stride(0) for x in (k, v)) else len(k)
    return _run(call, [q], [k.unsqueeze(0)], v.unsqueeze(0), keys, indices, options)


@library_op(
    _benchmark(
        _paged_reference,
        _paged_inputs,
        (64, 32, 4096, 128),
        (3, 8, 400, 128),
        lambda b, h, n, d: 4 * b * h * n * d,
    ),
    lambda q, k, v, *rest: results(q, v.shape[-1], rest[-4]),
    family=_family,
    several="return_lse",
)
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor | None = None,
    *,
    qo_indptr: Tensor | None = None,
    causal: Causal = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    score_mod: Mod = None,
    mask_mod: Mod = None,
    lse_in_base_2: bool = False,
    return_lse: bool = False,
    k_scale: float | None = None,
    v_scale: float | None = None,
    captured: Sequence[Any] = (),
    config: AttentionConfig | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Launches:
    """Attention of `q` [tokens, heads, head_dim] on a cache [pages, page_size, key heads, head_dim].

    Sequence `i` has the pages `kv_indices[kv_indptr[i] : kv_indptr[i + 1]]`. A bad one gives NaN.

    kv_last_page_len: the keys in each sequence's last page. By default it is full.
    qo_indptr: where each sequence's queries start. By default each has one.
    """
    options = Options.among(locals())
    indices = _tables(qo_indptr, kv_indptr, kv_indices, kv_last_page_len)
    call = Launches(
        {"q": q, "k_cache": k_cache, "v_cache": v_cache, **indices, **options.tensors},
        out,
        arch,
        oldest="sm_80",
    )
    _check_ranks("[tokens, heads, head_dim]", q=q)
    _check_ranks("[pages, page_size, heads, head_dim]", k_cache=k_cache, v_cache=v_cache)
    check_heads(q, k_cache, v_cache, q.shape[1], k_cache.shape[2])
    checks.shape_is("k_cache", k_cache, (*k_cache.shape[:3], q.shape[2]))
    checks.shape_is("v_cache", v_cache, (*k_cache.shape[:3], v_cache.shape[3]))
    return _run(call, [q], [k_cache], v_cache, k_cache.shape[1], indices, options)


@library_op(
    _benchmark(
        _mla_reference, _mla_inputs, (64, 16, 4096), (2, 16, 100), lambda b, h, n: 2 * b * h * n * 1088
    ),
    lambda q, *rest: results(q, _LATENT, rest[-2]),
    family=_family,
    several="return_lse",
)
def mla_attention(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor | None = None,
    *,
    qo_indptr: Tensor | None = None,
    causal: Causal = False,
    scale: float | None = None,
    kv_scale: float | None = None,
    lse_in_base_2: bool = False,
    return_lse: bool = False,
    config: AttentionConfig | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Launches:
    """DeepSeek's latent attention on a cache that all heads share. The rest is as in `paged_attention`.

    A score is `(q_nope @ ckv.T + q_pe @ kpe.T) * scale`, and the values are `ckv`.

    q_nope, q_pe: [tokens, heads, 512] and [tokens, heads, 64].
    ckv_cache, kpe_cache: [pages, page_size, 512] and [pages, page_size, 64].
    scale: by default `576 ** -0.5`. A model has its own, from the size of its heads before they are absorbed.
    kv_scale: what both caches are multiplied by.
    """
    options = Options(causal, scale, return_lse, config, kv_scale, kv_scale, lse_in_base_2=lse_in_base_2)
    indices, caches = (
        _tables(qo_indptr, kv_indptr, kv_indices, kv_last_page_len),
        {"ckv_cache": ckv_cache, "kpe_cache": kpe_cache},
    )
    call = Launches({"q_nope": q_nope, "q_pe": q_pe, **caches, **indices}, out, arch, oldest="sm_80")
    _check_ranks("[tokens, heads, columns]", q_nope=q_nope, q_pe=q_pe)
    _check_ranks("[pages, page_size, columns]", **caches)
    checks.dtype_among("q_nope", q_nope, HALVES)
    checks.dtype_among("ckv_cache", ckv_cache, [q_nope.dtype, *FP8])
    for name, tensor, like, size in (
        ("q_nope", q_nope, q_nope, _LATENT),
        ("q_pe", q_pe, q_nope, _ROTARY),
        ("ckv_cache", ckv_cache, ckv_cache, _LATENT),
        ("kpe_cache", kpe_cache, ckv_cache, _ROTARY),
    ):
        checks.dtype_among(name, tensor, [like.dtype])
        checks.shape_is(name, tensor, (*like.shape[:2], size))
    k = [cache.unsqueeze(2) for cache in caches.values()]
    return _run(call, [q_nope, q_pe], k, k[0], k[0].shape[1], indices, options)


def _tables(*given: Tensor | None) -> dict[str, Any]:
    names = "qo_indptr", "kv_indptr", "kv_indices", "kv_last_page_len"
    return {name: x for name, x in zip(names, given, strict=True) if x is not None or name in names[1:3]}


def _check_ranks(shape: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.ndim != shape.count(",") + 1:
            raise LaunchError(f"{name} has shape {tuple(tensor.shape)}; it must be {shape}")


def _run(
    call: Launches,
    q: list[Tensor],
    k: list[Tensor],
    v: Tensor,
    keys: int,
    indices: dict[str, Tensor],
    options: Options,
) -> Launches:
    """Keys and values are [pages, `keys`, heads, columns], with one page if they are ragged."""
    is_ragged, is_paged = "qo_indptr" in indices, "kv_indices" in indices
    for name, tensor in indices.items():
        checks.dtype_among(name, tensor, [torch.int32])
        _check_ranks("[count]", **{name: tensor})
    batch = max(len(indices["qo_indptr"]) - 1, 0) if is_ragged else len(q[0])
    for name in indices.keys() - {"kv_indices"}:
        checks.shape_is(name, indices[name], (batch + name.endswith("indptr"),))
    if (not batch and q[0].numel()) or (is_paged and not v.shape[1]):
        raise LaunchError("a page has no slots" if batch else "there are queries, but no sequences")
    options.check(q[0].shape[1])
    result, listed = call.output((*q[0].shape[:2], v.shape[3]), q[0].dtype), 0
    if is_paged:
        listed = call.vary(range(checks.MAX_EXTENT // keys), -1, indices["kv_indices"])

    def view(x: Tensor) -> Tensor:
        return x.transpose(0, 1).unsqueeze(0) if is_ragged else x.unsqueeze(2)

    *k, v = (x.transpose(1, 2) for x in (*k, v))
    kind: Any = "paged" if is_paged else "ragged"
    attention = Attention(
        [*map(view, q)], k, v, kind, batch, keys, options, indices=indices, listed_pages=listed
    )
    return attention.run(call, result, view)
