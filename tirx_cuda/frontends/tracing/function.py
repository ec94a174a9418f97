"""`compile`, and its cache of traces."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from tirx_cuda.devices.device import Device
from tirx_cuda.devices.table import device_for
from tirx_cuda.errors import GraphError, TraceError
from tirx_cuda.frontends.tracing import dry
from tirx_cuda.frontends.tracing.inputs import Shared
from tirx_cuda.frontends.tracing.refusals import refusal
from tirx_cuda.frontends.tracing.trace import PLAIN, Trace, signature
from tirx_cuda.frontends.tracing.watching import Watch
from tirx_cuda.plan.plan import Plan
from tirx_cuda.registry import table
from tirx_cuda.runtime import gpu
from tirx_cuda.runtime.custom_op import is_tracing
from tirx_cuda.runtime.export import writing
from tirx_cuda.runtime.kernel import Kernel

_MOST_TRACES = 128

_functions: weakref.WeakSet[CompiledFunction] = weakref.WeakSet()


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
        self._traces: dict[Any, Trace] = {}
        self._watch, self._lock = Watch(None), threading.RLock()
        _functions.add(self)

    def __repr__(self) -> str:
        return f"<CompiledFunction {self.__name__}{f' on {self._device}' if self._device else ''}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, (self._function, self._device and str(self._device), self._arch)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():  # it is part of a larger function
            return self._function(*args, **kwargs)
        trace, tensors = self._traced(args, kwargs)
        return trace.run(tensors)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """What a call would run. It reads no tensor's memory, so meta tensors will do."""
        return self._traced(args, kwargs)[0].executable.plan

    def build(self, /, *args: Any, **kwargs: Any) -> list[Kernel]:
        """Build what a call would launch, and run nothing. Returns one `Kernel` for each launch, in order."""
        trace, _ = self._traced(args, kwargs)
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
            trace, _ = self._traced(examples, {}, device_for("emulator", arch.name))
            routines[arch.name] = dry.routine_of(self.__name__, trace, args)
        writing.write_function(path, self.__name__, routines)

    def _traced(
        self, args: Sequence[Any], kwargs: dict[str, Any], device: Device | None = None
    ) -> tuple[Trace, list[torch.Tensor]]:
        """The trace for this call, and the tensors to run it on."""
        leaves, spec = args, None
        if kwargs or any(isinstance(arg, tuple | list | dict) for arg in args):
            leaves, spec = pytree.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        key = (*map(_key, leaves), spec, device, *_settings())
        if not self._watch.is_current():
            self._traces.clear()

        def call(*standins: torch.Tensor) -> Any:
            given = iter(standins)
            values = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            args, kwargs = (values, {}) if spec is None else pytree.tree_unflatten(values, spec)
            return self._function(*args, **kwargs)

        def find(sharing: tuple[tuple[int, Shared], ...]) -> Trace:
            trace = self._traces.get((key, sharing))
            if trace is None or not trace.is_current():
                with self._lock:
                    before = Watch(self._function)
                    try:
                        trace = Trace(call, tensors, device or self._device_for(tensors), dict(sharing))
                    finally:
                        has_leaked = before.undo_leaks()
                    if has_leaked:
                        raise refusal(
                            f"{self.__name__} keeps a tensor in an attribute or a variable; "
                            "return the tensor, or write it to a buffer in place"
                        )
                    self._watch, self._traces[key, sharing] = Watch(self._function), trace
                    if len(self._traces) > _MOST_TRACES:
                        del self._traces[next(iter(self._traces))]
            return trace

        trace = find(())
        if trace.written and (sharing := trace.sharing([*tensors, *trace.captured])):
            trace = find(sharing)
        return trace, tensors + trace.captured

    def _device_for(self, tensors: Sequence[torch.Tensor]) -> Device:
        return self._device or device_for(next((x.device for x in tensors if x.is_cuda), "cpu"), self._arch)


def _forget_traces() -> None:
    for function in list(_functions):
        function._traces.clear()


table.on_replacement(_forget_traces)


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return signature(value)
    if not isinstance(value, PLAIN):
        raise refusal(
            f"a compiled function takes tensors, numbers, strings and None, and lists and dicts of them, "
            f"not {type(value).__name__}; let the function close over it"
        )
    return type(value), repr(value)  # which tells 0.0 from -0.0, and finds NaN again


def _settings() -> tuple[Any, ...]:
    """What changes the ops that a function calls."""
    if not torch._C._is_any_autocast_enabled():
        return (torch.get_default_dtype(),)
    casts = (torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))
    return torch.get_default_dtype(), *casts
