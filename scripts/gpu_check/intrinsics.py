"""Each intrinsic's checks, as `check_intrinsic` makes them, with what the emulator and the reference gave.

A reference needs TVM, so it does not travel. The interval that it allows around each value does. A scenario
demands exact values, and the emulator's have just passed it, so there they serve for both.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np

import tirx_cuda as tc
from scripts import generate_library
from tirx_cuda.arch import Arch
from tirx_cuda.checking import api, compare, harness

if TYPE_CHECKING:
    from scripts.gpu_check.bundle import Check, Store


def checks(arch: Arch) -> Iterator[tuple[str, Callable[[Store], list[Check]]]]:
    for codegen in generate_library.library():
        if arch.has(codegen.arch or arch):
            yield (
                f"intrinsic {codegen.name.rpartition('.')[2]}",
                functools.partial(_record, codegen.name, arch),
            )


def _record(name: str, arch: Arch, store: Store) -> list[Check]:
    recorded: list[Check] = []
    for scenario, _, _ in api._scenarios({api._codegen(name): [arch]}):
        # Another instruction of a scenario may need a newer target.
        with contextlib.suppress(tc.ArchError):
            recorded += _play(scenario, arch, store)
    if not recorded:
        raise tc.CheckError(f"{name} has nothing to run on {arch}")
    return recorded


def _play(scenario: Callable[..., object], arch: Arch, store: Store) -> list[Check]:
    recorded: list[Check] = []
    slots: list[dict[str, Any]] = []
    verify, wrong = harness._verify, compare.wrong

    def run(function: Any, *args: Any) -> None:
        kernel, before = tc.build(function, arch.name, select=False), [store.tensor(arg) for arg in args]
        kernel(*args)
        tensors = [(index, arg) for index, arg in enumerate(args) if not isinstance(arg, int | float)]
        results = [
            {"name": f"argument {index}", "argument": index, "offset": 0, "emulator": store.tensor(arg)}
            for index, arg in tensors
        ]
        check = {"kind": "intrinsic", "detail": kernel.name, "args": before, "results": results}
        recorded.append(check | {"artifact": store.artifact(kernel.export)})

    def verify_and_keep(trial: Any, arena: Any) -> None:
        def keep(found: Any, expected: Any, reference: Any, atol: Any) -> Any:
            slot = {"name": f"{trial.case}{' in a vectorised loop' * trial.is_vectorised}", "argument": 0}
            slot |= {"offset": found.ctypes.data - arena.ctypes.data, "emulator": store.tensor(found)}
            if compare.is_float(found.dtype):
                slot["allowed"] = [store.tensor(end) for end in _interval(found, expected, reference, atol)]
            slots.append(slot)
            return wrong(found, expected, reference, atol)

        with mock.patch.object(compare, "wrong", keep):
            verify(trial, arena)

    with mock.patch.object(harness, "_verify", verify_and_keep):
        scenario(run)
    if slots:  # they are the parts of its one argument
        recorded[0]["results"] = slots
    return recorded


def _interval(found: Any, expected: Any, reference: Any, atol: Any) -> list[Any]:
    """Its ends, as in `compare.wrong`."""
    exact = expected.astype(np.float64)
    error = atol + reference.rtol * np.abs(exact) + reference.ulps * compare.ulp(exact, found.dtype)
    error = np.where(np.isfinite(exact), error, 0)
    return [compare.rounded(exact + sign * error, found.dtype).astype(found.dtype) for sign in (-1, 1)]
