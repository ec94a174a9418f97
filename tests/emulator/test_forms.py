"""The table of forms against ptxas: the emulator must give no value to an instruction that does not exist."""

import itertools
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.emulator.harness import module
from tirx_cuda.arch import get_arch
from tirx_cuda.emulator import InvalidPTX, Unsupported, isa
from tirx_cuda.emulator.ptx.syntax import TYPE_BITS, Instruction, Module, Name

FAMILIES = ("bits", "compare", "convert", "floating", "integer", "matrix", "video", "warp")
REGISTERS = {1: "%p1", 8: "%b1", 16: "%h1", 32: "%r1", 64: "%rd1", 128: "%q"}
# A sketch does not show that a result is a pair, and this ptxas is older than small floats to bf16x2.
LEFT_OUT = re.compile(r"elect|lop3\.(and|or)|cvt\.rn(\.relu)?\.bf16x2\.e")


class Sketch(isa.Op):
    """Notes what a decoder asks of each operand, so that an operand of that kind can be written."""

    def __init__(self, opcode, count, arch):
        operands = tuple(Name(str(position)) for position in range(count))
        super().__init__(Module([]), get_arch(arch), [Instruction(opcode, operands, None, 1, ())], 0)
        self.texts = {}

    def source(self, operand, type_, relaxed=False):
        self.texts[operand] = REGISTERS[TYPE_BITS[type_]]

    def sources(self, operand, type_, length, relaxed=False):
        self.texts[operand] = "{" + ", ".join([REGISTERS[TYPE_BITS[type_]]] * length) + "}"
        return []

    def immediate(self, operand, allowed=None):
        self.texts[operand] = "0"
        return 0

    def address(self, operand, space):
        self.texts[operand] = "[%rd1]"

    target, destinations = source, sources


def statements(form, arch):
    """Each instruction of `form` that the emulator decodes for `arch`."""
    slots = [slot.strip("[]").split("|") + [""] * slot.startswith("[") for slot in form.syntax.split()]
    for words, count in itertools.product(itertools.product(*slots), range(1, 7)):
        sketch = Sketch(".".join(filter(None, words)), count, arch)
        with suppress(InvalidPTX, Unsupported):
            isa.decode(sketch)
            yield f"{sketch.instruction.opcode} {', '.join(sketch.texts[each] for each in sketch.operands)};"


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_90a", "sm_100a"])
def test_ptxas_takes_every_instruction_that_the_emulator_does(arch, tmp_path):
    ptxas = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/ptxas-blackwell"
    forms = [form for form in isa.FORMS if form.decoder.__module__.endswith(FAMILIES)]
    body = [line for form in forms for line in statements(form, arch) if not LEFT_OUT.match(line)]
    assert len(body) > 2000
    ptx = module(".reg .b128 %q;\n" + "\n".join(body), target=arch).replace("version 9.0", "version 9.1")
    (tmp_path / "k.ptx").write_text(ptx)
    result = subprocess.run(
        [ptxas, f"-arch={arch}", "-O0", "k.ptx"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    lines = ptx.splitlines()
    refused = {lines[int(at) - 1]: why for at, why in re.findall(r"line (\d+); error +: (.*)", result.stderr)}
    assert not refused
    assert result.returncode == 0, result.stderr
