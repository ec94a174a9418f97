"""The lazy `Tensor`. Its class is a chain, in which each file adds one family of methods to the last.

storage.py     what views share, and realising it
promotion.py   torch's rules for dtypes
core.py        data in and out, and elementwise ops in general
maths.py       elementwise maths
shapes.py      views, and joining tensors
indexing.py    indexing, and writing in place
reductions.py  reductions, scans and sorting
layers.py      products, norms and activations
tensor.py      `Tensor` itself, and tensors made from nothing
calls.py       loops, and users' kernels
intrinsics.py  registered intrinsics as elementwise ops
files.py       safetensors
"""
