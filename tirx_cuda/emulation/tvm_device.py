"""The two C++ classes of TVM's CUDA runtime, `DeviceAPI` and the module, with no C++ compiler.

TVM asks a global function for a device's API. Ours has the CPU's table of virtual functions, with a few
replaced. TVM keeps the object for good, so outside a block it answers as a machine with no GPU does.
"""

import contextlib
import ctypes
import functools
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import tvm_ffi
from tvm import ir
from tvm.target import Target

from tirx_cuda.compiler import host
from tirx_cuda.emulation import patches, tvm_modules
from tirx_cuda.emulation.patches import address_of, pointer_at
from tirx_cuda.loader.dlpack import DL_CUDA
from tirx_cuda.runtime import allocations
from tirx_cuda.tvm_compat import packed
from tirx_cuda.tvm_compat.backend import codegen_build
from tirx_cuda.tvm_compat.ffi import crosses_ffi
from tirx_cuda.tvm_compat.nodes import identity

Attributes = Mapping[int, int | str]  # by DeviceAttrKind

# Places among the virtual functions of `runtime::DeviceAPI`, and of `ffi::ModuleObj`.
_GET_ATTRIBUTE, _ALLOCATE, _FREE = 3, 6, 8
_ALLOCATE_WORKSPACE, _FREE_WORKSPACE, _COPY, _SLOTS = 16, 17, 19, 20
_GET_FUNCTION = 2
_WORD, _RTTI = 8, 2  # a table starts with this many words of type information

_Pointer, _Word = ctypes.c_void_p, ctypes.c_uint64  # a DLDevice is one word: its type, then its index
_Copy = ctypes.CFUNCTYPE(None, *[_Word] * 10)

# What a ctypes callback cannot do: throw, return a C++ object, or run while Python raises or shuts down.
_NATIVE = """
define internal ptr @allocate(ptr %api, i64 %device, i64 %size) {
  %memory = call ptr $allocate(i64 %device, i64 %size)
  %failed = icmp eq ptr %memory, null
  br i1 %failed, label %throw, label %done
throw:
  %never = musttail call ptr $throw(ptr $problem, i64 0, i64 0)
  ret ptr %never
done:
  ret ptr %memory
}

define internal void @release(ptr %api, i64 %device, ptr %memory) {
  %type = alloca ptr
  %value = alloca ptr
  %traceback = alloca ptr
  %alive = call i32 $Py_IsInitialized()
  %is.alive = icmp ne i32 %alive, 0
  br i1 %is.alive, label %python, label %done
python:
  %state = call i32 $PyGILState_Ensure()
  call void $PyErr_Fetch(ptr %type, ptr %value, ptr %traceback)
  call void $release(i64 %device, ptr %memory)
  %t = load ptr, ptr %type
  %v = load ptr, ptr %value
  %b = load ptr, ptr %traceback
  call void $PyErr_Restore(ptr %t, ptr %v, ptr %b)
  call void $PyGILState_Release(i32 %state)
  br label %done
done:
  ret void
}

define internal void @get_function(ptr sret(ptr) %function, ptr %module, ptr %name.at) {
  %arguments = alloca [2 x {i64, ptr}]
  %result = alloca {i64, ptr}
  %object = getelementptr ptr, ptr %module, i64 1
  %first = insertvalue {i64, ptr} {i64 MODULE, ptr null}, ptr %object, 1
  %name = load {i64, ptr}, ptr %name.at
  %one = insertvalue [2 x {i64, ptr}] undef, {i64, ptr} %first, 0
  %both = insertvalue [2 x {i64, ptr}] %one, {i64, ptr} %name, 1
  store [2 x {i64, ptr}] %both, ptr %arguments
  store {i64, ptr} zeroinitializer, ptr %result
  call i32 $TVMFFIFunctionCall(ptr $find, ptr %arguments, i32 2, ptr %result)
  %any = load {i64, ptr}, ptr %result
  %found = extractvalue {i64, ptr} %any, 1
  store ptr %found, ptr %function
  ret void
}

define i32 @__tvm_ffi_addresses(ptr %self, ptr %arguments, i32 %count, ptr %result) {
  store [3 x ptr] [ptr @allocate, ptr @release, ptr @get_function], ptr $addresses
  ret i32 0
}
"""


