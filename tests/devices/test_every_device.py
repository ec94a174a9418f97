"""One suite, run on each device. Expected values are torch's, or written out."""

import math

import numpy as np
import pytest
import torch
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.devices.support import assert_same, call, cat, check, kinds, on_every_device, randn
from tirx_cuda.devices.table import device_for

pytestmark = [on_every_device, pytest.mark.filterwarnings("ignore:.*it runs in the emulator")]

NAN, INF = math.nan, math.inf
BF16, F16, F64 = torch.bfloat16, torch.float16, torch.float64
SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 1e-3, 7.25, -20.0, 90.0, -110.0, INF, -INF, NAN]
FUNCTIONS = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh sqrt rsqrt erf sigmoid "
    "floor ceil trunc round abs neg reciprocal sign relu square isnan isinf isfinite"
)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", [torch.float32, BF16, pytest.param(F64, marks=pytest.mark.slow)])
def test_functions_of_one_value(device, dtype):
    x = torch.tensor(SPECIAL, dtype=dtype)
    check(lambda x: [getattr(x, name)() for name in FUNCTIONS.split()], x, device=device)


@pytest.mark.parametrize("dtype", [torch.float32, F16])
def test_functions_of_two_floats(device, dtype):
    def functions(a, b):
        names = "add sub mul div maximum minimum pow atan2 fmod remainder floor_divide eq ne lt le gt ge"
        return [getattr(a, name)(b) for name in names.split()]

    a, b = torch.cartesian_prod(*[torch.tensor(SPECIAL, dtype=dtype)] * 2).T.contiguous()
    check(functions, a, b, device=device)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integers_wrap_floor_and_shift(device, dtype):
    limits = torch.iinfo(dtype)
    values = torch.tensor([limits.min, limits.max, -7, -1, 1, 2, 7, 70]).to(dtype)
    a, b = torch.cartesian_prod(values, values[values != 0]).T.contiguous()

    def wrapped(function):
        results = [function(x, y) for x, y in zip(a.tolist(), b.tolist(), strict=True)]
        return torch.tensor([(r - limits.min) % 2**limits.bits + limits.min for r in results], dtype=dtype)

    x, y = tc.Tensor(a, device), tc.Tensor(b, device)
    got = [x // y, x % y, x + y, x * y, -x]
    tc.realize(*got)
    meanings = [int.__floordiv__, int.__mod__, int.__add__, int.__mul__, lambda x, _: -x]
    for result, meaning in zip(got, meanings, strict=True):  # torch itself traps on the lowest value // -1
        assert_same(result, wrapped(meaning))
    check(lambda a, b: [a << b, a >> b, a & b, ~a ^ b, a.abs(), a / b, a.pow(3)], a, b, device=device)


def test_unsigned_types(device):
    big = [2**64 - 1, 2**63, 5]
    x = tc.Tensor(np.array(big, np.uint64), device)
    assert (x - 2**63).tolist() == [2**63 - 1, 0, 2**63 + 5]
    assert (x.amax().item(), x.argsort().tolist()) == (2**64 - 1, [2, 1, 0])
    assert (x.to("uint32") // 2 + x.to("uint16").to("uint32")).tolist() == [2**31 - 1 + 65535, 0, 7]


def test_nan_passes_through_max_and_relu(device):
    x = torch.tensor([[NAN, 1, 2], [1, NAN, 2], [1, 2, NAN]])
    rows = tc.Tensor(x, device)
    assert rows.amax(-1).isnan().all() and rows.amin(0).isnan().all()  # noqa: PT018
    assert_same(rows.relu(), x)
    assert rows.argmax(1).tolist() == rows.argmin(1).tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_no_identity_that_nan_or_infinity_breaks_is_used(device, dtype):
    def identities(x):
        return [x - x, x / x, x * 0, x.eq(x), x.ne(x), x.le(x), ~(x < 1), ~(x >= 1), (x + 1) - x, -x + 0]

    check(identities, torch.tensor([NAN, INF, 0.0, 1e30], dtype=dtype), device=device, tolerance=0)


def test_reductions_start_from_true_infinities(device):
    x = torch.full((3, 40), -INF)
    check(lambda x: [x.amax(1), (-x).amin(0), x.logsumexp(1), x.softmax(1)], x, device=device)


@pytest.mark.slow
def test_an_offset_past_31_bits(device):
    x = torch.empty(3, 2**30 + 8, dtype=torch.uint8, device="cuda" if device == "cuda" else "cpu")
    x[:, 5] = torch.tensor([1, 2, 41])  # no other page is ever touched
    lazy = tc.Tensor(x, device)
    assert (lazy[2, 5] + 1).item() == 42
    assert (lazy[:, 5] * 2).tolist() == [2, 4, 82]
    assert lazy[[2, 0], [5, 5]].tolist() == [41, 1]


def test_a_misaligned_slice(device):
    x = torch.arange(12.0)
    assert (tc.Tensor(x, device)[1:10] * 2).tolist() == list(range(2, 20, 2))
    assert (tc.Tensor(x[1:10], device) * 2).tolist() == list(range(2, 20, 2))


@pytest.mark.parametrize("fuse", [True, False])
def test_an_explicit_cast_survives_fusion(device, fuse):
    x = tc.Tensor([2049.0, 70000.0], device)
    assert (x.half().float() + 1).realize(fuse=fuse).tolist() == [2049, INF]


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_each_op_rounds_as_in_eager(device, dtype):
    a, b = randn(3, 64, dtype=dtype) * 200, randn(64, dtype=dtype) * 200
    check(lambda a, b: (a * b + a - b) * 0.3 - (-a).where(a > b, b / a), a, b, device=device, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, F16, BF16])
def test_narrow_floats_convert_as_in_torch(device, dtype):
    bits = torch.arange(2 ** (8 * dtype.itemsize)).to(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    every = bits[:: 1 if dtype.itemsize == 1 else 61].clone().view(dtype)
    check(lambda x: x.float(), every, device=device, tolerance=0)
    wide = every.float()
    near = torch.cat(
        [(wide[:-1] + wide[1:]) / 2, wide * 1.03, torch.tensor([464, 465, 61439, 61440, 65520, 1e9])]
    )
    check(lambda x: [x.to(dtype), x.to(dtype).float() * 2], near, device=device, tolerance=0)


def test_a_product_used_twice(device):
    accum = tc.Tensor([[3.0, -2.0]], device) @ tc.Tensor(torch.eye(2), device)
    d = accum * accum
    e = d - accum
    del accum
    assert kinds(d.plan(e)) == ["dot_general"]
    tc.realize(d, e)
    assert (d.tolist(), e.tolist()) == ([[9, 4]], [[6, 6]])


def test_a_transposed_result_of_a_product_and_a_reduction(device):
    def function(a, b, c):
        return [(a @ b).T.contiguous(), (a @ a.T + c.sum(-1)).T.contiguous()]

    check(function, randn(4, 8), randn(8, 12), randn(4, 4, 6), device=device)


def test_a_tiny_bf16_product(device):
    a, b = (tc.Tensor(torch.tensor(x, dtype=BF16), device) for x in ([[1.5, -2]], [[4], [0.5]]))
    assert (a @ b).tolist() == [[5.0]]


@pytest.mark.parametrize("dtype", [torch.float32, BF16, F64, torch.int8, torch.int64])
def test_matmul_with_batches_and_views(device, dtype):
    a, b = (randn(2, 3, 5, 16) * 2).round().to(dtype), (randn(2, 1, 8, 16) * 2).round().to(dtype)
    check(lambda a, b: [a @ b.mT, a.transpose(0, 1)[..., 0, :] @ b[0, 0, 0]], a, b, device=device)


def test_a_float32_product_keeps_its_precision(device):
    a, b = 1 + randn(8, 32) * 1e-4, randn(32, 8)
    assert_same(tc.Tensor(a, device) @ b, (a.double() @ b.double()).float(), 1e-5)


def test_fp8_products(device):
    a, b = randn(5, 32).to(torch.float8_e4m3fn), randn(16, 32).to(torch.float8_e5m2)
    assert_same(tc.Tensor(a, device).matmul(b.T, out_dtype="float32"), a.float() @ b.float().T, 1e-3)


@pytest.mark.parametrize(
    ("shape", "dim"), [((70001,), 0), ((2, 40000), 1), ((1000, 24), 0), ((3, 300, 8), 1), ((6, 5, 7), (0, 2))]
)
def test_long_and_strided_reductions(device, shape, dim):
    x = randn(*shape) + 1
    lazy = tc.Tensor(x, device)
    assert_same(lazy.sum(dim), x.double().sum(dim).float(), 1e-5)
    assert_same(lazy.amax(dim), x.amax(dim), 0)


def test_half_sums_accumulate_in_float32(device):
    assert tc.Tensor(torch.ones(4, 3000, dtype=BF16), device).sum(1).tolist() == [3008] * 4


def test_a_row_too_long_for_registers(device):
    check(lambda x: x.softmax(-1) * 1e4, randn(2, 40004), device=device, tolerance=1e-4)


def test_sorting_is_stable_and_puts_nan_last(device):
    x = torch.tensor([SPECIAL + SPECIAL[::-1]] * 2)
    check(lambda x: [*x.sort(stable=True), x.argsort(stable=True, descending=True)], x, device=device)


@pytest.mark.slow
def test_long_rows_sort_and_scan(device):
    check(lambda x: [*x.topk(7), x[:, :2100].sort().values], randn(2, 5000), device=device)
    check(lambda x: (x > 0).cumsum(1), randn(2, 9000), device=device)


def test_cumsum(device):
    check(lambda x: [x.cumsum(0), x.cumsum(1)], randn(3, 130), device=device)


def test_joining_and_padding(device):
    def join(a, b):
        return [cat([a, b.exp(), a], 1), cat([b[:, :3]] * 19), call("pad", a, (1, -1, 0, 2), value=7)]

    check(join, randn(4, 3), randn(4, 8), device=device)


def test_gather_and_scatter(device):
    def move(x, index):
        return [call("embedding", index, x), x.scatter_add(0, index, x[:3, :3]), x[index[0], index[1] - 9]]

    check(move, randn(6, 16), torch.tensor([[5, 0, 0], [1, 1, 4], [5, 0, 2]]), device=device)


@pytest.mark.parametrize("bad", [6, -7, 2**40, -(2**62)])
def test_an_index_out_of_range_is_an_error(device, bad):
    data = randn(6, 16)
    x, index = tc.Tensor(data.clone(), device), tc.Tensor([1, bad], device)
    for result in (
        x[index],
        index.embedding(x),
        x.T.index_select(1, index).sum(1),
        x.index_add(0, index, x[:2]),
    ):
        with pytest.raises(IndexError, match=r"test_every_device.py:\d+: an index is outside .* size 6"):
            result.torch()
    x[index] = 0.0
    with pytest.raises(tc.IndexingError):
        x.realize()
    assert_same(x, data.index_fill(0, torch.tensor(1), 0))  # the bad index wrote nothing


def test_an_index_that_padding_hides_is_not_checked(device):
    table, index = randn(5, 4), torch.tensor([103, 100])
    check(lambda x, i: call("pad", x[i - 100], (0, 0, 3, 3)), table, index, device=device)


def test_integer_division_by_zero_is_an_error(device):
    with pytest.raises(tc.GraphError, match="division by zero"):
        (7 // tc.Tensor([1, 0], device)).torch()


def test_a_write_that_reads_its_own_transpose(device):
    data = randn(40, 40)
    x = tc.Tensor(data.clone(), device)
    before = x * 2
    x.set(x.T + 1)
    after = x + before
    assert_same(after, data.T + 1 + data * 2)
    assert_same(x, data.T + 1)


def test_empty_tensors(device):
    def empty(x, y):
        return [x + 1, x.sum(0), x.softmax(1), x.T @ x, cat([x, y]), x.cumsum(0), x.mean(0), (x > 0).all(0)]

    check(empty, randn(0, 4), randn(2, 4), device=device)


def test_iterate_stops_at_its_predicate_or_its_bound(device):
    target = tc.Tensor([2.0, 9.0, 1e4], device)

    def newton(steps):
        return tc.iterate(
            lambda root, count: ((root + target / root) * 0.5, count + 1),
            target,
            tc.Tensor(0, device),
            steps=steps,
            until=lambda root, _: ((root * root / target - 1).abs() < 1e-5).all(),
        )

    expected, taken = torch.tensor([2.0, 9.0, 1e4]), 0
    while (expected**2 / target.torch().cpu() - 1).abs().max() >= 1e-5:
        expected, taken = (expected + target.torch().cpu() / expected) / 2, taken + 1
    root, count = newton(100)
    assert "iterate" in kinds(root.plan(count))
    assert_same(root, expected)
    assert (count.item(), newton(3)[1].item(), newton(0)[0].tolist()) == (taken, 3, [2, 9, 1e4])


def test_iterate_may_write_what_it_carries(device):
    def step(table, at):
        table[at + 2] = table[at] + table[at + 1]
        return table, at + 1

    start = tc.Tensor([1, 1, 0, 0, 0, 0], device)
    table, _ = tc.iterate(step, start, tc.Tensor([0], device), steps=4)
    assert (table.tolist(), start.tolist()) == ([1, 1, 2, 3, 5, 8], [1, 1, 0, 0, 0, 0])


@tc.register_codegen("cuda.test_graph_mix", pure=True)
def mix(a: tc.f32, b: tc.f32, t: tc.f32, squared: bool = False) -> tc.f32:
    return tc.cpp(f"return fmaf({'t * t' if squared else 't'}, b - a, a);")


def test_an_intrinsic_is_an_elementwise_op(device):
    a, b = randn(5, 24), randn(24, dtype=BF16)
    y = (mix(tc.Tensor(a, device).exp(), b, 0.5, squared=True) + 1).sum(1)
    assert len(kinds(y.plan())) == (4 if device == "cpu" else 1)
    assert_same(y, (torch.lerp(a.exp(), b.float(), 0.25) + 1).sum(1))


@T.prim_func
def scale_and_flip(
    X: T.Buffer((4, 8), "float32"), Y: T.Buffer((4, 8), "float32"), by: T.float32, Z: T.Buffer((32,), "int32")
):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([32])
    Y[t // 8, 7 - t % 8] = X[t // 8, t % 8] * by
    Z[t] = t


def test_a_users_kernel_is_one_launch_of_the_plan(device):
    x = randn(8, 4)
    outputs = tc.Output((4, 8), torch.float32), 3.0, tc.Output([32], "int32")
    y, z = tc.kernel_call(scale_and_flip, tc.Tensor(x, device).T + 1, *outputs)
    result = y.flatten() + z
    assert kinds(result.plan()) == ["elementwise_single", "kernel_call", "elementwise_fusion"]
    assert_same(result, ((x.T + 1) * 3).flip(1).flatten() + torch.arange(32))
    alone, _ = tc.kernel_call(tc.build(scale_and_flip), tc.Tensor(x.T, device), *outputs)
    assert_same(alone, (x.T * 3).flip(1))


def test_scalars_offsets_and_the_batch_need_no_new_kernel(device, monkeypatch):
    def run(batch, scale, start):
        def function(x, table):
            y = call("rms_norm", x * scale + table[start], (64,), eps=1e-3 * scale)
            return [y, (x + start).sum(0), (x * x).sum(), x.mean(0), x @ table.T + scale]

        check(function, randn(batch, 64), randn(8, 64), device=device, tolerance=1e-4)

    chosen, seen = device_for(device), []
    if device == "interpreter":
        return run(3, 2.0, 1)
    stock_compile = chosen.compile
    monkeypatch.setattr(chosen, "compile", lambda work: seen.append(work) or stock_compile(work))
    run(3, 2.0, 1)
    known = set(seen)
    for arguments in [(4, 0.5, 2), (17, 3.0, 0)]:
        run(*arguments)
    assert len(seen) > 2 * len(known) > 0
    assert set(seen) == known
    return None


@pytest.mark.slow
def test_a_chain_of_100_000_ops(device):
    x = tc.Tensor(torch.zeros(8, dtype=torch.int32), device)
    for _ in range(50_000):
        x = (x + 3) ^ 1
    expected = 0
    for _ in range(50_000):
        expected = (expected + 3) ^ 1
    assert x.tolist() == [expected] * 8


def test_a_product_of_filled_tensors_follows_their_values(device):
    for value in (2, 3):
        filled = tc.Tensor.full((2, 2), value, dtype=torch.int32, device=device)
        assert (filled @ filled).tolist() == [[2 * value * value] * 2] * 2


def test_a_product_reads_a_flip_of_a_stored_flip(device):
    check(lambda x: [y := x.flip(0), y[1:].flip(0) @ x[:4]], randn(5, 4), device=device)
