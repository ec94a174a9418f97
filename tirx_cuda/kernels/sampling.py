"""`sample`, which draws tokens by rejection and sorts nothing.

A token's key is its probability's bits and then its place, so keys have a stable sort's order. A block draws
a token, and counts those before it. If the filters drop it they drop all after it too, so the block draws
again from those before. Each sweep reads only the vectors that may still hold such a token.
"""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.arch import MAX_THREADS_PER_BLOCK, WARP_SIZE
from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.intrinsics.block import block_max, block_min, block_scan, block_sum
from tirx_cuda.intrinsics.memory import load_floats
from tirx_cuda.kernels import checks
from tirx_cuda.kernels.launches import Launches, strided
from tirx_cuda.kernels.op import FLOATS, library_op
from tirx_cuda.tile.language import (
    Expr,
    assign,
    ceil_div,
    constant,
    divide,
    do,
    either,
    flat_parameter,
    integers,
    keep,
    loop,
    registers,
    template,
    unrolled,
    variable,
    when,
)
from tirx_cuda.tile.tensors import GlobalTensor

_MOST_TOKENS = MAX_THREADS_PER_BLOCK**2  # so that the block can draw from one thread's share at once
_AT_ONCE = 4  # vectors that a thread loads
_POSITIVE = 2**32  # the least key of a token that can be drawn
_WEYL, _MIXERS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)  # SplitMix64's


@dataclass(frozen=True)
class _Spec:
    dtype: str
    vector: int
    warps: int
    top_k: str | None  # the dtype of one for each row
    top_p: str | None


class _Part(NamedTuple):
    """A thread's tokens from some key up."""

    count: Expr
    mass: Expr
    vectors: Expr  # a bit for each of its vectors, modulo 64, that holds any

    def assign(self, other: "_Part") -> None:
        for pair in zip(self, other, strict=True):
            assign(*pair)


class _Row:
    def __init__(self, spec: _Spec, probs: GlobalTensor, number: Expr, seed: Expr) -> None:
        self._vector, self._probs, self._number, self._block = (
            spec.vector,
            probs,
            number,
            tile.Block.current(),
        )
        self._steps = keep("steps", ceil_div(probs.shape[1], self._block.threads * spec.vector))
        self._state = variable("state", T.Cast("uint64", seed) + (T.Cast("uint64", number) << T.uint64(32)))

    def sweep(self, vectors: Expr, floor: Expr, see: Callable[[Expr, Expr], None] = lambda *_: None) -> _Part:
        """`see` gets each value that is read, and its key."""
        part = _Part(variable("count", 0), variable("mass", 0.0), variable("vectors", T.uint64(0)))
        held, size = registers("held", (_AT_ONCE, self._vector), "float32"), self._probs.shape[1]
        with loop(0, self._steps, _AT_ONCE) as first:
            shift = keep("shift", T.Cast("uint64", first % 64))
            live = keep("live", T.Cast("int32", vectors >> shift & T.uint64(2**_AT_ONCE - 1)))
            with when(live != 0):
                with unrolled(_AT_ONCE) as n:
                    values, start = (
                        [held[n, j] for j in range(self._vector)],
                        self._start(first + n, self._block.thread),
                    )
                    for value in values:
                        assign(value, T.float32(0))
                    with when(tirx.all(live >> n & 1 != 0, start < size)):
                        do(load_floats(values, T.address_of(self._probs[self._number, start]), "often"))
                with unrolled(_AT_ONCE) as n:
                    before = keep("before", part.count)
                    with unrolled(self._vector) as j:
                        key = keep("key", _key(held[n, j], self._start(first + n, self._block.thread) + j))
                        see(held[n, j], key)
                        with when(key >= floor):
                            part.assign(_Part(part.count + 1, part.mass + held[n, j], part.vectors))
                    assign(
                        part.vectors,
                        part.vectors | T.Cast("uint64", part.count > before) << shift + T.Cast("uint64", n),
                    )
        return part

    def draw(self, part: _Part, floor: Expr) -> tuple[Expr, Expr]:
        """A token and its key: first a thread, and then one of that thread's."""
        owner = self._pick(part.mass)

        def token(place: Expr) -> Expr:
            step, within = divide(place, self._vector)
            return keep("token", self._start(step, owner) + within)

        def value(token: Expr) -> Expr:
            return keep(
                "value",
                T.if_then_else(
                    token < self._probs.shape[1], T.Cast("float32", self._probs[self._number, token]), 0.0
                ),
            )

        weight = value(own := token(self._block.thread))
        chosen = token(self._pick(keep("weight", T.Select(_key(weight, own) >= floor, weight, 0.0))))
        return chosen, keep("key", _key(value(chosen), chosen))

    def _start(self, step: Expr, thread: Expr) -> Expr:
        return (step * self._block.threads + thread) * self._vector

    def _pick(self, weight: Expr) -> Expr:
        """A thread, as likely as its weight. However the sums round, it is one that has some."""
        before = keep("before", block_scan(weight, exclusive=True))
        target = keep("target", block_sum(weight) * self._uniform())
        return keep(
            "picked", block_max(T.Select(tirx.all(weight > 0, before <= target), self._block.thread, 0))
        )

    def _uniform(self) -> Expr:
        assign(self._state, self._state + constant(_WEYL, "uint64"))
        bits = variable("bits", self._state)
        for shift, mixer in zip((30, 27), _MIXERS, strict=True):
            assign(bits, (bits ^ bits >> T.uint64(shift)) * constant(mixer, "uint64"))
        return T.Cast("float32", T.Cast("int32", bits >> T.uint64(40))) * constant(2.0**-24, "float32")


