"""The pass: one walk over each function's device code."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.arch import Arch
from tirx_cuda.errors import BuildError
from tirx_cuda.selection.patterns import Match, Pattern
from tirx_cuda.selection.rules import Rule, Trigger, rules_for
from tirx_cuda.tvm_compat.backend import cuda_functions
from tirx_cuda.tvm_compat.ffi import crosses_ffi
from tirx_cuda.tvm_compat.nodes import (
    calls_in,
    dtype_of,
    effects_in,
    identity,
    location,
    nodes_in,
    op_name,
    rewrite,
    starts_threads,
    with_body,
)

_DECLARATIONS = (tirx.ScopeIdDefStmt, tirx.AllocBuffer, tirx.DeclBuffer)


def select(module: ir.IRModule, fast_math: bool) -> tuple[ir.IRModule, dict[str, int]]:
    """Rewrite a module whose functions have their targets. Also says how often each rule fired."""
    selected, fired = module.clone(), Counter[str]()
    for name, function, arch in cuda_functions(module):
        selector = _Selector(function, arch, fast_math)
        has_host_code = function.attrs["target"].host is not None
        body = (selector.in_host_code if has_host_code else selector.in_device_code)(function.body)
        if selector.fired:
            selected[name] = function.with_body(body, function.span)
            fired += selector.fired
    return selected if fired else module, dict(sorted(fired.items()))


class _Selector:
    """TVM walks the expressions, not Python: a traced one may be deeper than Python can recurse."""

    def __init__(self, function: tirx.PrimFunc, arch: Arch, fast_math: bool) -> None:
        self.fired = Counter[str]()
        self._context = {Arch: arch, tirx.PrimFunc: function}
        self._calls = calls_in(function.body)
        ops = set(map(op_name, self._calls))
        self._triggers = [(r, t) for r in rules_for(arch, fast_math) for t in r.triggers if t.ops <= ops]
        self._frozen: dict[int, ir.Expr] = {}  # holds each node, so that its identity stays its own

    def in_host_code(self, body: tirx.Stmt) -> tirx.Stmt:
        def visit(node: tirx.Stmt, mutator: Any) -> tirx.Stmt:
            if starts_threads(node):
                return with_body(node, self.in_device_code(node.body))
            return mutator.default_mutate(node)

        return tvm_ffi.structural_mutate(body, ((tirx.AttrStmt, tirx.For), crosses_ffi(visit)))

    def in_device_code(self, body: tirx.Stmt) -> tirx.Stmt:
        """Patterns go from the root down, so that the largest wins. Rules for a class then go back up."""
        self._freeze_sizes(body)
        self._freeze_shared_effects(body)
        body = _walk(body, [t for _, t in self._triggers if t.pattern], self._by_pattern, "pre")
        return _walk(body, [t for _, t in self._triggers if not t.pattern], self._by_class, "post")

    def _freeze(self, root: Any, apart_from: Collection[int] = ()) -> None:
        """No rule is tried at these expressions."""

        def visit(expr: ir.Expr) -> Any:
            if identity(expr) in apart_from or identity(expr) in self._frozen:
                return tvm_ffi.WalkResult.SKIP
            self._frozen[identity(expr)] = expr
            return None

        tvm_ffi.structural_walk(root, (ir.Expr, visit), order="pre")

    def _freeze_sizes(self, body: tirx.Stmt) -> None:
        """The host may compute them, and it has no intrinsics."""
        for node in nodes_in(body, *_DECLARATIONS, tirx.AttrStmt, tirx.For):
            if isinstance(node, _DECLARATIONS):
                self._freeze(node)
            elif starts_threads(node):
                self._freeze(node.extent if isinstance(node, tirx.For) else node.value)

    def _freeze_shared_effects(self, body: tirx.Stmt) -> None:
        """One node in two places runs its calls once. Rewriting would make it two nodes."""
        counts = Counter(map(identity, self._calls))
        if effects_in([call for call in self._calls if counts[identity(call)] > 1]):
            exprs = nodes_in(body, ir.Expr)
            counts = Counter(map(identity, exprs))
            self._freeze([expr for expr in exprs if counts[identity(expr)] > 1 and effects_in(expr)])

    def _by_pattern(self, node: ir.Expr) -> ir.Expr:
        for rule, pattern in self._candidates(node):
            if pattern and (match := pattern.match(node)):
                replacement = self._apply(rule, node, match.operands)
                if replacement is not None and _keeps_effects(node, match, replacement):
                    self.fired[rule.name] += 1
                    # The walk goes on into the operands. What the rule added is left, so selection ends.
                    self._freeze(replacement, apart_from=set(map(identity, match.operands)))
                    return self._by_pattern(replacement) if match.rest is None else replacement * match.rest
        return node

    def _by_class(self, node: Any) -> Any:
        for rule, pattern in self._candidates(node):
            replacement = None if pattern else self._apply(rule, node, [node])
            if replacement is not None and not replacement.same_as(node):
                self.fired[rule.name] += 1
                return replacement
        return node

    def _candidates(self, node: Any) -> list[tuple[Rule, Pattern | None]]:
        if identity(node) in self._frozen:
            return []
        return [(rule, t.pattern) for rule, t in self._triggers if isinstance(node, t.classes)]

    def _apply(self, rule: Rule, node: Any, operands: list[Any]) -> Any:
        context = {name: self._context[kind] for name, kind in rule.context.items()}
        try:
            replacement = rule.replace(**dict(zip(rule.operands, operands, strict=True)), **context)
        except Exception as error:
            raise _blame(rule, node, f"raised {type(error).__name__}: {error}") from error
        if replacement is not None and _kind(replacement) != _kind(node):
            raise _blame(rule, node, f"returned {_kind(replacement)} in place of {_kind(node)}")
        return replacement


def _walk(body: tirx.Stmt, triggers: list[Trigger], visit: Callable[[Any], Any], order: str) -> tirx.Stmt:
    """Replace each node at which one of `triggers` could apply by `visit(node)`."""
    classes = tuple({kind for trigger in triggers for kind in trigger.classes})
    return rewrite(body, classes, visit, order) if classes else body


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
    where = location(node)
    return BuildError(f"rule {rule.origin} {problem}" + (f"\n --> {where}" if where else ""))
