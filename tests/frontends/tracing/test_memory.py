"""Views, strides and writes in place are eager's."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import tirx_cuda as tc
from tests.frontends.tracing.support import agrees, meta, seeded  # noqa: F401


def assign(x, y):
    before = x * 1
    x[1:, ::2] = y[1:, ::2] + 1
    x[0, 0] = 7
    return before, x.sum()


def through_views(x, y):
    row = x.T[1]
    x.diagonal().zero_()
    row.add_(y[:, 0], alpha=2)
    return row * 2


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def with_out(x, y):
    torch.add(y, y, out=x)
    indices = torch.empty(4, dtype=torch.long)
    return torch.mul(x, 3, out=torch.empty(3, 4)), torch.max(y, 0, out=(x[0], indices))[1]


def transposed_result(x, y):
    z = x.T * 2  # which eager lays out as x is
    z.T.view(-1)[1:6] = 0
    z[0] += y[0, :3]
    return z


def masked(x, y):
    x[x > 0] = 0.5
    x[:, y[0] < 0] = 2
    return y.masked_fill_(x == 2, 1)


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
@pytest.mark.parametrize("function", [assign, through_views, swap, with_out, transposed_result, masked])
def test_writes_reach_the_caller(function, device):
    compiled = tc.compile(function, device)
    for _ in range(2):
        agrees(function, torch.randn(3, 4), torch.randn(3, 4), compiled=compiled)


def test_only_the_view_is_written_and_autograd_is_told():
    whole = torch.zeros(4, 6)
    view, version = whole[1:3, 1::2], whole._version
    assert tc.compile(lambda x: x.add_(1), "interpreter")(view) is view
    assert (whole.sum(), view.sum()) == (6, 6)
    assert whole._version > version


@pytest.mark.parametrize(
    "split", [lambda x: (x, x), lambda x: (x[:, :4], x[:, 4:]), lambda x: (x[1:], x[:-1]), lambda x: (x.T, x)]
)
def test_arguments_that_share_memory(split):
    def function(a, b):
        a.mul_(2)
        total = b.sum()
        b.add_(1)
        return total + a.sum(), b[1]

    compiled, ours = tc.compile(function, "interpreter"), torch.randn(8, 8)
    agrees(function, *(x.clone() for x in split(ours)), compiled=compiled)  # the same signature, apart
    eager = ours.clone()
    torch.testing.assert_close(compiled(*split(ours)), function(*split(eager)))
    torch.testing.assert_close(ours, eager)


def test_a_write_to_arguments_that_overlap_in_numpy_is_refused():
    array, compiled = np.arange(8, dtype="f"), tc.compile(lambda a, b: (a.add_(1), b * 2)[1], "interpreter")
    with pytest.raises(tc.TraceError, match="overlaps another"):
        compiled(torch.from_numpy(array[:6]), torch.from_numpy(array[2:]))
    assert array.tolist() == list(range(8))
    assert compiled(torch.from_numpy(array), torch.from_numpy(array[6:])).tolist() == [14, 16]


def test_a_module_s_cache_is_written_in_place():
    class Cache(nn.Module):
        def __init__(self, keys):
            super().__init__()
            self.register_buffer("keys", keys)
            self.register_buffer("length", torch.zeros(1, dtype=torch.long, device=keys.device))

        def forward(self, key):
            self.keys.index_copy_(1, self.length, key)
            self.length += 1

    module, keys = Cache(torch.zeros(2, 5, 4)), torch.randn(2, 3, 4)
    compiled = tc.compile(module, "interpreter")
    for key in keys.split(1, 1):
        compiled(key.contiguous())
    assert module.keys[:, :3].equal(keys)
    assert module.length.item() == 3
    assert tc.compile(Cache(meta(2, 2**30, 4))).plan(meta(2, 1, 4)).static_total_bytes < 1000


def test_results_alias_as_eager_s_do():
    def function(x):
        y = x + 1
        return x[1], y, y.T, x.clone(), x + 1, y.view(torch.int32)

    x = torch.randn(5, 3)[2:]
    row, y, transposed, clone, again, bits = agrees(function, x)
    assert row.data_ptr() == x[1].data_ptr()
    assert y.data_ptr() == transposed.data_ptr() == bits.data_ptr()
    assert len({t.data_ptr() for t in (x, y, clone, again)}) == 4


@pytest.mark.parametrize("device", ["interpreter", "cpu", pytest.param("emulator", marks=pytest.mark.slow)])
def test_views_of_another_width(device):
    def function(x):
        parts = (x.T * 3).T[1:].view(torch.uint8)
        return (
            parts & 15,
            parts[:, 8:].view(torch.int64) + 1,
            x.view(torch.bfloat16).view(torch.int16) + 1,
            parts,
        )

    agrees(function, torch.randn(3, 4), compiled=tc.compile(function, device))


@pytest.mark.parametrize("seed", range(24))
def test_random_views_and_writes(seed):
    draws = random.Random(seed).choices(range(720), k=30)

    def function(x):
        values = [x]
        for first, second, third in zip(draws[::3], draws[1::3], draws[2::3], strict=True):
            y = values[first % len(values)]
            steps = [
                lambda y, a, n: y.movedim(a, n % y.ndim),
                lambda y, a, n: y.movedim(a, 0)[y.shape[a] // 3 :: 1 + n % 2],
                lambda y, a, n: y.reshape(-1, 2 - y.numel() % 2),
                lambda y, a, n: y.unsqueeze(a),
                lambda y, a, n: y.contiguous(),
                lambda y, a, n: y + 1,
                lambda y, a, n: y * 2,
                lambda y, a, n: y.add_(y.sum(a, True)),
                lambda y, a, n: y.copy_(y.flip(a)),
            ]
            values.append(steps[second % len(steps)](y, third % y.ndim, third // 12))
        return values

    x = torch.randint(9, (4, 3, 6))
    for ours, eager in zip(agrees(function, x), function(x.clone()), strict=True):
        assert all(
            a == b or n == 1 for n, a, b in zip(ours.shape, ours.stride(), eager.stride(), strict=True)
        )
