"""A function's syntax tree, checked, and errors that point into it."""

from __future__ import annotations

import ast
import bisect
import dis
import functools
import importlib.util
import linecache
import textwrap
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from tirx_cuda.errors import Error, TraceError

Definition = ast.FunctionDef | ast.Lambda

_TEXT = "<epilogue>"
_STATEMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.FunctionDef, ast.Return)
_EXPRESSIONS = (
    ast.Attribute, ast.BinOp, ast.BoolOp, ast.Call, ast.Compare, ast.Constant, ast.IfExp, ast.Lambda,
    ast.List, ast.Name, ast.Slice, ast.Subscript, ast.Tuple, ast.UnaryOp,
)  # fmt: skip
_OPERATORS: dict[type, str] = {
    ast.MatMult: "@",
    ast.Is: "is",
    ast.IsNot: "is not",
    ast.In: "in",
    ast.NotIn: "not in",
}
_INSTEAD: dict[type, str] = {
    ast.If: "write `a if condition else b`",
    ast.For: "write each step out",
    ast.While: "write each step out",
    ast.Expr: "its value is not used; assign it or return it",
    ast.Import: "import outside the function; source text already has torch, F, math, tc and T",
}


@dataclass(frozen=True, eq=False)
class Source:
    file: str
    lines: tuple[str, ...]

    def place(self, node: Any) -> str:
        return f"{self.file}:{node.lineno}"

    def error(self, node: Any, problem: str, kind: type[Error] = TraceError) -> Error:
        """With the node's line, and carets under it. `ast` counts columns in bytes."""
        line = self.lines[node.lineno - 1].rstrip().encode()
        end = node.end_col_offset if node.end_lineno == node.lineno else len(line)
        before, marked = line[: node.col_offset].decode().lstrip(), line[node.col_offset : end].decode()
        carets = " " * len(before) + "^" * max(len(marked), 1)
        return kind(f"{self.place(node)}: {problem}\n    {line.decode().lstrip()}\n    {carets}")


def of_text(text: str) -> tuple[Source, list[ast.stmt]]:
    """Constants and functions, of which the last is the epilogue."""
    text = textwrap.dedent(importlib.util.decode_source(text.encode()))
    source = Source(_TEXT, tuple(text.split("\n")))
    statements = _without_docstring(_parsed(source).body)
    if not statements or not isinstance(statements[-1], ast.FunctionDef):
        raise TraceError("an epilogue's source text must end with a `def`")
    for statement in statements:
        if isinstance(statement, ast.Return):
            raise source.error(statement, "this `return` is outside any function")
        _check(source, statement)
    return source, statements


def of_function(function: FunctionType) -> tuple[Source, Definition]:
    code = function.__code__
    source = _file_of(function)
    if not _is_in(source, code):  # its module may have been edited and reloaded
        linecache.checkcache(source.file)
        source = _file_of(function)
    found = [node for node in _definitions(source.file, source.lines) if _compiles_to(node, code)]
    if not found:
        raise TraceError(
            f"cannot find the source of {function.__qualname__} in {code.co_filename}; "
            "define it in a file, or give tc.epilogue its source text"
        )
    _check_definition(source, found[-1])  # of nested lambdas, the innermost
    if not _is_in(source, code):
        problem = f"the file has been edited since {function.__qualname__} was defined; reload its module"
        raise source.error(found[-1], problem)
    return source, found[-1]


def body_of(definition: Definition) -> list[ast.stmt]:
    if isinstance(definition, ast.Lambda):
        return [ast.copy_location(ast.Return(definition.body), definition.body)]
    return _without_docstring(definition.body)


def _without_docstring(body: list[ast.stmt]) -> list[ast.stmt]:
    first = body[0].value if body and isinstance(body[0], ast.Expr) else None
    return body[1:] if isinstance(first, ast.Constant) and isinstance(first.value, str) else body


def _file_of(function: FunctionType) -> Source:
    """As it was when it was first read, so that an edit changes no function that is already defined."""
    file = function.__code__.co_filename
    return Source(file, tuple(line.rstrip("\n") for line in linecache.getlines(file, function.__globals__)))


@functools.lru_cache(maxsize=16)
def _compiled(file: str, lines: tuple[str, ...]) -> list[CodeType]:
    """The code of each function in a file."""
    try:
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # as a notebook does
        found = [compile("\n".join(lines), file, "exec", flags, dont_inherit=True)]
    except (SyntaxError, ValueError):
        return []
    for code in found:
        found += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return found


