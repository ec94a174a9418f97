"""Where the values of a linked kernel come from and go to, without regard to the order of instructions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from tirx_cuda.emulator.ptx.syntax import (
    Address,
    Group,
    Instruction,
    Label,
    Not,
    Operand,
    Register,
    Sum,
    Symbol,
)

# Stand for the origins that are no variable.
LOADED = Symbol("a pointer loaded from memory", "unknown", 0, 1)
_NOT_SHARED = Symbol("anything but a shared variable", "unknown", 0, 1)


def _leaves(operands: Iterable[Operand]) -> Iterator[Register | Symbol]:
    for operand in operands:
        match operand:
            case Register() | Symbol():
                yield operand
            case Group(_, items):
                yield from _leaves(items)
            case Not(inner) | Sum(inner, _) | Address(inner, _, _):
                yield from _leaves([inner])


def registers_in(operands: Iterable[Operand]) -> list[Register]:
    return [leaf for leaf in _leaves(operands) if isinstance(leaf, Register)]


def _results(instruction: Instruction) -> list[Register]:
    first = instruction.operands[:1]
    return [] if any(isinstance(operand, Address) for operand in first) else registers_in(first)


def _loads(instruction: Instruction) -> bool:
    """Whether its result comes from memory. A kernel's parameter counts as its own origin."""
    places = [operand.base for operand in instruction.operands if isinstance(operand, Address)]
    is_parameter = ".param" in instruction.opcode and not any(
        isinstance(place, Symbol) and place.space == "local" for place in places
    )
    return bool(places) and not is_parameter


def _spread(sets: dict[int, set[Symbol]], edges: dict[int, list[int]], changed: list[int]) -> None:
    while changed:
        source = changed.pop()
        for target in edges[source]:
            if not sets[source] <= sets[target]:
                sets[target] |= sets[source]
                changed.append(target)


