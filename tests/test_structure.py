"""Each package's docstring has a map of its files."""

import ast
import re
from pathlib import Path

import pytest

import tirx_cuda

ROOT = Path(tirx_cuda.__file__).parent
PACKAGES = sorted(str(path.parent.relative_to(ROOT)) for path in ROOT.glob("*/**/__init__.py"))
FIRST_COLUMN = re.compile(r"^(?:\w+(?:\.py|/),?(?: |$))+", re.MULTILINE)


@pytest.mark.parametrize("name", PACKAGES)
def test_a_packages_docstring_maps_its_files(name):
    folder = ROOT / name
    paragraphs = ast.get_docstring(ast.parse((folder / "__init__.py").read_text())).split("\n\n")
    mapped = " ".join(" ".join(rows) for rows in map(FIRST_COLUMN.findall, paragraphs) if len(rows) > 1)
    modules = {path.name for path in folder.glob("[!_]*.py")}
    packages = {f"{path.parent.name}/" for path in folder.glob("*/__init__.py")}
    assert set(mapped.replace(",", " ").split()) == modules | packages
