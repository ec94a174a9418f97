"""One specialisation of a GEMM, and the parameters that both templates take. Sizes are run-time values."""

from dataclasses import dataclass

from tvm.tirx.script import builder as T

from tirx_cuda.dtypes import BY_TVM_NAME
from tirx_cuda.kernels.matmul.config import GemmConfig
from tirx_cuda.kernels.matmul.results import Results
from tirx_cuda.kernels.matmul.slot import Slot
from tirx_cuda.kernels.parts.language import Expr, ceil_div, divide, integers, keep
from tirx_cuda.kernels.parts.matrices import PANEL, Matrices
from tirx_cuda.kernels.parts.shared_tile import SharedTile

_GROUP_ROWS = 2048  # of A that one sweep along N reuses from L2


@dataclass(frozen=True)
class Side:
    dtype: str
    kind: str  # see `Problem.kind`
    k_major: bool  # stored as (batch, M or N, K); otherwise as (batch, K, M or N)


@dataclass(frozen=True)
class GemmSpec:
    config: GemmConfig
    a: Side
    b: Side
    out_dtype: str | None  # None if the slot makes every store itself
    out_vector: int  # elements that `out` can take in one aligned store: 1, 2, or 8 for TMA
    slot: Slot | None = None
    promotes: bool = False  # add each tile of K on in float32: fp8 tensor cores keep only 14 bits of a sum

    @property
    def sum_dtype(self) -> str:
        return "int32" if self.a.kind == "s8" else "float32"

    @property
    def block_k(self) -> int:
        return PANEL // BY_TVM_NAME[self.a.dtype].itemsize


class Operand:
    """A or B: its parameters, and its tile in one stage of shared memory."""

    def __init__(self, name: str, side: Side, block: int, block_k: int, extent: Expr, k: Expr) -> None:
        self.matrices, self.k_major = Matrices(name, side.dtype, 3), side.k_major
        (batches,) = integers(f"{name}_batches")  # 1 if every product shares it
        self.shape = (batches, *self.stored(extent, k))
        rows, columns = self.stored(block, block_k)
        self.tile = SharedTile(rows, columns * self.matrices.itemsize // PANEL, side.k_major)

    def index(self, batch: Expr, outer: Expr, k: Expr) -> tuple[Expr, Expr, Expr]:
        return T.min(batch, self.shape[0] - 1), *self.stored(outer, k)

    def stored(self, outer: Expr, k: Expr) -> tuple[Expr, Expr]:
        """Something of M or N and something of K, as rows and columns."""
        return (outer, k) if self.k_major else (k, outer)


class Parameters:
    def __init__(self, spec: GemmSpec) -> None:
        self.config = config = spec.config
        self.batches, self.m, self.n, self.k = integers("batches", "m", "n", "k")
        self.a = Operand("a", spec.a, config.block_m, spec.block_k, self.m, self.k)
        self.b = Operand("b", spec.b, config.block_n, spec.block_k, self.n, self.k)
        self.results = Results(spec.out_dtype, spec.out_vector, spec.slot, self.m, self.n)
        self.stage_bytes = self.a.tile.size + self.b.tile.size
        self._tile_m = config.block_m * config.cluster  # a cluster's blocks lie along M
        self._down, self._across = ceil_div(self.m, self._tile_m), ceil_div(self.n, config.block_n)
        self.tiles = self.batches * self._down * self._across

    def stage(self, base: Expr) -> tuple[SharedTile, SharedTile]:
        return self.a.tile.at(base), self.b.tile.at(base + self.a.tile.size)

    def locate(self, tile: Expr) -> tuple[Expr, Expr, Expr]:
        """A tile's batch, first row and first column.

        Tiles go down a group of rows before they move across, so those that run at one time form a
        square and share their inputs in L2.
        """
        height = max(1, _GROUP_ROWS // self._tile_m)
        batch, tile = (keep("tile", part) for part in divide(tile, self._down * self._across))
        group, within = (keep("group", part) for part in divide(tile, height * self._across))
        across, down = divide(within, T.min(self._down - group * height, height))
        return (
            batch,
            keep("row", (group * height + down) * self._tile_m),
            keep("column", across * self.config.block_n),
        )
