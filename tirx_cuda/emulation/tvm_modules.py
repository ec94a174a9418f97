"""The CUDA modules of stock `tvm.compile`: compiling their source, and launching their kernels.

A module stays what TVM makes with no driver, which holds only CUDA source, so it prints and exports as ever.
"""

import ctypes
import functools
import hashlib
import os
import re
import struct
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from unittest import mock

import tvm_ffi
from tvm import ir

from tirx_cuda.arch import Arch, best_for, parse_arch
from tirx_cuda.compiler import header, nvrtc, program
from tirx_cuda.compiler.lines import Author, Markers
from tirx_cuda.compiler.lower import DYNAMIC_SHARED, KernelSignature
from tirx_cuda.emulation import patches
from tirx_cuda.emulation.gpus import refusal
from tirx_cuda.errors import ArchError, BuildError, DeviceError, LaunchError
from tirx_cuda.runtime import allocations, emulated, gpu, signatures
from tirx_cuda.source_map import without_python
from tirx_cuda.tvm_compat.backend import arch_of, codegen_build, cuda_target, current_arch, kernel_table
from tirx_cuda.tvm_compat.ffi import crosses_ffi
from tirx_cuda.tvm_compat.nodes import identity

_TENSOR_MAP, _TENSOR_MAP_BYTES = "tensor map", 128
_HANDLE = 3  # in DLDataTypeCode
_PASSED = ("int32", "uint32", "int64", "float32", "float64", "handle", _TENSOR_MAP)  # by TVM's runtime


@dataclass(frozen=True)
class _Kernel:
    """TVM's `FunctionInfo`."""

    types: list[str]
    tags: list[str]


# By the digest of a source:
_commented: dict[bytes, str] = {}  # the same with the Python line of each line, after a shorter header
_loaded: dict[bytes, dict[str, _Kernel]] = {}  # the kernels of a module that was read from a file
_variables: dict[int, dict[str, Any]] = {}  # by a module's identity: its `__device__` variables
_tensor_maps: dict[bytes, tuple[int, tuple[Any, ...]]] = {}  # by a descriptor: its address and the rest

_headers: ContextVar[dict[str, Any] | None] = ContextVar("tirx_cuda_headers", default=None)
_compiled: ContextVar[list[nvrtc.Compiled] | None] = ContextVar("tirx_cuda_compiled", default=None)


def _digest(source: str) -> bytes:
    return hashlib.sha256(source.encode()).digest()


def _with_source_only(generate: Callable[..., Any], module: ir.IRModule, target: Any) -> Any:
    """Generates a module that holds only source. With a driver, TVM would make one for the real GPU."""
    with mock.patch.dict(os.environ, TVM_COMPILE_FORCE_FALLBACK="1"):
        built = generate(module, target)
    _variables.pop(identity(built), None)  # of an earlier module at this address
    return built


def empty() -> Any:
    return _with_source_only(codegen_build, ir.IRModule(), cuda_target(parse_arch("sm_80")))


def _is_ours() -> bool:
    """Whether `tirx_cuda.build` is asking, which compiles for itself."""
    return any(frame.f_globals is vars(program) for frame, _ in traceback.walk_stack(None))


def generate(stock: Callable[..., Any], module: ir.IRModule, target: Any) -> Any:
    """Replaces `target.build.cuda`. As with a driver, a source that does not compile fails here."""
    if not module.functions or _headers.get() is not None or _is_ours():
        return stock(module, target)
    headers: dict[str, Any] = {}
    token = _headers.set(headers)
    try:
        built, markers = _with_source_only(stock, module, target), Markers(Author(module))
        source = commented = str(built.inspect_source("cuda"))
        if (marked := markers.insert(module)) is not module:
            commented = markers.to_comments(
                str(_with_source_only(stock, marked, target).inspect_source("cuda"))
            )
    finally:
        _headers.reset(token)
    if without_python(commented) != source:  # a post-processor has changed it
        commented = source
    for text, tags in headers.items():
        if not header.is_delimited(text):
            commented = commented.replace(text, header.delimited(text, tags, None), 1)
    _commented[_digest(source)] = commented
    if not os.environ.get("TVM_COMPILE_FORCE_FALLBACK"):
        try:
            _ptx_of(source)
        except BuildError as error:
            if (wanted := arch_of(target)) and not _gpu().has(wanted):
                error.add_note(f"The target is {wanted}: emulate that GPU, with --arch {wanted} or arch=.")
            raise
    return built


