"""CPU tensors through TVM's host function into the emulator."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
import tvm
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.runtime.programs import axpy, reverse_in_cluster, tma_copy
from tests.support import map_function
from tirx_cuda import emulator


@pytest.mark.parametrize("size", [0, 1, 128, 1000])
def test_symbolic_sizes_and_scalars(size, tirx_device):
    x, y = torch.arange(size, device=tirx_device).float(), torch.ones(size, device=tirx_device)
    tc.build(axpy)(x, y, 0.5)
    assert torch.equal(y, x * 0.5 + 1)


def test_numpy_arrays_tvm_tensors_and_parameters():
    kernel = tc.build(map_function(lambda x: x + x, "bfloat16"))
    x = np.arange(32).astype(ml_dtypes.bfloat16)
    x.flags.writeable = False
    out = np.zeros_like(x)
    kernel(x, out)
    assert out.tolist() == list(range(0, 64, 2))
    with pytest.raises(tc.Error, match="read-only"):
        kernel(out, x)
    y = tvm.runtime.tensor(np.ones(5, "float32"))
    tc.build(axpy)(torch.nn.Parameter(torch.ones(5)), y, 2)
    assert y.numpy().tolist() == [3] * 5


GOOD = torch.ones(8)


@pytest.mark.parametrize(
    "args",
    [
        (),
        (GOOD, GOOD),
        (GOOD, GOOD, 1.0, GOOD),
        (GOOD, torch.ones(9), 1.0),
        (GOOD, torch.ones(2, 4), 1.0),
        (GOOD.double(), GOOD, 1.0),
        (torch.ones(16)[::2], GOOD, 1.0),
        (np.ones(8, "float32")[::-1], GOOD, 1.0),
        (np.array(["a"] * 8), GOOD, 1.0),
        (torch.ones(8, dtype=torch.complex64), GOOD, 1.0),
        (torch.ones(8, device="meta"), GOOD, 1.0),
        (GOOD.to_sparse(), GOOD, 1.0),
        (None, GOOD, 1.0),
        (3, GOOD, 1.0),
        ([1.0] * 8, GOOD, 1.0),
        (object(), GOOD, 1.0),
        (GOOD, GOOD, "1"),
        (GOOD, GOOD, GOOD),
        (GOOD, GOOD, 2**70),
    ],
)
def test_wrong_arguments_are_refused_before_any_launch(args):
    with emulator.record() as profiles, pytest.raises(tc.LaunchError):
        tc.build(axpy)(*args)
    assert profiles == []


def test_a_fault_keeps_its_type_and_names_the_buffer():
    @T.prim_func
    def overrun(values: T.Buffer((31,), "float32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        values[t] = 1.0

    with pytest.raises(emulator.KernelFault, match=r"(?s)'values'.*values\[t\] = 1") as caught:
        tc.build(overrun)(torch.zeros(31))
    assert pickle.loads(pickle.dumps(caught.value)).kind == "out-of-bounds"


def test_offsets_are_64_bit():
    width = 2**30 + 8

    @T.prim_func
    def pick(A: T.Buffer((T.int64(3), T.int64(width)), "uint8"), B: T.Buffer((1,), "uint8"), row: T.int64):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        B[0] = A[row, 5]

    a, out = np.zeros((3, width), np.uint8), np.zeros(1, np.uint8)  # its pages are never touched
    a.reshape(-1)[2147483669] = 77
    tc.build(pick)(a, out, 2)
    assert out[0] == 77


def test_two_kernels_and_a_workspace():
    @T.prim_func(s_tir=True)
    def two_steps(A: T.Buffer((64,), "float32"), B: T.Buffer((64,), "float32")):
        middle = T.alloc_buffer((64,), "float32")
        for t in T.thread_binding(64, thread="threadIdx.x"):
            middle[t] = A[t] + 1.0
        for b in T.thread_binding(2, thread="blockIdx.x"):
            for t in T.thread_binding(32, thread="threadIdx.x"):
                B[b * 32 + t] = middle[63 - b * 32 - t]

    a, b = torch.arange(64.0), torch.zeros(64)
    with emulator.record() as profiles:
        tc.build(two_steps)(a, b)
    assert torch.equal(b, a.flip(0) + 1)
    assert [profile.grid[0] for profile in profiles] == [1, 2]


def test_clusters_and_dynamic_shared_memory():
    kernel, out = tc.build(reverse_in_cluster), torch.zeros(4, 64, dtype=torch.int32)
    kernel(out)
    assert out.tolist() == [[100 * (block % 2) + 63 - t for t in range(64)] for block in range(4)]
    assert kernel.resources.shared_bytes == 64 * 1024


def test_a_tensor_map_made_by_the_host_function():
    a, out = torch.randn(16, 64), torch.zeros(8, 32)
    tc.build(tma_copy)(a, out)
    assert torch.equal(out, a[8:, 32:])


def test_benchmark_refuses_cpu_tensors():
    with pytest.raises(tc.LaunchError, match="needs CUDA tensors"):
        tc.build(axpy).benchmark(GOOD, GOOD.clone(), 1.0)
