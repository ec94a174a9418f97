"""Loads a user's Python file. That runs it, as `import` would."""

import contextlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tirx_cuda.errors import Error


class UserFileError(Error):
    """A file named on the command line is missing, fails to run, or lacks what was asked for."""


def split_target(target: str) -> tuple[Path, str]:
    """`FILE` or `FILE:NAME`, as the file and the name, which may be empty."""
    file, _, name = target.rpartition(":")
    return (Path(file), name) if file and name.isidentifier() else (Path(target), "")


def load(path: Path) -> dict[str, Any]:
    """The file's globals. Its `__main__` block does not run, and what it prints goes to standard error."""
    if not path.is_file():
        raise UserFileError(f"{path}: no such file")
    sys.path.insert(0, str(path.resolve().parent))
    with running(path):
        return runpy.run_path(str(path), run_name=f"tirx_cuda_user_{path.stem}")


@contextlib.contextmanager
def running(path: Path) -> Iterator[None]:
    """For calls into the file: its errors become ours, with its line."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except Error:
        raise
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        where = f"{path}:{lines[-1]}" if lines else path
        raise UserFileError(f"{where}: {type(error).__name__}: {error}") from error
