"""The dialects' rules for inputs, comparison and scores."""

import math

import pytest
import torch

from tests.workloads.support import FLASHINFER, SOL, case_of, evaluate, tensor, workload
from tirx_cuda.workloads import comparison, inputs
from tirx_cuda.workloads.score import sol_score
from tirx_cuda.workloads.trace import Failure

INF, NAN, CPU = math.inf, math.nan, torch.device("cpu")


def verdict_on(folder, actual, expected, dialect=SOL, **tolerance):
    case = case_of(folder, [workload(tolerance=tolerance or None)], **dialect)
    verdict = comparison.Verdict()
    comparison.compare(case, "y", torch.as_tensor(actual), torch.as_tensor(expected), verdict)
    return verdict


@pytest.mark.parametrize(("actual", "passes"), [([-INF, 2], True), ([0.0, 2], False), ([NAN, 2], False)])
def test_negative_infinity(tmp_path, actual, passes):
    assert (not verdict_on(tmp_path, actual, [-INF, 2], allow_negative_inf=True).complaints) == passes
    assert verdict_on(tmp_path, actual, [-INF, 2]).complaints
    complaints = verdict_on(tmp_path, actual, [-INF, 2], FLASHINFER).complaints
    assert (not complaints) == math.isfinite(actual[0])
    assert "is -inf, expected -inf" not in "".join(complaints)


def off_by(error, count):
    return [1.0 + error] * count + [1.0] * (100 - count)


@pytest.mark.parametrize(
    ("dialect", "tolerance", "actual", "passes"),
    [
        (SOL, {}, off_by(0.019, 100), True),  # its two margins add up
        (SOL, {}, off_by(0.021, 100), False),
        (SOL, {}, off_by(5, 1), True),
        (SOL, {}, off_by(5, 2), False),
        (SOL, {"max_error_cap": 4}, off_by(5, 1), False),
        (SOL, {"max_error_cap": 0.001}, off_by(0.002, 1), False),
        (SOL, {"required_matched_ratio": 0.9}, off_by(5, 10), True),
        (SOL, {"max_atol": 0, "max_rtol": 0}, off_by(0, 0), True),
        (SOL, {"max_atol": 2}, off_by(-1, 100), False),  # all zero
        (SOL, {"allow_negative_inf": True}, off_by(INF, 1), False),
        (FLASHINFER, {}, off_by(0.009, 100), True),
        (FLASHINFER, {}, off_by(0.011, 1), False),
        (FLASHINFER | {"op_type": "moe"}, {}, off_by(5, 5), True),
        (FLASHINFER | {"op_type": "moe"}, {}, off_by(5, 6), False),
    ],
)
def test_margins(tmp_path, dialect, tolerance, actual, passes):
    assert (not verdict_on(tmp_path, actual, [1.0] * 100, dialect, **tolerance).complaints) == passes


def test_flashinfer_takes_either_margin(tmp_path):
    assert not verdict_on(tmp_path, [0.009, 1009.0], [0.0, 1000.0], FLASHINFER).complaints


def test_a_failure_shows_the_worst_elements_of_every_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "_CHUNK", 4)
    actual = torch.ones(3, 4)
    actual[0, 1], actual[2, 3] = 2, -7
    verdict = verdict_on(tmp_path, actual, torch.ones(4, 3).T)
    assert verdict.complaints == [
        "y: 2 of 12 elements differ; 99% must match",
        "  y[2, 3] is -7, expected 1",
        "  y[0, 1] is 2, expected 1",
    ]
    assert (verdict.absolute, verdict.relative) == (8, 8)


