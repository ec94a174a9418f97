"""The lazy tensor's own behaviour, which no device changes."""

import copy
import itertools
import operator
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import tirx_cuda as tc
from tests.devices.support import assert_same, call, check, kinds, randn


def lazy(data):
    return tc.Tensor(data, "interpreter")


def test_memory_is_shared_with_torch_and_numpy():
    data, array = randn(4, 6)[1:, ::2], np.arange(6, dtype=ml_dtypes.bfloat16)
    assert (lazy(data).torch().data_ptr(), lazy(data).torch().stride()) == (data.data_ptr(), data.stride())
    assert np.shares_memory(lazy(array)[2:].numpy(), array)
    assert lazy(array).dtype == torch.bfloat16
    result = lazy(data) + 1
    assert result.torch().data_ptr() == result.numpy().ctypes.data == torch.from_dlpack(result).data_ptr()


def test_awkward_arrays_are_copied_and_read_only_ones_protected():
    assert lazy(np.arange(4)[::-1]).tolist() == lazy(np.array([3, 2, 1, 0], ">i4")).tolist() == [3, 2, 1, 0]
    frozen = lazy(np.frombuffer(bytes(8), np.float32))
    with pytest.raises(tc.GraphError, match="read-only"):
        frozen.set(1)
    assert frozen.clone().set(1).tolist() == [1, 1]


def test_nothing_runs_until_it_is_read():
    with tc.emulator.record() as profiles:
        y = tc.Tensor([1.0], "emulator") + 1
        assert "pending" in repr(y)
        y.plan()
        assert not profiles
        assert y.item() == y.item() == 2
    assert len(profiles) == 1
    assert not y.plan().schedule.work_items


def test_a_copy_or_a_pickle_holds_the_values():
    x = tc.Tensor([1, 2], "emulator", arch="sm_80")
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert twin._device is x._device
        assert twin.torch().add_(1).tolist() == [2, 3]
    assert x.tolist() == [1, 2]


def test_promotion_is_torchs():
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64]
    tensors = [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in ((), (2,))]
    for a, b in itertools.product(tensors, [*tensors, True, 2, 2.5]):
        other = lazy(b) if isinstance(b, torch.Tensor) else b
        for function in (lambda a, b: a + b, lambda a, b: b * a, lambda a, b: a / b, lambda a, b: a < b):
            assert_same(function(lazy(a), other), function(a, b))


def test_torch_tensors_and_arrays_mix_with_lazy_ones():
    x = randn(3)
    for other in (x, x.numpy()):
        assert_same(other * lazy(x) - other, x * x - x)
        assert_same(lazy(-x).max(other), x.abs())


KEYS = [
    1, -1, (1, 2), slice(1, None), (..., slice(None, None, 2)), (None, 0, ..., None), slice(5, 2), [2, 0],
    (slice(None), [[0], [3]], [1, -1]), ([0, 1], slice(None), [1, 2]), (0, slice(1, 3), [4]), (..., []),
]  # fmt: skip


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_reading_and_writing_by_index(key):
    def write(x):
        x[key] = x[key] * 2 + 1
        x[key] += 1
        return x

    check(lambda x: x[key], randn(3, 4, 5), device="interpreter")
    check(write, randn(3, 4, 5), device="interpreter")


