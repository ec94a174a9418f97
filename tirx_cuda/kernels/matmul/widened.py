"""Weights in fp8 or fp4, as a prologue that makes halves of them. Each value is exact."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tirx_cuda.codegen import pairs
from tirx_cuda.codegen.arithmetic import decode_e8m0
from tirx_cuda.codegen.prologue import Chunks, Computed
from tirx_cuda.graph.elements import E8M0
from tirx_cuda.intrinsics.memory import load_vector
from tirx_cuda.intrinsics.minifloats import unpack_fp4, unpack_fp8, widen_fp8
from tirx_cuda.tile.language import Expr, assign, divide, do, keep, pointing_to, registers, unrolled
from tirx_cuda.tile.operands import KINDS
from tirx_cuda.tile.panels import Corner
from tirx_cuda.tile.tensors import GlobalTensor

_IN_CHUNK, _FP4_RUN = 8, 32  # values


@dataclass(frozen=True)
class Widened:
    dtype: str
    source: str  # the type of fp8 values, or of fp4's scales
    depth: int  # of fp4's blocks, or 0

    def declare(self, name: str, shape: Sequence[Expr]) -> Computed:
        return _Weights(self, name, shape)

    def layout(self, matrices: Any) -> Sequence[int]:
        return ()


class _Weights(Computed):
    def __init__(self, spec: Widened, name: str, shape: Sequence[Expr]) -> None:
        super().__init__(shape)
        self._spec, self._codes = spec, GlobalTensor.parameter(name, "uint8", shape)
        self.run, self.loaded = (4, 6) if spec.depth else (2, 4)
        if spec.depth:
            self._scales = GlobalTensor.parameter(f"{name}_blocks", "uint8", shape, any_strides=True)

    def compute(self, count: int, place: Callable[[Expr], Corner]) -> Chunks:
        spec = self._spec
        codes, scales = registers("codes", (count, 4), "uint32"), registers("scales", (count, 2), "uint8")
        with unrolled(count) as run:
            batch, row, column = place(run)
            source = T.address_of(self._codes[batch, row, column >> int(spec.depth > 0)])
            do(load_vector([codes[run, n] for n in range(4)], pointing_to("uint32", source), readonly=True))
            for n in range(spec.depth and _FP4_RUN // spec.depth):
                assign(scales[run, n], self._scales[batch, row, divide(column, spec.depth)[0] + n])

        def of_fp8(run: Expr, chunk: int) -> list[Expr]:
            found = [
                widen_fp8(codes[run, 2 * chunk + n], KINDS[spec.source], KINDS[spec.dtype]) for n in range(2)
            ]
            return [pair[n] for pair in found for n in range(2)]

        def of_fp4(run: Expr, chunk: int) -> list[Expr]:
            bits, values = scales[run, chunk * _IN_CHUNK // spec.depth], unpack_fp4(codes[run, chunk])
            scale = keep(
                "scale", decode_e8m0(bits) if spec.source == E8M0 else unpack_fp8(T.Cast("uint32", bits))[0]
            )
            return [
                pairs.pack(spec.dtype, values[n] * scale, values[n + 1] * scale)
                for n in range(0, _IN_CHUNK, 2)
            ]

        return of_fp4 if spec.depth else of_fp8
