"""What one run of each segment costs a warp, from the SASS of its instructions."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.sampling.sample import SECTOR, WAVEFRONT, Sample
from tirx_cuda.timing.gpus import L1_LATENCY, MEMORY_LATENCY, Gpu
from tirx_cuda.timing.sass import Instruction

Tally = Any  # a `Counter` of floats, which its type does not allow

SCHEDULERS = 4  # in an SM, each with its own pipes
PIPES = ("issue", "fma", "alu", "sfu", "fp64", "tensor")
# Times come in pairs: as they are, and as they would be if global memory answered at once.
LATENCIES = np.array([MEMORY_LATENCY, 0.0])


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FMA = _names("FFMA FMUL FADD HFMA2 HMUL2 HADD2")
_HALF_RATE_FMA = _names("IMAD IDP FFMA2 FMUL2 FADD2")
_ALU = _names(
    "IADD3 LOP3 SHF PRMT SEL FSEL ISETP FSETP FSET FMNMX FMNMX3 IMNMX VIMNMX VIMNMX3 VIADDMNMX LEA MOV "
    "F2FP I2FP F2IP HMNMX2 HSETP2 HSET2 IABS SGXT BMSK PLOP3 P2R R2P"
)
_SFU = _names("MUFU F2F F2I I2F FRND POPC FLO BREV")
_FP64 = _names("DADD DMUL DFMA DSETP")
_GLOBAL = _names("LDG LD ATOMG ATOM MEMBAR ERRBAR")
SPILLS = _names("LDL STL")
_THROUGH_SHARED = _names("SHFL MATCH REDUX MOVM") | SPILLS  # they take a wavefront for each word
_LATENCY = 24  # of any other instruction with a scoreboard
_LOAD = re.compile(r"(ld|ldu|atom|wmma\.load)\.(?!.*(param|shared|local|const))")
_ONE_FOR_ONE = re.compile(r"(ld\.(?!param)|st\.(?!param)|ldmatrix|mma|wgmma\.mma|shfl|cp\.async\.c|fma|ex2)")


@dataclass
class Cost:
    cycles: Array  # alone on its SM
    pipes: dict[int, Tally]  # by pc: cycles of each pipe, and of "shared" and "spills"
    waits: dict[int, Array] = field(default_factory=dict)  # when it first waits for each scoreboard
    pending: dict[int, tuple[Array, int]] = field(default_factory=dict)  # loads that outlast it, and pcs
    exposed: Tally = field(default_factory=Counter)  # cycles of waiting for each load of its own
    is_serialised: bool = False  # ptxas waits for the wgmma that ends it


def costs_of(sample: Sample, code: dict[int, list[Instruction]], gpu: Gpu) -> dict[int, Cost]:
    """The cost of each segment of a sample, by its first pc."""
    blocks = defaultdict(list)
    for start, segment in sample.segments.items():
        blocks[segment.block].append(start)
    latencies, costs = _Latencies(sample), {}
    for starts in blocks.values():
        pcs = range(starts[0], sample.segments[starts[-1]].end)
        by_pc, copies = _hot_code(sample, code, pcs)
        for start in starts:
            span = range(start, sample.segments[start].end)
            body = sorted((each, pc) for pc in span for each in by_pc.get(pc, ()))
            costs[start] = _cost(body, copies, latencies, gpu)
            is_product = sample.instructions[span[-1]].opcode.startswith("wgmma.mma")
            costs[start].is_serialised = is_product and any("DEPBAR" in each.opcode for each, _ in body)
    return costs


def _hot_code(
    sample: Sample, code: dict[int, list[Instruction]], pcs: range
) -> tuple[dict[int, list[Instruction]], int]:
    """A basic block's SASS, less what ptxas has moved out of its loop; and how often it has unrolled that."""
    lines = {sample.instructions[pc].number: pc for pc in pcs}  # of several on a line, the last
    loops = Counter(each.loop for line in lines for each in code.get(line, ()))
    loop = max(loops, key=loops.__getitem__, default=None)
    in_loop = any(each is not None for each in loops)
    by_pc = {
        pc: [each for each in code.get(line, ()) if each.loop == loop or not in_loop]
        for line, pc in lines.items()
    }
    alone = Counter(sample.instructions[pc].number for pc in pcs)
    repeats = {
        pc: max(Counter(each.opcode for each in found).values())
        for pc, found in by_pc.items()
        if found and alone[sample.instructions[pc].number] == 1
    }
    sure = [count for pc, count in repeats.items() if _ONE_FOR_ONE.match(sample.instructions[pc].opcode)]
    return by_pc, min(sure or repeats.values(), default=1)


