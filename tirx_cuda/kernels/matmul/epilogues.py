"""What stands between a product's sums and their store: its scales, or a plan's loop."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tirx_cuda.arch import CHUNK
from tirx_cuda.codegen.epilogue import Epilogue
from tirx_cuda.dtypes import name_of
from tirx_cuda.kernels import checks
from tirx_cuda.plan.index import Index, located
from tirx_cuda.plan.loop import COLUMN, ROW, Access, Buffer, Loop, Step, Store
from tirx_cuda.plan.lowering import LARGE
from tirx_cuda.tile.transfers import PANEL_COLUMNS

_STORED_DTYPES = ("float16", "bfloat16", "float32", "int32")  # halves first: TMA can take those


class Fused(NamedTuple):
    epilogue: Epilogue
    args: Sequence[Any]  # the loop's, without the buffer that the GEMM stores to

    @property
    def has_partials(self) -> bool:
        return any(store.partial for store in self.epilogue.loop.stores)


def plain_store(loop: Loop, n: int) -> Store | None:
    """A store of a whole matrix in order, if the GEMM can make one."""
    in_order = Index.variable(ROW) * n + Index.variable(COLUMN) * (n > 1)
    plain = {loop.buffers[s.access.buffer].dtype: s for s in loop.stores if s.access.element == in_order}
    return next((plain[dtype] for dtype in _STORED_DTYPES if dtype in plain), None)


def of_loop(loop: Loop, last: Store | None, n: int, args: Sequence[Any]) -> Fused | None:
    if last and loop.only_stores_accum:
        return None
    others = [arg for place, arg in enumerate(args) if not last or place != last.access.buffer]
    return Fused(Epilogue(loop, last, math.gcd(n, PANEL_COLUMNS)), others)


def of_scales(scales: Sequence[Any], sum_dtype: str, out: torch.Tensor, m: int) -> Fused | None:
    """Each is a float, or a tensor of the shape of `out`. Even with none, int32 sums may need converting."""
    if not scales and out.is_floating_point() == (sum_dtype == "float32"):
        return None
    (batch, _, n), steps = out.shape, [Step("accum", sum_dtype)]
    steps += [Step("cast", "float32", (0,))] * (sum_dtype != "float32")
    tensors, numbers = list[torch.Tensor](), list[float]()
    for scale in scales:
        if isinstance(scale, float):
            steps.append(Step("scalar", "float32", attr=len(numbers)))
            numbers.append(scale)
        else:
            rows = slice(int(batch == 1), 2)
            row = located(Index.variable(ROW), scale.shape[rows], scale.stride()[rows])
            access = Access(len(tensors), row + Index.variable(COLUMN) * scale.stride(2))
            steps.append(Step("load", name_of(scale.dtype), attr=access))
            tensors.append(scale)
        steps.append(Step("mul", "float32", (len(steps) - 2, len(steps) - 1)))
    buffers = [Buffer(name_of(x.dtype), x.data_ptr() % CHUNK == 0, False) for x in tensors]
    store = Store(Access(len(buffers), Index()), len(steps) - 1)  # the GEMM knows where
    is_large = 2 * max(batch * m, *(checks.span(x) // x.itemsize for x in tensors), 0) >= LARGE  # M may grow
    buffers.append(Buffer(name_of(out.dtype), False, True))
    loop = Loop(
        tuple(buffers), ("float32",) * len(numbers), 0, tuple(steps), (store,), COLUMN, None, is_large
    )
    return Fused(Epilogue(loop, store, math.gcd(n, PANEL_COLUMNS)), [*tensors, *numbers, batch * m, n])
