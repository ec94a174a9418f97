"""The traces of a function that reads only its arguments, and which one a call needs."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tirx_cuda.compiler import includes
from tirx_cuda.devices.device import Device
from tirx_cuda.devices.table import device_for
from tirx_cuda.frontends.tracing import compat
from tirx_cuda.frontends.tracing.compat import pytree
from tirx_cuda.frontends.tracing.inputs import Shared
from tirx_cuda.frontends.tracing.refusals import refusal
from tirx_cuda.frontends.tracing.trace import PLAIN, Trace, signature
from tirx_cuda.registry import table
from tirx_cuda.runtime import allocations, gpu

_MOST_TRACES = 128

_caches: weakref.WeakSet[Traces] = weakref.WeakSet()


class Traces:
    def __init__(self, function: Callable[..., Any], device: Device | None, arch: str | None) -> None:
        """With no device, each trace is for where its tensors are."""
        self._function, self._device, self._arch = function, device, arch
        self._kept: dict[Any, Trace] = {}
        self._lock = threading.RLock()
        _caches.add(self)

    def find(self, args: Sequence[Any], device: Device | None = None) -> tuple[Trace, list[torch.Tensor]]:
        """The trace for this call, and the tensors to run it on."""
        includes.notice_changes()
        leaves, spec = args, None
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if len(tensors) < len(args) and any(isinstance(arg, tuple | list | dict) for arg in args):
            leaves, spec = pytree.tree_flatten(args)
            tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        key = (*map(_key, leaves), spec, device, *_settings())

        def call(*standins: torch.Tensor) -> Any:
            given = iter(standins)
            values = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            return self._function(*(values if spec is None else pytree.tree_unflatten(values, spec)))

        def traced(sharing: tuple[tuple[int, Shared], ...]) -> Trace:
            trace = self._kept.get((key, sharing))
            if trace is None or not trace.is_current():
                target = device or self._device_for(tensors)
                trace = self._add((key, sharing), lambda: Trace(call, tensors, target, dict(sharing)))
            return trace

        trace = traced(())
        if trace.written and (sharing := trace.sharing([*tensors, *trace.captured])):
            trace = traced(sharing)
        return trace, tensors + trace.captured

    def clear(self) -> None:
        self._kept.clear()

    def _add(self, key: Any, make: Callable[[], Trace]) -> Trace:
        with self._lock:
            trace = self._kept[key] = make()
            if len(self._kept) > _MOST_TRACES:
                del self._kept[next(iter(self._kept))]
        return trace

    def _device_for(self, tensors: Sequence[torch.Tensor]) -> Device:
        gpus = (x.device for x in tensors if x.is_cuda or (gpu.emulated and x.device is allocations.DEVICE))
        return self._device or device_for(next(gpus, "cpu"), self._arch)


def _forget_traces() -> None:
    for cache in list(_caches):
        cache.clear()


table.on_replacement(_forget_traces)


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return signature(value)
    if not isinstance(value, PLAIN):
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise refusal(f"cannot compile a call that takes a {kind}")
    return type(value), repr(value)  # which tells 0.0 from -0.0, and finds NaN again


def _settings() -> tuple[Any, ...]:
    """What changes the ops that a function calls."""
    if not compat.is_any_autocast_enabled():
        return (torch.get_default_dtype(),)
    casts = (torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))
    return torch.get_default_dtype(), *casts
