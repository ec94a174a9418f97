"""A backward pass that reaches what has no gradient raises. Inference works all the same."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from tvm.script import tirx as T

import tirx_cuda as tc
from tirx_cuda import kernels


@tc.register_codegen("ptx.twice_for_gradients")
def twice(x: tc.f32) -> tc.f32:
    return tc.asm("add.f32 $out, $x, $x;")


@tc.epilogue
def scaled(accum, factor):
    return accum * factor


@T.prim_func
def doubling(X: T.Buffer((8,), "float32"), Y: T.Buffer((8,), "float32")):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([8])
    Y[t] = X[t] * 2.0


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def ours(function):
    return tc.compile(function, "interpreter")


def backend(function, name="tirx_cuda"):
    torch.compiler.reset()
    options = {"device": "interpreter"} if name == "tirx_cuda" else None
    return torch.compile(function, backend=name, options=options, fullgraph=True)


def through_a_kernel(w, compiler=ours):
    kernel = tc.build(doubling)

    def function(x):
        y = torch.empty(8)
        kernel(x, y)
        return y + 1

    return compiler(function)(w)


def through_cuda(w):
    source = 'extern "C" __global__ void k(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x]; }'
    tc.build_cuda(source)["k"].launch(1, 8, w, y := torch.empty(8))
    return y


def through_an_alias(w):
    state = torch.ones(16)
    return ours(lambda x, first, second: first.add_(1) * second * x)(w, state[:8], state[4:12])


BRANCHES = {
    "tc.compile": lambda w: ours(lambda x: twice(x) + x)(w),
    "no lowering of the backward op": lambda w: ours(lambda x: F.pad(x[None], (1, 0), "replicate")[0, 1:])(w),
    "a written alias": through_an_alias,
    "a kernel inside": through_a_kernel,
    "backend": lambda w: backend(lambda x: twice(x) + x)(w),
    "a kernel in our backend": lambda w: through_a_kernel(w, backend),
    "CUDA C++": through_cuda,
    "a kernel in torch's backend": lambda w: through_a_kernel(w, lambda f: backend(f, "aot_eager")),
    "out": lambda w: kernels.softmax(w, out=torch.empty(2, 8)[1]),
    "fp8": lambda w: kernels.gemm(*(x.to(torch.float8_e4m3fn) for x in (torch.ones(8, 8), w)), arch="sm_80"),
    "epilogue": lambda w: kernels.gemm(*torch.ones(2, 8, 8), epilogue=scaled, factor=w, arch="sm_80")[0],
    "epilogue's reference": lambda w: scaled(w, 2),
    "intrinsic": twice,
    "op in torch's backend": lambda w: backend(lambda x: twice(kernels.softmax(x)), "aot_eager")(w),
    "lazy": lambda w: (tc.Tensor(w, "interpreter") * 2).realize().exp().torch(),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("branch", BRANCHES)
def test_a_residual_branch_never_loses_its_term(branch):
    w = torch.ones(8, requires_grad=True)
    with torch.no_grad():
        expected = BRANCHES[branch](w)
    for _ in range(2):  # the second call may take a shortcut
        result = BRANCHES[branch](w)
        assert result.equal(expected)
        with pytest.raises(tc.Error, match="has no gradients"):
            torch.autograd.grad((w + result).sum(), w)


@pytest.mark.parametrize("compiler", [ours, backend])
def test_what_has_no_gradient_in_eager_is_a_constant(compiler):
    def function(x):
        with torch.no_grad():
            frozen = x * 5
        return frozen, x.detach() * 7, x.detach()[:], x.argmax(), x

    w = torch.ones(8, requires_grad=True)
    assert torch.autograd.grad((w + sum(compiler(function)(w))).sum(), w)[0].tolist() == [2] * 8


@pytest.mark.parametrize("branch", ["tc.compile", "backend", "out", "intrinsic", "lazy"])
def test_forward_mode_is_refused(branch):
    with forward_ad.dual_level(), pytest.raises((tc.Error, RuntimeError), match="tangent"):  # or Dynamo does
        BRANCHES[branch](forward_ad.make_dual(torch.ones(8), torch.ones(8)))


def test_a_function_with_its_own_backward_may_call_ours():
    double, w = ours(lambda x: x * 2), torch.ones(2, requires_grad=True)

    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: double(x))

    assert torch.autograd.grad((w + Double.apply(w)).sum(), w)[0].tolist() == [3, 3]


def test_a_result_can_be_changed_in_place():
    w = torch.ones(8, requires_grad=True)
    for function in (BRANCHES["tc.compile"], BRANCHES["lazy"], kernels.softmax):
        assert function(w).zero_().add_(1).tolist() == [1] * 8


WRITERS = {
    "tc.compile": lambda h: ours(lambda x: x.copy_(twice(x)) is None)(h),
    "through a view": lambda h: ours(lambda x: x.copy_(twice(x)))(h[2:]),
    "backend": lambda h: backend(lambda x: x.copy_(twice(x)))(h),
    "softmax": lambda h: kernels.softmax(torch.zeros(8), out=h),
    "gemm": lambda h: kernels.gemm(torch.ones(8, 8), torch.ones(8), out=h, arch="sm_80"),
    "epilogue": lambda h: kernels.gemm(
        torch.ones(1, 8), torch.ones(8, 8), epilogue=scaled, factor=2.0, out=h[None], arch="sm_80"
    ),
    "lazy": lambda h: tc.Tensor(h, "interpreter").set(4).realize(),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_spoils_neither_a_history_nor_a_saved_tensor(writer):
    for _ in range(2):
        w, saved = torch.ones(8, requires_grad=True), torch.full((8,), 5.0)
        h, loss = w * 1, (w * saved).sum()
        WRITERS[writer](h)
        with pytest.raises(tc.Error, match="has no gradients"):
            h.sum().backward()
        WRITERS[writer](saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_buffer_that_is_written_from_a_parameter():
    w, cache = torch.ones(8, requires_grad=True), torch.zeros(8)
    ours(lambda x: cache.copy_(x * 2) is None)(w)
    assert torch.autograd.grad((w + cache).sum(), w)[0].tolist() == [3] * 8


def test_a_function_s_own_backward_is_compiled():
    w = torch.ones(2, requires_grad=True)
    assert torch.autograd.grad((3 * w + ours(Reversed.apply)(w)).sum(), w)[0].tolist() == [2, 2]


def test_an_optimiser_s_step_leaves_a_parameter_a_leaf():
    w = torch.ones(8, requires_grad=True)
    step = ours(torch.no_grad()(lambda x: x.sub_(0.25)))
    for expected in (0.75, 0.5):
        step(w)
        assert torch.autograd.grad((w * w).sum() / 2, w)[0].tolist() == [expected] * 8


def test_a_kernels_output_depends_on_its_inputs():
    w, y = torch.ones(8, requires_grad=True), torch.empty(8)
    tc.build(doubling)(w, y)
    assert y.tolist() == [2] * 8
    with pytest.raises(tc.Error, match="has reached doubling"):
        (w + y).sum().backward()
