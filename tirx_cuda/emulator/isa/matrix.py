"""Warp-level matrix instructions: mma, ldmatrix, stmatrix and movmatrix (PTX ISA 9.7.14.5).

Every fragment is made of 8 x 4 tiles of registers: lane `4 * g + t` holds word `t` of row `g`.
"""

import re
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.isa.convergence import converged, note_convergence
from tirx_cuda.emulator.isa.floating import ROUNDINGS
from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine import shared_addresses, shared_memory, spaces, undefined
from tirx_cuda.emulator.machine.batch import Batch, Reader, Run
from tirx_cuda.emulator.machine.footprint import Footprint
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.machine.sanitizer import Sanitizer
from tirx_cuda.emulator.numerics import packing, tensor_core
from tirx_cuda.emulator.numerics.arrays import CELLS, Array, split, unsigned
from tirx_cuda.emulator.numerics.formats import FORMATS, SCALES
from tirx_cuda.emulator.ptx.syntax import Operand

ELEMENT_BITS = {
    "f64": 64,
    "tf32": 32,
    "f16": 16,
    "bf16": 16,
    "e4m3": 8,
    "e5m2": 8,
    "e3m2": 8,  # these three have a byte each, except in .kind::mxf4 and .kind::mxf4nvf4
    "e2m3": 8,
    "e2m1": 8,
    "s8": 8,
    "u8": 8,
    "s4": 4,
    "u4": 4,
}
_ROW_BYTES = 16


def shape_of(op: Op) -> tuple[int, int, int]:
    m, n, k = next(
        found for word in op.modifiers if (found := re.fullmatch(r"m(\d+)n(\d+)k(\d+)", word))
    ).groups()
    return int(m), int(n), int(k)


def decode_elements(words: Array, type_: str) -> Array:
    """The values packed in `words`, whose last axis must be contiguous. Of e2m1x2, two share a byte."""
    if type_ == "e2m1x2":
        return FORMATS["e2m1"].decode(packing.expand(words.view(np.uint8), 4))
    if type_ == "e2m1":  # in the middle of its byte
        return FORMATS[type_].decode(words.view(np.uint8) >> 2)
    if type_ in FORMATS:
        return FORMATS[type_].decode(words.view(FORMATS[type_].storage))
    octets = words.view(np.int8 if type_[0] == "s" else np.uint8)
    if ELEMENT_BITS[type_] == 8:
        return octets
    return np.stack([octets << 4 >> 4, octets >> 4], axis=-1).reshape(*octets.shape[:-1], -1)


def _tiles(batch: Batch, registers: Sequence[Array], lanes: Array) -> list[Array]:
    """Each register as (rows or 1, warps, 8, 4)."""
    columns = spaces.columns(lanes)
    return [batch.across(unsigned(value))[:, columns].reshape(len(value), -1, 8, 4) for value in registers]


