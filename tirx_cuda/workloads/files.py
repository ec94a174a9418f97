"""Reads JSON and JSON Lines as people save them. Each complaint names the file, the line and the field."""

import difflib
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

Field = Sequence[str | int]  # the keys that lead to a value

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_SEPARATOR = re.compile(r"[\s,:]*")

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
        return Entry(self.value[key], self._file, dict(_members(self._file.text, self._start))[key])

    def parse(self, model: type[M], warn: bool = True) -> M:
        if not isinstance(self.value, dict):
            raise self.locate(FieldError(f"a {model.__name__.lower()} must be a JSON object"))
        try:
            parsed = model.model_validate(self.value)
        except ValidationError as errors:
            raise self.locate(_first_of(errors)) from None
        for stray, known in _unknown_keys(parsed, self.value, ()) if warn else ():
            close = difflib.get_close_matches(str(stray[-1]), known, 1)
            self.warn("unknown key, ignored" + (f"; did you mean {close[0]}?" if close else ""), *stray)
        return parsed

    def locate(self, error: FieldError) -> FileError:
        return FileError(f"{self._where(error.field)}: {error}")

    def warn(self, message: str, *field: str | int) -> None:
        """Once for each field of a file, however many lines repeat it."""
        if field not in self._file.warned:
            self._file.warned.add(field)
            log.warning("warning: %s: %s", self._where(field), message)

    def _where(self, field: Field) -> str:
        at, text = self._start, self._file.text
        for key in field:
            at = dict(_members(text, at)).get(key, at)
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
    return entries(path, read_bytes(path))


def read_one(path: Path) -> Entry:
    found = list(read(path))
    if len(found) != 1:
        raise FileError(f"{path}: expected one JSON object, but found {len(found)}")
    return found[0]


def entries(path: Path, data: bytes) -> Iterator[Entry]:
    try:
        text = re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FileError(f"{path}:{line}: not UTF-8 or UTF-16 text; save it as UTF-8") from None
    file, end = _File(path, text), 0
    while (start := _skip(_SPACE, text, end)) < len(text):
        try:
            value, end = _DECODER.raw_decode(text, start)
            _check_nesting(value)
        except json.JSONDecodeError as error:
            raise FileError(f"{path}:{error.lineno}: not valid JSON: {_reason(error, start)}") from None
        except RecursionError:
            raise FileError(f"{path}:{_line(text, start)}: nested over {MOST_NESTING} deep") from None
        except ValueError as error:
            raise FileError(f"{path}:{_line(text, start)}: {error}") from None
        if isinstance(value, list):
            yield from (Entry(value[int(index)], file, at) for index, at in _members(text, start))
        else:
            yield Entry(value, file, start)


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


def _check_nesting(value: Any, depth: int = 0) -> None:
    if isinstance(value, dict | list):
        if depth == MOST_NESTING:
            raise RecursionError
        for member in value.values() if isinstance(value, dict) else value:
            _check_nesting(member, depth + 1)


def _members(text: str, start: int) -> Iterator[tuple[str | int, int]]:
    """The key or index of each member of the valid JSON value at `start`, and where the member starts."""
    at, index = start + 1, 0
    while text[start] in "[{" and text[at := _skip(_SEPARATOR, text, at)] not in "]}":
        key, at = _DECODER.raw_decode(text, at) if text[start] == "{" else (index, at)
        at = _skip(_SEPARATOR, text, at)
        yield key, at
        at, index = _DECODER.raw_decode(text, at)[1], index + 1


def _unknown_keys(parsed: Any, raw: Any, field: Field) -> Iterator[tuple[Field, list[str]]]:
    """Each key that no model took, and the keys that it could have been."""
    if isinstance(parsed, Model | dict) and isinstance(raw, dict):
        known = dict(parsed)
        for key, value in raw.items():
            if key in known:
                yield from _unknown_keys(known[key], value, (*field, key))
            else:
                yield (*field, key), list(known)


def _skip(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _line(text: str, at: int) -> int:
    return text.count("\n", 0, at) + 1
