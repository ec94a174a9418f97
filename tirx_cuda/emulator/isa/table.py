"""The table of instruction forms.

A form's syntax is a list of slots, such as `add|sub [rn|rz] [ftz] f32`: `a|b` is a choice and
brackets mark an optional slot. An opcode matches if each of its modifiers fills a slot, so nothing
that a decoder has not been written for is ever ignored. As in ptxas, only the order of types, of
state spaces and of layouts matters. The N of a shape such as `m64nNk16` is any number.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from tirx_cuda.emulator.isa.op import SPACES, TYPES, Op
from tirx_cuda.emulator.machine.batch import Run
from tirx_cuda.emulator.machine.kernel import Step

Decoder: TypeAlias = Callable[[Op], Run]

_ORDERED = (TYPES, frozenset(SPACES), frozenset(("row", "col")))


@dataclass(frozen=True)
class Form:
    syntax: str
    since: str | None  # the oldest target that has it; or several, as in "sm_100f or sm_110f"
    decoder: Decoder

    def matches(self, modifiers: list[str]) -> bool:
        left = list(modifiers)
        for slot in self.syntax.split()[1:]:
            choices = re.compile(slot.strip("[]").replace("nN", r"n\d{1,3}"))
            found = next((word for word in left if choices.fullmatch(word) and _is_next(word, left)), None)
            if found is not None:
                left.remove(found)
            elif not slot.startswith("["):
                return False
        return not left


def _is_next(word: str, left: list[str]) -> bool:
    return not any(word in kind and not kind.isdisjoint(left[: left.index(word)]) for kind in _ORDERED)


FORMS: list[Form] = []


def form(*syntaxes: str, since: str | None = None) -> Callable[[Decoder], Decoder]:
    """Register a decoder for these forms."""

    def register(decoder: Decoder) -> Decoder:
        FORMS.extend(Form(syntax, since, decoder) for syntax in syntaxes)
        return decoder

    return register


def _named(name: str) -> list[Form]:
    return [form for form in FORMS if name in form.syntax.split()[0].split("|")]


@lru_cache(maxsize=4096)
def find(opcode: str) -> Form | None:
    name, *modifiers = opcode.split(".")
    return next((form for form in _named(name) if form.matches(modifiers)), None)


def decode(op: Op) -> Step:
    found = find(op.instruction.opcode)
    if found is None:
        scope = f"this form of {op.name}" if _named(op.name) else "the instruction"
        raise op.unsupported(
            f"{op.instruction.opcode}: {scope} is not modelled; docs/emulator-instructions.md lists what is"
        )
    if found.since and not any(map(op.arch.has, found.since.split(" or "))):
        raise op.invalid(f"{op.instruction.opcode} needs {found.since}, but the module's target is {op.arch}")
    return op.step(found.decoder(op))
