"""Runs one batch.

The path at the earliest step always runs first, and paths that meet merge. A path that must wait is
set aside and tried again when no other can run. So is one that loops after polling memory, which
keeps a spinning thread from starving the thread that it waits for.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.faults import KernelFault
from tirx_cuda.emulator.machine import sanitizer
from tirx_cuda.emulator.machine.batch import Batch, Fork
from tirx_cuda.emulator.machine.kernel import NO_LANES, Exit, Jump, Mask, Outcome, Step, Wait

_SCOUTING_SHARE = 16
_SPINS_PER_TURN = 64  # before other batches get a turn


class Status(Enum):
    FINISHED = auto()
    SPINNING = auto()  # still polling
    STUCK = auto()  # polling, and nothing within the batch can change what it sees


def run(batch: Batch, tick: Callable[[], None]) -> Status:
    """Run until every thread has exited or waits on another batch, calling `tick` often. May raise `Fork`."""
    _stagger(batch)
    spins, seen, progress = 0, None, -1
    while True:
        while batch.ready:
            _advance(batch)
            tick()
        if not batch.blocked and not batch.asleep:
            for unit in list(batch.units.values()):
                unit.finish(batch)
            return Status.FINISHED

        stalled = batch.steps == progress and not batch.asleep
        if stalled and (batch.timed_out or not any(batch.waits[pc].times_out for pc in batch.blocked)):
            raise deadlock(batch)
        if not batch.polls.keys().isdisjoint(batch.asleep):
            # Brent's cycle search: a state that comes round again will do so for ever.
            spins += 1
            state = _snapshot(batch)
            if batch.acquired.any() and (state == seen or spins > _SPINS_PER_TURN):
                return Status.STUCK if state == seen else Status.SPINNING
            if state == seen:  # it has not looked at global memory, so no other batch can help
                raise deadlock(batch)
            if spins.bit_count() == 1:
                seen = state
        batch.timed_out, progress = stalled, batch.steps
        _wake(batch, batch.blocked)
        _wake(batch, batch.asleep)


def _advance(batch: Batch) -> None:
    """Run the earliest path until it splits, waits or catches up with another."""
    launch, registers = batch.launch, batch.registers
    steps = launch.kernel.steps
    issued = launch.counters.warps
    budget = launch.settings.max_steps
    pc = min(batch.ready)
    path = batch.path = batch.ready.pop(pc)
    limit = min(batch.ready, default=len(steps))
    warps = _count_warps(batch, path)
    live_elsewhere = 0
    for other in (*batch.ready, *batch.blocked, *batch.asleep):
        live_elsewhere |= steps[other].live
    batch.live_elsewhere = live_elsewhere

    while pc < limit:
        step, batch.pc = steps[pc], pc
        lanes = path if step.guard is None else _guarded(batch, path, step.guard(batch))
        for watcher in batch.watchers:
            batch.units[watcher].inspect(batch, step, NO_LANES if lanes is None else lanes)
        try:
            outcome = None if lanes is None else step.run(batch, lanes)
        except Fork:
            _join(batch, batch.ready, pc, path)
            raise
        if outcome is not None or batch.released or step.next <= pc:
            _dispatch(batch, step, path, outcome)
            if batch.steps > budget:
                raise _out_of_steps(batch, path)
            if batch.steps > budget // _SCOUTING_SHARE and batch.rows > 1 and not launch.scouted:
                # This may be a hang, which one row alone finds several times sooner.
                launch.scouted = True
                raise Fork(np.arange(batch.rows)[:, None] == path.any(axis=1).argmax())
            return
        issued[pc] += warps
        batch.steps += 1
        for slot in step.dead:
            if not live_elsewhere >> slot & 1:
                registers[slot] = None
        pc = step.next
    _join(batch, batch.ready, pc, path)


def _guarded(batch: Batch, path: Mask, predicate: Mask) -> Mask | None:
    if predicate.size == 1:
        return path if predicate[0, 0] else None
    lanes = path & predicate
    if np.count_nonzero(lanes) == np.count_nonzero(path) * (len(lanes) // len(path)):
        return path
    return batch.simplify(lanes)


def _count_warps(batch: Batch, lanes: Mask) -> int:
    if lanes is batch.everyone:
        return batch.rows * lanes.size // WARP_SIZE
    return int(np.count_nonzero(np.packbits(lanes).view(np.uint32))) * (batch.rows // len(lanes))


def _join(batch: Batch, paths: dict[int, Mask], pc: int, lanes: Mask) -> None:
    merged = batch.simplify(paths[pc] | lanes) if pc in paths else lanes
    assert merged is not None
    paths[pc] = merged


def _wake(batch: Batch, paths: dict[int, Mask]) -> None:
    while paths:
        _join(batch, batch.ready, *paths.popitem())


def _without(batch: Batch, lanes: Mask | None, removed: Mask) -> Mask | None:
    return None if lanes is None or lanes is removed else batch.simplify(lanes & ~removed)


def _dispatch(batch: Batch, step: Step, path: Mask, outcome: Outcome) -> None:
    """Send each lane of `path` where the step's outcome says."""
    pc, wait = batch.pc, None
    rest: Mask | None = path
    done: Mask | None = path
    released, batch.released = batch.released, False
    if released:
        batch.skipped.clear()
        _wake(batch, batch.blocked)
    for move in outcome or ():
        rest = _without(batch, rest, move.lanes)
        match move:
            case Jump(lanes, target):
                _jump(batch, step.targets[target], lanes)
            case Exit(lanes):
                _exit(batch, lanes)
            case Wait(lanes):
                wait = batch.waits[pc] = move
                done = _without(batch, done, lanes)
                _join(batch, batch.blocked, pc, lanes)
    if rest is not None:
        _jump(batch, step.next, rest)
    if done is not None:
        batch.launch.counters.warps[pc] += _count_warps(batch, done)
        batch.steps += 1
    if wait is not None and wait.expects is not None and batch.checks:
        _note_skipped(batch, wait.expects)
    if released:
        _stagger(batch)


