"""Four-bit and six-bit elements, packed into bytes from the lowest bit up (PTX ISA 5.5.1.1)."""

import numpy as np

from tirx_cuda.emulator.numerics.arrays import Array

GROUP = 16  # elements that are padded together


def expand(octets: Array, bits: int) -> Array:
    """A byte for each element along the last axis, with the element in its low bits."""
    if bits == 4:
        return np.stack([octets & 15, octets >> 4], axis=-1).reshape(*octets.shape[:-1], -1)
    a, b, c = octets[..., ::3], octets[..., 1::3], octets[..., 2::3]
    fours = np.stack([a, a >> 6 | b << 2, b >> 4 | c << 4, c >> 2], axis=-1)
    return np.asarray(fours & 63).reshape(*octets.shape[:-1], -1)


def expand_padded(octets: Array, bits: int) -> Array:
    """The same for `.b4x16_p64` and `.b6x16_p32`, where each 16 bytes start with 16 elements."""
    groups = octets.reshape(*octets.shape[:-1], -1, GROUP)
    return expand(groups[..., : GROUP * bits // 8], bits).reshape(octets.shape)


def squeeze_sixes(octets: Array) -> Array:
    """The inverse of `expand` for six bits."""
    a, b, c, d = (octets[..., position::4] & 63 for position in range(4))
    threes = np.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], axis=-1)
    return threes.reshape(*octets.shape[:-1], -1)
