"""What our own intrinsics mean, in NumPy and torch. Importing this attaches it to them.

elementwise.py  arithmetic, activations, halves, fp8, fp4 and bits
collective.py   reductions and scans
memory.py       loads, stores and atomics
matrices.py     mma, wgmma and their fragments
tensor_memory.py tcgen05, and the memory that it uses
pipelines.py    asynchronous copies and barriers
support.py      what those share
"""

from tirx_cuda.checking.library import collective, elementwise, matrices, memory, pipelines, tensor_memory

__all__ = ["collective", "elementwise", "matrices", "memory", "pipelines", "tensor_memory"]
