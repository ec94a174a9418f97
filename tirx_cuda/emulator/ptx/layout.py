"""Gives shared and constant variables their addresses."""

import re
from dataclasses import dataclass

from tirx_cuda.emulator.ptx.syntax import Module, Symbol


@dataclass(frozen=True)
class SharedLayout:
    variables: tuple[Symbol, ...]  # the static ones, by address
    static_bytes: int  # as ptxas counts them, with the padding before dynamic memory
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


def lay_out_shared(module: Module, symbols: list[Symbol], capability: int) -> SharedLayout:
    """Pack the variables in the order given, as ptxas does. The place decides banks and swizzle phases."""
    static = [symbol for symbol in symbols if symbol.space == "shared" and not symbol.dynamic]
    dynamic = [symbol for symbol in symbols if symbol.dynamic]
    base = 1024 if capability >= 90 else 0  # the driver's own KiB comes first
    end = 0
    for symbol in static:
        symbol.address = base + align_up(end, symbol.align)
        end = symbol.address - base + symbol.size
    # Every declaration of dynamic memory in the module counts, used or not.
    aligns = [each.align for each in module.variables if each.space == "shared" and each.elements is None]
    start = align_up(end, max([16, *aligns, *(symbol.align for symbol in dynamic)]))
    for symbol in dynamic:
        symbol.address = base + start
    name = dynamic[0].name if dynamic else "dynamic shared memory"
    return SharedLayout(tuple(static), start if dynamic else end, base + start, name)


def lay_out_constants(symbols: list[Symbol]) -> int:
    """Pack the `.const` variables, and return the bytes that they take."""
    end = 0
    for symbol in symbols:
        if symbol.space == "const":
            symbol.address = align_up(end, symbol.align)
            end = symbol.address + symbol.size
    return end
