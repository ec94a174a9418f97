"""`build_cuda` in the emulator."""

import ctypes

import numpy as np
import pytest
import torch

import tirx_cuda as tc

SOURCE = """#include <cuda_fp16.h>
struct Affine { float scale; int shift; };
typedef float real;
namespace rows {
__global__ void axpy(const float* __restrict__ x, float* y, float alpha, unsigned n) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] += alpha * x[i];
}
}
template <class T, int N> __global__ void fill(T* out, T value) { out[threadIdx.x] = value * T(N); }
extern "C" __global__ void apply(real* x, Affine f, real last, bool negate) {
  extern __shared__ float tile[];
  tile[threadIdx.x] = x[threadIdx.x] * f.scale + f.shift + last;
  __syncthreads();
  x[threadIdx.x] = tile[blockDim.x - 1 - threadIdx.x] * (negate ? -1 : 1);
}
__global__ void twin(int* x) { *x = 1; }
__global__ void twin(float* x) { *x = 2; }
"""


class Affine(ctypes.Structure):
    _fields_ = (("scale", ctypes.c_float), ("shift", ctypes.c_int))


@pytest.fixture(scope="module")
def module():
    return tc.build_cuda(SOURCE, "sm_80")


def test_kernels_are_found_by_their_source_names(module):
    assert sorted(module) == ["_Z4twinPf", "_Z4twinPi", "apply", "axpy"]
    assert module["axpy"] is module["rows::axpy"]
    assert "missing" not in module
    with pytest.raises(tc.BuildError, match="several kernels called twin; choose one of _Z4twinPf"):
        module["twin"]
    with pytest.raises(tc.BuildError, match=r"no kernel called fill.*a template needs its arguments"):
        module["fill"]


def test_a_number_takes_its_parameter_s_type(module):
    x, y, z = torch.arange(40.0), np.ones(40, "float32"), torch.arange(4.0)
    module["axpy"].launch(2, (32,), x, y, 2, np.int64(40))
    module["apply"].launch(1, 4, z, Affine(2, 1), 1, True, shared_bytes=16)
    assert (y.tolist(), z.tolist()) == ((2 * x + 1).tolist(), [-8, -6, -4, -2])
    assert (x._version, z._version) == (0, 1)


def test_a_template_is_instantiated_on_demand(module):
    out = torch.zeros(4, dtype=torch.half)
    module["fill<half, 1 + 2>"].launch(1, 4, out, 0.5)
    assert out.tolist() == [1.5] * 4


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((1, 1, torch.ones(1)), r"takes 4 arguments \(float \* x, float \* y, float alpha, unsigned int n\)"),
        ((1, 1, torch.ones(1).double(), None, 1, 1), r"x is a float \*, but got float64"),
        ((1, 1, None, None, torch.ones(1), 1), "alpha is a float, so it cannot take Tensor"),
        ((1, 1, None, None, 1, 1.5), "n is a unsigned int, so it cannot take 1.5"),
        ((1, 1, None, None, 1, -1), "cannot hold -1"),
        ((0, 1, None, None, 1, 1), "grid must be one to three positive integers"),
        ((1, 2048, None, None, 1, 1), "1024|1,024"),
    ],
)
def test_bad_arguments(module, args, message):
    with pytest.raises(tc.LaunchError, match=message):
        module["axpy"].launch(*args)


def test_a_fault_names_the_line_of_the_file(tmp_path):
    (path := tmp_path / "rows.cu").write_text(SOURCE)
    with tc.emulate("sm_86"), pytest.raises(tc.emulator.KernelFault) as caught:  # noqa: PT012
        kernel, x = tc.build_cuda(path)["axpy"], torch.ones(8, device="cuda")
        kernel.launch(1, 32, x, x.clone(), 1, 9)
    assert f"{path}:7: if (i < n) y[i] += alpha * x[i];" in str(caught.value)
    assert kernel.arch == "sm_86"


def test_each_module_has_its_own_variables():
    source, out = "__device__ int n = 5; __global__ void next(int* x) { *x = ++n; }", np.zeros(3, "int32")
    first, second = tc.build_cuda(source)["next"], tc.build_cuda(source)["next"]
    for place, kernel in enumerate([first, first, second]):
        kernel.launch(1, 1, out[place:])
    assert out.tolist() == [6, 7, 6]


def test_bad_sources():
    with pytest.raises(tc.BuildError, match=r'kernel.cu:1: identifier "y" is undefined'):
        tc.build_cuda("__global__ void f(int* x) { *x = y; }")
    with pytest.raises(tc.FileError, match="no such file"):
        tc.build_cuda("missing.cu")
