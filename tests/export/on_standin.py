"""Artifacts with torch tensors, on a stand-in driver that emulates. `test_launching.py` runs this."""

import platform

import pytest
import torch
import torch.nn.functional as F

import tirx_cuda as tc
from scripts import standin
from scripts.standin import as_cuda, emulating
from tests.runtime.programs import axpy, chained, reverse_in_cluster
from tests.support import STORED


@pytest.fixture
def driver():
    with standin.watching(emulating.EmulatingDriver()) as watched, emulating.torch_on_the_cpu():
        yield watched


@pytest.fixture
def exported(tmp_path):
    def export(function, *args, archs="sm_90a"):
        tc.export(function, tmp_path / "f.tirx", *args, archs=archs)
        return tc.load(tmp_path / "f.tirx")

    return export


def halves(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).half()


def test_each_gpu_gets_the_best_cubin_and_the_current_device_is_kept(driver, tmp_path):
    driver.capabilities = (90, 89, 80, 103, 75)
    archs = ["sm_90a", "sm_90", "sm_80", "sm_86", "sm_100a", "sm_100f"]
    tc.build(axpy).export(tmp_path / "a", archs)
    loaded, y = tc.load(tmp_path / "a"), torch.zeros(300)
    for device, arch in enumerate(["sm_90a", "sm_86", "sm_80", "sm_100f"]):
        loaded(as_cuda(torch.ones(300), device), as_cuda(y, device), 2.0)
        assert f".target {arch}\n" in driver.ptx[driver.images[-1]]
        assert (driver.launches[-1].device, standin.current_device()) == (device, 0)
    assert y.unique().tolist() == [8]
    with pytest.raises(tc.ArchError, match=r"exported for sm_90a, sm_90, .* GPU 4 is sm_75"):
        loaded(as_cuda(y, 4), as_cuda(y, 4), 2.0)
    with pytest.raises(tc.LaunchError, match="float32"):
        loaded(as_cuda(y), as_cuda(y.double()), 2.0)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored artifacts hold x86-64 host code")
def test_artifacts_of_versions_1_and_2_launch(driver):
    norm, lookup = (tc.load(STORED / f"artifact_{version}.tirx") for version in (1, 2))
    x = halves(3, 64).float()
    torch.testing.assert_close(norm(as_cuda(x)), F.rms_norm(x, [64], torch.linspace(0, 1, 64), 0.5))
    assert lookup(as_cuda(torch.tensor([7, 0, -3]))).tolist() == [70, 0, 50]
    with pytest.raises(tc.IndexingError, match=r"lookup\.py:2: an index is outside"):
        lookup(as_cuda(torch.tensor([7, 8, 0])))


def test_a_cluster_with_large_shared_memory(driver, tmp_path):
    tc.build(reverse_in_cluster).export(tmp_path / "a")
    out = torch.zeros(4, 64, dtype=torch.int32)
    tc.load(tmp_path / "a")(as_cuda(out))
    assert out.tolist() == [[100 * (block % 2) + 63 - t for t in range(64)] for block in range(4)]


@pytest.mark.parametrize(("arch", "k"), [("sm_90a", 128), ("sm_80", 2052)])
def test_gemm_with_tensor_maps_or_with_workspaces(driver, exported, arch, k):
    driver.capabilities = (int(arch[3:5]),)
    a, b = halves(128, k), halves(128, k).flip(0).T
    config = tc.kernels.GemmConfig("wgmma", 128, 128, 4) if arch == "sm_90a" else None
    loaded = exported(lambda a, b, arch: tc.kernels.gemm(a, b, arch=arch, config=config), a, b, archs=arch)
    torch.testing.assert_close(
        loaded(as_cuda(a), as_cuda(b)), (a.double() @ b.double()).half(), atol=0.02, rtol=2e-3
    )
    assert (bool(driver.tensor_maps), len(driver.launches) > 2) == (arch == "sm_90a", arch == "sm_80")
    assert not {"cudaMalloc", "cudaStreamSynchronize"} & set(driver.calls)  # or a graph could not capture it


