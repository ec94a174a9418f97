"""Passes that keep a kernel's meaning through TVM's lowering: Python's order, and each type's arithmetic.

pipeline.py      where each of these stands among TVM's passes
effects.py       calls run once, and operands from left to right
loops.py         steps, bounds, `break` and `continue`
host_variables.py variables that are assigned before the threads start
arithmetic.py    floats and wrapping integers, kept from the simplifier
opaque.py        the calls that stand in for them meanwhile
offsets.py       64-bit offsets, and constant indices beyond an array
vector_loops.py  which loops may be vectorised
lanes.py         vectors of any type and length
pointers.py      what a scheduled function's intrinsics do to shared memory
divergence.py    where a barrier may stand
reductions.py    reductions across any number of threads
printing.py      literals, conversions and guards that TVM's printer gets wrong
"""
