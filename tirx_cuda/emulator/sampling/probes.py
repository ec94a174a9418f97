"""What each instruction that touches memory, starts work or waits adds to a trace.

A probe is made from the instruction's `Op`, through which it names the registers that it needs. Its `real` is
the emulator's own meaning of the instruction, or None if nothing that steers the kernel depends on that.
Copies complete at once, which is one of the orders that the hardware may take.
"""

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.emulator.isa import bulk, matrix, transfers
from tirx_cuda.emulator.isa.memory import vector_length
from tirx_cuda.emulator.isa.op import Op, dtype_of
from tirx_cuda.emulator.machine import spaces
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.buffers import WINDOWS, in_window
from tirx_cuda.emulator.machine.footprint import Footprint
from tirx_cuda.emulator.machine.kernel import Mask, Outcome, Wait
from tirx_cuda.emulator.machine.races import Strength
from tirx_cuda.emulator.machine.shared_addresses import OFFSET_MASK, RANK_SHIFT
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.ptx.syntax import Address, Group, Not, Number, Register
from tirx_cuda.emulator.sampling.recorder import Recorder
from tirx_cuda.emulator.sampling.sample import WAVEFRONT, Kind, Queue
from tirx_cuda.emulator.sampling.traffic import Access, buffer_at
from tirx_cuda.emulator.tensor_map import DESCRIPTOR_BYTES, Tiling

Probe = Callable[[Op, int, Run | None], Run]  # given the instruction's pc, and its `real`

SMALL_COPY = 2048  # bytes. One that is no larger may hold indices, so it is carried out.
SMALL_BUFFER = 16 << 20  # a store to a larger one is taken for data
_MEASURED_RUNS = 4
_DEPTH = 16  # of a product of 16-bit matrices; every type has as many bytes

_PROBES: list[tuple[re.Pattern[str], Probe]] = []


def probe_for(opcode: str) -> Probe | None:
    return next((probe for pattern, probe in _PROBES if pattern.match(opcode)), None)


def _probe(pattern: str) -> Callable[[Probe], Probe]:
    def register(probe: Probe) -> Probe:
        _PROBES.append((re.compile(pattern), probe))
        return probe

    return register


def _place(op: Op) -> Address:
    return next(operand for operand in op.operands if isinstance(operand, Address))


def _addresses(batch: Batch, address: Array, index: Array) -> Array:
    return np.asarray(batch.at(address, index)[0], np.int64)


def _first(batch: Batch, value: Array, lane: int) -> int:
    return int(value[0, lane if value.shape[1] > 1 else 0])


# Loads, stores and atomics


