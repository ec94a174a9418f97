"""Integer expressions of a loop's variables, kept simple enough to show which accesses are contiguous.

Their numbers may be symbolic sizes, and are then simplified only in ways that hold for all values of those.
`Index.with_parameters` turns them into the arguments of a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tirx_cuda.graph import sizes
from tirx_cuda.graph.sizes import Size, divides


@dataclass(frozen=True, order=True, slots=True)
class Atom:
    """A variable, or with no name, the digit `inner // divisor % extent`. An extent of 0 means no limit.

    No variable is negative, except a parameter, whose name starts with `p`. With both a name and an `inner`,
    it is `inner` times, over or modulo a positive parameter, and its name says which: `*p2`, `/p2` or `%p2`.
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
        if self.name:
            return -math.inf if self.name[0] != "%" and self.inner.bounds[0] < 0 else 0, math.inf
        low, high = (end if isinstance(end, float) else end // self.divisor for end in self.inner.bounds)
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
        ends = [
            [end * factor for end in atom.bounds][:: 1 if factor > 0 else -1] for atom, factor in self.terms
        ]
        return self.constant + sum(low for low, _ in ends), self.constant + sum(high for _, high in ends)

    @property
    def variables(self) -> set[str]:
        return {
            name for atom, _ in self.terms for name in (atom.inner.variables if atom.inner else [atom.name])
        }

    @property
    def is_symbolic(self) -> bool:
        return sizes.is_symbolic(self.constant) or any(
            sizes.is_symbolic((factor, atom.extent, atom.divisor)) or (atom.inner and atom.inner.is_symbolic)
            for atom, factor in self.terms
        )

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
            if atom.name:
                return atom.inner.substitute(replace).by(atom.name)
            quotient = atom.inner.substitute(replace) // atom.divisor
            return quotient % atom.extent if atom.extent else quotient

        return total([of(atom) * factor for atom, factor in self.terms]) + self.constant

    def by(self, operation: str) -> Index:
        """Times, over or modulo a parameter. See `Atom`."""
        return Index(((Atom(operation, 0, self), 1),)) if self.terms or self.constant else self

    def with_parameters(self, parameter: Callable[[int], str]) -> Index:
        """With no symbolic size. `parameter` names one for each, whose plain factor stays compiled in."""

        def apart(size: int, sign: str, index: Index) -> tuple[Index, int]:
            if not isinstance(size, Size):
                return index, size
            plain = sizes.coefficient(size) * (1 if size > 0 else -1)
            return index.by(sign + parameter(size // plain)), plain

        def of(atom: Atom) -> Index:
            if atom.inner is None:
                return Index(((atom, 1),))
            quotient = atom.inner.with_parameters(parameter) // sizes.coefficient(atom.divisor)
            quotient = apart(atom.divisor, "/", quotient)[0]
            if not isinstance(atom.extent, Size):
                return quotient % atom.extent if atom.extent else quotient
            high, plain = apart(atom.extent, "%", quotient // sizes.coefficient(atom.extent))
            return high * plain + quotient % plain

        parts = [(self.constant, Index((), 1)), *((factor, of(atom)) for atom, factor in self.terms)]
        return total(Index.__mul__(*apart(factor, "*", index)) for factor, index in parts)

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
        return total([self, other]) if isinstance(other, Index) else Index(self.terms, self.constant + other)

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
        if (digit := rest._only_digit) and digit.inner and divides(by, digit.extent):
            return whole + _digit(digit.inner, digit.divisor * by, digit.extent // by)
        return whole + _digit(rest, by, 0)

    def __mod__(self, by: int) -> Index:
        rest = self._split(by)[1]
        if (quotient := rest._fixed_quotient(by)) is not None:
            return rest + -quotient * by
        if common := rest._common_factor(by):
            factor, high, low = common
            return high % (by // factor) * factor + low
        if (digit := rest._only_digit) and digit.inner and divides(by, digit.extent):
            return _digit(digit.inner, digit.divisor, by)
        return _digit(rest, 1, by)

    def _split(self, by: int) -> tuple[Index, Index]:
        """As `whole * by + rest`."""
        whole = tuple((atom, factor // by) for atom, factor in self.terms if divides(by, factor))
        rest = tuple(term for term in self.terms if not divides(by, term[1]))
        carry = (
            self.constant // by
            if divides(by, self.constant) or not sizes.is_symbolic((by, self.constant))
            else 0
        )
        return Index(whole, carry), Index(rest, self.constant - carry * by)

    def _fixed_quotient(self, by: int) -> int | None:
        low, high = self.bounds
        if isinstance(low, float) or isinstance(high, float):  # an infinity
            return None
        quotient: int = sizes.hint_of(low) // sizes.hint_of(by)
        margins = (low - quotient * by, (quotient + 1) * by - 1 - high)
        return quotient if all(map(sizes.surely_not_negative, margins)) else None

    def _common_factor(self, by: int) -> tuple[int, Index, Index] | None:
        """As `high * factor + low`, where `factor` divides `by` and `low` is less than it."""
        shared = [x for _, factor in self.terms if (x := sizes.common_divisor(by, factor)) != 1]
        for factor in sorted(shared, key=sizes.hint_of, reverse=True):
            high, low = self._split(factor)
            if (carry := low._fixed_quotient(factor)) is not None:
                return factor, high + carry, low + -carry * factor
        return None

    @property
    def _only_digit(self) -> Atom | None:
        is_alone = len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant
        return self.terms[0][0] if is_alone and not self.terms[0][0].name else None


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
    digits = [atom for atom, factor in factors.items() if not atom.name and factor]
    for low in digits:
        for high in digits if low.extent else ():
            is_next = high.inner == low.inner and high.divisor == low.divisor * low.extent
            if is_next and factors[high] == factors[low] * low.extent and low.inner:
                joined = _digit(low.inner, low.divisor, low.extent * high.extent) * factors.pop(low)
                del factors[high]
                return total([Index(tuple(factors.items()), constant), joined])
    terms = [term for term in factors.items() if term[1]]
    if len(terms) > 1:
        with sizes.unguarded():
            terms.sort()
    return Index(tuple(terms), constant)


def located(element: Index, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Index:
    """Where an element of a strided view lies in what it views.

    Axes that continue each other are taken as one. A leading axis of size 1 is kept, since it may be a batch.
    """
    runs: list[int] = []
    steps: list[int] = []
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        if size > 1 or axis == 0:
            joins = bool(steps) and steps[-1] == size * stride
            runs[len(runs) - joins :] = [size * (runs[-1] if joins else 1)]
            steps[len(steps) - joins :] = [stride]
    return total(digit * step for digit, step in zip(element.digits(runs), steps, strict=True)) + offset
