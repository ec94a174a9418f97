"""Integer expressions of a loop's variables, kept simple enough to show which accesses are contiguous."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, order=True, slots=True)
class Atom:
    """A variable, or with no name, the digit `inner // divisor % extent`. An extent of 0 means no limit.

    No variable is negative, except a parameter, whose name starts with `p`.
    """

    name: str
    extent: int = 0
    inner: Index | None = None
    divisor: int = 1

    @property
    def bounds(self) -> tuple[float, float]:
        if self.extent:
            return 0, self.extent - 1
        if self.inner is None:
            return -math.inf if self.name.startswith("p") else 0, math.inf
        low, high = (end // self.divisor if math.isfinite(end) else end for end in self.inner.bounds)
        return low, high


@dataclass(frozen=True, order=True, slots=True)
class Index:
    """`constant` plus multiples of atoms. Division rounds down."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    @staticmethod
    def variable(name: str, extent: int = 0) -> Index:
        return Index() if extent == 1 else Index(((Atom(name, extent), 1),))

    @property
    def bounds(self) -> tuple[float, float]:
        ends = [sorted(end * factor for end in atom.bounds) for atom, factor in self.terms]
        return self.constant + sum(low for low, _ in ends), self.constant + sum(high for _, high in ends)

    @property
    def variables(self) -> set[str]:
        return {
            name for atom, _ in self.terms for name in (atom.inner.variables if atom.inner else [atom.name])
        }

    def stride(self, name: str) -> int | None:
        """How far it moves with each step of a variable; None if that varies."""
        if any(atom.inner and name in atom.inner.variables for atom, _ in self.terms):
            return None
        return sum(factor for atom, factor in self.terms if atom.name == name)

    @property
    def divisor(self) -> int:
        """A number that always divides it; 0 if it is always 0."""
        return math.gcd(self.constant, *(factor for _, factor in self.terms))

    def substitute(self, replace: Callable[[Atom], Index | None]) -> Index:
        """`replace` gives a variable's new value, or None to keep it."""

        def of(atom: Atom) -> Index:
            if atom.inner is None:
                return replace(atom) or Index(((atom, 1),))
            quotient = atom.inner.substitute(replace) // atom.divisor
            return quotient % atom.extent if atom.extent else quotient

        return total([of(atom) * factor for atom, factor in self.terms]) + self.constant

    def where(self, name: str, value: Index) -> Index:
        return self.substitute(lambda atom: value if atom.name == name else None)

    def digits(self, shape: Sequence[int]) -> list[Index]:
        """An element's number as its coordinates. The first has no limit, so `shape[0]` is never used."""
        digits, rest = [], self
        for size in reversed(shape[1:]):
            digits.append(rest % size)
            rest //= size
        return [rest, *reversed(digits)] if shape else []

    def __add__(self, other: Index | int) -> Index:
        return Index(self.terms, self.constant + other) if isinstance(other, int) else total([self, other])

    def __mul__(self, by: int) -> Index:
        return Index(tuple((atom, factor * by) for atom, factor in self.terms if by), self.constant * by)

    def __floordiv__(self, by: int) -> Index:
        if by == 1:
            return self
        whole, rest = self._split(by)
        if (quotient := rest._fixed_quotient(by)) is not None:
            return whole + quotient
        if common := rest._common_factor(by):
            return whole + common[1] // (by // common[0])
        if (digit := rest._only_digit) and digit.inner and digit.extent % by == 0:
            return whole + _digit(digit.inner, digit.divisor * by, digit.extent // by)
        return whole + _digit(rest, by, 0)

    def __mod__(self, by: int) -> Index:
        rest = self._split(by)[1]
        if (quotient := rest._fixed_quotient(by)) is not None:
            return rest + -quotient * by
        if common := rest._common_factor(by):
            factor, high, low = common
            return high % (by // factor) * factor + low
        if (digit := rest._only_digit) and digit.inner and digit.extent % by == 0:
            return _digit(digit.inner, digit.divisor, by)
        return _digit(rest, 1, by)

    def _split(self, by: int) -> tuple[Index, Index]:
        """As `whole * by + rest`."""
        whole = tuple((atom, factor // by) for atom, factor in self.terms if factor % by == 0)
        rest = tuple(term for term in self.terms if term[1] % by)
        return Index(whole, self.constant // by), Index(rest, self.constant % by)

    def _fixed_quotient(self, by: int) -> int | None:
        low, high = self.bounds
        return int(low // by) if math.isfinite(low + high) and low // by == high // by else None

    def _common_factor(self, by: int) -> tuple[int, Index, Index] | None:
        """As `high * factor + low`, where `factor` divides `by` and `low` is less than it."""
        for factor in sorted({math.gcd(by, factor) for _, factor in self.terms} - {1}, reverse=True):
            high, low = self._split(factor)
            if (carry := low._fixed_quotient(factor)) is not None:
                return factor, high + carry, low + -carry * factor
        return None

    @property
    def _only_digit(self) -> Atom | None:
        return (
            self.terms[0][0] if len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant else None
        )


def _digit(inner: Index, divisor: int, extent: int) -> Index:
    if extent == 1:
        return Index()
    return inner if (divisor, extent) == (1, 0) else Index(((Atom("", extent, inner, divisor), 1),))


def total(parts: Iterable[Index]) -> Index:
    """The sum. Neighbouring digits of one number join again, which undoes a needless `digits`."""
    factors: dict[Atom, int] = {}
    constant = 0
    for part in parts:
        constant += part.constant
        for atom, factor in part.terms:
            factors[atom] = factors.get(atom, 0) + factor
    digits = [atom for atom, factor in factors.items() if atom.inner and factor]
    for low in digits:
        for high in digits if low.extent else ():
            is_next = high.inner == low.inner and high.divisor == low.divisor * low.extent
            if is_next and factors[high] == factors[low] * low.extent and low.inner:
                joined = _digit(low.inner, low.divisor, low.extent * high.extent) * factors.pop(low)
                del factors[high]
                return total([Index(tuple(factors.items()), constant), joined])
    return Index(tuple(sorted(term for term in factors.items() if term[1])), constant)


def located(element: Index, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Index:
    """Where an element of a strided view lies in what it views.

    Axes that continue each other are taken as one. A leading axis of size 1 is kept, since it may be a batch.
    """
    sizes: list[int] = []
    steps: list[int] = []
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        if size > 1 or axis == 0:
            joins = bool(steps) and steps[-1] == size * stride
            sizes[len(sizes) - joins :] = [size * (sizes[-1] if joins else 1)]
            steps[len(steps) - joins :] = [stride]
    return total(digit * step for digit, step in zip(element.digits(sizes), steps, strict=True)) + offset
