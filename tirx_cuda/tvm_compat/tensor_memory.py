"""TVM 0.27 cannot lower a tensor-memory buffer whose `allocated_addr` is read from memory, as is usual.

`LowerTIRx` flattens the buffer that holds the address, but the declaration goes on naming the old one. By
then every use has the address spelt out, so the declaration can go.
"""

import contextlib
from contextvars import ContextVar
from typing import Any

from tvm import ir, tirx

from tirx_cuda.tvm_compat.backend import cuda_functions, replace_pass
from tirx_cuda.tvm_compat.contexts import setting
from tirx_cuda.tvm_compat.nodes import identity, nodes_in, rewrite

_active = ContextVar("tirx_cuda_tensor_memory", default=False)


def install() -> None:
    replace_pass(tirx.transform, "LowerTIRx", lambda stock, module: _mend(stock(module)), _active.get)


def mended() -> contextlib.AbstractContextManager[None]:
    """Turns the mend on for a whole pipeline. The pass alone stays as TVM has it."""
    return setting(_active, True)


def _mend(module: ir.IRModule) -> ir.IRModule:
    module = module.clone()
    for name, function, _ in list(cuda_functions(module)):
        declarations = nodes_in(function.body, tirx.AllocBuffer, tirx.DeclBuffer)
        known = {*map(identity, function.params), *(identity(each.buffer) for each in declarations)}
        if stale := {identity(each.buffer) for each in declarations if _is_stale(each.buffer, known)}:
            module[name] = function.with_body(_without(function.body, stale), function.span)
    return module


def _is_stale(buffer: Any, known: set[int]) -> bool:
    addresses = buffer.ty.allocated_addr if buffer.ty.storage_scope == "tmem" else ()
    return any(identity(load.source) not in known for x in addresses for load in nodes_in(x, ir.TensorLoad))


def _without(body: tirx.Stmt, stale: set[int]) -> Any:
    return rewrite(body, tirx.DeclBuffer, lambda x: tirx.Evaluate(0) if identity(x.buffer) in stale else x)
