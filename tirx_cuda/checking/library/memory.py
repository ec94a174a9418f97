"""References for loads, stores and atomics. A cache hint changes no value."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from tvm.script import tirx as T

import tirx_cuda as tc
from tirx_cuda.checking.library.support import Run, assert_same, compiled, flushed
from tirx_cuda.checking.values import Array
from tirx_cuda.intrinsics import atomics, memory

memory.load.reference(lambda source, *hints: source[..., 0])


@memory.prefetch.scenario
def _fetches_ahead(run: Run) -> None:
    @T.prim_func
    def double(A: T.Buffer((32,), "float32")) -> None:
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        memory.prefetch(A.ptr_to([t]))
        A[t] *= 2

    a = torch.arange(32.0)
    run(double, a)
    assert_same(a, torch.arange(32.0) * 2)
    assert "CCTL.E.PF2" in compiled(double).sass, "ptxas made no prefetch into L2 of it"


@memory.store.reference
def _store(destination: Array, value: Array, *hints: str) -> None:
    destination[..., 0] = value


@memory.load_vector.reference
@memory.load_floats.reference
def _load_vector(values: Array, source: Array, *hints: Any) -> None:
    values[...] = source[..., : values.shape[-1]]


@memory.store_vector.reference
@memory.store_floats.reference
def _store_vector(destination: Array, values: Array, *hints: str) -> None:
    destination[..., : values.shape[-1]] = values


def _atomic_add(destination: Array, values: Array, flush: Callable[[Array], Array] = np.asarray) -> None:
    cells = destination[..., : values.shape[-1]]
    cells[...] = flush(flush(cells) + flush(values))


atomics.atomic_add.reference(partial(_atomic_add, flush=flushed), cases={"Float": [tc.f32]})
atomics.atomic_add.reference(_atomic_add, cases={"Float": [tc.f16, tc.bf16]})


@atomics.atomic_add.scenario
def _contention(run: Run) -> None:
    """Many threads add to the same cells. Every partial sum is a small integer, so order does not matter."""

    @T.prim_func
    def count(
        Ones: T.Buffer((64, 8), "bfloat16"),
        Pairs: T.Buffer((8,), "bfloat16"),
        One: T.Buffer((2,), "bfloat16"),
    ) -> None:
        T.device_entry()
        b = T.cta_id([2])
        t = T.thread_id([32])
        atomics.atomic_add(Pairs, Ones[b * 32 + t, 0:8])
        atomics.atomic_add(One.ptr_to([t % 2]), [Ones[b * 32 + t, 0]])

    ones = torch.randint(0, 2, (64, 8), generator=torch.Generator().manual_seed(0)).bfloat16()
    pairs, one = torch.zeros(8).bfloat16(), torch.zeros(2).bfloat16()
    run(count, ones, pairs, one)
    assert_same(pairs.float(), ones.float().sum(0))
    assert_same(one.float(), ones[:, 0].float().view(32, 2).sum(0))
