"""The kernel that chooses each token's routes, and sorts them. Route `r` is token `r // top_k`'s."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.arch import MAX_THREADS_PER_BLOCK, WARP_SIZE
from tirx_cuda.intrinsics.block import block_scan
from tirx_cuda.intrinsics.warp import warp_max, warp_min, warp_sum
from tirx_cuda.tile.language import (
    Expr,
    assign,
    constant,
    divide,
    do,
    flat_parameter,
    integers,
    keep,
    loop,
    template,
    variable,
    when,
)
from tirx_cuda.tile.tensors import GlobalTensor

MOST_EXPERTS, MOST_ROUTES = MAX_THREADS_PER_BLOCK, WARP_SIZE  # in all; and of one token

_TAKEN = -(2**31)  # below every rank
_LEAST_TOTAL = 1e-20


@dataclass(frozen=True)
class Choice:
    routing: str
    dtype: str  # of the logits
    experts: int
    bias: str | None  # its dtype
    groups: int


@dataclass(frozen=True)
class RoutingSpec:
    choice: Choice | None  # None if the routes are given
    dtype: str  # of their experts
    warps: int
    sorts: bool  # which takes a grid of one block


@template
def moe_route(spec: RoutingSpec) -> None:
    """A warp takes a token."""
    blocks, tokens, top_k = integers("blocks", "tokens", "top_k")
    experts = GlobalTensor.parameter("experts", spec.dtype, (tokens, top_k), any_strides=True)
    router = _Router(spec.choice, experts) if spec.choice else None
    sorter = _Sorter(experts) if spec.sorts else None
    tile.launch_early()
    T.device_entry()
    number, block = T.cta_id([blocks]), tile.Block(spec.warps)
    block.await_previous_launch()
    if router:
        with loop(number * spec.warps + block.warp, tokens, blocks * spec.warps) as token:
            router.choose(token)
    if sorter:
        sorter.sort()


class _Router:
    def __init__(self, choice: Choice, experts: GlobalTensor) -> None:
        self._choice, self._experts, shape = choice, experts, (experts.shape[0], choice.experts)
        self._logits = GlobalTensor.parameter("logits", choice.dtype, shape, any_strides=True)
        self._weights = GlobalTensor.parameter("weights", "float32", experts.shape)
        (self._kept,), self._scale = integers("kept_groups"), T.arg("scale", T.float32())
        if choice.bias:
            self._bias = GlobalTensor.parameter("bias", choice.bias, shape[1:], any_strides=True)

    def choose(self, token: Expr) -> None:
        choice, lane, top_k = self._choice, tile.Block.current().lane, self._experts.shape[1]
        own = [first + lane for first in range(0, choice.experts, WARP_SIZE)]
        scores = [keep("score", self._score(token, T.min(x, choice.experts - 1))) for x in own]
        ranks = [
            variable("rank", T.Select(x < choice.experts, _rank(score), _TAKEN))
            for x, score in zip(own, scores, strict=True)
        ]
        if choice.groups > 1:
            self._drop_groups(own, ranks)
        chosen = variable("chosen", 0)
        with loop(0, top_k) as turn:
            assign(chosen, T.Select(turn == lane, _take(own, ranks)[0], chosen))

        logit, exists = keep("logit", T.Cast("float32", self._logits[token, chosen])), lane < top_k
        if choice.routing == "softmax":
            weight = T.exp(
                logit - keep("top", warp_max(T.Select(exists, logit, constant(-math.inf, "float32"))))
            )
        else:
            weight = _sigmoid(logit)
        weight = keep("weight", T.Select(exists, weight, 0.0))
        if choice.routing != "llama4":
            weight = keep("weight", weight / (warp_sum(weight) + _LEAST_TOTAL))
        with when(exists):
            assign(self._experts[token, lane], chosen)
            assign(self._weights[token, lane], weight * self._scale)

    def _score(self, token: Expr, expert: Expr) -> Expr:
        logit = T.Cast("float32", self._logits[token, expert])
        score = _sigmoid(logit) if self._choice.routing == "deepseek" else logit
        return score + T.Cast("float32", self._bias[expert,]) if self._choice.bias else score

    def _drop_groups(self, own: Sequence[Expr], ranks: Sequence[Expr]) -> None:
        """Those whose two best scores have the largest sums are kept."""
        lane, size = tile.Block.current().lane, self._choice.experts // self._choice.groups
        merit, kept = variable("merit", _TAKEN), variable("kept", T.uint32(0))
        with loop(0, self._choice.groups) as group:
            members = [
                variable("member", T.Select(x // size == group, rank, _TAKEN))
                for x, rank in zip(own, ranks, strict=True)
            ]
            first, second = (_score_of(_take(own, members)[1]) for _ in range(2))
            assign(merit, T.Select(group == lane, _rank(keep("sum", first + second)), merit))
        with loop(0, self._kept):
            assign(kept, kept | T.uint32(1) << T.Cast("uint32", _take([lane], [merit])[0]))
        for x, rank in zip(own, ranks, strict=True):
            is_kept = kept >> T.Cast("uint32", T.min(x // size, WARP_SIZE - 1)) & T.uint32(1)
            assign(rank, T.Select(is_kept > 0, rank, _TAKEN))


def _take(numbers: Sequence[Expr], ranks: Sequence[Expr]) -> tuple[Expr, Expr]:
    """Removes the warp's highest rank, the first among equals. Gives its number, and the rank."""
    best = keep("best", warp_max(functools.reduce(T.max, ranks)))
    found = (T.Select(rank == best, x, MOST_EXPERTS) for x, rank in zip(numbers, ranks, strict=True))
    first = keep("first", warp_min(functools.reduce(T.min, found)))
    for x, rank in zip(numbers, ranks, strict=True):
        assign(rank, T.Select(x == first, _TAKEN, rank))
    return first, best


