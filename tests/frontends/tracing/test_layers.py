"""Convolutions, pooling, running products and recurrent layers."""

import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tirx_cuda as tc
from tests.frontends.tracing.support import agrees, seeded  # noqa: F401
from tirx_cuda.devices.device import Device
from tirx_cuda.frontends.tracing import windows


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("function", [lambda x: F.avg_pool3d(x, 2), lambda x: x.cumprod(-1)])
def test_pooling_and_running_products(function):
    agrees(function, torch.rand(2, 4, 4, 4, 4), compiled=tc.compile(function, "cpu"))


@pytest.mark.parametrize(
    "x", [torch.linspace(0.99, 1.01, 9000).view(2, -1), torch.arange(-9, 15).view(2, -1) | 1]
)
def test_a_gpu_s_running_product(x):
    found = tc.Tensor(x, "emulator").cumprod(1).torch()
    torch.testing.assert_close(found, x.cumprod(1), rtol=1e-4, atol=0)


def test_where_a_maximum_is_among_ties_infinities_and_nans():
    x = torch.tensor([1, 1, 2, -torch.inf, -torch.inf, torch.nan])[torch.randint(6, (20, 5, 6))]
    x[0] = -torch.inf
    agrees(lambda x: F.max_pool2d(x, (3, 2), 2, 1, (1, 2), True, True), x, equal_nan=True)


def test_every_phase_of_a_transposed_convolution():
    """A NaN reaches just the outputs that eager's does."""
    x = torch.randn(2, 4, 5)
    x[0, 0, 2] = torch.nan
    for taps, stride, padding, dilation in itertools.product((1, 2, 5), (1, 2, 3, 4), (0, 2), (1, 2, 3)):
        weight, options = torch.randn(4, 3, taps), ([stride], [padding], [dilation], True, [stride - 1], 2)
        lazy = [tc.Tensor(t, "interpreter") for t in (x, weight)]
        found = windows.convolution(*lazy, None, *options).torch()
        torch.testing.assert_close(found, torch.convolution(x, weight, None, *options), equal_nan=True)


@pytest.mark.parametrize("batch", [1, 7])
def test_a_convolution_in_parts(batch, monkeypatch):
    monkeypatch.setattr(windows, "_FEW_ELEMENTS", 0)
    layer, x = nn.Conv2d(4, 2, 3, padding=1, groups=2), torch.randn(batch, 4, 11, 5)
    agrees(layer, x)
    assert [item.kind for item in tc.compile(layer, "cpu").plan(x).schedule.work_items].count(
        "dot_general"
    ) > 2


@pytest.mark.slow
@pytest.mark.parametrize(("function", "stride"), [(F.conv_transpose3d, 2), (F.conv3d, 1)])
def test_a_convolution_takes_memory_like_its_input_and_result(function, stride, monkeypatch):
    held, totals, allocate = weakref.WeakSet(), [], Device.allocate

    def watched(device, count, dtype):
        held.add((memory := allocate(device, count, dtype)).untyped_storage())
        totals.append(sum(x.nbytes() for x in held))
        return memory

    monkeypatch.setattr(Device, "allocate", watched)
    layer, x = lambda x, w: function(x, w, None, stride, 2), torch.randn(1, 16, 24, 24, 24)
    result = agrees(
        layer, x, torch.randn(16, 16, 5, 5, 5), compiled=tc.compile(layer, "cpu"), rtol=0, atol=1e-3
    )
    assert result.nbytes <= max(totals) < 4 * (x.nbytes + result.nbytes) + 2**23


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.LSTM, nn.GRU])
def test_a_recurrent_layer(kind):
    options = {"num_layers": 2, "bidirectional": True} if kind in (nn.LSTM, nn.GRU) else {}
    agrees(kind(3, 4, **options), torch.randn(2, 3))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_cell_with_a_state(kind):
    state = torch.randn(2, 4)
    agrees(kind(3, 4), torch.randn(2, 3), (state, state.cos()) if kind is nn.LSTMCell else state)
