"""Sizes and floats that stay symbolic while a graph is built and planned, so that one plan serves many.

Each stands wherever a number may, and has a `hint`: its value in the call that is being traced. Code goes the
way that the hints send it, and each decision that could have gone otherwise is noted as a guard. The plan
then serves any call for which the guards hold. Whatever needs a plain number, as `int()` or `range()` does,
gets the hint, and a guard that fixes it. So code that knows nothing of symbols is right, for fewer calls.

There is one exception. That two sizes *differ* is not guarded, unless one is -1, 0 or 1, or else a cache
would be planned again as its length passed each other size of the model. So equal sizes may be a reason for a
short cut, but the long way must be right for them too.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

Terms = dict[tuple[str, ...], int]  # the coefficient of each product of symbols and quotients
Values = tuple[Any, ...]  # of the symbols, in the order in which they were made

LEAST = 2  # of a symbolic size, since 0 and 1 change what ops do

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_is_guarding = ContextVar("tirx_cuda_is_guarding", default=True)


class Symbols:
    """The symbols of one trace, and the guards on them, as Python's text."""

    def __init__(self) -> None:
        self.hints: dict[str, int | float] = {}
        self._guards: dict[str, None] = {}
        self._is_closed = False

    def new(self, hint: int | float) -> Any:
        name = f"{'s' if isinstance(hint, int) else 'f'}{len(self.hints)}"
        self.hints[name] = hint
        if isinstance(hint, float):
            return Symbolic(self, name, hint)
        self.require(f"{name} >= {LEAST}")
        return Size(self, {(name,): 1}, hint)

    def require(self, condition: str) -> None:
        if _is_guarding.get():
            assert not self._is_closed, f"{condition} was decided after the guards were taken"
            self._guards[condition] = None

    def closed(self) -> Callable[..., bool]:
        """From the symbols' values to whether every guard holds. No other may be added."""
        self._is_closed = True
        return self._function(" and ".join(self._guards) or "True")

    def evaluator(self, parts: Sequence[Any], *kinds: type) -> Callable[[Values], list[Any]]:
        """From the symbols' values to the parts', which may be tuples, or named tuples of these `kinds`."""
        places = {place: repr(part) for place, part in enumerate(parts) if is_symbolic(part)}
        texts = {text: number for number, text in enumerate(dict.fromkeys(places.values()))}
        function, fixed = self._function(f"[{', '.join(texts)}]", *kinds), list(parts)
        sources = [(place, texts[text]) for place, text in places.items()]

        def evaluate(values: Values) -> list[Any]:
            result, found = fixed.copy(), function(*values)
            for place, number in sources:
                result[place] = found[number]
            return result

        return evaluate if sources else lambda _: fixed

    def _function(self, text: str, *kinds: type) -> Callable[..., Any]:
        return eval(f"lambda {', '.join(self.hints)}: {text}", {kind.__name__: kind for kind in kinds})  # type: ignore[no-any-return]


