"""Build a library kernel, check it against torch, and time it on a GPU or count its work without one."""

import math
from typing import Any

import torch
from tvm import ir

import tirx_cuda
from tirx_cuda import emulator
from tirx_cuda.arch import Arch
from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels.op import BENCHMARKS, FLOATS, OPS, Op, Shape
from tirx_cuda.runtime.gpu import target_arch
from tirx_cuda.runtime.kernel import build
from tirx_cuda.runtime.timing import time_on_gpu
from tirx_cuda.tools import inspection, user_files
from tirx_cuda.tools.roofline import reference_gpu
from tirx_cuda.tools.user_files import UserFile, UserFileError

_DTYPES = {name_of(dtype): dtype for dtype in FLOATS} | {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
}
# In units of the output type's epsilon. A float32 result also shows the error of float32 arithmetic,
# which grows as the root of the number of terms that are added one after another.
_TOLERANCE = {torch.float32: 32.0, torch.float16: 2.0, torch.bfloat16: 2.0}
_SHAPED_LIKE = ("softmax", "gemm", "attention")  # whose axes a shape gives when no kernel is named
_MOST_ELEMENTS = 1 << 48  # far beyond any GPU, and within what torch can count
_MOST_EMULATED_ELEMENTS = 1 << 27
_FLOPS_PER_ELEMENT = 256  # that take the emulator about as long


def select(names: list[str], dtype_name: str, shape: str | None, arch: str | None) -> list[str]:
    """The kernels named, or else all that take these options."""
    if unknown := [name for name in names if name not in BENCHMARKS]:
        raise LaunchError(f"no kernel called {unknown[0]!r}; choose from {', '.join(sorted(BENCHMARKS))}")
    target = target_arch(arch)
    usual = {len(axes): axes for axes in (BENCHMARKS[name].axes for name in _SHAPED_LIKE)}
    fitting = [
        name
        for name, case in sorted(BENCHMARKS.items())
        if _DTYPES.get(dtype_name) in case.dtypes
        and target.has(case.oldest)
        and (shape is None or case.axes == usual.get(len(shape.lower().split("x"))))
    ]
    return names or fitting or sorted(BENCHMARKS)  # if none fits, running the first says why


def run(
    name: str, dtype_name: str, shape: str | None, arch_name: str | None, gpu: str | None = None
) -> dict[str, Any]:
    """The estimate for `gpu` is of the full size, even where the check must be of a smaller one."""
    if dtype_name not in _DTYPES:
        raise LaunchError(f"unknown dtype {dtype_name!r}; choose from {', '.join(_DTYPES)}")
    case, dtype, has_gpu = BENCHMARKS[name], _DTYPES[dtype_name], torch.cuda.is_available()
    arch = target_arch(arch_name)
    sizes = _sizes(name, shape) if shape else case.on_gpu if has_gpu else case.in_emulator
    if math.prod(sizes) > _MOST_ELEMENTS:
        raise LaunchError(f"{name}: {shape} is too large for any GPU; choose a smaller --shape")
    estimated = sizes if shape else case.on_gpu
    work = sum(x.numel() for x in case.blanks(dtype, *sizes)) + case.flops(*sizes) // _FLOPS_PER_ELEMENT
    if not has_gpu and work > _MOST_EMULATED_ELEMENTS:
        if not gpu:
            raise LaunchError(f"{name}: {shape} is too large to emulate; choose a smaller --shape")
        sizes = case.in_emulator
    generator = torch.Generator("cuda" if has_gpu else "cpu").manual_seed(0)
    inputs = case.inputs(
        lambda *s: torch.randn(s, generator=generator, device=generator.device).to(dtype), *sizes
    )

    expected = (case.exact or case.reference)(*(x.double() if x.is_floating_point() else x for x in inputs))
    out = torch.full_like(expected, torch.nan, dtype=dtype, memory_format=torch.contiguous_format)
    with emulator.record() as profiles:
        OPS[name].function(*inputs, arch=arch.name, out=out)
    used = OPS[name].launches(*inputs, arch=arch.name, out=out).kernels
    error = error_of(out, expected, case.error_floor)
    resources = max((kernel.resources for kernel in used), key=lambda r: r.registers)
    record = {
        "name": name,
        "shape": dict(zip(case.axes, sizes, strict=True)),
        "dtype": name_of(dtype),
        "arch": arch.name,
        "device": torch.cuda.get_device_name() if has_gpu else "emulator",
        "passed": error
        <= _TOLERANCE[dtype] * case.roundings + (dtype == torch.float32) * 2 * math.sqrt(case.terms(*sizes)),
        "error_in_epsilons": error,
        "registers": resources.registers,
        "spill_bytes": resources.spill_bytes,
        "occupancy": arch.occupancy(resources.threads or 1, resources.registers, resources.shared_bytes),
        "bytes": sum(tensor.nbytes for tensor in (*inputs, out)),
        "flops": case.flops(*sizes),
    }
    if gpu:
        blanks = case.blanks(dtype, *estimated)
        summary = tirx_cuda.estimate(OPS[name].function, *blanks, gpu=gpu).summary()
        record["estimate"] = summary | {"shape": dict(zip(case.axes, estimated, strict=True))}
    if not has_gpu:
        return record | _counts(profiles, arch, record)
    return record | (_times(OPS[name], inputs, out, arch, record) if record["passed"] else {})


