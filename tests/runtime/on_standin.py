"""TVM's real CUDA runtime against the stand-in driver. `test_gpu.py` runs this in a child process."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import tvm_ffi
from tvm.script import tirx as T

import tirx_cuda as tc
from scripts import standin
from scripts.gpu_check.launches import reverse
from scripts.standin import as_cuda
from scripts.standin.emulating import EmulatingDriver, torch_on_the_cpu
from tests.runtime.programs import axpy, chained, double_in_fours, reverse_in_cluster, tma_copy

POINTER, INT, FLOAT = ctypes.c_void_p, ctypes.c_int, ctypes.c_float
MAX_DYNAMIC_SHARED_SIZE = 8


@pytest.fixture
def driver():
    with standin.watching() as watched:
        yield watched


def test_a_launch_has_our_cubin_and_the_tensors_own_memory(driver):
    kernel, x, y = tc.build(axpy, "sm_80"), as_cuda(torch.ones(1000)), as_cuda(torch.ones(1000))
    driver.types = [POINTER, POINTER, FLOAT, INT]
    kernel(x, y, 0.5)
    kernel(y, x, 2)
    (image,) = driver.images
    assert ctypes.string_at(image, len(kernel.cubin)) == kernel.cubin
    assert not {"cudaMalloc", "cudaStreamSynchronize"} & set(driver.calls)  # or a graph could not capture it
    assert driver.launches == [
        standin.Launch(
            "axpy_kernel", (8, 1, 1), (128, 1, 1), None, 0, 0, 0, [a.data_ptr(), b.data_ptr(), alpha, 1000]
        )
        for a, b, alpha in ((x, y, 0.5), (y, x, 2.0))
    ]


def test_building_asks_nothing_of_the_driver_or_of_tvms_compiler(driver, monkeypatch):
    asked = []
    stock = tvm_ffi.get_global_func("tvm_callback_cuda_compile")
    tvm_ffi.register_global_func(
        "tvm_callback_cuda_compile", lambda code: asked.append(code) or b"x", override=True
    )
    try:
        kernel = tc.build(axpy, "sm_86")
        assert driver.images == []
        kernel(as_cuda(torch.ones(1)), as_cuda(torch.ones(1)), 1.0)
        assert asked == []
        assert tvm_ffi.get_global_func("tvm_callback_cuda_compile")("mine again") == b"x"
    finally:
        tvm_ffi.register_global_func("tvm_callback_cuda_compile", stock, override=True)


def test_the_current_stream_and_the_tensors_device(driver):
    driver.capabilities = (90, 90)
    x = tvm_ffi.from_dlpack(as_cuda(torch.ones(4), device=1))
    with tvm_ffi.use_raw_stream(x.device, 0x5EED0):
        tc.build(axpy)(x, x, 1.0)
    assert (driver.launches[0].stream, driver.launches[0].device) == (0x5EED0, 1)


def test_a_cluster_and_large_shared_memory(driver):
    tc.build(reverse_in_cluster)(as_cuda(torch.zeros(4, 64, dtype=torch.int32)))
    (launch,) = driver.launches
    assert (launch.grid, launch.block, launch.cluster) == ((4, 1, 1), (64, 1, 1), (2, 1, 1))
    assert launch.shared_bytes == 65536
    assert (MAX_DYNAMIC_SHARED_SIZE, 65536) in driver.attributes


def test_a_tensor_map(driver):
    a = as_cuda(torch.zeros(16, 64))
    tc.build(tma_copy)(a, as_cuda(torch.zeros(8, 32)))
    expected = {
        "type": 7,
        "address": a.data_ptr(),
        "swizzle": 0,
        "dims": [64, 16],
        "strides": [256],
        "box": [32, 8],
    }
    assert driver.tensor_maps == [expected]


@pytest.mark.parametrize("other", [torch.ones(4), as_cuda(torch.ones(4), 1), as_cuda(torch.ones(5))])
def test_mismatched_tensors_launch_nothing(driver, other):
    for pair in ((as_cuda(torch.ones(4)), other), (other, as_cuda(torch.ones(4)))):
        with pytest.raises(tc.LaunchError):
            tc.build(axpy)(*pair, 1.0)
    assert driver.launches == []


def test_a_cubin_for_another_gpu(driver):
    driver.load_result = 209
    with pytest.raises(tc.DeviceError, match="built for sm_75"):
        tc.build(axpy, "sm_75")(as_cuda(torch.ones(4)), as_cuda(torch.ones(4)), 1.0)


def test_a_kernel_in_cuda_cpp():
    source = """__global__ void rotate(const float* x, float* y, double factor, short shift) {
      extern __shared__ float tile[];
      tile[16000 + threadIdx.x] = x[blockIdx.x * 4 + threadIdx.x] * factor;
      __syncthreads();
      y[blockIdx.x * 4 + threadIdx.x] = tile[16000 + (threadIdx.x + shift) % 4];
    }"""
    kernel, x, y = tc.build_cuda(source, "sm_90a")["rotate"], torch.arange(64.0), torch.zeros(64)
    with standin.watching(EmulatingDriver()) as driver, torch_on_the_cpu():
        kernel.launch(16, 4, as_cuda(x), as_cuda(y), 0.5, 1, shared_bytes=65536, cluster=16)
        with pytest.raises(tc.LaunchError, match="y must be a torch tensor on cuda:0"):
            kernel.launch(1, 4, as_cuda(x), y, 0.5, 1)
        with pytest.raises(tc.DeviceError, match="built for sm_80"):
            tc.build_cuda(source, "sm_80")["rotate"].launch(1, 4, as_cuda(x), as_cuda(y), 0.5, 1)
    assert torch.equal(y, x.view(16, 4).roll(-1, 1).flatten() / 2)
    assert [(launch.grid, launch.cluster) for launch in driver.launches] == [((16, 1, 1), (16, 1, 1))]


def halves(*shape, offset=0):
    return as_cuda(torch.zeros(offset + torch.Size(shape).numel(), dtype=torch.float16)[offset:].view(shape))


@pytest.mark.parametrize("name", ["gemm", "attention"])
def test_tvms_runtime_accepts_the_hopper_kernels_launches(driver, monkeypatch, name):
    call = tc.Kernel.__call__
    monkeypatch.setattr(
        tc.Kernel,
        "__call__",
        lambda k, *args: call(k, *(as_cuda(a) if torch.is_tensor(a) else a for a in args)),
    )
    if name == "gemm":
        a, config = torch.zeros(4096, 64).half(), tc.kernels.GemmConfig("wgmma", 128, 256, 4, cluster=2)
        tc.kernels.gemm(a, a.T.contiguous(), config=config, arch="sm_90a")
        expected = ((132, 1, 1), (2, 1, 1), [[64, 128, 1], [64, 64, 1], [64, 16, 1]])
    else:
        q = torch.zeros(1, 300, 2, 128).half().transpose(1, 2)
        tc.kernels.attention(q, q[:, :1], q[:, :1], arch="sm_90a")
        expected = ((5, 1, 1), None, [[64, 128, 1, 1]] * 2)
    (launch,) = driver.launches
    assert (launch.grid, launch.cluster, [tensor_map["box"] for tensor_map in driver.tensor_maps]) == expected
    assert launch.block == (384, 1, 1)
    assert (MAX_DYNAMIC_SHARED_SIZE, launch.shared_bytes) in driver.attributes


def test_more_than_2_31_elements(driver):
    huge = as_cuda(torch.empty(2**20, 4096, dtype=torch.float16))  # its pages are never touched
    tc.kernels.silu_mul(huge, huge, out=huge)
    tc.kernels.softmax(huge, out=huge)
    assert [launch.grid[0] for launch in driver.launches] == [2**32 // 2048, 2**20]


def test_every_integer_type_reaches_the_kernel():
    @T.prim_func
    def keep(
        A: T.Buffer((6,), "int64"), a: T.bool, b: T.int8, c: T.uint8, d: T.int16, e: T.uint16, f: T.uint64
    ):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        A[0] = T.Cast("int64", a)
        A[1] = T.Cast("int64", b)
        A[2] = T.Cast("int64", c)
        A[3] = T.Cast("int64", d)
        A[4] = T.Cast("int64", e)
        A[5] = T.Cast("int64", f)

    values = [True, -3, 200, -300, 60000, 2**40 + 1]
    for place in (as_cuda, lambda tensor: tensor):
        out = torch.zeros(6, dtype=torch.int64)
        with standin.watching(EmulatingDriver()):
            tc.build(keep)(place(out), *values)
        assert out.tolist() == values


@pytest.mark.parametrize(("dynamic", "launched"), [(32768, 32768), (32772, 49152), (50000, 50000)])
def test_static_shared_memory_counts_towards_the_opt_in(dynamic, launched):
    @T.prim_func
    def both(A: T.Buffer((32,), "int32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        fixed = T.alloc_shared((4096,), "int32")
        pool = T.alloc_buffer((dynamic // 4,), "int32", scope="shared.dyn")
        T.attr({"tirx.dyn_smem_bytes": dynamic})
        fixed[t * 128] = t
        pool[t] = 100
        T.cuda.cta_sync()
        A[t] = fixed[(31 - t) * 128] + pool[31 - t]

    out = torch.zeros(32, dtype=torch.int32)
    with standin.watching(EmulatingDriver()) as driver:
        tc.build(both)(as_cuda(out))
    assert (out.tolist(), driver.launches[0].shared_bytes) == (list(range(131, 99, -1)), launched)


def test_a_size_that_overflows_its_int32_is_refused(driver):
    huge = torch.empty(2**32 + 2)
    for tensor in (huge, as_cuda(huge), as_cuda(huge[: 2**31])):
        with pytest.raises(tc.LaunchError, match="the size n does not fit in int32"):
            tc.build(axpy)(tensor, tensor, 1.0)
    assert driver.launches == []


def test_a_cubin_outlives_its_kernel_and_the_current_device_is_kept(driver):
    driver.capabilities, x = (90, 90), as_cuda(torch.ones(4), device=1)
    for _ in range(2):
        tc.build(axpy, "sm_90")(x, x, 1.0)
        gc.collect()
    assert (len(driver.images), len(driver.launches), standin.current_device()) == (1, 2, 0)
    assert "cuModuleUnload" not in driver.calls


@pytest.fixture(params=["built", "exported"])
def make(request, tmp_path):
    """A kernel, or the same from an artifact."""

    def make(function, arch="sm_90a"):
        kernel = tc.build(function, arch)
        if request.param == "built":
            return kernel
        kernel.export(tmp_path / "kernel.tirx")
        return tc.load(tmp_path / "kernel.tirx")

    return make


def test_what_cannot_be_launched_is_not(driver, make):
    x = torch.ones(9)
    make(double_in_fours)(as_cuda(x[:0].view(0, 4)))
    with pytest.raises(tc.LaunchError, match="X is misaligned"):
        make(double_in_fours)(as_cuda(x[1:].view(2, 4)))
    with pytest.raises(tc.LaunchError, match="A is misaligned"):
        make(tma_copy)(as_cuda(torch.zeros(1025)[1:].view(16, 64)), as_cuda(torch.zeros(8, 32)))
    with pytest.raises(tc.LaunchError, match="alpha does not fit in float32"):
        make(axpy)(as_cuda(x[1:]), as_cuda(torch.ones(8)), 1e39)
    assert driver.launches == []
    given, written = as_cuda(x[1:]), as_cuda(torch.ones(8))
    make(axpy)(given, written, 1.0)
    assert (len(driver.launches), given._version, written._version) == (1, 0, 1)


def test_shared_memory_grows_on_each_gpu_and_a_workspace_follows_its_stream(make):
    kernel = make(reverse)
    with standin.watching(EmulatingDriver(capabilities=(90, 90))) as driver:
        with pytest.raises(tc.LaunchError, match="more shared memory"):
            kernel(as_cuda(torch.zeros(60000, dtype=torch.int32)))
        for device, size in ((0, 5), (0, 13000), (1, 13000), (1, 14000), (0, 7)):
            x = torch.arange(size, dtype=torch.int32)
            given = tvm_ffi.from_dlpack(as_cuda(x, device))
            with tvm_ffi.use_raw_stream(given.device, size):
                kernel(given)
            assert x.tolist() == list(range(size))[::-1]
            assert driver.workspaces[-2:] == [(4 * size, size), (0, size)]
    assert driver.launches[-2].shared_bytes == 28
    assert len(driver.workspaces) == 10
    assert not {"cudaMalloc", "cudaStreamSynchronize"} & set(driver.calls)


def test_tensors_that_overlap(make):
    x = torch.tensor([0, 10, 20, 30, 40], dtype=torch.int32)
    with standin.watching(EmulatingDriver()):
        make(chained)(as_cuda(x[:4]), as_cuda(x[1:]))
    assert x.tolist() == [0, 1, 2, 3, 3]


class Foreign:
    """A tensor of another library, such as CuPy."""

    def __init__(self, stream):
        self._tensor = tvm_ffi.from_dlpack(as_cuda(torch.ones(4)))
        if stream:
            self.__cuda_array_interface__ = {"stream": stream}

    def __dlpack__(self, **options):
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._tensor.__dlpack_device__()


@pytest.mark.parametrize(("streams", "used"), [((0x70, 0x70), 0x70), ((0x70, 0x80), 0), ((None, None), 0)])
def test_other_libraries_tensors_keep_their_order(driver, make, streams, used):
    make(axpy)(*map(Foreign, streams), 1.0)
    events = [call for call in driver.calls if call in ("cuLaunchKernelEx", "cudaDeviceSynchronize")]
    waits = [] if used else ["cudaDeviceSynchronize"]
    assert (events, driver.launches[0].stream) == ([*waits, "cuLaunchKernelEx", *waits], used)


@pytest.mark.parametrize(("version", "is_cleared"), [(13010, True), (13020, False)])
def test_an_old_drivers_tensor_map_is_mended_on_blackwell(make, version, is_cleared):
    class Faulty(standin.Driver):
        def answer(self, name, args):
            if name == b"cuTensorMapEncodeTiled":
                ctypes.memset(args[0], 0xFF, 128)
            if name == b"cuLaunchKernelEx":
                self.words = list((ctypes.c_uint64 * 16).from_address((POINTER * 2).from_address(args[2])[1]))
            return super().answer(name, args)

    with standin.watching(Faulty(capabilities=(100,), version=version)) as driver:
        make(tma_copy, "sm_100a")(as_cuda(torch.zeros(16, 64)), as_cuda(torch.zeros(8, 32)))
    assert [2**64 - 1 - word for word in driver.words] == [0, is_cleared << 21, *[0] * 14]


def test_a_new_thread_that_uses_one_gpu_makes_no_context_on_another(driver, make):
    driver.capabilities, contexts = (90, 90), standin.contexts()
    before, contexts.value = contexts.value, 0
    with ThreadPoolExecutor(1) as thread:
        thread.submit(make(double_in_fours), as_cuda(torch.ones(1, 4), 1)).result()
    found, contexts.value = contexts.value, before
    assert found == 0b10
