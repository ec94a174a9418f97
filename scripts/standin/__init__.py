"""A stand-in CUDA driver, so that the real GPU launch path can run on a machine with no GPU.

The loader reads its path when a process starts, so code that needs the stand-in runs in a child process
with `environment(folder)`. `Driver` only watches; `emulating.EmulatingDriver` also runs each launch.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from tirx_cuda.arch import parse_arch

_SOURCE = Path(__file__).with_name("driver.c")
_Hook = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))
_MAJOR_VERSION = 75  # cudaDevAttrComputeCapabilityMajor; the next is the minor
_CLUSTER_DIMENSION = 4  # CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION


def environment(folder: Path) -> dict[str, str]:
    """Compile the stand-in into `folder`, and return the environment of a process that loads it."""
    versions = folder / "cudart.map"
    versions.write_text("libcudart.so.13 { global: cuda*; };")
    runtime = ["-DCUDART", f"-Wl,--version-script={versions}", folder / "libcuda.so.1"]
    for name, flags in {"libcuda.so.1": [], "libcudart.so.13": runtime}.items():
        options = ["-O2", "-shared", "-fPIC", f"-Wl,-soname,{name}"]
        subprocess.run(["cc", *options, _SOURCE, *flags, "-o", folder / name], check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


def as_cuda(tensor: Any, device: int = 0) -> Any:
    """A torch tensor over the same CPU memory that claims to be on a GPU. Only its metadata is usable."""
    import torch

    _cuda_views()
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(address + 8)[:] = (2, device)  # DLTensor.device
    with mock.patch.object(torch.cuda, "_lazy_init"):
        return torch._C._from_dlpack(capsule)


with_properties = mock.patch(  # a decorator, for calls that choose their tiles by the GPU
    "torch.cuda.get_device_properties",
    mock.Mock(return_value=SimpleNamespace(name="stand-in", multi_processor_count=132)),
)


@functools.cache
def _cuda_views() -> Any:
    """A CPU build of torch has no views of CUDA tensors. The CPU's kernels serve, as they touch no data."""
    import torch

    library = torch.library.Library("aten", "IMPL")
    for op in () if torch.version.cuda else (torch.ops.aten.view.default, torch.ops.aten.as_strided.default):
        library.impl(op, functools.partial(op._op_dk, torch.DispatchKey.CPU), "CUDA")
    return library


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("pad", ctypes.c_int), ("value", ctypes.c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


@dataclass
class Launch:
    name: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    cluster: tuple[int, ...] | None
    shared_bytes: int
    stream: int
    device: int
    arguments: list[Any]


@dataclass
class Driver:
    """What the runtime asked for. `types` says how to read a kernel's arguments, as a cubin would."""

    types: list[Any] = field(default_factory=list)
    load_result: int = 0
    capabilities: tuple[int, ...] = (90,)  # of each GPU
    version: int = 13020
    calls: list[str] = field(default_factory=list)
    images: list[int] = field(default_factory=list)
    attributes: list[tuple[int, int]] = field(default_factory=list)
    tensor_maps: list[dict[str, Any]] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    workspaces: list[tuple[int, int]] = field(default_factory=list)  # size (0 for a free) and stream
    waits: list[int] = field(default_factory=list)  # the streams that were synchronised

    def answer(self, name: bytes, args: Any) -> int:
        self.calls.append(name.decode())
        if name == b"cudaGetDeviceCount":
            ctypes.c_int.from_address(args[0]).value = len(self.capabilities)
        if name == b"cudaDeviceGetAttribute":
            version = divmod(self.capabilities[args[2]], 10)
            ctypes.c_int.from_address(args[0]).value = version[args[1] - _MAJOR_VERSION]
        if name == b"cuDeviceGetAttribute":  # it is asked only for the most shared memory of a block
            most = parse_arch(f"sm_{self.capabilities[args[2]]}").shared_per_block
            ctypes.c_int.from_address(args[0]).value = most
        if name == b"cuDriverGetVersion":
            ctypes.c_int.from_address(args[0]).value = self.version
        if name in (b"cuMemAllocAsync", b"cuMemFreeAsync"):
            self.workspaces.append((args[0], args[1]))
        if name == b"cuModuleLoadData":
            self.images.append(args[0])
            return self.load_result
        if name == b"cudaStreamSynchronize":
            self.waits.append(args[0])
        if name == b"cuFuncSetAttribute":
            self.attributes.append((args[1], args[2]))
        if name == b"cuTensorMapEncodeTiled":
            rank, longs, ints = args[2], ctypes.c_uint64, ctypes.c_uint32
            arrays = {"dims": (longs * rank, 4), "strides": (longs * (rank - 1), 5), "box": (ints * rank, 6)}
            sizes = {key: list(kind.from_address(args[at])) for key, (kind, at) in arrays.items()}
            self.tensor_maps.append({"type": args[1], "address": args[3], "swizzle": args[7], **sizes})
        if name == b"cuLaunchKernelEx":
            self.launches.append(self._launch(_Config.from_address(args[0]), args[1], args[2]))
        return 0

    def _launch(self, config: _Config, function: int, parameters: int) -> Launch:
        attributes = {a.id: tuple(a.value[:3]) for a in config.attributes[: config.attribute_count]}
        places = (ctypes.c_void_p * len(self.types)).from_address(parameters)
        return Launch(
            ctypes.string_at(function).decode(),
            tuple(config.grid),
            tuple(config.block),
            attributes.get(_CLUSTER_DIMENSION),
            config.shared_bytes,
            config.stream or 0,
            current_device(),
            [kind.from_address(place).value for kind, place in zip(self.types, places, strict=True)],
        )


def current_device() -> int:
    device = ctypes.c_int()
    ctypes.CDLL("libcudart.so.13").cudaGetDevice(ctypes.byref(device))
    return device.value


def contexts() -> ctypes.c_uint:
    """A bit for each GPU that has a context. A test may clear them."""
    return ctypes.c_uint.in_dll(ctypes.CDLL("libcuda.so.1"), "standin_contexts")


@contextlib.contextmanager
def watching(driver: Driver | None = None) -> Iterator[Driver]:
    driver = driver or Driver()
    hook, slot = _Hook(driver.answer), ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "standin_hook")
    slot.value = ctypes.cast(hook, ctypes.c_void_p).value
    try:
        yield driver
    finally:
        slot.value = None
