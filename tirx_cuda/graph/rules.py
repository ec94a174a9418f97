"""Type rules. Each takes an op's inputs and attributes, and gives its shape and dtype or says what is wrong.

Front ends broadcast and promote first, so these are strict.
"""

from collections.abc import Callable, Collection
from typing import Any

from tirx_cuda.errors import GraphError
from tirx_cuda.graph.elements import ELEMENTS, FLOATS, computed_in, itemsize
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node, Shape
from tirx_cuda.graph.sizes import Size

Inputs = tuple[Node, ...]
Type = tuple[Shape, str]
Rule = Callable[[Inputs, Any], Type]

NUMBERS = ("scalar", "const")  # ops that elementwise ops take as they are, with no broadcast
REDUCTIONS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}  # and the op that each repeats
PART = 16  # rows or columns that a `partial` reduces: one warp holds them, whatever a GEMM's tiles


def require(condition: object, problem: str, inputs: Inputs) -> None:
    if not condition:
        raise GraphError(f"{problem}; got {', '.join(x.type for x in inputs) or 'none'}")


def declared(inputs: Inputs, attrs: Any) -> Type:
    shape, dtype, *_ = attrs
    require(
        dtype in ELEMENTS and all(type(n) in (int, Size) and n >= 0 for n in shape),
        "has no valid type",
        inputs,
    )
    return shape, dtype


def common_shape(inputs: Inputs) -> Shape:
    shapes = {x.shape for x in inputs if x.op not in NUMBERS} or {()}
    require(len(shapes) == 1, "needs equal shapes", inputs)
    return shapes.pop()


def _common_dtype(inputs: Inputs) -> str:
    """A number may be held in the type that the op computes in."""
    dtype = inputs[0].dtype
    if any(x.dtype != dtype for x in inputs):
        dtype = min((x.dtype for x in inputs), key=itemsize)
        fits = (x.dtype == dtype or (x.op in NUMBERS and x.dtype == computed_in(dtype)) for x in inputs)
        require(all(fits), "needs equal dtypes", inputs)
    return dtype


def elementwise(arity: int, dtypes: Collection[str], result: str | None = None) -> Rule:
    def rule(inputs: Inputs, _: Any) -> Type:
        require(len(inputs) == arity, f"takes {arity} operands", inputs)
        dtype = _common_dtype(inputs)
        require(dtype in dtypes, f"is not defined for {dtype}", inputs)
        return common_shape(inputs), result or dtype

    return rule


def where(inputs: Inputs, _: Any) -> Type:
    require(len(inputs) == 3 and inputs[0].dtype == "bool", "takes a bool condition and two values", inputs)
    return common_shape(inputs), _common_dtype(inputs[1:])


def cast(inputs: Inputs, dtype: str) -> Type:
    require(len(inputs) == 1 and dtype in ELEMENTS, f"cannot make {dtype}", inputs)
    return inputs[0].shape, dtype


def bitcast(inputs: Inputs, dtype: str) -> Type:
    fits = itemsize(dtype) == itemsize(inputs[0].dtype) and "bool" not in (dtype, inputs[0].dtype)
    require(fits, f"needs a number as wide as {dtype}", inputs)
    return cast(inputs, dtype)


def intrinsic(inputs: Inputs, attrs: Any) -> Type:
    return common_shape(inputs), cast(inputs[:1], attrs[1])[1]


def view(inputs: Inputs, attrs: Any) -> Type:
    (source,), layout = inputs, Layout(*attrs)
    low, high = layout.reach
    require(layout.size == 0 or 0 <= low <= high < source.size, "reaches outside its source", inputs)
    return declared(inputs, (layout.shape, source.dtype))


def cat(inputs: Inputs, axis: int) -> Type:
    others = {(len(x.shape), x.shape[:axis], x.shape[axis + 1 :], x.dtype) for x in inputs}
    require(len(others) == 1, f"needs equal sizes except along axis {axis}", inputs)
    _, before, after, dtype = others.pop()
    return (*before, sum(x.shape[axis] for x in inputs), *after), dtype


def gather(inputs: Inputs, _: Any) -> Type:
    source, *indices = inputs
    fits = 0 < len(indices) <= len(source.shape) and all(index.dtype == "int64" for index in indices)
    require(fits and len({index.shape for index in indices}) == 1, "needs int64 indices of one shape", inputs)
    return (*indices[0].shape, *source.shape[len(indices) :]), source.dtype


def along_last_axis(dtypes: Collection[str], keeps: bool = False, result: str | None = None) -> Rule:
    def rule(inputs: Inputs, _: Any) -> Type:
        (x,) = inputs
        require(x.shape and x.shape[-1] and x.dtype in dtypes, "cannot take this operand", inputs)
        return x.shape if keeps else x.shape[:-1], result or x.dtype

    return rule


def partial(dtypes: Collection[str]) -> Rule:
    def rule(inputs: Inputs, attrs: tuple[str, int]) -> Type:
        (x,), (op, axis) = inputs, attrs
        is_known = op in REDUCTIONS and axis in (1, 2)
        require(is_known and len(x.shape) == 3 and x.dtype in dtypes, "cannot take this operand", inputs)
        return tuple(-(-size // PART) if at == axis else size for at, size in enumerate(x.shape)), x.dtype

    return rule


def matmul(inputs: Inputs, dtype: str) -> Type:
    a, b = inputs
    fits = len(a.shape) == len(b.shape) == 3 and (a.shape[0], a.shape[2]) == b.shape[:2]
    require(fits, "needs shapes [batch, m, k] and [batch, k, n]", inputs)
    require(
        len({a.dtype in FLOATS, b.dtype in FLOATS, dtype in FLOATS}) == 1, "mixes kinds of number", inputs
    )
    return declared(inputs, ((*a.shape[:2], b.shape[2]), dtype))


def set_region(inputs: Inputs, attrs: Any) -> Type:
    base, value = inputs
    require(view((base,), attrs) == (value.shape, value.dtype), "needs a value like its region", inputs)
    require(not Layout(*attrs).overlaps, "cannot write a view whose elements overlap", inputs)
    return base.shape, base.dtype


def scatter(inputs: Inputs, attrs: Any) -> Type:
    base, value, *indices = inputs
    region = Node("view", (base,), None, *view((base,), attrs[0]))
    require(
        gather((region, *indices), None) == (value.shape, value.dtype),
        "needs a value like its region",
        inputs,
    )
    return base.shape, base.dtype


def call(inputs: Inputs, attrs: Any) -> Type:
    """A call has no elements itself; `result` nodes name what it gives."""
    for result in attrs[0]:
        declared(inputs, result)
    return (), "bool"


def result(inputs: Inputs, position: int) -> Type:
    (source,) = inputs
    require(source.op in ("iterate", "kernel_call") and position >= 0, "needs a call", inputs)
    return declared(inputs, source.attrs[0][position])
