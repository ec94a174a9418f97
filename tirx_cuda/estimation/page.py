"""An estimate as one HTML page, which needs no other file and runs no script."""

import linecache
import math
from collections.abc import Iterator
from html import escape
from pathlib import Path

from tirx_cuda.files import Kind, writing
from tirx_cuda.timing.estimate import Estimate, LaunchEstimate, LineEstimate, time_and_range
from tirx_cuda.timing.gpus import Gpu, get_gpu

PAGE = Kind("an estimate's page", rb'<!doctype html>\s*<meta name="generator" content="tirx-cuda">')

_CONTEXT = 3  # lines shown around those that cost anything
_STYLE = """
:root { color-scheme: light dark; --ink: #2b6cb0; --hot: #dd6b20; --faint: #8883; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.5rem; margin-bottom: 0; overflow-wrap: anywhere; }
h2 { font-size: 1.2rem; border-top: 1px solid var(--faint); padding-top: 1rem; overflow-wrap: anywhere; }
h3 { font-size: 1rem; margin-bottom: .3rem; overflow-wrap: anywhere; }
.quiet { opacity: .7; margin-top: .2rem; }
.side { display: flex; flex-wrap: wrap; gap: 0 3rem; }
.source { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
td, th { padding: 1px .5rem; text-align: right; vertical-align: top; white-space: nowrap; }
th { font-weight: 500; font-size: 13px; opacity: .7; }
.code, .note { text-align: left; width: 100%; }
.code, code { font: 13px/1.6 ui-monospace, monospace; white-space: pre; }
.note { white-space: normal; color: var(--hot); }
.bar { display: inline-block; width: 10rem; height: .7rem; background: var(--faint); text-align: left; }
.source .bar { width: 4rem; }
.bar span { display: block; height: 100%; background: var(--ink); }
.bound .bar span { background: var(--hot); }
svg { max-width: 100%; font-size: 11px; fill: currentColor; }
"""


def write(estimate: Estimate, path: Path) -> None:
    with writing(path, PAGE) as file:
        file.write("\n".join(_page(estimate)).encode(errors="replace"))


def _page(estimate: Estimate) -> Iterator[str]:
    title = f"Estimate for {estimate.gpu}: {time_and_range(estimate)}, bound by {estimate.bound}"
    yield '<!doctype html>\n<meta name="generator" content="tirx-cuda">\n<meta charset="utf-8">'
    yield f'<meta name="viewport" content="width=device-width">\n<title>{title}</title>'
    yield f"<style>{_STYLE}</style>"
    yield f'<h1>{title}</h1>\n<p class="quiet">From a model of the GPU. It is not a measurement.</p>'
    if estimate.not_counted:
        yield f"<p>Not counted, since torch would run them: {escape(', '.join(estimate.not_counted))}</p>"
    yield "<ol>"
    for item in estimate.advice:
        place = f"<code>{escape(Path(item.file).name)}:{item.line}</code> " if item.file else ""
        yield f"<li>{place}{escape(item.text)} <b>About {item.microseconds:.3g} us.</b></li>"
    yield "</ol>"
    for launch in estimate.launches:
        yield f"<h2>{escape(launch.name)}: {time_and_range(launch)}</h2>"
        yield f'<p class="quiet">{launch.resources}</p>'
        yield '<div class="side"><div><h3>Load of each unit</h3><table>'
        for unit, load in launch.loads.items():
            style = ' class="bound"' * (unit == launch.bound)
            yield f"<tr{style}><td>{unit}<td>{_bar(load)}<td>{load:.0%}"
        yield f"</table></div><div><h3>Roofline</h3>{_roofline(launch, get_gpu(estimate.gpu))}</div></div>"
        for file in dict.fromkeys(line.file for line in launch.lines):
            yield from _source(launch, file)


def _bar(share: float) -> str:
    return f'<span class="bar"><span style="width: {share:.1%}"></span></span>'


def _source(launch: LaunchEstimate, file: str) -> Iterator[str]:
    lines = {line.line: line for line in launch.lines if line.file == file}
    near = {number + step for number in lines for step in range(-_CONTEXT, _CONTEXT + 1)}
    yield f'<h3>{escape(Path(file).name)}</h3><div class="source"><table>'
    yield "<tr><th>line<th colspan=2>cost<th>warp instructions<th>sectors<th>conflicts<th>memory wait<th>"
    for number in sorted(near):
        text = linecache.getline(file, number).rstrip() if Path(file).is_absolute() else ""
        if line := lines.get(number):
            yield f'<tr><td>{number}{_figures(line)}<td class="code">{escape(text or line.text)}'
        elif text:
            yield f'<tr><td>{number}<td colspan=6><td class="code">{escape(text)}'
        for item in launch.advice:
            if (item.file, item.line) == (file, number):
                yield f'<tr><td colspan=7><td class="note">{escape(item.text)}'
    yield "</table></div>"


def _figures(line: LineEstimate) -> str:
    counts = (
        f"{count:,}" if count else ""
        for count in (line.warp_instructions, line.global_sectors, line.bank_conflicts)
    )
    cells = [
        _bar(line.share),
        f"{line.share:.0%}",
        *counts,
        f"{line.memory_wait:.0%}" if line.memory_wait else "",
    ]
    return "".join(f"<td>{cell}" for cell in cells)


def _roofline(launch: LaunchEstimate, gpu: Gpu) -> str:
    """The roofline as SVG.

    Its axes are logarithmic: FLOPs for each byte of DRAM and TFLOP/s, each from 0.01 to 10,000.
    """

    def at(intensity: float, teraflops: float) -> tuple[float, float]:
        x, y = (min(max(math.log10(max(value, 1e-9)), -2), 4) + 2 for value in (intensity, teraflops))
        return 50 + 55 * x, 160 - 25 * y

    cycles = gpu.processors * gpu.gigahertz / 1000
    peaks = {"tensor cores": 2 * gpu.tensor_rate * cycles, "FMA": 256 / gpu.fma_cycles * cycles}
    parts, slope = [], gpu.dram_rate / 1000
    for name, peak in peaks.items():
        points = " ".join(
            "{:.0f},{:.0f}".format(*at(*each))
            for each in ((0.01, slope / 100), (peak / slope, peak), (1e4, peak))
        )
        parts.append(f'<polyline points="{points}" fill="none" stroke="currentColor" opacity=".5"/>')
        x, y = at(1e4, peak)
        parts.append(f'<text x="{x:.0f}" y="{y - 5:.0f}" text-anchor="end">{name}</text>')
    for value in (0.01, 1, 100, 10000):
        x, y = at(value, value)
        parts.append(f'<text x="{x:.0f}" y="175" text-anchor="middle">{value:g}</text>')
        parts.append(f'<text x="44" y="{y + 4:.0f}" text-anchor="end">{value:g}</text>')
    rate, intensity = launch.flops / launch.microseconds / 1e6, launch.flops / max(launch.dram_bytes, 1)
    parts.append('<circle cx="{:.0f}" cy="{:.0f}" r="4" fill="var(--hot)"/>'.format(*at(intensity, rate)))
    caption = f"{rate:.3g} TFLOP/s (up) at {intensity:.3g} FLOPs a byte (across)"
    parts.append(f'<text x="215" y="193" text-anchor="middle">{caption}</text>')
    return f'<svg width="400" height="200" viewBox="0 0 400 200" role="img">{"".join(parts)}</svg>'