METHODS = [
    lambda x: [*x.split(3, 1), *x.split([1, 3], 1), *x.chunk(2, 2), *x.unbind(0), x.narrow(2, -3, 2)],
    lambda x: [x.repeat(2, 1, 1, 3), x.repeat_interleave(2, 1), x.unflatten(1, (2, -1)), x.movedim(0, -1)],
    lambda x: [x.var(1), x.std((0, 2), keepdim=True, correction=0), x.mean(), x.logsumexp(1), x.prod(2)],
    lambda x: [*x.max(1), *x.min(0, keepdim=True), x.max(), x.max(-x), x.argmin(), x.argmax(keepdim=True)],
    lambda x: [x.triu(-1), x.masked_fill(x > 0, 7), x.clamp(max=0.5), x.view(torch.int32), x.log_softmax(0)],
    lambda x: [x.clamp_min(0).clamp_max(1), x[0].expand_as(x), x[0].mm(x[1].T), x.bmm(x.mT), x**1],
    lambda x: [x**2, x**-2, x**0, x.abs() ** 0.5, x.abs() ** 1.7, 2**x, 3 // x, 3 % x, 1 - x, 1 / x],
    lambda x: [x.div(0.3, rounding_mode=mode) for mode in (None, "trunc", "floor")],
    lambda x: [call(name, x * 9) for name in ("silu", "gelu", "hardswish", "softplus", "leaky_relu")],
    lambda x: [call("gelu", x, approximate="tanh"), call("layer_norm", x, (4, 5), x[0], x[1])],
    lambda x: [call("rms_norm", x, (5,), x[0, 0]), call("linear", x, x[0], x[0, :, 0]), x[0, 0] @ x.mT],
    lambda x: call("scaled_dot_product_attention", x, x, x, x[0, :, :4] > 0.3),
    lambda x: [x.logical_and(x > 0), x.logical_not(), (x > 0).sum(1), (x > -9).all()],
    lambda x: [x.sum(dtype=torch.float64), x.index_put((x[0, 0].argsort() % 3,), x[0], True)],
    lambda x: [x.add(x[0], alpha=0.3), x.sub(2, alpha=3), x.long().sub(x.gt(0).long() + 1, alpha=-2)],
    lambda x: x.index_add(1, x[0, 0, :2].argsort(), x[:, 2:], alpha=-0.5),
    lambda x: [x.round(decimals=2), (x * 100).round(decimals=-1), x.half().round(decimals=1)],
    lambda x: [x.gt(0).any(()), x.all([]), x.gt(1).to(torch.uint8).any(0), x.gt(-1).to(torch.uint8).all(1)],
    lambda x: [x.movedim((0, 1), (2, 0)), x.movedim([-1, 0], [1, 2]), x[0, 0, 0].movedim(0, -1)],
    lambda x: call("scaled_dot_product_attention", x, x, x, None, 0.0, True),
    lambda x: [x.sum(0, dtype=None), x[0, 0, 0].argmax(0, True), x * np.float32(2), call("pad", x, (-1, 2))],
    lambda x: x.index_copy(1, x[0, 0, :2].argsort(), x[:, 2:]),
]  # fmt: skip


@pytest.mark.parametrize("function", METHODS)
def test_methods_have_torchs_results(function):
    check(function, randn(3, 4, 5), device="interpreter")


def test_alpha_rounds_a_narrow_float_once():
    a, b = randn(500).half(), randn(501)[1:].half()
    assert_same(lazy(a).add(b, alpha=0.375), (a.double() + 0.375 * b.double()).half(), 0)


def test_tensors_made_from_nothing():
    made = {"device": "interpreter"}
    for args in [(5,), (2, 11, 3), (5, 0, -2), (0.5, 2, 0.25), (0,)]:
        assert_same(tc.Tensor.arange(*args, **made), torch.arange(*args))
    assert_same(tc.Tensor.full((2, 3), True, **made), torch.full((2, 3), True))
    assert_same(
        tc.Tensor.stack([tc.Tensor.zeros(2, **made), tc.Tensor.ones([2], **made)], 1),
        torch.tensor([[0.0, 1]] * 2),
    )


def test_a_write_reaches_the_data_and_its_views_but_not_earlier_results():
    data = torch.zeros(2, 3)
    x = lazy(data)
    row, earlier, clone, flat, twin = x[1], x + 1, x.clone(), x.T.reshape(6), lazy(data[1]) + 5
    x[:, 1] = 7
    x[x == 0] = -1
    assert not data.any()
    assert row.tolist() == data[1].tolist() == [-1, 7, -1]
    assert (earlier.sum().item(), clone.sum().item(), flat.sum().item(), twin.tolist()) == (6, 0, 0, [5] * 3)


def test_a_write_happens_once():
    x = lazy(torch.zeros(2))
    x += 1
    first, second = x * 2, x * 3
    assert (first.tolist(), second.tolist(), x.tolist()) == ([2, 2], [3, 3], [1, 1])


def test_equal_values_are_written_apart():
    x = lazy(torch.zeros(3))
    a, b, c = x + 1, x + 1, x + 1
    a[0], b[1] = 5, 6
    tc.realize(a, b, c)
    assert (a.tolist(), b.tolist(), c.tolist()) == ([5, 1, 1], [1, 6, 1], [1, 1, 1])
    d, e = x + 2, x + 2
    tc.realize(d, e)
    assert (d.set(0).tolist(), e.tolist()) == ([0] * 3, [2] * 3)


def test_two_tensors_over_one_memory():
    data = randn(4, 4)
    expected = data.T.clone()
    assert_same(lazy(data).set(lazy(data.T)), expected)


def test_an_elementwise_write_is_one_launch_with_no_buffer():
    x = lazy(randn(4, 4))
    plan = x.set(x * 2 + 1).plan()
    assert (kinds(plan), len(plan.schedule.buffers)) == (["elementwise_fusion"], 1)


def test_a_failed_run_that_wrote_memory_is_not_repeated():
    x = lazy(torch.zeros(3))
    bad, good = x[[9]], x + 5
    x += 1
    with pytest.raises(tc.IndexingError):
        x.realize()
    assert (x.tolist(), good.tolist()) == ([1] * 3, [5] * 3)
    with pytest.raises(tc.IndexingError):
        bad.torch()


def test_a_run_that_stops_after_a_write_is_not_repeated():
    data = torch.zeros(3)
    x = lazy(data)
    x += 1
    bad = tc.iterate(lambda y: y[y.long() + 7], x, steps=2)
    with pytest.raises(tc.IndexingError):
        bad.torch()
    with pytest.raises(tc.GraphError, match="had begun to write"):
        x.torch()
    assert data.tolist() == [1] * 3
    assert lazy(data).set(5).tolist() == [5] * 3


def test_a_run_that_stops_before_a_write_loses_nothing():
    x = lazy(torch.zeros(3))
    bad = tc.iterate(lambda y: y[y.long() + 7], x, steps=2)
    x += 1
    with pytest.raises(tc.IndexingError):
        x.torch()
    del bad
    assert x.tolist() == [1] * 3


def test_pending_writes_of_one_memory_on_two_devices_are_refused():
    data = torch.zeros(3)
    first, second = lazy(data).set(1), tc.Tensor(data, "cpu").set(2)
    with pytest.raises(tc.GraphError, match="realise one write"):
        first.realize()
    del second
    assert first.tolist() == [1] * 3


@pytest.mark.parametrize("name", ["floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"])
def test_every_augmented_assignment_writes_in_place(name):
    data, function = torch.tensor([5, 7, -9]), getattr(operator, f"i{name}")
    expected = function(data.clone(), 3)
    function(lazy(data), 3).realize()
    assert_same(data, expected)


def test_a_number_formats_as_one():
    assert f"{lazy([0.5, 2]).sum():.2f}" == "2.50"


def test_long_chains_of_views_and_writes_do_not_recurse():
    data = randn(6, 4)
    x, y = lazy(data), lazy(torch.zeros(2))
    for _ in range(1500):
        data, x = data.T.reshape(6, 4), x.T.reshape(6, 4)
        y[0] += 1
    assert_same(x + 0, data)
    assert y.tolist() == [1500, 0]


@tc.register_codegen("cuda.test_tensor_clock")
def clock(x: tc.u32) -> tc.u32:
    return tc.asm("mov.u32 $out, %clock; add.u32 $out, $out, $x;")


MISTAKES = [
    (lambda x: x + x.T, r"\[2, 3\] and \[3, 2\] do not broadcast"),
    (lambda x: x @ x, "cannot multiply"),
    (lambda x: x @ x.T.half(), "one dtype"),
    (lambda x: x.reshape(4, -1), "cannot reshape"),
    (lambda x: x.T.view(6), "use reshape"),
    (lambda x: x.sum(2), "no dimension 2"),
    (lambda x: x.sum((0, 0)), "twice"),
    (lambda x: x.var(False), "no dimension False"),
    (lambda x: x.softmax(None), "no dimension None"),
    (lambda x: x[0, 0].split(1), "no dimension 0"),
    (lambda x: x.chunk(2, None), "no dimension None"),
    (lambda x: x.argmax(keepdim=None), "keepdim must be True or False"),
    (lambda x: x.sum(0, torch.float64), "keepdim must be True or False"),
    (lambda x: x.var(correction="1"), "correction must be a number"),
    (lambda x: x.sum(dtype=x), "cannot hold"),
    (lambda x: x.topk(()), "whole numbers"),
    (lambda x: x.expand_as((2, 3)), "takes a tensor, not tuple"),
    (lambda x: x.type_as(torch.half), "takes a tensor, not dtype"),
    (lambda x: x.index_put(0, 1.0), "a tuple of tensors"),
    (lambda x: x.long().add(1, alpha=0.5), "alpha must be a whole number"),
    (lambda x: x.long().index_add(0, [0], x[:1].long(), alpha=2.5), "alpha must be a whole number"),
    (lambda x: x.long().round(decimals=1), "needs floats"),
    (lambda x: x.movedim((0, 1), 0), "one destination for each"),
    (lambda x: x.tril(0.5), "whole numbers"),
    (lambda x: x.scaled_dot_product_attention(x, x, dropout_p=0.1), "dropout is for training"),
    (lambda x: tc.Tensor.stack(None), "a list of tensors"),
    (lambda x: tc.iterate(x, x, steps=2), "must be functions"),
    (lambda x: tc.save_safetensors([x], "x.safetensors"), "must be dicts"),
    (lambda x: tc.load_safetensors(None), "expected a path"),
    (lambda x: x.select(0, "a"), "whole numbers"),
    (lambda x: x.repeat_interleave(-1, 0), "at least 0"),
    (lambda x: x.pad((1, 1), value=x), "must be one number"),
    (lambda x: x.full((2,), 2**70), "fit in 64 bits"),
    (lambda x: x[2], "index 2 is outside"),
    (lambda x: x[0, 0, 0], "too many"),
    (lambda x: x[x > 0], "depend on the data"),
    (lambda x: x[::-1], "at least 1"),
    (lambda x: x[x], "must be a signed integer"),
    (lambda x: x & x, "not defined for float32"),
    (lambda x: x.long().mean(), "needs floats"),
    (lambda x: x.long() // 0, "division by zero"),
    (lambda x: x[:0].amax(0), "empty dimension"),
    (lambda x: x.topk(4), "no 4 elements"),
    (lambda x: x.where(x, x), "bool condition"),
    (lambda x: x.expand(3, 3), "cannot expand"),
    (lambda x: x[0].expand(2, 3).set(x), "overlap"),
    (lambda x: x.set(x.T), "cannot expand"),
    (lambda x: x.to(torch.complex64), "cannot hold"),
    (lambda x: x.to("emulator"), "to change device"),
    (lambda x: x + "1", "cannot make a tensor of str"),
    (lambda x: x + 2**70, "64 bits"),
    (lambda x: x + x.to(torch.float8_e5m2), "no common dtype"),
    (lambda x: x + tc.Tensor(1.0, "emulator"), "another on emulator"),
    (lambda x: tc.Tensor.cat([x, x.T]), "equal sizes"),
    (lambda x: tc.Tensor(x, "tpu"), "no device 'tpu'"),
    (lambda x: tc.realize(x, 3), "expected a tc.Tensor"),
    (lambda x: bool(x), "not one number"),
    (lambda x: tc.iterate(lambda y: y.T, x, steps=2), "must return tensors like"),
    (lambda x: tc.iterate(lambda y: y, x, steps=2, until=lambda y: y > 0), "one bool"),
    (lambda x: tc.iterate(lambda y: y + y.sum().item(), x, steps=2), "no values yet"),
    (lambda x: tc.iterate(lambda y: x.set(y) + 1, x + 1, steps=2), "writes a tensor from outside"),
    (lambda x: tc.kernel_call(print, x), "takes a tc.Kernel"),
    (lambda x: clock(x.to("uint32")), "must be pure"),
    (lambda x: tc.ops.exp2_approx(x.double()), "cast it"),
    (lambda x: tc.ops.warp_sum(x), "must be pure"),
]


@pytest.mark.parametrize(("mistake", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_refused_at_its_own_line(mistake, message):
    data = randn(2, 3)
    x = lazy(data.clone())
    with pytest.raises(tc.Error, match=message):
        mistake(x)
    assert_same(x, data)


def test_cuda_without_a_gpu_points_to_the_emulator(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(tc.DeviceError, match="emulator"):
        tc.Tensor([1], "cuda")


def test_the_cpu_says_that_it_emulates_an_intrinsic():
    with pytest.warns(UserWarning, match="exp2_approx is GPU code"):
        assert tc.ops.exp2_approx(tc.Tensor([3.0, 1.0, 0.0], "cpu")).tolist() == pytest.approx([8, 2, 1])


def test_an_overridden_intrinsic_gets_a_new_kernel():
    def register(factor):
        @tc.register_codegen("cuda.test_tensor_times", pure=True, override=True)
        def times(x: tc.f32) -> tc.f32:
            return tc.cpp(f"return x * {factor};")

        return times

    assert [register(factor)(tc.Tensor([2.0], "emulator")).item() for factor in (3, 5)] == [6, 10]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("op", ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "trunc"])
def test_a_scalar_beside_a_narrow_float_is_rounded_only_where_eager_rounds_it(dtype, op):
    function = getattr(operator, op, lambda a, b: a.div(b, rounding_mode="trunc"))
    x = torch.tensor([1000.0, -60000, 0.1, 1e-3, 37.3, -7]).to(dtype)
    for value in (65536.0, 0.1, 3.0007, 70001):
        for scalar in (value, torch.tensor(value), torch.tensor(value, dtype=torch.float64)):
            assert_same(function(lazy(x), scalar), function(x, scalar), 0)