class _Runtime:
    """There is one, which is never freed: TVM may release a tensor after Python has shut down."""

    def __init__(self) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        self.attributes: Attributes = {}
        self._problem = ctypes.create_string_buffer(256)
        self._find = tvm_ffi.convert(crosses_ffi(tvm_modules.find_kernel))
        self._callbacks = {
            "allocate": ctypes.CFUNCTYPE(_Pointer, _Word, _Word)(self._allocate),
            "release": ctypes.CFUNCTYPE(None, _Word, _Word)(self._release),
            "attribute": ctypes.CFUNCTYPE(None, _Word, _Word, ctypes.c_int, _Word)(self._attribute),
            "copy": _Copy(self._copy),
        }
        empty = tvm_modules.empty()
        self.get_function_slot = pointer_at(identity(empty) - _WORD) + _GET_FUNCTION * _WORD
        allocate, release, self.get_function = self._compile(_type_index(empty))

        real = tvm_ffi.get_global_func("device_api.cuda", allow_missing=True)
        self._own = _Pointer()
        self.api: int = real().value if real else ctypes.addressof(self._own)
        self._real = _table_of(self.api) if real else None
        cpu = _table_of(tvm_ffi.get_global_func("device_api.cpu")().value)
        always = {_FREE: release, _COPY: address_of(self._callbacks["copy"])}
        self._emulating = _with(cpu, always | {
            _GET_ATTRIBUTE: address_of(self._callbacks["attribute"]),
            _ALLOCATE: allocate, _ALLOCATE_WORKSPACE: allocate, _FREE_WORKSPACE: release,
        })  # fmt: skip
        self._idle = _with(self._real, always) if self._real else self._emulating

    def answer_as(self, attributes: Attributes) -> None:
        """Makes TVM's CUDA device report these attributes. With none, it reports that there is no GPU."""
        tvm_ffi.get_global_func("vm.builtin.memory_manager.clear")()  # the Relax VM's pool of free memory
        self.attributes, table = attributes, self._emulating if attributes else self._idle
        _Pointer.from_address(self.api).value = ctypes.addressof(table) + _RTTI * _WORD

    def _compile(self, module_type: int) -> Any:
        addresses = (_Word * 3)()
        known = {
            **{name: address_of(callback) for name, callback in self._callbacks.items()},
            **{name: address_of(ctypes.pythonapi[name]) for name in re.findall(r"\$(Py\w+)", _NATIVE)},
            "throw": address_of(ctypes.CDLL("libstdc++.so.6")["_ZSt21__throw_runtime_errorPKc"]),
            "TVMFFIFunctionCall": address_of(tvm_ffi.LIB.TVMFFIFunctionCall),
            "problem": ctypes.addressof(self._problem),
            "find": identity(self._find),
            "addresses": ctypes.addressof(addresses),
        }
        text = re.sub(r"\$(\w+)", lambda name: f"inttoptr (i64 {known[name[1]]} to ptr)", _NATIVE)
        empty = codegen_build(ir.IRModule(), Target("llvm")).inspect_source("ll")
        target = re.findall(r"(?m)^target .*\n", empty)
        self._code = host.loaded("".join(target) + text.replace("MODULE", str(module_type)))
        self._code["addresses"]()
        return list(addresses)

    def _allocate(self, device: int, size: int) -> int | None:
        if not self.attributes:
            self._problem.value = b"Device API cuda is not enabled: the block of tirx_cuda.emulate has ended"
        elif device >> 32:
            self._problem.value = b"there is no cuda:%d; one GPU is emulated" % (device >> 32)
        else:
            with contextlib.suppress(MemoryError, ValueError):
                return allocations.allocate(size)
            self._problem.value = b"out of memory: the host has no %d bytes for the emulated GPU" % size
        return None

    def _release(self, device: int, address: int) -> None:
        if not allocations.free(address) and self._real:
            ctypes.CFUNCTYPE(None, _Word, _Word, _Word)(self._real[_RTTI + _FREE])(self.api, device, address)

    def _copy(self, *arguments: int) -> None:
        _, source, skipped, target, offset, size, *devices = arguments
        on_gpu = [at for at, on in zip((source, target), devices, strict=False) if on % 2**32 == DL_CUDA]
        if self._real and any(allocations.starting_at(address) is None for address in on_gpu):
            _Copy(self._real[_RTTI + _COPY])(*arguments)
        else:
            ctypes.memmove(target + offset, source + skipped, size)

    def _attribute(self, _: int, device: int, kind: int, result: int) -> None:
        value = (self.attributes if device >> 32 == 0 else {}).get(kind, 0 if kind == 0 else None)
        if isinstance(value, int):
            ctypes.memmove(result, struct.pack("qq", packed.INT, value), 2 * _WORD)
        elif value:
            text = ctypes.create_string_buffer(value.encode())
            view = (_Word * 2)(ctypes.addressof(text), len(text.value))
            tvm_ffi.LIB.TVMFFIStringFromByteArray(view, _Pointer(result))


def _type_index(value: Any) -> int:
    """An object's type index, which follows the reference counts in its header."""
    return ctypes.c_int32.from_address(identity(value) + _WORD).value


def _table_of(instance: int) -> list[int]:
    return list((_Word * (_RTTI + _SLOTS)).from_address(pointer_at(instance) - _RTTI * _WORD))


def _with(table: list[int], replacements: Mapping[int, int]) -> Any:
    return (_Word * len(table))(*(replacements.get(n - _RTTI, entry) for n, entry in enumerate(table)))


_runtime = functools.cache(_Runtime)


@contextlib.contextmanager
def installed(attributes: Attributes) -> Iterator[None]:
    runtime = _runtime()
    before = runtime.attributes
    runtime.answer_as(attributes)
    try:
        with (
            patches.registered({"device_api.cuda": lambda: _Pointer(runtime.api)}),
            patches.redirected(runtime.get_function_slot, runtime.get_function),
        ):
            yield
    finally:
        runtime.answer_as(before)
