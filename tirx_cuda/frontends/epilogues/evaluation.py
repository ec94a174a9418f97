"""Runs a parsed function on lazy tensors. Numbers alone are computed at once, as Python would."""

from __future__ import annotations

import ast
import builtins
import functools
import operator
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from tirx_cuda.errors import Error, GraphError, TraceError
from tirx_cuda.frontends import origin
from tirx_cuda.frontends.epilogues import names, vocabulary
from tirx_cuda.frontends.epilogues.names import MISSING, Capture, Function, Outside, Scope
from tirx_cuda.frontends.epilogues.precision import Precision
from tirx_cuda.frontends.epilogues.source import Source, body_of
from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.graph.graph import reachable
from tirx_cuda.registry.intrinsic import Intrinsic

_DEEPEST = 24  # calls of helpers inside each other
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
    ast.Not: lambda x: x.logical_not() if isinstance(x, Tensor) else not x,
}  # fmt: skip
_ATTRIBUTES = ("shape", "ndim", "dtype", "T", "mT")


class Evaluation:
    """One run of an epilogue, with every helper that it calls."""

    def __init__(self, precision: Precision, capture: Capture | None = None) -> None:
        self.precision, self.outside = precision, Outside(capture)
        self._bare = {**vocabulary.BARE, **precision.functions}
        self._methods: dict[str, Any] = {**vocabulary.METHODS, **precision.methods}
        self._located: Error | None = None
        self._depth = 0

    def call(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        arguments = function.signature.bind(*args, **kwargs).arguments
        for name, parameter in function.signature.parameters.items():
            if name in arguments:
                continue
            if isinstance(function.outer, FunctionType):  # its default comes from outside, and may be a list
                arguments[name] = self.outside.read(functools.partial(getattr, parameter, "default"))
            else:
                arguments[name] = parameter.default
        return self.enter(function, arguments)

    def enter(self, function: Function, arguments: dict[str, Any]) -> Any:
        if self._depth == _DEEPEST:
            raise TraceError(f"{function.name} calls itself, or helpers are nested more than {_DEEPEST} deep")
        self._depth += 1
        result = self.run(function.source, body_of(function.definition), Scope(arguments, function.outer))
        self._depth -= 1
        return result

    def run(self, source: Source, statements: list[ast.stmt], scope: Scope) -> Any:
        """The last statement's value."""
        return [self._value(source, scope, statement) for statement in statements][-1]

    def _value(self, source: Source, scope: Scope, node: Any) -> Any:
        try:
            with origin.replaying(source.place(node)):
                return self._compute(source, scope, node)
        except (Error, TypeError, ValueError, ArithmeticError, LookupError, RecursionError) as error:
            if error is self._located:
                raise
            kind = type(error) if isinstance(error, Error) else TraceError
            self._located = source.error(node, str(error), kind)
            raise self._located from None

    def _compute(self, source: Source, scope: Scope, node: Any) -> Any:
        of = functools.partial(self._value, source, scope)
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._named(scope, name)
            case ast.Tuple(parts) | ast.List(parts):
                return tuple(map(of, parts))
            case ast.Slice(start, stop, step):
                return slice(*(part and of(part) for part in (start, stop, step)))
            case ast.Attribute(owner, name):
                return self._attribute(of(owner), name)
            case ast.Subscript(owner, key):
                return self._item(of(owner), of(key))
            case ast.UnaryOp(op, x):
                return _apply(op, of(x))
            case ast.BinOp(x, op, y):
                return _apply(op, of(x), of(y))
            case ast.Compare(first, ops, others):
                values = [of(x) for x in (first, *others)]
                return functools.reduce(operator.and_, map(_apply, ops, values, values[1:]))
            case ast.BoolOp(op, parts):
                return self._either(isinstance(op, ast.And), of, parts)
            case ast.IfExp(test, x, y):
                is_known = not isinstance(condition := of(test), Tensor)
                return of(x if condition else y) if is_known else vocabulary.where(condition, of(x), of(y))
            case ast.Call(function, args, keywords):
                return self._callable(of(function))(
                    *map(of, args), **{str(k.arg): of(k.value) for k in keywords}
                )
            case ast.Return(x):
                return of(x)
            case ast.Assign(targets, x):
                _assign(scope, targets, of(x))
            case ast.AnnAssign(target, _, x):
                _assign(scope, [target], of(x))
            case ast.AugAssign(target, op, x):
                _assign(scope, [target], _apply(op, of(target), of(x)))
            case ast.Lambda(parameters):
                return Function(source, node, names.signature_of(parameters, of), scope)
            case ast.FunctionDef(name, parameters):
                scope.own[name] = Function(source, node, names.signature_of(parameters, of), scope)
                return scope.own[name]
        return None

    def _either(self, is_and: bool, of: Any, parts: list[ast.expr]) -> Any:
        first = of(parts[0])
        if len(parts) == 1 or (not isinstance(first, Tensor) and bool(first) != is_and):
            return first
        rest = self._either(is_and, of, parts[1:])
        return vocabulary.where(first, *((rest, first) if is_and else (first, rest)))

    def _named(self, scope: Scope, name: str) -> Any:
        found = self.outside.find(scope, name)
        if found is MISSING:
            found = self._bare.get(name) or getattr(builtins, name, MISSING)
        if found is not MISSING:
            return found
        raise TraceError(f"{name} is not defined, and is not one of an epilogue's own functions")

    def _attribute(self, owner: Any, name: str) -> Any:
        if not isinstance(owner, Tensor):
            is_ours = isinstance(owner, tuple)
            get = functools.partial(getattr, owner, name, MISSING)
            if (found := get() if is_ours else self.outside.read(get)) is MISSING:
                raise TraceError(f"{getattr(owner, '__name__', type(owner).__name__)} has no {name}")
            return found
        if name in self._methods:
            return _Method(self._methods[name], owner)
        if name not in _ATTRIBUTES:
            raise TraceError(f"an epilogue cannot use a tensor's {name}")
        return self.precision.dtype_of(owner) if name == "dtype" else getattr(owner, name)

    def _item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, Tensor | tuple):
            return owner[key]
        if not isinstance(owner, Mapping) or key not in owner:
            raise TraceError(f"this {type(owner).__name__} has no item {key!r} that an epilogue can use")
        return self.outside.read(lambda: owner.get(key, MISSING))

    def _callable(self, function: Any) -> Any:
        function = getattr(function, "_parsed", function)  # another epilogue
        if isinstance(function, _Method) or any(function is own for own in self._bare.values()):
            return function
        if isinstance(function, Intrinsic):
            return functools.partial(self.precision.apply, function)
        if known := vocabulary.standing_for(function):
            return known
        if isinstance(function, FunctionType) and not str(function.__module__).startswith("torch."):
            for name in ("__code__", "__defaults__"):  # a notebook's autoreload replaces them
                self.outside.read(functools.partial(getattr, function, name))
            function = Function.of(function)
        if isinstance(function, Function):
            return functools.partial(self.call, function)
        name = getattr(function, "__name__", type(function).__name__)
        raise TraceError(
            f"an epilogue cannot call {name}; it can call its own functions, Python functions made of "
            "those, and pure registered intrinsics"
        )


