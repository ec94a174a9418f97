"""Four-bit floats and block scales, in torch."""

import torch
import torch.nn.functional as F

E4M3 = torch.float8_e4m3fn
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_EVEN_FIRST = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8, device="cuda")


def from_fp4(pairs):
    pairs = pairs.view(torch.uint8).long()
    return _FP4[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)]


def to_fp4(x):
    """Rounds to nearest even, and packs pairs."""
    nearest = (x.abs().clamp(max=6)[..., None] - _FP4[_EVEN_FIRST]).abs().argmin(-1)
    codes = _EVEN_FIRST[nearest] + 8 * (x < 0)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def from_e8m0(codes):
    return torch.exp2(codes.view(torch.uint8).float() - 127)


def from_e4m3(codes):
    return codes.view(E4M3).float()


def scaled(values, scales):
    """Each scale covers an equal part of the last axis."""
    return (values.float().unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def block_maxima(x, block):
    return x.float().unflatten(-1, (-1, block)).abs().amax(-1)


def from_tiles(scales, rows, columns):
    """From tcgen05's tiles of 128 rows by 4 columns to (batch, rows, columns)."""
    tiles = scales.view(torch.uint8).reshape(-1, -(-rows // 128), -(-columns // 4), 32, 4, 4)
    return tiles.permute(0, 1, 4, 3, 2, 5).flatten(4).flatten(1, 3)[:, :rows, :columns]


def to_words(codes):
    """Four scales to a word, along the last axis."""
    return F.pad(codes, (0, -codes.shape[-1] % 4)).contiguous().view(torch.int32)
