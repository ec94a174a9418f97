"""torch inside `emulate`."""

import copy
import io
import math

import numpy as np
import pytest
import torch

import tirx_cuda as tc

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")


@pytest.fixture
def emulated():
    with tc.emulate("sm_90a"):
        yield


pytestmark = pytest.mark.usefixtures("emulated")

ON_GPU = [
    'torch.ones(2, device="cuda")', "torch.tensor([1.0], device=0)", "torch.arange(3, device=CUDA)",
    "host.cuda()", "host.cuda(0, non_blocking=True)", 'host.to("cuda:0", torch.half)', "host.to(device=CUDA)",
    "host.to(x)", "host.type_as(x)", "x.half()", "x.to(torch.half)", "x + 1", "x[1:]", "x.new_zeros(3)",
    "torch.empty_like(x)", "torch.zeros(2, device=x.device)", "torch.cat([x, x])", "x.max(0).values",
    "x * torch.tensor(2.0)", 'torch.as_tensor(np.ones(2), device="cuda")', "torch.empty(0).cuda()",
    'torch.zeros_like(host, device="cuda")', "copy.deepcopy(x)", "torch.nn.Linear(4, 2).cuda()(x)",
    'torch.nn.Linear(4, 2).to("cuda").bias', 'torch.nn.Linear(4, 2, device="cuda").weight',
    'torch.randn(2, device="cuda", generator=torch.Generator("cuda").manual_seed(1))',
    "torch.nn.functional.softmax(x, 0)", "torch.nn.Parameter(x)", "x.copy_(host)",
    "tc.kernels.softmax(x)", "tc.compile(lambda v: v * 2)(x)", "tc.ops.max_nan(x, x)",
]  # fmt: skip
ON_HOST = [
    "host", "host + 1", "x.cpu()", 'x.to("cpu")', "x.to(host)", "host.copy_(x)", "host.pin_memory()",
    'torch.zeros_like(x, device="cpu")', "torch.empty(2, pin_memory=True)", "x.cpu().double()",
    "torch.nn.Linear(4, 2).cuda().cpu().weight", 'torch.as_tensor(x, device="cpu")',
]  # fmt: skip


@pytest.mark.parametrize("expression", ON_GPU + ON_HOST)
def test_a_tensor_is_where_it_would_be_with_a_gpu(expression):
    x, host = torch.ones(4, device="cuda"), torch.ones(4)
    result = eval(expression, {"np": np, "copy": copy} | globals() | {"x": x, "host": host})
    assert (result.device, result.is_cuda) == ((CUDA, True) if expression in ON_GPU else (CPU, False))
    assert (x.is_cuda, host.is_cuda) == (True, False)


def test_a_move_copies_exactly_when_it_changes_device():
    array = np.zeros(2, "float32")
    host = torch.from_numpy(array)
    x, other = host.cuda(), torch.as_tensor(array, device="cuda")
    back = x.cpu()
    x.cuda().to("cuda").add_(1)
    other.add_(5)
    assert (host.tolist(), x.tolist(), back.tolist()) == ([0, 0], [1, 1], [0, 0])


def test_a_default_device():
    with torch.device("cuda"):
        assert (torch.ones(2).is_cuda, torch.ones(2, device="cpu").is_cuda) == (True, False)
        assert torch.nn.Linear(2, 2).weight.is_cuda
    assert not torch.ones(2).is_cuda


def test_a_backward_pass_and_a_custom_op_still_see_the_gpu():
    @torch.library.custom_op("emulated::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        assert x.is_cuda
        return x * torch.full((), 3.0, device="cuda")

    class Triple(torch.autograd.Function):
        forward = staticmethod(lambda _, x: triple(x))
        backward = staticmethod(
            lambda _, grad: triple(grad) + torch.zeros(1, device="cuda") * grad.get_device()
        )

    x = torch.ones(2, device="cuda", requires_grad=True)
    Triple.apply(x).sum().backward()
    assert (x.grad.tolist(), x.grad.is_cuda) == ([3, 3], True)
    torch.optim.SGD([x], lr=1).step()
    assert x.tolist() == [-2, -2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_layer_norm_sums_its_gradients_in_float32(dtype):
    rows = 4096  # a sum of ones stops at 2048 in float16
    layer = torch.nn.LayerNorm(2, device="cuda", dtype=dtype)
    result = layer(torch.tensor([[-1, 1]] * rows, device="cuda", dtype=dtype))
    result.sum().backward()
    assert (result.dtype, result.is_cuda, result[0].tolist()) == (dtype, True, [-1, 1])
    assert (layer.weight.grad.tolist(), layer.bias.grad.tolist()) == ([-rows, rows], [rows, rows])


def test_a_product_with_a_wider_result():
    a = torch.ones(1, 2049, device="cuda", dtype=torch.half)  # 2049 is no float16
    product = torch.mm(a, a.T, out_dtype=torch.float32)
    assert (product.item(), product.dtype, product.is_cuda) == (2049, torch.float32, True)


def test_the_accelerator_and_its_generator():
    device = torch.accelerator.current_accelerator()
    with torch.random.fork_rng(devices=[0]):
        first = torch.rand(4, device=device)
    torch.accelerator.synchronize()
    assert (first.is_cuda, first.tolist()) == (True, torch.rand(4, device=device).tolist())


def test_torch_cuda_answers_and_times_nothing():
    assert (torch.cuda.is_available(), torch.cuda.get_device_capability()) == (True, (9, 0))
    assert torch.cuda.get_device_properties(0).multi_processor_count == 132
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    with torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda"):
        start.record()
        assert (torch.ones(2, 2).cuda() @ torch.ones(2, 2).cuda()).dtype == torch.float16
        end.record()
    torch.cuda.synchronize()
    with pytest.warns(UserWarning, match="says nothing of a GPU"):
        assert math.isnan(start.elapsed_time(end))


def test_a_checkpoint_loads_onto_the_gpu():
    torch.save({"w": torch.ones(2, device="cuda")}, file := io.BytesIO())
    file.seek(0)
    loaded = torch.load(file, map_location="cuda")["w"]
    assert (loaded.is_cuda, loaded.tolist()) == (True, [1, 1])


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "tirx_cuda"])
def test_torch_compile(backend):
    x = torch.arange(4.0, device="cuda")
    result = torch.compile(lambda v: v.sin() + torch.ones(4, device=v.device), backend=backend)(x)
    torch.testing.assert_close(result, x.sin() + 1)
    assert result.is_cuda


def test_our_own_front_ends_take_the_emulator_for_the_gpu():
    x, double = torch.ones(4, device="cuda"), lambda v: v * 2
    with tc.emulator.record() as launches:
        assert tc.compile(double)(x).tolist() == tc.compile(double, "cuda")(x).tolist() == [2] * 4
        assert (tc.Tensor(x) + 1).tolist() == [2] * 4
    assert len(launches) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torch.ones(1, device="cuda:1"), "no cuda:1"),
        (lambda: torch.cuda.set_device(1), "no cuda:1"),
        (lambda: torch.cuda.CUDAGraph(), "CUDA graph cannot be emulated"),
        (lambda: torch.distributed.init_process_group("nccl"), "NCCL cannot be emulated"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tc.DeviceError, match=message):
        call()