def _is_in(source: Source, code: CodeType) -> bool:
    """Whether the file's text still compiles to this code."""
    twins = (x for x in _compiled(source.file, source.lines) if x.co_firstlineno == code.co_firstlineno)
    return any(_instructions(twin) == _instructions(code) for twin in twins)


def _instructions(code: CodeType) -> list[Any]:
    """Without what depends on the rest of the file, which a notebook compiles a statement at a time.

    That is how a call of a module's function is prepared, and so where the jumps lead.
    """
    kept = [x for x in dis.get_instructions(code) if x.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP")]
    offsets = [x.offset for x in kept]

    def operand(x: dis.Instruction) -> Any:
        if isinstance(x.argval, CodeType):
            return _instructions(x.argval)
        return bisect.bisect_left(offsets, x.argval) if x.opcode in dis.hasjrel else repr(x.argval)

    return [code.co_varnames, *((x.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand(x)) for x in kept)]


def _parsed(source: Source) -> ast.Module:
    try:
        return ast.parse("\n".join(source.lines), source.file)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        number = min(getattr(error, "lineno", None) or 1, len(source.lines))
        column = len(source.lines[number - 1][: max((getattr(error, "offset", None) or 1) - 1, 0)].encode())
        place = ast.Pass(lineno=number, end_lineno=number, col_offset=column, end_col_offset=column)
        raise source.error(place, getattr(error, "msg", None) or str(error)) from None


@functools.lru_cache(maxsize=16)
def _definitions(file: str, lines: tuple[str, ...]) -> list[Definition]:
    return [node for node in ast.walk(_parsed(Source(file, lines))) if isinstance(node, Definition)]


def _compiles_to(node: Definition, code: Any) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    body: Any = node.body  # several lambdas may share a line
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [((top, left), (bottom, right)) for top, bottom, left, right in code.co_positions() if right]
    is_inside = bool(spans) and all(start <= first and last <= end for first, last in spans)
    return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno) and is_inside


def _check_definition(source: Source, node: Definition) -> None:
    if starred := node.args.vararg or node.args.kwarg:
        raise source.error(starred, "an epilogue's functions cannot take * or **; name each parameter")
    body = body_of(node)
    for before, statement in zip([None, *body], body, strict=False):
        if isinstance(before, ast.Return):
            raise source.error(statement, "this comes after the `return`, so it would never run")
        _check(source, statement)
    if not (body and isinstance(body[-1], ast.Return) and body[-1].value):
        raise source.error(body[-1] if body else node, "the function must end by returning a value")


def _check(source: Source, root: ast.AST) -> None:
    pending = [root]
    while pending:
        node = pending.pop()
        if problem := _problem(node):
            raise source.error(node, problem)
        if isinstance(node, Definition):
            for decorator in getattr(node, "decorator_list", ()):
                if ast.unparse(decorator) not in ("epilogue", "tc.epilogue"):
                    raise source.error(decorator, "an epilogue cannot use this decorator")
            _check_definition(source, node)
            pending += filter(None, [*node.args.defaults, *node.args.kw_defaults])
        else:
            annotation = getattr(node, "annotation", None)
            pending += [child for child in ast.iter_child_nodes(node) if child is not annotation][::-1]


def _problem(node: Any) -> str | None:
    if isinstance(node, ast.stmt | ast.expr) and not isinstance(node, _STATEMENTS + _EXPRESSIONS):
        kind = "statement" if isinstance(node, ast.stmt) else "expression"
        instead = _INSTEAD.get(type(node), "it has assignments, arithmetic, calls and one `return`")
        return f"an epilogue cannot use this {kind}: {instead}"
    for operator in (getattr(node, "op", None), *getattr(node, "ops", ())):
        if type(operator) in _OPERATORS:
            return f"an epilogue cannot use `{_OPERATORS[type(operator)]}`"
    if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
        return "an epilogue can assign only to names"
    if isinstance(node, ast.AnnAssign) and not node.value:
        return "this gives its name no value"
    if isinstance(node, ast.keyword) and node.arg is None:
        return "an epilogue cannot use ** in a call; name each argument"
    if isinstance(node, ast.Constant) and isinstance(node.value, complex | bytes):
        return f"an epilogue cannot use {type(node.value).__name__} values"
    return None
