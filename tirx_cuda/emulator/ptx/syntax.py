"""The syntax tree of a PTX module."""

from dataclasses import dataclass, field
from typing import TypeAlias

from tirx_cuda.emulator.faults import InvalidPTX, Unsupported

# Width in bits of every type that can be declared or can name an instruction's operand.
TYPE_BITS = {
    "pred": 1,
    **{f"{kind}{bits}": bits for kind in "bus" for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("e2m1x2",), 8),
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2", "e2m3x2", "e3m2x2", "ue8m0x2"), 16),
    **dict.fromkeys(("f32", "tf32", "f16x2", "bf16x2", "u16x2", "s16x2"), 32),
    **dict.fromkeys(("f64", "f32x2"), 64),
    "b128": 128,
}


@dataclass(frozen=True)
class Name:
    """An identifier, before linking; after it, only a special register or the sink `_`."""

    text: str


@dataclass(frozen=True)
class Number:
    value: int | float
    float_bits: int = 0  # 32 or 64 for the exact forms `0f...` and `0d...`, whose `value` is the bit pattern
    unsigned: bool = field(default=False, compare=False)  # an integer is a .u64, or else an .s64


@dataclass(frozen=True)
class Register:
    slot: int
    bits: int
    name: str


CARRY = Register(0, 1, "CC.CF")


@dataclass(eq=False)
class Label:
    name: str
    index: int = -1


@dataclass(eq=False)
class Symbol:
    """A variable in memory. `address` is relative to its state space."""

    name: str
    space: str
    size: int
    align: int
    dynamic: bool = False  # `.extern .shared`, sized by the launch
    address: int = 0
    contents: bytes = b""
    pointers: list["Pointer"] = field(default_factory=list)


@dataclass(frozen=True)
class Pointer:
    """The address of `target`, `plus` some bytes, at offset `at` of a variable's initial contents."""

    at: int
    target: Symbol
    plus: int
    generic: bool  # or else within the target's state space


@dataclass(frozen=True)
class Not:
    operand: "Operand"


@dataclass(frozen=True)
class Sum:
    """`name + 8`."""

    base: "Operand"
    offset: int


@dataclass(frozen=True)
class Address:
    """`[base + offset]`, or `[map, {x, y}]`."""

    base: "Operand"
    offset: int = 0
    extras: tuple["Operand", ...] = ()


@dataclass(frozen=True)
class Group:
    """A vector `{a, b}`, a pair `a|b`, a call's list `(a, b)`, or an initializer's `generic(a)`."""

    bracket: str
    items: tuple["Operand", ...]


Operand: TypeAlias = Name | Number | Register | Label | Symbol | Not | Sum | Address | Group

# (file number, line) from `.loc`, followed by those of the calls that it was inlined at
Location: TypeAlias = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Instruction:
    opcode: str
    operands: tuple[Operand, ...]
    guard: Operand | None
    line: int
    location: Location
    implicit: bool = False  # added by the linker, so not counted in a profile

    @property
    def name(self) -> str:
        """The opcode without its modifiers."""
        return self.opcode.partition(".")[0]


@dataclass(frozen=True)
class Declaration:
    name: str
    space: str
    type: str
    line: int
    vector: int = 1
    align: int = 0
    elements: int | None = 1  # None for `[]`
    copies: int | None = None  # `%r<12>`
    initializer: tuple[Operand, ...] = ()
    exported: bool = False  # `.visible`, `.weak` or `.common`

    @property
    def element_bytes(self) -> int:
        return max(TYPE_BITS[self.type] // 8, 1)

    @property
    def size(self) -> int:
        if self.elements is None:
            return len(self.initializer) * self.element_bytes
        return self.elements * self.vector * self.element_bytes


@dataclass(frozen=True)
class LabelDefinition:
    name: str
    line: int
    branch_targets: tuple[str, ...] = ()


@dataclass
class Block:
    statements: list["Instruction | Declaration | LabelDefinition | Block"] = field(default_factory=list)


@dataclass
class Function:
    name: str
    line: int
    is_entry: bool
    results: list[Declaration]
    parameters: list[Declaration]
    attributes: dict[str, tuple[int, ...]]  # `.reqntid 128, 1, 1`
    body: Block | None


@dataclass
class Module:
    lines: list[str]
    target: str = ""
    target_line: int = 1
    files: dict[int, str] = field(default_factory=dict)
    variables: list[Declaration] = field(default_factory=list)
    functions: dict[str, Function] = field(default_factory=dict)

    def text(self, line: int) -> str:
        """PTX line `line`, tidied for a message."""
        return " ".join(self.lines[line - 1].split()) if 0 < line <= len(self.lines) else ""

    def invalid(self, problem: str, line: int) -> InvalidPTX:
        return InvalidPTX(problem, line, self.text(line))

    def unsupported(self, problem: str, line: int) -> Unsupported:
        return Unsupported(problem, line, self.text(line))