def _key(value: Expr, token: Expr) -> Expr:
    return T.Cast("uint64", T.reinterpret("uint32", T.fabs(value))) << T.uint64(32) | T.Cast(
        "uint64", _MOST_TOKENS * 8 - token
    )


@template
def sample_rows(spec: _Spec) -> None:
    shape = rows, _ = integers("rows", "tokens")
    probs, out = (
        GlobalTensor.parameter("probs", spec.dtype, shape),
        GlobalTensor.parameter("out", "int64", (rows,), any_strides=True),
    )
    seed, for_all = flat_parameter("seed", "int64"), (T.arg("k", T.int64()), T.arg("p", T.float32()))
    for_each = [
        dtype and GlobalTensor.parameter(name, dtype, (rows,), any_strides=True)
        for name, dtype in (("top_k", spec.top_k), ("top_p", spec.top_p))
    ]
    tile.launch_early()
    T.device_entry()
    number, block = T.cta_id([rows]), tile.Block(spec.warps)
    block.await_previous_launch()
    row = _Row(spec, probs, number, seed[0])
    k, p = (
        keep("limit", T.Cast(x.ty.dtype, each[number,]) if each else x)
        for x, each in zip(for_all, for_each, strict=True)
    )

    floor, top, least = (
        variable("floor", T.uint64(_POSITIVE)),
        variable("top", T.uint64(0)),
        variable("least", 0.0),
    )

    def see(value: Expr, key: Expr) -> None:
        assign(top, T.max(top, key))
        assign(least, T.min(least, value))

    part = row.sweep(constant(2**64 - 1, "uint64"), floor, see)
    total = variable("total", block_sum(T.Select(least < 0, constant(math.inf, "float32"), part.mass)))
    count, chosen = variable("left", block_sum(part.count)), variable("chosen", T.int64(-1))
    k = keep("k", T.Cast("int32", T.Select(k > 0, T.min(k, T.int64(_MOST_TOKENS)), T.int64(_MOST_TOKENS))))
    with when(tirx.all(total > 0, total < constant(math.inf, "float32"))):
        with when(tirx.all(count > k, p < 1)):  # top-p is of what top-k keeps, so bisect for that
            ceiling, middle = (
                variable("ceiling", block_max(top) + T.uint64(1)),
                variable("middle", T.max(block_min(top), floor)),
            )
            with T.While(count > k):
                upper = row.sweep(part.vectors, middle)
                found = keep("found", block_sum(upper.count))
                with either(found >= k) as (enough, too_few):
                    with enough:
                        part.assign(upper)
                        assign(floor, middle)
                        assign(count, found)
                    with too_few:
                        assign(ceiling, middle)
                assign(middle, floor + (ceiling - floor >> T.uint64(1)))
            assign(total, block_sum(part.mass))
        most = keep("most", T.Select(p < 1, T.max(p, 0.0) * total, constant(math.inf, "float32")))
        with T.While(chosen < 0):
            token, key = row.draw(part, floor)
            assign(chosen, T.Cast("int64", token))
            with when(tirx.any(count > k, p < 1)):
                assign(floor, key + T.uint64(1))
                part.assign(row.sweep(part.vectors, floor))
                earlier, mass = (keep("earlier", block_sum(x)) for x in part[:2])
                assign(chosen, T.Select(tirx.all(earlier < k, mass <= most), chosen, T.int64(-1)))
    with when(block.thread == 0):
        assign(out[number,], chosen)


