"""The examples, and the Python and the commands in the README and the docs, run as written."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S))


PROGRAMS = {path.name: path.read_text() for path in sorted((ROOT / "python" / "examples").glob("*.py"))}
del PROGRAMS["llama.py"]  # see test_llama.py
PROGRAMS |= {page.name: code for page in PAGES if (code := blocks(page, "python"))}
COMMANDS = [  # the one that needs a cluster has a test of its own
    line
    for page in PAGES
    for line in blocks(page, "sh").splitlines()
    if line.startswith("tirx-cuda ") and "--scheduler" not in line
]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "README.md")) for name in PROGRAMS]
)
def test_it_runs(tmp_path, monkeypatch, name):
    assert "assert" in PROGRAMS[name]
    monkeypatch.chdir(tmp_path)
    run_python(tmp_path, PROGRAMS[name])


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_runs(tmp_path, command):
    (tmp_path / "python").symlink_to(ROOT / "python")
    words = [sys.executable, "-m", "tirx_cuda", *shlex.split(command, comments=True)[1:]]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout


def test_every_page_is_listed_and_every_link_leads_somewhere():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
