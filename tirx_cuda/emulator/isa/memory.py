"""Loads, stores and cache hints (PTX ISA 9.7.9)."""

import numpy as np

from tirx_cuda.emulator.isa.op import SINK, Op, dtype_of, nothing
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine import global_memory, spaces, undefined
from tirx_cuda.emulator.machine.batch import UNWRITTEN, Batch, Run
from tirx_cuda.emulator.machine.buffers import in_window
from tirx_cuda.emulator.machine.flags import Flags
from tirx_cuda.emulator.machine.kernel import Mask, Wait
from tirx_cuda.emulator.machine.races import Strength
from tirx_cuda.emulator.machine.semantics import is_guess
from tirx_cuda.emulator.numerics.arrays import CELLS, Array, pack, unpack
from tirx_cuda.emulator.ptx.syntax import Address, Label, Operand, Symbol

SHARED = "shared|shared::cta|shared::cluster"
SCOPES = "cta|cluster|gpu|sys"
PREFETCH_SIZES = "L2::64B|L2::128B|L2::256B"
_TYPES = "[v2|v4|v8] b8|b16|b32|b64|b128|u8|u16|u32|u64|s8|s16|s32|s64|f32|f64"
_EVICTION = (
    "[L1::evict_normal|L1::evict_unchanged|L1::evict_first|L1::evict_last|L1::no_allocate] "
    "[L2::evict_normal|L2::evict_first|L2::evict_last] [L2::cache_hint]"
)
_SPIN_LOOP_LENGTH = 12


def vector_length(op: Op) -> int:
    return int(op.pick(("v2", "v4", "v8"), "v1")[1])


def _access(op: Op, address: Operand) -> tuple[str, int]:
    """The state space and the size of a load or a store."""
    size = vector_length(op) * dtype_of(op.type).itemsize
    if size not in CELLS:
        raise op.invalid(f"one access cannot move {size} bytes")
    # The linker has put the parameters of calls in local memory.
    if op.space == "param" and isinstance(address, Address) and isinstance(address.base, Symbol):
        return address.base.space, size
    return op.space, size


def _spins(op: Op) -> bool:
    """Whether this load is in a short loop that stores nothing: a wait for a flag."""
    for instruction in op.program[op.index : op.index + _SPIN_LOOP_LENGTH]:
        name, operands = instruction.name, instruction.operands
        if name in ("st", "bar", "barrier"):
            return False
        if name == "bra" and operands and isinstance(operands[0], Label) and operands[0].index <= op.index:
            return True
    return False


def _strength(op: Op) -> Strength:
    if op.has("relaxed", "acquire", "release", "cv"):
        return Strength.ATOMIC
    if op.name == "ld" and ((op.has("volatile") and _spins(op)) or is_guess(op.dataflow, op.index)):
        return Strength.ATOMIC
    return Strength.VOLATILE if op.has("volatile") else Strength.PLAIN


def result_is_used(batch: Batch) -> bool:
    step = batch.launch.kernel.steps[batch.pc]
    return any(slot not in step.dead for slot in step.writes)


def observe(batch: Batch, space: str, address: Array, lanes: Mask, size: int) -> None:
    """Notes a read of what may be another thread's signal."""
    _poll(batch, space, address, lanes)
    if batch.checks:
        batch.unit(Flags).observe(batch, space, address, lanes, size)


def _poll(batch: Batch, space: str, address: Array, lanes: Mask) -> None:
    """Lets other threads run if this loops."""
    row, lane = np.argwhere(lanes)[0]
    first = int(batch.across(address)[row % len(address), lane])
    is_shared = space == "shared" or (space == "generic" and in_window(first, "shared"))

    def reason() -> str:
        return f"for a change at {'a shared address' if is_shared else batch.launch.memory.describe(first)}"

    batch.poll = (batch.pc, Wait(lanes, reason))
    if not is_shared:
        batch.acquired = batch.acquired | lanes.any(axis=1)


def signal(batch: Batch, space: str, address: Array, lanes: Mask, size: int) -> None:
    """Notes a write of what may be a signal to another thread."""
    if batch.checks:
        batch.unit(Flags).publish(batch, space, address, lanes, size)


