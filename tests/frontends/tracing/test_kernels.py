"""What a trace becomes on a GPU: its launches, their results in the emulator, building and export."""

import math
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tirx_cuda as tc
from scripts import standin
from tests.frontends.tracing.support import kinds, meta, seeded  # noqa: F401
from tests.support import ROOT
from tirx_cuda import emulator

ARCHS = ["sm_80", "sm_90a"]
E4M3 = torch.float8_e4m3fn


def written_out(q, k, v, hidden=-math.inf):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    is_future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(is_future, hidden).softmax(-1) @ v


def with_additive_mask(q, k, v):
    places = torch.arange(q.shape[2])
    mask = torch.where(places <= places[:, None], torch.tensor(0, dtype=q.dtype), torch.finfo(q.dtype).min)
    return (q @ k.mT * 0.125 + mask).softmax(-1) @ v


def rope(x, angles):
    first, second = x.chunk(2, -1)
    angles = torch.cat([angles, angles], -1)
    return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()


def heads(count=2):
    return [(1, 2, 37, 64), (1, count, 37, 64), (1, count, 37, 64)]


FUSED = {
    "layer_norm": (
        lambda x, r, w, b: F.layer_norm(x + r, (100,), w, b),
        [(5, 100)] * 2 + [(100,)] * 2,
        "row",
    ),
    "rms_norm": (lambda x, w: F.silu(F.rms_norm(x, (100,), w, 1e-5)), [(5, 100), (100,)], "row"),
    "softmax": (lambda x: (x * 0.5).softmax(-1), [(3, 77)], "row"),
    "linear": (
        lambda x, w, b, r: F.gelu(F.linear(x, w, b)) + r,
        [(2, 9, 24), (40, 24), (40,), (2, 9, 40)],
        "dot",
    ),
    "baddbmm": (
        lambda c, a, b: torch.baddbmm(c, a, b, alpha=0.5),
        [(3, 1, 24), (3, 9, 16), (3, 16, 24)],
        "dot",
    ),
    "rope": (rope, [(2, 7, 64), (7, 32)], "elementwise"),
    "attention": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
        heads(1),
        "flash",
    ),
    "written_out": (written_out, heads(), "flash"),
    "additive_mask": (with_additive_mask, heads(), "flash"),
}


@pytest.mark.parametrize("name", FUSED)
def test_it_is_one_work_item(name):
    function, shapes, kind = FUSED[name]
    (found,) = kinds(function, *(meta(*shape) for shape in shapes))
    assert found.startswith(kind)


def test_a_mask_that_hides_less_is_not_taken_for_a_causal_one():
    args = [torch.randn(shape).half() for shape in heads()]
    found = tc.compile(written_out, "emulator")(*args, -3.0)
    torch.testing.assert_close(found, written_out(*args, -3.0), atol=5e-3, rtol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", FUSED)
def test_one_launch_against_float64(name, arch):
    function, shapes, _ = FUSED[name]
    args, compiled = [torch.randn(shape).half() for shape in shapes], tc.compile(function, "emulator", arch)
    with emulator.record() as profiles:
        result = compiled(*args)
    expected = function(*(x.double() for x in args))
    torch.testing.assert_close(result, expected.half(), rtol=2e-3, atol=4e-3)
    assert [profile.ptx for profile in profiles] == [kernel.ptx for kernel in compiled.build(*args)]
    assert len(profiles) == 1


def lookup(table, ids, cache):
    rows = F.embedding(ids, table)
    cache[ids[0]] = rows[1]
    return rows[:, [3, 0]]


def sampling(logits):
    top = logits.topk(5)
    return top.values.softmax(-1).cumsum(-1), top.indices


def convolutions(x, weight, depthwise, bias):
    y = F.conv1d(x, depthwise, padding=2, groups=6)
    return F.conv2d(y.unflatten(-1, (3, 5)), weight, bias, stride=2, padding=1)


def quantised(a, b):
    scale = torch.tensor(0.5)
    a, b = (a / scale).to(E4M3), b.to(E4M3).T
    return torch._scaled_mm(a, b, scale, scale, out_dtype=torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHS)
def test_the_other_families_against_float64(arch):
    def check(function, *args):
        wide = [x.double() if x.is_floating_point() else x for x in args]
        ours = tc.compile(function, "emulator", arch)(*args)
        torch.testing.assert_close(
            (ours, args), (function(*wide), wide), rtol=1e-5, atol=1e-5, check_dtype=False
        )

    check(lookup, torch.randn(11, 13), torch.randperm(10).view(2, 5), torch.zeros(10, 13))
    check(sampling, torch.randn(3, 77))
    check(convolutions, torch.randn(2, 6, 14), torch.randn(5, 6, 3, 3), torch.randn(6, 1, 4), torch.randn(5))
    a, b = torch.randn(7, 32), torch.randn(48, 32)
    expected = (a * 2).to(E4M3).double() @ b.to(E4M3).double().T / 4
    torch.testing.assert_close(
        tc.compile(quantised, "emulator", arch)(a, b), expected.float(), rtol=1e-3, atol=1e-2
    )


def test_a_new_batch_size_or_float_builds_no_new_kernel():
    compiled = tc.compile(lambda x, w, eps: F.rms_norm(x, (256,), w, eps) * (1 + eps), "emulator")
    built = [
        compiled.build(meta(rows, 256), meta(256), eps) for rows, eps in ((8, 1e-5), (13, 0.5), (999, 1e-6))
    ]
    assert built[0] == built[1] == built[2]
    assert len(built[0]) == 1


def test_planning_and_building_touch_no_memory():
    with torch.device("meta"):
        module = nn.Sequential(nn.Embedding(2**20, 2**16), nn.Softmax(-1)).bfloat16()
    compiled, ids = tc.compile(module, "emulator", "sm_80"), meta(2**20, dtype=torch.long)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert compiled.plan(ids).static_total_bytes >= 2 * 2**37
    with emulator.record() as profiles:
        assert {kernel.arch for kernel in compiled.build(ids)} == {"sm_80"}
    assert not profiles
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**20  # KiB


def test_building_changes_no_argument_and_needs_a_gpu_s_device():
    x = torch.ones(9)
    assert tc.compile(lambda x: x[1:].zero_(), "emulator").build(x)
    assert x.sum() == 9
    with pytest.raises(tc.GraphError, match="no CUDA kernels"):
        tc.compile(torch.exp, "cpu").build(x)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in driver needs a C compiler")
@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of torch needs the real libcudart")
def test_an_exported_function_launches(tmp_path):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("on_standin.py"),
    ]
    child = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=standin.environment(tmp_path)
    )
    assert child.returncode == 0, child.stdout + child.stderr


def test_what_cannot_be_exported(tmp_path):
    state = torch.zeros(4)
    with pytest.raises(tc.TraceError, match="closes over"):
        tc.compile(lambda x: state.add_(x)).export(tmp_path / "f.tirx", torch.ones(4))
    assert not state.any()
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_on_a_gpu():
    for function, shapes, _ in FUSED.values():
        args = [torch.randn(shape).half() for shape in shapes]
        expected = function(*(x.double() for x in args)).half()
        with torch.device("cuda"):
            result = tc.compile(function)(*(x.cuda() for x in args))
        torch.testing.assert_close(result.cpu(), expected, rtol=2e-3, atol=4e-3)
