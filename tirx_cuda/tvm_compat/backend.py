"""TVM's CUDA backend: targets, pipelines, the source that it prints and the module that it stores."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.backend.cuda.codegen import header
from tvm.tirx import compilation_pipeline

from tirx_cuda.arch import Arch, parse_arch
from tirx_cuda.dtypes import DType
from tirx_cuda.errors import BuildError
from tirx_cuda.tvm_compat.ffi import crosses_ffi, wrap_global

HEADER_TAGS: set[str] = header.TAGS
PIPELINES: dict[str, Callable[..., Any]] = compilation_pipeline.PIPELINE_MAP

_INTEGER_NAMES = {8: "char", 16: "short", 32: "int", 64: "longlong"}  # as CUDA's vector types start
_COMPILE_CALLBACK = "tvm_callback_cuda_compile"
_callback_lock = threading.RLock()
_stock_header = header.header_generator
_build = sys.modules["tvm.tirx.build"]  # `tirx.build` is the function, which hides its module
split_host_device_mods, codegen_build = _build.split_host_device_mods, _build.codegen_build


def cuda_target(arch: Arch) -> tvm.target.Target:
    return tvm.target.Target({"kind": "cuda", "arch": arch.name})


def arch_of(target: tvm.target.Target | None) -> Arch | None:
    """The architecture of a CUDA target; None for any other."""
    return parse_arch(str(target.attrs["arch"])) if target and target.kind.name == "cuda" else None


def cuda_functions(module: ir.IRModule) -> Iterator[tuple[ir.GlobalVar, tirx.PrimFunc, Arch]]:
    """The functions that are bound to a CUDA target, with their names and architectures."""
    for name, function in module.functions.items():
        if isinstance(function, tirx.PrimFunc) and (arch := arch_of(function.attrs.get("target"))):
            yield name, function, arch


def current_arch() -> Arch | None:
    return arch_of(tvm.target.Target.current(allow_none=True))


def stock_header(tags: Iterable[str]) -> str:
    return str(_stock_header(list(tags)))


def vector_type(element: DType, lanes: int) -> tuple[str, tuple[str, ...]]:
    """What `CodeGenCUDA::PrintType` calls a vector, and the header tags that declare it."""
    words = element.bits * lanes // 32
    unsigned = "u" if element.kind != "int" else ""
    if element.kind == "float" and element.bits <= 16:
        if lanes > 4:
            return f"uint{words}", ()
        if element.bits == 8:
            return f"__nv_fp8x{lanes}_{element.name}", ("fp8",)
        return (f"half{lanes}", ("fp16",)) if element.name == "f16" else (f"nv_bfloat16{lanes}", ("bf16",))
    if element.bits == 8 and lanes >= 4:
        return f"{unsigned}int{words if words > 1 else ''}", ()
    if lanes > 4:
        return f"{unsigned}{'int' if element.bits == 16 else 'longlong'}{lanes // 2}", ()
    if element.kind == "float":
        return f"{element.cuda}{lanes}", ()
    return f"{unsigned}{_INTEGER_NAMES[element.bits]}{lanes}", ()


@contextlib.contextmanager
def compiled_by(compile_source: Callable[[str], bytes]) -> Iterator[None]:
    """Answer TVM's request for a cubin ourselves, in this thread alone.

    Programs set this global too, so we take it only for the moment and then give it back.
    """
    thread = threading.get_ident()

    def answer(stock: Callable[..., Any], source: str, *rest: Any) -> Any:
        return compile_source(source) if threading.get_ident() == thread else stock(source, *rest)

    with _callback_lock:
        stock = wrap_global(_COMPILE_CALLBACK, answer)
        try:
            yield
        finally:
            tvm_ffi.register_global_func(_COMPILE_CALLBACK, stock, override=True)


def replace_pass(
    namespace: Any, name: str, run: Callable[[Any, ir.IRModule], ir.IRModule], when: Callable[[], bool]
) -> None:
    """TVM's pipelines look each pass up as they run, so ours can stand beside one without a copy of them."""
    make_stock = getattr(namespace, name)

    @functools.wraps(make_stock)
    def make(*args: Any, **kwargs: Any) -> Any:
        stock = make_stock(*args, **kwargs)
        if not when():
            return stock
        return tvm.transform.module_pass(crosses_ffi(lambda m, _: run(stock, m)), opt_level=0, name=name)

    setattr(namespace, name, make)


def kernel_table(device: Any) -> bytes:
    """How to call each kernel of a CUDA module, as TVM stores that. The module's code must be its source."""
    packed = tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")(device)
    # The tree of imports, the module's kind, and then its format, this table and its code.
    module = ctypes.string_at(packed.data_ptr(), packed.numel()).partition(_field(b"cuda"))[2]
    code = _field(device.inspect_source("cuda").encode())
    if not module.endswith(code):
        raise BuildError(f"TVM {tvm.__version__} stores a CUDA module in a way that we do not know")
    return module[16 + int.from_bytes(module[8:16], "little") : -len(code)]


def serialised_cuda_module(table: bytes, cubin: bytes) -> bytes:
    return _field(b"cubin") + table + _field(cubin)


def packed_imports(cuda_module: bytes) -> bytes:
    """What tvm-ffi reads from a library whose one import is this serialised module."""
    starts, children = (0, 1, 1), (1,)  # the tree of imports, as compressed rows
    tree = struct.pack("<6Q", len(starts), *starts, len(children), *children)
    return _field(tree + _field(b"_lib") + _field(b"cuda") + _field(cuda_module))


def _field(data: bytes) -> bytes:
    return len(data).to_bytes(8, "little") + data
