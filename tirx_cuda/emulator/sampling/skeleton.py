"""A kernel cut down to what steers it, with a step at the start of each segment that records who ran it."""

import dataclasses
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.kernel import Kernel, Mask, Step
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.ptx.dataflow import registers_in
from tirx_cuda.emulator.ptx.syntax import Address, Symbol
from tirx_cuda.emulator.sampling.probes import probe_for
from tirx_cuda.emulator.sampling.recorder import Recorder
from tirx_cuda.emulator.sampling.sample import Event, Kind, Segment

_ALWAYS = re.compile(
    r"bra|brx|ret|exit|trap|mbarrier|bar(rier)?\.(?!warp)|clusterlaunchcontrol\.try|tensormap|(st|red)\.async"
    r"|tcgen05\.(alloc|dealloc|relinquish|commit)|cp\.async\.mbarrier"
    r"|cp\.(reduce\.)?async\.bulk\.shared::cluster\.shared"
)
# These never run. Their results read as zero.
_PRODUCTS = re.compile(r"mma|wgmma|wmma|(ld|st|mov)matrix|tcgen05\.(ld|st|mma|cp|shift)")
_FLOAT_ARITHMETIC = re.compile(r"(?!setp|ld|st|mov|selp|shfl|testp)\w+\..*\b(b?f16|f32|f64|e\dm\d)")
_INSIDE_A_SEGMENT = re.compile(r"(ld|ldu|st|atom|red|ldmatrix|stmatrix|wmma)\.|cp\.async\.c[ag]")
_COPY_TO_SHARED = re.compile(r"cp\.async\.(c[ag]|bulk\.(?!prefetch).*shared::\w+\.global)")
_SPACES = frozenset(("global", "shared", "local"))


class _Origin(IntEnum):
    """What a register's value has passed through."""

    MOVES = 0
    FLOATS = 1
    PRODUCTS = 2


@dataclass(frozen=True)
class Skeleton:
    kernel: Kernel
    segments: dict[int, Segment]


def skeleton_of(kernel: Kernel, is_thorough: bool) -> Skeleton:
    """Unless `is_thorough`, stores that look like data are left out, though something may read them."""
    ops = [Op(kernel.module, kernel.arch, [step.instruction], 0) for step in kernel.steps]
    probed = [
        _registers_of_probe(op, pc, step) for pc, (op, step) in enumerate(zip(ops, kernel.steps, strict=True))
    ]
    real = _steering(kernel.steps, ops, probed, is_thorough)
    segments = _segments(kernel.steps)

    steps: list[Step] = []
    starts, lasts = {}, []
    for start, segment in segments.items():
        starts[start] = len(steps)
        steps.append(_step(kernel.steps[start], _marker(start), guard=None, writes=(), dead=()))
        for pc in range(start, segment.end):
            step = kernel.steps[pc]
            run = step.run if pc in real else None
            if probe := probe_for(step.instruction.opcode):
                run = probe(ops[pc], pc, run)
            if run:
                guard = _reversible(step.guard, len(steps)) if step.guard and step.targets else step.guard
                steps.append(_step(step, run, guard=guard))
        lasts.append((len(steps) - 1, kernel.steps[segment.end - 1]))
    for pc, step in enumerate(steps):
        step.next = pc + 1
    for pc, last in lasts:
        steps[pc].next, steps[pc].targets = (
            starts.get(last.next, -1),
            tuple(map(starts.__getitem__, last.targets)),
        )
    return Skeleton(dataclasses.replace(kernel, steps=steps, _downstream={}), segments)


def _step(step: Step, run: Run, **changes: Any) -> Step:
    return dataclasses.replace(step, run=run, targets=(), **changes)


def _marker(pc: int) -> Run:
    def run(batch: Batch, lanes: Mask) -> None:
        recorder = batch.unit(Recorder)
        recorder.trace.events.append(Event(Kind.RUN, pc, recorder.warps(lanes)))

    return run


def _reversible(guard: Callable[[Batch], Array], pc: int) -> Callable[[Batch], Array]:
    def read(batch: Batch) -> Array:
        if pc not in (forced := batch.unit(Recorder).forced):
            return guard(batch)
        forced.remove(pc)
        return ~guard(batch)

    return read


