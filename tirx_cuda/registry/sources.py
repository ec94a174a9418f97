"""The C++ that intrinsics add to one CUDA module: each definition once, and before its first use.

TVM pastes each call's source in hash order, so one helper cannot rely on another and a shared one is
defined twice. While a module is generated, intrinsics put their source here instead.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tirx_cuda.registry.syntax import COMMENT, QUOTED, strip_comments

_MARK = "// intrinsic "
_END = "// end of intrinsics"
_TOKEN = re.compile(rf"{COMMENT}|{QUOTED}|^[ \t]*\#(?:[^\n\\]|\\.)*|[{{}};]", re.S | re.M)
_DEFINED = re.compile(r"(?:#\s*define|struct|class|union|enum|using|namespace)\s+(\w+)|(\w+)\s*[(=\[;]")
_NOT_NAMES = re.compile(r"template\s*<[^{(]*?>|(?:__attribute__|__align__|alignas)\s*\([^)]*\)+")


@dataclass
class _Declaration:
    owner: str
    text: str
    previous: _Declaration | None  # in the source that it came from


class Sources:
    def __init__(self) -> None:
        self._added: set[str] = set()
        self._declarations: dict[str, _Declaration] = {}  # by their text without comments and spacing

    def add(self, owner: str, sources: Sequence[str]) -> None:
        """`owner` is the intrinsic to blame if they do not compile."""
        for source in sources:
            if source not in self._added:
                self._added.add(source)
                previous = None
                for text in _split(source):
                    key = " ".join(strip_comments(text).split())
                    previous = self._declarations.setdefault(key, _Declaration(owner, text, previous))

    def text(self) -> str:
        """Includes come first. Then each declaration follows those that it names, and its own source's."""
        declarations = list(self._declarations.values())
        definers: dict[str, list[_Declaration]] = {}
        for declaration in declarations:
            if name := _defined_name(declaration.text):
                definers.setdefault(name, []).append(declaration)
        ordered: list[_Declaration] = []
        seen: set[int] = set()

        def emit(declaration: _Declaration | None) -> None:
            if declaration is None or id(declaration) in seen:
                return
            seen.add(id(declaration))
            emit(declaration.previous)
            for word in dict.fromkeys(re.findall(r"\w+", strip_comments(declaration.text))):
                for definer in definers.get(word, ()):
                    if not _follows(definer, declaration):
                        emit(definer)
            ordered.append(declaration)

        for declaration in sorted(declarations, key=lambda d: not d.text.startswith("#include")):
            emit(declaration)
        return "".join(f"\n{_MARK}{d.owner}\n{d.text}\n" for d in ordered) + f"\n{_END}\n\n"


def owner_of_line(source: str, line: int) -> str | None:
    """The intrinsic that wrote this line, counted from 1, of a generated module."""
    for text in reversed(source.splitlines()[:line]):
        if text == _END:
            break
        if text.startswith(_MARK):
            return text.removeprefix(_MARK)
    return None


def _follows(declaration: _Declaration | None, other: _Declaration) -> bool:
    while declaration is not None and declaration is not other:
        declaration = declaration.previous
    return declaration is other


def _split(source: str) -> list[str]:
    """Top-level declarations. A conditional block, from `#if` to `#endif`, counts as one."""
    pieces, start, braces, conditionals = [], 0, 0, 0
    for match in _TOKEN.finditer(source):
        token = match[0].strip()
        directive = token[1:].lstrip() if token.startswith("#") else ""
        braces += (token == "{") - (token == "}")
        conditionals += directive.startswith("if") - directive.startswith("endif")
        if braces or conditionals:
            continue
        # A function ends at its brace; a struct or an initialiser goes on to its semicolon.
        ends_function = token == "}" and _is_function(source[start : match.start()])
        if token == ";" or ends_function or directive.startswith(("endif", "include", "define")):
            pieces.append(source[start : match.end()].strip())
            start = match.end()
    pieces.append(source[start:].strip())
    return [piece for piece in pieces if piece.strip(";")]


def _is_function(text: str) -> bool:
    head = _NOT_NAMES.sub("", strip_comments(text).partition("{")[0])
    return not re.search(r"^\s*(?:typedef|struct|class|union|enum)\b|=\s*$", head)


def _defined_name(text: str) -> str | None:
    code = re.sub(
        r"(?m)^\s*#\s*(?:if|include|pragma).*", "", _NOT_NAMES.sub("", strip_comments(text).partition("{")[0])
    )
    match = _DEFINED.search(code)
    return match and (match[1] or match[2])
