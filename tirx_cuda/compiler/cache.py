"""The disk cache: one zip file for each key.

An entry is written under another name and then renamed, so other processes see all of it or none. Zip's
checksums make a damaged entry a miss. A folder that cannot be written costs a warning, not the build.
"""

import io
import os
import tempfile
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path

import platformdirs

FORMAT = 1


def folder() -> Path:
    chosen = os.environ.get("TIRX_CUDA_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("tirx-cuda")


def _path(key: str) -> Path:
    return folder() / f"v{FORMAT}" / f"{key}.zip"


def load(key: str) -> dict[str, bytes] | None:
    try:
        with zipfile.ZipFile(io.BytesIO(_path(key).read_bytes())) as archive:
            parts = {name: archive.read(name) for name in archive.namelist()}
            return parts if archive.comment == _label(key, parts) else None
    except Exception:  # zipfile meets damage with many kinds of error, and each is a miss
        return None


def store(key: str, parts: Mapping[str, bytes]) -> None:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.comment = _label(key, parts)
        for name, data in parts.items():
            archive.writestr(name, data)
    write_atomically(_path(key), packed.getvalue())


def write_atomically(path: Path, data: bytes) -> None:
    """For any file under `folder()`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(dir=path.parent, suffix=".tmp")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(data)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
    except OSError as error:
        reason = f"cannot write the cache in {folder()} ({error.strerror}); set TIRX_CUDA_CACHE_DIR"
        warnings.warn(reason, stacklevel=1)


def _label(key: str, parts: Mapping[str, bytes]) -> bytes:
    """Ties an entry to its key and its list of parts, which zip's own checksums do not cover."""
    return " ".join([str(FORMAT), key, *parts]).encode()
