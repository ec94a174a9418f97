"""Bulk copies and reductions, st.bulk, st.async and red.async (PTX ISA 9.7.9.25.4)."""

import numpy as np

from tirx_cuda.emulator.isa.atomic import OPERATIONS, Reduction
from tirx_cuda.emulator.isa.memory import vector_length
from tirx_cuda.emulator.isa.op import Op, dtype_of, nothing
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.isa.transfers import (
    CHUNK,
    Cells,
    Stores,
    chunks,
    column,
    deliver,
    load,
    per_thread,
    span,
)
from tirx_cuda.emulator.machine import shared_addresses, shared_memory
from tirx_cuda.emulator.machine.batch import Batch, Reader, Run
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.machine.sanitizer import Sanitizer
from tirx_cuda.emulator.numerics.arrays import Array, pack
from tirx_cuda.emulator.ptx.syntax import Operand, Register

ON_MBARRIER = "mbarrier::complete_tx::bytes"
REDUCTIONS = "and|or|xor|add|inc|dec|min|max"
_REDUCE_TO_GLOBAL = "cp reduce async bulk global shared::cta bulk_group [L2::cache_hint]"


def _contiguous(starts: Array, size: int) -> Cells:
    addresses = starts + np.arange(0, size, CHUNK, dtype=np.uint64)
    return Cells(addresses, np.ones(addresses.shape, bool), CHUNK)


def _reduction(op: Op) -> Reduction | None:
    return Reduction(op.pick(OPERATIONS), op.type, flushes=op.type == "f32") if op.types else None


def _copiers(batch: Batch, lanes: Mask, size: Reader, readers: list[Reader]) -> list[list[int]]:
    """For each thread that has anything to copy: its lane, its size, then the values of `readers`."""
    return [values for values in per_thread(batch, lanes, [size, *readers]) if values[1]]


def multicast_mask(op: Op, operands: list[Operand]) -> list[Reader]:
    return [op.source(operands[0], "b16", relaxed=True)] if op.has("multicast::cluster") else []


@form(
    f"cp async bulk shared::cta|shared::cluster global {ON_MBARRIER} [multicast::cluster] [L2::cache_hint]",
    since="sm_90",
)
def _load(op: Op) -> Run:
    target, source, size, barrier, *rest = op.take(
        4 + op.has("multicast::cluster") + op.has("L2::cache_hint")
    )
    origin, read_size = op.address(source, "global"), op.source(size, "u32")
    readers = [op.address(target, "shared"), op.address(barrier, "shared"), *multicast_mask(op, rest)]

    def run(batch: Batch, lanes: Mask) -> None:
        for lane, length, address, signal, *ranks in _copiers(batch, lanes, read_size, readers):
            places = span(batch, lane, address, length)
            cells = _contiguous(column(batch, origin(batch), lane), length)
            load(batch, lane, cells, places, signal, next(iter(ranks), None), "bulk copy")

    return run


@form(
    f"cp async bulk shared::cluster shared::cta {ON_MBARRIER}",
    f"cp reduce async bulk shared::cluster shared::cta {ON_MBARRIER} {REDUCTIONS} b32|b64|u32|u64|s32",
    since="sm_90",
)
def _between_blocks(op: Op) -> Run:
    target, source, size, barrier = op.take(4)
    readers = [op.address(place, "shared") for place in (target, source, barrier)]
    read_size = op.source(size, "u32")
    reduction, op.reads_async_proxy = _reduction(op), True

    def run(batch: Batch, lanes: Mask) -> None:
        for lane, length, to, origin, signal in _copiers(batch, lanes, read_size, readers):
            read, written = (chunks(batch, lane, span(batch, lane, at, length)) for at in (origin, to))
            access = (
                batch.unit(Sanitizer).read_async_proxy(batch, read, "bulk copy") if batch.checks else None
            )
            deliver(batch, written, read.gather(batch.shared), signal, "bulk copy", reduction, access)

    return run


