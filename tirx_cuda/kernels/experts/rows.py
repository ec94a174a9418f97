"""The kernels before, between and after the products. Each skips the routes that have no row."""

import math
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.arch import CHUNK, WARP_SIZE
from tirx_cuda.intrinsics.arithmetic import exp2_approx, max_nan, rcp_approx
from tirx_cuda.intrinsics.block import block_max
from tirx_cuda.intrinsics.memory import load_floats, load_vector, store_floats, store_vector
from tirx_cuda.tile.language import (
    Expr,
    assign,
    ceil_div,
    divide,
    do,
    flat_parameter,
    integers,
    keep,
    loop,
    pointing_to,
    registers,
    template,
    unrolled,
    variable,
    when,
)
from tirx_cuda.tile.tensors import GlobalTensor

_WARPS = 8
_OWN = 4  # a thread's neighbouring floats
_LARGEST_HALF = 2.0**14  # of a row that is scaled to fit float16
_LEAST_SCALE = 2.0**-126


def _start(blocks: Expr, warps: int = _WARPS) -> tuple[Expr, tile.Block]:
    tile.launch_early()
    T.device_entry()
    number, block = T.cta_id([blocks]), tile.Block(warps)
    block.await_previous_launch()
    return number, block


def _loaded(tensor: GlobalTensor, *index: Expr) -> list[Expr]:
    held = registers("held", (_OWN,), "float32")
    do(load_floats(values := [held[n] for n in range(_OWN)], T.address_of(tensor[index]), "often"))
    return values


@dataclass(frozen=True)
class GatherSpec:
    source: str
    target: str
    has_scales: bool


@template
def moe_gather(spec: GatherSpec) -> None:
    """A block copies a route's token to its row, with the token's scales."""
    routes, top_k, width = integers("routes", "top_k", "width")
    rows = flat_parameter("rows", "int32")
    x, to = (
        GlobalTensor.parameter(name, dtype, (routes, width))
        for name, dtype in (("x", spec.source), ("to", spec.target))
    )
    if spec.has_scales:
        shape = routes, *integers("scale_columns")
        scales, copies = (
            GlobalTensor.parameter(name, "float32", shape, any_strides=True) for name in ("scales", "copies")
        )
    route, block = _start(routes)
    row, token = keep("row", rows[route]), keep("token", divide(route, top_k)[0])
    with when(row >= 0):
        own = CHUNK // to.itemsize
        with loop(block.thread * own, width, block.threads * own) as column:
            target = T.address_of(to[row, column])
            if spec.source == spec.target:
                held = registers("words", (CHUNK // 4,), "uint32")
                words = [held[n] for n in range(CHUNK // 4)]
                do(load_vector(words, pointing_to("uint32", T.address_of(x[token, column]))))
                do(store_vector(pointing_to("uint32", target), words))
            else:
                do(store_floats(target, _loaded(x, token, column)))
        if spec.has_scales:
            with loop(block.thread, shape[1], block.threads) as column:
                assign(copies[row, column], scales[token, column])


def _silu(x: Expr) -> Expr:
    return x * rcp_approx(1 + exp2_approx(x * -math.log2(math.e)))


@dataclass(frozen=True)
class ActivationSpec:
    dtypes: tuple[str, ...]  # of both projections, the result, the experts and their weights
    weighs_inputs: bool
    scaled: tuple[bool, ...]  # whether an expert has a factor for its gate, up and down projections
    warps: int


@template
def moe_activate(spec: ActivationSpec) -> None:
    """A block makes a row's `silu(gate) * up`, and the factor for that route's result.

    A row of float16 is scaled to fit, and the factor undoes that.
    """
    routes, top_k, width, gate, first = integers("routes", "top_k", "width", "gate", "first_expert")
    rows, factors = flat_parameter("rows", "int32"), flat_parameter("factors", "float32")
    both, to, experts, weights = (
        GlobalTensor.parameter(name, dtype, (routes, width), any_strides=name in ("experts", "weights"))
        for name, dtype in zip(("both", "to", "experts", "weights"), spec.dtypes, strict=True)
    )
    scales: list[Any] = [
        exists and GlobalTensor.parameter(f"scale{n}", "float32", (routes,), any_strides=True)
        for n, exists in enumerate(spec.scaled)
    ]
    route, block = _start(routes, spec.warps)
    row, place = keep("row", rows[route]), divide(route, top_k)
    with when(row >= 0):
        expert, weight = T.Cast("int32", experts[place]) - first, T.Cast("float32", weights[place])
        of_gate, of_up, of_down = (
            variable(
                "factor",
                (scale[expert,] if scale else T.float32(1))
                * (weight if spec.weighs_inputs == (n < 2) else 1),
            )
            for n, scale in enumerate(scales)
        )

        def activated(column: Expr) -> list[Expr]:
            gates, ups = (_loaded(both, row, start + column) for start in (gate, width - gate))
            return [_silu(x * of_gate) * (y * of_up) for x, y in zip(gates, ups, strict=True)]

        shrink = variable("shrink", 1.0)
        if to.dtype == "float16":
            largest = variable("largest", 0.0)
            with loop(block.thread * _OWN, width, block.threads * _OWN) as column:
                for value in activated(column):
                    assign(largest, max_nan(largest, T.fabs(value)))
            step = keep("step", max_nan(block_max(largest) / _LARGEST_HALF, T.float32(_LEAST_SCALE)))
            assign(shrink, 1 / step)
            assign(of_down, of_down * step)
        with loop(block.thread * _OWN, width, block.threads * _OWN) as column:
            do(store_floats(T.address_of(to[row, column]), [x * shrink for x in activated(column)]))
        with when(block.thread == 0):
            assign(factors[route], of_down)


@dataclass(frozen=True)
class SumSpec:
    source: str
    target: str
    top_k: int


@template
def moe_sum(spec: SumSpec) -> None:
    """A token's results are added in the order of its routes."""
    tokens, width = integers("tokens", "width")
    rows, factors = flat_parameter("rows", "int32"), flat_parameter("factors", "float32")
    results, out = (
        GlobalTensor.parameter(name, dtype, (tokens, width))
        for name, dtype in (("results", spec.source), ("out", spec.target))
    )
    across = T.Bind(ceil_div(width, _WARPS * WARP_SIZE * _OWN))
    number, block = _start(tokens * across)
    token, part = divide(number, across)
    column = keep("column", (part * block.threads + block.thread) * _OWN)
    with when(column < width):
        total = [variable("total", 0.0) for _ in range(_OWN)]
        with unrolled(spec.top_k) as turn:  # with no branch, so that the loads overlap
            route = token * spec.top_k + turn
            row, factor = keep("row", rows[route]), keep("factor", factors[route])
            for own, value in zip(total, _loaded(results, T.max(row, 0), column), strict=True):
                assign(own, T.Select(row >= 0, own + factor * value, own))
        do(store_floats(T.address_of(out[token, column]), total))