def _rank(score: Expr) -> Expr:
    """An integer with the same order. NaN is the highest, as in `torch.topk`."""
    bits = T.Select(score == 0, 0, T.reinterpret("int32", score))  # -0.0 ties with 0.0
    return T.Select(T.isnan(score), 2**31 - 1, _flipped(bits))


def _score_of(rank: Expr) -> Expr:
    return T.reinterpret("float32", _flipped(rank))


def _flipped(bits: Expr) -> Expr:
    return bits ^ (bits >> 31 & 2**31 - 1)


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + T.exp(-x))


class _Sorter:
    """Finds each route's row in the products, or -1 if its expert is not local; and each expert's end."""

    def __init__(self, experts: GlobalTensor) -> None:
        self._experts, (self._first, self._count) = experts, integers("first_expert", "local_experts")
        self._rows, self._ends = flat_parameter("rows", "int32"), flat_parameter("ends", "int32")

    def sort(self) -> None:
        block, (tokens, top_k) = tile.Block.current(), self._experts.shape
        counts, thread = block.alloc((block.threads,), "int32"), block.thread
        assign(counts[thread], 0)
        do(T.cuda.cta_sync())
        with loop(thread, tokens * top_k, block.threads) as route:
            expert, is_local = self._local(route)
            assign(self._rows[route], -1)
            with when(is_local):  # a row's place among its expert's changes no result
                assign(self._rows[route], T.cuda.atomic_add(T.address_of(counts[expert]), 1))
        do(T.cuda.cta_sync())
        end = keep("end", block_scan(counts[thread]))
        assign(counts[thread], end - counts[thread])
        with when(thread < self._count):
            assign(self._ends[thread], end)
        do(T.cuda.cta_sync())
        with loop(thread, tokens * top_k, block.threads) as route:
            expert, is_local = self._local(route)
            with when(is_local):
                assign(self._rows[route], self._rows[route] + counts[expert])

    def _local(self, route: Expr) -> tuple[Expr, Expr]:
        given = self._experts[divide(route, self._experts.shape[1])]
        expert = keep("expert", T.Cast("int64", given) - T.Cast("int64", self._first))
        return T.Cast("int32", expert), tirx.all(expert >= 0, expert < T.Cast("int64", self._count))
