"""One checked call of any kind of attention, and the launches that it needs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.graph.layout import Layout
from tirx_cuda.kernels import checks, tuning
from tirx_cuda.kernels.flash import config as configs
from tirx_cuda.kernels.flash.config import AttentionConfig, Problem
from tirx_cuda.kernels.flash.kernel import attention
from tirx_cuda.kernels.flash.merge import MergeSpec, attention_merge
from tirx_cuda.kernels.flash.scores import LOG2_E
from tirx_cuda.kernels.flash.spec import AttentionSpec
from tirx_cuda.kernels.flash.visits import attention_list_tiles
from tirx_cuda.kernels.launches import Launches, strided
from tirx_cuda.kernels.matmul.product import FP8
from tirx_cuda.kernels.op import FLOATS, HALVES, causal_of
from tirx_cuda.plan.abilities import LEAST_SCALE, MOST_SCALE
from tirx_cuda.plan.loop import Loop
from tirx_cuda.tile.gathering import UNIT

_MOST_SPAN = UNIT * (2**32 - 2**10)  # elements of one tensor

_L2_SHARE = 0.5  # that a section's keys and values may take


class Options(NamedTuple):
    """What every kind of attention takes."""

    causal: Any
    scale: Any
    return_lse: bool
    config: AttentionConfig | None
    k_scale: Any
    v_scale: Any
    window: Any = None
    softcap: Any = None
    sinks: Tensor | None = None
    score_mod: Any = None  # a `Loop`
    mask_mod: Any = None
    captured: Sequence[Any] = ()  # the arguments of those two
    lse_in_base_2: bool = False
    if_unseen: float = 0.0  # the result of a query that sees no key

    @staticmethod
    def among(arguments: dict[str, Any]) -> Options:
        return Options(**{name: x for name, x in arguments.items() if name in Options._fields})

    @property
    def is_causal(self) -> bool:
        return bool(self.causal) or self.window is not None

    @property
    def tensors(self) -> dict[str, Any]:
        captured = (x for x in self.captured if isinstance(x, Tensor))
        found = {f"tensor {n} of score_mod and mask_mod": x for n, x in enumerate(captured, 1)}
        return found | ({} if self.sinks is None else {"sinks": self.sinks})

    def check(self, heads: int) -> None:
        causal_of(self.causal)
        for name in ("scale", "softcap", "k_scale", "v_scale"):
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, numbers.Real) and LEAST_SCALE < float(value) < MOST_SCALE
            ):
                raise LaunchError(
                    f"{name} must be a positive number from {LEAST_SCALE} to {MOST_SCALE}, not {value!r}"
                )
        if self.window is not None and (
            type(self.window) is bool or not isinstance(self.window, numbers.Integral) or int(self.window) < 1
        ):
            raise LaunchError(f"window must be a positive integer, not {self.window!r}")
        if self.sinks is not None:
            checks.dtype_among("sinks", self.sinks, FLOATS)
            checks.shape_is("sinks", self.sinks, (heads,))


def any_length(call: Launches, axis: int, k: Tensor, v: Tensor) -> int:
    """The number of keys, such that the launches may serve other numbers."""
    if not k.numel():
        return k.shape[axis]
    most = _MOST_SPAN // max(-(-checks.span(x) // k.shape[axis]) for x in (k, v))
    return call.vary(range(min(most, checks.MAX_EXTENT)), axis, k, v)


def check_heads(q: Tensor, k: Tensor, v: Tensor, heads: int, key_heads: int) -> None:
    checks.dtype_among("q", q, HALVES)
    checks.dtype_among("k", k, [q.dtype, *FP8])
    checks.dtype_among("v", v, [k.dtype])
    for name, size in ("head_dim", q.shape[-1]), ("the values' head_dim", v.shape[-1]):
        if size % UNIT or not 0 < size <= configs.MOST_WIDTH:
            raise LaunchError(f"{name} is {size}; it must be a multiple of {UNIT} up to {configs.MOST_WIDTH}")
    if heads and (not key_heads or heads % key_heads):
        raise LaunchError(f"q has {heads} heads, which is not a multiple of k's {key_heads}")


@dataclass(frozen=True)
class Attention:
    """Its tensors are as `Parameters` has them."""

    q: Sequence[Tensor]
    k: Sequence[Tensor]
    v: Tensor
    kind: Literal["dense", "ragged", "paged"]
    batch: int
    keys: int  # in a dense sequence, in all ragged ones, or in a page. It may be a `Length`.
    options: Options
    mask: Tensor | None = None
    indices: dict[str, Tensor] = field(default_factory=dict)  # in the order of the parameters
    listed_pages: int = 0
    pages: int = 0  # or the batch of dense keys

    def run(self, call: Launches, result: Tensor, view: Callable[[Tensor], Tensor]) -> Launches:
        """`view` gives a result, or a log-sum-exp with one more axis, as [batch, heads, queries, columns]."""
        lse = call.also_output(result.shape[:-1], torch.float32) if self.options.return_lse else None
        if not result.numel():
            return call
        given = [*self.q, *self.k, self.v, *self.indices.values(), *self.options.tensors.values()]
        given += [] if self.mask is None else [self.mask]
        rows = self.q[0].shape[1] * self.q[0].shape[2] // self.v.shape[1]
        if (
            max(
                rows,
                self.keys * max(self.listed_pages, 1),
                self.batch * self.q[0].shape[1] * configs.MOST_SPLITS,
                math.prod(self.q[0].shape[:3]),
            )
            >= checks.MAX_EXTENT
        ):
            raise LaunchError(f"it takes under {checks.MAX_EXTENT} queries of all heads, and as many keys")
        if max(checks.span(x) // x.itemsize for x in (*self.q, *self.k, self.v)) > _MOST_SPAN:
            raise LaunchError(f"a tensor spans at most {_MOST_SPAN} elements")
        q, k, (v,) = ([_readable(call, x) for x in each] for each in (self.q, self.k, [self.v]))
        indices = {name: x if x.is_contiguous() else call.copied(x) for name, x in self.indices.items()}
        ready = replace(self, q=q, k=k, v=v, indices=indices, pages=len(self.v))
        problem = ready._problem(call)
        checks.config(self.options.config, AttentionConfig, lambda config: configs.why_not(config, problem))
        with call.writing(result, _is_readable(result) and not checks.overlaps(result, *given)) as written:
            config = self.options.config or tuning.choose(call, ready._task(call, problem, view(written)))
            ready.launch(
                call, config, view(written), None if lse is None else view(lse.unsqueeze(-1)).squeeze(-1)
            )
        return call

    def _spec(self, config: Any) -> AttentionSpec:
        options, (q, *_), v = self.options, self.q, self.v
        sinks, mask = (None if x is None else name_of(x.dtype) for x in (options.sinks, self.mask))
        return AttentionSpec(
            config,
            name_of(q.dtype),
            name_of(v.dtype),
            depths=tuple(x.shape[3] for x in self.q),
            width=v.shape[3],
            group=q.shape[1] // v.shape[1],
            keys=self.kind,
            has_ragged_queries="qo_indptr" in self.indices,
            has_last_page_lengths="kv_last_page_len" in self.indices,
            causal=options.is_causal,
            has_window=options.window is not None,
            has_softcap=options.softcap is not None,
            sinks=sinks,
            mask=mask,
            score_mod=options.score_mod,
            mask_mod=options.mask_mod,
        )

    @property
    def _mean_keys(self) -> int:
        """Of a sequence, as far as the host can tell."""
        lengths = {"dense": self.batch, "ragged": 1, "paged": int(self.listed_pages)}[self.kind]
        return -(-int(self.keys) * lengths // self.batch)

    def _problem(self, call: Launches) -> Problem:
        spec, (count, _, queries, _) = self._spec(None), self.q[0].shape
        rows = -(-count * queries // self.batch) * spec.group
        keys = None if rows <= configs.FEW_ROWS and call.varying else self._mean_keys
        is_plain = not (spec.mask or spec.score_mod or spec.mask_mod)
        sequences = self.batch * self.v.shape[1] * spec.parts
        if keys is not None or spec.has_lists:
            call.varying = None
        return Problem(
            sequences,
            rows,
            keys,
            spec.depth,
            spec.own_width,
            is_plain,
            call.arch,
            call.processors,
        )

    def _task(self, call: Launches, problem: Problem, out: Tensor) -> tuning.Task[AttentionConfig]:
        spec, (batch, heads, queries, depth) = self._spec(None), self.q[0].shape
        if queries == 1 and not spec.causal:  # a group's heads are as so many queries
            heads, queries = heads // spec.group, spec.group
        sizes = (1 << max(length - 1, 0).bit_length() for length in (queries, self.keys))
        key = ["attention", batch * heads, *sizes, depth, spec.causal, spec.dtype, problem.arch.name]
        usual = AttentionSpec(spec.config, spec.dtype, spec.dtype, (depth,), depth, spec.group, "dense")
        if replace(spec, causal=False) != usual:
            key += self.kind, self.batch, spec.group, spec.width, spec.cache_dtype
            key += spec.has_window, problem.is_plain
        return tuning.Task(
            tuple(key),
            configs.candidates(problem) if problem.is_plain else self._unspilled(call, problem, out),
            lambda config: configs.why_not(config, problem),
            lambda call: call.empty(out.shape, out.dtype),
            self.launch,
            None,
        )

    def _unspilled(self, call: Launches, problem: Problem, out: Tensor) -> list[AttentionConfig]:
        """The candidates from the first that does not spill. Only ptxas knows what a function needs."""
        candidates = configs.candidates(problem)
        for number, config in enumerate(candidates):
            self.launch(trial := call.afresh(), config, out)
            if not any(kernel.resources.spill_bytes for kernel in trial.kernels):
                return candidates[number:]
        return candidates

    def launch(self, call: Launches, config: AttentionConfig, out: Tensor, lse: Tensor | None = None) -> None:
        options, (count, heads, queries, width), splits = self.options, out.shape, config.splits
        spec = replace(
            self._spec(replace(config, splits=1)), has_lse=lse is not None or splits > 1, is_split=splits > 1
        )
        parts, logs, lse_scale = out, lse, LOG2_E if options.lse_in_base_2 else 1.0
        if splits > 1:
            parts = call.empty((splits * count, heads, queries, width), torch.float32)
            logs = call.empty((2 * splits * count, heads, queries), torch.float32)
        scale = (sum(spec.depths) ** -0.5 if options.scale is None else float(options.scale)) * float(
            options.k_scale or 1
        )
        window, is_late = min(int(options.window or 1), checks.MAX_EXTENT), options.causal == "bottom_right"
        args: list[Any] = [self.batch, self.v.shape[1], queries, self.keys, self.pages, int(is_late), window]
        args += splits, self._section(call, spec, splits), call.processors
        args += scale, float(options.softcap or 1), float(options.v_scale or 1), lse_scale, options.if_unseen
        for tensor in (*self.q, *self.k, self.v, parts, logs, options.sinks, self.mask):
            is_cache = any(tensor is x for x in (*self.k, self.v))
            args += [] if tensor is None else strided(tensor, self.keys if is_cache else 0)
        args += [*self.indices.values(), *[self.listed_pages] * (self.kind == "paged"), *options.captured]
        if spec.has_lists:
            args += self._lists(call, spec)
            call.launch(attention_list_tiles, spec, *args)
        call.launch(attention, spec, *args)
        if logs is not None and splits > 1:
            tensors = (arg for x in (parts, logs, out, lse) if x is not None for arg in strided(x))
            merge, sizes = MergeSpec(spec.dtype, width, lse is not None), (count, heads, queries, splits)
            call.launch(attention_merge, merge, *sizes, lse_scale, options.if_unseen, *tensors)

    def _section(self, call: Launches, spec: AttentionSpec, splits: int) -> int:
        """See `Tiles`. Where a head has one tile of rows, nothing reads its keys again."""
        lanes = self.v.shape[1] * spec.parts * splits * self.batch
        if call.varying:
            return lanes
        each = max(self._mean_keys, 1) * (spec.depth + spec.width) * self.v.itemsize
        sections = -(-lanes // (max(int(_L2_SHARE * (call.arch.usual_sizes[2] << 20) // each), 1) * splits))
        return -(-lanes // sections)

    def _lists(self, call: Launches, spec: AttentionSpec) -> list[Any]:
        """One for all batches or heads, unless `mask_mod` tells them apart."""
        loop: Loop = self.options.mask_mod
        read, config = (
            {name for step in loop.steps if step.place for name in step.place.variables},
            spec.config,
        )
        shape = [self.batch if "batch" in read else 1, self.v.shape[1] if "head" in read else 1]
        shape += [
            math.ceil(self.q[0].shape[2] * spec.group / config.block_m),
            2 + self.keys // config.block_n,
        ]
        return [*shape, *strided(call.empty(shape, torch.int32))]


def _readable(call: Launches, x: Tensor) -> Tensor:
    """A tensor map cannot be empty, so an empty tensor becomes one with rows that no query sees."""
    if not x.numel():
        return call.empty([max(size, 1) for size in x.shape], x.dtype)
    return x if _is_readable(x) else call.copied(x)


def _is_readable(x: Tensor) -> bool:
    """Whether its rows are whole, aligned units of 8 elements."""
    return x.data_ptr() % 16 == 0 and Layout(tuple(x.shape), x.stride()).has_rows_in_chunks(UNIT)
