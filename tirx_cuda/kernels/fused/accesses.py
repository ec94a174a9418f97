"""A tile's loads and stores: 16 bytes at a time where its lanes are neighbours, and otherwise one by one."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.graph.elements import computed_in, itemsize
from tirx_cuda.intrinsics.memory import load_vector, store_floats, store_vector
from tirx_cuda.kernels.fused.casts import cast, word_of
from tirx_cuda.kernels.fused.registers import Registers, repeated
from tirx_cuda.kernels.parts.language import Expr, assign, constant, do, pointing_to, registers, when, wide
from tirx_cuda.plan.abilities import CHUNK
from tirx_cuda.plan.index import Index
from tirx_cuda.plan.loop import ROW, Access, Step, Store
from tirx_cuda.plan.vectors import LANE

_FLOAT_ACCESSES = ("float32", "float16", "bfloat16")


class Accesses(Registers):
    bypasses_l1 = True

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
                with repeated(self.vector) as lane, self._guarded(guard, chunk, 0 if is_same else lane):
                    element = self._element(access, chunk, 0 if is_same else lane)
                    assign(held[chunk, lane], self.arithmetic.in_registers(dtype, element))
                return
            with self._guarded(guard, chunk, 0):
                for lanes in pieces:
                    pointer = T.address_of(self._element(access, chunk, lanes[0]))
                    self._load_piece([held[chunk, lane] for lane in lanes], pointer, step)

    def _load_words(self, words: list[Expr], pointer: Expr, access: Access) -> None:
        """What is read once bypasses L1, which then keeps what is read often."""
        loads = sum(load.buffer == access.buffer for load in self.loop.loads)
        is_read_only = not self.loop.buffers[access.buffer].is_written
        hint = (
            "no_allocate"
            if self.bypasses_l1 and loads == 1 and is_read_only and access.element.stride(ROW)
            else "evict_normal"
        )
        do(load_vector(words, pointing_to(str(words[0].ty.dtype), pointer), hint, readonly=is_read_only))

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
