"""A TVMScript kernel for this problem, with one block for each row.

tirx-cuda run python/problems/scaled_softmax --solution python/problems/scaled_softmax/solution.py
"""

from tvm.script import tirx as T

import tirx_cuda as tc

WIDTH = 1024


@T.prim_func
def softmax(logits: T.handle, temperature: T.float32, probs: T.handle):
    rows = T.int32()
    X = T.match_buffer(logits, (rows, WIDTH), "float32")
    P = T.match_buffer(probs, (rows, WIDTH), "float32")
    T.device_entry()
    row = T.cta_id([rows])
    column = T.thread_id([WIDTH])
    x = X[row, column] / temperature
    weight = T.exp(x - T.cuda.tc.block_max(x))
    P[row, column] = weight / T.cuda.tc.block_sum(weight)


kernel = tc.build(softmax)


def run(logits, temperature, probs):
    """With parameters for the outputs, after the inputs, it is given tensors to write them to."""
    kernel(logits, temperature, probs)
