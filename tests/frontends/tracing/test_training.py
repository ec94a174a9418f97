"""Gradients of compiled functions and of the library, against eager's."""

import copy
import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right

import tirx_cuda as tc
from scripts import bench_models
from tests.frontends.tracing.support import seeded  # noqa: F401
from tests.runtime.programs import axpy
from tirx_cuda import emulator, kernels
from tirx_cuda.devices.device import Device
from tirx_cuda.frontends.tracing import training  # noqa: F401 - it defines the op `sdpa`
from tirx_cuda.kernels import derivatives
from tirx_cuda.kernels.op import BENCHMARKS, OPS, SEVERAL
from tirx_cuda.runtime import gradients

pytestmark = pytest.mark.filterwarnings("error:tirx_cuda leaves")


def backend(function, device="interpreter"):
    torch.compiler.reset()
    return torch.compile(function, backend="tirx_cuda", options={"device": device}, fullgraph=True)


def ours(function, device="interpreter"):
    return tc.compile(function, device)


def with_gradients(function, args, dtype=None):
    """The result, and the gradient of a fixed mix of its elements for each float among the arguments."""
    args = [x.detach().to(dtype).requires_grad_() if x.is_floating_point() else x for x in args]
    result = function(*args)
    mix = torch.arange(result.numel()).mul(7).remainder(5).sub(2).view(result.shape)
    return result, *torch.autograd.grad((result * mix).sum(), [x for x in args if x.requires_grad])


def same_gradients(function, reference, *args, tolerance=1e-5):
    """As the reference has them in float64, to a part of the largest."""
    found, exact = with_gradients(function, args), with_gradients(reference, args, torch.float64)
    for x, wanted in zip(found, exact, strict=True):
        torch.testing.assert_close(x.double(), wanted, rtol=0, atol=tolerance * wanted.abs().max().item())


def randn(*shapes, dtype=None):
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


LAYERS = {
    "linear": (lambda x, w, b: F.layer_norm(F.gelu(F.linear(x, w, b)), (4,), b), [(2, 3, 5), (4, 5), (4,)]),
    "views": (lambda x: torch.cat([x.T[1:], x[:2, :3].exp()]).softmax(0)[[0, 0, 2]], [(3, 4)]),
    "a write": (lambda x: (y := x * 2)[1:].mul_(x[:-1].sin()).sum() * y, [(4,)]),
    "convolution": (
        lambda x, w, b: F.conv2d(x, w, b, (2, 3), (1, 0), (1, 2), 2),
        [(2, 4, 8, 9), (6, 2, 3, 2), (6,)],
    ),
    "transposed": (lambda x, w: F.conv_transpose1d(x, w, None, 3, 1, 2, 2, 2), [(3, 4, 5), (4, 3, 4)]),
    "pooling": (lambda x: F.avg_pool2d(F.max_pool2d(x, 2, 1), 3, 2, 1, True, False), [(2, 3, 7, 8)]),
    "3-D pooling": (lambda x: F.avg_pool3d(F.max_pool3d(x, 2, 1), 2), [(2, 4, 5, 6)]),
    "attention": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True),
        [(2, 4, 5, 8), (2, 2, 7, 8)],
    ),
    "a mask": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, torch.ones(5, 7).triu(3).bool()),
        [(1, 2, 5, 8), (1, 2, 7, 8)],
    ),
    "a learnt mask": (lambda q, m: F.scaled_dot_product_attention(q, q, q, m), [(1, 2, 5, 8), (2, 5, 5)]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_eager_s_gradients(name):
    function, shapes = LAYERS[name]
    same_gradients(ours(function), function, *randn(*shapes))


def losses(model, forward, batches, rate=0.1):
    """Of each step of plain descent, and then each parameter's last gradient, and each buffer."""
    optimiser, found = torch.optim.SGD(model.parameters(), rate), []
    for batch in batches:
        optimiser.zero_grad()
        found.append(forward(batch))
        found[-1].backward()
        optimiser.step()
    return found, [x.grad for x in model.parameters()], list(model.buffers())


def follows_eager(model, loss, compiler, batches, rate=0.1, **tolerances):
    twin = copy.deepcopy(model)
    found = losses(model, compiler(lambda batch: loss(model, batch)), batches, rate)
    torch.testing.assert_close(
        found, losses(twin, lambda batch: loss(twin, batch), batches, rate), **tolerances
    )
    return found[0]


@pytest.mark.parametrize("compiler", [ours, backend])
def test_steps_with_buffers_and_batches_of_any_size(compiler):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh())
    batches = randn((5, 4), (6, 4), (3, 4))
    follows_eager(model, lambda m, x: (m(x) - 1).square().mean(), lambda f: compiler(f, "cpu"), batches)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [ours, backend])
