"""Atomics and reductions in memory (PTX ISA, atom and red)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tirx_cuda.emulator.isa.bits import LOGIC
from tirx_cuda.emulator.isa.floating import extremum, format_of
from tirx_cuda.emulator.isa.memory import SCOPES, SHARED, observe, result_is_used, signal, vector_length
from tirx_cuda.emulator.isa.op import SINK, Op, dtype_of
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine import spaces
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.numerics.arrays import Array, DType, differs, pack, split, unpack
from tirx_cuda.emulator.numerics.formats import F32, F64

UFUNCS: dict[str, np.ufunc] = {**LOGIC, "add": np.add, "min": np.minimum, "max": np.maximum}
OPERATIONS: dict[str, Callable[..., Any]] = {
    **UFUNCS,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(differs(old, expected), old, new),
}


@dataclass(frozen=True)
class Reduction:
    """How one cell of memory is combined with a thread's operands."""

    name: str
    type: str
    flushes: bool = False  # float32 subnormals

    @property
    def dtype(self) -> DType:
        return format_of(self.type).storage if "f" in self.type else dtype_of(self.type)

    def combine(self, old: Array, *operands: Array) -> Array:
        """All arguments and the result are cells, each of one or more values."""
        values = [split(cells, self.dtype) for cells in (old, *operands)]
        if "f" not in self.type:
            return np.ascontiguousarray(OPERATIONS[self.name](*values)).view(old.dtype)[..., 0]
        format = format_of(self.type)
        flush = format.flush if self.flushes else np.asarray
        a, b = (format.decode(flush(bits)) for bits in values)
        result = a + b if self.name == "add" else extremum(self.name, False, a, b)
        return np.ascontiguousarray(flush(format.encode(result))).view(old.dtype)[..., 0]

    def scan(self, sequence: Array) -> Array | None:
        """The running results over a first cell and many operands, if NumPy can make them in one call."""
        if self.name not in UFUNCS or sequence.itemsize != self.dtype.itemsize:
            return None
        if "f" not in self.type:
            return (
                UFUNCS[self.name].accumulate(sequence.view(self.dtype), dtype=self.dtype).view(sequence.dtype)
            )
        if (format := format_of(self.type)) not in (F32, F64):
            return None
        sums = format.encode(np.add.accumulate(format.decode(sequence)))
        both = np.concatenate([sequence, sums])
        return None if self.flushes and (format.flush(both) != both).any() else sums

    def apply(
        self, batch: Batch, cells: Array, index: Array, threads: Array, operands: Sequence[Array]
    ) -> Array:
        """Update `cells[index]` one thread after another. Returns what each thread found there."""
        order = batch.turns(index, threads)
        starts = np.flatnonzero(np.diff(index[order], prepend=-1))
        ends = np.append(starts[1:], len(order))
        old, places = np.empty(len(index), cells.dtype), index[order[starts]]
        before = cells[places]

        # Long queues for one cell are scanned; the rest advance together, one thread of each at a time.
        for queue in np.flatnonzero(ends - starts > max(len(starts), 8)):
            members, place = order[starts[queue] : ends[queue]], places[queue]
            results = self.scan(np.concatenate([cells[place : place + 1], operands[0][members]]))
            if results is not None:
                old[members] = results[:-1]
                cells[place] = results[-1]
                starts[queue] = ends[queue]
        while (left := starts < ends).any():
            starts, ends = starts[left], ends[left]
            members = order[starts]
            found = old[members] = cells[index[members]]
            cells[index[members]] = self.combine(found, *(operand[members] for operand in operands))
            starts += 1
        batch.launch.changes += bool(differs(before, cells[places]).any())
        return old


_PREFIX = f"[relaxed|acquire|release|acq_rel] [{SCOPES}] [global|{SHARED}] [L2::cache_hint]"
_GLOBAL_PREFIX = _PREFIX.replace(f"|{SHARED}", "")


@form(
    f"atom|red {_PREFIX} and|or|xor b32|b64",
    f"atom|red {_PREFIX} add|min|max u32|u64|s32|s64",
    f"atom|red {_PREFIX} inc|dec u32",
    f"atom|red {_PREFIX} add f32|f64",
    f"atom|red {_PREFIX} add noftz f16|f16x2|bf16|bf16x2",
    f"atom {_PREFIX} exch|cas b16|b32|b64|b128",
)
@form(
    f"atom|red {_GLOBAL_PREFIX} add v2|v4 f32",
    f"atom|red {_GLOBAL_PREFIX} add|min|max noftz v2|v4|v8 f16|f16x2|bf16|bf16x2",
    since="sm_90",
)
def _atomic(op: Op) -> Run:
    name, length, returns = op.pick(OPERATIONS), vector_length(op), op.name == "atom"
    count = 2 if name == "cas" else 1
    operands = op.take(returns + 1 + count + op.has("L2::cache_hint"))
    destination, place, *inputs = operands if returns else (SINK, *operands)
    dtype, space = dtype_of(op.type), op.space
    if length * dtype.itemsize > 16:
        raise op.invalid("an atomic cannot be wider than 16 bytes")
    locate = op.address(place, space)
    writes = [] if destination == SINK else op.destinations(destination, op.type, length)
    reads = [op.sources(operand, op.type, length) for operand in inputs[:count]]
    size = length * dtype.itemsize

    def run(batch: Batch, lanes: Mask) -> None:
        address = locate(batch)
        values = [pack([read(batch) for read in vector]) for vector in reads]

        def perform(where: str, cells: Array, index: Array, threads: Array) -> Array:
            reduction = Reduction(name, op.type, flushes=op.type == "f32" and where == "global")
            mine = [spaces.flatten(batch, value, threads, batch.rows) for value in values]
            return reduction.apply(batch, cells, index, threads, mine)

        old = spaces.update(batch, space, address, lanes, size, perform, values[0] if name == "cas" else None)
        for write, value in zip(writes, unpack(old, dtype), strict=False):
            write(batch, lanes, value)
        signal(batch, space, address, lanes, size)
        # Only a thread that looks at the result can have synchronised through it.
        if op.has("acquire") or result_is_used(batch):
            observe(batch, space, address, lanes, size)

    return run