def _count_shared(batch: Batch, pc: int, address: Array, lanes: Mask, size: int) -> None:
    recorder, index = batch.unit(Recorder), batch.common_lanes(lanes)
    runs = recorder.measured.setdefault((pc, len(index)), [])
    if len(runs) < 2 * _MEASURED_RUNS:
        offsets = _addresses(batch, address, index) & OFFSET_MASK
        conflicts = Footprint(index, offsets, size).bank_conflicts
        words = len(np.unique(index // WARP_SIZE << 32 | offsets // max(size, 4))) * max(size, 4)
        runs += [conflicts, max(recorder.warps(lanes).count(1), words // WAVEFRONT)]
    recorder.trace.conflicts[pc] += runs[-2]
    recorder.trace.wavefronts[pc] += runs[-2] + runs[-1]


@_probe(r"(ld|ldu|st|atom|red)\.(?!async|bulk|.*\b(param|const|local)\b)")
def _access(op: Op, pc: int, real: Run | None) -> Run:
    space, size = op.space, vector_length(op) * dtype_of(op.type).itemsize
    locate, is_atomic, writes = op.address(_place(op), space), op.name in ("atom", "red"), op.name[0] != "l"
    is_cached = not (writes or op.has("cg", "cv", "volatile", "relaxed", "acquire"))
    takes_work = op.name == "atom" and op.has("add", "inc") and op.type[0] in "us"

    def run(batch: Batch, lanes: Mask) -> Outcome:
        recorder, index, address = batch.unit(Recorder), batch.common_lanes(lanes), locate(batch)
        first = _first(batch, address, index[0])
        if space == "shared" or (space == "generic" and in_window(first, "shared")):
            _count_shared(batch, pc, address, lanes, size)
        elif space == "global" or spaces.is_global(first):
            addresses = _addresses(batch, address, index)
            recorder.traffic.add(Access(pc, index, addresses, size, writes, is_cached, is_atomic))
            if real and (buffer := buffer_at(batch.launch, first)):
                if op.name in ("st", "red") and len(buffer.data) > SMALL_BUFFER:
                    return None
                if op.name[0] == "l":
                    recorder.guardian.before_steering(batch, buffer)
                else:
                    recorder.guardian.before_writing(buffer)
                if takes_work and recorder.peers and len(index) == 1:
                    return _with_peers(batch, lanes, real, buffer, first, size)
        return real(batch, lanes) if real else None

    return run


def _with_peers(batch: Batch, lanes: Mask, real: Run, buffer: Any, address: int, size: int) -> Outcome:
    """A counter that hands out work moves on as if every other cluster had taken as much."""
    start = address - (buffer.base if address >= WINDOWS["shared"] else buffer.host)
    counter = buffer.data[start : start + size].view(f"i{size}")
    before = counter.copy()
    outcome = real(batch, lanes)
    counter += np.maximum(counter - before, 0) * batch.unit(Recorder).peers
    return outcome


@_probe(r"(ld|st)matrix\.")
def _matrices(op: Op, pc: int, real: Run | None) -> Run:
    locate = op.shared_address(_place(op))
    rows = int(op.pick(("x1", "x2", "x4"))[1]) * (16 if op.has("m16n16") else 8)

    def run(batch: Batch, lanes: Mask) -> None:
        _count_shared(batch, pc, locate(batch), lanes & (batch.geometry.lane % WARP_SIZE < rows), 16)

    return run


@_probe(r"wmma\.(load|store)")
def _fragments(op: Op, pc: int, real: Run | None) -> Run:
    """A fragment counts as contiguous."""
    locate, writes = op.address(_place(op), op.space), op.has("store")
    size = 4 * len(op.slots(op.operands[writes]))

    def run(batch: Batch, lanes: Mask) -> None:
        recorder, index = batch.unit(Recorder), batch.common_lanes(lanes)
        addresses = _addresses(batch, locate(batch), index) + index % WARP_SIZE * size
        if op.space == "shared" or in_window(int(addresses[0]), "shared"):
            recorder.trace.wavefronts[pc] += len(index) * size // WAVEFRONT
        else:
            recorder.traffic.add(Access(pc, index, addresses, size, writes, not writes, False))

    return run


@_probe(r"tensormap\.")
def _tensor_map(op: Op, pc: int, real: Run | None) -> Run:
    locate = op.address(_place(op), op.space)

    def run(batch: Batch, lanes: Mask) -> Outcome:
        if buffer := buffer_at(batch.launch, _first(batch, locate(batch), batch.common_lanes(lanes)[0])):
            batch.unit(Recorder).guardian.before_writing(buffer)
        return real(batch, lanes) if real else None

    return run


# Copies


@_probe(r"cp\.async\.c[ag]\.")
def _copy(op: Op, pc: int, real: Run | None) -> Run:
    target, source, length, *rest = op.operands
    size, is_cached = op.immediate(length), op.has("ca")
    destination, origin = op.address(target, "shared"), op.address(source, "global")
    limit = rest[0] if len(rest) > op.has("L2::cache_hint") else Number(size)
    ignores = isinstance(limit, Not) or (isinstance(limit, Register) and limit.bits == 1)
    read_limit = op.source(limit, "pred" if ignores else "u32")

    def run(batch: Batch, lanes: Mask) -> None:
        recorder = batch.unit(Recorder)
        _count_shared(batch, pc, destination(batch), lanes, size)
        lengths = ~read_limit(batch) * size if ignores else read_limit(batch)
        if (reading := batch.simplify(lanes & (lengths > 0))) is None:
            return
        index = batch.common_lanes(reading)
        addresses = _addresses(batch, origin(batch), index)
        recorder.traffic.add(Access(pc, index, addresses, size, False, is_cached, False))
        work = len(index) * size // batch.geometry.ranks
        recorder.add(Kind.START, pc, recorder.warps(reading), queue=Queue.LOADS, work=work)
        if real and size < 16 and (whole := batch.simplify(lanes & (lengths == size))) is not None:
            values = spaces.load(batch, "global", origin(batch), whole, size, Strength.PLAIN)
            spaces.store(batch, "shared", destination(batch), whole, values, Strength.PLAIN)

    return run


@functools.lru_cache(maxsize=256)
def _tiling(descriptor: bytes) -> tuple[int, Tiling | None]:
    return int.from_bytes(descriptor[:8], "little"), Tiling.unpack(descriptor)


def _box_reader(op: Op, place: Any) -> Callable[[Batch, int], tuple[int, object, int, int]]:
    """Gives a copy's base address, its corner, its bytes, and those of them inside the tensor."""
    descriptor = op.address(place, "generic")
    corner = [op.source(each, "s32") for each in place.extras[0].items]
    has_rows = op.has("tile::gather4", "tile::scatter4")

    def read(batch: Batch, lane: int) -> tuple[int, object, int, int]:
        address = _first(batch, descriptor(batch), lane)
        if buffer := buffer_at(batch.launch, address):
            batch.unit(Recorder).guardian.before_steering(batch, buffer)
        start = address - (0 if not buffer else buffer.base if address >= WINDOWS["shared"] else buffer.host)
        base, tiling = (
            _tiling(buffer.data[start : start + DESCRIPTOR_BYTES].tobytes()) if buffer else (0, None)
        )
        if tiling is None or not all(tiling.element_strides):
            raise batch.fault("trap", f"{batch.who(lane)} uses bytes that are not a tensor map")
        at = [_first(batch, each(batch), lane) for each in corner]
        inside = [max(min(a + n, end) - max(a, 0), 0) for a, n, end in zip(at, tiling.box, tiling.dims)]  # noqa: B905
        counts, steps = list(tiling.box), math.prod(tiling.element_strides)
        if has_rows:
            counts[1], inside[1] = 4, sum(0 <= row < tiling.dims[1] for row in at[1:])
        size, useful = (math.prod(each) * tiling.bits // 8 // steps for each in (counts, inside))
        return base, tuple(at), size, useful

    return read


def _span_reader(op: Op, place: Any) -> Callable[[Batch, int], tuple[int, object, int, int]]:
    start, length = op.address(place, "global"), op.source(op.operands[2], "u32")

    def read(batch: Batch, lane: int) -> tuple[int, object, int, int]:
        size = _first(batch, length(batch), lane)
        return _first(batch, start(batch), lane), size, size, size

    return read


@_probe(r"cp\.async\.bulk\.(?!prefetch).*shared::\w+\.global")
def _bulk_load(op: Op, pc: int, real: Run | None) -> Run:
    is_tensor, paired = op.has("tensor"), op.has("cta_group::2")
    read_source = (_box_reader if is_tensor else _span_reader)(op, op.operands[1])
    barrier, *rest = op.operands[2 if is_tensor else 3 :]
    readers = [op.address(barrier, "shared"), *bulk.multicast_mask(op, rest)]
    kept = OFFSET_MASK | paired << RANK_SHIFT

    def run(batch: Batch, lanes: Mask) -> None:
        recorder = batch.unit(Recorder)
        threads = transfers.per_thread(batch, lanes, readers)
        sources = [read_source(batch, lane) for lane, *_ in threads]
        is_small = real is not None and sum(size for _, _, size, _ in sources) <= SMALL_COPY
        if real and is_small:
            real(batch, lanes)
        work: dict[int, int] = {}
        for (lane, signal, *mask), (base, corner, size, useful) in zip(threads, sources, strict=True):
            recorder.traffic.add_bulk(pc, base, corner, useful, writes=False)
            ranks = transfers.multicast_ranks(batch, lane, mask[0]) if mask else []
            signals = [signal & kept | rank << RANK_SHIFT & ~kept for rank in ranks] or [signal]
            work[lane // WARP_SIZE] = work.get(lane // WARP_SIZE, 0) + useful
            for each in () if is_small else signals:
                where = np.array([[each]], np.uint64)
                ((found, _),) = recorder.mbarriers.find(batch, np.array([lane]), where, remote=True)
                found.expect(batch, -size)
        recorder.add(Kind.START, pc, recorder.warps(lanes), queue=Queue.LOADS, work=max(work.values()))
        _signal_touched(batch, pc, Queue.LOADS)

    return run


@_probe(r"cp\.(reduce\.)?async\.bulk\.(?!prefetch).*global\.shared")
def _bulk_store(op: Op, pc: int, real: Run | None) -> Run:
    read_target = (_box_reader if op.has("tensor") else _span_reader)(op, op.operands[0])

    def run(batch: Batch, lanes: Mask) -> None:
        recorder, work = batch.unit(Recorder), 0
        # The instruction is the warp's, so lanes that ask for the same copy make only one.
        copies = {
            (lane // WARP_SIZE, *read_target(batch, lane)) for lane in batch.common_lanes(lanes).tolist()
        }
        for _, base, corner, _, useful in copies:
            recorder.traffic.add_bulk(pc, base, corner, useful, writes=True)
            work += useful
        work //= batch.geometry.ranks
        recorder.add(Kind.START, pc, recorder.warps(lanes), queue=Queue.STORES, work=work)

    return run


@_probe(r"(wgmma|cp\.async(\.bulk)?)\.(commit_group|wait_group|wait_all)")
def _groups(op: Op, pc: int, real: Run | None) -> Run:
    queue = Queue.TENSOR if op.name == "wgmma" else Queue.STORES if op.has("bulk") else Queue.LOADS
    commits, drains = not op.has("wait_group"), not op.has("commit_group")
    allowed = sum(op.immediate(count) for count in op.operands)

    def run(batch: Batch, lanes: Mask) -> None:
        recorder = batch.unit(Recorder)
        if commits:
            recorder.add(Kind.COMMIT, pc, recorder.warps(lanes), queue=queue)
        if drains:
            recorder.add(Kind.DRAIN, pc, recorder.warps(lanes), queue=queue, work=allowed)

    return run


# Tensor cores


def _start_product(batch: Batch, pc: int, lanes: Mask, work: int, operands: int, blocks: float) -> None:
    """`work` and `operands` are those of one of the `blocks`."""
    recorder = batch.unit(Recorder)
    recorder.trace.multiply_adds[pc] += int(work * blocks)
    recorder.trace.wavefronts[pc] += int(operands * blocks) // WAVEFRONT
    recorder.add(Kind.START, pc, recorder.warps(lanes), queue=Queue.TENSOR, work=work, shared_bytes=operands)


@_probe(r"wgmma\.mma_async")
def _warpgroup_product(op: Op, pc: int, real: Run | None) -> Run:
    m, n, _ = matrix.shape_of(op)
    rows = n + m * (not isinstance(op.operands[1], Group))

    def run(batch: Batch, lanes: Mask) -> None:
        recorder = batch.unit(Recorder)
        warps = recorder.warps(lanes)
        groups = max(recorder.busiest(warps) // 4, 1)
        sizes = groups * m * n * _DEPTH, groups * rows * 2 * _DEPTH
        _start_product(batch, pc, lanes, *sizes, warps.count(1) / 4 / groups)

    return run


@_probe(r"tcgen05\.mma")
def _tensor_memory_product(op: Op, pc: int, real: Run | None) -> Run:
    read, blocks = op.source(op.operands[3], "b32"), 1 + op.has("cta_group::2")
    a_is_shared, fills_rows = not isinstance(op.operands[1], Address), blocks == 2 or op.has("ws")

    def run(batch: Batch, lanes: Mask) -> None:
        index = batch.common_lanes(lanes)
        descriptor = _first(batch, read(batch), index[0])
        m, n = (descriptor >> 24 & 31) * 16 // blocks, (descriptor >> 17 & 63) * 8
        rows = n // blocks + m * a_is_shared
        work = (m if fills_rows else 128) * n * _DEPTH  # 64 rows leave half of the tensor cores idle
        _start_product(batch, pc, lanes, work, rows * 2 * _DEPTH, len(index) * blocks)

    return run


@_probe(r"tcgen05\.cp")
def _tensor_memory_copy(op: Op, pc: int, real: Run | None) -> Run:
    rows, bits = map(int, re.findall(r"\.(\d+)x(\d+)b", op.instruction.opcode)[0])
    blocks = 1 + op.has("cta_group::2")
    return lambda batch, lanes: _start_product(
        batch, pc, lanes, 0, rows * bits // 8, int(lanes.sum()) * blocks
    )


@_probe(r"tcgen05\.alloc")
def _allocate(op: Op, pc: int, real: Run | None) -> Run:
    read = op.source(op.operands[1], "u32")

    def run(batch: Batch, lanes: Mask) -> Outcome:
        trace = batch.unit(Recorder).trace
        columns = _first(batch, read(batch), batch.common_lanes(lanes)[0])
        trace.tensor_columns = max(trace.tensor_columns, columns)
        return real(batch, lanes) if real else None

    return run


# Barriers


def _signal_touched(batch: Batch, pc: int, queue: Queue | None) -> None:
    recorder = batch.unit(Recorder)
    signalled: dict[tuple[int, int], list[int]] = {}
    for barrier, phase, lanes in recorder.touched():
        while barrier.in_flight:
            work = barrier.in_flight.popleft()
            work.land(batch, 0, 0)
            barrier.pending -= work.arrivals
            in_flight, barrier.in_flight = barrier.in_flight, type(barrier.in_flight)()
            barrier.expect(batch, -work.bytes)
            barrier.in_flight = in_flight
        signalled.setdefault((barrier.offset, phase), []).extend(
            lanes[:: 1 if len(lanes) < 64 else 8].tolist()
        )
    for key, threads in signalled.items():
        warps = recorder.warps_of([thread // WARP_SIZE for thread in threads])
        recorder.add(Kind.SIGNAL, pc, warps, queue=queue, phase=key)


@_probe(
    r"mbarrier\.(arrive|expect_tx|complete_tx)|tcgen05\.commit|cp\.async\.mbarrier|(st|red)\.async"
    r"|cp\.(reduce\.)?async\.bulk\.shared::cluster\.shared|clusterlaunchcontrol\.try_cancel"
)
def _arrive(op: Op, pc: int, real: Run | None) -> Run:
    queue = Queue.TENSOR if op.name == "tcgen05" else Queue.LOADS if op.has("mbarrier") else None
    assert real is not None

    def run(batch: Batch, lanes: Mask) -> Outcome:
        outcome = real(batch, lanes)
        _signal_touched(batch, pc, queue)
        return outcome

    return run


def _waiting(outcome: Outcome) -> Array | None:
    return next((move.lanes[0] for move in outcome or () if isinstance(move, Wait)), None)


@_probe(r"mbarrier\.(test|try)_wait")
def _wait(op: Op, pc: int, real: Run | None) -> Run:
    assert real is not None

    def run(batch: Batch, lanes: Mask) -> Outcome:
        recorder, before = batch.unit(Recorder), batch.poll
        outcome = real(batch, lanes)
        failed = batch.poll[1].lanes[0] if batch.poll and batch.poll is not before else _waiting(outcome)
        touched = recorder.touched()
        for barrier, _, threads in touched:
            passed = threads if failed is None else threads[~failed[threads]]
            if barrier.phase and len(passed):
                is_all = failed is None and len(touched) == 1
                warps = recorder.warps(lanes) if is_all else recorder.warps_of(passed // WARP_SIZE)
                recorder.add(Kind.WAIT, pc, warps, phase=(barrier.offset, barrier.phase - 1))
        return outcome

    return run


@_probe(r"barrier\.cluster\.")
def _cluster_barrier(op: Op, pc: int, real: Run | None) -> Run:
    assert real is not None
    waits = op.has("wait")

    def run(batch: Batch, lanes: Mask) -> Outcome:
        recorder, outcome = batch.unit(Recorder), real(batch, lanes)
        waiting = _waiting(outcome)
        warps = recorder.warps(lanes if waiting is None else lanes & ~waiting)
        counts = recorder.cluster_phases[int(waits)]
        if any(warps):
            chosen = np.frombuffer(warps, bool)
            recorder.add(Kind.WAIT if waits else Kind.SIGNAL, pc, warps, phase=int(counts[chosen].min()))
            counts += chosen
        return outcome

    return run


@_probe(r"bar(rier)?\.(?!warp)")
def _named_barrier(op: Op, pc: int, real: Run | None) -> Run:
    assert real is not None
    operands = op.operands[1:-1] if op.has("red") else op.operands
    readers, waits = [op.source(operand, "u32") for operand in operands], not op.has("arrive")

    def run(batch: Batch, lanes: Mask) -> Outcome:
        recorder, values = batch.unit(Recorder), [read(batch) for read in readers]
        here = [warp for warp, is_here in enumerate(recorder.warps(lanes)) if is_here]
        groups: dict[Any, list[int]] = {}
        for warp in (warp for warp in here if warp not in recorder.waiting):
            number, count = (*(_first(batch, value, warp * WARP_SIZE) for value in values), 0)[:2]
            name = (warp // recorder.warps_per_block, number)
            phase = recorder.waiting[warp] = (*name, recorder.phases[name])
            groups.setdefault(phase, []).append(warp)
            recorder.arrived[phase] += WARP_SIZE
            recorder.phases[name] += recorder.arrived[phase] == count
        for phase, warps in groups.items():
            recorder.add(Kind.SIGNAL, pc, recorder.warps_of(warps), phase=phase)

        outcome = real(batch, lanes)
        staying = b"" if (waiting := _waiting(outcome)) is None else recorder.warps(waiting)
        groups = {}
        for warp in (warp for warp in here if not (staying and staying[warp])):
            groups.setdefault(recorder.waiting.pop(warp), []).append(warp)
        for phase, warps in groups.items() if waits else ():
            recorder.phases[phase[:2]] = max(recorder.phases[phase[:2]], phase[2] + 1)
            recorder.add(Kind.WAIT, pc, recorder.warps_of(warps), phase=phase)
        return outcome

    return run
