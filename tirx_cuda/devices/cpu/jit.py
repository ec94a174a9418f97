"""From TIR to machine code, by way of the disk cache.

The TIR is already as low as TVM's code generator needs, so none of TVM's passes run. The cache holds
optimised LLVM IR, since TVM can load an object file only through a linker.
"""

import re
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tvm
import tvm_ffi
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tirx_cuda.compiler import cache, fingerprint
from tirx_cuda.devices.cpu.host import Host
from tirx_cuda.devices.cpu.lanes import memory_at
from tirx_cuda.errors import BuildError
from tirx_cuda.tile.language import Expr

Emitter = Callable[[Any, Expr, Expr], None]  # of the arguments, the first row and the end

# TIR has no atomics on a CPU, and no way to take a function's address. A job is the next row to claim, the
# number of rows, how many to claim at once, and then the arguments.
_ENTRY = """
define void @work(ptr %job) {
start:
  %rows.at = getelementptr i64, ptr %job, i64 1
  %share.at = getelementptr i64, ptr %job, i64 2
  %arguments.at = getelementptr i64, ptr %job, i64 3
  %rows = load i64, ptr %rows.at
  %share = load i64, ptr %share.at
  %arguments = ptrtoint ptr %arguments.at to i64
  br label %claim
claim:
  %begin = atomicrmw add ptr %job, i64 %share seq_cst ; which also completes streamed stores
  %is_left = icmp slt i64 %begin, %rows
  br i1 %is_left, label %run, label %done
run:
  %next = add i64 %begin, %share
  %is_whole = icmp slt i64 %next, %rows
  %end = select i1 %is_whole, i64 %next, i64 %rows
  call void @rows(i64 %arguments, i64 %begin, i64 %end)
  br label %claim
done:
  ret void
}

; Returns the address of @work as a TVMFFIAny, whose type index for an integer is 1.
define i32 @__tvm_ffi_address(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  store <2 x i32> <i32 1, i32 0>, ptr %result, align 8
  %value = getelementptr i64, ptr %result, i64 1
  store ptr @work, ptr %value
  ret i32 0
}
"""
_PART = "kernel.ll"
_DEBUG_RECORDS = re.compile(r"\n +#dbg_.*|,? !dbg !\d+")
_HALF_CONVERSIONS = re.compile(r"\ndefine weak [^\n]*@__(?:truncsfhf2|extendhfsf2)\(.*?\n}", re.DOTALL)

_lock = threading.Lock()


class Code(NamedTuple):
    address: int  # of a C function that takes a job, and that any number of threads may call on the same one
    module: Any  # owns it


def compiled(recipe: str, emit: Emitter, host: Host) -> Code:
    """`recipe` must describe in full what `emit` does."""
    key = fingerprint.of_host_code(f"{host!r} {recipe}")
    with _lock:
        if not (parts := cache.load(key)):
            text = _without_extras(optimised(emit, host).inspect_source("ll"), host) + _ENTRY
            parts = {_PART: text.encode()}
            cache.store(key, parts)
        return _loaded(parts[_PART])


def optimised(emit: Emitter, host: Host) -> Any:
    """TVM's LLVM module, for any host."""
    with IRBuilder() as builder, T.prim_func():
        T.func_attr({"global_symbol": "rows"})
        arguments, begin, end = (T.arg(name, T.int64()) for name in ("arguments", "begin", "end"))
        emit(memory_at(arguments, "int64"), begin, end)
    return tvm_ffi.get_global_func("target.build.llvm")(tvm.IRModule({"rows": builder.get()}), host.target)


def _without_extras(text: str, host: Host) -> str:
    """TVM adds both to every module, and they take longer to compile than a small kernel does."""
    text = _DEBUG_RECORDS.sub("", text)
    return _HALF_CONVERSIONS.sub("", text) if "+f16c" in host.features else text


def _loaded(text: bytes) -> Code:
    try:
        with tempfile.TemporaryDirectory(prefix="tirx-cuda-") as folder:
            (path := Path(folder, _PART)).write_bytes(text)
            module = tvm_ffi.load_module(str(path), keep_module_alive=False)
    except OSError as error:
        raise BuildError(f"cannot write a temporary file for a CPU kernel ({error}); set TMPDIR") from error
    return Code(int(module["address"]()), module)
