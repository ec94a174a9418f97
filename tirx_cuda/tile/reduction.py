"""A reduction of one type: its identity, its step, and its step across a warp."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.dtypes import BY_TVM_NAME
from tirx_cuda.intrinsics.arithmetic import max_nan, min_nan
from tirx_cuda.intrinsics.warp import warp_max, warp_min, warp_sum
from tirx_cuda.tile.language import Expr, constant, keep

_ACROSS_WARP = {"sum": warp_sum, "max": warp_max, "min": warp_min}


@dataclass(frozen=True)
class Reduction:
    op: str  # sum, prod, max or min
    dtype: str

    @property
    def identity(self) -> Expr:
        if self.op in ("sum", "prod"):
            return constant(int(self.op == "prod"), self.dtype)
        kind = BY_TVM_NAME[self.dtype].kind
        if kind in ("float", "bool"):
            lowest, highest = (-math.inf, math.inf) if kind == "float" else (False, True)
        else:
            lowest, highest = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        return constant(lowest if self.op == "max" else highest, self.dtype)

    def combine(self, a: Expr, b: Expr) -> Expr:
        if self.op in ("sum", "prod"):
            return a + b if self.op == "sum" else a * b
        if "float" in self.dtype:
            return (max_nan if self.op == "max" else min_nan)(a, b)
        return (tirx.max if self.op == "max" else tirx.min)(a, b)

    def across_warp(self, value: Expr, lanes: int) -> Expr:
        if self.op in _ACROSS_WARP:
            return _ACROSS_WARP[self.op](value, lanes)
        return self.with_lanes(value, [1 << bit for bit in range(lanes.bit_length() - 1)])

    def with_lanes(self, value: Expr, masks: Sequence[int]) -> Expr:
        """Combine it with that of the lane whose number differs by each XOR mask in turn."""
        for mask in masks:
            other = T.call_extern(self.dtype, "__shfl_xor_sync", T.uint32(0xFFFFFFFF), value, mask)
            value = keep("combined", self.combine(value, keep("other", other)))
        return value
