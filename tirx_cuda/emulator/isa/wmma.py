"""Warp-level matrix fragments (PTX ISA 9.7.14.4).

The ISA leaves open which thread holds which element. Here fragments are made of the tiles of `mma`.
"""

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.isa import matrix
from tirx_cuda.emulator.isa.convergence import converged, note_convergence
from tirx_cuda.emulator.isa.floating import RND
from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine import spaces
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.machine.races import Strength
from tirx_cuda.emulator.numerics.arrays import CELLS, Array, pack, unpack
from tirx_cuda.emulator.ptx.syntax import Number, Operand

_BITS = {**matrix.ELEMENT_BITS, "f32": 32, "s32": 32}
_HALF_REGISTERS = 8  # of any f16 multiplicand, which repeats its elements to fill them
_ALIGNMENT = 16


class _Fragment:
    """A warp's matrix `role` (a, b, c or d). B is held as N rows of K."""

    def __init__(self, op: Op, role: str, type_: str) -> None:
        m, n, k = matrix.shape_of(op)
        self.height, self.width = {"a": (m, k), "b": (n, k)}.get(role, (m, n))
        self.is_sum, self.bits = role in "cd", _BITS[type_]
        self.word_bits = max(self.bits, 32)
        self.count = self.height * self.width * self.bits // (WARP_SIZE * self.word_bits)
        self.registers = _HALF_REGISTERS if type_ == "f16" and not self.is_sum else self.count
        self.layout = f"b{self.word_bits}", self.registers

    def corner(self, register: int, thread: Array) -> tuple[Array, Array]:
        """The row and the column of the first element of a register, as `matrix` gathers them."""
        down, each = self.height // 8, self.word_bits // self.bits
        pair = 2 // each if self.is_sum else 1
        tile = register // pair
        return tile % down * 8 + thread // 4, (tile // down * 4 + thread % 4) * each * pair + register % pair


