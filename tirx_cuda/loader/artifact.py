"""`load`, and the `Artifact` that it returns."""

from __future__ import annotations

import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tvm_ffi

from tirx_cuda.arch import best_for, parse_arch
from tirx_cuda.errors import ArchError, DeviceError, Error, FileError, LaunchError
from tirx_cuda.loader import driver, manifest
from tirx_cuda.loader.dlpack import DL_CUDA, DLTensor
from tirx_cuda.loader.manifest import Contents, Library
from tirx_cuda.loader.memory import Memory, memory_for
from tirx_cuda.loader.routine import INPUT_ALIGNMENT, Number, Routine, View, map_views

Runner = Callable[..., Any]

# The system never unloads a library that TVM has opened, so each is opened only once.
_opened: dict[Library, Runner] = {}


def load(path: str | os.PathLike[str]) -> Artifact:
    """Read and check an exported file. That needs no GPU; calling the result does.

    An artifact holds machine code, so load only those that you trust.
    """
    if not isinstance(path, str | os.PathLike):
        raise FileError(f"load takes a path, not {type(path).__name__}")
    contents = manifest.read(Path(path))
    if contents.host != platform.machine():
        raise ArchError(
            f"{path} was exported on {contents.host}, but this machine is {platform.machine()}; "
            "export it on a machine of this kind"
        )
    return Artifact(contents)


class Artifact:
    """An exported kernel or function. Call it as the original was called, with CUDA tensors."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._runners: dict[int, tuple[str, Runner]] = {}  # by GPU

    def __repr__(self) -> str:
        return f"<Artifact {self.name} for {', '.join(self.archs)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Artifact, (self._contents,)

    @property
    def name(self) -> str:
        return self._contents.name

    @property
    def archs(self) -> tuple[str, ...]:
        return tuple(self._contents.variants)

    def __call__(self, *args: Any) -> Any:
        arch = ""
        try:
            device = _device_of(args)
            if device is None:
                raise LaunchError(f"{self.name} needs CUDA tensors; an artifact does not hold the emulator")
            arch, run = self._runners.get(device) or self._runners.setdefault(device, self._prepare(device))
            return run(*args)
        except Error:
            raise
        except (*driver.ARGUMENT_ERRORS, RuntimeError) as error:
            if type(error).__name__ == "OutOfMemoryError":  # torch's, which callers catch in order to retry
                raise
            raise driver.explain(error, self.name, arch) from None

    def _prepare(self, device: int) -> tuple[str, Runner]:
        capability = driver.capability(device)
        if (arch := best_for(capability, map(parse_arch, self.archs))) is None:
            raise ArchError(
                f"{self.name} was exported for {', '.join(self.archs)}, but GPU {device} is sm_{capability}; "
                "export it again with that architecture"
            )
        variant = self._contents.variants[arch.name]
        run = _open(variant) if isinstance(variant, Library) else _Player(variant, device)
        return arch.name, driver.keeping_device(run)


def _device_of(args: tuple[Any, ...]) -> int | None:
    for arg in args:
        if getattr(arg, "is_cuda", False):  # torch's `__dlpack_device__` takes longer than a launch
            return int(arg.get_device())
        if hasattr(arg, "__dlpack_device__") and (place := arg.__dlpack_device__())[0] == DL_CUDA:
            return int(place[1])
    return None


def _open(library: Library) -> Runner:
    if library not in _opened:
        try:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "kernel.so")
                path.write_bytes(library.contents)
                _opened.setdefault(library, tvm_ffi.load_module(path)[library.function])
        except (OSError, RuntimeError, AttributeError) as error:
            raise DeviceError(
                f"cannot load the library of {library.function}: {error}; "
                "TMPDIR must be a folder that can be written, and whose files can be executed"
            ) from error
    return _opened[library]


class _Player:
    """Runs a routine on one GPU."""

    def __init__(self, routine: Routine, device: int) -> None:
        self._routine, self._device = routine, device
        self._launches = [(_open(launch.kernel), launch.args) for launch in routine.launches]
        self._constants: dict[type[Memory], dict[int, Any]] = {}

    def __call__(self, *args: Any) -> Any:
        routine, memory = self._routine, memory_for(args, self._device)
        if len(args) != len(routine.inputs):
            raise TypeError(f"takes {len(routine.inputs)} arguments, but got {len(args)}")
        addresses = [self._address_of(index, arg) for index, arg in enumerate(args)]
        constants = self._uploaded(memory)
        buffers = [
            constants[index] if isinstance(buffer, bytes) else memory.allocate(buffer)
            for index, buffer in enumerate(routine.buffers)
        ]
        addresses += [buffer.data_ptr() for buffer in buffers]

        def result(view: View) -> Any:
            buffer = (*args, *buffers)[view.buffer]
            return buffer if view in routine.inputs else memory.tensor(buffer, view)

        with memory.stream():
            for launch, arguments in self._launches:
                values = map_views(lambda view: view.at(addresses[view.buffer], self._device), arguments)
                launch(*(value.handle if isinstance(value, DLTensor) else value for value in values))
        return map_views(result, routine.outputs)

    def _uploaded(self, memory: Memory) -> dict[int, Any]:
        if type(memory) not in self._constants:
            buffers = enumerate(self._routine.buffers)
            uploaded = {index: memory.upload(data) for index, data in buffers if isinstance(data, bytes)}
            self._constants.setdefault(type(memory), uploaded)
        return self._constants[type(memory)]

    def _address_of(self, index: int, arg: Any) -> int:
        """The host functions see only our views, so nothing but this checks the caller's tensors."""
        wanted = self._routine.inputs[index]
        if not isinstance(wanted, View):
            found = arg if isinstance(arg, Number) else f"a {type(arg).__name__}"
            if found != wanted and repr(found) != repr(wanted):  # NaN differs from itself
                raise ValueError(f"argument {index} was fixed at {wanted} by the export, but got {found}")
            return 0
        if not hasattr(arg, "__dlpack_device__") or _device_of((arg,)) != self._device:
            raise ValueError(f"argument {index} must be a tensor on GPU {self._device}")
        tensor = tvm_ffi.from_dlpack(arg)
        if (str(tensor.dtype), tensor.shape) != (wanted.dtype, wanted.shape):
            raise ValueError(
                f"argument {index} must be {wanted.dtype} of shape {wanted.shape}, as at the export, "
                f"but is {tensor.dtype} of shape {tensor.shape}"
            )
        axes = zip(wanted.shape, wanted.strides, tensor.strides, strict=True)
        if wanted.end and any(size > 1 and expected != found for size, expected, found in axes):
            raise ValueError(f"argument {index} must have strides {wanted.strides}, not {tensor.strides}")
        if wanted.end and tensor.data_ptr() % INPUT_ALIGNMENT:
            raise ValueError(f"argument {index} must start at a multiple of {INPUT_ALIGNMENT} bytes; copy it")
        return int(tensor.data_ptr())
