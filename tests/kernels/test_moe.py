"""`moe` and `route` against float64, with the sanitizers on."""

import math
import random

import ml_dtypes
import numpy as np
import pytest
import torch

import tirx_cuda as tc
from scripts.launched import kernels_used
from tests.kernels.support import held_to_standard
from tirx_cuda.kernels import launches, moe, route

FP8 = torch.float8_e4m3fn


def routes_of(logits, top_k, routing="softmax", bias=0, groups=1, kept_groups=1, route_scale=1):
    logits = logits.double()
    scores = logits.sigmoid() + bias if routing == "deepseek" else logits
    if groups > 1:
        merits = scores.view(len(scores), groups, -1).topk(2).values.sum(2)
        is_dropped = merits.argsort(descending=True, stable=True).argsort() >= kept_groups
        scores = scores.masked_fill(is_dropped.repeat_interleave(scores.shape[1] // groups, 1), -math.inf)
    experts = scores.argsort(descending=True, stable=True)[:, :top_k]
    chosen = logits.gather(1, experts)
    weights = chosen.softmax(1) if routing == "softmax" else chosen.sigmoid()
    return experts, route_scale * weights / (weights.sum(1, True) + 1e-20 if routing == "deepseek" else 1)


def reference(x, experts, weights, gate_up, down, weighs_inputs=False, first=0):
    out = torch.zeros_like(x)
    for token, turn in np.ndindex(experts.shape):
        if 0 <= (expert := int(experts[token, turn]) - first) < len(down):
            weight = weights[token, turn].double()
            gate, up = (gate_up[expert] @ x[token] * (weight if weighs_inputs else 1)).chunk(2)
            out[token] += down[expert] @ (gate * gate.sigmoid() * up) * (1 if weighs_inputs else weight)
    return out


def spread(scales, like, rows, columns):
    whole = scales.double().repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return whole[..., : like.shape[-2], : like.shape[-1]]


def matrices(kind, *shape):
    """As `moe` takes them, their scales, and their values."""
    if kind in ("nvfp4", "mxfp4"):
        codes, depth = torch.randint(16, shape, dtype=torch.uint8), 16 if kind == "nvfp4" else 32
        scales = (torch.rand(*shape[:2], shape[2] // depth) / 16 + 0.01).to(
            FP8 if kind == "nvfp4" else torch.float8_e8m0fnu
        )
        values = torch.from_numpy(codes.numpy().view(ml_dtypes.float4_e2m1fn).astype(float))
        return (
            codes[..., ::2] | codes[..., 1::2] << 4,
            scales,
            values * spread(scales.float(), values, 1, depth),
        )
    if kind == "blocks":
        values, scales = (
            torch.randn(shape).to(FP8),
            torch.randn(shape[0], *(-(-n // 128) for n in shape[1:])) * 30,
        )
        return values, scales, values.double() * spread(scales, values, 128, 128)
    values = (torch.randn(shape) / 8).to(kind)
    return values, None, values.double()


KINDS = [  # of tokens and of weights, and the relative error to allow
    (torch.bfloat16, torch.bfloat16, 6e-3),
    (FP8, "blocks", 2e-3),
    (torch.float16, torch.float16, 6e-4),
    (torch.float32, torch.float32, 2e-6),
    (torch.bfloat16, torch.float32, 2e-3),
    (torch.bfloat16, "blocks", 2e-3),
    (FP8, FP8, 2e-3),
    (torch.bfloat16, "nvfp4", 6e-3),
    (torch.bfloat16, "mxfp4", 6e-3),
]


def check(seed, dtype, kind, allowed, device="cpu", **options):
    pick, _ = random.Random(seed), torch.manual_seed(seed)
    tokens, count, width, inner = (
        pick.choice([1, 7, 70]),
        pick.choice([2, 5]),
        pick.choice([160, 256]),
        pick.choice([32, 192]),
    )
    (gate_up, first_scales, first), (down, second_scales, second) = (
        matrices(kind, count, 2 * inner, width),
        matrices(kind, count, width, inner),
    )
    x, options = (
        torch.randn(tokens, width).to(dtype),
        options | {"gate_up_scales": first_scales, "down_scales": second_scales},
    )
    exact, routing, offset = (
        x.double(),
        pick.choice(["softmax", "deepseek", "llama4"]),
        pick.choice([0, 0, 1]),
    )
    if dtype == FP8 and kind == "blocks":
        options["x_scales"] = torch.randn(-(-width // 128), tokens).T
        exact = exact * spread(options["x_scales"], x, 1, 128)
    if kind in (FP8, "nvfp4"):
        options |= {f"{name}_factor": torch.rand(count) + 0.5 for name in ("gate", "up", "down")}
        first = (
            first
            * torch.stack([options["gate_factor"], options["up_factor"]], 1).repeat_interleave(inner, 1)[
                ..., None
            ]
        )
        second = second * options["down_factor"].view(-1, 1, 1)
    elif pick.random() < 0.5:
        first, options["gate_last"] = first.roll(inner, 1), True
    routes = torch.randn(tokens, count + offset)
    experts, weights = routes_of(routes, 2, routing)
    if pick.random() < 0.3:
        routes, options["weights"] = experts, weights.float()
    moved = {name: each.to(device) if torch.is_tensor(each) else each for name, each in options.items()}
    found = moe(
        *(each.to(device) for each in (x, routes, gate_up, down)), 2, routing, first_expert=offset, **moved
    )
    expected = reference(exact, experts, weights, first, second, routing == "llama4", offset)
    assert found.dtype == (torch.bfloat16 if dtype == FP8 else dtype)
    assert ((found.cpu() - expected).norm(dim=1) <= 1.5 * allowed * expected.norm(dim=1)).all()


def cases():
    for number, case in enumerate(KINDS):
        for place, arch in enumerate(["sm_90a", "sm_100a", "sm_80"]):
            if (number + 1) % 3 != place:  # two of the three, in turn
                is_slow = number > 1 or place != number
                yield pytest.param(3 * number + place, case, arch, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "case", "arch"), list(cases()))
def test_a_seeded_sweep(seed, case, arch, monkeypatch):
    monkeypatch.setattr(launches, "_processors", lambda *_: 4)
    with held_to_standard(seed):
        check(seed, *case, arch=arch)


@pytest.mark.parametrize("case", KINDS)
@pytest.mark.gpu
def test_on_a_gpu(case):
    for seed in range(3):
        check(seed, *case, device="cuda")


@pytest.mark.parametrize(
    ("experts", "options"),
    [
        (5, {"top_k": 5}),
        (130, {"top_k": 10, "route_scale": 2.5}),
        (16, {"top_k": 1, "routing": "llama4"}),
        (
            256,
            {
                "top_k": 8,
                "routing": "deepseek",
                "groups": 8,
                "kept_groups": 4,
                "bias": torch.linspace(-1, 1, 256).sin(),
            },
        ),
        (60, {"top_k": 6, "routing": "deepseek", "groups": 10, "kept_groups": 1, "bias": -torch.ones(60)}),
    ],
)
def test_routes_with_ties_and_infinities(experts, options):
    logits = (torch.randn(9, experts, generator=torch.manual_seed(0)) * 8).round().bfloat16() / 4
    logits[1] = torch.tensor([-0.0, 0.0]).repeat(experts)[:experts]
    logits[0, 3:] = -math.inf
    (found, weights), expected = route(logits, **options), routes_of(logits, **options)
    assert torch.equal(found.long(), expected[0])
    torch.testing.assert_close(weights, expected[1].float())


X, LOGITS, GATE_UP, DOWN = (
    torch.randn(shape, generator=torch.manual_seed(0)).bfloat16()
    for shape in [(3, 32), (3, 4), (4, 64, 32), (4, 32, 32)]
)


def test_nan_stays_with_its_token_and_wild_routes_add_nothing():
    expected, logits, x = moe(X, LOGITS, GATE_UP, DOWN), LOGITS.clone(), X.clone()
    logits[0, 1] = x[1, 0] = math.nan
    found = moe(x, logits, GATE_UP, DOWN, out=x)
    assert found[:2].isnan().all()
    assert torch.equal(found[2], expected[2])
    wild = torch.tensor([[-1, 4], [2**32, -(2**63)], [2**63 - 1, 2**31]])
    assert not moe(X, wild, GATE_UP, DOWN, weights=torch.ones(3, 2)).any()
    assert moe(X[:0], LOGITS[:0], GATE_UP, DOWN).shape == (0, 32)


def test_it_compiles():
    def layer(x, logits):
        return x + moe(x, logits * 2, GATE_UP, DOWN, 3, "deepseek")

    assert torch.equal(tc.compile(layer, device="emulator")(X, LOGITS), layer(X, LOGITS))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"top_k": 5}, "top_k must be an integer from 1 to 4"),
        ({"routing": "sigmoid"}, "routing must be one of"),
        ({"bias": torch.ones(4)}, "only routing='deepseek'"),
        ({"routing": "deepseek", "groups": 3}, "equal groups"),
        ({"routes": LOGITS.int()}, "routes is int32"),
        ({"routes": LOGITS.int(), "weights": LOGITS[:2]}, "weights has shape"),
        ({"routes": LOGITS.int(), "weights": LOGITS, "route_scale": 2.0}, "take no bias"),
        ({"x": X.half()}, "x is float16"),
        ({"down": DOWN[:3]}, "down has shape"),
        ({"x": X[:, :24]}, "multiples of 32"),
        ({"down_scales": torch.ones(4, 1, 1)}, "are for fp8 or fp4"),
        ({"gate_up": GATE_UP[..., :16].byte(), "down": DOWN[..., :16].byte()}, "fp4 weights need"),
        ({"up_factor": torch.ones(3)}, "up_factor has shape"),
    ],
)
def test_what_it_cannot_do_is_refused_before_any_launch(changed, message):
    with kernels_used() as used, pytest.raises(tc.LaunchError, match=f"^moe: .*{message}"):
        moe(**{"x": X, "routes": LOGITS, "gate_up": GATE_UP, "down": DOWN} | changed)
    assert used == []