def test_fp4_is_compared_by_value(tmp_path):
    packed = torch.tensor([[0x72], [0x7A]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert verdict_on(tmp_path, packed[0], packed[1]).complaints[1:] == ["  y[0] is 1, expected -1"]


def drawn(folder, name, dialect=SOL, shape=(64, 64), **operand):
    case = case_of(folder, inputs={name: tensor(*shape, **operand)}, **dialect)
    return inputs.make(case, None, CPU, 0)[name]


@pytest.mark.parametrize(
    ("dtype", "least", "most"),
    [
        ("int8", -128, 127),
        ("uint8", 0, 255),
        ("int64", -1024, 1023),
        ("bool", 0, 1),
        ("float8_e4m3fn", -2, 2),
    ],
)
def test_ranges(tmp_path, dtype, least, most):
    x = drawn(tmp_path, "x", shape=[1 << 16], dtype=dtype)
    assert (x.dtype, x.float().min(), x.float().max()) == (getattr(torch, dtype), least, most)


def test_fp4_is_packed(tmp_path):
    x = drawn(tmp_path, "x", dtype="float4_e2m1")
    assert (x.shape, x.dtype) == ((64, 32), torch.float4_e2m1fn_x2)
    with pytest.raises(Failure, match="a last dimension that is even"):
        drawn(tmp_path, "x", shape=(4, 3), dtype="float4_e2m1")


@pytest.mark.parametrize(
    ("name", "description", "holds"),
    [
        ("q_norm_weight", None, lambda x: (x == 1).all()),
        ("layernorm2_bias", None, lambda x: (x == 0).all()),
        ("gate_proj", None, lambda x: 0.12 < x.std() < 0.13),
        ("causal_mask", None, lambda x: x[3, 3] == 0 == x[4, 3] and x[3, 4] < -1e38),
        ("keep_mask", "A binary mask", lambda x: x.unique().tolist() == [0, 1]),
        ("cos", None, lambda x: x.abs().max() <= 1),
        ("running_var", None, lambda x: x.min() >= 0.1),
        ("A_log", None, lambda x: x.min() >= -5 and x.max() <= -1),
        ("p", "The output of a softmax", lambda x: x.sum(1).allclose(torch.ones(64))),
    ],
)
def test_only_sol_goes_by_names(tmp_path, name, description, holds):
    assert holds(drawn(tmp_path, name, description=description))
    assert 0.95 < drawn(tmp_path, name, FLASHINFER, description=description).std() < 1.05


def test_draws_differ_and_repeat(tmp_path):
    first, second, again = (inputs.make(case_of(tmp_path), None, CPU, draw)["x"] for draw in (0, 1, 0))
    assert first.equal(again)
    assert not first.equal(second)


SAMPLER = """
import torch

def run(probs, top_p):
    ranked, order = probs.sort(descending=True)
    before = ranked.cumsum(-1) - ranked
    weights = ranked * ((before <= torch.as_tensor(top_p).view(-1, 1)) | (before == 0))
    return order.gather(1, torch.multinomial(weights, 1))[:, 0]
"""


@pytest.mark.parametrize(
    ("reference", "passes"),
    [
        pytest.param(SAMPLER, True, marks=pytest.mark.slow),
        (SAMPLER.replace("torch.multinomial(weights, 1)", "torch.multinomial(weights**9, 1)"), False),
        (SAMPLER.replace("weights, 1", "ranked, 1"), False),
    ],
    ids=["same", "colder", "unfiltered"],
)
def test_the_librarys_sampler_solves_only_a_reference_that_samples_alike(tmp_path, reference, passes):
    operands = {"probs": tensor(2, 50), "top_p": tensor(2)}
    fields = {"op_type": "sampling", "tags": [], "outputs": {"samples": tensor(2, dtype="int64")}}
    case = case_of(tmp_path, inputs=operands, reference=reference, **fields)
    trace = evaluate(tmp_path, case, draws=1, device="emulator")
    assert trace.passed == passes
    assert passes or trace.evaluation.log.startswith("the library's sample fits its inputs, but not")


@pytest.mark.parametrize(
    ("solution", "complaint"),
    [
        (SAMPLER, ""),
        ("def run(probs, top_p): return probs.argmax(-1)", "total variation"),
        ("def run(probs, top_p): return torch.multinomial(probs, 1)[:, 0]", "filtered out"),
        ("def run(probs, top_p): return torch.tensor([-1, 50])", "filtered out"),
    ],
    ids=["right", "greedy", "unfiltered", "out of range"],
)
def test_a_sampler_is_held_to_its_distribution(tmp_path, solution, complaint):
    operands = {"probs": tensor(2, 50), "top_p": {"shape": None, "dtype": "float32"}}
    outputs = {"samples": tensor(2, dtype="int64")}
    case = case_of(tmp_path, op_type="sampling", tags=[], inputs=operands, outputs=outputs, reference=SAMPLER)
    trace = evaluate(tmp_path, case, solution, draws=1)
    assert trace.passed == (not complaint)
    assert complaint in trace.evaluation.log


BOTH_FILTERS = """
import torch

def run(probs, top_k, top_p):
    ranked, order = probs.sort(descending=True)
    top = ranked * (torch.arange(probs.shape[1]) < top_k[:, None])
    mass = {mass}
    weights = top * (mass.cumsum(-1) - mass <= top_p[:, None])
    return order.gather(1, torch.multinomial(weights, 1))[:, 0]
"""


@pytest.mark.parametrize(
    ("mass", "passes"), [("top / top.sum(-1, True)", True), ("ranked", True), ("0 * ranked", False)]
)
def test_top_p_may_be_of_what_top_k_keeps_or_of_all(tmp_path, mass, passes):
    operands = {"probs": tensor(4, 100), "top_k": tensor(4, dtype="int32"), "top_p": tensor(4)}
    outputs, reference = (
        {"samples": tensor(4, dtype="int64")},
        BOTH_FILTERS.format(mass="top / top.sum(-1, True)"),
    )
    case = case_of(
        tmp_path, op_type="sampling", tags=[], inputs=operands, outputs=outputs, reference=reference
    )
    assert evaluate(tmp_path, case, BOTH_FILTERS.format(mass=mass), draws=1).passed == passes


@pytest.mark.parametrize(
    ("time", "baseline", "score"),
    [(10, 10, 0.5), (2, 10, 1), (26, 10, 0.25), (1, 4, 2), (2, 1, 1), (3, 2, 0)],
)
def test_sol_score(time, baseline, score):
    assert sol_score(time, baseline, bound=2) == score
