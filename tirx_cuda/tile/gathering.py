"""Filling a shared tile of halves with rows that lie anywhere in a tensor."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda.arch import CHUNK
from tirx_cuda.intrinsics.copies import cp_async
from tirx_cuda.intrinsics.memory import load_vector
from tirx_cuda.intrinsics.minifloats import widen_fp8
from tirx_cuda.intrinsics.mma import store_shared
from tirx_cuda.tile.block import GROUP_THREADS, Block
from tirx_cuda.tile.language import Expr, assign, do, keep, pointing_to, registers, unrolled, when, wide
from tirx_cuda.tile.operands import KINDS
from tirx_cuda.tile.shared import SharedTile
from tirx_cuda.tile.tensors import PANEL, GlobalTensor

UNIT = CHUNK // 2  # elements in a chunk. A row starts at a multiple of it, under 2**32 times it.

_IN_ROW = PANEL // CHUNK  # threads
_AT_ONCE = GROUP_THREADS // _IN_ROW  # rows
_NOWHERE = 2**32 - 1
_MOST_LOADS = 16


class Gather:
    """By one warpgroup. Each thread locates one row in 128, and tells the seven that share it.

    locate: from a row's number to its first three coordinates, and whether it exists. If not, it is zeros.
    """

    def __init__(self, rows: int, locate: Callable[[Expr], tuple[Expr, ...]]) -> None:
        block, self._rows = Block.current(), rows
        self._row, self._chunk = block.thread // _IN_ROW, block.lane % _IN_ROW
        own = [first + self._chunk * _AT_ONCE + self._row for first in range(0, rows, GROUP_THREADS)]
        self.places = [locate(T.min(row, rows - 1) if rows % GROUP_THREADS else row) for row in own]

    def copy(self, tensor: GlobalTensor, into: SharedTile, column: Expr = 0) -> None:
        """By `cp.async`; or if the tensor is fp8, by loads that are widened and stored."""
        memory, count = tensor.memory(), _MOST_LOADS // max(into.panels, 2)
        for number, (*place, exists) in enumerate(self.places):
            start = T.Cast("uint32", tensor.offset(*place, column) >> T.int64(UNIT.bit_length() - 1))
            own = keep("start", T.Select(exists, start, T.uint32(_NOWHERE)))
            passes = min(self._rows - number * GROUP_THREADS, GROUP_THREADS) // _AT_ONCE
            for first in range(0, passes, count):
                some, row = min(count, passes - first), number * GROUP_THREADS + first * _AT_ONCE
                words = registers("codes", (some, into.panels, 2), "uint32")
                with unrolled(some) as step:
                    given = T.uint32(_NOWHERE), own, first + step, _IN_ROW
                    theirs = keep("theirs", T.call_extern("uint32", "__shfl_sync", *given))
                    for panel in range(into.panels):
                        across = panel * _IN_ROW + self._chunk
                        source = T.address_of(memory[(wide(theirs) + wide(across)) * UNIT])
                        is_zero = tirx.EQ(theirs, T.uint32(_NOWHERE))
                        if (panel + 1) * _IN_ROW * UNIT > tensor.shape[-1]:
                            is_zero = tirx.any(is_zero, across * UNIT >= tensor.shape[-1])
                        if tensor.dtype == into.dtype:
                            do(cp_async(self._address(into, row + step * _AT_ONCE, panel), source, is_zero))
                        else:
                            _load([words[step, panel, n] for n in range(2)], source, is_zero)
                if tensor.dtype != into.dtype:
                    with self._chunks(into, row, some) as (step, panel, address):
                        kinds = KINDS[tensor.dtype], KINDS[into.dtype]
                        pairs = [widen_fp8(words[step, panel, n], *kinds) for n in range(2)]
                        do(store_shared(address, [pair[n] for pair in pairs for n in range(2)]))

    def fill(self, into: SharedTile, word: int) -> None:
        """This warp's rows."""
        with self._chunks(into, 0, self._rows // _AT_ONCE) as (_, _, address):
            do(store_shared(address, [T.uint32(word)] * 4))

    @contextmanager
    def _chunks(self, into: SharedTile, row: int, passes: int) -> Iterator[tuple[Expr, Expr, Expr]]:
        with unrolled(passes) as step, unrolled(into.panels) as panel:
            yield step, panel, self._address(into, row + step * _AT_ONCE, panel)

    def _address(self, into: SharedTile, row: Expr, panel: Expr) -> Expr:
        return into.address(self._row, self._chunk * CHUNK, row, panel * PANEL)


def _load(words: list[Expr], source: Expr, is_zero: Expr) -> None:
    for word in words:
        assign(word, T.uint32(0))
    with when(tirx.Not(is_zero)):
        do(load_vector(words, pointing_to("uint32", source), readonly=True))
