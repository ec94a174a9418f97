"""A torch function, compiled to two launches and checked in the emulator."""

import torch
import torch.nn.functional as F

import tirx_cuda as tc


def layer(x, weight):
    return F.gelu(F.linear(F.rms_norm(x, x.shape[-1:]), weight))


def examples():
    return torch.randn(64, 256).half(), (torch.randn(512, 256) / 16).half()


compiled = tc.compile(layer, device="emulator")

if __name__ == "__main__":
    inputs = examples()
    print(compiled.plan(*inputs))
    assert torch.allclose(compiled(*inputs), layer(*inputs), atol=1e-2)
