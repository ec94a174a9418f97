"""Tuned kernels. CUDA tensors run on their GPU; CPU tensors run the same PTX in the emulator.

op.py          declares an op, from which its function, its torch op and its benchmark derive
launches.py    what an op returns; and the caches of kernels and of calls
calls.py       runs those launches, and repeats them for tensors that look the same
checks.py      checks of the tensors
tuning.py      the autotuner
row_ops.py     an op that is tensor code along rows, compiled as a plan's would be
norms.py       `rmsnorm`
activations.py `softmax` and `silu_mul`
matmul/        `gemm`
flash/         `attention`
"""

from tirx_cuda import _plugin

_plugin.load()

from tirx_cuda.kernels.activations import silu_mul, softmax  # noqa: E402
from tirx_cuda.kernels.flash.api import attention  # noqa: E402
from tirx_cuda.kernels.flash.config import AttentionConfig  # noqa: E402
from tirx_cuda.kernels.matmul.api import gemm  # noqa: E402
from tirx_cuda.kernels.matmul.config import GemmConfig  # noqa: E402
from tirx_cuda.kernels.norms import rmsnorm  # noqa: E402
from tirx_cuda.kernels.tuning import autotune  # noqa: E402

__all__ = ["AttentionConfig", "GemmConfig", "attention", "autotune", "gemm", "rmsnorm", "silu_mul", "softmax"]
