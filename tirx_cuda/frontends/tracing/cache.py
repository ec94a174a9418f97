"""The traces of a function that reads only its arguments, and which one a call needs."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tirx_cuda.compiler import includes
from tirx_cuda.devices.device import Device
from tirx_cuda.devices.table import device_for
from tirx_cuda.frontends.tracing import compat
from tirx_cuda.frontends.tracing.compat import pytree
from tirx_cuda.frontends.tracing.inputs import Shared
from tirx_cuda.frontends.tracing.refusals import refusal
from tirx_cuda.frontends.tracing.trace import PLAIN, Changing, Trace, signature
from tirx_cuda.frontends.tracing.varying import Varying, formulas_of, numbers_of
from tirx_cuda.graph.sizes import Values
from tirx_cuda.registry import table
from tirx_cuda.runtime import allocations, gpu
from tirx_cuda.runtime.recording import is_exporting

_MOST_TRACES = 128

_caches: weakref.WeakSet[Traces] = weakref.WeakSet()


class Found(NamedTuple):
    trace: Trace
    tensors: list[torch.Tensor]  # to run it on
    values: Values  # of its symbols


class Traces:
    def __init__(
        self, function: Callable[..., Any], examples: Sequence[Any], device: Device | None, arch: str | None
    ) -> None:
        """What is symbolic in the `examples` of the arguments is so in a trace too, where that can be.

        With no device, each trace is for where its tensors are.
        """
        self._function, self._device, self._arch = function, device, arch
        is_exact = device is not None and device.name == "interpreter"  # which compiles nothing
        found = [] if is_exact else map(formulas_of, pytree.tree_leaves(list(examples)))
        self._formulas = {place: formulas for place, formulas in enumerate(found) if formulas}
        self._kept: dict[Any, list[Trace]] = {}
        self._lock = threading.RLock()
        _caches.add(self)

    def find(self, args: Sequence[Any], device: Device | None = None) -> Found:
        """The trace for this call."""
        includes.notice_changes()
        leaves, spec = args, None
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if len(tensors) < len(args) and any(isinstance(arg, tuple | list | dict) for arg in args):
            leaves, spec = pytree.tree_flatten(args)
            tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        keys, settings = list(map(_key, leaves)), (spec, device, *_settings())

        def call(*given: Any) -> Any:
            return self._function(*(given if spec is None else pytree.tree_unflatten(given, spec)))

        def traced(formulas: dict[int, list[Any]], sharing: tuple[tuple[int, Shared], ...] = ()) -> Found:
            general = keys.copy()
            for place in formulas:
                general[place] = (
                    keys[place][2:] if isinstance(leaves[place], torch.Tensor) else keys[place][0]
                )
            key = (*general, settings, sharing)
            numbers = tuple([x for place in formulas for x in numbers_of(leaves[place])])
            for trace in self._kept.get(key, ()):
                if (values := trace.bind(numbers)) is not None and trace.is_current():
                    return Found(trace, tensors + trace.captured, values)
            given = [Changing(x) if place in formulas else x for place, x in enumerate(leaves)]
            with self._lock:
                try:
                    varying = Varying(numbers, [x for each in formulas.values() for x in each])
                    trace = Trace(call, given, device or self._device_for(tensors), dict(sharing), varying)
                except Exception:
                    if not formulas:
                        raise
                    found = traced({})  # if it is not the symbols' doing, this raises it again
                    self._formulas = {}
                    return found
                self._kept[key] = [trace, *self._kept.pop(key, ())][:_MOST_TRACES]
                while sum(map(len, self._kept.values())) > _MOST_TRACES:
                    del self._kept[next(iter(self._kept))]
            return Found(trace, tensors + trace.captured, tuple(varying.symbols.hints.values()))

        found = traced({} if is_exporting() else self._formulas)
        sharing = found.trace.sharing(found.tensors) if found.trace.written else ()
        return traced({}, sharing) if sharing else found

    def clear(self) -> None:
        self._kept.clear()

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
