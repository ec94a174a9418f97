"""Turns an entry and the functions that it calls into one list of instructions with no names left.

Calls are inlined, so a thread's whole control state is one program counter. A call's `.param`
variables live in local memory, as the ABI allows. Recursion is unrolled to a bounded depth; a thread
that goes deeper is refused when it gets there.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from tirx_cuda.emulator.faults import InvalidPTX, Unsupported
from tirx_cuda.emulator.ptx.syntax import (
    TYPE_BITS,
    Address,
    Block,
    Declaration,
    Function,
    Group,
    Instruction,
    Label,
    LabelDefinition,
    Module,
    Name,
    Not,
    Number,
    Operand,
    Register,
    Sum,
    Symbol,
)

CARRY = Register(0, 1, "CC.CF")
MAX_INSTRUCTIONS = 300_000
MAX_CALL_DEPTH = 32
MAX_RECURSIVE_COPIES = 256


@dataclass
class Linked:
    instructions: list[Instruction] = field(default_factory=list)
    parameters: list[tuple[Declaration, Symbol]] = field(default_factory=list)
    symbols: list[Symbol] = field(default_factory=list)  # shared, global and constant variables in use
    registers: int = 1  # slot 0 is the carry flag
    local_bytes: int = 0


@dataclass
class _Scope:
    parent: "_Scope | None"
    declared: dict[str, Declaration] = field(default_factory=dict)
    bound: dict[str, Operand] = field(default_factory=dict)


@dataclass(frozen=True)
class _Frame:
    """One inlined copy of a function."""

    callers: tuple[str, ...]
    end: Label | None  # where `ret` goes; None in the kernel itself
    site: Instruction | None
    copies: int = MAX_RECURSIVE_COPIES  # how many more recursion may make below this one


def link(module: Module, entry: Function) -> Linked:
    return _Linker(module).link(entry)


def align_up(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment


class _Linker:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.out = Linked()
        self.globals = _Scope(None, {variable.name: variable for variable in module.variables})
        self.statics: dict[int, Symbol] = {}  # by declaration: every inlined copy shares these
        self.stack_top = 0

    def link(self, entry: Function) -> Linked:
        scope, offset = _Scope(self.globals), 0
        for parameter in entry.parameters:
            symbol = scope.bound[parameter.name] = _symbol(parameter, "param")
            symbol.address = align_up(offset, symbol.align)
            offset = symbol.address + symbol.size
            self.out.parameters.append((parameter, symbol))
        self._block(entry.body or Block(), scope, _Frame((entry.name,), None, None))
        self.out.instructions.append(Instruction("exit", (), None, entry.line, (), implicit=True))
        return self.out

    def _invalid(self, problem: str, line: int) -> InvalidPTX:
        return InvalidPTX(problem, line, self.module.text(line))

    def _block(self, block: Block, parent: _Scope, frame: _Frame) -> None:
        scope, stack_top = _Scope(parent), self.stack_top
        labels = self._labels(block, scope)
        for statement in block.statements:
            if isinstance(statement, Instruction):
                self._instruction(statement, scope, frame)
            elif isinstance(statement, Block):
                self._block(statement, scope, frame)
            elif isinstance(statement, LabelDefinition):
                labels[statement.name].index = len(self.out.instructions)
            elif statement.space in ("local", "param"):
                scope.bound[statement.name] = self._push(statement)
            else:
                scope.declared[statement.name + ("<>" if statement.copies is not None else "")] = statement
        self.stack_top = stack_top

    def _labels(self, block: Block, scope: _Scope) -> dict[str, Label]:
        definitions = [s for s in block.statements if isinstance(s, LabelDefinition)]
        labels: dict[str, Label] = {}
        for definition in definitions:
            if definition.name in labels:
                raise self._invalid(f"label {definition.name} is defined twice", definition.line)
            scope.bound[definition.name] = labels[definition.name] = Label(definition.name)
        for table in (definition for definition in definitions if definition.branch_targets):
            targets = (self._lookup(name, scope, table.line) for name in table.branch_targets)
            scope.bound[table.name] = Group("{", tuple(targets))
        return labels

    def _push(self, declaration: Declaration) -> Symbol:
        symbol = _symbol(declaration, "local")
        symbol.address = align_up(self.stack_top, symbol.align)
        self.stack_top = symbol.address + symbol.size
        self.out.local_bytes = max(self.out.local_bytes, self.stack_top)
        return symbol

    def _instruction(self, instruction: Instruction, scope: _Scope, frame: _Frame) -> None:
        line = instruction.line
        if len(self.out.instructions) > MAX_INSTRUCTIONS:
            problem = f"the kernel has over {MAX_INSTRUCTIONS} instructions once its calls are inlined"
            raise self._unsupported(problem, line)
        resolved = replace(
            instruction,
            operands=tuple(
                operand
                if _is_call(instruction) and self._names_function(operand)
                else self._resolve(operand, scope, line)
                for operand in instruction.operands
            ),
            guard=instruction.guard and self._resolve(instruction.guard, scope, line),
            location=instruction.location + (frame.site.location if frame.site else ()),
        )
        name = instruction.opcode.split(".")[0]
        if name == "call":
            self._call(resolved, frame)
        elif name == "ret" and frame.end is not None:
            self.out.instructions.append(replace(resolved, operands=(frame.end,)))
        else:
            self.out.instructions.append(resolved)

    def _names_function(self, operand: Operand) -> bool:
        return isinstance(operand, Name) and operand.text in self.module.functions

    def _unsupported(self, problem: str, line: int) -> Unsupported:
        return Unsupported(problem, line, self.module.text(line))

    def _call(self, call: Instruction, frame: _Frame) -> None:
        """Inline a call, or leave it as `call name, (results), (arguments)` for the decoder."""
        results, callee, arguments = _parts_of_call(call)
        if isinstance(callee, Register):
            self._indirect_call(call, frame)
            return
        function = self.module.functions.get(callee.text) if isinstance(callee, Name) else None
        if function is None or function.is_entry:
            raise self._invalid("the target of this call is not a declared .func", call.line)
        if (len(results), len(arguments)) != (len(function.results), len(function.parameters)):
            raise self._invalid(f"this call does not match the signature of {function.name}", call.line)
        if function.name in frame.callers:
            # Each further copy shares what is left with the others that the caller may make.
            calls = [
                _parts_of_call(i)[1]
                for i in _instructions(self.module.functions[frame.callers[-1]].body)
                if _is_call(i)
            ]
            frame = replace(frame, copies=frame.copies // max(calls.count(callee), 1))
        if function.body is None or not frame.copies or len(frame.callers) > MAX_CALL_DEPTH:
            operands = (Name(function.name), Group("(", results), Group("(", arguments))
            self.out.instructions.append(replace(call, operands=operands))
        else:
            self._inline(call, function, results + arguments, frame)

    def _indirect_call(self, call: Instruction, frame: _Frame) -> None:
        """Try each function whose address is ever taken and whose signature fits."""
        results, pointer, arguments = _parts_of_call(call)
        out, done = self.out.instructions, Label("done")
        matches = self._register(Declaration("", "reg", "pred", call.line), "")

        def emit(opcode: str, *operands: Operand, guard: Operand | None = None) -> None:
            out.append(Instruction(opcode, operands, guard, call.line, call.location, implicit=True))

        if call.guard:
            emit("bra", done, guard=Not(call.guard))
        for name in self._address_taken:
            function, other = self.module.functions[name], Label("other")
            if function.body and (len(function.results), len(function.parameters)) == (
                len(results),
                len(arguments),
            ):
                emit("setp.eq.u64", matches, pointer, self._function_address(name))
                emit("bra", other, guard=Not(matches))
                operands = (Group("(", results), Name(name), Group("(", arguments))
                self._call(replace(call, operands=operands, guard=None), frame)
                emit("bra", done)
                other.index = len(out)
        emit("trap")
        done.index = len(out)

    @cached_property
    def _address_taken(self) -> list[str]:
        functions = self.module.functions
        used = [value for variable in self.module.variables for value in variable.initializer]
        for function in functions.values():
            used += [x for i in _instructions(function.body) if not _is_call(i) for x in i.operands]
        return sorted(
            {
                x.text
                for x in used
                if isinstance(x, Name) and x.text in functions and not functions[x.text].is_entry
            }
        )

    def _function_address(self, name: str) -> Number:
        return Number(16 * (1 + list(self.module.functions).index(name)))

    def _inline(
        self, call: Instruction, function: Function, actuals: tuple[Operand, ...], frame: _Frame
    ) -> None:
        out = self.out.instructions
        start, end, after = Label("call"), Label("return"), Label("after")
        out.append(replace(call, operands=(start,)))
        out.append(Instruction("bra", (after,), None, call.line, call.location, implicit=True))
        start.index = len(out)

        scope, copies_back = _Scope(self.globals), []
        for position, formal in enumerate(function.results + function.parameters):
            actual = actuals[position]
            if formal.space == "param":
                if not isinstance(actual, Symbol):
                    problem = "passing a register or a constant for a .param parameter is not modelled"
                    raise self._unsupported(problem, call.line)
                scope.bound[formal.name] = actual
                continue
            register = scope.bound[formal.name] = self._register(formal, formal.name)
            move = Instruction(
                _move(formal), (register, actual), None, call.line, call.location, implicit=True
            )
            if position < len(function.results):
                copies_back.append(replace(move, operands=(actual, register)))
            else:
                out.append(move)

        self._block(
            function.body or Block(), scope, _Frame((*frame.callers, function.name), end, call, frame.copies)
        )
        end.index = len(out)
        out += copies_back
        after.index = len(out)

    def _resolve(self, operand: Operand, scope: _Scope, line: int) -> Operand:
        match operand:
            case Name(text):
                return self._lookup(text, scope, line)
            case Not(inner):
                return Not(self._resolve(inner, scope, line))
            case Sum(base, offset):
                return Sum(self._resolve(base, scope, line), offset)
            case Address(base, offset, extras):
                resolved = tuple(self._resolve(extra, scope, line) for extra in extras)
                return Address(self._resolve(base, scope, line), offset, resolved)
            case Group(bracket, items):
                return Group(bracket, tuple(self._resolve(item, scope, line) for item in items))
        return operand

    def _lookup(self, name: str, innermost: _Scope, line: int) -> Operand:
        """What `name` means; names that nothing declares are left for the decoder to judge."""
        scope: _Scope | None = innermost
        while scope is not None:
            if name in scope.bound:
                return scope.bound[name]
            if declaration := _declaration_of(name, scope):
                is_register = declaration.space == "reg"
                bound = self._register(declaration, name) if is_register else self._static(declaration, scope)
                return scope.bound.setdefault(name, bound)
            scope = scope.parent
        if name in self.module.functions:
            return self._function_address(name)
        stem, dot, component = name.partition(".")
        if dot and len(component) == 1 and isinstance(vector := self._lookup(stem, innermost, line), Group):
            position = max("xyzw".find(component), "rgba".find(component))
            if 0 <= position < len(vector.items):
                return vector.items[position]
        return Name(name)

    def _register(self, declaration: Declaration, name: str) -> Operand:
        first = self.out.registers
        self.out.registers += declaration.vector
        parts = tuple(
            Register(first + i, TYPE_BITS[declaration.type], name) for i in range(declaration.vector)
        )
        return parts[0] if len(parts) == 1 else Group("{", parts)

    def _static(self, declaration: Declaration, scope: _Scope) -> Symbol:
        if id(declaration) in self.statics:
            return self.statics[id(declaration)]
        if declaration.space not in ("shared", "global", "const"):
            raise self._invalid(
                f"a .{declaration.space} variable must be inside a function", declaration.line
            )
        symbol = self.statics[id(declaration)] = _symbol(declaration, declaration.space)
        symbol.dynamic = declaration.space == "shared" and declaration.elements is None
        self.out.symbols.append(symbol)
        symbol.contents = b"".join(
            self._initial_bytes(declaration, symbol, position, scope)
            for position in range(len(declaration.initializer))
        )
        if len(symbol.contents) > symbol.size:
            raise self._invalid(f"{symbol.name} has more initial values than elements", declaration.line)
        return symbol

    def _initial_bytes(self, declaration: Declaration, symbol: Symbol, position: int, scope: _Scope) -> bytes:
        width, line = declaration.element_bytes, declaration.line
        match self._resolve(declaration.initializer[position], scope, line):
            case Number() as number if (bits := number_bits(number, declaration.type)) is not None:
                return bits.to_bytes(width, "little")
            case Symbol() as target if width == 8:
                symbol.pointers.append((position * width, target, 0))
            case Sum(Symbol() as target, offset) if width == 8:
                symbol.pointers.append((position * width, target, offset))
            case _:
                raise self._unsupported(f"this initializer of {symbol.name} is not modelled", line)
        return bytes(width)


def _is_call(instruction: Instruction) -> bool:
    return instruction.opcode.split(".")[0] == "call"


def _instructions(block: Block | None) -> Iterator[Instruction]:
    for statement in block.statements if block else ():
        if isinstance(statement, Block):
            yield from _instructions(statement)
        elif isinstance(statement, Instruction):
            yield statement


def _parts_of_call(call: Instruction) -> tuple[tuple[Operand, ...], Operand, tuple[Operand, ...]]:
    """Results, callee and arguments; either list may be left out."""
    match call.operands:
        case (Group("(", results), callee, Group("(", arguments), *_):
            return results, callee, arguments
        case (Group("(", results), callee, *_):
            return results, callee, ()
        case (callee, Group("(", arguments), *_):
            return (), callee, arguments
    return (), next(iter(call.operands), Name("_")), ()


def number_bits(number: Number, type_: str) -> int | None:
    """The bit pattern of a constant as an operand of `type_`, or None if it cannot be one."""
    bits, value = TYPE_BITS[type_], number.value
    if type_ == "pred":
        return int(value != 0)
    if number.float_bits == bits:
        return int(value)
    if isinstance(value, int) and not number.float_bits:
        return value % (1 << bits) if type_ not in ("f32", "f64") else _float_bits(value, bits)
    if type_ not in ("f32", "f64", "b32", "b64"):
        return None
    if number.float_bits:
        layout = "<f" if number.float_bits == 32 else "<d"
        (value,) = struct.unpack(layout, int(value).to_bytes(number.float_bits // 8, "little"))
    return _float_bits(value, bits)


def _float_bits(value: float, bits: int) -> int:
    try:
        return int.from_bytes(struct.pack("<f" if bits == 32 else "<d", value), "little")
    except (OverflowError, struct.error):
        return 0xFF800000 if value < 0 else 0x7F800000


def _declaration_of(name: str, scope: _Scope) -> Declaration | None:
    if name in scope.declared:
        return scope.declared[name]
    # `%r1<4>` declares `%r10`, so every split of the trailing digits is a candidate.
    for split in range(len(name.rstrip("0123456789")), len(name)):
        family, index = scope.declared.get(name[:split] + "<>"), name[split:]
        if family and len(index) < 10 and str(int(index)) == index and int(index) < (family.copies or 0):
            return family
    return None


def _symbol(declaration: Declaration, space: str) -> Symbol:
    natural = declaration.element_bytes * declaration.vector
    return Symbol(declaration.name, space, declaration.size, declaration.align or natural)


def _move(declaration: Declaration) -> str:
    return "mov.pred" if declaration.type == "pred" else f"mov.b{TYPE_BITS[declaration.type]}"
