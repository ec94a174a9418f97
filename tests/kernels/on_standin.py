"""The row kernels' warm path, on a stand-in driver. `test_rows.py` runs this."""

import torch

import tirx_cuda as tc
from scripts import standin
from tirx_cuda.kernels.rowwise.api import SOFTMAX


def test_a_warm_call_counts_its_write_and_leaves_odd_addresses_to_the_checks(monkeypatch):
    memory = torch.zeros(4096)
    x, out, overlapping, misaligned = (
        standin.as_cuda(memory[start : start + 1024].view(4, 256)) for start in (0, 1024, 256, 2049)
    )
    with standin.watching() as driver:
        tc.kernels.softmax(x, out=out)
        monkeypatch.setattr(SOFTMAX, "run", lambda *_: "checked")
        version = out._version
        assert tc.kernels.softmax(x, out=out) is out
        assert out._version > version
        assert tc.kernels.softmax(x, out=overlapping) == tc.kernels.softmax(x, out=misaligned) == "checked"
        assert len(driver.launches) == 2
