"""One scenario on many architectures. Each is built; those whose PTX is new are run too."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from tirx_cuda.arch import Arch
from tirx_cuda.checking.harness import Harness
from tirx_cuda.checking.kernel import lowered_source
from tirx_cuda.compiler.lower import as_module
from tirx_cuda.compiler.prepare import intrinsic_calls
from tirx_cuda.compiler.program import device_code
from tirx_cuda.errors import ArchError, BuildError, CheckError, Error
from tirx_cuda.registry.reference import Scenario, describe
from tirx_cuda.runtime import gpu
from tirx_cuda.runtime.kernel import build

Place = Literal["built", "emulator", "cuda"]
PLACES: tuple[Place, ...] = ("built", "emulator", "cuda")

_WITHOUT_MEANING = re.compile(r"^\s*(?://|\.(?:version|target|loc|file)\s).*", re.M)


class Passed(NamedTuple):
    place: Place
    returned: Any  # by the scenario: on the GPU if it ran there, else where the same PTX ran


@dataclass
class _Run:
    """What a scenario receives. It keeps what it built, to compare other architectures with."""

    arch: Arch
    on_gpu: bool
    functions: list[Any] = field(default_factory=list)
    code: list[str] = field(default_factory=list)
    returned: Any = None

    def __call__(self, function: Any, *args: Any) -> None:
        kernel = build(function, self.arch.name, select=False)
        self.functions.append(function)
        self.code.append(_instructions(kernel.ptx))
        if not self.on_gpu:
            return kernel(*args)
        tensors = {
            i: torch.as_tensor(a) for i, a in enumerate(args) if isinstance(a, torch.Tensor | np.ndarray)
        }
        copies = {i: tensor.cuda() for i, tensor in tensors.items()}
        kernel(*(copies.get(i, arg) for i, arg in enumerate(args)))
        for i, tensor in tensors.items():
            tensor.copy_(copies[i])
        return None


def run_on_each(scenario: Scenario, subjects: set[str], archs: list[Arch]) -> dict[Arch, Passed]:
    """`archs` is oldest first. One that lacks another instruction of the scenario is left out."""
    passed: dict[Arch, Passed] = {}
    runs: list[_Run] = []
    source_of = scenario.source_of if isinstance(scenario, Harness) else lowered_source
    for arch in archs:
        try:
            if twin := _twin(runs, arch, source_of):
                passed[arch] = Passed("built", twin.returned)
            else:
                runs.append(_play(scenario, subjects, _Run(arch, on_gpu=False)))
                passed[arch] = Passed("emulator", runs[-1].returned)
        except ArchError:
            continue
        if torch.cuda.is_available() and arch == gpu.default_arch():
            passed[arch] = Passed("cuda", _play(scenario, subjects, _Run(arch, on_gpu=True)).returned)
    return passed


def _twin(runs: list[_Run], arch: Arch, source_of: Callable[[Any, Arch], str]) -> _Run | None:
    """An earlier run whose kernels have the same PTX on `arch`. C++ can branch on the target unseen."""
    if not runs:
        return None
    try:
        code = [_instructions(device_code(source_of(f, arch), arch).ptx) for f in runs[-1].functions]
    except BuildError:  # running the scenario reports it, with what was being checked
        return None
    return next((run for run in runs if run.code == code), None)


def _instructions(ptx: str) -> str:
    return _WITHOUT_MEANING.sub("", ptx)


def _play(scenario: Scenario, subjects: set[str], run: _Run) -> _Run:
    where = f"on {run.arch} {'on the GPU' if run.on_gpu else 'in the emulator'}"
    try:
        run.returned = scenario(run)
    except CheckError as error:
        raise CheckError(f"{where}, {error}") from error.__cause__
    except AssertionError as error:
        names = " and ".join(sorted(subjects))
        raise CheckError(f"{where}, the scenario {describe(scenario)} of {names} fails: {error}") from error
    except Error as error:
        error.add_note(f"while checking {', '.join(sorted(subjects))} {where}")
        raise
    called = {call.op.name for function in run.functions for call in intrinsic_calls(as_module(function))}
    if uncalled := subjects - called:
        raise CheckError(f"the scenario {describe(scenario)} runs no kernel that calls {min(uncalled)}")
    return run