def note_header(stock: Callable[[Any], str], tags: Any) -> str:
    text = str(stock(tags))
    if (headers := _headers.get()) is not None:
        headers[text] = list(tags)
    return text


def load(data: bytes) -> Any:
    """Replaces `ffi.Module.load_from_bytes.cuda`."""
    reader = _Reader(bytes(data))
    form, kernels, code = reader.text(), reader.kernels(), reader.field()
    if form not in ("cuda", "ptx"):
        refusal(f"A {form} with no PTX ({', '.join(kernels)})", "compile it again inside tirx_cuda.emulate")()
    source = code.rstrip(b"\0").decode()
    _loaded[_digest(source)] = kernels
    with patches.registered({"tvm_callback_cuda_postproc": lambda *_: source}):
        return empty()


def compile_cuda(
    code: str, target_format: str | None = None, arch: Any = None, options: Any = None, *_: Any, **__: Any
) -> bytearray:
    """Replaces TVM's function of this name, which needs a toolkit. Like it, this uses fast math."""
    if re.search(r"#include <nvshmemx?\.h>", code):
        refusal("NVSHMEM", "one GPU is emulated")()
    named = re.search(r"(?:sm|compute)_(\d+[af]?)", str(arch))
    chosen = parse_arch(f"sm_{named[1]}") if named else current_arch() or _gpu()
    flags = [options] if isinstance(options, str) else list(map(str, options or ()))
    if unknown := [
        flag for flag in flags if not re.match(r"-O|--?std|--?use_fast_math|-lineinfo|-Xptxas", flag)
    ]:
        refusal(f"nvcc's option {unknown[0]}", "NVRTC compiles with TVM's default options")()
    compiled = _compile(code, chosen, fast_math=True)
    if (results := _compiled.get()) is not None:
        results.append(compiled)
    return bytearray(compiled.ptx.encode() if target_format == "ptx" else compiled.cubin)


def _gpu() -> Arch:
    """As TVM names the GPU present: with its own extensions."""
    if gpu.emulated is None:
        raise DeviceError("this kernel was loaded inside tirx_cuda.emulate, and that block has ended")
    return best_for(gpu.emulated.capability) or gpu.emulated


def _compile(source: str, arch: Arch, fast_math: bool) -> nvrtc.Compiled:
    commented = _commented.get(_digest(source), source)
    if not header.is_delimited(commented):
        commented = header.delimited("", ["unknown"], None) + commented
    return program.compile_cached(header.candidates(commented, arch), arch, fast_math)


def _ptx_of(source: str) -> tuple[str, str | None, bytes | None]:
    """A module's PTX, the source that its lines refer to, and its cubin.

    A program's own compile step is honoured.
    """
    results: list[nvrtc.Compiled] = []
    if arch := header.precise_arch(source):
        results.append(_compile(source, arch, fast_math=False))
        code = results[0].cubin
    elif _is_ptx(code := source.encode()):
        pass
    else:
        token = _compiled.set(results)
        try:
            code = bytes(tvm_ffi.get_global_func("tvm_callback_cuda_compile")(source))
        finally:
            _compiled.reset(token)
    for compiled in results:
        if code in (compiled.cubin, compiled.ptx.encode()):
            return compiled.ptx, compiled.source, compiled.cubin
    if not _is_ptx(code):
        refusal("A cubin with no PTX", "have your tvm_callback_cuda_compile return PTX")()
    return code.rstrip(b"\0").decode(), None, None


def _is_ptx(code: bytes) -> bool:
    return not code.startswith(b"\x7fELF") and bool(re.search(rb"^\.version \d", code, re.M))