class _Latencies:
    """A load is as slow as the share of its sectors that miss L1."""

    def __init__(self, sample: Sample) -> None:
        self._loads = {pc for pc, each in enumerate(sample.instructions) if _LOAD.match(each.opcode)}
        self._sectors = sum((trace.sectors for trace in sample.traces), Counter[int]())
        self._l2_bytes = sum((trace.l2_bytes for trace in sample.traces), Counter[int]())
        self._requests = sum((trace.requests for trace in sample.traces), Counter[int]())

    def of(self, instruction: Instruction, pc: int) -> Array | float:
        if instruction.name == "LDTM":
            return _LATENCY + 2 * int((re.findall(r"\.x(\d+)", instruction.opcode) or [1])[0])
        if instruction.name not in _GLOBAL:
            return _LATENCY
        if instruction.name in ("MEMBAR", "ERRBAR"):
            return LATENCIES / 2 if re.search("GPU|SYS", instruction.opcode) else _LATENCY
        if pc not in self._loads:  # ptxas has given it the line of a neighbour
            pc = min(self._loads, key=lambda other: abs(other - pc), default=pc)
        if not self._sectors[pc]:  # its predicate was never true
            return L1_LATENCY
        misses, sectors = self._l2_bytes[pc] / SECTOR, self._sectors[pc]  # one miss holds up a request
        return np.asarray(L1_LATENCY + LATENCIES * min(misses / self._requests[pc], 4 * misses / sectors, 1))


def _cost(body: list[tuple[Instruction, int]], copies: int, latencies: _Latencies, gpu: Gpu) -> Cost:
    cost, now = Cost(np.zeros(2), defaultdict(Counter)), np.zeros(2)
    busy: dict[int, tuple[Array, int]] = {}
    loaded = now
    for instruction, pc in body:
        for board in (board for board in range(6) if instruction.waits >> board & 1):
            cost.waits.setdefault(board, now / copies)
            if board in busy:
                ready, setter = busy.pop(board)
                delay = np.maximum(ready - now, 0)
                cost.exposed[setter] += max(delay[0] - delay[1], 0) / copies
                now = now + delay
        if instruction.name == "LDG":  # they return in order, so perhaps only the last has a scoreboard
            loaded = np.maximum(loaded, now + latencies.of(instruction, pc))
        if instruction.sets is not None:
            board = instruction.sets
            ready = loaded if instruction.name == "LDG" else now + latencies.of(instruction, pc)
            earlier, setter = busy.get(board, (ready, pc))
            busy[board] = np.maximum(ready, earlier), pc if ready[0] >= earlier[0] else setter
        now = now + max(instruction.stall, 1)
        for pipe, cycles in _pipes(instruction, gpu).items():
            cost.pipes[pc][pipe] += cycles / copies
    cost.cycles = now / copies
    cost.pending = {
        board: ((ready - now) / copies, pc) for board, (ready, pc) in busy.items() if ready[0] > now[0]
    }
    return cost


def _pipes(instruction: Instruction, gpu: Gpu) -> dict[str, float]:
    name, opcode = instruction.name, instruction.opcode
    if name in _FMA:
        return {"issue": 1, "fma": gpu.fma_cycles}
    if name in _HALF_RATE_FMA:
        return {"issue": 1, "fma": 1 if ".MOV" in opcode else 2}
    if name in _THROUGH_SHARED:
        words = 4 if ".128" in opcode else 2 if ".64" in opcode else 1
        return {"issue": 1, "shared": words, "spills": words * (name in SPILLS)}
    if name in ("HMMA", "IMMA", "QMMA", "DMMA") and (shape := re.search(r"\.(16|8)x?8x?(\d+)", opcode)):
        if name == "DMMA":  # twice as fast as DFMA, which does 32
            return {"issue": 1, "tensor": int(shape[1]) * 8 * int(shape[2]) / 64 * gpu.fp64_cycles}
        bits = 32 if "TF32" in opcode else 16 if name == "HMMA" else 4 if "4." in opcode[shape.end() :] else 8
        work = int(shape[1]) * 8 * int(shape[2]) * bits / 16
        return {"issue": 1, "tensor": work * SCHEDULERS / gpu.warp_tensor_rate}
    pipe, cycles = (
        ("alu", 2)
        if name in _ALU
        else ("sfu", 8)
        if name in _SFU
        else ("fp64", gpu.fp64_cycles * (name in _FP64))
    )
    return {"issue": 1, pipe: cycles}


def l1_wavefronts(requests: float, sectors: float) -> float:
    return max(requests, sectors * SECTOR / WAVEFRONT)
