"""The op table. An op's meaning is its NumPy function, which the interpreter runs and every device matches.

| Op | Attributes |
|---|---|
| `input` | shape, dtype, and whether its memory is aligned to 16 bytes |
| `scalar` | (), dtype. Its value is given at run time. |
| `const` | (), dtype, and its value as JSON text, in which NaN equals itself and -0.0 differs from 0.0 |
| `arange` | shape, dtype |
| `cast`, `bitcast`, `matmul` | the result's dtype |
| `check` | whether it checks an index, and the message if the condition is ever false. Otherwise `where`. |
| `intrinsic` | an `Opaque`, and the result's dtype |
| `view`, `set` | a `Layout` |
| `cat` | the axis |
| `partial` | a reduction's name, and the axis of a product along which it takes each 16 elements |
| `scatter` | a `Layout`, and whether to add. A negative index writes nothing. |
| `iterate` | the results' types, the body's `Structure`, which input each argument is, and the most steps |
| `kernel_call` | the results' types, an `Opaque`, and the results' places among the kernel's arguments |
| `result` | which of its call's results |

An `iterate` takes the carried values, whether to stop, and what its body captures. Its body gives the first
two anew. `set` and `scatter` always write their first input's memory.
Reductions and scans run along the last axis.
"""

import json
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from tirx_cuda.graph import rules
from tirx_cuda.graph.elements import ELEMENTS, FLOATS, INTEGERS, computed_in, convert, itemsize, numpy_type
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.sizes import Symbolic

Array = np.ndarray[Any, Any]
Kind = Literal[
    "leaf", "elementwise", "movement", "reduce", "partial", "dot", "scan", "update", "call", "result"
]

ACCUMULATORS = frozenset({"float32", "float64", "int32", "int64", "uint64"})

_NUMERIC = FLOATS | INTEGERS
_BITS = INTEGERS | {"bool"}
_COMBINING: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class Opaque:
    """A user's intrinsic or kernel. Its PTX is its meaning, and a stored plan keeps only its name."""

    name: str
    target: Any = field(default=None, repr=False)


@dataclass(frozen=True)
class Op:
    kind: Kind
    rule: rules.Rule
    meaning: Callable[..., Any] | None = None  # of the node and its operands
    cost: int = 1  # arithmetic for each element, in additions
    exact: bool = False  # its result is one of its operands' values, so it needs no rounding


def evaluate(node: Node, operands: list[Array]) -> Array:
    op = OPS[node.op]
    assert op.meaning is not None, f"{node.op} has no NumPy meaning"
    if op.kind in ("elementwise", "dot") and node.op not in ("bitcast", "copy"):
        operands = [
            convert(array, computed_in(x.dtype)) for array, x in zip(operands, node.inputs, strict=True)
        ]
    with np.errstate(all="ignore"):
        return convert(op.meaning(node, *operands), node.dtype)


def work(node: Node) -> int:
    """How much arithmetic it is, in additions."""
    op = OPS[node.op]
    return op.cost * elements_met(node) * (node.inputs[0].shape[-1] if op.kind == "dot" else 1)


def elements_met(node: Node) -> int:
    """By a loop that computes it: a reduction's terms, and otherwise the elements that it would store."""
    return node.inputs[0].size if OPS[node.op].kind in ("reduce", "partial") else stored_part(node).size


def stored_part(node: Node) -> Node:
    """The elements that storing it puts in memory: for an update, only the new ones."""
    return node.inputs[1] if OPS[node.op].kind == "update" else node


def value_of(node: Node) -> Any:
    """Of a `const` or a `scalar`. None for a scalar that is symbolic, or not yet known."""
    if node.op == "const":
        return json.loads(node.attrs[2])
    return None if isinstance(node.data, Symbolic) else node.data


def is_aligned(node: Node) -> bool:
    """Whether its memory is aligned to 16 bytes, as all is but some inputs'."""
    while OPS[node.op].kind == "update":
        node = node.inputs[0]
    return node.op != "input" or bool(node.attrs[2])


def _each(
    function: Any,
    dtypes: Collection[str],
    arity: int = 1,
    cost: int = 1,
    exact: bool = False,
    result: Any = None,
) -> Op:
    rule = rules.elementwise(arity, dtypes, result)
    return Op("elementwise", rule, lambda _, *operands: function(*operands), cost, exact)


def _reduce(node: Node, x: Array) -> Any:
    return _COMBINING[node.op].reduce(_wide(x), -1)


def _partial(node: Node, x: Array) -> Any:
    op, axis = node.attrs
    return _COMBINING[op].reduceat(_wide(x), np.arange(0, x.shape[axis], rules.PART), axis)


def _wide(x: Array) -> Array:
    """NumPy adds along a strided axis one by one, which would lose more than any device does."""
    return x.astype(np.float64) if x.dtype == np.float32 else x


def _viewed(source: Array, layout: Layout) -> Array:
    strides = [stride * source.itemsize for stride in layout.strides]
    flat = np.ascontiguousarray(source).reshape(-1)
    bits = flat[layout.offset :].view(f"u{source.itemsize}")  # as_strided does not know every narrow float
    return np.lib.stride_tricks.as_strided(bits, layout.shape, strides).view(source.dtype)


def _set(node: Node, base: Array, value: Array) -> Array:
    _viewed(base, node.attrs)[...] = value
    return base


