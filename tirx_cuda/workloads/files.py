"""Reads JSON and JSON Lines as people save them. Each complaint names the file, the line and the field."""

import difflib
import json
import logging
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from tirx_cuda.errors import FileError

MOST_FILE_BYTES = 64 << 20
MOST_NESTING = 32

log = logging.getLogger(__package__)
Field = Sequence[str | int]  # the keys that lead to a value

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_SEPARATOR = re.compile(r"[\s,:]*")


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


M = TypeVar("M", bound=Model)


class FieldError(FileError):
    """What is wrong with a field. `Entry.locate` adds the file and the line."""

    def __init__(self, message: str, *field: str | int) -> None:
        super().__init__(message)
        self.field = field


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
            first = errors.errors()[0]
            cause = first.get("ctx", {}).get("error")
            message = "this field is missing" if first["type"] == "missing" else str(cause or first["msg"])
            raise self.locate(FieldError(message, *first["loc"], *getattr(cause, "field", ()))) from None
        for stray, known in _unknown_keys(parsed, self.value, ()) if warn else ():
            hint = "".join(
                f"; did you mean {k}?" for k in difflib.get_close_matches(str(stray[-1]), known, 1)
            )
            self.warn(f"unknown key, ignored{hint}", *stray)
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
        return ": ".join(filter(None, [_place(self._file.path, text, at), ".".join(map(str, field))]))


def check_fields_of_type(model: Any, **types: str) -> None:
    """Each of these fields belongs to one `type` of the model, which needs it."""
    for name, owner in types.items():
        if getattr(model, name) is None and model.type == owner:
            raise FieldError(f"this field is missing, and type {owner} needs it", name)
        if getattr(model, name) is not None and model.type != owner:
            raise FieldError(f"this field is for type {owner}, but the type is {model.type}", name)


def printable(text: str) -> str:
    """Spells out control characters, with which a name could redraw a terminal, and those it lacks."""
    text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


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
            # In JSON Lines, a record that is cut short is only noticed on the line after it.
            begun = text.count("\n", 0, start) + 1
            origin = f" (in the value that starts on line {begun})" if begun != error.lineno else ""
            reason = f"{error.msg.removesuffix(' at')} at column {error.colno}{origin}"
            raise FileError(f"{path}:{error.lineno}: not valid JSON: {reason}") from None
        except RecursionError:
            raise FileError(f"{_place(path, text, start)}: nested over {MOST_NESTING} deep") from None
        except ValueError as error:
            raise FileError(f"{_place(path, text, start)}: {error}") from None
        if isinstance(value, list):
            yield from (Entry(value[int(index)], file, at) for index, at in _members(text, start))
        else:
            yield Entry(value, file, start)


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


def _place(path: Path, text: str, at: int) -> str:
    line = text.count("\n", 0, at) + 1
    return f"{path}:{line}"
