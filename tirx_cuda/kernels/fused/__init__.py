"""The kernels of a plan.

casts.py       constants and changes of type, for any target
arithmetic.py  a loop's elementwise steps in TIR, for any target
cuda.py        those steps on a GPU
pairs.py       halves, two to a register
frame.py       a loop's parameters and indices, for any target
registers.py   the values of a loop's steps over one tile of a GPU thread
accesses.py    that tile's loads and stores
scope.py       computes its steps
loops.py       a loop on the row template or the elementwise one
epilogue.py    a loop in the GEMM's slot
partials.py    partial reductions there
scans.py       `cumsum` and `argsort`
"""
