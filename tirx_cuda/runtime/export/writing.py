"""An artifact from a kernel, or from a list of launches, for each architecture."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from tirx_cuda.arch import Arch, get_arch
from tirx_cuda.errors import ArchError, FileError, LaunchError
from tirx_cuda.files import replacing
from tirx_cuda.loader import manifest
from tirx_cuda.loader.routine import Launch, Routine, View
from tirx_cuda.runtime.export.library import link

if TYPE_CHECKING:
    from tirx_cuda.runtime.kernel import Kernel

Archs = Iterable[str] | str | None
Location = str | os.PathLike[str]


def chosen_archs(archs: Archs, default: Callable[[], str | Arch]) -> list[Arch]:
    names = [default()] if archs is None else archs if isinstance(archs, Iterable) else [archs]
    chosen = list(dict.fromkeys(map(get_arch, [names] if isinstance(names, str) else names)))
    if not chosen:
        raise ArchError("archs is empty; name at least one architecture, such as sm_90a")
    return chosen


def write_kernel(path: Location, kernel: Kernel, archs: Archs = None) -> None:
    programs = [kernel._program_for(arch) for arch in chosen_archs(archs, lambda: kernel.arch)]
    _write(path, manifest.Contents(kernel.name, {program.arch: link(program) for program in programs}))


def write_function(path: Location, name: str, routines: Mapping[str, Routine]) -> None:
    """`routines` has one for each architecture, whose launches name `Kernel`s."""

    @functools.cache
    def library(kernel: Kernel, arch: str) -> manifest.Library:
        return link(kernel._program_for(get_arch(arch)))

    def linked(routine: Routine, arch: str) -> Routine:
        try:
            routine.validate()
        except (TypeError, ValueError) as error:
            raise LaunchError(f"cannot export {name}: {error}") from None
        if not any(isinstance(given, View) for given in routine.inputs):
            raise LaunchError(f"cannot export {name}: it needs a tensor argument, to say which GPU runs it")
        launches = [Launch(library(launch.kernel, arch), launch.args) for launch in routine.launches]
        return replace(routine, launches=launches)

    variants = {get_arch(arch).name: linked(routine, arch) for arch, routine in routines.items()}
    _write(path, manifest.Contents(name, {**variants}))


def _write(path: Location, contents: manifest.Contents) -> None:
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"export takes a path, not {type(path).__name__}")
    try:
        with replacing(Path(path)) as file:
            manifest.write(file, contents)
    except OSError as error:
        raise FileError(f"cannot write {path}: {error.strerror}") from None
