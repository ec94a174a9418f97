"""References for reductions and scans."""

from functools import partial
from typing import Any

import numpy as np

import tirx_cuda as tc
from tirx_cuda.checking.values import Array
from tirx_cuda.intrinsics import block, warp

_OPERATIONS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}
_INTEGERS = [tc.i32, tc.u32, tc.i64, tc.u64]
_DEPTH = 10  # additions on the longest path of a sum's tree: five in a warp, and five across warps
_ROUNDOFF = {tc.f32: 2.0**-24, tc.f64: 2.0**-53 * 8}  # NumPy's own float64 sums round too
_SOME_GROUPS = [32, 8, 1]


def _reduce(op: str, x: Array, lanes: int | None = None) -> Any:
    groups = x.reshape(-1, lanes or x.shape[1])
    return np.repeat(_OPERATIONS[op].reduce(groups, 1, x.dtype), groups.shape[1]).reshape(x.shape)


def _identity(op: str, dtype: np.dtype[Any]) -> Any:
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return {"sum": 0, "max": low, "min": high}[op]


def _warp_scan(x: Array, op: str, lanes: int, exclusive: bool) -> Any:
    running = _OPERATIONS[op].accumulate(x.reshape(-1, lanes), 1, x.dtype)
    if exclusive:
        running = np.roll(running, 1, 1)
        running[:, 0] = _identity(op, x.dtype)
    return running.reshape(x.shape)


def _block_scan(x: Array, op: str, exclusive: bool) -> Any:
    return _warp_scan(x, op, x.shape[1], exclusive)


def _summable(x: Array) -> Any:
    """Where a partial sum overflows, the order of addition would decide the result."""
    return np.where(np.isinf(x), x, np.clip(x, -1e30, 1e30))


def _attach_sums(intrinsic: tc.Intrinsic, function: Any, **cases: Any) -> None:
    """Integers add exactly. A float sum's error is bounded by the same sum over magnitudes."""
    intrinsic.reference(function, cases={"Number": _INTEGERS, **cases})
    for scalar, roundoff in _ROUNDOFF.items():
        intrinsic.reference(
            function,
            cases={"Number": [scalar], **cases},
            domain={"x": _summable},
            atol=lambda x, *rest, bound=_DEPTH * roundoff: bound * function(np.abs(x), *rest),
        )


_attach_sums(warp.warp_sum, partial(_reduce, "sum"))
_attach_sums(block.block_sum, partial(_reduce, "sum"))
_attach_sums(warp.warp_scan, _warp_scan, op=["sum"], lanes=_SOME_GROUPS)
_attach_sums(block.block_scan, _block_scan, op=["sum"])
warp.warp_max.reference(partial(_reduce, "max"), cases={"lanes": _SOME_GROUPS})
warp.warp_min.reference(partial(_reduce, "min"), cases={"lanes": _SOME_GROUPS})
warp.warp_scan.reference(_warp_scan, cases={"op": ["max", "min"], "lanes": _SOME_GROUPS})
block.block_max.reference(partial(_reduce, "max"))
block.block_min.reference(partial(_reduce, "min"))
block.block_scan.reference(_block_scan, cases={"op": ["max", "min"]})
