"""`compile`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from tirx_cuda.devices.table import device_for
from tirx_cuda.errors import GraphError, TraceError
from tirx_cuda.frontends.tracing import dry
from tirx_cuda.frontends.tracing.cache import Traces
from tirx_cuda.plan.plan import Plan
from tirx_cuda.runtime import gpu
from tirx_cuda.runtime.custom_op import is_tracing
from tirx_cuda.runtime.export import writing
from tirx_cuda.runtime.kernel import Kernel


def compile(
    function: Callable[..., Any], device: str | None = None, arch: str | None = None
) -> CompiledFunction:
    """Compile a torch function or module for inference. It is traced at its first call with each signature.

    device: "interpreter", "cpu", "emulator" or "cuda". By default, where a call's tensors are.
    arch: what to build for. By default the GPU present, or else sm_90a.
    """
    return CompiledFunction(function, device, arch)


class CompiledFunction:
    """Called as the function is. What it cannot compile is a `TraceError`, with the op and the line."""

    def __init__(
        self, function: Callable[..., Any], device: str | None = None, arch: str | None = None
    ) -> None:
        if not callable(function):
            raise TraceError(f"compile takes a function or a module, not {type(function).__name__}")
        self.__name__ = type(function).__name__
        functools.update_wrapper(self, function, updated=())
        self._function, self._arch = function, arch
        self._device = None if device is None else device_for(device, arch)
        self._traces = Traces(function, self._device, arch)

    def __repr__(self) -> str:
        return f"<CompiledFunction {self.__name__}{f' on {self._device}' if self._device else ''}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, (self._function, self._device and str(self._device), self._arch)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():  # it is part of a larger function
            return self._function(*args, **kwargs)
        trace, tensors = self._traces.find(args, kwargs)
        return trace.run(tensors)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """What a call would run. It reads no tensor's memory, so meta tensors will do."""
        return self._traces.find(args, kwargs)[0].executable.plan

    def build(self, /, *args: Any, **kwargs: Any) -> list[Kernel]:
        """Build what a call would launch, and run nothing. Returns one `Kernel` for each launch, in order."""
        trace, _ = self._traces.find(args, kwargs)
        if trace.device.name not in ("emulator", "cuda"):
            raise GraphError(
                f"the device {trace.device.name!r} has no CUDA kernels; use 'emulator' or 'cuda'"
            )
        return dry.kernels_of(trace)

    def export(self, path: writing.Location, *args: Any, archs: writing.Archs = None) -> None:
        """Write an artifact of the GPU's launches, whatever the device. It holds the tensors closed over.

        args: examples, which fix each tensor's shape, strides and dtype, and each number's value.
        archs: such as `["sm_80", "sm_90a"]`. By default this function's own.
        """
        examples = [  # aligned and apart, as an artifact's arguments are
            x.new_empty_strided(x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in args
        ]
        routines = {}
        for arch in writing.chosen_archs(archs, lambda: self._arch or gpu.default_arch()):
            trace, _ = self._traces.find(examples, {}, device_for("emulator", arch.name))
            routines[arch.name] = dry.routine_of(self.__name__, trace, args)
        writing.write_function(path, self.__name__, routines)
