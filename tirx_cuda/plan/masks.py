"""Recognises a causal mask, by working out its formula from the ops that make it."""

import math

import ml_dtypes

from tirx_cuda.graph import build
from tirx_cuda.graph.elements import FLOATS, itemsize, numpy_type
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import value_of
from tirx_cuda.graph.sizes import Symbolic
from tirx_cuda.plan.index import Index, located, total

_DEEPEST_MASK = 10  # ops


class Mismatch(Exception):
    """The graph is not what was looked for."""


def known_number(node: Node) -> float | None:
    """A symbolic one is fixed."""
    number = build.number_in(node)
    if number and isinstance(number.data, Symbolic):
        number = build.scalar(number.data.fixed(), number.dtype)
    return value_of(number) if number else None


def hides(node: Node) -> bool:
    """Whether it is -inf, or the lowest finite number, which many models write for it."""
    value = known_number(node)
    is_wide = node.dtype in FLOATS and itemsize(node.dtype) > 1
    return is_wide and value is not None and value <= float(ml_dtypes.finfo(numpy_type(node.dtype)).min)


def causal_period(mask: Node, keeps: bool, keys: int) -> int:
    """The number of queries, if the mask keeps just the keys up to each query's own number."""
    rows, column = Index.variable("row"), Index.variable("column", keys)
    margin = _margin(mask, rows * keys + column)
    margin = margin if keeps else _opposite(margin)
    row = margin + column
    periods = [atom.extent or mask.size // keys for atom, _ in row.terms]
    if len(periods) != 1 or row not in (rows % periods[0], rows):
        raise Mismatch
    return periods[0]


def _margin(node: Node, element: Index, depth: int = 0) -> Index:
    """An integer's value; for a mask, something that is negative just where it is false or -inf."""
    is_integer = node.dtype in ("int64", "int32")
    if depth > _DEEPEST_MASK or not (is_integer or node.dtype == "bool" or node.dtype in FLOATS):
        raise Mismatch
    if (value := known_number(node)) is not None and is_integer:
        return Index((), int(value))
    if node.op == "arange":
        return element
    operands = list(node.inputs)
    if node.op == "view":
        element = located(element, *node.attrs)
    elif node.op == "and" and node.dtype == "bool":
        operands = [x for x in operands if known_number(x) is not True]
    elif node.op == "where" and not is_integer:
        choices = [-math.inf if hides(x) else known_number(x) for x in operands[1:]]
        kept = [True, False] if node.dtype == "bool" else [0, -math.inf]
        if choices not in (kept, kept[::-1]):
            raise Mismatch
        margin = _margin(operands[0], element, depth + 1)
        return margin if choices == kept else _opposite(margin)
    parts = [_margin(x, element, depth + 1) for x in operands]
    if node.op == "view" or (node.op == "and" and len(parts) == 1):
        return parts[0]
    if node.op == "not" and node.dtype == "bool":
        return _opposite(parts[0])
    signs = {"add": (1, 1), "sub": (1, -1), "le": (-1, 1), "lt": (-1, 1)}
    if node.op not in signs or operands[0].dtype not in ("int64", "int32"):
        raise Mismatch
    return total(part * sign for part, sign in zip(parts, signs[node.op], strict=True)) + -(node.op == "lt")


def _opposite(margin: Index) -> Index:
    """Negative just where `margin` is not."""
    return margin * -1 + -1
