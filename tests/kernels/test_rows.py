"""rmsnorm, softmax and silu_mul against float64."""

import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tirx_cuda as tc
from scripts import standin
from scripts.launched import kernels_used
from tests.kernels.support import held_to_standard
from tests.support import ROOT, dtype_name, global_accesses, is_128_bits
from tirx_cuda import emulator
from tirx_cuda.arch import get_arch

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
REFERENCES = {
    "rmsnorm": lambda x, w: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * w,
    "softmax": lambda x: x.softmax(-1),
    "silu_mul": lambda gate, up: F.silu(gate) * up,
}
each_kernel = pytest.mark.parametrize("name", REFERENCES)


def inputs_for(name, shape, dtype, device="cpu", offset=0):
    generator = torch.manual_seed(math.prod(shape))
    shapes = {"rmsnorm": [shape, shape[-1:]], "softmax": [shape], "silu_mul": [shape, shape]}[name]
    flat = [3 * torch.randn(offset + math.prod(s), generator=generator) for s in shapes]
    return [values.to(device, dtype)[offset:].view(s) for values, s in zip(flat, shapes, strict=True)]


def check(name, *inputs, **options):
    expected = REFERENCES[name](*(tensor.double() for tensor in inputs))
    actual = getattr(tc.kernels, name)(*inputs, **options)
    info = torch.finfo(actual.dtype)
    # A half is rounded once, from a value that is far more exact.
    rtol = 4e-6 if actual.dtype == torch.float32 else 0.51 * info.eps
    assert (actual.dtype, actual.shape) == (inputs[0].dtype, inputs[0].shape)
    torch.testing.assert_close(
        actual.double(), expected, rtol=rtol, atol=max(info.tiny * info.eps, 1e-35), equal_nan=True
    )
    return actual


SEEDED = random.Random(2)
WIDTHS = [1, 2, 3, 8, 31, 33, 64, 257, 768, 1025, 4096, 5120, 16385, 32768, 50257, 131080, 262144]
WIDTHS += [int(2 ** SEEDED.uniform(0, 16)) for _ in range(7)]


@pytest.mark.sampled(7)
@each_kernel
@pytest.mark.parametrize(("width", "dtype"), [(w, DTYPES[i % 3]) for i, w in enumerate(WIDTHS)], ids=str)
def test_any_width(name, width, dtype, tirx_device):
    with held_to_standard():
        check(name, *inputs_for(name, (131 if width < 100 else 3, width), dtype, tirx_device))


@pytest.mark.sampled(3)
@each_kernel
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_120"])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=dtype_name)
def test_other_architectures(name, arch, dtype):
    check(name, *inputs_for(name, (2, 1208 if arch == "sm_80" else 1206), dtype), arch=arch)


@each_kernel
@pytest.mark.parametrize("offset", [1, 2, 4])
def test_misaligned_inputs(name, offset, tirx_device):
    check(name, *inputs_for(name, (3, 520), torch.bfloat16, tirx_device, offset))


@each_kernel
def test_any_rank_and_no_build_for_a_new_row_count(name):
    with kernels_used() as used:
        for shape in [(256,), (1, 256), (9, 256), (2, 3, 256), (2, 1, 2, 256)]:
            check(name, *inputs_for(name, shape, torch.float16))
    assert len(set(used)) == 1


@each_kernel
@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (2, 0, 5)])
def test_empty_inputs_launch_nothing(name, shape):
    with emulator.record() as profiles:
        assert getattr(tc.kernels, name)(*inputs_for(name, shape, torch.float32)).shape == shape
    assert profiles == []


def test_views(tirx_device):
    (both,) = inputs_for("softmax", (2, 3, 1040), torch.bfloat16, tirx_device)
    gate, up = both.chunk(2, -1)
    check("silu_mul", gate, up)
    check("silu_mul", gate, both[..., 3:523])
    check("silu_mul", gate, both[0, 0, :520].expand(2, 3, 520))
    check("silu_mul", both[0, 0, 0], both[0, 0, 1])
    check("rmsnorm", gate, both[0, 0, ::2])
    check("rmsnorm", both[..., ::2], both[0, 0, :520].float())
    check("softmax", both.transpose(0, 2))
    check("softmax", both[0, 0, ::3])


