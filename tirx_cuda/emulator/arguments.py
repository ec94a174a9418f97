"""Turns a launch's Python arguments into parameter bytes and global buffers."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from tirx_cuda.emulator.machine.buffers import TAG_SHIFT, WINDOWS, GlobalMemory
from tirx_cuda.emulator.machine.kernel import Kernel
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.numerics.formats import FORMATS
from tirx_cuda.emulator.ptx.layout import align_up
from tirx_cuda.emulator.ptx.syntax import Declaration, Pointer
from tirx_cuda.emulator.tensor_map import TensorMap
from tirx_cuda.emulator.views import View, is_tensor, view_of
from tirx_cuda.errors import LaunchError

_MAX_PARAMETER_BYTES = 32764
_MAX_CONSTANT_BYTES = 65536
_MAX_VARIABLE_BYTES = 1 << 34
_ALLOCATION_ALIGNMENT = 256  # of cudaMalloc
_FLOAT_OF_SIZE = {4: "f32", 8: "f64"}


def bind(
    kernel: Kernel,
    args: Sequence[Any],
    names: Sequence[str] | None,
    reachable: Sequence[Any],
    variables: dict[str, Array],
) -> GlobalMemory:
    """The global memory of one launch: its arguments, its parameters and the module's variables."""
    entry, parameters = kernel.entry.name, kernel.linked.parameters
    if not isinstance(args, list | tuple):
        raise LaunchError(f"args must be a list or a tuple, not {type(args).__name__}")
    if len(args) != len(parameters):
        declared = ", ".join(_spell(declaration) for declaration, _ in parameters)
        raise LaunchError(
            f"{entry} takes {len(parameters)} arguments ({declared}), but {len(args)} were given"
        )
    if names is not None and len(names) != len(args):
        raise LaunchError(f"names has {len(names)} entries for {len(args)} arguments")
    total = max((symbol.address + symbol.size for _, symbol in parameters), default=0)
    if total > _MAX_PARAMETER_BYTES or kernel.constant_bytes > _MAX_CONSTANT_BYTES:
        raise LaunchError(f"{entry} has more than 32,764 bytes of parameters or 64 KiB of constants")

    memory, packed = GlobalMemory(), bytearray(total)
    for position, (value, (declaration, symbol)) in enumerate(zip(args, parameters, strict=True)):
        name = f"argument {position}" if names is None else f"argument {position} '{names[position]}'"
        data = _encode(memory, value, declaration, name)
        if len(data) != symbol.size:
            given = "a pointer" if value is None or is_tensor(value) else type(value).__name__
            raise LaunchError(
                f"{name} of {entry} is {_spell(declaration)}, but got {given} of {len(data)} bytes"
            )
        if is_tensor(value) or isinstance(value, TensorMap):  # either starts with its address
            memory.pointers[symbol] = memory.buffers.get(int.from_bytes(data[:8], "little") >> TAG_SHIFT)
        elif symbol.size >= 8 and not isinstance(value, numbers.Number | None):
            memory.pointers[symbol] = None
        packed[symbol.address : symbol.address + symbol.size] = data
    for position, tensor in enumerate(reachable):
        name = f"reachable[{position}]"
        _map(memory, view_of(tensor, name), name)
    memory.add_window("param", "the parameters", np.frombuffer(packed, np.uint8))
    _load_variables(kernel, memory, variables)
    return memory


def _spell(declaration: Declaration) -> str:
    return f".{declaration.type}" + (f"[{declaration.elements}]" if declaration.elements != 1 else "")


def _map(memory: GlobalMemory, view: View, name: str) -> int:
    # NumPy aligns an allocation to 16 bytes only; on a GPU it would have 256, and sector counts show it.
    low_bits = align_up(view.address, _ALLOCATION_ALIGNMENT) if view.is_allocation else None
    buffer = memory.add(name, view.extent, low_bits)
    buffer.views.append(view.rows)
    return buffer.base + view.origin


def _encode(memory: GlobalMemory, value: Any, declaration: Declaration, name: str) -> bytes:
    is_float = declaration.type in FORMATS
    if value is None or is_tensor(value):
        if is_float:
            raise LaunchError(f"{name} is {_spell(declaration)}: pass a number, not {type(value).__name__}")
        return (0 if value is None else _map(memory, view_of(value, name), name)).to_bytes(8, "little")
    if isinstance(value, TensorMap):
        return value.tiling.pack(_map(memory, value.view, name))
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    size = declaration.size
    if isinstance(value, np.generic) and value.dtype.kind in "fV" and value.itemsize == size <= 2:
        return value.tobytes()  # CUDA declares half and fp8 parameters as plain bytes
    if isinstance(value, numbers.Integral | np.bool_) and not is_float and size <= 16:
        if not -(1 << 8 * size) // 2 <= int(value) < 1 << 8 * size:
            raise LaunchError(f"{name} is {_spell(declaration)}, which cannot hold {value}")
        return (int(value) % (1 << 8 * size)).to_bytes(size, "little")
    if isinstance(value, numbers.Real) or (isinstance(value, np.generic) and value.dtype.name == "bfloat16"):
        # Newer compilers declare float parameters as .b32 and .b64.
        format = (
            declaration.type if is_float else _FLOAT_OF_SIZE.get(size) if declaration.type[0] == "b" else None
        )
        if format is None:
            hint = "an int, or a NumPy scalar of that size such as np.float16"
            raise LaunchError(f"{name} is {_spell(declaration)}, which cannot take {value!r}: pass {hint}")
        try:
            return FORMATS[format].encode(np.array([value], np.float64)).tobytes()
        except OverflowError:
            raise LaunchError(f"{name} is too large for {_spell(declaration)}") from None
    kinds = "a CPU tensor, a NumPy array, a number, None, bytes or a TensorMap"
    raise LaunchError(f"{name} cannot be a {type(value).__name__}: pass {kinds}")


def _load_variables(kernel: Kernel, memory: GlobalMemory, variables: dict[str, Array]) -> None:
    """A global variable takes its initial value when it is first added to `variables`."""
    constants = np.zeros(kernel.constant_bytes, np.uint8)
    storage, positions = {}, kernel.linked.variables
    for symbol in kernel.linked.symbols:
        if symbol.space == "const":
            storage[symbol] = constants[symbol.address : symbol.address + symbol.size]
        elif symbol.space == "global":
            if symbol.size > _MAX_VARIABLE_BYTES:
                raise LaunchError(
                    f"variable {symbol.name} has {symbol.size} bytes; at most 16 GiB are emulated"
                )
            if symbol.name not in variables:
                storage[symbol] = variables[symbol.name] = np.zeros(symbol.size, np.uint8)
    # Those that only the module's other kernels name may be reached through pointers.
    mapped = {
        name: memory.add_variable(positions[name], name, view_of(data, f"variable {name}").extent)
        for name, data in variables.items()
        if name in positions
    }
    memory.symbols = {
        each: mapped[each.name].base for each in kernel.linked.symbols if each.space == "global"
    }

    def address(pointer: Pointer) -> int:
        target = pointer.target
        if target.space == "global":
            return memory.symbols[target] + pointer.plus
        return WINDOWS[target.space] * pointer.generic + target.address + pointer.plus

    for symbol, data in storage.items():
        data[: len(symbol.contents)] = np.frombuffer(symbol.contents, np.uint8)
        for pointer in symbol.pointers:
            data[pointer.at :][:8] = np.array([address(pointer) % 2**64], np.uint64).view(np.uint8)
    memory.add_window("const", "constant memory", constants)
