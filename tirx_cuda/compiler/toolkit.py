"""The parts of CUDA that a build uses: NVRTC, the headers and the disassembler.

`cuda.pathfinder` finds NVRTC and the runtime's headers, which usually come with torch. The other parts are
taken from their own wheels, which may be anywhere on `sys.path`: pathfinder would look only in site-packages,
and does not know of `crt`.
"""

import functools
import subprocess
import tempfile
from pathlib import Path

from cuda import pathfinder

from tirx_cuda.errors import BuildError
from tirx_cuda.loader.driver import installed


def _required(path: Path | str | None, distribution: str) -> Path:
    if path is None:
        raise BuildError(f"a part of CUDA 13 is missing; run: pip install '{distribution}>=13,<14'")
    return Path(path)


@functools.cache
def _in_wheel(distribution: str, relative: str) -> Path:
    return _required(installed(distribution, f"nvidia/cu13/{relative}"), distribution)


def _header_folders() -> tuple[Path, Path, Path]:
    return (
        _required(pathfinder.find_nvidia_header_directory("cudart"), "nvidia-cuda-runtime"),
        _in_wheel("nvidia-cuda-crt", "include/crt").parent,
        _in_wheel("nvidia-cuda-cccl", "include/cccl"),
    )


def include_folders() -> list[Path]:
    return list(dict.fromkeys(_header_folders()))


def identity() -> list[tuple[str, int, int]]:
    """For cache keys: the path, size and time of the NVRTC that is loaded, and of a header of each part."""
    runtime, crt, cccl = _header_folders()
    nvrtc = Path(pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path)
    files = nvrtc, runtime / "cuda_runtime.h", crt / "crt/host_defines.h", cccl / "cuda/std/version"
    return [(str(path), path.stat().st_size, int(path.stat().st_mtime)) for path in files]


def disassemble(cubin: bytes, *more_options: str) -> str:
    options = ["--print-code", *more_options]
    tool = _in_wheel("nvidia-cuda-nvdisasm", "bin/nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        result = subprocess.run([tool, *options, path], capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildError(f"nvdisasm failed: {result.stderr.strip()}")
    return result.stdout
