import argparse
import collections
import importlib
import re
from pathlib import Path

import numpy as np
import torch

from scripts import fit_estimates
from scripts.fit_estimates import report_rows, rows, sglang_rows, tirx_kernels_rows


def sample(options):
    torch.set_num_threads(1)
    importlib.import_module("torch._dynamo")  # or each row's process would
    found = [
        *(tirx_kernels_rows.measured() if options.tirx_kernels else ()),
        *(sglang_rows.measured(options.sglang, options.count) if options.sglang else ()),
        *(report_rows.measured(options.report) if options.report else ()),
    ]
    for row, take in found:
        if re.search(options.only, row.name):
            rows.collect(row, take, options.rows, options.seconds, options.retry)


def summary(name, ratios, spreads):
    errors, inside = np.abs(ratios - 1), np.abs(np.log(ratios)) <= np.log(spreads)
    figures = np.median(errors), np.mean(errors <= 0.35), np.mean(inside)
    print(
        f"{name:28}{len(ratios):5}"
        + "".join(f"{figure:14.0%}" for figure in figures)
        + f"{np.median(ratios):14.2f}"
    )


def plot(points, ratios, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure = Figure(figsize=(7, 4.6), layout="constrained")
        axes, ends = figure.subplots(), np.array([1, 1e5])
        axes.fill_between(ends, ends * 0.65, ends * 1.35, color="0.9", label="within 35%")
        axes.plot(ends, ends, color="0.5", linewidth=0.6)
        labels = np.array(
            [f"{p.row.gpu}, {p.row.family if p.row.gpu == 'B200' else p.row.source}" for p in points]
        )
        times = np.array([point.row.microseconds for point in points])
        for label in sorted(set(labels)):
            chosen, marker = labels == label, "o" if label.startswith("B200") else "x"
            axes.plot(times[chosen], (times * ratios)[chosen], marker, markersize=3, label=label)
        axes.set(
            xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel="measured, µs", ylabel="estimated, µs"
        )
        axes.set_title("Each family estimated by a fit that left it out")
        figure.legend(loc="outside right upper", frameon=False)
        figure.savefig(path, metadata={"Date": None})


def fit(options):
    from scripts.fit_estimates import fit as fitting

    points, failures = [], collections.Counter()
    for row in rows.rows_in(options.rows):
        if row.failure:
            failures[row.source, row.failure.splitlines()[0][:80]] += 1
        else:
            points.append(fitting.Point.of(row))
    for (source, failure), count in sorted(failures.items()):
        print(f"{count} of {source} did not run: {failure}")
    fits = fitting.held_out(points)
    ratios = np.array([point.ratio(each) for point, each in zip(points, fits, strict=True)])
    spreads = np.array([each[point.row.gpu].spread for point, each in zip(points, fits, strict=True)])

    titles = "median error", "within 35%", "in range", "median ratio"
    print(f"\n{'Left out of the fit':28} rows" + "".join(f"{title:>14}" for title in titles))
    groups = [(f"{point.row.source} on {point.row.gpu}", f"  {point.row.family}") for point in points]
    for source in sorted({source for source, _ in groups}):
        for name in (source, *sorted({family for each, family in groups if each == source})):
            chosen = [group[0] == source and name in group for group in groups]
            summary(name, ratios[chosen], spreads[chosen])
    print("\nThe worst: estimated over measured, measured microseconds, and the bounds")
    for index in np.argsort(-np.abs(np.log(ratios)))[: options.worst]:
        row, bounds = points[index].row, [each.bound for each in points[index].predictions(fits[index])]
        print(f"{ratios[index]:6.2f}{row.microseconds:10.1f}  {row.gpu} {row.name[:90]}: {', '.join(bounds)}")

    constants = fitting.fit(points)
    print("", *(f"{gpu}: {each}" for gpu, each in constants.items()), sep="\n")
    if options.write:
        fitting.write(constants)
    if options.plot:
        plot(points, ratios, options.plot)


def main():
    parser = argparse.ArgumentParser(
        description=fit_estimates.__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    sampling, fitting = commands.add_parser("sample"), commands.add_parser("fit")
    for command, run in (sampling, sample), (fitting, fit):
        command.add_argument("rows", type=Path)
        command.set_defaults(run=run)
    sampling.add_argument("--tirx-kernels", action="store_true")
    sampling.add_argument("--sglang", type=Path, metavar="TIMINGS")
    sampling.add_argument("--report", type=Path)
    sampling.add_argument("--count", type=int, default=30, help="rows of each of SGLang's tables")
    sampling.add_argument("--only", default="", metavar="REGEX")
    sampling.add_argument("--seconds", type=int, default=120, help="the CPU time that a row may take")
    sampling.add_argument("--retry", action="store_true", help="try again those that failed")
    fitting.add_argument("--write", action="store_true", help="rewrite tirx_cuda/timing/fitted.py")
    fitting.add_argument("--plot", type=Path)
    fitting.add_argument("--worst", type=int, default=10, help="rows to list")
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
