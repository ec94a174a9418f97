"""Comments in generated CUDA source that say where each line came from: writing them, and reading them.

    B_ptr[i] = x;  // from kernel.py:26 > parts.py:10      a Python line, and the `T.inline` body it calls
    // file kernel.py is "/home/me/kernel.py"              at the end, for each file
    // intrinsic tirx.cuda.x                               before the C++ that an intrinsic adds

Comments reach neither the PTX nor the cubin. They hold no Python text: that is read when it is quoted.
"""

import functools
import json
import linecache
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

INTRINSIC = "// intrinsic "
END_OF_INTRINSICS = "// end of intrinsics"

Place = tuple[str, int]  # a file and a line
Stack = tuple[Place, ...]  # a line of a kernel, then each inlined body that it leads to

_FROM = "  // from "
_STACK = re.compile(rf"{_FROM}([\w.~-]+:\d+(?: > [\w.~-]+:\d+)*)$")
_FILE = re.compile(r'^// file (\S+) is ("(?:[^"\\]|\\.)*")$', re.M)
_COMMENTS = re.compile(rf"{_STACK.pattern}|{_FILE.pattern}\n", re.M)
_LONGEST_QUOTE = 160


@dataclass(frozen=True, order=True)
class SourceLine:
    """A line of Python or of C++. `text` is empty if the source is not at hand."""

    file: str
    line: int
    text: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f": {self.text[:_LONGEST_QUOTE]}" if self.text else "")


def python_lines(stack: Stack) -> tuple[SourceLine, ...]:
    """With their text as TVMScript's parser read it, innermost first."""
    return tuple(SourceLine(file, n, linecache.getline(file, n).strip()) for file, n in reversed(stack))


def traceback(lines: Sequence[SourceLine]) -> str:
    """To follow a message: the innermost line, and the calls that led there."""
    return "".join(f"\n    from {line}" if n else f"\n  at {line}" for n, line in enumerate(lines))


def annotate(lines: Sequence[tuple[str, Stack]]) -> str:
    """Source text from its lines, each with the Python that it came from, if any."""
    labels: dict[str, str] = {}
    for file in dict.fromkeys(file for _, stack in lines for file, _ in stack):
        label = re.sub(r"[^\w.-]", "_", os.path.basename(file), flags=re.ASCII) or "_"
        labels[file] = f"{label}~{len(labels)}" if label in labels.values() else label
    commented = [
        text + _FROM + " > ".join(f"{labels[file]}:{n}" for file, n in stack) if stack else text
        for text, stack in lines
    ]
    files = [f"// file {label} is {json.dumps(file)}\n" for file, label in labels.items()]
    return "\n".join(commented) + "".join(files)


def without_python(source: str) -> str:
    """The source as it was before `annotate`."""
    return _COMMENTS.sub("", source)


class SourceMap:
    """The origins of the lines of one CUDA source, which count from 1."""

    def __init__(self, source: str) -> None:
        self.lines = source.split("\n")  # without the comments
        self.stacks: dict[int, Stack] = {}
        self.intrinsics: dict[int, str] = {}
        files = {label: json.loads(path) for label, path in _FILE.findall(source)}
        intrinsic = None
        for number, text in enumerate(self.lines, 1):
            if text.startswith((INTRINSIC, END_OF_INTRINSICS)):
                intrinsic = text.partition(INTRINSIC)[2]
            elif intrinsic:
                self.intrinsics[number] = intrinsic
            elif files and (match := _STACK.search(text)):
                places = [place.split(":") for place in match[1].split(" > ")]
                self.stacks[number] = tuple((files.get(label, label), int(n)) for label, n in places)
                self.lines[number - 1] = text[: match.start()]

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of(source: str) -> "SourceMap":
        return SourceMap(source)

    def text(self, line: int) -> str:
        return self.lines[line - 1].strip() if 0 < line <= len(self.lines) else ""

    def python(self, line: int) -> tuple[SourceLine, ...]:
        """The Python that a line came from, innermost first."""
        return python_lines(self.stacks.get(line, ()))
