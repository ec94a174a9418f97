"""The SASS instructions that a call costs, counted from the cubin's table of lines.

An instruction counts if it was inlined from the intrinsic's code. So the loads and stores of the operands do
not, nor does a subroutine that is kept out of line, such as the slow path of a division.
"""

import bisect
import re
from collections import Counter

from tirx_cuda.arch import Arch
from tirx_cuda.checking.cases import cases_of
from tirx_cuda.checking.kernel import FIRST_BRANCH, branching_kernel_of, lowered_source
from tirx_cuda.checking.trials import lay_out
from tirx_cuda.compiler import nvrtc, toolkit
from tirx_cuda.compiler.program import device_code
from tirx_cuda.errors import Error
from tirx_cuda.registry.codegen import Codegen
from tirx_cuda.registry.reference import Reference
from tirx_cuda.source_map import SourceMap

_LOCATED = re.compile(r"((?:\s*//## File .*\n)+)((?:(?!\s*//## File ).*\n)*)")
_LINE = re.compile(rf'"[^"]*{nvrtc.FILE_NAME}", line (\d+)')
_OPCODE = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?(\w+)")


def instructions(codegen: Codegen, arch: Arch) -> dict[str, int]:
    """For each case, by its description. With no reference the calls are guesses, which may not build."""
    if codegen.references:
        return _of_cases(codegen, list(codegen.references.values()), arch)
    try:
        return _of_cases(codegen, [Reference(lambda *args: None)], arch)
    except Error:
        return {}


def _of_cases(codegen: Codegen, references: list[Reference], arch: Arch) -> dict[str, int]:
    counts: dict[str, int] = {}
    cases = [case for reference in references for case in cases_of(codegen, reference, [arch])]
    for arena in lay_out(cases, is_thorough=False):
        trials = [trial for trial in arena.trials if not trial.is_vectorised]
        source = lowered_source(branching_kernel_of(trials, arena.size), arch)
        by_branch = _count(device_code(source, arch), len(trials))
        counts |= {str(trial.case): by_branch[branch] for branch, trial in enumerate(trials)}
    return counts


def _count(compiled: nvrtc.Compiled, branches: int) -> Counter[int]:
    source = SourceMap(compiled.source)
    starts = [
        next(n for n, text in enumerate(source.lines, 1) if f"== {FIRST_BRANCH + branch})" in text)
        for branch in range(branches)
    ]
    counts: Counter[int] = Counter()
    for location, code in _LOCATED.findall(toolkit.disassemble(compiled.cubin, "--print-line-info-inline")):
        lines = [int(line) for line in _LINE.findall(location)]  # innermost first
        if any(line in source.intrinsics for line in lines):
            opcodes = _OPCODE.findall(code.partition("$__internal")[0])
            counts[bisect.bisect(starts, lines[-1]) - 1] += len(opcodes) - opcodes.count("NOP")
    return counts
