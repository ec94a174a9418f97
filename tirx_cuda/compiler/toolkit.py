"""The parts of the CUDA toolkit that NVIDIA's wheels carry: headers, the disassembler, the runtime."""

import functools
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from tirx_cuda.errors import BuildError

_ROOT = "nvidia/cu13"


@functools.cache
def wheel_path(distribution: str, relative: str) -> Path:
    try:
        path = Path(str(metadata.distribution(distribution).locate_file(f"{_ROOT}/{relative}")))
    except metadata.PackageNotFoundError:
        path = None
    if path is None or not path.exists():
        raise BuildError(f"{relative} of CUDA 13 is missing; run: pip install '{distribution}>=13,<14'")
    return path


@functools.cache
def version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def include_folders() -> list[Path]:
    folders = [
        wheel_path("nvidia-cuda-runtime", "include/cuda_fp16.h").parent,
        wheel_path("nvidia-cuda-crt", "include/crt").parent,
        wheel_path("nvidia-cuda-cccl", "include/cccl"),
    ]
    return list(dict.fromkeys(folders))


def disassemble(cubin: bytes, *more_options: str) -> str:
    options = ["--print-code", *more_options]
    tool = wheel_path("nvidia-cuda-nvdisasm", "bin/nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        result = subprocess.run([tool, *options, path], capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildError(f"nvdisasm failed: {result.stderr.strip()}")
    return result.stdout
