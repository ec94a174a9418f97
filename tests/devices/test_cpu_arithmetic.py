"""The cpu device's own functions and conversions, on this processor and on those with fewer instructions."""

import contextlib
import dataclasses
import functools
import math
import re

import numpy as np
import pytest
import torch
import tvm

import tirx_cuda as tc
from tests.devices.support import assert_same, call, check, randn
from tirx_cuda.devices import executable
from tirx_cuda.devices.arrays import from_numpy
from tirx_cuda.devices.cpu import dots, jit, loops
from tirx_cuda.devices.cpu.host import Host, this_host
from tirx_cuda.devices.table import device_for
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import ELEMENTS, FLOATS, INTEGERS, convert, limits
from tirx_cuda.graph.ops import OPS
from tirx_cuda.plan.lowering import lower

FUNCTIONS = ["exp", "exp2", "sigmoid", "tanh", "erf", "log", "log2"]
NARROW = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
LESSER = {"avx2": ("haswell", ("+avx", "+avx2", "+f16c", "+fma")), "sse2": ("x86-64", ())}
ARM = Host("aarch64-unknown-linux-gnu", "neoverse-n1", ("+neon",))


@pytest.fixture(params=["this", "avx2", pytest.param("sse2", marks=pytest.mark.slow)])
def _each_host(request, monkeypatch):
    if request.param == "this":
        return
    (cpu, features), host = LESSER[request.param], this_host()
    if not {"+sse2", *features} <= set(host.features):
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setattr(device_for("cpu"), "host", dataclasses.replace(host, cpu=cpu, features=features))
    monkeypatch.setattr(executable, "_cache", type(executable._cache)())


on_each_host = pytest.mark.usefixtures("_each_host")


def lazy(x):
    return tc.Tensor(x, "cpu")


@functools.cache
def floats():
    """Bit patterns of every kind, the range where the functions bend, and where they overflow."""
    patterns = torch.arange(-(2**31), 2**31, 8191).int().view(torch.float32)
    ends = torch.tensor([88.7228, 88.7229, 87.3365, 103.28, 103.97, 103.98, 128, 149, 150, 176, 255, 1, 0])
    ends = torch.cat([ends, torch.tensor([math.inf, math.nan, 1e-45, 1.1754944e-38, 3.4028235e38])])
    return torch.cat(
        [ends, -ends, patterns, torch.linspace(-5, 5, 200_001), torch.linspace(-160, 130, 100_001)]
    )


def assert_within_ulps(got, exact, most):
    rounded = exact.float()
    is_plain = rounded.isfinite() & (exact != 0)
    torch.testing.assert_close(got[~is_plain], rounded[~is_plain], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit()[~exact.isnan()], exact.signbit()[~exact.isnan()])
    ulp = 2.0 ** (exact.abs().log2().floor().clamp(min=-126) - 23)
    assert ((got - exact).abs() / ulp)[is_plain].max() <= most


@on_each_host
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_three_ulp(name):
    assert_within_ulps(getattr(lazy(floats()), name)().torch(), getattr(floats().double(), name)(), 3)


@on_each_host
def test_the_exponential_of_a_shifted_row():
    x = torch.cat([-floats().abs().nan_to_num(0, 0, 0), torch.tensor([-math.inf])])[-4096 * 128 :].view(
        -1, 128
    )
    x = torch.cat([x, torch.zeros(len(x), 1)], 1)
    x[0, 0], x[1, 0] = math.nan, math.inf
    y = lazy(x)
    assert_within_ulps((y - y.amax(1, True)).exp().torch(), (x - x.amax(1, True)).double().exp(), 3)


@on_each_host
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rough_functions_round_nearly_as_exact_ones_do(dtype):
    def functions(x):
        rows = x.reshape(-1, 4)
        return x.sigmoid(), x.erf(), call("gelu", x), (rows - rows.amax(1, True)).exp().flatten()

    x = torch.arange(2**16).short().view(dtype)
    for number, exact in enumerate(functions(x.double())):
        got = functions(lazy(x).float())[number].to(dtype).torch()
        margin = 1e-5 * exact.abs().nan_to_num(0, 0) + (4e-7 if number == 2 else 1e-38)  # 1 + erf cancels
        is_near = ((exact - margin).to(dtype) <= got) & (got <= (exact + margin).to(dtype))
        assert torch.where(exact.isnan(), got.isnan(), is_near)[x.isfinite() | (number != 2)].all()


def test_powers_of_two_are_exact():
    exponents = torch.arange(-149.0, 128)
    powers = torch.tensor([2.0**n for n in exponents.tolist()])
    assert torch.equal(lazy(exponents).exp2().torch(), powers)
    assert torch.equal(lazy(powers).log2().torch(), exponents)


