"""The failures of TVM, NVRTC and ptxas as short errors at a Python line. `details` keeps the rest."""

import bisect
import itertools
import linecache
import re
import textwrap
from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.s_tir import SBlock

from tirx_cuda.arch import Arch
from tirx_cuda.compiler.lines import Author
from tirx_cuda.errors import BuildError
from tirx_cuda.inlining import lines_behind
from tirx_cuda.registry.table import CODEGEN_REGISTRY
from tirx_cuda.source_map import SourceMap, Stack, python_lines, traceback
from tirx_cuda.tvm_compat.ffi import crosses_ffi

_LONGEST_LINE = 240
_MOST_LINES = 6
_MOST_ERRORS = 3

_VARIANT = re.compile(r"^\| (\S+) \(prio=-?\d+\) *\| (.*?) *\|?$", re.M)  # a row of a tile primitive's table
_PRINTED_IR = re.compile(r"^(?:# from tvm|Access path:|@[TI]\.|\+--)", re.M)
_NVRTC_ERROR = re.compile(r"^(.+?)\((\d+)\): (?:catastrophic )?error[^:\n]*: (.*)((?:\n .*)*)", re.M)
_PTXAS_ERROR = re.compile(r"^ptxas (?:.*?line (\d+); )?(?:error|fatal) *: (?!Ptx assembly aborted)(.*)", re.M)


def at_definition(function: tirx.PrimFunc) -> str:
    """Quotes a function's `def`, which has no span, for a message about the whole function."""
    for file, first in Author(ir.IRModule({"main": function})).first()[:1]:
        headers = (n for n in range(first, 0, -1) if re.match(r"\s*def ", linecache.getline(file, n)))
        return traceback(python_lines(((file, next(headers, first)),)))
    return ""


def lowering_error(
    subject: str, error: Exception, module: ir.IRModule, attempt: Callable[[ir.IRModule], Any]
) -> BuildError:
    """TVM's errors name no statement. It is the last of the shortest start of the module that fails alike."""

    def fails_alike(count: int) -> bool:
        try:
            attempt(_start_of(module, count)[0])
        except Exception as other:
            return _gist(other) == _gist(error)
        return False

    author = Author(module)
    stack: Stack = ()
    if author.first():
        statements = _start_of(module, None)[1]
        count = bisect.bisect(range(len(statements)), False, key=fails_alike)
        if count:
            culprit = statements[count - 1]
            earlier = map(author.of, reversed(statements[:count]))
            stack = author.of(culprit) or author.first(culprit) or next(filter(None, earlier), ())
    where = traceback(python_lines(stack)) or at_definition(next(iter(module.functions.values())))
    first, *rest = _summary(str(error)) or [type(error).__name__]
    message = f"{subject}: {first}{where}" + "".join(f"\n  {line}" for line in rest)
    return BuildError(message, details=f"{type(error).__name__}: {error}")


def _start_of(module: ir.IRModule, count: int | None) -> tuple[ir.IRModule, list[tirx.Stmt]]:
    """The module with only its first `count` statements, and those."""
    kept: list[tirx.Stmt] = []

    def keep(statement: tirx.Stmt) -> tirx.Stmt:
        if isinstance(statement, tirx.SeqStmt | SBlock):
            return statement
        if len(kept) == count:
            return tirx.Evaluate(0)
        kept.append(statement)
        return statement

    start = module.clone()
    for name, function in list(module.functions.items()):
        body = tvm_ffi.structural_map(function.body, (tirx.Stmt, crosses_ffi(keep)), order="pre")
        start[name] = function.with_body(body)
    return start, kept


def _gist(error: Exception) -> list[str]:
    """What stays the same when other statements go, and variables are numbered anew."""
    return [re.sub(r"\d+", "", line) for line in _summary(str(error))[:1]]


def _summary(report: str) -> list[str]:
    lines = [line for line in _PRINTED_IR.split(report)[0].splitlines() if line.strip()]
    # A variant that was not rejected came nearest to working.
    for name, why in sorted(_VARIANT.findall(report), key=lambda variant: variant[1].startswith("rejected")):
        is_crash = why.startswith("exception")  # its advice is for the author of the variant
        why = f"accepts the call, but fails with an {why.partition('. ')[0]}" if is_crash else why
        lines.append(f"variant {name}: {why}")
    return [_shortened(line) for line in lines[:_MOST_LINES]]


def _shortened(line: str) -> str:
    line = " ".join(line.split())
    return line if len(line) <= _LONGEST_LINE else f"{line[: _LONGEST_LINE - 3]}..."


def compiler_error(log: str, file: str, source: str, ptx: str, arch: Arch) -> BuildError:
    """The first few errors of NVRTC or ptxas in `file`, after the names of the intrinsics at fault."""
    lines = SourceMap(source)
    found = [*_nvrtc_errors(log, file, lines), *_ptxas_errors(log, file, lines, ptx)]
    reports: dict[str, None] = {}
    owners: dict[str, None] = {}
    for problem, numbers in found:
        if len(reports) < _MOST_ERRORS:
            stack, owner = _blame(numbers, lines)
            owners.update({owner: None} if owner else {})
            reports[problem + traceback(python_lines(stack))] = None
    origins = [f"{name} ({CODEGEN_REGISTRY[name].origin})" for name in owners if name in CODEGEN_REGISTRY]
    subject = " and ".join(origins) or "the kernel"
    quoted = [f"{file}:{n}: {lines.text(n)}" for _, numbers in found for n in numbers]
    message = "\n".join([f"{subject} does not compile for {arch}:", *(reports or _summary(log))])
    details = [log.strip(), *dict.fromkeys(quoted), *(quote for _, quote in _ptx_quotes(log, ptx))]
    return BuildError(message, details="\n".join(details))


