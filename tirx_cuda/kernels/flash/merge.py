"""The kernel that merges the results of split keys, each weighed by its share of the whole softmax."""

import math
from dataclasses import dataclass

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.intrinsics.arithmetic import exp2_approx
from tirx_cuda.intrinsics.memory import load_vector, store_floats
from tirx_cuda.intrinsics.warp import warp_max, warp_sum
from tirx_cuda.kernels.flash.config import MOST_SPLITS
from tirx_cuda.kernels.flash.scores import LOG2_E
from tirx_cuda.tile.language import (
    Expr,
    assign,
    ceil_div,
    constant,
    divide,
    do,
    integers,
    keep,
    loop,
    registers,
    template,
    unrolled,
    when,
)
from tirx_cuda.tile.schedule import Divisor
from tirx_cuda.tile.tensors import GlobalTensor

_WARPS = 4
_OWN = 4  # a thread's columns
_AT_ONCE = 8  # splits


@dataclass(frozen=True)
class MergeSpec:
    dtype: str
    width: int
    has_lse: bool


@template
def attention_merge(spec: MergeSpec) -> None:
    """A warp merges up to 128 columns of one row."""
    batch, heads, queries, splits = integers("batch", "heads", "queries", "splits")
    lse_scale, if_unseen = (T.arg(name, T.float32()) for name in ("lse_scale", "if_unseen"))
    parts = GlobalTensor.parameter("parts", "float32", (splits * batch, heads, queries, spec.width))
    logs = GlobalTensor.parameter("logs", "float32", (2 * splits * batch, heads, queries), any_strides=True)
    out = GlobalTensor.parameter("out", spec.dtype, (batch, *parts.shape[1:]))
    lse = GlobalTensor.parameter("lse", "float32", out.shape[:3], any_strides=True) if spec.has_lse else None
    across = -(-spec.width // (_OWN * WARP_SIZE))
    count = T.Bind(batch * heads * queries * across)
    by_heads, by_queries = Divisor(heads), Divisor(queries)
    tile.launch_early()

    T.device_entry()
    number, block = T.cta_id([ceil_div(count, _WARPS)]), tile.Block(_WARPS)
    block.await_previous_launch()
    with when(number * _WARPS + block.warp < count):
        row, part = divide(number * _WARPS + block.warp, across)
        sequence, query = by_queries.divide(row)
        (own, head), column = (
            by_heads.divide(sequence),
            keep("column", (part * WARP_SIZE + block.lane) * _OWN),
        )
        held = [first + block.lane for first in range(0, MOST_SPLITS, WARP_SIZE)]  # this lane's splits

        def term(split: Expr, which: int) -> Expr:
            found = logs[2 * (split * batch + own) + which, head, query]
            return keep("term", T.if_then_else(split < splits, found, constant(-math.inf, "float32")))

        terms = [(term(split, 0), term(split, 1)) for split in held]
        top = keep("top", warp_max(T.max(*(first for first, _ in terms))))
        weights = [keep("weight", exp2_approx((first - top + second) * LOG2_E)) for first, second in terms]
        total = keep("total", warp_sum(weights[0] + weights[1]))
        ends = (
            T.Select(second == constant(-math.inf, "float32"), 0, split + 1)
            for split, (_, second) in zip(held, terms, strict=True)
        )
        sums, values = registers("sums", (_OWN,), "float32"), registers("values", (_AT_ONCE, _OWN), "float32")
        with unrolled(_OWN) as j:
            assign(sums[j], T.float32(0))
        with loop(0, keep("end", warp_max(T.max(*ends))), _AT_ONCE) as first:
            shares = []
            for n in range(_AT_ONCE):
                given = T.uint32(2**32 - 1), T.Select(first < WARP_SIZE, *weights), first + n
                shares.append(keep("share", T.call_extern("float32", "__shfl_sync", *given)))
                with unrolled(_OWN) as j:
                    assign(values[n, j], T.float32(0))
                with when(tirx.all(shares[n] > 0, column < spec.width)):
                    source = T.address_of(parts[(first + n) * batch + own, head, query, column])
                    do(load_vector([values[n, j] for j in range(_OWN)], source))
            for n, share in enumerate(shares):
                with unrolled(_OWN) as j:
                    assign(sums[j], sums[j] + share * values[n, j])
        with when(column < spec.width):
            factor = keep("factor", T.Select(total == 0, if_unseen, 1 / total))
            do(
                store_floats(
                    T.address_of(out[own, head, query, column]), [sums[j] * factor for j in range(_OWN)]
                )
            )
        if lse:
            with when(column == 0):
                assign(lse[own, head, query], (T.log(total) + top) * lse_scale)
