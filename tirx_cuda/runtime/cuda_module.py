"""`build_cuda`: kernels in CUDA C++, launched on a GPU or in the emulator."""

from __future__ import annotations

import collections
import ctypes
import functools
import numbers
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 - gives NumPy the narrow floats
import numpy as np
import torch

from tirx_cuda import emulator
from tirx_cuda.arch import Arch
from tirx_cuda.compiler import nvrtc, toolkit
from tirx_cuda.compiler.diagnosis import source_name
from tirx_cuda.compiler.program import Resources
from tirx_cuda.dtypes import name_of
from tirx_cuda.emulator.ptx.parser import parse
from tirx_cuda.emulator.ptx.syntax import Declaration
from tirx_cuda.errors import BuildError, DeviceError, FileError, LaunchError
from tirx_cuda.loader import arguments, driver
from tirx_cuda.runtime import allocations, cubins, gpu, signatures
from tirx_cuda.runtime.signatures import Parameter
from tirx_cuda.runtime.tensors import HostTensor, is_on_gpu, is_tensor

Sizes = int | Sequence[int]

SUFFIXES = (".cu", ".cuh")

_INSTANCE = 'extern "C" __global__ void tirx_cuda_instance(void** address) {{ *address = (void*)&{}; }}\n'


def build_cuda(
    source: str | os.PathLike[str], arch: str | None = None, fast_math: bool = False
) -> CudaModule:
    """Compile CUDA C++ with NVRTC. It needs no GPU, driver or toolkit.

    source: the text of device code, or the path of a `.cu` file.
    arch: such as `"sm_80"`. The default is the GPU present, or else `"sm_90a"`.
    fast_math: as nvcc's `--use_fast_math`.

    `result["name"]` is a `__global__` function, and `result["name<float, 4>"]` an instance of a template.
    """
    path = Path(nvrtc.FILE_NAME)
    if isinstance(source, os.PathLike) or (isinstance(source, str) and _is_path(source)):
        try:
            source = (path := Path(source)).read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            raise FileError(f"{path}: {error.strerror if path.exists() else 'no such file'}") from None
    if not isinstance(source, str):
        raise BuildError(f"build_cuda takes CUDA C++ as text, or a file's path, not {type(source).__name__}")
    return CudaModule(path, source, gpu.target_arch(arch), bool(fast_math))


def _is_path(text: str) -> bool:
    return text.endswith(SUFFIXES) and not re.search(r"[\n;{]", text)


class _NoKernel(BuildError, KeyError):
    __str__ = BuildError.__str__


class CudaModule(Mapping[str, "CudaKernel"]):
    """The kernels of one source, by their names in it."""

    def __init__(self, path: Path, source: str, arch: Arch, fast_math: bool) -> None:
        self._path, self._source, self._arch, self._fast_math = path, source, arch, fast_math
        self._kernels = self._compile(source)
        self._instances: dict[str, CudaKernel] = {}

    def __repr__(self) -> str:
        return f"<CudaModule {', '.join(self)} for {self._arch}>"

    def __iter__(self) -> Iterator[str]:
        """The shortest name that is a kernel's alone. Overloads have only their symbols."""
        spellings = [(source_name(k.symbol), k.name) for k in self._kernels]
        counts = collections.Counter(name for names in spellings for name in set(names))
        for kernel, names in zip(self._kernels, spellings, strict=True):
            yield next((name for name in names if counts[name] == 1), kernel.symbol)

    def __len__(self) -> int:
        return len(self._kernels)

    def __getitem__(self, name: str) -> CudaKernel:
        """A name's namespaces, and its template's arguments, may be left out if that is not ambiguous."""
        wanted = str(name).replace(" ", "")
        spellings = [(kernel, kernel.name.replace(" ", "")) for kernel in self._kernels]
        found = [kernel for kernel, spelt in spellings if wanted in (spelt, kernel.symbol)] or [
            kernel
            for kernel, spelt in spellings
            if re.fullmatch(rf"(\w+::)*{re.escape(wanted)}(<.*)?", spelt)
        ]
        if len(found) == 1:
            return found[0]
        if not found and wanted.endswith(">"):
            return self._instance(name)
        problem = f"several kernels called {name}" if found else f"no kernel called {name}"
        choices = f"choose one of {', '.join(sorted(self))}" if self else "it defines no __global__ function"
        advice = "; a template needs its arguments, as in name<float>" * ("template" in self._source)
        raise _NoKernel(f"{self._path} has {problem}; {choices}{advice}")

    def _compile(self, source: str) -> list[CudaKernel]:
        compiled = nvrtc.compile_file(self._path, source, self._arch, self._fast_math)
        symbols = re.findall(r"^(?:\.\w+ )*\.entry ([\w$]+)", compiled.ptx, re.M)
        variables: dict[str, Any] = {}  # the emulator's `__device__` variables, which these kernels share
        return [CudaKernel(compiled, symbol, self._arch, variables) for symbol in symbols]

    def _instance(self, name: str) -> CudaKernel:
        """The compiler says which symbol the name stands for, however it is spelt."""
        if name not in self._instances:
            kernels = self._compile(f"{self._source}\n{_INSTANCE.format(name)}")
            ptx = kernels[0].ptx if kernels else ""
            symbol = re.search(r"\.entry tirx_cuda_instance.*?mov\.\w64\s+%\w+, (_Z[\w$]+)", ptx, re.S)
            for kernel in kernels:
                if symbol and kernel.symbol == symbol[1]:
                    self._instances[name] = kernel
        if name not in self._instances:
            raise _NoKernel(f"{name} in {self._path} is not a __global__ function")
        return self._instances[name]


