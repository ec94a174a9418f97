"""C++ source as its top-level declarations, each with the names that it defines and mentions."""

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tirx_cuda.registry.syntax import COMMENT, QUOTED, strip_comments

EVERY_BODY = "{"  # what an operator or a using-directive defines, and every function mentions
EVERY_LAYOUT = "struct"  # what `#pragma pack` defines, and every class mentions

DIRECTIVE = r"^[ \t]*\#(?:[^\n\\]|\\.)*"

_DIRECTIVE = re.compile(DIRECTIVE, re.S | re.M)
_QUOTED = re.compile(QUOTED)
_BOUNDARY = re.compile(rf"{COMMENT}|{QUOTED}|{DIRECTIVE}|[{{}};]", re.S | re.M)
_STANDS_ALONE = re.compile(r"endif|include|define|undef|pragma\s+(?:pack|once|(?:nv_)?diag|\w+_macro)")
_MACRO = re.compile(r"^[ \t]*#[ \t]*(?:define|undef)[ \t]+(\w+)", re.M)
_PACK = re.compile(r"[Pp]ragma\W+pack\b")
_TOKEN = re.compile(r"\w+|::|->|\S")
_ATTRIBUTE = re.compile(
    r"__attribute__|__align__|alignas|__launch_bounds__|decltype|_Pragma|noexcept|__declspec"
)
_CLASS_KEYS = ("struct", "class", "union", "enum")
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_BUILT_IN_TYPE = r"(?:void|bool|char|short|int|long|unsigned|float|double|auto|\w+_t)"
_NOT_MENTIONS = re.compile(
    rf"(?:(?<!\.)\.|->|\b{_BUILT_IN_TYPE}[\s*&]+(?!{_BUILT_IN_TYPE}\b))\s*[A-Za-z_]\w*+(?!\s*::)"
)


@dataclass(frozen=True)
class Declaration:
    """A C++ declaration or directive. A conditional block, from `#if` to `#endif`, counts as one."""

    text: str
    key: str  # the text without comments and spacing
    code: str  # without comments, strings and directives
    names: frozenset[str]
    macros: frozenset[str]  # that it defines or undefines
    words: frozenset[str]
    mentions: frozenset[str]  # the words that may name another declaration
    functions: frozenset[str]  # those of `names` that are functions
    directives: str  # its lines for the preprocessor that act beyond it, if there are any
    includes: bool

    @property
    def is_prototype(self) -> bool:
        return bool(self.functions) and "{" not in self.code

    @property
    def has_state(self) -> bool:
        """Whether it is a function with variables that outlive a call."""
        return bool(re.search(r"\{.*(?:__shared__|\bstatic\s+(?!const))", self.code, re.S))


@functools.lru_cache(maxsize=4096)
def declarations(source: str) -> tuple[Declaration, ...]:
    return tuple(map(_read, _split(source)))


def _split(source: str) -> list[str]:
    pieces, start, braces, conditionals = [], 0, 0, 0
    for match in _BOUNDARY.finditer(source):
        token = match[0].strip()
        directive = token[1:].lstrip() if token.startswith("#") else ""
        braces += (token == "{") - (token == "}")
        conditionals += directive.startswith("if") - directive.startswith("endif")
        if braces or conditionals or not (token in ";}" or _STANDS_ALONE.match(directive)):
            continue
        piece = source[start : match.end()]
        # A function ends at its brace; a struct or an initialiser goes on to its semicolon.
        if token == ";" or (_ends_at_brace(_code(piece)) if token == "}" else _is_whole(_code(piece))):
            pieces.append(piece.strip())
            start = match.end()
    pieces.append(source[start:].strip())
    return [piece for piece in pieces if strip_comments(piece).strip("; \n")]


def _code(text: str) -> str:
    return _DIRECTIVE.sub("", _QUOTED.sub('""', strip_comments(text)))


def _is_whole(code: str) -> bool:
    """Whether a directive that follows stands between declarations, and not in the head of one."""
    return code.rstrip()[-1:] in ("", ";", "}", ")")


def _ends_at_brace(code: str) -> bool:
    head = [token for token, _ in _outline(code)]
    is_class = any(key in head[:1] + head[head.index("(") if "(" in head else 0 :] for key in _CLASS_KEYS)
    is_function = "(" in head and "=" not in head and head[0] != "typedef" and not is_class
    return is_function or "namespace" in head or (head[:3] == ["extern", '"', '"'] and head[3:4] == ["{"])


