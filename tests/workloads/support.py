"""Small problems, and ways to run them."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
from typer.testing import CliRunner

from tirx_cuda.cli.application import app
from tirx_cuda.workloads import harness
from tirx_cuda.workloads.job import Job, Options
from tirx_cuda.workloads.problem import Problem
from tirx_cuda.workloads.solution import load_solution

SOL, FLASHINFER = {}, {"op_type": "elementwise", "tags": []}
DOUBLE = "def run(x):\n    return 2 * x\n"


def tensor(*shape, dtype="float32", **more):
    return {"shape": list(shape), "dtype": dtype, **more}


def scalar(dtype="float32"):
    return {"shape": None, "dtype": dtype}


def definition(**changes):
    return {
        "name": "double",
        "axes": {"n": {"type": "var"}},
        "inputs": {"x": tensor("n")},
        "outputs": {"y": tensor("n")},
        "reference": DOUBLE,
    } | changes


def workload(n=8, **changes):
    return {"uuid": f"w{n}", "axes": {"n": n}, "inputs": {}} | changes


def write_problem(folder, workloads=None, **changes):
    """Returns the definition's path. With `workloads=[]` there is no workload file."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "definition.json").write_text(json.dumps(definition(**changes), indent=2))
    if workloads != []:
        lines = (json.dumps(line) + "\n" for line in workloads or [workload()])
        (folder / "workload.jsonl").write_text("".join(lines))
    return folder / "definition.json"


def write_solution(folder, source):
    path = folder / "mine.py"
    path.write_text("import torch\n" + textwrap.dedent(source))
    return path


def case_of(folder, workloads=None, **changes):
    return Problem(write_problem(folder, workloads, **changes)).cases({})[0]


def evaluate(folder, case, solution=None, note=print, **options):
    """In this process, which is far quicker than a worker. `solution` is a path or Python source."""
    if isinstance(solution, str):
        solution = write_solution(folder, solution)
    options = {"device": "emulator", "solution": solution and load_solution(solution)} | options
    with mock.patch.multiple(sys, path=list(sys.path), meta_path=list(sys.meta_path)):
        trace = harness.evaluate(Job(case, Options(solution_file=solution, **options)), folder, None, note)
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] == "solution" or str(folder) in str(vars(module).get("__file__")):
            del sys.modules[name]
    check_fields(json.loads(trace.model_dump_json()), case.dialect)
    return trace


def check_fields(record, dialect="SOL-ExecBench"):
    """Against the formats' own lists of fields, and not through our models."""
    is_sol = dialect == "SOL-ExecBench"
    assert set(record) == {"definition", "workload", "solution", "evaluation"}
    assert set(record["workload"]) - ({"tolerance"} if is_sol else set()) == {"uuid", "axes", "inputs"}
    keys = {"scalar": {"value"}, "safetensors": {"path", "tensor_key"}, "random": set(), "custom": set()}
    assert all(set(i) == {"type"} | keys[i["type"]] for i in record["workload"]["inputs"].values())
    evaluation = record["evaluation"]
    assert set(evaluation) == {"status", "environment", "timestamp", "log", "correctness", "performance"}
    assert set(evaluation["environment"]) == {"hardware", "libs"}
    assert all(isinstance(version, str) for version in evaluation["environment"]["libs"].values())
    status, correctness, performance = (evaluation[k] for k in ("status", "correctness", "performance"))
    if status in ("PASSED", "INCORRECT_NUMERICAL"):
        flags = {"has_nan", "has_inf"} if is_sol else set()
        assert set(correctness) == {"max_absolute_error", "max_relative_error", "extra"} | flags
    else:
        shared = ["INCORRECT_SHAPE", "INCORRECT_DTYPE", "RUNTIME_ERROR", "COMPILE_ERROR", "TIMEOUT"]
        assert status in shared + ["INVALID_REFERENCE", "REWARD_HACK"] * is_sol
        assert correctness is None
    if status == "PASSED":
        assert set(performance) == {"latency_ms", "reference_latency_ms", "speedup_factor"}
    else:
        assert performance is None


def cli(*args, code=0):
    result = CliRunner().invoke(app, ["run", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def start(*args):
    """In its own process group, as a shell starts it."""
    command = [sys.executable, "-m", *map(str, args)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
    )


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def public_problems():
    if "TIRX_CUDA_TEST_DATA" not in os.environ:
        pytest.skip("TIRX_CUDA_TEST_DATA does not name the folder with the public definitions")
    return Path(os.environ["TIRX_CUDA_TEST_DATA"], "definitions")
