"""Attention is one launch however it is written, and gives eager's results."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tirx_cuda as tc
from tests.frontends.tracing.support import agrees, kinds, seeded  # noqa: F401
from tests.frontends.tracing.test_symbols import counts  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:tirx_cuda leaves", "ignore:flex_attention called without")

LOWEST = torch.finfo(torch.float16).min
NEAR = {"atol": 4e-3, "rtol": 4e-3, "equal_nan": True}


def inputs(queries=20, keys=70, batch=2):
    q, k, v = (
        torch.randn(batch, *shape).half() for shape in [(4, queries, 40), (2, keys, 40), (2, keys, 24)]
    )
    mask = torch.rand(batch, 1, queries, keys) < 0.7
    mask[0, 0, 0] = False
    return q, k, v, mask


def written_out(change):
    def attend(q, k, v, mask):
        k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
        return change(q @ k.mT / 8, mask).softmax(-1, torch.float32).half() @ v

    return attend


def window(scores):
    query, key = (torch.arange(size) for size in scores.shape[2:])
    return scores.masked_fill((query[:, None] - key).abs() > 5, -math.inf)


WAYS = {
    "bools": lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),
    "floats": lambda q, k, v, mask: F.scaled_dot_product_attention(
        q, k, v, mask[:, :, :1].half().log(), enable_gqa=True
    ),
    "a row of NaN": written_out(lambda x, mask: x.masked_fill(~mask, -math.inf)),
    "a finite mask": written_out(lambda x, mask: x + (~mask).half() * LOWEST),
    "a cap under a causal mask": written_out(
        lambda x, mask: (x.tanh() * 3).where(torch.ones(x.shape[2:]).tril() > 0, -math.inf)
    ),
    "a bias under a causal mask": written_out(
        lambda x, mask: (x + mask.half()).masked_fill(torch.ones(x.shape[2:]).triu(1) > 0, -math.inf)
    ),
    "a window and slopes": written_out(
        lambda x, mask: window(x) + torch.arange(4).view(4, 1, 1) * torch.arange(x.shape[3]).half() / 64
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "arch", ["sm_90a", *(pytest.param(x, marks=pytest.mark.slow) for x in ("sm_80", "sm_100a"))]
)
def test_ways_to_write_it(way, arch):
    args = inputs()
    assert [x for x in kinds(WAYS[way], *args) if x in ("flash_attention", "dot_general")] == [
        "flash_attention"
    ]
    agrees(WAYS[way], *args, compiled=tc.compile(WAYS[way], "emulator", arch), **NEAR)


def test_scores_that_are_read_in_another_order_are_stored():
    function, args = written_out(lambda x, mask: x + x.mT), inputs(16, 16)
    assert "flash_attention" not in kinds(function, *args)
    agrees(function, *args, compiled=tc.compile(function, "emulator"), **NEAR)


@pytest.mark.slow
def test_a_growing_cache_and_a_new_batch_size_are_not_traced_again(counts):  # noqa: F811
    compiled = tc.compile(WAYS["bools"], "emulator")
    for keys, batch in (10, 2), (11, 3), (12, 5), (150, 3):
        agrees(WAYS["bools"], *inputs(1, keys, batch), compiled=compiled, **NEAR)
    assert counts() == (2, 2)


@pytest.mark.parametrize("device", ["emulator", "cpu"])
def test_flex_attention(device):
    slopes, documents = torch.linspace(0.1, 0.4, 4), torch.arange(70) // 16
    blocks = create_block_mask(
        lambda b, h, i, j: (documents[i] == documents[j]) & (i > j), None, None, 70, 70, "cpu"
    )

    def attend(q, k, v, _):
        return flex_attention(
            q, k, v, lambda s, b, h, i, j: s - slopes[h] * (i - j + b), blocks, enable_gqa=True
        )

    args = inputs(70, 70)
    with torch.no_grad():
        agrees(attend, *args, compiled=tc.compile(attend, device), **NEAR)
    plan = tc.compile(attend, "emulator").plan(*args)
    assert plan.schedule.work_items[-1].kind == "flash_attention"
    assert all(x.element_count < 2 * 4 * 70 * 70 for x in plan.schedule.buffers)


def test_flex_attentions_result_lies_as_its_queries_do():
    def attend(x):
        return flex_attention(*[x.transpose(1, 2)] * 3).transpose(1, 2).view(2, 20, 64)

    with torch.no_grad():
        agrees(attend, torch.randn(2, 20, 4, 16), compiled=tc.compile(attend, "cpu"), **NEAR)


SIZES = {"vocab_size": 128, "num_hidden_layers": 2, "hidden_size": 96, "num_attention_heads": 2}
GROUPED = {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 48}
MODELS = {
    "bert": {"intermediate_size": 64},
    "gpt2": {},
    "qwen2": GROUPED,
    "mistral": GROUPED | {"sliding_window": 6},
    "gemma2": GROUPED | {"sliding_window": 6, "attn_logit_softcapping": 2.0},
}


@pytest.mark.parametrize(
    ("name", "implementation"), [(x, y) for x in MODELS for y in ("eager", "sdpa")][:-1]
)  # with a cap, Gemma has no sdpa
@pytest.mark.slow
def test_padded_models(name, implementation):
    config = transformers.AutoConfig.for_model(name, **SIZES, **MODELS[name])
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation).eval().half()
    ids, mask = torch.randint(3, 100, (2, 24)), (torch.arange(24) >= torch.tensor([[0], [9]])).long()

    def forward(ids, mask):
        return model(ids, attention_mask=mask).last_hidden_state

    compiled = tc.compile(forward, "emulator")
    assert [item.kind for item in compiled.plan(ids, mask).schedule.work_items].count("flash_attention") == 2
    if (name, implementation) in [("gemma2", "eager"), ("bert", "sdpa")]:
        with torch.no_grad():
            agrees(forward, ids, mask, compiled=compiled, atol=2e-2, rtol=2e-2)
