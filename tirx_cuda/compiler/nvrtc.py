"""CUDA source to PTX and a cubin, with no driver and no toolkit."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from tirx_cuda.arch import Arch
from tirx_cuda.compiler import diagnosis, includes, toolkit
from tirx_cuda.errors import BuildError

FILE_NAME = "kernel.cu"

# `-minimal` leaves these out of NVRTC's built-in header.
_NEEDS_FULL_HEADER = re.compile(r"cuda[A-Z]|tex\dD|surf\dD|Cubemap|<cuda/|<cub/|<cooperative_groups")
# Host headers that CUDA C++ includes by habit, for what NVRTC has built in or libcu++ provides.
_INTEGERS = "".join(
    f"using cuda::std::{sign}int{size}_t;\n" for sign in ("", "u") for size in (8, 16, 32, 64, "ptr")
)
_C_HEADERS = {
    **dict.fromkeys(["assert", "stddef", "stdio", "stdlib", "string"], ""),
    "float": "#include <cuda/std/cfloat>\n",
    "limits": "#include <cuda/std/climits>\n",
    "math": "#define INFINITY __int_as_float(0x7f800000)\n#define NAN __int_as_float(0x7fffffff)\n",
    "stdint": f"#include <cuda/std/cstdint>\n{_INTEGERS}",
}
_REDEFINED = re.compile(r"^(.+?)\(\d+\): warning #47-D: incompatible redefinition of macro", re.M)


@dataclass(frozen=True)
class Compiled:
    source: str
    ptx: str
    cubin: bytes
    log: str  # with ptxas's report of each kernel's resources


def options(source: str, arch: Arch, fast_math: bool) -> list[str]:
    """Everything that decides the result, besides the source and the toolkit."""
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
    """Compiles a generated module. Its path is at the root, or the cubin would name the working directory."""
    here = ["-I."] if includes.may_name_user_file(source) else []
    return _compile(source, f"/{FILE_NAME}", FILE_NAME, arch, [*options(source, arch, fast_math), *here], {})


def compile_file(path: Path, source: str, arch: Arch, fast_math: bool = False) -> Compiled:
    """Compiles device code that someone wrote for nvcc."""
    flags = [flag for flag in options(source, arch, fast_math) if flag != "--minimal"]
    headers = {name: text for stem, text in _C_HEADERS.items() for name in (f"{stem}.h", f"c{stem}")}
    return _compile(source, os.path.abspath(path), str(path), arch, flags, headers)


def _compile(
    source: str, path: str, name: str, arch: Arch, flags: list[str], headers: dict[str, str]
) -> Compiled:
    """`name` is what reports call the source at `path`."""
    folders = [str(folder) for folder in toolkit.include_folders()]
    flags = [*flags, *(f"-I{folder}" for folder in folders)]
    texts, names = [text.encode() for text in headers.values()], [header.encode() for header in headers]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), os.fsencode(path), len(headers), texts, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [os.fsencode(flag) for flag in flags])
        log = _text(_fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
        log = re.sub(rf"(?<!\S){re.escape(path)}", lambda _: name, log)
        ptx = _text(_fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)).replace(
            f'"{path}"', f'"{name}"'
        )
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise diagnosis.compiler_error(log or status.name, name, source, ptx, arch)
        if not headers:
            _refuse_redefinitions(log, (name, *folders), source, arch)
        cubin = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return Compiled(source, ptx, _without_folders(cubin, ptx), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _refuse_redefinitions(log: str, exempt: tuple[str, ...], source: str, arch: Arch) -> None:
    """NVRTC only warns when one intrinsic's header changes a macro of another's."""
    for match in _REDEFINED.finditer(log):
        if not match[1].startswith(exempt):
            as_error = log[match.start() :].replace("warning #47-D", "error", 1)
            error = diagnosis.compiler_error(as_error, FILE_NAME, source, "", arch)
            advice = "A header serves the whole module: rename the macro, or define it in `helpers`."
            raise BuildError(f"{error}\n{advice}", log)


def _without_folders(cubin: bytes, ptx: str) -> bytes:
    """A cubin's table of lines names the folder of each header, which an artifact must not give away."""
    for path in re.findall(r'\.file\s+\d+\s+"(/.{8,})/[^/\n]*"', ptx[ptx.find("\t.file") :]):
        folder = os.fsencode(path)
        cubin = cubin.replace(folder + b"\0", b"include".rjust(len(folder), b"/") + b"\0")
    return cubin


def _fetch(program: Any, get_size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
    buffer = bytearray(get_size(program)[1] or 0)
    if buffer:
        get(program, buffer)
    return bytes(buffer)


def _text(data: bytes) -> str:
    return data.replace(b"\0", b"").decode(errors="replace")