def sample(
    probs: Tensor,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = None,
    *,
    generator: torch.Generator | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A token in int64 for each row of `probs` [rows, vocabulary], which need not add up to 1.

    A row with nothing to draw, or with a value that is negative or not finite, gives -1.

    top_k: only so many of the likeliest are kept; among equals, the first. 0 keeps all.
    top_p: then only the likeliest, up to the one that takes their share of what is left past this.
    Each is a number, or a tensor with one for each row.
    """
    with checks.naming("sample"):
        if not torch.is_tensor(probs) or not isinstance(generator, torch.Generator | None):
            raise LaunchError("probs must be a torch tensor, and generator a torch.Generator")
    seed = torch.randint(2**63 - 1, (1,), generator=generator, device=(generator or probs).device).to(
        probs.device
    )
    for_each = [x if torch.is_tensor(x) else None for x in (top_k, top_p)]
    for_all = [default if x is None or torch.is_tensor(x) else x for x, default in ((top_k, 0), (top_p, 1.0))]
    return _sample(probs, seed, *for_each, *for_all, arch, out)  # type: ignore[no-any-return,call-arg,arg-type]


@library_op(None, lambda probs, *_: (probs.shape[:1], torch.int64))
def _sample(
    probs: Tensor,
    seed: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    k: int,
    p: float,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Launches:
    given = checks.present(probs=probs, seed=seed, optional={"top_k": top_k, "top_p": top_p})
    call = Launches(given, out, arch)
    checks.dtype_among("probs", probs, FLOATS)
    if probs.ndim != 2 or not 0 < probs.shape[1] <= _MOST_TOKENS or len(probs) > checks.MAX_EXTENT:
        raise LaunchError(
            f"probs has shape {tuple(probs.shape)}; it must be [rows, 1 to {_MOST_TOKENS} tokens]"
        )
    checks.integer("top_k", k, -1, 2**63 - 1)
    if not (isinstance(p, numbers.Real) and 0 <= p <= 1):
        raise LaunchError(f"top_p must be from 0 to 1, not {p!r}")
    limits: list[Any] = []
    for name, dtypes in ("top_k", (torch.int32, torch.int64)), ("top_p", (*FLOATS, torch.float64)):
        if name in given:
            checks.dtype_among(name, given[name], dtypes)
            checks.shape_is(name, given[name], probs.shape[:1] if given[name].ndim else ())
            limits += strided(given[name].expand(len(probs)))
    (rows, tokens), result = probs.shape, call.output(probs.shape[:1], torch.int64)
    if rows:
        source = probs if probs.stride(1) == 1 else call.copied(probs)
        vector = math.gcd(4, tokens, source.stride(0), source.data_ptr() // source.itemsize)
        warps = 4 if tokens <= (4 * WARP_SIZE) ** 2 // 2 else WARP_SIZE
        spec = _Spec(
            name_of(probs.dtype),
            vector,
            warps,
            *(None if x is None else name_of(x.dtype) for x in (top_k, top_p)),
        )
        with call.writing(result, not checks.overlaps(result, *given.values())) as written:
            call.launch(
                sample_rows,
                spec,
                rows,
                tokens,
                *strided(source),
                *strided(written),
                seed,
                int(k),
                float(p),
                *limits,
            )
    return call
