"""`tirx-cuda run`."""

import contextlib
import enum
import sys
from pathlib import Path
from typing import Annotated

import typer

from tirx_cuda.cli.application import Arch, Gpu, app, arch_for, exit_codes
from tirx_cuda.errors import FileError

_INTERRUPTED = 130  # as a shell reports Ctrl-C
_MOST_SECONDS = 7 * 24 * 3600


class Device(enum.StrEnum):
    cuda = "cuda"
    emulator = "emulator"
    cpu = "cpu"
    interpreter = "interpreter"


class Rule(enum.StrEnum):
    strict = "strict"
    official = "official"


@app.command()
def run(
    paths: Annotated[list[Path], typer.Argument(help="Problem folders, definition files, or trees of them.")],
    device: Annotated[
        Device | None, typer.Option(help="Default: cuda if there is a GPU, else emulator.")
    ] = None,
    arch: Arch = None,
    gpu: Gpu = None,
    axes: Annotated[
        list[str] | None, typer.Option("--axis", metavar="NAME=N", help="Set an axis; may be repeated.")
    ] = None,
    max_workloads: Annotated[int | None, typer.Option(min=1, help="Only each problem's first N.")] = None,
    solution: Annotated[
        Path | None, typer.Option(help="Check this instead: a Python file with `run`, or a solution record.")
    ] = None,
    matches: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A Python file with more `tc.solves` functions."),
    ] = None,
    rule: Annotated[
        Rule, typer.Option(help="strict: the format's rule and also ours. official: the format's alone.")
    ] = Rule.strict,
    draws: Annotated[int | None, typer.Option(min=1, help="Sets of inputs. Default: the dialect's.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that each workload may take.")] = 300,
    jobs: Annotated[int, typer.Option(min=1, help="Workloads to run at once on this machine.")] = 1,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Append traces here, and skip those that it has.")
    ] = None,
    baseline: Annotated[Path | None, typer.Option(help="Traces with GPU times, for the SOL score.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw a roofline plot: .png, .svg or .pdf.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one trace a line instead of a table.")
    ] = False,
) -> None:
    """Compile, check and time SOL-ExecBench or FlashInfer-Bench problems. This runs their Python."""
    if not 0 < timeout <= _MOST_SECONDS:
        raise typer.BadParameter(f"it must be over 0 and at most {_MOST_SECONDS}", param_hint="--timeout")
    if scheduler and jobs > 1:
        raise typer.BadParameter("a cluster's workers decide that; leave it out", param_hint="--jobs")
    sizes = dict(map(_axis, axes or ()))

    from tirx_cuda.cli.run_report import Report
    from tirx_cuda.workloads import plot as plotting
    from tirx_cuda.workloads import reads, workload
    from tirx_cuda.workloads.job import Options
    from tirx_cuda.workloads.score import Baseline
    from tirx_cuda.workloads.solution import load_solution
    from tirx_cuda.workloads.sweep import Sweep, gather

    report = Report(sys.stdout if as_json else None)
    with exit_codes(), report:
        if plot:
            plotting.check(plot)
        scores = Baseline(baseline) if baseline else None
        mine = load_solution(solution) if solution else None
        options = Options(
            device=device and device.value,
            arch=arch_for(gpu, arch),
            estimate_for=gpu and gpu.upper(),
            draws=draws,
            time_limit=timeout,
            solution=mine,
            solution_file=solution and solution.absolute(),
            matches=matches and matches.absolute(),
            rule=workload.Rule(rule.value),
        )
        cases, errors = gather(paths, sizes, max_workloads, mine.definition if mine else None)
        for error in errors:
            report.error(error)
        if cases:
            with contextlib.closing(Sweep(output, jobs, scheduler)) as sweep:
                report.expect(todo := sweep.jobs(cases, options))
                for job, trace in sweep.run(todo):
                    report.add(job, trace, is_reused=job.keys in sweep.reused)
        if changed := reads.changed_among(report.traces):
            errors.append(FileError(f"{', '.join(changed)} changed during the sweep; run it again"))
            report.error(errors[-1])
    if not as_json:
        report.table(scores)
    if report.is_interrupted:
        print(f"interrupted{f'; the same command resumes from {output}' if output else ''}", file=sys.stderr)
        raise typer.Exit(_INTERRUPTED)
    if plot and report.traces:
        with exit_codes():
            plotting.save(report.traces, plot)
    raise typer.Exit(2 if errors else 0 if report.all_passed else 1)


def _axis(text: str) -> tuple[str, int]:
    name, _, size = (part.strip() for part in text.rpartition("="))
    if not (name and size.isdecimal() and len(size) < 19):
        raise typer.BadParameter(f"expected NAME=N, such as batch_size=8, not {text!r}", param_hint="--axis")
    return name, int(size)
