"""Loads, stores and atomic updates in any state space. Values are cells, shaped like registers."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from tirx_cuda.emulator.machine import (
    flights,
    global_memory,
    local_memory,
    shared_addresses,
    shared_memory,
    undefined,
)
from tirx_cuda.emulator.machine.batch import Batch
from tirx_cuda.emulator.machine.buffers import WINDOWS, in_window
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.machine.races import Strength
from tirx_cuda.emulator.machine.sanitizer import Sanitizer
from tirx_cuda.emulator.machine.undefined import Doubt
from tirx_cuda.emulator.numerics.arrays import Array, split

# (state space, cells, index into them, the thread that accesses each) -> the values that were there
Update: TypeAlias = Callable[[str, Array, Array, Array], Array]


def load(batch: Batch, space: str, address: Array, lanes: Mask, size: int, strength: Strength) -> Array:
    """Loads for an instruction that needs every byte to be defined."""
    values, doubt = load_with_doubt(batch, space, address, lanes, size, strength)
    undefined.refuse(batch, lanes, doubt)
    return values


def load_with_doubt(
    batch: Batch, space: str, address: Array, lanes: Mask, size: int, strength: Strength
) -> tuple[Array, Doubt | None]:
    if space == "generic":
        parts = [
            (part[2], *load_with_doubt(batch, *part, size, strength))
            for part in _by_space(batch, address, lanes)
        ]
        values = _merged([(part, cells) for part, cells, _ in parts])
        if not (doubts := [(part, doubt) for part, _, doubt in parts if doubt]):
            return values, None
        flags = [(lanes, np.zeros_like(values)), *((part, doubt[0]) for part, doubt in doubts)]
        return values, (_merged(flags), doubts[0][1][1])
    if space == "shared":
        footprint = shared_addresses.locate(batch, address, lanes, size)
        values = spread(batch, shared_memory.load(batch, footprint, strength, strict=False), footprint.lanes)
        if (found := shared_memory.unwritten(batch, footprint)) is None:
            return values, None
        cells = (found[0] * np.uint8(0xFF)).reshape(1, -1).view(values.dtype)
        return values, (spread(batch, cells, footprint.lanes), found[1])
    if space == "local":
        threads = threads_of(batch, lanes, batch.rows)
        values, doubt = local_memory.load(batch, flatten(batch, address, threads, batch.rows), threads, size)
        doubt = doubt and (_unflatten(batch, doubt[0], threads, batch.rows), doubt[1])
        return _unflatten(batch, values, threads, batch.rows), doubt

    address = _generic(space, address)
    if address.size == 1 and space != "global":
        anyone = threads_of(batch, lanes, len(lanes))[:1]
        return global_memory.read(batch, address[0], anyone, size)[None], None
    rows = max(len(address), len(lanes))
    threads = threads_of(batch, lanes, rows)
    addresses = flatten(batch, address, threads, rows)
    flights.check(batch, addresses, threads, size, writes=False)
    values = global_memory.read(batch, addresses, threads, size, batch.rows // rows)
    return _unflatten(batch, values, threads, rows), None


def store(
    batch: Batch,
    space: str,
    address: Array,
    lanes: Mask,
    values: Array,
    strength: Strength,
    doubt: Doubt | None = None,
) -> None:
    """Shared and local memory keep the `doubt` about the values. Global memory refuses it."""
    if space == "generic":
        for part_space, part_address, part in _by_space(batch, address, lanes):
            store(batch, part_space, part_address, part, values, strength, doubt)
    elif space == "shared":
        footprint = shared_addresses.locate(batch, address, lanes, values.itemsize)
        shared_memory.store(batch, footprint, batch.at(values, footprint.lanes), strength)
        if doubt:
            octets = split(batch.at(doubt[0], footprint.lanes), np.uint8)
            batch.unit(Sanitizer).spoil(footprint, np.asarray(octets.any(axis=0)), doubt[1])
    else:
        threads = threads_of(batch, lanes, batch.rows)
        flat = flatten(batch, values, threads, batch.rows)
        if space == "local":
            doubt = doubt and (flatten(batch, doubt[0], threads, batch.rows), doubt[1])
            local_memory.store(batch, flatten(batch, address, threads, batch.rows), threads, flat, doubt)
        else:
            undefined.refuse(batch, lanes, doubt)
            addresses = flatten(batch, _generic(space, address), threads, batch.rows)
            flights.check(batch, addresses, threads, values.itemsize, writes=True)
            global_memory.write(batch, addresses, threads, flat)


def update(
    batch: Batch, space: str, address: Array, lanes: Mask, size: int, apply: Update, expected: Array | None
) -> Array:
    """An atomic read-modify-write; `apply` performs it, and a swap has `expected`. Returns the old values."""
    if space == "generic":
        return _merged(
            [
                (part[2], update(batch, *part, size, apply, expected))
                for part in _by_space(batch, address, lanes)
            ]
        )
    threads = threads_of(batch, lanes, batch.rows)
    if space == "local":
        raise batch.fault("out-of-bounds", f"{batch.who(threads[0])} applies an atomic to local memory")
    if space == "shared":
        footprint = shared_addresses.locate(batch, address, lanes, size)
        shared_memory.load(batch, footprint, Strength.ATOMIC)
        if batch.checks:
            batch.unit(Sanitizer).write(batch, footprint, None, Strength.ATOMIC)
        old = apply(space, *shared_memory.flat_cells(batch, footprint), threads)
    else:
        addresses = flatten(batch, _generic(space, address), threads, batch.rows)
        flights.check(batch, addresses, threads, size, writes=True, is_atomic=True)
        old = global_memory.update(
            batch,
            addresses,
            threads,
            size,
            lambda cells, index, at: apply(space, cells, index, threads[at]),
            None if expected is None else flatten(batch, expected, threads, batch.rows),
        )
    return _unflatten(batch, old, threads, batch.rows)


_first_integers = lru_cache(maxsize=8)(np.arange)


def threads_of(batch: Batch, lanes: Mask, rows: int) -> Array:
    """The numbers (`row * lanes + lane`) of the threads of `lanes` in the first `rows` rows."""
    if lanes is batch.everyone:
        return np.asarray(_first_integers(rows * lanes.size))
    return (lanes if len(lanes) == rows else lanes.repeat(rows, axis=0)).reshape(-1).nonzero()[0]


def flatten(batch: Batch, value: Array, threads: Array, rows: int) -> Array:
    """`value` for each of `threads`."""
    shape = (rows, batch.geometry.lanes)
    flat = (value if value.shape == shape else np.broadcast_to(value, shape)).reshape(-1)
    return flat if len(threads) == len(flat) else flat.take(threads)


def _unflatten(batch: Batch, values: Array, threads: Array, rows: int) -> Array:
    if len(values) < rows * batch.geometry.lanes:
        values, sparse = np.zeros(rows * batch.geometry.lanes, values.dtype), values
        values[threads] = sparse
    return values.reshape(rows, -1)


def columns(lanes: Array) -> Array | slice:
    """Ascending lane indices as a slice if they can be, which NumPy copies far faster."""
    return slice(lanes[0], lanes[-1] + 1) if lanes[-1] - lanes[0] + 1 == len(lanes) else lanes


def spread(batch: Batch, values: Array, lanes: Array) -> Array:
    """From one column for each of the lane indices `lanes` to one for every lane."""
    if len(lanes) == batch.geometry.lanes:
        return values
    full = np.zeros((len(values), batch.geometry.lanes, *values.shape[2:]), values.dtype)
    full[:, columns(lanes)] = values
    return full


def _generic(space: str, address: Array) -> Array:
    address = address.astype(np.uint64, copy=False)
    return address + WINDOWS[space] if space in WINDOWS else address


def _by_space(batch: Batch, address: Array, lanes: Mask) -> list[tuple[str, Array, Mask]]:
    """Splits generic addresses. Shared memory comes first, as only it can fork the batch."""
    parts = []
    rest: Mask | None = lanes
    for space in ("shared", "local"):
        inside = in_window(address, space)
        if rest is not None and (part := batch.simplify(rest & inside)) is not None:
            parts.append((space, address - WINDOWS[space], part))
            rest = batch.simplify(rest & ~inside)
    return parts if rest is None else [*parts, ("global", address, rest)]


def _merged(parts: list[tuple[Mask, Array]]) -> Array:
    (_, result), *others = parts
    for lanes, values in others:
        result = np.where(lanes, values, result)
    return result


def read_bytes(batch: Batch, address: int, thread: int, count: int) -> bytes:
    """Bytes at one generic address, as one thread sees them; left out of the profile and of race checks."""
    row, lane = divmod(thread, batch.geometry.lanes)
    addresses = np.arange(address, address + count, dtype=np.uint64)
    threads = np.full(count, thread)
    if in_window(address, "shared"):
        return bytes(
            batch.shared[row, shared_addresses.offsets_of(batch, np.full(count, lane), addresses, 1)]
        )
    if in_window(address, "local"):
        return local_memory.load(batch, addresses - WINDOWS["local"], threads, 1)[0].tobytes()
    return global_memory.read(batch, addresses, threads, 1, repeats=0).tobytes()


def is_global(address: int) -> bool:
    return not any(in_window(address, space) for space in WINDOWS)
