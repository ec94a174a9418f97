"""The table of rules, and the decorator that fills it."""

from __future__ import annotations

import importlib
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from tirx_cuda.arch import Arch, parse_arch
from tirx_cuda.errors import Error, RegistrationError
from tirx_cuda.registry.origin import Origin
from tirx_cuda.registry.signature import annotations_of, choices_of
from tirx_cuda.registry.types import is_scalar
from tirx_cuda.selection.patterns import Pattern
from tirx_cuda.tvm_compat.nodes import calls_in, nodes_in, op_name

_rules: dict[tuple[str, str], Rule] = {}  # by module and name, oldest first


@dataclass(frozen=True)
class Trigger:
    """When to try a rule: at a node of these classes, in a function that calls all of these ops."""

    classes: tuple[type, ...]
    pattern: Pattern | None = None
    ops: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    name: str
    replace: Callable[..., Any]
    origin: Origin
    arch: Arch | None
    fast_math: bool
    triggers: tuple[Trigger, ...]
    operands: tuple[str, ...]  # the parameters of `replace` that take what was matched
    context: Mapping[str, type]  # and those that take the target or the whole function

    def __repr__(self) -> str:
        return f"<rule {self.origin}>"

    def unregister(self) -> None:
        """Later builds do not use it."""
        if _rules.get(key := (self.origin.module, self.name)) is self:
            del _rules[key]


def register_rule(
    *patterns: Any, arch: str | None = None, fast_math: bool = False
) -> Callable[[Callable[..., Any]], Rule]:
    """Make the decorated function a rule of instruction selection. It returns a replacement, or None.

    patterns: what to replace. Either functions that build an expression from the rule's parameters, which
        are annotated with scalar types; or classes of IR node, if the rule takes the node itself.
    arch: the oldest architecture on which it applies.
    fast_math: whether it changes rounding, and so applies only to builds with fast math.

    A parameter annotated `tc.Arch` receives the target, and one annotated `tirx.PrimFunc` the function.
    """
    # Without parentheses the rule itself would arrive here, known by its operand types.
    is_rule = any(map(is_scalar, getattr(patterns[0], "__annotations__", {}).values())) if patterns else False
    if not patterns or not all(map(callable, patterns)) or (is_rule and inspect.isfunction(patterns[0])):
        raise RegistrationError("register_rule needs patterns, as in @register_rule(lambda x: T.exp(x) - 1)")

    def decorate(replace: Callable[..., Any]) -> Rule:
        if not inspect.isfunction(replace):
            raise RegistrationError(f"write @register_rule(pattern) above a function, not {replace!r}")
        origin = Origin.of(replace)
        try:
            types = annotations_of(replace, sys._getframe(1).f_locals)
            context = {name: kind for name, kind in types.items() if kind is Arch or kind is tirx.PrimFunc}
            operands = {name: kind for name, kind in types.items() if name not in context}
            triggers = tuple(t for pattern in patterns for t in _triggers(pattern, operands, fast_math))
            need = None if arch is None else parse_arch(arch)
        except Error as error:
            error.args = (f"rule {origin}: {error}",)
            raise
        rule = Rule(replace.__name__, replace, origin, need, fast_math, triggers, tuple(operands), context)
        _rules.pop((origin.module, rule.name), None)
        _rules[origin.module, rule.name] = rule
        return rule

    return decorate


def rules_for(arch: Arch, fast_math: bool) -> list[Rule]:
    """The rules that apply, in the order in which they are tried: the newest first, and our own last."""
    importlib.import_module("tirx_cuda.selection.library")
    newest_first = list(_rules.values())[::-1]
    rules = sorted(newest_first, key=lambda rule: rule.origin.is_ours)
    return [r for r in rules if (fast_math or not r.fast_math) and (r.arch is None or arch.has(r.arch))]


def _triggers(source: Any, operands: dict[str, Any], is_loose: bool) -> Iterator[Trigger]:
    if isinstance(source, type):
        if not issubclass(source, ir.Expr | tirx.Stmt) or len(operands) != 1:
            raise RegistrationError(
                "a rule for a class of expression or statement takes one parameter, the node"
            )
        yield Trigger((source,))
        return
    for name, kind in operands.items():
        if not is_scalar(kind):
            raise RegistrationError(
                f"annotate {name!r} with a scalar type such as tc.f32, or a TypeVar of them"
            )
    kinds = list(dict.fromkeys(operands.values()))
    for chosen in itertools.product(*map(choices_of, kinds)):
        variables = [tirx.Var(name, chosen[kinds.index(kind)].dtype.tvm) for name, kind in operands.items()]
        expr = _trace(source, variables)
        pattern = Pattern(expr, variables, is_loose)
        # A product takes a power apart, so the function need not call `pow`.
        yield Trigger(pattern.roots, pattern, frozenset(map(op_name, calls_in(expr))) - {"tirx.pow"})


def _trace(source: Callable[..., Any], variables: list[tirx.Var]) -> ir.Expr:
    try:
        expr = source(*variables)
    except Exception as error:
        raise RegistrationError(f"its pattern raised {type(error).__name__}: {error}") from error
    if not ir.is_prim_expr(expr) or isinstance(expr, tirx.Var):
        raise RegistrationError(f"its pattern must compute something from the parameters, but gives {expr}")
    used = nodes_in(expr, tirx.Var)
    for variable in variables:
        if not any(map(variable.same_as, used)):
            raise RegistrationError(f"its pattern never uses {variable.name!r}")
    return expr
