"""Sizes and floats that change are symbolic: after the second call, nothing is traced, planned or built."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import tirx_cuda as tc
from scripts import bench_models
from tests.frontends.tracing.support import agrees, seeded  # noqa: F401
from tirx_cuda.devices import executable
from tirx_cuda.frontends.tracing import cache

pytestmark = pytest.mark.filterwarnings("error:tirx_cuda leaves")

WEIGHT, FILTERS = torch.linspace(-1, 1, 384).view(24, 16), torch.linspace(-1, 1, 108).view(4, 3, 3, 3)


@pytest.fixture
def counts(monkeypatch):
    """Of the traces and of the plans so far."""
    torch.compiler.reset()
    monkeypatch.setattr(cache, "Trace", traces := mock.Mock(wraps=cache.Trace))
    monkeypatch.setattr(executable, "make_plan", plans := mock.Mock(wraps=executable.make_plan))
    return lambda: (traces.call_count, plans.call_count)


def decode(q, k, v, new):
    k, v = torch.cat([k, new], 2), torch.cat([v, new], 2)
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True), k, v


def append(held, x, position):
    held[:, position : position + 1].copy_(x)
    return held[:, : position + 1].mean(1)


def indexed(x, index):
    return x[index], x.argmax(1), x.topk(2, 0).values, F.pad(x, (1, 2, 3, 0)).tril() * len(x)


CASES = {
    "batch": (
        lambda x, s: F.silu(F.linear(x * s, WEIGHT)).view(len(x), 2, -1),
        lambda n: (randn(n, 16), n / 9),
    ),
    "prologue": (
        lambda x, y: ((x.exp() @ WEIGHT.T.sin()).unflatten(1, (-1, 4)).amax(2), y.tanh().T @ x),
        lambda n: (randn(n, 16), randn(n, 8)),
    ),
    "width": (lambda x: F.layer_norm(x, x.shape[1:]).softmax(0), lambda n: (randn(n + 1, n + 2),)),
    "cache": (
        decode,
        lambda n: (randn(2, 4, 1, 16), randn(2, 2, n, 16), randn(2, 2, n, 16), randn(2, 2, 1, 16)),
    ),
    "causal": (
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
        lambda n: (randn(2, n, 8),),
    ),
    "strides": (
        lambda x: (x.T + torch.arange(len(x)), x.flip(0).cumsum(1), x[:, ::2] * 2),
        lambda n: (randn(n, n + 4),),
    ),
    "position": (append, lambda n: (randn(2, 80, 8), randn(2, 1, 8), n)),
    "image": (
        lambda x: F.max_pool2d(F.conv2d(x, FILTERS, padding=1), 2),
        lambda n: (randn(2, 3, 2 * n + 1, 2 * n + 5),),
    ),
    "index": (indexed, lambda n: (randn(n + 1, 5), torch.randint(n, (n + 2,)))),
    "float": (
        lambda x, a: (x / (a * 2 + 1)).clamp(max=a) + torch.full_like(x, a),
        lambda n: (randn(4), n / 9),
    ),
}
QUICK = [("batch", "cpu"), ("cache", "cpu"), ("position", "cpu"), ("float", "cpu"), ("width", "emulator")]
SLOW = [(name, device) for name in CASES for device in ("cpu", "emulator") if (name, device) not in QUICK]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("name", "device"), [*QUICK, *(pytest.param(*x, marks=pytest.mark.slow) for x in SLOW)]
)
def test_one_plan_serves_every_size(name, device, counts):
    """Among them are sizes that equal others in the function, which a plan has taken to differ."""
    function, arguments = CASES[name]
    compiled, seen = tc.compile(function, device), []
    for n in (11, 13, 2, 3, 4, 8, 16, 33) if device == "cpu" else (11, 13, 2, 16):
        agrees(function, *arguments(n), compiled=compiled, rtol=1e-4, atol=1e-4)
        seen.append(counts())
    assert seen[1] == seen[-1]


def test_a_size_that_changes_the_plan_gets_another(counts):
    def function(x):
        return x.sum(0) if len(x) % 2 else x.view(2, -1).amax(1)

    compiled = tc.compile(function, "cpu")
    for rows in (3, 5, 6, 1, 301, 9, 10, 401):  # a long column is added up in parts
        agrees(function, randn(rows, 4), compiled=compiled, rtol=1e-4, atol=1e-4)
    assert counts()[0] < 8


def test_a_float_keeps_its_special_values_and_its_branches():
    def function(x, a):
        return 1 / (x * a), x.add(x, alpha=a), x**a, F.leaky_relu(-x, a) if a > 2 else x

    compiled = tc.compile(function, "cpu")
    for a in (2.5, 3.5, 1.0, 0.5, 0.0, -0.0, math.inf, math.nan, 0.1 + 0.2, 4.5):
        agrees(function, torch.tensor([0.5, 2.0]), a, compiled=compiled, equal_nan=True)


def test_a_plan_is_for_its_own_sizes():
    compiled = tc.compile(lambda x: x.softmax(-1), "cpu")
    for width in (3, 4, 5):
        compiled(randn(2, width))
    plan = compiled.plan(randn(2, 7))
    assert tc.Plan.from_json(plan.to_json()).static_total_bytes == 2 * 4 * 14


def test_an_index_is_checked_against_the_call_s_own_size():
    compiled = tc.compile(lambda x, index: x[index], "cpu")
    for size in (9, 8):
        compiled(randn(size), torch.tensor([7]))
    with pytest.raises(IndexError):
        compiled(randn(7), torch.tensor([7]))


@pytest.mark.slow
@pytest.mark.parametrize("name", bench_models.MODELS)
def test_generation_with_a_cache_and_padding(name, counts):
    model, ids = bench_models.model(name, 1, torch.float32), bench_models.tokens()
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    options = {"attention_mask": mask, "max_new_tokens": 130, "do_sample": False, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(ids, **options)
    if name == "gpt2":
        model.forward = tc.compile(model.forward, "cpu")
    else:
        model.forward = torch.compile(model.forward, backend="tirx_cuda", options={"device": "cpu"})
    found = model.generate(ids, **options)
    torch.testing.assert_close((found.sequences, found.logits), (expected.sequences, expected.logits))
    assert counts()[0] == 3
