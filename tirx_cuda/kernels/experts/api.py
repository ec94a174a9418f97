"""`moe` and `route`."""

import math
import numbers
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels import checks
from tirx_cuda.kernels.experts import rows as templates
from tirx_cuda.kernels.experts.routing import MOST_EXPERTS, MOST_ROUTES, Choice, RoutingSpec, moe_route
from tirx_cuda.kernels.launches import Launches, strided
from tirx_cuda.kernels.matmul.product import FP8, Factor, Product
from tirx_cuda.kernels.matmul.scaled import FP4, NATIVE_DEPTHS
from tirx_cuda.kernels.matmul.spec import Scales
from tirx_cuda.kernels.matmul.widened import Widened
from tirx_cuda.kernels.op import FLOATS, HALVES, Benchmark, library_op

_ROUTINGS = ("softmax", "deepseek", "llama4")
_INTEGERS = (torch.int16, torch.int32, torch.int64)
_BLOCK = 128  # of fp8 values with one scale, each way
_GRAIN = 32  # of both widths
_NARROW = 2048  # an inner width that a small block activates
_FEW_TOKENS = 64  # for which one block chooses routes, and then sorts them


class _Router(NamedTuple):
    logits: Tensor
    top_k: Any
    routing: str
    bias: Tensor | None
    groups: int
    kept_groups: int | None
    scale: float

    def check(self) -> None:
        logits, groups = self.logits, self.groups
        checks.dtype_among("the logits", logits, FLOATS)
        if logits.ndim != 2 or logits.shape[1] > MOST_EXPERTS:
            raise LaunchError(
                f"the logits must be [tokens, up to {MOST_EXPERTS} experts], not {tuple(logits.shape)}"
            )
        if self.routing != "deepseek" and (self.bias is not None or groups != 1):
            raise LaunchError("only routing='deepseek' takes a bias or groups")
        if self.bias is not None:
            checks.dtype_among("bias", self.bias, FLOATS)
            checks.shape_is("bias", self.bias, logits.shape[1:])
        checks.integer("groups", groups, 1, WARP_SIZE)
        if groups > 1 and (logits.shape[1] % groups or logits.shape[1] < 2 * groups):
            raise LaunchError(f"{logits.shape[1]} experts do not make {groups} equal groups of two or more")
        checks.integer("kept_groups", self._kept, 1, groups)
        checks.integer("top_k", self.top_k, 1, min(logits.shape[1] // groups * self._kept, MOST_ROUTES))
        if not isinstance(self.scale, numbers.Real) or not math.isfinite(self.scale):
            raise LaunchError(f"the routes' scale must be a finite number, not {self.scale!r}")

    @property
    def _kept(self) -> int:
        return self.groups if self.kept_groups is None else self.kept_groups

    def launch(self, call: Launches, experts: Tensor, weights: Tensor, *sorting: Any) -> None:
        """With the arguments for sorting, it does that too."""
        (tokens, count), bias = self.logits.shape, self.bias
        dtypes = name_of(self.logits.dtype), None if bias is None else name_of(bias.dtype)
        choice = Choice(self.routing, dtypes[0], count, dtypes[1], self.groups)
        spec = RoutingSpec(choice, "int32", WARP_SIZE if sorting else 4, bool(sorting))
        args = [*strided(experts), *strided(self.logits), *strided(weights), self._kept, float(self.scale)]
        args += [*(() if bias is None else strided(bias)), *sorting]
        call.launch(moe_route, spec, 1 if sorting else -(-tokens // spec.warps), tokens, self.top_k, *args)


def _check_routing(routing: Any) -> None:
    if routing not in _ROUTINGS:
        raise LaunchError(f"routing must be one of {', '.join(map(repr, _ROUTINGS))}, not {routing!r:.40}")


def _routes(logits: Tensor, top_k: int, *_: Any) -> list[tuple[Any, torch.dtype]]:
    return [((logits.shape[0], top_k), dtype) for dtype in (torch.int32, torch.float32)]


@library_op(None, _routes, several=True)
def route(
    logits: Tensor,
    top_k: int,
    routing: str = "softmax",
    *,
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int | None = None,
    route_scale: float = 1.0,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Launches:
    """From logits [tokens, experts], each token's `top_k` experts, the best first; and their weights.

    routing: "softmax" weighs the largest logits by their own softmax, and "llama4" by their sigmoids.
        "deepseek" chooses by sigmoid plus `bias`, and weighs by the sigmoids' shares of their sum.
    groups, kept_groups: for "deepseek", the experts come from those groups whose two best scores are highest.
    route_scale: a factor for every weight.
    """
    given = checks.present(logits=logits, optional={"bias": bias})
    call = Launches(given, out, arch, oldest="sm_80")
    _check_routing(routing)
    (router := _Router(logits, top_k, routing, bias, groups, kept_groups, route_scale)).check()
    experts, weights = (
        call.output((len(logits), top_k), torch.int32),
        call.also_output((len(logits), top_k), torch.float32),
    )
    if len(logits):
        with call.writing(experts, not checks.overlaps(experts, *given.values())) as written:
            router.launch(call, written, weights)
    return call


def _reference(x: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    top, experts = logits.topk(2)
    weights, out = top.softmax(-1), torch.zeros_like(x)
    for number, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        token, turn = (experts == number).nonzero().T
        gate, up = (x[token] @ first.T).chunk(2, -1)
        out.index_add_(0, token, (gate * gate.sigmoid() * up) @ second.T * weights[token, turn, None])
    return out


def _inputs(draw: Any, tokens: int, experts: int, width: int, inner: int) -> list[Tensor]:
    x = draw(tokens, width)
    order = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0)).argsort()  # with no ties
    logits = (order / 4).to("cpu" if x.is_meta else x.device, x.dtype)
    return [x, logits, draw(experts, 2 * inner, width) / 16, draw(experts, width, inner) / 16]


_BENCHMARK = Benchmark(
    _reference,
    _inputs,
    axes=("tokens", "experts", "width", "inner"),
    on_gpu=(32, 64, 2048, 1024),
    in_emulator=(9, 4, 128, 64),
    flops=lambda tokens, experts, width, inner: 12 * tokens * width * inner,
    error_floor=1.0,
    roundings=3,
    dtypes=HALVES,
    oldest="sm_80",
)


def _result(x: Tensor, *_: Any) -> tuple[Any, torch.dtype]:
    return x.shape, torch.bfloat16 if x.dtype in FP8 else x.dtype


@library_op(_BENCHMARK, _result)
def moe(
    x: Tensor,
    routes: Tensor,
    gate_up: Tensor,
    down: Tensor,
    top_k: int = 2,
    routing: str = "softmax",
    *,
    weights: Tensor | None = None,
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int | None = None,
    route_scale: float = 1.0,
    first_expert: int = 0,
    gate_last: bool = False,
    x_scales: Tensor | None = None,
    gate_up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    gate_factor: Tensor | None = None,
    up_factor: Tensor | None = None,
    down_factor: Tensor | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Launches:
    """For each token of `x` [tokens, width], the weighted sum of its experts' `down(silu(gate(x)) * up(x))`.

    routes: logits, with the options of `route`; or integers [tokens, top_k], with their `weights`.
        With routing="llama4", a weight multiplies the expert's input, and not its result.
    gate_up, down: [experts, 2 * inner, width] and [experts, width, inner]. They may be fp8, or pairs of fp4.
    first_expert: the number of the first of these. A route to any other expert adds nothing.
    gate_last: whether the up projection's rows come first.
    x_scales, gate_up_scales, down_scales: for fp8, float32 for each 1 x 128 of `x` or 128 x 128 of weights.
        For fp4, e4m3 for each 16 or e8m0 for each 32.
    gate_factor, up_factor, down_factor: a float32 for each expert, such as a tensor's one scale.
    """
    factors = {"gate_factor": gate_factor, "up_factor": up_factor, "down_factor": down_factor}
    optional = {
        "weights": weights,
        "bias": bias,
        "x_scales": x_scales,
        "gate_up_scales": gate_up_scales,
        "down_scales": down_scales,
    }
    given = checks.present(x=x, routes=routes, gate_up=gate_up, down=down, optional=optional | factors)
    call = Launches(given, out, arch, oldest="sm_80")
    tokens, count, width, inner = _sizes(given)
    _check_routing(routing)
    checks.integer("first_expert", first_expert, -checks.MAX_EXTENT, checks.MAX_EXTENT)
    router = _Router(routes, top_k, routing, bias, groups, kept_groups, route_scale)
    if weights is None:
        router.check()
    elif bias is not None or groups != 1 or route_scale != 1:
        raise LaunchError("routes that have weights take no bias, groups or route_scale")
    if tokens * MOST_ROUTES >= checks.MAX_EXTENT:
        raise LaunchError(f"it takes under {checks.MAX_EXTENT // MOST_ROUTES} tokens")
    result = call.output(*_result(x))
    if not tokens:
        return call

    order = _sorted(call, router, weights, first_expert, count)
    # fp8's products are exact, so what comes between them keeps more than a bfloat16's bits.
    halves = torch.float16 if gate_up.dtype in FP8 else x.dtype
    operand, between = (gate_up.dtype,) * 2 if gate_up.dtype == torch.float32 else (x.dtype, halves)
    sums = torch.bfloat16 if between == torch.bfloat16 else torch.float32

    def product(a: Factor, matrices: Tensor, scales: Tensor | None) -> Tensor:
        b, total = _weights(call, matrices, scales, a.matrices.dtype), len(order.rows)
        found = call.empty((total, matrices.shape[1]), sums)
        Product(a, b, 1, total, ends=order.ends, covered=order.local).run(call, None, found.unsqueeze(0))
        return found

    both = product(_gathered(call, x, x_scales, order, operand), gate_up, gate_up_scales)
    hidden, shares = call.empty((len(both), inner), between), call.empty((len(both),), torch.float32)
    tensors = both, hidden, order.experts, order.weights
    scaled, warps = tuple(name in given for name in factors), 8 if inner <= _NARROW else WARP_SIZE
    spec = templates.ActivationSpec(
        tuple(name_of(each.dtype) for each in tensors), routing == "llama4", scaled, warps
    )
    args = [len(both), order.top_k, inner, inner * bool(gate_last), first_expert, order.rows, shares]
    args += [arg for each in (*tensors, *factors.values()) if each is not None for arg in strided(each)]
    call.launch(templates.moe_activate, spec, *args)

    results = product(Factor(hidden.unsqueeze(0)), down, down_scales)
    with call.writing(result, checks.is_in_chunks(result)) as written:
        args = [tokens, width, order.rows, shares, *strided(results), *strided(written)]
        call.launch(
            templates.moe_sum, templates.SumSpec(name_of(sums), name_of(result.dtype), order.top_k), *args
        )
    return call


class _Order(NamedTuple):
    experts: Tensor
    weights: Tensor
    rows: Tensor  # of each route in the products
    ends: Tensor
    local: float  # the share of routes that are likely to have a row

    @property
    def top_k(self) -> int:
        return self.experts.shape[1]


def _sorted(call: Launches, router: _Router, weights: Tensor | None, first: int, count: int) -> _Order:
    """With `weights`, what the router has for logits are the experts themselves."""
    experts, (tokens, among) = router.logits, router.logits.shape
    top_k, local = (router.top_k, min(count / among, 1)) if weights is None else (among, 1)
    rows, ends = call.empty((tokens * top_k,), torch.int32), call.empty((count,), torch.int32)
    sorting, is_sorted = (first, count, rows, ends), weights is None and tokens <= _FEW_TOKENS
    if weights is None:
        experts, weights = (call.empty((tokens, top_k), dtype) for dtype in (torch.int32, torch.float32))
        router.launch(call, experts, weights, *sorting * is_sorted)
    if not is_sorted:
        spec = RoutingSpec(None, name_of(experts.dtype), WARP_SIZE, sorts=True)
        call.launch(moe_route, spec, 1, tokens, top_k, *strided(experts), *sorting)
    return _Order(experts, weights, rows, ends, local)


def _sizes(given: dict[str, Tensor]) -> tuple[int, int, int, int]:
    """The tokens, local experts, width and inner width, once every type and shape is checked."""
    x, routes, gate_up = (given[name] for name in ("x", "routes", "gate_up"))
    if (x.ndim, routes.ndim, gate_up.ndim) != (2, 2, 3):
        raise LaunchError(
            "x must be [tokens, width], routes a matrix, and gate_up [experts, 2 * inner, width]"
        )
    (tokens, width), count, inner = x.shape, len(gate_up), gate_up.shape[1] // 2
    packing = 1 + (gate_up.dtype in FP4)
    if not (0 < count <= MOST_EXPERTS and width and inner) or width % _GRAIN or inner % _GRAIN:
        raise LaunchError(
            f"it takes 1 to {MOST_EXPERTS} experts, and widths in multiples of {_GRAIN}; "
            f"not {count}, {width} and {inner}"
        )
    checks.dtype_among("gate_up", gate_up, [*FLOATS, *FP8, *FP4])
    inputs = dict.fromkeys(FP4, HALVES) | {torch.float32: FLOATS} | {kind: (kind, *HALVES) for kind in FP8}
    forms: dict[str, tuple[Any, ...]] = {
        "x": (inputs.get(gate_up.dtype, [gate_up.dtype]), tokens, width),
        "routes": (_INTEGERS if "weights" in given else FLOATS, tokens, routes.shape[1]),
        "weights": (FLOATS, *routes.shape),
        "gate_up": ([gate_up.dtype], count, 2 * inner, width // packing),
        "down": ([gate_up.dtype], count, width, inner // packing),
    } | {f"{name}_factor": ([torch.float32], count) for name in ("gate", "up", "down")}
    if x.dtype in FP8:
        forms["x_scales"] = [torch.float32], tokens, -(-width // _BLOCK)
    for name, n, k in ("gate_up_scales", 2 * inner, width), ("down_scales", width, inner):
        if gate_up.dtype in FP8:
            forms[name] = [torch.float32], count, -(-n // _BLOCK), -(-k // _BLOCK)
        elif packing > 1 and name not in given:
            raise LaunchError(f"fp4 weights need {name}")
        elif packing > 1:
            kinds = NATIVE_DEPTHS if x.dtype == torch.bfloat16 else FP8[:1]  # float16 lacks e8m0's range
            forms[name] = kinds, count, n, k // NATIVE_DEPTHS.get(given[name].dtype, 1)
    for name, tensor in given.items():
        if name.endswith("_scales") and name not in forms:
            raise LaunchError(f"{name} are for fp8 or fp4, but {name.removesuffix('_scales')} is neither")
        if name in forms:
            checks.dtype_among(name, tensor, forms[name][0])
            checks.shape_is(name, tensor, forms[name][1:])
    if "weights" in given:
        checks.integer("the number of a token's routes", routes.shape[1], 1, MOST_ROUTES)
    return tokens, count, width, inner


def _gathered(call: Launches, x: Tensor, scales: Tensor | None, order: _Order, dtype: torch.dtype) -> Factor:
    total, width, x = len(order.rows), x.shape[1], x if checks.is_in_chunks(x) else call.copied(x)
    gathered = call.empty((total, width), dtype)
    factor = Factor(gathered.unsqueeze(0))
    args = [total, order.top_k, width, order.rows, *strided(x), *strided(gathered)]
    if scales is not None:
        copies = call.empty((total, scales.shape[1]), torch.float32)
        factor = replace(factor, scales=Scales("float32", 1, _BLOCK), args=[*copies.shape, *strided(copies)])
        args += [scales.shape[1], *strided(scales), *strided(copies)]
    spec = templates.GatherSpec(name_of(x.dtype), name_of(dtype), scales is not None)
    call.launch(templates.moe_gather, spec, *args)
    return factor


def _weights(call: Launches, matrices: Tensor, scales: Any, dtype: torch.dtype) -> Factor:
    """As they are if they have the other operand's type, and otherwise widened to it."""
    factor, is_fp4 = Factor(matrices), matrices.dtype in FP4
    if matrices.dtype != dtype:
        codes = matrices.view(torch.uint8)
        args = strided(codes if checks.is_in_chunks(codes) else call.copied(codes))
        args += strided(scales.view(torch.uint8)) if is_fp4 else []
        source, depth = (scales.dtype, NATIVE_DEPTHS[scales.dtype]) if is_fp4 else (matrices.dtype, 0)
        values = torch.empty(*codes.shape[:2], codes.shape[2] << is_fp4, dtype=dtype, device="meta")
        factor = Factor(values, Widened(name_of(dtype), name_of(source), depth), args=args)
    if scales is None or is_fp4:
        return factor
    stacked = call.reshaped(scales, -1, scales.shape[2])
    return replace(
        factor,
        scales=Scales("float32", _BLOCK, _BLOCK),
        args=[*factor.args, *stacked.shape, *strided(stacked)],
    )
