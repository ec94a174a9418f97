"""Changes to other libraries, each of which is undone when its block ends."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any

import tvm_ffi

from tirx_cuda.tvm_compat.ffi import crosses_ffi

_MISSING = object()
_FORWARDING = ("torch.overrides", "torch._tensor")  # between a tensor's method and a mode


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner).get(name, _MISSING) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            if value is _MISSING:
                delattr(owner, name)
            else:
                setattr(owner, name, value)


def package_of(frame: FrameType) -> str:
    """The top-level package whose code made a call."""
    while frame.f_back and (
        frame.f_globals.get("__name__") in _FORWARDING or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_program(frame: FrameType) -> bool:
    """Whether a frame is the user's program, which alone is shown a GPU.

    torch's own code and ours would go on to ask a driver for it.
    """
    return package_of(frame) not in ("torch", "tirx_cuda")


@contextlib.contextmanager
def shown_to_program(module: ModuleType, **attributes: Any) -> Iterator[None]:
    """The program finds these in the module, unless it assigns its own."""
    members, kind = vars(module), type(module)

    def shown(name: str, value: Any) -> property:
        stock = members.get(name)

        def get(_: ModuleType) -> Any:
            held = members.get(name, stock)
            return value if held is stock and is_program(sys._getframe(1)) else held

        def put(_: ModuleType, held: Any) -> None:
            members[name] = stock if held is value else held

        return property(get, put)

    module.__class__ = type(kind.__name__, (kind,), {n: shown(n, value) for n, value in attributes.items()})
    try:
        yield
    finally:
        module.__class__ = kind


@contextlib.contextmanager
def registered(functions: Mapping[str, Any]) -> Iterator[None]:
    """As global functions of TVM's."""
    before = {name: tvm_ffi.get_global_func(name, allow_missing=True) for name in functions}
    try:
        for name, function in functions.items():
            tvm_ffi.register_global_func(name, crosses_ffi(function), override=True)
        yield
    finally:
        for name, function in before.items():
            if function is None:
                tvm_ffi.remove_global_func(name)
            else:
                tvm_ffi.register_global_func(name, function, override=True)


@contextlib.contextmanager
def redirected(slot: int, target: int) -> Iterator[None]:
    """The C pointer at the address `slot`, which the loader may have made read-only."""
    page = ctypes.c_void_p(slot - slot % mmap.PAGESIZE)
    if ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(1), mmap.PROT_READ | mmap.PROT_WRITE):
        raise OSError(f"cannot write to the table of functions at {slot:#x}")
    pointer = ctypes.c_void_p.from_address(slot)
    before, pointer.value = pointer.value, target
    try:
        yield
    finally:
        pointer.value = before


def pointer_at(address: int) -> int:
    return ctypes.c_void_p.from_address(address).value or 0


def address_of(function: Any) -> int:
    """The address of a C function, or of a ctypes callback."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0
