"""`tirx-cuda emulate`, in child processes, since it takes over the one that it runs in."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.test_commands import run
from tests.emulation import support

PROGRAM = """import sys
import numpy as np
import torch
import tvm
from neighbour import racy

print(__name__, sys.argv[1:], tvm.cuda().compute_version, torch.ones(1).cuda().device)
x = tvm.runtime.tensor(np.arange(64, dtype="float32"), tvm.cuda())
tvm.compile(racy, target="cuda", tir_pipeline="tirx")(x)
sys.exit(7)
"""
SUITE = """import torch
import tvm

assert torch.cuda.is_available()

def test_the_gpu():
    assert (tvm.cuda().compute_version, torch.ones(1, device="cuda").is_cuda) == ("8.6", True)
"""


def emulate(folder, *args):
    command = [sys.executable, "-m", "tirx_cuda", "emulate", *map(str, args)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)


@pytest.fixture
def script(tmp_path):
    (folder := tmp_path / "scripts").mkdir()
    (folder / "neighbour.py").write_text(Path(support.__file__).read_text())
    (folder / "program.py").write_text(PROGRAM)
    return folder / "program.py"


@pytest.mark.slow
def test_arguments_and_the_exit_status_pass_through(tmp_path, script):
    done = emulate(tmp_path, "--arch", "sm_80", "--no-checks", script, "--arch", "theirs", "-m", "--help")
    assert done.stdout == "__main__ ['--arch', 'theirs', '-m', '--help'] 8.0 cuda:0\n", done.stderr
    assert done.returncode == 7


@pytest.mark.slow
def test_a_fault_shows_none_of_our_frames(script):
    done = emulate(script.parent, "-m", "program")
    files = re.findall(r'File ".*/(.*)", line', done.stderr)
    assert files == ["program.py", "executable.py"], done.stderr  # the second is TVM's
    assert f"neighbour.py:{support.line_of('the race')}: A[t] = tile[63 - t]" in done.stderr
    assert done.returncode == 1


@pytest.mark.slow
def test_pytest_and_its_workers(tmp_path):
    (tmp_path / "test_it.py").write_text(SUITE)
    warning = "error::pytest.PytestAssertRewriteWarning"
    done = emulate(tmp_path, "--arch", "sm_86", "-m", "pytest", "-n", 1, "-W", warning)
    assert "1 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.py"], "missing.py: no such file"),
        (["-m", "missing"], "there is no module called missing"),
        (["--arch", "h100", __file__], "unknown architecture"),
    ],
)
def test_bad_input(monkeypatch, args, message):
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert message in run("emulate", *args, code=2)
