"""Python objects that emit code, such as tiles, in a parsed kernel.

TVM's parser binds a name to such an object only until its block ends, so `acc = acc * 2` in a loop would be
lost. Here a `KernelValue` is a variable, as a number is: assigning to its name stores into it.
"""

import abc
from collections.abc import Callable
from typing import Any, Self

from tvm.script.parser.core import doc
from tvm.script.parser.core.evaluator import DEFAULT_OP

from tirx_cuda.errors import OperandError
from tirx_cuda.tvm_compat.script import expression_context

# The homes of TVM's functions of scalars.
_BUILDERS = ("tvm.tirx.op", "tvm.tirx.script.builder", "tvm.tirx.expr", "tvm.ir")


class KernelObject:
    """The parser binds a name to it as it is."""


class KernelValue(KernelObject, abc.ABC):
    is_named = False  # so that another name for it needs a copy

    @abc.abstractmethod
    def copy(self) -> "KernelValue": ...

    @abc.abstractmethod
    def is_like(self, value: Any) -> bool:
        """Whether `assign` would leave it equal to `value`."""

    @abc.abstractmethod
    def assign(self, value: Any) -> None: ...

    @classmethod
    @abc.abstractmethod
    def lift(cls, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Apply a function of scalars to each element."""

    def name(self, name: str) -> Self:
        self.is_named = True
        return self


def first_of(kind: type, value: Any) -> Any:
    """The value if it is of this kind, or else the first such in its lists and tuples."""
    if isinstance(value, list | tuple):
        return next((found for part in value if (found := first_of(kind, part)) is not None), None)
    return value if isinstance(value, kind) else None


def detached(value: Any) -> Any:
    """`value`, with a copy of each part of it that a later assignment could change."""
    if type(value) in (list, tuple):
        return type(value)(map(detached, value))
    return value.copy() if isinstance(value, KernelValue) and value.is_named else value


def named(name: str, value: Any) -> Any:
    """What a new name is bound to."""
    if type(value) in (list, tuple):
        return type(value)(named(name, part) for part in value)
    return detached(value).name(name) if isinstance(value, KernelValue) else value


def bind_with(stock: Callable[..., Any], parser: Any, node: Any, name: str, value: Any) -> Any:
    """Binds the `as` of a `with` to one of our objects, which TVM refuses."""
    return (
        named(name, value) if first_of(KernelObject, value) is not None else stock(parser, node, name, value)
    )


def add_name(stock: Callable[..., Any], table: Any, name: str, value: Any, *rest: Any, **more: Any) -> None:
    """The table of names would compare a value with the old one, and so emit code."""
    is_ours = first_of(KernelObject, value) is not None
    stock(table, name, KernelObject() if is_ours else value, *rest, **more)
    if is_ours:
        table.name2value[name][-1] = value


def operate(stock: Callable[..., Any], op: Any, values: list[Any]) -> Any:
    """A scalar's own comparisons refuse a `KernelValue`."""
    if (found := first_of(KernelValue, values)) is None:
        return stock(op, values)
    if isinstance(op, doc.And | doc.Or | doc.Not):
        raise OperandError("a tile is neither true nor false; combine conditions with &, | and ~")
    function = DEFAULT_OP[type(op)]
    is_lifted = isinstance(op, doc.Eq | doc.NotEq | doc.Lt | doc.LtE | doc.Gt | doc.GtE)
    return _computed_once(found.lift(function, *values) if is_lifted else function(*values))


def evaluate(stock: Callable[..., Any], evaluator: Any, node: Any) -> Any:
    """TVM's functions of scalars, such as `T.exp`, apply to each element of a `KernelValue`."""
    if not isinstance(node, doc.Call):
        return stock(evaluator, node)
    function, *given = (evaluator.value_table.get(getattr(x, "id", None)) for x in (node.func, *node.args))
    found = next((value for value in given if isinstance(value, KernelValue)), None)
    if found is None or not str(getattr(function, "__module__", "")).startswith(_BUILDERS):
        return _computed_once(stock(evaluator, node))
    args = [stock(evaluator, arg) for arg in node.args]
    keywords = {keyword.arg: stock(evaluator, keyword.value) for keyword in node.keywords}
    return _computed_once(found.lift(function, *args, **keywords))


def _computed_once(result: Any) -> Any:
    if isinstance(result, KernelValue) and expression_context() == "loop test":
        raise OperandError("a tile in a loop's test would be computed only once; assign it in the loop")
    return result