def _scatter(node: Node, base: Array, value: Array, *indices: Array) -> Array:
    layout, adds = node.attrs
    valid = np.all([index >= 0 for index in indices], axis=0)
    region, places = _viewed(base, layout), tuple(index[valid] for index in indices)
    if adds:
        np.add.at(region, places, value[valid])
    else:
        region[places] = value[valid]
    return base


def _matmul(node: Node, a: Array, b: Array) -> Array:
    return np.matmul(a, b, dtype=np.int64 if node.dtype in INTEGERS else None)  # type: ignore[no-any-return]


def _truncated_quotient(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b  # type: ignore[no-any-return]


def _shift(function: Any) -> Callable[[Array, Array], Any]:
    """A count past the width shifts everything out."""

    def shift(x: Array, count: Array) -> Any:
        last = x.dtype.type(8 * itemsize(x.dtype.name) - 1)
        inside = (count >= 0) & (count <= last)
        return np.where(inside, function(x, np.where(inside, count, 0)), function(function(x, last), 1))

    return shift


_TRANSCENDENTAL = {
    "exp": np.exp, "exp2": np.exp2, "expm1": np.expm1, "log": np.log, "log2": np.log2, "log10": np.log10,
    "log1p": np.log1p, "sin": np.sin, "cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos,
    "atan": np.arctan, "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh,
    "erf": np.vectorize(math.erf, otypes=[np.float64]), "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}  # fmt: skip
_ROUNDINGS = {"floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}

OPS: dict[str, Op] = {
    "input": Op("leaf", rules.declared, cost=0),
    "scalar": Op("leaf", rules.declared, value_of, cost=0),
    "const": Op("leaf", rules.declared, value_of, cost=0),
    "arange": Op("movement", rules.declared, lambda node: np.arange(node.size), cost=0),
    "view": Op("movement", rules.view, lambda node, x: _viewed(x, node.attrs), cost=0),
    "cat": Op("movement", rules.cat, lambda node, *parts: np.concatenate(parts, node.attrs), cost=0),
    "gather": Op("movement", rules.gather, lambda _, source, *indices: source[indices], cost=0),
    "copy": _each(lambda x: x, ELEMENTS, cost=0, exact=True),
    "cast": Op("elementwise", rules.cast, lambda _, x: x),
    "bitcast": Op("elementwise", rules.bitcast, lambda node, x: x.view(numpy_type(node.dtype)), 0, True),
    "where": Op("elementwise", rules.where, lambda _, *operands: np.where(*operands), exact=True),
    "check": Op("elementwise", rules.where, lambda _, *operands: np.where(*operands), exact=True),
    "intrinsic": Op("elementwise", rules.intrinsic, exact=True),
    "neg": _each(np.negative, _NUMERIC, exact=True),
    "abs": _each(np.abs, _NUMERIC, exact=True),
    "add": _each(np.add, _NUMERIC, 2),
    "sub": _each(np.subtract, _NUMERIC, 2),
    "mul": _each(np.multiply, _NUMERIC, 2),
    "div": _each(np.divide, FLOATS, 2, cost=4),
    "quotient": _each(_truncated_quotient, INTEGERS, 2, cost=8),  # the divisor is never zero
    "fmod": _each(np.fmod, _NUMERIC, 2, cost=8, exact=True),  # nor is an integer one here
    "pow": _each(np.power, FLOATS, 2, cost=16),
    "atan2": _each(np.arctan2, FLOATS, 2, cost=16),
    "maximum": _each(np.maximum, _NUMERIC, 2, exact=True),
    "minimum": _each(np.minimum, _NUMERIC, 2, exact=True),
    "sqrt": _each(np.sqrt, FLOATS, cost=4),
    "rsqrt": _each(lambda x: 1 / np.sqrt(x), FLOATS, cost=4),
    **{name: _each(function, FLOATS, cost=8) for name, function in _TRANSCENDENTAL.items()},
    **{name: _each(function, FLOATS, exact=True) for name, function in _ROUNDINGS.items()},
    **{name: _each(function, ELEMENTS, 2, result="bool") for name, function in _COMPARISONS.items()},
    "not": _each(np.invert, _BITS),
    "and": _each(np.bitwise_and, _BITS, 2),
    "or": _each(np.bitwise_or, _BITS, 2),
    "xor": _each(np.bitwise_xor, _BITS, 2),
    "shift_left": _each(_shift(np.left_shift), INTEGERS, 2),
    "shift_right": _each(_shift(np.right_shift), INTEGERS, 2),
    **{name: Op("reduce", rules.along_last_axis(ACCUMULATORS), _reduce) for name in rules.REDUCTIONS},
    "partial": Op("partial", rules.partial(ACCUMULATORS), _partial),  # only a GEMM's epilogue has a kernel
    "matmul": Op("dot", rules.matmul, _matmul, cost=2),
    "cumsum": Op("scan", rules.along_last_axis(ACCUMULATORS, True), lambda _, x: np.cumsum(_wide(x), -1)),
    "cumprod": Op("scan", rules.along_last_axis(ACCUMULATORS, True), lambda _, x: np.cumprod(_wide(x), -1)),
    "argsort": Op(  # stable and ascending
        "scan",
        rules.along_last_axis(("int32", "int64"), True, "int64"),
        lambda _, x: np.argsort(x, -1, kind="stable"),
        cost=16,
    ),
    "set": Op("update", rules.set_region, _set, cost=0),
    "scatter": Op("update", rules.scatter, _scatter),
    "iterate": Op("call", rules.call, cost=0),
    "kernel_call": Op("call", rules.call, cost=0),
    "result": Op("result", rules.result, cost=0),
}
