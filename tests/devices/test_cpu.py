"""What only the cpu device has: vectors, threads, BLAS and its cache."""

import ctypes
import dataclasses
import math
import mmap
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tirx_cuda as tc
from tests.devices.support import assert_same, call, cat, check, randn
from tirx_cuda.devices import executable
from tirx_cuda.devices.cpu import jit, threads
from tirx_cuda.devices.cpu.host import REGISTERS, Host, this_host
from tirx_cuda.devices.cpu.kernels import kernel_for
from tirx_cuda.devices.cpu.passes import passes_of
from tirx_cuda.devices.table import device_for
from tirx_cuda.plan.lowering import lower

HALVES = [torch.bfloat16, torch.float16]


def lazy(x):
    return tc.Tensor(x, "cpu")


def only_call(result):
    (task,) = result.plan()._tasks
    return lower(task)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def fenced():
    """One page of floats, between two that fault."""
    size = mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, 3 * size), dtype=torch.float32).view(3, -1)
    for page in (0, 2):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages[page].data_ptr()), ctypes.c_size_t(size), 0) == 0
        )
    return pages[1].copy_(randn(size // 4))


# Vectors


@pytest.mark.parametrize("margin", [1, 37, 128])
def test_nothing_outside_a_tensor_is_read(fenced, margin):
    def padded(x):
        return call("pad", x, (margin, margin)), call("pad", x.flip(0)[::2], (margin, 3))

    for got, expected in zip(padded(lazy(fenced)), padded(fenced), strict=True):
        assert_same(got, expected, 0)


def test_a_product_reads_nothing_outside_its_operands(fenced):
    a, b = fenced[-37:].view(1, 37), fenced[-37 * 5 :].view(5, 37)
    assert_same(lazy(a) @ lazy(b).T, a @ b.T)


@pytest.mark.parametrize("width", [2, 7, 33, 200, 1030])
def test_rows_of_any_width(width):
    check(lambda x: (x.softmax(-1), x.argmax(-1)), randn(5, width), device="cpu")


@pytest.mark.parametrize("half", [3, 40, 64])
def test_halves_that_swap_within_a_vector_or_between_two(half):
    check(lambda x: x + cat([-x[:, half:], x[:, :half]], 1), randn(9, 2 * half), device="cpu", tolerance=0)


@pytest.mark.parametrize("width", [35, 100, 515])
def test_rows_that_end_within_a_vector(width):
    def function(x, bias, scale):
        padded = x.new_zeros(7, width + 3) if isinstance(x, torch.Tensor) else lazy(torch.zeros(7, width + 3))
        padded[:, 1:-2] = x.flip(1) * scale + bias
        return padded, call("pad", x[:, 1:], (2, 1))

    check(function, randn(7, width), randn(width), randn(7, 1), device="cpu", tolerance=0)


def test_columns_in_more_than_one_block():
    check(lambda x: (x.sum(0), x.amax(0) * 2), randn(9, 2500), device="cpu")


@pytest.fixture(params=[4, 8, 16], ids=["sse2", "avx2", "avx512"])
def _each_width(request, monkeypatch):
    """LLVM splits a vector that is wider than the host's, so any host can add in the order of any other."""
    monkeypatch.setattr(Host, "lanes", property(lambda _: REGISTERS * request.param))
    host = this_host()
    own = dataclasses.replace(host, features=host.features + host.features[:1] * request.param)  # its own key
    monkeypatch.setattr(device_for("cpu"), "host", own)
    monkeypatch.setattr(executable, "_cache", type(executable._cache)())


@pytest.mark.usefixtures("_each_width")
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((2**22,), 0), ((600, 2**13), 1), ((200, 2**13), 0), ((600, 4095), 1), ((600, 2**11), 1)],
)
def test_long_sums_do_not_drift(shape, dim):
    x = torch.tensor(0.1).expand(shape).contiguous()
    torch.testing.assert_close(lazy(x).sum(dim).torch().double(), x.double().sum(dim), rtol=2e-6, atol=0)


@pytest.mark.usefixtures("_each_width")
@pytest.mark.parametrize("k", [3, 2**11, 2**18 + 7])
def test_long_dot_products_do_not_drift(k):
    a, b = torch.full((2, k), 0.1), torch.full((5, k), 0.7)
    found = (lazy(a) @ lazy(b).T).torch().double()
    torch.testing.assert_close(found, a.double() @ b.double().T, rtol=2e-6, atol=0)


@pytest.mark.parametrize(("width", "times"), [(4096, 1), (2**17, 2)])
def test_exponentials_are_computed_once_if_the_row_fits(width, times):
    loop = dataclasses.replace(only_call(lazy(torch.zeros(2, 4096)).softmax(-1)).loop, width=width)
    assert sum(loop.steps[number].op == "exp" for each in passes_of(loop) for number in each.steps) == times