@on_each_host
@pytest.mark.parametrize("dtype", NARROW)
def test_every_narrow_float_and_every_tie(dtype):
    every = torch.arange(256**dtype.itemsize).to({1: torch.uint8, 2: torch.int16}[dtype.itemsize]).view(dtype)
    assert_same(lazy(every).float(), every.float(), 0)
    ties = ((every.double()[1:] + every.double()[:-1]) / 2).float()
    x = torch.cat([floats(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    expected = (x.clamp(-448, 448) if dtype == torch.float8_e4m3fn else x).to(dtype)
    assert_same(lazy(x).to(dtype), expected, 0)
    assert_same(lazy(x).to(dtype).float() * 2, expected.float() * 2, 0)


def test_a_nan_with_every_bit_set_survives_rounding():
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001] * 50, dtype=torch.int32).view(torch.float32)
    ones = lazy(torch.ones(150, dtype=torch.bfloat16))
    for result in (ones * lazy(nans), ones.float() * nans[0].item(), lazy(nans.bfloat16()) * ones):
        assert result.bfloat16().torch().isnan().all()


@on_each_host
def test_a_product_is_rounded_before_it_is_added():
    check(lambda a, b, c: a * b + c, randn(300), randn(1, 300), randn(1, 1, 300), device="cpu", tolerance=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_llvm_assumes_nothing_about_overflow(dtype):
    x = torch.tensor([torch.iinfo(dtype).min, -1, 0, 1, torch.iinfo(dtype).max] * 15, dtype=dtype)
    check(lambda x: (x + x > x, abs(x), -x < 0, x * x >= 0, x - x.flip(0) < x, x.sum()), x, device="cpu")


def samples(dtype):
    """Each of a few values beside each: more than a vector, and some left over."""
    if dtype in INTEGERS:
        low, high = limits(dtype)
        values = np.array(
            [low, high, low + 1, high - 1, 0, 1, 2, 7, 8, 33, 100, -1 if low else 64, -5 if low else 5], dtype
        )
    else:
        values = convert(
            [0.0, -0.0, 1, -1, 0.5, -2.5, 3.5, 0.013, 100, -37.25, math.inf, -math.inf, math.nan], dtype
        )
    return [from_numpy(x.flatten()) for x in np.meshgrid(values, values)]


def every_op(x, y):
    """By name, each elementwise op that takes this type."""
    a, b = x._node, y._node
    zero, one = (build.const(n, a.dtype) for n in (0, 1))
    divisor = build.elementwise("where", build.elementwise("eq", b, zero), one, b)
    small = build.elementwise(
        "where", build.elementwise("lt", zero, a), a, one
    )  # other conversions are undefined
    small = build.elementwise("where", build.elementwise("le", small, build.const(100, a.dtype)), small, one)
    nodes = {
        f"to {to}": build.cast(small if a.dtype in FLOATS and to in INTEGERS else a, to) for to in ELEMENTS
    }
    for op in (
        name
        for name, op in OPS.items()
        if op.kind == "elementwise" and name not in ("cast", "bitcast", "intrinsic")
    ):
        for operands in ((a,), (a, divisor if op in ("quotient", "fmod") else b)):
            with contextlib.suppress(tc.GraphError):
                nodes[op] = build.elementwise(op, *operands)
    return {name: x._new(node) for name, node in nodes.items()}


@pytest.mark.parametrize(
    "dtype",
    [x if x in ("bool", "int64", "float32") else pytest.param(x, marks=pytest.mark.slow) for x in ELEMENTS],
)
def test_every_op_agrees_with_the_interpreter(dtype):
    got, expected = (
        every_op(*(tc.Tensor(x, device) for x in samples(dtype))) for device in ("cpu", "interpreter")
    )
    assert {"eq", "lt", "add" if dtype != "bool" else "xor"} <= got.keys()
    tc.Tensor.realize(*got.values())
    for name in got:
        try:
            assert_same(got[name], expected[name].torch(), 1e-6)
        except AssertionError as error:
            pytest.fail(f"{name}: {error}")


def layers(x, w):
    normed = call("gelu", call("layer_norm", x, (200,), w))
    return normed.softmax(-1).half(), call("pad", x.float().sum(0), (1, 2)).tanh().log()


@on_each_host
def test_layers():
    check(layers, randn(70, 200).bfloat16(), randn(200).bfloat16(), device="cpu", tolerance=2e-2)


@pytest.mark.skipif(not tvm.get_global_func("tvm.codegen.llvm.target_aarch64", True), reason="no aarch64")
def test_kernels_compile_to_neon():
    first, second = layers(lazy(randn(70, 200, dtype=torch.bfloat16)), lazy(randn(200, dtype=torch.bfloat16)))
    emitters = [functools.partial(loops.emit, lower(x).loop, ARM.lanes) for x in first.plan(second)._tasks]
    for emit in [*emitters, functools.partial(dots._emit, "float16", "float16", 4)]:
        text = jit.optimised(emit, ARM).inspect_source("asm")
        assert re.search(r"\bv\d+\.4s\b", text)
        assert set(re.findall(r"\bbl\s+(\w+)", text)) <= {"memset"}
