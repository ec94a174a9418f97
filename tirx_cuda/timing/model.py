"""From what a launch asks to how long it takes."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tirx_cuda.emulator.sampling.sample import Extent
from tirx_cuda.timing import fitted
from tirx_cuda.timing.demand import Demand, places
from tirx_cuda.timing.gpus import L2_LATENCY, MEMORY_LATENCY, Gpu
from tirx_cuda.timing.replay import queued

UNITS = ("dram", "l2", "shared", "tensor", "math", "issue")
_REPORTED_AS = {"fma": "math", "alu": "math", "sfu": "math", "fp64": "math", "port": "l2"}
_BOUNDING_SHARE = 0.6  # of the time after the launch, for which the busiest unit must work to be the bound
_OVERLAP_OF_UNITS = 6  # work for different units overlaps better than jobs that queue for one
_KEPT_IN_L2 = 0.5  # of its size: each of its two halves keeps its own copy of what its SMs read
_REREADS = 0.1  # the share of repeated reads that miss an L2 which is far too small; no measurement tells it


@dataclass(frozen=True)
class Constants:
    overlap: float  # how nearly the blocks on an SM attain their bounds; see `queued`
    path: float  # scales a critical path, for the contention and hazards that a replay leaves out
    streaming: float  # as `overlap`, between DRAM's time and the SMs'
    ramp: float  # nanoseconds that DRAM loses while its queues fill and drain
    launch: float  # microseconds
    dram: float  # the share of the pins' rate that is attained
    throttle: float  # the share of the clock that is lost to the power limit, with tensor cores always busy
    spread: float  # the true time is within this factor, for most kernels

    @classmethod
    def of(cls, gpu: Gpu) -> Self:
        return cls(**fitted.SHARED, **fitted.BY_GPU[gpu.name])


@dataclass(frozen=True)
class Prediction:
    microseconds: float
    bound: str
    waves: float
    loads: dict[str, float]  # the share of the time for which each unit is busy, over the whole GPU
    dram_bytes: float


def cached_shares(demands: Iterable[Demand], gpu: Gpu) -> Iterator[float]:
    """For each launch, how much of its footprint the earlier ones have left in L2, which starts cold."""
    recent: dict[Extent, float] = {}
    for demand in demands:
        total = sum(demand.footprint.values())
        yield sum(min(size, recent.get(extent, 0)) for extent, size in demand.footprint.items()) / max(
            total, 1
        )
        recent = {extent: size for extent, size in recent.items() if extent not in demand.footprint}
        recent |= demand.footprint
        while sum(recent.values()) > gpu.l2_bytes * _KEPT_IN_L2:
            del recent[next(iter(recent))]


def _together(times: Iterable[Any], overlap: float = _OVERLAP_OF_UNITS) -> Any:
    """A soft maximum."""
    return sum(time**overlap for time in times) ** (1 / overlap)


def _cycles(demand: Demand, gpu: Gpu, constants: Constants, misses: float) -> float:
    """The cycles of the last SM to finish, if DRAM and L2 had unlimited bandwidth."""
    slots, per_layer = places(gpu, demand.ranks, demand.resident), places(gpu, demand.ranks, 1)
    load, latency = _together(demand.loads.values()), misses + (1 - misses) * L2_LATENCY / MEMORY_LATENCY
    path = np.maximum(demand.path - load, 0) * constants.path + load + demand.exposed * latency

    def wave(clusters: int) -> np.ndarray:
        blocks = min(math.ceil(clusters / per_layer), demand.resident)
        return np.asarray(queued(path, load, blocks, constants.overlap))

    if demand.clusters <= slots:
        return float(wave(demand.clusters).max())
    # Blocks of unequal work fall out of step, and leave no tail but that of the last to start.
    full, tail = divmod(demand.clusters, slots)
    each, last = wave(slots), wave(tail or slots)
    mean = each @ demand.weights
    unevenness = min(2 * float(np.abs(each - mean) @ demand.weights) / mean * math.sqrt(full), 1)
    in_step = full * mean + (last @ demand.weights if tail else 0)
    out_of_step = demand.clusters / slots * mean + each[-1] / 2
    return float(max(in_step + (out_of_step - in_step) * unevenness, each.max()))


def predict(demand: Demand, gpu: Gpu, constants: Constants, cached: float = 0) -> Prediction:
    slots, per_layer = places(gpu, demand.ranks, demand.resident), places(gpu, demand.ranks, 1)
    blocks, footprint = demand.clusters * demand.ranks, sum(demand.footprint.values())
    busy = {
        unit: float(each @ demand.weights) * blocks / gpu.processors for unit, each in demand.loads.items()
    }
    missed = _REREADS * max(1 - gpu.l2_bytes * _KEPT_IN_L2 / max(footprint, 1), 0)
    dram_bytes = footprint * (1 - cached) + max(demand.l2_bytes - footprint, 0) * missed
    l2 = max(demand.l2_bytes / gpu.l2_rate, demand.collisions)
    on_chip = _together([_cycles(demand, gpu, constants, min(dram_bytes / max(demand.l2_bytes, 1), 1)), l2])

    # From here, in nanoseconds.
    dram = dram_bytes / (gpu.dram_rate * constants.dram)
    unthrottled = _together([on_chip / gpu.gigahertz, dram], constants.streaming)
    clock = gpu.gigahertz * (1 - constants.throttle * min(busy["tensor"] / gpu.gigahertz / unthrottled, 1))
    working = _together([on_chip / clock, dram], constants.streaming)
    working += constants.ramp * dram / (constants.ramp + dram)
    overhead = 1000 * constants.launch
    total = working + overhead

    times = dict.fromkeys(UNITS, 0.0) | {"dram": dram, "l2": l2 / clock}
    on_busiest = dict(times)
    crowding = math.ceil(demand.clusters / per_layer) * gpu.processors / blocks
    for unit, cycles in busy.items():
        name = _REPORTED_AS.get(unit, unit)
        times[name] = max(times[name], cycles / clock)
        on_busiest[name] = max(on_busiest[name], cycles / clock * crowding)
    bound = max(UNITS, key=on_busiest.__getitem__)
    if overhead > working:
        bound = "launch"
    elif on_busiest[bound] < _BOUNDING_SHARE * working:
        bound = "latency" if working > 2 * overhead else "launch"  # any kernel waits for memory once or twice
    loads = {unit: min(time / total, 1) for unit, time in times.items()}
    return Prediction(total / 1000, bound, demand.clusters / slots, loads, dram_bytes)