class _Storage:
    """Where a fragment lies in memory."""

    def __init__(self, op: Op, place: Operand, stride: list[Operand]) -> None:
        role = op.pick(("a", "b", "c", "d"))
        self.fragment = fragment = _Fragment(op, role, op.type)
        self.by_rows = op.has("row") != (role == "b")
        self.least = fragment.width if self.by_rows else fragment.height
        self.address = op.address(place, op.space)
        self.stride = op.source(stride[0] if stride else Number(self.least), "u32")
        self.size = (fragment.word_bits if self.by_rows else fragment.bits) // 8  # of one access
        self.alignment = min(fragment.count * fragment.word_bits // 8, _ALIGNMENT)

    def addresses(self, batch: Batch, lanes: Mask) -> list[list[Array]]:
        """Those of the parts of each register."""
        fragment, index = self.fragment, batch.common_lanes(lanes)
        start, stride = self.address(batch), self.stride(batch).astype(np.int64)
        for value, name, offsets in (
            (start, "address", start),
            (stride, "stride", stride * fragment.bits // 8),
        ):
            warps = batch.at(value, index).reshape(-1, WARP_SIZE)
            if (warps != warps[:, :1]).any():
                raise batch.fault(
                    "divergent-sync", f"{batch.who_all(lanes)} disagree on the {name} of a wmma"
                )
            if (odd := lanes & (offsets % self.alignment != 0)).any():
                problem = (
                    f"the {name} of the wmma of {batch.who_all(odd)} is no multiple of {self.alignment} bytes"
                )
                raise batch.fault("misaligned", problem)
        addresses = []
        for register in range(fragment.count):
            row, column = fragment.corner(register, batch.geometry.lane[None] % WARP_SIZE)
            parts = range(fragment.word_bits // 8 // self.size)
            elements = [
                row * stride + column if self.by_rows else (column + part) * stride + row for part in parts
            ]
            addresses.append([start + (each * fragment.bits // 8).astype(start.dtype) for each in elements])
        return addresses


_K16 = "m16n16k16|m8n32k16|m32n8k16"
_FROM = "sync aligned [global|shared|shared::cta]"
_SUMS = (f"{_K16} f16|f32|s32", "m8n8k32 s32")
_NEWER_SUMS = ("m16n16k8 f32", "m8n8k4 f64")


@form(
    f"wmma load a|b {_FROM} row|col {_K16} f16|s8|u8",
    *(f"wmma load {role} {_FROM} m8n8k32 s4|u4" for role in ("a row", "b col")),
    *(f"wmma load c {_FROM} row|col {sums}" for sums in _SUMS),
)
@form(
    *(f"wmma load a|b {_FROM} row|col {each}" for each in (f"{_K16} bf16", "m16n16k8 tf32", "m8n8k4 f64")),
    *(f"wmma load c {_FROM} row|col {sums}" for sums in _NEWER_SUMS),
    since="sm_80",
)
def _load(op: Op) -> Run:
    destination, place, *stride = op.take(2, 3)
    storage, space = _Storage(op, place, stride), op.space
    writes = op.destinations(destination, *storage.fragment.layout)

    def run(batch: Batch, lanes: Mask) -> None:
        values = [
            pack([spaces.load(batch, space, at, lanes, storage.size, Strength.PLAIN) for at in parts])
            for parts in storage.addresses(batch, lanes)
        ]
        note_convergence(batch, lanes)
        for position, write in enumerate(writes):
            write(batch, lanes, values[position % len(values)])

    return converged(run, "wmma.load")


@form(*(f"wmma store d {_FROM} row|col {sums}" for sums in _SUMS))
@form(*(f"wmma store d {_FROM} row|col {sums}" for sums in _NEWER_SUMS), since="sm_80")
def _store(op: Op) -> Run:
    place, source, *stride = op.take(2, 3)
    storage, space = _Storage(op, place, stride), op.space
    reads = op.sources(source, *storage.fragment.layout)

    def run(batch: Batch, lanes: Mask) -> None:
        for read, parts in zip(reads, storage.addresses(batch, lanes), strict=True):
            for at, value in zip(parts, unpack(read(batch), CELLS[storage.size]), strict=True):
                spaces.store(batch, space, at, lanes, value, Strength.PLAIN)

    return converged(run, "wmma.store")


_MMA = "wmma mma sync aligned row|col row|col"


@form(
    f"{_MMA} {_K16} f16|f32 f16|f32",
    *(f"{_MMA} {_K16} s32 {each} {each} s32 [satfinite]" for each in ("s8", "u8")),
    *(f"wmma mma sync aligned row col m8n8k32 s32 {each} {each} s32 [satfinite]" for each in ("s4", "u4")),
)
@form(
    f"{_MMA} {_K16} f32 bf16 bf16 f32",
    f"{_MMA} m16n16k8 f32 tf32 tf32 f32",
    f"{_MMA} m8n8k4 [{RND}] f64 f64 f64 f64",
    since="sm_80",
)
def _multiply(op: Op) -> Run:
    types = op.types if len(op.types) == 4 else [op.types[0], "f16", "f16", op.types[1]]
    d, a, b, c = (_Fragment(op, role, type_) for role, type_ in zip("dabc", types, strict=True))
    result, *operands = op.take(4)
    writes = op.destinations(result, *d.layout)
    reads = [op.sources(x, *each.layout)[: each.count] for x, each in zip(operands, (a, b, c), strict=True)]
    multiply = matrix.multiplier(op, types[:3])

    def run(batch: Batch, lanes: Mask) -> None:
        index = batch.common_lanes(lanes)
        left, right, before = ([read(batch) for read in each] for each in reads)
        after = multiply(
            batch,
            matrix.gather_operand(batch, left, index, a.height // 8, types[1]),
            matrix.gather_operand(batch, right, index, b.height // 8, types[2]),
            matrix.gather_accumulator(batch, before, index, c.height // 8, types[3]),
        )
        for write, value in zip(
            writes, matrix.scatter_accumulator(batch, after, index, types[0]), strict=True
        ):
            write(batch, lanes, value)

    return converged(run, "wmma.mma")
