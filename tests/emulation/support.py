"""Kernels that know nothing of the plugin."""

import inspect

from tvm.script import tirx as T


@T.prim_func
def scale(x: T.handle, y: T.handle, factor: T.float32):
    n = T.int32()
    X = T.match_buffer(x, (n,), "float32")
    Y = T.match_buffer(y, (n,), "float32")
    T.device_entry()
    b = T.cta_id([(n + 31) // 32])
    t = T.thread_id([32])
    if b * 32 + t < n:
        Y[b * 32 + t] = X[b * 32 + t] * factor  # the product


@T.prim_func
def racy(A: T.Buffer((64,), "float32")):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([64])
    tile = T.alloc_buffer((64,), "float32", scope="shared")
    tile[t] = A[t]
    A[t] = tile[63 - t]  # the race


def line_of(comment):
    """The number of the line that ends with this comment, in the caller's file or else in this one."""
    for file in (inspect.stack()[1].filename, __file__):
        with open(file) as text:
            for number, line in enumerate(text, 1):
                if line.rstrip().endswith(f"# {comment}"):
                    return number
    raise AssertionError(comment)
