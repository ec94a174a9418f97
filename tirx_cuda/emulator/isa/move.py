"""Moves between registers, and conversions of addresses (PTX ISA 9.7.9)."""

import numpy as np

from tirx_cuda.emulator.isa.op import SCALARS, Op, dtype_of
from tirx_cuda.emulator.isa.special import cluster_rank
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.buffers import WINDOWS, in_window
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.machine.shared_addresses import OFFSET_MASK, RANK_SHIFT
from tirx_cuda.emulator.numerics.arrays import Array, pack, unpack
from tirx_cuda.emulator.ptx.syntax import TYPE_BITS, Group

_WINDOWED = "global|shared|shared::cta|shared::cluster|local|const|param|param::entry"


@form(f"mov pred|{SCALARS}|b128")
def _move(op: Op) -> Run:
    destination, source = op.take(2)
    vector = next((operand for operand in op.operands if isinstance(operand, Group)), None)
    if vector is None or len(vector.items) == 1:
        return op.compute(lambda a: a, op.type, op.type)
    count = len(vector.items)
    if count not in (2, 4) or (part := f"b{TYPE_BITS[op.type] // count}") not in TYPE_BITS:
        raise op.invalid(f"a .{op.type} cannot be made of {count} parts")
    op.computes = True
    if vector is source:
        write, reads = op.target(destination, op.type), op.sources(source, part, count)
        return lambda batch, lanes: write(batch, lanes, pack([read(batch) for read in reads]))
    writes = op.destinations(destination, part, count)
    read = op.source(source, op.type)
    dtype = dtype_of(part)

    def run(batch: Batch, lanes: Mask) -> None:
        for write, value in zip(writes, unpack(read(batch), dtype), strict=True):
            write(batch, lanes, value)

    return run


@form(f"mov v2|v4 {SCALARS}")
def _move_vector(op: Op) -> Run:
    (destination, source), count = op.take(2), int(op.pick(("v2", "v4"))[1])
    writes = op.destinations(destination, op.type, count)
    reads = op.sources(source, op.type, count)
    op.computes = True

    def run(batch: Batch, lanes: Mask) -> None:
        for write, value in zip(writes, [read(batch) for read in reads], strict=True):
            write(batch, lanes, value)

    return run


@form(f"cvta [to] {_WINDOWED} u64")
def _convert_address(op: Op) -> Run:
    base = np.uint64(WINDOWS.get(op.space, 0))
    if not base:
        return op.compute(lambda a: a, "u64", "u64")
    return op.compute((lambda a: a - base) if op.has("to") else (lambda a: a + base), "u64", "u64")


@form(f"isspacep {_WINDOWED}")
def _is_in_space(op: Op) -> Run:
    destination, source = op.take(2)
    write, read, space = op.target(destination, "pred"), op.source(source, "u64"), op.space
    own_block = space == "shared" and not op.has("shared::cluster")

    def run(batch: Batch, lanes: Mask) -> None:
        address = read(batch)
        if space == "global":  # which holds the window of the parameters
            inside = ~(
                in_window(address, "shared") | in_window(address, "local") | in_window(address, "const")
            )
        else:
            inside = in_window(address, space)
        write(batch, lanes, inside & (_rank(address) == cluster_rank(batch)) if own_block else inside)

    return run


def _rank(address: Array) -> Array:
    return address.astype(np.uint32) >> RANK_SHIFT


@form("mapa [shared::cluster] u32|u64", since="sm_90")
def _map_to_block(op: Op) -> Run:
    keep = ~np.array(0xFFFFFFFF ^ OFFSET_MASK, dtype_of(op.type))
    return op.compute(lambda address, rank: address & keep | rank << RANK_SHIFT, op.type, op.type, "u32")


@form("getctarank [shared::cluster] u32|u64", since="sm_90")
def _block_of(op: Op) -> Run:
    return op.compute(_rank, "u32", op.type)
