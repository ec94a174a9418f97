"""A thread's share of a run of elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from tirx_cuda.tile.language import Expr, assign, unrolled, when


@dataclass(frozen=True)
class Spread:
    """How threads share a strip. Neighbours hold neighbouring vectors, so every access is coalesced."""

    threads: int
    vector: int  # elements in one access
    chunks: int  # vectors that one thread holds

    @property
    def elements(self) -> int:
        return self.threads * self.vector * self.chunks


@dataclass(frozen=True, eq=False)
class Strip:
    """`spread.elements` elements from `start` on, of which the first `count` exist."""

    spread: Spread
    thread: Expr
    start: Expr
    count: Expr
    active: Expr = None  # false for a thread with no work

    @staticmethod
    def single(start: Expr = 0, active: Expr = None) -> Strip:
        """One element."""
        return Strip(Spread(1, 1, 1), 0, start, 1, active)

    def fold(self, total: Expr, combine: Callable[[Expr, Expr], Expr], held: Any) -> None:
        """Combine this thread's elements, in the registers `held`, into the variable `total`."""
        with self.chunks() as (chunk, _), unrolled(self.spread.vector) as i:
            assign(total, combine(total, held[chunk, i]))

    @property
    def is_whole(self) -> bool:
        return self.active is None and isinstance(self.count, int) and self.count == self.spread.elements

    @contextmanager
    def chunks(self) -> Iterator[tuple[Expr, Expr]]:
        """Loop over this thread's vectors that exist: each one's number, and its first element."""
        threads, vector = self.spread.threads, self.spread.vector
        with unrolled(self.spread.chunks) as chunk:
            offset = (chunk * threads + self.thread) * vector
            exists = offset < self.count
            if isinstance(self.count, int):  # folds once unrolled, so only the last chunk is tested
                exists = tirx.any(chunk < self.count // (threads * vector), exists)
            if self.active is not None:
                exists = tirx.all(self.active, exists)
            with nullcontext() if self.is_whole else when(exists):
                yield chunk, self.start + offset
