"""Tuned kernels. CUDA tensors run on their GPU; CPU tensors run the same PTX in the emulator.

api.py        the functions, and what each computes
dispatch.py   checks the tensors, then picks and remembers a specialisation
rows.py       the template for reductions along the last axis
pointwise.py  the template for elementwise work on contiguous tensors
tile.py       what both are made of: a thread's share of some elements, in registers
"""

from tirx_cuda import _plugin

_plugin.load()

from tirx_cuda.kernels.api import rmsnorm, silu_mul, softmax  # noqa: E402

__all__ = ["rmsnorm", "silu_mul", "softmax"]
