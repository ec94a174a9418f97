"""The shape of a launch, checked against the architecture's limits."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self, TypeAlias

import numpy as np

from tirx_cuda.arch import KIB, MAX_THREADS_PER_BLOCK, WARP_SIZE
from tirx_cuda.emulator.machine.kernel import Kernel, Mask
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.ptx.layout import align_up
from tirx_cuda.errors import LaunchError

Dim3: TypeAlias = tuple[int, int, int]

MAX_GRID: Dim3 = (2**31 - 1, 65535, 65535)
MAX_BLOCK: Dim3 = (1024, 1024, 64)
MAX_STATIC_SHARED = 48 * KIB
MAX_LOCAL_BYTES = 512 * KIB


@dataclass(frozen=True)
class Geometry:
    """A row of a batch is one cluster. Its lanes are its blocks' threads, padded to whole warps."""

    grid: Dim3
    block: Dim3
    cluster: Dim3
    explicit_cluster: bool

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @cached_property
    def threads(self) -> int:
        return math.prod(self.block)

    @cached_property
    def block_lanes(self) -> int:
        return align_up(self.threads, WARP_SIZE)

    @cached_property
    def ranks(self) -> int:
        return math.prod(self.cluster)

    @cached_property
    def lanes(self) -> int:
        return self.ranks * self.block_lanes

    @cached_property
    def cluster_grid(self) -> Dim3:
        x, y, z = (blocks // size for blocks, size in zip(self.grid, self.cluster, strict=True))
        return x, y, z

    @cached_property
    def clusters(self) -> int:
        return math.prod(self.cluster_grid)

    @cached_property
    def lane(self) -> Array:
        return np.arange(self.lanes)

    @cached_property
    def rank(self) -> Array:
        """Each lane's block, within the cluster."""
        return self.lane // self.block_lanes

    @cached_property
    def everyone(self) -> Mask:
        """The one mask that selects all lanes; fast paths test for it by identity."""
        return np.ones((1, self.lanes), bool)

    @cached_property
    def present(self) -> Mask:
        """The lanes that are threads."""
        if self.threads == self.block_lanes:
            return self.everyone
        return (self.lane % self.block_lanes < self.threads)[None]

    def lanes_of(self, rank: int) -> Array:
        return self.lane[rank * self.block_lanes :][: self.threads]

    def block_index(self, cluster: Any, rank: Any, axis: int) -> Any:
        """`%ctaid` along one axis."""
        outer = coordinate(cluster, self.cluster_grid, axis)
        return outer * self.cluster[axis] + coordinate(rank, self.cluster, axis)

    def block_name(self, cluster: int, rank: int) -> str:
        return f"block {_brief([self.block_index(cluster, rank, axis) for axis in range(3)], self.grid)}"

    def thread_name(self, cluster: int, lane: int) -> str:
        rank, thread = divmod(lane, self.block_lanes)
        index = _brief([coordinate(thread, self.block, axis) for axis in range(3)], self.block)
        return f"thread {index} of {self.block_name(cluster, rank)}"

    def threads_name(self, cluster: int, lanes: Array) -> str:
        """Names the threads of the first block among `lanes`, such as `threads 0-31, 64 of block 2`."""
        if len(lanes) == 1:
            return self.thread_name(cluster, int(lanes[0]))
        rank = int(lanes[0]) // self.block_lanes
        threads = lanes[self.rank[lanes] == rank] % self.block_lanes
        runs = np.split(threads, np.flatnonzero(np.diff(threads) != 1) + 1)
        spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs]
        listed = ", ".join(spans[:4] + ["..."] * (len(spans) > 4))
        others = " and others of its cluster" if len(threads) < len(lanes) else ""
        return f"threads {listed} of {self.block_name(cluster, rank)}{others}"


def coordinate(linear: Any, extents: Dim3, axis: int) -> Any:
    return linear // math.prod(extents[:axis]) % extents[axis]


def _brief(index: list[int], extents: Dim3) -> str:
    return str(index[0]) if extents[1:] == (1, 1) else f"({', '.join(map(str, index))})"


