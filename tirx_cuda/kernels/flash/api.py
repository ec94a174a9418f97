"""`attention`, on dense tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels import checks
from tirx_cuda.kernels.flash.call import Attention, Options, any_length, check_heads
from tirx_cuda.kernels.flash.config import AttentionConfig
from tirx_cuda.kernels.launches import Launches
from tirx_cuda.kernels.op import FLOATS, HALVES, Benchmark, Causal, Mod, library_op
from tirx_cuda.plan.loop import Loop


def _reference(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def _by_head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """In float64 torch holds every score at once, which for all heads would not fit."""
    heads = zip(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), strict=True)
    return torch.stack([F.scaled_dot_product_attention(*head) for head in heads]).view_as(q)


def _inputs(draw: Any, *sizes: int) -> list[Tensor]:
    return [draw(*sizes) for _ in range(3)]


_BENCHMARK = Benchmark(
    _reference,
    _inputs,
    axes=("batch", "heads", "length", "head_dim"),
    on_gpu=(4, 16, 4096, 128),
    in_emulator=(1, 2, 512, 128),
    flops=lambda batch, heads, length, head_dim: 4 * batch * heads * length**2 * head_dim,
    error_floor=1.0,
    roundings=2,
    peer="SDPA",
    dtypes=HALVES,
    oldest="sm_80",
    exact=_by_head,
)


def results(q: Tensor, width: int, return_lse: bool) -> Any:
    result = (*q.shape[:-1], width), q.dtype
    return [result, (q.shape[:-1], torch.float32)] if return_lse else result


@library_op(
    _BENCHMARK,
    lambda q, k, v, *rest: results(q, v.shape[-1], rest[-4]),
    family=lambda q, k, *_: (q.shape, k.shape[1]),
    several="return_lse",
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: Causal = False,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    score_mod: Mod = None,
    mask_mod: Mod = None,
    return_lse: bool = False,
    k_scale: float | None = None,
    v_scale: float | None = None,
    captured: Sequence[Any] = (),
    config: AttentionConfig | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Launches:
    """`softmax(q @ k.mT * scale) @ v` on [batch, heads, length, head_dim], as torch's attention.

    `k` and `v` may have fewer heads than `q`; each then serves a group of neighbouring query heads.
    A query that sees no key gives zeros.

    causal: True lets query `i` see keys `0` to `i`. "bottom_right" puts the last query at the last key.
    scale: by default `head_dim ** -0.5`.
    window: a query sees only its own position, and so many less one before it.
    softcap: each scaled score becomes `softcap * tanh(score / softcap)`.
    sinks: for each head, one more score whose value is zero.
    mask: bools that say which keys are seen, or floats to add, for [batch, heads, queries, keys].
    score_mod, mask_mod: FlexAttention's `f(score, batch, head, query, key)`, and the same with no score.
    return_lse: also give each row's natural log-sum-exp, in float32.
    k_scale, v_scale: what the keys and the values are multiplied by, as those of an fp8 cache need.
    """
    options = Options.among(locals())
    return _dense(q, k, v, mask, options, arch, out)


def with_scores(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    causal: bool,
    is_guarded: bool,
    scores: Loop,
    arch: str,
    *captured: Any,
) -> Launches:
    """For a plan. Unless `is_guarded`, a query that sees no key gives NaN, as softmax does."""
    options = Options(causal, 1.0, False, None, None, None, score_mod=scores, captured=captured)
    return _dense(q, k, v, None, options._replace(if_unseen=0.0 if is_guarded else math.nan), arch, out)


def _dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    options: Options,
    arch: str | None,
    out: Tensor | None,
) -> Launches:
    call = Launches(
        {"q": q, "k": k, "v": v, **options.tensors} | ({} if mask is None else {"mask": mask}),
        out,
        arch,
        oldest="sm_80",
    )
    _check(q, k, v)
    options.check(q.shape[1])
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    if mask is not None:
        checks.dtype_among("mask", mask, [torch.bool, *FLOATS])
        try:
            mask = mask.expand(batch, heads, queries, keys)
        except RuntimeError:
            shapes = f"{tuple(mask.shape)}, which does not broadcast to {(batch, heads, queries, keys)}"
            raise LaunchError(f"mask has shape {shapes}") from None
    result = call.output((batch, heads, queries, v.shape[3]), q.dtype)
    if options.is_causal and options.causal != "bottom_right":
        # The rest may be a cache's unwritten part, and 0 * NaN is NaN.
        k, v, keys = k[:, :, :queries], v[:, :, :queries], min(keys, queries)
    elif mask is None:
        keys = any_length(call, -2, k, v)
    mask = mask if keys else None
    return Attention([q], [k], v, "dense", batch, keys, options, mask).run(call, result, lambda x: x)


def _check(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in {"q": q, "k": k, "v": v}.items():
        if tensor.ndim != 4:
            raise LaunchError(
                f"{name} has shape {tuple(tensor.shape)}; it must be [batch, heads, length, head_dim]"
            )
    check_heads(q, k, v, q.shape[1], k.shape[1])
    checks.shape_is("k", k, (len(q), *k.shape[1:3], q.shape[3]))
    checks.shape_is("v", v, (*k.shape[:3], v.shape[3]))
