"""Tensor copies through a tensor map, and maps built on the device (PTX ISA 5.5 and 9.7.9.25.5)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.isa import bulk, transfers
from tirx_cuda.emulator.isa.atomic import OPERATIONS, Reduction
from tirx_cuda.emulator.isa.bulk import ON_MBARRIER, REDUCTIONS
from tirx_cuda.emulator.isa.convergence import converged
from tirx_cuda.emulator.isa.descriptors import swizzled
from tirx_cuda.emulator.isa.memory import SCOPES
from tirx_cuda.emulator.isa.op import Op, nothing
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.isa.transfers import CHUNK
from tirx_cuda.emulator.machine import global_memory, spaces
from tirx_cuda.emulator.machine.batch import UNWRITTEN, Batch, Fork, Run
from tirx_cuda.emulator.machine.clocks import Clocks
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.machine.races import Strength
from tirx_cuda.emulator.numerics import packing
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.numerics.formats import F32, TF32
from tirx_cuda.emulator.ptx.syntax import Address, Operand
from tirx_cuda.emulator.tensor_map import (
    DESCRIPTOR_BYTES,
    ELEMENT_CODES,
    FIELDS,
    FLIPPING,
    PADDED,
    SWIZZLE_BYTES,
    SWIZZLES,
    USED_BYTES,
    Tiling,
)

_RANKS = "1d|2d|3d|4d|5d"
_DESCRIPTOR_ALIGNMENT = 64
_TILE_ALIGNMENT = 128
_NAN_FILL = 0x7FF7  # repeated, this is a NaN in every floating-point type of 16 bits or more


@dataclass(frozen=True)
class _Box:
    """One thread's box, in each row of the batch."""

    tiling: Tiling
    cells: transfers.Cells
    chunks: Array  # where it lies in shared memory
    starts_inside: bool


