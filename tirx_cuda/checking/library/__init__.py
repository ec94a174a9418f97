"""What our own intrinsics mean, in NumPy and torch. Importing this attaches it to them.

elementwise.py  arithmetic, activations, halves, fp8, fp4 and bits
collective.py   reductions and scans
memory.py       loads, stores and atomics
matrices.py     mma, wgmma and their fragments
pipelines.py    asynchronous copies and barriers
support.py      what those share
"""

from tirx_cuda.checking.library import collective, elementwise, matrices, memory, pipelines

__all__ = ["collective", "elementwise", "matrices", "memory", "pipelines"]
