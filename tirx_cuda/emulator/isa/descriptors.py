"""Matrices in shared memory, as tcgen05's descriptors lay them out (PTX ISA 9.7.16.3 and 9.7.16.4)."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tirx_cuda.emulator.isa.transfers import CHUNK
from tirx_cuda.emulator.machine import shared_addresses
from tirx_cuda.emulator.machine.batch import Batch
from tirx_cuda.emulator.machine.clocks import Clocks
from tirx_cuda.emulator.machine.races import Races
from tirx_cuda.emulator.machine.sanitizer import Sanitizer
from tirx_cuda.emulator.machine.tensor_memory import Doubt
from tirx_cuda.emulator.machine.tensor_races import User, pipeline
from tirx_cuda.emulator.numerics import packing
from tirx_cuda.emulator.numerics.arrays import CELLS, Array

# By a descriptor's top three bits: the bytes of the swizzle's span, and of the units that it moves.
_SWIZZLES = {0: (CHUNK, CHUNK), 1: (128, 32), 2: (128, CHUNK), 4: (64, CHUNK), 6: (32, CHUNK)}


def swizzled(addresses: Array, span: int, unit: int, phase: int = 0) -> Array:
    """Address bits 7 and up permute the units of each span."""
    return np.asarray(addresses ^ ((addresses >> 7) - phase & span // unit - 1) * unit)


@dataclass(frozen=True)
class SharedMatrix:
    """`extent` rows of `depth` bytes."""

    descriptor: int
    extent: int
    depth: int = 32
    transposed: int = 0  # the bytes of an element, if M or N is the major dimension
    padded: int = 0  # the bits of an element, if each 16 are padded to 16 bytes

    def read(self, batch: Batch, user: User, rank: int) -> tuple[Array, Doubt | None]:
        """The bytes, K-major and with padded elements expanded, of shape (rows, extent, depth)."""
        self._check(batch, user)
        addresses = _chunk_addresses(self) + (rank << shared_addresses.RANK_SHIFT)
        threads = np.full(len(addresses), user.thread)
        footprint = shared_addresses.footprint_of(batch, threads, addresses, CHUNK)
        values = self._arrange(footprint.gather(batch.shared).view(np.uint8))
        if not batch.checks:
            return values, None
        sanitizer, clocks, what = batch.unit(Sanitizer), batch.unit(Clocks), f"tcgen05.{user.what}"
        access = sanitizer.read_async_proxy(batch, footprint, what, needed=False)
        batch.unit(Races).complete(access, clocks.tick(), pipeline(clocks, user.thread))
        if (found := sanitizer.unwritten(batch, footprint, what)) is None:
            return values, None
        return values, Doubt(self._arrange(found[0].reshape(1, -1) * np.uint8(0xFF))[0] != 0, found[1])

    def _arrange(self, octets: Array) -> Array:
        if self.padded:
            octets = packing.expand_padded(octets, self.padded)
            octets = octets << 2 if self.padded == 4 else octets  # to the middle of its byte
        if self.transposed:
            elements = octets.view(CELLS[self.transposed]).reshape(len(octets), -1, self.extent)
            octets = np.ascontiguousarray(elements.swapaxes(1, 2)).view(np.uint8)
        return octets.reshape(len(octets), self.extent, self.depth)

    def _check(self, batch: Batch, user: User) -> None:
        mode, problem = self.descriptor >> 61, ""
        if self.descriptor >> 46 & 7 != 1:
            problem = "bits 46-48 must hold 1, which they do not in a wgmma's descriptor"
        elif mode not in _SWIZZLES:
            problem = f"there is no swizzle mode {mode}"
        elif self.transposed and (mode == 1) != (self.transposed == 4):
            problem = "of transposed matrices, all 32-bit ones and no others take swizzle mode 1"
        if problem:
            given = f"{user.name(batch)} has the invalid matrix descriptor {self.descriptor:#018x}"
            raise batch.fault("trap", f"{given}: {problem}")
        if self.descriptor >> 52 & 1:
            raise batch.unsupported("a matrix descriptor with an absolute leading address is not modelled")
        if mode == 1 and not self.transposed:
            raise batch.unsupported("the ISA gives no K-major layout for the swizzle with 32-byte atoms")


@lru_cache(maxsize=2048)
def _chunk_addresses(matrix: SharedMatrix) -> Array:
    """Row by row, or K by K if transposed (ISA, "Canonical Layouts")."""
    start, leading, stride = ((matrix.descriptor >> shift & 0x3FFF) * CHUNK for shift in (0, 16, 32))
    span, unit = _SWIZZLES[matrix.descriptor >> 61]
    if matrix.transposed:
        k, chunk = np.ogrid[: matrix.depth // matrix.transposed, : matrix.extent * matrix.transposed // CHUNK]
        across, along_k = (stride, leading) if span == CHUNK else (leading, stride)
        height = 8 * CHUNK // unit  # of an atom
        atom, within = np.divmod(chunk * CHUNK, span)
        address = start + atom * across + within + k // height * along_k + k % height * span
    else:
        row, k = np.ogrid[: matrix.extent, : matrix.depth // CHUNK]
        address = start + row // 8 * stride + row % 8 * span + k * (leading if span == CHUNK else CHUNK)
    return swizzled(address, span, unit, matrix.descriptor >> 49 & 7).ravel()
