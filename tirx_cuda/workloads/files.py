"""Reads JSON and JSON Lines as people save them. Each complaint names the file, the line and the field."""

import contextlib
import difflib
import io
import itertools
import json
import re
import reprlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from tirx_cuda.errors import FileError
from tirx_cuda.workloads.messages import log
from tirx_cuda.workloads.models import FieldError, Model

MOST_FILE_BYTES = 64 << 20
MOST_NESTING = 32
MOST_VALUES = 1 << 19  # in one record, and records in one array
_MOST_WARNINGS = 20  # for one file

Field = Sequence[str | int]  # the keys that lead to a value

_BEFORE_VALUE = re.compile(r"[\s\ufeff]*+(?=.)")  # files that were joined keep their byte-order marks

_TOLERANCE = re.compile(r"(?i)^((max|abs|rel)_?)?[ar]?tol(erances?)?$|^required_match|^max_error|^allow_neg")
_WHERE_TOLERANCES_GO = (
    "a workload's `tolerance` takes max_atol, max_rtol, required_matched_ratio, max_error_cap "
    "and allow_negative_inf"
)
_REMARKS = ("description", "author", "optional", "dependencies", "target_hardware", "language", "languages")

M = TypeVar("M", bound=Model)


@dataclass(frozen=True)
class _File:
    path: Path
    text: str
    warned: set[Field] = field(default_factory=set)


@dataclass(frozen=True)
class Entry:
    """One JSON value, and where it starts."""

    value: Any
    _file: _File
    _start: int

    def __getitem__(self, key: str) -> "Entry":
        return Entry(self.value[key], self._file, _members(self._file.text, self._start)[key])

    def parse(self, model: type[M], warn: bool = True) -> M:
        if not isinstance(self.value, dict):
            raise self.locate(FieldError(f"a {model.__name__.lower()} must be a JSON object"))
        try:
            parsed = model.model_validate(self.value)
        except ValidationError as errors:
            raise self.locate(_first_of(errors)) from None
        for stray, value, unused in _unknown_keys(parsed, self.value, ()) if warn else ():
            self.stray(stray, value, unused)
        return parsed

    def stray(self, field: Field, value: Any, unused: Sequence[str]) -> None:
        """An unknown key is ignored, unless it may have been meant to change a verdict.

        unused: the keys that it could have been.
        """
        key = str(field[-1])
        is_limit = "tolerance" in field[:-1] and isinstance(value, int | float)
        close = difflib.get_close_matches(key.lower(), unused, 1, 0.75)
        close = [name for name in unused if name == f"max_{key.lower()}"] or close
        if is_limit or _TOLERANCE.search(key):
            meant = f"did you mean {close[0]}?" if close else _WHERE_TOLERANCES_GO
            raise self.locate(FieldError(f"unknown key; {meant}", *field))
        if close and close[0] not in _REMARKS:
            raise self.locate(FieldError(f"unknown key; did you mean {close[0]}?", *field))
        self.warn("unknown key, ignored" + (f"; did you mean {close[0]}?" if close else ""), *field)

    def locate(self, error: FieldError) -> FileError:
        return FileError(f"{self._where(error.field)}: {error}")

    def warn(self, message: str, *field: str | int) -> None:
        """Once for each field of a file, however many lines repeat it."""
        warned = self._file.warned
        if field not in warned and len(warned) < _MOST_WARNINGS:
            warned.add(field)
            last = " (the last warning about this file)" * (len(warned) == _MOST_WARNINGS)
            log.warning("warning: %s: %s%s", self._where(field), message, last)

    def _where(self, field: Field) -> str:
        at, text = self._start, self._file.text
        for key in field:
            at = _members(text, at).get(key, at)
        place = f"{self._file.path}:{_line(text, at)}"
        return f"{place}: {'.'.join(map(str, field))}" if field else place


def read_bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise FileError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
        if path.stat().st_size > MOST_FILE_BYTES:
            raise FileError(f"{path}: larger than the limit of {MOST_FILE_BYTES >> 20} MiB; split it")
        return path.read_bytes()
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from error


def read(path: Path) -> Iterator[Entry]:
    """The values of a file: one, several in a row as in JSON Lines, or those of an array."""
    data = read_bytes(path)
    return entries(path, text_of(path, data, json.detect_encoding(data)))


def read_one(path: Path) -> Entry:
    found = list(itertools.islice(read(path), 2))
    if len(found) != 1:
        raise FileError(f"{path}: expected one JSON object, but found {'several' if found else 0}")
    return found[0]


