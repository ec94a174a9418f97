"""Runs a tree of public problems, each at a small workload, and holds them to the tree's `index.tsv`.

    .venv/bin/python -m scripts.run_definitions FOLDER [STAGE...] [--only TEXT] [--jobs N] [-o FILE]

build      each problem that traces builds for sm_80 and sm_90a; norms, softmaxes and GEMMs are one launch
cpu        each passes on the `cpu` device
emulator   the smallest problem of each distinct reference passes in the emulator, for both architectures
refusals   each of the rest is refused in one line
"""

import argparse
import contextlib
import csv
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tirx_cuda.workloads import expressions
from tirx_cuda.workloads.definition import Definition
from tirx_cuda.workloads.job import Options
from tirx_cuda.workloads.problem import Case, Problem
from tirx_cuda.workloads.sweep import Sweep

ARCHS = ("sm_80", "sm_90a")
STAGES = ("build", "cpu", "emulator", "refusals")
_SMALL = 3
_SIZES = {"max_seq_len": 1024}  # random integers index it, and they reach that far
_ONE_LAUNCH = re.compile("rms_?norm|softmax|gemm_|matmul")

Results = Iterator[tuple[str, bool, str]]  # what ran, whether it is as it should be, and a remark


def small_case(path: Path) -> Case:
    """Its smallest workload, or else a made-up one. Constant axes keep their sizes."""
    problem = Problem(path)
    if path.with_name("workload.jsonl").exists():
        return min(problem.cases({}), key=size_of)
    return problem.cases(_small_axes(problem.definition))[0]


def size_of(case: Case) -> int:
    return case.definition.nbytes(case.axes)


def _small_axes(definition: Definition) -> dict[str, int]:
    axes = {name: _SIZES.get(name, _SMALL) for name, axis in definition.axes.items() if axis.type == "var"}
    for constraint in definition.constraints or ():  # such as len_indptr == batch_size + 1
        name, _, value = constraint.partition(" == ")
        if name in axes and "." not in value:
            axes[name] = expressions.evaluate(value, definition.resolve(axes))
    return axes


def distinct(cases: list[Case]) -> list[Case]:
    """References that differ only in the sizes that they assert are one."""
    smallest: dict[tuple[str, ...], Case] = {}
    for case in sorted(cases, key=size_of):
        code = re.sub(r"(?m)^\s*assert .*\n", "", case.definition.reference)
        smallest.setdefault((code, *(x.dtype for x in case.definition.inputs.values())), case)
    return list(smallest.values())


def build(cases: list[Case]) -> Results:
    import tirx_cuda as tc
    from tirx_cuda.workloads import functions, inputs

    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            reference, _ = functions.load_reference(case.definition, Path(folder))
            for arch in ARCHS:
                name, examples = case.definition.name, inputs.without_data(case).values()
                try:
                    kernels = tc.compile(reference.call, device="emulator", arch=arch).build(*examples)
                except tc.Error as error:
                    yield f"{name} {arch}", False, str(error)
                    continue
                names = Counter(kernel.name for kernel in kernels)
                is_fine = len(kernels) - names["gemm_add_splits"] == 1 or not _ONE_LAUNCH.search(name)
                yield f"{name} {arch}", is_fine, ", ".join(f"{count} {n}" for n, count in names.items())


def check(sweep: Sweep, cases: list[Case], options: Options) -> Results:
    for job, trace in sweep.run(sweep.jobs(cases, options)):
        remark = f"launches: {trace.facts['launches']}" if trace.passed else trace.evaluation.log
        yield f"{job.label} {options.arch or ''}", trace.passed, remark


def refusals(sweep: Sweep, cases: list[Case]) -> Results:
    for job, trace in sweep.run(sweep.jobs(cases, Options("emulator"))):
        log = trace.evaluation.log
        yield job.label, trace.passed or len(log.splitlines()) == 1, f"{trace.evaluation.status} {log}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("stages", nargs="*", metavar="STAGE")
    parser.add_argument("--only", default="", help="a pattern that a problem's name must hold")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("-o", "--output", type=Path, help="traces, from which it resumes")
    args = parser.parse_args()
    if set(args.stages) - set(STAGES):
        parser.error(f"the stages are {', '.join(STAGES)}")
    cases: dict[str, list[Case]] = {"yes": [], "no": []}
    with (args.folder / "index.tsv").open() as index:
        for row in csv.DictReader(index, delimiter="\t"):
            if re.search(args.only, row["problem"]):
                cases[row["traces"]].append(small_case(args.folder / row["problem"] / "definition.json"))

    totals: Counter[tuple[str, bool]] = Counter()
    with contextlib.closing(Sweep(args.output, args.jobs)) as sweep:
        few = distinct(cases["yes"])
        stages = {
            "build": [build(cases["yes"])],
            "cpu": [check(sweep, cases["yes"], Options("cpu", draws=1, time_limit=900))],
            "emulator": [check(sweep, few, Options("emulator", arch, 1, 900)) for arch in ARCHS],
            "refusals": [refusals(sweep, cases["no"])],
        }
        for stage in args.stages or STAGES:
            for what, is_fine, remark in (result for results in stages[stage] for result in results):
                print(stage, "ok" if is_fine else "FAILED", what, remark, sep="\t", flush=True)
                totals[stage, is_fine] += 1
    for stage in args.stages or STAGES:
        print(f"{stage}: {totals[stage, True]} of {totals[stage, True] + totals[stage, False]}")
    return any(not is_fine for _, is_fine in totals)


if __name__ == "__main__":
    sys.exit(main())
