"""The commands' output for people."""

import itertools
import os
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

Record = dict[str, Any]

_KERNEL = ("kernel", "shape", "check", ">regs")
_COUNTS = {
    "warp_instructions": ">warp\ninstructions",
    "global_sectors": ">global\nsectors",
    "shared_bank_conflicts": ">bank\nconflicts",
}
_TIMES = {  # the title and the format of each
    "median_us": (">ours", ".1f"),
    "gigabytes_per_second": (">GB/s", ".0f"),
    "share_of_copy_bandwidth": (">of copy", ".0%"),
    "teraflops": (">TFLOP/s", ".0f"),
    "torch_eager_us": (">torch", ".1f"),
    "torch_eager_runs": ("which runs", ""),
    "torch_compile_us": (">torch.compile", ".1f"),
}


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A column whose title starts with `>` is aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in columns:
        table.add_column(
            title.lstrip(">"), justify="right" if title.startswith(">") else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*("-" if v is None else f"{v:,}" if isinstance(v, int) else str(v) for v in row))
    width = None if sys.stdout.isatty() else 160
    Console(markup=False, highlight=False, emoji=False, width=width).print(table)


def figure(value: float | None, spec: str) -> str | None:
    return None if value is None else format(value, spec)


def bench(records: list[Record]) -> None:
    if library := [record for record in records if "passed" in record]:
        _library(library)
    if rows := [record for record in records if "estimate" in record or "passed" not in record]:
        print(*["\n"] * bool(library), end="")
        estimates = [record.get("estimate", {}) for record in rows]
        columns: dict[str, list[Any]] = {"kernel": [record["name"] for record in rows]}
        if library:
            columns["shape"] = [
                "x".join(map(str, each.get("shape", {}).values())) or None for each in estimates
            ]
        if any("timing" in record for record in rows):
            columns[">measured, us"] = [figure(r.get("timing", {}).get("median_us"), ",.1f") for r in rows]
        if gpu := estimates[0].get("gpu"):
            columns[f">estimate for {gpu}, us"] = list(map(estimate, estimates))
            columns["bound by"] = [each["bound"] for each in estimates]
        print_table(list(columns), zip(*columns.values(), strict=True))
        if gpu:
            print(about_estimates(estimates))


def estimate(summary: Record | None) -> str | None:
    return "{microseconds:,.1f} ({low:,.1f} to {high:,.1f})".format(**summary) if summary else None


def about_estimates(summaries: Iterable[Record]) -> str:
    ops = dict.fromkeys(op for each in summaries for op in each["not_counted"])
    left_out = f" They leave out what torch would run: {', '.join(ops)}." if ops else ""
    return f"Estimates come from a model, and are not measurements.{left_out}"


def _library(records: list[Record]) -> None:
    first = records[0]
    if first["device"] == "emulator":
        print(
            f"{first['dtype']} for {first['arch']}, no GPU: emulator counts and a roofline bound, not times"
        )
        print_table(
            [*_KERNEL, *_COUNTS.values(), ">roofline\nbound, us"],
            (
                [*_kernel(r), *map(r["emulator_counts"].get, _COUNTS), f"{r['roofline']['bound_us']:.2f}"]
                for r in records
            ),
        )
        print(f"The bound is the least time on an ideal {first['roofline']['gpu']}, from its data sheet.")
    else:
        print(f"{first['dtype']} on {first['device']}: median microseconds by CUDA events, with a cold L2")
        print_table(
            [*_KERNEL, *(title for title, _ in _TIMES.values())], ([*_kernel(r), *_times(r)] for r in records)
        )


def _kernel(record: Record) -> list[Any]:
    shape = "x".join(map(str, record["shape"].values()))
    return [record["name"], shape, "ok" if record["passed"] else "WRONG", record["registers"]]


def _times(record: Record) -> list[str | None]:
    timing = record.get("timing", {})  # a wrong kernel has none
    return [figure(timing.get(key) or None, spec) for key, (_, spec) in _TIMES.items()]


def ops(found: list[Record]) -> None:
    print_table(
        ["op", "needs", "effect", "what it does"],
        ([_call(op["name"]), op["arch"], op["effect"] or None, op["doc"].partition("\n")[0]] for op in found),
    )


def op(shown: Record) -> None:
    print(f"{_call(shown['name'])}{shown['signature']}\n")
    if shown["doc"]:
        print(f"{shown['doc']}\n")
    print(f"Needs: {shown['arch'] or 'any architecture'}. Effect: {shown['effect']}.")
    print(f"Defined in {shown['defined_in']}\n\nFor {shown['source_arch']}:\n\n{shown['source']}")


