"""Tuned kernels. CUDA tensors run on their GPU; CPU tensors run the same PTX in the emulator.

rows.py       the template for reductions along the last axis
pointwise.py  the template for elementwise work on contiguous tensors
rowwise/      `rmsnorm`, `softmax` and `silu_mul`, on those templates
fused/        the kernels of a plan, on the same
matmul/       `gemm`
flash/        `attention`
parts/        what the templates are made of
checks.py     checks of the tensors
launching.py  builds a specialisation once, and launches it
replay.py     repeats a call's launches without its checks
tuning.py     the autotuner
custom_ops.py the functions as torch ops
"""

from tirx_cuda import _plugin

_plugin.load()

from tirx_cuda.kernels import custom_ops  # noqa: E402, F401 - importing it registers them
from tirx_cuda.kernels.flash.api import attention  # noqa: E402
from tirx_cuda.kernels.flash.config import AttentionConfig  # noqa: E402
from tirx_cuda.kernels.matmul.api import gemm  # noqa: E402
from tirx_cuda.kernels.matmul.config import GemmConfig  # noqa: E402
from tirx_cuda.kernels.rowwise.api import rmsnorm, silu_mul, softmax  # noqa: E402
from tirx_cuda.kernels.tuning import autotune  # noqa: E402

__all__ = ["AttentionConfig", "GemmConfig", "attention", "autotune", "gemm", "rmsnorm", "silu_mul", "softmax"]
