"""Accesses that are regular in most vectors, such as those of a bias whose length no vector divides."""

from tirx_cuda.plan.index import Index
from tirx_cuda.plan.vectors import LANE

WHOLE = (0, 1, -1)  # the strides at which a vector is loaded at once

_RARELY = 4  # vectors, of which at most one may hold a jump


def usual_stride(index: Index, size: int) -> int | None:
    """How far it moves from lane to lane, except where a digit carries. None if that happens often."""
    total = 0
    for atom, factor in index.terms:
        if atom.inner is None:
            total += factor * (atom.name == LANE)
        elif (inner := usual_stride(atom.inner, size)) != 0:
            period = atom.divisor if atom.divisor > 1 else atom.extent
            if inner is None or abs(inner) * size * _RARELY > period:
                return None
            total += factor * inner * (atom.divisor == 1)
    return total
