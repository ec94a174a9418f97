"""CPU tensors: TVM's real host function runs, and its calls into the CUDA runtime reach the emulator."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import tvm_ffi

from tirx_cuda import emulator
from tirx_cuda.compiler import host, launches
from tirx_cuda.compiler.lower import DYNAMIC_SHARED
from tirx_cuda.compiler.program import Program
from tirx_cuda.errors import LaunchError
from tirx_cuda.runtime import allocations
from tirx_cuda.runtime.tensors import HostTensor, is_tensor
from tirx_cuda.tvm_compat import packed
from tirx_cuda.tvm_compat.ffi import crosses_ffi
from tirx_cuda.tvm_compat.nodes import identity

_PREFIX = "tirx_cuda.emulated."
_TFLOAT32 = 11  # CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
# `allocate` passes its size to the packed function at ALLOCATOR. A workspace lasts until the call ends.
_ROUTINES = {
    host.ALLOCATE: f"""
@{host.ALLOCATE} = internal global ptr @allocate
@{host.FREE} = internal global ptr @release
declare i32 @TVMFFIFunctionCall(ptr, ptr, i32, ptr)

define internal ptr @allocate(i32 %type, i32 %device, i64 %size, i32 %code, i32 %bits) {{
  %argument.at = alloca {{i32, i32, i64}}
  %result.at = alloca {{i64, ptr}}
  %argument = insertvalue {{i32, i32, i64}} {{i32 {packed.INT}, i32 0, i64 0}}, i64 %size, 2
  store {{i32, i32, i64}} %argument, ptr %argument.at
  store {{i64, ptr}} zeroinitializer, ptr %result.at
  call i32 @TVMFFIFunctionCall(ptr inttoptr (i64 ALLOCATOR to ptr), ptr %argument.at, i32 1, ptr %result.at)
  %result = load {{i64, ptr}}, ptr %result.at
  %memory = extractvalue {{i64, ptr}} %result, 1
  ret ptr %memory
}}

define internal i32 @release(i32 %type, i32 %device, ptr %memory) {{ ret i32 0 }}
""",
    launches.SHARED_TO_CLAIM: f"""
define internal i64 @{launches.SHARED_TO_CLAIM}(i32 %kernel) {{ ret i64 0 }}
define internal i32 @{launches.SHARED_CLAIMED}(i32 %kernel) {{ ret i32 0 }}
""",
    launches.MEND_TENSOR_MAP: f"""
define internal i32 @{launches.MEND_TENSOR_MAP}(ptr %map, i64 %last) {{ ret i32 0 }}
""",
}


def launch(
    ptx: str, entry: str, arguments: Sequence[Any], sizes: Mapping[str, int], **options: Any
) -> emulator.Profile:
    """Run a kernel of TVM's. `sizes` are by its launch tags, and `options` go to the emulator."""
    grid, block, cluster = (
        [sizes.get(f"{tag}.{axis}", 1) for axis in "xyz"]
        for tag in ("blockIdx", "threadIdx", "clusterCtaIdx")
    )
    shape = sizes.get(DYNAMIC_SHARED, 0), None if cluster == [1, 1, 1] else cluster
    return emulator.launch(ptx, entry, grid, block, arguments, *shape, **options)


def tensor_map(memory: Any, dtype: Any, rank: int, *rest: int) -> emulator.TensorMap:
    """From the arguments of TVM's `runtime.cuTensorMapEncodeTiled`."""
    if len(rest) not in (4 * rank + 3, 4 * rank + 4):
        raise LaunchError(f"a tensor map of rank {rank} takes {4 * rank + 3} numbers, not {len(rest)}")
    values = iter(rest)
    dims, strides, box, steps = ([next(values) for _ in range(n)] for n in (rank, rank - 1, rank, rank))
    *modes, forced_type = (*values, -1)[:5]
    if str(dtype) in ("int16", "bool") or steps[0] != 1:  # the driver would take them
        raise LaunchError(
            f"TVM's runtime refuses a tensor map of {dtype} with element strides {steps}: "
            "describe int16 and bool as unsigned, and make the first element stride 1"
        )
    if forced_type >= 0 and (forced_type, str(dtype)) != (_TFLOAT32, "float32"):
        raise LaunchError(
            f"TVM's runtime refuses to make a tensor map of {dtype} with the type {forced_type}: "
            f"it can only force {_TFLOAT32} (TFLOAT32), on float32"
        )
    element = str(dtype) if forced_type < 0 else forced_type
    return emulator.TensorMap.encode_tiled(memory, element, dims, strides, box, steps, *modes)


