"""Runs a solution's Python as it was when the sweep started, but in its own place, among its data."""

import importlib.machinery
import io
import linecache
import os
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tirx_cuda.workloads.solution import Solution
from tirx_cuda.workloads.watching import is_users


def run(solution: Solution, path: Path) -> dict[str, Any]:
    """The globals of the solution's main file, which is at `path`."""
    texts = {source.path: source.content for source in solution.sources}
    sys.path.insert(0, str(path.resolve().parent))
    sys.meta_path.insert(0, _Finder({os.path.realpath(path.parent / x): text for x, text in texts.items()}))
    module = types.ModuleType(f"tirx_cuda_user_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(_compiled(texts[solution.spec.file], str(path)), vars(module))
    return vars(module)


def _compiled(text: str, path: str) -> types.CodeType:
    """TVMScript, Triton and tracebacks read source through `linecache`, which keeps an entry with no date."""
    linecache.cache[path] = (len(text), None, io.StringIO(text + "\n").readlines(), path)
    return compile(text, path, "exec", dont_inherit=True)


class _Finder:
    """Python's own finder, but for how a module of the user's gets its code."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in sys.builtin_module_names:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if not (spec and spec.origin and isinstance(spec.loader, importlib.machinery.SourceFileLoader)):
            return None
        text = self._texts.get(os.path.realpath(spec.origin))
        if text is None and not is_users(spec.origin):
            return None
        spec.loader = _Loader(name, spec.origin, text)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    """Never uses cached bytecode, which misses an edit that keeps a file's size within the same second."""

    def __init__(self, name: str, path: str, text: str | None) -> None:
        super().__init__(name, path)
        self._text = text

    def get_code(self, name: str) -> types.CodeType:
        return _compiled(self.get_source(name) or "" if self._text is None else self._text, self.path)
