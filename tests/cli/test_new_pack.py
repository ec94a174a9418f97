"""`tirx-cuda ops --new-pack`."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tests.support import ROOT
from tirx_cuda.cli.application import app


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new_pack(*args):
    return CliRunner().invoke(app, ["ops", "--new-pack", *args])


@pytest.mark.slow
def test_a_new_pack_installs_and_passes_its_own_tests(tmp_path):
    def python(*args):
        environment = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}{os.pathsep}{ROOT}"}
        done = subprocess.run([sys.executable, *args], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    assert "pip install -e ./My-ops" in new_pack("My-ops").stdout
    python("-m", "pip", "install", "--no-index", "--no-build-isolation", "--target", "site", "./My-ops")
    Path("My-ops/src").rename("My-ops/elsewhere")  # so that only the installed copy can pass
    Path("My-ops/tests/conftest.py").write_text(
        "from tvm.script import tirx as T\nT.cuda.my_ops.high_product"
    )
    assert "2 passed" in python("-m", "pytest", "My-ops")


def test_the_projects_prefix_is_left_out_of_the_group():
    pack = json.loads(new_pack("tirx-cuda-quant", "--json").stdout)
    assert pack["module"] == "tirx_cuda_quant"
    assert '"cuda.quant.high_product"' in Path(pack["files"][1]).read_text()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, "start with a letter") for name in ("", "4bit", "a b", "../up", "a.b", "ops-", "é")),
        ("tirx-cuda-4bit", "start with a letter"),
        ("class", "is a keyword"),
        ("json", "there is a module called json"),
        ("apache-tvm", "would replace the distribution"),
        ("tc", "T.cuda.tc is taken"),
        ("warp_sum", "T.cuda.warp_sum is taken"),
        ("x" * 300, "cannot write"),
    ],
)
def test_a_bad_name_writes_nothing(name, message):
    result = new_pack(name)
    assert (result.exit_code, os.listdir()) == (2, [])
    assert message in result.stderr


def test_other_options_are_refused():
    assert (new_pack("our_pack", "--check").exit_code, os.listdir()) == (2, [])


def test_a_users_files_are_kept():
    Path("folder").mkdir()
    for path in map(Path, ("folder/pyproject.toml", "file")):
        path.write_text("our_pack")
        result = new_pack(path.parts[0])
        assert (result.exit_code, path.read_text()) == (2, "our_pack")
        assert "exists already" in result.stderr


def test_a_full_disk_leaves_no_half_of_a_pack(monkeypatch):
    def write_text(path, text):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", write_text)
    assert "cannot write our_pack: No space left" in new_pack("our_pack").stderr
    assert os.listdir() == []
