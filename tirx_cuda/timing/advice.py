"""What to change in a kernel. Each gain comes from predicting again, with that cost taken away."""

import dataclasses
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tirx_cuda.arch import REGISTERS_PER_SM, WARP_SIZE
from tirx_cuda.emulator.sampling.sample import SECTOR, WAVEFRONT
from tirx_cuda.source_map import SourceLine
from tirx_cuda.timing.demand import Analysis, Demand, places, resident_blocks
from tirx_cuda.timing.gpus import Gpu

_LEAST_GAIN = 0.03  # of the launch's time
_WIDEST = 16  # bytes that a thread moves at once
_SPLIT_LIMIT = 32  # the most blocks into which one's work is supposed to split


@dataclass(frozen=True)
class Advice:
    text: str
    microseconds: float  # the estimated gain; those of several items do not add up
    file: str | None
    line: int | None
    source: str = ""  # the text of that line

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}: " if self.file else ""
        return f"{place}{self.text} (about {self.microseconds:.3g} us)"


Idea = tuple[SourceLine | None, str, Demand]


def advise(analysis: Analysis, gpu: Gpu, time_of: Callable[[Demand], float]) -> list[Advice]:
    advisor, now = _Advisor(analysis, gpu), time_of(analysis.demand)
    found = [
        Advice(text, gain, *((source.file, source.line, source.text) if source else (None, None)))
        for ideas in (
            advisor.grid(),
            advisor.accesses(),
            advisor.shared(),
            advisor.waits(),
            advisor.tensor_cores(),
        )
        for source, text, demand in ideas
        if (gain := now - time_of(demand)) >= _LEAST_GAIN * now
    ]
    return sorted(found, key=lambda advice: -advice.microseconds)


def by_source(analysis: Analysis, pcs: Callable[[str], bool] = bool) -> dict[SourceLine | None, Counter[str]]:
    """The counts of each line that the author wrote, from the instructions whose opcode `pcs` accepts."""
    totals: dict[SourceLine | None, Counter[str]] = defaultdict(Counter)
    for name, counts in analysis.lines.items():
        for pc, count in counts.items():
            if pcs((instruction := analysis.sample.instructions[pc]).opcode):
                totals[instruction.source][name] += count
    return totals


def _bytes_of(opcode: str) -> int:
    """The bytes that one thread's load or store moves. Any other access counts as wide enough."""
    found = re.fullmatch(r"(?:ld|st).*?(?:\.v(\d))?\.[bsuf](\d+)", opcode)
    return int(found[1] or 1) * int(found[2]) // 8 if found else _WIDEST


