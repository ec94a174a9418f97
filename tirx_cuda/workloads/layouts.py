"""Where the two data sets keep their files.

SOL-ExecBench      PROBLEM/definition.json, PROBLEM/workload.jsonl
FlashInfer-Bench   definitions/OP/NAME.json, workloads/OP/NAME.jsonl, blob/...
"""

import itertools
import os
from pathlib import Path, PurePosixPath

from tirx_cuda.errors import FileError
from tirx_cuda.workloads import files

_DEFINITION = "definition.json"
_MOST_SEARCHED = 100  # values of one file
_WORKLOADS = ("workload.jsonl", "workloads.jsonl", "workload.json", "workloads.json")


def definition_files(path: Path) -> list[Path]:
    """The file itself, or every definition in a tree."""
    if not os.path.isdir(path):
        return [path]
    found = []
    for root, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if _DEFINITION in names:
            found.append(Path(root, _DEFINITION))
        else:
            others = (Path(root, n) for n in sorted(names) if n.endswith(".json") and not n.startswith("."))
            found += filter(_is_definition, others)
    if not found:
        raise FileError(f"{path}: no definition in this folder or under it; expected a {_DEFINITION}")
    return found


def workload_file(definition: Path) -> Path | None:
    candidates = [definition.with_suffix(".jsonl")]
    if definition.name == _DEFINITION:
        candidates += [definition.with_name(name) for name in _WORKLOADS]
    elif root := _definitions_folder(definition):
        within = definition.absolute().relative_to(root)
        candidates += [root.parent / "workloads" / within.with_suffix(s) for s in (".jsonl", ".json")]
    return next((path for path in candidates if os.path.lexists(path)), None)


def blob_file(name: str, workloads: Path) -> Path | None:
    """A workload names a safetensors file from the root of its data set, which is some folder above it."""
    relative = PurePosixPath(name.replace("\\", "/"))
    candidates = (root / relative for root in (*workloads.absolute().parents, Path.cwd()))
    return next((path for path in candidates if os.path.isfile(path)), None)


def _definitions_folder(path: Path) -> Path | None:
    return next((folder for folder in path.absolute().parents[:2] if folder.name == "definitions"), None)


def _is_definition(path: Path) -> bool:
    """Trees also hold solutions and settings. A file that cannot be read counts, so that it is reported."""
    if _definitions_folder(path):
        return True
    try:
        first = itertools.islice(files.read(path), _MOST_SEARCHED)
        return any(isinstance(entry.value, dict) and "reference" in entry.value for entry in first)
    except FileError:
        return True
