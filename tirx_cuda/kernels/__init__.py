"""Tuned kernels. CUDA tensors run on their GPU; CPU tensors run the same PTX in the emulator.

op.py          declares an op, from which its function, its torch op and its benchmark derive
launches.py    what an op returns; and the caches of kernels and of calls
calls.py       runs those launches, and repeats them for tensors that look the same
shortcuts.py   the same with no loops, for a GPU
lengths.py     the one size that may change in such a repeat
capacity.py    how many clusters a GPU runs at once
derivatives.py the ops' gradients
checks.py      checks of the tensors
tuning.py      the autotuner
row_ops.py     an op that is tensor code along rows, compiled as a plan's would be
norms.py       `rmsnorm`
activations.py `softmax` and `silu_mul`
quantisation.py `quantise_fp8`, `quantise_mxfp8` and `quantise_nvfp4`
matmul/        `gemm`, `scaled_gemm`, `int4_gemm` and `grouped_gemm`
flash/         `attention`, `ragged_attention`, `paged_attention` and `mla_attention`
experts/       `moe` and `route`
sampling.py    `sample`
recurrences.py `gated_delta_rule` and `mamba_update`
"""

from tirx_cuda import _plugin

_plugin.load()

from tirx_cuda.kernels.activations import silu_mul, softmax  # noqa: E402
from tirx_cuda.kernels.experts.api import moe, route  # noqa: E402
from tirx_cuda.kernels.flash.api import attention  # noqa: E402
from tirx_cuda.kernels.flash.config import AttentionConfig  # noqa: E402
from tirx_cuda.kernels.flash.serving import mla_attention, paged_attention, ragged_attention  # noqa: E402
from tirx_cuda.kernels.matmul.api import gemm  # noqa: E402
from tirx_cuda.kernels.matmul.config import GemmConfig  # noqa: E402
from tirx_cuda.kernels.matmul.grouped import grouped_gemm  # noqa: E402
from tirx_cuda.kernels.matmul.int4 import int4_gemm, pack_int4, quantise_int4  # noqa: E402
from tirx_cuda.kernels.matmul.scaled import scaled_gemm  # noqa: E402
from tirx_cuda.kernels.norms import rmsnorm  # noqa: E402
from tirx_cuda.kernels.quantisation import quantise_fp8, quantise_mxfp8, quantise_nvfp4  # noqa: E402
from tirx_cuda.kernels.recurrences import gated_delta_rule, mamba_update  # noqa: E402
from tirx_cuda.kernels.sampling import sample  # noqa: E402
from tirx_cuda.kernels.tuning import autotune  # noqa: E402

__all__ = [
    "AttentionConfig", "GemmConfig", "attention", "autotune", "gated_delta_rule", "gemm", "grouped_gemm",
    "int4_gemm", "mamba_update", "mla_attention", "moe", "pack_int4", "paged_attention", "quantise_fp8",
    "quantise_int4", "quantise_mxfp8", "quantise_nvfp4", "ragged_attention", "rmsnorm", "route", "sample",
    "scaled_gemm", "silu_mul", "softmax",
]  # fmt: skip
