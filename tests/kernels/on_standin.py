"""The library's warm path, on a stand-in driver. `test_rows.py` runs this."""

import ctypes
import re

import pytest
import torch
from torch.autograd import forward_ad

import tirx_cuda as tc
from scripts import standin
from tirx_cuda.arch import get_arch
from tirx_cuda.kernels import capacity, launches
from tirx_cuda.kernels.op import Op


def halves(*shape, offset=0):
    return standin.as_cuda(torch.zeros(offset + torch.Size(shape).numel()).half()[offset:].view(shape))


@pytest.fixture
def slow_calls(monkeypatch):
    """The names of the ops whose calls took no shortcut."""
    names, call = [], Op.call
    monkeypatch.setattr(Op, "call", lambda op, *values: names.append(op.name) or call(op, *values))
    launches.forget()
    return names


def warm(function, slow_calls):
    for _ in range(3):
        slow_calls.clear()
        function()
    assert not slow_calls


def test_a_warm_call_launches_on_its_own_tensors_and_counts_its_write(slow_calls):
    with standin.watching() as driver:
        driver.types = [*[ctypes.c_void_p] * 3, ctypes.c_int, ctypes.c_float]
        warm(
            lambda: tc.kernels.rmsnorm(halves(3, 5, 4096), halves(4096), 0.25, out=halves(3, 5, 4096)),
            slow_calls,
        )
        x, weight, out = halves(3, 5, 4096), halves(4096), halves(3, 5, 4096)
        version = out._version
        assert tc.kernels.rmsnorm(x, weight, 0.25, out=out) is out
    assert not slow_calls
    assert out._version > version
    assert driver.launches[-1].grid == (15, 1, 1)
    assert driver.launches[-1].arguments == [x.data_ptr(), weight.data_ptr(), out.data_ptr(), 15, 0.25]


def test_any_other_call_goes_through_the_checks(slow_calls, monkeypatch):
    memory = torch.zeros(8192).half()

    def part(start, shape=(4, 256)):
        return standin.as_cuda(memory[start : start + 1024].view(shape))

    usual = {"x": part(0), "weight": halves(256), "eps": 0.0, "arch": "sm_90a", "out": part(1024)}
    with standin.watching():
        warm(lambda: tc.kernels.rmsnorm(**usual), slow_calls)
    monkeypatch.setattr(Op, "call", lambda *_: "checked")
    for change in (
        {"out": part(256)},
        {"out": part(2049)},
        {"out": part(2048, (256, 4))},
        {"out": usual["x"]},
        {"out": None},
        {"out": torch.zeros(4, 256).half()},
        {"x": standin.as_cuda(memory[4096:6144].view(4, 512)[:, :256])},
        {"x": part(0)._neg_view()},
        {"weight": halves(255)},
        {"weight": halves(256, offset=1)},
        {"weight": halves(256).requires_grad_()},
        {"weight": standin.as_cuda(torch.zeros(256))},
        {"weight": None},
        {"eps": -0.0},
        {"eps": False},
        {"eps": None},
        {"arch": "sm_80"},
    ):
        assert tc.kernels.rmsnorm(**usual | change) == "checked", change
    with forward_ad.dual_level():
        assert tc.kernels.rmsnorm(**usual) == "checked"


@standin.with_properties
def test_one_tensor_twice_and_two_weights_in_turn(slow_calls):
    x, weights = halves(128, 64), [halves(64, 64), halves(64, 128)]
    outs = [halves(128, 64), halves(128, 128)]
    with standin.watching() as driver:
        warm(lambda: tc.kernels.silu_mul(x, x, out=x), slow_calls)
        warm(
            lambda: [tc.kernels.gemm(x, w, out=out) for w, out in zip(weights, outs, strict=True)], slow_calls
        )
        driver.types, up = [ctypes.c_void_p] * 3, halves(128, 64)
        tc.kernels.silu_mul(x, up, out=x)
    assert driver.launches[-1].arguments == [x.data_ptr(), up.data_ptr(), x.data_ptr()]


class Opaque(ctypes.c_char):
    """A tensor map, whose bytes the stand-in leaves unwritten."""

    value = None