def find_kernel(module: Any, name: str) -> Any:
    """A CUDA module's function of this name, or None. Errors wait for its call, as this cannot raise."""
    source, name = str(module.inspect_source("cuda")), str(name)
    kernels = _loaded.get(_digest(source)) or _Reader(kernel_table(module)).kernels()
    if name not in kernels:
        return None
    compiled = functools.cache(lambda _gpu: _ptx_of(source))
    variables = _variables.setdefault(identity(module), {})
    return tvm_ffi.convert(crosses_ffi(functools.partial(_launch, compiled, variables, name, kernels[name])))


def _launch(
    compiled: Callable[[Arch], Any], variables: Any, name: str, kernel: _Kernel, *values: Any
) -> None:
    ptx, source, cubin = compiled(present := _gpu())
    target = re.search(r"^\.target (\w+)", ptx, re.M)
    if target and not present.has(target[1]):
        raise ArchError(
            f"{name} was built for {target[1]}, but the GPU is {present}; pass --arch {target[1]} or arch="
        )
    arguments, sizes = KernelSignature(kernel.types, kernel.tags).split(list(values))
    sizes = {tag: size if tag == DYNAMIC_SHARED else size or 1 for tag, size in sizes.items()}  # as TVM does
    names = [p.name.removesuffix("_ptr") for p in signatures.parameters(name, source or "", len(arguments))]
    bound = [_argument(name, value, kind) for value, kind in zip(arguments, kernel.types, strict=True)]
    emulated.launch(
        ptx,
        name,
        bound,
        sizes,
        names=names,
        source=source,
        cubin=cubin,
        variables=variables,
        reachable=allocations.everything(),
    )


def _argument(kernel: str, value: Any, kind: str) -> Any:
    if kind not in _PASSED:
        raise LaunchError(f"{kernel}: TVM's runtime cannot pass a {kind} to a GPU; use a 32- or 64-bit type")
    if kind.endswith("int32"):
        return value % 2**32
    if kind not in ("handle", _TENSOR_MAP):
        return value
    address = _address(value)
    if kind == "handle":
        return address if (memory := allocations.starting_at(address)) is None else memory
    descriptor = ctypes.string_at(address, _TENSOR_MAP_BYTES)
    return _tensor_map(*_tensor_maps[descriptor]) if descriptor in _tensor_maps else descriptor


def _address(value: Any) -> int:
    if not isinstance(value, ctypes.c_void_p | None):
        raise LaunchError(f"expected a pointer, such as a ctypes.c_void_p, not {type(value).__name__}")
    return (value and value.value) or 0


def _tensor_map(address: int, description: tuple[Any, ...]) -> Any:
    if (memory := allocations.starting_at(address)) is None:
        raise LaunchError(
            f"a tensor map describes the address {address:#x}, which is in no tensor on the GPU"
        )
    return emulated.tensor_map(memory, *description)


def encode_tensor_map(where: Any, dtype: Any, rank: int, data: Any, *rest: int) -> None:
    """Replaces `runtime.cuTensorMapEncodeTiled`."""
    request = _address(data), (str(dtype), rank, *rest)
    descriptor = bytes(_tensor_map(*request))
    _tensor_maps[descriptor] = request
    ctypes.memmove(_address(where), descriptor, len(descriptor))


class _Reader:
    """Reads a CUDA module as TVM stores it."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def field(self) -> bytes:
        return self._take(self._count())

    def text(self) -> str:
        return self.field().decode()

    def kernels(self) -> dict[str, _Kernel]:
        return {self.text(): self._kernel() for _ in range(self._count())}

    def _kernel(self) -> _Kernel:
        self.text()  # its name again
        types = [struct.unpack("<BBH", self._take(4)) for _ in range(self._count())]
        tags = [self.text() for _ in range(self._count())]
        is_map = [any(self._take(4)) for _ in range(self._count())] or [False] * len(types)
        names = [
            _TENSOR_MAP
            if mapped
            else "handle"
            if kind[0] == _HANDLE
            else str(tvm_ffi.dtype.from_dlpack_data_type(kind))
            for kind, mapped in zip(types, is_map, strict=True)
        ]
        return _Kernel(names, tags)

    def _count(self) -> int:
        return int.from_bytes(self._take(8), "little")

    def _take(self, size: int) -> bytes:
        self._at += size
        return self._data[self._at - size : self._at]
