"""CPU tensors: TVM's real host function runs, and its calls into the CUDA runtime reach the emulator."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir

from tirx_cuda import emulator
from tirx_cuda.compiler.lower import DYNAMIC_SHARED, KernelSignature, kernel_signatures
from tirx_cuda.compiler.program import Program
from tirx_cuda.errors import LaunchError
from tirx_cuda.registry import compat
from tirx_cuda.runtime.host import compile_host
from tirx_cuda.runtime.tensors import HostTensor, is_tensor

_PREFIX = "tirx_cuda.emulated."
_WORKSPACE_ALIGNMENT = 256  # as from cudaMalloc


@dataclass
class _Call:
    """One run of a host function, standing in for the CUDA runtime."""

    program: Program
    kernels: list[tuple[str, KernelSignature]]
    tensors: list[HostTensor]
    tensor_maps: dict[int, emulator.TensorMap] = field(default_factory=dict)

    def launch(self, index: int, *values: Any) -> None:
        entry, signature = self.kernels[index]
        arguments, sizes = signature.split(list(values))

        def dimensions(tag: str) -> list[int]:
            return [sizes.get(f"{tag}.{axis}") or 1 for axis in "xyz"]  # TVM's runtime turns 0 into 1 too

        cluster = dimensions("clusterCtaIdx")
        emulator.launch(
            self.program.ptx,
            entry,
            dimensions("blockIdx"),
            dimensions("threadIdx"),
            [self._argument(value) for value in arguments],
            sizes.get(DYNAMIC_SHARED, 0),
            None if cluster == [1, 1, 1] else cluster,
            names=[str(parameter.name).removesuffix("_ptr") for parameter in signature.parameters],
            source=self.program.cuda_source,
        )

    def encode_tensor_map(self, where: ctypes.c_void_p, dtype: Any, rank: int, data: Any, *rest: int) -> None:
        values = iter(rest)
        dims, strides, box, steps = ([next(values) for _ in range(n)] for n in (rank, rank - 1, rank, rank))
        *modes, forced_type = (*values, -1)[:5]
        if str(dtype) in ("int16", "bool") or steps[0] != 1:  # the driver would take them
            raise LaunchError(
                f"TVM's runtime refuses a tensor map of {dtype} with element strides {steps}: "
                "describe int16 and bool as unsigned, and make the first element stride 1"
            )
        element = str(dtype) if forced_type < 0 else forced_type
        encoded = emulator.TensorMap.encode_tiled(
            self._argument(data), element, dims, strides, box, steps, *modes
        )
        self.tensor_maps[where.value or 0] = encoded

    def allocate(self, _device_type: int, _device: int, size: int, *_dtype: int) -> ctypes.c_void_p:
        memory = np.full(size + _WORKSPACE_ALIGNMENT, 0xFF, np.uint8)  # NaN in every float type
        start = -memory.ctypes.data % _WORKSPACE_ALIGNMENT
        self.tensors.append(HostTensor.of("workspace", memory[start : start + size]))
        return ctypes.c_void_p(memory.ctypes.data + start)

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
    forward = compat.crosses_ffi(lambda *args: getattr(_current.get(), method)(*bound, *args))
    tvm_ffi.register_global_func(name, forward, override=True)
    return name


def launcher(program: Program, dry: bool = False) -> Callable[..., Any]:
    """If `dry`, only the host function runs, and so only checks the arguments."""
    module = ir.load_json(program.launcher)
    kernels = list(kernel_signatures(module).items())
    names = {name: _global("launch", index) for index, (name, _) in enumerate(kernels)}
    names["__tvm_set_device"] = names["tirx.TVMBackendFreeWorkspace"] = _global("ignore")
    names["runtime.cuTensorMapEncodeTiled"] = _global("encode_tensor_map")
    names["tirx.TVMBackendAllocWorkspace"] = _global("allocate")

    def redirect(call: ir.Call) -> ir.Call:
        op, args = getattr(call.op, "name", ""), list(call.args)
        if op == "tirx.tvm_call_packed_lowered" and args[0].value in names:
            return ir.Call(call.op, [names[args[0].value], *args[1:]], ret_ty=call.ty)
        return ir.Call("tirx.tvm_call_packed", [names[op], *args], ret_ty=call.ty) if op in names else call

    host = compat.split_host_device_mods(module)[0]
    function = compile_host(host, lambda lowered: tvm_ffi.structural_map(lowered, (ir.Call, redirect)))[
        program.name
    ]

    def run(*args: Any) -> Any:
        names = (*program.parameters, *["an extra argument"] * len(args))
        tensors = {i: HostTensor.of(names[i], arg) for i, arg in enumerate(args) if is_tensor(arg)}
        token = _current.set((_DryCall if dry else _Call)(program, kernels, list(tensors.values())))
        try:
            return function(*(tensors[i].handle if i in tensors else arg for i, arg in enumerate(args)))
        finally:
            _current.reset(token)

    return run