def _segments(steps: list[Step]) -> dict[int, Segment]:
    ends = {pc + 1 for pc, step in enumerate(steps) if step.targets or step.exits or step.next != pc + 1}
    blocks = {0, *ends, *(target for pc in ends for target in steps[pc - 1].successors)}
    opcodes = (step.instruction.opcode for step in steps)
    waits = {
        pc + 1 for pc, code in enumerate(opcodes) if probe_for(code) and not _INSIDE_A_SEGMENT.match(code)
    }
    starts, segments, block = sorted({*blocks, *waits, len(steps)}), {}, 0
    for start, end in itertools.pairwise(starts):
        block = start if start in blocks else block
        segments[start] = Segment(end, block)
    return segments


def _registers_of_probe(op: Op, pc: int, step: Step) -> list[int] | None:
    if (probe := probe_for(step.instruction.opcode)) is None:
        return None
    probe(op, pc, step.run)
    return [*op.reads, *(each.slot for each in registers_in(filter(None, [step.instruction.guard])))]


def _spaces(op: Op) -> frozenset[str]:
    """The writable memory that a load, a store or an atomic may access."""
    places = [operand.base for operand in op.operands if isinstance(operand, Address)]
    if op.space == "param" and places and isinstance(places[0], Symbol):
        return _SPACES & {places[0].space}  # the linker has put the parameters of calls in local memory
    return _SPACES if op.space == "generic" else _SPACES & {op.space}


def _origins(steps: list[Step]) -> dict[int, _Origin]:
    origins: dict[int, _Origin] = defaultdict(lambda: _Origin.MOVES)
    readers = defaultdict(list)
    for step in steps:
        for slot in step.reads if step.instruction.name not in ("ld", "setp", "atom") else ():
            readers[slot].append(step)
    for origin, pattern in (_Origin.PRODUCTS, _PRODUCTS), (_Origin.FLOATS, _FLOAT_ARITHMETIC):
        pending = [step for step in steps if pattern.match(step.instruction.opcode)]
        while pending:
            for slot in pending.pop().writes:
                if origins[slot] < origin:
                    origins[slot] = origin
                    pending += readers[slot]
    return origins


def _steering(
    steps: list[Step], ops: list[Op], probed: list[list[int] | None], is_thorough: bool
) -> set[int]:
    """The steps that must really run."""
    writers, stores, origins = defaultdict(list), defaultdict(list), _origins(steps)
    for pc, (step, op) in enumerate(zip(steps, ops, strict=True)):
        if _PRODUCTS.match(step.instruction.opcode):
            continue
        for slot in step.writes:
            writers[slot].append(pc)
        if op.name in ("st", "atom", "red"):
            is_scalar = not op.has("v2", "v4", "v8") and not op.instruction.opcode.endswith(("8", "16"))
            allowed = _Origin.PRODUCTS if is_thorough else _Origin.FLOATS if is_scalar else _Origin.MOVES
            is_data = any(origins[slot] > allowed for slot in step.reads)
            for space in _spaces(op) - ({"global", "shared"} if is_data else set()):
                stores[space].append(pc)
        elif _COPY_TO_SHARED.match(step.instruction.opcode):
            stores["shared"].append(pc)

    real: set[int] = set()
    writing: Callable[[Iterable[int]], list[int]] = functools.partial(_take, writers)
    pending = [pc for pc, step in enumerate(steps) if _ALWAYS.match(step.instruction.opcode) or step.targets]
    pending += writing(slot for slots in probed for slot in slots or ())
    while pending:
        if (pc := pending.pop()) in real:
            continue
        real.add(pc)
        step, op = steps[pc], ops[pc]
        values = step.instruction.operands[1:2] if op.name in ("st", "red") and op.has("async") else ()
        unneeded = {each.slot for each in registers_in(values) if origins[each.slot] and not is_thorough}
        pending += writing(set(step.reads) - unneeded)
        if op.name in ("ld", "atom", "tensormap") and not op.has("nc"):
            pending += _take(stores, _SPACES if op.name == "tensormap" else _spaces(op))
    return real


def _take(table: dict[Any, list[int]], keys: Iterable[Any]) -> list[int]:
    return [pc for key in keys for pc in table.pop(key, ())]
