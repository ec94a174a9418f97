import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import tirx_cuda as tc

DEVICES = ["interpreter", "cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)]
on_every_device = pytest.mark.parametrize("device", DEVICES)

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape))).to(dtype)


def call(name, x, *args, **kwargs):
    """A function of torch.nn.functional, or the lazy tensor's method of that name."""
    function = getattr(F, name) if isinstance(x, torch.Tensor) else getattr(tc.Tensor, name)
    return function(x, *args, **kwargs)


def cat(tensors, dim=0):
    return (torch.cat if isinstance(tensors[0], torch.Tensor) else tc.Tensor.cat)(tensors, dim)


def assert_same(got, expected, tolerance=None):
    """`tolerance` is by default a few roundings of the dtype."""
    got = got.torch().cpu() if isinstance(got, tc.Tensor) else got
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    tolerance = TOLERANCES.get(got.dtype, 0) if tolerance is None else tolerance
    if got.is_floating_point():
        torch.testing.assert_close(
            got.double(), expected.double(), rtol=tolerance, atol=tolerance, equal_nan=True
        )
    else:
        assert got.tolist() == expected.tolist()


def check(function, *inputs, device, tolerance=None, fuse=True, arch=None):
    """The same function on lazy tensors and on torch's gives the same results. Returns the plan."""
    expected = tree_leaves(function(*(x.clone() for x in inputs)))
    first, *rest = tree_leaves(function(*(tc.Tensor(x, device, arch=arch) for x in inputs)))
    plan = first.plan(*rest, fuse=fuse)
    first.realize(*rest, fuse=fuse)
    for got, wanted in zip([first, *rest], expected, strict=True):
        assert_same(got, wanted, tolerance)
    return plan


def kinds(plan):
    return [item.kind for item in plan.schedule.work_items]
