"""The loops in nvdisasm's listing of a kernel, and the arithmetic that their tensor-core instructions do."""

import re
from dataclasses import dataclass

_LINE = re.compile(
    r"^(?P<label>\.L_x_\d+):|^\s+/\*[0-9a-f]{4,}\*/\s+(?P<guard>@!?U?P\w+\s+)?(?P<text>.*?)\s*;", re.M
)


@dataclass(frozen=True)
class Loop:
    instructions: list[str]

    @property
    def flops(self) -> int:
        """Of one warp in one trip."""
        total = 0
        for text in self.instructions:
            if shape := re.match(r"[HIQ]GMMA\.(\d+)x(\d+)x(\d+)", text):
                total += 2 * int(shape[1]) * int(shape[2]) * int(shape[3]) // 4
            elif shape := re.match(r"[HIQ]MMA\.168(\d+)", text):
                total += 2 * 16 * 8 * int(shape[1])
        return total

    @property
    def multiplies(self) -> bool:
        """On tensor cores of any kind, or as a float32 GEMM does."""
        return bool(self.flops) or self.has("UTC") or sum("FFMA" in text for text in self.instructions) > 255

    def has(self, opcode: str) -> bool:
        return any(text.startswith(opcode) for text in self.instructions)


def instructions(sass: str) -> list[str]:
    lines = (line for line in _LINE.finditer(sass) if line["text"] not in (None, "NOP"))
    return [(line["guard"] or "") + line["text"] for line in lines]


def loops(sass: str) -> list[Loop]:
    """From each label to each later branch back to it, shortest first."""
    labels, listing, found = {}, [], []
    for line in _LINE.finditer(sass):
        if line["label"]:
            labels[line["label"]] = len(listing)
        elif line["text"] != "NOP":
            listing.append(line["text"])
            if line["text"] == "EXIT" and not line["guard"]:
                labels.clear()  # a branch back from beyond here is the retry of a wait, placed out of line
            target = re.match(r"BRA.*`\((.*)\)", line["text"])
            if target and target[1] in labels:
                found.append(Loop(listing[labels[target[1]] :]))
    return sorted(found, key=lambda loop: len(loop.instructions))


def main_loop(sass: str) -> Loop:
    """The shortest loop with tensor-core instructions: the innermost, and the one without a mask."""
    return next(loop for loop in loops(sass) if loop.flops)
