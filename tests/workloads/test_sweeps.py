"""The command, with real worker processes."""

import contextlib
import dataclasses
import json
import os
import signal
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tirx_cuda as tc
from tests.support import run_python
from tests.workloads.support import (
    DOUBLE,
    case_of,
    check_fields,
    cli,
    is_gone,
    records,
    start,
    wait_until,
    workload,
    write_problem,
    write_solution,
)
from tirx_cuda.workloads import machine, worker
from tirx_cuda.workloads.job import Job, Options
from tirx_cuda.workloads.journal import Journal
from tirx_cuda.workloads.solution import load_solution
from tirx_cuda.workloads.trace import Correctness, Status


def statuses(found):
    for record in found:
        check_fields(record)
    return sorted((record["workload"]["uuid"], record["evaluation"]["status"]) for record in found)


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_one_record(tmp_path):
    write_problem(tmp_path / "good", [workload(n) for n in range(1, 6)])
    (bad := write_problem(tmp_path / "bad")).write_text("{")
    source = """
        import os, time

        def run(x):
            os.write(1, b"noise\\n")
            if len(x) == 1:
                torch.Tensor.__rmul__ = None  # later jobs must not see this
                os._exit(3)
            if len(x) == 2:
                os.kill(os.getpid(), 9)
            if len(x) == 4:
                time.sleep(600)
            return 2 * x
    """
    output = tmp_path / "traces.jsonl"
    options = ["--solution", write_solution(tmp_path, source), "--timeout", 4, "--device", "emulator"]
    result = cli(tmp_path, *options, "-o", output, "--json", code=2)
    printed = [json.loads(line) for line in result.stdout.splitlines()]
    assert printed == records(output)
    expected = ["RUNTIME_ERROR", "RUNTIME_ERROR", "PASSED", "TIMEOUT", "PASSED"]
    assert statuses(printed) == [(f"w{n}", status) for n, status in enumerate(expected, 1)]
    assert printed[0]["evaluation"]["log"] == "its process ended with exit code 3\nnoise"
    assert f"error: {bad}:1: not valid JSON" in result.stderr

    table = cli(tmp_path / "good", *options, "-o", output, code=1).stdout
    assert records(output) == printed  # nothing ran again
    assert "2 of 5 passed in the emulator" in table
    assert "stopped after 4 s" in table
    assert "speed-up" not in table


def blocking_solution(folder):
    """Each call is noted as `started/N.PID`. From N = 3 on, it waits for the file `go`."""
    (folder / "started").mkdir()
    source = f"""
        import os, pathlib, time

        def run(x):
            pathlib.Path("{folder}/started", f"{{len(x)}}.{{os.getpid()}}").touch()
            while len(x) >= 3 and not os.path.exists("{folder}/go"):
                time.sleep(0.05)
            return 2 * x
    """
    return write_solution(folder, source)


def started(folder):
    return sorted(tuple(map(int, path.name.split("."))) for path in (folder / "started").iterdir())


@contextlib.contextmanager
def running(*args):
    stock = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    with start(*args) as process:
        signal.signal(signal.SIGINT, stock)
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
def test_ctrl_c_leaves_no_worker_and_loses_no_record(tmp_path):
    path, output = write_problem(tmp_path, [workload(n) for n in range(1, 6)]), tmp_path / "traces.jsonl"
    args = [path, "--solution", blocking_solution(tmp_path), "--device", "emulator", "-o", output]
    with running("tirx_cuda", "run", *args, "--jobs", 2) as sweep:
        wait_until(lambda: len(started(tmp_path)) == 4)
        workers = psutil.Process(sweep.pid).children(recursive=True)
        assert "another sweep is writing" in cli(*args, code=2).stderr
        os.killpg(sweep.pid, signal.SIGINT)
        table, errors = sweep.communicate(timeout=60)
    assert (sweep.returncode, len(workers)) == (130, 4)
    wait_until(lambda: all(is_gone(process.pid) for process in workers))
    assert "Traceback" not in errors
    assert "2 of 2 passed" in table
    assert statuses(records(output)) == [("w1", "PASSED"), ("w2", "PASSED")]

    (tmp_path / "go").touch()
    cli(*args)
    assert statuses(records(output)) == [(f"w{n}", "PASSED") for n in range(1, 6)]
    assert [n for n, _ in started(tmp_path)] == [1, 2, 3, 3, 4, 4, 5]


