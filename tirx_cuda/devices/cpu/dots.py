"""Products of a few rows, as in decoding, where both operands are contiguous along k.

Reading the weights is all the work. BLAS would first copy them into panels, and halves into float32 too.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.codegen.casts import cast, scalar, word_of
from tirx_cuda.devices.cpu import jit, lanes
from tirx_cuda.devices.cpu.arithmetic import CpuArithmetic
from tirx_cuda.devices.cpu.host import REGISTERS, Host
from tirx_cuda.devices.cpu.lanes import let, run_of, spread
from tirx_cuda.devices.cpu.sums import Carry, carrying
from tirx_cuda.devices.cpu.threads import Launcher
from tirx_cuda.graph.elements import computed_in
from tirx_cuda.tile.language import Expr, assign, ceil_div, divide

_GROUP = 4  # columns of b, which share each load of a
_SIGNATURE = "QQQqqqqqqq"  # a, b and the result; m, k and n; the strides of a and of b, except k's


@functools.cache
def dots_for(
    dtype: str, result: str, host: Host
) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]:
    """It takes [batch, m, k] and [batch, k, n] of `dtype`, and contiguous memory for the result."""
    emit = functools.partial(_emit, dtype, result, host.lanes // REGISTERS)
    launch = Launcher(jit.compiled(f"dots {dtype} {result}", emit, host), _SIGNATURE, 1)

    def dots(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
        (batch, m, k), n = a.shape, b.shape[2]
        (a_batch, a_row, _), (b_batch, _, b_column) = a.stride(), b.stride()
        arguments = (a.data_ptr(), b.data_ptr(), out.data_ptr(), m, k, n, a_batch, a_row, b_batch, b_column)
        launch(arguments, batch * -(-n // _GROUP), 4 * batch * m * k * n)

    return dots


def _emit(dtype: str, result: str, size: int, arguments: Any, begin: Expr, end: Expr) -> None:
    a, b, out = (lanes.memory_at(arguments[i], word_of(x)) for i, x in enumerate((dtype, dtype, result)))
    m, k, n, a_batch, a_row, b_batch, b_column = (let(arguments[i]) for i in range(3, len(_SIGNATURE)))
    arithmetic, wide = CpuArithmetic(), computed_in(dtype)
    groups, whole = let(ceil_div(n, _GROUP)), let(divide(k, size)[0])

    def load(memory: Any, start: Expr, count: int) -> Expr:
        return let(arithmetic.from_bits(dtype, let(memory[run_of(start, count)])))

    with T.serial(begin, end) as unit, T.serial(m) as row:
        batch, group = map(let, divide(unit, groups))
        columns = [let(tirx.min(group * _GROUP + i, n - 1)) for i in range(_GROUP)]  # the last may repeat
        left = let(batch * a_batch + row * a_row)
        rights = [let(batch * b_batch + column * b_column) for column in columns]
        carries = [Carry.of(let(spread(scalar(0, wide), size))) for _ in columns]
        with carrying(whole, carries) as vector:
            x = load(a, left + vector * size, size)
            for (part, _), right in zip(carries, rights, strict=True):
                assign(part, lanes.llvm("fmuladd", x, load(b, right + vector * size, size), part))
                lanes.prefetch(b[right + vector * size + _GROUP * b_column])
        sums = [carry.total for carry in carries]
        with T.serial(whole * size, k) as rest:
            x = let(cast("float64", load(a, left + rest, 1)))
            for total, right in zip(sums, rights, strict=True):
                assign(total, total + x * cast("float64", load(b, right + rest, 1)))
        for column, total in zip(columns, sums, strict=True):
            assign(out[(batch * m + row) * n + column], arithmetic.to_bits(result, let(cast(wide, total))))
