"""A `Loop` as tile code.

casts.py       constants and changes of type, for any target
arithmetic.py  a loop's elementwise steps in TIR, for any target
cuda.py        those steps on a GPU
pairs.py       halves, two to a register
frame.py       a loop's parameters and indices, for any target
scope.py       its steps, loads and stores over one strip of a GPU thread
loops.py       a loop as a kernel of its own
epilogue.py    a loop between a GEMM's sums and their store
partials.py    partial reductions there
prologue.py    a loop that makes a GEMM's operand
scalars.py     a loop over one of attention's scores
scans.py       `cumsum`, `cumprod` and `argsort`
"""

from tirx_cuda import _plugin

_plugin.load()
