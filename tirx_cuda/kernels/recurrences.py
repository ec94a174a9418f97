"""Steps of recurrent layers. Each row of a state is on its own, and stays in eight threads' registers."""

import math
import numbers
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.intrinsics.arithmetic import exp2_approx
from tirx_cuda.intrinsics.memory import load_vector, store_floats
from tirx_cuda.intrinsics.warp import warp_sum
from tirx_cuda.kernels import checks
from tirx_cuda.kernels.launches import Copy, Launches, strided
from tirx_cuda.kernels.op import FLOATS, library_op
from tirx_cuda.tile.language import (
    Expr,
    assign,
    ceil_div,
    divide,
    do,
    integers,
    keep,
    loop,
    registers,
    template,
    variable,
    when,
)
from tirx_cuda.tile.tensors import GlobalTensor

_LANES, _VECTOR, _WARPS = 8, 4, 4  # of a row; a thread's neighbouring columns; of a block
_ROWS = _WARPS * WARP_SIZE // _LANES
_MOST_COLUMNS = 256
_LINEAR_FROM = 20.0  # where softplus is its operand, as in torch
_INTEGERS = (torch.int32, torch.int64)


@dataclass(frozen=True)
class _Spec:
    rule: str
    columns: int
    tensors: tuple[tuple[str, str, int], ...]  # each one's name, dtype and rank
    every_state: bool


class _Row:
    """Tensors of tokens are [batch, tokens, heads, ...]."""

    def __init__(
        self, spec: _Spec, tensors: dict[str, GlobalTensor], head: Expr, shared_head: Expr, row: Expr
    ) -> None:
        self.tensors, self.head, self.shared_head, self.row = tensors, head, shared_head, row
        self._starts = [
            first + tile.Block.current().lane % _LANES * _VECTOR
            for first in range(0, spec.columns, _LANES * _VECTOR)
        ]

    def number(self, name: str, *index: Expr) -> Expr:
        return keep(name, T.Cast("float32", self.tensors[name][index]))

    def vector(self, name: str, *index: Expr, exists: Expr = None) -> list[Expr]:
        """This thread's columns, or else zeros. They are read coherently, since `out` may be `state`."""
        tensor = self.tensors[name]
        held = registers(name, (len(self._starts), _VECTOR), tensor.dtype)
        for n, start in enumerate(self._starts):
            values = [held[n, j] for j in range(_VECTOR)]
            for value in () if exists is None else values:
                assign(value, T.Cast(tensor.dtype, T.float32(0)))
            with nullcontext() if exists is None else when(exists):
                do(load_vector(values, T.address_of(tensor[(*index, start)])))
        return [
            variable(name, T.Cast("float32", held[n, j]))
            for n in range(len(self._starts))
            for j in range(_VECTOR)
        ]

    def store(self, values: Sequence[Expr], *index: Expr) -> None:
        for n, start in enumerate(self._starts):
            do(
                store_floats(
                    T.address_of(self.tensors["out"][(*index, self.head, self.row, start)]),
                    list(values[n * _VECTOR :][:_VECTOR]),
                )
            )