@form(
    "cp async bulk global shared::cta bulk_group [L2::cache_hint]",
    f"{_REDUCE_TO_GLOBAL} {REDUCTIONS} b32|b64|u32|u64|s32|s64",
    f"{_REDUCE_TO_GLOBAL} add f32|f64",
    f"{_REDUCE_TO_GLOBAL} add|min|max [noftz] f16|bf16",
    since="sm_90",
)
def _store(op: Op) -> Run:
    target, source, size, *_ = op.take(3 + op.has("L2::cache_hint"))
    destination = op.address(target, "global")
    origin, read_size = op.address(source, "shared"), op.source(size, "u32")
    reduction, op.reads_async_proxy = _reduction(op), True

    def run(batch: Batch, lanes: Mask) -> None:
        for lane, length, address in _copiers(batch, lanes, read_size, [origin]):
            read = chunks(batch, lane, span(batch, lane, address, length))
            cells = _contiguous(column(batch, destination(batch), lane), length)
            batch.unit(Stores).start(batch, read, cells, reduction)

    return run


@form("cp async bulk commit_group", "cp async bulk wait_group [read]", since="sm_90")
def _commit_or_wait(op: Op) -> Run:
    commits, only_read = op.has("commit_group"), op.has("read")
    allowed = sum(op.immediate(count) for count in op.take(0 if commits else 1))

    def run(batch: Batch, lanes: Mask) -> None:
        here, stores = batch.common_mask(lanes), batch.unit(Stores)
        stores.committed += here & commits
        for lane in () if commits else stores.in_flight:
            if here[lane]:
                stores.land(batch, lane, stores.committed[lane] - allowed, only_read)

    return run


@form("cp async bulk prefetch L2 global [L2::cache_hint]", since="sm_90")
def _prefetch(op: Op) -> Run:
    return nothing


@form(
    f"st async [weak] [cluster] [shared::cluster] {ON_MBARRIER} [v2|v4] b32|b64|u32|u64|s32|s64|f32|f64",
    f"red async relaxed cluster [shared::cluster] {ON_MBARRIER} {REDUCTIONS} b32|u32|s32|u64",
    since="sm_90",
)
def _store_to_block(op: Op) -> Run:
    target, source, barrier = op.take(3)
    address, signal = op.shared_address(target), op.shared_address(barrier)
    reads = op.sources(source, op.type, vector_length(op))
    size = vector_length(op) * dtype_of(op.type).itemsize
    reduction, what = _reduction(op) if op.name == "red" else None, f"{op.name}.async"

    def run(batch: Batch, lanes: Mask) -> None:
        if batch.geometry.ranks == 1:
            problem = f"{batch.who_all(lanes)} run {what}, which needs a cluster of two or more blocks"
            raise batch.fault("trap", problem)
        index = batch.common_lanes(lanes)
        places = batch.common(address(batch), index)
        signals = batch.common(signal(batch), index)
        values = pack([read(batch) for read in reads])
        for each in np.unique(signals).tolist():
            footprint = shared_addresses.footprint_of(
                batch, index[signals == each], places[signals == each], size
            )
            deliver(batch, footprint, batch.at(values, footprint.lanes), each, what, reduction)

    return run


@form("st bulk [weak] [shared::cta]", since="sm_100")
def _zero(op: Op) -> Run:
    place, size, value = op.take(3)
    op.immediate(value, (0,))
    read_size = op.source(size, "u32" if isinstance(size, Register) and size.bits == 32 else "u64")
    address, word = op.shared_address(place), np.dtype(np.uint64)

    def run(batch: Batch, lanes: Mask) -> None:
        for lane, length, start in _copiers(batch, lanes, read_size, [address]):
            if length % word.itemsize:
                problem = f"{batch.who(lane)} zeroes {length} bytes, which is not a multiple of 8"
                raise batch.fault("misaligned", problem)
            first = np.array([start], np.uint64)
            shared_addresses.offsets_of(batch, np.array([lane]), first, length, word.itemsize)
            places = first + np.arange(0, length, word.itemsize, dtype=np.uint64)
            footprint = shared_addresses.footprint_of(
                batch, np.full(len(places), lane), places, word.itemsize
            )
            shared_memory.store(batch, footprint, np.zeros((1, len(places)), word))

    return run