@pytest.mark.slow
def test_a_dask_worker_dies_and_no_record_is_lost_or_doubled(tmp_path):
    distributed = pytest.importorskip("distributed")
    path, output = write_problem(tmp_path, [workload(n) for n in range(1, 7)]), tmp_path / "traces.jsonl"
    scheduler = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(distributed.LocalCluster(n_workers=0, **scheduler)).scheduler_address
        options = ["--nthreads=1", "--no-nanny", "--no-dashboard", "--host=127.0.0.1"]
        options += ["--dashboard-address=127.0.0.1:0", f"--local-directory={tmp_path}"]
        workers = [stack.enter_context(running("dask", "worker", address, *options)) for _ in range(2)]
        args = [path, "--solution", blocking_solution(tmp_path), "--device", "emulator", "-o", output]
        sweep = stack.enter_context(running("tirx_cuda", "run", *args, "--scheduler", address))
        wait_until(lambda: sum(n >= 3 for n, _ in started(tmp_path)) == 2)  # both are in a job
        orphans = psutil.Process(workers[0].pid).children(recursive=True)
        workers[0].kill()
        wait_until(lambda: all(is_gone(orphan.pid) for orphan in orphans))
        (tmp_path / "go").touch()
        _, errors = sweep.communicate(timeout=240)
        assert sweep.returncode == 0, errors
        assert not psutil.Process(workers[1].pid).children()
    assert statuses(records(output)) == [(f"w{n}", "PASSED") for n in range(1, 7)]
    assert (len(orphans), len(started(tmp_path))) == (2, 7)  # one job ran twice


def test_a_gpu_has_one_job_at_a_time(tmp_path, monkeypatch):
    """Two machines, as of two Dask workers, share two stand-in GPUs."""
    gpus = tuple(machine.GPU(index, "stand-in", uuid.uuid4().hex) for index in range(2))
    busy, both = [threading.Lock() for _ in gpus], threading.Barrier(2)

    class Worker:
        is_alive = True

        def run(self, job, gpu, note):
            assert busy[gpu].acquire(blocking=False)
            both.wait(60)
            time.sleep(0.02)
            busy[gpu].release()
            return gpu

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(machine, "gpus", lambda: gpus)
    monkeypatch.setattr(machine, "Worker", lambda *_: Worker())
    job, machines = Job(case_of(tmp_path), Options("cuda")), [machine.Machine(4), machine.Machine(4)]
    with ThreadPoolExecutor(8) as threads:
        used = list(threads.map(lambda index: machines[index % 2].run(job, print), range(8)))
    assert sorted(used) == [0] * 4 + [1] * 4


def test_a_worker_that_timed_out_leaves_no_file_open(tmp_path, monkeypatch):
    monkeypatch.setattr(worker.forker, "__name__", "silent")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "silent.py").write_text(
        "import multiprocessing.connection as c, sys, time\n"
        "(pipe := c.Connection(int(sys.argv[1]))).send(None), time.sleep(600)"
    )
    job, here = Job(case_of(tmp_path), Options("cpu", time_limit=0.01)), machine.Machine(1)
    before = psutil.Process().num_fds()
    assert [here.run(job, print).evaluation.status for _ in range(3)] == ["TIMEOUT"] * 3
    assert psutil.Process().num_fds() <= before


def reopened(path, job):
    with contextlib.closing(Journal(path)) as journal:
        return journal.find(job)


def journal_with(path, *traces):
    with contextlib.closing(Journal(path)) as journal:
        for trace in traces:
            journal.append(trace)
    return path


def test_what_makes_a_job_run_again(tmp_path):
    def job(changes=None, **options):
        solution = load_solution(write_solution(tmp_path, "from helper import run"))
        return Job(
            case_of(tmp_path, **changes or {}), Options(**{"device": "cpu", "solution": solution} | options)
        )

    (tmp_path / "helper.py").write_text(DOUBLE)
    failed = journal_with(tmp_path / "a.jsonl", job().record(Status.RUNTIME_ERROR))
    timed_out = journal_with(tmp_path / "b.jsonl", job().record(Status.TIMEOUT))
    assert reopened(failed, job(time_limit=9))
    assert reopened(timed_out, job())
    assert not reopened(timed_out, job(time_limit=9))
    for options in ({"device": "emulator"}, {"arch": "sm_80"}, {"draws": 1}, {"solution": None}):
        assert not reopened(failed, job(**options))
    assert not reopened(failed, job({"reference": DOUBLE + "\n# edited"}))
    assert not reopened(failed, job({"workloads": [workload(tolerance={"max_atol": 1})]}))
    (tmp_path / "helper.py").write_text(DOUBLE.replace("2", "3"))
    assert not reopened(failed, job())


