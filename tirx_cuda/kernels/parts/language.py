"""A thin layer over TVM's IR builder, so that a template reads as its algorithm.

Templates are traced, not parsed: Python's own `if` and `for` run while the kernel is built, and `when`
and `loop` run on the GPU. That lets them share parts, and costs a tenth of TVMScript's parser.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.intrinsics.mma import shared_address
from tirx_cuda.tvm_compat.pieces import IN_RANGE

Expr = Any
Spec = TypeVar("Spec")

SWIZZLE_ALIGNMENT = 1024  # bytes: TMA and wgmma repeat their swizzle every 8 rows of 128

do = T.evaluate


def traced(name: str, emit: Callable[..., None], *args: Any) -> tirx.PrimFunc:
    """The kernel that `emit(*args)` emits."""
    with IRBuilder() as builder, T.prim_func():
        T.func_name(name)
        T.func_attr({IN_RANGE: True})
        emit(*args)
    return builder.get()


def template(emit: Callable[[Spec], None]) -> Callable[[Spec], tirx.PrimFunc]:
    """Calling the decorated function gives the kernel that it emits, named after it."""
    return functools.wraps(emit)(lambda spec: traced(emit.__name__, emit, spec))


def flat_parameter(name: str, dtype: str) -> Any:
    """Declare a contiguous tensor of one dimension and any length."""
    buffer = T.match_buffer(T.arg(name, T.handle()), (tirx.Var(f"{name}_size", "int64"),), dtype, layout=None)
    IRBuilder.name(name, buffer)
    return buffer


def integers(*names: str) -> list[Expr]:
    """Declare int32 parameters."""
    return [T.arg(name, T.int32()) for name in names]


def launch(blocks: Expr, warps: int, cluster: int = 1) -> tuple[Expr, Expr, Expr]:
    """Start the device code. Returns the block, the warp and the lane."""
    T.device_entry()
    leave_room_for(blocks=1)
    if cluster > 1:
        T.cta_id_in_cluster([cluster])
    return T.cta_id([blocks]), T.warp_id([warps]), T.lane_id([WARP_SIZE])


def leave_room_for(blocks: int) -> None:
    """Let ptxas use the registers that this many blocks on an SM allow. It would sooner spill to fit more."""
    _until_the_end(T.attr({"tirx.launch_bounds_min_blocks_per_sm": blocks}))


def shared_memory(size: int, alignment: int = 16) -> Expr:
    """The address of the block's dynamic shared memory, which itself is aligned to 16 bytes."""
    padded = size + alignment - 16
    pool = T.alloc_buffer((padded,), "uint8", scope="shared.dyn", align=16)
    IRBuilder.name("shared", pool)
    _until_the_end(T.attr({"tirx.dyn_smem_bytes": padded}))
    address = shared_address(pool)
    return keep("shared_base", address if alignment == 16 else (address + (alignment - 1)) & -alignment)


def _until_the_end(attributes: Any) -> None:
    for frame in getattr(attributes, "frames", [attributes]):
        frame.add_callback(functools.partial(frame.__exit__, None, None, None))
        frame.__enter__()


def registers(name: str, shape: tuple[int, ...], dtype: str) -> Any:
    held = T.alloc_local(shape, dtype)
    IRBuilder.name(name, held)
    return held


def assign(target: Expr, value: Expr) -> None:
    """`target = value`, for a variable or an element of a buffer."""
    T.buffer_store(target.source, value, list(target.indices))


def variable(name: str, value: Expr) -> Expr:
    """A register that `assign` may change. An expression reads it where that expression is used."""
    if isinstance(value, int | float):
        value = tirx.const(value, "float32" if isinstance(value, float) else "int32")
    target = registers(name, (1,), str(value.ty.dtype))[0]
    assign(target, value)
    return target


keep = variable  # for a value that is computed once, here, and never changed


def constant(value: bool | int | float, dtype: str) -> Expr:
    """Any value of a type that C++ has. TVM prints neither the ends of int64 nor a float in full."""
    if not dtype.startswith("float") and -(2**63) < value < 2**63:
        return tirx.const(value, dtype)
    bits = np.array(value, dtype).view(f"u{np.dtype(dtype).itemsize}")
    word = tirx.const(int(bits), bits.dtype.name) if int(bits) < 2**63 else ~T.uint64(int(~bits))
    return word if dtype == "uint64" else T.reinterpret(dtype, word)


def loop(start: Expr, stop: Expr, step: Expr = None) -> Any:
    return T.serial(start, stop, step=step, unroll=False)


def unrolled(extent: int) -> Any:
    """A loop that NVRTC unrolls. Leaving that to it keeps TVM's passes short."""
    return T.serial(extent, unroll=True)


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


@contextmanager
def either(condition: Expr) -> Iterator[tuple[Any, Any]]:
    """The two branches of an `if`, each to be entered by a `with` of its own."""
    with T.If(condition):
        yield T.Then(), T.Else()


def ceil_div(a: Expr, b: Expr) -> Expr:
    return divide(a + (b - 1), b)[0]


def divide(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Quotient and remainder of numbers that are not negative, without floor division's corrections."""
    return tirx.truncdiv(a, b), tirx.truncmod(a, b)


def pointing_to(dtype: str, pointer: Expr) -> Expr:
    """The same global address, as a pointer to another type."""
    return T.reinterpret(ir.PointerType(ir.PrimType(dtype), "global"), pointer)


def wide(index: Expr) -> Expr:
    return T.Cast("int64", index) if not isinstance(index, int) else T.int64(index)
