"""One kernel in a file of CUDA C++: its code, its resources, and where its work goes."""

import functools
import math
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from tirx_cuda.arch import get_arch
from tirx_cuda.runtime.cuda_module import SUFFIXES as SUFFIXES
from tirx_cuda.runtime.cuda_module import CudaKernel, CudaModule, build_cuda
from tirx_cuda.runtime.signatures import Parameter
from tirx_cuda.tools.inspection import MOST_ELEMENTS, examined, made_up_tensor, on_cpu, parse_sizes
from tirx_cuda.tools.user_files import UserFile, UserFileError, split_target


@dataclass(frozen=True)
class Geometry:
    """What the text of a kernel does not say of its launch."""

    grid: str | None = None
    block: str | None = None
    shared_bytes: int = 0


def inspect_cuda(
    target: str,
    arch: str | None,
    fast_math: bool,
    profile: bool,
    inputs: str | None,
    sizes: list[str],
    gpu: str | None,
    geometry: Geometry,
) -> dict[str, Any]:
    """`target` is `FILE` or `FILE:NAME`. `inputs` is `FILE.py:FUNCTION`, which makes the arguments."""
    path, name = split_target(target)
    if inputs and sizes:
        raise UserFileError("pass --set or --inputs, not both")
    kernel = _chosen(build_cuda(path, arch, fast_math), path, name)
    block = _sizes("--block", geometry.block) if geometry.block else None
    threads, shared = block and math.prod(block), kernel.resources.shared_bytes + geometry.shared_bytes
    occupancy = threads and get_arch(kernel.arch).occupancy(threads, kernel.resources.registers, shared)
    resources = asdict(kernel.resources) | {"shared_bytes": shared, "threads": threads}
    report = {
        "name": kernel.name,
        "arch": kernel.arch,
        "resources": resources | {"occupancy": occupancy},
        "rules": {},
        "cuda": kernel.cuda_source,
        "ptx": kernel.ptx,
        "sass": kernel.sass,
    }
    if not (profile or inputs or sizes or gpu):
        return report
    if block is None:
        raise UserFileError(
            "the profile needs the launch's shape: pass --block 128, and --grid for more blocks"
        )
    grid = _sizes("--grid", geometry.grid or "1")
    if inputs:
        args = _given_arguments(inputs)
    else:
        count, is_sampled = math.prod(grid) * math.prod(block), bool(gpu) and not profile
        args = _made_up_arguments(kernel._parameters, parse_sizes(sizes), count, is_sampled)
    launch = functools.partial(kernel.launch, grid, block, shared_bytes=geometry.shared_bytes)
    return report | examined(launch, args, profile, gpu, str(path))


def _chosen(module: CudaModule, path: Path, name: str) -> CudaKernel:
    if name or len(module) == 1:
        return module[name or next(iter(module))]
    if not module:
        raise UserFileError(
            f"{path} defines no __global__ function; for a template, write {path}:NAME<ARGUMENTS>"
        )
    raise UserFileError(
        f"{path} has several kernels; write {path}:NAME with one of {', '.join(sorted(module))}"
    )


def _sizes(option: str, text: str) -> list[int]:
    if not re.fullmatch(r"[1-9][0-9]{0,9}(?:x[1-9][0-9]{0,9}){0,2}", text):
        raise UserFileError(f"{option} takes up to three sizes joined by x, such as 32x8, not {text!r}")
    return [int(size) for size in text.split("x")]


def _given_arguments(inputs: str) -> list[Any]:
    path, maker = split_target(inputs)
    if not maker:
        raise UserFileError(f"for a CUDA file, --inputs takes FILE.py:FUNCTION, not {inputs!r}")
    return on_cpu(UserFile(path).positional_arguments(maker))


def _made_up_arguments(
    parameters: list[Parameter], given: dict[str, float], threads: int, is_sampled: bool
) -> list[Any]:
    """Unless it is given, an array's length is the number of threads."""
    if unknown := given.keys() - {parameter.name for parameter in parameters}:
        raise UserFileError(f"--set names {', '.join(sorted(unknown))}, which the kernel does not take")
    generator = torch.Generator().manual_seed(0)
    args: list[Any] = []
    for parameter in parameters:
        name, declared = parameter.name, parameter.declared
        dtype = getattr(torch, parameter.dtype or "", None)
        if dtype is None:
            raise UserFileError(f"cannot make up {name}, a {declared}; use --inputs FILE.py:FUNCTION")
        value = given.get(name, float(threads) if parameter.is_pointer else None)
        if value is None:
            raise UserFileError(f"the profile needs {name}: pass --set {name}=NUMBER, or use --inputs")
        if not parameter.is_pointer:
            args.append(value if dtype.is_floating_point or not value.is_integer() else int(value))
        elif value.is_integer() and 0 <= value <= MOST_ELEMENTS:
            args.append(made_up_tensor([int(value)], dtype, generator, is_sampled))
        else:
            raise UserFileError(f"{name} cannot have {value:g} elements; the most is {MOST_ELEMENTS:,}")
    return args
