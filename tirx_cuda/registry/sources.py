"""The C++ that intrinsics add to one CUDA module, such that each means what it would mean alone.

TVM pastes each call's source in hash order, so one helper cannot rely on another and a shared one is
defined twice. While a module is generated, intrinsics put their source here instead.

Each source has a namespace of its own, and its macros end with it. A declaration that several have, with
the same text and the same dependencies, is written once, in a namespace that just those use.
Headers serve the whole module.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from tirx_cuda.errors import BuildError
from tirx_cuda.registry.declarations import Declaration
from tirx_cuda.registry.func_call import FuncCall
from tirx_cuda.registry.scope import Identity, Scope, is_generated
from tirx_cuda.registry.syntax import COMMENT, QUOTED
from tirx_cuda.source_map import END_OF_INTRINSICS, INTRINSIC

_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include.*", re.M)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", re.M)
_WORD = re.compile(rf"{COMMENT}|{QUOTED}|#[ \t]*include[^\n]*|\w+", re.S)
_OUR_DEFINITION = re.compile(
    r"(?:template <.*>\n)?(?:__device__ __forceinline__ [\w ]+?|struct) (tc_\w+)[( ]"
)
_TVM_MACROS = ("uint", "uchar", "ushort")
_CUDA_FUNCTION = re.compile(
    r"__\w+|atomic\w+|make_\w+|u?l{0,2}(?:min|max|abs)|printf|mem(?:cpy|set)|clock(?:64)?|is(?:nan|inf|finite)"
    r"|(?:h2?)?(?:a?(?:sin|cos|tan)h?|sincos|(?:sin|cos)pi|atan2|exp(?:2|10|m1)?|log(?:2|10|1p|b)?|pow|r?sqrt|r?cbrt|rcp"
    r"|erfc?(?:inv|x)?|normcdf(?:inv)?|[lt]gamma|r?hypot|f(?:abs|min|max|ma|mod|dim|divide)|floor|ceil|trunc|l{0,2}r(?:int|ound)"
    r"|nearbyint|copysign|signbit|ldexp|frexp|modf|scalbn|remainder|nextafter)f?"
)


class Sources:
    def __init__(self) -> None:
        self._scopes: dict[
            tuple[str, tuple[str, ...], int], tuple[str, Scope]
        ] = {}  # each with its namespace
        self._plain: dict[str, str] = {}  # sources that can disturb no other, each with its first owner

    def add(self, owner: str, call: FuncCall) -> str:
        """Gives the name by which the kernel makes the call. `owner` is blamed if it does not compile."""
        if all(source in self._plain or _is_plain(source) for source in call.sources):
            for source in call.sources:
                self._plain.setdefault(source, owner)
            return call.name
        key = (call.name, call.sources, len(call.args))
        if key not in self._scopes:
            self._scopes[key] = (f"tc_{len(self._scopes)}", Scope(owner, call))
        namespace, scope = self._scopes[key]
        return f"{namespace}::{scope.entry}" if scope.entry else call.name

    def text(self) -> str:
        return _Writer(dict(self._scopes.values()), self._plain).text()


def _is_plain(source: str) -> bool:
    """Whether it is one of CUDA's headers or one function of ours, as most are. Those need no reading."""
    ours = _OUR_DEFINITION.match(source)
    if ours and is_generated(ours[1]):
        return not re.search(r"#(?!pragma unroll)|_Pragma", source) and "\n}" not in source[:-3]
    return bool(re.fullmatch(r"#include <\w[\w./]*>", source))


