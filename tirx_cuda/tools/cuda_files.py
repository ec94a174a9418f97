"""One kernel in a file of CUDA C++: its code, its resources, and where its work goes."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tirx_cuda import emulator
from tirx_cuda.compiler import nvrtc, toolkit
from tirx_cuda.compiler.diagnosis import source_name
from tirx_cuda.dtypes import DTYPES
from tirx_cuda.registry.syntax import strip_comments
from tirx_cuda.runtime.gpu import target_arch
from tirx_cuda.tools.inspection import MOST_ELEMENTS, by_line, parse_sizes
from tirx_cuda.tools.user_files import UserFile, UserFileError, split_target

SUFFIXES = (".cu", ".cuh")

_QUALIFIERS = re.compile(r"\b(?:const|volatile|__restrict__|__restrict|__grid_constant__|std::)")
_TYPES = {dtype.cuda: dtype.tvm for dtype in DTYPES.values() if dtype.lanes == 1} | {
    **{f"{name}_t": name for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))},
    "half": "float16",
    "nv_bfloat16": "bfloat16",
    "char": "int8",
    "unsigned char": "uint8",
    "int": "int32",
    "unsigned": "uint32",
    "unsigned int": "uint32",
    "long": "int64",
    "long long": "int64",
    "size_t": "uint64",
}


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
    geometry: Geometry,
) -> dict[str, Any]:
    """`target` is `FILE` or `FILE:NAME`. `inputs` is `FILE.py:FUNCTION`, which makes the arguments."""
    path, name = split_target(target)
    if inputs and sizes:
        raise UserFileError("pass --set or --inputs, not both")
    source, chosen = _read(path), target_arch(arch)
    compiled = nvrtc.compile_file(path, source, chosen, fast_math)
    entry = _entry(path, name, compiled.ptx)
    block = _sizes("--block", geometry.block) if geometry.block else None
    log = compiled.log.partition(f"entry function '{entry}'")[2].partition("entry function")[0]

    def count(pattern: str) -> int:
        return sum(map(int, re.findall(pattern, log)))

    registers, shared = count(r"Used (\d+) registers"), count(r"(\d+) bytes smem") + geometry.shared_bytes
    threads = math.prod(block) if block else None
    report = {
        "name": source_name(entry),
        "arch": chosen.name,
        "resources": {
            "registers": registers,
            "spill_bytes": count(r"(\d+) bytes spill"),
            "shared_bytes": shared,
            "stack_bytes": count(r"(\d+) bytes stack frame"),
            "threads": threads,
            "occupancy": threads and chosen.occupancy(threads, registers, shared),
        },
        "rules": {},
        "cuda": source,
        "ptx": compiled.ptx,
        "sass": toolkit.disassemble(compiled.cubin),
    }
    if not (profile or inputs or sizes):
        return report
    if block is None:
        raise UserFileError(
            "the profile needs the launch's shape: pass --block 128, and --grid for more blocks"
        )
    grid, parameters = _sizes("--grid", geometry.grid or "1"), _parameters(source, source_name(entry))
    if inputs:
        args = _given_arguments(inputs)
    else:
        args = _made_up_arguments(parameters, parse_sizes(sizes), math.prod(grid) * math.prod(block))
    names = list(parameters) if len(parameters) == len(args) else None
    counts = emulator.launch(
        compiled.ptx, entry, grid, block, args, geometry.shared_bytes, names=names, source=source
    )
    return report | {"profile": by_line([counts], str(path))}


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise UserFileError(f"{path}: {'no such file' if not path.exists() else error.strerror}") from None


def _entry(path: Path, name: str, ptx: str) -> str:
    entries = re.findall(r"^(?:\.\w+ )*\.entry ([\w$]+)", ptx, re.M)
    found = [entry for entry in entries if name in ("", entry, source_name(entry))]
    if len(found) == 1:
        return str(found[0])
    if not entries:
        raise UserFileError(
            f"{path} defines no __global__ function; a template needs an explicit instantiation"
        )
    short = [source_name(entry) for entry in entries]
    choices = [
        plain if short.count(plain) == 1 else entry for plain, entry in zip(short, entries, strict=True)
    ]
    problem = "has several kernels" if found else f"has no kernel called {name}"
    raise UserFileError(f"{path} {problem}; write {path}:NAME with one of {', '.join(sorted(choices))}")


def _sizes(option: str, text: str) -> list[int]:
    if not re.fullmatch(r"[1-9][0-9]{0,9}(?:x[1-9][0-9]{0,9}){0,2}", text):
        raise UserFileError(f"{option} takes up to three sizes joined by x, such as 32x8, not {text!r}")
    return [int(size) for size in text.split("x")]


def _parameters(source: str, kernel: str) -> dict[str, str]:
    """The C++ type of each, by name."""
    head = re.search(
        rf"__global__[^;{{]*?\b{re.escape(kernel)}\s*\(([^;{{]*)\)\s*\{{", strip_comments(source)
    )
    listed = _QUALIFIERS.sub("", head[1]).split(",") if head else []
    found = (re.fullmatch(r"(.*[\s*])(\w+)\s*(\[\w*\])?", text.strip(), re.S) for text in listed)
    return {m[2]: " ".join(m[1].replace("*", " * ").split()) + " *" * bool(m[3]) for m in found if m}


def _given_arguments(inputs: str) -> list[Any]:
    path, maker = split_target(inputs)
    if not maker:
        raise UserFileError(f"for a CUDA file, --inputs takes FILE.py:FUNCTION, not {inputs!r}")
    return [a.cpu() if isinstance(a, torch.Tensor) else a for a in UserFile(path).positional_arguments(maker)]


def _made_up_arguments(parameters: dict[str, str], given: dict[str, float], threads: int) -> list[Any]:
    """Random floats and zero integers. Unless it is given, an array's length is the number of threads."""
    if unknown := given.keys() - parameters.keys():
        raise UserFileError(f"--set names {', '.join(sorted(unknown))}, which the kernel does not take")
    generator = torch.Generator().manual_seed(0)
    args: list[Any] = []
    for name, declared in parameters.items():
        dtype = getattr(torch, _TYPES.get(declared.removesuffix(" *"), ""), None)
        if dtype is None:
            raise UserFileError(f"cannot make up {name}, a {declared}; use --inputs FILE.py:FUNCTION")
        value = given.get(name, float(threads) if declared.endswith("*") else None)
        if value is None:
            raise UserFileError(f"the profile needs {name}: pass --set {name}=NUMBER, or use --inputs")
        if not declared.endswith("*"):
            args.append(value if dtype.is_floating_point or not value.is_integer() else int(value))
        elif value.is_integer() and 0 <= value <= MOST_ELEMENTS:
            args.append((torch.randn(int(value), generator=generator) * dtype.is_floating_point).to(dtype))
        else:
            raise UserFileError(f"{name} cannot have {value:g} elements; the most is {MOST_ELEMENTS:,}")
    return args
