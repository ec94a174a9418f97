"""The pass: one walk over each function's device code."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.arch import Arch
from tirx_cuda.errors import BuildError
from tirx_cuda.registry import compat
from tirx_cuda.registry.compat import dtype_of, effects_in, identity
from tirx_cuda.selection.patterns import Match, Pattern
from tirx_cuda.selection.rules import Rule, rules_for

# Their sizes may be computed by the host, where there are no intrinsics.
_DECLARATIONS = (tirx.ScopeIdDefStmt, tirx.AllocBuffer, tirx.DeclBuffer, tirx.Var)


def select(module: ir.IRModule, fast_math: bool) -> tuple[ir.IRModule, dict[str, int]]:
    """Rewrite a module whose functions have their targets. Also says how often each rule fired."""
    selected, fired = module.clone(), Counter[str]()
    for name, function in module.functions.items():
        target: Any = function.attrs.get("target") if isinstance(function, tirx.PrimFunc) else None
        if arch := compat.arch_of(target):
            selector = _Selector(function, arch, fast_math, is_device_code=target.host is None)
            body = selector.rewrite(function.body)
            if selector.fired:
                selected[name] = function.with_body(body, function.span)
                fired += selector.fired
    return selected if fired else module, dict(sorted(fired.items()))


class _Selector:
    """Patterns are tried from the root down, so that the largest wins. Rules for a class get a node whose
    parts are already rewritten. What a rule adds is never matched again, so selection always ends."""

    def __init__(self, function: tirx.PrimFunc, arch: Arch, fast_math: bool, is_device_code: bool) -> None:
        self.fired = Counter[str]()
        self._context = {Arch: arch, tirx.PrimFunc: function}
        self._is_device_code = is_device_code
        self._done: dict[int, tuple[Any, Any]] = {}  # holds each node too, so that its identity stays its own
        ops = set(map(compat.op_name, compat.calls_in(function.body)))
        self._triggers = [(r, t) for r in rules_for(arch, fast_math) for t in r.triggers if t.ops <= ops]
        classes = {tirx.AttrStmt, tirx.For, *(kind for _, t in self._triggers for kind in t.classes)}
        self._callbacks = [
            (_DECLARATIONS, lambda node, _: node),
            (tuple(classes), compat.crosses_ffi(self._visit)),
        ]

    def rewrite(self, node: Any) -> Any:
        return tvm_ffi.structural_mutate(node, self._callbacks)

    def _visit(self, node: Any, mutator: Any) -> Any:
        if compat.starts_threads(node):
            was, self._is_device_code = self._is_device_code, True
            body = mutator.mutate(node.body)
            self._is_device_code = was
            return node if body.same_as(node.body) else compat.with_body(node, body)
        if not self._is_device_code:
            return mutator.default_mutate(node)
        # One node may stand in several places, and must stay one node: a call in it then runs once.
        if identity(node) not in self._done:
            self._done[identity(node)] = node, self._replace(node, mutator)
        return self._done[identity(node)][1]

    def _replace(self, node: Any, mutator: Any) -> Any:
        for rule, pattern in self._candidates(node):
            if pattern and (match := pattern.match(node)):
                replacement = self._apply(rule, node, match.operands)
                if replacement is not None and _keeps_effects(node, match, replacement):
                    self.fired[rule.name] += 1
                    return self._finish(replacement, match)
        node = mutator.default_mutate(node)
        for rule, pattern in self._candidates(node):
            if pattern is None and (replacement := self._apply(rule, node, [node])) is not None:
                self.fired[rule.name] += not replacement.same_as(node)
                return replacement
        return node

    def _candidates(self, node: Any) -> Iterator[tuple[Rule, Pattern | None]]:
        return (
            (rule, trigger.pattern) for rule, trigger in self._triggers if isinstance(node, trigger.classes)
        )

    def _apply(self, rule: Rule, node: Any, operands: list[Any]) -> Any:
        context = {name: self._context[kind] for name, kind in rule.context.items()}
        try:
            replacement = rule.replace(**dict(zip(rule.operands, operands, strict=True)), **context)
        except Exception as error:
            raise _blame(rule, node, f"raised {type(error).__name__}: {error}") from error
        if replacement is not None and _kind(replacement) != _kind(node):
            raise _blame(rule, node, f"returned {_kind(replacement)} in place of {_kind(node)}")
        return replacement

    def _finish(self, replacement: ir.Expr, match: Match) -> ir.Expr:
        """Rewrite the parts of the original that the replacement holds."""
        parts = set(map(identity, match.operands))

        def visit(expr: ir.Expr, mutator: Any) -> ir.Expr:
            return self.rewrite(expr) if identity(expr) in parts else mutator.default_mutate(expr)

        replacement = tvm_ffi.structural_mutate(replacement, (ir.Expr, compat.crosses_ffi(visit)))
        return replacement if match.rest is None else replacement * self.rewrite(match.rest)


def _keeps_effects(node: ir.Expr, match: Match, replacement: ir.Expr) -> bool:
    """Whether each call with a side effect in the operands still runs once, and in the same order."""
    rest = [] if match.rest is None else [match.rest]
    theirs = set(map(identity, effects_in([*match.operands, *rest])))
    before, after = ([identity(call) for call in effects_in(e)] for e in (node, [replacement, *rest]))
    return [key for key in before if key in theirs] == [key for key in after if key in theirs]


def _kind(node: Any) -> str:
    if isinstance(node, tirx.Stmt):
        return "a statement"
    return f"an expression of type {dtype_of(node) or 'void'}" if isinstance(node, ir.Expr) else repr(node)


def _blame(rule: Rule, node: Any, problem: str) -> BuildError:
    where = compat.location(node)
    return BuildError(f"rule {rule.origin} {problem}" + (f"\n --> {where}" if where else ""))
