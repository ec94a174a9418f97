"""The examples run, and so does every code block of the README and the docs.

A page's `python` blocks are one program, and its `sh` blocks one session in a copy of the checkout. A `text`
block is part of what the code before it prints. A block of any other kind fails a test.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field

import pytest
import torch
from markdown_it import MarkdownIt

from scripts import gen_emulator_instructions, generate_library
from tests.support import ROOT, run_python
from tests.test_llama import SMOL

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GENERATED = {gen_emulator_instructions.PAGE: gen_emulator_instructions.render, **generate_library.FILES}
EXAMPLES = sorted({*(ROOT / "python" / "examples").glob("*.py")} - {ROOT / "python/examples/llama.py"})

# What a command that starts so is given besides, since as written it takes minutes or needs a GPU.
APPENDED = {
    "python -m scripts.gpu_check build": (
        "--only '^kernel softmax 8x4096 bfloat16' --python {}.{}".format(*sys.version_info)
    ),
    "python3 gpu-check.pyz": "" if torch.cuda.is_available() else "|| grep 'not run' report.json",
    "python python/examples/llama.py": "--tokens 2",
}
# What differs between machines or between releases of NVRTC, and so is not compared.
VARYING = r"(PASSED +\S+) +\S+|\S+\.(py|cu):\d+|(?<=PTX line )\d+|%\w+"


@dataclass
class Listing:
    code: str = ""
    printed: list[str] = field(default_factory=list)


def listings_of(text):
    """By language. Output with no code before it counts as a language, which nothing runs."""
    found, last = {}, None
    for token in MarkdownIt().parse(text):
        if token.type == "fence" and token.info == "text" and last:
            last.printed.append(token.content)
        elif token.type in ("fence", "code_block") or (
            token.type == "html_block" and "<pre" in token.content
        ):
            last = found.setdefault(token.info, Listing())
            last.code += token.content + "\n"
    return found


LISTINGS = {page: listings_of(page.read_text()) for page in PAGES if page not in GENERATED}


def each(language, quick=()):
    return [
        pytest.param(found[language], id=page.name, marks=[pytest.mark.slow] * (page.name not in quick))
        for page, found in LISTINGS.items()
        if language in found
    ]


def assert_printed(listing, output):
    def steady(text):
        return " ".join(re.sub(VARYING, r"\1", text).split())

    for block in listing.printed:
        assert steady(block) in steady(output), output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes(page):
    if page in GENERATED:
        assert listings_of(page.read_text()) == listings_of(GENERATED[page]())
        assert listings_of(page.read_text()).keys() <= {"text"}
    else:
        assert LISTINGS[page].keys() <= {"python", "sh"}, "no test runs this kind of block"


@pytest.mark.parametrize(
    "text",
    [
        "```\nx\n```",
        "~~~json\n1\n~~~",
        "a\n\n    x",
        "- a\n\n  ```c\n  x\n  ```",
        "```text\nx\n```",
        "<pre>x",
    ],
)
def test_every_form_of_block_is_seen(text):
    assert listings_of(text).keys() - {"python", "sh"}


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(tmp_path, monkeypatch, path):
    test_a_page_s_python_runs(tmp_path, monkeypatch, Listing(path.read_text()))


@pytest.mark.parametrize("listing", each("python", quick=["README.md"]))
def test_a_page_s_python_runs(tmp_path, monkeypatch, listing):
    assert "assert" in listing.code
    monkeypatch.chdir(tmp_path)
    assert_printed(listing, run_python(tmp_path, listing.code))


@pytest.fixture
def checkout(tmp_path):
    """A copy with one file of tests, whose `.venv` passes everything to ours and installs nothing."""
    for name in ("python", "scripts"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for folder in ("tests", ".venv/bin"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("pyproject.toml", "tests/test_arch.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    python = f'exec "{sys.executable}"'
    programs = dict.fromkeys(["python", "python3"], f'[ "$1 $2" = "-m pip" ] || {python}')
    for name, start in (
        programs | {"pip": f"{python} -m pip", "tirx-cuda": f"{python} -m tirx_cuda"}
    ).items():
        (path := tmp_path / ".venv/bin" / name).write_text(f'#!/bin/sh\n{start} "$@"\n')
        path.chmod(0o755)
    return tmp_path


@pytest.mark.parametrize("listing", each("sh"))
def test_a_page_s_commands_run(checkout, listing):
    site, output = str(checkout / "site"), ""
    environment = os.environ | {"PIP_TARGET": site, "PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1"}
    for name, first in {"PATH": str(checkout / ".venv/bin"), "PYTHONPATH": site}.items():
        environment[name] = os.pathsep.join(filter(None, [first, os.environ.get(name)]))
    with contextlib.ExitStack() as stack:
        environment |= provide_for(listing.code, stack)
        for line in listing.code.replace("\\\n", "").splitlines():
            command = re.sub(r"(^|\s)#.*", "", line)
            command += "".join(f" {more}" for start, more in APPENDED.items() if command.startswith(start))
            options = {"cwd": checkout, "env": environment, "capture_output": True, "text": True}
            done = subprocess.run(["bash", "-c", command], timeout=600, **options)
            assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
            assert done.stdout or not command.strip(), f"{command} printed nothing"
            output += done.stdout
    assert_printed(listing, output)


def provide_for(code, stack):
    """The variables that these commands read. Skips if this machine lacks what they need."""
    if "rehearse" in code and (torch.version.cuda or not shutil.which("cc")):
        pytest.skip("the stand-in driver needs a C compiler and a CPU build of torch")
    if "llama.py" in code:
        try:
            pytest.importorskip("transformers").AutoConfig.from_pretrained(SMOL)
        except OSError as error:
            pytest.skip(f"cannot download {SMOL}: {error}")
    if "$SCHEDULER" not in code:
        return {}
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    cluster = pytest.importorskip("distributed").LocalCluster(
        n_workers=1, threads_per_worker=1, processes=False, **loopback
    )
    return {"SCHEDULER": stack.enter_context(cluster).scheduler_address}


def test_every_page_is_listed_and_every_link_leads_somewhere():
    assert all(f"({page.relative_to(ROOT)})" in PAGES[0].read_text() for page in PAGES[1:])
    for page in PAGES:
        prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
            assert (page.parent / target).exists(), (page.name, target)
