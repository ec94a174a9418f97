"""Resolves names to registers, variables and labels, scope by scope."""

from dataclasses import dataclass, field

from tirx_cuda.emulator.ptx.constants import number_bits
from tirx_cuda.emulator.ptx.layout import align_up
from tirx_cuda.emulator.ptx.syntax import (
    TYPE_BITS,
    Address,
    Declaration,
    Group,
    Module,
    Name,
    Not,
    Number,
    Operand,
    Pointer,
    Register,
    Sum,
    Symbol,
)


@dataclass
class Scope:
    parent: "Scope | None"
    declared: dict[str, Declaration] = field(default_factory=dict)
    bound: dict[str, Operand] = field(default_factory=dict)


class Names:
    """Hands out a register, or a place in memory, to each variable that a kernel uses."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.globals = Scope(None, {variable.name: variable for variable in module.variables})
        self.statics: dict[int, Symbol] = {}  # by declaration: every inlined copy shares these
        self.registers = 1  # slot 0 is the carry flag
        self.stack_top = 0
        self.local_bytes = 0

    def push(self, declaration: Declaration) -> Symbol:
        """A variable on the thread's stack."""
        symbol = symbol_of(declaration, "local")
        symbol.address = align_up(self.stack_top, symbol.align)
        self.stack_top = symbol.address + symbol.size
        self.local_bytes = max(self.local_bytes, self.stack_top)
        return symbol

    def function_address(self, name: str) -> Number:
        return Number(16 * (1 + list(self.module.functions).index(name)))

    def resolve(self, operand: Operand, scope: Scope, line: int) -> Operand:
        match operand:
            case Name(text):
                return self.lookup(text, scope, line)
            case Not(inner):
                return Not(self.resolve(inner, scope, line))
            case Sum(base, offset):
                return Sum(self.resolve(base, scope, line), offset)
            case Address(base, offset, extras):
                resolved = tuple(self.resolve(extra, scope, line) for extra in extras)
                return Address(self.resolve(base, scope, line), offset, resolved)
            case Group(bracket, items):
                return Group(bracket, tuple(self.resolve(item, scope, line) for item in items))
        return operand

    def lookup(self, name: str, innermost: Scope, line: int) -> Operand:
        """What `name` means; names that nothing declares are left for the decoder to judge."""
        scope: Scope | None = innermost
        while scope is not None:
            if name in scope.bound:
                return scope.bound[name]
            if declaration := _declaration_of(name, scope):
                is_register = declaration.space == "reg"
                bound = self.register(declaration, name) if is_register else self._static(declaration, scope)
                return scope.bound.setdefault(name, bound)
            scope = scope.parent
        if name in self.module.functions:
            return self.function_address(name)
        stem, dot, component = name.partition(".")
        if dot and len(component) == 1 and isinstance(vector := self.lookup(stem, innermost, line), Group):
            position = max("xyzw".find(component), "rgba".find(component))
            if 0 <= position < len(vector.items):
                return vector.items[position]
        return Name(name)

    def register(self, declaration: Declaration, name: str) -> Operand:
        first = self.registers
        self.registers += declaration.vector
        parts = tuple(
            Register(first + i, TYPE_BITS[declaration.type], name) for i in range(declaration.vector)
        )
        return parts[0] if len(parts) == 1 else Group("{", parts)

    def _static(self, declaration: Declaration, scope: Scope) -> Symbol:
        if id(declaration) in self.statics:
            return self.statics[id(declaration)]
        if declaration.space not in ("shared", "global", "const"):
            raise self.module.invalid(
                f"a .{declaration.space} variable must be inside a function", declaration.line
            )
        symbol = self.statics[id(declaration)] = symbol_of(declaration, declaration.space)
        symbol.dynamic = declaration.space == "shared" and declaration.elements is None
        symbol.contents = b"".join(
            self._initial_bytes(declaration, symbol, position, scope)
            for position in range(len(declaration.initializer))
        )
        if len(symbol.contents) > symbol.size:
            raise self.module.invalid(
                f"{symbol.name} has more initial values than elements", declaration.line
            )
        return symbol

    def _initial_bytes(self, declaration: Declaration, symbol: Symbol, position: int, scope: Scope) -> bytes:
        width, line = declaration.element_bytes, declaration.line
        value, generic = self.resolve(declaration.initializer[position], scope, line), False
        if isinstance(value, Group) and value.bracket == "generic":
            value, generic = value.items[0], True
        match value:
            case Number() as number if (bits := number_bits(number, declaration.type)) is not None:
                return bits.to_bytes(width, "little")
            case Symbol() as target if width == 8:
                symbol.pointers.append(Pointer(position * width, target, 0, generic))
            case Sum(Symbol() as target, offset) if width == 8:
                symbol.pointers.append(Pointer(position * width, target, offset, generic))
            case _:
                raise self.module.unsupported(f"this initializer of {symbol.name} is not modelled", line)
        return bytes(width)


def _declaration_of(name: str, scope: Scope) -> Declaration | None:
    if name in scope.declared:
        return scope.declared[name]
    # `%r1<4>` declares `%r10`, so every split of the trailing digits is a candidate.
    for split in range(len(name.rstrip("0123456789")), len(name)):
        family, index = scope.declared.get(name[:split] + "<>"), name[split:]
        if family and len(index) < 10 and str(int(index)) == index and int(index) < (family.copies or 0):
            return family
    return None


def symbol_of(declaration: Declaration, space: str) -> Symbol:
    natural = declaration.element_bytes * declaration.vector
    return Symbol(declaration.name, space, declaration.size, declaration.align or natural)