def gather_operand(batch: Batch, registers: Sequence[Array], lanes: Array, down: int, type_: str) -> Array:
    """A multiplicand, as (rows, warps, 8 * down, K). Its tiles run down first, then along K."""
    tiles = _tiles(batch, registers, lanes)
    rows, warps = max(map(len, tiles)), len(lanes) // WARP_SIZE
    words = np.empty((rows, warps, down, 8, len(tiles) // down, 4), tiles[0].dtype)
    for position, tile in enumerate(tiles):
        words[:, :, position % down, :, position // down] = tile
    return decode_elements(words.reshape(rows, warps, 8 * down, -1), type_)


def gather_accumulator(
    batch: Batch, registers: Sequence[Array], lanes: Array, down: int, type_: str
) -> Array:
    """As (rows, warps, 8 * down, N). A thread holds two neighbouring columns of each 8 x 8 block."""
    tiles, pair = _tiles(batch, registers, lanes), 1 if type_ == "f16" else 2
    stacked = np.empty((len(tiles), batch.rows, *tiles[0].shape[1:]), tiles[0].dtype)
    for position, tile in enumerate(tiles):
        stacked[position] = tile
    blocks = stacked.reshape(-1, down, pair, *stacked.shape[1:]).transpose(3, 4, 1, 5, 0, 6, 2)
    words = np.ascontiguousarray(blocks).reshape(batch.rows, len(lanes) // WARP_SIZE, 8 * down, -1)
    return words.view(np.int32) if type_ == "s32" else decode_elements(words, type_)


def scatter_accumulator(batch: Batch, matrix: Array, lanes: Array, type_: str) -> list[Array]:
    """The registers that `gather_accumulator` would make `matrix` from."""
    bits = matrix if type_ == "s32" else FORMATS[type_].encode(matrix)
    pair = 1 if type_ == "f16" else 2
    rows, warps, height, width = bits.shape
    words = np.ascontiguousarray(bits).view(CELLS[max(bits.itemsize, 4)])
    blocks = words.reshape(rows, warps, height // 8, 8, width // 8, 4, pair).transpose(4, 2, 6, 0, 1, 3, 5)
    registers = spaces.spread(batch, blocks.reshape(-1, len(lanes)), lanes)
    return list(registers.reshape(-1, rows, batch.geometry.lanes))


def by_warp(matrix: Array) -> Array:
    """From (rows, warpgroups, 64, N) to (rows, warps, 16, N)."""
    return matrix.reshape(len(matrix), -1, 16, matrix.shape[-1])


def multiplier(op: Op, types: Sequence[str] = ()) -> Callable[[Batch, Array, Array, Array], Array]:
    """(a, b, c) -> a @ b.T + c, in the arithmetic that the types of D, A and B and the options call for."""
    result, a_type, b_type = types or op.types[:3]
    saturate, rounding = op.has("satfinite"), op.pick(ROUNDINGS, "rn")
    adder = tensor_core.adder_for(op.arch.capability, a_type, result, op.name == "wgmma")

    def multiply(batch: Batch, a: Array, b: Array, c: Array) -> Array:
        if result == "s32":
            return tensor_core.integer(a, b, c, saturate)
        if result == "f64":
            return tensor_core.double(a, b, c, rounding)
        if not batch.launch.settings.exact:
            return tensor_core.fast(a, b, c)
        if adder is None:
            raise op.unsupported(
                f"exact mode has no recorded model of this instruction on {op.arch}; pass exact=False"
            )
        return tensor_core.exact(adder, a, b, c, FORMATS[a_type], FORMATS[b_type])

    return multiply


def accumulator_layout(type_: str, elements: int) -> tuple[str, int]:
    """The type and the number of the registers that hold a thread's `elements`."""
    return ("b32", elements // 2) if type_ == "f16" else ("b64" if type_ == "f64" else "b32", elements)


def _block_scaler(
    op: Op, data: Operand, selectors: Operand, down: int
) -> Callable[[Batch, Array, Array], Array]:
    """Scales a multiplicand of `8 * down` rows, whose scales `down` threads of each quad give (9.7.14.3)."""
    count = 4 if op.has("scale_vec::4X") else 1 if op.has("kind::mxf8f6f4") else 2
    read, selector_reads = op.source(data, "b32"), op.sources(selectors, "u16", 2)
    values, row = SCALES[op.pick(SCALES)], np.arange(8 * down)

    def scale(batch: Batch, lanes: Array, matrix: Array) -> Array:
        words, byte, thread = (
            batch.at(reader(batch), lanes).reshape(-1, len(lanes) // WARP_SIZE, WARP_SIZE)
            for reader in (read, *selector_reads)
        )
        if ((byte % count != 0) | (byte > 3)).any() or (thread >= 4 // down).any():
            raise batch.fault("trap", f"{batch.who(lanes[0])} selects a byte or a thread that holds no scale")
        givers = row % 8 * 4 + row // 8 + thread[..., :1] * down
        chosen = np.take_along_axis(words, givers, axis=2) >> 8 * byte[..., :1]
        scales = values[chosen[..., None] >> 8 * np.arange(count) & 255]
        return np.asarray(matrix * scales.repeat(matrix.shape[-1] // count, axis=-1))

    return scale


_MMA = "mma sync aligned"
_SUMS = ("f16", "f32")
_SMALL = "e4m3|e5m2|e3m2|e2m3|e2m1"
_FP4 = f"{_MMA} m16n8k64 row col block_scale"


@form(
    *(f"{_MMA} m16n8k8 row col {sums} f16 f16 {sums}" for sums in _SUMS),
    f"{_MMA} m8n8k16 row col [satfinite] s32 s8|u8 s8|u8 s32",
    f"{_MMA} m8n8k32 row col [satfinite] s32 s4|u4 s4|u4 s32",
)
@form(
    *(f"{_MMA} m16n8k16 row col {sums} f16 f16 {sums}" for sums in _SUMS),
    f"{_MMA} m16n8k8|m16n8k16 row col f32 bf16 bf16 f32",
    f"{_MMA} m16n8k4|m16n8k8 row col f32 tf32 tf32 f32",
    f"{_MMA} m16n8k16|m16n8k32 row col [satfinite] s32 s8|u8 s8|u8 s32",
    f"{_MMA} m16n8k32|m16n8k64 row col [satfinite] s32 s4|u4 s4|u4 s32",
    f"{_MMA} m8n8k4 row col [rn|rz|rm|rp] f64 f64 f64 f64",
    since="sm_80",
)
@form(
    *(f"{_MMA} m16n8k16|m16n8k32 row col {sums} e4m3|e5m2 e4m3|e5m2 {sums}" for sums in _SUMS), since="sm_89"
)
@form(f"{_MMA} m16n8k4|m16n8k8|m16n8k16 row col [rn|rz|rm|rp] f64 f64 f64 f64", since="sm_90")
@form(
    *(f"{_MMA} m16n8k32 row col kind::f8f6f4 {sums} {_SMALL} {_SMALL} {sums}" for sums in _SUMS),
    f"{_MMA} m16n8k32 row col block_scale kind::mxf8f6f4 [scale_vec::1X] f32 {_SMALL} {_SMALL} f32 ue8m0",
    f"{_FP4} kind::mxf4 [scale_vec::2X] f32 e2m1 e2m1 f32 ue8m0",
    f"{_FP4} kind::mxf4nvf4 scale_vec::2X f32 e2m1 e2m1 f32 ue8m0",
    f"{_FP4} kind::mxf4nvf4 scale_vec::4X f32 e2m1 e2m1 f32 ue4m3|ue8m0",
    since="sm_120f",
)
def _mma(op: Op) -> Run:
    (m, n, k), (d_type, a_type, b_type, c_type) = shape_of(op), op.types
    d, a, b, c, *scales = op.take(8 if op.has("block_scale") else 4)
    scalers = [_block_scaler(op, scales[at], scales[at + 1], down) for at, down in ((0, 2), (2, 1)) if scales]
    bits = ELEMENT_BITS[a_type]
    if op.has("kind::mxf4", "kind::mxf4nvf4"):
        bits, a_type, b_type = 4, "e2m1x2", "e2m1x2"
    word_bits = max(bits, 32)
    per_tile = WARP_SIZE * word_bits // bits
    read_a = op.sources(a, f"b{word_bits}", m * k // per_tile)
    read_b = op.sources(b, f"b{word_bits}", n * k // per_tile)
    read_c = op.sources(c, *accumulator_layout(c_type, m * n // WARP_SIZE))
    writes = op.destinations(d, *accumulator_layout(d_type, m * n // WARP_SIZE))
    multiply = multiplier(op)

    def run(batch: Batch, lanes: Mask) -> None:
        index = batch.common_lanes(lanes)
        left = gather_operand(batch, [read(batch) for read in read_a], index, m // 8, a_type)
        right = gather_operand(batch, [read(batch) for read in read_b], index, 1, b_type)
        if scalers:
            left, right = scalers[0](batch, index, left), scalers[1](batch, index, right)
        before = gather_accumulator(batch, [read(batch) for read in read_c], index, m // 8, c_type)
        result = multiply(batch, left, right, before)
        for write, value in zip(writes, scatter_accumulator(batch, result, index, d_type), strict=True):
            write(batch, lanes, value)

    def trace(batch: Batch, *masks: Mask) -> list[Mask]:
        """An undefined row of A spoils that row of D, and a column of B that column."""
        tiles = _tiles(batch, masks, batch.geometry.lane)
        by_row = [tile.any(axis=3, keepdims=True) for tile in tiles]
        down, across, first_c = m // 8, len(writes) * 8 // m, len(read_a) + len(read_b)
        columns: Any = reduce(np.logical_or, by_row[len(read_a) : first_c])
        columns = columns.reshape(*columns.shape[:2], 1, 4, across, -1).any(axis=5)
        spoiled = []
        for position in range(len(writes)):
            rows = reduce(np.logical_or, by_row[position // across : len(read_a) : down])
            own = tiles[first_c + position * len(read_c) // len(writes)] != 0
            mask = rows | columns[..., position % across] | own
            spoiled.append(mask.reshape(len(mask), -1))
        return spoiled

    return converged(op.tracing(run, (a, b, c), trace), "mma.sync")


def _transposed(tiles: Array) -> Array:
    """Each 8 x 8 matrix of 16-bit elements, given as 32 words along the last axis."""
    elements = np.ascontiguousarray(tiles).view(np.uint16).reshape(*tiles.shape[:-1], 8, 8)
    return np.ascontiguousarray(elements.swapaxes(-1, -2)).reshape(*tiles.shape[:-1], -1).view(np.uint32)


def _rows(batch: Batch, address: Reader, index: Array, count: int) -> Footprint:
    """Lanes 8i to 8i + 7 give the rows of matrix i. On sm_75 the other lanes' addresses must be valid too."""
    if count < 4 and batch.launch.kernel.arch.capability < 80:
        shared_addresses.footprint_of(batch, index, batch.common(address(batch), index), _ROW_BYTES)
    givers = index if count == 4 else index[index % WARP_SIZE < 8 * count]
    return shared_addresses.footprint_of(batch, givers, batch.common(address(batch), givers), _ROW_BYTES)


def _reordered_bytes(words: Array, shape: tuple[int, ...], order: tuple[int, ...]) -> Array:
    """Transposes each run of bytes of that shape."""
    octets = np.ascontiguousarray(words).view(np.uint8).reshape(-1, *shape)
    moved = np.ascontiguousarray(octets.transpose(0, *(axis + 1 for axis in order)))
    return moved.reshape(-1).view(np.uint32).reshape(words.shape)


_LDMATRIX, _STMATRIX = (f"{name} sync aligned [shared|shared::cta]" for name in ("ldmatrix", "stmatrix"))
_BYTE_MATRICES = "sm_100f or sm_110f or sm_120f"


@form(f"{_LDMATRIX} m8n8 x1|x2|x4 [trans] b16")
@form(
    f"{_LDMATRIX} m16n16 x1|x2 trans b8",
    f"{_LDMATRIX} m16n16 x1|x2 trans b8x16 b6x16_p32|b4x16_p64",
    f"{_LDMATRIX} m8n16 x1|x2|x4 b8x16 b6x16_p32|b4x16_p64",
    since=_BYTE_MATRICES,
)
def _load_matrix(op: Op) -> Run:
    destination, place = op.take(2)
    of_bytes = op.has("m16n16")
    count = int(op.pick(("x1", "x2", "x4"))[1]) << of_bytes
    transposes, padded = op.has("trans"), 4 if op.has("b4x16_p64") else 6 if op.has("b6x16_p32") else 0
    writes, address = op.destinations(destination, "b32", count), op.shared_address(place)

    def registers(batch: Batch, cells: Array, index: Array) -> list[Array]:
        cells = packing.expand_padded(cells.view(np.uint8), padded) if padded else cells
        tiles = cells.view(np.uint32).reshape(len(cells), -1, count, WARP_SIZE)
        if transposes:
            tiles = _reordered_bytes(tiles, (16, 16), (1, 0)) if of_bytes else _transposed(tiles)
        return [spaces.spread(batch, tiles[:, :, i].reshape(len(cells), -1), index) for i in range(count)]

    def run(batch: Batch, lanes: Mask) -> None:
        index = batch.common_lanes(lanes)
        footprint = _rows(batch, address, index, count)
        values = registers(batch, shared_memory.load(batch, footprint, strict=False), index)
        note_convergence(batch, lanes)
        for write, value in zip(writes, values, strict=True):
            write(batch, lanes, value)
        if found := shared_memory.unwritten(batch, footprint):
            masks = [
                flags != 0 for flags in registers(batch, found[0].reshape(1, -1) * np.uint8(0xFF), index)
            ]
            undefined.mark(batch, op.slots(destination), masks, lanes, found[1])

    return converged(run, "ldmatrix")


@form(f"{_STMATRIX} m8n8 x1|x2|x4 [trans] b16", since="sm_90")
@form(f"{_STMATRIX} m16n8 x1|x2|x4 trans b8", since=_BYTE_MATRICES)
def _store_matrix(op: Op) -> Run:
    place, source = op.take(2)
    count = int(op.pick(("x1", "x2", "x4"))[1])
    transposes, of_bytes = op.has("trans"), op.has("m16n8")
    reads, address = op.sources(source, "b32", count), op.shared_address(place)

    op.carries = op.slots(source)

    def rows(batch: Batch, registers: Sequence[Array], index: Array) -> Array:
        tiles = np.empty((batch.rows, len(index) // WARP_SIZE, count, WARP_SIZE), np.uint32)
        for position, tile in enumerate(_tiles(batch, registers, index)):
            tiles[:, :, position] = tile.reshape(len(tile), -1, WARP_SIZE)
        if transposes:
            # Byte 2h + i of thread 4g + t goes to column 8h + g of row 2t + i.
            tiles = _reordered_bytes(tiles, (8, 4, 2, 2), (1, 3, 2, 0)) if of_bytes else _transposed(tiles)
        return tiles.reshape(batch.rows, -1).view(CELLS[_ROW_BYTES])

    def run(batch: Batch, lanes: Mask) -> None:
        index = batch.common_lanes(lanes)
        footprint = _rows(batch, address, index, count)
        shared_memory.store(batch, footprint, rows(batch, [read(batch) for read in reads], index))
        if found := undefined.carried(batch, op.carries):
            flags = rows(batch, [mask * np.uint32(0x1010101) for mask in found[0]], index)
            batch.unit(Sanitizer).spoil(footprint, split(flags, np.uint8).max(axis=0) > 0, found[1])

    return converged(run, "stmatrix")


@form("movmatrix sync aligned m8n8 trans b16")
def _move_matrix(op: Op) -> Run:
    destination, source = op.take(2)
    write, read = op.target(destination, "b32"), op.source(source, "b32")

    def run(batch: Batch, lanes: Mask) -> None:
        value = batch.across(read(batch))
        write(batch, lanes, _transposed(value.reshape(len(value), -1, WARP_SIZE)).reshape(value.shape))

    return converged(run, "movmatrix")
