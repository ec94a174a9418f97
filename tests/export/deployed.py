"""What a deployed machine runs, where torch, TVM and tirx-cuda cannot be imported."""

import ctypes
import importlib.util
import sys
from pathlib import Path
from unittest import TestCase

import numpy as np
import tirx_cuda_runtime as runtime
import tvm_ffi
from tirx_cuda_runtime.loader.memory import TvmMemory
from tirx_cuda_runtime.loader.routine import View

assert not any(map(importlib.util.find_spec, ["tvm", "torch", "tirx_cuda"]))
folder, checkout = map(Path, sys.argv[1:])
axpy, layer = runtime.load(folder / "axpy.tirx"), runtime.load(folder / "layer.tirx")

sys.path.append(str(checkout))  # for the stand-in, which uses the emulator
from scripts import standin  # noqa: E402
from scripts.standin.emulating import EmulatingDriver  # noqa: E402


def on_gpu(array):
    memory, strides = TvmMemory(0), tuple(stride // 4 for stride in array.strides)
    return memory.tensor(memory.upload(array.tobytes()), View(0, "float32", array.shape, strides))


def normalised(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * np.linspace(0, 1, 100)


def on_host(tensor):
    memory = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    strides = [4 * stride for stride in tensor.strides]
    return np.lib.stride_tricks.as_strided(np.ctypeslib.as_array(memory), tensor.shape, strides).copy()


with standin.watching(EmulatingDriver(capabilities=(86,))) as driver:
    runtime.loader.driver.load_runtime()
    for n in (5, 300):
        x, y = np.linspace(-1, 1, n, dtype=np.float32), on_gpu(np.ones(n, np.float32))
        with tvm_ffi.use_raw_stream(y.device, 0x70):
            axpy(on_gpu(x), y, 2.0)
        np.testing.assert_allclose(on_host(y), 2 * np.maximum(x, 0) + 1)
        assert driver.launches[-1].stream == 0x70
    with TestCase().assertRaisesRegex(runtime.LaunchError, "Expected 3 arguments"):  # noqa: PT027
        axpy(y, y)

    x = x.reshape(3, 100)
    scores = np.exp(normalised(normalised(x)))
    for _ in range(2):
        driver.calls.clear()
        found = on_host(layer(on_gpu(x)))
        np.testing.assert_allclose(found, (scores / scores.sum(-1, keepdims=True)).T, rtol=1e-5)
    events = "".join(
        {"cudaMalloc": "+", "cudaFree": "-", "cuLaunchKernelEx": "k"}.get(c, "") for c in driver.calls
    )
    assert events == "++k+k-+k---"  # the input, then each buffer from its first use to its last

    lookup = runtime.load(folder / "lookup.tirx")
    with TestCase().assertRaises(runtime.IndexingError):  # noqa: PT027
        lookup(on_gpu(np.float32([0, 100, 5])))
    with tvm_ffi.use_raw_stream(y.device, 0x70):
        found = lookup(on_gpu(np.float32([0, 99, 33])))
    np.testing.assert_allclose(on_host(found), [0, 1, 1 / 3], rtol=1e-6)
    assert driver.waits[-2:] == [0x70, 0]  # the kernel's stream, and then that of the flags' copy

mapped = Path("/proc/self/maps").read_text()
assert "tirx_cuda_runtime/loader/lib/libtvm_runtime_cuda.so" in mapped
assert not any(name in mapped for name in ("libtvm_compiler", "libnvrtc", "libtorch"))
