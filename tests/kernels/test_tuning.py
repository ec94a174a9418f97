"""The autotuner, with the emulator in place of a GPU and made-up times."""

import json
import shutil

import pytest
import torch

import tirx_cuda as tc
from scripts.launched import kernels_used
from tests.support import STORED
from tirx_cuda.kernels import AttentionConfig, GemmConfig, launches, tuning
from tirx_cuda.kernels.flash import call as flash
from tirx_cuda.kernels.matmul import choice
from tirx_cuda.kernels.matmul.product import Product
from tirx_cuda.runtime.timing import Timing

SLOW, FAST, BROKEN = (GemmConfig("mma", 64, 64, stages) for stages in (2, 3, 4))
A = torch.randn(70, 64, generator=torch.manual_seed(0)).half()


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """The configurations that were timed. More stages are faster, and `BROKEN` writes nothing."""
    seen, launched = [], []

    def time(call, device, repeats):
        seen.append(launched[-1])
        return Timing(1 / getattr(seen[-1], "stages", seen[-1].block_n), 0, 0, repeats)

    def watched(launch):
        return lambda self, call, c, *out: launched.append(c) or c == BROKEN or launch(self, call, c, *out)

    monkeypatch.setenv("TIRX_CUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_gpu_name", lambda device: "a GPU")
    monkeypatch.setattr(tuning, "time_on_gpu", time)
    monkeypatch.setattr(choice, "candidates", lambda problem: [SLOW, FAST, BROKEN])
    for operands in (Product, flash.Attention):
        monkeypatch.setattr(operands, "launch", watched(operands.launch))
    launches.forget()
    yield seen
    launches.forget()


def stages_used(a=A):
    tuning._load.cache_clear()  # as a new process would
    launches.forget()
    with kernels_used() as used:
        torch.testing.assert_close(tc.kernels.gemm(a, A.T, arch="sm_80"), (a.double() @ A.double().T).half())
    resources = used[-1].resources
    return {2: "default"}.get(stages := resources.shared_bytes // (128 * 128), stages)


def tune():
    with tc.kernels.autotune(), pytest.warns(UserWarning, match="stages=4.*wrong result"):
        return stages_used()


def test_the_fastest_right_candidate_wins_and_is_remembered(timed):
    assert (stages_used(), timed) == ("default", [])
    assert (tune(), timed) == (3, [SLOW, FAST])
    assert stages_used() == stages_used(A[:66]) == 3
    with tc.kernels.autotune():
        assert (stages_used(), timed) == (3, [SLOW, FAST])
    assert stages_used(A.repeat(2, 1)) == "default"


def test_the_stored_format(timed, tmp_path):
    """Version 1, as it was first released: later releases must go on reading this file."""
    fields = {"template": "mma", "block_m": 64, "block_n": 64, "stages": 3, "cluster": 1, "splits": 1}
    problem = ["gemm", 1, 128, 70, 1, "f16", "sm_80", True, True]
    record = {"version": 1, "gpu": "a GPU", "problem": problem, "config": fields, "median_us": 1 / 3}
    tune()
    path = tmp_path / "tuning" / "67d109103f13399f85fd8f5c6cd8de28.json"
    assert json.loads(path.read_text()) == record | {"config": vars(FAST)}
    path.write_text(json.dumps(record))
    assert stages_used() == 3


def test_winners_of_version_1_are_used(monkeypatch, tmp_path):
    shutil.copytree(STORED / "tuning", tmp_path / "tuning")
    monkeypatch.setenv("TIRX_CUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_gpu_name", lambda device: "a GPU")
    chosen, choose = [], tuning.choose
    monkeypatch.setattr(tuning, "choose", lambda *args: chosen.append(choose(*args)) or chosen[-1])
    launches.forget()
    a, q = A.sign().repeat(4, 4)[:256], A.repeat(6, 1)[:400].view(1, 2, 200, 64)
    product = tc.kernels.gemm(a[:200], a.T, arch="sm_90a")
    attended = tc.kernels.attention(q, q, q, True, arch="sm_90a")
    launches.forget()
    assert chosen == [GemmConfig("mma", 64, 128, 3), AttentionConfig("mma", 64, 128)]
    assert torch.equal(product, a[:200] @ a.T)
    expected = torch.nn.functional.scaled_dot_product_attention(*[q.float()] * 3, is_causal=True)
    torch.testing.assert_close(attended.float(), expected, atol=4e-3, rtol=4e-3)


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"version": 1}', '{"version": 2, "config": {}}', '{"version": 1, "config": {"stages": 99}}'],
)
def test_a_damaged_or_newer_file_is_no_winner(timed, tmp_path, text):
    tune()
    next((tmp_path / "tuning").iterdir()).write_text(text)
    assert stages_used() == "default"


def test_no_right_candidate_is_an_error(timed, monkeypatch):
    monkeypatch.setattr(choice, "candidates", lambda problem: [BROKEN])
    with pytest.raises(tc.DeviceError, match="no configuration"):
        tune()


def test_results_at_the_ends_of_float16(timed):
    with tc.kernels.autotune():
        with pytest.warns(UserWarning, match="not finite"):
            assert tc.kernels.gemm(A * 100, A.T * 100, arch="sm_80").isinf().any()
        with pytest.warns(UserWarning, match="stages=4"):
            tc.kernels.gemm(A / 1e4, A.T / 1e4, arch="sm_80")
    assert timed == [SLOW, FAST]


def test_attention(timed, monkeypatch):
    shapes = [AttentionConfig("mma", 64, 64), AttentionConfig("mma", 64, 128)]
    monkeypatch.setattr(flash.configs, "candidates", lambda problem: shapes)
    q = A.view(1, 2, 35, 64)
    with tc.kernels.autotune(), kernels_used() as used:
        tc.kernels.attention(q, q[:, :1], q[:, :1], True, arch="sm_80")
    assert timed == shapes
    assert used[-1] is used[2] is not used[1]  # after a run of the default, for the expected result


def test_with_no_gpu_it_ranks_by_estimate_and_no_gpu_takes_that(monkeypatch, tmp_path):
    monkeypatch.setenv("TIRX_CUDA_CACHE_DIR", str(tmp_path))
    poor, good = GemmConfig("wgmma", 256, 128, 2), GemmConfig("wgmma", 64, 32, 4)
    monkeypatch.setattr(choice, "candidates", lambda problem: [poor, good])

    def threads():
        launches.forget()
        with kernels_used() as used:
            assert torch.equal(tc.kernels.gemm(A.sign(), A.sign().T, arch="sm_90a"), A.sign() @ A.sign().T)
        return used[-1].resources.threads

    assert threads() == 384
    with tc.kernels.autotune():
        assert threads() == 256
    assert threads() == 256
    (path,) = (tmp_path / "tuning").iterdir()
    record = json.loads(path.read_text())
    assert (record["gpu"], "median_us" in record, record["estimated_us"] > 1) == (
        "H100, by estimate",
        False,
        True,
    )
    monkeypatch.setattr(tuning, "_gpu_name", lambda device: "NVIDIA H100 80GB HBM3")
    assert threads() == 384
    launches.forget()


@pytest.mark.gpu
def test_on_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("TIRX_CUDA_CACHE_DIR", str(tmp_path))
    a = torch.randn(1024, 1024, device="cuda").bfloat16()
    with tc.kernels.autotune():
        torch.testing.assert_close(
            tc.kernels.gemm(a, a), (a.double() @ a.double()).bfloat16(), atol=1e-2, rtol=1e-2
        )
    assert len(list((tmp_path / "tuning").iterdir())) == 1
