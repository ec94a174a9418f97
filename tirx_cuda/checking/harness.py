"""Many cases as one scenario: it runs their kernel, and holds what that wrote to their references."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tirx_cuda.checking import compare
from tirx_cuda.checking.cases import Case
from tirx_cuda.checking.kernel import kernel_of
from tirx_cuda.checking.samples import Array
from tirx_cuda.checking.trials import Slot, Trial, filled_arena, lay_out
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


class Harness:
    def __init__(self, cases: list[Case]) -> None:
        self._trials, self._size = lay_out(cases)
        self._kernel = kernel_of(self._trials, self._size)

    def __call__(self, run: Callable[..., None]) -> None:
        arena = filled_arena(self._trials, self._size)
        run(self._kernel, arena)
        for trial in self._trials:
            _verify(trial, arena)

    def outcomes(self, arena: Array) -> list[Outcome]:
        """`arena` is the kernel's argument, after it has run."""
        return [outcome for trial in self._trials for outcome in _outcomes(trial, arena)]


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
        Outcome(trial, slot, slot.within(arena), expected, atol)
        for slot, expected in zip(trial.slots, [*after, *results], strict=True)
        if slot.operand.writes or isinstance(slot.operand.type, Pointer)
    ]


@np.errstate(all="ignore")
def _verify(trial: Trial, arena: Array) -> None:
    for outcome in _outcomes(trial, arena):
        found, name = outcome.found, outcome.slot.operand.name
        try:
            expected = np.broadcast_to(outcome.expected, found.shape)
            wrong = compare.wrong(found, expected, trial.case.reference, outcome.atol)
        except (ValueError, TypeError) as error:
            problem = f"the reference of {trial.case} does not fit {name}, of shape {found.shape}"
            raise CheckError(problem) from error
        if wrong.any():
            block, thread = row = tuple(np.argwhere(wrong)[0][:2])
            given = [f"{s.operand.name}={_show(s.before[row])}" for s in trial.inputs if s.operand.reads]
            raise CheckError(
                f"{trial} gives {name}={_show(found[row])} for {', '.join(given) or 'no operands'}, "
                f"but its reference gives {_show(expected[row])} (block {block}, thread {thread}; "
                f"{wrong.sum()} of {wrong.size} values differ)"
            )


def _show(values: Any) -> str:
    return repr(compare.widened(np.asarray(values)).tolist())
