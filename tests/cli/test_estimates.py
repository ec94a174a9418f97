"""`--gpu` on `inspect`, `bench` and `run`."""

import json
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

from tests.support import ROOT
from tirx_cuda.cli.application import app

KERNEL = """
import torch
import tirx_cuda as tc
from tvm.script import tirx as T

@T.prim_func
def transpose(A: T.Buffer((8192, 8192), "float32"), B: T.Buffer((8192, 8192), "float32")):
    T.device_entry()
    part, row = T.cta_id([32, 8192])
    t = T.thread_id([256])
    B[row, part * 256 + t] = A[part * 256 + t, row]  # <script>alert(1)</script>

def normalise(x):
    return tc.kernels.softmax(x * 2)

def rows():
    return torch.empty(4096, 4096, device="meta")
"""


def run(*args, code=0):
    result = CliRunner().invoke(app, list(map(str, args)))
    assert result.exit_code == code, result.output
    return result.stdout if code == 0 else result.stderr


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "mine.py").write_text(KERNEL)
    return path


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data


def test_inspect_annotates_the_source_and_writes_a_page(file):
    output = file.with_name("report.html")
    text = run("inspect", file, "--gpu", "B200", "-o", output)
    assert "transpose for sm_100a" in text
    assert "Estimate for B200, not a measurement" in text
    assert f"1. {file}:11: B[row, part * 256 + t]" in text
    assert any(
        row.split()[:1] == ["mine.py:11"] and f"{8192**2 * 9 // 8:,}" in row for row in text.splitlines()
    )
    page = Page(output.read_text())
    assert "<script>alert(1)</script>" in page.text
    assert "svg" in page.tags
    assert not page.tags & {"script", "src", "href"}
    estimate = json.loads(run("inspect", file, "--gpu", "B200", "-o", output, "--json"))["estimate"]
    assert (estimate["advice"][0]["line"], estimate["launches"][0]["blocks"]) == (11, 32 * 8192)


def test_bad_options_lose_nothing(file):
    assert "is not an estimate's page" in run("inspect", file, "--gpu", "H100", "-o", file, code=2)
    assert file.read_text() == KERNEL
    assert "needs --gpu" in run("inspect", file, "-o", "x.html", code=2)
    assert "H100 is sm_90a, not sm_80" in run("inspect", file, "--gpu", "H100", "--arch", "sm_80", code=2)
    assert "choose one of A100" in run("bench", "--gpu", "V100", code=2)


def test_bench_estimates_the_library_at_full_size_and_a_users_own(file):
    library, own = json.loads(run("bench", "silu_mul", f"{file}:transpose", "--gpu", "H200", "--json"))
    assert (library["passed"], library["estimate"]["shape"]) == (True, {"rows": 16384, "width": 4096})
    assert 3 * 16384 * 4096 * 2 / library["estimate"]["microseconds"] / 1e6 == pytest.approx(4.2, rel=0.1)
    assert own["estimate"]["low"] < own["estimate"]["microseconds"] < own["estimate"]["high"]
    text = run("bench", f"{file}:normalise", "--inputs", "rows", "--gpu", "H100")
    assert "estimate for H100" in text
    assert "are not measurements. They leave out what torch would run: mul." in text


@pytest.mark.slow
def test_run_keeps_an_estimate_out_of_a_traces_performance():
    problem = next(path for path in sorted((ROOT / "python/problems").iterdir()) if "norm" in path.name)
    options = "--gpu", "H100", "--max-workloads", 1, "--draws", 1, "--json"
    evaluation = json.loads(run("run", problem, *options))["evaluation"]
    assert evaluation["correctness"]["extra"]["estimate"]["microseconds"] > 1
    assert evaluation["performance"]["latency_ms"] in (0, "Infinity")
