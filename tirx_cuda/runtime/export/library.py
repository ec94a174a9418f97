"""One kernel as a shared library that `tvm_ffi.load_module` loads: its host function, and its cubin."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from tirx_cuda.compiler import host
from tirx_cuda.compiler.program import Program
from tirx_cuda.errors import BuildError
from tirx_cuda.files import reporting
from tirx_cuda.loader.manifest import Library
from tirx_cuda.runtime import gpu
from tirx_cuda.tvm_compat.backend import packed_imports

_LINKERS = ("ld", "ld.lld", "cc")
_OVERHEAD = 1 << 15  # bytes; more than the headers and padding of an object file or a library


def link(program: Program, for_overlaps: bool = False) -> Library:
    """for_overlaps: hold a second cubin, for calls whose tensors share memory."""
    is_needed = for_overlaps and program.written and len(program.parameters) > 1
    other = _shared_library(program.for_overlapping_tensors()) if is_needed else None
    return Library(program.name, _shared_library(program), tuple(program.written), other)


def _shared_library(program: Program) -> bytes:
    linker, imports = _linker(), packed_imports(program.cuda_module)
    escaped = imports.hex("\\")
    exports = f"""
@__tvm_ffi__library_bin = constant [{len(imports)} x i8] c"\\{escaped}", align 8
"""
    if program.name != "main":
        exports += f'@__tvm_ffi_main = alias i32 (ptr, ptr, i32, ptr), ptr @"__tvm_ffi_{program.name}"'
    with reporting("a temporary file in TMPDIR"), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        size = (folder / "kernel.o").write_bytes(_object_file(gpu.host_module(program) + exports))
        (folder / "kernel.so").write_bytes(bytes(size + _OVERHEAD))  # so that the linker will have room
        command = [*linker, "-shared", "-s", "-o", "kernel.so", "kernel.o"]
        try:
            subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", None) or error
            raise BuildError(f"{shlex.join(linker)} cannot link {program.name}: {reason}") from None
        return (folder / "kernel.so").read_bytes()


def _linker() -> list[str]:
    chosen = shlex.split(os.environ.get("LD", "")) or [*filter(shutil.which, _LINKERS)][:1]
    if not chosen:
        raise BuildError(
            f"exporting needs a linker, but none of {', '.join(_LINKERS)} is on PATH; "
            "install binutils, or set LD"
        )
    return chosen


def _object_file(module: str) -> bytes:
    """LLVM ends the process if a write fails. So it writes to memory, once we know that it may."""
    with open(os.memfd_create("object"), "rb") as file:
        os.ftruncate(file.fileno(), len(module) + _OVERHEAD)  # meets any RLIMIT_FSIZE
        host.loaded(module).write_to_file(f"/proc/self/fd/{file.fileno()}", "o")
        return file.read()
