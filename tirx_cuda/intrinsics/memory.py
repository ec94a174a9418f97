"""Global loads and stores of up to 16 bytes, with cache hints. An access must be aligned to its size."""

from typing import Any, Literal, NamedTuple, TypeVar

import tirx_cuda as tc
from tirx_cuda.intrinsics.snippets import narrow, narrow_pair, widen, widen_pair

Float = TypeVar("Float", tc.f32, tc.f16, tc.bf16)
Wide = TypeVar("Wide", tc.f32, tc.f64, tc.f16, tc.bf16, tc.i16, tc.u16, tc.i32, tc.u32, tc.i64, tc.u64)
Element = TypeVar(
    "Element", tc.f32, tc.f64, tc.f16, tc.bf16, tc.i8, tc.u8, tc.i16, tc.u16, tc.i32, tc.u32, tc.i64, tc.u64
)
L1 = Literal["evict_normal", "evict_first", "evict_last", "no_allocate"]
L2 = Literal["evict_normal", "evict_first", "evict_last"]

Global: Any = tc.ptr("global")
GlobalElement: Any = tc.ptr(Element, "global")
GlobalVector: Any = tc.ptr(Wide, "global")
Vector: Any = tc.array(Wide)
LoadedVector: Any = tc.out[Vector]
GlobalFloats: Any = tc.ptr(Float, "global")
Values: Any = tc.f32[...]
Loaded: Any = tc.out[Values]

_WORDS = ".reg .b32 word<4>;"


class Access(NamedTuple):
    """How one instruction moves the array `$values`. Two or more halves travel in `word0` and on."""

    shape: str  # its vector and type modifiers
    registers: str  # its operand
    words: int = 0

    @staticmethod
    def of(element: Any, count: int) -> "Access":
        if count * element.bits // 8 not in (2, 4, 8, 16):
            raise tc.OperandError(f"one access moves 2, 4, 8 or 16 bytes, not {count} of {element.name}")
        type = element.name if element in (tc.f32, tc.f64) else f"b{element.bits}"
        if count == 1:
            return Access(type, "$values[0]")
        if element.bits > 16:
            return Access(f"v{count}.{type}", "$values")
        if count == 2:
            return Access("b32", "word0", 1)
        words = count // 2
        return Access(f"v{words}.b32", "{" + ", ".join(f"word{i}" for i in range(words)) + "}", words)

    def pack(self) -> list[str]:
        return [_WORDS, *(f"mov.b32 word{i}, {_pair(i)};" for i in range(self.words))]


def _neighbours(word: int) -> tuple[str, str]:
    """The two values that travel in a word."""
    return f"$values[{2 * word}]", f"$values[{2 * word + 1}]"


def _pair(word: int) -> str:
    return "{" + ", ".join(_neighbours(word)) + "}"


def _hinted(arch: tc.Arch, opcode: str, l1: str, l2: str, rest: str) -> str:
    """An L2 hint takes a policy in a register, which sm_75 does not have."""
    opcode += f".L1::{l1}" * (l1 != "evict_normal")
    if l2 == "evict_normal" or not arch.has("sm_80"):
        return f"{opcode}.{rest};"
    return f""".reg .b64 policy;
        createpolicy.fractional.L2::{l2}.b64 policy, 1.0;
        {opcode}.L2::cache_hint.{rest}, policy;"""


@tc.register_codegen("cuda.tc.load")
def load(
    source: GlobalElement,
    l1: L1 = "evict_normal",
    l2: L2 = "evict_normal",
    readonly: bool = False,
    *,
    arch: tc.Arch,
) -> Element:
    """One element, with a hint for each cache of how long to keep it. sm_75 ignores `l2`.

    `readonly` promises that nothing writes this memory while the kernel runs.
    """
    rest = f"b{source.type.element.bits} $out, [$source]"
    return tc.asm(_hinted(arch, f"ld.global{'.nc' * readonly}", l1, l2, rest))


@tc.register_codegen("cuda.tc.store")
def store(
    destination: GlobalElement,
    value: Element,
    l1: L1 = "evict_normal",
    l2: L2 = "evict_normal",
    *,
    arch: tc.Arch,
) -> None:
    """Store one element, with the hints of `load`."""
    return tc.asm(_hinted(arch, "st.global", l1, l2, f"b{value.type.bits} [$destination], $value"))


@tc.register_codegen("cuda.tc.load_vector")
def load_vector(
    values: LoadedVector,
    source: GlobalVector,
    l1: L1 = "evict_normal",
    l2: L2 = "evict_normal",
    readonly: bool = False,
    *,
    arch: tc.Arch,
) -> None:
    """Fill `values` in one access of 2, 4, 8 or 16 bytes, with the hints of `load`."""
    access = Access.of(source.type.element, len(values))
    rest = f"{access.shape} {access.registers}, [$source]"
    line = _hinted(arch, f"ld.global{'.nc' * readonly}", l1, l2, rest)
    unpack = (f"mov.b32 {_pair(i)}, word{i};" for i in range(access.words))
    return tc.asm("\n".join([_WORDS, line, *unpack]))


@tc.register_codegen("cuda.tc.store_vector")
def store_vector(
    destination: GlobalVector,
    values: Vector,
    l1: L1 = "evict_normal",
    l2: L2 = "evict_normal",
    *,
    arch: tc.Arch,
) -> None:
    """Store `values` in one access of 2, 4, 8 or 16 bytes, with the hints of `load`."""
    access = Access.of(destination.type.element, len(values))
    line = _hinted(arch, "st.global", l1, l2, f"{access.shape} [$destination], {access.registers}")
    return tc.asm("\n".join([*access.pack(), line]))


@tc.register_codegen("cuda.tc.prefetch")
def prefetch(source: Global) -> None:
    """Start to bring the cache line at `source` into L2."""
    return tc.asm("prefetch.global.L2 [$source];")


@tc.register_codegen("cuda.tc.load_floats")
def load_floats(values: Loaded, source: GlobalFloats, reuse: Literal["once", "often"] = "once") -> None:
    """Fill `values` with float32, in one access to memory that the kernel does not write.

    Data that is read `"once"` bypasses L1, which then keeps what is read `"often"`.
    """
    element = source.type.element
    access = Access.of(element, len(values))
    opcode = f"ld.global.nc{'.L1::no_allocate' * (reuse == 'once')}.{access.shape}"
    if element == tc.f32:
        return tc.asm(f"{opcode} {access.registers}, [$source];")
    if not access.words:
        return tc.asm(
            f".reg .b16 half; {opcode} half, [$source];\n{widen(element.name, '$values[0]', 'half')}"
        )
    pairs = (widen_pair(element.name, *_neighbours(i), f"word{i}") for i in range(access.words))
    return tc.asm("\n".join([_WORDS, f"{opcode} {access.registers}, [$source];", *pairs]))


@tc.register_codegen("cuda.tc.store_floats")
def store_floats(destination: GlobalFloats, values: Values, arch: tc.Arch) -> None:
    """Round float32 `values` to nearest even, and store them in one access."""
    element = destination.type.element
    access = Access.of(element, len(values))
    start = f"st.global.{access.shape} [$destination]"
    if element == tc.f32:
        return tc.asm(f"{start}, {access.registers};")
    if not access.words:
        return tc.asm(f".reg .b16 half; {narrow(arch, element.name, 'half', '$values[0]')}\n{start}, half;")
    pairs = (narrow_pair(arch, element.name, f"word{i}", *_neighbours(i)) for i in range(access.words))
    return tc.asm("\n".join([_WORDS, *pairs, f"{start}, {access.registers};"]))
