"""Python functions that C++ calls, and how errors and Ctrl-C get back out of them."""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import tvm_ffi

from tirx_cuda.errors import BuildError, Error

Result = TypeVar("Result")

_MAX_NESTING = 200  # of callbacks: tvm-ffi crashes if Python's own limit is reached inside one

_in_flight = threading.local()

# Ctrl-C can strike in any callback, TVM's too, and would come back from C++ as an empty RuntimeError.
tvm_ffi.register_error("KeyboardInterrupt", KeyboardInterrupt)


@tvm_ffi.register_error("TirxCudaError")
class _Carrier(Exception):
    """Takes an exception through C++, which keeps only a type's name and a message.

    tvm-ffi rebuilds the error by calling this class, and so gets the original back.
    """

    def __new__(cls, message: str) -> Any:
        return getattr(_in_flight, "error", None) or Error(message)


def crosses_ffi(function: Callable[..., Result]) -> Callable[..., Result]:
    """Wraps a function that C++ calls, so that its exceptions reach Python with their type and cause."""

    @functools.wraps(function, assigned=(), updated=())  # tvm-ffi reads a callback's signature
    def crossing(*args: Any) -> Result:
        depth = _in_flight.depth = getattr(_in_flight, "depth", 0) + 1
        try:
            if depth > _MAX_NESTING:
                raise BuildError(f"calls nest over {_MAX_NESTING} deep; assign a part of them to a variable")
            return function(*args)
        except BaseException as error:
            # Crossing as TVM's do, an error doubles its traceback at each of the nested callbacks.
            is_ours = isinstance(error, Error) or error is getattr(_in_flight, "error", None)
            if not is_ours and hasattr(error, "__tvm_ffi_error__"):
                raise  # TVM's own, which crosses as it is
            _in_flight.error = error
            raise Exception.__new__(_Carrier, str(error)) from None
        finally:
            _in_flight.depth = depth - 1

    return crossing


def wrap_global(name: str, wrapper: Callable[..., Any]) -> Any:
    """Replace a global function by `wrapper(original, *args)`, and return the original."""
    original = tvm_ffi.get_global_func(name)
    tvm_ffi.register_global_func(name, crosses_ffi(functools.partial(wrapper, original)), override=True)
    return original


@contextlib.contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """Holds a Ctrl-C back until the block ends, or a second one comes.

    If one strikes while tvm-ffi converts a callback's string argument, it frees that string twice. If one
    strikes while zipfile opens a member for writing, it raises ValueError in place of KeyboardInterrupt.
    """
    handler, pending = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def defer(*details: Any) -> None:
        pending.append(details)
        if len(pending) > 1:
            pending.clear()
            handler(*details)

    try:
        signal.signal(signal.SIGINT, defer)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for details in pending:
            handler(*details)
