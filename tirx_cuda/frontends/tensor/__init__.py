"""The lazy `Tensor`. Its class is a chain, in which each file adds one family of methods to the last.

`Tensor` is exported, so its members that are for the front ends alone start with an underscore.

arguments.py    checks of the arguments that are not tensors
promotion.py    torch's rules for dtypes
data.py         torch's and NumPy's memory as a graph's inputs
sharing.py      notices a write to memory that the user holds too
storage.py      what views share, and realising it
core.py         the chain's start: a view of a storage, and reading it
elementwise.py  casts, and elementwise ops in general
maths.py        elementwise maths
shapes.py       views, and joining tensors
indexing.py     indexing, and writing in place
reductions.py   reductions, scans and sorting
layers.py       products, norms and activations
tensor.py       `Tensor` itself, and tensors made from nothing
calls.py        loops, and users' kernels
application.py  how tensors meet the parameters of an intrinsic
intrinsics.py   registered intrinsics as elementwise ops
files.py        safetensors
"""
