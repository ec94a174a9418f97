"""Loads a user's Python file. That runs it, as `import` would."""

import contextlib
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tirx_cuda.errors import Error


class UserFileError(Error):
    """A file named on the command line is missing, fails to run, or lacks what was asked for."""


class UserFile:
    """The globals of a file that has been run, as the commands' options name them."""

    def __init__(self, path: Path) -> None:
        self.path, self.names = path, load(path)

    def function(self, name: str) -> Callable[..., Any]:
        found: object = self.names.get(name)
        if not callable(found):
            raise UserFileError(f"{self.path} has no function called {name}")
        return found

    def arguments(self, maker: str) -> tuple[list[Any], dict[str, Any]]:
        """From the function that `--inputs` names. It returns one argument, a sequence, or keywords."""
        with running(self.path):
            made = self.function(maker)()
        if isinstance(made, Mapping):
            return [], dict(made)
        return list(made) if isinstance(made, tuple | list) else [made], {}

    def positional_arguments(self, maker: str) -> list[Any]:
        args, keywords = self.arguments(maker)
        if keywords:
            raise UserFileError(f"{self.path}: {maker} must return the arguments in order, not in a dict")
        return args


def split_target(target: str) -> tuple[Path, str]:
    """`FILE` or `FILE:NAME`, as the file and the name, which may be empty."""
    named = re.fullmatch(r"(.+?):((?!\d)\w+(?:::\w+)*(?:<.*>)?)", target)  # in C++, perhaps a::b<c>
    return (Path(named[1]), named[2]) if named else (Path(target), "")


def load(path: Path) -> dict[str, Any]:
    """The file's globals. Its `__main__` block does not run, and what it prints goes to standard error."""
    if not path.is_file():
        raise UserFileError(f"{path}: no such file")
    sys.path.insert(0, str(path.resolve().parent))
    with running(path):
        return runpy.run_path(str(path), run_name=f"tirx_cuda_user_{path.stem}")


@contextlib.contextmanager
def running(path: Path) -> Iterator[None]:
    """A block that calls into a user's file: its errors become ours, with its line."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except Error:
        raise
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        where = f"{path}:{lines[-1]}" if lines else path
        raise UserFileError(f"{where}: {type(error).__name__}: {error}") from error
