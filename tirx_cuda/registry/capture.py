"""What a body reads from outside itself: variables are kept as they were, and other changes are refused.

A body runs again for each specialisation, long after its definition. Python would give it the values of then.
"""

from __future__ import annotations

import dis
from collections.abc import Callable, Collection, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from tvm import ir, tirx

from tirx_cuda.errors import BuildError
from tirx_cuda.registry.bodies import Body
from tirx_cuda.tvm_compat.nodes import nodes_in

_OF_MODULE = ("__builtins__", "__name__", "__package__", "__spec__", "__file__")
_MOST_WITNESSES = 4


class Captured(dict[str, Any]):
    """The globals of `function`, a copy of a definition that keeps the values of its variables.

    A name in `late` is defined further down, and keeps the value that it has when it is first read.
    """

    def __init__(self, definition: Callable[..., Any], late: Collection[str]) -> None:
        """`late` is that of the same definition's earlier run, whose values those names still have."""
        self._live = getattr(definition, "__globals__", {})
        self._copies: dict[FunctionType, FunctionType] = {}
        self.late, self.is_defining = set(late), True
        self.update({name: self._live[name] for name in _OF_MODULE if name in self._live})
        self.function = self._kept(definition)

    def __missing__(self, name: str) -> Any:
        if self.is_defining and name in self.late:
            raise KeyError(name)
        return self.setdefault(name, self._live[name])

    def _kept(self, value: Any) -> Any:
        """A function of the same module is copied in turn, unless it assigns to its module's variables."""
        if not isinstance(value, FunctionType) or value.__globals__ is not self._live:
            return value
        if value in self._copies:
            return self._copies[value]
        code, used = value.__code__, list(_instructions(value.__code__))
        if any(each.opname == "STORE_GLOBAL" for each in used):
            return value
        assigned = {each.argval for each in used if each.opname == "STORE_DEREF"}
        old = dict(zip(code.co_freevars, value.__closure__ or (), strict=True))
        new = {name: CellType() for name, cell in old.items() if cell != CellType() and name not in assigned}
        copy = FunctionType(code, self, value.__name__, value.__defaults__, tuple((old | new).values()))
        copy.__kwdefaults__, copy.__dict__, self._copies[value] = value.__kwdefaults__, value.__dict__, copy
        for name, cell in new.items():
            cell.cell_contents = self._kept(old[name].cell_contents)
        for name in {each.argval for each in used if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")} - self.late:
            if name in self._live:
                self[name] = self._kept(self._live[name])
            else:
                self.late.add(name)
        return copy


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


class Witnesses:
    """Earlier runs of a body, which show a change inside an object, a file or another module."""

    def __init__(self) -> None:
        self._runs: dict[Body | str, Callable[[], Any]] = {}

    def add(self, returned: Any, again: Callable[[], Any]) -> None:
        if len(self._runs) < _MOST_WITNESSES:
            self._runs.setdefault(_code_of(returned), again)

    def verify(self) -> None:
        for code, again in list(self._runs.items()):
            now = _code_of(again())
            if now != code and now == _code_of(again()):  # or else it numbers its labels, and never repeats
                raise BuildError(
                    "a value that its body reads has changed, so it no longer gives the code that it gave "
                    "before; define it again, or make that value a parameter"
                )

    def forget_func_calls(self) -> None:
        """Those may come of another op's codegen, which has been replaced."""
        self._runs = {code: again for code, again in self._runs.items() if isinstance(code, Body)}


def _code_of(returned: Any) -> Body | str:
    call = returned[0] if isinstance(returned, tuple) and returned else returned
    if isinstance(call, Body):
        return call
    constants = nodes_in(call, ir.StringImm, tirx.IntImm, tirx.FloatImm) if isinstance(call, ir.Call) else ()
    return repr([constant.value for constant in constants])
