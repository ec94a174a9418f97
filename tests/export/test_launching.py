"""Artifacts launch: against the stand-in driver everywhere, and for real where there is a GPU."""

import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest
import torch
import tvm_ffi

import tirx_cuda as tc
from scripts import standin
from tests.runtime.programs import axpy
from tests.support import ROOT
from tirx_cuda.loader import driver
from tirx_cuda.runtime.export.wheel import write_wheel

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in driver needs a C compiler")


def run(*command, **options):
    child = subprocess.run([sys.executable, *command], capture_output=True, text=True, **options)
    assert child.returncode == 0, child.stdout + child.stderr


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of torch needs the real libcudart")
def test_with_torch_tensors(tmp_path):
    options = "-q", "-p", "no:cacheprovider"
    run("-m", "pytest", *options, "tests/export/on_standin.py", cwd=ROOT, env=standin.environment(tmp_path))


def test_with_only_the_runtime_wheel_and_tvm_ffi(tmp_path):
    weight, site = torch.linspace(0, 1, 100), tmp_path / "site"

    def layer(x, arch):
        for _ in range(2):
            x = tc.kernels.rmsnorm(x, weight, arch=arch)
        return tc.kernels.softmax(x, arch=arch).T

    tc.build(axpy).export(tmp_path / "axpy.tirx", ["sm_80", "sm_90a"])
    tc.export(layer, tmp_path / "layer.tirx", torch.empty(3, 100), archs=["sm_80", "sm_90a"])
    lookup = tc.compile(lambda index: weight[index.long()])
    lookup.export(tmp_path / "lookup.tirx", torch.empty(3), archs="sm_80")
    wheel = write_wheel(tmp_path)
    assert wheel.stat().st_size < 2 << 20
    run("-m", "pip", "install", "--no-index", "--no-deps", "--target", site, wheel)
    (installed,) = metadata.distributions(path=[str(site)])
    assert sorted(need.partition("<")[0] for need in installed.requires) == [
        "apache-tvm-ffi",
        "nvidia-cuda-runtime",
    ]
    for name in ("apache-tvm-ffi", "typing_extensions", "numpy", "ml_dtypes"):  # the stand-in needs two
        package = metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(package.locate_file(top))
    environment = standin.environment(tmp_path) | {"PYTHONPATH": str(site), "PATH": os.devnull}
    run("-S", ROOT / "tests/export/deployed.py", tmp_path, ROOT, cwd=tmp_path, env=environment)


@pytest.mark.gpu
def test_an_exported_function_can_be_captured(tmp_path):
    x, graph = torch.randn(8, 1000, device="cuda"), torch.cuda.CUDAGraph()
    tc.export(tc.kernels.softmax, tmp_path / "a", x)
    softmax = tc.load(tmp_path / "a")
    softmax(x)
    with torch.cuda.graph(graph):
        y = softmax(x)
    x.mul_(2)
    graph.replay()
    torch.testing.assert_close(y, x.softmax(-1))


@pytest.mark.gpu
def test_one_with_checks_reports_them_and_can_be_captured_too(tmp_path):
    x, index = torch.randn(8, 64, device="cuda"), torch.tensor([1, 8], device="cuda")
    tc.compile(lambda x, index: x[index]).export(tmp_path / "a", x, index)
    lookup, graph = tc.load(tmp_path / "a"), torch.cuda.CUDAGraph()
    with pytest.raises(tc.IndexingError):
        lookup(x, index)
    with torch.cuda.graph(graph):
        y = lookup(x, index)
    index.sub_(1)
    graph.replay()
    assert torch.equal(y, x[index])


def test_an_older_tvm_ffi_is_named(monkeypatch):
    monkeypatch.setattr(tvm_ffi, "__version__", "0.1.11")
    with pytest.raises(
        tc.DeviceError, match=r"needs apache-tvm-ffi 0\.1\.14 or later, but 0\.1\.11"
    ) as caught:
        driver.load_runtime.__wrapped__()
    assert "driver" not in str(caught.value)


@pytest.mark.gpu
def test_a_residual_branch_never_loses_its_term(tmp_path):
    w, y = torch.ones(8, device="cuda", requires_grad=True), torch.zeros(8, device="cuda")
    tc.build(axpy).export(tmp_path / "kernel.tirx")
    tc.export(tc.kernels.softmax, tmp_path / "function.tirx", y)
    tc.load(tmp_path / "kernel.tirx")(w, y, 2.0)
    for result in y, tc.load(tmp_path / "function.tirx")(w):
        with pytest.raises(tc.Error, match="has no gradients"):
            torch.autograd.grad((w + result).sum(), w)


@pytest.mark.gpu
def test_an_artifact_inside_torchs_tracers(tmp_path):
    tc.export(tc.kernels.softmax, tmp_path / "a.tirx", x := torch.rand(8, device="cuda"))
    loaded = tc.load(tmp_path / "a.tirx")
    function = torch.compile(lambda x: x + loaded(x), backend="aot_eager")
    for each in x, x * 3:
        torch.testing.assert_close(function(each), each + each.softmax(0))
    with pytest.raises(tc.TraceError, match="would leave it out"):
        torch.jit.trace(lambda x: x + loaded(x), x)
