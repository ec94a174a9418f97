"""`attention`: from a call's tensors to the launches that it needs."""

import math
import numbers
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

from tirx_cuda.arch import Arch
from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels import checks, replay, tuning
from tirx_cuda.kernels.flash import config as configs
from tirx_cuda.kernels.flash.ampere import MergeSpec, attention_merge, attention_mma
from tirx_cuda.kernels.flash.config import AttentionConfig, Problem
from tirx_cuda.kernels.flash.hopper import attention_wgmma
from tirx_cuda.kernels.flash.spec import AttentionSpec
from tirx_cuda.kernels.launching import processors, run
from tirx_cuda.kernels.parts.matrices import arguments, is_in_chunks
from tirx_cuda.plan.abilities import ATTENTION_DTYPES, HEAD_DIMS, LEAST_SCALE, MOST_SCALE


@replay.replayed
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    *,
    scale: float | None = None,
    arch: str | None = None,
    out: torch.Tensor | None = None,
    config: AttentionConfig | None = None,
) -> torch.Tensor:
    """`softmax(q @ k.mT * scale) @ v` on [batch, heads, length, head_dim], as torch's attention.

    causal: query `i` sees keys `0` to `i`, as in torch. So a new token attends to its cache without it.
    scale: by default `head_dim ** -0.5`.
    `k` and `v` may have fewer heads than `q`; each then serves a group of neighbouring query heads.
    """
    with checks.naming("attention"):
        target = checks.target({"q": q, "k": k, "v": v}, out, arch, oldest="sm_80")
        _check(q, k, v, causal, scale)
        result = (
            replay.empty(q.shape, q.dtype, q.device) if out is None else checks.output(out, q.shape, q.dtype)
        )
        if result.numel() == 0 or k.shape[2] == 0:
            result.detach().zero_()
            return result

        if causal:  # no query sees the rest, which may be a cache's unwritten part: 0 * NaN is NaN
            k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
        is_direct = is_in_chunks(result) and not checks.overlaps(result, q, k, v)
        if q.shape[2] == 1 and not causal:
            # A group's heads become the rows of one tile, which reads its keys once.
            q = q.reshape(len(q), k.shape[1], -1, q.shape[3])
        q, k, v = map(_in_chunks, (q, k, v))
        call = _Call(q, k, v, bool(causal), q.shape[3] ** -0.5 if scale is None else float(scale), target)
        checks.config(config, AttentionConfig, lambda given: configs.why_not(given, call.problem()))
        with checks.writing(result, is_direct) as written:
            written = written.view(q.shape)
            call.launch(config or tuning.choose(call.task(written)), written)
        return result


def _in_chunks(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_in_chunks(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def _check(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: object, scale: object) -> None:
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
class _Call:
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    causal: bool
    scale: float
    arch: Arch

    def problem(self) -> Problem:
        batch, heads, queries, head_dim = self.q.shape
        keys, sms = self.k.shape[2], processors(self.q.device)
        return Problem(batch * heads, queries, keys, head_dim, self.causal, self.arch, sms)

    def task(self, out: torch.Tensor) -> tuning.Task[AttentionConfig]:
        def expected() -> torch.Tensor:
            group = self.q.shape[1] // self.k.shape[1]
            k, v = (tensor.float().repeat_interleave(group, 1) for tensor in (self.k, self.v))
            return F.scaled_dot_product_attention(
                self.q.float(), k, v, is_causal=self.causal, scale=self.scale
            )

        problem = self.problem()
        queries, keys = (1 << (length - 1).bit_length() for length in (problem.queries, problem.keys))
        bucket = replace(problem, queries=queries, keys=keys)  # its candidates serve every length in it
        sizes = (problem.heads, queries, keys, problem.head_dim)
        key = ("attention", *sizes, self.causal, name_of(out.dtype), self.arch.name)
        return tuning.Task(
            key, out, configs.default(problem), lambda: configs.candidates(bucket), self.launch, expected
        )

    def launch(self, config: AttentionConfig, out: torch.Tensor) -> None:
        (batch, heads, queries, head_dim), (_, key_heads, keys, _) = self.q.shape, self.k.shape
        spec = AttentionSpec(replace(config, splits=1), name_of(out.dtype), head_dim, self.causal)
        inputs = [batch, heads, key_heads, queries, keys, self.scale * math.log2(math.e)]
        inputs += [value for tensor in (self.q, self.k, self.v) for value in arguments(tensor)]
        span = -(-keys // (config.splits * config.block_n)) * config.block_n
        splits = -(-keys // span)  # so that none is empty
        if config.template == "wgmma":
            run(attention_wgmma, spec, self.arch, *inputs, *arguments(out))
        elif splits == 1:
            run(attention_mma, spec, self.arch, *inputs, *arguments(out), span)
        else:
            parts = replay.empty((splits * batch, heads, queries, head_dim), torch.float32, out.device)
            log_totals = replay.empty(parts.shape[:3], torch.float32, out.device)
            partial = [*arguments(parts), *arguments(log_totals)]
            run(attention_mma, replace(spec, is_split=True), self.arch, *inputs, *partial, span)
            merge = MergeSpec(spec.dtype, head_dim)
            run(attention_merge, merge, self.arch, batch, heads, queries, splits, *partial, *arguments(out))