def run_own(
    target: str, arch: str | None, inputs: str | None, sizes: list[str], gpu: str | None
) -> dict[str, Any]:
    """A kernel in a user's file, or with `inputs` any function of it. Nothing checks its results."""
    path, name = user_files.split_target(target)
    if not (gpu or torch.cuda.is_available()):
        raise UserFileError(f"there is no GPU to time {target} on; pass --gpu for an estimate")
    if inputs and sizes:
        raise UserFileError("pass --set or --inputs, not both")
    file = UserFile(path)
    is_function = (
        bool(inputs) and callable(file.names.get(name)) and not isinstance(file.names[name], ir.Node)
    )
    found = file.function(name) if is_function else inspection.find_kernel(file, name)
    function = build(found, arch) if isinstance(found, ir.Node) else found
    if inputs:
        args = file.positional_arguments(inputs)
    else:
        args = inspection.made_up_arguments(
            found, inspection.parse_sizes(sizes), not torch.cuda.is_available()
        )
    record: dict[str, Any] = {"name": target}
    with user_files.running(path):
        if gpu:
            record["estimate"] = tirx_cuda.estimate(function, *args, gpu=gpu).summary()
        if torch.cuda.is_available():
            moved = [each.cuda() if isinstance(each, torch.Tensor) else each for each in args]
            timing = time_on_gpu(lambda: function(*moved), torch.device("cuda", torch.cuda.current_device()))
            record |= {"device": torch.cuda.get_device_name(), "timing": {"median_us": timing.median_us}}
    return record


def error_of(actual: torch.Tensor, expected: torch.Tensor, floor: float) -> float:
    """The largest relative error, in epsilons. Values under `floor` times the typical size count as that."""
    info = torch.finfo(actual.dtype)
    scale = expected.abs().clamp(min=max(floor * expected.square().mean().sqrt().item(), info.tiny))
    return ((actual.double() - expected).abs() / scale).nan_to_num(nan=info.max).max().item() / info.eps


def _sizes(name: str, shape: str) -> Shape:
    parts, axes = shape.lower().split("x"), BENCHMARKS[name].axes
    if len(parts) != len(axes) or not all(part.isdecimal() and int(part) > 0 for part in parts):
        example = "x".join(map(str, BENCHMARKS[name].in_emulator))
        raise LaunchError(f"{name} takes --shape {' x '.join(axes)}, such as {example}; got {shape!r}")
    return tuple(map(int, parts))


def _counts(profiles: list[emulator.Profile], arch: Arch, record: dict[str, Any]) -> dict[str, Any]:
    counters = ("warp_instructions", "global_bytes_read", "global_bytes_written", "global_sectors")
    gpu = reference_gpu(arch)
    return {
        "emulator_counts": {
            c: sum(getattr(p, c) for p in profiles) for c in (*counters, "shared_bank_conflicts")
        },
        "roofline": {"gpu": gpu.name, "bound_us": gpu.bound_us(record["bytes"], record["flops"])},
    }


def _times(
    op: Op, inputs: list[torch.Tensor], out: torch.Tensor, arch: Arch, record: dict[str, Any]
) -> dict[str, Any]:
    def median(call: Any) -> float:
        return time_on_gpu(call, out.device).median_us

    source = torch.zeros(max(record["bytes"] // 2, 1), dtype=torch.uint8, device=out.device)
    destination = torch.empty_like(source)  # a copy that moves as many bytes as the kernel does
    case, ours = BENCHMARKS[op.name], median(lambda: op.function(*inputs, arch=arch.name, out=out))
    times: dict[str, Any] = {
        "median_us": ours,
        "gigabytes_per_second": record["bytes"] / ours / 1e3,
        "teraflops": record["flops"] / ours / 1e6,
        "share_of_copy_bandwidth": median(lambda: destination.copy_(source)) / ours,
        "torch_eager_runs": case.peer,
        "torch_eager_us": median(lambda: case.reference(*inputs)),
    }
    try:
        compiled = torch.compile(case.reference, dynamic=False)
        times["torch_compile_us"] = median(lambda: compiled(*inputs))
    except Exception as error:  # it needs Triton and a C compiler, which we do not
        times |= {"torch_compile_us": None, "torch_compile_error": str(error).strip().partition("\n")[0]}
    return {"timing": times}
