"""What the references and scenarios share."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm.script import tirx as T

import tirx_cuda as tc
from tirx_cuda.checking.values import Array
from tirx_cuda.registry.reference import Scenario

Run = Callable[..., None]
ops = T.cuda.tc


def covers(*intrinsics: tc.Intrinsic) -> Callable[[Scenario], Scenario]:
    """Make a function a scenario of each of these."""

    def attach(scenario: Scenario) -> Scenario:
        for intrinsic in intrinsics:
            intrinsic.scenario(scenario)
        return scenario

    return attach


def compiled(function: Any) -> tc.Kernel:
    """Builds a kernel for a scenario that must look at the code, since its intrinsic changes no value."""
    return tc.build(function, "sm_90a", select=False)


def assert_same(found: Any, expected: Any) -> None:
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected))


def flushed(x: Array) -> Array:
    """Flushes to zero what is subnormal in float32."""
    return np.where(np.abs(x) < 2.0**-126, np.copysign(0, x), x)
