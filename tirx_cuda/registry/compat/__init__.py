"""Our calls of TVM's internals, written against TVM 0.27. Start here when moving to a new release.

nodes.py    reading and rebuilding the IR
ops.py      the tables of Ops and codegens
script.py   TVMScript's builder and parser
spans.py    the Python lines of statements
backend.py  CUDA targets, pipelines, source and modules
packed.py   a host function's reads of its arguments, and its calls
ffi.py      callbacks from C++

Then look in `compiler`: hook.py names the functions that we wrap, lower.py the attributes of a launch, and
header.py and narrow_types.py match the text of TVM's CUDA header.
"""

from tvm.script import tirx as SCRIPT

from tirx_cuda.registry.compat.backend import (
    HEADER_TAGS,
    PIPELINES,
    arch_of,
    codegen_build,
    cuda_functions,
    cuda_target,
    current_arch,
    kernel_table,
    packed_imports,
    serialised_cuda_module,
    split_host_device_mods,
    stock_header,
    vector_type,
)
from tirx_cuda.registry.compat.ffi import crosses_ffi, deferring_ctrl_c, wrap_global
from tirx_cuda.registry.compat.nodes import (
    IF_THEN_ELSE,
    calls_in,
    dtype_of,
    dtype_of_type,
    effects_in,
    has_side_effect,
    identity,
    is_row_major,
    location,
    narrowed_size,
    nodes_in,
    op_name,
    rewrite,
    set_stamp,
    side_effects_in,
    spans_of,
    split_lanes,
    stamp_of,
    starts_threads,
    string_attrs,
    to_expressions,
    with_body,
)
from tirx_cuda.registry.compat.ops import (
    BUILTIN_OPS,
    TVM_CODEGENS,
    define_op,
    helper_codegen,
    is_lowered_early,
    stock_codegens_changed,
)
from tirx_cuda.registry.compat.script import (
    allocate_registers,
    emit,
    errors_at_kernel_line,
    expression_context,
    set_script_attribute,
)

__all__ = [
    "BUILTIN_OPS",
    "HEADER_TAGS",
    "IF_THEN_ELSE",
    "PIPELINES",
    "SCRIPT",
    "TVM_CODEGENS",
    "allocate_registers",
    "arch_of",
    "calls_in",
    "codegen_build",
    "crosses_ffi",
    "cuda_functions",
    "cuda_target",
    "current_arch",
    "deferring_ctrl_c",
    "define_op",
    "dtype_of",
    "dtype_of_type",
    "effects_in",
    "emit",
    "errors_at_kernel_line",
    "expression_context",
    "has_side_effect",
    "helper_codegen",
    "identity",
    "is_lowered_early",
    "is_row_major",
    "kernel_table",
    "location",
    "narrowed_size",
    "nodes_in",
    "op_name",
    "packed_imports",
    "rewrite",
    "serialised_cuda_module",
    "set_script_attribute",
    "set_stamp",
    "side_effects_in",
    "spans_of",
    "split_host_device_mods",
    "split_lanes",
    "stamp_of",
    "starts_threads",
    "stock_codegens_changed",
    "stock_header",
    "string_attrs",
    "to_expressions",
    "vector_type",
    "with_body",
    "wrap_global",
]  # fmt: skip
