"""What the templates are made of. Each part emits TIRx into the kernel that is being traced.

language.py     statements, variables and a kernel's frame
tile.py         a thread's share of a run of elements, for the row and elementwise templates
reduction.py    a reduction's identity, its step, and its step across a warp
matrices.py     a strided tensor as a kernel's parameters
shared_tile.py  a swizzled matrix in shared memory, and the ways into and out of it
sums.py         a warp's tensor-core accumulators, and their stores
pipeline.py     a ring of shared buffers between a producer and its consumers
"""
