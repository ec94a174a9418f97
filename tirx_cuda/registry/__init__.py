"""From a decorated Python function to a TVM Op and its CUDA source.

table.py      `register_codegen`, the registry and the FFI global
intrinsic.py  the decorator's result, which kernels call
codegen.py    the registry's value, which expands a call to C++
capture.py    keeps the values that a body reads
upstream.py   `device_intrinsic`
reference.py  what it should compute
requirement.py the architectures that have it
origin.py     where a definition came from
namespaces.py `T.cuda.x` and `T.ptx.x`
func_call.py  TVM's own form of a codegen's result
names.py      the spellings of an op's name
types.py      operand types: `f32`, `f32[4]`, `ptr`, `inout`
signature.py  annotations to parameters
binding.py    a call's arguments to concrete operands
arguments.py  what a kernel may pass for an operand
bodies.py     `asm` and `cpp`
template.py   a PTX template to an `asm` statement
syntax.py     comments, instructions and keywords in their text
effects.py    what a body does besides computing its results
function.py   a body to a C++ function
adapters.py   that function to the one that TVM calls: flat or vectorised
unit.py       what the calls of one module share
declarations.py C++ text as its declarations, with the names that they define and mention
scope.py      those of one call, in order
sources.py    those of a module: shared where they are the same, and otherwise kept apart
printf.py     `T.cuda.printf` of types that C's cannot take
packs.py      intrinsics from other distributions
"""

from tirx_cuda import _plugin

_plugin.load()