def _nvrtc_errors(log: str, file: str, lines: SourceMap) -> list[tuple[str, list[int]]]:
    errors = []
    for name, number, problem, notes in _NVRTC_ERROR.findall(log):
        numbers = [int(number)] if name == file else []
        numbers += map(
            int, re.findall(rf"at line (\d+)(?: of {re.escape(file)})?$", notes, re.M)
        )  # templates
        text = _shortened(problem)
        if name != file or not lines.python(int(number)):  # someone wrote this C++, so it is worth quoting
            code = lines.text(int(number)) if name == file else notes.strip().partition("\n")[0]
            text = f"{'' if name == file and lines.stacks else f'{name}:{number}: '}{text}"
            text += textwrap.indent(f"\n{_shortened(code)}", "    ")
        errors.append((text, numbers))
    return errors


def _ptxas_errors(log: str, file: str, lines: SourceMap, ptx: str) -> list[tuple[str, list[int]]]:
    errors, quotes = [], dict(_ptx_quotes(log, ptx))
    for number, problem in _PTXAS_ERROR.findall(log):
        text = _shortened(problem)
        if number:
            numbers = lines_behind(ptx, int(number))
            text += f"\n    {_shortened(quotes.get(int(number), ''))}"
            text += "".join(f"\n  at {file}:{n}: {lines.text(n)}" for n in numbers[-1:] if not lines.stacks)
        elif symbol := re.search(r"Unresolved extern function '(\w+)'", problem):
            numbers = _lines_with(rf"\b{re.escape(source_name(symbol[1]))}\b", lines)
        else:  # of a whole kernel
            kernel = re.search(r"'(\w+)'", problem)
            starts = _lines_with(rf"\b{kernel[1]}\(", lines)[-1:] if kernel else []
            numbers = [n for n in lines.stacks if n > max(starts, default=0)]
            if "shared" in problem:
                numbers.sort(key=lambda n: -_shared_elements(lines.text(n)))
            numbers = numbers[:1]
        errors.append((text, numbers))
    return errors


def source_name(symbol: str) -> str:
    """The name of a function as its C++ spells it, without its namespaces."""
    name, rest = symbol, re.sub(r"^_ZN?L?", "", symbol) if symbol.startswith("_Z") else ""
    while length := re.match(r"\d+", rest):
        end = length.end() + int(length[0])
        name, rest = rest[length.end() : end], rest[end:] if symbol.startswith("_ZN") else ""
    return name


def _shared_elements(declaration: str) -> int:
    match = re.search(r"__shared__.*\[(\d+)\]", declaration)
    return int(match[1]) if match else 0


def _ptx_quotes(log: str, ptx: str) -> list[tuple[int, str]]:
    text, numbers = ptx.split("\n"), [int(number) for number, _ in _PTXAS_ERROR.findall(log) if number]
    return [(n, f"line {n} of the PTX: {text[n - 1].strip()}") for n in numbers if n <= len(text)]


def _lines_with(pattern: str, lines: SourceMap) -> list[int]:
    return [number for number, text in enumerate(lines.lines, 1) if re.search(pattern, text)]


def _blame(numbers: list[int], lines: SourceMap) -> tuple[Stack, str | None]:
    """The Python line that leads to these lines of C++, and the intrinsic that wrote or is called on them."""
    owner = next(filter(None, map(lines.intrinsics.get, numbers)), None)
    for number in numbers:
        if number in lines.stacks:
            return lines.stacks[number], owner or next(iter(_intrinsics_called(number, lines)), None)
    if owner:
        calls = (n for n in lines.stacks if owner in _intrinsics_called(n, lines))
    else:  # in the `source_code` of a `T.cuda.func_call`, or on a line of a kernel that has no Python
        owner = next((name for number in numbers for name in _intrinsics_called(number, lines)), None)
        above = reversed(lines.lines[: numbers[0]]) if numbers else ()
        names = (re.findall(r"(\w+)\s*\(", text) for text in above if "__device__" in text)
        called = next(itertools.chain.from_iterable(names), None)
        calls = (n for n in lines.stacks if called and re.search(rf"\b{called}\b", lines.text(n)))
    return lines.stacks.get(next(calls, 0), ()), owner


def _intrinsics_called(number: int, lines: SourceMap) -> list[str]:
    """A call is known by its namespace, or else by its function. Outermost calls come first."""
    called = []
    for namespace, function in re.findall(r"(tc_\d+)::|(\w+)\(", lines.text(number)):
        mark = f"namespace {namespace} {{" if namespace else f" {function}("
        if namespace or function.startswith("tc_"):
            called += [owner for n, owner in lines.intrinsics.items() if mark in lines.lines[n - 1]][:1]
    return called
