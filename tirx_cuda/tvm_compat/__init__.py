"""Our uses of TVM's internals, written against TVM 0.27. Start here when moving to a new release.

nodes.py          reading and rebuilding the IR
pieces.py         small pieces of IR that passes build and read
ops.py            the tables of Ops and codegens
script.py         TVMScript's builder, and the state of its parser
parsing/          mends the meanings that the parser loses
spans.py          the Python lines of statements
backend.py        CUDA targets, pipelines, source and modules
packed.py         a host function's reads of its arguments, and its calls
tensor_memory.py  mends the lowering of a buffer there
ffi.py            callbacks from C++
contexts.py       settings for those callbacks

Then look in `compiler`: hook.py and semantics/pipeline.py name the functions and the passes that we wrap,
and header.py and narrow_types.py match the text of TVM's CUDA header.
"""

from tirx_cuda import _plugin

_plugin.load()
