"""A case takes a kernel's module and configuration, and yields `(actual, expected[, tolerance])`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

TOLERANCE = 0.01  # of the largest expected value; rounding to bfloat16 alone takes 0.004


@dataclass(frozen=True)
class Case:
    run: Callable[[Any, dict[str, Any]], Iterator[tuple[Any, ...]]]
    label: str  # the start of the label of one of the kernel's configurations
    changes: dict[str, Any]

    def config(self, module: Any) -> dict[str, Any]:
        found = next(config for config in module.CONFIGS if config["label"].startswith(self.label))
        return {key: value for key, value in {**found, **self.changes}.items() if key != "label"}


CASES: dict[str, Case] = {}
_compiled: dict[Any, Any] = {}  # by module, which has one case


def case(name: str, label: str = "", **changes: Any) -> Callable[[Any], Any]:
    def declare(run: Any) -> Any:
        CASES[name] = Case(run, label, changes)
        return run

    return declare


def compiled(module: Any, config: dict[str, Any]) -> Any:
    """The kernel's executable, or a list of them, from stock `tvm.compile`."""
    from tirx_kernels.runner import compile_kernel

    if module not in _compiled:
        made = module.get_kernel(**config)
        _compiled[module] = (
            [*map(compile_kernel, made)] if isinstance(made, list | tuple) else compile_kernel(made)
        )
    return _compiled[module]


def error(actual: torch.Tensor, expected: torch.Tensor, tolerance: float = TOLERANCE) -> float:
    """The largest difference, over the largest expected value. It raises if that is beyond the tolerance."""
    actual, expected = actual.double().reshape(expected.shape), expected.detach().double()
    largest = expected.nan_to_num(posinf=0, neginf=0).abs().max()
    if not largest > 0:
        raise AssertionError("the expected values are all zero, so they show nothing")
    found = float(torch.where(actual == expected, 0, actual - expected).abs().max() / largest)
    if not found <= tolerance:
        raise AssertionError(f"a result of shape {tuple(expected.shape)} is off by {found:.3g} of its range")
    return found
