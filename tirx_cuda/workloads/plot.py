"""A roofline plot: each workload under the roof of its reference GPU."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tirx_cuda.arch import get_arch
from tirx_cuda.errors import FileError
from tirx_cuda.files import Kind, check_output, writing
from tirx_cuda.tools.roofline import reference_gpu
from tirx_cuda.workloads.messages import printable
from tirx_cuda.workloads.trace import Trace

_FORMATS = (".png", ".svg", ".pdf")
_PLOT = Kind("a plot", rb"(\x89PNG|<\?xml|%PDF).*matplotlib\.org")
_MOST_NAMED, _MOST_CHARACTERS = 20, 48


def check(path: Path) -> None:
    """Refuses before a sweep what would otherwise fail after it."""
    if importlib.util.find_spec("matplotlib") is None:
        raise FileError(f"{path}: a plot needs matplotlib: pip install 'tirx-cuda[plot]'")
    if path.suffix.lower() not in _FORMATS:
        raise FileError(f"{path}: a plot's name must end in one of {', '.join(_FORMATS)}")
    if not path.parent.is_dir():
        raise FileError(f"{path}: no such folder")
    check_output(path, _PLOT)


def save(traces: Sequence[Trace], path: Path) -> None:
    """A time from a GPU is a filled mark. Without one, a hollow mark shows the bound, on the roof."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    shown = [trace for trace in traces if trace.passed and trace.facts["flops"] and trace.facts["bytes"]]
    with rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
        figure = Figure(figsize=(8, 4), layout="constrained")
        axes = figure.subplots()
        axes.set(xscale="log", yscale="log", xlabel="FLOPs per byte", ylabel="TFLOP/s")
        axes.set_title("Filled: timed on a GPU. Hollow: the bound alone, not a measurement.")
        for axis in (axes.xaxis, axes.yaxis):  # the usual labels are mathematics, which is off
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.grid(color="0.9")
        legend = _roofs(axes, shown) + _marks(axes, shown)[:_MOST_NAMED]
        figure.legend(
            [h for h, _ in legend], [t for _, t in legend], loc="outside right upper", frameon=False
        )
        with writing(path, _PLOT) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)


def _roofs(axes: Any, traces: Sequence[Trace]) -> list[tuple[Any, str]]:
    legend = []
    for gpu in dict.fromkeys(reference_gpu(get_arch(trace.facts["arch"])) for trace in traces):
        ridge = gpu.half_teraflops * 1e3 / gpu.gigabytes_per_second
        xs = [min(ridge, *map(_intensity, traces)) / 4, ridge, max(ridge, *map(_intensity, traces)) * 4]
        [line] = axes.plot(xs, [gpu.half_teraflops * min(x / ridge, 1) for x in xs], color="0.4", linewidth=1)
        legend.append((line, gpu.name))
    return legend


def _marks(axes: Any, traces: Sequence[Trace]) -> list[tuple[Any, str]]:
    names, marks = list(dict.fromkeys(trace.definition for trace in traces)), {}
    for trace in traces:
        index, time = names.index(trace.definition), trace.gpu_time_us
        teraflops = trace.facts["flops"] / (time or trace.facts["bound_us"]) / 1e6
        style = {"marker": "osD^"[index // 10 % 4], "color": f"C{index}", "linestyle": ""}
        fill = "full" if time else "none"
        [marks[trace.definition]] = axes.plot(_intensity(trace), teraflops, fillstyle=fill, **style)
    return [(mark, printable(name)[:_MOST_CHARACTERS]) for name, mark in marks.items()]


def _intensity(trace: Trace) -> float:
    return float(trace.facts["flops"] / trace.facts["bytes"])
