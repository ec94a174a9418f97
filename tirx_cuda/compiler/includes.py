"""The user's own headers, which may change while the source that includes them does not."""

import hashlib
import os
import re
from pathlib import Path

from tirx_cuda.registry import table

_INCLUDE = re.compile(r'#(?:\s|/\*.*?\*/|\\)*include(?:\s|/\*.*?\*/|\\)*(?:["<]([^">\n]*)|\w)')
_NAMED_BY_MACRO = re.compile(r'#\s*define\s+\w+\s+["<]([^">\n\0]+)')
# Also in the text of a saved module or a `repr`, where quotes and tabs are escaped.
_MAY_BE_USERS = re.compile(r"#(?:\s|/\*.*?\*/|\\+[nt]?)*include(?!\s*<\w[\w./]*>)")

_seen: dict[Path, tuple[int, ...] | None] = {}


def may_name_user_file(text: str) -> bool:
    return bool(_MAY_BE_USERS.search(text))


def contents(source: str) -> dict[str, str] | None:
    """A digest of each header that is not CUDA's, however deeply included. None if a macro names one."""
    found: dict[str, str] = {}
    pending, is_complete = [(Path(), source)] * may_name_user_file(source), True
    while pending:
        folder, text = pending.pop()
        names = _INCLUDE.findall(text)
        is_complete = is_complete and all(names)
        for path in sorted(
            {place / name for name in names + _NAMED_BY_MACRO.findall(text) for place in (folder, Path())}
        ):
            if os.path.isfile(path) and (real := os.path.realpath(path)) not in found:
                _seen.setdefault(path, _status(path))
                data = path.read_bytes() if os.access(path, os.R_OK) else b""
                found[real] = hashlib.sha256(data).hexdigest()
                pending.append((path.parent, data.decode(errors="replace")))
    return found if is_complete else None


def notice_changes() -> None:
    """If a header has been edited since a build read it, drop the kernels that are kept in memory."""
    if _seen and any(_status(path) != status for path, status in list(_seen.items())):
        _seen.clear()
        table.notify()


def _status(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
