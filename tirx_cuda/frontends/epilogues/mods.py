"""Attention's `score_mod` and `mask_mod`, traced as epilogues are, into loops over one score."""

import functools
import math
import weakref
from types import FunctionType
from typing import Any

import torch

from tirx_cuda.devices.table import device_for
from tirx_cuda.errors import LaunchError, TraceError
from tirx_cuda.frontends.epilogues.call import lazy, leaf_of
from tirx_cuda.frontends.epilogues.evaluation import Evaluation
from tirx_cuda.frontends.epilogues.names import Function
from tirx_cuda.frontends.epilogues.precision import Precision
from tirx_cuda.frontends.tensor import data
from tirx_cuda.frontends.tensor.storage import Storage
from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.graph import build
from tirx_cuda.graph.graph import reachable
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS, value_of
from tirx_cuda.plan.describe import Task
from tirx_cuda.plan.loop import Loop
from tirx_cuda.plan.lowering import lower_scores
from tirx_cuda.registry import table

_traced: weakref.WeakKeyDictionary[Any, dict[str, "_Mod"]] = weakref.WeakKeyDictionary()
table.on_replacement(_traced.clear)


def trace(kind: str, function: Any) -> tuple[Loop | None, list[Any]]:
    """See `AttentionSpec`. Also gives the loop's arguments, as they are now."""
    if function is None:
        return None, []
    if not isinstance(function, FunctionType):
        raise LaunchError(f"{kind} must be a function or a lambda, not a {type(function).__name__}")
    known = _traced.setdefault(function, {})
    if kind not in known or not known[kind].is_current():
        try:
            known[kind] = _Mod(kind, function)
        except TraceError as error:
            raise TraceError(f"in {kind}, which is written as an epilogue is: {error}") from None
    return known[kind].loop, known[kind].arguments()


class _Mod:
    def __init__(self, kind: str, function: FunctionType) -> None:
        self._device, self._captured = device_for("emulator"), dict[Node, torch.Tensor]()
        evaluation, parsed = Evaluation(Precision("float32"), self._capture), Function.of(function)
        leaves = [build.source((), dtype) for dtype in ("float32", *["int64"] * 4)]
        given = [Tensor._of(Storage(leaf, self._device)) for leaf in leaves][kind == "mask_mod" :]
        try:
            parsed.signature.bind(*given)
        except TypeError:
            names = "score, " * (kind == "score_mod") + "batch, head, query, key"
            raise parsed.source.error(parsed.definition, f"{kind} must take ({names})") from None
        found = evaluation.call(parsed, *given)
        result = getattr(given[-1]._beside(found) if isinstance(found, int | float) else found, "_node", None)
        if result is None or result.shape or (kind == "mask_mod" and result.dtype != "bool"):
            wanted = "bool" if kind == "mask_mod" else "number"
            raise parsed.source.error(parsed.definition, f"{kind} must return one {wanted}")
        if kind == "mask_mod":
            result = build.elementwise("where", result, *(build.const(x, "float32") for x in (0, -math.inf)))
        result = build.typed("copy", (_rewritten(kind, build.cast(result, "float32"), leaves),))
        ops = [node for node in reachable([result]) if OPS[node.op].kind != "leaf"]
        call = lower_scores(Task.of(ops, [result], {}), arguments=leaves)
        self.loop, self._outside = call.loop, evaluation.outside
        self._tensors = [(self._captured[x], x.size) for x in call.buffers[1:]]  # type: ignore[index,union-attr]
        self._signatures = [(x, data.signature(x)) for x in self._captured.values()]
        self._numbers = [*map(value_of, call.scalars), *call.integers]

    def _capture(self, tensor: torch.Tensor) -> Tensor:
        if tensor.requires_grad and torch.is_grad_enabled():
            raise TraceError(
                "this tensor requires grad, but attention's functions have no gradients; detach it"
            )
        leaf: Any = leaf_of(tensor, Precision("float32"))
        self._captured[leaf] = tensor
        return lazy(tensor, leaf, self._device)  # type: ignore[no-any-return]

    def is_current(self) -> bool:
        may_differentiate = torch.is_grad_enabled() and any(x.requires_grad for x, _ in self._signatures)
        is_alike = all(data.signature(x) == signature for x, signature in self._signatures)
        return is_alike and not may_differentiate and self._outside.is_unchanged()

    def arguments(self) -> list[Any]:
        return [*(data.flat(tensor, size) for tensor, size in self._tensors), *self._numbers]


def _rewritten(kind: str, result: Node, leaves: list[Node]) -> Node:
    """For a kernel, which cannot raise: an index out of range or a division by zero gives NaN."""
    new: dict[Node, Node] = {}
    conditions = [build.const(True, "bool")]
    for node in reachable([result]):
        if OPS[node.op].kind not in ("leaf", "elementwise", "movement") or (
            node.op == "check" and node.shape
        ):
            raise TraceError(f"{kind} works on one score at a time, so it cannot use {node.op} on several")
        inputs = tuple(new[x] for x in node.inputs)
        conditions += inputs[:1] * (node.op == "check")
        op, attrs = ("where", None) if node.op == "check" else (node.op, node.attrs)
        new[node] = build.typed(op, inputs, attrs) if inputs else node
        if op == "sub" and {*inputs} <= {*leaves[1:]}:  # a distance fits in 32 bits, which are much cheaper
            new[node] = build.cast(build.typed(op, tuple(build.cast(x, "int32") for x in inputs)), "int64")
    passed = functools.reduce(functools.partial(build.elementwise, "and"), conditions)
    return build.elementwise("where", passed, new[result], build.const(math.nan, "float32"))