@form(
    f"ld [weak|volatile] [global|{SHARED}|local|const|param|param::entry|param::func] [nc] [ca|cg|cs|lu|cv] "
    f"{_EVICTION} [{PREFETCH_SIZES}] {_TYPES}",
    f"ld [mmio] relaxed|acquire {SCOPES} [global|{SHARED}] {_EVICTION} [{PREFETCH_SIZES}] {_TYPES}",
    f"ldu [global] {_TYPES}",
)
def _load(op: Op) -> Run:
    destination, place, *_ = op.take(2 + op.has("L2::cache_hint"))
    (space, size), strength, dtype = _access(op, place), _strength(op), dtype_of(op.type)
    writes = op.destinations(destination, op.type, vector_length(op), relaxed=True)
    locate = op.address(place, space)

    results = op.slots(destination)
    polls = space in ("global", "generic") and not op.has("nc") and op.dataflow.is_polled(op.index)

    def run(batch: Batch, lanes: Mask) -> None:
        address = locate(batch)
        cells, doubt = spaces.load_with_doubt(batch, space, address, lanes, size, strength)
        for write, value in zip(writes, unpack(cells, dtype), strict=True):
            write(batch, lanes, value)
        if doubt:
            undefined.loaded(batch, results, lanes, doubt)
            if space == "shared" and not result_is_used(batch):  # there is nothing to follow
                undefined.refuse(batch, lanes, doubt)
        if strength is not Strength.PLAIN:
            observe(batch, space, address, lanes, size)
        elif polls:
            _poll(batch, space, address, lanes)

    return run


@form(
    f"st [weak|volatile] [global|{SHARED}|local|param|param::func] [wb|cg|cs|wt] {_EVICTION} {_TYPES}",
    f"st [mmio] relaxed|release {SCOPES} [global|{SHARED}] {_EVICTION} {_TYPES}",
)
def _store(op: Op) -> Run:
    place, source, *_ = op.take(2 + op.has("L2::cache_hint"))
    (space, size), strength = _access(op, place), _strength(op)
    if SINK in op.vector(source, vector_length(op)):
        raise op.unsupported("a store that skips elements of its vector is not modelled")
    reads = op.sources(source, op.type, vector_length(op), relaxed=True)
    locate = op.address(place, space)
    op.carries = op.slots(source)
    dtype = dtype_of(op.type)

    def run(batch: Batch, lanes: Mask) -> None:
        values, doubt = pack([read(batch) for read in reads]), undefined.stored(batch, op.carries, dtype)
        spaces.store(batch, space, locate(batch), lanes, values, strength, doubt)
        if strength is not Strength.PLAIN:
            signal(batch, space, locate(batch), lanes, size)

    return run


@form(
    "prefetch [global|local] L1|L2|L2::evict_last|L2::evict_normal",
    "prefetchu L1",
    "applypriority [global] L2::evict_normal",
)
@form("prefetch [const|param] tensormap", since="sm_90")
def _hint(op: Op) -> Run:
    return nothing


@form("discard [global] L2", since="sm_80")
def _discard(op: Op) -> Run:
    """A weak write of indeterminate values. Ours are NaNs, so that a later use shows."""
    place, size = op.take(2)
    locate, length = op.address(place, op.space), op.immediate(size, (128,))
    junk = np.full((1, 16), UNWRITTEN, np.uint8).view(CELLS[16])

    def run(batch: Batch, lanes: Mask) -> None:
        address, threads = locate(batch), spaces.threads_of(batch, lanes, batch.rows)
        starts = spaces.flatten(batch, address, threads, batch.rows)
        global_memory.check_alignment(batch, starts, threads, length, "discards")
        for offset in range(0, length, junk.itemsize):
            spaces.store(batch, "global", address + offset, lanes, junk, Strength.PLAIN)

    return run


@form(
    "createpolicy fractional|range [global] "
    "L2::evict_last|L2::evict_normal|L2::evict_first|L2::evict_unchanged "
    "[L2::evict_first|L2::evict_unchanged] b64",
    "createpolicy cvt L2 b64",
    since="sm_80",
)
def _create_policy(op: Op) -> Run:
    """A policy is opaque, and there is no cache for it to affect."""
    write = op.target(op.take(1, 2, 4)[0], "b64")
    return lambda batch, lanes: write(batch, lanes, np.zeros((1, 1), np.uint64))
