"""Approximate instructions err by most of what the PTX ISA allows, and never by more."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

from tests.emulator.harness import evaluate, run

TYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
NAN, INF = math.nan, math.inf
STEP = float(np.float32(0.3))


def uniform(low, high, seed=0):
    return np.random.default_rng(seed).uniform(low, high, 4096)


def ulp(y):
    return np.exp2(np.maximum(np.floor(np.log2(np.abs(y))), -126) - 23)


def truly(function, *operands):
    return function(*(torch.from_numpy(x.astype("f8")) for x in operands)).numpy()


POSITIVE = np.exp2(uniform(-60, 60))
SIGNED = np.exp2(uniform(-60, 60, 1)) * np.sign(uniform(-1, 1, 2))
BOUNDS = [
    ("ex2.approx.f32", torch.exp2, [uniform(-155, 128)], lambda y: 2 * ulp(y)),
    ("ex2.approx.ftz.f32", torch.exp2, [uniform(-1, 1)], lambda y: 2 * ulp(y)),
    ("rcp.approx.f32", torch.reciprocal, [np.append(SIGNED, uniform(1e38, 3e38))], ulp),
    ("div.approx.f32", torch.div, [POSITIVE, SIGNED], lambda y: 2 * ulp(y)),
    ("div.full.f32", torch.div, [SIGNED * 2.0**65, POSITIVE * 2.0**67], lambda y: 2 * ulp(y)),
    ("sqrt.approx.f32", torch.sqrt, [POSITIVE], lambda y: y * 2**-23),
    ("rsqrt.approx.f32", torch.rsqrt, [POSITIVE], lambda y: y * 2**-22.9),
    ("lg2.approx.f32", torch.log2, [uniform(0.5, 2)], lambda y: 2**-22),
    ("lg2.approx.ftz.f32", torch.log2, [POSITIVE + 2], lambda y: y * 2**-22),
    ("sin.approx.f32", torch.sin, [uniform(-6.28, 6.28)], lambda y: 2**-20.5),
    ("cos.approx.f32", torch.cos, [uniform(-6.28, 6.28)], lambda y: 2**-20.5),
    ("sin.approx.ftz.f32", torch.sin, [uniform(-314, 314)], lambda y: 2**-14.7),
    ("tanh.approx.f32", torch.tanh, [uniform(-5, 5)], lambda y: abs(y) * 2**-11),
    ("tanh.approx.f16", torch.tanh, [uniform(-2, 2) ** 3], lambda y: 2**-10.987),
    ("tanh.approx.bf16", torch.tanh, [uniform(-2, 2) ** 3], lambda y: 2**-8),
    ("ex2.approx.f16", torch.exp2, [uniform(-14, 15.9)], lambda y: y * 2**-9.9),
    ("ex2.approx.ftz.bf16", torch.exp2, [uniform(-20, 20)], lambda y: y * 2**-7),
]


@pytest.mark.parametrize(("opcode", "function", "operands", "bound"), BOUNDS, ids=[row[0] for row in BOUNDS])
def test_the_error_nears_the_bound_on_both_sides(opcode, function, operands, bound):
    dtype = TYPES[opcode.rpartition(".")[2]]
    operands = [x.astype(dtype) for x in operands]
    found, true = evaluate(opcode, dtype, *operands), truly(function, *operands)
    shares = (found.astype("f8") - true) * np.sign(true) / bound(true)
    assert -1 <= shares.min() < -0.85 < 0.85 < shares.max() <= 1
    assert abs(shares.mean()) < 0.2
    if dtype is not np.float32:
        assert evaluate(f"{opcode}x2", "u4", operands[0].view("u4")).tobytes() == found.tobytes()


CORNERS = [-INF, -0.0, 0.0, INF, NAN]
EXACT = {
    "rcp": [-0.0, -INF, INF, 0.0, NAN],
    "sqrt": [NAN, -0.0, 0.0, INF, NAN],
    "rsqrt": [NAN, -INF, INF, 0.0, NAN],
    "sin": [NAN, -0.0, 0.0, NAN, NAN],
    "cos": [NAN, 1.0, 1.0, NAN, NAN],
    "lg2": [NAN, -INF, -INF, INF, NAN],
    "ex2": [0.0, 1.0, 1.0, INF, NAN],
    "tanh": [-1.0, -0.0, 0.0, 1.0, NAN],
}
HALF_FORMS = ["tanh.approx.f16", "tanh.approx.bf16", "ex2.approx.f16", "ex2.approx.ftz.bf16"]


@pytest.mark.parametrize("opcode", [*(f"{name}.approx.f32" for name in EXACT), *HALF_FORMS])
def test_the_isas_tables_of_exact_cases(opcode):
    name, *_, type_ = opcode.split(".")
    found = evaluate(opcode, TYPES[type_], np.array(CORNERS, TYPES[type_]))
    assert repr(found.astype("f8").tolist()) == repr(EXACT[name])


def test_results_stay_in_their_functions_ranges():
    def of(opcode, x, dtype="f4"):
        return evaluate(opcode, dtype, np.asarray(x, dtype))

    subnormal = uniform(-1e-38, 1e-38).astype("f4")
    assert of("tanh.approx.f32", subnormal).tobytes() == subnormal.tobytes()
    assert (of("ex2.approx.ftz.bf16", subnormal, TYPES["bf16"]) == 1).all()
    assert (of("ex2.approx.f32", uniform(-1200, -151)) == 0).all()
    assert (of("ex2.approx.f32", uniform(128, 1200)) == INF).all()
    assert (of("ex2.approx.f16", uniform(16, 99), "f2") == INF).all()
    assert (of("ex2.approx.f32", -POSITIVE) <= 1).all()
    for name in ("tanh", "sin", "cos"):
        assert (abs(of(f"{name}.approx.f32", SIGNED)) <= 1).all()


def test_only_division_by_a_power_of_two_is_exact():
    x = np.arange(1, 257, dtype="f4")
    assert (evaluate("div.full.f32", "f4", x, np.full_like(x, 8)) == x / 8).all()
    assert 0 < (evaluate("div.full.f32", "f4", x, x) != 1).sum() < 64


@pytest.mark.parametrize(
    ("call", "function", "ulps"),
    [("expf(a)", torch.exp, 2), ("tanhf(a)", torch.tanh, 2), ("fmodf(a, 0.3f)", lambda a: a.fmod(STEP), 0)],
)
def test_cudas_functions_that_are_built_on_them_keep_their_documented_bounds(call, function, ulps):
    """CUDA counts ulps from the correctly rounded result."""
    x = uniform(-9, 9).astype("f4")
    true = truly(function, x)
    run(f"KERNEL k(float* x) {{ float& a = x[bid * 256 + tid]; a = {call}; }}", x, grid=16, block=256)
    assert (abs(x - true) <= (ulps + 0.5) * ulp(true)).all()
