"""Ways to build a graph.

tensor/        the lazy `Tensor`, on which the others are built
epilogues/     Python functions, parsed for a GEMM's epilogue
tracing/       torch functions and modules
intrinsics.py  calling an intrinsic on tensors, lazy or torch's
origin.py      the line of the user's code that an op comes from
"""
