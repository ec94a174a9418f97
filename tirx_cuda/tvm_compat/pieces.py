"""Small pieces of IR that the passes build and read."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import tvm
from tvm import ir, tirx

from tirx_cuda.errors import BuildError
from tirx_cuda.tvm_compat.nodes import dtype_of, identity, nodes_in, op_name, rewrite, split_lanes
from tirx_cuda.tvm_compat.spans import stack_of

ADDRESS_OF = "tirx.address_of"
# A function's promise that its steps are positive, and that TVM may analyse its 32- and 64-bit integers.
# The library's templates make it, since they spell out each wide offset and each wrap.
IN_RANGE = "tirx_cuda.in_range"

_KINDS = {0: "int", 1: "uint", 6: "bool"}  # DLDataTypeCode; every other is some float


@dataclass(frozen=True)
class Type:
    """A dtype, taken apart."""

    element: str
    kind: str  # "int", "uint", "bool" or "float"; empty for void and for pointers
    bits: int
    lanes: int

    def of(self, element: str) -> str:
        """The dtype with as many lanes of another element."""
        return vector(element, self.lanes)


def vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"{element}x{lanes}"


def type_of(expr: Any) -> Type:
    return parse_type(ty.dtype if isinstance(ty := expr.ty, ir.PrimType) else "")


@functools.cache
def parse_type(dtype: str) -> Type:
    if dtype in ("", "void", "handle"):
        return Type("", "", 0, 1)
    (element, lanes), parsed = split_lanes(str(dtype)), tvm.DataType(dtype)
    return Type(element, _KINDS.get(parsed.type_code, "float"), parsed.bits, lanes)


def rounded(literal: tirx.FloatImm) -> tirx.FloatImm:
    """TVM keeps every float literal as a double, and folds it as one."""
    value, dtype = literal.value, dtype_of(literal)
    if dtype == "float64" or value == 0 or not math.isfinite(value):
        return literal
    limits = ml_dtypes.finfo(dtype)
    quantum = 2.0 ** (max(math.frexp(value)[1] - 1, limits.minexp) - limits.nmant)
    nearest = math.copysign(round(value / quantum) * quantum, value)
    return literal if nearest == value or abs(nearest) > float(limits.max) else tirx.FloatImm(dtype, nearest)


def wrapped(value: int, kind: Type) -> tirx.IntImm:
    if kind.kind == "bool":
        return tirx.IntImm("bool", value != 0)
    half = 2 ** (kind.bits - 1) if kind.kind == "int" else 0
    return tirx.IntImm(kind.element, (value + half) % 2**kind.bits - half)


def exists_in_cuda(kind: Type) -> bool:
    """Whether TVM prints a type for this vector, with the lanes side by side."""
    is_power = kind.lanes in (1, 2, 4, 8, 16) and (kind.kind != "bool" or kind.lanes == 1)
    return is_power and kind.bits * kind.lanes <= (256 if kind.bits >= 32 else 128)


def cast(dtype: str, value: Any) -> Any:
    """A `Cast` node where the types differ. Unlike `T.cast`, it folds nothing."""
    return value if dtype_of(value) == dtype else tirx.Cast(dtype, value)


def substitute(root: Any, variable: Any, value: Any) -> Any:
    return rewrite(root, tirx.Var, lambda found: value if found.same_as(variable) else found)


def variables_in(root: Any) -> set[int]:
    """The identities of the variables under `root`. A buffer is a variable too."""
    return set(map(identity, nodes_in(root, tirx.Var)))


def sequence(statements: Iterable[Any]) -> Any:
    flat = [s for part in statements for s in (part.seq if isinstance(part, tirx.SeqStmt) else [part])]
    return tirx.SeqStmt(flat) if len(flat) > 1 else flat[0] if flat else tirx.Evaluate(0)


def registers(name: str, dtype: str, length: int, before: list[Any]) -> Any:
    """A new local buffer, whose allocation is appended to `before`."""
    buffer = tirx.decl_buffer((length,), dtype, name, scope="local", layout=None)
    before.append(tirx.AllocBuffer(buffer))
    return buffer


def loop_with(loop: Any, **changes: Any) -> Any:
    fields = ("loop_var", "min", "extent", "kind", "body", "thread_binding", "annotations", "step", "span")
    return tirx.For(**{name: getattr(loop, name) for name in fields} | changes)


def call_with(call: Any, args: list[Any], dtype: str | None = None) -> Any:
    return ir.Call(call.op, args, attrs=call.attrs, span=call.span, ret_ty=dtype or call.ty)


def accesses_in(root: Any) -> list[Any]:
    """The loads and stores under `root`, apart from the loads that only name an address."""
    found = nodes_in(root, ir.TensorLoad, tirx.BufferStore, ir.Call)
    named = {identity(node.args[0]) for node in found if op_name(node) == ADDRESS_OF}
    return [node for node in found if not isinstance(node, ir.Call) and identity(node) not in named]


def buffer_of(access: Any) -> Any:
    return access.buffer if isinstance(access, tirx.BufferStore) else access.source


def is_local(buffer: Any) -> bool:
    return bool(buffer.ty.storage_scope == "local")


def refusal(node: Any, reason: str) -> BuildError:
    stack = stack_of(node)
    return BuildError("{}:{}: {}".format(*stack[-1], reason) if stack else reason)
