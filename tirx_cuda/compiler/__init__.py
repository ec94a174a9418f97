"""From TVMScript to a cubin.

hook.py         what stock `tvm.compile` gains: our first pass, our pipeline and the wrapped codegen
prepare.py      that pass: checks every call of an intrinsic before lowering
semantics/      mends the meanings that TVM's passes and its printer lose
narrow_types.py bf16 and fp8 on targets that lack them
lower.py        a function to CUDA source and a host function
lines.py        the Python line of each line of that source
diagnosis.py    the failures of TVM, NVRTC and ptxas as short errors at a Python line
header.py       TVM's header without its slow includes
nvrtc.py        CUDA source to PTX and a cubin
pointers.py     which pointers a kernel's PTX writes through, and how each must be aligned
origins.py      which tensor each pointer of the host function leads to
scalars.py      the host function refuses a number that does not fit
launches.py     its launches: empty grids, alignment, shared memory and tensor maps
host.py         the host function as assembly
modules.py      a module of several public functions as a module for each
toolkit.py      where NVRTC, CUDA's headers and the disassembler are
cache.py        the disk cache
fingerprint.py  its keys
includes.py     the user's own headers, as part of those
program.py      all of these in order, and their result
"""

from tirx_cuda import _plugin

_plugin.load()
