"""The sizes, strides and numbers that Dynamo has seen change, as the symbols of a trace.

Stand-ins have torch's symbols, so that torch works out each result's shape. A graph has ours.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tirx_cuda.frontends.tracing import compat
from tirx_cuda.graph import sizes
from tirx_cuda.graph.sizes import Symbols, Values

Formula = Any  # of sympy, in torch's symbols

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv,
    "Mod": operator.mod, "PythonMod": operator.mod, "Max": max, "Min": min,
}  # fmt: skip


def numbers_of(value: Any) -> tuple[Any, ...]:
    """All that may vary in an argument."""
    return (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else (value,)


def formulas_of(example: Any) -> list[Formula] | None:
    """Dynamo's formula for each of an argument's numbers. None for one that is fixed, or if all are."""
    if isinstance(example, torch.Tensor) and example.layout != torch.strided:
        return None
    found = [compat.formula_of(x) if isinstance(x, SYMBOLIC[:2]) else None for x in numbers_of(example)]
    formulas = [x if x is not None and x.free_symbols else None for x in found]
    return formulas if any(x is not None for x in formulas) else None


def ours(value: Any) -> Any:
    """One of a stand-in's numbers, for a graph."""
    if not isinstance(value, SYMBOLIC):
        return torch.Size(map(int, value)) if isinstance(value, torch.Size) else value
    if isinstance(value, torch.SymBool):
        return bool(value)
    found = compat.owner_of(value).translated(compat.formula_of(value))
    return found if found is not None else int(value) if isinstance(value, torch.SymInt) else float(value)


class Varying:
    """The symbols of one trace. `numbers` are a call's, and each that has a formula becomes symbolic."""

    def __init__(self, numbers: Sequence[Any] = (), formulas: Sequence[Formula] = ()) -> None:
        self.symbols, self.environment = Symbols(), compat.shape_environment(self) if formulas else None
        self._known: dict[Formula, Any] = {}  # our form of torch's
        self._places: list[int] = []  # among the numbers, of each symbol's value
        self._numbers, self.standins = tuple(numbers), list(numbers)
        made: dict[Formula, Any] = {}  # by Dynamo's formulas, which say which numbers change together
        varying = [(place, formula) for place, formula in enumerate(formulas) if formula is not None]
        for place, formula in sorted(varying, key=lambda pair: not pair[1].is_Symbol):
            value = numbers[place]
            if type(value) is int and value < sizes.LEAST:
                made.setdefault(formula, value)
            elif type(value) is int or (type(value) is float and math.isfinite(value) and value):
                found = _evaluated(formula, made)
                if found is None or compat.hint_of(found) != value:
                    found = made[formula] = compat.new_symbol(self.environment, value, len(self._places))
                    self._known[compat.formula_of(found)] = self.symbols.new(value)
                    self._places.append(place)
                self.standins[place] = found
        self._expected = list(map(ours, self.standins))

    def translated(self, formula: Formula) -> Any:
        """None if we have no form for it. Floats are never computed with, since sympy would reorder that."""
        if formula not in self._known and formula.is_integer:
            self._known[formula] = _evaluated(formula, self._known)
        return self._known.get(formula)

    def closed(self) -> Callable[[tuple[Any, ...]], Values | None]:
        """From a call's numbers to its symbols' values, or to None if the trace does not serve it."""
        for guard in compat.guards_of(self.environment) if self._places else ():
            sides = list(map(self.translated, guard.args)) if guard.is_Relational else [None]
            if all(side is not None for side in sides):
                self.symbols.require(f"{sides[0]!r} {guard.rel_op} {sides[1]!r}")
            else:
                for symbol in guard.free_symbols:
                    self._known[symbol].fixed()
        holds, expected, places = self.symbols.closed(), self.symbols.evaluator(self._expected), self._places
        floats = [place for place in places if type(self._numbers[place]) is float]
        is_exact = any(type(x) is float for x in self._expected)  # then -0.0 and NaN need their `repr`

        def bind(numbers: tuple[Any, ...]) -> Values | None:
            values = tuple([numbers[place] for place in places])
            if not (all(math.isfinite(numbers[place]) for place in floats) and holds(*values)):
                return None
            wanted = tuple(expected(values))
            return values if (repr(wanted) == repr(numbers) if is_exact else wanted == numbers) else None

        return bind if self._numbers else lambda _: ()


def _evaluated(formula: Formula, known: dict[Formula, Any]) -> Any:
    """None if it has a symbol that is not known, or any op but those on sizes."""
    if formula in known or formula.is_Integer:
        return known[formula] if formula in known else int(formula)
    if not formula.is_integer:
        return None
    parts = [_evaluated(part, known) for part in formula.args]
    if any(part is None for part in parts):
        return None
    if formula.is_Pow and isinstance(parts[1], int):
        return math.prod([parts[0]] * parts[1])
    op = _OPERATORS.get(type(formula).__name__)
    return functools.reduce(op, parts) if op else None
