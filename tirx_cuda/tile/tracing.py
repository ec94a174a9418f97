"""The kernel that is being traced: its target, its block, and the loops and branches that are open."""

import numbers
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tirx_cuda.arch import Arch, get_arch
from tirx_cuda.errors import OperandError
from tirx_cuda.runtime.gpu import default_arch
from tirx_cuda.tvm_compat.parsing.targets import traced_target
from tirx_cuda.tvm_compat.script import (
    declare_early_launch,
    is_branch,
    is_device_entry,
    is_function,
    is_loop,
    open_frames,
)

Scopes = tuple[Any, ...]  # outermost first


@dataclass
class Trace:
    function: Any
    arch: Arch | None = None
    block: Any = None
    must_await: bool = False  # the previous launch


_latest: ContextVar[Trace | None] = ContextVar("tirx_cuda_tile_trace", default=None)


def trace() -> Trace:
    function = next(filter(is_function, open_frames()), None)
    if function is None:
        raise OperandError("tile operations emit code, so they work only inside a @T.prim_func")
    if (latest := _latest.get()) is None or not latest.function.same_as(function):
        _latest.set(latest := Trace(function))
    return latest


def target(arch: str | None = None) -> Arch:
    """The architecture that this kernel is being written for: whichever it is built for.

    With `arch`, as a kernel's first tile operation, it is written for that one alone.
    """
    current = trace()
    if arch is not None and current.arch not in (None, get_arch(arch)):
        raise OperandError(f"earlier tile operations are for {current.arch}; put tile.target({arch!r}) first")
    if current.arch is None:
        current.arch = traced_target(default_arch) if arch is None else get_arch(arch)
    return current.arch


def launch_early() -> None:
    """From sm_90, let the kernel start during the stream's previous one. It stands before `T.device_entry()`.

    Its threads must touch no tensor before `block.await_previous_launch()`.
    """
    trace().must_await = True
    if not is_function(open_frames()[-1]):
        raise OperandError("tile.launch_early() stands before T.device_entry(), and in no loop or branch")
    if target().has("sm_90"):
        declare_early_launch()


def is_in_device_code() -> bool:
    return any(map(is_device_entry, open_frames()))


def scopes() -> Scopes:
    return tuple(frame for frame in open_frames() if is_loop(frame) or is_branch(frame))


def encloses(outer: Scopes, inner: Scopes) -> bool:
    """Whether whatever runs in `inner` is also in `outer`."""
    return len(outer) <= len(inner) and (not outer or outer[-1].same_as(inner[len(outer) - 1]))


def static(name: str, value: Any) -> int:
    """A positive size that must be known as the kernel is traced."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | tirx.IntImm):
        raise OperandError(
            f"{name} must be a constant, not {value}; a name that the kernel assigns is a variable, "
            "so define it outside, or with T.meta_var"
        )
    if int(value) < 1:
        raise OperandError(f"{name} must be positive, not {int(value)}")
    return int(value)


def static_shape(shape: Any) -> tuple[int, int]:
    if not isinstance(shape, tuple | list) or len(shape) != 2:
        raise OperandError(f"a tile's shape is (rows, columns), not {shape}")
    return static("a tile's number of rows", shape[0]), static("a tile's number of columns", shape[1])
