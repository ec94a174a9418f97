"""The disk cache: one zip file for each key.

An entry is written under another name and then renamed, so other processes see all of it or none. Zip's
checksums make a damaged entry a miss. A folder that cannot be written costs a warning, not the build.
Past its size limit, the entries that were used longest ago are removed.
"""

import contextlib
import io
import math
import os
import time
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path

import platformdirs

from tirx_cuda.files import UNFINISHED, replacing
from tirx_cuda.tvm_compat.ffi import deferring_ctrl_c

FORMAT = 1
_DEFAULT_LIMIT_MIB = 512
_ABANDONED_SECONDS = 3600  # after which an unfinished file's writer must have been killed
_SLACK = 1 / 256  # of the limit, which a process may add before it lists a folder of thousands again

_untrimmed: dict[Path, float] = {}


def folder() -> Path:
    chosen = os.environ.get("TIRX_CUDA_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("tirx-cuda")


def limit() -> float:
    """The cache's largest size, in bytes."""
    text = os.environ.get("TIRX_CUDA_CACHE_MIB") or _DEFAULT_LIMIT_MIB
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**20
    warnings.warn(
        f"TIRX_CUDA_CACHE_MIB is {text!r}, which is no size; using {_DEFAULT_LIMIT_MIB}", stacklevel=1
    )
    return _DEFAULT_LIMIT_MIB * 2**20


def _path(key: str) -> Path:
    return folder() / f"v{FORMAT}" / f"{key}.zip"


def load(key: str) -> dict[str, bytes] | None:
    try:
        with zipfile.ZipFile(io.BytesIO(_path(key).read_bytes())) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
            if archive.comment != _label(key, parts):
                return None
    except Exception:  # zipfile meets damage with many kinds of error, and each is a miss
        return None
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(_path(key))
    return parts


def store(key: str, parts: Mapping[str, bytes]) -> None:
    packed = io.BytesIO()
    with deferring_ctrl_c(), zipfile.ZipFile(packed, "w") as archive:
        archive.comment = _label(key, parts)
        for name, data in parts.items():
            archive.writestr(name, data)
    write_atomically(_path(key), packed.getvalue())
    entries = _path(key).parent
    _untrimmed[entries] = _untrimmed.get(entries, math.inf) + packed.tell()
    if _untrimmed[entries] > limit() * _SLACK:
        _untrimmed[entries] = 0
        _trim(entries)


def write_atomically(path: Path, data: bytes) -> None:
    """Writes a file under `folder()`. A failure is only a warning."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        reason = f"cannot write the cache in {folder()} ({error.strerror}); set TIRX_CUDA_CACHE_DIR"
        warnings.warn(reason, stacklevel=1)


def _trim(entries: Path) -> None:
    """Drops the oldest entries beyond the limit.

    It takes no lock: an entry that vanishes under another process is only a miss.
    """
    files, abandoned = [], time.time() - _ABANDONED_SECONDS
    with contextlib.suppress(OSError), os.scandir(entries) as listing:
        for entry in listing:
            with contextlib.suppress(OSError):
                status = entry.stat()
                if entry.name.endswith(".zip"):
                    files.append((status.st_mtime_ns, status.st_size, entry.path))
                elif entry.name.endswith(UNFINISHED) and status.st_mtime < abandoned:
                    os.unlink(entry.path)
    room = limit()
    for _, size, path in sorted(files, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _label(key: str, parts: Mapping[str, bytes]) -> bytes:
    """Ties an entry to its key and its list of parts, which zip's own checksums do not cover."""
    return " ".join([str(FORMAT), key, *parts]).encode()
