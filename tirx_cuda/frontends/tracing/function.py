"""`compile`."""

from __future__ import annotations

import functools
import numbers
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from tirx_cuda.devices.device import Device
from tirx_cuda.devices.table import device_for
from tirx_cuda.errors import GraphError, TraceError
from tirx_cuda.frontends.tracing import compat, dry
from tirx_cuda.frontends.tracing.capture import Call, Capture, is_capturing
from tirx_cuda.frontends.tracing.runs import Failure
from tirx_cuda.frontends.tracing.trace import Trace
from tirx_cuda.plan.plan import Plan
from tirx_cuda.runtime import gpu
from tirx_cuda.runtime.custom_op import is_tracing
from tirx_cuda.runtime.export import writing
from tirx_cuda.runtime.kernel import Kernel

_MOST_CAPTURES = 128
_SYMBOLIC = "symbolic"  # the key of the captures that serve many sizes


def compile(
    function: Callable[..., Any], device: str | None = None, arch: str | None = None
) -> CompiledFunction:
    """Compile a torch function or module, and its gradients. It is traced when it is called.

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
        self._captures: dict[Hashable, list[Capture]] = {}
        self._history = compat.new_history()
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        return f"<CompiledFunction {self.__name__}{f' on {self._device}' if self._device else ''}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, (self._function, self._device and str(self._device), self._arch)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_capturing():  # it is part of a larger function
            return self._function(*args, **kwargs)
        return self._call(args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_tracing():
            return self._function(*args, **kwargs)
        capture, call = self._find(args, kwargs)
        try:
            return capture.function(**call)
        except Failure as failure:
            raise failure.args[1] from None

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """What a call would run. It reads no tensor's memory, so meta tensors will do."""
        capture, call = self._find(args, kwargs, is_exact=True)
        return _traced(capture, capture.inputs(call))[0].executable.plan

    def build(self, /, *args: Any, **kwargs: Any) -> list[Kernel]:
        """Build what a call would launch, and run nothing. Returns one `Kernel` for each launch, in order."""
        capture, call = self._find(args, kwargs, is_exact=True)
        trace, _ = _traced(capture, capture.inputs(call))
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
        examples = tuple(  # aligned and apart, as an artifact's arguments are
            x.new_empty_strided(x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in args
        )
        call = Call(function=self._function, args=examples, kwargs={})
        routines = {}
        with torch.no_grad():
            capture = Capture(call, None, None, purpose="export")
            inputs = capture.inputs(call)
            returning = functools.partial(capture.returning, call)
            for arch in writing.chosen_archs(archs, lambda: self._arch or gpu.default_arch()):
                trace, tensors = _traced(capture, inputs, device_for("emulator", arch.name))
                routines[arch.name] = dry.routine_of(self.__name__, trace, tensors, examples, returning)
        writing.write_function(path, self.__name__, routines)

    def _find(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], is_exact: bool = False
    ) -> tuple[Capture, Call]:
        """The guards decide which capture serves a call. The key only spares asking most of them."""
        key: Hashable = tuple(
            [x.shape if type(x) is torch.Tensor else _hint(x) for x in (*args, *kwargs.values())]
        )
        call: Call = {"function": self._function, "args": args, "kwargs": kwargs}
        for kind in (key,) if is_exact else (key, _SYMBOLIC):
            for capture in self._captures.get(kind, ()):
                if (is_exact or capture.serves_calls) and capture.holds(call):
                    return capture, call
        history = None if is_exact else self._history
        try:
            capture = Capture(call, self._device, self._arch, history, "plan" if is_exact else "call")
        except Exception:
            if history is None or not self._captures:
                raise
            capture = Capture(call, self._device, self._arch)  # Dynamo follows less with symbols than without
            self._history = None
        with self._lock:
            key = _SYMBOLIC if capture.is_symbolic else key
            self._captures[key] = [capture, *self._captures.pop(key, ())][:_MOST_CAPTURES]
            while sum(map(len, self._captures.values())) > _MOST_CAPTURES:
                del self._captures[next(iter(self._captures))]
        return capture, call


def _hint(value: Any) -> Hashable:
    return repr(value) if isinstance(value, numbers.Number) else None


def _traced(
    capture: Capture, inputs: Sequence[Any], device: Device | None = None
) -> tuple[Trace, list[torch.Tensor]]:
    try:
        return capture.run.traces.find(inputs, device)[:2]
    except Failure as failure:
        raise failure.args[1] from None
