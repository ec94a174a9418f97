"""`flex_attention`, as tensor code. Its two functions are then elementwise work, which a plan fuses."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.frontends.tracing import compat
from tirx_cuda.frontends.tracing.memory import Memory


def lowered(memory: Memory, tracing: AbstractContextManager[Any], *args: Any) -> tuple[torch.Tensor, ...]:
    """From the op's arguments to its results. As in eager, only a block mask's function counts."""
    q, k, v, score_mod, block_mask, scale, _, for_scores, for_mask = args
    shape, seen = (*q.shape[:3], k.shape[2]), []

    def standin(value: Tensor, tensor: torch.Tensor) -> torch.Tensor:
        memory.bind(tensor, value)
        return tensor

    def rewrite(scores: Tensor) -> Tensor:
        given = standin(scores, q.new_empty(shape, dtype=torch.promote_types(q.dtype, torch.float32)))
        with tracing, compat.with_batched_indexing():
            places = [torch.arange(size, device=q.device) for size in shape]
            changed = _for_each(score_mod, [0], for_scores)(given, *places, *for_scores)
            is_seen = _for_each(block_mask[-1], [], for_mask)(*places, *for_mask)
            found = torch.where(is_seen, changed.to(given.dtype), -math.inf)
        seen.append(memory.read(found))
        return seen[0]

    result = memory.read(q)._attended(memory.read(k), memory.read(v), scale, True, rewrite, True)
    by_row = (
        standin(x / math.log(2), q.new_empty(shape[:3], dtype=torch.float32))
        for x in (seen[0].logsumexp(-1), seen[0].amax(-1))
    )
    order = [*sorted(range(3), key=q.stride, reverse=True), 3]  # as in eager, the result lies as q does
    out = q.new_empty([(*shape[:3], v.shape[3])[axis] for axis in order], dtype=q.dtype)
    return standin(result, out.permute([*map(order.index, range(4))])), *by_row


def _for_each(function: Callable[..., Any], score: list[int], captured: Sequence[Any]) -> Callable[..., Any]:
    for axis in reversed(range(4)):
        places = [0 if own == axis else None for own in range(4)]
        function = torch.vmap(function, (*score, *places, *[None] * len(captured)))
    return function
