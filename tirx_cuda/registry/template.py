"""A PTX template to a C++ `asm` statement: registers, constraint letters and predicates."""

import json
import math
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tirx_cuda.errors import RegistrationError
from tirx_cuda.registry.binding import Operand
from tirx_cuda.registry.effects import Effect, destinations, written_addresses
from tirx_cuda.registry.syntax import strip_comments
from tirx_cuda.registry.types import Pointer, Scalar

_NAME = re.compile(r"\$(?:(?P<dollar>\$)|\{(?P<braced>\w+)\}|(?P<plain>\w*))(?:\[(?P<index>\d+)\])?")
_DECLARES = re.compile(r"(?<![\w}])\.(?:reg|local|shared|param)\b|\w:(?!:)")
_AS_SHORT = re.compile(r"\.[bsu]16\b[\w.]*\s([^;{]*)")  # the operands of a 16-bit instruction
_UNSIGNED = {8: "unsigned char", 16: "unsigned short", 32: "unsigned", 64: "uint64_t"}
_LETTERS = {16: "h", 32: "r", 64: "l"}


class MissingRegister(RegistrationError):
    """A template names `$a[1]`, but this call's array is shorter."""


@dataclass(frozen=True)
class _Carrier:
    """How a value crosses into `asm`: its constraint letter, and the C++ type that the letter takes."""

    letter: str
    cuda: str
    put: str = "{}"
    take: str = "{}"


def _carrier(operand_type: Scalar | Pointer) -> _Carrier:
    if isinstance(operand_type, Pointer):
        space = operand_type.space
        if space == "shared":
            return _Carrier("r", "unsigned", "unsigned(__cvta_generic_to_shared({}))")
        return _Carrier("l", "uint64_t", f"__cvta_generic_to_{space}({{}})" if space else "{}")
    dtype = operand_type.dtype
    if dtype.kind == "bool":  # no letter takes a predicate; `_with_copies` converts inside the PTX
        return _Carrier("r", "unsigned", "unsigned({})", "{} != 0")
    if dtype.name in ("f32", "f64"):
        return _Carrier("f" if dtype.bits == 32 else "d", dtype.cuda)
    width = max(dtype.bits, 16)  # nor is there a letter for 8 bits; ld, st and cvt take wider registers
    if dtype.kind != "float":
        cuda = dtype.cuda if width == dtype.bits else "short"
        return _Carrier(_LETTERS[width], cuda, "{}" if width == dtype.bits else "short({})")
    bits = _UNSIGNED[dtype.bits]
    put, take = f"({_UNSIGNED[width]})tc_bits<{bits}>({{}})", f"tc_bits<{dtype.cuda}>(({bits}){{}})"
    return _Carrier(_LETTERS[width], _UNSIGNED[width], put, take)


@dataclass(frozen=True)
class _Register:
    element: str  # its C++ expression
    operand: Operand = field(compare=False)

    @property
    def is_predicate(self) -> bool:
        return isinstance(self.operand.type, Scalar) and self.operand.type.dtype.kind == "bool"

    @property
    def is_byte(self) -> bool:
        return isinstance(self.operand.type, Scalar) and self.operand.type.name == "e2m1x2"


def fill_attributes(template: str, attributes: Mapping[str, Any]) -> str:
    """Put compile-time attributes in as text, since they may choose the instruction."""

    def fill(match: re.Match[str]) -> str:
        value = attributes.get(match["braced"] or match["plain"])
        if value is None:
            return match[0]
        if isinstance(value, float) and not math.isfinite(value):
            return "0d" + struct.pack(">d", value).hex().upper()
        return str(int(value) if isinstance(value, bool) else value)

    return _NAME.sub(fill, strip_comments(template))


def statements(template: str, operands: Sequence[Operand], effect: Effect) -> list[str]:
    """The C++ that runs `template`, whose attributes are filled in, on variables named as `operands`."""
    if numbered := re.search(r"(?<!%)%\d+", template):
        raise RegistrationError(f"the template uses {numbered[0]}; name operands instead, as in $x and $out")
    template = re.sub(r"%%?", "%%", template)
    lookups = {match[0]: _lookup(match, operands) for match in _NAME.finditer(template)}
    named = {register for found in lookups.values() for register in found}
    everything = [_Register(element, operand) for operand in operands for element in operand.elements]
    for register in everything:
        if not register.operand.reads and register not in named:
            raise RegistrationError(f"the template never writes ${register.element}")
    _check_inputs_are_kept(template, lookups)
    _check_readonly(template, lookups)
    outputs = [r for r in everything if r.operand.writes]
    inputs = [r for r in everything if r in named and not r.operand.writes]
    numbers = {register: number for number, register in enumerate(outputs + inputs)}
    as_short = {r for use in _AS_SHORT.finditer(template) for r in _named_in(use[1], lookups)}
    copied = {r: n for r, n in numbers.items() if r.is_predicate or (r.is_byte and r not in as_short)}

    def spell(match: re.Match[str]) -> str:
        found = lookups[match[0]]
        text = ", ".join(f"tc_p{numbers[r]}" if r in copied else f"%{numbers[r]}" for r in found)
        is_array = found and found[0].operand.length and _index(match, found[0].operand) is None
        return f"{{{text}}}" if is_array and not _in_braces(template[: match.start()]) else text or "$"

    lines = _with_copies([line.strip() for line in _NAME.sub(spell, template).splitlines()], copied)
    if any(_DECLARES.search(line) for line in lines):
        lines = ["{", *lines, "}"]  # each inlined copy gets its own variables and labels
    # The compiler may give an output and an input one register, as for `x = f(x)` in a loop. That is safe
    # only in a single instruction, which reads before it writes.
    clobbers_early = template.count(";") > 1
    return _statement([line for line in lines if line], outputs, inputs, effect, clobbers_early)


