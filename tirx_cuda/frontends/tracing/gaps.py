"""Guards for what Dynamo reads and takes to be fixed.

That is a class's methods, the absence of a function's or a module's attribute, an OrderedDict's order,
constants that a program adds to `builtins`, and in torch 2.11 a function's defaults and an enum's attributes.
"""

from __future__ import annotations

import builtins
import collections
import enum
import inspect
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any


class Gaps:
    def __init__(
        self,
        objects: Iterable[Any],
        followed: Collection[types.CodeType],
        results: list[tuple[Callable[[], Any], Any]],
    ) -> None:
        """For the `objects` that were read, the code that was `followed`, and cached `results`."""
        seen = list({id(x): x for x in objects}.values())
        attributes: dict[tuple[Any, str], None] = {}
        for kind in {x if isinstance(x, type) else type(x) for x in seen}:
            for name, method in _methods(kind).items():
                if method.__code__ in followed:
                    attributes[kind, name] = attributes[method, "__code__"] = None
        functions = filter(inspect.isfunction, (*seen, *(owner for owner, _ in attributes)))
        attributes |= {
            (x, "__defaults__"): None for x in functions if x.__defaults__ and x.__code__ in followed
        }
        members = (x for x in seen if isinstance(x, enum.Enum))
        attributes |= {(x, name): None for x in members for name in vars(x) if not name.startswith("_")}
        for name in {name for code in followed for name in code.co_names}:
            if isinstance(vars(builtins).get(name, ...), int | float | str | tuple | None):
                attributes[builtins, name] = None
        self._owners, self._names = [owner for owner, _ in attributes], [name for _, name in attributes]
        self._spaces = [vars(x) for x in seen if isinstance(x, types.FunctionType | types.ModuleType)]
        self._ordered = [x for x in seen if isinstance(x, collections.OrderedDict) and len(x) > 1]
        self._state, self._results = self._current(), results

    def hold(self) -> bool:
        try:
            if self._current() != self._state:
                return False
        except (AttributeError, RuntimeError):  # the second is from comparing tensors
            return False
        return not self._results or all(get() is value for get, value in self._results)

    def _current(self) -> list[Any]:
        """Each call asks for it, so its loops are in C."""
        return [*map(getattr, self._owners, self._names), *map(len, self._spaces), *map(list, self._ordered)]


def _methods(kind: type) -> dict[str, types.FunctionType]:
    members = {name: x for base in reversed(kind.__mro__) for name, x in vars(base).items()}
    plain = {name: x.__func__ if type(x) in (staticmethod, classmethod) else x for name, x in members.items()}
    return {name: x for name, x in plain.items() if inspect.isfunction(x)}