def _dot(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    return keep("dot", warp_sum(sum((x * y for x, y in zip(a[1:], b[1:], strict=True)), a[0] * b[0]), _LANES))


def _softplus(x: Expr) -> Expr:
    return keep("softplus", T.Select(x > _LINEAR_FROM, x, T.log1p(T.exp(x))))


def _delta(own: _Row, state: Sequence[Expr], *token: Expr) -> Expr:
    q, k = (own.vector(name, *token, own.shared_head) for name in "qk")
    a, b, v = (
        own.number("a", *token, own.head),
        own.number("b", *token, own.head),
        own.number("v", *token, own.head, own.row),
    )
    decay = keep(
        "decay", T.exp(-T.exp(own.number("A_log", own.head)) * _softplus(a + own.number("dt_bias", own.head)))
    )
    change = keep("change", (v - decay * _dot(state, k)) / (1 + T.exp(-b)))
    for value, key in zip(state, k, strict=True):
        assign(value, decay * value + change * key)
    return _dot(state, q)


def _mamba(own: _Row, state: Sequence[Expr], *token: Expr) -> Expr:
    place = own.head, own.row
    (b, c), rates = (own.vector(name, *token, own.shared_head) for name in "BC"), own.vector("A", *place)
    x, dt = (
        own.number("x", *token, *place),
        _softplus(own.number("dt", *token, *place) + own.number("dt_bias", *place)),
    )
    in_base_2 = keep("step", dt * math.log2(math.e))
    for value, rate, gate in zip(state, rates, b, strict=True):
        assign(value, value * exp2_approx(rate * in_base_2) + dt * x * gate)
    return _dot(state, c) + x * own.number("D", *place)


_RULES: dict[str, Callable[..., Expr]] = {"delta": _delta, "mamba": _mamba}
_VECTORS = ("state", "out", "q", "k", "A", "B", "C")  # whose rows are read whole


@template
def recurrence(spec: _Spec) -> None:
    sequences, tokens, slots, heads, sharing, rows = integers(
        "sequences", "tokens", "slots", "heads", "sharing", "rows"
    )
    scale = T.arg("scale", T.float32())
    tensors = {
        name: GlobalTensor.parameter(name, dtype, [0] * rank, any_strides=name not in _VECTORS)
        for name, dtype, rank in spec.tensors
    }
    parts, is_ragged = T.Bind(ceil_div(rows, _ROWS)), "indptr" in tensors
    tile.launch_early()
    T.device_entry()
    number, block = T.cta_id([(sequences + 2 * is_ragged) * heads * parts]), tile.Block(_WARPS)
    block.await_previous_launch()
    (sequence, head), part = divide(divide(number, parts)[0], heads), divide(number, parts)[1]
    sequence, head, row = (
        keep("sequence", sequence - int(is_ragged)),
        keep("head", head),
        keep("row", part * _ROWS + block.thread // _LANES),
    )
    own = _Row(spec, tensors, head, keep("shared", divide(head, sharing)[0]), row)

    def entry(name: str, place: Expr, low: int, high: Expr) -> Expr:
        return keep(
            name,
            T.Cast(
                "int32",
                T.min(T.max(T.Cast("int64", tensors[name][place,]), T.int64(low)), T.Cast("int64", high)),
            ),
        )

    batch, first, end, slot = sequence, 0, tokens, sequence
    if is_ragged:  # the tokens before the first sequence, and those after the last, have no slot
        ends = [entry("indptr", T.min(T.max(sequence + n, 0), sequences), 0, tokens) for n in range(2)]
        batch, first, end = (
            0,
            T.Select(sequence < 0, 0, ends[0]),
            T.Select(sequence == sequences, tokens, ends[1]),
        )
    has_slot = tirx.all(sequence >= 0, sequence < sequences)
    if "indices" in tensors:
        slot = entry("indices", T.min(T.max(sequence, 0), sequences - 1), -1, slots)
    has_slot = keep("has_slot", tirx.all(has_slot, slot >= 0, slot < slots))

    with when(row < rows):  # alike in all of a warp
        state = own.vector("state", slot, head, row, exists=has_slot)
        with loop(first, end) as token:
            result = keep("result", _RULES[spec.rule](own, state, batch, token) * scale)
            with when(block.lane % _LANES == 0):
                assign(
                    tensors["y"][batch, token, head, row],
                    T.Cast(tensors["y"].dtype, T.Select(has_slot, result, 0.0)),
                )
            if spec.every_state:
                own.store([T.Select(has_slot, x, 0.0) for x in state], batch, token)
        if not spec.every_state:
            with when(has_slot):
                own.store(state, slot)


def _run(
    rule: str,
    call: Launches,
    given: dict[str, Tensor],
    shapes: dict[str, Any],
    y: Tensor,
    scale: float,
    every_state: bool,
) -> Launches:
    """`y` is the second result. It and the tensors of tokens are [batch, tokens, heads, ...]."""
    state, (batch, tokens, heads, rows), shared = (
        given["state"],
        y.shape,
        given["q" if rule == "delta" else "B"].shape[2],
    )
    sequences = max(len(given["indptr"]) - 1, 0) if "indptr" in given else batch
    columns, slots = state.shape[3], len(state) if "indices" in given else sequences
    shapes |= {"state": (slots, heads, rows, columns), "indptr": (sequences + 1,), "indices": (sequences,)}
    for name, tensor in given.items():
        checks.dtype_among(name, tensor, _INTEGERS if name in ("indptr", "indices") else FLOATS)
        if tensor.shape != shapes[name]:
            sizes = [size for size in shapes[name] if size != 1]
            raise LaunchError(f"{name} does not fit the other tensors: its sizes but 1 must be {sizes}")
    if (
        columns % (_LANES * _VECTOR)
        or not 0 < columns <= _MOST_COLUMNS
        or not shared
        or heads % shared
        or rows % _VECTOR
    ):
        raise LaunchError(
            f"a state has a multiple of {_VECTOR} rows and of {_LANES * _VECTOR} columns, "
            f"up to {_MOST_COLUMNS}; and the heads that share keys make equal groups"
        )
    if y.numel() and not (slots and sequences):
        raise LaunchError("there are tokens, but no states")
    if max((sequences + 2) * heads * rows, tokens, slots) > checks.MAX_EXTENT:
        raise LaunchError(f"it takes up to {checks.MAX_EXTENT} tokens, and as many rows of states")
    out = call.result
    assert out is not None
    is_in_place = (out.data_ptr(), out.stride()) == (state.data_ptr(), state.stride()) and not every_state
    others = [x for x in given.values() if x is not state or not is_in_place]
    with call.writing(out, checks.is_in_chunks(out) and not checks.overlaps(out, *others)) as written:
        if ("indices" in given or not y.numel()) and not every_state and not (is_in_place and written is out):
            call.steps.append(Copy(written, state))
        if y.numel():
            tensors = {
                name: x if name not in _VECTORS or checks.is_in_chunks(x) else call.copied(x)
                for name, x in given.items()
            }
            tensors |= {"out": written.view(*y.shape, columns) if every_state else written, "y": y}
            spec = _Spec(
                rule,
                columns,
                tuple((name, name_of(x.dtype), x.ndim) for name, x in tensors.items()),
                every_state,
            )
            call.launch(
                recurrence,
                spec,
                sequences,
                tokens,
                slots,
                heads,
                heads // shared,
                rows,
                scale,
                *(arg for x in tensors.values() for arg in strided(x)),
            )
    return call


def _results(state: Tensor, values: Tensor, every_state: bool = False) -> list[tuple[Any, torch.dtype]]:
    return [
        ((*values.shape, state.shape[-1]) if every_state else state.shape, state.dtype),
        (values.shape, values.dtype),
    ]


@library_op(None, lambda state, q, k, v, *rest: _results(state, v, rest[-2]), several=True)
def gated_delta_rule(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    *,
    scale: float | None = None,
    indptr: Tensor | None = None,
    indices: Tensor | None = None,
    every_state: bool = False,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Launches:
    """The new state, and each token's result. `out=state` updates in place.

    For each token, a head's state `S` decays by `exp(-exp(A_log) * softplus(a + dt_bias))`, and then gains
    `sigmoid(b) * outer(v - S @ k, k)`. The result is `scale * S @ q`, by default with `key size ** -0.5`.

    state: [sequences, heads, value size, key size].
    q, k, v: [sequences, tokens, heads, size]. `q` and `k` may have fewer heads.
    a, b: [sequences, tokens, heads]. `A_log` and `dt_bias` have one for each head.
    indptr: where each sequence's tokens start. Those five tensors then have no first axis.
    indices: each sequence's own place in `state`. One that is out of range changes nothing, and gives zeros.
    every_state: gives the state after each token, in place of the last.
    """
    by_token = {"q": q, "k": k, "v": v, "a": a, "b": b}
    given = checks.present(
        state=state, **by_token, A_log=A_log, dt_bias=dt_bias, optional={"indptr": indptr, "indices": indices}
    )
    call = Launches(given, out, arch)
    if (
        state.ndim != 4
        or not q.ndim == v.ndim == 3 + (indptr is None)
        or (indptr is not None and indptr.ndim != 1)
    ):
        raise LaunchError("state, q and v have 4 axes; or with an indptr of 1 axis, q and v have 3")
    if not (scale is None or (isinstance(scale, numbers.Real) and math.isfinite(scale))):
        raise LaunchError(f"scale must be a finite number, not {scale!r}")
    call.output(*_results(state, v, every_state)[0])
    y = call.also_output(v.shape, v.dtype)
    if indptr is not None:
        y, given = y.unsqueeze(0), given | {name: x.unsqueeze(0) for name, x in by_token.items()}
    shapes = dict.fromkeys("qk", (*y.shape[:2], q.shape[-2], state.shape[3])) | dict.fromkeys(
        "ab", y.shape[:3]
    )
    shapes |= {"v": y.shape, "A_log": y.shape[2:3], "dt_bias": y.shape[2:3]}
    return _run(
        "delta",
        call,
        given,
        shapes,
        y,
        max(state.shape[3], 1) ** -0.5 if scale is None else float(scale),
        bool(every_state),
    )


@library_op(None, lambda state, x, *_: _results(state, x), several=True)
def mamba_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    *,
    indices: Tensor | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Launches:
    """Mamba's state update for one token: the new state, and the result. `out=state` updates in place.

    With `d = softplus(dt + dt_bias)`, a state `S` becomes `S * exp(A * d) + outer(d * x, B)`, and the
    result is `S @ C + D * x`.

    state, A: [batch, heads, size, state size], and the same without the batch.
    x, dt, D, dt_bias: [batch, heads, size], and the last two without the batch.
    B, C: [batch, groups, state size].
    indices: as in `gated_delta_rule`.
    """
    by_token = {"x": x, "dt": dt, "B": B, "C": C}
    given = checks.present(state=state, **by_token, A=A, D=D, dt_bias=dt_bias, optional={"indices": indices})
    call = Launches(given, out, arch)
    if state.ndim != 4 or any(each.ndim != 3 for each in by_token.values()):
        raise LaunchError("state has 4 axes, and x, dt, B and C have 3")
    call.output(state.shape, state.dtype)
    y = call.also_output(x.shape, x.dtype).unsqueeze(1)
    shapes: dict[str, Any] = dict.fromkeys(("x", "dt"), y.shape) | dict.fromkeys(
        ("D", "dt_bias"), y.shape[2:]
    )
    shapes |= dict.fromkeys("BC", (*y.shape[:2], B.shape[1], state.shape[3])) | {"A": state.shape[1:]}
    return _run(
        "mamba",
        call,
        given | {name: each.unsqueeze(1) for name, each in by_token.items()},
        shapes,
        y,
        1.0,
        False,
    )
