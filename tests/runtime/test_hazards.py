"""What TVM's host function and runtime would let through. `on_standin.py` has the same on the GPU's path."""

import numpy as np
import pytest
import torch
import tvm
from tvm.script import ir as I
from tvm.script import tirx as T

import tirx_cuda as tc
from scripts.gpu_check.launches import reverse
from tests.runtime.programs import axpy, chained, double_in_fours, tma_copy
from tests.support import map_function, run_map
from tirx_cuda import emulator


def keeping(dtype):
    @T.prim_func
    def keep(A: T.Buffer((1,), dtype), value: getattr(T, dtype)):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        A[0] = value

    return tc.build(keep), np.zeros(1, dtype)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_an_integer_arrives_whole_or_is_refused(dtype):
    kernel, out = keeping(dtype)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for value in (low, high):
        kernel(out, value)
        assert out.item() == value
    for value in (low - 1, high + 1, 2**64 + 1, -(2**64), 2**200):
        with pytest.raises(tc.LaunchError, match=f"value does not fit in {dtype}"):
            kernel(out, value)


def test_a_float_may_round_but_not_overflow():
    kernel, out = keeping("float32")
    for value in (0.1, -np.inf, np.nan, 3.4028235e38, 2**62, -1):
        kernel(out, value)
        np.testing.assert_equal(out[0], np.float32(value))
    for value in (3.5e38, -1e300):
        with pytest.raises(tc.LaunchError, match="does not fit in float32"):
            kernel(out, value)


def test_no_size_or_stride_is_cut_down_to_its_low_bits():
    @T.prim_func
    def last(x: T.handle):
        stride = T.int32()
        X = T.match_buffer(x, (2,), "uint8", strides=(stride,))
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        X[1] = T.uint8(1)

    huge = torch.empty(2**32 + 2, dtype=torch.uint8)  # its pages are never touched
    for tensor, message in ((huge[:: 2**32 + 1], "stride does not fit"), (huge, "shape")):
        with pytest.raises(tc.LaunchError, match=message):
            tc.build(last)(tensor)


def test_an_empty_grid_launches_nothing_and_an_impossible_one_is_refused():
    @T.prim_func
    def mark(A: T.Buffer((1,), "int32"), n: T.int32, m: T.int64):
        T.device_entry()
        _x, _y = T.cta_id([n, T.Cast("int32", m)])
        T.thread_id([1])
        A[0] = 1

    kernel, x = tc.build(mark), np.zeros(1, np.int32)
    for sizes in ((0, 1), (1, 0)):
        kernel(x, *sizes)
    with pytest.raises(tc.LaunchError, match=r"blockIdx\.x is negative"):
        kernel(x, -1, 1)
    with pytest.raises(tc.LaunchError, match=r"blockIdx\.y is negative, or over"):
        kernel(x, 1, 2**32)
    assert x[0] == 0
    kernel(x, 1, 1)
    assert x[0] == 1


@pytest.mark.parametrize("size", [0, 5, 13000])
def test_shared_memory_and_a_workspace_of_any_size(size, tirx_device):
    x = torch.arange(size, dtype=torch.int32, device=tirx_device)
    tc.build(reverse)(x)
    assert x.tolist() == list(range(size))[::-1]


def test_a_tensor_map_of_an_empty_tensor_is_not_encoded():
    @T.prim_func
    def rows(a: T.handle, B: T.Buffer((1,), "uint64")):
        n = T.int32()
        A = T.match_buffer(a, (n, 64), "float32")
        where: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        T.tensormap_encode_tiled(where, A.data, 64, n, 256, 32, 8, 1, 1, descriptor_dtype="float32", rank=2)
        T.device_entry()
        T.cta_id([n])
        T.thread_id([1])
        B[0] = T.address_of(where)

    with emulator.record() as profiles:
        tc.build(rows)(torch.zeros(0, 64), np.zeros(1, np.uint64))
    assert profiles == []


def test_a_view_is_refused_only_if_the_accesses_need_more_alignment():
    x = torch.arange(20.0)
    assert run_map(lambda v: v * 2.0, x[1:10]).tolist() == list(range(2, 20, 2))
    assert run_map(lambda v: v * 2.0, x[2:10], lanes=2).tolist() == list(range(4, 20, 2))
    tc.build(double_in_fours)(x.numpy()[1:1].reshape(0, 4))
    for kernel, args, message in (
        (double_in_fours, [x[2:10].view(2, 4)], "X is misaligned.* 16 bytes"),
        (
            map_function(lambda v: v, "float32"),
            [np.zeros(129, "u1")[1:].view("f"), torch.zeros(32)],
            "4 bytes",
        ),
        (tma_copy, [torch.zeros(1025)[1:].view(16, 64), torch.zeros(8, 32)], "A is misaligned.* tensor map"),
    ):
        with pytest.raises(tc.LaunchError, match=message):
            tc.build(kernel)(*args)


@tc.register_codegen("cuda.sum_of_four")
def sum_of_four(p: tc.ptr(tc.f32)) -> tc.f32:
    return tc.cpp("""
        if ((unsigned long long)p % 16) return p[0] + p[1] + p[2] + p[3];
        float4 v = *(const float4*)p;
        return v.x + v.y + v.z + v.w;""")


