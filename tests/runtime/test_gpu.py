"""The GPU launcher: against a stand-in driver everywhere, and for real where there is a GPU."""

import shutil
import subprocess
import sys

import pytest
import torch
from tvm.script import tirx as T

import tirx_cuda as tc
from scripts import standin
from scripts.gpu_check.launches import reverse
from tests.runtime.programs import axpy
from tests.support import ROOT
from tirx_cuda.runtime import gpu
from tirx_cuda.tools import bench


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in driver needs a C compiler")
@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of torch needs the real libcudart")
def test_against_the_stand_in_driver(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/runtime/on_standin.py"]
    child = subprocess.run(
        command, cwd=ROOT, env=standin.environment(tmp_path), capture_output=True, text=True
    )
    assert child.returncode == 0, child.stdout + child.stderr


@pytest.mark.gpu
def test_torchs_current_stream_is_used():
    kernel, stream = tc.build(axpy), torch.cuda.Stream()
    x, y = torch.zeros(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda")
    kernel(x, y, 0.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # on any other stream, the kernel would overtake the fill
        x.fill_(3)
        kernel(x, y, 2.0)
    stream.synchronize()
    assert y.unique().tolist() == [6]


@pytest.mark.gpu
def test_capture_in_a_cuda_graph():
    kernel, graph = tc.build(axpy), torch.cuda.CUDAGraph()
    x, y = torch.ones(1000, device="cuda"), torch.zeros(1000, device="cuda")
    kernel(x, y, 0.0)
    tc.kernels.softmax(y)
    with torch.cuda.graph(graph):
        kernel(x, y, 1.0)
        shares = tc.kernels.softmax(y)
    for _ in range(3):
        graph.replay()
    assert y.unique().tolist() == [3]
    torch.testing.assert_close(shares, torch.full_like(y, 1e-3))


@pytest.mark.gpu
def test_workspaces_on_two_streams_and_in_a_graph():
    kernel, graph = tc.build(reverse), torch.cuda.CUDAGraph()
    start = torch.arange(3 * 4096, dtype=torch.int32, device="cuda").view(3, -1)
    rows = start.clone()
    torch.cuda.synchronize()
    for stream, row in [(torch.cuda.Stream(), rows[0]), (torch.cuda.Stream(), rows[1])] * 101:
        with torch.cuda.stream(stream):
            kernel(row)
    with torch.cuda.graph(graph):
        kernel(rows[2])
    for _ in range(3):
        graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(rows, start.flip(1))


@pytest.mark.gpu
def test_benchmark_and_bench():
    x = torch.ones(1 << 20, device="cuda")
    y = torch.zeros_like(x)
    timing = tc.build(axpy).benchmark(x, y, 1.0, repeats=5)
    assert timing.repeats == 5 <= y[0].item()
    assert not timing.includes_host
    assert "median_us" in bench.run("rmsnorm", "bf16", "64x4096", None)["timing"]


@pytest.mark.gpu
def test_more_than_2_31_elements():
    x = torch.zeros(2**19 + 3, 4096, dtype=torch.float16, device="cuda")
    x[-1] = torch.randn(4096)
    torch.testing.assert_close(tc.kernels.softmax(x)[-1], x[-1].softmax(-1))
    torch.testing.assert_close(
        tc.kernels.silu_mul(x, x)[-1], (torch.nn.functional.silu(x[-1].float()) * x[-1]).half()
    )


@pytest.mark.parametrize(
    ("capability", "expected"),
    [
        ((8, 6), "sm_86"),
        ((8, 7), "sm_87"),
        ((8, 8), "sm_86"),
        ((9, 0), "sm_90a"),
        ((10, 7), "sm_103f"),
        ((12, 1), "sm_121a"),
    ],
)
def test_the_default_target_is_one_that_the_gpu_can_run(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert gpu.default_arch().name == expected
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    with pytest.raises(tc.ArchError, match="sm_70"):
        gpu.default_arch()


def test_what_tvms_runtime_would_refuse_is_refused_with_no_gpu():
    @T.prim_func
    def fill(A: T.Buffer((1,), "float16"), value: T.float16):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        A[0] = value

    @T.prim_func
    def describe(A: T.Buffer((8, 8), "int16")):
        where: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        T.tensormap_encode_tiled(where, A.data, 8, 8, 16, 8, 8, 1, 1, descriptor_dtype="int16", rank=2)
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        A[0, 0] = T.Cast("int16", T.address_of(where))

    with pytest.raises(tc.BuildError, match="cannot pass value, a float16"):
        tc.build(fill)
    with pytest.raises(tc.LaunchError, match="refuses a tensor map of int16"):
        tc.build(describe)(torch.zeros(8, 8, dtype=torch.int16))