@pytest.mark.parametrize("width", [4096, 4099])
def test_a_streamed_output_whose_rows_may_be_misaligned(set_threads, width):
    set_threads(2)
    check(lambda x: x - x.amax(1, True), randn(1025, width), device="cpu", tolerance=0)


# Threads


@pytest.mark.parametrize("team", [threads.team, threads.python_team], ids=["openmp", "python"])
def test_results_do_not_depend_on_the_threads(set_threads, monkeypatch, team):
    def results():
        x = lazy(randn(1001, 777))
        return [y.torch() for y in (x.exp(), x.softmax(1), x.sum(0), x[:2] @ x.T)]

    sizes = []
    monkeypatch.setattr(threads, "team", lambda *args: (sizes.append(args[2]), team(*args)))
    set_threads(1)
    alone = results()
    assert not sizes
    set_threads(3)
    lazy(randn(100)).exp().realize()
    assert not sizes
    assert all(map(torch.equal, results(), alone))
    assert len(sizes) >= 4
    assert max(sizes) == 3


def test_torchs_own_threads_are_used():
    assert (threads.team is not threads.python_team) == torch.backends.openmp.is_available()


def test_stores_that_meet_are_made_in_order(set_threads):
    set_threads(3)
    places, x = torch.arange(300_000) * 7 % 5, randn(300_000)
    expected = np.zeros(5, "float32")
    np.add.at(expected, places.numpy(), x.numpy())
    assert_same(lazy(torch.zeros(5)).index_add(0, lazy(places), lazy(x)), torch.from_numpy(expected), 0)
    assert_same(lazy(torch.zeros(5)).scatter(0, lazy(places), lazy(x)), x[-5:][places[-5:].argsort()], 0)


def test_several_python_threads_at_once(set_threads):
    set_threads(2)

    def work(seed):
        x = randn(400, 523) + seed
        for _ in range(10):
            assert_same((lazy(x).softmax(1) @ lazy(x).T).tanh(), (x.softmax(1) @ x.T).tanh())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


# Products


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *HALVES])
@pytest.mark.parametrize(
    ("batch", "m", "k", "n"), [(1, 1, 100, 7), (3, 2, 5, 9), (2, 3, 64, 1), (1, 40, 200, 150)]
)
def test_products_with_transposed_weights(dtype, batch, m, k, n):
    a, b = randn(batch, m, k + 3, dtype=dtype), randn(batch, n, k, dtype=dtype) / math.sqrt(k)
    for weights in (b, b[0]):
        expected = (a[..., 3:].double() @ weights.double().mT).to(dtype)
        product = lazy(a)[..., 3:] @ lazy(weights).mT
        assert_same((lazy(a)[..., 3:] @ lazy(weights).mT).relu(), expected.relu())
        assert_same(product, expected)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("m", [1, 64])
def test_a_bias_is_added_to_unrounded_sums(dtype, m):
    x, weights = torch.ones(m, 4097, dtype=dtype), torch.ones(16, 4097, dtype=dtype)
    result = lazy(x).linear(lazy(weights), lazy(torch.full((16,), -4096, dtype=dtype)))
    assert_same(result, torch.ones(m, 16, dtype=dtype), 0)


def test_torchs_settings_do_not_change_a_product():
    a, b = randn(128, 256), randn(256, 96)
    before = torch.get_float32_matmul_precision()
    try:
        with torch.autocast("cpu", torch.bfloat16):
            cast = (lazy(a) @ lazy(b)).torch()
        torch.set_float32_matmul_precision("medium")
        rough = (lazy(a) @ lazy(b)).torch()
    finally:
        torch.set_float32_matmul_precision(before)
    for got in (cast, rough):
        assert_same(got, (a.double() @ b.double()).float(), 1e-4)


# The cache


def test_the_disk_cache_is_by_loop_and_processor(tmp_path, monkeypatch):
    monkeypatch.setenv("TIRX_CUDA_CACHE_DIR", str(tmp_path))
    built, build = [], jit.optimised
    monkeypatch.setattr(jit, "optimised", lambda *args: built.append(args) or build(*args))
    x, host = randn(100), this_host()

    def builds(function, host):
        found, out, before = only_call(function(lazy(x))), torch.zeros(100), len(built)
        memory = [x if node.op == "input" else out for node in found.buffers]
        kernel_for.__wrapped__(found.loop, host)(*memory, *found.integers)
        assert torch.equal(out, function(x))
        return len(built) - before

    lesser = dataclasses.replace(host, features=tuple(x for x in host.features if x[1:] != "aes"))
    assert [builds(abs, host), builds(abs, host), builds(lambda x: -x, host), builds(abs, lesser)] == [
        1,
        0,
        1,
        1,
    ]
    for entry in tmp_path.rglob("*.zip"):
        entry.write_bytes(entry.read_bytes().replace(b"define", b"defile"))
    assert [builds(abs, host), builds(abs, host)] == [1, 0]


def test_no_temporary_folder_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(tc.Error, match="TMPDIR"):
        kernel_for.__wrapped__(only_call(-lazy(randn(9))).loop, this_host())
