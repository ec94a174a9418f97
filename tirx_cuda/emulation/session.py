"""`emulate`."""

import contextlib
import importlib.util
from collections.abc import Iterator

from tirx_cuda.emulation import cuda_bindings, dlpack, patches, torch_cuda, torch_tensors, tvm_runtime
from tirx_cuda.emulation.gpus import Gpu
from tirx_cuda.runtime import gpu


@contextlib.contextmanager
def emulate(arch: str | None = None) -> Iterator[None]:
    """Inside the block TVM, Triton and torch see one GPU, whose kernels run in the emulator.

    arch: such as `"sm_100a"`. The default is the GPU present, or else `"sm_90a"`.

    The block holds for the whole process, though torch's `device="cuda"` works only in this thread.
    """
    emulated = Gpu(gpu.target_arch(arch))
    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.replaced(gpu, emulated=emulated.arch))
        stack.enter_context(tvm_runtime.installed(emulated))
        if importlib.util.find_spec("triton"):
            from tirx_cuda.emulation import triton_driver

            stack.enter_context(triton_driver.installed(emulated))
        stack.enter_context(cuda_bindings.installed())
        stack.enter_context(dlpack.installed())
        stack.enter_context(torch_cuda.installed(emulated))
        stack.enter_context(torch_tensors.installed())
        yield
