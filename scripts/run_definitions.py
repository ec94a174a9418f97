"""Runs a tree of public problems, each at a small workload.

    .venv/bin/python -m scripts.run_definitions FOLDER [STAGE...] [--only TEXT] [--arch A] [-o FILE]

FOLDER/index.tsv lists the problems, and says whether each one's reference traces.

build      each that traces, or that the library solves, builds; norms, softmaxes and GEMMs are one launch
cpu        each that traces passes on the `cpu` device
emulator   the smallest problem of each distinct reference passes in the emulator, for each architecture
refusals   each of the rest is refused in one line
"""

import argparse
import ast
import contextlib
import csv
import dataclasses
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import tirx_cuda as tc
from tirx_cuda.workloads import functions, inputs, matches, matching
from tirx_cuda.workloads.definition import Axis, Definition
from tirx_cuda.workloads.job import Options
from tirx_cuda.workloads.problem import Case, Problem
from tirx_cuda.workloads.sweep import Sweep
from tirx_cuda.workloads.trace import Failure
from tirx_cuda.workloads.workload import Input

ARCHS = ("sm_80", "sm_90a", "sm_100a")
STAGES = ("build", "cpu", "emulator", "refusals")
_SMALL = 3
_SIZES = {"max_seq_len": 1024}  # random integers index it, and they reach that far
_SIZES |= {"total_q": 7, "total_kv": 40, "num_kv_indices": 9, "num_pages": 12, "total_seq_len": 9}
_REDUCED = {"vocab_size": 512, "num_experts": 32, "num_local_experts": 16, "hidden_size": 256}
_REDUCED |= {"intermediate_size": 128, "gemm1_out_size": 256}
_REDUCED |= {"num_hidden_blocks": 2, "num_intermediate_blocks": 1, "num_gemm1_out_blocks": 2}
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
    """Without those that follow from others."""
    implied = {text.partition(" == ")[0] for text in definition.constraints or () if "." not in text}
    free = (name for name, axis in definition.axes.items() if axis.type == "var" and name not in implied)
    return {name: _SIZES.get(name, _SMALL) for name in free}


def reduced(case: Case) -> Case:
    """A copy with fewer experts, narrower ones or a smaller vocabulary, as a user might make."""
    definition = case.definition
    if definition.op_type not in ("moe", "sampling"):
        return case
    sizes = {name: size for name, size in _REDUCED.items() if name in definition.axes}
    experts = sizes.get("num_experts", _REDUCED["num_local_experts"])
    constants = {
        "H": _REDUCED["hidden_size"],
        "I": _REDUCED["intermediate_size"],
        "E": experts,
        "E_global": experts,
    }
    code = re.sub(r"(?m)^( +)assert .*", r"\1pass", ast.unparse(ast.parse(definition.reference)))
    code = re.sub(r"(?m)^( +)(H|I|E|E_global) = \d+", lambda m: f"{m[1]}{m[2]} = {constants[m[2]]}", code)
    axes = definition.axes | {name: Axis(type="const", value=size) for name, size in sizes.items()}
    inputs = case.workload.inputs | (
        {"local_expert_offset": Input(type="scalar", value=8)}
        if "local_expert_offset" in definition.inputs
        else {}
    )
    return dataclasses.replace(
        case,
        definition=definition.model_copy(update={"axes": axes, "reference": code}),
        workload=case.workload.model_copy(update={"inputs": inputs}),
    )


def distinct(cases: list[Case]) -> list[Case]:
    """References that differ only in their comments, and in the sizes that they assert or name, are one."""
    smallest: dict[tuple[str, ...], Case] = {}
    for case in sorted(cases, key=size_of):
        code = re.sub(
            r'(?m)^ *(assert .*|[A-Z]\w* = \d+)\n|(?s:""".*?""")',
            "",
            ast.unparse(ast.parse(case.definition.reference)),
        )
        smallest.setdefault((code, *(x.dtype for x in case.definition.inputs.values())), case)
    return list(smallest.values())


def match_of(case: Case) -> matching.Match | None:
    return matching.find(case, vars(matches).values())


def build(cases: list[Case]) -> Results:
    for case in cases:
        with tempfile.TemporaryDirectory() as folder:
            reference, _ = functions.load_reference(case.definition, Path(folder))
            for arch in ARCHS:
                name, examples = case.definition.name, inputs.without_data(case)
                try:
                    if match := match_of(case):
                        kernels = functions.kernels_of(functions.of_match(case, match, arch), examples)
                    else:
                        kernels = tc.compile(reference.call, "emulator", arch).build(*examples.values())
                except (tc.Error, Failure) as error:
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
    parser.add_argument("--arch", action="append", help="for the emulator; may be repeated")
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
        solved = cases["yes"] + [case for case in cases["no"] if match_of(case)]
        few = [*map(reduced, distinct(solved))]
        stages = {
            "build": [build(solved)],
            "cpu": [check(sweep, cases["yes"], Options("cpu", draws=1, time_limit=900))],
            "emulator": [check(sweep, few, Options("emulator", arch, 1, 900)) for arch in args.arch or ARCHS],
            "refusals": [refusals(sweep, [case for case in cases["no"] if case not in solved])],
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
