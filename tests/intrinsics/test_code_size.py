"""A kernel that calls an intrinsic does what its twin in CUDA C++ does, in no more instructions."""

import numpy as np
import pytest

import tirx_cuda as tc
from scripts import bench_intrinsics
from scripts.bench_intrinsics import BLOCKS, PAIRS, THREADS


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_against_inline_ptx(name):
    pair, rows = PAIRS[name], BLOCKS * THREADS
    a = np.random.default_rng(0).integers(0, 2**32, rows * pair.reads)
    a = (a % 64 / 8 - 4 if "float" in pair.source else a).astype(pair.source)  # whose sums are exact
    ours, theirs = np.zeros((2, rows * pair.writes), pair.result)
    tc.build(pair.function(), "sm_90a", select=False)(a, ours, rows - 32)
    tc.emulator.launch(pair.compiled_cuda("sm_90a").ptx, "kernel", BLOCKS, THREADS, [a, theirs, rows - 32])
    assert ours.any()
    assert ours.tobytes() == theirs.tobytes()
    our_count, their_count = bench_intrinsics.counts(pair, "sm_90a")
    assert our_count <= their_count
