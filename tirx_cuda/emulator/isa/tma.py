"""Tensor copies through a tensor map, and maps built on the device (PTX ISA 5.5 and 9.7.9.25.5)."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.isa import bulk, transfers
from tirx_cuda.emulator.isa.atomic import OPERATIONS, Reduction
from tirx_cuda.emulator.isa.bulk import ON_MBARRIER, REDUCTIONS
from tirx_cuda.emulator.isa.convergence import converged
from tirx_cuda.emulator.isa.memory import SCOPES
from tirx_cuda.emulator.isa.op import Op, nothing
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.isa.transfers import CHUNK
from tirx_cuda.emulator.machine import global_memory, shared_addresses, spaces
from tirx_cuda.emulator.machine.batch import Batch, Fork, Run
from tirx_cuda.emulator.machine.clocks import Clocks
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.machine.races import Strength
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.ptx.syntax import Address, Operand
from tirx_cuda.emulator.tensor_map import DESCRIPTOR_BYTES, ELEMENT_CODES, FIELDS, SWIZZLE_BYTES, Tiling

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


def _shared_chunks(batch: Batch, lane: int, tiling: Tiling, start: int) -> Array:
    counts = (
        -(-extent // step) for extent, step in zip(tiling.box[1:], tiling.element_strides[1:], strict=True)
    )
    length = tiling.box[0] * tiling.itemsize * math.prod(counts)
    plain = transfers.span(batch, lane, start, length, _TILE_ALIGNMENT)
    return shared_addresses.swizzled(plain, SWIZZLE_BYTES[tiling.swizzle] or CHUNK)


@lru_cache(maxsize=256)
def _box_coordinates(tiling: Tiling, size: int) -> list[Array]:
    """For each dimension, each cell's distance from the box's corner."""
    steps = (size // tiling.itemsize, *tiling.element_strides[1:])
    axes = [np.arange(0, extent, step) for extent, step in zip(tiling.box, steps, strict=True)]
    return [axis.ravel() for axis in np.meshgrid(*axes[::-1], indexing="ij")[::-1]]


class _TensorOperand:
    """`[map, {x, y, ...}]`."""

    def __init__(self, op: Op, operand: Operand) -> None:
        self.rank = int(op.pick(_RANKS.split("|"))[0])
        if not isinstance(operand, Address) or len(operand.extras) != 1:
            raise op.invalid("expected a tensor map and its coordinates: [map, {x, y}]")
        self.descriptor = op.address(operand, "generic")
        self.coordinates = op.sources(operand.extras[0], "s32", self.rank)

    def box(self, batch: Batch, lane: int, shared_address: int) -> _Box:
        tiling, bases = self._read_map(batch, lane)
        chunks = _shared_chunks(batch, lane, tiling, shared_address)
        corner = [transfers.column(batch, read(batch), lane).astype(np.int64) for read in self.coordinates]
        if (odd := corner[0] * tiling.itemsize % CHUNK != 0).any():
            problem = (
                f"starts a box at element {corner[0][odd][0]} of a row, which is not on a 16-byte boundary"
            )
            raise batch.fault(
                "misaligned", f"{batch.who(odd.argmax() * batch.geometry.lanes + lane)} {problem}"
            )
        # Whole chunks will do unless the tensor's rows end inside one.
        size = CHUNK if tiling.dims[0] * tiling.itemsize % CHUNK == 0 else tiling.itemsize
        offsets, inside = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
        strides = (tiling.itemsize, *tiling.strides)
        for start, distance, extent, stride in zip(
            corner, _box_coordinates(tiling, size), tiling.dims, strides, strict=True
        ):
            position = start + distance
            offsets = offsets + position * stride
            inside = inside & (position >= 0) & (position < extent)
        addresses = bases + offsets.view(np.uint64)
        starts_inside = all(start.min() >= 0 for start in corner)
        cells = transfers.Cells(addresses, np.broadcast_to(inside, addresses.shape), size)
        return _Box(tiling, cells, chunks, starts_inside)

    def _read_map(self, batch: Batch, lane: int) -> tuple[Tiling, Array]:
        """The tiling, on which the rows must agree, and each row's base address."""
        places = transfers.column(batch, self.descriptor(batch), lane).astype(np.uint64)
        memory = batch.launch.memory
        threads = np.arange(len(places)) * batch.geometry.lanes + lane
        global_memory.check_alignment(
            batch, places.ravel(), threads, _DESCRIPTOR_ALIGNMENT, "reads a tensor map's first"
        )
        words = (places + np.arange(0, DESCRIPTOR_BYTES, 8, dtype=np.uint64)).ravel()
        data = global_memory.read(batch, words, threads.repeat(DESCRIPTOR_BYTES // 8), 8, repeats=0).reshape(
            len(places), -1
        )
        if (data[:, 1:] != data[0, 1:]).any():
            raise Fork(data[:, 1:])
        tiling = Tiling.unpack(data[0].tobytes())
        problem = (
            "its bytes are not a tensor map"
            if tiling is None
            else tiling.objection(int(np.bitwise_or.reduce(data[:, 0])))
        )
        if tiling is None or problem or len(tiling.dims) != self.rank:
            problem = problem or f"its rank is not the instruction's {self.rank}"
            place = memory.describe(int(places[0, 0]))
            raise batch.fault("trap", f"{batch.who(lane)} uses an invalid tensor map at {place}: {problem}")
        if tiling.interleave or tiling.element.startswith("tf32"):
            raise batch.unsupported(
                "tensor maps that are interleaved, or that convert to tf32, are not modelled"
            )
        if (
            tiling.swizzle
            and tiling.box[0] * tiling.itemsize < SWIZZLE_BYTES[tiling.swizzle]
            and math.prod(tiling.box[1:]) > 1
        ):
            raise batch.unsupported(
                "the ISA does not give the layout of a box whose rows are narrower than its swizzle"
            )
        return tiling, data[:, :1]


@form(
    f"cp async bulk tensor {_RANKS} shared::cta|shared::cluster global [tile] {ON_MBARRIER} "
    "[multicast::cluster] [cta_group::1] [L2::cache_hint]",
    since="sm_90",
)
def _load(op: Op) -> Run:
    target, source, barrier, *rest = op.take(3 + op.has("multicast::cluster") + op.has("L2::cache_hint"))
    tensor = _TensorOperand(op, source)
    readers = [op.address(target, "shared"), op.address(barrier, "shared"), *bulk.multicast_mask(op, rest)]

    def run(batch: Batch, lanes: Mask) -> None:
        threads = transfers.per_thread(batch, lanes, readers)
        boxes = [tensor.box(batch, lane, start) for lane, start, *_ in threads]  # first, as these may fork
        for (lane, _, signal, *ranks), box in zip(threads, boxes, strict=True):
            fill = _NAN_FILL * box.tiling.fill_nan
            transfers.load(
                batch, lane, box.cells, box.chunks, signal, next(iter(ranks), None), "TMA load", fill
            )

    return run


@form(
    f"cp async bulk tensor {_RANKS} global shared::cta [tile] bulk_group [L2::cache_hint]",
    f"cp reduce async bulk tensor {_RANKS} global shared::cta {REDUCTIONS} [tile] bulk_group "
    "[L2::cache_hint]",
    since="sm_90",
)
def _store(op: Op) -> Run:
    target, source, *_ = op.take(2 + op.has("L2::cache_hint"))
    tensor = _TensorOperand(op, target)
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
def _prefetch(op: Op) -> Run:
    return nothing


_CODES = {"elemtype": len(ELEMENT_CODES), "swizzle_mode": len(SWIZZLE_BYTES)}


@form(f"tensormap replace tile {'|'.join(FIELDS)} [global|shared|shared::cta] b1024 b32|b64", since="sm_90")
def _replace(op: Op) -> Run:
    field = op.pick(FIELDS)
    offset, code, entries = FIELDS[field]
    place, *ordinal, value = op.take(3 if entries > 1 else 2)
    if field in _CODES and op.immediate(value) not in range(_CODES[field]):
        raise op.unsupported(f".{field} {op.immediate(value)} is not modelled: only Hopper's codes are")
    dtype, space = np.dtype(code), op.space
    offset += dtype.itemsize * sum(op.immediate(number, range(entries)) for number in ordinal)
    address, read = op.address(place, space), op.source(value, op.type)

    def run(batch: Batch, lanes: Mask) -> None:
        spaces.store(batch, space, address(batch) + offset, lanes, read(batch).astype(dtype), Strength.PLAIN)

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

    return converged(run, "tensormap.cp_fenceproxy")