def test_twenty_steps_of_gpt2(compiler):
    model, batches = bench_models.model("gpt2", 2, torch.float32), [bench_models.tokens()] * 20
    model.config.use_cache = False
    loss = lambda m, ids: F.cross_entropy(m(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())  # noqa: E731
    found = follows_eager(model, loss, lambda f: compiler(f, "cpu"), batches, 0.05, rtol=1e-4, atol=1e-5)
    assert found[-1] < found[0] / 2


@pytest.mark.slow
def test_dropout_is_left_to_torch_and_draws_as_eager_does():
    model, x = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2)), randn((3, 4))
    with torch.random.fork_rng():
        expected = with_gradients(model, x)
    with pytest.warns(UserWarning, match="tirx_cuda leaves native_dropout"):
        found = with_gradients(backend(model), x)
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer(kind):
    follows_eager(kind(3, 4), lambda m, x: m(x)[0].square().sum(), ours, randn((3, 2, 3)))


def test_autocast_and_a_second_backward_pass():
    w, x = torch.randn(8, 8, requires_grad=True), torch.randn(1, 2, 4, 8)

    def function(x):
        return F.scaled_dot_product_attention(x @ w, x, x)

    with torch.autocast("cpu"):
        found, expected = ours(function)(x), function(x)
    torch.testing.assert_close(found, expected, rtol=0, atol=0.05)
    wanted = torch.autograd.grad(expected.mul(2).sum(), w)
    found.mul_(2)
    for _ in range(2):
        torch.testing.assert_close(
            torch.autograd.grad(found.sum(), w, retain_graph=True), wanted, rtol=0.05, atol=0.2
        )


@tc.register_codegen("cuda.trained_softsign", pure=True)
def softsign(x: tc.f32) -> tc.f32:
    return tc.cpp("return x / (1.0f + fabsf(x));")


@softsign.backward
def _(grad, x):
    return grad * (1 - softsign(x).abs()) ** 2


@pytest.mark.parametrize("compiler", [ours, pytest.param(backend, marks=pytest.mark.slow)])
def test_a_step_of_a_layer_with_an_intrinsic_in_the_emulator(compiler):
    model, batches = nn.Linear(16, 8), randn((4, 16))
    twin = copy.deepcopy(model)
    with emulator.record() as profiles:
        found = losses(model, compiler(lambda x: softsign(model(x)).square().sum(), "emulator"), batches)
    torch.testing.assert_close(found, losses(twin, lambda x: F.softsign(twin(x)).square().sum(), batches))
    assert sum("gemm" in profile.entry and "pack" not in profile.entry for profile in profiles) == 2


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2, enable_gqa=True)


SEEN = torch.arange(9) % 3 > 0
LIBRARY = {
    "attention with a mask": (
        lambda *x: kernels.attention(*x, "bottom_right", mask=SEEN.expand(5, 9), arch="sm_80"),
        lambda *x: F.scaled_dot_product_attention(*x, SEEN & torch.ones(5, 9).tril(4).bool()),
        [(1, 1, 5, 16), (1, 1, 9, 16), (1, 1, 9, 8)],
    ),
    "rmsnorm": (
        lambda x, w: kernels.rmsnorm(x, w, 0.5),
        lambda x, w: F.rms_norm(x, (8,), w, 0.5),
        [(2, 3, 8), (8,)],
    ),
    "softmax": (kernels.softmax, lambda x: x.softmax(-1), [(3, 8)]),
    "silu_mul": (
        lambda x: kernels.silu_mul(*x.chunk(2, -1)),
        lambda x: F.silu(x[:, :8]) * x[:, 8:],
        [(3, 16)],
    ),
    "gemm": (
        lambda a, b, s: kernels.gemm(a, b, scale_a=s, scale_b=0.5, arch="sm_80"),
        lambda a, b, s: a @ b * s / 2,
        [(2, 3, 8), (8, 8), (3, 1)],
    ),
    "attention": (
        lambda *x: kernels.attention(*x, True, scale=0.2, arch="sm_80"),
        causal,
        [(1, 2, 5, 64), (1, 1, 9, 64), (1, 1, 9, 64)],
    ),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", LIBRARY)
@pytest.mark.parametrize("compiler", [lambda f: f, ours], ids=["direct", "compiled"])
def test_the_library_has_eager_s_gradients(name, compiler):
    function, reference, shapes = LIBRARY[name]
    dtype, tolerance = (torch.float16, 2e-3) if "attention" in name else (torch.float32, 1e-5)
    same_gradients(compiler(function), reference, *randn(*shapes, dtype=dtype), tolerance=tolerance)


def by_rule(name, reference, **given):
    """The reference's result with the library's gradient, as if an op had these parameters."""
    kind = inspect.Parameter.KEYWORD_ONLY
    derivative = derivatives.of(name, [inspect.Parameter(own, kind, default=None) for own in given])

    def function(*tensors):
        inputs = [*tensors, *list(given.values())[len(tensors) :]]
        return gradients._Derived.apply((derivative, reference(*tensors).detach()), *inputs)

    return function


@pytest.mark.parametrize(
    "shapes", [[(4,), (4,)], [(4,), (2, 4, 3)], [(2, 3, 4), (4,)], [(2, 1, 3, 4), (5, 4, 2)]]
)
def test_gemm_s_gradient_takes_matmul_s_shapes(shapes):
    function = by_rule("gemm", torch.matmul, a=None, b=None, scale_a=None, scale_b=None)
    same_gradients(function, torch.matmul, *randn(*shapes))


@pytest.mark.parametrize(
    ("alignment", "mask"), [(True, None), ("bottom_right", causal_lower_right(300, 320))]
)
def test_attention_s_gradient_over_several_blocks(alignment, mask):
    def reference(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)

    function = by_rule("attention", reference, q=None, k=None, v=None, causal=alignment, scale=None)
    same_gradients(function, reference, *randn((1, 2, 300, 8), (1, 2, 320, 8), (1, 2, 320, 8)))


def test_attention_s_gradient_with_a_window_and_a_cap():
    def reference(q, k, v):
        scores = 2 * (q @ k.mT / 2).tanh()
        return scores.where(torch.ones(9, 12).tril().triu(-3) > 0, -math.inf).softmax(-1) @ v

    function = by_rule(
        "attention", reference, q=None, k=None, v=None, causal=False, scale=1.0, window=4, softcap=2.0
    )
    same_gradients(function, reference, *randn((1, 2, 9, 8), (1, 2, 12, 8), (1, 2, 12, 16)))


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [lambda f: f, ours], ids=["direct", "compiled"])
def test_an_argument_that_a_gradient_does_not_allow_for_raises(compiler):
    function = compiler(lambda x: kernels.attention(x, x, x, k_scale=2.0, arch="sm_80"))
    with pytest.raises(tc.Error, match="attention with k_scale=, which has no gradients"):
        with_gradients(function, randn((1, 1, 5, 16), dtype=torch.float16))


