"""Torch functions and modules, traced into a graph.

function.py        `compile`
capture.py         a function's graph, its guards and its side effects, for one kind of call
explanations.py    why Dynamo could not follow a call
gaps.py            guards for what Dynamo takes to be fixed
backend.py         the backend of `torch.compile`
training.py        a graph as a forward and a backward one
runs.py            a run of a graph's nodes, traced as one function, and what autograd is told of it
cache.py           a function's traces, and which one a call needs
varying.py         the sizes and numbers that stay symbolic in a trace
trace.py           one trace, and running it on real tensors
dry.py             running one with no memory, to build or export its kernels
tracer.py          runs a function on stand-ins, and lowers each op that it calls
inputs.py          stand-ins for the tensors that it reads
refusals.py        errors at the user's line
memory.py          the lazy value behind each stand-in's storage
aten.py            the table of ATen ops
windows.py         convolution and pooling
decompositions.py  ops in terms of others, where torch has no such form
library.py         our own custom ops: the library's kernels, and a user's
flex.py            `flex_attention`
compat.py          every use of torch's private interfaces
"""