def test_halves_of_one_tensor_are_not_copied():
    both = torch.randn(4, 128).half()
    with emulator.record() as profiles, torch.profiler.profile() as ops:
        tc.kernels.silu_mul(*both.chunk(2, -1))
    assert not {"aten::clone", "aten::copy_"} & {event.name for event in ops.events()}
    assert all(map(is_128_bits, global_accesses(profiles[0])))


@each_kernel
def test_out_may_be_the_input_or_any_view(name):
    inputs = inputs_for(name, (5, 40), torch.float32)
    expected, canvas = check(name, *inputs), torch.zeros(50, 50)
    for out in (canvas[:5, :40], canvas[10:, :5].T, inputs[0]):
        assert getattr(tc.kernels, name)(*inputs, out=out) is out
        torch.testing.assert_close(out, expected)
    assert canvas.count_nonzero() == 2 * expected.count_nonzero()


@pytest.mark.parametrize("arch", ["sm_75", "sm_90a"])
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_extreme_values(dtype, arch):
    nan, inf, low = math.nan, math.inf, torch.finfo(dtype).min
    rows = [
        [nan, 1, 2],
        [1, 2, nan],
        [-inf, 0, 1],
        [-inf] * 3,
        [inf, 0, 1],
        [low] * 3,
        [low, 0, -low],
        [0, 0, 0],
    ]
    x = torch.tensor([*rows, [-200, 200, 6e4]]).to(dtype)
    check("softmax", x, arch=arch)
    check("silu_mul", x, torch.ones_like(x), arch=arch)
    check("rmsnorm", x[[0, 2, 7, 8]], torch.ones(3, dtype=dtype), arch=arch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize(("arch", "reads"), [("sm_80", 2), ("sm_90a", 1)])
def test_a_long_softmax_takes_masks_and_a_cluster_reads_it_once(dtype, arch, reads):
    (x,) = inputs_for("softmax", (6, 70000), dtype)
    x[0, :-5] = x[1] = -math.inf
    x[2], x[3, 40000], x[4, 9] = torch.finfo(dtype).min, math.nan, math.inf
    x[5] += torch.linspace(-9, 9, 70000)
    with emulator.record() as profiles:
        check("softmax", x, arch=arch)
    assert profiles[0].global_bytes_read == reads * x.nbytes
    assert profiles[0].grid[0] == (6 if arch == "sm_80" else 96)


@pytest.mark.parametrize("shape", [(2, 2**18), (70001,)])
def test_a_compiled_long_softmax_reads_once_too(shape):
    (x,) = inputs_for("softmax", shape, torch.bfloat16)
    with emulator.record() as profiles:
        out = tc.compile(lambda x: (2 * x).softmax(-1), device="emulator")(x)
    assert [profile.global_bytes_read for profile in profiles] == [x.nbytes]
    torch.testing.assert_close(out, (2 * x).softmax(-1))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64, torch.int16, torch.bool], ids=dtype_name)
def test_a_cluster_reduces_any_type(dtype):
    x = (torch.randn(2, 20000, generator=torch.manual_seed(0)) * (2**40 if dtype == torch.int64 else 9)).to(
        dtype
    )

    def is_largest(x):
        return x == x.amax(-1, True)

    assert torch.equal(tc.compile(is_largest, device="emulator")(x), is_largest(x))


@each_kernel
@pytest.mark.parametrize("dtype", DTYPES[::2], ids=dtype_name)
def test_inside_compile_it_issues_no_more_instructions(name, dtype):
    inputs, function = inputs_for(name, (4, 4096), dtype), getattr(tc.kernels, name)
    with emulator.record() as profiles:
        assert torch.equal(function(*inputs), tc.compile(lambda *x: function(*x), device="emulator")(*inputs))
    direct, compiled = profiles
    assert compiled.warp_instructions <= direct.warp_instructions


