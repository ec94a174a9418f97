"""`attention`: from a call's tensors to the launches that it needs."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels import checks, tuning
from tirx_cuda.kernels.flash import config as configs
from tirx_cuda.kernels.flash.ampere import MergeSpec, attention_merge, attention_mma
from tirx_cuda.kernels.flash.config import AttentionConfig, Problem
from tirx_cuda.kernels.flash.hopper import attention_wgmma
from tirx_cuda.kernels.flash.spec import AttentionSpec
from tirx_cuda.kernels.launches import Launches, strided
from tirx_cuda.kernels.op import Benchmark, library_op
from tirx_cuda.plan.abilities import ATTENTION_DTYPES, HEAD_DIMS, LEAST_SCALE, MOST_SCALE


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
    dtypes=(torch.float16, torch.bfloat16),
    oldest="sm_80",
    exact=_by_head,
)


@library_op(_BENCHMARK)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    config: AttentionConfig | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Launches:
    """`softmax(q @ k.mT * scale) @ v` on [batch, heads, length, head_dim], as torch's attention.

    causal: query `i` sees keys `0` to `i`, as in torch. So a new token attends to its cache without it.
    scale: by default `head_dim ** -0.5`.
    `k` and `v` may have fewer heads than `q`; each then serves a group of neighbouring query heads.
    """
    call = Launches({"q": q, "k": k, "v": v}, out, arch, oldest="sm_80")
    _check(q, k, v, causal, scale)
    result = call.output(q.shape, q.dtype)
    if result.numel() == 0 or k.shape[2] == 0:
        call.zero(result)
        return call

    is_direct = checks.is_in_chunks(result) and not checks.overlaps(result, q, k, v)
    if causal:  # no query sees the rest, which may be a cache's unwritten part: 0 * NaN is NaN
        k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    if q.shape[2] == 1 and not causal:
        # A group's heads become the rows of one tile, which reads its keys once.
        q = call.reshaped(q, len(q), k.shape[1], -1, q.shape[3])
    q, k, v = (x if checks.is_in_chunks(x) else call.copied(x) for x in (q, k, v))
    operands = _Operands(q, k, v, bool(causal), q.shape[3] ** -0.5 if scale is None else float(scale))
    problem = operands.problem(call)
    checks.config(config, AttentionConfig, lambda given: configs.why_not(given, problem))
    with call.writing(result, is_direct) as written:
        written = written.view(q.shape)
        operands.launch(call, config or tuning.choose(call, operands.task(problem, written)), written)
    return call


def _check(q: Tensor, k: Tensor, v: Tensor, causal: object, scale: object) -> None:
    checks.dtype_among("q", q, [getattr(torch, name) for name in ATTENTION_DTYPES])
    for name, tensor in {"q": q, "k": k, "v": v}.items():
        checks.dtype_among(name, tensor, [q.dtype])
        if tensor.ndim != 4 or max(tensor.shape) > checks.MAX_EXTENT:
            raise LaunchError(
                f"{name} has shape {tuple(tensor.shape)}; it must be [batch, heads, length, head_dim]"
            )
    if q.shape[3] not in HEAD_DIMS:
        raise LaunchError(f"head_dim is {q.shape[3]}; it must be 64 or 128")
    checks.shape_is("k", k, (len(q), *k.shape[1:3], q.shape[3]))
    checks.shape_is("v", v, k.shape)
    if q.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
        raise LaunchError(f"q has {q.shape[1]} heads, which is not a multiple of k's {k.shape[1]}")
    if not isinstance(causal, int | np.bool_):  # torch's fourth argument is a mask
        raise LaunchError(
            f"causal must be True or False, not {type(causal).__name__}; there are no other masks"
        )
    if scale is not None and not (
        isinstance(scale, numbers.Real) and LEAST_SCALE < float(scale) < MOST_SCALE
    ):
        raise LaunchError(
            f"scale must be a positive number from {LEAST_SCALE} to {MOST_SCALE}, not {scale!r}"
        )


@dataclass(frozen=True)
class _Operands:
    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool
    scale: float

    def problem(self, call: Launches) -> Problem:
        batch, heads, queries, head_dim = self.q.shape
        return Problem(
            batch * heads, queries, self.k.shape[2], head_dim, self.causal, call.arch, call.processors
        )

    def task(self, problem: Problem, out: Tensor) -> tuning.Task[AttentionConfig]:
        def expected() -> Tensor:
            group = self.q.shape[1] // self.k.shape[1]
            k, v = (tensor.float().repeat_interleave(group, 1) for tensor in (self.k, self.v))
            return F.scaled_dot_product_attention(
                self.q.float(), k, v, is_causal=self.causal, scale=self.scale
            )

        queries, keys = (1 << (length - 1).bit_length() for length in (problem.queries, problem.keys))
        bucket = replace(problem, queries=queries, keys=keys)  # its candidates serve every length in it
        sizes = (problem.heads, queries, keys, problem.head_dim)
        key = ("attention", *sizes, self.causal, name_of(out.dtype), problem.arch.name)
        return tuning.Task(
            key,
            list(dict.fromkeys([configs.default(problem), *configs.candidates(bucket)])),
            lambda c: configs.why_not(c, problem),
            lambda call: call.empty(out.shape, out.dtype),
            self.launch,
            expected,
        )

    def launch(self, call: Launches, config: AttentionConfig, out: Tensor) -> None:
        (batch, heads, queries, head_dim), (_, key_heads, keys, _) = self.q.shape, self.k.shape
        spec = AttentionSpec(replace(config, splits=1), name_of(out.dtype), head_dim, self.causal)
        inputs = [batch, heads, key_heads, queries, keys, self.scale * math.log2(math.e)]
        inputs += [value for tensor in (self.q, self.k, self.v) for value in strided(tensor)]
        span = -(-keys // (config.splits * config.block_n)) * config.block_n
        splits = -(-keys // span)  # so that none is empty
        if config.template == "wgmma":
            call.launch(attention_wgmma, spec, *inputs, *strided(out))
        elif splits == 1:
            call.launch(attention_mma, spec, *inputs, *strided(out), span)
        else:
            parts = call.empty((splits * batch, heads, queries, head_dim), torch.float32)
            log_totals = call.empty((*parts.shape[:3], 1), torch.float32)
            partial = [*strided(parts), *strided(log_totals)]
            call.launch(attention_mma, replace(spec, is_split=True), *inputs, *partial, span)
            merge = MergeSpec(spec.dtype, head_dim)
            call.launch(attention_merge, merge, batch, heads, queries, splits, *partial, *strided(out))