def test_an_intrinsics_accesses_count_unless_the_kernel_aligns_them_itself():
    @T.prim_func
    def sums(a: T.handle, b: T.handle, c: T.handle, out: T.Buffer((2,), "float32"), start: T.int32):
        n = T.int32()
        A = T.match_buffer(a, (2, n), "float32")
        B = T.match_buffer(b, (8,), "float32")
        C = T.match_buffer(c, (8,), "float32")
        T.device_entry()
        row = T.cta_id([2])
        T.thread_id([1])
        u = T.alloc_local((4,), "float32")
        v = T.alloc_local((4,), "float32")
        T.cuda.tc.load_floats(u, A.ptr_to([row, 0]))
        T.cuda.tc.load_floats(v, B.ptr_to([start]))
        out[row] = u[3] + v[3] + sum_of_four(C.ptr_to([row * 4]))

    kernel, x, out = tc.build(sums), torch.arange(9.0), torch.zeros(2)
    kernel(x[:8].view(2, 4), x[1:], x[1:], out, 3)
    assert out.tolist() == [3 + 7 + 10, 7 + 7 + 26]
    assert (x._version, out._version) == (0, 1)
    with pytest.raises(tc.LaunchError, match="A is misaligned"):
        kernel(x[1:].view(2, 4), x[:8], x[:8], out, 0)


def test_a_refusal_comes_before_the_first_of_several_launches():
    @T.prim_func(s_tir=True)
    def two(A: T.Buffer((4,), "float32"), B: T.Buffer((4,), "float32")):
        for t in T.thread_binding(4, thread="threadIdx.x"):
            A[t] = 1.0
        for _ in T.thread_binding(1, thread="blockIdx.x"):
            for i in T.vectorized(4):
                B[i] = A[i]

    a = torch.zeros(4)
    with pytest.raises(tc.LaunchError, match="B is misaligned"):
        tc.build(two)(a, torch.zeros(5)[1:])
    assert (a.tolist(), a._version) == ([0] * 4, 0)


@pytest.mark.parametrize("shift", [0, 1, 4])
def test_tensors_that_overlap_are_read_and_written_in_order(shift):
    found, expected = np.arange(0, 80, 10, dtype=np.int32), list(range(0, 80, 10))
    tc.build(chained)(found[:4], found[shift : shift + 4])
    for i in range(3):
        expected[shift + i] = expected[i] + 1
    expected[shift + 3] = expected[0] + expected[3]
    assert found.tolist() == expected


def test_a_write_bumps_the_version_and_never_gives_a_wrong_gradient():
    kernel, w, x = tc.build(axpy), torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (w * x).sum()
    kernel(x, torch.zeros(4), 1.0)
    assert torch.autograd.grad(loss, w, retain_graph=True)[0].tolist() == [1] * 4
    kernel(torch.ones(4), x, 1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    h = w + 1
    kernel(x[:2], h[2:], 1.0)
    with pytest.raises(RuntimeError, match="axpy, which has no gradients"):
        h.sum().backward()
    with torch.inference_mode():
        kernel(x, y := torch.zeros(4), 1.0)
    assert y.tolist() == [2] * 4


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_the_librarys_inputs_keep_their_versions(arch):
    a, out = torch.ones(128, 128).half(), torch.empty(128, 128).half()
    tc.kernels.gemm(a, a, out=out, arch=arch)
    tc.kernels.rmsnorm(a, a[0], out=out, arch=arch)
    tc.kernels.softmax(a[:, :64], arch=arch)
    assert (a._version, out._version > 0) == (0, True)


def test_a_tensor_of_vectors():
    @T.prim_func
    def double(A: T.Buffer((2,), "float32x4")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([2])
        A[t] = A[t] + A[t]

    values = np.arange(8, dtype=np.float32).reshape(2, 4)
    tc.build(double)(x := tvm.runtime.empty((2,), "float32x4").copyfrom(values))
    assert (x.numpy() == 2 * values).all()


@I.ir_module
class Several:
    @T.prim_func(s_tir=True, private=True)
    def thrice(x: T.int32) -> T.int32:
        return x * 3

    @T.prim_func(s_tir=True)
    def triple(A: T.Buffer((2,), "int32")):
        for t in T.thread_binding(2, thread="threadIdx.x"):
            A[t] = Several.thrice(A[t])

    @T.prim_func
    def add(A: T.Buffer((2,), "int32"), amount: T.int32):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([2])
        A[t] = A[t] + amount


def test_each_public_function_of_a_module():
    built, x = tc.build(Several), np.int32([1, 2])
    built["triple"](x)
    built["add"](x, 1)
    assert x.tolist() == [4, 7]
    assert built["add"] is built["triple"]["add"]
    with pytest.raises(tc.LaunchError, match="add, triple; choose one"):
        built(x)
    with pytest.raises(tc.BuildError, match="no public function called 'thrice'"):
        built["thrice"]

    with_main = tc.build(
        tvm.IRModule({"main": Several["add"].with_attr("global_symbol", "main"), "axpy": axpy})
    )
    assert (with_main.name, with_main["axpy"].name, tc.build(axpy)["axpy"].name) == ("main", "axpy", "axpy")
