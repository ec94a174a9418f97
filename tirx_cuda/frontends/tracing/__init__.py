"""Torch functions and modules, traced into a graph.

function.py  `compile`
capture.py   a function's graph, its guards and its side effects, for one kind of call
dynamo.py    has Dynamo follow a call, and explains where it cannot
gaps.py      guards for what Dynamo takes to be fixed
backend.py   the backend of `torch.compile`
runs.py      a run of a graph's nodes, traced as one function, and what autograd is told of it
cache.py     a function's traces, and which one a call needs
trace.py     one trace, and running it on real tensors
dry.py       running one with no memory, to build or export its kernels
tracer.py    runs a function on stand-ins, and lowers each op that it calls
inputs.py    stand-ins for the tensors that it reads
refusals.py  errors at the user's line
memory.py    the lazy value behind each stand-in's storage
aten.py      the table of ATen ops
windows.py   convolution and pooling
library.py   our own custom ops: the library's kernels, and a user's
compat.py    every other use of torch's private interfaces
"""
