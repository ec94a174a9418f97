"""A work item as a loop over rows and columns. The GPU's and the CPU's kernels are both made from it.

A `Loop` holds no size that it can do without: the number of rows, every offset and every bound are
arguments. It is hashable, and equal loops are one kernel. A kernel's arguments are, in order:

1. each of `buffers`, as a contiguous tensor of one dimension
2. each of `scalars`, in `computed_in(dtype)`; a bool or an integer as the bits of an int64
3. `parameters` integers, the variables `p0`, `p1` and so on
4. the number of rows, and the width

A step's value is held in `computed_in(step.dtype)`.

| Step | `args` | `attr` | Value |
|---|---|---|---|
| `load` | a guard, or none | `Access` | the element; where the guard is false, anything, and no read |
| `accum` | | | the product's element, in an epilogue |
| `scalar` | | its number | |
| `const` | | JSON text | |
| `index` | | `Index` | that, as an int64 |
| `negative` | | `Index` | whether that is negative |
| `round_to` | a float32 | | it, rounded to the step's narrow float type as `elements.convert` does |
| `cast` | a value | | it in the step's type, which is never a narrow float |
| `bitcast` | a value | | the value with the same bits in memory |
| `sum`, `prod`, `max`, `min` | a value | | over the row's columns |
| `register` | a value | a length and a place | the value at that place among each so many elements |
| `fold` | a value | a length and a reduction | that reduction of each so many elements, in an epilogue |
| `intrinsic` | its operands | `Opaque` | its `target`, called with them in their own types |
| any other elementwise op | as in the op table | | as there, but not yet rounded |

An `Index` may use `row`, `column`, parameters, `width`, and `v7` for the value of step 7.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tirx_cuda.graph.ops import OPS
from tirx_cuda.graph.rules import REDUCTIONS
from tirx_cuda.plan.index import Index

ROW, COLUMN = "row", "column"
OF_A_SCORE = ("batch", "head", "query", "key")  # the variables of a loop over attention's scores


class Buffer(NamedTuple):
    dtype: str
    is_aligned: bool  # to 16 bytes
    is_written: bool


class Access(NamedTuple):
    buffer: int
    element: Index


class Step(NamedTuple):
    op: str
    dtype: str
    args: tuple[int, ...] = ()  # earlier steps
    attr: Any = None

    @property
    def place(self) -> Index | None:
        return self.attr.element if self.op == "load" else self.attr if isinstance(self.attr, Index) else None

    @property
    def needs(self) -> list[int]:
        """The steps that it uses, as operands or in its index."""
        return [*self.args, *steps_in(self.place)]

    def moves_with(self, variable: str) -> bool:
        """By itself, whatever its operands do."""
        return self.op in ("accum", "fold") or (self.place is not None and variable in self.place.variables)


class Store(NamedTuple):
    """Rounds its value to the buffer's type. It comes after every load of the same row and column."""

    access: Access
    value: int
    guard: int | None = None
    adds: bool = False  # different elements of the loop may add to the same place
    partial: tuple[str, int] | None = None  # that op's attributes: it fills the whole buffer, not `element`

    @property
    def needs(self) -> list[int]:
        return [self.value, *([] if self.guard is None else [self.guard]), *steps_in(self.access.element)]


