"""The operands of a check's calls: a row of values for each thread.

A column is one element of a row: a scalar, or one of a pair, of a register array or of a pointer's memory.
The rows come in sections. Each chooses the values of some columns, and the rest get ordinary numbers, which
hide no mistake as a NaN or a huge number would.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tirx_cuda.checking import values
from tirx_cuda.checking.values import Array, Element

THREADS = 384  # whole warpgroups, and not a power of two

_RANDOM_BLOCKS = 16
_EXHAUSTIVE_BITS = 16
_MOST_COMBINATIONS = 1 << 14
_MOST_SECTIONS = 8  # in which a column has notable values alone; more columns share them

Section = dict[int, Array]  # the values of each chosen column


class Layout(NamedTuple):
    """What one operand holds in each row."""

    element: Element
    shape: tuple[int, ...]
    is_read: bool


@lru_cache(maxsize=8)
@np.errstate(all="ignore")
def draw(operands: tuple[Layout, ...], is_thorough: bool) -> list[Array]:
    """Read-only values of shape (blocks, THREADS, *shape) for each operand."""
    random = np.random.default_rng(0)
    elements, spans = list[Element](), list[range]()
    for operand in operands:
        spans.append(range(len(elements), len(elements) + math.prod(operand.shape) * operand.is_read))
        elements += [operand.element] * len(spans[-1])
    sections = list(_sections(elements, [span for span in spans if span], is_thorough, random))
    lengths = [max(map(len, section.values())) for section in sections]
    rows = -(-sum(lengths) // THREADS) * THREADS + _RANDOM_BLOCKS * THREADS

    drawn = []
    for operand, span in zip(operands, spans, strict=True):
        first = _random_rows(operand.element, math.prod(operand.shape), random)
        table, start = np.resize(first[: len(first) // 4], (rows, first.shape[1])), len(first)
        table[:start] = first
        for section, length in zip(sections, lengths, strict=True):
            for column in section.keys() & span:
                table[start : start + length, column - span.start] = np.resize(section[column], length)
            start += length
        table.flags.writeable = False
        drawn.append(table.reshape(-1, THREADS, *operand.shape))
    return drawn


def _sections(
    elements: list[Element], spans: list[range], is_thorough: bool, random: np.random.Generator
) -> Iterator[Section]:
    """`spans` has the columns of each operand."""
    if not elements:
        return
    columns = range(len(elements))
    by_width = sorted(columns, key=lambda column: values.bits_of(elements[column]))
    totals = np.cumsum([values.bits_of(elements[column]) for column in by_width])
    narrow = by_width[: (totals <= _EXHAUSTIVE_BITS).sum()]
    if len(narrow) == len(columns) or (is_thorough and len(narrow) > 1):
        yield _combinations({column: values.every(elements[column]) for column in narrow})
    if len(narrow) == len(columns):
        return
    notable = {column: random.permutation(values.notable(elements[column])) for column in columns}
    if not is_thorough:
        yield {c: part for span in spans for c, part in _shared(notable[span.start], span).items()}
        return

    yield notable
    if len(columns) > 1:
        corners = {column: values.corners(elements[column]) for column in columns}
        if math.prod(map(len, corners.values())) <= _MOST_COMBINATIONS:
            yield _combinations(corners)
        else:
            yield {column: random.choice(corners[column], _MOST_COMBINATIONS) for column in columns}
        yield {column: _related(values.notable(elements[column]), random) for column in columns}
        for first in columns[:_MOST_SECTIONS]:
            yield {column: notable[column] for column in columns[first::_MOST_SECTIONS]}
    for span in spans:
        # Both of a pair take every value. In a longer array, two elements do.
        swept = values.of_halves(elements[span.start])
        yield _shared(np.append(swept, random.permutation(swept)) if len(span) > 1 else swept, span)


def _shared(choices: Array, span: range) -> Section:
    """Each value in one of the columns."""
    return dict(zip(span, np.resize(choices, (len(span), -(-len(choices) // len(span)))), strict=True))


def _combinations(choices: Section) -> Section:
    grids = np.meshgrid(*choices.values(), indexing="ij")
    return {column: grid.ravel() for column, grid in zip(choices, grids, strict=True)}


def _related(notable: Array, random: np.random.Generator) -> Array:
    """The values, then each moved a step or negated, so that columns tie, nearly tie and cancel."""
    if values.bits_of(notable.dtype) <= 8:
        return notable
    codes = notable.view(f"u{notable.itemsize}")
    stepped = (codes + random.integers(0, 2, len(codes), codes.dtype)).view(notable.dtype)
    return np.concatenate([notable, np.where(random.random(len(codes)) < 0.5, stepped, -notable)])


def _random_rows(element: Element, width: int, random: np.random.Generator) -> Array:
    """A quarter each of ordinary numbers, corners, short numbers and any bits."""
    shape = (_RANDOM_BLOCKS // 4 * THREADS, width)
    if element.kind == "b":
        # Each block has its own odds, so that some warps agree throughout.
        odds = np.roll(np.linspace(0, 1, _RANDOM_BLOCKS), _RANDOM_BLOCKS * 5 // 8).repeat(THREADS)
        return random.random((len(odds), width)) < odds[:, None]
    codes = random.integers(0, 1 << values.bits_of(element), shape, f"u{element.itemsize}")
    if values.is_float(element):
        # Numbers of a few digits are the ties of narrower formats.
        digits = random.integers(1, 26, shape)
        short = np.ldexp(
            random.integers(2 ** (digits - 1), 2**digits), random.integers(-20, 18, shape) - digits
        )
        signs = random.choice([-1.0, 1.0], shape) if ml_dtypes.finfo(element).min < 0 else 1
        ordinary, short = np.abs(random.standard_normal(shape)) * 3 * signs, short * signs
    else:
        small = random.integers(0, 40, shape).astype(element)
        ordinary = np.where(random.random(shape) < 0.5, small, random.permutation(codes).view(element))
        short = np.where(random.random((shape[0], 1)) < 0.5, small[::-1], random.integers(-100, 100, shape))
    corners = random.choice(values.corners(element), shape)
    return np.concatenate([ordinary.astype(element), corners, short.astype(element), codes.view(element)])
