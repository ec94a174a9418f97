"""Divides the work along a row into passes, each of which may need the reductions of those before it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tirx_cuda.graph.elements import computed_in, itemsize
from tirx_cuda.graph.ops import OPS
from tirx_cuda.graph.rules import REDUCTIONS
from tirx_cuda.plan.loop import ROW, Access, Loop, Store

_SCRATCH_BYTES = 2**18  # of a thread's stack
_PREFETCHED_WIDTH = 2**15
_WORTH_KEEPING = 4  # additions
_COSTS = {"round_to": 3, "const": 0, "scalar": 0}


@dataclass
class Pass:
    reductions: list[int]
    stores: list[Store]
    shared: list[int] = field(default_factory=list)  # the steps that it needs, and that no column changes
    steps: list[int] = field(default_factory=list)  # those that it computes for each column
    keeps: list[int] = field(default_factory=list)  # in scratch rows
    recalls: list[int] = field(default_factory=list)  # from them
    prefetches: list[Access] = field(default_factory=list)  # for the next row


def passes_of(loop: Loop) -> list[Pass]:
    passes, room = _divided(loop), _SCRATCH_BYTES
    makers: dict[int, Pass] = {}
    shared = set(loop.shared)
    for each in passes:
        needed = {loop.steps[n].args[0] for n in each.reductions} | {n for x in each.stores for n in x.needs}
        for number in reversed(range(len(loop.steps))):
            if number not in needed:
                continue
            step, maker = loop.steps[number], makers.get(number)
            if maker and number not in maker.keeps and loop.width and step.dtype != "bool":
                size = loop.width * itemsize(computed_in(step.dtype))
                if size <= room and cost(loop, loop.cone([number])) >= _WORTH_KEEPING:
                    maker.keeps.append(number)
                    room -= size
            if number in shared:
                each.shared.append(number)
            elif maker and number in maker.keeps:
                each.recalls.append(number)
            else:
                each.steps.append(number)
                makers[number] = each
                needed.update(step.needs)
    if len(passes) > 1 and loop.width and loop.width <= _PREFETCHED_WIDTH:
        # Memory would be idle while the passes after the first work from the cache.
        loads = [x.attr for n, x in enumerate(loop.steps) if x.op == "load" and loop.by_column[n]]
        longest = max(passes[1:], key=lambda each: cost(loop, each.steps))
        longest.prefetches = [access for access in loads if ROW in access.element.variables]
    return passes


def _divided(loop: Loop) -> list[Pass]:
    """Everything is in the first pass that can do it, except a store to memory that the loop reads."""
    after: list[int] = []  # how many passes each step waits for
    for step in loop.steps:
        after.append(max((after[n] for n in step.needs), default=0) + (step.op in REDUCTIONS))
    read = {load.buffer for load in loop.loads}
    stores = [(x, max(after[n] for n in x.needs)) for x in loop.stores if loop.stores_by_column(x)]
    last = max([max(after) - 1, *(turn for _, turn in stores)])
    return [
        Pass(
            [n for n in loop.reductions if after[n] == number + 1],
            [x for x, turn in stores if number == (last if x.access.buffer in read else turn)],
        )
        for number in range(last + 1)
    ]


def cost(loop: Loop, steps: Iterable[int]) -> int:
    """In additions."""
    ops = (loop.steps[number].op for number in steps)
    return sum(_COSTS.get(op, OPS[op].cost if op in OPS else 1) for op in ops)
