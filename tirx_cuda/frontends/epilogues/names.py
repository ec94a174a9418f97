"""What an epilogue's names mean, and whether they still mean that."""

from __future__ import annotations

import ast
import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import numpy as np
import torch

import tirx_cuda
from tirx_cuda.errors import TraceError
from tirx_cuda.frontends.epilogues import source as sources
from tirx_cuda.frontends.epilogues.source import Definition, Source
from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.tvm_compat.script import SCRIPT

Capture = Callable[[torch.Tensor], Tensor]

MISSING: Any = object()
IN_TEXT = {"torch": torch, "F": torch.nn.functional, "math": math, "tc": tirx_cuda, "T": SCRIPT}


@dataclass(frozen=True)
class Scope:
    """A call's own names, then those of the calls around it, then those of a Python function."""

    own: dict[str, Any] = field(default_factory=dict)
    outer: Scope | FunctionType | None = None


@dataclass(frozen=True, eq=False)
class Function:
    source: Source
    definition: Definition
    signature: inspect.Signature
    outer: Scope | FunctionType

    @staticmethod
    def of(function: FunctionType) -> Function:
        return Function(*sources.of_function(function), inspect.signature(function), function)

    @property
    def name(self) -> str:
        return getattr(self.definition, "name", "lambda")


def signature_of(arguments: ast.arguments, value_of: Callable[[ast.expr], Any]) -> inspect.Signature:
    kind, positional = inspect.Parameter, [*arguments.posonlyargs, *arguments.args]
    defaults = [*[None] * (len(positional) - len(arguments.defaults)), *arguments.defaults]
    return inspect.Signature(
        [
            kind(
                argument.arg,
                kind.POSITIONAL_OR_KEYWORD if argument in positional else kind.KEYWORD_ONLY,
                default=value_of(default) if default else kind.empty,
            )
            for argument, default in zip(
                positional + arguments.kwonlyargs, defaults + arguments.kw_defaults, strict=True
            )
        ]
    )


class Outside:
    """Reads what a function does not define itself. A plan is good only while all of that stays the same.

    capture: gives what stands for a torch tensor among that. Without it, tensors are refused.
    """

    def __init__(self, capture: Capture | None = None) -> None:
        self._capture = capture
        self._seen: list[tuple[Callable[[], Any], Any]] = []

    def read(self, get: Callable[[], Any]) -> Any:
        is_captured = isinstance(found := get(), torch.Tensor) and self._capture
        self._seen.append((get, value := found if is_captured else _frozen(found)))
        return self._capture(found) if is_captured and self._capture else value

    def find(self, scope: Any, name: str) -> Any:
        while isinstance(scope, Scope):
            if name in scope.own:
                return scope.own[name]
            scope = scope.outer
        return self.read(functools.partial(_captured, scope, name)) if scope else MISSING

    def is_unchanged(self) -> bool:
        return all((now := get()) is seen or _same(now, seen) for get, seen in self._seen)


def _captured(function: FunctionType, name: str) -> Any:
    free = function.__code__.co_freevars
    try:
        if name in free and function.__closure__:
            return function.__closure__[free.index(name)].cell_contents
    except ValueError:  # it has no value yet
        return MISSING
    return function.__globals__.get(name, MISSING)


def _frozen(value: Any) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | Tensor):
        raise TraceError("an epilogue cannot use a tensor from outside; make it a parameter, and pass it")
    if type(value) in (list, tuple):
        return tuple(map(_frozen, value))
    return value.item() if isinstance(value, np.generic) else value


def _same(now: Any, seen: Any) -> bool:
    if type(now) in (list, tuple) and type(seen) is tuple:
        return len(now) == len(seen) and all(map(_same, now, seen))
    return now is seen or (
        isinstance(now, int | float | str | np.generic) and repr(_frozen(now)) == repr(seen)
    )
