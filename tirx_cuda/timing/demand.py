"""What a launch asks of each unit of a GPU, before any constant of the fit."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from tirx_cuda.arch import TENSOR_COLUMNS, WARP_SIZE
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.sampling.sample import Extent, Sample, Shape, Trace
from tirx_cuda.timing import gpus, sass
from tirx_cuda.timing.costs import PIPES, SCHEDULERS, Cost, Tally, costs_of, l1_wavefronts
from tirx_cuda.timing.gpus import Gpu
from tirx_cuda.timing.replay import Path, replay

SM_UNITS = (*PIPES, "shared", "port")

ByLine = dict[str, Tally]


@dataclass(frozen=True)
class Demand:
    """Arrays have an entry for each followed cluster. A load is in cycles of one SM, for one block."""

    clusters: int
    ranks: int
    resident: int  # blocks that an SM holds
    weights: Array  # how far each followed cluster stands for all
    path: Array  # cycles, if global memory answered at once
    exposed: Array  # the cycles that its latency adds
    loads: dict[str, Array]
    l2_bytes: float  # these are of the whole grid
    footprint: dict[Extent, float]  # distinct bytes read, and those written
    collisions: float  # atomics on the busiest word


@dataclass(frozen=True)
class Analysis:
    sample: Sample
    demand: Demand
    registers: int
    # By pc, for a typical block: each unit's cycles, and the counts of a `Trace` and of a `Path`.
    lines: ByLine
    serialised: list[int]  # each wgmma that ptxas waits for
    contended: int  # the atomic that makes the demand's `collisions`


def resident_blocks(gpu: Gpu, threads: int, registers: int, shared_bytes: int) -> int:
    lanes = math.ceil(threads / WARP_SIZE) * WARP_SIZE
    return max(
        round(gpu.arch.occupancy(threads, registers, shared_bytes) * gpu.arch.threads_per_sm / lanes), 1
    )


def places(gpu: Gpu, ranks: int, resident: int) -> int:
    """How many clusters run at once, with `resident` blocks on each SM."""
    return max(sum(group * resident // ranks for group in gpu.groups), 1)


def concurrent_clusters(gpu: Gpu, shape: Shape) -> int:
    _, registers = sass.symbol_and_registers(shape.cubin, shape.entry)
    return places(gpu, shape.ranks, resident_blocks(gpu, shape.threads, registers, shape.shared_bytes))


def analyse(sample: Sample, listing: str, gpu: Gpu) -> Analysis:
    shape, traces = sample.shape, sample.traces
    costs = costs_of(sample, sass.parse(listing), gpu)
    paths = [replay(sample, trace, costs, gpu) for trace in traces]
    by_line = [_by_line(*pair, costs, shape.ranks, gpu) for pair in zip(traces, paths, strict=True)]
    repeats = np.array([trace.repeats for trace in traces])
    clusters = min(shape.clusters, concurrent_clusters(gpu, shape)) if sample.takes_over else shape.clusters

    # The first cluster and the last are often unlike the rest.
    weights = np.ones(len(traces))
    if len(traces) > 2:
        weights[[0, -1]] = (len(traces) - 2) / (clusters - 2)
    weights /= weights.sum()
    lines: ByLine = defaultdict(Counter)
    for counts, scale in zip(by_line, (weights * repeats).tolist(), strict=True):
        for name, by_pc in counts.items():
            lines[name].update({pc: count * scale for pc, count in by_pc.items()})

    footprint: Counter[Extent] = Counter()
    for name in ("read", "written"):
        totals: Counter[Extent] = Counter()
        for trace, scale in zip(traces, (weights * repeats * clusters).tolist(), strict=True):
            totals.update({extent: size * scale for extent, size in getattr(trace, name).items()})
        footprint.update({extent: min(size, extent[1]) for extent, size in totals.items()})
    collisions, contended = _collisions(traces, totals, clusters)

    _, registers = sass.symbol_and_registers(shape.cubin, shape.entry)
    resident = resident_blocks(gpu, shape.threads, registers, shape.shared_bytes)
    columns = max(trace.tensor_columns for trace in traces)
    cycles = np.array([path.cycles for path in paths]) * repeats[:, None]
    ran = {start for path in paths for start in path.runs}
    demand = Demand(
        clusters=clusters,
        ranks=shape.ranks,
        resident=min(resident, TENSOR_COLUMNS // columns) if columns else resident,
        weights=weights,
        path=cycles[:, 1],
        exposed=np.maximum(cycles[:, 0] - cycles[:, 1], 0),
        loads={unit: np.array([counts[unit].total() for counts in by_line]) * repeats for unit in SM_UNITS},
        l2_bytes=lines["l2_bytes"].total() * clusters * shape.ranks,
        footprint=dict(footprint),
        collisions=collisions,
    )
    serialised = [sample.segments[start].end - 1 for start in sorted(ran) if costs[start].is_serialised]
    return Analysis(sample, demand, registers, lines, serialised, contended)


def _collisions(traces: list[Trace], written: Counter[Extent], clusters: int) -> tuple[float, int]:
    """All clusters share a word if the first and the last do, or else as many as must to fit its buffer."""
    found = [(0.0, 0)]
    for extent, hot in traces[0].hottest.items():
        is_shared = (
            len(traces) > 1 and (last := traces[-1].hottest.get(extent)) and last.address == hot.address
        )
        sharers = clusters if is_shared else min(max(written[extent] / extent[1], 1), clusters)
        found.append((hot.atomics * sharers, hot.pc))
    return max(found)


def _by_line(trace: Trace, path: Path, costs: dict[int, Cost], ranks: int, gpu: Gpu) -> ByLine:
    lines: ByLine = defaultdict(Counter, exposed=path.exposed, stalled=path.stalled)
    for start, runs in path.runs.items():
        for pc, pipes in costs[start].pipes.items():
            for pipe, cycles in pipes.items():
                lines[pipe][pc] += cycles * runs / ranks / (SCHEDULERS if pipe in PIPES else 1)
    for name in ("requests", "bytes", "sectors", "l2_bytes", "conflicts"):
        lines[name].update({pc: count / ranks for pc, count in getattr(trace, name).items()})
    lines["shared"].update({pc: count / ranks for pc, count in trace.wavefronts.items()})
    lines["shared"].update(
        {pc: l1_wavefronts(n, lines["sectors"][pc]) for pc, n in lines["requests"].items()}
    )
    lines["tensor"].update({pc: work / ranks / gpu.tensor_rate for pc, work in trace.multiply_adds.items()})
    lines["port"].update({pc: size / gpus.PORT_RATE for pc, size in lines["l2_bytes"].items()})
    return lines
