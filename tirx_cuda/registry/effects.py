"""What a body does besides computing its results, read from its text."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tirx_cuda.registry.syntax import instructions, strip_comments


class Effect(enum.IntEnum):
    """Ordered so that a body's effect is the largest of its parts'."""

    PURE = 0  # may be removed, repeated, moved and vectorised
    ORDERED = 1  # involves other threads, the clock or the carry flag: `volatile`
    READS = 2  # reads memory: `volatile`, with a memory clobber
    OPAQUE = 3  # anything else


@dataclass(frozen=True)
class Finding:
    """An effect, and the text that proves it. With no `evidence`, the effect is only assumed."""

    effect: Effect
    evidence: str | None = None


_MNEMONICS = {
    Effect.PURE: """
        abs add addc and bfe bfi bfind bmsk bra brev clz cnot copysign cos createpolicy cvt cvta div dp2a
        dp4a ex2 fma fns getctarank isspacep lg2 lop3 mad mad24 madc mapa max min mov mul mul24 neg not or
        popc prmt rcp rem rsqrt sad selp set setp shf shl shr sin slct sqrt sub subc szext tanh testp xor
        vabsdiff vabsdiff2 vabsdiff4 vadd vadd2 vadd4 vavrg2 vavrg4 vmad vmax vmax2 vmax4 vmin vmin2 vmin4
        vset vset2 vset4 vshl vshr vsub vsub2 vsub4
    """,
    Effect.ORDERED: "activemask elect match mma movmatrix nanosleep redux shfl vote",
    Effect.READS: "ld ldmatrix ldu suld tex tld4",
    Effect.OPAQUE: """
        applypriority atom bar barrier brkpt call clusterlaunchcontrol cp discard exit fence griddepcontrol
        mbarrier membar multimem pmevent prefetch prefetchu red ret setmaxnreg st stmatrix sured sust
        tcgen05 tensormap trap wgmma wmma
    """,
}
_EFFECT_OF = {mnemonic: effect for effect, names in _MNEMONICS.items() for mnemonic in names.split()}
_CARRY_READERS = ("addc", "subc", "madc")
_SYNCHRONISING = {"volatile", "relaxed", "acquire", "mmio"}
# Special registers that change while a thread runs (PTX ISA, "Special Registers").
_CHANGING = re.compile(r"%(?:clock|globaltimer|smid|warpid|pm\d)\w*")
# The first operand of any other known instruction is its destination, unless it is an address.
_WITHOUT_DESTINATION = {"bar", "barrier", "bra", "call", "nanosleep", "tcgen05"}
_WRITES_MEMORY = re.compile(r"(?:st|stmatrix|atom|red|multimem\.(?:st|red)|wmma\.store|cp)\.(?!.*prefetch)")
_ADDRESS = re.compile(r"(?<![\w}])\[([^\]]*)")  # the first, which is the destination of a copy

_CPP_EFFECTS = re.compile(
    r"\b(?:atomic[A-Z]\w*|__\w+_sync|__sync\w+|__threadfence\w*|__activemask|__(?:ld|st)(?:g|ca|cg|cs|lu|cv|wb|wt)"
    r"|__nanosleep|__trap|clock|clock64|printf|malloc)(?=\s*\()|\b__shared__\b"
)
_CPP_ASM = re.compile(r"\b(?:asm|__asm__)\b[\w\s]*\(\s*((?:\"(?:[^\"\\]|\\.)*\"\s*)+)")


def of_ptx(text: str) -> Finding:
    """The effect of a PTX template. An instruction that we do not know is assumed opaque."""
    findings = list(_ptx_findings(strip_comments(text)))
    if not findings:
        return Finding(Effect.OPAQUE)  # an empty template is a compiler fence
    proof = next((f.evidence for f in findings if f.evidence), None)
    return Finding(max(f.effect for f in findings), proof)


def of_cpp(text: str) -> Finding:
    """C++ is assumed opaque. Known calls and inline assembly can prove that it is not pure."""
    text = strip_comments(text)
    if call := _CPP_EFFECTS.search(text):
        return Finding(Effect.OPAQUE, call[0])
    for literals in _CPP_ASM.findall(text):
        ptx = "".join(re.findall(r"\"((?:[^\"\\]|\\.)*)\"", literals))
        if evidence := of_ptx(ptx.replace(r"\n", "\n").replace(r"\t", " ")).evidence:
            return Finding(Effect.OPAQUE, evidence)
    return Finding(Effect.OPAQUE)


def destinations(text: str) -> Iterator[tuple[str, str]]:
    """The opcode of each instruction that surely writes registers, and the text of those."""
    for instruction in instructions(text):
        writes_first = instruction.mnemonic in _EFFECT_OF and instruction.mnemonic not in _WITHOUT_DESTINATION
        if writes_first and not instruction.first_operand.startswith("["):
            yield instruction


def written_addresses(text: str) -> Iterator[tuple[str, str]]:
    """The opcode of each instruction that surely writes memory, and the text of that address."""
    for statement in text.split(";"):
        for opcode, _ in instructions(statement):
            if _WRITES_MEMORY.match(opcode) and (address := _ADDRESS.search(statement)):
                yield opcode, address[1]


def _ptx_findings(text: str) -> Iterator[Finding]:
    if register := _CHANGING.search(text):
        yield Finding(Effect.ORDERED, register[0])
    carry_is_set, unread_carry = False, None
    for opcode, _ in instructions(text):
        mnemonic, *modifiers = opcode.split(".")
        effect = _EFFECT_OF.get(mnemonic)
        if effect is Effect.READS and _SYNCHRONISING.intersection(modifiers):
            effect = Effect.OPAQUE
        if mnemonic in _CARRY_READERS:
            effect, unread_carry = Effect.PURE if carry_is_set else Effect.ORDERED, None
        if "cc" in modifiers:
            carry_is_set, unread_carry = True, opcode
        yield Finding(Effect.OPAQUE) if effect is None else Finding(effect, opcode if effect else None)
    if unread_carry:  # the carry is meant for another intrinsic
        yield Finding(Effect.ORDERED, unread_carry)