@pytest.fixture
def launched(monkeypatch):
    """From a call of one kernel to its launches, with all their arguments, and its tensor maps."""
    kinds = {"u32": ctypes.c_int, "u64": ctypes.c_uint64, "f32": ctypes.c_float, "b8": Opaque}
    types, built = [], launches.built

    def noting(*args):
        kernel = built(*args)
        types[:] = [
            kinds[kind] for kind in re.findall(r"\.param (?:\.align \d+ )?\.(\w+) .*_param_\d", kernel.ptx)
        ]
        assert ctypes.c_int in types
        return kernel

    def watch(call):
        with standin.watching() as driver:
            driver.types = types
            call()
        return driver.launches, driver.tensor_maps

    monkeypatch.setattr(launches, "built", noting)
    return watch


@standin.with_properties
@pytest.mark.parametrize("leading", [(), (3,)])
def test_a_new_m_is_not_planned_and_launches_what_a_plan_would(slow_calls, launched, leading):
    weight, sizes = (
        halves(256, 512).view(512, 256),
        range(97 // 3 + 1, 112 // 3) if leading else range(97, 113),
    )
    first = next(iter(sizes))
    calls = [(halves(*leading, m, 512), halves(*leading, m, 1), halves(*leading, m, 256)) for m in sizes]

    def multiply(a, scale, out):
        return launched(lambda: tc.kernels.gemm(a, weight, scale_a=scale, out=out))

    quick = [multiply(*call) for call in calls]
    assert len(slow_calls) == 1
    for call, found in zip(calls, quick, strict=True):
        launches.forget()
        assert multiply(*call) == found
    a, scale, out = calls[0]
    for other in [
        (halves(*leading, 200, 512), halves(*leading, 200, 1), halves(*leading, 200, 256)),
        (standin.as_cuda(torch.zeros(*leading, first, 520).half()[..., :512]), scale, out),
    ]:
        slow_calls.clear()
        multiply(*other)
        assert slow_calls
    with pytest.raises(tc.LaunchError, match="out has shape"):
        multiply(a, scale, calls[1][2])


@standin.with_properties
@pytest.mark.parametrize("kind", ["grown", "filled", "ragged", "paged"])
def test_a_new_length_is_not_planned_and_launches_what_a_plan_would(slow_calls, launched, kind):
    def integers(count):
        return standin.as_cuda(torch.zeros(count, dtype=torch.int32))

    def caches(length):
        filled = torch.zeros(2, 140, 2, 400, 64).half()[..., :length, :]
        return {
            "grown": lambda: [halves(140, 2, length, 64) for _ in "kv"],
            "filled": lambda: [*map(standin.as_cuda, filled)],
            "ragged": lambda: [*(halves(length, 2, 64) for _ in "kv"), integers(141), integers(141)],
            "paged": lambda: [*(halves(9, 4, 2, 64) for _ in "kv"), integers(141), integers(length)],
        }[kind]()

    function = getattr(tc.kernels, f"{kind}_attention", tc.kernels.attention)
    q, out = (halves(140, 8, 1, 64) if function is tc.kernels.attention else halves(140, 8, 64) for _ in "qo")
    calls = [caches(length) for length in (3, 2, 130, 399)]

    def attend(args):
        return launched(lambda: function(q, *args, out=out))

    quick = [*map(attend, calls)]
    assert len(slow_calls) == 1
    for args, found in zip(calls, quick, strict=True):
        launches.forget()
        assert attend(args) == found


@standin.with_properties
def test_a_new_length_of_a_tensor_that_is_queries_and_keys_is_both(slow_calls, launched):
    def attend(x, out):
        return launched(lambda: tc.kernels.attention(x, x, x, out=out))

    out = halves(140, 2, 20, 64)  # so few queries that the number of keys is left free
    warm(lambda: attend(halves(140, 2, 20, 64), out), slow_calls)
    with pytest.raises(tc.LaunchError, match="out has shape"):
        attend(halves(140, 2, 40, 64), out)


def test_the_driver_says_how_many_clusters_fit():
    found = capacity.clusters_at_once(torch.device("cuda", 0), get_arch("sm_90a"), 132, False)
    assert found == (132, 66, 44, 29, 22, 22, 14, 14)
