"""A product that a plan asks for, with its loops: one on the sums, and perhaps one for each operand."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tirx_cuda.arch import Arch
from tirx_cuda.codegen.prologue import LoopPrologue
from tirx_cuda.graph.layout import Layout
from tirx_cuda.kernels.launches import Launches
from tirx_cuda.kernels.matmul import epilogues
from tirx_cuda.kernels.matmul.config import GemmConfig
from tirx_cuda.kernels.matmul.product import Factor, Product
from tirx_cuda.plan.loop import Loop


class Made(NamedTuple):
    """Stands for an operand that is this view of a loop's result."""

    loop: Loop
    layout: Layout


def with_loops(
    a: Any, b: Any, loop: Loop, arch: Arch, tf32: bool, config: GemmConfig | None, *args: Any
) -> Launches:
    """[batch, m, k] times [batch, k, n]. `args` are those of each loop in turn, and of `loop` last."""
    call = Launches({"a": next(x for x in (a, b, *args) if isinstance(x, torch.Tensor))}, None, arch.name)
    factors = []
    for x in (a, b):
        if not isinstance(x, Made):
            factors.append(Factor(x))
            continue
        skipped, count = x.loop.stores[0].access.buffer, x.loop.arguments - 1
        blank = torch.empty(
            x.layout.reach[1] + 1, dtype=getattr(torch, x.loop.buffers[skipped].dtype), device="meta"
        )
        factors.append(Factor(blank.as_strided(*x.layout), LoopPrologue(x.loop), args=args[:count]))
        args = args[count:]
    left, right = (factor.matrices for factor in factors)
    (batch, m, _), n = left.shape, right.shape[2]
    if any(store.partial for store in loop.stores):  # a part must not span two products
        product = Product(Factor(left), Factor(right.mT), batch, m, tf32=tf32)
    else:
        product = Product.of(call, left, right, (batch, m, n), [], tf32)
    a, b = (replace(x, matrices=y.matrices) for x, y in zip(factors, (product.a, product.b), strict=True))
    last = epilogues.plain_store(loop, n)
    product = replace(product, a=a, b=b, fused=epilogues.of_loop(loop, last, n, args))
    product.run(call, config, args[last.access.buffer].view(product.batch, product.m, n) if last else None)
    return call
