"""The Python, C++ and PTX lines of a kernel's steps, as faults and profiles show them."""

from collections.abc import Sequence
from typing import NamedTuple

from tirx_cuda.emulator.faults import FaultKind, KernelFault
from tirx_cuda.emulator.machine.kernel import Kernel
from tirx_cuda.emulator.ptx.syntax import Location
from tirx_cuda.source_map import SourceLine, SourceMap, traceback


class Lines(NamedTuple):
    """Where one instruction came from, innermost first."""

    cuda: tuple[SourceLine, ...]
    python: tuple[SourceLine, ...]
    intrinsic: str | None


class Places:
    def __init__(self, kernel: Kernel, source: SourceMap) -> None:
        self._kernel, self.source = kernel, source
        self._lines: dict[Location, Lines] = {}

    def lines(self, pc: int) -> Lines:
        location = self._kernel.steps[pc].instruction.location
        if location not in self._lines:
            files, source = self._kernel.module.files, self.source
            own = location[-1][0] if location else None  # the given source is not that of inlined headers
            cuda = [SourceLine(files.get(f, "?"), n, source.text(n) if f == own else "") for f, n in location]
            numbers = [n for file, n in location if file == own]
            python = [line for n in numbers for line in source.python(n)]
            intrinsic = next(filter(None, map(source.intrinsics.get, reversed(numbers))), None)
            self._lines[location] = Lines(tuple(cuda), tuple(python), intrinsic)
        return self._lines[location]

    def authored(self, pc: int) -> SourceLine | None:
        """The innermost Python line, or for a kernel written in C++ the outermost line."""
        lines = self._nearest(pc)
        return lines.python[0] if lines.python else lines.cuda[-1] if lines.cuda else None

    def fault(
        self, kind: FaultKind, problem: str, pc: int, also: Sequence[tuple[str, int]], advice: str
    ) -> KernelFault:
        parts = [(f"{problem}, in {self._kernel.entry.name}", pc), *also]
        ending = [advice] if advice else []
        brief = "\n".join([*(words + self._brief(at) for words, at in parts), *ending])
        whole = "\n".join([*(words + self._python(at) + self._generated(at) for words, at in parts), *ending])
        python = next(iter(self._nearest(pc).python), None)
        line = self._kernel.steps[pc].instruction.line
        return KernelFault(kind, brief, line, python, whole if whole != brief else "")

    def _nearest(self, pc: int) -> Lines:
        """NVRTC gives no line to an instruction that it has merged from several."""
        steps = (*range(pc, -1, -1), *range(pc, len(self._kernel.steps))) if self.source.stacks else ()
        return next((lines for lines in map(self.lines, steps) if lines.python), self.lines(pc))

    def _python(self, pc: int) -> str:
        lines = self.lines(pc)
        if not lines.python:
            return traceback(self._nearest(pc).python).replace("at", "near", 1)
        inside = f"\n  in T.{lines.intrinsic.removeprefix('tirx.')}" if lines.intrinsic else ""
        return inside + traceback(lines.python)

    def _brief(self, pc: int) -> str:
        """Generated code is shown only if there is no Python to quote."""
        is_quoted = any(line.text for line in self.lines(pc).python)
        return self._python(pc) + ("" if is_quoted else self._generated(pc))

    def _generated(self, pc: int) -> str:
        line, cuda = self._kernel.steps[pc].instruction.line, self.lines(pc).cuda
        shown = cuda if len(cuda) <= 3 else (cuda[0], *cuda[-2:])
        ptx = f"\n  at PTX line {line}: {self._kernel.module.text(line)[:160]}"
        return ptx + "".join(f"\n    from {source}" for source in shown)