class _Method(functools.partial[Any]):
    """A tensor's method, bound."""


def _apply(op: ast.AST, *operands: Any) -> Any:
    if any(isinstance(x, Tensor) for x in operands):
        for x in operands:
            if not isinstance(x, Tensor | int | float):
                raise GraphError(f"arithmetic takes tensors and numbers, not a {type(x).__name__}")
        if isinstance(op, ast.Mult) and _is_number(operands[0]):  # as a number's `*` is the tensor's
            operands = operands[::-1]
        if isinstance(op, ast.Pow) and _is_number(operands[1]) and not _is_float(*operands):
            base, exponent = operands  # as in `2 ** bits`, or `2 ** -bits`
            return (base.double() if isinstance(base, Tensor) else base) ** exponent.double()
    return _OPERATORS[type(op)](*operands)


def _is_number(x: Any) -> bool:
    """Whether it is an operand that was given as a number, or comes of such alone."""
    return (
        isinstance(x, Tensor)
        and not x.shape
        and not any(node.op == "input" or node.shape for node in reachable([x._node]))
    )


def _is_float(*operands: Any) -> bool:
    return any(x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, float) for x in operands)


def _assign(scope: Scope, targets: list[Any], value: Any) -> None:
    for target in targets:
        if isinstance(target, ast.Tuple | ast.List):
            if not isinstance(value, tuple) or len(value) != len(target.elts):
                raise TraceError(f"this needs a tuple of {len(target.elts)} values")
            for part, element in zip(target.elts, value, strict=True):
                _assign(scope, [part], element)
        else:
            scope.own[target.id] = value
