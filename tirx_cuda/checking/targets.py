"""One scenario on many architectures. Each is built; those that generate new source are run too."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from tvm import ir

from tirx_cuda.arch import Arch
from tirx_cuda.compiler import nvrtc
from tirx_cuda.compiler.lower import as_module
from tirx_cuda.compiler.prepare import intrinsic_calls
from tirx_cuda.errors import ArchError, CheckError, Error
from tirx_cuda.registry import compat
from tirx_cuda.registry.reference import Scenario, describe
from tirx_cuda.registry.table import CODEGEN_REGISTRY
from tirx_cuda.registry.unit import Unit
from tirx_cuda.runtime import gpu
from tirx_cuda.runtime.kernel import build

Place = Literal["built", "emulator", "cuda"]
PLACES: tuple[Place, ...] = ("built", "emulator", "cuda")


@dataclass
class _Run:
    """What a scenario receives. It keeps what it built, to compare other architectures with."""

    arch: Arch
    on_gpu: bool
    calls: list[ir.Call] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)

    def __call__(self, function: Any, *args: Any) -> None:
        kernel = build(function, self.arch.name, select=False)
        self.calls += intrinsic_calls(as_module(function))
        self.sources.append(kernel.cuda_source)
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


def run_on_each(scenario: Scenario, subjects: set[str], archs: list[Arch]) -> dict[Arch, Place]:
    """`archs` is oldest first. One that lacks another instruction of the scenario is left out."""
    places: dict[Arch, Place] = {}
    runs: dict[tuple[str, ...], _Run] = {}  # by the code that their calls became
    calls: list[ir.Call] = []  # of the latest run
    for arch in archs:
        try:
            twin = runs.get(_expansions(calls, arch)) if calls else None
            if twin:
                for source in twin.sources:
                    nvrtc.compile_source(source, arch)
                places[arch] = "built"
            else:
                run = _play(scenario, subjects, _Run(arch, on_gpu=False))
                calls = run.calls
                runs[_expansions(calls, arch)], places[arch] = run, "emulator"
        except ArchError:
            continue
        if torch.cuda.is_available() and arch == gpu.default_arch():
            _play(scenario, subjects, _Run(arch, on_gpu=True))
            places[arch] = "cuda"
    return places


def _play(scenario: Scenario, subjects: set[str], run: _Run) -> _Run:
    where = f"on {run.arch} {'on the GPU' if run.on_gpu else 'in the emulator'}"
    try:
        scenario(run)
    except CheckError as error:
        raise CheckError(f"{where}, {error}") from error.__cause__
    except AssertionError as error:
        names = " and ".join(sorted(subjects))
        raise CheckError(f"{where}, the scenario {describe(scenario)} of {names} fails: {error}") from error
    except Error as error:
        error.add_note(f"while checking {', '.join(sorted(subjects))} {where}")
        raise
    if uncalled := subjects - {call.op.name for call in run.calls}:
        raise CheckError(f"the scenario {describe(scenario)} runs no kernel that calls {min(uncalled)}")
    return run


def _expansions(calls: list[ir.Call], arch: Arch) -> tuple[str, ...]:
    """Equal for two architectures on which these calls are the same code."""
    unit = Unit(arch)
    with compat.cuda_target(arch):
        expansions = [CODEGEN_REGISTRY[call.op.name].check(call, unit)[1] for call in calls]
    sources = tuple(source for expansion in expansions for source in expansion.func_call.sources)
    return (*sources, arch.name) if any("__CUDA_ARCH" in source for source in sources) else sources
