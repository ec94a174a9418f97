"""Variables work inside a `T.sblock`.

TVM infers what a block reads and writes, lists the block's own variables there, and then refuses the
function because they do not exist outside the block.
"""

from collections.abc import Callable
from typing import Any

from tvm import ir, s_tir, tirx

from tirx_cuda.tvm_compat.nodes import identity, nodes_in, rewrite
from tirx_cuda.tvm_compat.pieces import variables_in


def without_own_variables(stock: Callable[..., Any], builder: Any) -> Any:
    """Wraps the builder's `get`."""
    built = stock(builder)
    if isinstance(built, tirx.PrimFunc):
        return _mended(built)
    for name, function in list(built.functions.items()) if isinstance(built, ir.IRModule) else ():
        if (mended := _mended(function)) is not function:
            built[name] = mended
    return built


def _mended(function: Any) -> Any:
    if not isinstance(function, tirx.PrimFunc) or not function.attrs.get("s_tir"):
        return function
    body = rewrite(function.body, s_tir.SBlock, _block)
    return function if body.same_as(function.body) else function.with_body(body, function.span)


def _block(block: Any) -> Any:
    declarations = nodes_in([block.body, block.init], tirx.AllocBuffer, tirx.Bind)
    own = {identity(node.var if isinstance(node, tirx.Bind) else node.buffer) for node in declarations}
    if not own or not own & variables_in([block.reads, block.writes]):
        return block

    def outside(regions: Any) -> list[Any]:
        kept = [region for region in regions if identity(region.source) not in own]
        return [_whole(r.source) if own & variables_in(r) else r for r in kept]

    rest = ("name_hint", "body", "init", "alloc_buffers", "match_buffers", "annotations", "span")
    return s_tir.SBlock(
        block.iter_vars, outside(block.reads), outside(block.writes), *(getattr(block, f) for f in rest)
    )


def _whole(buffer: Any) -> Any:
    return tirx.BufferRegion(buffer, [ir.Range(size) for size in buffer.ty.shape])
