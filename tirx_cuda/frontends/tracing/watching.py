"""Notices when what a function closes over has changed, so that no trace goes stale."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch

from tirx_cuda.frontends.origin import LIBRARIES
from tirx_cuda.frontends.tracing.compat import FakeTensor

_INSTALLED = (*LIBRARIES, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
_LARGEST = 4096  # a longer list or dict is data, such as a vocabulary, and too slow to compare at each call
_UNSET = object()

# The attributes that hold what a wrapper calls.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_CONTAINERS = (dict, list, set, collections.deque)
_PLAIN = {str, int, float, bool, type(None)}


class Watch:
    """The objects that can be reached from a root now: attributes, items, closures and named globals."""

    def __init__(self, root: Any) -> None:
        self._found = {id(root): root}
        self._places: list[_Place] = []
        pending = [root]
        while pending:
            places, parts = _inside(pending.pop())
            self._places += places
            for x in itertools.chain(parts, *(place.values for place in places)):
                if type(x) not in _PLAIN and id(x) not in self._found:
                    self._found[id(x)] = x
                    pending.append(x)
        # Each call compares all of this, so it is laid out for loops in C.
        self._sized = [place.owner for place in self._places if isinstance(place, _Items)]
        self._sizes = list(map(len, self._sized))
        self._live = [view for place in self._places for view in place.views]
        self._all = list(itertools.chain.from_iterable(self._live))

    def is_current(self) -> bool:
        return list(map(len, self._sized)) == self._sizes and all(
            map(operator.is_, itertools.chain.from_iterable(self._live), self._all)
        )

    def undo_leaks(self) -> bool:
        """Put back whatever has since been given a stand-in. Says whether there was any."""
        if self.is_current():
            return False
        leaks = [place for place in self._places if self._has_leak(place)]
        for place in leaks:
            place.restore()
        return bool(leaks)

    def _has_leak(self, place: _Place) -> bool:
        new = [x for x in place.values if type(x) not in _PLAIN and id(x) not in self._found]
        return bool(new) and any(isinstance(x, FakeTensor) for x in Watch(new)._found.values())


class _Place(Protocol):
    """Something whose contents can change."""

    values: Iterable[Any]  # what it holds whenever it is iterated
    views: list[Iterable[Any]]  # likewise, what to compare while its size is the same

    def restore(self) -> None: ...


class _Items:
    """Of a container."""

    def __init__(self, owner: Any) -> None:
        is_mapping = isinstance(owner, dict | types.MappingProxyType)
        self.owner, self.values = owner, owner.values() if is_mapping else owner
        self.views = [] if not len(owner) else [owner, self.values] if is_mapping else [owner]
        self._old = dict(owner) if is_mapping else list(owner)

    def restore(self) -> None:
        self.owner.clear()
        (self.owner.update if isinstance(self.owner, dict | set) else self.owner.extend)(self._old)


class _Attributes(_Items):
    """Of an object. Their names are not compared, which would make a module's check a third slower."""

    def __init__(self, space: Any) -> None:
        super().__init__(space)
        self.views = self.views[1:]


class _ClassAttributes(_Attributes):
    def __init__(self, kind: type) -> None:
        super().__init__(vars(kind))
        self._kind = kind

    def restore(self) -> None:
        old = dict(self._old)
        for name in {*self.owner, *old}:
            if self.owner.get(name, _UNSET) is not old.get(name, _UNSET):
                _set(self._kind, name, old.get(name, _UNSET))


class _Globals:
    """Those that some code names."""

    def __init__(self, space: dict[str, Any], names: set[str]) -> None:
        self._space, self._old = space, {name: space[name] for name in names if name in space}
        self.values: Iterable[Any] = self
        self.views: list[Iterable[Any]] = [self] if self._old else []

    def __iter__(self) -> Iterator[Any]:
        return map(self._space.get, self._old)

    def restore(self) -> None:
        self._space.update(self._old)


class _Slots:
    """Attributes that are in no dict: an object's slots, or the contents of a closure's cells."""

    def __init__(self, slots: list[tuple[Any, str]]) -> None:
        self._slots = slots
        self._old = list(self)
        self.values: Iterable[Any] = self
        self.views: list[Iterable[Any]] = [self] if slots else []

    def __iter__(self) -> Iterator[Any]:
        return itertools.starmap(_get, self._slots)

    def restore(self) -> None:
        for (owner, name), old in zip(self._slots, self._old, strict=True):
            if _get(owner, name) is not old:
                _set(owner, name, old)


def _get(owner: Any, name: str) -> Any:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # an empty slot, and an empty cell
        return _UNSET


def _set(owner: Any, name: str, value: Any) -> None:
    if value is _UNSET:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _inside(value: Any) -> tuple[list[_Place], list[Any]]:
    """The places in it that can change, and the other objects that it leads to."""
    kind = type(value)
    if wrapper := next(filter(_WRAPPERS.__contains__, kind.__mro__), None):
        return [], [getattr(value, name) for name in _WRAPPERS[wrapper]]
    if isinstance(value, types.FunctionType) and not value.__code__.co_filename.startswith(_INSTALLED):
        return _variables_of(value), [value.__defaults__, value.__kwdefaults__, vars(value)]
    if isinstance(value, type):
        return ([_ClassAttributes(value)], list(value.__bases__)) if _is_followed(value) else ([], [])
    if isinstance(value, types.ModuleType | torch.Tensor):
        return [], []
    places: list[_Place] = []
    parts: list[Any] = []
    if isinstance(value, tuple) and len(value) <= _LARGEST:
        parts += value
    elif isinstance(value, _CONTAINERS) and len(value) <= _LARGEST:
        places.append(_Items(value))
    attributes = _get(value, "__dict__")
    if _is_followed(kind) or isinstance(value, torch.nn.Module | types.SimpleNamespace):
        places.append(_Slots([(value, name) for name in _slots_of(kind)]))
        places += [] if attributes is _UNSET else [_Attributes(attributes)]
        parts.append(kind)
    elif isinstance(attributes, dict):
        parts.append(attributes.get("__wrapped__"))
    return places, parts


def _variables_of(function: types.FunctionType) -> list[_Place]:
    """What its code can name: its closure, its globals, and those of the user's modules among them."""
    names = _names(function.__code__)
    cells = _Slots([(cell, "cell_contents") for cell in function.__closure__ or ()])
    own = _Globals(function.__globals__, names)
    modules = [x for x in (*own, *cells) if isinstance(x, types.ModuleType) and _is_users(x)]
    return [own, cells, *(_Globals(vars(module), names) for module in modules)]


def _is_followed(kind: type) -> bool:
    """A user's class, or a kind of module, whose `forward` may have been replaced."""
    is_module = issubclass(kind, torch.nn.Module) and kind is not torch.nn.Module
    return is_module or _is_users(sys.modules.get(kind.__module__))


def _slots_of(kind: type) -> list[str]:
    spaces = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for own in spaces for name, x in own.items() if isinstance(x, types.MemberDescriptorType)]


def _is_users(module: types.ModuleType | None) -> bool:
    """A notebook's has no file, and one that was run from a path may be gone."""
    is_built_in = module is not None and module.__name__.partition(".")[0] in sys.stdlib_module_names
    return not is_built_in and not (getattr(module, "__file__", None) or "").startswith(_INSTALLED)


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)
