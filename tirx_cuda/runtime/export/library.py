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
from tirx_cuda.loader.manifest import Library
from tirx_cuda.registry import compat
from tirx_cuda.runtime import gpu

_LINKERS = ("ld", "ld.lld", "cc")


def link(program: Program) -> Library:
    linker = _linker()
    module, device = gpu.modules(program, str.encode)
    module.import_module(device)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        module.write_to_file(str(folder / "host.o"), "o")
        _write_object(compat.packed_with_cubin(module, program.cubin), module, folder / "device.o")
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


def _write_object(data: bytes, host: Any, path: Path) -> None:
    """An object file that holds these bytes where tvm-ffi looks for a library's imported modules."""
    lines = [line for line in host.inspect_source("ll").splitlines() if line.startswith("target ")]
    escaped = data.hex("\\")
    lines.append(f'@__tvm_ffi__library_bin = constant [{len(data)} x i8] c"\\{escaped}", align 8')
    path.with_suffix(".ll").write_text("\n".join(lines))
    tvm_ffi.load_module(path.with_suffix(".ll"), keep_module_alive=False).write_to_file(str(path), "o")
