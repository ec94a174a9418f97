"""Special registers (PTX ISA 10)."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.machine.batch import Batch, Reader
from tirx_cuda.emulator.machine.buffers import GRID_WORKSPACE
from tirx_cuda.emulator.machine.geometry import coordinate
from tirx_cuda.emulator.machine.grid import MULTIPROCESSORS
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.ptx.layout import align_up


def cluster_rank(batch: Batch) -> Array:
    return batch.geometry.rank[None, : None if batch.geometry.ranks > 1 else 1]


def _thread(batch: Batch) -> Array:
    return batch.geometry.lane % batch.geometry.block_lanes


def _lane_bit(batch: Batch) -> Array:
    return np.asarray(1 << batch.geometry.lane % WARP_SIZE)


def _cluster(batch: Batch) -> Array:
    return batch.clusters[:, None]


def _allocated_shared(batch: Batch) -> int:
    kernel = batch.launch.kernel
    unit = 256 if kernel.arch.capability < 80 else 128
    return align_up(kernel.shared.static_bytes + batch.launch.dynamic_shared, unit)


_PER_AXIS: dict[str, Callable[[int, Batch], Any]] = {
    "tid": lambda axis, b: coordinate(_thread(b), b.geometry.block, axis),
    "ntid": lambda axis, b: b.geometry.block[axis],
    "ctaid": lambda axis, b: b.geometry.block_index(_cluster(b), cluster_rank(b), axis),
    "nctaid": lambda axis, b: b.geometry.grid[axis],
    "clusterid": lambda axis, b: coordinate(_cluster(b), b.geometry.cluster_grid, axis),
    "nclusterid": lambda axis, b: b.geometry.cluster_grid[axis],
    "cluster_ctaid": lambda axis, b: coordinate(cluster_rank(b), b.geometry.cluster, axis),
    "cluster_nctaid": lambda axis, b: b.geometry.cluster[axis],
}
FIXED: dict[str, Callable[[Batch], Any]] = {
    **{
        f"%{name}.{x}": partial(value, axis)
        for name, value in _PER_AXIS.items()
        for axis, x in enumerate("xyz")
    },
    "%laneid": lambda b: b.geometry.lane % WARP_SIZE,
    "%warpid": lambda b: _thread(b) // WARP_SIZE,
    "%nwarpid": lambda b: b.launch.kernel.arch.threads_per_sm // WARP_SIZE,
    "%smid": lambda b: (_cluster(b) * b.geometry.ranks + cluster_rank(b)) % MULTIPROCESSORS,
    "%nsmid": lambda b: MULTIPROCESSORS,
    "%envreg1": lambda b: GRID_WORKSPACE >> 32,
    "%envreg2": lambda b: GRID_WORKSPACE % 2**32,
    "%gridid": lambda b: 1,
    "%lanemask_eq": _lane_bit,
    "%lanemask_lt": lambda b: _lane_bit(b) - 1,
    "%lanemask_le": lambda b: 2 * _lane_bit(b) - 1,
    "%lanemask_ge": lambda b: 2**32 - _lane_bit(b),
    "%lanemask_gt": lambda b: 2**32 - 2 * _lane_bit(b),
    "%cluster_ctarank": cluster_rank,
    "%cluster_nctarank": lambda b: b.geometry.ranks,
    "%is_explicit_cluster": lambda b: b.geometry.explicit_cluster,
    "%dynamic_smem_size": lambda b: b.launch.dynamic_shared,
    "%total_smem_size": _allocated_shared,
}
# Clocks count steps, so they only ever go up. Each is shifted right by this much.
CLOCKS = {
    "%clock": 0,
    "%clock_hi": 32,
    "%clock64": 0,
    "%globaltimer": 0,
    "%globaltimer_lo": 0,
    "%globaltimer_hi": 32,
}
_UNMODELLED = re.compile(
    r"%(pm\d|envreg\d|reserved_smem_offset|aggr_smem_size|current_graph_exec|n?(tid|ctaid)$)"
)


def _clock(shift: int, batch: Batch) -> Array:
    batch.launch.changes += 1  # a loop that watches the time is not stuck
    return np.full((1, 1), batch.steps >> shift)


def find(name: str) -> Reader | None:
    if name in CLOCKS:
        return partial(_clock, CLOCKS[name])
    if name not in FIXED:
        return None

    def read(batch: Batch) -> Array:
        if name not in batch.specials:
            value = np.atleast_2d(FIXED[name](batch)).astype(np.uint32)
            # Dropping an axis along which nothing varies makes all that is computed from it cheaper.
            value = value[:1] if (value == value[:1]).all() else value
            batch.specials[name] = value[:, :1] if (value == value[:, :1]).all() else value
        return batch.specials[name]

    return read


def is_unmodelled(name: str) -> bool:
    return _UNMODELLED.match(name) is not None
