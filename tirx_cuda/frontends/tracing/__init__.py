"""Torch functions and modules, traced into a graph.

function.py  `compile`
backend.py   the backend of `torch.compile`
cache.py     a function's traces, and which one a call needs
watching.py  notices when what a function closes over has changed
trace.py     one trace, and running it on real tensors
dry.py       running one with no memory, to build or export its kernels
tracer.py    runs a function on stand-ins, and lowers each op that it calls
inputs.py    stand-ins for the tensors that it reads
refusals.py  errors at the user's line
memory.py    the lazy value behind each stand-in's storage
aten.py      the table of ATen ops
windows.py   convolution and pooling
library.py   our own custom ops: the library's kernels, and a user's
compat.py    every use of torch's private interfaces
"""
