"""The result of an estimate, and its report."""

import dataclasses
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.timing import advice, model
from tirx_cuda.timing.advice import Advice
from tirx_cuda.timing.costs import SCHEDULERS
from tirx_cuda.timing.demand import Analysis
from tirx_cuda.timing.gpus import Gpu

_SHOWN_ADVICE = 5
_SHOWN_LAUNCHES = 12
_BAR = 20


@dataclass(frozen=True)
class LineEstimate:
    """One line of source, over the whole launch."""

    file: str
    line: int
    text: str
    share: float  # of the cycles that all lines hold their busiest unit or wait for memory
    warp_instructions: int  # of SASS
    global_sectors: int
    bank_conflicts: int
    memory_wait: float  # its share of the time that warps wait for global memory


@dataclass(frozen=True)
class LaunchEstimate:
    name: str
    microseconds: float
    low: float
    high: float
    bound: str
    blocks: int
    threads: int
    registers: int
    shared_bytes: int
    waves: float
    occupancy: float  # the share of an SM's warps that its resident blocks fill
    loads: dict[str, float]  # the share of the time for which each unit is busy
    dram_bytes: int
    flops: int  # on tensor cores as their 16-bit equivalent, and two for each turn of an FMA lane
    advice: list[Advice]
    lines: list[LineEstimate] = field(repr=False)

    @property
    def resources(self) -> str:
        grid = f"{self.blocks:,} blocks of {self.threads} threads in {self.waves:.2f} waves"
        held = f"{self.registers} registers and {self.shared_bytes / 1024:.1f} KiB shared"
        return f"{grid}; {held}, for {self.occupancy:.0%} occupancy"

    def __str__(self) -> str:
        bars = (
            f"  {unit:<7}{'#' * round(load * _BAR):.<{_BAR}}{load:>5.0%}" for unit, load in self.loads.items()
        )
        return "\n".join(
            [
                f"{self.name}: {time_and_range(self)}, bound by {self.bound}",
                f"  {self.resources}",
                *bars,
            ]
        )


@dataclass(frozen=True)
class Estimate:
    """The time that a GPU would spend in some launches, by a model. It is not a measurement."""

    gpu: str
    launches: list[LaunchEstimate]
    not_counted: tuple[str, ...] = ()  # torch's own ops, which would be launches too

    @property
    def microseconds(self) -> float:
        return sum(launch.microseconds for launch in self.launches)

    @property
    def low(self) -> float:
        return sum(launch.low for launch in self.launches)

    @property
    def high(self) -> float:
        return sum(launch.high for launch in self.launches)

    @property
    def bound(self) -> str:
        """The one that accounts for the most time."""
        bounds = [launch.bound for launch in self.launches]
        return max(bounds, key=lambda bound: sum(x.microseconds for x in self.launches if x.bound == bound))

    @property
    def advice(self) -> list[Advice]:
        """Largest gain first. An item that several launches share stands once, with their gains together."""
        merged: dict[Advice, float] = {}
        for item in (item for launch in self.launches for item in launch.advice):
            key = dataclasses.replace(item, microseconds=0)
            merged[key] = merged.get(key, 0) + item.microseconds
        items = (dataclasses.replace(item, microseconds=gain) for item, gain in merged.items())
        return sorted(items, key=lambda item: -item.microseconds)

    def summary(self) -> dict[str, Any]:
        return {
            name: getattr(self, name)
            for name in ("gpu", "microseconds", "low", "high", "bound", "not_counted")
        }

    def as_dict(self) -> dict[str, Any]:
        return (
            self.summary() | dataclasses.asdict(self) | {"advice": list(map(dataclasses.asdict, self.advice))}
        )

    def __repr__(self) -> str:
        return f"<Estimate for {self.gpu}: {time_and_range(self)}, bound by {self.bound}>"

    def __str__(self) -> str:
        longest = sorted(self.launches, key=lambda launch: -launch.microseconds)[:_SHOWN_LAUNCHES]
        parts = [f"Estimate for {self.gpu}, not a measurement: {time_and_range(self)}, bound by {self.bound}"]
        parts += [str(launch) for launch in self.launches if any(launch is each for each in longest)]
        if hidden := len(self.launches) - len(longest):
            parts.append(f"The {hidden} shorter launches are in .launches.")
        if self.not_counted:
            parts.append(f"Not counted, since torch would run them: {', '.join(self.not_counted)}")
        for number, item in enumerate(self.advice[:_SHOWN_ADVICE], 1):
            place = f"{item.file}:{item.line}: {item.source}".rstrip(": ") if item.file else "no line"
            text = textwrap.fill(
                f"{item.text} About {item.microseconds:.3g} us.",
                110,
                initial_indent="   ",
                subsequent_indent="   ",
            )
            parts.append(f"{number}. {place}\n{text}")
        return "\n\n".join(parts)


