"""What a host function asks of the driver itself: shared memory that grows, and workspaces."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from tvm.script import tirx as T

from scripts.gpu_check.intrinsics import play
from tirx_cuda.arch import Arch

if TYPE_CHECKING:
    from scripts.gpu_check.bundle import Check, Store


@T.prim_func(s_tir=True)
def reverse(x: T.handle):
    """Through shared memory and then a workspace, both of the tensor's size."""
    n = T.int32()
    X = T.match_buffer(x, (n,), "int32")
    middle = T.alloc_buffer((n,), "int32")
    for _ in T.thread_binding(T.min(n, 1), thread="blockIdx.x"):
        shared = T.alloc_buffer((n,), "int32", scope="shared.dyn")
        for t in T.thread_binding(1024, thread="threadIdx.x"):
            for i in range((n + 1023) // 1024):
                if i * 1024 + t < n:
                    shared[i * 1024 + t] = X[i * 1024 + t]
        for t in T.thread_binding(1024, thread="threadIdx.x"):
            for i in range((n + 1023) // 1024):
                if i * 1024 + t < n:
                    middle[i * 1024 + t] = shared[n - 1 - i * 1024 - t]
    for b in T.thread_binding((n + 1023) // 1024, thread="blockIdx.x"):
        for t in T.thread_binding(1024, thread="threadIdx.x"):
            if b * 1024 + t < n:
                X[b * 1024 + t] = middle[b * 1024 + t]


def checks(arch: Arch) -> Iterator[tuple[str, Callable[[Store], list[Check]]]]:
    yield "launch with growing memory", lambda store: play(_growing, arch, store)


def _growing(run: Callable[..., Any]) -> None:
    for size in (5, 13000, 15000):  # the last two need more than 48 KiB
        run(reverse, x := np.arange(size, dtype=np.int32))
        np.testing.assert_equal(x, np.arange(size)[::-1])
