"""Writing files: atomically, and never over a file that the user would miss."""

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from tirx_cuda.errors import FileError

UNFINISHED = ".tmp"

_END_BYTES = 1 << 16
_PRIVATE, _GROUP = 0o600, 0o070


class Kind(NamedTuple):
    """A kind of output file, and how to recognise one, even if it is cut short or damaged inside."""

    name: str  # such as "an artifact"
    signature: bytes  # a regular expression for the file's first 64 KiB, followed by its last


@contextlib.contextmanager
def writing(path: Path, kind: Kind) -> Iterator[IO[bytes]]:
    """An output that the user named. On any failure the old file stays, and an OSError is a `FileError`."""
    check_output(path, kind)
    with reporting(path), replacing(path) as file:
        yield file
        file.flush()
        with open(file.name, "rb") as written:  # by name, since a library may have replaced it
            os.fsync(written.fileno())  # some file systems find only now that they are full


def check_output(path: Path, kind: Kind) -> None:
    """Refuses a path unless it is new, or an empty file, or a file of this kind."""
    with reporting(path):
        if not path.exists():
            return
        if not path.is_file():
            raise OSError(errno.EEXIST, "it exists, and is not a regular file")
        with path.open("rb") as file:
            ends = file.read(_END_BYTES)
            file.seek(max(len(ends), path.stat().st_size - _END_BYTES))
            ends += file.read()
        if ends and not re.match(kind.signature, ends, re.DOTALL):
            reason = f"it exists, and is not {kind.name}; choose another name, or delete it first"
            raise OSError(errno.EEXIST, reason)
        if not os.access(path, os.W_OK):  # a rename would not ask
            raise OSError(errno.EACCES, "it is read-only")


@contextlib.contextmanager
def reporting(path: Path | str) -> Iterator[None]:
    """Turns a failure to write `path`, such as a full disk, into a `FileError`."""
    try:
        yield
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place and the permissions of `path` once the block ends well.

    Readers see all of it or none.
    """
    path = Path(os.path.realpath(path))  # write through a link, as `open` would
    if path.exists() and not path.is_file():  # a rename would destroy a device or a pipe
        raise OSError(errno.EEXIST, "it exists, and is not a regular file", str(path))
    temporary = path.with_name(f".{secrets.token_hex(8)}{UNFINISHED}")
    try:
        # mkstemp would ignore the umask, and so hide a new file from other users.
        temporary.touch(_PRIVATE if path.exists() else 0o666, exist_ok=False)
        mode = temporary.stat().st_mode
        with temporary.open("wb") as file:
            yield file
        temporary.chmod(mode)  # a library that is given its name may have made it anew
        with contextlib.suppress(FileNotFoundError):
            _copy_permissions(path, temporary)
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    for owner in (status.st_uid, -1):  # only root may give a file away
        with contextlib.suppress(OSError):
            os.chown(new, owner, status.st_gid)
            break
    shutil.copystat(old, new)  # with its access control list
    os.utime(new)
    if new.stat().st_gid != status.st_gid:  # what its group could do is not for another group
        new.chmod(status.st_mode & ~_GROUP)
