"""CUDA source to PTX and a cubin, with no driver and no toolkit."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cuda.bindings import nvrtc

from tirx_cuda.arch import Arch
from tirx_cuda.compiler import toolkit
from tirx_cuda.errors import BuildError
from tirx_cuda.registry.sources import owner_of_line
from tirx_cuda.registry.table import CODEGEN_REGISTRY

FILE_NAME = "kernel.cu"

# `-minimal` leaves these out of NVRTC's built-in header.
_NEEDS_FULL_HEADER = re.compile(r"cuda[A-Z]|tex\dD|surf\dD|Cubemap|<cuda/|<cub/|<cooperative_groups")


@dataclass(frozen=True)
class Compiled:
    source: str
    ptx: str
    cubin: bytes
    log: str  # with ptxas's report of each kernel's resources


def options(source: str, arch: Arch, fast_math: bool) -> list[str]:
    """Everything that decides the result, besides the source and the wheels' versions."""
    return [
        f"--gpu-architecture={arch}",
        "--std=c++17",
        "--device-as-default-execution-space",  # these two as in TVM, whose helpers may rely on them
        "--device-int128",
        "--generate-line-info",  # lets the emulator and profilers quote CUDA lines
        "--no-cache",  # NVRTC's own cache would initialise the driver
        "--diag-suppress=177,550",  # unused variables, of which TVM writes many
        "--ptxas-options=--verbose",
        *([] if _NEEDS_FULL_HEADER.search(source) else ["--minimal"]),
        *(["--use_fast_math"] if fast_math else []),
    ]


def compile_source(source: str, arch: Arch, fast_math: bool = False) -> Compiled:
    flags = [*options(source, arch, fast_math), *(f"-I{folder}" for folder in toolkit.include_folders())]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), FILE_NAME.encode(), 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = _text(_fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        ptx = _text(_fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
        ptx = ptx.replace(os.path.abspath(FILE_NAME), FILE_NAME)  # there is no such file
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise BuildError(_explain(log or status.name, source, ptx, arch))
        return Compiled(source, ptx, _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
    buffer = bytearray(get_size(program)[1] or 0)
    if buffer:
        get(program, buffer)
    return bytes(buffer)


def _text(data: bytes) -> str:
    return data.replace(b"\0", b"").decode(errors="replace")


def _explain(log: str, source: str, ptx: str, arch: Arch) -> str:
    """The compiler's message, after the names of the intrinsics whose source it points to."""
    lines = [int(n) for n in re.findall(rf"{re.escape(FILE_NAME)}\((\d+)\): (?:catastrophic )?error", log)]
    ptx_lines, quotes = ptx.splitlines(), []
    for number in map(int, re.findall(r"ptxas .*?line (\d+); (?:error|fatal)", log)):
        quotes += [f"line {number} of the PTX: {text.strip()}" for text in ptx_lines[number - 1 : number]]
        lines += _cuda_lines(ptx_lines[:number])
    owners = [owner_of_line(source, line) for line in lines]
    for length, name in re.findall(r"Unresolved extern function '(?:_Z(\d+))?(\w+)'", log):
        symbol = name[: int(length)] if length else name  # a C++ symbol goes on with its parameters' types
        owners += [
            owner_of_line(source, n) for n, text in enumerate(source.splitlines(), 1) if symbol in text
        ]
    if not any(owners):  # the call itself is wrong, so the error is on a line of the kernel
        owners = [_owner_of_callee(source, line) for line in lines]
    blamed = [f"{name} ({CODEGEN_REGISTRY[name].origin})" for name in dict.fromkeys(owners) if name]
    subject = " and ".join(blamed) or "the kernel"
    report = [line for line in log.strip().splitlines() if not line.startswith("ptxas info")]
    return "\n".join([f"{subject} does not compile for {arch}:", *report, *dict.fromkeys(quotes)])


def _cuda_lines(ptx_before: list[str]) -> list[int]:
    """The CUDA lines that an instruction came from, through every level of inlining."""
    places = [
        re.findall(r"(\d+) (\d+) (\d+)", text) for text in ptx_before if text.lstrip().startswith(".loc")
    ]
    inlined_at = {found[0]: found[1] for found in places if len(found) > 1}
    chain = places[-1][:1] if places else []
    while chain and chain[-1] in inlined_at and inlined_at[chain[-1]] not in chain:
        chain.append(inlined_at[chain[-1]])
    return [int(line) for file, line, _ in chain if file == "1"]


def _owner_of_callee(source: str, line: int) -> str | None:
    text = "".join(source.splitlines()[line - 1 : line])
    for name in re.findall(r"(\w+)\(", text):
        first_mention = source.count("\n", 0, source.index(f"{name}(")) + 1
        if owner := owner_of_line(source, first_mention):
            return owner
    return None
