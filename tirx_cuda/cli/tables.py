"""The commands' output for people."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

Record = dict[str, Any]


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A column whose title starts with `>` is aligned to the right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in columns:
        table.add_column(
            title.lstrip(">"), justify="right" if title.startswith(">") else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*("-" if v is None else f"{v:,}" if isinstance(v, int) else str(v) for v in row))
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 160).print(
        table
    )


def _number(value: float | None, spec: str) -> str | None:
    return None if value is None else format(value, spec)


def bench(records: list[Record]) -> None:
    def start(record: Record) -> list[Any]:
        shape = "x".join(map(str, record["shape"].values()))
        return [record["name"], shape, "ok" if record["passed"] else "WRONG", record["registers"]]

    first, titles = records[0], ["kernel", "shape", "check", ">regs"]
    if first["device"] != "emulator":
        print(f"{first['dtype']} on {first['device']}: median microseconds by CUDA events, with a cold L2")
        formats = {
            "median_us": (">ours", ".1f"),
            "gigabytes_per_second": (">GB/s", ".0f"),
            "share_of_copy_bandwidth": (">of copy", ".0%"),
            "teraflops": (">TFLOP/s", ".0f"),
            "torch_eager_us": (">torch", ".1f"),
            "torch_eager_runs": ("which runs", ""),
            "torch_compile_us": (">torch.compile", ".1f"),
        }
        rows = [
            start(r)
            + [_number(r.get("timing", {}).get(key) or None, spec) for key, (_, spec) in formats.items()]
            for r in records
        ]
        print_table(titles + [title for title, _ in formats.values()], rows)
        return
    print(f"{first['dtype']} for {first['arch']}, no GPU: emulator counts and a roofline bound, not times")
    counters = ("warp_instructions", "global_sectors", "shared_bank_conflicts")
    print_table(
        [*titles, ">warp\ninstructions", ">global\nsectors", ">bank\nconflicts", ">roofline\nbound, us"],
        (
            [*start(r), *(r["emulator_counts"][c] for c in counters), f"{r['roofline']['bound_us']:.2f}"]
            for r in records
        ),
    )
    print(f"The bound is the least time on an ideal {first['roofline']['gpu']}, from its data sheet.")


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


def checks(places: Record) -> None:
    words = {"built": "built only: its source is the same as one that ran", "cuda": "emulator and GPU"}
    print_table(["passed on", "where"], ([arch, words.get(place, place)] for arch, place in places.items()))


def _call(name: str) -> str:
    return f"T.{name.removeprefix('tirx.')}"


def inspection(report: Record) -> None:
    listings = [key for key in ("cuda", "ptx", "sass") if key in report]
    is_alone = len(listings) == 1 and "resources" not in report and "profile" not in report
    for key in listings:
        print(report[key] if is_alone else f"==== {key.upper()} ====\n{report[key]}")
    if "resources" in report:
        resources = report["resources"] | {"occupancy": _number(report["resources"]["occupancy"], ".0%")}
        print(f"{report['name']} for {report['arch']}")
        print_table([f">{key.replace('_', ' ')}" for key in resources], [list(resources.values())])
        fired = ", ".join(f"{rule} x{count}" for rule, count in report["rules"].items())
        print(f"Selection rules that fired: {fired or 'none'}")
    if "profile" in report:
        totals, lines = report["profile"]["totals"], report["profile"]["cuda_lines"]
        print("\nEmulator counts by line of the CUDA source")
        print_table(
            [">line", ">warp\ninstructions", ">global\nsectors", ">bank\nconflicts", "source"],
            [
                *([str(r["line"] or "-"), *(r[c] for c in totals), _quote(r)] for r in lines),
                ["all", *totals.values(), ""],
            ],
        )


def _quote(row: Record) -> str:
    text = row["text"] if len(row["text"]) <= 100 else f"{row['text'][:97]}..."
    return " ".join([*(f"[{_call(name)}]" for name in row["intrinsics"]), text])


def doctor(results: list[Record]) -> None:
    print_table(["check", "status", "detail"], (list(result.values()) for result in results))
