"""Parses PTX text into a `Module`. Names are left unresolved."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from tirx_cuda.emulator.ptx.constants import constant
from tirx_cuda.emulator.ptx.syntax import (
    TYPE_BITS,
    Address,
    Block,
    Declaration,
    Function,
    Group,
    Instruction,
    LabelDefinition,
    Location,
    Module,
    Name,
    Not,
    Number,
    Operand,
    Sum,
)
from tirx_cuda.emulator.ptx.tokens import END, Tokens, is_name
from tirx_cuda.inlining import locations

T = TypeVar("T")

_SPACES = (".reg", ".param", ".local", ".shared", ".global", ".const")
_LINKAGES = (".visible", ".extern", ".weak", ".common")
_TEXTURE_TYPES = (".texref", ".samplerref", ".surfref")
_MAX_PADDING = 1 << 20  # zeros that complete one row of an initializer


@lru_cache(maxsize=32)
def parse(text: str) -> Module:
    return _Parser(text).parse()


class _Parser:
    def __init__(self, text: str) -> None:
        self.module = Module(text.split("\n"))
        self.tokens = Tokens(text, self.module)
        self.location: Location = ()
        self.locations = locations(text)

    def parse(self) -> Module:
        tokens = self.tokens
        if tokens.peek() != ".version":
            raise tokens.unexpected("PTX text, which starts with '.version'")
        while tokens.peek() != END:
            self._top_level()
        if not self.module.target:
            raise tokens.error("the module has no '.target' directive")
        return self.module

    def _top_level(self) -> None:
        tokens, module = self.tokens, self.module
        exported = False
        while tokens.peek() in _LINKAGES:
            exported |= tokens.take() != ".extern"
        if tokens.accept(".version"):
            tokens.literal()
        elif tokens.accept(".target"):
            module.target_line = tokens.line
            module.target = self._separated(tokens.name)[0]
        elif tokens.accept(".address_size"):
            line = tokens.line
            if tokens.count() != 64:
                raise module.unsupported("only 64-bit addresses are modelled", line)
        elif tokens.peek() in (".entry", ".func"):
            self._function()
        elif tokens.peek() in _SPACES:
            module.variables += [replace(each, exported=exported) for each in self._declarations()]
        elif not self._annotation():
            raise tokens.unexpected("a directive")

    def _annotation(self) -> bool:
        """Take a directive that may stand anywhere and does not change what the code does."""
        tokens = self.tokens
        if tokens.accept(".file"):
            number = tokens.count()
            self.module.files[number] = tokens.take().strip('"')
            while tokens.accept(","):
                tokens.count()
        elif tokens.accept(".loc"):
            self._location()
        elif tokens.accept(".pragma") or tokens.accept(".alias"):
            tokens.skip_past(";")
        else:
            return tokens.accept(";")
        return True

    def _location(self) -> None:
        tokens = self.tokens
        self.location = self.locations.get(tokens.line, ())
        for _ in range(3):
            tokens.count()
        while tokens.accept(","):
            if tokens.accept("inlined_at"):
                for _ in range(3):
                    tokens.count()
            else:
                tokens.expect("function_name")
                tokens.take()
                if tokens.accept("+"):
                    tokens.count()

    def _separated(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.tokens.accept(","):
            items.append(item())
        return items

    def _until(self, closing: str, item: Callable[[], T]) -> list[T]:
        with self.tokens.nested():
            items = [] if self.tokens.peek() == closing else self._separated(item)
        self.tokens.expect(closing)
        return items

    def _function(self) -> None:
        tokens = self.tokens
        line, is_entry = tokens.line, tokens.take() == ".entry"
        results = self._parameters()
        name = tokens.name()
        parameters = self._parameters()
        attributes: dict[str, tuple[int, ...]] = {}
        while tokens.peek().startswith("."):
            if not self._annotation():
                key = tokens.take()[1:]
                attributes[key] = tuple(self._separated(tokens.count)) if tokens.peek()[:1].isdigit() else ()
        self.location = ()
        body = None if tokens.accept(";") else self._block()
        earlier = self.module.functions.get(name)
        if earlier is None or earlier.body is None:
            self.module.functions[name] = Function(
                name, line, is_entry, results, parameters, attributes, body
            )
        elif body is not None:
            raise tokens.error(f"{name} is already defined at line {earlier.line}")

    def _parameters(self) -> list[Declaration]:
        if not self.tokens.accept("("):
            return []
        return self._until(")", lambda: self._declarator(*self._qualifiers()))

    def _declarations(self) -> list[Declaration]:
        qualifiers = self._qualifiers()
        return self._until(";", lambda: self._declarator(*qualifiers))

    def _qualifiers(self) -> tuple[str, str, int, int]:
        """State space, type, vector length and alignment."""
        tokens = self.tokens
        if tokens.peek() not in _SPACES:
            raise tokens.unexpected("a state space such as '.param'")
        space, type_, vector, align, pointee = tokens.take()[1:], "", 1, 0, False
        while tokens.peek().startswith("."):
            word = tokens.peek()
            if word in _TEXTURE_TYPES:
                raise tokens.unsupported("textures are not modelled")
            if tokens.accept(".align"):
                value = tokens.count()
                if value.bit_count() != 1 or value > 1 << 16:
                    raise tokens.error("an alignment must be a power of two, at most 65536")
                align = align if pointee else value
            elif tokens.accept(".attribute"):
                tokens.skip_past(")")
            elif word[1:] in TYPE_BITS:
                type_ = tokens.take()[1:]
            elif word in (".v2", ".v4"):
                vector = int(tokens.take()[2:])
            elif word == ".ptr" or (pointee and word in _SPACES):
                pointee = tokens.accept(word)
            else:
                raise tokens.unexpected("a type")
        if not type_:
            raise tokens.unexpected("a type")
        return space, type_, vector, align

    def _declarator(self, space: str, type_: str, vector: int, align: int) -> Declaration:
        tokens = self.tokens
        line, name = tokens.line, tokens.name()
        copies = None
        if tokens.accept("<"):
            copies = tokens.count()
            tokens.expect(">")
        elements: int | None = 1
        shape = []
        while tokens.accept("["):
            length = None if tokens.peek() == "]" else tokens.whole(constant(tokens))
            if length is not None and length < 0:
                raise tokens.error("an array cannot have a negative length")
            elements = None if length is None or elements is None else elements * length
            shape.append(length or 0)
            tokens.expect("]")
        initializer = tuple(self._initializer([*shape, vector])) if tokens.accept("=") else ()
        return Declaration(name, space, type_, line, vector, align, elements, copies, initializer)

    def _row(self, shape: list[int]) -> list[Operand]:
        """An item of an initializer's list. As in C, zeros complete it if it is a list itself."""
        is_list, values = self.tokens.peek() == "{", self._initializer(shape)
        missing = math.prod(shape) - len(values) if is_list else 0
        if missing < 0:
            raise self.tokens.error("this row has more initial values than elements")
        if missing > _MAX_PADDING:
            raise self.tokens.unsupported(f"a row that lacks over {_MAX_PADDING} values is not modelled")
        return values + [Number(0)] * missing

    def _initializer(self, shape: list[int]) -> list[Operand]:
        tokens = self.tokens
        if tokens.accept("{"):
            return [value for row in self._until("}", lambda: self._row(shape[1:])) for value in row]
        if tokens.peek(1) == "(" and tokens.peek()[:2].lower() == "0x":
            raise tokens.unsupported("masked addresses in initializers are not modelled")
        if tokens.peek(1) == "(" and tokens.accept("generic"):
            tokens.expect("(")
            name = Name(tokens.name())
            tokens.expect(")")
            return [Group("generic", (self._displaced(name),))]
        return [self._operand()]

    def _block(self) -> Block:
        tokens, block = self.tokens, Block()
        tokens.expect("{")
        with tokens.nested():
            while not tokens.accept("}"):
                if tokens.peek() == "{":
                    block.statements.append(self._block())
                elif tokens.peek() in _SPACES or tokens.accept(".extern"):
                    block.statements += self._declarations()
                elif is_name(tokens.peek()) and tokens.peek(1) == ":":
                    block.statements.append(self._label())
                elif not self._annotation():
                    block.statements.append(self._instruction())
        return block

    def _label(self) -> LabelDefinition:
        tokens = self.tokens
        line, name = tokens.line, tokens.take()
        tokens.expect(":")
        if tokens.accept(".branchtargets"):
            return LabelDefinition(name, line, tuple(self._until(";", tokens.name)))
        if tokens.accept(".callprototype") or tokens.accept(".calltargets"):
            tokens.skip_past(";")
        return LabelDefinition(name, line)

    def _instruction(self) -> Instruction:
        tokens = self.tokens
        line = tokens.line
        guard: Operand | None = None
        if tokens.accept("@"):
            guard = Not(Name(tokens.name())) if tokens.accept("!") else Name(tokens.name())
        if not tokens.peek()[:1].isalpha():
            raise tokens.unexpected("an instruction")
        opcode = tokens.take()
        while tokens.peek()[:1] == "." and tokens.line == line and tokens.peek()[1:2].isalpha():
            opcode += tokens.take()
        operand = self._call_operand if opcode.split(".")[0] == "call" else self._operand
        return Instruction(opcode, tuple(self._until(";", operand)), guard, line, self.location)

    def _call_operand(self) -> Operand:
        return (
            Group("(", tuple(self._until(")", self._operand))) if self.tokens.accept("(") else self._operand()
        )

    def _operand(self) -> Operand:
        tokens = self.tokens
        if tokens.accept("{"):
            return Group("{", tuple(self._until("}", self._operand)))
        if tokens.accept("["):
            return self._address()
        if tokens.peek() == "!" and is_name(tokens.peek(1)):
            tokens.take()
            return Not(Name(tokens.take()))
        if not is_name(tokens.peek()) or tokens.peek() == "WARP_SZ":
            return constant(tokens)
        name = Name(tokens.take())
        if tokens.peek() == "[":
            raise tokens.unsupported(f"indexing is not modelled: write [{name.text}+bytes]")
        if tokens.accept("|"):
            return Group("|", (name, Name(tokens.name())))
        return self._displaced(name)

    def _displaced(self, name: Name) -> Operand:
        tokens = self.tokens
        return Sum(name, tokens.whole(constant(tokens))) if tokens.peek() in ("+", "-") else name

    def _address(self) -> Address:
        parts = self._until("]", self._operand)
        if not parts or not isinstance(parts[0], Name | Number | Sum):
            raise self.tokens.error("an address is a register, a variable or a number, plus an offset")
        base, *extras = parts
        if isinstance(base, Sum):
            return Address(base.base, base.offset, tuple(extras))
        return Address(base, 0, tuple(extras))