def _shared_chunks(batch: Batch, lane: int, tiling: Tiling, start: int, boxes: int) -> Array:
    counts = (
        -(-extent // step) for extent, step in zip(tiling.box[1:], tiling.element_strides[1:], strict=True)
    )
    plain = transfers.span(batch, lane, start, boxes * tiling.row_bytes * math.prod(counts), _TILE_ALIGNMENT)
    return swizzled(plain, *SWIZZLES[tiling.swizzle])


@lru_cache(maxsize=256)
def _box_coordinates(tiling: Tiling, size: int) -> list[Array]:
    """For each dimension, each cell's distance from the box's corner: in bytes for the first."""
    extents, steps = (tiling.box[0] * tiling.bits // 8, *tiling.box[1:]), (size, *tiling.element_strides[1:])
    axes = [np.arange(0, extent, step) for extent, step in zip(extents, steps, strict=True)]
    return [axis.ravel() for axis in np.meshgrid(*axes[::-1], indexing="ij")[::-1]]


def _pad(bits: int, octets: Array) -> Array:
    """The ISA leaves the padding undefined."""
    groups = octets.reshape(len(octets), -1, packing.GROUP * bits // 8)
    padding = np.full((*groups.shape[:2], CHUNK - groups.shape[2]), UNWRITTEN, np.uint8)
    return np.concatenate([groups, padding], axis=2).reshape(len(octets), -1)


def _round_to_tf32(octets: Array, flushes: bool) -> Array:
    bits = F32.flush(octets.view(np.uint32)) if flushes else octets.view(np.uint32)
    return TF32.encode(F32.decode(bits)).view(np.uint8)


_WHEN_LOADED: dict[str, Callable[[Array], Array]] = {
    "b4x16_p64": partial(_pad, 4),
    "b6x16_p32": partial(_pad, 6),
    "tf32": partial(_round_to_tf32, flushes=False),
    "tf32.ftz": partial(_round_to_tf32, flushes=True),
}


class _TensorOperand:
    """`[map, {x, y, ...}]`; or for four rows, `[map, {x, y0, y1, y2, y3}]`."""

    def __init__(self, op: Op, operand: Operand, loads: bool) -> None:
        self.rank, self.loads = int(op.pick(_RANKS.split("|"))[0]), loads
        self.boxes = 4 if op.has("tile::gather4", "tile::scatter4") else 1
        if not isinstance(operand, Address) or len(operand.extras) != 1:
            raise op.invalid("expected a tensor map and its coordinates: [map, {x, y}]")
        self.descriptor = op.address(operand, "generic")
        self.coordinates = op.sources(operand.extras[0], "s32", self.rank + self.boxes - 1)

    def box(self, batch: Batch, lane: int, shared_address: int) -> _Box:
        tiling, bases = self._read_map(batch, lane)
        chunks = _shared_chunks(batch, lane, tiling, shared_address, self.boxes)
        x, *outer = (transfers.column(batch, read(batch), lane).astype(np.int64) for read in self.coordinates)
        multiple = 128 if tiling.element in PADDED else CHUNK * 8 // tiling.bits
        if (odd := x % multiple != 0).any():
            boundary = "a multiple of 128" if tiling.element in PADDED else "on a 16-byte boundary"
            problem = f"starts a box at element {x[odd][0]} of a row, which is not {boundary}"
            raise batch.fault(
                "misaligned", f"{batch.who(odd.argmax() * batch.geometry.lanes + lane)} {problem}"
            )
        # Whole chunks will do unless the tensor's rows end inside one.
        extents = (tiling.dims[0] * tiling.bits // 8, *tiling.dims[1:])
        size = CHUNK if extents[0] % CHUNK == 0 else max(tiling.bits // 8, 1)
        size = 4 if tiling.bits == 6 else size  # a chunk of those holds 12 bytes
        corner, distances = [x * tiling.bits // 8, *outer], _box_coordinates(tiling, size)
        if self.boxes > 1:
            corner[1:] = [np.hstack(np.broadcast_arrays(*outer)).repeat(len(distances[0]), axis=1)]
            distances = [np.tile(distance, self.boxes) for distance in distances]
        offsets, inside = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
        for start, distance, extent, stride in zip(
            corner, distances, extents, (1, *tiling.strides), strict=True
        ):
            position = start + distance
            offsets = offsets + position * stride
            inside = inside & (position >= 0) & (position < extent)
        addresses = bases + offsets.view(np.uint64)
        starts_inside = all(start.min() >= 0 for start in corner)
        converters = _WHEN_LOADED if self.loads else {"b6x16_p32": packing.squeeze_sixes}
        convert = converters.get(tiling.element, np.asarray)
        cells = transfers.Cells(addresses, np.broadcast_to(inside, addresses.shape), size, convert)
        return _Box(tiling, cells, chunks, starts_inside)

    def _objection(self, tiling: Tiling) -> str | None:
        if len(tiling.dims) != self.rank:
            return f"its rank is not the instruction's {self.rank}"
        if self.boxes > 1 and tiling.box[1] != 1:
            return "a copy of four rows needs a box of one row"
        if tiling.element == "b4x16_p64" and not self.loads:
            return "padded 4-bit elements can only be loaded"
        return None

    def _read_map(self, batch: Batch, lane: int) -> tuple[Tiling, Array]:
        """The tiling, on which the rows must agree, and each row's base address."""
        places = transfers.column(batch, self.descriptor(batch), lane).astype(np.uint64)
        memory = batch.launch.memory
        threads = np.arange(len(places)) * batch.geometry.lanes + lane
        global_memory.check_alignment(
            batch, places.ravel(), threads, _DESCRIPTOR_ALIGNMENT, "reads a tensor map's first"
        )
        words = (places + np.arange(0, DESCRIPTOR_BYTES, 8, dtype=np.uint64)).ravel()
        data = global_memory.read_tensor_map(batch, words, threads.repeat(DESCRIPTOR_BYTES // 8)).reshape(
            len(places), -1
        )
        data = data[:, : USED_BYTES // 8]
        if (data[:, 1:] != data[0, 1:]).any():
            raise Fork(data[:, 1:])
        tiling = Tiling.unpack(data[0].tobytes())
        problem = (
            "its bytes are not a tensor map"
            if tiling is None
            else tiling.objection(int(np.bitwise_or.reduce(data[:, 0]))) or self._objection(tiling)
        )
        if tiling is None or problem:
            place = memory.describe(int(places[0, 0]))
            raise batch.fault("trap", f"{batch.who(lane)} uses an invalid tensor map at {place}: {problem}")
        if tiling.interleave or tiling.swizzle == FLIPPING:
            raise batch.unsupported(
                "tensor maps that interleave, or that flip 8-byte halves, are not modelled"
            )
        if tiling.element.startswith("tf32") and (tiling.fill_nan or not self.loads):
            raise batch.unsupported("a tf32 tensor map is modelled only in loads that fill with zeros")
        if tiling.row_bytes < SWIZZLES[tiling.swizzle][0] and self.boxes * math.prod(tiling.box[1:]) > 1:
            raise batch.unsupported(
                "the ISA does not give the layout of a box whose rows are narrower than its swizzle"
            )
        return tiling, data[:, :1]


_LOAD = f"shared::cta|shared::cluster global {ON_MBARRIER} [multicast::cluster] [L2::cache_hint]"


@form(f"cp async bulk tensor {_RANKS} [tile] {_LOAD} [cta_group::1]", since="sm_90")
@form(f"cp async bulk tensor 2d tile::gather4 {_LOAD} [cta_group::1]", since="sm_100")
@form(
    f"cp async bulk tensor {_RANKS} [tile] {_LOAD} cta_group::2",
    f"cp async bulk tensor 2d tile::gather4 {_LOAD} cta_group::2",
    since="sm_100f or sm_110f",
)
def _load(op: Op) -> Run:
    target, source, barrier, *rest = op.take(3 + op.has("multicast::cluster") + op.has("L2::cache_hint"))
    tensor = _TensorOperand(op, source, loads=True)
    readers = [op.address(target, "shared"), op.address(barrier, "shared"), *bulk.multicast_mask(op, rest)]
    paired = op.has("cta_group::2")

    def run(batch: Batch, lanes: Mask) -> None:
        threads = transfers.per_thread(batch, lanes, readers)
        boxes = [tensor.box(batch, lane, start) for lane, start, *_ in threads]  # first, as these may fork
        for (lane, _, signal, *ranks), box in zip(threads, boxes, strict=True):
            fill = _NAN_FILL * box.tiling.fill_nan
            transfers.load(
                batch, lane, box.cells, box.chunks, signal, next(iter(ranks), None), "TMA load", fill, paired
            )

    return run


@form(
    f"cp async bulk tensor {_RANKS} global shared::cta [tile] bulk_group [L2::cache_hint]",
    f"cp reduce async bulk tensor {_RANKS} global shared::cta {REDUCTIONS} [tile] bulk_group "
    "[L2::cache_hint]",
    since="sm_90",
)
@form(
    "cp async bulk tensor 2d tile::scatter4 global shared::cta bulk_group [L2::cache_hint]",
    since="sm_100f or sm_110f",
)
def _store(op: Op) -> Run:
    target, source, *_ = op.take(2 + op.has("L2::cache_hint"))
    tensor = _TensorOperand(op, target, loads=False)
    readers = [op.address(source, "shared")]
    operation = op.pick(OPERATIONS)
    op.reads_async_proxy = True

    def run(batch: Batch, lanes: Mask) -> None:
        threads = transfers.per_thread(batch, lanes, readers)
        boxes = [tensor.box(batch, lane, start) for lane, start in threads]
        for (lane, _), box in zip(threads, boxes, strict=True):
            if not box.starts_inside:
                raise batch.fault(
                    "out-of-bounds", f"{batch.who(lane)} gives a TMA store a negative coordinate"
                )
            reduction = _reduction(batch, lane, operation, box.tiling.element) if operation else None
            batch.unit(transfers.Stores).start(
                batch, transfers.chunks(batch, lane, box.chunks), box.cells, reduction
            )

    return run


# The element types that each reduction takes.
_REDUCIBLE = {
    "add": ("u32", "s32", "u64", "f32", "f32.ftz", "f16", "bf16"),
    **dict.fromkeys(("min", "max"), ("u32", "s32", "u64", "s64", "f16", "bf16")),
    **dict.fromkeys(("inc", "dec"), ("u32",)),
    **dict.fromkeys(("and", "or", "xor"), ("u32", "s32", "u64", "s64")),
}


def _reduction(batch: Batch, lane: int, operation: str, element: str) -> Reduction:
    if element not in _REDUCIBLE[operation]:
        raise batch.fault(
            "trap", f"{batch.who(lane)} applies a TMA .{operation} to a tensor map of .{element}"
        )
    return Reduction(operation, element.removesuffix(".ftz"), flushes=element.endswith(".ftz"))


@form(f"cp async bulk prefetch tensor {_RANKS} L2 global [tile] [L2::cache_hint]", since="sm_90")
@form("cp async bulk prefetch tensor 2d L2 global tile::gather4 [L2::cache_hint]", since="sm_100f or sm_110f")
def _prefetch(op: Op) -> Run:
    return nothing


_CODES = {"elemtype": len(ELEMENT_CODES), "swizzle_mode": len(SWIZZLE_BYTES), "swizzle_atomicity": 4}


@form(f"tensormap replace tile {'|'.join(FIELDS)} [global|shared|shared::cta] b1024 b32|b64", since="sm_90")
def _replace(op: Op) -> Run:
    field = op.pick(FIELDS)
    offset, size, entries, least = FIELDS[field]
    place, *ordinal, value = op.take(3 if entries > 1 else 2)
    if field in _CODES and op.immediate(value) not in range(_CODES[field]):
        raise op.unsupported(f".{field} {op.immediate(value)} is not modelled")
    piece, space = np.dtype(f"u{size if size.bit_count() == 1 else 1}"), op.space
    offset += size * sum(op.immediate(number, range(entries)) for number in ordinal)
    address, read = op.address(place, space), op.source(value, op.type)

    def run(batch: Batch, lanes: Mask) -> None:
        stored = read(batch) - least  # 0 wraps around, which only a size of 4 bytes can hold
        if (
            size < stored.itemsize
            and (wrong := batch.simplify(lanes & (stored >> 8 * size != 0))) is not None
        ):
            problem = f"{batch.who_all(wrong)} give a tensor map a .{field} that is out of its range"
            raise batch.fault("trap", problem)
        for at in range(0, size, piece.itemsize):
            part = (stored >> 8 * at).astype(piece)
            spaces.store(batch, space, address(batch) + (offset + at), lanes, part, Strength.PLAIN)

    return run


@form(
    f"tensormap cp_fenceproxy global shared::cta tensormap::generic release {SCOPES} sync aligned",
    since="sm_90",
)
def _publish(op: Op) -> Run:
    """The warp copies the map together, a word each."""
    target, source, size = op.take(3)
    op.immediate(size, (DESCRIPTOR_BYTES,))
    destination, origin = op.address(target, "global"), op.address(source, "shared")

    def run(batch: Batch, lanes: Mask) -> None:
        index = batch.common_lanes(lanes)
        batch.unit(Clocks).synchronize_groups(index, index // WARP_SIZE)
        word = (batch.geometry.lane[None] % WARP_SIZE * 4).astype(np.uint32)
        values = spaces.load(batch, "shared", origin(batch) + word, lanes, 4, Strength.PLAIN)
        spaces.store(batch, "global", destination(batch) + word, lanes, values, Strength.PLAIN)
        batch.unit(Clocks).synchronize_groups(index, index // WARP_SIZE)

    return converged(run, "tensormap.cp_fenceproxy")
