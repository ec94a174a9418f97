"""The library's kernels, and a user's, inside `tc.compile` and `torch.compile`."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.frontends.tracing.support import agrees, kinds, meta, seeded  # noqa: F401
from tests.runtime.programs import axpy, tma_copy
from tirx_cuda import emulator, kernels

pytestmark = pytest.mark.filterwarnings("error:tirx_cuda leaves")

COMPILERS = {
    "tc.compile": lambda function: tc.compile(function, "interpreter"),
    "our backend": lambda function: torch.compile(
        function, backend="tirx_cuda", options={"device": "interpreter"}, fullgraph=True
    ),
    "torch's backend": lambda function: torch.compile(function, backend="aot_eager", fullgraph=True),
}


@pytest.fixture(params=COMPILERS)
def compiler(request):
    torch.compiler.reset()
    return COMPILERS[request.param]


@T.prim_func
def sums(X: T.Buffer((32,), "float32"), Y: T.Buffer((32,), "float32"), total: T.Buffer((1,), "float32")):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([32])
    twice = X[t] * 2.0
    Y[t] = twice
    T.cuda.atomic_add(T.address_of(total[0]), twice)


def test_the_library(compiler):
    def ours(x, weight, w, out):
        h = kernels.gemm(kernels.rmsnorm(x, weight, eps=0.5), w, scale_a=0.125)
        kernels.softmax(kernels.silu_mul(*h.chunk(2, -1)), out=out)
        q = h.view(1, 2, -1, 64)
        return kernels.attention(q, q[:, :1], q[:, 1:], True, scale=0.1)

    def reference(x, weight, w):
        h = F.rms_norm(x, (64,), weight, 0.5) @ w / 8
        q = h.view(1, 2, -1, 64)
        attended = F.scaled_dot_product_attention(q, q[:, :1], q[:, 1:], is_causal=True, scale=0.1)
        return attended, (F.silu(h[:, :64]) * h[:, 64:]).softmax(-1)

    *args, out = (torch.randn(shape).half() for shape in ((5, 64), (64,), (64, 128), (5, 64)))
    found = compiler(ours)(*args, out), out
    torch.testing.assert_close(
        found, [x.half() for x in reference(*(x.double() for x in args))], rtol=1e-2, atol=4e-3
    )


def test_a_library_kernel_fuses_with_its_neighbours():
    assert kinds(lambda x, w: kernels.rmsnorm(x + x, w).relu(), meta(8, 64), meta(64)) == ["row_pipeline"]
    assert kinds(lambda a: F.gelu(kernels.gemm(a, a.T)), meta(8, 64)) == ["dot_general"]


def test_what_a_direct_call_refuses_is_refused_inside_too():
    with pytest.raises(tc.Error, match="up has shape"):
        kinds(lambda x, row: kernels.silu_mul(x, row), meta(8, 64), meta(64))


def test_a_kernel_that_fills_one_tensor_and_adds_to_another(compiler):
    kernel = tc.build(sums)

    def ours(x, totals):
        y = torch.empty_like(x)
        kernel(x + 1, y, totals[1:2])
        return y * totals[1]

    def reference(x, totals):
        totals[1] += (2 * x + 2).sum()
        return (2 * x + 2) * totals[1]

    compiled = compiler(ours)
    for _ in range(2):
        with emulator.record() as profiles:
            agrees(reference, torch.randint(9, (32,)).float(), torch.ones(3), compiled=compiled)
        assert sum(profile.entry.startswith("sums") for profile in profiles) == 1


def test_a_kernel_that_was_unpickled_knows_what_it_writes():
    kernel = pickle.loads(pickle.dumps(tc.build(axpy)))
    compiled = tc.compile(lambda x, y: kernel(x, y, 3.0), "interpreter")
    agrees(
        lambda x, y: y.add_(3 * x.relu()) is None or None, torch.randn(40), torch.randn(40), compiled=compiled
    )


def test_which_tensors_a_kernel_may_write():
    assert tc.build(sums)._program.written == [1, 2]
    assert tc.build(tma_copy)._program.written == [1]  # it only loads through its tensor map


@tc.register_codegen("cuda.traced_blend", pure=True)
def blend(a: tc.f32, b: tc.f32, t: tc.f32) -> tc.f32:
    return tc.cpp("return fmaf(t, b - a, a);")


def blended(x, y):
    return blend(x.half() * 2, t=0.25, b=y) + 1


def test_an_intrinsic_on_torch_tensors(compiler):
    x, y = torch.randint(9, (3, 5)).float(), torch.randint(9, (5,)).float()
    for function in (blended, compiler(blended)):
        with emulator.record() as profiles:
            assert function(x, y).equal(1.5 * x + y / 4 + 1)
        assert len(profiles) == 1


def test_an_intrinsic_fuses_and_checks_its_operands():
    assert kinds(blended, meta(3, 5), meta(5)) == ["elementwise_fusion"]
    x = torch.ones(3)
    for args, message in (((x.double(), x, 1.0), "takes float32"), ((x, x, [1.0]), "a list")):
        with pytest.raises(tc.OperandError, match=message):
            blend(*args)
    with pytest.raises(tc.OperandError, match="torch tensors or lazy ones"):
        blend(x.numpy(), 1.0, 1.0)


def test_an_intrinsic_is_lazy_if_any_operand_is():
    result = blend(torch.ones(3), tc.Tensor([1.0, 3, 5], "emulator"), 0.5)
    assert isinstance(result, tc.Tensor)
    assert result.tolist() == [1, 2, 3]


def test_a_replaced_intrinsic_is_traced_again():
    compiled, x = tc.compile(lambda x: T.cuda.traced_scale(x), "emulator"), torch.ones(3)
    for factor in (2, 3):

        @tc.register_codegen("cuda.traced_scale", pure=True, override=True)
        def scale(x: tc.f32) -> tc.f32:
            return tc.cpp(f"return x * {factor};")  # noqa: B023

        assert compiled(x).equal(x * factor)


@tc.epilogue
def doubled(accum):
    return accum * 2


@pytest.mark.parametrize(
    "keywords", [{"epilogue": doubled}, {"config": kernels.GemmConfig("mma", 64, 64, 3)}]
)
def test_a_call_that_is_no_op_is_refused_or_made_between_graphs(keywords):
    def function(a):
        return kernels.gemm(a + 1, a.T, arch="sm_80", **keywords) - 1

    a = torch.randint(3, (16, 32)).half()
    with pytest.raises(tc.TraceError, match=f"{next(iter(keywords))}="):
        tc.compile(function, "interpreter")(a)
    torch.compiler.reset()
    with emulator.record() as profiles:
        result = torch.compile(function, backend="tirx_cuda", options={"device": "interpreter"})(a)
    assert result.equal((a + 1) @ a.T * (2 if "epilogue" in keywords else 1) - 1)
    assert len(profiles) == 1


def test_a_kernel_s_arguments_that_a_plan_cannot_give():
    kernel, x = tc.build(axpy), torch.ones(8)
    for function, message in ((lambda x: kernel(x[::2], x[1::2], 1.0), "contiguous"), (kernel, "takes 3")):
        with pytest.raises(tc.TraceError, match=message):
            tc.compile(function, "interpreter")(x)


class Residual(torch.nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def forward(self, x):
        return x + self.branch(x)


def own_kernel(x):
    tc.build(axpy)(x, y := torch.zeros_like(x), 2.0)
    return y


def in_cuda():
    source = 'extern "C" __global__ void k(const float* x, float* y) { y[threadIdx.x] = 2 * x[threadIdx.x]; }'
    kernel = tc.build_cuda(source)["k"]
    return lambda x: (y := torch.zeros_like(x), kernel.launch(1, 8, x, y))[0]


RECORDERS = {
    "jit": lambda module, x: torch.jit.trace(module, x, check_trace=False),
    "make_fx": lambda module, x: make_fx(module)(x),
    "make_fx before dispatch": lambda module, x: make_fx(module, pre_dispatch=True)(x),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("recorder", RECORDERS)
def test_torchs_other_tracers_record_a_launch_or_are_refused(recorder):
    example, x = torch.rand(2, 8)
    for branch in kernels.softmax, tc.compile(lambda x: x.softmax(-1), "interpreter"):
        torch.testing.assert_close(RECORDERS[recorder](Residual(branch), example)(x), x + x.softmax(-1))
    for branch in own_kernel, in_cuda(), lambda x: (tc.Tensor(x, "interpreter") * 2).torch():
        with pytest.raises(tc.TraceError, match="would leave it out"):
            RECORDERS[recorder](Residual(branch), example)


def test_cuda_is_launched_between_two_graphs():
    function = torch.compile(Residual(in_cuda()), backend="aot_eager")
    for x in torch.rand(2, 8):
        torch.testing.assert_close(function(x), 3 * x)


@pytest.mark.parametrize("function", [kernels.softmax, lambda x: tc.Tensor(x, "interpreter").torch()])
def test_a_tensor_with_no_memory_is_refused(function):
    with pytest.raises(tc.Error, match="no memory of its own"):
        torch.func.functionalize(function)(torch.ones(8))
