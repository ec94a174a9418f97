"""What the emulator raises."""

from typing import Any, Literal

from tirx_cuda.errors import Error, LaunchError
from tirx_cuda.source_map import SourceLine

FaultKind = Literal[
    "out-of-bounds", "misaligned", "race", "deadlock", "uninitialized", "divergent-sync", "trap"
]


class KernelFault(Error):
    """The kernel has a bug of the given `kind`, which showed at PTX line `line`.

    `python` is the Python line, if the kernel has one. Then the C++ and the PTX are only in `details`.
    """

    def __init__(
        self, kind: FaultKind, report: str, line: int, python: SourceLine | None = None, details: str = ""
    ) -> None:
        super().__init__(f"{kind}: {report}")
        self.kind = kind
        self.report = report
        self.line = line
        self.python = python
        self.details = details

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, self.report, self.line, self.python, self.details)


class _AtLine(Error):
    def __init__(self, problem: str, line: int, text: str = "") -> None:
        super().__init__(f"PTX line {line}: {problem}" + (f"\n    {text[:200]}" if text else ""))
        self.problem = problem
        self.line = line
        self.text = text

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problem, self.line, self.text), {"args": self.args}


class Unsupported(_AtLine):
    """PTX line `line` uses something that the emulator does not model."""


class InvalidPTX(_AtLine, LaunchError):
    """PTX line `line` is malformed."""
