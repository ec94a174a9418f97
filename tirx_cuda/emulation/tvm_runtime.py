"""TVM: the global functions of its CUDA runtime, its toolkit and its timers."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tvm
import tvm_ffi
from cuda.bindings import nvrtc
from tvm.runtime.module import BenchmarkResult
from tvm.support import nvcc

from tirx_cuda.arch import MAX_THREADS_PER_BLOCK, REGISTERS_PER_SM, WARP_SIZE
from tirx_cuda.emulation import patches, tvm_device, tvm_modules
from tirx_cuda.emulation.gpus import DEFAULT_SHARED_BYTES, Gpu, no_time, refusal
from tirx_cuda.loader.dlpack import DL_CUDA
from tirx_cuda.tvm_compat import packed

_LIBRARIES = {  # what a program would first call of each
    "cuBLAS": (
        *("relax.ext.cublas", "tvm.contrib.cublas.matmul", "tvm.contrib.cublas.batch_matmul"),
        "tvm.contrib.cublaslt.matmul",
    ),
    "cuDNN": ("relax.ext.cudnn", "tvm.contrib.cudnn.conv2d.forward", "tvm.contrib.cudnn.softmax.forward"),
    "NCCL": ("runtime.disco.nccl.init_ccl",),
}


@contextlib.contextmanager
def installed(gpu: Gpu) -> Iterator[None]:
    version = tuple(nvrtc.nvrtcVersion()[1:])
    with (
        tvm_device.installed(_attributes(gpu, version)),
        patches.registered(_globals()),
        patches.replaced(
            nvcc, compile_cuda=tvm_modules.compile_cuda, get_cuda_version=lambda *_: (*version, 0)
        ),
        patches.replaced(tvm.runtime.Module, time_evaluator=_untimed(tvm.runtime.Module.time_evaluator)),
        _forgetting_probes(),
    ):
        yield


def _attributes(gpu: Gpu, version: tuple[int, ...]) -> tvm_device.Attributes:
    return {
        0: 1,  # it exists
        1: MAX_THREADS_PER_BLOCK,
        2: WARP_SIZE,
        3: DEFAULT_SHARED_BYTES,
        4: "{}.{}".format(*gpu.capability),
        5: gpu.name,
        6: 0,  # its clock rate
        7: gpu.processors,
        8: "[1024, 1024, 64]",
        9: REGISTERS_PER_SM,
        11: 1000 * version[0] + 10 * version[1],
        13: gpu.l2_bytes,
        14: gpu.memory_bytes,
        15: gpu.memory_bytes,  # that is free
    }


def _globals() -> dict[str, Callable[..., Any]]:
    wrappers: dict[str, Callable[..., Any]] = {
        "target.build.cuda": tvm_modules.generate,
        "tirx.intrinsics.cuda.header_generator": tvm_modules.note_header,
    }
    invoke = tvm_ffi.get_global_func("vm.builtin.invoke_closure")
    return {
        **{name: functools.partial(ours, tvm_ffi.get_global_func(name)) for name, ours in wrappers.items()},
        **{name: refusal(library) for library, names in _LIBRARIES.items() for name in names},
        "ffi.Module.load_from_bytes.cuda": tvm_modules.load,
        packed.ENCODE: tvm_modules.encode_tensor_map,
        "runtime.GetCudaDeviceCount": lambda: 1,
        "runtime.get_cuda_stream": ctypes.c_void_p,
        "runtime.timer.cuda": refusal("A GPU's timer", "the emulator's time says nothing of a GPU's"),
        # A CUDA graph only replays what its function would do.
        "vm.builtin.cuda_graph.run_or_capture": lambda vm, function, args, *_: invoke(vm, function, *args),
        "vm.builtin.cuda_graph.get_cached_alloc": lambda vm, function, _: invoke(vm, function),
    }


def _untimed(stock: Callable[..., Any]) -> Callable[..., Any]:
    def time_evaluator(module: Any, func_name: str, dev: Any, *args: Any, **options: Any) -> Any:
        if dev.dlpack_device_type() != DL_CUDA:
            return stock(module, func_name, dev, *args, **options)
        repeat = args[1] if len(args) > 1 else options.get("repeat", 1)

        def evaluate(*arguments: Any) -> Any:
            module.get_function(func_name, query_imports=True)(*arguments)
            return BenchmarkResult([no_time("time_evaluator")] * repeat)

        return evaluate

    return time_evaluator


@contextlib.contextmanager
def _forgetting_probes() -> Iterator[None]:
    """`tvm.testing` remembers whether there is a GPU."""

    def forget() -> None:
        for probe in getattr(sys.modules.get("tvm.testing.env"), "__dict__", {}).values():
            getattr(probe, "cache_clear", lambda: None)()

    forget()
    try:
        yield
    finally:
        forget()
