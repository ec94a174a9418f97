"""The little that we need to know of the syntax of PTX and C++, to read a body and to write one."""

import re
from collections.abc import Iterator
from typing import NamedTuple

QUOTED = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)'"""
COMMENT = r"//[^\n]*|/\*.*?\*/"

_QUOTED_OR_COMMENT = re.compile(f"({QUOTED})|{COMMENT}", re.S)
_INSTRUCTION = re.compile(
    r"""[\s{}]* (?:[\w$%=]+:(?!:)[\s{}]*)*                   # scopes and labels
        (?:@\s*!?\s*(?:\$\{\w+\}|[\w$%\[\]]+)\s+)?           # a guard
        ([a-z][\w.:]*) \s*
        (\{(?:\$\{\w+\}|[^}])*\}|(?:\s*\|\s*|[^,\s])*)       # a vector, or a word, or two as in `d|p`""",
    re.X,
)
# Those that Python allows as a parameter's name.
_CPP_KEYWORDS = frozenset(
    """
    alignas alignof and_eq asm auto bitand bitor bool case catch char char16_t char32_t compl const const_cast
    constexpr decltype default delete do double dynamic_cast enum explicit export extern false float friend
    goto inline int long mutable namespace new noexcept not_eq nullptr operator or_eq private protected public
    register reinterpret_cast short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true typedef typeid typename union unsigned using virtual void volatile wchar_t xor
    xor_eq
    """.split()  # noqa: SIM905
)


class Instruction(NamedTuple):
    opcode: str  # with its modifiers
    first_operand: str

    @property
    def mnemonic(self) -> str:
        return self.opcode.partition(".")[0]


def strip_comments(text: str) -> str:
    return _QUOTED_OR_COMMENT.sub(lambda match: match[1] or "", text)


def instructions(ptx: str) -> Iterator[Instruction]:
    """The instructions of a PTX template that has no comments. Declarations are left out."""
    for statement in ptx.split(";"):
        if match := _INSTRUCTION.match(statement):
            yield Instruction(match[1], match[2])


def cpp_name(name: str) -> str:
    """A parameter's name as a variable of C++, where `new` or `signed` would be a keyword."""
    return f"{name}_" if name in _CPP_KEYWORDS else name