class _Writer:
    def __init__(self, scopes: dict[str, Scope], plain: dict[str, str]) -> None:
        self._scopes, self._plain = scopes, plain
        self._users: dict[Identity, tuple[str, ...]] = {}  # the scopes that have each declaration
        self._global: set[Identity] = set()
        for name, scope in scopes.items():
            self._global |= scope.in_global_namespace
            for identity in scope.identities.values():
                self._users[identity] = (*self._users.get(identity, ()), name)
        self._written: set[Identity | str] = set()
        self._configurations: dict[str, tuple[str, list[str]]] = {}  # of each of the user's own headers

    def text(self) -> str:
        includes = {text: owner for text, owner in self._plain.items() if text.startswith("#")}
        for scope in self._scopes.values():
            for include in scope.includes:
                self._check_header(scope, include, [])
                includes.setdefault(include.key, scope.owner)
        parts = [*self._namespaces()]
        parts += [f"\n{INTRINSIC}{owner}\n{text}" for text, owner in (includes | self._plain).items()]
        for name in self._scopes:
            parts += self._scope(name)
        return "\n".join([*parts, f"\n{END_OF_INTRINSICS}\n\n"])

    def _namespaces(self) -> Iterator[str]:
        """Each uses those that are shared more widely."""
        groups = [users for identity, users in self._users.items() if identity not in self._global]
        groups += [(name,) for name, scope in self._scopes.items() if scope.entry]
        groups = sorted(dict.fromkeys(groups), key=len, reverse=True)
        for group in groups:
            wider = [f" using namespace {'_'.join(other)};" for other in groups if set(other) > set(group)]
            if len(group) == 1:
                yield f"{INTRINSIC}{self._scopes[group[0]].owner}"
            yield f"namespace {'_'.join(group)} {{{''.join(wider)} }}"

    def _scope(self, name: str) -> list[str]:
        if name in self._written:
            return []
        self._written.add(name)
        scope = self._scopes[name]
        lenders = {function: self._lender(function) for function in scope.borrowed}
        lent = {function: lender for function, lender in lenders.items() if lender}
        before = [line for lender in lent.values() for line in self._scope(lender)]
        lines = [line for at in range(len(scope.items)) for line in self._item(scope, at, lent)]
        return [*before, f"\n{INTRINSIC}{scope.owner}", _contained(scope, name, lines)] if lines else before

    def _lender(self, function: str) -> str | None:
        """A source may call a function that it lacks, if CUDA has none and the others define just one."""
        found = {
            identity: name
            for name, scope in self._scopes.items()
            for at, identity in scope.identities.items()
            if function in scope.items[at].functions and not scope.items[at].is_prototype
        }
        lenders = set(found.values())
        return lenders.pop() if len(lenders) == 1 and not _CUDA_FUNCTION.fullmatch(function) else None

    def _item(self, scope: Scope, at: int, lent: dict[str, str]) -> Iterator[str]:
        item, identity = scope.items[at], scope.identities.get(at)
        if item.includes:
            self._check_header(scope, item, [d.key for d in scope.items[:at] if d.macros])
        if identity is None or identity in self._written:
            yield from filter(None, [item.directives if item.code else item.text])
            return
        self._written.add(identity)
        if identity in self._global:
            yield from [item.text] if item.text not in self._plain else []
            return
        text = "" if item.is_prototype and item.functions <= lent.keys() else item.text
        if item.includes:  # a conditional block, whose headers cannot stand in a namespace
            yield "\n".join(re.findall(r"(?m)^[ \t]*#[ \t]*(?:if|el|endif|include).*", item.directives))
            text = _INCLUDE.sub("", text)
        if self._is_named_in_assembly(item):
            text = f'extern "C" {{\n{text}\n}}'
        using = [f" using {lent[name]}::{name};" for name in sorted(item.words & lent.keys())]
        for name in sorted(filter(self._may_overload_cuda, item.functions - lent.keys())):
            yield f"void {name}(struct tc_overload*);"
            using.append(f" using ::{name};")
        yield f"namespace {'_'.join(self._users[identity])} {{{''.join(using)}\n{text}\n}}"

    def _may_overload_cuda(self, function: str) -> bool:
        """Whether a helper of this name may overload a function of CUDA's.

        In a namespace it would hide the global functions of its name. One that is used as a value has no
        overloads.
        """
        as_value = re.compile(rf"\b{function}\b(?!\s*[(<])")
        texts = (
            item.key for scope in self._scopes.values() for item in scope.items if function in item.words
        )
        is_macro = any(function in scope.macros for scope in self._scopes.values())
        return not (is_generated(function) or is_macro or any(map(as_value.search, texts)))

    def _is_named_in_assembly(self, item: Declaration) -> bool:
        """PTX text knows a variable only by its symbol, which a namespace would change."""
        if (
            len(item.names) != 1
            or item.functions
            or not re.search(r"__(?:device|constant|shared)__", item.code)
        ):
            return False
        (name,), scopes = item.names, self._scopes.values()
        rivals = {
            i for scope in scopes for at, i in scope.identities.items() if name in scope.items[at].names
        }
        assembly = " ".join(other.key for scope in scopes for other in scope.items if "asm" in other.words)
        return len(rivals) == 1 and name in re.findall(r"\w+", " ".join(re.findall(QUOTED, assembly)))

    def _check_header(self, scope: Scope, include: Declaration, macros: list[str]) -> None:
        """A header is read once, so it cannot follow the macros of two intrinsics."""
        for header in re.findall(r'include\s*("[^"]*"|</[^>]*>)', include.key):
            owner, others = self._configurations.setdefault(header, (scope.owner, macros))
            if others != macros:
                raise BuildError(
                    f"{owner} and {scope.owner} include {header} after different macros, but a module reads "
                    "a header once; define the same macros before it, or put its text in their sources"
                )


def _contained(scope: Scope, namespace: str, lines: list[str]) -> str:
    """The lines, such that their macros and pragmas change nothing that follows.

    NVRTC has no `push_macro`, so a macro that a header may have defined is renamed. That would break one
    that configures a header, is pasted together or stands in for a function, so those are only undefined.
    """
    text = "\n".join(lines)
    is_renamable = not any(item.includes or "##" in item.key for item in scope.items)
    renamed = {
        m: f"{m}_{namespace}"
        for m in scope.macros
        if m in _TVM_MACROS or (is_renamable and m.isupper() and m[0] != "_")
    }
    before, after = [], []
    for macro in sorted(scope.macros):
        if macro in renamed:
            if scope.includes or macro in _TVM_MACROS:
                before += [f"#ifdef {macro}", f"#define {renamed[macro]} {macro}", "#endif"]
        elif re.search(rf"#\s*if(?:ndef\s+|\s*!\s*defined\W*){macro}\b", text):
            before += [f"#ifndef {macro}", f"#define {namespace}_owns_{macro}", "#endif"]
            after += [f"#ifdef {namespace}_owns_{macro}", f"#undef {macro}", "#endif"]
        else:
            problem = f"{macro} is a macro of a header, which other code relies on; choose another name"
            before += [f"#ifdef {macro}", f"#error {problem}", "#endif"]
            after.append(f"#undef {macro}")
    if renamed:
        text = _WORD.sub(lambda word: renamed.get(word[0], word[0]), text)
    text = _DEFINE.sub(lambda define: f"#undef {define[1]}\n{define[0]}", text)
    if re.search(r"[Pp]ragma\W+(?:nv_)?diag", text):
        before.append("#pragma nv_diagnostic push")
        after.append("#pragma nv_diagnostic pop")
    if re.search(r"[Pp]ragma\W+pack\b", text):
        after.append("#pragma pack()")
    return "\n".join([*before, text, *after])
