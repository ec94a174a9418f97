"""A graph whose results need gradients, as the forward and backward graphs that AOTAutograd makes of it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from tirx_cuda.errors import TraceError
from tirx_cuda.frontends.tracing import compat, runs
from tirx_cuda.kernels import derivatives
from tirx_cuda.loader import history
from tirx_cuda.runtime import gradients

Function = Callable[..., Any]

_SHARED = "it writes a tensor that shares memory with another"


def is_needed(graph: fx.Graph) -> bool:
    """Autograd does not see through a user's kernel, so a graph with one has no gradients."""
    return not runs.has_kernel(graph) and any(
        runs.is_derived(x) for x in graph.nodes if x.op != "placeholder"
    )


def trained(
    module: fx.GraphModule,
    examples: Sequence[Any],
    compiler: Callable[[fx.Graph], Function],
    inference: Function,
) -> Function:
    """`compiler` gives a function of a graph's inputs, and traces nothing before that is called.

    What cannot be trained must still run. It then does so by `inference`, and a backward pass says why.
    """
    written: list[int] = []
    obstacles: list[str] = []

    def forward(graph: fx.Graph, changes: list[bool]) -> Function:
        if len(changes) != len(examples):  # AOTAutograd has merged inputs that share memory
            raise TraceError(_SHARED)
        written.extend(number for number, is_written in enumerate(changes) if is_written)
        function = compiler(graph)
        # Autograd would not let a view be changed in place, and our results are views of flat memory.
        return lambda *args: [x.detach() if _is_new_view(x, args) else x for x in function(*args)]

    def backward(graph: fx.Graph) -> Function:
        function = compiler(graph)

        def run(*args: Any) -> Any:
            try:
                return function(*args)
            except runs.Failure as failure:
                if isinstance(failure.args[1], history.GradientError):
                    raise failure.args[1] from None
                raise history.GradientError(
                    f"a compiled function has no gradients: {failure.args[1]}"
                ) from None

        return run

    for node in module.graph.nodes:
        if node.target is F.scaled_dot_product_attention:
            node.target = scaled_dot_product_attention
    module.recompile()
    try:
        with sdpa_kernel(SDPBackend.MATH):  # wherever torch's own functions call it
            function = compat.with_autograd(module, examples, forward, backward)
    except compat.RESTARTS:
        raise
    except Exception as error:
        obstacles.append(_first_line(error))

    def call(*args: Any) -> Any:
        history.refuse_tangents(args)
        if not obstacles and not (written and _share_memory(args, written)):
            try:
                return function(*args)
            except runs.Failure as failure:
                obstacles.append(_first_line(failure.args[1]))
            except TraceError as error:
                obstacles.append(_first_line(error))
        with runs.without_gradients(obstacles[0] if obstacles else _SHARED):
            return inference(*args)

    return call


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _is_new_view(result: Any, args: Sequence[Any]) -> bool:
    return isinstance(result, Tensor) and compat.is_view(result) and not any(result is x for x in args)


def _share_memory(args: Sequence[Any], written: list[int]) -> bool:
    """AOTAutograd writes an input at the graph's end, so another view of it would see the old values."""
    storages = {n: x.untyped_storage() for n, x in enumerate(args) if isinstance(x, Tensor) and x.numel()}
    spans = {n: (x.data_ptr(), x.data_ptr() + x.nbytes()) for n, x in storages.items()}
    own = [(n, spans[n]) for n in written if n in spans]
    return any(
        n != other and start < last and first < end
        for n, (start, end) in own
        for other, (first, last) in spans.items()
    )


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Torch's, as an op with the library's gradient where that can be, so that it keeps no scores."""
    tensors = [query, key, value]
    is_plain = query.ndim == 4 and key.shape == value.shape and key.shape[::3] == query.shape[::3]
    is_plain = is_plain and (options.get("enable_gqa") or key.shape[1] == query.shape[1]) and not dropout_p
    if not (is_plain and history.tracked(tensors)) or history.tracked([attn_mask]):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    if torch.is_autocast_enabled(kind := query.device.type) and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
        tensors = [x.to(dtype) for x in tensors]
        attn_mask = (
            attn_mask.to(dtype) if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
        )
    return torch.ops.tirx_cuda.sdpa(*tensors, is_causal, options.get("scale"), attn_mask)  # type: ignore[no-any-return]


def _sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, mask: Tensor | None) -> Tensor:
    found = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)
    return torch.empty_like(q).copy_(found)


gradients.define(
    "sdpa(Tensor q, Tensor k, Tensor v, bool causal, float? scale, Tensor? mask) -> Tensor",
    _sdpa,
    lambda q, *_: torch.empty_like(q),
    derivatives.of("attention", list(inspect.signature(_sdpa).parameters.values())),
)
