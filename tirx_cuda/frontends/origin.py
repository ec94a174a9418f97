"""The line of the user's code that an op comes from, for errors that are raised later."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path

import torch

# The folders of code that is not the user's: torch's, and ours.
LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))

_replayed: ContextVar[str | None] = ContextVar("tirx_cuda_origin", default=None)


def user_line() -> str:
    if place := _replayed.get():
        return place
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def innermost(stack: Sequence[tuple[str, object]]) -> str:
    """The user's last file and line in a recorded stack. If there is none, it is the line that called us."""
    users = [f"{file}:{line}" for file, line in stack if not file.startswith(LIBRARIES)]
    return users[-1] if users else user_line()


@contextlib.contextmanager
def replaying(place: str) -> Iterator[None]:
    """While a front end does what that line says, in the place of Python."""
    token = _replayed.set(place)
    try:
        yield
    finally:
        _replayed.reset(token)


def is_replaying() -> bool:
    return _replayed.get() is not None
