"""A loop's steps, loads and stores over one tile of a GPU thread."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from tvm import ir, tirx
from tvm.tirx.script import builder as T

from tirx_cuda.graph.elements import computed_in, itemsize
from tirx_cuda.intrinsics.memory import load_vector, store_floats, store_vector
from tirx_cuda.kernels.fused import pairs
from tirx_cuda.kernels.fused.arithmetic import cast, word_of
from tirx_cuda.kernels.fused.cuda import CudaArithmetic
from tirx_cuda.kernels.fused.frame import Frame
from tirx_cuda.kernels.parts.language import Expr, assign, constant, do, registers, unrolled, when, wide
from tirx_cuda.kernels.parts.matrices import CHUNK
from tirx_cuda.kernels.parts.tile import Layout, Tile
from tirx_cuda.plan.index import Index
from tirx_cuda.plan.loop import ROW, Access, Step, Store
from tirx_cuda.plan.vectors import LANE, VECTOR, Vectors

_FLOAT_ACCESSES = ("float32", "float16", "bfloat16")


def one_element(active: Expr = None) -> Tile:
    return Tile(Layout(1, 1, 1), 0, None, 0, 1, active)


class Scope:
    """Holds each step that it computes in registers of the tile's shape.

    The tile runs along the variable `along`, from `first` on; `fixed` gives the other variables. Steps
    that `outer` holds are not computed again.
    """

    bypasses_l1 = True

    def __init__(
        self,
        frame: Frame,
        arithmetic: CudaArithmetic,
        tile: Tile,
        fixed: Mapping[str, Expr],
        along: str = "",
        first: Expr = 0,
        outer: Scope | None = None,
    ) -> None:
        self.frame, self.loop, self.arithmetic, self.tile, self.fixed = (
            frame,
            frame.loop,
            arithmetic,
            tile,
            fixed,
        )
        self.outer, self.held = outer, dict[int, Any]()
        self._words: dict[int, Any] = {}  # halves in pairs too; NVRTC drops whichever form is not used
        self.chunks, self.vector = tile.layout.chunks, tile.layout.vector
        self.vectors = Vectors(self.loop, along, self.vector)
        self._first_vector = (first + tile.start) // self.vector + tile.thread

    def value(self, step: int, chunk: Expr = 0, lane: Expr = 0) -> Expr:
        if step in self.held:
            return self.held[step][chunk, lane]
        assert self.outer is not None
        return self.outer.value(step, *((chunk, lane) if self.outer.tile is self.tile else ()))

    def registers(self, step: int) -> Any:
        if step not in self.held:  # it is the same all along the tile
            held = self.allocate(step)
            with self.each() as place:
                assign(held[place], self.value(step, *place))
            return held
        return self.held[step]

    def allocate(self, step: int) -> Any:
        return registers(f"v{step}", (self.chunks, self.vector), computed_in(self.loop.steps[step].dtype))

    @contextmanager
    def each(self) -> Iterator[tuple[Expr, Expr]]:
        with _repeated(self.chunks) as chunk, _repeated(self.vector) as lane:
            yield chunk, lane

    def compute(self, numbers: list[int]) -> None:
        """In order, but first the loads that need nothing, so that they are in flight together."""
        steps = self.loop.steps
        for number in sorted(numbers, key=lambda n: steps[n].op != "load" or bool(steps[n].needs)):
            if number not in self.held:
                held = self.allocate(number)
                if self._compute_pairs(number):
                    with _repeated(self.chunks) as chunk, _repeated(self.vector // 2) as pair:
                        halves = pairs.unpack(steps[number].dtype, self._words[number][chunk, pair])
                        for lane, half in enumerate(halves):
                            assign(held[chunk, 2 * pair + lane], half)
                elif steps[number].op == "load":
                    self._load(held, steps[number])
                else:
                    with self.each() as place:
                        assign(held[place], self._step(steps[number], *place))
                self.held[number] = held

    def _compute_pairs(self, number: int) -> bool:
        step = self.loop.steps[number]
        if step.dtype not in pairs.HALVES or self.vector % 2:
            return False
        guard = next(iter(step.args), None)
        pieces = self._pieces(step.attr, guard) if step.op == "load" else []
        if not (pieces or (formula := self._formula(step))):
            return False
        words = self._words[number] = registers(f"pairs{number}", (self.chunks, self.vector // 2), "uint32")
        if not pieces or guard is not None or not self.tile.is_whole:
            with _repeated(self.chunks) as chunk, _repeated(self.vector // 2) as pair:
                assign(words[chunk, pair], T.uint32(0) if pieces or not formula else formula(chunk, pair))
        if pieces:
            with self.tile.chunks() as (chunk, _), self._guarded(guard, chunk, 0):
                pointer = T.address_of(self._element(step.attr, chunk, 0))
                self._load_words([words[chunk, pair] for pair in range(self.vector // 2)], pointer, step.attr)
        return True

    def _formula(self, step: Step) -> Callable[[Expr, Expr], Expr] | None:
        """The step's word at (chunk, pair)."""
        steps, words = self.loop.steps, self._words

        def are_pairs(numbers: tuple[int, ...]) -> bool:
            return all(number in words and steps[number].dtype == step.dtype for number in numbers)

        if step.op == "round_to":
            source = steps[step.args[0]]
            if source.op in pairs.ARITHMETIC and are_pairs(source.args):
                return lambda *at: pairs.apply(
                    source.op, step.dtype, *(words[arg][at] for arg in source.args)
                )
            return lambda chunk, pair: pairs.pack(
                step.dtype, *(self.value(step.args[0], chunk, 2 * pair + lane) for lane in range(2))
            )
        if step.op == "neg" and are_pairs(step.args):
            return lambda *at: words[step.args[0]][at] ^ T.uint32(pairs.SIGNS)
        if step.op == "where" and are_pairs(step.args[1:]) and not self.vectors.varies[step.args[0]]:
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

    def _index(self, index: Index, chunk: Expr, lane: Expr) -> Expr:
        own = {VECTOR: self._first_vector + chunk * self.tile.layout.threads, LANE: lane, **self.fixed}

        def variable(name: str) -> Expr:
            value = own[name] if name in own else self.value(int(name[1:]), chunk, lane)
            return T.int32(value) if isinstance(value, int) else value

        return self.frame.index(self.vectors.split(index), variable)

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
        if guard is not None or not self.tile.is_whole:  # lanes with no element still do the arithmetic
            with self.each() as place:
                assign(held[place], constant(0, computed_in(dtype)))
        pieces = self._pieces(access, guard)
        with self.tile.chunks() as (chunk, _):
            if not pieces:
                is_same = self.vectors.stride(access.element, guard) == 0
                with _repeated(self.vector) as lane, self._guarded(guard, chunk, 0 if is_same else lane):
                    element = self._element(access, chunk, 0 if is_same else lane)
                    assign(held[chunk, lane], cast(computed_in(dtype), element))
                return
            with self._guarded(guard, chunk, 0):
                for lanes in pieces:
                    pointer = T.address_of(self._element(access, chunk, lanes[0]))
                    self._load_piece([held[chunk, lane] for lane in lanes], pointer, step)

    def _load_words(self, words: list[Expr], pointer: Expr, access: Access) -> None:
        """What is read once bypasses L1, which then keeps what is read often."""
        loads = sum(step.op == "load" and step.attr.buffer == access.buffer for step in self.loop.steps)
        is_read_only = not self.loop.buffers[access.buffer].is_written
        hint = "no_allocate" if self.bypasses_l1 and loads == 1 and is_read_only and access.element.stride(ROW) else "evict_normal"
        do(load_vector(words, _pointing_to(str(words[0].ty.dtype), pointer), hint, readonly=is_read_only))

    def _load_piece(self, targets: list[Expr], pointer: Expr, step: Step) -> None:
        dtype, (word, each) = step.dtype, _words(step.dtype)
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
        with self.tile.chunks() as (chunk, _):
            if not pieces:
                with _repeated(self.vector) as lane, self._guarded(guard, chunk, lane):
                    element, value = self._element(access, chunk, lane), self.value(source, chunk, lane)
                    if store.adds:
                        word = "uint64" if dtype == "int64" else dtype  # CUDA has no signed one
                        do(
                            T.call_extern(
                                word,
                                "atomicAdd",
                                _pointing_to(word, T.address_of(element)),
                                cast(word, value),
                            )
                        )
                    else:
                        assign(element, self.arithmetic.in_memory(dtype, value))
                return
            with self._guarded(guard, chunk, 0):
                for lanes in pieces:
                    pointer = T.address_of(self._element(access, chunk, lanes[0]))
                    if is_paired:
                        words = [self._words[store.value][chunk, lane // 2] for lane in lanes[::2]]
                        do(store_vector(_pointing_to("uint32", pointer), words))
                    else:
                        self._store_piece([self.value(source, chunk, lane) for lane in lanes], pointer, dtype)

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
        do(store_vector(_pointing_to(word, pointer), bits))


def _repeated(count: int) -> Any:
    return unrolled(count) if count > 1 else nullcontext(0)


def _words(dtype: str) -> tuple[str, int]:
    """What a wide access moves, and how many elements that holds. PTX has no registers of 8 bits."""
    return ("uint16", 2) if itemsize(dtype) == 1 else (word_of(dtype), 1)


def _pointing_to(dtype: str, pointer: Expr) -> Expr:
    return T.reinterpret(ir.PointerType(ir.PrimType(dtype), "global"), pointer)
