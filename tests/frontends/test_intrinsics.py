"""Every pure intrinsic on tensors: eagerly, lazily, compiled and in epilogues, and their gradients."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F

import tirx_cuda as tc
from tests.support import ROOT

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@tc.register_codegen("ptx.tensors.divmod")
def divmod_(a: tc.i32, b: tc.i32) -> tuple[tc.i32, tc.i32]:
    return tc.asm("div.s32 $out0, $a, $b; rem.s32 $out1, $a, $b;")


@tc.register_codegen("cuda.tensors.weighted", pure=True)
def weighted(values: tc.f32[...], bias: tc.f32) -> tc.f32:
    return tc.cpp(f"return bias{''.join(f' + {i + 1} * values[{i}]' for i in range(len(values)))};")


@tc.register_codegen("cuda.tensors.turned", pure=True)
def turned(values: tc.f32[4]) -> tuple[tc.f32[4], tc.f32]:
    return tc.cpp("for (int i = 0; i < 4; ++i) out0[i] = values[(i + 1) % 4]; out1 = values[0] - values[3];")


def expected_weighted(values, bias):
    return (values.float() * torch.arange(1, values.shape[-1] + 1)).sum(-1) + bias


def integers(*shape, dtype=torch.float32):
    return torch.randint(-8, 9, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def lazily(device):
    def run(function, *args):
        results = function(*(tc.Tensor(x, device) for x in args))
        tc.realize(*results)
        return [x.torch() for x in results]

    return run


WAYS = {
    "eager": lambda function, *args: function(*args),
    "lazy": lazily("emulator"),
    "on the cpu": lazily("cpu"),
    "compiled": lambda function, *args: tc.compile(function, device="emulator")(*args),
    "under aot_eager": lambda function, *args: torch.compile(function, backend="aot_eager", dynamic=True)(
        *args
    ),
}


@pytest.fixture(params=WAYS.values(), ids=WAYS)
def run(request):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*runs in the emulator")
        yield request.param


def same(actual, expected):
    assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in expected]
    assert [x.tolist() for x in actual] == [x.tolist() for x in expected]


def test_several_results_and_arrays(run):
    def function(a, x):
        rotated, difference = turned(x)
        return *divmod_(a, 3), rotated, difference, weighted(rotated, difference)

    a, x = integers(5, 7, dtype=torch.int16), integers(3, 5, 4, dtype=torch.bfloat16)
    rotated, difference = x.float().roll(-1, -1), x.float()[..., 0] - x[..., 3]
    quotient = a.int().div(3, rounding_mode="trunc")
    expected = [quotient, a.int().fmod(3), rotated, difference, expected_weighted(rotated, difference)]
    same(run(function, a, x), expected)


def test_pairs_are_the_last_axis(run):
    def function(x, y):
        pairs = tc.ops.pack_bf16x2(x, y)
        return pairs, *tc.ops.unpack_pair(pairs)

    x, y = torch.randn(3, 1), torch.randn(5)
    pairs = torch.stack(torch.broadcast_tensors(x, y), -1).bfloat16()
    same(run(function, x, y), [pairs, *pairs.float().unbind(-1)])


def test_what_it_writes_changes_in_place(run):
    @tc.register_codegen("ptx.tensors.accumulate")
    def accumulate(total: tc.inout[tc.f32[2]], sign: tc.out[tc.pred], x: tc.f32) -> None:
        return tc.asm("add.f32 $total[0], $total[0], $x; mov.f32 $total[1], $x; setp.lt.f32 $sign, $x, 0.0;")

    def function(total, sign, x):
        accumulate(total, sign=sign, x=x)
        return total + 0, sign.clone()

    total, sign, x = torch.ones(6, 2), torch.zeros(6, dtype=torch.bool), torch.arange(-3.0, 3)
    same([*run(function, total, sign, x), total], [wanted := torch.stack([x + 1, x], -1), x < 0, wanted])


@tc.register_codegen("ptx.tensors.to_fp4", arch=["sm_100f", "sm_120f"])
def to_fp4(x: tc.f32[2]) -> tc.e2m1x2:
    return tc.asm("cvt.rn.satfinite.e2m1x2.f32 $out, $x[1], $x[0];")


@tc.register_codegen("ptx.tensors.from_fp4", arch="sm_120f")
def from_fp4(pair: tc.e2m1x2) -> tc.f16x2:
    return tc.asm("cvt.rn.f16x2.e2m1x2 $out, $pair;")


def test_blackwells_fp4_picks_its_own_architecture(run):
    values, codes = FP4.view(8, 2), (0x10 + 0x22 * torch.arange(8)).to(torch.uint8)
    results = run(lambda x, codes: (to_fp4(x), from_fp4(to_fp4(x)), from_fp4(codes)), values * 1.05, codes)
    same(results, [values, values.half(), values.half()])
    assert torch.equal(results[0].signbit(), values.signbit())


def test_an_architecture_that_was_named_is_kept():
    with pytest.raises(tc.ArchError, match="target is sm_90a"):
        to_fp4(tc.Tensor(torch.ones(2), "emulator", arch="sm_90a")).realize()


@pytest.mark.parametrize("value", [0.75, 5.0, 7.0, float("nan"), 1e-40])
def test_a_value_that_fp4_lacks_is_refused(value):
    with pytest.raises(tc.Error, match="e2m1x2 operand"):
        from_fp4(torch.tensor([1.0, value]))


def test_fp8_pairs_and_e8m0():
    @tc.register_codegen("cuda.tensors.scaled", pure=True)
    def scaled(pair: tc.e4m3x2, scale: tc.e8m0) -> tuple[tc.e5m2x2, tc.e8m0]:
        return tc.cpp("""float2 v = float2(pair);
            out0 = __nv_fp8x2_e5m2(make_float2(v.y * float(scale), v.x));
            out1.__x = scale.__x + 1;""")

    x, scale = integers(9, 2) / 2 % 3, torch.arange(-4.0, 5).exp2()
    pairs, doubled = scaled(x.to(torch.float8_e4m3fn), scale.to(torch.float8_e8m0fnu))
    assert (pairs.dtype, doubled.dtype) == (torch.float8_e5m2, torch.float8_e8m0fnu)
    same([pairs.float(), doubled.float()], [torch.stack([x[:, 1] * scale, x[:, 0]], -1), 2 * scale])


@pytest.mark.xfail(
    torch.tensor(1.25 * 2**-127).to(torch.float8_e8m0fnu).item() < 2**-126,
    reason="torch 2.16 rounds a subnormal float32 to the nearest, and older releases upwards, as we do",
    strict=True,
)
@pytest.mark.parametrize("device", ["interpreter", "cpu", "emulator"])
def test_e8m0_converts_as_in_torch(device):
    exponents = torch.arange(256, dtype=torch.int32)[:, None] << 23
    x = (exponents | torch.tensor([0, 1, 0x3FFFFF, 0x400000, 0x400001], dtype=torch.int32)).view(
        torch.float32
    )
    x, codes = torch.cat([x, -x]), torch.arange(256, dtype=torch.uint8).view(torch.float8_e8m0fnu)
    rounded = tc.Tensor(x, device).to(torch.float8_e8m0fnu).torch()
    assert torch.equal(rounded.view(torch.uint8), x.to(torch.float8_e8m0fnu).view(torch.uint8))
    torch.testing.assert_close(
        tc.Tensor(codes, device).float().torch(), codes.float(), rtol=0, atol=0, equal_nan=True
    )


NUMBERS = {
    "float8_e4m3fn": tc.e4m3,
    "float16": tc.f16,
    "bfloat16": tc.bf16,
    "float32": tc.f32,
    "float64": tc.f64,
}
NUMBERS |= {
    "int8": tc.i8,
    "uint8": tc.u8,
    "int16": tc.i16,
    "int32": tc.i32,
    "uint32": tc.u32,
    "int64": tc.i64,
}


@pytest.mark.parametrize("wanted", NUMBERS)
def test_an_operand_is_taken_just_if_every_value_of_its_type_fits(wanted):
    scalar = NUMBERS[wanted]

    @tc.register_codegen(f"cuda.tensors.same_{wanted}", pure=True)
    def identity(x: scalar) -> scalar:
        return tc.cpp("return x;")

    for given in (getattr(torch, name) for name in NUMBERS):
        info = (torch.finfo if given.is_floating_point else torch.iinfo)(given)
        hard = [info.min, info.max, *([1 + info.eps, info.tiny] if given.is_floating_point else [])]
        x = torch.tensor(hard, dtype=torch.float64 if given.is_floating_point else torch.int64).to(given)
        if x.to(getattr(torch, wanted)).tolist() == x.tolist():
            assert identity(tc.Tensor(x, "emulator")).dtype == getattr(torch, wanted)
        else:
            with pytest.raises(tc.OperandError, match="cast it"):
                identity(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tc.ops.half_add(torch.ones(2).half(), torch.tensor(1.0)), "cast it"),
        (lambda: tc.ops.max_nan(torch.ones(2), torch.ones(2, dtype=torch.int64)), "cast it"),
        (lambda: tc.ops.half_add(torch.ones(2).half(), 2049), "given .* 2049"),
        (lambda: tc.ops.half_add(torch.ones(2).half(), 1e6), "cast it"),
        (lambda: divmod_(torch.ones(2).int(), 2**31), "cast it"),
        (lambda: tc.ops.pack_fp4(torch.ones(2, 16)), r"\[\.\.\., 8\].*unflatten"),
        (lambda: tc.ops.warp_sum(torch.ones(32)), "must be pure"),
        (lambda: tc.ops.prefetch(torch.ones(32)), "pointer"),
        (lambda: tc.ops.pack_fp8(torch.ones(4), torch.ones(1)), "compile-time"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tc.OperandError, match=message):
        call()


@pytest.mark.parametrize("shape", [(0, 4), (4,), (1, 1, 4)])
def test_few_elements(shape):
    x = integers(*shape)
    same(turned(x), [x.roll(-1, -1), x[..., 0] - x[..., 3]])


def test_nvfp4_is_one_launch_that_reads_its_input_once():
    example = {"__name__": "example"}
    exec((ROOT / "python/examples/nvfp4.py").read_text(), example)
    x = torch.randn(5, 48).half()
    with tc.emulator.record() as launches:
        words, scales = example["compiled"](x, 0.01)
    same([words.long(), scales], example["reference"](x, 0.01))
    assert [launch.global_bytes_read for launch in launches] == [x.nbytes]


@pytest.mark.parametrize("is_last", [False, True])
def test_a_block_s_scale_may_be_finished_before_or_after_its_values(is_last):
    def function(x, weighted):
        blocks = x.float().unflatten(-1, (-1, 16))
        largest = blocks.abs().amax(-1, keepdim=True)
        scale = None if is_last else (largest * 2).half()
        totals = weighted((blocks * largest).unflatten(-1, (2, 8)), 0.0)
        return totals, (largest * 2).half() if is_last else scale

    x = integers(7, 48, dtype=torch.bfloat16)
    with tc.emulator.record() as launches:
        same(lazily("emulator")(lambda x: function(x, weighted), x), function(x, expected_weighted))
    assert [launch.global_bytes_read for launch in launches] == [x.nbytes]


@pytest.mark.parametrize("length", [2, 8, 16])
def test_results_fuse_with_their_neighbours(length):
    def function(x):
        y = x.float() * 2
        total = weighted(y.unflatten(-1, (-1, length)), 1.0)
        return y, total, (total + 1).half()

    x = integers(7, 48, dtype=torch.bfloat16)
    with tc.emulator.record() as launches:
        actual = tc.compile(function, device="emulator")(x)
    total = expected_weighted(2 * x.unflatten(-1, (-1, length)), 1)
    same(actual, [2 * x.float(), total, (total + 1).half()])
    assert [launch.global_bytes_read for launch in launches] == [x.nbytes]


def random_program(seed):
    """Arrays of any length between reductions, permutations and slices, in whole numbers."""
    choose = random.Random(seed)
    shape = choose.choice([(3, 48), (2, 3, 16), (96,), (16, 32), (5, 2400)])
    steps = [(choose.randrange(9), choose.choice([2, 3, 4, 8, 16]), choose.random() < 0.3) for _ in range(5)]

    def program(x, weighted, turned):
        kept = []
        for kind, length, is_kept in steps:
            groups = x.unflatten(-1, (-1, length)) if x.shape[-1] % length == 0 else x.unsqueeze(-1)
            if kind < 2:
                x = weighted(groups, groups.amax(-1) if kind else 1.0) % 17
            elif kind == 2 and x.numel() % 4 == 0:
                rotated, difference = turned(x.reshape(-1, 4))
                x = (rotated + difference[:, None] if is_kept else rotated).reshape(x.shape)
            elif kind == 3:
                kept.append(largest := groups.amax(-1, keepdim=True))
                x = (groups - largest).flatten(-2)
            elif kind == 4:
                x = x.transpose(0, -1)
            elif kind == 5:
                x = x[..., x.shape[-1] // 2 :]
            elif kind == 6:
                x = x - x.amin(-1, keepdim=True)
            elif kind == 7:
                x = weighted(groups.sum(-1, keepdim=True).expand(*groups.shape[:-1], 4), 0.0) % 5
            kept += [x + 1] * is_kept
        return [x * 1, *kept]

    return program, integers(*shape)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n > 5)) for n in range(24)])
def test_random_programs(seed):
    program, x = random_program(seed)
    expected = program(x, expected_weighted, lambda x: (x.roll(-1, -1), x[..., 0] - x[..., 3]))
    same(lazily("emulator")(lambda x: program(x, weighted, turned), x), expected)


@pytest.mark.parametrize(
    ("length", "arch", "rows", "columns", "launch_count"),
    [
        (2, "sm_80", 20, 34, 1),
        (4, "sm_90a", 70, 72, 1),
        (8, "sm_80", 3, 136, 1),
        (16, "sm_90a", 70, 80, 1),
        (8, "sm_80", 20, 12, 2),
    ],
)
def test_in_an_epilogue(length, arch, rows, columns, launch_count):
    @tc.epilogue
    def epilogue(accum, bias):
        whole, _ = divmod_((accum + bias).int(), 1)
        return weighted(whole.float().reshape(-1, length), 1.0)

    a, b, bias = integers(rows, 64).half(), integers(columns, 64).half().T, integers(columns)
    with tc.emulator.record() as launches:
        actual = tc.kernels.gemm(a, b, epilogue=epilogue, bias=bias, out_dtype=torch.float32, arch=arch)
    same([actual], [expected_weighted((a.float() @ b.float() + bias).view(-1, length), 1)])
    assert len(launches) == launch_count


EXACT = {
    "tanh_approx": torch.tanh,
    "sigmoid_approx": torch.sigmoid,
    "silu_approx": F.silu,
    "gelu_approx": lambda x: F.gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("name", EXACT)
def test_the_activations_have_gradients(name):
    x = torch.cat([torch.linspace(-9, 9, 37), torch.tensor([-1e30, 1e30])]).requires_grad_()
    weights = torch.randn(39)
    (actual,) = torch.autograd.grad(x + getattr(tc.ops, name)(x), x, weights)
    (expected,) = torch.autograd.grad(x + EXACT[name](x.double()), x, weights)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("way", ["eager", "under aot_eager"])
def test_a_backward_of_several_results_and_broadcast_operands(way):
    @tc.register_codegen("cuda.tensors.product_and_sum", pure=True)
    def both(a: tc.f32, n: int, b: tc.f32[2], c: tc.f32) -> tuple[tc.f32, tc.f32]:
        return tc.cpp("out0 = n * a * b[0] * c; out1 = a + b[1];")

    @both.backward
    def _(first, second, a, n, b, c):
        of_b = torch.stack([first * n * a * c, second], -1)
        return first * n * b[..., 0] * c + second, of_b, first * n * a * b[..., 0]

    a, b = integers(3, 1, dtype=torch.float16).requires_grad_(), integers(4, 2).requires_grad_()
    first, second = WAYS[way](lambda a, b: both(a, 3, c=a, b=b), a, b)
    actual = torch.autograd.grad((first + 2 * second).sum(), [a, b])
    same(actual, torch.autograd.grad((3 * a * b[:, 0] * a + 2 * (a + b[:, 1])).sum(), [a, b]))


def test_a_backward_that_is_missing_or_wrong_is_an_error():
    @tc.register_codegen("ptx.tensors.sum")
    def total(a: tc.f32, b: tc.f32) -> tc.f32:
        return tc.asm("add.f32 $out, $a, $b;")

    x = torch.ones(2, requires_grad=True)
    with pytest.raises(tc.Error, match=r"tirx\.ptx\.tensors\.sum.*@intrinsic\.backward"):
        total(x, 1.0).sum().backward()
    with pytest.raises(tc.RegistrationError, match=r"must take \(grad, a, b\)"):
        total.backward(lambda grad: grad)
    total.backward(lambda grad, a, b: grad)
    with pytest.raises(tc.Error, match="each of its 2 operands"):
        total(x, 1.0).sum().backward()


def test_a_target_that_was_named_meets_the_same_one_by_default():
    x, y = tc.Tensor(torch.ones(4), "interpreter"), tc.Tensor(torch.ones(4), "interpreter", arch="sm_90a")
    first, second = x + y, y * 3
    tc.realize(first, second)
    assert (first.torch().tolist(), second.torch().tolist()) == ([2.0] * 4, [3.0] * 4)
