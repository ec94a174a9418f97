"""`rmsnorm`."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tirx_cuda.graph.build import cast, const, elementwise
from tirx_cuda.graph.node import Node
from tirx_cuda.kernels.launches import Launches
from tirx_cuda.kernels.op import Benchmark, library_op
from tirx_cuda.kernels.row_ops import RowOp, along_rows, widened


def _rmsnorm(x: Node, weight: Node, eps: Node) -> Node:
    wide = widened(x)
    squares = along_rows("sum", elementwise("mul", wide, wide))
    mean = elementwise("mul", squares, const(1 / x.shape[-1], "float32"))
    scaled = elementwise("mul", wide, elementwise("rsqrt", elementwise("add", mean, eps)))
    return cast(elementwise("mul", scaled, widened(weight)), x.dtype)


def _reference(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def _inputs(draw: Any, rows: int, width: int) -> list[Tensor]:
    return [draw(rows, width), draw(width)]


_RMSNORM = RowOp(_rmsnorm, rows=1)


@library_op(Benchmark(_reference, _inputs), _RMSNORM.result, _rmsnorm)
def rmsnorm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, arch: str | None = None, out: Tensor | None = None
) -> Launches:
    """`x * rsqrt(mean(x * x) + eps) * weight` along the last axis, computed in float32."""
    return _RMSNORM.launches(x, weight, eps, arch=arch, out=out)
