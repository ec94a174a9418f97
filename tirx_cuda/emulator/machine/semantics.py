"""What the memory model needs to know of an instruction that accesses global memory (PTX ISA 8)."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from tirx_cuda.emulator.ptx.dataflow import Dataflow
from tirx_cuda.emulator.ptx.syntax import Address, Symbol


class Scope(IntEnum):
    """The threads with whose strong accesses an access may conflict without a race."""

    WEAK = 0
    BLOCK = 1
    CLUSTER = 2
    GRID = 3


SCOPES = {"cta": Scope.BLOCK, "cluster": Scope.CLUSTER, **dict.fromkeys(("gpu", "sys", "gl"), Scope.GRID)}
_SPACES = ("global", "shared", "local", "param", "const")
_NEVER_WRITE = ("ld", "ldu", "ldmatrix", "stmatrix", "mbarrier", "tcgen05", "fence", "prefetch", "prefetchu")


@dataclass(frozen=True)
class Semantics:
    scope: Scope = Scope.WEAK
    acquires: bool = False
    releases: bool = False
    proxy: Literal["generic", "async", "tensormap"] = "generic"
    cached: bool = False  # a load that L1 may serve, so that it needs an acquire to be fresh
    non_coherent: bool = False  # ld.global.nc
    reads_data: bool = False  # a strong load whose value nothing tests, so that it is no flag
    # Where its address comes from, if it may write global memory, and if it may read a flag there.
    writes_through: frozenset[Symbol] | None = None
    observes_through: frozenset[Symbol] | None = None


def is_guess(dataflow: Dataflow, index: int) -> bool:
    """Whether a weak load counts as relaxed, because an atomic checks what it found."""
    words = dataflow.program[index].opcode.split(".")
    return not {"nc", "param", "const", "local"} & {*words} and dataflow.is_guess(index)


def semantics_of(dataflow: Dataflow, index: int) -> Semantics:
    instruction = dataflow.program[index]
    place = next((operand for operand in instruction.operands if isinstance(operand, Address)), None)
    if place is None:
        return _NONE
    name, *words = instruction.opcode.split(".")
    scope = next((SCOPES[word] for word in words if word in SCOPES and name != "tensormap"), Scope.WEAK)
    is_load = name in ("ld", "ldu")
    guesses = is_load and not scope and is_guess(dataflow, index)
    if not scope and (name in ("atom", "red") or guesses or {"volatile", "cv", "reduce"} & {*words}):
        scope = Scope.GRID

    # Of a copy's two spaces and addresses, the first are its destination's.
    space = next((word for word in words if word.startswith(_SPACES)), "generic")
    origins = None
    if space in ("global", "generic"):
        origins = frozenset(dataflow.targets(place, is_tensor_map="tensor" in words))
    observes = (is_load and scope) or (name == "atom" and ("acquire" in words or dataflow.is_used(index)))
    writes = name not in _NEVER_WRITE and not {"prefetch", "load"} & {*words}
    return Semantics(
        scope,
        acquires="acquire" in words or "acq_rel" in words,
        releases="release" in words or "acq_rel" in words,
        proxy="async" if "bulk" in words and name == "cp" else "generic",
        cached=not scope and not {"cg", "bulk"} & {*words},
        non_coherent="nc" in words,
        reads_data=bool(is_load and scope and not (guesses or dataflow.is_tested(index))),
        writes_through=origins if writes else None,
        observes_through=origins if observes else None,
    )


_NONE = Semantics()
