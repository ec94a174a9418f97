"""Triton inside `emulate`."""

import math

import pytest
import torch

import tirx_cuda as tc
from tests.emulation.support import line_of

triton = pytest.importorskip("triton")
tl = triton.language
TensorDescriptor = pytest.importorskip("triton.tools.tensor_descriptor").TensorDescriptor


@pytest.fixture(autouse=True, scope="module")
def _private_cache(tmp_path_factory):
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path_factory.mktemp("triton"))
        yield


@triton.jit
def accumulate(pair, factor, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(pair[0] + i, i < n)  # the load
    tl.atomic_add(pair[1] + i, x * factor, i < n)


def test_each_block_compiles_for_its_own_gpu():
    for arch in ("sm_80", "sm_90a", "sm_80"):
        with tc.emulate(arch), tc.emulator.record() as launches:
            x, y = torch.arange(100.0, device="cuda"), torch.ones(100, device="cuda")
            kernel = accumulate[(2,)]((x, y), 0.5, 100, BLOCK=64)
            accumulate[(0,)]((x, y), 0.5, 100, BLOCK=64)
            assert torch.equal(y, 1 + x / 2)
            assert 0 < kernel.n_regs < 64
        (launch,) = launches
        assert f".target {arch}" in launch.ptx
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="0 active drivers"):
            accumulate[(2,)]((x, y), 0.5, 100, BLOCK=64)


def test_a_fault_names_the_python_line():
    with tc.emulate(), pytest.raises(tc.emulator.KernelFault, match="out-of-bounds") as caught:
        accumulate[(2,)]((torch.ones(99, device="cuda"), torch.ones(100, device="cuda")), 0.5, 100, BLOCK=64)
    assert (caught.value.python.file, caught.value.python.line) == (__file__, line_of("the load"))


@triton.jit
def transpose(source, target, ON_DEVICE: tl.constexpr):
    if ON_DEVICE:
        source = tl.make_tensor_descriptor(source, [24, 32], [32, 1], [16, 32])
    target.store([0, tl.program_id(0) * 16], source.load([tl.program_id(0) * 16, 0]).T)


@pytest.mark.parametrize(("arch", "on_device"), [("sm_80", False), ("sm_90a", False), ("sm_90a", True)])
def test_tensor_descriptors(arch, on_device):
    with tc.emulate(arch), tc.emulator.record() as launches:
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
        x, y = torch.randn(24, 32, device="cuda").bfloat16(), torch.ones(32, 32, device="cuda").bfloat16()
        source = x if on_device else TensorDescriptor.from_tensor(x, [16, 32])
        transpose[(2,)](source, TensorDescriptor.from_tensor(y, [32, 16]), on_device)
        assert torch.equal(y, torch.nn.functional.pad(x.T, (0, 8)))
    assert any(name.startswith("cp.async.bulk.tensor") for name in launches[0].opcodes) == (arch != "sm_80")


def test_a_table_of_pointers():
    @triton.jit
    def gather(table, out):
        tl.store(out + tl.program_id(0), tl.load(tl.load(table + tl.program_id(0)).to(out.dtype)))

    with tc.emulate():
        parts, out = [torch.full((1,), n + 0.5, device="cuda") for n in range(3)], torch.zeros(3).cuda()
        gather[(3,)](torch.tensor([part.data_ptr() for part in parts], device="cuda"), out)
        assert out.tolist() == [0.5, 1.5, 2.5]


def test_an_autotuned_kernel_takes_its_first_configuration_that_fits(tmp_path):
    @triton.autotune([triton.Config({"N": n}) for n in (4, 16, 32)], key=[], cache_results=True)
    @triton.jit
    def count(out, N: tl.constexpr):
        tl.static_assert(N > 4)
        tl.atomic_add(out, N)

    with tc.emulate(), tc.emulator.record() as launches, triton.knobs.cache.scope():
        triton.knobs.cache.dir, out = str(tmp_path), torch.zeros(1, dtype=torch.int32, device="cuda")
        with pytest.warns(UserWarning, match="count is not autotuned.*first configuration.*N: 16"):
            count[(1,)](out)
        count[(1,)](out)
    assert (out.item(), len(launches), count.best_config.kwargs) == (32, 2, {"N": 16})
    assert (count.cache, list(tmp_path.rglob("*.autotune.json"))) == ({}, [])


def test_a_benchmark_runs_once_and_gives_no_time():
    calls, imported_before = [], triton.testing.do_bench
    with tc.emulate():
        with pytest.warns(UserWarning, match="says nothing of a GPU"):
            times = triton.testing.do_bench(lambda: calls.append(1), quantiles=[0.5, 0.2, 0.8])
        assert ([*map(math.isnan, times)], calls) == ([True] * 3, [1])
        with pytest.raises(tc.DeviceError, match="timer cannot be emulated"):
            imported_before(lambda: None)
    assert triton.testing.do_bench is imported_before
