"""One kernel in a user's file: its code, its resources, and where its work goes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tvm
import tvm_ffi
from tvm import ir, tirx

import tirx_cuda
from tirx_cuda import emulator
from tirx_cuda.arch import get_arch
from tirx_cuda.compiler.lower import as_module, entry_of
from tirx_cuda.compiler.nvrtc import FILE_NAME
from tirx_cuda.runtime.kernel import Kernel, build
from tirx_cuda.source_map import SourceLine
from tirx_cuda.tools import user_files
from tirx_cuda.tools.user_files import UserFile, UserFileError
from tirx_cuda.tvm_compat.ffi import crosses_ffi
from tirx_cuda.tvm_compat.nodes import dtype_of

COUNTERS = ("warp_instructions", "global_sectors", "shared_bank_conflicts")
MOST_ELEMENTS = 1 << 30
_MOST_SAMPLED = 1 << 24  # elements; an estimate is given a meta tensor for more


def inspect_kernel(
    target: str,
    arch: str | None,
    fast_math: bool,
    profile: bool,
    inputs: str | None,
    sizes: list[str],
    gpu: str | None = None,
) -> dict[str, Any]:
    """`target` is `FILE` or `FILE:NAME`. `inputs` names a function of the file that makes the arguments."""
    path, name = user_files.split_target(target)
    if inputs and sizes:
        raise UserFileError("pass --set or --inputs, not both")
    file = UserFile(path)
    found = find_kernel(file, name)
    if isinstance(found, Kernel) and (fast_math or arch not in (None, found.arch)):
        raise UserFileError(f"{target} is already built, for {found.arch}; name its @T.prim_func instead")
    kernel = found if isinstance(found, Kernel) else build(found, arch, fast_math)
    resources = kernel.resources
    occupancy = resources.threads and get_arch(kernel.arch).occupancy(
        resources.threads, resources.registers, resources.shared_bytes
    )
    report = {
        "name": kernel.name,
        "arch": kernel.arch,
        "resources": dataclasses.asdict(resources) | {"occupancy": occupancy},
        "rules": kernel.rules,
        "cuda": kernel.cuda_source,
        "ptx": kernel.ptx,
        "sass": kernel.sass,
    }
    if not (profile or inputs or sizes or gpu):
        return report
    if inputs is None:
        args = made_up_arguments(found, parse_sizes(sizes), is_sampled=bool(gpu) and not profile)
    else:
        args = on_cpu(file.positional_arguments(inputs))
    return report | examined(kernel, args, profile, gpu)


def on_cpu(args: list[Any]) -> list[Any]:
    return [a.cpu() if isinstance(a, torch.Tensor) and a.is_cuda else a for a in args]


def examined(
    launch: Callable[..., Any], args: list[Any], profile: bool, gpu: str | None, file: str = FILE_NAME
) -> dict[str, Any]:
    """Its estimate for `gpu`; and its profile, if that is asked for or there is no `gpu`."""
    found: dict[str, Any] = {"estimate": tirx_cuda.estimate(launch, *args, gpu=gpu)} if gpu else {}
    if profile or not gpu:
        with emulator.record() as profiles:
            launch(*args)
        found["profile"] = by_line(profiles, file)
    return found


def made_up_tensor(shape: list[int], dtype: torch.dtype, generator: torch.Generator, is_sampled: bool) -> Any:
    """Random floats and zero integers, which are valid as indices too. An estimate needs no large data."""
    if is_sampled and math.prod(shape) > _MOST_SAMPLED:
        return torch.empty(shape, dtype=dtype, device="meta")
    if math.prod(shape) > MOST_ELEMENTS:
        raise UserFileError(f"a tensor of shape {shape} is too large to emulate; choose smaller sizes")
    return (torch.randn(shape, generator=generator) * dtype.is_floating_point).to(dtype)


def by_line(profiles: list[emulator.Profile], file: str = FILE_NAME) -> dict[str, Any]:
    """Counts for each line of Python, of the CUDA kernel in `file` with what it inlines, and of PTX."""
    lines = [line for profile in profiles for line in profile.lines]

    def rows(place_of: Callable[[emulator.LineProfile], SourceLine | None]) -> list[dict[str, Any]]:
        groups: dict[SourceLine, list[emulator.LineProfile]] = {}
        for line in lines:
            groups.setdefault(place_of(line) or SourceLine("", 0), []).append(line)
        return [
            dataclasses.asdict(place)
            | {"intrinsics": sorted({line.intrinsic for line in group if line.intrinsic})}
            | _totals(group)
            for place, group in sorted(groups.items(), key=lambda item: item[0])
        ]

    def in_kernel(line: emulator.LineProfile) -> SourceLine | None:
        return next((place for place in reversed(line.sources) if place.file == file), None)

    ptx: dict[int, list[emulator.LineProfile]] = {}
    for line in lines:
        ptx.setdefault(line.line, []).append(line)
    return {
        "totals": _totals(lines),
        "python_lines": rows(lambda line: line.python) if any(line.python for line in lines) else [],
        "cuda_lines": rows(in_kernel),
        "ptx_lines": [
            {"line": number, "text": same[0].text, "cuda_line": getattr(in_kernel(same[0]), "line", 0)}
            | _totals(same)
            for number, same in ptx.items()
        ],
    }


def _totals(lines: list[emulator.LineProfile]) -> dict[str, int]:
    return {counter: sum(getattr(line, counter) for line in lines) for counter in COUNTERS}


def find_kernel(file: UserFile, name: str) -> Any:
    path = file.path
    found = {n: v for n, v in file.names.items() if isinstance(v, tirx.PrimFunc | ir.IRModule | Kernel)}
    functions = [n for n, v in found.items() if not isinstance(v, Kernel)] or list(found)
    if name in found or (not name and len(functions) == 1):
        return found[name or functions[0]]
    if not found:
        raise UserFileError(f"{path} has no @T.prim_func, module or Kernel at its top level")
    problem = f"has no kernel called {name}" if name else "has several kernels"
    raise UserFileError(f"{path} {problem}; write {path}:NAME with one of {', '.join(found)}")


def parse_sizes(sizes: list[str]) -> dict[str, float]:
    try:
        return {name: float(value) for name, value in (size.split("=") for size in sizes)}
    except ValueError:
        raise UserFileError(f"--set takes NAME=NUMBER, not {' '.join(sizes)!r}") from None


def made_up_arguments(found: Any, given: dict[str, float], is_sampled: bool) -> list[Any]:
    if isinstance(found, Kernel):
        raise UserFileError(
            "to profile a built Kernel, name a function that returns its arguments with --inputs"
        )
    unused, analyzer = set(given), tvm.sym.Analyzer()

    def value_of(var: tirx.Var) -> Any:
        if var.name not in given or not ir.is_prim_expr(var):
            raise UserFileError(
                f"the profile needs {var.name}: pass --set {var.name}=NUMBER, or use --inputs"
            )
        unused.discard(var.name)
        value, dtype = given[var.name], dtype_of(var)
        if "float" in dtype:
            return value
        least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not (value.is_integer() and least <= value <= most):
            raise UserFileError(f"--set {var.name}={value:g}: that is not of type {dtype}")
        return int(value)

    def extent(expr: Any) -> int:
        fill = crosses_ffi(lambda var: tirx.const(value_of(var), dtype_of(var)))
        known = tvm_ffi.structural_map(expr, (tirx.Var, fill))
        return max(0, int(analyzer.simplify(known)))

    generator, args = torch.Generator().manual_seed(0), []
    for parameter in entry_of(as_module(found)).params:
        if not tirx.is_buffer_var(parameter):
            args.append(value_of(parameter))
            continue
        shape, dtype = [extent(e) for e in parameter.ty.shape], getattr(torch, str(parameter.ty.dtype), None)
        if dtype is None:
            raise UserFileError(f"cannot make up a {parameter.ty.dtype} tensor; use --inputs")
        args.append(made_up_tensor(shape, dtype, generator, is_sampled))
    if unused:
        raise UserFileError(f"--set names {', '.join(sorted(unused))}, which the kernel does not take")
    return args
