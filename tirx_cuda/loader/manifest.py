"""An artifact is a zip file of `manifest.json`, libraries and constants. docs/export.md has the fields.

Zip's checksums find damage, and every member is read, and so checked, before any of them is used.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import platform
import struct
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from ..arch import parse_arch
from ..errors import Error, FileError
from .routine import Check, Launch, Routine, View

FORMAT = "tirx-cuda artifact"
VERSION = 3  # 2 added a routine's checks, and 3 sparse constants
_MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Library:
    """A TVM module as a shared library: one kernel's host function, and its cubin."""

    function: str
    contents: bytes
    written: tuple[int, ...] | None = None  # the places of the tensors that it may write; None if not known
    for_overlaps: bytes | None = None  # the same, compiled for tensors that share memory

    def may_write(self, count: int) -> Sequence[int]:
        """The positions that it may write, among `count` arguments."""
        return range(count) if self.written is None else [place for place in self.written if place < count]


class Sparse(bytes):
    """A constant of which only some runs of bytes are used, and stored. The others are zeros."""

    edges: Sequence[int]  # where each run starts and ends

    @staticmethod
    def of(size: int, edges: Sequence[int], used: bytes) -> Sparse:
        data, at = bytearray(size), 0
        for start, end in _runs(edges):
            data[start:end] = used[at : at + end - start]
            at += end - start
        if (len(data), at) != (size, len(used)):
            raise ValueError("a sparse constant's runs do not match its bytes")
        result = Sparse(data)
        result.edges = edges
        return result

    @property
    def used(self) -> bytes:
        return b"".join(self[start:end] for start, end in _runs(self.edges))


def _runs(edges: Sequence[int]) -> Iterator[tuple[int, int]]:
    return zip(edges[::2], edges[1::2], strict=True)


@dataclass(frozen=True)
class Contents:
    name: str
    variants: dict[str, Library | Routine]  # by architecture; a routine's launches name `Library`s
    host: str = platform.machine()


def write(file: IO[bytes], contents: Contents) -> None:
    members: dict[str, bytes] = {}

    def stored(folder: str, data: bytes, suffix: str) -> str:
        name = f"{folder}/{hashlib.sha256(data).hexdigest()[:16]}{suffix}"  # so equal ones are stored once
        members[name] = data
        return name

    def encode(value: Any) -> Any:
        if isinstance(value, Library):
            library: dict[str, Any] = {
                "function": value.function,
                "file": stored("kernels", value.contents, ".so"),
            }
            if value.written is not None:
                library["written"] = value.written
            if value.for_overlaps is not None:
                library["for_overlaps"] = stored("kernels", value.for_overlaps, ".so")
            return {"library": library}
        if isinstance(value, Sparse):
            runs = stored("runs", struct.pack(f"<{len(value.edges)}Q", *value.edges), ".u64")
            file = stored("constants", value.used, ".bin")
            return {"sparse": {"size": len(value), "runs": runs, "file": file}}
        if isinstance(value, bytes):
            return {"constant": stored("constants", value, ".bin")}
        if isinstance(value, Routine | Launch | Check | View):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            if not isinstance(value, View):
                fields = {name: encode(item) for name, item in fields.items()}
            return {type(value).__name__.lower(): fields}
        if isinstance(value, dict):
            return {"dict": {key: encode(item) for key, item in value.items()}}
        if isinstance(value, tuple):
            return {"tuple": [encode(item) for item in value]}
        if isinstance(value, float):
            return {"float": repr(value)}  # JSON has no infinities
        return [encode(item) for item in value] if isinstance(value, list) else value

    variants = {arch: encode(variant) for arch, variant in contents.variants.items()}
    header = {"format": FORMAT, "version": VERSION, "name": contents.name, "host": contents.host}
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in {
            _MANIFEST: json.dumps(header | {"variants": variants}).encode(),
            **members,
        }.items():
            method = zipfile.ZIP_STORED if name.endswith(".bin") else zipfile.ZIP_DEFLATED
            archive.writestr(zipfile.ZipInfo(name), data, method)  # with no date, so exports are repeatable


def read(path: Path) -> Contents:
    try:
        file = path.open("rb")
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from None
    try:
        with file, zipfile.ZipFile(file) as archive:
            manifest = json.loads(archive.read(_MANIFEST))
            if manifest["format"] != FORMAT or manifest["version"] < 1:
                raise ValueError("its manifest is of another format")
            if manifest["version"] > VERSION:
                raise FileError(
                    f"{path} has format version {manifest['version']}, but this loader reads only up to "
                    f"{VERSION}; install the runtime of the tirx-cuda that exported it"
                )
            return _contents(manifest, {name: archive.read(name) for name in archive.namelist()})
    except (FileError, MemoryError):
        raise
    except Exception as error:  # zipfile meets damage with many kinds of error
        reason = error if isinstance(error, Error | ValueError | zipfile.BadZipFile) else repr(error)
        raise FileError(f"{path} is damaged, or is not an artifact ({reason}); export it again") from None


def _contents(manifest: dict[str, Any], members: dict[str, bytes]) -> Contents:
    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return [decode(item) for item in value] if isinstance(value, list) else value
        ((tag, body),) = value.items()
        match tag:
            case "library":
                written = tuple(body["written"]) if "written" in body else None
                if not all(type(place) is int and place >= 0 for place in written or ()):
                    raise ValueError(f"{written} are not places of arguments")
                other = members[body["for_overlaps"]] if "for_overlaps" in body else None
                return Library(str(body["function"]), members[body["file"]], written, other)
            case "constant":
                return members[body]
            case "sparse":
                edges = [edge for (edge,) in struct.iter_unpack("<Q", members[body["runs"]])]
                return Sparse.of(body["size"], edges, members[body["file"]])
            case "view":
                return View(**body | {"shape": tuple(body["shape"]), "strides": tuple(body["strides"])})
            case "routine" | "launch" | "check" | "dict":
                kind = {"routine": Routine, "launch": Launch, "check": Check, "dict": dict}[tag]
                return kind(**{key: decode(item) for key, item in body.items()})
            case "tuple":
                return tuple(decode(item) for item in body)
            case "float":
                return float(body)
        raise ValueError(f"unknown field {tag!r}")

    variants = {parse_arch(arch).name: decode(variant) for arch, variant in manifest["variants"].items()}
    for variant in variants.values():
        kernels = (
            [launch.kernel for launch in variant.launches] if isinstance(variant, Routine) else [variant]
        )
        if not all(isinstance(kernel, Library) for kernel in kernels):
            raise ValueError("a kernel has no library")
        if isinstance(variant, Routine):
            variant.validate()
    if not variants:
        raise ValueError("it has no architectures")
    return Contents(str(manifest["name"]), variants, str(manifest["host"]))
