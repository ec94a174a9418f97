"""A solution: someone's implementation of a problem, from a solution record or a Python file."""

import ast
import importlib.util
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from tirx_cuda.errors import FileError
from tirx_cuda.workloads import files
from tirx_cuda.workloads.definition import parse_python
from tirx_cuda.workloads.models import FieldError, Model, Name


class Source(Model):
    path: Name
    content: str

    @field_validator("path")
    @classmethod
    def _stays_inside(cls, text: str) -> str:
        path = PurePosixPath(text.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in text:
            raise FieldError(f"{text!r} must be a relative path with no `..`")
        return str(path)


class Spec(Model):
    entry_point: str
    destination_passing_style: bool | None = True  # None: tell from the function's parameters
    language: str | None = None
    languages: list[str] | None = None
    target_hardware: list[str] | None = None
    dependencies: list[str] | None = None
    binding: str | None = None
    compile_options: dict[str, Any] | None = None

    @property
    def file(self) -> str:
        return str(PurePosixPath(self.entry_point.partition("::")[0].replace("\\", "/")))

    @property
    def function(self) -> str:
        return self.entry_point.partition("::")[2]


class Solution(Model):
    name: Name
    definition: Name | None  # None: a Python file, which may solve any
    spec: Spec
    sources: list[Source] = Field(min_length=1)
    author: str | None = None
    description: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        paths = [source.path for source in self.sources]
        if len(set(paths)) < len(paths):
            raise FieldError("two have the same path", "sources")
        if self.spec.file not in paths or not self.spec.function.isidentifier():
            raise FieldError("expected FILE::FUNCTION, with a file from `sources`", "spec", "entry_point")
        return self


def load_solution(path: Path) -> Solution:
    """Reads a record, or makes one of a Python file and the files beside it that it imports. Runs nothing."""
    if path.suffix.lower() == ".py":
        found: dict[Path, str] = {}
        _gather(path, path.parent, found)
        names = {file: str(file.relative_to(path.parent).with_suffix(".py")) for file in found}
        return Solution(
            name=path.stem,
            definition=None,
            spec=Spec(entry_point=f"{names[path]}::run", destination_passing_style=None),
            sources=[Source(path=name, content=found[file]) for file, name in names.items()],
        )
    entry = files.read_one(path)
    solution = entry.parse(Solution)
    if not solution.spec.file.endswith(".py"):
        message = "only Python solutions can be run; call this one from a Python file that defines `run`"
        raise entry.locate(FieldError(message, "spec", "entry_point"))
    return solution


def _gather(path: Path, folder: Path, found: dict[Path, str]) -> None:
    try:
        found[path] = importlib.util.decode_source(data := files.read_bytes(path))
        tree = parse_python(data)
    except (SyntaxError, UnicodeDecodeError):
        raise FileError(f"{path}: not text that Python reads; save it as UTF-8") from None
    except FieldError:  # running it will say what is wrong, in a record
        return
    for name in _imports(tree):
        for module in [*folder.glob(f"{name}.py"), *sorted(folder.glob(f"{name}/**/*.py"))]:
            if module not in found:
                _gather(module, folder, found)


def _imports(tree: ast.Module) -> Iterator[str]:
    """The paths, less `.py`, of the modules that it may import."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]
