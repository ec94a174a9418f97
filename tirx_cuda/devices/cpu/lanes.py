"""Values in TIR that are scalars or vectors."""

from collections.abc import Callable
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.codegen.casts import cast, number
from tirx_cuda.graph.elements import itemsize
from tirx_cuda.tile.language import Expr, assign, pointing_to
from tirx_cuda.tvm_compat.nodes import dtype_of, split_lanes

_STREAM = """
define linkonce_odr i32 @{name}(i64 %address, {kind} %words) {{
  %pointer = inttoptr i64 %address to ptr
  store {kind} %words, ptr %pointer, align 64, !nontemporal !{{i32 1}}
  ret i32 0
}}
"""


def element_of(value: Expr) -> str:
    return split_lanes(dtype_of(value))[0]


def lanes_of(value: Expr) -> int:
    return split_lanes(dtype_of(value))[1]


def spread(value: Expr, lanes: int) -> Expr:
    return value if lanes_of(value) == lanes else tirx.Broadcast(value, lanes)


def run_of(first: Expr, lanes: int) -> Expr:
    """The indices of neighbouring elements."""
    return first if lanes == 1 else tirx.Ramp(first, number(1, first), lanes)


def array(dtype: str, length: int) -> Any:
    """On the stack, or if LLVM can see each index, in registers."""
    return T.alloc_buffer((length,), dtype, scope="local", layout=None)


def memory_at(address: Expr, dtype: str) -> Any:
    pointer = T.bind(pointing_to(dtype, address))
    return T.decl_buffer((T.int64(2**62),), dtype, data=pointer, align=itemsize(dtype), layout=None)


def stream(address: Expr, words: Expr) -> None:
    """Store whole, aligned cache lines without reading them first. TIR has no such store of its own."""
    size = itemsize(element_of(words))
    kind, name = f"<{lanes_of(words)} x i{8 * size}>", f"stream_{dtype_of(words)}"
    with T.attr(0, "pragma_import_llvm", _STREAM.format(name=name, kind=kind)):
        T.evaluate(T.call_extern("int32", name, address, words))


def prefetch(element: Expr) -> None:
    """For reading, into every level of cache. It never faults, so the element need not exist."""
    T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", T.address_of(element), 0, 3, 1))


def let(value: Expr) -> Expr:
    """Compute it once, here. `assign` may change it, unless it is a bool.

    TVM's own `Bind` runs its analyser, which fails on vectors; and its arrays of bool vectors are too small.
    """
    if element_of(value) == "bool":
        byte = let(cast("uint8", value))
        return tirx.NE(byte, number(0, byte))
    held = array(dtype_of(value), 1)[0]
    assign(held, value)
    return held


def llvm(name: str, *operands: Expr, dtype: str | None = None) -> Expr:
    return T.call_llvm_pure_intrin(dtype or dtype_of(operands[0]), f"llvm.{name}", *operands)


def any_of(condition: Expr) -> Expr:
    return condition if lanes_of(condition) == 1 else llvm("vector.reduce.or", condition, dtype="bool")


def all_of(condition: Expr) -> Expr:
    return condition if lanes_of(condition) == 1 else llvm("vector.reduce.and", condition, dtype="bool")


def by_lane(value: Expr) -> Callable[[Expr], Expr]:
    """A function from a lane's number to its part of `value`."""
    if lanes_of(value) == 1:
        return lambda lane: value
    if element_of(value) == "bool":
        byte = by_lane(cast("uint8", value))
        return lambda lane: tirx.NE(byte(lane), T.uint8(0))
    held = array(element_of(value), lanes_of(value))
    T.buffer_store(held, value, [run_of(T.int32(0), lanes_of(value))])
    return lambda lane: held[lane]


def from_lanes(dtype: str, lanes: int, compute: Callable[[Expr], Expr]) -> Expr:
    held = array(dtype, lanes)
    with T.serial(lanes) as lane:
        assign(held[lane], compute(lane))
    return held[run_of(T.int32(0), lanes)]


def folded(value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """Combine a vector's lanes, as a tree."""
    while half := lanes_of(value) // 2:
        low, high = (let(tirx.Shuffle([value], list(range(start, start + half)))) for start in (0, half))
        value = let(combine(low, high))
    return value
