"""Loads and launches an exported artifact.

This package is also shipped alone, as `tirx_cuda_runtime`. So it imports only the standard library, tvm-ffi,
`errors` and `arch`, and torch only if the program has. Its imports are relative.

artifact.py   `load`, and the `Artifact` that it returns
manifest.py   the file's format
routine.py    a function as data: its buffers, a list of launches over views of them, and its checks
player.py     runs one
memory.py     who allocates those buffers: torch, or TVM's runtime
arguments.py  the versions, streams and overlaps of a call's tensors
history.py    what autograd and torch's tracers are told of it
dlpack.py     a view of memory as the host function expects to see it
driver.py     TVM's CUDA runtime: finding it, and explaining its errors
"""
