"""A record is reused only for the very code and data that made it."""

import contextlib
import json
import os

import pytest
import torch
from safetensors.torch import save_file

from tests.support import STORED
from tests.workloads.support import DOUBLE, case_of, cli, evaluate, workload, write_problem, write_solution
from tirx_cuda.workloads import files, machine, reads
from tirx_cuda.workloads.job import Job, Options
from tirx_cuda.workloads.journal import Journal
from tirx_cuda.workloads.solution import load_solution
from tirx_cuda.workloads.trace import Trace

READER = """
import importlib, os, pathlib, safetensors.torch, tirx_cuda as tc

HERE = pathlib.Path(__file__).parent

@tc.register_codegen("cuda.scaled", pure=True)
def scaled(x: tc.f32) -> tc.f32:
    return tc.cpp("return x * K;", includes=str(HERE / "outer.cuh"))

def run(x):
    with open(HERE / "calls.log", "a+") as log:
        log.write("called")
    one = float((HERE.parent / "one.txt").read_text()) * importlib.import_module("late").ONE
    one *= safetensors.torch.load_file(HERE / "w.safetensors")["w"] * float(os.getenv("MY_ONE", 1))
    try:
        one *= float((HERE / "optional.txt").read_text())
    except FileNotFoundError:
        pass
    return scaled(x) * one
"""


def job_of(folder, solution):
    options = Options("emulator", draws=1, solution=load_solution(solution), solution_file=solution)
    return Job(case_of(folder), options)


def test_traces_of_version_1_open_whole_and_can_be_added_to(tmp_path):
    text = (STORED / "traces_1.jsonl").read_text()
    (path := tmp_path / "traces.jsonl").write_text(text)
    traces = [entry.parse(Trace) for entry in files.read(path)]
    assert [json.loads(trace.line()) for trace in traces] == list(map(json.loads, text.splitlines()))
    with contextlib.closing(Journal(path)) as journal:
        journal.append(traces[0])
    assert path.read_text() == f"{text}{traces[0].line()}\n"


@pytest.mark.slow
def test_an_edit_to_anything_that_a_job_read_makes_it_run_again(tmp_path, monkeypatch):
    (here := tmp_path / "mine" / "inner").mkdir(parents=True)
    texts = {
        "outer.cuh": '#include "inner/k"',
        "inner/k": "#define K 2",
        "../one.txt": "1",
        "late.py": "ONE = 1",
    }
    for name, text in texts.items():
        (here.parent / name).write_text(text)
    save_file({"w": torch.ones(1)}, here.parent / "w.safetensors")
    job = job_of(tmp_path, write_solution(here.parent, READER))
    with contextlib.closing(machine.Machine(1)) as workers:
        trace = workers.run(job, print)
        shell = write_solution(tmp_path, "import subprocess\nsubprocess.run('true')\n" + DOUBLE)
        assert reads.UNSEEN in reads.of(workers.run(job_of(tmp_path, shell), print))
    assert trace.passed, trace.evaluation.log
    names = [*texts, "w.safetensors", "optional.txt"]
    assert set(reads.of(trace)) == {"$MY_ONE", *(f"./{name}" for name in names)}
    (output := tmp_path / "traces.jsonl").write_text(trace.line())

    def is_reused():
        with contextlib.closing(Journal(output)) as journal:
            return journal.find(job) is not None

    for path in (here.parent / name for name in names[:-1]):
        old, status = path.read_bytes(), path.stat()
        path.write_bytes(old[:-1] + b"3")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert not is_reused()
        path.write_bytes(old)
        assert is_reused()
    with monkeypatch.context() as changed:
        changed.setenv("MY_ONE", "3")
        assert not is_reused()
    (here.parent / "optional.txt").write_text("3")
    assert not is_reused()


def test_a_job_runs_the_text_that_its_key_is_of(tmp_path, monkeypatch):
    path = write_solution(tmp_path, "import helper\ndef run(x): return helper.K * x")
    helper = "import inspect\ndef k(): return 2\nK = k() * ('return 2' in inspect.getsource(k))"
    (tmp_path / "helper.py").write_text(helper)
    snapshot = load_solution(path)
    monkeypatch.setattr("tests.workloads.support.load_solution", lambda _: snapshot)
    path.write_text("def run(x): return x")
    (tmp_path / "helper.py").write_text("K = 3")
    assert evaluate(tmp_path, case_of(tmp_path), path).passed


@pytest.mark.slow
def test_a_file_that_changes_during_a_sweep_fails_it_and_reused_rows_say_so(tmp_path):
    (tmp_path / "k").write_text("2\n")
    source = f"""
        import os
        def run(x):
            k = int(open("{tmp_path}/k").read())
            os.truncate("{tmp_path}/k", 1)
            return k * x
    """
    args = [
        write_problem(tmp_path, [workload(1), workload(2)]),
        "--solution",
        write_solution(tmp_path, source),
    ]
    args += ["--device", "emulator", "-o", tmp_path / "traces.jsonl"]
    assert "./k changed during the sweep" in cli(*args, code=2).stderr
    rows = [line for line in cli(*args).stdout.splitlines() if "PASSED" in line]
    assert ["(reused)" in row for row in rows] == [False, True]


# As the first release wrote it.
OLD = {
    "definition": "double",
    "workload": {"uuid": "w8", "axes": {"n": 8}, "inputs": {"x": {"type": "random"}}},
    "solution": "mine",
    "evaluation": {
        "status": "PASSED",
        "environment": {
            "hardware": "tirx-cuda emulator",
            "libs": {
                "tirx-cuda": "0.1.0",
                "apache-tvm": "0.27.0.post1",
                "torch": "2.13.0+cpu",
                "tirx-cuda.format": "1",
                "tirx-cuda.job": "1f4316a9e73853b35827d91d03337e4b",
            },
        },
        "timestamp": "2026-12-29T23:29:58+00:00",
        "log": "",
        "correctness": {
            "max_absolute_error": 0.0,
            "max_relative_error": 0.0,
            "has_nan": False,
            "has_inf": False,
            "extra": {
                "dialect": "SOL-ExecBench",
                "launches": 0,
                "draws": 10,
                "bytes": 64,
                "flops": 8,
                "bound_us": 1.9104477611940298e-05,
                "bound_gpu": "H100 SXM",
                "arch": "sm_90a",
            },
        },
        "performance": {"latency_ms": 0.0, "reference_latency_ms": 0.0, "speedup_factor": 0.0},
    },
}


def test_a_trace_of_the_first_release_opens_whole_and_is_not_reused(tmp_path):
    (output := tmp_path / "traces.jsonl").write_text(json.dumps(OLD) + "\n")
    job = job_of(tmp_path, write_solution(tmp_path, DOUBLE))
    with contextlib.closing(Journal(output)) as journal:
        assert journal.find(job) is None
        [[record]] = journal._finished.values()
    assert json.loads(record.line()) == OLD == json.loads(output.read_text())
