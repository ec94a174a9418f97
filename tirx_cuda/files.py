"""Atomic writes."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import IO

UNFINISHED = ".tmp"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once the block ends well. Readers see all of it or none."""
    path = Path(os.path.realpath(path))  # write through a link, as `open` would
    if path.exists() and not path.is_file():  # a rename would destroy a device or a pipe
        raise OSError(errno.EEXIST, "it exists, and is not a regular file", str(path))
    temporary = path.with_name(f".{secrets.token_hex(8)}{UNFINISHED}")
    try:
        with temporary.open("xb") as file:  # mkstemp would ignore the umask, and so hide it from other users
            yield file
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