@dataclass(frozen=True)
class Loop:
    """A store that does not vary by column happens once for each row."""

    buffers: tuple[Buffer, ...]
    scalars: tuple[str, ...]
    parameters: int
    steps: tuple[Step, ...]
    stores: tuple[Store, ...]
    lanes: str  # ROW or COLUMN: the variable along which to spread a vector. If ROW, see `is_flat`.
    width: int | None  # where `lanes` is COLUMN and the kernel may be specialised on it
    is_large: bool  # whether an index may pass 31 bits

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.buffers, self.steps, self.stores, self.width))

    def following(self, starts: Callable[[Step], bool], stops: Container[str] = ()) -> list[bool]:
        """Whether each step starts something, or needs one that has it. The ops in `stops` never have it."""
        has: list[bool] = []
        for step in self.steps:
            has.append(step.op not in stops and (starts(step) or any(has[i] for i in step.needs)))
        return has

    @functools.cached_property
    def users(self) -> list[list[Step]]:
        """For each step, those that need it."""
        users: list[list[Step]] = [[] for _ in self.steps]
        for step in self.steps:
            for number in step.needs:
                users[number].append(step)
        return users

    @functools.cached_property
    def by_column(self) -> list[bool]:
        """Whether each step varies along a row."""
        return self.following(lambda step: step.moves_with(COLUMN), stops=REDUCTIONS)

    @functools.cached_property
    def by_row(self) -> list[bool]:
        """Whether each step varies from row to row."""
        return self.following(lambda step: step.moves_with(ROW))

    @functools.cached_property
    def waits(self) -> list[bool]:
        """Whether each step is a reduction, or comes of one."""
        return self.following(lambda step: step.op in REDUCTIONS)

    @functools.cached_property
    def shared(self) -> list[int]:
        """The steps that are the same all along a row."""
        return [number for number, varies in enumerate(self.by_column) if not varies]

    @property
    def early(self) -> list[int]:
        """The shared steps that need no reduction."""
        return [number for number in self.shared if not self.waits[number]]

    @functools.cached_property
    def loads(self) -> list[Access]:
        return [step.attr for step in self.steps if step.op == "load"]

    @property
    def accesses(self) -> list[Access]:
        return [*self.loads, *(store.access for store in self.stores)]

    @property
    def reductions(self) -> dict[int, Step]:
        return {number: step for number, step in enumerate(self.steps) if step.op in REDUCTIONS}

    @functools.cached_property
    def grain(self) -> int:
        """A power of two that divides the width. So many neighbouring elements must be computed together."""
        return max((step.attr[0] for step in self.steps if step.op in ("register", "fold")), default=1)

    @property
    def cost(self) -> int:
        """About how many additions each element is worth."""
        return sum(OPS[step.op].cost if step.op in OPS else 1 for step in self.steps)

    @property
    def arguments(self) -> int:
        """How many its kernel takes."""
        return len(self.buffers) + len(self.scalars) + self.parameters + 2

    def stores_by_column(self, store: Store) -> bool:
        return COLUMN in store.access.element.variables or any(self.by_column[i] for i in store.needs)

    def missing(self, wanted: Iterable[int], known: Container[int]) -> list[int]:
        """These steps and those that they need, in order, as far as they are not known."""
        needed = set(wanted)
        for number in range(max(needed, default=-1), -1, -1):
            if number in needed and number not in known:
                needed.update(self.steps[number].needs)
        return sorted(number for number in needed if number not in known)

    def cone(self, wanted: Iterable[int]) -> list[int]:
        """What they take for each column."""
        return self.missing(wanted, set(self.shared))

    @property
    def is_flat(self) -> bool:
        """Whether one pass along each row does it all: nothing in that pass waits for a reduction."""
        steps = (
            s for s, varies in zip(self.steps, self.by_column, strict=True) if varies or s.op in REDUCTIONS
        )
        in_pass: list[Step | Store] = [*steps, *filter(self.stores_by_column, self.stores)]
        return not any(self.waits[number] for part in in_pass for number in part.needs)

    @property
    def only_stores_accum(self) -> bool:
        """Whether it is an epilogue that does nothing but round the sums to its one buffer, in order."""
        place, ops = self.stores[0].access.element, [step.op for step in self.steps]
        is_in_order = place.stride(ROW) is not None and place.stride(COLUMN) in (0, 1)
        return len(self.buffers) == 1 and is_in_order and ops in (["accum"], ["accum", "round_to"])


def steps_in(index: Index | None) -> list[int]:
    return sorted(int(name[1:]) for name in index.variables if name[0] == "v") if index else []
