"""A kernel's machine code, by the line of PTX that each instruction came from."""

import re
import struct
from collections import defaultdict
from typing import NamedTuple

from tirx_cuda.errors import BuildError

# For nvdisasm, besides the function's index.
OPTIONS = ("--print-line-info-ptx", "--print-instruction-encoding", "--no-dataflow")

_ITEM = re.compile(
    r'//## File "[^"]*", line (?P<line>\d+)|^(?P<label>[.$]\S+):'
    r"|/\*[0-9a-f]{4,}\*/\s+(?P<guard>@\S+\s+)?(?P<opcode>[\w.]+)(?P<operands>[^;]*);"
    r".*\n\s*/\* (?P<high>0x\w+)",
    re.M,
)
_TARGET = re.compile(r"`\((\S+)\)")
_REGISTER_COUNT = b"\x04\x2f\x08\x00"  # starts the attribute EIATTR_REGCOUNT
_SHORTEST_LOOP = 8  # a shorter stretch that always jumps back is a wait that was moved out of line
_NONE = 7


class Instruction(NamedTuple):
    """ptxas counts fixed latencies in `stall`, and tracks the others on six scoreboards."""

    position: int
    opcode: str
    stall: int
    sets: int | None  # the scoreboard that is busy until its result comes
    waits: int  # a mask of scoreboards
    loop: int | None  # the innermost that it is in

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]


def symbol_and_registers(cubin: bytes, entry: str) -> tuple[int, int]:
    """A kernel's index among the ELF file's symbols, and the registers that a thread starts with."""
    (table,), (size, count, names) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<3H", cubin, 58)
    sections = [struct.unpack_from("<II4QII", cubin, table + size * n) for n in range(count)]
    by_name = {
        cubin[(start := sections[names][4] + section[0]) : cubin.index(0, start)]: section
        for section in sections
    }
    if (text := by_name.get(f".text.{entry}".encode())) is None:
        raise BuildError(f"the cubin has no kernel called {entry}")
    symbol = text[7] & 0xFFFFFF
    at = cubin.index(_REGISTER_COUNT + struct.pack("<I", symbol), by_name[b".nv.info"][4])
    return symbol, struct.unpack_from("<I", cubin, at + 8)[0]


def parse(listing: str) -> dict[int, list[Instruction]]:
    """ptxas's own subroutines, such as the slow path of a division, are left out."""
    found: list[tuple[int, str, int]] = []
    labels: dict[str, int] = {}
    loops: list[tuple[int, int]] = []
    line = last_jump = 0
    is_internal = False
    for item in _ITEM.finditer(listing):
        if item["line"]:
            line = int(item["line"])
        elif label := item["label"]:
            labels[label] = len(found)
            is_internal = label.startswith("$__internal") or (is_internal and label.startswith(".L"))
        elif not is_internal and item["opcode"] != "NOP":
            target = _TARGET.search(item["operands"]) if item["opcode"].startswith("BRA") else None
            always = not item["guard"] and "P" not in item["operands"].partition("`")[0]
            if target and target[1] in labels and (not always or len(found) - last_jump > _SHORTEST_LOOP):
                loops.append((labels[target[1]], len(found) + 1))
            if always and (target or item["opcode"] == "EXIT"):
                last_jump = len(found)
            found.append((line, item["opcode"], int(item["high"], 16) >> 41))
    if not any(line for line, _, _ in found):
        raise BuildError("an estimate needs a cubin with line information; build it with -lineinfo")

    innermost: list[int | None] = [None] * len(found)
    for number, (start, end) in enumerate(sorted(loops, key=lambda loop: loop[0] - loop[1])):
        innermost[start:end] = [number] * (end - start)
    by_line = defaultdict(list)
    for position, (line, opcode, control) in enumerate(found):
        sets = None if control >> 5 & 7 == _NONE else control >> 5 & 7
        by_line[line].append(
            Instruction(position, opcode, control & 15, sets, control >> 11 & 63, innermost[position])
        )
    return dict(by_line)
