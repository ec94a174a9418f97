"""The checks in the two tools that need a GPU, with the emulator in its place."""

import dataclasses
import json

import numpy as np
import pytest
import torch

from scripts import beside_gpu
from scripts.bench_gpu import __main__ as bench
from scripts.bench_gpu import cases
from tirx_cuda.emulator import api

OVERLAPPING = """
import numpy as np
from tests.emulator.harness import module
from tirx_cuda import emulator

def test_copy():
    x = np.arange(10, 18, dtype="u4")
    ptx = module("ld.global.u32 %r0, [%rd0]; st.global.u32 [%rd1+4], %r0;", pointers=2)
    emulator.launch(ptx, "k", 1, 1, [x[2:], x[4:]])
    assert x.tolist() == [10, 11, 12, 13, 14, 12, 16, 17]
"""


def test_a_gpu_that_differs_is_logged_and_fails_the_test(pytester, monkeypatch):
    def run(_, request):
        regions = [np.frombuffer(data, "u1").copy() for data, _ in request["regions"]]
        args = [regions[number][offset:] for number, offset, _ in request["parameters"]]
        api.launch(request["ptx"], request["entry"], request["shape"][:3], request["shape"][3:], args)
        regions[0][12] ^= flipped
        return {"status": "ran", "regions": [region.tobytes() for region in regions]}

    monkeypatch.setattr(beside_gpu.Gpu, "run", run)
    pytester.makepyfile(OVERLAPPING)
    for flipped in 0, 1:
        result = pytester.inline_run("--differences=log.jsonl", plugins=[beside_gpu])
        result.assertoutcome(passed=1 - flipped, failed=flipped)
    same, different = map(json.loads, (pytester.path / "log.jsonl").read_text().splitlines())
    assert (same["launches"], different["launches"]) == ({"same": 1}, {"differs": 1})
    assert different["notes"][0]["differences"][0]["examples"]["3"].startswith("emulator c, GPU d")


@pytest.mark.parametrize("status", ["hung", "faulted", "refused"])
def test_a_launch_that_the_gpu_does_not_finish_fails_the_test(pytester, monkeypatch, status):
    monkeypatch.setattr(beside_gpu.Gpu, "run", lambda *_: {"status": status})
    pytester.makepyfile(OVERLAPPING)
    (failure,) = pytester.inline_run(plugins=[beside_gpu]).getfailures()
    assert f"the GPU did not: {{'status': '{status}'}}" in failure.longreprtext


def test_the_benchmark_fails_a_result_that_is_wrong_or_varies():
    right = cases.decode(cases.Draw("cpu"), 2, 4, 2, 64)
    assert "ours" not in bench.checked(right, False)["failures"]
    result = right.ours(*right.args).float()
    mistakes = {
        "is off by": lambda *_: result.flip(0),
        "is off by nan": lambda *_: result * torch.nan,
        "other bits": lambda *_: result + torch.randn_like(result) * 1e-5,
    }
    for failure, ours in mistakes.items():
        assert failure in bench.checked(dataclasses.replace(right, ours=ours), False)["failures"]["ours"]
