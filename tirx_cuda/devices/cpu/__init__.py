"""The device `cpu`: TVM's LLVM target, and torch's BLAS.

device.py      the device
host.py        the processor that kernels are compiled for
lanes.py       values in TIR that are scalars or vectors
functions.py   `exp`, `erf` and the like, on vectors of float32
facts.py       what is known of a loop's floats before it runs
arithmetic.py  a loop's elementwise steps
frame.py       a loop's arguments
strides.py     accesses that are regular in most vectors
scope.py       a loop's steps, loads and stores over one vector
passes.py      divides the work along a row into passes
sums.py        sums that do not drift
loops.py       a loop as a function of a range of rows
jit.py         from TIR to machine code, by way of the disk cache
threads.py     shares a function's rows among threads
kernels.py     a loop, compiled and ready to launch
dots.py        products of a few rows, as in decoding
products.py    matrix products and their epilogues
"""
