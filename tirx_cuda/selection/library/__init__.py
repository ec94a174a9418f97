"""Our own rules. The first selection imports them.

activations.py  SiLU, GELU and half-precision tanh, for fast math
bits.py         popcount and funnel shifts
warp.py         integer reductions across a warp
atomics.py      neighbouring atomic additions
runs.py         a short loop or a sequence, as a list of statements to merge
indices.py      what can be proved of an index
"""

from tirx_cuda.selection.library import activations, atomics, bits, warp

__all__ = ["activations", "atomics", "bits", "warp"]
