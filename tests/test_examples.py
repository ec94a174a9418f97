"""The examples, and the Python in the README and the docs, run as written."""

import re

import pytest

from tests.support import ROOT, run_python


def python_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))


EXAMPLES = {path.name: path.read_text() for path in sorted((ROOT / "python" / "examples").glob("*.py"))}
del EXAMPLES["llama.py"]  # see test_llama.py
PAGES = {
    page.name: python_in(page)
    for page in [
        ROOT / "README.md",
        *(ROOT / "docs" / f"{name}.md" for name in ("intrinsics", "building", "selection", "kernels")),
    ]
}


@pytest.mark.parametrize("name", EXAMPLES | PAGES)
def test_it_runs(tmp_path, name):
    code = (EXAMPLES | PAGES)[name]
    assert "assert" in code
    run_python(tmp_path, code)


def test_every_page_is_listed_and_every_link_leads_somewhere():
    pages = sorted((ROOT / "docs").glob("*.md"))
    assert all(f"(docs/{page.name})" in (ROOT / "README.md").read_text() for page in pages)
    for page in [ROOT / "README.md", *pages]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
