"""The user's files and variables that a job read. Its record is reused only while they are as they were.

A name is a path from the solution's folder, or `$PWD/` and a path from the current one, or `$VARIABLE`.
"""

import hashlib
import json
import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from tirx_cuda.workloads.trace import READS_KEY, Trace

HERE = "$PWD/"
CHANGED = "changed"  # the digest of what changed while a job ran, which nothing matches
UNSEEN = (
    "unseen"  # a name and its digest, for what another program may have read. Nothing matches that either.
)

_MOST_HASHED_BYTES = 64 << 20


def digest(name: str, folder: Path) -> str:
    if name.startswith("$") and not name.startswith(HERE):
        value = os.environb.get(os.fsencode(name[1:]))
        return "absent" if value is None else _hash(value)
    path = Path(name.removeprefix(HERE) if name.startswith(HERE) else os.path.normpath(folder / name))
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            return "no file"
        if status.st_size > _MOST_HASHED_BYTES:  # no program can set the last of these
            return _hash(repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        return _hash(path.read_bytes())
    except (OSError, ValueError):
        return "absent"


def noted(trace: Trace, digests: Mapping[str, str], folder: Path) -> Trace:
    """The record of a job that has ended, with what it read."""
    if not digests:
        return trace
    settled = {
        name: old if old in (UNSEEN, digest(name, folder)) else CHANGED
        for name, old in sorted(digests.items())
    }
    environment = trace.evaluation.environment
    libs = environment.libs | {READS_KEY: json.dumps(settled)}
    return trace.amended(environment=environment.model_copy(update={"libs": libs}))


def of(trace: Trace) -> dict[str, str]:
    try:
        return dict(json.loads(trace.evaluation.environment.libs.get(READS_KEY, "{}")))
    except (ValueError, TypeError):
        return {".": CHANGED}


def changed_among(traces: Iterable[Trace]) -> list[str]:
    """What these jobs did not all find the same. Their verdicts are then not about one solution."""
    seen: dict[str, set[str]] = {}
    for trace in traces:
        for name, found in of(trace).items():
            seen.setdefault(name, set()).add(found)
    return [name for name, found in seen.items() if len(found) > 1 or CHANGED in found]


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
