"""Builds a template's specialisation once, and launches it."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from tirx_cuda.arch import Arch
from tirx_cuda.compiler.program import compile_function, compile_recipe
from tirx_cuda.graph.ops import Opaque
from tirx_cuda.registry import table
from tirx_cuda.runtime.kernel import Kernel

Launches = list[tuple[Kernel, Sequence[Any]]]

_EMULATED_PROCESSORS = 132  # as an H100 SXM
_MOST_SHORTCUTS = 4096

_shortcuts: list[dict[Hashable, Any]] = []
_listeners: ContextVar[tuple[Callable[[Kernel, Sequence[Any]], None], ...]] = ContextVar(
    "launches", default=()
)


def new_shortcuts() -> dict[Hashable, Any]:
    """What a function remembers in order to skip its checks. Emptied when full, or possibly stale.

    It is a plain dict, since Python indexes a subclass more slowly.
    """
    _shortcuts.append({})
    return _shortcuts[-1]


def remember(shortcuts: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(shortcuts) >= _MOST_SHORTCUTS:
        shortcuts.clear()
    shortcuts[key] = value


def forget_shortcuts() -> None:
    for shortcuts in _shortcuts:
        shortcuts.clear()


@functools.lru_cache(maxsize=1024)
def built(template: Callable[[Any], Any], spec: Hashable, arch: Arch) -> Kernel:
    """The template's name and the spec's `repr` must together describe the kernel in full."""
    recipe = f"{template.__name__} {spec!r}"
    if f"{Opaque.__name__}(" in recipe:  # a user's intrinsic, which only its traced calls describe
        return Kernel(compile_function(template(spec), arch, fast_math=False, select=False))
    return Kernel(compile_recipe(recipe, lambda: template(spec), arch))


def run(template: Callable[[Any], Any], spec: Hashable, arch: Arch, *args: Any) -> Kernel:
    kernel = built(template, spec, arch)
    launch(kernel, args)
    return kernel


def launch(kernel: Kernel, args: Sequence[Any]) -> None:
    for listener in _listeners.get():
        listener(kernel, args)
    kernel(*args)


@contextlib.contextmanager
def listening(listener: Callable[[Kernel, Sequence[Any]], None]) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


@contextlib.contextmanager
def kernels_used() -> Iterator[list[Kernel]]:
    """Collects the kernels that library calls launch."""
    forget_shortcuts()  # some bypass `launch`
    used: list[Kernel] = []
    with listening(lambda kernel, _: used.append(kernel)):
        yield used


@functools.cache
def processors(device: torch.device) -> int:
    if device.type != "cuda":
        return _EMULATED_PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


table.on_replacement(built.cache_clear)
table.on_replacement(forget_shortcuts)
