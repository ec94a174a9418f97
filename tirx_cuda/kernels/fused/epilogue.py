"""A loop in the GEMM's slot."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from tvm import tirx

from tirx_cuda.arch import Arch
from tirx_cuda.kernels import replay, tuning
from tirx_cuda.kernels.fused.arithmetic import cast
from tirx_cuda.kernels.fused.cuda import CudaArithmetic
from tirx_cuda.kernels.fused.frame import Frame
from tirx_cuda.kernels.fused.scope import Scope, one_element
from tirx_cuda.kernels.matmul.epilogue import Value
from tirx_cuda.kernels.matmul.product import Product
from tirx_cuda.kernels.parts.language import Expr, assign
from tirx_cuda.kernels.parts.sums import STORED_IN_PAIRS
from tirx_cuda.plan.loop import COLUMN, ROW, Loop


@dataclass(frozen=True)
class LoopEpilogue:
    """The GEMM makes the loop's last store. Its rows are those of every product in the batch."""

    loop: Loop

    def declare(self, m: Expr, n: Expr) -> Value:
        loop, (*others, last) = self.loop, self.loop.stores
        frame, arithmetic = Frame(loop, without=last.access.buffer), CudaArithmetic(loop)
        dtype = loop.buffers[last.access.buffer].dtype

        def value(accum: Expr, batch: Expr, row: Expr, column: Expr) -> Expr:
            # Past an edge it reads the last element again, which needs no branch.
            line = cast(frame.index_type, batch) * cast(frame.index_type, m) + tirx.min(row, m - 1)
            place = {ROW: line, COLUMN: tirx.min(column, n - 1)}
            scope = Scope(frame, arithmetic, one_element(), place)
            for number, step in enumerate(loop.steps):
                if step.op == "accum":
                    scope.held[number] = scope.allocate(number)
                    assign(scope.value(number), accum)
            scope.compute(list(range(len(loop.steps))))
            inside = Scope(frame, arithmetic, one_element(tirx.all(row < m, column < n)), place, outer=scope)
            for store in others:
                inside.store(store)
            result = scope.value(scope.unrounded(last))
            return result if dtype in STORED_IN_PAIRS else arithmetic.in_memory(dtype, result)

        return value


@replay.replayed
def multiply(a: torch.Tensor, b: torch.Tensor, loop: Loop, arch: Arch, *args: Any) -> torch.Tensor:
    """Run a loop on the sums of [batch, m, k] times [batch, k, n]. `args` are the loop's."""
    shape, place = (*a.shape[:2], b.shape[2]), loop.stores[-1].access.buffer
    out, product = args[place].view(shape), Product.of(a, b, shape, {}, False, arch)
    problem = product.problem()
    matrices = out.view(problem.batch, problem.m, problem.n)
    sums = torch.float32 if a.is_floating_point() else torch.int32
    config = tuning.choose(
        product.task(problem, torch.empty_like(matrices, dtype=sums) if tuning.is_tuning() else matrices)
    )
    if not loop.only_stores_accum or loop.buffers[place].dtype not in STORED_IN_PAIRS:
        product = dataclasses.replace(
            product, fused=(LoopEpilogue(loop), [*args[:place], *args[place + 1 :]])
        )
    product.launch(config, matrices)
    return args[place]  # type: ignore[no-any-return]