def _check_inputs_are_kept(template: str, lookups: Mapping[str, list[_Register]]) -> None:
    """The compiler goes on using an input's register, so writing it would change the caller's value."""
    for opcode, destination in destinations(template):
        for match in _NAME.finditer(destination):
            for register in lookups[match[0]]:
                if not (register.operand.writes or register.is_predicate):  # a predicate is a copy
                    operand = register.operand
                    advice = "write a `.reg` of the template's own"
                    if isinstance(operand.type, Scalar):  # a pointer cannot be written
                        length = f"[{operand.length}]" if operand.length else ""
                        advice += f", or annotate {operand.name!r} as tc.inout[tc.{operand.type}{length}]"
                    raise RegistrationError(f"`{opcode}` writes {match[0]}, which is an input; {advice}")


def _check_readonly(template: str, lookups: Mapping[str, list[_Register]]) -> None:
    for opcode, address in written_addresses(template):
        for register in _named_in(address, lookups):
            if isinstance(register.operand.type, Pointer) and register.operand.type.readonly:
                raise RegistrationError(f"`{opcode}` writes through ${register.element}, which is readonly")


def _named_in(text: str, lookups: Mapping[str, list[_Register]]) -> list[_Register]:
    return [register for match in _NAME.finditer(text) for register in lookups.get(match[0], ())]


def _lookup(match: re.Match[str], operands: Sequence[Operand]) -> list[_Register]:
    """The registers that one `$name` stands for."""
    if match["dollar"]:
        return []
    name = match["braced"] or match["plain"]
    by_name = {operand.name: operand for operand in operands}
    operand = by_name.get(name)
    if operand is None and re.fullmatch(r"out\d+", name) and "out" in by_name and by_name["out"].length:
        operand = by_name["out"]  # an array of results answers to $out0 as a tuple does
    if operand is None:
        known = ", ".join(f"${known}" for known in by_name) or "none"
        advice = "; annotate a result, as in `-> tc.f32`" if name == "out" and "out0" not in by_name else ""
        raise RegistrationError(f"the template names ${name}, but its operands are {known}{advice}")
    index = _index(match, operand)
    if index is not None and index >= (operand.length or 0):
        raise MissingRegister(f"the template names {match[0]}, but ${operand.name} has no such register")
    return [_Register(e, operand) for e in (operand.elements if index is None else [operand.elements[index]])]


def _index(match: re.Match[str], operand: Operand) -> int | None:
    digits = match["index"] or (match["braced"] or match["plain"]).removeprefix(operand.name)
    return int(digits) if digits else None


def _in_braces(before: str) -> bool:
    """Whether the text so far ends inside a vector operand, as opposed to a `{ }` scope."""
    instruction = re.sub(r"^(?:[\s{}]|\w+:(?!:))*", "", before.rpartition(";")[2])
    return instruction.count("{") > instruction.count("}")


def _with_copies(lines: list[str], numbers: Mapping[_Register, int]) -> list[str]:
    """No constraint letter gives a predicate, or the 8-bit register that `cvt` needs for fp4."""
    before, after = [], []
    for register, number in numbers.items():
        copy, given = f"tc_p{number}", f"%{number}"
        if register.is_predicate:
            kind, read, write = "pred", f"setp.ne.u32 {copy}, {given}, 0;", f"selp.u32 {given}, 1, 0, {copy};"
        else:
            kind, read, write = "b8", f"cvt.u8.u16 {copy}, {given};", f"cvt.u16.u8 {given}, {copy};"
        before += [f".reg .{kind} {copy};", *[read] * register.operand.reads]
        after += [write] * register.operand.writes
    return before + lines + after


def _statement(
    lines: list[str], outputs: list[_Register], inputs: list[_Register], effect: Effect, clobbers_early: bool
) -> list[str]:
    before, after, written, read = [], [], [], []
    for number, register in enumerate(outputs):
        carrier, variable = _carrier(register.operand.type), register.element
        if carrier.put != "{}":
            variable = f"tc_r{number}"
            start = f" = {carrier.put.format(register.element)}" if register.operand.reads else ""
            before.append(f"{carrier.cuda} {variable}{start};")
            after.append(f"{register.element} = {carrier.take.format(variable)};")
        modifiers = ("+" if register.operand.reads else "=") + "&" * clobbers_early
        written.append(f'"{modifiers}{carrier.letter}"({variable})')
    for register in inputs:
        carrier = _carrier(register.operand.type)
        read.append(f'"{carrier.letter}"({carrier.put.format(register.element)})')

    # The colons always stand: without one, `%%` would reach the PTX unchanged.
    sections = [", ".join(written), ", ".join(read), *(['"memory"'] if effect >= Effect.READS else [])]
    text = "\n    ".join(json.dumps(f"{line}\n" if len(lines) > 1 else line) for line in lines or [""])
    keyword = "asm" if effect is Effect.PURE else "asm volatile"
    return [*before, f"{keyword}({text}{''.join(f' : {s}'.rstrip() for s in sections)});", *after]