class CudaKernel:
    """A compiled `__global__` function."""

    name: str  # as C++ spells it
    symbol: str  # as the PTX does
    arch: str
    cuda_source: str
    ptx: str  # of its whole module, as `cubin` and `sass` are
    cubin: bytes

    def __init__(self, compiled: nvrtc.Compiled, symbol: str, arch: Arch, variables: dict[str, Any]) -> None:
        self._variables = variables
        self.name, self.symbol, self.arch = signatures.demangled(symbol)[0], symbol, arch.name
        self.cuda_source, self.ptx, self.cubin = compiled.source, compiled.ptx, compiled.cubin
        self._log = compiled.log.partition(f"entry function '{symbol}'")[2].partition("entry function")[0]
        self._loaded: dict[int, cubins.Function] = {}  # by GPU

    def __repr__(self) -> str:
        return f"<CudaKernel {self.name}({', '.join(p.name for p in self._parameters)}) for {self.arch}>"

    @functools.cached_property
    def sass(self) -> str:
        return toolkit.disassemble(self.cubin)

    @property
    def resources(self) -> Resources:
        def count(what: str) -> int:
            return sum(map(int, re.findall(rf"(\d+) {what}", self._log)))

        sizes = (count(f"bytes {what}") for what in ("spill", "smem", "stack frame"))
        return Resources(count("registers"), *sizes, threads=None)  # type: ignore[misc]

    def launch(
        self, grid: Sizes, block: Sizes, *args: Any, shared_bytes: int = 0, cluster: Sizes | None = None
    ) -> None:
        """As `kernel<<<grid, block, shared_bytes>>>(args...)`.

        CUDA tensors run on their GPU, on torch's current stream. CPU tensors and NumPy arrays run in the
        emulator. A pointer takes a tensor of its type or None, and a struct its bytes or a ctypes structure.
        """
        arguments.untraced(self.name, self._launch)(grid, block, args, shared_bytes, cluster)

    def _launch(
        self, grid: Sizes, block: Sizes, args: tuple[Any, ...], shared_bytes: int, cluster: Sizes | None
    ) -> None:
        if len(args) != len(self._parameters):
            listed = ", ".join(f"{p.declared} {p.name}".strip() for p in self._parameters)
            raise LaunchError(
                f"{self.name} takes {len(self._parameters)} arguments ({listed}), not {len(args)}"
            )
        values = [self._value(*each) for each in zip(args, self._parameters, self._declarations, strict=True)]
        shape = _three("grid", grid), _three("block", block)
        clusters = None if cluster is None else _three("cluster", cluster)
        places = [place for place, value in enumerate(values) if is_tensor(value)]
        written = [place for place in places if not self._parameters[place].is_const]
        try:
            if any(is_on_gpu(values[place]) for place in places):
                self._on_gpu(*shape, values, shared_bytes, clusters)
            else:
                names = [parameter.name for parameter in self._parameters]
                for place in places:
                    values[place] = HostTensor.of(names[place], values[place]).value
                launch = (self.ptx, self.symbol, *shape, values, shared_bytes, clusters)
                emulator.launch(
                    *launch,
                    names=names,
                    source=self.cuda_source,
                    cubin=self.cubin,
                    variables=self._variables,
                    reachable=allocations.everything(),
                )
        finally:
            arguments.mark_written(self.name, args, written)

    @functools.cached_property
    def _declarations(self) -> list[Declaration]:
        return parse(self.ptx).functions[self.symbol].parameters

    @functools.cached_property
    def _parameters(self) -> list[Parameter]:
        return signatures.parameters(self.symbol, self.cuda_source, len(self._declarations))

    def _value(self, arg: Any, parameter: Parameter, declaration: Declaration) -> Any:
        """A tensor or a tensor map as it is, and anything else as the parameter's bytes."""
        subject = f"{self.name}: {parameter.name} is a {parameter.declared or declaration.type}"
        may_point = parameter.is_pointer or (parameter.dtype is None and declaration.size == 8)
        if arg is None or is_tensor(arg):
            if not may_point:
                raise LaunchError(f"{subject}, so it cannot take {type(arg).__name__}")
            if arg is not None and not _may_view(name_of(arg.dtype), parameter.dtype):
                raise LaunchError(
                    f"{subject}, but got {name_of(arg.dtype)}; convert it, or pass a view of it"
                )
            return bytes(8) if arg is None else arg
        if isinstance(arg, emulator.TensorMap):
            return arg
        if isinstance(arg, bytes | bytearray | ctypes.Structure | ctypes.Array | np.void):
            if len(data := bytes(memoryview(arg))) != declaration.size:  # type: ignore[arg-type]
                raise LaunchError(f"{subject}, of {declaration.size} bytes, but got {len(data)}")
            return data
        dtype = "uint64" if parameter.is_pointer else parameter.dtype or _dtype_in_ptx(declaration, arg)
        is_float = dtype is not None and "float" in dtype
        if dtype is None or not isinstance(arg, numbers.Real if is_float else numbers.Integral | np.bool_):
            raise LaunchError(f"{subject}, so it cannot take {arg!r}")
        if is_float:
            with np.errstate(over="ignore"):
                return np.array(float(arg)).astype(dtype).tobytes()
        try:
            return np.array(int(arg), dtype).tobytes()  # type: ignore[call-overload]
        except OverflowError:
            raise LaunchError(f"{subject}, which cannot hold {arg}") from None

    def _on_gpu(self, grid: Any, block: Any, values: list[Any], shared_bytes: int, cluster: Any) -> None:
        device = next(value for value in values if is_tensor(value) and is_on_gpu(value)).device
        packed = []
        for value, parameter in zip(values, self._parameters, strict=True):
            is_here = isinstance(value, torch.Tensor) and value.device == device
            if not (is_here or isinstance(value, bytes)):
                raise LaunchError(f"{self.name}: {parameter.name} must be a torch tensor on {device}")
            packed.append(value.data_ptr().to_bytes(8, "little") if is_here else value)
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream(device).cuda_stream
            try:
                if device.index not in self._loaded:
                    self._loaded[device.index] = cubins.Function(self.cubin, self.symbol, device.index)
                self._loaded[device.index].launch(grid, block, packed, shared_bytes, cluster, stream)
            except DeviceError as error:
                raise driver.explain(error, self.name, self.arch) from None


def _three(what: str, sizes: Sizes) -> tuple[int, ...]:
    listed = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    if not (0 < len(listed) <= 3 and all(isinstance(n, numbers.Integral) and 0 < n < 2**31 for n in listed)):
        raise LaunchError(f"{what} must be one to three positive integers, not {sizes!r}")
    return (*map(int, listed), 1, 1)[:3]


def _may_view(given: str, declared: str | None) -> bool:
    """Bytes may stand for anything in the kernel, and an integer's sign may differ."""
    return declared in (None, "int8", "uint8") or given.removeprefix("u") == str(declared).removeprefix("u")


def _dtype_in_ptx(declaration: Declaration, arg: Any) -> str | None:
    """The dtype of a typedef or an enum, from its PTX. Newer compilers declare a float as plain bits."""
    kind = declaration.type[0]
    if declaration.elements != 1:
        return None
    if kind == "f" or (kind == "b" and not isinstance(arg, numbers.Integral)):
        return f"float{8 * declaration.size}"
    return f"{'u' * (isinstance(arg, numbers.Integral) and int(arg) >= 0)}int{8 * declaration.size}"
