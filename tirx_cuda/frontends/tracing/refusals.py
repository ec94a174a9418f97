"""Errors at the user's line."""

import os
import sys
from pathlib import Path

import torch

from tirx_cuda.errors import TraceError
from tirx_cuda.frontends.tensor import core

LIBRARIES = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, Path(__file__).parents[1]))


def user_line() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    return core.origin.get() or f"{frame.f_code.co_filename}:{frame.f_lineno}"


def refusal(problem: str, data_dependent: bool = False) -> TraceError:
    error = TraceError(f"{user_line()}: {problem}")
    error.data_dependent = data_dependent
    return error
