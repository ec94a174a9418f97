"""Gives shared and constant variables their addresses."""

import re
from dataclasses import dataclass

from tirx_cuda.emulator.ptx.syntax import Symbol

# Hardware keeps the first KiB of a block's window for itself. Leaving as much between variables
# makes an overrun land in no variable, while every address keeps its bank and its swizzle phase.
GUARD_BYTES = 1024
_MAX_GUARDED_VARIABLES = 24  # so that the window stays within the 256 KiB that a wgmma descriptor spans


@dataclass(frozen=True)
class SharedLayout:
    variables: tuple[Symbol, ...]  # the static ones, by address
    static_bytes: int  # as ptxas counts them: without the guards
    dynamic_start: int
    dynamic_name: str


def align_up(value: int, alignment: int) -> int:
    return -(-value // alignment) * alignment


def readable(name: str) -> str:
    """`tile` for `_ZZ6kernelE4tile`: the mangled name of a function's static ends with its own."""
    for found in reversed(list(re.finditer(r"E(\d+)", name)) if name.startswith("_ZZ") else []):
        own = name[found.end() :][: int(found[1])]
        suffix = name[found.end() :][int(found[1]) :]
        if len(own) == int(found[1]) and re.fullmatch(r"(_+\d+_?)?", suffix):
            return own
    return name


def lay_out_shared(symbols: list[Symbol]) -> SharedLayout:
    static = [symbol for symbol in symbols if symbol.space == "shared" and not symbol.dynamic]
    dynamic = [symbol for symbol in symbols if symbol.dynamic]
    guard = GUARD_BYTES if len(static) <= _MAX_GUARDED_VARIABLES else 0
    end = GUARD_BYTES
    for symbol in static:
        symbol.address = align_up(end, symbol.align)
        end = symbol.address + symbol.size + guard
    start = align_up(end, max([16] + [symbol.align for symbol in dynamic]))
    for symbol in dynamic:
        symbol.address = start
    name = dynamic[0].name if dynamic else "dynamic shared memory"
    return SharedLayout(tuple(static), end - GUARD_BYTES - guard * len(static), start, name)


def lay_out_constants(symbols: list[Symbol]) -> int:
    """Pack the `.const` variables, and return the bytes that they take."""
    end = 0
    for symbol in symbols:
        if symbol.space == "const":
            symbol.address = align_up(end, symbol.align)
            end = symbol.address + symbol.size
    return end
