"""Writes docs/emulator-instructions.md from the emulator's own tables.

python -m scripts.gen_emulator_instructions
"""

import sys
from pathlib import Path

from tirx_cuda.emulator import isa
from tirx_cuda.emulator.isa import special

PAGE = Path(__file__).parents[1] / "docs" / "emulator-instructions.md"
INTRODUCTION = """\
# Instructions that the emulator models

Generated from the emulator's tables by `python -m scripts.gen_emulator_instructions`; do not edit.

Each line is one form: the name, then its modifiers, which PTX joins with dots. `a|b` is a choice,
brackets mark what is optional, and the `N` of a shape is a number. A comment gives the oldest target
on which the form is accepted. Any other instruction or modifier raises `Unsupported`.
[emulator.md](emulator.md#what-is-not-modelled) says what is left out.
"""


def render() -> str:
    families: dict[str, list[str]] = {}
    for form in isa.FORMS:
        line = form.syntax + (f"  // {form.since}" if form.since else "")
        families.setdefault(form.decoder.__module__, []).append(line)
    sections = [INTRODUCTION]
    for module, lines in sorted(families.items()):
        title = sys.modules[module].__doc__.splitlines()[0].removesuffix(".")
        sections.append(f"## {title}\n\n```text\n" + "\n".join(sorted(lines)) + "\n```\n")
    registers = {
        name.removesuffix(".x") for name in (*special.FIXED, *special.CLOCKS) if name[-2:] not in (".y", ".z")
    }
    sections.append("## Special registers\n\n" + ", ".join(f"`{name}`" for name in sorted(registers)) + "\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render())
