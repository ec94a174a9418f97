"""NVFP4 block quantisation as tensor code around an intrinsic: one launch, which reads its input once."""

import torch

import tirx_cuda as tc

BLOCK = 16  # values that share a scale
FP4_MAX, FP8_MAX = 6.0, 448.0


def quantise(x, global_scale):
    """Words of eight e2m1 codes, and an e4m3 scale for each block: x is near code * scale * global_scale."""
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    scales = (blocks.abs().amax(-1) / (FP4_MAX * global_scale)).to(torch.float8_e4m3fn)
    step = scales.float().unsqueeze(-1) * global_scale
    scaled = torch.where(step > 0, blocks / step, 0.0)
    return tc.ops.pack_fp4(scaled.flatten(-2).unflatten(-1, (-1, 8))), scales


def reference(x, global_scale):
    """The same in torch alone: the nearest of fp4's values, and at a tie the one with an even code."""
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    scales = (blocks.abs().amax(-1) / (FP4_MAX * global_scale)).to(torch.float8_e4m3fn)
    step = scales.float().unsqueeze(-1) * global_scale
    scaled = torch.where(step > 0, blocks / step, 0.0).flatten(-2)
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[even_first]
    codes = even_first[(scaled.abs().unsqueeze(-1) - values).abs().argmin(-1)] + 8 * scaled.signbit()
    return (codes.unflatten(-1, (-1, 8)) << 4 * torch.arange(8)).sum(-1), scales


compiled = tc.compile(quantise, device="emulator", arch="sm_100a")

if __name__ == "__main__":
    torch.manual_seed(0)
    x = torch.randn(64, 512).bfloat16()
    x[0, :BLOCK] = 0
    global_scale = x.abs().max().item() / (FP4_MAX * FP8_MAX)
    with tc.emulator.record() as launches:
        words, scales = compiled(x, global_scale)
    print(compiled.plan(x, global_scale))
    expected_words, expected_scales = reference(x, global_scale)
    assert torch.equal(words.long(), expected_words)
    assert torch.equal(scales.float(), expected_scales.float())
    assert [launch.global_bytes_read for launch in launches] == [x.nbytes]
