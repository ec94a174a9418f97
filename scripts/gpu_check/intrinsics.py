"""Each intrinsic's checks, as `check_intrinsic` makes them, with what the emulator and the reference gave.

A reference needs TVM, so it does not travel. The interval that it allows around each value does. A scenario
demands exact values, and the emulator's have just passed it, so there they serve for both.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

import tirx_cuda as tc
from scripts import generate_library
from tirx_cuda.arch import Arch
from tirx_cuda.checking import compare
from tirx_cuda.checking.api import scenarios_of
from tirx_cuda.checking.harness import Harness, Outcome
from tirx_cuda.checking.values import is_float

if TYPE_CHECKING:
    from scripts.gpu_check.bundle import Check, Store


def checks(arch: Arch) -> Iterator[tuple[str, Callable[[Store], list[Check]]]]:
    for codegen in generate_library.library():
        if codegen.exists_on(arch):
            yield (
                f"intrinsic {codegen.name.rpartition('.')[2]}",
                functools.partial(_record, codegen.name, arch),
            )


def _record(name: str, arch: Arch, store: Store) -> list[Check]:
    recorded: list[Check] = []
    for scenario in scenarios_of(name, arch):
        # Another instruction of a scenario may need a newer target.
        with contextlib.suppress(tc.ArchError):
            recorded += play(scenario, arch, store)
    if not recorded:
        raise tc.CheckError(f"{name} has nothing to run on {arch}")
    return recorded


def play(scenario: Callable[..., object], arch: Arch, store: Store) -> list[Check]:
    recorded: list[Check] = []

    def run(function: Any, *args: Any) -> None:
        kernel, before = tc.build(function, arch.name, select=False), [store.tensor(arg) for arg in args]
        kernel(*args)
        if isinstance(scenario, Harness):  # its results are the parts of its one argument
            results = [_part(outcome, store) for outcome in scenario.outcomes(args[0])]
        else:
            results = [
                {"name": f"argument {index}", "argument": index, "offset": 0, "emulator": store.tensor(arg)}
                for index, arg in enumerate(args)
                if not isinstance(arg, int | float)
            ]
        check = {"kind": "intrinsic", "detail": kernel.name, "args": before, "results": results}
        alone = tc.Kernel(kernel._program)  # with no second cubin for tensors that overlap
        recorded.append(check | {"artifact": store.artifact(alone.export)})

    scenario(run)
    return recorded


def _part(outcome: Outcome, store: Store) -> dict[str, Any]:
    found, trial = outcome.found, outcome.trial
    part = {"name": str(trial), "argument": 0, "offset": outcome.slot.offset, "emulator": store.tensor(found)}
    if is_float(found.dtype):
        expected = np.broadcast_to(outcome.expected, found.shape)
        ends = compare.allowed(expected, found.dtype, trial.case.reference, outcome.atol)
        part["allowed"] = [store.tensor(end.astype(found.dtype)) for end in ends]
    return part
