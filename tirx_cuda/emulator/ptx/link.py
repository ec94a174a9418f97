"""Turns an entry and the functions that it calls into one list of instructions with no names left.

Calls are inlined, so a thread's whole control state is one program counter. A call's `.param`
variables live in local memory, as the ABI allows. Recursion is unrolled to a bounded depth; a thread
that goes deeper is refused when it gets there.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from tirx_cuda.emulator.ptx.layout import align_up
from tirx_cuda.emulator.ptx.names import Names, Scope, symbol_of
from tirx_cuda.emulator.ptx.syntax import (
    TYPE_BITS,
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
    Operand,
    Register,
    Symbol,
)

T = TypeVar("T")

MAX_INSTRUCTIONS = 300_000
MAX_CALL_DEPTH = 32
MAX_RECURSIVE_COPIES = 256


@dataclass(frozen=True)
class Linked:
    instructions: list[Instruction]
    parameters: list[tuple[Declaration, Symbol]]
    symbols: list[Symbol]  # shared, global and constant variables in use
    variables: dict[str, int]  # numbers the module's global variables, in use or not
    registers: int
    local_bytes: int


@dataclass(frozen=True)
class _Frame:
    """One inlined copy of a function."""

    callers: tuple[str, ...]
    end: Label | None  # where `ret` goes; None in the kernel itself
    site: Instruction | None
    copies: int = MAX_RECURSIVE_COPIES  # how many more recursion may make below this one


def link(module: Module, entry: Function) -> Linked:
    return _Linker(module).link(entry)


class _Linker:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.names = Names(module)
        self.out: list[Instruction] = []

    def link(self, entry: Function) -> Linked:
        names = self.names
        scope, parameters, offset = Scope(names.globals), [], 0
        for parameter in entry.parameters:
            symbol = scope.bound[parameter.name] = symbol_of(parameter, "param")
            symbol.address = align_up(offset, symbol.align)
            offset = symbol.address + symbol.size
            parameters.append((parameter, symbol))
        self._block(entry.body or Block(), scope, _Frame((entry.name,), None, None))
        self.out.append(Instruction("exit", (), None, entry.line, (), implicit=True))
        symbols, variables = self._statics(entry), self._global_variables()
        return Linked(self.out, parameters, symbols, variables, names.registers, names.local_bytes)

    def _global_variables(self) -> dict[str, int]:
        """One that a function declares is renamed, as another function may have one of the same name."""
        declared = {each.name: each for each in self.module.variables if each.space == "global"}
        for function in self.module.functions.values():
            for position, each in enumerate(_statements(function.body, Declaration)):
                if each.space == "global":
                    name = f"{function.name}::{each.name}"
                    declared[name + f"#{position}" * (name in declared)] = each
        for name, declaration in declared.items():
            if (symbol := self.names.statics.get(id(declaration))) is not None:
                symbol.name = name
        return {name: position for position, name in enumerate(declared)}

    def _statics(self, entry: Function) -> list[Symbol]:
        """The static variables that an entry uses, in the order in which ptxas places shared ones."""
        variables, functions = self.module.variables, self.module.functions.values()
        declared = [
            *(variable for variable in variables if variable.exported),
            *_statements(entry.body, Declaration),
            *variables,
            *(found for function in functions for found in _statements(function.body, Declaration)),
        ]
        used = self.names.statics
        return [used[key] for key in dict.fromkeys(map(id, declared)) if key in used]

    def _block(self, block: Block, parent: Scope, frame: _Frame) -> None:
        scope, stack_top = Scope(parent), self.names.stack_top
        labels = self._labels(block, scope)
        for statement in block.statements:
            if isinstance(statement, Instruction):
                self._instruction(statement, scope, frame)
            elif isinstance(statement, Block):
                self._block(statement, scope, frame)
            elif isinstance(statement, LabelDefinition):
                labels[statement.name].index = len(self.out)
            elif statement.space in ("local", "param"):
                scope.bound[statement.name] = self.names.push(statement)
            else:
                scope.declared[statement.name + ("<>" if statement.copies is not None else "")] = statement
        self.names.stack_top = stack_top

    def _labels(self, block: Block, scope: Scope) -> dict[str, Label]:
        definitions = [s for s in block.statements if isinstance(s, LabelDefinition)]
        labels: dict[str, Label] = {}
        for definition in definitions:
            if definition.name in labels:
                raise self.module.invalid(f"label {definition.name} is defined twice", definition.line)
            scope.bound[definition.name] = labels[definition.name] = Label(definition.name)
        for table in (definition for definition in definitions if definition.branch_targets):
            targets = (self.names.lookup(name, scope, table.line) for name in table.branch_targets)
            scope.bound[table.name] = Group("{", tuple(targets))
        return labels

    def _instruction(self, instruction: Instruction, scope: Scope, frame: _Frame) -> None:
        line = instruction.line
        if len(self.out) > MAX_INSTRUCTIONS:
            problem = f"the kernel has over {MAX_INSTRUCTIONS} instructions once its calls are inlined"
            raise self.module.unsupported(problem, line)
        resolved = replace(
            instruction,
            operands=tuple(
                operand
                if instruction.name == "call" and self._names_function(operand)
                else self.names.resolve(operand, scope, line)
                for operand in instruction.operands
            ),
            guard=instruction.guard and self.names.resolve(instruction.guard, scope, line),
            location=instruction.location + (frame.site.location if frame.site else ()),
        )
        if instruction.name == "call":
            self._call(resolved, frame)
        elif instruction.name == "ret" and frame.end is not None:
            self.out.append(replace(resolved, operands=(frame.end,)))
        else:
            self.out.append(resolved)

    def _names_function(self, operand: Operand) -> bool:
        return isinstance(operand, Name) and operand.text in self.module.functions

    def _call(self, call: Instruction, frame: _Frame) -> None:
        """Inline a call, or leave it as `call name, (results), (arguments)` for the decoder."""
        results, callee, arguments = _parts_of_call(call)
        if isinstance(callee, Register):
            self._indirect_call(call, frame)
            return
        function = self.module.functions.get(callee.text) if isinstance(callee, Name) else None
        if function is None or function.is_entry:
            raise self.module.invalid("the target of this call is not a declared .func", call.line)
        if not _fits(function, results, arguments):
            raise self.module.invalid(f"this call does not match the signature of {function.name}", call.line)
        if function.name in frame.callers:
            # Each further copy shares what is left with the others that the caller may make.
            calls = [
                _parts_of_call(i)[1]
                for i in _statements(self.module.functions[frame.callers[-1]].body, Instruction)
                if i.name == "call"
            ]
            frame = replace(frame, copies=frame.copies // max(calls.count(callee), 1))
        if function.body is None or not frame.copies or len(frame.callers) > MAX_CALL_DEPTH:
            operands = (Name(function.name), Group("(", results), Group("(", arguments))
            self.out.append(replace(call, operands=operands))
        else:
            self._inline(call, function, results + arguments, frame)

    def _indirect_call(self, call: Instruction, frame: _Frame) -> None:
        """Try each function whose address is ever taken and whose signature fits."""
        results, pointer, arguments = _parts_of_call(call)
        out, done = self.out, Label("done")
        matches = self.names.register(Declaration("", "reg", "pred", call.line), "")

        def emit(opcode: str, *operands: Operand, guard: Operand | None = None) -> None:
            out.append(Instruction(opcode, operands, guard, call.line, call.location, implicit=True))

        if call.guard:
            emit("bra", done, guard=Not(call.guard))
        for name in self._address_taken:
            function, other = self.module.functions[name], Label("other")
            if function.body and _fits(function, results, arguments):
                emit("setp.eq.u64", matches, pointer, self.names.function_address(name))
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
            used += [
                x for i in _statements(function.body, Instruction) if i.name != "call" for x in i.operands
            ]
        named = {operand.text for operand in used if isinstance(operand, Name)}
        return sorted(name for name in named if name in functions and not functions[name].is_entry)

    def _inline(
        self, call: Instruction, function: Function, actuals: tuple[Operand, ...], frame: _Frame
    ) -> None:
        out = self.out
        start, end, after = Label("call"), Label("return"), Label("after")
        out.append(replace(call, operands=(start,)))
        out.append(Instruction("bra", (after,), None, call.line, call.location, implicit=True))
        start.index = len(out)

        scope, copies_back = Scope(self.names.globals), []
        for position, formal in enumerate(function.results + function.parameters):
            actual = actuals[position]
            if formal.space == "param":
                if not isinstance(actual, Symbol):
                    problem = "passing a register or a constant for a .param parameter is not modelled"
                    raise self.module.unsupported(problem, call.line)
                scope.bound[formal.name] = actual
                continue
            register = scope.bound[formal.name] = self.names.register(formal, formal.name)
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


def _statements(block: Block | None, kind: type[T]) -> Iterator[T]:
    for statement in block.statements if block else ():
        if isinstance(statement, Block):
            yield from _statements(statement, kind)
        elif isinstance(statement, kind):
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


def _fits(function: Function, results: tuple[Operand, ...], arguments: tuple[Operand, ...]) -> bool:
    return len(results) == len(function.results) and len(arguments) == len(function.parameters)


def _move(declaration: Declaration) -> str:
    vector = f".v{declaration.vector}" if declaration.vector > 1 else ""
    return "mov.pred" if declaration.type == "pred" else f"mov{vector}.b{TYPE_BITS[declaration.type]}"
