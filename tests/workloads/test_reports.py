import dataclasses
import json
import re

import pytest

import tirx_cuda as tc
from tests.workloads.support import case_of
from tirx_cuda.cli.run_report import Report
from tirx_cuda.workloads import plot
from tirx_cuda.workloads.job import Job, Options
from tirx_cuda.workloads.score import Baseline
from tirx_cuda.workloads.trace import Correctness, Performance, Status

NAME = "_[red]$x^{$ <b>\x1b[2J"
FACTS = {
    "launches": 1,
    "bytes": 4096,
    "flops": 512,
    "bound_us": 2.0,
    "bound_gpu": "H100 SXM",
    "arch": "sm_90a",
}


def passed(job, microseconds=0, hardware=None):
    """A made-up record."""
    times = Performance(latency_ms=microseconds / 1e3, speedup_factor=1.5 if microseconds else 0)
    return job.record(Status.PASSED, "", Correctness(max_absolute_error=0.25, extra=FACTS), times, hardware)


def table_row(capsys, job, trace, baseline=None):
    with Report(None) as report:
        report.expect([job])
        report.add(job, trace)
    report.table(baseline)
    printed = capsys.readouterr()
    assert "\x1b" not in printed.out + printed.err
    return re.split(r"\s\s+", next(line for line in printed.out.splitlines() if "PASSED" in line).strip())


def test_names_stay_text_and_the_emulator_has_no_time(tmp_path, capsys):
    job = Job(case_of(tmp_path, name=NAME), Options("emulator"))
    row = ["_[red]$x^{$ <b>\\x1b[2J", "n=8", "PASSED", "tirx-cuda", "0.25", "1", "4,096", "2.00"]
    assert table_row(capsys, job, passed(job)) == row


def test_the_score_needs_a_gpu_time_and_a_baseline_from_the_same_gpu(tmp_path, capsys):
    job = Job(case_of(tmp_path), Options("cuda", gpus=("NVIDIA H100",)))
    earlier = [passed(job, 10, "NVIDIA_H100"), passed(job, 50), passed(job, 3, "NVIDIA B200")]
    (path := tmp_path / "baseline.jsonl").write_text("\n".join(t.model_dump_json() for t in earlier))
    assert table_row(capsys, job, passed(job, 26), Baseline(path))[-3:] == ["26.0", "1.50", "0.25"]
    assert Baseline(path).score(passed(job, 26, "NVIDIA A100")) is None
    assert Baseline(path).score(passed(job, 1)) is None  # which disproves the bound
    on_cpu = passed(dataclasses.replace(job, options=Options("cpu")), 26)
    path.write_text(on_cpu.model_dump_json())
    with pytest.raises(tc.FileError, match="no record has a GPU time"):
        Baseline(path)


@pytest.mark.parametrize(("hardware", "is_same"), [("NVIDIA\xa0H100 ", True), ("NVIDIA H200", False)])
def test_a_missing_score_is_explained(tmp_path, capsys, hardware, is_same):
    job = Job(case_of(tmp_path), Options("cuda", gpus=("NVIDIA H100",)))
    (path := tmp_path / "baseline.jsonl").write_text(passed(job, 10, hardware).line())
    with Report(None) as report:
        report.expect([job])
        report.add(job, passed(job, 10))
    report.table(Baseline(path))
    printed = capsys.readouterr().out
    assert ("0.50" in printed, "1 without a score" in printed) == (is_same, not is_same)


def test_a_baseline_may_hold_traces_that_were_never_run_but_no_impossible_time(tmp_path):
    job = Job(case_of(tmp_path), Options("cuda", gpus=("NVIDIA H100",)))
    timed = json.loads(passed(job, 10).line())
    (path := tmp_path / "baseline.json").write_text(json.dumps([timed | {"evaluation": None}, timed]))
    assert Baseline(path).score(passed(job, 10)) == 0.5
    for time in (-1, "NaN"):
        timed["evaluation"]["performance"]["latency_ms"] = time
        path.write_text(json.dumps(timed))
        with pytest.raises(tc.FileError, match=r"performance\.latency_ms"):
            Baseline(path)


def test_the_plot(tmp_path, monkeypatch):
    figure = pytest.importorskip("matplotlib.figure").Figure
    drawn, savefig = [], figure.savefig
    monkeypatch.setattr(figure, "savefig", lambda *a, **k: (drawn.append(a[0]), savefig(*a, **k)))
    timed = Job(case_of(tmp_path), Options("cuda", gpus=("NVIDIA H100",)))
    emulated = Job(case_of(tmp_path, name=NAME), Options("emulator"))
    plot.save([passed(timed, 8), passed(emulated), emulated.record(Status.TIMEOUT)], tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    roof, *marks = drawn[0].axes[0].lines
    assert max(roof.get_ydata()) == 989
    points = [(*mark.get_xydata()[0], mark.get_fillstyle()) for mark in marks]
    assert points == [(0.125, 64e-6, "full"), (0.125, 256e-6, "none")]
    labels = [text.get_text() for text in drawn[0].legends[0].get_texts()]
    assert labels == ["H100 SXM", "double", "_[red]$x^{$ <b>\\x1b[2J"]
    plot.save([emulated.record(Status.TIMEOUT)], tmp_path / "empty.svg")
    assert (tmp_path / "empty.svg").exists()
