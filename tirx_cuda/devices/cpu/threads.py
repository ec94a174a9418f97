"""Shares a function's rows among threads.

They are torch's own OpenMP threads. Those spin for a while after each of torch's products, so any other pool
would fight them for the cores. No row's result depends on which thread takes it.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from tirx_cuda.devices.cpu.jit import Code

_WORK_PER_THREAD = 2**17  # additions, which outweigh waking it
_SHARES_PER_THREAD = 8  # so that a thread that the system holds up delays little

_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
Team = Callable[[int, Any, int, int], None]  # as GOMP_parallel: a function, its argument, threads and flags


def python_team(function: int, job: Any, threads: int, flags: int) -> None:
    """For a torch without OpenMP. ctypes lets go of the GIL."""
    with ThreadPoolExecutor(threads - 1) as pool:
        for _ in range(threads - 1):
            pool.submit(_Work(function), job)
        _Work(function)(job)


def _find_team() -> Team:
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    try:  # the search covers the libraries that this one needs; LLVM's and Intel's runtimes have it too
        return prototype(("GOMP_parallel", ctypes.CDLL(torch._C.__file__)))
    except (OSError, AttributeError):
        return python_team


team = _find_team()


class Launcher:
    def __init__(self, code: Code, signature: str, multiple: int | None) -> None:
        """Each thread's rows start at a multiple of `multiple`. With None, one thread takes them in order."""
        self._code, self._work, self._multiple = code, _Work(code.address), multiple
        self._pack = struct.Struct(f"=3q{signature}").pack
        self._job = (ctypes.c_int64 * (3 + len(signature))).from_buffer_copy

    def __call__(self, arguments: Sequence[Any], rows: int, work: int) -> None:
        """`work` is that of all the rows, in additions."""
        threads = work // _WORK_PER_THREAD
        if threads > 1 and (multiple := self._multiple):
            threads = min(threads, torch.get_num_threads(), -(-rows // multiple))
            if threads > 1:
                share = -(-rows // (threads * _SHARES_PER_THREAD * multiple)) * multiple
                team(self._code.address, self._job(self._pack(0, rows, share, *arguments)), threads, 0)
                return
        self._work(self._job(self._pack(0, rows, rows, *arguments)))