def _dim3(what: str, shape: int | Sequence[int], limits: Dim3) -> Dim3:
    try:
        sizes = [operator.index(size) for size in (shape if isinstance(shape, Iterable) else [shape])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3:
        raise LaunchError(f"{what} must be one to three integers, not {shape!r}")
    x, y, z = sizes + [1] * (3 - len(sizes))
    if not all(1 <= size <= limit for size, limit in zip((x, y, z), limits, strict=True)):
        raise LaunchError(f"{what} {(x, y, z)} must be at least 1 and at most {limits} along each axis")
    return x, y, z


_shared_geometry = lru_cache(maxsize=64)(Geometry)


def plan(
    kernel: Kernel, grid: int | Sequence[int], block: int | Sequence[int], cluster: int | Sequence[int] | None
) -> Geometry:
    """The geometry of a launch, or a `LaunchError` where the driver would refuse it."""
    name, attributes = kernel.entry.name, kernel.entry.attributes
    grid, block = _dim3("grid", grid, MAX_GRID), _dim3("block", block, MAX_BLOCK)
    most = min(MAX_THREADS_PER_BLOCK, math.prod(attributes.get("maxntid") or [MAX_THREADS_PER_BLOCK]))
    if math.prod(block) > most:
        raise LaunchError(f"block {block} has {math.prod(block)} threads, but {name} takes at most {most}")
    if "reqntid" in attributes and block != (required := _dim3(".reqntid", attributes["reqntid"], MAX_BLOCK)):
        raise LaunchError(f"{name} must be launched with block {required}, not {block}")
    if kernel.linked.local_bytes > MAX_LOCAL_BYTES:
        raise LaunchError(
            f"{name} needs {kernel.linked.local_bytes} bytes of local memory a thread; at most 512 KiB"
        )
    if "blocksareclusters" in attributes and cluster is None:  # then the grid counts clusters
        cluster = _dim3(".reqnctapercluster", attributes.get("reqnctapercluster", 1), MAX_GRID)
        grid = _dim3("grid", [count * size for count, size in zip(grid, cluster, strict=True)], MAX_GRID)
    shape = _cluster_shape(kernel, grid, cluster)
    return _shared_geometry(grid, block, shape or (1, 1, 1), shape is not None)


def _cluster_shape(kernel: Kernel, grid: Dim3, cluster: int | Sequence[int] | None) -> Dim3 | None:
    name, attributes = kernel.entry.name, kernel.entry.attributes
    shape = None if cluster is None else _dim3("cluster", cluster, MAX_GRID)
    if "reqnctapercluster" in attributes:
        required = _dim3(".reqnctapercluster", attributes["reqnctapercluster"], MAX_GRID)
        if shape not in (None, required):
            raise LaunchError(f"{name} must be launched with cluster {required}, not {shape}")
        shape = required
    if shape is None:
        if "explicitcluster" in attributes:
            raise LaunchError(f"{name} is marked .explicitcluster: pass cluster=")
        return None
    # 8 blocks are portable; H100 and B200 take 16 if the host opts in.
    most = 1 if kernel.arch.capability < 90 else 16 if kernel.arch.capability in (90, 100, 103) else 8
    most = min(most, *attributes.get("maxclusterrank") or [most])
    if math.prod(shape) > most:
        raise LaunchError(
            f"cluster {shape} is too large: {name} on {kernel.arch} takes at most {most} block(s)"
        )
    if any(blocks % size for blocks, size in zip(grid, shape, strict=True)):
        raise LaunchError(f"grid {grid} must be a multiple of cluster {shape} along each axis")
    return shape


def check_shared_bytes(kernel: Kernel, dynamic: int) -> None:
    static, most = kernel.shared.static_bytes, kernel.arch.shared_per_block
    if not isinstance(dynamic, int | np.integer) or dynamic < 0:
        raise LaunchError(f"shared_bytes must be a non-negative integer, not {dynamic!r}")
    # Only the architecture-specific targets may declare more than 48 KiB (PTX ISA 5.1.7).
    if static > MAX_STATIC_SHARED and not kernel.arch.suffix:
        raise LaunchError(
            f"{kernel.entry.name} declares {static} bytes of static shared memory; at most 48 KiB"
        )
    if static + dynamic > most:
        raise LaunchError(
            f"{static} static and {dynamic} dynamic bytes of shared memory exceed the {most} "
            f"that a block can have on {kernel.arch}"
        )
