"""Torch functions and modules, traced into a graph.

function.py     `compile`, and its cache of traces
watching.py     notices when what a function closes over has changed
trace.py        one trace, and running it on real tensors
tracer.py       runs a function on stand-ins, and lowers each ATen op that it calls
memory.py       the lazy value behind each stand-in's storage
aten.py         the table of ATen ops
windows.py      convolution and pooling
"""
