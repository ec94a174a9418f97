"""Computes a loop's steps over one tile of a GPU thread."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from tvm.tirx.script import builder as T

from tirx_cuda.graph.elements import computed_in, itemsize
from tirx_cuda.kernels.fused import pairs
from tirx_cuda.kernels.fused.accesses import Accesses
from tirx_cuda.kernels.fused.casts import cast
from tirx_cuda.kernels.fused.registers import repeated
from tirx_cuda.kernels.parts.language import Expr, assign, constant, keep, registers
from tirx_cuda.plan.loop import Step
from tirx_cuda.tvm_compat.nodes import dtype_of


class Scope(Accesses):
    def compute(self, numbers: list[int]) -> None:
        """In order, but first the loads that need nothing, so that they are in flight together."""
        steps = self.loop.steps
        for number in sorted(numbers, key=lambda n: steps[n].op != "load" or bool(steps[n].needs)):
            if number not in self.held:
                held = self.allocate(number)
                if self._compute_pairs(number):
                    with repeated(self.chunks) as chunk, repeated(self.vector // 2) as pair:
                        halves = pairs.unpack(steps[number].dtype, self._words[number][chunk, pair])
                        for lane, half in enumerate(halves):
                            assign(held[chunk, 2 * pair + lane], half)
                elif steps[number].op == "load":
                    self._load(held, steps[number])
                elif steps[number].op == "register":
                    self._take_register(held, steps[number].args[0], *steps[number].attr)
                else:
                    with self.each() as place:
                        assign(held[place], self._step(steps[number], *place))
                self.held[number] = held

    def _take_register(self, held: Any, source: int, length: int, place: int) -> None:
        """Each element takes the one at `place` in its array, which only a GEMM spreads over threads."""
        vector, threads = self.vector, self.tile.layout.threads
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
            with repeated(self.chunks) as chunk, repeated(self.vector // 2) as pair:
                assign(words[chunk, pair], T.uint32(0) if pieces or not formula else formula(chunk, pair))
        if pieces:
            with self.tile.chunks() as (chunk, _), self._guarded(guard, chunk, 0):
                for lanes in pieces:
                    pointer = T.address_of(self._element(step.attr, chunk, lanes[0]))
                    self._load_words([words[chunk, lane // 2] for lane in lanes[::2]], pointer, step.attr)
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