def checks(report: Record) -> None:
    words = {"built": "built only: its PTX is the same as one that ran", "cuda": "emulator and GPU"}
    places = ([arch, words.get(result["where"], result["where"])] for arch, result in report.items())
    print_table(["passed on", "where"], places)
    alike: dict[str, dict[tuple[Any, ...], list[str]]] = {}  # each call's architectures, by their figures
    for arch, result in report.items():
        for call in result["calls"]:
            figures = (call["sass_instructions"], figure(call["max_ulps"], ",.2f"), call["at"])
            alike.setdefault(call["call"], {}).setdefault(figures, []).append(arch)
    if alike:
        print()
        print_table(
            ["call", "on", ">SASS\ninstructions", ">largest error,\nulps", "where it occurs"],
            (
                [_call(call), _ranges(archs, list(report)), *figures]
                for call, groups in alike.items()
                for figures, archs in groups.items()
            ),
        )


def _ranges(chosen: list[str], names: list[str]) -> str:
    """Such as "sm_75, sm_86 to sm_90a"."""
    runs = [list(run) for is_chosen, run in itertools.groupby(names, chosen.__contains__) if is_chosen]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else run[0] for run in runs)


def new_pack(pack: Record) -> None:
    print("Wrote", *pack["files"], sep="\n  ")
    folder = shlex.quote(pack["folder"])
    print(f"To install and test it:\n  pip install -e {folder}\n  pytest {folder}")


def _call(name: str) -> str:
    return f"T.{name.removeprefix('tirx.')}"


def inspection(report: Record, details: bool = False) -> None:
    listings = [key for key in ("cuda", "ptx", "sass") if key in report]
    is_alone = len(listings) == 1 and not report.keys() & {"resources", "profile", "estimate"}
    for key in listings:
        print(report[key] if is_alone else f"==== {key.upper()} ====\n{report[key]}")
    if "resources" in report:
        resources = report["resources"] | {"occupancy": figure(report["resources"]["occupancy"], ".0%")}
        print(f"{report['name']} for {report['arch']}")
        print_table([f">{key.replace('_', ' ')}" for key in resources], [list(resources.values())])
        fired = ", ".join(f"{rule} x{count}" for rule, count in report["rules"].items())
        print(f"Selection rules that fired: {fired or 'none'}")
    if "profile" in report:
        profile = report["profile"]
        python = profile["python_lines"]
        if python:
            _counts_by_line("Python", python, profile["totals"])
        if details or not python:
            _counts_by_line("the CUDA source", profile["cuda_lines"], profile["totals"])
        if details:
            _counts_by_line("PTX", profile["ptx_lines"], profile["totals"])
    if "estimate" in report:
        print(f"\n{report['estimate']}")
        for launch in report["estimate"].launches:
            _costs_by_line(launch)


def _costs_by_line(launch: Any) -> None:
    print(f"\nEstimated cost of {launch.name} by line")
    rows = (
        [
            f"{os.path.basename(line.file)}:{line.line}",
            f"{line.share:.0%}",
            *(line.warp_instructions, line.global_sectors, line.bank_conflicts),
            f"{line.memory_wait:.0%}",
            _quote({"text": line.text}),
        ]
        for line in launch.lines
    )
    print_table([">line", ">cost", *_COUNTS.values(), ">memory\nwait", "source"], rows)


def _counts_by_line(language: str, lines: list[Record], totals: Record) -> None:
    def place(row: Record) -> str:
        file = f"{os.path.basename(row['file'])}:" if "file" in row else ""
        return f"{file}{row['line']}" if row["line"] else "-"

    print(f"\nEmulator counts by line of {language}")
    rows = [[place(row), *map(row.get, _COUNTS), _quote(row)] for row in lines]
    print_table([">line", *_COUNTS.values(), "source"], [*rows, ["all", *map(totals.get, _COUNTS), ""]])


def _quote(row: Record) -> str:
    text = row["text"] if len(row["text"]) <= 100 else f"{row['text'][:97]}..."
    return " ".join([*(f"[{_call(name)}]" for name in row.get("intrinsics", ())), text])


def exported(files: list[Record]) -> None:
    rows = ([file["path"], file["name"], " ".join(file["archs"]) or None, file["bytes"]] for file in files)
    print_table(["file", "holds", "architectures", ">bytes"], rows)


def doctor(results: list[Record]) -> None:
    print_table(["check", "status", "detail"], (list(result.values()) for result in results))
