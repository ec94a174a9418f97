"""The lazy `Tensor`.

`Tensor` is exported, so its members that are for the front ends alone start with an underscore.

arguments.py    checks of the arguments that are not tensors
promotion.py    torch's rules for dtypes
data.py         torch's and NumPy's memory as a graph's inputs
sharing.py      notices a write to memory that the user holds too
storage.py      what views share, and realising it
tensor.py       `Tensor` itself
calls.py        loops, and users' kernels
application.py  how tensors meet the parameters of an intrinsic
intrinsics.py   registered intrinsics as elementwise ops
files.py        safetensors
"""
