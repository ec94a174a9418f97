"""A loop's steps, loads and stores over one vector."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.codegen.casts import cast, number, scalar, word_of
from tirx_cuda.devices.cpu import lanes
from tirx_cuda.devices.cpu.frame import PackedFrame
from tirx_cuda.devices.cpu.lanes import lanes_of, let, run_of, spread
from tirx_cuda.devices.cpu.strides import WHOLE, usual_stride
from tirx_cuda.graph.elements import computed_in, itemsize
from tirx_cuda.plan.index import Index
from tirx_cuda.plan.loop import Access, Step, Store, steps_in
from tirx_cuda.plan.vectors import LANE, VECTOR, Vectors
from tirx_cuda.tile.language import Expr, assign, either, when

Action = Callable[[], Any]

_STREAMED_BYTES = 2**24  # an output this large would leave the caches before anything read it
_LINE = 64  # bytes


class Scope:
    """The elements where `along` is `q * size + lane`. A value that all lanes share stays a scalar."""

    def __init__(
        self,
        frame: PackedFrame,
        place: Mapping[str, Expr],
        along: str = "",
        size: int = 1,
        known: Mapping[int, Expr] | None = None,
    ) -> None:
        self.frame, self.loop, self.place, self.size = frame, frame.loop, place, size
        self.arithmetic = frame.arithmetic
        self.vectors, self.values = Vectors(frame.loop, along, size), dict(known or {})

    def first(self) -> Expr:
        """The value of `along` in the first lane."""
        return self.place[VECTOR] * self.size

    def compute(self, wanted: Iterable[int]) -> None:
        """These steps, and what they need."""
        for place in self.loop.missing(wanted, self.values):
            self.values[place] = let(self._step(self.loop.steps[place]))

    def _step(self, step: Step) -> Expr:
        if step.op == "const":
            return scalar(json.loads(step.attr), computed_in(step.dtype))
        if step.op == "scalar":
            return self.arithmetic.given(step.dtype, let(self.frame.scalar(step.attr)))
        if step.op == "load":
            return self.arithmetic.from_bits(step.dtype, self._load(step.attr, *step.args))
        if step.op == "index":
            return cast("int64", self._index(self.vectors.split(step.attr)))
        if step.op == "negative":
            index = self._index(self.vectors.sign_of(step.attr))
            return tirx.LT(index, number(0, index))
        operands = [self.values[arg] for arg in step.args]
        operands = [spread(x, max(map(lanes_of, operands))) for x in operands]
        return self.arithmetic.apply(step, [self.loop.steps[arg].dtype for arg in step.args], operands)

    def _index(self, index: Index) -> Expr:
        known = {**self.place, LANE: run_of(T.int32(0), self.size)}
        known |= {f"v{step}": self.values[step] for step in steps_in(index)}
        return self.frame.index(index, known.__getitem__)

    def _stride(self, access: Access) -> int | None:
        """In most vectors."""
        is_scattered = any(lanes_of(self.values[step]) > 1 for step in steps_in(access.element))
        return None if is_scattered else usual_stride(self.vectors.split(access.element), self.size)

    def _always_strides(self, access: Access) -> bool:
        return self.vectors.split(access.element).stride(LANE) is not None

    def _start(self, access: Access) -> Expr:
        return cast("int64", self._index(self.vectors.split(access.element).where(LANE, Index())))

    def _places(self, access: Access) -> Callable[[Expr], Expr]:
        """From a lane's number to its element's."""
        index = self.vectors.split(access.element)
        parts = {f"v{step}": lanes.by_lane(self.values[step]) for step in steps_in(index)}

        def place(lane: Expr) -> Expr:
            known = {**self.place, LANE: lane, **{name: part(lane) for name, part in parts.items()}}
            return cast("int64", self.frame.index(index, known.__getitem__))

        return place

    def _access(self, access: Access, guard: int | None, together: Action | None, apart: Action) -> None:
        """Do it for the whole vector at once if that can be, and otherwise for each lane that exists.

        `apart` prepares, and returns a function of the lane.
        """
        exists = None if guard is None else self.values[guard]
        is_mixed = exists is not None and lanes_of(exists) > 1

        def each() -> None:
            one, lane_exists = apart(), lanes.by_lane(exists) if is_mixed else None
            with T.serial(self.size) as lane, when(lane_exists(lane)) if lane_exists else nullcontext():
                one(lane)

        with nullcontext() if exists is None else when(lanes.any_of(exists)):
            conditions = [lanes.all_of(exists)] if together and is_mixed else []
            if together and not self._always_strides(access):
                first = cast(self.frame.index_type, self._start(access))
                regular = tirx.Ramp(first, number(self._stride(access) or 0, first), self.size)
                conditions.append(
                    lanes.all_of(tirx.EQ(self._index(self.vectors.split(access.element)), regular))
                )
            if together and conditions:
                with either(tirx.all(*conditions)) as (whole, part):
                    with whole:
                        together()
                    with part:
                        each()
            else:
                (together or each)()

    def _load(self, access: Access, guard: int | None = None) -> Expr:
        memory, stride = self.frame.buffers[access.buffer], self._stride(access)
        is_shared = stride == 0 and self._always_strides(access)
        word, size = word_of(self.loop.buffers[access.buffer].dtype), 1 if is_shared else self.size
        held, everything = lanes.array(word, size), run_of(T.int32(0), size)
        if guard is not None:  # lanes with no element still do the arithmetic
            T.buffer_store(held, spread(tirx.const(0, word), size), [everything])
        if is_shared:
            with nullcontext() if guard is None else when(lanes.any_of(self.values[guard])):
                assign(held[0], memory[self._start(access)])
            return held[0]

        def together() -> None:
            if stride == 0:
                bits = spread(memory[self._start(access)], size)
            elif stride == 1:
                bits = memory[run_of(self._start(access), size)]
            else:
                backwards = memory[run_of(self._start(access) - (size - 1), size)]
                bits = tirx.Shuffle([backwards], list(reversed(range(size))))
            T.buffer_store(held, bits, [everything])

        def apart() -> Callable[[Expr], None]:
            place = self._places(access)
            return lambda lane: assign(held[lane], memory[place(lane)])

        self._access(access, guard, together if stride in WHOLE else None, apart)
        return held[everything]

    def prefetch(self, access: Access) -> None:
        """If it is contiguous."""
        size = itemsize(self.loop.buffers[access.buffer].dtype)
        if self.size > 1 and not steps_in(access.element) and self._stride(access) == 1:
            start, memory = let(self._start(access)), self.frame.buffers[access.buffer]
            for offset in range(0, self.size, _LINE // size):
                lanes.prefetch(memory[start + offset])

    def store(self, store: Store) -> None:
        access, dtype = store.access, self.loop.buffers[store.access.buffer].dtype
        memory, value = self.frame.buffers[access.buffer], self.values[store.value]
        if not store.adds:
            value = self.arithmetic.stored(dtype, self.loop.steps[store.value], value)
        value = let(spread(value, self.size))

        def add(place: Expr, term: Expr) -> None:
            old = let(self.arithmetic.from_bits(dtype, let(memory[place])))
            total = self.arithmetic.apply(
                Step("or" if dtype == "bool" else "add", dtype), [dtype] * 2, [old, term]
            )
            T.buffer_store(memory, self.arithmetic.to_bits(dtype, let(total)), [place])

        def put(place: Expr, bits: Expr) -> None:
            T.buffer_store(memory, bits, [place])

        write = add if store.adds else put

        def together() -> None:
            start, size = let(self._start(access)), itemsize(dtype)
            is_read = any(load.buffer == access.buffer for load in self.loop.loads)
            if store.adds or is_read or self.size * size < _LINE:
                write(run_of(start, self.size), value)
                return
            count = cast("int64", self.frame.rows) * cast("int64", self.frame.width)
            address = let(self.frame.addresses[access.buffer] + start * size)
            is_aligned = tirx.EQ(address & T.int64(_LINE - 1), T.int64(0))
            with either(tirx.And(count >= _STREAMED_BYTES // size, is_aligned)) as (large, usual):
                with large:
                    lanes.stream(address, value)
                with usual:
                    put(run_of(start, self.size), value)

        def apart() -> Callable[[Expr], None]:
            place, part = self._places(access), lanes.by_lane(value)
            return lambda lane: write(let(place(lane)), part(lane))

        self._access(
            access, store.guard, together if self.size == 1 or self._stride(access) == 1 else None, apart
        )
