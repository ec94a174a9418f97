"""The C++ of one call of an intrinsic: its declarations in order, and what decides the meaning of each."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from tirx_cuda.registry.declarations import EVERY_BODY, EVERY_LAYOUT, Declaration, declarations
from tirx_cuda.registry.func_call import FuncCall

Identity = tuple[str, frozenset[str]]  # a declaration's text, and that of all that it depends on

_GENERATED = re.compile(r"tc_bits|tc_lanes|tc_\w+_[0-9a-f]{6}")
_LIBRARIES = r"(?:std|cuda|cub|thrust|cute|cutlass|nvcuda|cooperative_groups)"
_REOPENS_LIBRARY = re.compile(rf"^(?:inline\s+)?namespace\s+{_LIBRARIES}\b[\s\w:]*\{{")
_SPECIALISED = re.compile(
    r"^template\s*<.*?>\s*(?:struct|class)\s+([\w:]+)\s*<|^template\s*<\s*>[^(<]*?([\w:]+)\s*[<(]", re.S
)
_UNNAMED = frozenset({EVERY_BODY, EVERY_LAYOUT})


def is_generated(name: str) -> bool:
    """Whether we chose this name, so that it has the same definition in every source."""
    return bool(_GENERATED.fullmatch(name))


class Scope:
    def __init__(self, owner: str, call: FuncCall) -> None:
        self.owner, function = owner, call.name
        lists = [declarations(source) for source in dict.fromkeys(call.sources)]
        self.macros = {macro for listed in lists for item in listed for macro in item.macros}
        called = re.sub(r"\W.*", "", function, flags=re.S)
        if called in self.macros:  # it ends with this scope, so a function must call it
            lists.append(declarations(_forwarder(function, call)))
            function = called = "tc_macro"
        # Those that no macro of their source comes before stand at the top of the module.
        self.includes = [item for listed in lists for item in _plain_includes(listed)]
        self.items = _in_order([[item for item in listed if item not in self.includes] for listed in lists])
        needs = {at: self._needs(at) for at, item in enumerate(self.items) if item.code}
        self.identities: dict[int, Identity] = {
            at: (self.items[at].key, frozenset(self.items[n].key for n in needed))
            for at, needed in needs.items()
        }
        names = {name for item in self.items for name in item.names}
        outside = [at for at in needs if self._is_global(at, needs[at], names)]
        placed = {n for at in outside for n in (at, *needs[at]) if n in needs}
        self.in_global_namespace = {self.identities[at] for at in placed}
        is_pasted = any("##" in item.key for item in self.items) and not any(
            called in i.words for i in self.items
        )
        is_inside = is_pasted or any(called in self.items[at].names for at in needs.keys() - placed)
        self.entry = function if is_inside else None  # its name in this scope's namespace, if it is there
        self.borrowed = self._borrowed(called, names)

    def _needs(self, start: int) -> set[int]:
        """The places of what one declaration uses, however indirectly, and of its overloads."""
        items, found, pending = self.items, {start}, [(start, start)]
        if _is_template_of_ours(items[start]):
            return found
        words: set[str] = set()
        while pending:
            at, use = pending.pop()  # a macro's body is read where it is used
            item = items[at]
            words |= item.words
            # State that is shared on purpose stays so, whatever operators stand beside it.
            mentions = item.mentions - {EVERY_BODY} if item.has_state else item.mentions
            stems = tuple(words) if "##" in item.key else ()  # of the names that it may paste together
            for other, candidate in enumerate(items):
                is_overload = candidate.names & item.names - _UNNAMED
                is_pasted = any(name.startswith(stems) for name in candidate.macros | candidate.names)
                is_used = candidate.macros & item.words or candidate.names & mentions or is_pasted
                if other not in found and (is_overload or (other < use and is_used)):
                    found.add(other)
                    pending.append((other, other if candidate.code else use))
        return found

    def _is_global(self, at: int, needed: set[int], names: set[str]) -> bool:
        """Ours needs no namespace unless it uses the author's. What extends a library can have none."""
        item = self.items[at]
        if _REOPENS_LIBRARY.match(item.code):
            return True
        if match := _SPECIALISED.match(item.code):
            template = (match[1] or match[2]).split("::")[0]
            definers = [other for other in self.items if template in other.names]
            return all(_SPECIALISED.match(other.code) for other in definers)
        is_ours = all(self.items[n].names and all(map(is_generated, self.items[n].names)) for n in needed)
        return is_ours and (_is_template_of_ours(item) or (all(map(is_generated, names)) and not self.macros))

    def _borrowed(self, called: str, names: set[str]) -> list[str]:
        """The functions that it only declares. In TVM's own form, also those that it only calls."""
        defined = {name for item in self.items if not item.is_prototype for name in item.names} | self.macros
        declared = names - defined
        if not is_generated(called) and not self.includes:
            for item in self.items:
                declared.update(re.findall(r"(?<![\w.:>])([A-Za-z_]\w*)\s*[(<]", item.code))
        return sorted(declared - defined)


def _is_template_of_ours(item: Declaration) -> bool:
    return item.names in ({"tc_bits"}, {"tc_lanes"})


def _forwarder(macro: str, call: FuncCall) -> str:
    names = [f"tc_a{n}" for n in range(len(call.args))]
    template = f"template <{', '.join(f'class {name}_t' for name in names)}>\n" if names else ""
    parameters = ", ".join(f"{name}_t&& {name}" for name in names)
    body = f"{'return ' if call.dtype else ''}{macro}({', '.join(names)});"
    return f"{template}__device__ __forceinline__ auto tc_macro({parameters}) {{ {body} }}"


def _plain_includes(listed: Sequence[Declaration]) -> Iterator[Declaration]:
    for item in listed:
        if item.macros:
            return
        if item.includes and not item.code:
            yield item


def _in_order(lists: list[list[Declaration]]) -> list[Declaration]:
    """Each declaration follows those before it in its source, and those of other sources that it needs."""
    ordered: list[Declaration] = []
    done = [0] * len(lists)  # how many of each source have been placed, or are being placed
    busy: set[int] = set()

    def place(source: int, count: int) -> None:
        busy.add(source)
        while done[source] < count:
            item = lists[source][done[source]]
            done[source] += 1
            for other, listed in enumerate(lists):
                for at, candidate in enumerate(listed):
                    if other not in busy and _must_precede(candidate, item, ordered):
                        place(other, at + 1)
            if not item.code or all(item.key != earlier.key for earlier in ordered):
                ordered.append(item)
        busy.remove(source)

    for source in sorted(range(len(lists)), key=lambda n: not any(map(_is_template_of_ours, lists[n]))):
        place(source, len(lists[source]))
    return ordered


def _must_precede(candidate: Declaration, item: Declaration, placed: list[Declaration]) -> bool:
    """Two that name each other stay as listed. So does a second `#define`, which changes a macro."""
    if _is_template_of_ours(item):
        return False
    macros = candidate.macros & item.words if "define" in candidate.words else frozenset()
    if macros.difference(item.macros, *(earlier.macros for earlier in placed)):
        return True
    unseen = item.names.difference(_UNNAMED, *(earlier.names for earlier in placed))
    return bool(candidate.names & item.mentions - _UNNAMED) and not candidate.mentions & unseen
