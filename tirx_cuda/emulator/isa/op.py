"""One instruction while it is decoded.

A decoder asks its `Op` for readers and writers of operands. That checks them, and records which
registers the instruction uses.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tirx_cuda.arch import Arch
from tirx_cuda.emulator.faults import InvalidPTX, Unsupported
from tirx_cuda.emulator.isa import special
from tirx_cuda.emulator.machine import undefined
from tirx_cuda.emulator.machine.batch import Batch, Reader, Run, Writer
from tirx_cuda.emulator.machine.buffers import WINDOWS, in_window
from tirx_cuda.emulator.machine.kernel import Mask, Outcome, Step
from tirx_cuda.emulator.machine.semantics import semantics_of
from tirx_cuda.emulator.machine.shared_addresses import NOT_SHARED, RANK_SHIFT
from tirx_cuda.emulator.numerics.arrays import CELLS, Array, DType
from tirx_cuda.emulator.ptx.constants import number_bits
from tirx_cuda.emulator.ptx.dataflow import Dataflow
from tirx_cuda.emulator.ptx.syntax import (
    TYPE_BITS,
    Address,
    Group,
    Instruction,
    Label,
    Module,
    Name,
    Not,
    Number,
    Operand,
    Register,
    Sum,
    Symbol,
)

SINK = Name("_")
TYPES = frozenset((*TYPE_BITS, "e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "s4", "u4", "s2", "u2"))
SCALARS = "b16|b32|b64|u16|u32|u64|s16|s32|s64|f32|f64"
SPACES = (
    "global",
    "shared",
    "shared::cta",
    "shared::cluster",
    "local",
    "const",
    "param",
    "param::entry",
    "param::func",
)


def dtype_of(type_: str) -> DType:
    """How values of a type are held: signed integers as such, everything else as its bits."""
    if type_ == "pred":
        return np.dtype(bool)
    size = TYPE_BITS[type_] // 8
    return np.dtype(f"i{size}") if type_[0] == "s" and "x" not in type_ else CELLS[size]


def nothing(batch: Batch, lanes: Mask) -> None:
    """The meaning of an instruction with no visible effect."""


class Op:
    def __init__(
        self,
        module: Module,
        arch: Arch,
        program: Sequence[Instruction],
        index: int,
        dataflow: Dataflow | None = None,
    ) -> None:
        self.module, self.arch, self.program, self.index = module, arch, program, index
        self.dataflow = dataflow or Dataflow(program)
        self.instruction = program[index]
        self.operands = self.instruction.operands
        self.name, *self.modifiers = self.instruction.opcode.split(".")
        self.types = [modifier for modifier in self.modifiers if modifier in TYPES]

        self.reads: list[int] = []
        self.writes: list[int] = []
        self.targets: list[int] = []
        self.computes = False
        self.carries: list[int] = []
        self.falls_through = True
        self.exits = False
        self.reads_async_proxy = False
        self._bits_read: dict[int, int] = {}  # by slot
        self._variables: list[set[Symbol]] = []  # that each shared address must lie in

    def step(self, run: Run) -> Step:
        guard = self.source(self.instruction.guard, "pred") if self.instruction.guard else None
        following = self.index + 1 if self.falls_through or guard else -1
        uses = tuple(self.reads), tuple(self.writes), self.computes, tuple(self.carries)
        variables = frozenset().union(*self._variables) if all(self._variables) else frozenset()
        flow = tuple(self.targets), following, self.exits
        semantics = semantics_of(self.dataflow, self.index)
        narrowed = {slot: bits for slot, bits in self._bits_read.items() if 1 < bits < 64}
        return Step(self.instruction, run, guard, *uses, *flow, variables, semantics, narrowed)

    # Modifiers

    def has(self, *modifiers: str) -> bool:
        return any(modifier in self.modifiers for modifier in modifiers)

    def pick(self, choices: Collection[str], default: str = "") -> str:
        return next((modifier for modifier in self.modifiers if modifier in choices), default)

    @property
    def type(self) -> str:
        return self.types[-1]

    @property
    def space(self) -> str:
        return self.pick(SPACES, "generic").split("::")[0]

    # Errors

    def invalid(self, problem: str) -> InvalidPTX:
        return self.module.invalid(problem, self.instruction.line)

    def unsupported(self, problem: str) -> Unsupported:
        return self.module.unsupported(problem, self.instruction.line)

    def require(self, target: str) -> None:
        if not self.arch.has(target):
            raise self.invalid(
                f"{self.instruction.opcode} needs {target}, but the module's target is {self.arch}"
            )

    # Operands

    def take(self, *counts: int) -> tuple[Operand, ...]:
        """The operands, of which there must be one of `counts`."""
        if len(self.operands) not in counts:
            wanted = " or ".join(map(str, counts))
            raise self.invalid(f"{self.instruction.opcode} takes {wanted} operands, not {len(self.operands)}")
        return self.operands

    def vector(self, operand: Operand, length: int) -> tuple[Operand, ...]:
        items = operand.items if isinstance(operand, Group) and operand.bracket == "{" else (operand,)
        if len(items) != length:
            raise self.invalid(f"expected a vector of {length} element(s), found {len(items)}")
        return items

    def pair(self, operand: Operand) -> tuple[Operand, Operand]:
        """`a|b`, where `|b` may be left out."""
        if isinstance(operand, Group) and operand.bracket == "|":
            return operand.items[0], operand.items[1]
        return operand, SINK

    def immediate(self, operand: Operand, allowed: Collection[int] | None = None) -> int:
        if not isinstance(operand, Number) or operand.float_bits or not isinstance(operand.value, int):
            raise self.invalid("expected an integer constant")
        if allowed is not None and operand.value not in allowed:
            raise self.invalid(f"the constant {operand.value} is not allowed here")
        return operand.value

    def label(self, operand: Operand) -> None:
        if not isinstance(operand, Label):
            raise self.invalid(
                f"{operand.text} is not a label in scope" if isinstance(operand, Name) else "expected a label"
            )
        self.targets.append(operand.index)

    def source(self, operand: Operand, type_: str, relaxed: bool = False) -> Reader:
        """Reads `operand` as a `type_`. If `relaxed`, a wider register is cut short (ISA 9.4.1)."""
        dtype = dtype_of(type_)
        match operand:
            case Register():
                return self._register_reader(operand, type_, relaxed)
            case Number() if (bits := number_bits(operand, type_)) is not None:
                constant = np.frombuffer(bits.to_bytes(dtype.itemsize, "little"), dtype).reshape(1, 1)
                return lambda batch: constant
            case Not(inner) if type_ == "pred":
                predicate = self.source(inner, type_)
                return lambda batch: ~predicate(batch)
            case Group("{", (only,)):
                return self.source(only, type_, relaxed)
            case Symbol() if dtype.kind in "ui":
                address = _symbol_reader(operand)
                return lambda batch: address(batch).astype(dtype)
            case Sum(base, offset) if dtype.kind in "ui":
                start, plus = self.source(base, type_), self.source(Number(offset), type_)
                return lambda batch: start(batch) + plus(batch)
            case Name(text) if (register := special.find(text)) is not None and dtype.kind != "c":
                return lambda batch: register(batch).astype(dtype, copy=False)
            case Name(text) if special.is_unmodelled(text):
                raise self.unsupported(f"the value of {text} is not modelled")
        raise self._misfit(operand, f"a .{type_} operand")

    def _misfit(self, operand: Operand, wanted: str) -> InvalidPTX:
        if isinstance(operand, Name):
            return self.invalid(f"{operand.text} is not a declared register or variable")
        if isinstance(operand, Register):
            return self.invalid(f"{operand.name} has {operand.bits} bit(s), which does not fit {wanted}")
        return self.invalid(f"expected {wanted}")

    def _check_width(self, register: Register, type_: str, relaxed: bool) -> bool:
        """True if the register is wider than the type."""
        bits = TYPE_BITS[type_]
        if register.bits != bits and not (relaxed and 1 < bits < register.bits <= 64):
            raise self._misfit(register, f"a .{type_} operand")
        return register.bits != bits

    def _register_reader(self, register: Register, type_: str, relaxed: bool) -> Reader:
        slot, dtype = register.slot, dtype_of(type_)
        self.reads.append(slot)
        self._bits_read[slot] = max(self._bits_read.get(slot, 0), TYPE_BITS[type_])
        if self._check_width(register, type_, relaxed):
            wide = CELLS[register.bits // 8]
            return lambda batch: batch.read(slot, wide).astype(dtype)
        never_written = np.zeros((1, 1), dtype)

        def read(batch: Batch) -> Array:
            value = batch.registers[slot]
            if value is None:
                return never_written
            return value if value.dtype is dtype else value.view(dtype)

        return read

    def target(self, operand: Operand, type_: str, relaxed: bool = False) -> Writer:
        """Writes values of the size of `type_`. If `relaxed`, they are extended to a wider register."""
        if isinstance(operand, Group) and operand.bracket == "{" and len(operand.items) == 1:
            operand = operand.items[0]
        if operand == SINK:
            return lambda batch, lanes, value: None
        if not isinstance(operand, Register):
            raise self._misfit(operand, "a destination register")
        slot = operand.slot
        self.writes.append(slot)
        if self._check_width(operand, type_, relaxed):
            dtype, wide = dtype_of(type_), CELLS[operand.bits // 8]
            return lambda batch, lanes, value: batch.write(slot, lanes, value.view(dtype).astype(wide))
        return lambda batch, lanes, value: batch.write(slot, lanes, value)

    def sources(self, operand: Operand, type_: str, length: int, relaxed: bool = False) -> list[Reader]:
        return [self.source(item, type_, relaxed) for item in self.vector(operand, length)]

    def destinations(self, operand: Operand, type_: str, length: int, relaxed: bool = False) -> list[Writer]:
        return [self.target(item, type_, relaxed) for item in self.vector(operand, length)]

    def slots(self, *operands: Operand) -> list[int]:
        """The slot of each register in `operands`, with -1 for a constant or the sink."""
        items = [
            item
            for operand in operands
            for item in (operand.items if isinstance(operand, Group) else [operand])
        ]
        bare = [item.operand if isinstance(item, Not) else item for item in items]
        return [item.slot if isinstance(item, Register) else -1 for item in bare]

    def tracing(self, run: Run, inputs: Sequence[Operand], trace: Callable[..., Sequence[Mask]]) -> Run:
        """Adds a rule finer than "any undefined input spoils every result".

        `trace(batch, *undefined lanes of each input register)` gives those of each result register.
        """
        self.carries, results = self.slots(*inputs), self.slots(self.operands[0])

        def traced(batch: Batch, lanes: Mask) -> Outcome:
            if not batch.watchers or (found := undefined.carried(batch, self.carries)) is None:
                return run(batch, lanes)
            masks = trace(batch, *found[0])
            run(batch, lanes)
            undefined.mark(batch, results, masks, lanes, found[1])
            return None

        return traced

    def address(self, operand: Operand, space: str) -> Reader:
        """Reads `[base + offset]` as an address in `space`, which may be "generic"."""
        if not isinstance(operand, Address):
            raise self.invalid("expected an address in brackets")
        base, offset = operand.base, operand.offset
        if isinstance(base, Symbol) and space == "generic":
            offset += WINDOWS.get(base.space, 0)
        elif isinstance(base, Symbol) and base.space != space:
            raise self.invalid(f"{base.name} is in .{base.space} memory, not .{space}")
        if space == "shared" or space == self.space == "generic":
            self.points_to_shared(base)
        type_ = "u32" if isinstance(base, Register) and base.bits == 32 else "u64"
        return self.source(Sum(base, offset) if offset else base, type_)

    def points_to_shared(self, operand: Operand) -> None:
        """Confines the instruction's shared accesses to the variables that such operands come from."""
        self._variables.append(self.dataflow.shared_variables(operand))

    def shared_address(self, operand: Operand) -> Reader:
        """An address that must be in shared memory, whether or not the instruction says so."""
        if self.space != "generic":
            return self.address(operand, "shared")
        generic = self.address(operand, "generic")

        def read(batch: Batch) -> Array:
            address = generic(batch).astype(np.uint64, copy=False)
            return np.where(in_window(address, "shared"), address, np.uint64(NOT_SHARED))

        return read

    def compute(self, function: Callable[..., Any], result: str, *inputs: str, relaxed: bool = False) -> Run:
        """`d = function(a, b, ...)`, lane by lane."""
        destination, *operands = self.take(1 + len(inputs))
        write = self.target(destination, result, relaxed)
        reads = [
            self.source(operand, type_, relaxed) for operand, type_ in zip(operands, inputs, strict=True)
        ]
        self.computes = True
        return lambda batch, lanes: write(batch, lanes, function(*[read(batch) for read in reads]))


def _symbol_reader(symbol: Symbol) -> Reader:
    if symbol.space == "global":
        return lambda batch: np.full((1, 1), batch.launch.memory.symbols[symbol], np.uint64)
    address = np.full((1, 1), symbol.address % 2**63, np.int64)
    if symbol.space == "shared":
        return lambda batch: address + (special.cluster_rank(batch) << RANK_SHIFT)
    return lambda batch: address