@dataclass
class _Call:
    """One run of a host function, standing in for the CUDA runtime."""

    program: Program
    tensors: list[HostTensor]
    tensor_maps: dict[int, emulator.TensorMap] = field(default_factory=dict)

    def launch(self, index: int, *values: Any) -> None:
        entry, signature = [*self.program.kernels.items()][index]
        names, fixed = signature["parameters"], signature["sizes"]
        arguments, sizes = values[: len(names)], dict(zip(fixed, values[len(names) :], strict=True))
        if shared_bytes := fixed.get(DYNAMIC_SHARED):  # without what only opts in
            sizes[DYNAMIC_SHARED] = shared_bytes
        bound = [self._argument(value) for value in arguments]
        program = self.program
        launch(program.ptx, entry, bound, sizes, names=names, source=program.cuda_source, cubin=program.cubin)

    def encode_tensor_map(self, where: ctypes.c_void_p, dtype: Any, rank: int, data: Any, *rest: int) -> None:
        self.tensor_maps[where.value or 0] = tensor_map(self._argument(data), dtype, rank, *rest)

    def allocate(self, size: int) -> ctypes.c_void_p:
        self.tensors.append(HostTensor.of("workspace", allocations.fresh(size)))
        return ctypes.c_void_p(self.tensors[-1].address)

    def ignore(self, *_: Any) -> int:
        return 0

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, ctypes.c_void_p):
            return value
        address = value.value or 0
        if address in self.tensor_maps:
            return self.tensor_maps[address]
        holders = [t for t in self.tensors if t.address <= address < t.address + max(t.size, 1)]
        if holders:
            return max(holders, key=lambda t: (t.address == address, t.size)).starting_at(address)
        if address:
            raise LaunchError(
                f"the host code passes the address {address:#x}, which is in none of the tensors"
            )
        return None


class _DryCall(_Call):
    def launch(self, *_: Any) -> None:
        pass

    def encode_tensor_map(self, *_: Any) -> None:
        pass


_current: ContextVar[_Call] = ContextVar("tirx_cuda_emulated_call")


@functools.cache
def _global(method: str, *bound: int) -> str:
    """The name of an FFI global that forwards to the call in progress."""
    name = _PREFIX + ".".join([method, *map(str, bound)])
    forward = crosses_ffi(lambda *args: getattr(_current.get(), method)(*bound, *args))
    tvm_ffi.register_global_func(name, forward, override=True)
    return name


def launcher(program: Program, dry: bool = False) -> Callable[..., Any]:
    """If `dry`, only the host function runs, and so only checks the arguments."""
    renamed = {name: _global("launch", index) for index, name in enumerate(program.kernels)}
    renamed |= {"__tvm_set_device": _global("ignore"), packed.ENCODE: _global("encode_tensor_map")}
    allocator = str(identity(tvm_ffi.get_global_func(_global("allocate"))))
    routines = {symbol: text.replace("ALLOCATOR", allocator) for symbol, text in _ROUTINES.items()}
    function = host.loaded(host.linked(program.host, routines, renamed))[program.name]

    def run(*args: Any) -> Any:
        names = (*program.parameters, *["an extra argument"] * len(args))
        tensors = {i: HostTensor.of(names[i], arg) for i, arg in enumerate(args) if is_tensor(arg)}
        token = _current.set((_DryCall if dry else _Call)(program, list(tensors.values())))
        try:
            return function(*(tensors[i].handle if i in tensors else arg for i, arg in enumerate(args)))
        finally:
            _current.reset(token)

    return run
