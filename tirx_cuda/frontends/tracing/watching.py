"""Notices when what a function closes over has changed, so that no trace goes stale."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from tirx_cuda.frontends.tracing.refusals import LIBRARIES

_INSTALLED = (*LIBRARIES, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
_LARGEST = 4096  # a longer list or dict is data, such as a vocabulary, and too slow to compare at each call


class _Names:
    """What some code can name: a closure's cells, and some of a namespace."""

    def __init__(self, space: dict[str, Any], names: set[str], cells: Iterable[types.CellType] = ()) -> None:
        self.space, self.names = space, [name for name in names if name in space]
        self.cells = []
        for cell in cells:
            with contextlib.suppress(ValueError):  # not assigned yet
                self.cells += [cell] * (cell.cell_contents is cell.cell_contents)

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(map(self.space.get, self.names), (cell.cell_contents for cell in self.cells))


class Watch:
    """The objects that can be reached from a root now: attributes, items, closures and named globals."""

    def __init__(self, root: Any) -> None:
        self.found = {id(root): root}
        self._seen: list[tuple[Any, Any]] = []  # a dict, a list or some names, and a copy of it
        pending = [root]
        while pending:
            for place in _places(pending.pop()):
                self._seen.append((place, dict(place) if isinstance(place, dict) else list(place)))
                new = {id(x): x for x in _contents(place) if id(x) not in self.found}
                self.found |= new
                pending += new.values()
        self._live = [_contents(place) for place, _ in self._seen if not isinstance(place, tuple)]
        self._all = list(itertools.chain.from_iterable(self._live))

    def is_current(self) -> bool:
        now = list(itertools.chain.from_iterable(self._live))
        return len(now) == len(self._all) and all(map(operator.is_, now, self._all))

    def undo_leaks(self) -> bool:
        """Put back whatever has since been given a stand-in. Says whether there was any."""
        if self.is_current():
            return False
        leaks = [(place, old) for place, old in self._seen if self._has_leak(place)]
        for place, old in leaks:
            if isinstance(place, _Names):
                place.space.update(zip(place.names, old, strict=False))
                for cell, value in zip(place.cells, old[len(place.names) :], strict=True):
                    cell.cell_contents = value
            else:
                place.clear()
                (place.update if isinstance(place, dict) else place.extend)(old)
        return bool(leaks)

    def _has_leak(self, place: Any) -> bool:
        new = [x for x in _contents(place) if id(x) not in self.found]
        return bool(new) and any(isinstance(x, FakeTensor) for x in Watch(new).found.values())


def _contents(place: Any) -> Iterable[Any]:
    return place.values() if isinstance(place, dict) else place


def _places(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        return [value] if len(value) <= _LARGEST else []
    if isinstance(value, types.MethodType):
        return [(value.__self__, value.__func__)]
    if isinstance(value, functools.partial):
        return [(value.func, value.args, value.keywords)]
    if isinstance(value, types.FunctionType) and not value.__code__.co_filename.startswith(_INSTALLED):
        names = _names(value.__code__)
        own = _Names(value.__globals__, names, value.__closure__ or ())
        spaces = [vars(x) for x in own if isinstance(x, types.ModuleType) and _is_users(x)]
        return [own, (value.__defaults__, value.__kwdefaults__), *(_Names(s, names) for s in spaces)]
    if isinstance(value, type | types.ModuleType | torch.Tensor) or not hasattr(value, "__dict__"):
        return []
    kind = type(value)
    if isinstance(value, torch.nn.Module | types.SimpleNamespace) or _is_users(
        sys.modules.get(kind.__module__)
    ):
        return [vars(value), tuple(x for x in vars(kind).values() if isinstance(x, types.FunctionType))]
    return [(vars(value).get("__wrapped__"),)]


def _is_users(module: types.ModuleType | None) -> bool:
    """A notebook's has no file, and one that was run from a path may be gone."""
    is_built_in = module is not None and module.__name__.partition(".")[0] in sys.stdlib_module_names
    return not is_built_in and not (getattr(module, "__file__", None) or "").startswith(_INSTALLED)


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)
