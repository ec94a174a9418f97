"""Compiled functions, on a stand-in driver that emulates. `test_kernels.py` runs this."""

import pytest
import torch
from torch import nn

import tirx_cuda as tc
from scripts import standin
from scripts.standin import as_cuda, emulating
from tests.runtime.programs import axpy


def test_parameters_an_index_a_user_s_kernel_and_a_write(tmp_path):
    torch.manual_seed(0)
    module, kernel = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, 8), nn.GELU()), tc.build(axpy)

    def function(ids, total, scale):
        y = module(ids)
        kernel(y.flatten(), total, scale)
        return {"y": y.T, "total": total}

    ids, total, path = torch.tensor([3, 8, 0]), torch.ones(24), tmp_path / "f.tirx"
    tc.compile(function, "cpu").export(path, ids.to("meta"), total, 0.5, archs=["sm_80", "sm_90a"])
    loaded, y = tc.load(path), module(ids).detach()
    assert (loaded.name, loaded.archs, total.sum()) == ("function", ("sm_80", "sm_90a"), 24)
    with standin.watching(emulating.EmulatingDriver(capabilities=(80,))), emulating.torch_on_the_cpu():
        results = loaded(as_cuda(ids), as_cuda(total), 0.5)
    torch.testing.assert_close(results["y"], y.T)
    torch.testing.assert_close(total, 1 + y.relu().flatten() / 2)


@torch.no_grad()
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.LSTM, nn.GRU])
def test_a_recurrent_layer_on_a_gpu_s_tensors_has_the_plan_that_it_has_on_a_cpu_s(kind):
    layer, x = kind(3, 4), torch.randn(2, 3)
    expected = tc.compile(layer, "emulator").plan(x)
    for name, weight in list(layer.named_parameters()):
        setattr(layer, name, nn.Parameter(as_cuda(weight.detach()), requires_grad=False))
    assert tc.compile(layer, "emulator").plan(as_cuda(x)) == expected