class _Advisor:
    def __init__(self, analysis: Analysis, gpu: Gpu) -> None:
        self.analysis, self.demand, self.gpu = analysis, analysis.demand, gpu
        self.lines = by_source(analysis)
        self.path = float(self.demand.path @ self.demand.weights)
        self.exposed = float(self.demand.exposed @ self.demand.weights)

    def _less(self, path: float = 0, exposed: float = 0, **cycles: float) -> Demand:
        """The launch's demand if a typical block took so many cycles fewer."""

        def less(each: Any, saved: float) -> Any:
            return each * max(1 - saved / max(float(each @ self.demand.weights), 1e-9), 0)

        loads = {unit: less(each, cycles.get(unit, 0)) for unit, each in self.demand.loads.items()}
        changed = {"path": less(self.demand.path, path), "exposed": less(self.demand.exposed, exposed)}
        return dataclasses.replace(self.demand, loads=loads, **changed)

    def _resized(self, clusters: int) -> Demand:
        """The same work in another number of blocks."""
        demand, share = self.demand, self.demand.clusters / clusters
        loads = {unit: each * share for unit, each in demand.loads.items()}
        latencies = demand.exposed * max(share, min(1, 2000 / max(self.exposed, 1)))  # a few trips remain
        return dataclasses.replace(
            demand, clusters=clusters, path=demand.path * share, exposed=latencies, loads=loads
        )

    def grid(self) -> Iterator[Idea]:
        demand, gpu, shape = self.demand, self.gpu, self.analysis.sample.shape
        source = self.analysis.sample.instructions[self.analysis.sample.block_index].source
        blocks, slots = demand.clusters * demand.ranks, places(gpu, demand.ranks, demand.resident)
        if blocks < gpu.processors * 0.9:
            text = (
                f"The grid has {blocks} block{'s' * (blocks > 1)} for {gpu.processors} SMs. "
                "Use smaller tiles, or split the longest loop across blocks."
            )
            yield source, text, self._resized(min(slots, demand.clusters * _SPLIT_LIMIT))
        elif demand.clusters > slots and demand.clusters % slots:
            text = (
                f"The last of {demand.clusters // slots + 1} waves fills {demand.clusters / slots % 1:.0%} "
                f"of the GPU. Choose tiles that give a multiple of {slots * demand.ranks} blocks."
            )
            yield source, text, self._resized(demand.clusters // slots * slots)

        registers, most = self.analysis.registers, resident_blocks(gpu, shape.threads, 0, 0)
        if demand.clusters > slots and demand.resident < most:
            wanted = min(2 * demand.resident, most)
            has_registers = resident_blocks(gpu, shape.threads, registers, 0) >= wanted
            has_shared = resident_blocks(gpu, shape.threads, 0, shape.shared_bytes) >= wanted
            if has_shared:
                limit = REGISTERS_PER_SM // (wanted * max(shape.threads, WARP_SIZE)) // 8 * 8
                cause, remedy = f"{registers} registers a thread", f"{limit}"
            else:
                limit = (gpu.arch.shared_per_sm // wanted - gpu.arch.reserved_shared) >> 10
                cause, remedy = f"{shape.shared_bytes >> 10} KiB of shared memory", f"{limit} KiB"
            text = (
                f"With {cause}, an SM holds {demand.resident} of these blocks. {remedy} would fit {wanted}."
            )
            if has_registers != has_shared:  # a kernel that fills both is designed to
                yield source, text, dataclasses.replace(demand, resident=wanted)

    def accesses(self) -> Iterator[Idea]:
        demand = self.demand
        all_requests = sum(counts["requests"] for counts in self.lines.values())
        plain = by_source(self.analysis, lambda opcode: opcode.startswith(("ld", "st.", "cp.async.c")))
        widths: Counter[SourceLine | None] = Counter()
        for pc, requests in self.analysis.lines["requests"].items():
            instruction = self.analysis.sample.instructions[pc]
            widths[instruction.source] += requests * _bytes_of(instruction.opcode)
        for source, counts in plain.items():
            if not counts["requests"]:
                continue
            used, width = counts["bytes"] / counts["sectors"] / SECTOR, widths[source] / counts["requests"]
            if used < 0.7 and counts["sectors"] > 1.5 * counts["requests"]:
                text = (
                    f"A warp uses {used:.0%} of the 32-byte sectors that it asks for. Let neighbouring "
                    "threads access neighbouring addresses, through shared memory if need be."
                )
                wasted = max(counts["l2_bytes"] - counts["bytes"], 0)
                wavefronts = counts["shared"] - max(counts["requests"], counts["bytes"] / WAVEFRONT)
                port = counts["port"] * wasted / max(counts["l2_bytes"], 1)
                better = self._less(path=wavefronts, shared=wavefronts, port=port)
                l2_bytes = demand.l2_bytes - wasted * demand.clusters * demand.ranks
                share = min(l2_bytes / max(sum(demand.footprint.values()), 1), 1)
                footprint = {extent: size * share for extent, size in demand.footprint.items()}
                yield source, text, dataclasses.replace(better, l2_bytes=l2_bytes, footprint=footprint)
            elif width <= _WIDEST / 2 and counts["bytes"] >= WARP_SIZE * counts["requests"]:
                text = f"A thread moves {width:.2g} bytes at a time. Vectorise it to {_WIDEST}."
                saved = counts["requests"] / all_requests * (1 - width / _WIDEST)
                overhead = {unit: self._load(unit) * saved / 2 for unit in ("issue", "alu")}
                better = self._less(self.path * saved / 2, **overhead)
                wider = 1 / (1 - saved)  # with as many more bytes in flight
                if demand.clusters > places(self.gpu, demand.ranks, demand.resident) * wider:
                    loads = {unit: each * wider for unit, each in better.loads.items()}
                    clusters = math.ceil(demand.clusters / wider)
                    yield source, text, dataclasses.replace(better, clusters=clusters, loads=loads)
                else:
                    yield source, text, dataclasses.replace(better, exposed=demand.exposed / wider)
        if demand.collisions:
            text = (
                f"{demand.collisions:,.0f} atomics hit one address. Reduce within each warp and block first."
            )
            source = self.analysis.sample.instructions[self.analysis.contended].source
            yield source, text, dataclasses.replace(demand, collisions=0)

    def _load(self, unit: str) -> float:
        return float(self.demand.loads[unit] @ self.demand.weights)

    def shared(self) -> Iterator[Idea]:
        for source, counts in self.lines.items():
            if conflicts := counts["conflicts"]:
                ways = counts["shared"] / max(counts["shared"] - conflicts, 1e-9)
                text = f"Bank conflicts make its accesses {ways:.2g} times as slow. Pad or swizzle the rows."
                yield source, text, self._less(path=conflicts, shared=conflicts)
        if spills := sum(counts["spills"] for counts in self.lines.values()):
            text = (
                "Values live in local memory: spilled registers, or an array with an index that is not "
                "constant. Unroll its loops, or keep fewer values alive."
            )
            worst = max(self.lines, key=lambda source: self.lines[source]["spills"])
            yield worst, text, self._less(path=spills, shared=spills, issue=spills / 4)

    def waits(self) -> Iterator[Idea]:
        total = sum(counts["exposed"] for counts in self.lines.values())
        trips = self.exposed / 1000
        for source, counts in self.lines.items() if trips > 2 else ():
            if share := counts["exposed"] / max(total, 1e-9):
                part = share * self.exposed / (self.path + self.exposed)
                text = (
                    f"Nothing overlaps its wait for global memory, which is {part:.0%} of a block's time. "
                    "Load earlier: unroll the loop, prefetch the next trip, or add stages."
                )
                yield source, text, self._less(exposed=self.exposed * share * (1 - 1 / trips) * 0.75)

    def tensor_cores(self) -> Iterator[Idea]:
        tensor, instructions = self._load("tensor"), self.analysis.sample.instructions
        overlapped = self._less(path=max(self.path - max(map(self._load, self.demand.loads)), 0))
        if self.analysis.serialised:
            text = (
                "ptxas has serialised wgmma, and waits after each. Leave the accumulators alone between the "
                "fence and the wait, and keep them in registers."
            )
            yield instructions[self.analysis.serialised[0]].source, text, overlapped
        elif tensor > self.path / 10:
            busy = tensor / (self.path + self.exposed)
            waits = by_source(
                self.analysis, lambda opcode: opcode.startswith(("wgmma.wait", "mbarrier", "bar"))
            )
            source = max(waits, key=lambda source: waits[source]["stalled"], default=None)
            text = (
                f"Tensor cores are idle for {1 - busy:.0%} of a block's time, and this is the longest wait. "
                "Keep another product in flight, or let warpgroups take turns."
            )
            if busy < 0.7 and source:
                yield source, text, overlapped
        elif not tensor and self.lines:
            source = max(self.lines, key=lambda source: self.lines[source]["fma"])
            fma, size = self.lines[source]["fma"], sum(self.demand.footprint.values())
            products = by_source(self.analysis, lambda opcode: opcode.startswith("fma"))[source]["fma"]
            work = products * self.demand.clusters * self.demand.ranks * 4 * WARP_SIZE
            has_operands = self._load("shared") > products / 16  # unlike a polynomial
            if products > fma / 2 and work > 16 * size and has_operands:
                text = (
                    f"It does {work / max(size, 1):.0f} multiply-adds for each byte, and tensor cores are "
                    "idle. If this is a matrix product, use them."
                )
                saved = {unit: self._load(unit) * 0.85 for unit in self.demand.loads}
                better = self._less(self.path * 0.85, self.exposed * 0.85, **saved)
                yield source, text, dataclasses.replace(better, l2_bytes=max(self.demand.l2_bytes / 4, size))
