"""TVM's CUDA runtime: finding it, and explaining its errors."""

import ctypes
import functools
import re
import sys
import threading
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import tvm_ffi

from ..errors import DeviceError, Error, LaunchError
from .dlpack import DL_CUDA

LIBRARIES = ("libtvm_runtime.so", "libtvm_runtime_cuda.so")
# What the host function's checks raise, and tvm-ffi for an argument that it cannot convert.
ARGUMENT_ERRORS = (TypeError, ValueError, AssertionError, OverflowError, BufferError)

_COMPUTE_VERSION = 4  # in TVM's DeviceAttrKind
_TVM_FFI = (0, 1, 14)  # the release that TVM's libraries were built against
_loading = threading.Lock()


def installed(distribution: str, relative: str) -> Path | None:
    """A file of another package, found without importing it."""
    try:
        path = Path(str(metadata.distribution(distribution).locate_file(relative)))
    except metadata.PackageNotFoundError:
        return None
    return path if path.exists() else None


def library_folder() -> Path:
    """TVM's own comes first: a process that later imports TVM could not hold a second copy."""
    return installed("apache-tvm", "tvm/lib") or Path(__file__).parent / "lib"


@functools.cache
def load_runtime() -> ctypes.CDLL:
    """Returns CUDA's runtime. TVM skips its own in silence if that is not on the loader's path."""
    if tuple(map(int, re.findall(r"\d+", tvm_ffi.__version__)[:3])) < _TVM_FFI:
        needed = ".".join(map(str, _TVM_FFI))
        raise DeviceError(
            f"TVM's runtime needs apache-tvm-ffi {needed} or later, but {tvm_ffi.__version__} is installed. "
            "If another package pins that, as vLLM, SGLang and TileLang may, give each its own environment"
        )
    with _loading:
        try:
            libcuda()
            cudart = _cudart()
        except OSError as error:
            raise DeviceError(
                f"cannot load TVM's CUDA runtime, which needs a CUDA 13 driver: {error}"
            ) from error
        try:
            for name, proof in zip(LIBRARIES, ("runtime.GetDeviceAttr", "device_api.cuda"), strict=True):
                if not tvm_ffi.get_global_func(proof, allow_missing=True):
                    ctypes.CDLL(str(library_folder() / name), ctypes.RTLD_GLOBAL)
        except OSError as error:
            needs = "a CUDA 13 driver" if re.search(r": cu[A-Z]|libcuda", str(error)) else "another tvm-ffi"
            raise DeviceError(
                f"cannot load TVM's CUDA runtime beside apache-tvm-ffi {tvm_ffi.__version__}; "
                f"it may need {needs}: {error}"
            ) from error
    return cudart


@functools.cache
def libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # a host function calls it too


def _cudart() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcudart.so.13")  # torch's, if torch is loaded
    except OSError:
        if path := installed("nvidia-cuda-runtime", "nvidia/cu13/lib/libcudart.so.13"):
            return ctypes.CDLL(str(path))
        raise


def capability(device: int) -> int:
    """A GPU's compute capability, such as 90."""
    load_runtime()
    version = tvm_ffi.get_global_func("runtime.GetDeviceAttr")(DL_CUDA, device, _COMPUTE_VERSION)
    return int(str(version).replace(".", ""))


def keeping_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """A host function makes its tensors' GPU the current one, and would leave it so."""
    cudart, count = load_runtime(), ctypes.c_int()
    cudart.cudaGetDeviceCount(ctypes.byref(count))
    get_device = cudart.cudaGetDevice

    def call(*args: Any) -> Any:
        before, after = ctypes.c_int(), ctypes.c_int()
        get_device(ctypes.byref(before))
        try:
            return function(*args)
        finally:
            get_device(ctypes.byref(after))
            if after.value != before.value:
                _return_to(before.value)

    return call if count.value > 1 else function


def _return_to(device: int) -> None:
    """Choosing a GPU makes a context there, of hundreds of MiB. A new thread starts on GPU 0, used or not."""
    flags, is_active, torch = ctypes.c_uint(), ctypes.c_int(), sys.modules.get("torch")
    libcuda().cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(is_active))
    if is_active.value:
        load_runtime().cudaSetDevice(device)
    elif torch is not None and torch.cuda.is_initialized():
        torch.cuda._maybe_exchange_device(device)  # torch notes the choice, and acts on it when it must


def wait_for(device: int) -> None:
    """Waits until all that is queued on this GPU has run."""

    def wait() -> None:
        cudart.cudaSetDevice(device)
        if status := cudart.cudaDeviceSynchronize():
            raise DeviceError(f"GPU {device} reports CUDA error {status}")

    cudart = load_runtime()
    keeping_device(wait)()


def explain(error: Exception, name: str, arch: str) -> Error:
    """Our error for one of TVM's, from a launch on a GPU."""
    message = str(error).partition("// func_name=")[0].strip()  # TVM appends the source
    if isinstance(error, ARGUMENT_ERRORS):
        return LaunchError(f"{name}: {message}")
    if "NO_BINARY_FOR_GPU" in message:
        message += f"; it was built for {arch}, so build it again with this GPU's architecture"
    return DeviceError(f"{name}: {message}")
