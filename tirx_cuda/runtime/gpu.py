"""CUDA tensors: TVM's CUDA runtime launches our cubin.

tvm-ffi reads torch tensors in place and takes torch's current stream from them. A launch never synchronises,
and allocates only in its stream's order, so a CUDA graph can capture it.
"""

from collections.abc import Callable
from typing import Any

import torch
import tvm_ffi

from tirx_cuda.arch import DEFAULT_ARCH, Arch, best_for, get_arch
from tirx_cuda.compiler import host, launches
from tirx_cuda.compiler.program import Program
from tirx_cuda.errors import ArchError
from tirx_cuda.loader import driver

# What a host function asks of the driver directly. In IR, since an artifact holds it too.
# TVM's own workspaces come from a pool that would hand one out again while another stream still uses it.
_WORKSPACES = f"""
@{host.ALLOCATE} = internal global ptr @allocate
@{host.FREE} = internal global ptr @release
@error.kind = private constant [13 x i8] c"RuntimeError\\00"
@error.text = private constant [41 x i8] c"the driver cannot allocate the workspace\\00"
declare ptr @TVMFFIEnvGetStream(i32, i32)
declare void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)
declare i32 @cuMemAllocAsync(ptr, i64, ptr)
declare i32 @cuMemFreeAsync(ptr, ptr)

define internal ptr @allocate(i32 %type, i32 %device, i64 %size, i32 %code, i32 %bits) {{
  %memory.at = alloca ptr
  %stream = call ptr @TVMFFIEnvGetStream(i32 %type, i32 %device)
  %not.empty = call i64 @llvm.umax.i64(i64 %size, i64 1)
  %status = call i32 @cuMemAllocAsync(ptr %memory.at, i64 %not.empty, ptr %stream)
  %is.good = icmp eq i32 %status, 0
  br i1 %is.good, label %good, label %bad
good:
  %memory = load ptr, ptr %memory.at
  ret ptr %memory
bad:
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @error.kind, ptr @error.text)
  ret ptr null
}}

; It fails only in a broken context, which the next call reports.
define internal i32 @release(i32 %type, i32 %device, ptr %memory) {{
  %stream = call ptr @TVMFFIEnvGetStream(i32 %type, i32 %device)
  call i32 @cuMemFreeAsync(ptr %memory, ptr %stream)
  ret i32 0
}}
"""
_SHARED_MEMORY = f"""
@claimed = internal global [KERNELS x [32 x i8]] zeroinitializer ; TVM's runtime has at most 32 GPUs
declare i32 @cuCtxGetDevice(ptr)
declare i32 @cuDeviceGetAttribute(ptr, i32, i32)

define internal i32 @current_device() {{
  %device.at = alloca i32
  store i32 0, ptr %device.at
  call i32 @cuCtxGetDevice(ptr %device.at)
  %device = load i32, ptr %device.at
  ret i32 %device
}}

define internal i64 @{launches.SHARED_TO_CLAIM}(i32 %kernel) {{
  %most.at = alloca i32
  store i32 0, ptr %most.at
  %device = call i32 @current_device()
  %flag.at = getelementptr [32 x i8], ptr @claimed, i32 %kernel, i32 %device
  %flag = load atomic i8, ptr %flag.at acquire, align 1
  %is.first = icmp eq i8 %flag, 0
  br i1 %is.first, label %first, label %done
first:
  call i32 @cuDeviceGetAttribute(ptr %most.at, i32 97, i32 %device) ; MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
  br label %done
done:
  %most = load i32, ptr %most.at
  %wide = zext i32 %most to i64
  ret i64 %wide
}}

define internal i32 @{launches.SHARED_CLAIMED}(i32 %kernel) {{
  %device = call i32 @current_device()
  %flag.at = getelementptr [32 x i8], ptr @claimed, i32 %kernel, i32 %device
  store atomic i8 1, ptr %flag.at release, align 1
  ret i32 0
}}
"""
# Drivers up to CUDA 13.1 may set a bit that is wrong on Blackwell for a tensor of under 128 KiB. CUTLASS and
# Triton clear it in the same cases.
_TENSOR_MAPS = f"""
declare i32 @cuDriverGetVersion(ptr)

define internal i32 @{launches.MEND_TENSOR_MAP}(ptr %map, i64 %last) {{
  %version.at = alloca i32
  store i32 0, ptr %version.at
  call i32 @cuDriverGetVersion(ptr %version.at)
  %version = load i32, ptr %version.at
  %is.old = icmp sle i32 %version, 13010
  %is.small = icmp slt i64 %last, {128 * 1024 - 1}
  %is.faulty = and i1 %is.old, %is.small
  %mask = select i1 %is.faulty, i64 {~(1 << 21)}, i64 -1
  %word.at = getelementptr i64, ptr %map, i64 1
  %word = load i64, ptr %word.at
  %mended = and i64 %word, %mask
  store i64 %mended, ptr %word.at
  ret i32 0
}}
"""

# A cubin stays loaded for good: a CUDA graph may hold its kernels after their `Kernel` has gone, and
# unloading one changes the current device.
_loaded: dict[tuple[bytes, str], Callable[..., Any]] = {}

emulated: Arch | None = None  # inside `emulate`, the GPU that it provides


def default_arch(device: int | None = None) -> Arch:
    """The architecture of the GPU present, with its own extensions; without one, `DEFAULT_ARCH`."""
    if emulated:
        return emulated
    if not torch.cuda.is_available():
        return get_arch(DEFAULT_ARCH)
    major, minor = torch.cuda.get_device_capability(device)
    if (arch := best_for(10 * major + minor)) is None:
        raise ArchError(
            f"this GPU is sm_{major}{minor}, which runs none of our targets; pass arch= to emulate"
        )
    return arch


def target_arch(name: str | None, device: int | None = None) -> Arch:
    """The one called `name`, or with none the default."""
    return default_arch(device) if name is None else get_arch(name)


def launcher(program: Program) -> Callable[..., Any]:
    driver.load_runtime()
    if (key := (program.cubin, program.host)) not in _loaded:
        module = host.loaded(host_module(program))
        module.import_module(tvm_ffi.get_global_func("ffi.Module.load_from_bytes.cuda")(program.cuda_module))
        _loaded.setdefault(key, module[program.name])
    return driver.keeping_device(_loaded[key])


def host_module(program: Program) -> str:
    """The host function for a GPU, as LLVM IR."""
    routines = {
        host.ALLOCATE: _WORKSPACES,
        launches.SHARED_TO_CLAIM: _SHARED_MEMORY.replace("KERNELS", str(len(program.kernels))),
        launches.MEND_TENSOR_MAP: _TENSOR_MAPS,
    }
    return host.linked(program.host, routines)
