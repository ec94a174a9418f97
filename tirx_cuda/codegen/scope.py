"""Computes a loop's steps over one strip of a GPU thread."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import CHUNK
from tirx_cuda.codegen import pairs
from tirx_cuda.codegen.casts import cast, word_of
from tirx_cuda.codegen.cuda import CudaArithmetic
from tirx_cuda.codegen.frame import Frame
from tirx_cuda.graph.elements import computed_in, itemsize
from tirx_cuda.intrinsics.memory import load_floats, load_vector, store_floats, store_vector
from tirx_cuda.plan.index import Index
from tirx_cuda.plan.loop import ROW, Access, Step, Store
from tirx_cuda.plan.vectors import LANE, VECTOR, Vectors
from tirx_cuda.tile.language import (
    Expr,
    assign,
    constant,
    do,
    keep,
    pointing_to,
    registers,
    repeated,
    when,
    wide,
)
from tirx_cuda.tile.reduction import Reduction
from tirx_cuda.tile.strips import Strip
from tirx_cuda.tvm_compat.nodes import dtype_of

_FLOAT_ACCESSES = ("float32", "float16", "bfloat16")


class Scope:
    """Holds each step that it computes in registers of the strip's shape.

    The strip runs along the variable `along`, from `first` on; `fixed` gives the other variables. Steps
    that `outer` holds are not computed again.
    """

    bypasses_l1 = True

    def __init__(
        self,
        frame: Frame,
        arithmetic: CudaArithmetic,
        strip: Strip,
        fixed: Mapping[str, Expr],
        along: str = "",
        first: Expr = 0,
        outer: Scope | None = None,
    ) -> None:
        self.frame, self.loop, self.arithmetic = frame, frame.loop, arithmetic
        self.strip, self.fixed = strip, fixed
        self.outer, self.held = outer, dict[int, Any]()
        self._words: dict[int, Any] = {}  # halves in pairs too; NVRTC drops whichever form is not used
        self.chunks, self.vector = strip.spread.chunks, strip.spread.vector
        self.vectors = Vectors(self.loop, along, self.vector)
        own = (first + strip.start) // self.vector + strip.thread
        self.vector_of: Callable[[Expr], Expr] = lambda chunk: own + chunk * strip.spread.threads

    def value(self, step: int, chunk: Expr = 0, lane: Expr = 0) -> Expr:
        if step in self.held:
            return self.held[step][chunk, lane]
        assert self.outer is not None
        return self.outer.value(step, *((chunk, lane) if self.outer.strip is self.strip else ()))

    def registers(self, step: int) -> Any:
        if step not in self.held:  # it is the same all along the strip
            held = self.allocate(step)
            with self.each() as place:
                assign(held[place], self.value(step, *place))
            return held
        return self.held[step]

    def allocate(self, step: int) -> Any:
        return registers(f"v{step}", (self.chunks, self.vector), computed_in(self.loop.steps[step].dtype))

    @contextmanager
    def each(self) -> Iterator[tuple[Expr, Expr]]:
        with repeated(self.chunks) as chunk, repeated(self.vector) as lane:
            yield chunk, lane

    def _index(self, index: Index, chunk: Expr, lane: Expr) -> Expr:
        own = {VECTOR: self.vector_of(chunk), LANE: lane, **self.fixed}

        def variable(name: str) -> Expr:
            value = own[name] if name in own else self.value(int(name[1:]), chunk, lane)
            return T.int32(value) if isinstance(value, int) else value

        return self.frame.index(self.vectors.split(index), variable)

    # Arithmetic

    def compute(self, numbers: list[int]) -> None:
        """In order, but first the loads that need nothing, so that they are in flight together."""
        steps = self.loop.steps
        plain: list[int] = []  # each element goes through these in turn, which keeps fewer values alive

        def flush() -> None:
            if plain:
                with self.each() as place:
                    for number in plain:
                        assign(self.held[number][place], self._step(steps[number], *place))
                plain.clear()

        for number in sorted(numbers, key=lambda n: steps[n].op != "load" or bool(steps[n].needs)):
            step = steps[number]
            if number in self.held or self._is_only_stored(number):
                continue
            is_widening = step.op == "cast" and computed_in(steps[step.args[0]].dtype) == step.dtype
            if is_widening and step.args[0] in self.held:
                self.held[number] = self.held[step.args[0]]
                continue
            held = self.held[number] = self.allocate(number)
            if step.op not in ("load", "register", "fold") and step.dtype not in pairs.HALVES:
                plain.append(number)
                continue
            flush()
            if self._compute_pairs(number):
                with repeated(self.chunks) as chunk, repeated(self.vector // 2) as pair:
                    for lane, half in enumerate(pairs.unpack(step.dtype, self._words[number][chunk, pair])):
                        assign(held[chunk, 2 * pair + lane], half)
            elif step.op == "load":
                self._load(held, step)
            elif step.op == "register":
                self._take_register(held, step.args[0], *step.attr)
            elif step.op == "fold":
                self._fold(held, step.args[0], step.attr[0], Reduction(step.attr[1], computed_in(step.dtype)))
            else:
                plain.append(number)
        flush()

    def _is_only_stored(self, number: int) -> bool:
        """Whether it is a rounding that its stores do for themselves, as cheaply."""
        step, stores = self.loop.steps[number], [s for s in self.loop.stores if s.value == number]
        if step.op != "round_to" or self.loop.users[number] or self._are_pairs(step, step.args[0]):
            return False
        return all(not store.partial and self.unrounded(store) != number for store in stores)

    def _take_register(self, held: Any, source: int, length: int, place: int) -> None:
        """Each element takes the one at `place` in its array, which only a GEMM spreads over threads."""
        vector, threads = self.vector, self.strip.spread.threads
        if length <= vector or threads == 1:
            with self.each() as (chunk, lane):
                own = lane - lane % length + place if length <= vector else lane
                assign(held[chunk, lane], self.value(source, chunk, own))
            return
        sharing, chunks = min(length // vector, threads), -(-length // (vector * threads))
        with repeated(self.chunks) as chunk:
            value = self.value(source, chunk - chunk % chunks + place // (vector * threads), place % vector)
            dtype = dtype_of(value)
            word = dtype if itemsize(dtype) >= 4 else "int32"
            given = T.uint32(0xFFFFFFFF), cast(word, value), place // vector % sharing, sharing
            taken = keep("taken", T.call_extern(word, "__shfl_sync", *given))
            with repeated(vector) as lane:
                assign(held[chunk, lane], cast(dtype, taken))

    def _fold(self, held: Any, source: int, length: int, reduction: Reduction) -> None:
        """Each element takes the reduction of its `length`: whole vectors of neighbouring threads."""
        threads = min(length // self.vector, self.strip.spread.threads)
        chunks = length // (self.vector * threads)
        with repeated(self.chunks // chunks) as group:
            places = [
                (group * chunks + chunk, lane) for chunk in range(chunks) for lane in range(self.vector)
            ]
            own = keep("own", functools.reduce(reduction.combine, (self.value(source, *at) for at in places)))
            total = reduction.with_lanes(own, [1 << bit for bit in range(threads.bit_length() - 1)])
            for place in places:
                assign(held[place], total)

    def _compute_pairs(self, number: int) -> bool:
        step = self.loop.steps[number]
        if step.dtype not in pairs.HALVES or self.vector % 2:
            return False
        guard = next(iter(step.args), None)
        pieces = self._pieces(step.attr, guard) if step.op == "load" and self._wants_words(number) else []
        if not (pieces or (formula := self._formula(step))):
            return False
        words = self._words[number] = registers(f"pairs{number}", (self.chunks, self.vector // 2), "uint32")
        if not pieces or guard is not None or not self.strip.is_whole:
            with repeated(self.chunks) as chunk, repeated(self.vector // 2) as pair:
                assign(words[chunk, pair], T.uint32(0) if pieces or not formula else formula(chunk, pair))
        if pieces:
            with self.strip.chunks() as (chunk, _), self._guarded(guard, chunk, 0):
                for lanes in pieces:
                    pointer = T.address_of(self._element(step.attr, chunk, lanes[0]))
                    self._load_words([words[chunk, lane // 2] for lane in lanes[::2]], pointer, step.attr)
        return True

    def _are_pairs(self, rounding: Step, source: int) -> bool:
        """Whether one instruction on pairs does both the source's arithmetic and the rounding."""
        op, _, args, _ = self.loop.steps[source]
        return op in pairs.ARITHMETIC and self._has_words(rounding.dtype, args)

    def _has_words(self, dtype: str, numbers: tuple[int, ...]) -> bool:
        return all(number in self._words and self.loop.steps[number].dtype == dtype for number in numbers)

    def _wants_words(self, load: int) -> bool:
        """If not, `load_floats` serves, with less code to compile."""
        loop = self.loop
        is_copied = any(store.value == load for store in loop.stores)
        is_paired = any(user.op in (*pairs.ARITHMETIC, "neg", "where") for user in loop.users[load])
        return is_copied or is_paired or loop.buffers[loop.steps[load].attr.buffer].is_written

    def _formula(self, step: Step) -> Callable[[Expr, Expr], Expr] | None:
        """The step's word at (chunk, pair)."""
        steps, words = self.loop.steps, self._words
        if step.op == "round_to":
            source = steps[step.args[0]]
            if self._are_pairs(step, step.args[0]):
                return lambda *at: pairs.apply(
                    source.op, step.dtype, *(words[arg][at] for arg in source.args)
                )
            return lambda chunk, pair: pairs.pack(
                step.dtype, *(self.value(step.args[0], chunk, 2 * pair + lane) for lane in range(2))
            )
        if step.op == "neg" and self._has_words(step.dtype, step.args):
            return lambda *at: words[step.args[0]][at] ^ T.uint32(pairs.SIGNS)
        is_choice = step.op == "where" and not self.vectors.varies[step.args[0]]
        if is_choice and self._has_words(step.dtype, step.args[1:]):
            return lambda *at: T.Select(
                self.value(step.args[0], at[0]), *(words[arg][at] for arg in step.args[1:])
            )
        return None

    def _step(self, step: Step, chunk: Expr, lane: Expr) -> Expr:
        if step.op == "const":
            return constant(json.loads(step.attr), computed_in(step.dtype))
        if step.op == "scalar":
            return self.frame.scalar(step.attr)
        if step.op == "index":
            return cast("int64", self._index(step.attr, chunk, lane))
        if step.op == "negative":
            return self._index(self.vectors.sign_of(step.attr), chunk, lane) < 0
        operands = [self.value(arg, chunk, lane) for arg in step.args]
        return self.arithmetic.apply(step, [self.loop.steps[arg].dtype for arg in step.args], operands)

    # Loads and stores: 16 bytes at a time where the lanes are neighbours, and otherwise one by one

    def _element(self, access: Access, chunk: Expr, lane: Expr) -> Expr:
        return self.frame.buffers[access.buffer][wide(self._index(access.element, chunk, lane))]

    def _guarded(self, guard: int | None, chunk: Expr, lane: Expr) -> Any:
        return nullcontext() if guard is None else when(self.value(guard, chunk, lane))

    def _pieces(self, access: Access, guard: int | None) -> list[range]:
        """The lanes of each wide access, or nothing if each lane needs its own."""
        buffer = self.loop.buffers[access.buffer]
        count = min(self.vector, CHUNK // itemsize(buffer.dtype))
        is_aligned = (
            buffer.is_aligned and self.vectors.split(access.element).where(LANE, Index()).divisor % count == 0
        )
        is_whole = count > 1 and is_aligned and self.vectors.stride(access.element, guard) == 1
        return [range(start, start + count) for start in range(0, self.vector, count)] if is_whole else []

    def _load(self, held: Any, step: Step) -> None:
        access, guard, dtype = step.attr, next(iter(step.args), None), step.dtype
        if guard is not None or not self.strip.is_whole:  # lanes with no element still do the arithmetic
            with self.each() as place:
                assign(held[place], constant(0, computed_in(dtype)))
        pieces = self._pieces(access, guard)
        with self.strip.chunks() as (chunk, _):
            if not pieces:
                is_same = self.vectors.stride(access.element, guard) == 0
                with repeated(self.vector) as lane, self._guarded(guard, chunk, 0 if is_same else lane):
                    element = self._element(access, chunk, 0 if is_same else lane)
                    assign(held[chunk, lane], self.arithmetic.in_registers(dtype, element))
                return
            with self._guarded(guard, chunk, 0):
                for lanes in pieces:
                    pointer = T.address_of(self._element(access, chunk, lanes[0]))
                    self._load_piece([held[chunk, lane] for lane in lanes], pointer, step)

    def _is_read_once(self, access: Access) -> bool:
        """Then it bypasses L1, which keeps what is read often."""
        loads = sum(load.buffer == access.buffer for load in self.loop.loads)
        return self.bypasses_l1 and loads == 1 and bool(access.element.stride(ROW))

    def _load_words(self, words: list[Expr], pointer: Expr, access: Access) -> None:
        is_read_only = not self.loop.buffers[access.buffer].is_written
        hint = "no_allocate" if is_read_only and self._is_read_once(access) else "evict_normal"
        do(load_vector(words, pointing_to(str(words[0].ty.dtype), pointer), hint, readonly=is_read_only))

    def _load_piece(self, targets: list[Expr], pointer: Expr, step: Step) -> None:
        dtype, (word, each) = step.dtype, _words(step.dtype)
        if dtype in _FLOAT_ACCESSES and not self.loop.buffers[step.attr.buffer].is_written:
            do(load_floats(targets, pointer, "once" if self._is_read_once(step.attr) else "often"))
            return
        words = registers("words", (len(targets) // each,), word)
        self._load_words([words[i] for i in range(len(targets) // each)], pointer, step.attr)
        for lane, target in enumerate(targets):
            bits = words[lane // each] >> tirx.const(8, word) if lane % each else words[lane // each]
            assign(target, self.arithmetic.from_bits(dtype, cast(word_of(dtype), bits)))

    def unrounded(self, store: Store) -> int:
        """The step to store, since a store rounds anyway."""
        step = self.loop.steps[store.value]
        is_repeated = step.op == "round_to" and step.dtype == self.loop.buffers[store.access.buffer].dtype
        return step.args[0] if is_repeated else store.value

    def store(self, store: Store) -> None:
        access, guard, dtype = store.access, store.guard, self.loop.buffers[store.access.buffer].dtype
        source, pieces = self.unrounded(store), [] if store.adds else self._pieces(access, guard)
        is_paired = store.value in self._words and self.loop.steps[store.value].dtype == dtype
        with self.strip.chunks() as (chunk, _):
            if not pieces:
                with repeated(self.vector) as lane, self._guarded(guard, chunk, lane):
                    element, value = self._element(access, chunk, lane), self.value(source, chunk, lane)
                    if store.adds:
                        _add_atomically(T.address_of(element), value, dtype)
                    else:
                        assign(element, self.arithmetic.in_memory(dtype, value))
                return
            with self._guarded(guard, chunk, 0):
                for lanes in pieces:
                    pointer = T.address_of(self._element(access, chunk, lanes[0]))
                    if is_paired:
                        words = [self._words[store.value][chunk, lane // 2] for lane in lanes[::2]]
                        do(store_vector(pointing_to("uint32", pointer), words))
                    else:
                        self._store_piece([self.value(source, chunk, lane) for lane in lanes], pointer, dtype)

    def words(self, store: Store, chunk: Expr) -> list[Expr]:
        """What a store of halves or of float32 would write for one vector."""
        dtype, source = self.loop.buffers[store.access.buffer].dtype, self.unrounded(store)
        if store.value in self._words and self.loop.steps[store.value].dtype == dtype:
            return [self._words[store.value][chunk, pair] for pair in range(self.vector // 2)]
        values = [self.value(source, chunk, lane) for lane in range(self.vector)]
        if dtype not in pairs.HALVES:
            return [T.reinterpret("uint32", value) for value in values]
        return [pairs.pack(dtype, *values[lane : lane + 2]) for lane in range(0, self.vector, 2)]

    def _store_piece(self, values: list[Expr], pointer: Expr, dtype: str) -> None:
        if dtype in _FLOAT_ACCESSES:
            do(store_floats(pointer, values))
            return
        word, each = _words(dtype)
        bits = [cast(word, self.arithmetic.to_bits(dtype, value)) for value in values]
        if each == 2:
            bits = [
                cast(word, low | high << tirx.const(8, word))
                for low, high in zip(bits[::2], bits[1::2], strict=True)
            ]
        do(store_vector(pointing_to(word, pointer), bits))


def _add_atomically(pointer: Expr, value: Expr, dtype: str) -> None:
    word = "uint64" if dtype == "int64" else dtype  # CUDA has no signed one
    do(T.call_extern(word, "atomicAdd", pointing_to(word, pointer), cast(word, value)))


def _words(dtype: str) -> tuple[str, int]:
    """What a wide access moves, and how many elements that holds. PTX has no registers of 8 bits."""
    return ("uint16", 2) if itemsize(dtype) == 1 else (word_of(dtype), 1)
