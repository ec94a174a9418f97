"""Notices when what a function closes over has changed, so that no trace goes stale."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LARGEST = 4096  # a longer list or dict is data, such as a vocabulary, and too slow to compare at each call


class _Names:
    """A function's closure, and the globals that it names."""

    def __init__(self, function: types.FunctionType) -> None:
        self._cells, self._globals = function.__closure__ or (), function.__globals__
        self._names = [name for name in _names(function.__code__) if name in self._globals]

    def __iter__(self) -> Iterator[Any]:
        for cell in self._cells:
            with contextlib.suppress(ValueError):  # not assigned yet
                yield cell.cell_contents
        yield from map(self._globals.get, self._names)


class Watch:
    """The objects that can be reached from a root now: attributes, items, closures and named globals."""

    def __init__(self, root: Any) -> None:
        self._places: list[Iterable[Any]] = []  # each gives its present contents
        self._seen: list[list[Any]] = []
        self.found = {id(root): root}
        pending = [root]
        while pending:
            for place in _places(pending.pop()):
                self._places.append(place)
                self._seen.append(list(place))
                pending += [x for x in self._seen[-1] if id(x) not in self.found]
                self.found |= {id(x): x for x in self._seen[-1]}
        self._all = list(itertools.chain.from_iterable(self._seen))

    def is_current(self) -> bool:
        now = list(itertools.chain.from_iterable(self._places))
        return len(now) == len(self._all) and all(map(operator.is_, now, self._all))


def _places(value: Any) -> list[Iterable[Any]]:
    if isinstance(value, list | tuple | dict):
        return [] if len(value) > _LARGEST else [value.values() if isinstance(value, dict) else value]
    if isinstance(value, types.MethodType):
        return [(value.__self__, value.__func__)]
    if isinstance(value, functools.partial):
        return [(value.func, value.args, value.keywords)]
    if isinstance(value, types.FunctionType):
        if value.__code__.co_filename.startswith(_INSTALLED):  # only what it wraps
            return [(getattr(value, "__wrapped__", None),)]
        return [_Names(value), (value.__defaults__, value.__kwdefaults__)]
    if isinstance(value, torch.nn.Module):
        return [vars(value).values(), (type(value).forward,)]
    return []


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)
