"""A short loop or a sequence, as a list of statements in which neighbours can merge."""

import itertools
from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import tirx

from tirx_cuda.registry.arguments import constant

_LONGEST_LOOP = 32

Merge = Callable[[list[Any]], tuple[int, Any] | None]


def merge_runs(node: Any, is_step: Callable[[Any], bool], merge: Merge) -> Any:
    """`node` with its runs of steps merged, or None if there are none.

    `merge` gets the steps from some point on. It says how many of them one statement replaces, and which.
    """
    statements = list(node.seq) if isinstance(node, tirx.SeqStmt) else _trips(node, is_step)
    merged, start = [], 0
    while start < len(statements):
        steps = list(itertools.takewhile(is_step, statements[start : start + _LONGEST_LOOP]))
        found = merge(steps) if len(steps) > 1 else None
        count, statement = found or (1, statements[start])
        merged.append(statement)
        start += count
    if len(merged) == len(statements):
        return None
    return tirx.SeqStmt(merged) if len(merged) > 1 else merged[0]


def _trips(loop: Any, is_step: Callable[[Any], bool]) -> list[Any]:
    if loop.kind == tirx.ForKind.THREAD_BINDING:  # each thread makes only one of its trips
        return []
    count, variable = constant(loop.extent), loop.loop_var
    if not (isinstance(count, int) and count <= _LONGEST_LOOP and is_step(loop.body)):
        return []
    step = 1 if loop.step is None else constant(loop.step)
    if not (isinstance(step, int) and step > 0):
        return []

    def trip(value: Any) -> Any:
        return tvm_ffi.structural_map(loop.body, (tirx.Var, lambda v: value if v.same_as(variable) else v))

    return [trip(loop.min + offset) for offset in range(0, count, step)]
