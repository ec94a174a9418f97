"""Warpgroup matrix multiplication (PTX ISA 9.7.15).

The operands are read when it is issued. For the sanitizers it stays in flight, holding its shared
operands and its registers, until a `wgmma.wait_group` covers it.
"""

from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.isa import matrix
from tirx_cuda.emulator.isa.accumulators import Accumulators
from tirx_cuda.emulator.isa.convergence import converged
from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.isa.transfers import CHUNK
from tirx_cuda.emulator.machine import shared_addresses
from tirx_cuda.emulator.machine.batch import Batch, Reader, Run, Unit
from tirx_cuda.emulator.machine.clocks import SEEN, Clocks
from tirx_cuda.emulator.machine.kernel import Mask, Step
from tirx_cuda.emulator.machine.races import Access, Races
from tirx_cuda.emulator.machine.sanitizer import Sanitizer
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.ptx.syntax import Group

WARPGROUP = 128
_WARPS = WARPGROUP // WARP_SIZE
_SWIZZLE_SPANS = (CHUNK, 128, 64, 32)


@lru_cache(maxsize=1024)
def _chunk_addresses(descriptor: int, extent: int, k_major: bool) -> Array:
    """Where the chunks of an `extent` x 32-byte operand are (ISA, "Canonical Layouts").

    K-major: shape (extent, 2). Else shape (extent / 8, 16): each chunk is 8 rows of one K column.
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) * CHUNK for shift in (0, 16, 32))
    span, base_offset = _SWIZZLE_SPANS[descriptor >> 62], descriptor >> 49 & 7
    if k_major:
        row, k = np.ogrid[:extent, :2]
        address = start + row // 8 * stride + row % 8 * span + k * (leading if span == CHUNK else CHUNK)
    else:
        chunk, k = np.ogrid[: extent // 8, :16]
        across, along_k = (stride, leading) if span == CHUNK else (leading, stride)
        atom, within = np.divmod(chunk * CHUNK, span)
        address = start + atom * across + within + k // 8 * along_k + k % 8 * span
    return shared_addresses.swizzled(address, span, base_offset)


@dataclass(frozen=True)
class _Hold:
    """A register that an unfinished wgmma uses."""

    pc: int
    group: int
    is_result: bool
    copied: bool = False  # compilers shuffle live accumulators with mov, which ptxas then removes


@dataclass
class _Warpgroup:
    fenced: bool = False
    committed: int = 0
    reads: list[tuple[int, Access]] = field(default_factory=list)  # each with its group
    holds: dict[int, _Hold] = field(default_factory=dict)  # by slot


class _TensorCores(Unit):
    def __init__(self, batch: Batch) -> None:
        self.warpgroups: dict[int, _Warpgroup] = {}  # by first lane

    def of(self, batch: Batch, lanes: Mask) -> list[tuple[int, _Warpgroup]]:
        return [
            (first, self.warpgroups.setdefault(first, _Warpgroup()))
            for first in batch.common_lanes(lanes)[::WARPGROUP].tolist()
        ]

    def inspect(self, batch: Batch, step: Step, lanes: Mask) -> None:
        opcode = step.instruction.opcode
        if opcode.startswith("wgmma"):
            return
        for first, warpgroup in self.warpgroups.items():
            holds = warpgroup.holds
            if holds.keys().isdisjoint(step.reads) and holds.keys().isdisjoint(step.writes):
                continue
            mine = lanes & ((batch.geometry.lane - first) // WARPGROUP == 0)
            if not mine.any():
                continue
            results = [slot for slot in step.reads if slot in holds and holds[slot].is_result]
            if results and opcode.startswith("mov"):
                holds[results[0]] = replace(holds[results[0]], copied=True)
                holds.update(dict.fromkeys(step.writes, holds[results[0]]))
                continue
            overwritten = [slot for slot in step.writes if slot in holds and not holds[slot].copied]
            if results or overwritten:
                _refuse(batch, mine, "read" if results else "overwrite", holds[(results or overwritten)[0]])
            for slot in step.writes:
                holds.pop(slot, None)


def _refuse(batch: Batch, lanes: Mask, verb: str, hold: _Hold) -> None:
    role = "an accumulator" if hold.is_result else "an A operand"
    problem = f"{batch.who_all(lanes)} {verb} {role} of a wgmma before a wgmma.wait_group has covered it"
    raise batch.fault("race", problem, also=[("The wgmma is", hold.pc)])


@dataclass(frozen=True)
class _SharedOperand:
    descriptor: Reader
    extent: int
    k_major: bool
    type: str

    def addresses(self, batch: Batch, index: Array) -> list[Array]:
        """The shared addresses of the operand, for each warpgroup."""
        descriptors = batch.common(self.descriptor(batch), index).reshape(-1, WARPGROUP)
        if (odd := descriptors != descriptors[:, :1]).any():
            who = batch.who(index[odd.argmax()])
            raise batch.fault("divergent-sync", f"{who} and its warpgroup give different matrix descriptors")
        ranks = batch.geometry.rank[index[::WARPGROUP]] << shared_addresses.RANK_SHIFT
        return [
            _chunk_addresses(descriptor, self.extent, self.k_major) + rank
            for descriptor, rank in zip(descriptors[:, 0].tolist(), ranks, strict=True)
        ]

    def fetch(self, batch: Batch, index: Array, addresses: list[Array]) -> Array:
        """As (rows, warpgroups or 1, extent, K)."""
        if all(np.array_equal(addresses[0], other) for other in addresses[1:]):
            addresses = addresses[:1]
        chunks = np.array(addresses) if self.k_major else np.swapaxes(addresses, 1, 2)
        lanes = index[::WARPGROUP][: len(chunks)].repeat(chunks[0].size)
        cells = shared_addresses.footprint_of(batch, lanes, chunks.ravel(), CHUNK).gather(batch.shared)
        values = matrix.decode_elements(cells.reshape(batch.rows, *chunks.shape), self.type)
        return values if self.k_major else values.swapaxes(2, 3)


def _issue(
    batch: Batch, lanes: Mask, chunks: list[list[Array]], results: list[int], inputs: list[int]
) -> None:
    """Tell the sanitizers. `chunks` are B's addresses, then A's if it is in shared memory."""
    for position, (first, warpgroup) in enumerate(batch.unit(_TensorCores).of(batch, lanes)):
        if not warpgroup.fenced:
            raise batch.fault(
                "race", f"{batch.who(first)} issues its first wgmma with no wgmma.fence before it"
            )
        holds = warpgroup.holds
        for slot in inputs:
            if slot in holds and holds[slot].is_result:
                _refuse(batch, batch.mask_of(first + np.arange(WARPGROUP)), "read", holds[slot])
        # Each warp reads all of B, and its own quarter of A.
        b, *a = (operand[position] for operand in chunks)
        addresses = np.hstack([np.tile(b.ravel(), (_WARPS, 1)), *(whole.reshape(_WARPS, -1) for whole in a)])
        readers = (first + WARP_SIZE * np.arange(_WARPS)).repeat(addresses.shape[1])
        footprint = shared_addresses.footprint_of(batch, readers, addresses.ravel(), CHUNK)
        access = batch.unit(Sanitizer).read_async_proxy(batch, footprint, "wgmma")
        warpgroup.reads.append((warpgroup.committed, access))
        holds.update(dict.fromkeys(inputs, _Hold(batch.pc, warpgroup.committed, is_result=False)))
        holds.update(dict.fromkeys(results, _Hold(batch.pc, warpgroup.committed, is_result=True)))
    batch.watch(_TensorCores)


_WGMMA = "wgmma mma_async sync aligned"


@form(
    f"{_WGMMA} m64nNk16 f16|f32 f16 f16",
    f"{_WGMMA} m64nNk16 f32 bf16 bf16",
    f"{_WGMMA} m64nNk8 f32 tf32 tf32",
    f"{_WGMMA} m64nNk32 f16|f32 e4m3|e5m2 e4m3|e5m2",
    f"{_WGMMA} m64nNk32 [satfinite] s32 s8|u8 s8|u8",
    since="sm_90a",
)
def _multiply(op: Op) -> Run:
    (m, n, _), (d_type, a_type, b_type) = matrix.shape_of(op), op.types
    if n % 8 or not 8 <= n <= 256:
        raise op.invalid("the N of a wgmma must be a multiple of 8, up to 256")
    if d_type == "s32" and n > 32 and n % 16:
        raise op.invalid("above 32, the N of an integer wgmma must be a multiple of 16")
    a_in_registers = len(op.operands) > 1 and isinstance(op.operands[1], Group)
    scale_count = 0 if d_type == "s32" else 2
    transpose_count = 2 - a_in_registers if matrix.ELEMENT_BITS[a_type] == 16 else 0
    d, a, b, scale_d, *constants = op.take(4 + scale_count + transpose_count)
    negates = [op.immediate(scale, (1, -1)) for scale in constants[:scale_count]].count(-1) == 1
    *_, a_transposed, b_transposed = [0, 0] + [op.immediate(flag, (0, 1)) for flag in constants[scale_count:]]

    read_a = op.sources(a, "b32", 4) if a_in_registers else []
    inputs = list(op.reads)
    shared = [_SharedOperand(op.source(b, "b64"), n, not b_transposed, b_type)]
    if not a_in_registers:
        shared.append(_SharedOperand(op.source(a, "b64"), m, not a_transposed, a_type))
    for descriptor in (b, a)[: len(shared)]:
        op.points_to_shared(descriptor)
    layout = matrix.accumulator_layout(d_type, m * n // WARPGROUP)
    read_d, writes = op.sources(d, *layout), op.destinations(d, *layout)
    accumulates, multiply = op.source(scale_d, "pred"), matrix.multiplier(op)
    op.reads_async_proxy = True

    def run(batch: Batch, lanes: Mask) -> None:
        index = batch.common_lanes(lanes)
        chunks = [operand.addresses(batch, index) for operand in shared]
        b_values, *a_values = (
            operand.fetch(batch, index, at) for operand, at in zip(shared, chunks, strict=True)
        )
        if batch.checks:
            _issue(batch, lanes, chunks, op.writes, inputs)
        if a_in_registers:
            a_values = [matrix.gather_operand(batch, [read(batch) for read in read_a], index, 2, a_type)]
        keep = accumulates(batch)

        def by_warpgroup(values: Array) -> Array:
            return values.reshape(len(values), -1, m, values.shape[-1])

        def gather() -> Array:
            registers = [read(batch) for read in read_d]
            registers = registers if keep.all() else [value * keep for value in registers]
            return by_warpgroup(matrix.gather_accumulator(batch, registers, index, 2, d_type))

        left = by_warpgroup(-a_values[0] if negates else a_values[0])
        if d_type == "f32" and not batch.launch.settings.exact:
            left = np.broadcast_to(left, (len(left), len(index) // WARPGROUP, *left.shape[2:]))
            start = gather if keep.any() else lambda: None
            batch.unit(Accumulators).add(batch, index, left, b_values, bool(keep.all()), start)
            return
        batch.unit(Accumulators).store(batch, lambda held: True)
        after = matrix.by_warp(multiply(batch, left, b_values, gather()))
        for write, value in zip(writes, matrix.scatter_accumulator(batch, after, index, d_type), strict=True):
            write(batch, lanes, value)

    def trace(batch: Batch, *masks: Mask) -> list[Mask]:
        return [mask & accumulates(batch) for mask in masks]

    return converged(op.tracing(run, (d,), trace), "wgmma", WARPGROUP)


@form("wgmma fence|commit_group sync aligned", since="sm_90a")
def _fence_or_commit(op: Op) -> Run:
    op.take(0)
    commits = op.has("commit_group")

    def run(batch: Batch, lanes: Mask) -> None:
        for _, warpgroup in batch.unit(_TensorCores).of(batch, lanes):
            warpgroup.committed += commits
            warpgroup.fenced |= not commits

    return converged(run, f"wgmma.{op.modifiers[0]}", WARPGROUP)


@form("wgmma wait_group sync aligned", since="sm_90a")
def _wait(op: Op) -> Run:
    allowed = op.immediate(op.take(1)[0])

    def run(batch: Batch, lanes: Mask) -> None:
        cores, clocks = batch.unit(_TensorCores), batch.unit(Clocks)
        for first, warpgroup in cores.of(batch, lanes):
            oldest = warpgroup.committed - allowed
            warpgroup.holds = {slot: hold for slot, hold in warpgroup.holds.items() if hold.group >= oldest}
            finished = [access for group, access in warpgroup.reads if group < oldest]
            warpgroup.reads = warpgroup.reads[len(finished) :]
            if finished:
                # Any one thread that has waited can vouch for its warpgroup's reads, as CUTLASS relies on.
                agent = clocks.agent(("warpgroup", first))
                time = clocks.tick()
                vector = clocks.empty()
                for access in finished:
                    batch.unit(Races).complete(access, time, agent)
                vector[SEEN, agent] = time
                clocks.acquire(first + np.arange(WARPGROUP), vector)
        batch.watch(_TensorCores, on=any(warpgroup.holds for warpgroup in cores.warpgroups.values()))

    return converged(run, "wgmma.wait_group", WARPGROUP)


class _RegisterLimits(Unit):
    """A warpgroup's warps need not meet to set theirs: a kernel may do so in the branch of each role."""

    def __init__(self, batch: Batch) -> None:
        self.steps = np.full(batch.geometry.lanes, -1)  # each thread's last setmaxnreg
        self.grows = False  # until a warp asks for more registers, it cannot matter who has given some up

    def finish(self, batch: Batch) -> None:
        geometry = batch.geometry
        groups = geometry.rank * geometry.block_lanes + geometry.lane % geometry.block_lanes // WARPGROUP
        left_out = np.flatnonzero(
            np.isin(groups, groups[self.steps >= 0]) & (self.steps < 0) & geometry.present[0]
        )
        if batch.checks and self.grows and len(left_out):
            who = batch.who_all(batch.mask_of(left_out))
            problem = f"{who} never run setmaxnreg, which the rest of their warpgroup does"
            raise batch.fault("divergent-sync", problem, pc=self.steps[groups == groups[left_out[0]]].max())


@form("setmaxnreg inc|dec sync aligned u32", since="sm_90")
def _set_register_limit(op: Op) -> Run:
    """PTX has no limit on registers, so only the rules of use are checked."""
    op.immediate(op.take(1)[0], range(24, 257, 8))

    def run(batch: Batch, lanes: Mask) -> None:
        limits = batch.unit(_RegisterLimits)
        limits.steps[batch.common_lanes(lanes)] = batch.pc
        limits.grows |= op.has("inc")

    return converged(run, "setmaxnreg")
