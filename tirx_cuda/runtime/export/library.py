"""One kernel as a shared library that `tvm_ffi.load_module` loads: its host function, and its cubin."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import tvm_ffi

from tirx_cuda.compiler.program import Program
from tirx_cuda.errors import BuildError
from tirx_cuda.files import reporting
from tirx_cuda.loader.manifest import Library
from tirx_cuda.registry import compat
from tirx_cuda.runtime import gpu

_LINKERS = ("ld", "ld.lld", "cc")
_OVERHEAD = 1 << 15  # bytes; more than the headers and padding of an object file or a library


def link(program: Program) -> Library:
    linker = _linker()
    module, device = gpu.modules(program, str.encode)
    module.import_module(device)
    with reporting("a temporary file in TMPDIR"), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        holder = _holding(compat.packed_with_cubin(module, program.cubin), module, folder / "device.ll")
        size = (folder / "host.o").write_bytes(_object_file(module))
        size += (folder / "device.o").write_bytes(_object_file(holder))
        (folder / "kernel.so").write_bytes(bytes(size + _OVERHEAD))  # so that the linker will have room
        command = [*linker, "-shared", "-s", "-o", "kernel.so", "host.o", "device.o"]
        try:
            subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", None) or error
            raise BuildError(f"{shlex.join(linker)} cannot link {program.name}: {reason}") from None
        return Library(program.name, (folder / "kernel.so").read_bytes())


def _linker() -> list[str]:
    chosen = shlex.split(os.environ.get("LD", "")) or [*filter(shutil.which, _LINKERS)][:1]
    if not chosen:
        raise BuildError(
            f"exporting needs a linker, but none of {', '.join(_LINKERS)} is on PATH; "
            "install binutils, or set LD"
        )
    return chosen


def _holding(data: bytes, host: Any, path: Path) -> Any:
    """An LLVM module that holds these bytes where tvm-ffi looks for a library's imported modules."""
    lines = [line for line in host.inspect_source("ll").splitlines() if line.startswith("target ")]
    escaped = data.hex("\\")
    lines.append(f'@__tvm_ffi__library_bin = constant [{len(data)} x i8] c"\\{escaped}", align 8')
    path.write_text("\n".join(lines))
    return tvm_ffi.load_module(path, keep_module_alive=False)


def _object_file(module: Any) -> bytes:
    """LLVM ends the process if a write fails. So it writes to memory, once we know that it may."""
    with open(os.memfd_create("object"), "rb") as file:
        os.ftruncate(file.fileno(), len(module.inspect_source("ll")) + _OVERHEAD)  # meets any RLIMIT_FSIZE
        module.write_to_file(f"/proc/self/fd/{file.fileno()}", "o")
        return file.read()
