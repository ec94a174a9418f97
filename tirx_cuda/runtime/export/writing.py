"""An artifact from a kernel, or from a list of launches, for each architecture."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tirx_cuda.arch import Arch, get_arch
from tirx_cuda.compiler.program import Program
from tirx_cuda.errors import ArchError, FileError, LaunchError
from tirx_cuda.files import Kind, writing
from tirx_cuda.loader import manifest
from tirx_cuda.loader.dlpack import DLTensor
from tirx_cuda.loader.driver import ARGUMENT_ERRORS
from tirx_cuda.loader.routine import Launch, Routine, View, map_views
from tirx_cuda.runtime import emulated
from tirx_cuda.runtime.export.library import link
from tirx_cuda.tvm_compat.ffi import deferring_ctrl_c

Archs = Iterable[str] | str | None
Location = str | os.PathLike[str]

# A zip file whose first member is the manifest, and which has a kernel.
ARTIFACT = Kind("an artifact", rb"PK\x03\x04.{26}manifest\.json.*kernels/[0-9a-f]{16}\.so")

_SOME_ADDRESS = 1 << 32  # the host function never follows a device's pointers


def chosen_archs(archs: Archs, default: Callable[[], str | Arch]) -> list[Arch]:
    names = [default()] if archs is None else archs if isinstance(archs, Iterable) else [archs]
    chosen = list(dict.fromkeys(map(get_arch, [names] if isinstance(names, str) else names)))
    if not chosen:
        raise ArchError("archs is empty; name at least one architecture, such as sm_90a")
    return chosen


def write_kernel(path: Location, programs: list[Program], checks_overlap: bool) -> None:
    libraries = {program.arch: link(program, checks_overlap) for program in programs}
    _write(path, manifest.Contents(programs[0].name, {**libraries}))


def write_function(path: Location, name: str, routines: Mapping[str, Routine]) -> None:
    """`routines` has one for each architecture, whose launches name `Kernel`s."""

    @functools.cache
    def prepared(kernel: Any, arch: str, may_overlap: bool) -> tuple[manifest.Library, Callable[..., Any]]:
        program = kernel._program_for(get_arch(arch))
        program = program.for_overlapping_tensors() if may_overlap else program
        return link(program), emulated.launcher(program, dry=True)

    def checked(launch: Launch, arch: str) -> Launch:
        """A wrong argument must fail now, and not on the machine that loads the artifact."""
        library, check = prepared(launch.kernel, arch, _may_overlap(launch))
        values = map_views(lambda view: view.at(_SOME_ADDRESS, device=0), launch.args)
        try:
            check(*(value.handle if isinstance(value, DLTensor) else value for value in values))
        except (*ARGUMENT_ERRORS, RuntimeError) as error:
            raise LaunchError(f"cannot export {name}: {launch.kernel.name}: {error}") from None
        return Launch(library, launch.args)

    def linked(routine: Routine, arch: str) -> Routine:
        try:
            routine.validate()
        except (TypeError, ValueError) as error:
            raise LaunchError(f"cannot export {name}: {error}") from None
        if not any(isinstance(given, View) for given in routine.inputs):
            raise LaunchError(f"cannot export {name}: it needs a tensor argument, to say which GPU runs it")
        return replace(routine, launches=[checked(launch, arch) for launch in routine.launches])

    variants = {get_arch(arch).name: linked(routine, arch) for arch, routine in routines.items()}
    _write(path, manifest.Contents(name, {**variants}))


def _may_overlap(launch: Launch) -> bool:
    """Whether a user's kernel writes to a buffer that it is also given through another argument."""
    buffers = [arg.buffer if isinstance(arg, View) else None for arg in launch.args]
    written = [buffers[place] for place in launch.kernel._program.written if place < len(buffers)]
    return launch.kernel._checks_overlap and any(buffers.count(buffer) > 1 for buffer in written)


def _write(path: Location, contents: manifest.Contents) -> None:
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"export takes a path, not {type(path).__name__}")
    with writing(Path(path), ARTIFACT) as file, deferring_ctrl_c():
        manifest.write(file, contents)
