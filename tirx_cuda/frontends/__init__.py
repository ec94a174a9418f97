"""Ways to build a graph.

tensor/     the lazy `Tensor`, on which the others are built
epilogues/  Python functions, parsed for a GEMM's epilogue
tracing/    torch functions and modules
"""
