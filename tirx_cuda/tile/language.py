"""Statements and variables under TVM's IR builder, for tile operations and the library's templates.

The library's templates are traced, not parsed: Python's own `if` and `for` run while the kernel is built, and
`when` and `loop` run on the GPU. That costs a tenth of TVMScript's parser.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.tvm_compat.nodes import nodes_in
from tirx_cuda.tvm_compat.packed import TAKES_ADDRESSES
from tirx_cuda.tvm_compat.pieces import IN_RANGE

Expr = Any
Spec = TypeVar("Spec")

do = T.evaluate


def traced(name: str, emit: Callable[..., None], *args: Any) -> tirx.PrimFunc:
    """The kernel that `emit(*args)` emits."""
    with IRBuilder() as builder, T.prim_func():
        T.func_name(name)
        T.func_attr({IN_RANGE: True, TAKES_ADDRESSES: True})
        emit(*args)
    return builder.get()


def template(emit: Callable[[Spec], None]) -> Callable[[Spec], tirx.PrimFunc]:
    """Calling the decorated function gives the kernel that it emits, named after it."""
    return functools.wraps(emit)(lambda spec: traced(emit.__name__, emit, spec))


def flat_parameter(name: str, dtype: str) -> Any:
    """Declare memory of any length. It takes a tensor of any shape, of which only the address counts."""
    buffer = T.match_buffer(T.arg(name, T.handle()), (tirx.Var(f"{name}_size", "int64"),), dtype, layout=None)
    IRBuilder.name(name, buffer)
    return buffer


def integers(*names: str) -> list[Expr]:
    """Declare int32 parameters."""
    return [T.arg(name, T.int32()) for name in names]


def launch(blocks: Expr, warps: int) -> tuple[Expr, Expr, Expr]:
    """Start the device code of a kernel that needs no `Block`. Returns the block, the warp and the lane."""
    T.device_entry()
    leave_room_for(blocks=1)
    return T.cta_id([blocks]), T.warp_id([warps]), T.lane_id([WARP_SIZE])


def leave_room_for(blocks: int) -> None:
    """Let ptxas use the registers that this many blocks on an SM allow. It would sooner spill to fit more."""
    _until_the_end(T.attr({"tirx.launch_bounds_min_blocks_per_sm": blocks}))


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


def as_it_is_now(value: Expr) -> Expr:
    """For an expression that is used later, when a variable that it reads may have changed."""
    return keep("now", value) if ir.is_prim_expr(value) and nodes_in(value, ir.TensorLoad) else value


def constant(value: bool | int | float, dtype: str) -> Expr:
    """Any value of a type that C++ has. TVM prints neither the ends of int64 nor a float in full."""
    if not dtype.startswith("float") and -(2**63) < value < 2**63:
        return tirx.const(value, dtype)
    bits = np.array(value, dtype).view(f"u{np.dtype(dtype).itemsize}")
    word = tirx.const(int(bits), bits.dtype.name) if int(bits) < 2**63 else ~T.uint64(int(~bits))
    return word if dtype == "uint64" else T.reinterpret(dtype, word)


def repeated(count: int) -> Any:
    """`unrolled`, or for a count of 1 no loop at all."""
    return unrolled(count) if count > 1 else nullcontext(0)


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