def test_the_halves_of_a_few_long_rows_are_spread_over_many_blocks():
    x = torch.randn(2, 2**16).bfloat16()
    with emulator.record() as profiles:
        check("silu_mul", *x.chunk(2, -1))
    assert profiles[0].grid[0] == 32


@each_kernel
def test_offsets_past_2_31_elements(name):
    """Three rows 2**30 + 8 elements apart, in memory that is otherwise never touched."""
    x = torch.from_numpy(np.zeros((3, 2**30 + 8), np.float16))[:, :64]
    first, *others = inputs_for(name, (3, 64), torch.float16)
    check(name, x.copy_(first), *others)


@each_kernel
@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_rows_of_4096_are_moved_once_and_well(name, dtype):
    inputs = inputs_for(name, (4, 4096), dtype)
    with emulator.record() as profiles, kernels_used() as used:
        out = check(name, *inputs)
    (profile,), resources = profiles, used[0].resources
    assert (profile.global_bytes_read, profile.global_bytes_written) == (len(inputs) * out.nbytes, out.nbytes)
    assert profile.global_sectors == (len(inputs) + 1) * out.nbytes // 32
    assert all(map(is_128_bits, global_accesses(profile)))
    assert profile.shared_bank_conflicts == resources.spill_bytes == resources.stack_bytes == 0
    assert get_arch("sm_90a").occupancy(resources.threads, resources.registers, resources.shared_bytes) >= 0.5


X = torch.ones(2, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tc.kernels.softmax(X.double()), "x is float64"),
        (lambda: tc.kernels.softmax(X.int()), "x is int32"),
        (lambda: tc.kernels.softmax(X.numpy()), "must be a torch tensor"),
        (lambda: tc.kernels.softmax(X[0, 0]), "at least one dimension"),
        (lambda: tc.kernels.softmax(X.to("meta")), "on the CPU or a CUDA GPU"),
        (lambda: tc.kernels.softmax(X, arch="sm_1"), "unknown architecture"),
        (lambda: tc.kernels.softmax(X, out=X.half()), "out is float16"),
        (lambda: tc.kernels.softmax(X, out=X[:1].expand(2, 8)), "overlap"),
        (lambda: tc.kernels.rmsnorm(X, X), r"weight has shape \(2, 8\); it must be \(8,\)"),
        (lambda: tc.kernels.rmsnorm(X, None), "weight must be a torch tensor"),
        (lambda: tc.kernels.rmsnorm(X, X[0], "small"), "eps must be a number"),
        (lambda: tc.kernels.silu_mul(X, X.half()), "up is float16; it must be float32"),
        (lambda: tc.kernels.silu_mul(X, X[0]), "up has shape"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(tc.Error, match=message):
        call()


@pytest.mark.parametrize(
    "place", [lambda x: x.flatten()[8:328].view(5, 64), lambda x: x[1:], lambda x: x[:5]]
)
def test_out_may_overlap_the_inputs_in_any_way(place):
    for function, reference in (
        (tc.kernels.rmsnorm, lambda x, w: torch.nn.functional.rms_norm(x, (64,), w, 1e-6)),
        (lambda x, w, out: tc.kernels.silu_mul(x, x, out=out), lambda x, w: x * x * x.sigmoid()),
    ):
        memory = torch.randn(6, 64, generator=torch.Generator().manual_seed(0))
        expected = reference(memory[:5], memory[0])
        torch.testing.assert_close(function(memory[:5], memory[0], out=place(memory)), expected)


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of torch needs the real libcudart")
def test_on_the_stand_in_driver(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/kernels/on_standin.py"]
    assert subprocess.call(command, cwd=ROOT, env=standin.environment(tmp_path)) == 0