def text_of(path: Path, data: bytes, encoding: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FileError(f"{path}:{line}: not UTF-8 text; save it as UTF-8") from None


def entries(path: Path, text: str) -> Iterator[Entry]:
    file, end = _File(path, text), 0
    while gap := _BEFORE_VALUE.match(text, end):
        start = gap.end()
        if text[start] == "[":  # item by item, so that a bad one is met before the rest are built
            with _located(file, start):
                starts, end = _item_starts(text, start)
            yield from (_decoded(file, item, depth=1)[0] for item in starts)
        else:
            entry, end = _decoded(file, start)
            yield entry


def _decoded(file: _File, start: int, depth: int = 0) -> tuple[Entry, int]:
    with _located(file, start):
        value, end = _DECODER.raw_decode(file.text, start)
        _check_size(value, depth)
    return Entry(value, file, start), end


@contextlib.contextmanager
def _located(file: _File, start: int) -> Iterator[None]:
    """Gives the file and line to an error in decoding the value at `start`."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise FileError(f"{file.path}:{error.lineno}: not valid JSON: {_reason(error, start)}") from None
    except RecursionError:
        raise FileError(f"{file.path}:{_line(file.text, start)}: nested over {MOST_NESTING} deep") from None
    except ValueError as error:
        raise FileError(f"{file.path}:{_line(file.text, start)}: {error}") from None


def _first_of(errors: ValidationError) -> FieldError:
    first = errors.errors()[0]
    if isinstance(ours := first.get("ctx", {}).get("error"), FieldError):
        return FieldError(str(ours), *first["loc"], *ours.field)
    if first["type"] == "missing":
        return FieldError("this field is missing", *first["loc"])
    return FieldError(f"{first['msg']}; it is {reprlib.repr(first['input'])}", *first["loc"])


def _reason(error: json.JSONDecodeError, start: int) -> str:
    """`start` is that of the value in which the error is."""
    rest, before = error.doc[error.pos :], error.doc[: error.pos].rstrip()
    reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    # In JSON Lines, a record that is cut short is only noticed on the line after it.
    if (begun := _line(error.doc, start)) != error.lineno:
        reason += f" (in the value that starts on line {begun})"
    if rest.startswith(("]", "}")) and before.endswith(","):
        return f"{reason}; remove the comma before {rest[0]}"
    if rest.startswith(("//", "/*", "#")):
        return f"{reason}; JSON has no comments"
    found = rest.partition("\n")[0]
    return f"{reason}; it has {reprlib.repr(found)} there" if found else reason


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise FileError(f"the key {key!r} appears twice in one object; remove one")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
_SKIPPER = json.JSONDecoder()


def _check_size(value: Any, depth: int) -> None:
    """pydantic would collect an error for each of any number of bad members."""
    level, count = [value], 0
    while containers := [
        x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
    ]:
        depth, count = depth + 1, count + sum(map(len, containers))
        if depth > MOST_NESTING:
            raise RecursionError
        if count > MOST_VALUES:
            raise ValueError(f"one record holds over {MOST_VALUES:,} values")
        level = list(itertools.chain.from_iterable(containers))


def _start_and_end(text: str, at: int) -> tuple[int, int]:
    """A scanner for json's own parsers of arrays and objects, which then collect places and not values."""
    return at, _SKIPPER.raw_decode(text, at)[1]


def _item_starts(text: str, start: int) -> tuple[list[int], int]:
    """Where each item of the array at `start` starts, and where the array ends."""
    count = itertools.count(1)

    def scan(text: str, at: int) -> tuple[int, int]:
        if next(count) > MOST_VALUES:
            raise ValueError(f"the array holds over {MOST_VALUES:,} items; split it, or write JSON Lines")
        return _start_and_end(text, at)

    return json.decoder.JSONArray((text, start + 1), scan)  # type: ignore[attr-defined, no-any-return]


def _members(text: str, start: int) -> dict[str | int, int]:
    """Where each member of the valid JSON value at `start` starts, by key or index."""
    if text[start] == "{":
        return json.decoder.JSONObject((text, start + 1), True, _start_and_end, None, None)[0]  # type: ignore[attr-defined, no-any-return]
    return dict(enumerate(_item_starts(text, start)[0])) if text[start] == "[" else {}


def _unknown_keys(parsed: Any, raw: Any, field: Field) -> Iterator[tuple[Field, Any, list[str]]]:
    """Each key that no model took, its value, and the keys that it could have been."""
    if isinstance(parsed, Model | dict) and isinstance(raw, dict):
        known = dict(parsed)
        unused = [key for key in known if key not in raw]
        for key, value in raw.items():
            if key in known:
                yield from _unknown_keys(known[key], value, (*field, key))
            else:
                yield (*field, key), value, unused


def _line(text: str, at: int) -> int:
    return text.count("\n", 0, at) + 1