@pytest.mark.parametrize("kept", [1, 14, 200, -2, -1])
def test_a_record_cut_short_is_dropped_and_no_other(tmp_path, kept):
    first = Job(case_of(tmp_path), Options("cpu"))
    second = dataclasses.replace(first, options=Options("emulator"))
    path = journal_with(tmp_path / "traces.jsonl", first.record(Status.TIMEOUT))
    line = second.record(Status.TIMEOUT).model_dump_json() + "\n"
    path.write_text(path.read_text() + line[:kept])
    assert bool(reopened(path, second)) == (kept == -1)  # which lacks only its newline
    assert reopened(path, first)
    assert len(records(journal_with(path, first.record(Status.TIMEOUT)))) == 2 + (kept == -1)


def test_a_record_may_be_cut_at_any_byte(tmp_path):
    job = Job(case_of(tmp_path, name="größe"), Options("cpu"))
    found = Correctness(max_absolute_error=1.5e-7, has_nan=False, has_inf=True, extra={"a": -1})
    line = job.record(Status.INCORRECT_NUMERICAL, 'a "b"\n\U0001f600', found).line()
    for kept in range(1, len(line)):
        (path := tmp_path / "traces.jsonl").write_text(line[:kept])
        assert (reopened(path, job), path.read_text()) == (None, "")


@pytest.mark.parametrize("between", ["\r", "\r\n", ""])
def test_whole_records_are_kept_whatever_ends_their_lines(tmp_path, between):
    jobs = [Job(case_of(tmp_path), Options(device)) for device in ("cpu", "emulator")]
    data = "".join(job.record(Status.TIMEOUT).line() + between for job in jobs).encode()
    (path := tmp_path / "traces.jsonl").write_bytes(data)
    assert all(reopened(path, job) for job in jobs)
    assert path.read_bytes().startswith(data)


def test_a_file_that_is_not_ours_is_left_alone(tmp_path):
    line = Job(case_of(tmp_path), Options("cpu")).record(Status.TIMEOUT).model_dump_json()
    later = line.replace('format":"1"', 'format":"2"')
    others = [
        b"notes",
        f"[{line}]".encode(),
        line.encode("utf-16"),
        later.encode(),
        line.replace('"workload":', '"workload"').encode(),  # mistyped, and not cut short
        b'{"definition":"x"}\n{"def',
    ]
    for data in [*others, (tmp_path / "definition.json").read_bytes()]:
        (path := tmp_path / "output").write_bytes(data)
        with pytest.raises(tc.FileError, match="give -o a new file"):
            Journal(path)
        assert path.read_bytes() == data


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--axis", "n"], "NAME=N"),
        (["--axis", "n=-1"], "NAME=N"),
        (["--axis", "m=1"], "no such axis; the nearest are n"),
        (["--arch", "sm_1"], "unknown architecture"),
        (["--timeout", "nan"], "over 0"),
        (["--solution", "missing.py"], "missing.py: no such file"),
        (["--plot", "a.txt"], "must end in"),
        (["--scheduler", "nonsense://127.0.0.1:1"], "cannot reach a Dask scheduler"),
        (["-o", "."], "not a regular file"),
        (["missing"], "missing: no such file"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    paths = [] if args == ["missing"] else [write_problem(tmp_path)]
    assert message in cli(*paths, *args, code=2).stderr


def test_the_command_itself_imports_neither_torch_nor_tvm(tmp_path):
    code = """
        import sys
        import tirx_cuda.cli.run_report, tirx_cuda.workloads.sweep
        print({"torch", "tvm", "distributed", "matplotlib"} & set(sys.modules))
    """
    assert run_python(tmp_path, code) == "set()\n"
