"""A stream of PTX tokens (PTX ISA 4)."""

import re

from tirx_cuda.emulator.faults import InvalidPTX, Unsupported
from tirx_cuda.emulator.ptx.syntax import Module, Number

_TOKEN = re.compile(
    r"""
      //[^\n]* | /\*.*?(?:\*/|\Z)
    | \.section\b[^{}]*\{[^{}]*\}           # debug information, skipped whole
    | "[^"\n]*"
    | [A-Za-z_$%][\w$]*(?:\.\w+(?:::\w+)*)*  # a name, or an opcode with its modifiers
    | 0[xXfFdDbB][0-9a-fA-F]+U?
    | (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?U?
    | \.\w+(?:::\w+)*
    | << | >> | [<>=!]= | && | \|\| | \n | [^\s\0]
    """,
    re.VERBOSE | re.DOTALL | re.ASCII,
)
END = ""
MAX_NESTING = 100


def is_name(token: str) -> bool:
    return token[:1].isalpha() or (token[:1] in ("_", "$", "%") and token not in ("$", "%"))


class Tokens:
    def __init__(self, text: str, module: Module) -> None:
        self.module = module
        self.tokens: list[str] = []
        self.lines: list[int] = []
        self.at = 0
        self.depth = 0
        line = 1
        for token in _TOKEN.findall(text):
            if token == "\n":
                line += 1
            elif token.startswith(("//", "/*", ".section")):
                line += token.count("\n")
            else:
                self.tokens.append(token)
                self.lines.append(line)
        self.tokens += [END] * 2
        self.lines += [self.lines[-1] if self.lines else 1] * 2

    @property
    def line(self) -> int:
        return self.lines[self.at]

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[self.at + ahead]

    def take(self) -> str:
        token = self.tokens[self.at]
        if token == END:
            raise self.error("the text ends in the middle of a statement")
        self.at += 1
        return token

    def accept(self, token: str) -> bool:
        found = self.tokens[self.at] == token
        self.at += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(f"'{token}'")

    def name(self) -> str:
        if not is_name(self.peek()):
            raise self.unexpected("a name")
        return self.take()

    def skip_past(self, token: str) -> None:
        while self.take() != token:
            pass

    def error(self, problem: str) -> InvalidPTX:
        return self.module.invalid(problem, self.line)

    def unsupported(self, problem: str) -> Unsupported:
        return self.module.unsupported(problem, self.line)

    def unexpected(self, wanted: str) -> InvalidPTX:
        found = "the end of the text" if self.peek() == END else repr(self.peek()[:40])
        return self.error(f"expected {wanted}, found {found}")

    def nested(self) -> "Tokens":
        """Use as `with tokens.nested():` around recursion, which bad input must not drive too deep."""
        return self

    def __enter__(self) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise self.error(f"brackets nest more than {MAX_NESTING} deep")

    def __exit__(self, *_: object) -> None:
        self.depth -= 1

    def count(self) -> int:
        """A plain non-negative integer."""
        return self.whole(self.literal())

    def whole(self, number: Number) -> int:
        if number.float_bits or not isinstance(number.value, int):
            raise self.error("expected an integer, found a floating-point number")
        return number.value

    def literal(self) -> Number:
        text = "32" if self.peek() == "WARP_SZ" else self.peek().removesuffix("U").lower()
        try:
            if text[:2] in ("0f", "0d") and len(text) == (10 if text[1] == "f" else 18):
                number = Number(int(text[2:], 16), 4 * (len(text) - 2))
            elif text[:2] in ("0x", "0b"):
                number = Number(int(text, 0))
            elif text.isdigit():
                number = Number(int(text, 8 if text[0] == "0" else 10))
            elif not is_name(text):
                number = Number(float(text))
            else:
                raise ValueError(text)
        except ValueError:
            raise self.unexpected("a number") from None
        if isinstance(number.value, int) and number.value >> 64:
            raise self.error("an integer constant must fit in 64 bits")
        unsigned = self.take().endswith("U") or (isinstance(number.value, int) and number.value >> 63)
        return Number(number.value, unsigned=True) if unsigned and not number.float_bits else number