@pytest.mark.slow
def test_attention_s_gradient_takes_memory_linear_in_the_length(monkeypatch):
    sizes, allocate, totals = [], Device.allocate, []
    monkeypatch.setattr(
        Device, "allocate", lambda self, n, dtype: sizes.append(n) or allocate(self, n, dtype)
    )
    for length in (1024, 2048):
        result = ours(causal)(*(x.requires_grad_() for x in randn(*[(1, 1, length, 8)] * 3)))
        assert result.grad_fn.saved_tensors
        assert all(x.numel() <= 8 * length for x in result.grad_fn.saved_tensors)
        sizes.clear()
        result.sum().backward()
        totals.append(sum(sizes))
    assert totals[1] < 2.2 * totals[0]


@pytest.mark.slow
def test_torch_s_own_checks_of_each_op():
    x, ops = torch.randn(1, 1, 5, 64).half().requires_grad_(), torch.ops.tirx_cuda
    kernel, y = tc.build(axpy), x.detach().float().flatten()
    calls = {
        "rmsnorm": (x, torch.randn(64, requires_grad=True)),
        "softmax": (x,),
        "silu_mul": (x, x),
        "gemm": (x, x.detach().mT.requires_grad_()),
        "attention": (x, x, x),
        "sdpa": (x, x, x, True, None, None),
        "intrinsic": (softsign._codegen.op, [], "t", [y.clone().requires_grad_()], [], []),
        "launch": (id(kernel), "rwn", [y], [y.clone()], [math.pi]),
    }
    draw = lambda *shape: torch.randn(shape).half()  # noqa: E731
    for name in BENCHMARKS.keys() - calls.keys():  # these have no gradients
        benchmark = BENCHMARKS[name]
        calls[name] = tuple(benchmark.inputs(draw, *(min(size, 128) for size in benchmark.in_emulator)))
    calls |= {name + SEVERAL: (draw(4, 128),) for name in OPS if name.startswith("quantise")}
    state, v, one = draw(1, 1, 4, 32), draw(1, 1, 1, 4), draw(1)
    q, gate, row = draw(1, 1, 1, 32), one.view(1, 1, 1), draw(1, 4)
    calls |= {
        "sample": (row.abs(), torch.ones(1).long(), None, None, 2, 0.9),
        "route" + SEVERAL: (row, 2),
        "attention" + SEVERAL: (q, q, q, 2, None, None, None, None, None, True),
        "gated_delta_rule" + SEVERAL: (state, q, q, v, gate, gate, one, one),
        "mamba_update" + SEVERAL: (state, v[0], v[0], state[0], q[0], q[0], row, row),
    }
    assert {name.removesuffix(SEVERAL) for name in calls} >= OPS.keys()
    for name, args in calls.items():
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        checks += ["test_schema"] * (name != "scaled_gemm")  # which cannot compare arguments of fp8
        assert set(torch.library.opcheck(getattr(ops, name), args, test_utils=checks).values()) == {"SUCCESS"}
