"""`softmax` and `silu_mul`."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tirx_cuda.graph.build import cast, const, elementwise
from tirx_cuda.graph.node import Node
from tirx_cuda.kernels.launches import Launches
from tirx_cuda.kernels.op import Benchmark, library_op
from tirx_cuda.kernels.row_ops import RowOp, along_rows, widened


def _softmax(x: Node) -> Node:
    wide = widened(x)
    powers = elementwise("exp", elementwise("sub", wide, along_rows("max", wide)))
    scale = elementwise("div", const(1, "float32"), along_rows("sum", powers))
    return cast(elementwise("mul", powers, scale), x.dtype)


def _torch_softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def _one_input(draw: Any, rows: int, width: int) -> list[Tensor]:
    return [draw(rows, width)]


_SOFTMAX = RowOp(_softmax)


@library_op(Benchmark(_torch_softmax, _one_input), _SOFTMAX.result, _softmax)
def softmax(x: Tensor, *, arch: str | None = None, out: Tensor | None = None) -> Launches:
    """Softmax along the last axis, computed in float32."""
    return _SOFTMAX.launches(x, arch=arch, out=out)


def _silu_mul(gate: Node, up: Node) -> Node:
    wide = widened(gate)
    return cast(
        elementwise("mul", elementwise("mul", wide, elementwise("sigmoid", wide)), widened(up)), gate.dtype
    )


def _torch_silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def _two_inputs(draw: Any, rows: int, width: int) -> list[Tensor]:
    return [draw(rows, width), draw(rows, width)]


_SILU_MUL = RowOp(_silu_mul, tensors=2, reduces=False)


@library_op(Benchmark(_torch_silu_mul, _two_inputs), _SILU_MUL.result, _silu_mul)
def silu_mul(gate: Tensor, up: Tensor, *, arch: str | None = None, out: Tensor | None = None) -> Launches:
    """`silu(gate) * up`, computed in float32. The two may be halves of one tensor."""
    return _SILU_MUL.launches(gate, up, arch=arch, out=out)