def test_constants_views_numbers_and_their_checks(driver, exported):
    weight, x = halves(64), halves(4, 128)

    def layer(x, eps, arch):
        gated = tc.kernels.silu_mul(x[:, :64], x[:, 64:], arch=arch)
        return tc.kernels.rmsnorm(gated, weight, eps, arch=arch)[1:].T, {"x": x, "weight": weight}

    loaded, given = exported(layer, x, 0.5), as_cuda(x)
    first, rest = loaded(given, 0.5)
    second, _ = loaded(as_cuda(-x), 0.5)
    for found, source in ((first, x.float()), (second, -x.float())):
        expected = F.rms_norm(F.silu(source[:, :64]) * source[:, 64:], [64], weight.float(), 0.5)
        torch.testing.assert_close(found, expected[1:].T.half(), atol=1e-3, rtol=4e-3)
    assert rest["x"] is given
    assert torch.equal(rest["weight"], weight)

    for args, message in (
        ((given,), "takes 2 arguments"),
        ((given, 0.25), "fixed at 0.5"),
        ((given, given), "fixed at 0.5"),
        ((x, given), "must be a tensor on GPU 0"),
        ((as_cuda(x[:3]), 0.5), r"shape \(4, 128\)"),
        ((as_cuda(x.bfloat16()), 0.5), "must be float16"),
        ((as_cuda(halves(128, 4).T), 0.5), "strides"),
        ((as_cuda(halves(513)[1:].view(4, 128)), 0.5), "multiple of 16 bytes"),
    ):
        with pytest.raises(tc.LaunchError, match=message):
            loaded(*args)
    assert len(driver.launches) == 4


def test_a_bad_index_or_divisor_is_reported_as_in_process(driver, exported):
    def function(x, index, divisor):
        rows = x[index]
        return rows // divisor

    def twice(x, index, divisor, arch):
        inner = tc.compile(function, "emulator", arch)
        return inner(inner(x, index, divisor), index, divisor)

    x, good, two = torch.arange(-20, 20).view(5, 8), torch.tensor([2, -3, 0]), torch.tensor([2])
    loaded = exported(twice, x, good, two)
    for index, divisor, kind in (
        (torch.tensor([2, 5, 0]), two, tc.IndexingError),
        (torch.tensor([2, 4, 0]), two, tc.IndexingError),  # only for the second plan
        (good, two - 2, tc.GraphError),
    ):
        with pytest.raises(tc.GraphError) as in_process:
            twice(x, index, divisor, "sm_90a")
        with pytest.raises(tc.GraphError, match=r"on_standin\.py:") as error:
            loaded(*map(as_cuda, (x, index, divisor)))
        ours, theirs = (str(each.value).partition(" outside ")[0] for each in (error, in_process))
        assert (error.type, ours) == (kind, theirs)  # in process the size is symbolic, and so is not named
        assert torch.equal(loaded(*map(as_cuda, (x, good, two))), (x[good] // 2)[good] // 2)

    torch.cuda.is_current_stream_capturing.return_value = True  # to wait would spoil the capture
    assert loaded(*map(as_cuda, (x, good + 9, two))).shape == (
        3,
        8,
    )  # the stand-in runs it, as a replay would
    torch.cuda.is_current_stream_capturing.return_value = False
    with pytest.raises(tc.IndexingError, match="earlier replay"):
        loaded(*map(as_cuda, (x, good, two)))
    assert torch.equal(loaded(*map(as_cuda, (x, good, two))), (x[good] // 2)[good] // 2)


def test_a_function_launches_on_torchs_current_stream(driver, exported, monkeypatch):
    loaded = exported(tc.kernels.softmax, halves(2, 64))
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda device: type("Stream", (), {"cuda_stream": 0x50})
    )
    loaded(as_cuda(halves(2, 64)))
    assert driver.launches[0].stream == 0x50


def test_a_function_marks_what_it_writes_and_refuses_to_write_over_another_argument(driver, exported):
    x = halves(4, 128)
    loaded = exported(lambda a, b, arch: tc.kernels.softmax(a, out=b, arch=arch), x[:, :64], x[:, 64:])
    left, right = as_cuda(x[:, :64]), as_cuda(x[:, 64:])
    loaded(left, right)
    torch.testing.assert_close(x[:, 64:], x[:, :64].softmax(-1))
    assert (left._version, right._version) == (0, 1)
    with pytest.raises(tc.LaunchError, match="shares memory"):
        loaded(left, as_cuda(x[:, 32:96]))


def test_a_function_may_give_a_kernel_views_that_overlap(driver, exported):
    kernel, x = tc.build(chained), torch.tensor([0, 10, 20, 30, 40], dtype=torch.int32)
    exported(lambda x: kernel(x[:4], x[1:]), x)(as_cuda(x))
    assert x.tolist() == [0, 1, 2, 3, 3]
