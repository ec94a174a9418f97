"""What the emulator raises."""

from typing import Any, Literal

from tirx_cuda.errors import Error, LaunchError

FaultKind = Literal[
    "out-of-bounds", "misaligned", "race", "deadlock", "uninitialized", "divergent-sync", "trap"
]


class KernelFault(Error):
    """The kernel has a bug of the given `kind`, which showed at PTX line `line`."""

    def __init__(self, kind: FaultKind, report: str, line: int) -> None:
        super().__init__(f"{kind}: {report}")
        self.kind = kind
        self.report = report
        self.line = line

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, self.report, self.line)


class _AtLine(Error):
    def __init__(self, problem: str, line: int, text: str = "") -> None:
        super().__init__(f"PTX line {line}: {problem}" + (f"\n    {text[:200]}" if text else ""))
        self.problem = problem
        self.line = line
        self.text = text

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problem, self.line, self.text)


class Unsupported(_AtLine):
    """PTX line `line` uses something that the emulator does not model."""


class InvalidPTX(_AtLine, LaunchError):
    """PTX line `line` is malformed."""