def time_and_range(estimate: Estimate | LaunchEstimate) -> str:
    digits = 0 if estimate.microseconds >= 100 else 1
    return (
        f"{estimate.microseconds:,.{digits}f} us ({estimate.low:,.{digits}f} to {estimate.high:,.{digits}f})"
    )


def estimates_of(analyses: Sequence[Analysis], gpu: Gpu) -> list[LaunchEstimate]:
    shares = model.cached_shares((analysis.demand for analysis in analyses), gpu)
    return [_launch(analysis, gpu, cached) for analysis, cached in zip(analyses, shares, strict=True)]


def _launch(analysis: Analysis, gpu: Gpu, cached: float) -> LaunchEstimate:
    demand, shape, constants = analysis.demand, analysis.sample.shape, model.Constants.of(gpu)
    prediction = model.predict(demand, gpu, constants, cached)
    time, blocks = prediction.microseconds, demand.clusters * demand.ranks
    tensor, fma = (float(demand.loads[unit] @ demand.weights) * blocks for unit in ("tensor", "fma"))
    is_asynchronous = any(trace.multiply_adds for trace in analysis.sample.traces)
    rate = gpu.tensor_rate if is_asynchronous else gpu.warp_tensor_rate
    return LaunchEstimate(
        name=shape.entry,
        microseconds=time,
        low=time / constants.spread,
        high=time * constants.spread,
        bound=prediction.bound,
        blocks=shape.clusters * shape.ranks,
        threads=shape.threads,
        registers=analysis.registers,
        shared_bytes=shape.shared_bytes,
        waves=prediction.waves,
        occupancy=demand.resident * -(-shape.threads // WARP_SIZE) * WARP_SIZE / gpu.arch.threads_per_sm,
        loads=prediction.loads,
        dram_bytes=round(prediction.dram_bytes),
        flops=round(2 * (tensor * rate + fma * SCHEDULERS * WARP_SIZE / gpu.fma_cycles)),
        advice=advice.advise(
            analysis, gpu, lambda other: model.predict(other, gpu, constants, cached).microseconds
        ),
        lines=_lines(analysis, blocks),
    )


def _lines(analysis: Analysis, blocks: int) -> list[LineEstimate]:
    counts = {source: each for source, each in advice.by_source(analysis).items() if source}
    waits = sum(each["exposed"] for each in counts.values()) or 1
    exposed = float(analysis.demand.exposed @ analysis.demand.weights) / analysis.demand.resident
    cycles = {
        source: max(each[unit] for unit in analysis.demand.loads) + exposed * each["exposed"] / waits
        for source, each in counts.items()
    }
    total = sum(cycles.values()) or 1
    return [
        LineEstimate(
            source.file,
            source.line,
            source.text,
            cycles[source] / total,
            round(each["issue"] * SCHEDULERS * blocks),
            round(each["sectors"] * blocks),
            round(each["conflicts"] * blocks),
            each["exposed"] / waits,
        )
        for source, each in sorted(counts.items(), key=lambda item: item[0])
    ]