class Dataflow:
    """Registers are named by slot."""

    def __init__(self, program: Sequence[Instruction]) -> None:
        self.program = program

    def origins(self, operand: Operand) -> set[Symbol]:
        """The variables and parameters that `operand` may be computed from."""
        found: set[Symbol] = set()
        for leaf in _leaves([operand]):
            found |= {leaf} if isinstance(leaf, Symbol) else self._origins[leaf.slot]
        return found

    def shared_variables(self, operand: Operand) -> set[Symbol]:
        """The shared variables that `operand` must point into; none if that is not known."""
        origins = self.origins(operand)
        return set() if _NOT_SHARED in origins else {found for found in origins if found.space == "shared"}

    def targets(self, place: Address, is_tensor_map: bool) -> set[Symbol]:
        """The origins of the memory at `place`, or of the tensor that the map at `place` describes."""
        origins = self.origins(place)
        if is_tensor_map and any(origin.space != "param" or origin.size <= 8 for origin in origins):
            origins.add(LOADED)  # the map is not itself a parameter
        return origins

    def is_used(self, index: int) -> bool:
        return any(result.slot in self._read for result in _results(self.program[index]))

    def is_compared(self, index: int) -> bool:
        """Whether the result of an instruction may decide a predicate."""
        return any(result.slot in self._compared for result in _results(self.program[index]))

    def is_polled(self, index: int) -> bool:
        """Whether a load is in a loop that stores nothing, but reads its address again and tests it."""
        loops = [self.program[start:end] for start, end in self._loops if start <= index < end]
        if not loops or not self.is_compared(index):
            return False
        address = set(registers_in(self.program[index].operands[1:2]))
        return all(
            inner.name != "st" and address.isdisjoint(_results(inner)) for inner in min(loops, key=len)
        )

    def is_tested(self, index: int) -> bool:
        """Whether a result is compared, or is stored to shared memory as it is, for others to compare."""
        results = _results(self.program[index])
        return self.is_compared(index) or any(result.slot in self._relayed for result in results)

    def is_guess(self, index: int) -> bool:
        """Whether a load only peeks at what an atomic then reads for itself, as before a CAS loop."""
        load = self.program[index]
        if any(result.slot in self._expected for result in _results(load)):
            return True
        later = (self._conditional_atomics.get(place, -1) > index for place in load.operands[1:2])
        return any(later) and self.is_compared(index)

    @cached_property
    def _computations(self) -> list[tuple[Instruction, list[Register], list[Register | Symbol]]]:
        """Each instruction that has results, with those and with what they are computed from."""
        return [
            (instruction, results, [] if _loads(instruction) else list(_leaves(instruction.operands[1:])))
            for instruction in self.program
            if (results := _results(instruction))
        ]

    @cached_property
    def _origins(self) -> dict[int, set[Symbol]]:
        origins: dict[int, set[Symbol]] = defaultdict(set)
        edges: dict[int, list[int]] = defaultdict(list)
        for instruction, results, inputs in self._computations:
            slots = [result.slot for result in results if result.bits > 1]
            for leaf in inputs:
                if isinstance(leaf, Register):
                    edges[leaf.slot] += slots
                else:
                    for slot in slots:
                        origins[slot].add(leaf)
            if not inputs and results[0].bits >= 64 and _loads(instruction):
                for slot in slots:
                    origins[slot].add(LOADED)
        _spread(origins, edges, list(origins))

        def is_shared(leaves: Iterable[Register | Symbol]) -> bool:
            found = ({leaf} if isinstance(leaf, Symbol) else origins[leaf.slot] for leaf in leaves)
            return any(origin.space == "shared" for some in found for origin in some)

        # A register may hold a shared variable's address on one path, and some other on another.
        mixed = []
        for instruction, results, inputs in self._computations:
            if is_shared(results):
                selects = instruction.name in ("selp", "slct")
                choices = [_leaves([choice]) for choice in instruction.operands[1:3]] if selects else []
                if not all(map(is_shared, [inputs, *choices])):
                    mixed += [result.slot for result in results]
        for slot in mixed:
            origins[slot].add(_NOT_SHARED)
        _spread(origins, edges, mixed)
        return origins

    def _feeding(self, registers: list[Register]) -> set[int]:
        found = {register.slot for register in registers}
        pending = list(found)
        while pending:
            fresh = self._inputs[pending.pop()] - found
            found |= fresh
            pending += fresh
        return found

    @cached_property
    def _inputs(self) -> dict[int, set[int]]:
        slots: dict[int, set[int]] = defaultdict(set)
        for _, results, inputs in self._computations:
            for result in results:
                slots[result.slot].update(leaf.slot for leaf in inputs if isinstance(leaf, Register))
        return slots

    @cached_property
    def _read(self) -> set[int]:
        return {
            register.slot
            for instruction in self.program
            for register in registers_in(instruction.operands[bool(_results(instruction)) :])
        }

    @cached_property
    def _compared(self) -> set[int]:
        tests = (instruction for instruction in self.program if instruction.name in ("setp", "set"))
        return self._feeding([register for test in tests for register in registers_in(test.operands[1:])])

    @cached_property
    def _expected(self) -> set[int]:
        """What the value that some `atom.cas` expects is made from."""
        swaps = (instruction for instruction in self.program if ".cas" in instruction.opcode)
        expected = [register for swap in swaps for register in registers_in(swap.operands[2:3])]
        return self._feeding(expected) if expected else set()

    @cached_property
    def _relayed(self) -> set[int]:
        stores = (each for each in self.program if each.name == "st" and ".shared" in each.opcode)
        return {register.slot for store in stores for register in registers_in(store.operands[1:])}

    @cached_property
    def _conditional_atomics(self) -> dict[Operand, int]:
        """For each address that an atomic may or may not change, the last instruction that does so."""
        return {
            operand: index
            for index, instruction in enumerate(self.program)
            if instruction.name in ("atom", "red")
            and {"cas", "min", "max", "or", "and", "exch"}.intersection(instruction.opcode.split("."))
            for operand in instruction.operands
            if isinstance(operand, Address)
        }

    @cached_property
    def _loops(self) -> list[tuple[int, int]]:
        return [
            (target.index, index)
            for index, instruction in enumerate(self.program)
            for target in instruction.operands[:1]
            if instruction.name == "bra" and isinstance(target, Label) and target.index <= index
        ]