def _outline(code: str) -> Iterator[tuple[str, str]]:
    """The outermost tokens, with the text inside each bracket. Attributes and template arguments are gone."""
    tokens, at = _TOKEN.findall(re.sub(r"\boperator\s*(?:\(\s*\)|[^\w\s(]+)", "operator ", code)), 0
    while at < len(tokens):
        token, end = tokens[at], _end_of(tokens, at)
        if (_ATTRIBUTE.fullmatch(token) and tokens[end : end + 1] == ["("]) or token == "template":
            end = _end_of(tokens, end) if end < len(tokens) else end
        elif token != "<" and tokens[at : at + 2] != ["[", "["]:
            yield token, " ".join(tokens[at + 1 : end - 1])
        at = end


def _end_of(tokens: list[str], start: int) -> int:
    """Just past the token at `start`, or past the bracket that it opens."""
    opener, at = tokens[start], start + 1
    if opener not in _CLOSERS and opener != "<":
        return at
    while at < len(tokens) and tokens[at] != _CLOSERS.get(opener, ">"):
        if opener == "<" and tokens[at] in ";{":  # so it was a comparison or a shift
            return start + 1
        at = _end_of(tokens, at) if opener == "<" or tokens[at] != "<" else at + 1
    return at + 1


def _defined(code: str) -> Iterator[tuple[str, bool]]:
    """The names that one declaration gives, and whether each is a function's."""
    outline = [*_outline(code), (";", "")]
    head = [token for token, _ in outline]
    if head[:2] == ["using", "namespace"] or "operator" in head:
        yield EVERY_BODY, False
        yield from [(head[-3], False)] * (head[0] == "using")
        return
    if "namespace" in head or head[:4] == ["extern", '"', '"', "{"]:
        inner = next((text for token, text in outline if token == "{"), "")
        yield from (found for piece in _split(inner) for found in _defined(piece))
    is_skipping = False  # an initialiser, a list of bases, or what follows a function's parameters
    for at, ((token, inside), (following, next_inside)) in enumerate(itertools.pairwise(outline)):
        if token == "{" and "enum" in head and not {"class", "struct"} & set(head):
            yield from ((name, False) for name in re.findall(r"(?:^|,) *([A-Za-z_]\w*)", inside))
        if token == "(" and inside[:1] in ("*", "&") and not is_skipping:  # a pointer to a function
            yield from ((name, False) for name in re.findall(r"\w+", inside)[:1])
        is_declarator = (following in "([{=:,;" and next_inside[:1] != "*") or following == "final"
        if token.isidentifier() and token not in _CLASS_KEYS and is_declarator and not is_skipping:
            if at == 0 and following == "(":  # a macro's call, which may define any of its arguments
                yield from ((name, False) for name in re.findall(r"[A-Za-z_]\w*", next_inside))
                continue
            is_member = head[at - 1] == "::" and head[0] != "using"
            yield head[at - 2] if is_member else token, following == "(" and not is_member
        is_skipping = (token in "=:(" and at > 1) or token == "=" or (is_skipping and token not in ",{")


def _read(text: str) -> Declaration:
    bare, code = strip_comments(text), _code(text)
    defined = [found for piece in (_split(code) if "#" in bare else [code]) for found in _defined(piece)]
    names = {
        name
        for name, _ in defined
        if not re.fullmatch(rf"{_BUILT_IN_TYPE}|namespace", name) or name.endswith("_t")
    }
    lasting = [
        line for line in _DIRECTIVE.findall(bare) if "pragma" not in line or _STANDS_ALONE.search(line)
    ]
    directives = "\n".join(lasting)
    unquoted = _QUOTED.sub('""', bare)
    mentions = set(re.findall(r"\w+", _NOT_MENTIONS.sub(" ", unquoted)))
    if re.search(r"\)[^;=]*\{", code):
        mentions.add(EVERY_BODY)
    if mentions & {"class", "union"}:
        mentions.add(EVERY_LAYOUT)
    if _PACK.search(bare):
        names.add(EVERY_LAYOUT)
    return Declaration(
        text,
        " ".join(bare.split()),
        code.strip(),
        frozenset(names),
        frozenset(_MACRO.findall(bare)),
        frozenset(re.findall(r"\w+", unquoted)),
        frozenset(mentions),
        frozenset(name for name, is_function in defined if is_function),
        directives if re.search(r"#\s*(?:define|undef|include|pragma)", directives) else "",
        bool(re.search(r"#\s*include", directives)),
    )
