"""Exports a kernel or a function of a user's file."""

from pathlib import Path
from typing import Any

from tvm import ir, tirx

from tirx_cuda.files import check_output
from tirx_cuda.loader.artifact import load
from tirx_cuda.runtime import gpu, recording
from tirx_cuda.runtime.export import wheel
from tirx_cuda.runtime.export.writing import ARTIFACT, chosen_archs
from tirx_cuda.runtime.kernel import Kernel, build
from tirx_cuda.tools import user_files
from tirx_cuda.tools.inspection import find_kernel
from tirx_cuda.tools.user_files import UserFile, UserFileError


def export_target(
    target: str, output: Path | None, archs: list[str] | None, inputs: str | None, fast_math: bool
) -> dict[str, Any]:
    """`target` is `FILE` or `FILE:NAME`. `inputs` names a function of the file that makes the arguments."""
    first, *_ = chosen_archs(archs, gpu.default_arch)
    path, name = user_files.split_target(target)
    file = UserFile(path)
    found = file.names[name] if callable(file.names.get(name)) else find_kernel(file, name)
    if isinstance(found, tirx.PrimFunc | ir.IRModule):
        found = build(found, first.name, fast_math)
    elif fast_math:
        raise UserFileError(f"--fast-math applies only to a @T.prim_func, which {target} is not")
    output = output or Path(f"{name or found.name}.tirx")
    check_output(output, ARTIFACT)

    if inputs is None and isinstance(found, Kernel):
        found.export(output, archs)
    elif inputs is None:
        raise UserFileError(f"to export {target}, name a function that returns its arguments with --inputs")
    else:
        args = file.positional_arguments(inputs)
        with user_files.running(path):
            recording.export(found, output, *args, archs=archs)
    artifact = load(output)
    return _record(output, artifact.name, list(artifact.archs))


def export_runtime(folder: Path) -> dict[str, Any]:
    return _record(wheel.write_wheel(folder), wheel.NAME, [])


def _record(path: Path, name: str, archs: list[str]) -> dict[str, Any]:
    return {"path": str(path), "name": name, "archs": archs, "bytes": path.stat().st_size}
