"""Many cases as one scenario: it runs their kernel, and holds what that wrote to their references."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tirx_cuda.arch import Arch
from tirx_cuda.checking import compare
from tirx_cuda.checking.cases import Case
from tirx_cuda.checking.kernel import kernel_of, lowered_source
from tirx_cuda.checking.trials import Arena, Slot, Trial
from tirx_cuda.checking.values import Array, is_float
from tirx_cuda.errors import CheckError
from tirx_cuda.registry.types import Pointer


@dataclass(frozen=True)
class Outcome:
    """What a trial left in a slot that it may write, and what its reference says."""

    trial: Trial
    slot: Slot
    found: Array
    expected: Any  # as the reference gave it, so perhaps of a shape that broadcasts
    atol: Any

    def describe(self, row: tuple[int, ...]) -> str:
        """What the thread at (block, thread) was given, and what it should have made of that."""
        given = [f"{s.operand.name}={_show(s.before[row])}" for s in self.trial.inputs if s.operand.reads]
        expected = np.broadcast_to(self.expected, self.found.shape)
        return (
            f"{self.slot.operand.name}={_show(self.found[row])} for {', '.join(given) or 'no operands'}, "
            f"but its reference gives {_show(expected[row])}"
        )


@dataclass(frozen=True)
class Deviation:
    """The largest error of one result of a trial."""

    case: Case
    ulps: float
    where: str


class Harness:
    """Run as a scenario, it returns each trial's deviations if `measures` is set."""

    def __init__(self, arena: Arena, measures: bool = False) -> None:
        self._arena, self._measures, self._kernel = arena, measures, kernel_of(arena)
        self._sources: dict[str, str] = {}

    def __call__(self, run: Callable[..., None]) -> list[Deviation]:
        memory, deviations = self._arena.filled(), []
        run(self._kernel, memory)
        for outcome in self.outcomes(memory):
            _verify(outcome)
            if self._measures:
                deviations.append(_deviation(outcome))
        return deviations

    def source_of(self, kernel: Any, arch: Arch) -> str:
        """Its kernel only moves data and makes the calls, so it is lowered once for each version of those."""
        functions = [trial.case.functions[arch] for trial in self._arena.trials]
        key = arch.name if None in functions else repr(functions)
        if key not in self._sources:
            self._sources[key] = lowered_source(kernel, arch)
        return self._sources[key]

    def outcomes(self, memory: Array) -> Iterator[Outcome]:
        """`memory` is the kernel's argument, after it has run."""
        for trial in self._arena.trials:
            yield from _outcomes(trial, memory)


@np.errstate(all="ignore")
def _outcomes(trial: Trial, arena: Array) -> list[Outcome]:
    case, count, atol = trial.case, trial.result_count, trial.case.reference.atol

    def fresh_inputs() -> list[Array]:
        return [compare.widened(slot.before) for slot in trial.inputs]

    after = fresh_inputs()  # the reference changes them in place
    returned = case.ask(case.reference.function, case.in_order(after))
    results = [] if count == 0 else [returned] if count == 1 else returned
    if not isinstance(results, list | tuple) or len(results) != count or any(r is None for r in results):
        raise CheckError(f"the reference of {case} must return {count} result{'s' * (count > 1)}")
    if callable(atol):
        atol = case.ask(atol, case.in_order(fresh_inputs()))
    return [
        Outcome(trial, slot, slot.read(arena), expected, atol)
        for slot, expected in zip(trial.slots, [*after, *results], strict=True)
        if slot.operand.writes or isinstance(slot.operand.type, Pointer)
    ]


@np.errstate(all="ignore")
def _verify(outcome: Outcome) -> None:
    trial, found = outcome.trial, outcome.found
    try:
        expected = np.broadcast_to(outcome.expected, found.shape)
        wrong = compare.wrong(found, expected, trial.case.reference, outcome.atol)
    except (ValueError, TypeError) as error:
        name = outcome.slot.operand.name
        raise CheckError(
            f"the reference of {trial.case} does not fit {name}, of shape {found.shape}"
        ) from error
    if wrong.any():
        block, thread = row = tuple(np.argwhere(wrong)[0][:2])
        raise CheckError(
            f"{trial} gives {outcome.describe(row)} (block {block}, thread {thread}; "
            f"{wrong.sum()} of {wrong.size} values differ)"
        )


@np.errstate(all="ignore")
def _deviation(outcome: Outcome) -> Deviation:
    found, case = outcome.found, outcome.trial.case
    if not is_float(found.dtype):  # which has passed, and so is exact
        return Deviation(case, 0.0, "")
    errors = compare.errors_in_ulps(found, np.broadcast_to(outcome.expected, found.shape))
    place = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    return Deviation(case, float(errors[place]), outcome.describe(place[:2]) if errors[place] else "")


def _show(values: Any) -> str:
    return repr(compare.widened(np.asarray(values)).tolist())
