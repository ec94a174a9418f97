"""A new pack of intrinsics: a distribution with one intrinsic, its reference and its tests."""

import importlib.metadata
import importlib.util
import keyword
import re
import shutil
from pathlib import Path
from string import Template
from typing import Any

from tirx_cuda import files
from tirx_cuda.errors import FileError, RegistrationError
from tirx_cuda.registry import namespaces
from tirx_cuda.registry.packs import GROUP

_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*(?:[-_][A-Za-z0-9]+)*")

_PROJECT = """\
[build-system]
requires = ["setuptools>=64"]
build-backend = "setuptools.build_meta"

[project]
name = "$name"
version = "0.1.0"
description = "GPU intrinsics for TVM, as T.cuda.$group.*"
requires-python = ">=3.11"
# tirx-cuda is installed from its repository, so it is not listed: pip would look for it on PyPI.

# `import tvm` imports this module, which registers its intrinsics.
[project.entry-points."$entry_points"]
$group = "$module"

[tool.pytest.ini_options]
pythonpath = ["src"]
"""

_MODULE = '''\
"""Intrinsics as `T.cuda.$group.*`. Once this is installed, kernels use them without importing it."""

import numpy as np
import tirx_cuda as tc


@tc.register_codegen("cuda.$group.high_product")
def high_product(a: tc.u32, b: tc.u32) -> tc.u32:
    """The upper 32 bits of a * b."""
    return tc.asm("mul.hi.u32 $$out, $$a, $$b;")


@high_product.reference
def _(a, b):
    return a.astype(np.uint64) * b >> 32
'''

_TESTS = """\
import pytest
import tirx_cuda as tc
import torch
from tvm.script import tirx as T

import $module  # noqa: F401

NAMES = [name for name in tc.CODEGEN_REGISTRY if name.startswith("tirx.cuda.$group.")]


@pytest.mark.parametrize("name", NAMES)
def test_it_agrees_with_its_reference_on_every_architecture(name):
    assert tc.check_intrinsic(name)


def test_a_kernel_calls_it():
    @T.prim_func
    def halve(A: T.Buffer((32,), "uint32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        A[t] = T.cuda.$group.high_product(A[t], 2**31)

    a = torch.arange(32, dtype=torch.int32)
    tc.build(halve)(a.view(torch.uint32))  # CPU tensors run in the emulator
    assert a.tolist() == [i // 2 for i in range(32)]
"""

_FILES = {"pyproject.toml": _PROJECT, "src/$module/__init__.py": _MODULE, "tests/test_$module.py": _TESTS}


def create(name: str) -> dict[str, Any]:
    """Writes the folder `name` in the working directory. On a failure, none of it is left."""
    module = name.lower().replace("-", "_")
    group = module.removeprefix("tirx_cuda_")
    folder = Path(name)
    if not _NAME.fullmatch(name) or not group[0].isalpha():
        raise RegistrationError(
            f"{name!r} cannot name a pack; start with a letter, and join letters and digits "
            "with - or _, as in my-ops. Its folder is made in the working directory."
        )
    with files.reporting(folder):
        if folder.exists() or folder.is_symlink():
            raise FileError(f"{name} exists already; choose another name, or another working directory")
    if conflict := _conflict(name, module, group):
        raise RegistrationError(f"{name!r} cannot name a pack, since {conflict}; choose another name")

    words = {"name": name, "module": module, "group": group, "entry_points": GROUP}
    texts = {folder / Template(path).substitute(words): text for path, text in _FILES.items()}
    with files.reporting(folder):
        folder.mkdir()
        try:
            for path, text in texts.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(Template(text).substitute(words))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
    return {"folder": f"./{name}", "module": module, "files": [str(path) for path in texts]}


def _conflict(name: str, module: str, group: str) -> str | None:
    if keyword.iskeyword(group):
        return f"{group} is a keyword of Python"
    if importlib.util.find_spec(module):
        return f"there is a module called {module}"
    if any(importlib.metadata.distributions(name=name)):
        return "installing it would replace the distribution of that name"
    if namespaces.find(f"tirx.cuda.{group}") is not None:
        return f"T.cuda.{group} is taken"
    return None