def _fixing(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(operator, name)(self.fixed(), *map(fixed, others))


def _fixing_second(name: str) -> Callable[..., Any]:
    return lambda self, other: getattr(operator, name)(fixed(other), self.fixed())


def _comparing(sign: str, opposite: str) -> Callable[[Symbolic, Any], bool]:
    def compare(self: Symbolic, other: Any) -> bool:
        holds = bool(_COMPARISONS[sign](self.hint, hint_of(other)))
        if not (isinstance(other, float) and not math.isfinite(other)):
            self.symbols.require(f"{self!r} {sign if holds else opposite} {other!r}")
        return holds

    return compare


class Symbolic:
    """A finite float, which can be passed on and compared. Arithmetic fixes it."""

    __slots__ = ("_text", "hint", "symbols")

    def __init__(self, symbols: Symbols, text: str, hint: Any) -> None:
        self.symbols, self._text, self.hint = symbols, text, hint

    def fixed(self) -> Any:
        self.symbols.require(f"{self!r} == {self.hint!r}")
        return self.hint

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self.hint)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Symbolic | int | float):
            return False
        is_equal = bool(self.hint == hint_of(other))
        if is_equal and repr(self) != repr(other):
            self.symbols.require(f"{self!r} == {other!r}")
        elif not is_equal and not isinstance(other, Symbolic) and other in (-1, 0, 1):
            self.symbols.require(f"{self!r} != {other!r}")
        return is_equal

    def __bool__(self) -> bool:
        return self != 0

    def __int__(self) -> int:
        return int(self.fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    __lt__, __le__ = _comparing("<", ">="), _comparing("<=", ">")
    __gt__, __ge__ = _comparing(">", "<="), _comparing(">=", "<")
    __add__ = __radd__ = _fixing("add")
    __mul__ = __rmul__ = _fixing("mul")
    __neg__, __sub__, __truediv__, __pow__ = map(_fixing, ("neg", "sub", "truediv", "pow"))
    __rsub__, __rtruediv__, __rpow__ = map(_fixing_second, ("sub", "truediv", "pow"))


class Size(Symbolic):
    """An integer: a polynomial of symbols, and of quotients that are not negative. It is never constant."""

    __slots__ = ("terms",)

    def __init__(self, symbols: Symbols, terms: Terms, hint: int) -> None:
        parts = (
            "*".join([str(by)] * (by != 1 or not names) + [*names]) for names, by in sorted(terms.items())
        )
        super().__init__(symbols, f"({' + '.join(parts)})", hint)
        self.terms = terms

    def _like(self, terms: Iterable[tuple[tuple[str, ...], int]], hint: int) -> Any:
        total: Terms = {}
        for names, by in terms:
            total[names] = total.get(names, 0) + by
        total = {names: by for names, by in total.items() if by}
        return Size(self.symbols, total, hint) if any(total) else hint

    def __add__(self, other: Any) -> Any:
        if isinstance(other, int | Size):
            return self._like([*self.terms.items(), *_terms(other).items()], self.hint + hint_of(other))
        return self._with_float(operator.add, other)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, int | Size):
            pairs = itertools.product(self.terms.items(), _terms(other).items())
            return self._like(
                ((tuple(sorted(a + b)), m * n) for (a, m), (b, n) in pairs), self.hint * hint_of(other)
            )
        return self._with_float(operator.mul, other)

    def _with_float(self, op: Callable[[Any, Any], Any], other: Any) -> Any:
        """An infinity, as among an index's bounds, needs only the sign."""
        if not isinstance(other, float | Symbolic):
            return NotImplemented
        if math.isinf(hint_of(other)):
            return other if op is operator.add or self > 0 else -other
        return op(self.fixed(), other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, by: Any) -> Any:
        return self._quotient(self, by)

    def __rfloordiv__(self, other: Any) -> Any:
        return self._quotient(other, self)

    def __mod__(self, by: Any) -> Any:
        return self - self // by * by

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __index__(self) -> int:
        return int(self)

    def _quotient(self, a: Any, b: Any) -> Any:
        if not (isinstance(a, int | Size) and isinstance(b, int | Size)):
            return fixed(a) // fixed(b)
        hint = hint_of(a) // hint_of(b)
        if b <= 0:
            return -a // -b
        if (exact := _divided(_terms(a), _terms(b))) is not None:
            return self._like(exact.items(), hint)
        if surely_not_negative(a - hint * b) and surely_not_negative((hint + 1) * b - a - 1):
            return hint
        return -((b - 1 - a) // b) if a < 0 else Size(self.symbols, {(f"({a!r} // {b!r})",): 1}, hint)


numbers.Integral.register(Size)


def hint_of(value: Any) -> Any:
    return value.hint if isinstance(value, Symbolic) else value


def fixed(value: Any) -> Any:
    """A plain number, at the cost of a guard if it is symbolic."""
    return value.fixed() if isinstance(value, Symbolic) else value


def is_symbolic(value: Any) -> bool:
    """Of a number, or of anything in nested tuples."""
    return any(map(is_symbolic, value)) if isinstance(value, tuple) else isinstance(value, Symbolic)


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """For decisions that are right either way, such as the order of a sum, and for reports."""
    token = _is_guarding.set(False)
    try:
        yield
    finally:
        _is_guarding.reset(token)


# What holds for every value of the symbols. None of these adds a guard.


def divides(by: Any, value: Any) -> bool:
    if isinstance(by, Size) or isinstance(value, Size):
        return _divided(_terms(value), _terms(by)) is not None
    return bool(value % by == 0)


def coefficient(value: Any) -> int:
    """The greatest plain integer that divides it."""
    return math.gcd(*value.terms.values()) if isinstance(value, Size) else abs(value)


def common_divisor(a: Any, b: Any) -> Any:
    """Of a positive `a` and any `b`."""
    plain = math.gcd(coefficient(a), coefficient(b))
    if isinstance(a, Size) and isinstance(b, Size):
        for part in (a // coefficient(a), abs(b) // coefficient(b)):
            if divides(part, a) and divides(part, b):
                return plain * part
    return plain


def surely_not_negative(value: Any) -> bool:
    """With each symbol as `LEAST` plus another, no coefficient is then negative."""
    if not isinstance(value, Size):
        return bool(value >= 0)
    shifted: collections.Counter[tuple[str, ...]] = collections.Counter()
    for names, by in _terms(value).items():
        for kept in itertools.product(*((True, False) if name[0] == "s" else (True,) for name in names)):
            shifted[tuple(itertools.compress(names, kept))] += by * LEAST ** kept.count(False)
    return min(shifted.values(), default=0) >= 0


def _terms(value: Any) -> Terms:
    return value.terms if isinstance(value, Size) else {(): int(value)} if value else {}


def _divided(a: Terms, b: Terms) -> Terms | None:
    """Long division of polynomials. None if something remains."""
    quotient, rest, lead = {}, dict(a), max(b, key=lambda names: (len(names), names))
    while rest:
        top = max(rest, key=lambda names: (len(names), names))
        part = tuple(sorted((collections.Counter(top) - collections.Counter(lead)).elements()))
        if len(part) + len(lead) != len(top) or rest[top] % b[lead]:
            return None
        quotient[part] = rest[top] // b[lead]
        for names, by in b.items():
            product = tuple(sorted(part + names))
            if left := rest.pop(product, 0) - by * quotient[part]:
                rest[product] = left
    return quotient
