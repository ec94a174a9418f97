"""`load`, and the `Artifact` that it returns."""

from __future__ import annotations

import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm_ffi

from ..arch import best_for, parse_arch
from ..errors import ArchError, DeviceError, Error, FileError, LaunchError
from . import arguments, driver, manifest
from .dlpack import device_of
from .manifest import Contents, Library
from .player import Player

Runner = Callable[..., Any]

# The system never unloads a library that TVM has opened, so each is opened only once.
_opened: dict[Library, Runner] = {}


def load(path: str | os.PathLike[str]) -> Artifact:
    """Read and check an exported file. That needs no GPU; calling the result does.

    An artifact holds machine code, so load only those that you trust.
    """
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"load takes a path, not {type(path).__name__}")
    contents = manifest.read(Path(path))
    if contents.host != platform.machine():
        raise ArchError(
            f"{path} was exported on {contents.host}, but this machine is {platform.machine()}; "
            "export it on a machine of this kind"
        )
    return Artifact(contents)


class Artifact:
    """An exported kernel or function. Call it as the original was called, with CUDA tensors."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._runners: dict[int, tuple[str, Runner]] = {}  # by GPU

    def __repr__(self) -> str:
        return f"<Artifact {self.name} for {', '.join(self.archs)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Artifact, (self._contents,)

    @property
    def name(self) -> str:
        return self._contents.name

    @property
    def archs(self) -> tuple[str, ...]:
        return tuple(self._contents.variants)

    def __call__(self, *args: Any) -> Any:
        return arguments.untraced(self.name, self._call)(args)

    def _call(self, args: tuple[Any, ...]) -> Any:
        arch = ""
        try:
            device = device_of(args)
            if device is None:
                raise LaunchError(f"{self.name} needs CUDA tensors; an artifact does not hold the emulator")
            arch, run = self._runners.get(device) or self._runners.setdefault(device, self._prepare(device))
            return arguments.in_stream_order(run, args)
        except Error:
            raise
        except (*driver.ARGUMENT_ERRORS, RuntimeError) as error:
            if type(error).__name__ == "OutOfMemoryError":  # torch's, which callers catch in order to retry
                raise
            raise driver.explain(error, self.name, arch) from None

    def _prepare(self, device: int) -> tuple[str, Runner]:
        capability = driver.capability(device)
        if (arch := best_for(capability, map(parse_arch, self.archs))) is None:
            raise ArchError(
                f"{self.name} was exported for {', '.join(self.archs)}, but GPU {device} is sm_{capability}; "
                "export it again with that architecture"
            )
        variant = self._contents.variants[arch.name]
        run = _kernel(variant) if isinstance(variant, Library) else Player(variant, device, _open)
        return arch.name, driver.keeping_device(run)


def _kernel(library: Library) -> Runner:
    usual = _open(library)
    other = None if library.for_overlaps is None else Library(library.function, library.for_overlaps)

    def run(*args: Any) -> None:
        written = library.may_write(len(args))
        (_open(other) if other and arguments.overlap(args, written) else usual)(*args)
        arguments.mark_written(library.function, args, written)

    return run


def _open(library: Library) -> Runner:
    if library not in _opened:
        try:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "kernel.so")
                path.write_bytes(library.contents)
                _opened.setdefault(library, tvm_ffi.load_module(path)[library.function])
        except (OSError, RuntimeError, AttributeError) as error:
            raise DeviceError(
                f"cannot load the library of {library.function}: {error}; "
                "TMPDIR must be a folder that can be written, and whose files can be executed"
            ) from error
    return _opened[library]