def _jump(batch: Batch, target: int, lanes: Mask) -> None:
    if batch.poll is not None and target <= batch.poll[0] <= batch.pc:
        batch.polls[target], batch.poll = batch.poll, None
        _join(batch, batch.asleep, target, lanes)
    else:
        if target <= batch.pc:
            batch.trips = batch.trips + (lanes.sum(axis=1) if len(lanes) > 1 else np.count_nonzero(lanes))
        _join(batch, batch.ready, target, lanes)


def _exit(batch: Batch, lanes: Mask) -> None:
    for pc, skipped in batch.skipped.items():
        if pc in batch.blocked and (skipped & lanes).any():
            problem = (
                f"{batch.who_all(batch.blocked[pc])} must wait {batch.waits[pc].reason()}, "
                f"but {batch.who_all(skipped & lanes)} branched around it and ran on"
            )
            raise batch.fault("divergent-sync", problem, pc=pc)
    batch.alive = batch.alive & ~lanes
    if batch.checks and batch.geometry.ranks > 1:
        sanitizer.check_exit(batch)


def _note_skipped(batch: Batch, expected: Mask) -> None:
    """Threads may exit instead of joining a barrier, but may not run the code after it."""
    kernel, pc = batch.launch.kernel, batch.pc
    for other, lanes in batch.ready.items():
        if other in kernel.downstream(pc) and other not in batch.waits and not kernel.only_exits(other):
            skipped = batch.simplify(lanes & expected)
            if skipped is not None:
                _join(batch, batch.skipped, pc, skipped)


def _stagger(batch: Batch) -> None:
    """With a seed, hold back a random set of warps, so that the others run ahead until they wait."""
    random = batch.launch.random
    if random is None:
        return
    late = (random.random(batch.geometry.lanes // WARP_SIZE) < 0.5).repeat(WARP_SIZE)[None]
    for pc, lanes in list(batch.ready.items()):
        held, early = batch.simplify(lanes & late), batch.simplify(lanes & ~late)
        if held is not None and early is not None:
            batch.ready[pc] = early
            _join(batch, batch.asleep, pc, held)


def _snapshot(batch: Batch) -> Any:
    steps, live = batch.launch.kernel.steps, 0
    paths = {**batch.blocked, **batch.asleep}
    for pc in paths:
        live |= steps[pc].live
    values = (value for slot, value in enumerate(batch.registers) if value is not None and live >> slot & 1)
    return (
        batch.launch.changes,
        {pc: lanes.tobytes() for pc, lanes in paths.items()},
        [hash(value.tobytes()) for value in values],
    )


def deadlock(batch: Batch) -> KernelFault:
    """The report for a batch in which no thread can go on: who waits on what."""
    stuck = [(pc, lanes, batch.waits[pc]) for pc, lanes in batch.blocked.items()]
    # A wait for a signal is likelier to be the cause than the barriers that it holds up.
    stuck.sort(key=lambda item: (not item[2].times_out, item[2].kind == "deadlock", item[0]))
    stuck[:0] = [(at, batch.asleep[pc], wait) for pc, (at, wait) in batch.polls.items() if pc in batch.asleep]
    (pc, lanes, wait), *others = stuck
    also = [(f"{batch.who_all(who)} will wait {why.reason()}", at) for at, who, why in others[:8]]
    exited = batch.simplify(batch.geometry.present & ~batch.alive)
    advice = "" if exited is None else f"{batch.who_all(exited)} exited earlier"
    problem = f"{batch.who_all(lanes)} will wait for ever {wait.reason()}"
    return batch.fault(wait.kind, problem, also=also, advice=advice, pc=pc)


def _out_of_steps(batch: Batch, path: Mask) -> KernelFault:
    budget = batch.launch.settings.max_steps
    problem = f"{batch.who_all(path)} are still running after the budget of {budget:,} steps"
    return batch.fault("deadlock", problem, advice="If the kernel is only slow, raise the option max_steps.")
