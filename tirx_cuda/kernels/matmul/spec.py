"""One specialisation of a GEMM, and the parameters that both kernels take. Sizes are run-time values."""

from dataclasses import dataclass
from typing import Any

from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.codegen.epilogue import Epilogue, Finisher
from tirx_cuda.codegen.prologue import Prologue
from tirx_cuda.dtypes import BY_TVM_NAME
from tirx_cuda.kernels.matmul.config import GemmConfig
from tirx_cuda.tile.language import Expr, integers
from tirx_cuda.tile.panels import Corner, panels, summed_panels, transposed
from tirx_cuda.tile.tensors import PANEL, GlobalTensor
from tirx_cuda.tile.transfers import store_directly


@dataclass(frozen=True)
class Scales:
    """One for each block of an operand."""

    dtype: str
    extent: int  # of a block along M or N
    depth: int  # along K


@dataclass(frozen=True)
class Side:
    dtype: str
    kind: str  # see `Problem.kind`
    k_major: bool  # stored as (batch, M or N, K); otherwise as (batch, K, M or N)
    prologue: Prologue | None = None  # if it is computed
    scales: Scales | None = None


@dataclass(frozen=True)
class GemmSpec:
    config: GemmConfig
    a: Side
    b: Side
    out_dtype: str | None  # None if the epilogue makes every store itself
    out_vector: int  # elements that `out` can take in one aligned store: 1, 2, or 8 for TMA
    epilogue: Epilogue | None = None
    promotes: bool = False  # see `Problem.promotes`
    is_paired: bool = False
    stores_late: bool = False  # see `Problem.stores_late`
    most_groups: int = 0
    zeroes_rest: bool = False  # the rows after the last group

    @property
    def sum_dtype(self) -> str:
        return "int32" if self.a.kind == "s8" else "float32"

    @property
    def block_k(self) -> int:
        return PANEL // BY_TVM_NAME[self.a.dtype].itemsize


class Operand:
    """A, or B transposed: its parameters, and the shape of its tiles as they are stored."""

    def __init__(self, name: str, side: Side, block: int, block_k: int, extent: Expr, k: Expr) -> None:
        self.side, (batches,) = side, integers(f"{name}_batches")  # 1 if every product shares it
        self.block, self.extent, self.box = block, extent, self.stored(block, block_k)
        shape = batches, *self.stored(extent, k)
        self.tensor: Any = (
            side.prologue.declare(name, shape)
            if side.prologue
            else GlobalTensor.parameter(name, side.dtype, shape)
        )
        if side.scales:
            sizes = integers(f"{name}_scale_rows", f"{name}_scale_columns")
            self.scales = GlobalTensor.parameter(f"{name}_scales", side.scales.dtype, sizes, any_strides=True)

    def corner(self, batch: Expr, outer: Expr, k: Expr) -> Corner:
        return T.min(batch, self.tensor.shape[0] - 1), *self.stored(outer, k)

    def stored(self, outer: Expr, k: Expr) -> tuple[Expr, Expr]:
        """Something of M or N and something of K, as rows and columns."""
        return (outer, k) if self.side.k_major else (k, outer)


class Results:
    """Declares `out` and then the epilogue. With no `dtype` there is no `out`: the epilogue stores it all."""

    def __init__(self, dtype: str | None, vector: int, epilogue: Epilogue | None, *shape: Expr) -> None:
        self.shape, self.out = shape, GlobalTensor.parameter("out", dtype, shape, vector) if dtype else None
        self.finisher = Finisher(epilogue, *shape[1:]) if epilogue else None

    def store(self, corner: Corner, sums: tile.Tile, config: GemmConfig, scratch: Expr = None) -> None:
        """The sums and their corner are as tensor cores have them. `scratch` is for adding up splits."""
        swap, splits = config.swap, config.cluster_splits
        finish = self.finisher.panel if self.finisher else None
        if self.out and not swap and splits == 1:
            tile.store(self.out, corner, sums, epilogue=finish)
            return
        shape = self.shape[-2:][:: -1 if swap else 1]
        if splits > 1:
            parts = summed_panels(sums.read(), corner, shape, config.panel, splits, scratch)
        else:
            parts = panels(sums.read(), corner, shape, config.panel)
        for part, at in parts:
            part, at = (transposed(part), (at[0], at[2], at[1])) if swap else (part, at)
            part = finish(part, at) if finish else part
            if self.out:
                store_directly(self.out, at, part)


class Parameters:
    """`left` and `right` are the operands as tensor cores take them."""

    def __init__(self, spec: GemmSpec) -> None:
        config, order = spec.config, -1 if spec.config.swap else 1
        self.batches, self.m, self.n, self.k = shape = integers("batches", "m", "n", "k")
        blocks = (config.block_m, config.block_n >> spec.is_paired)[::order]
        self.a = Operand("a", spec.a, blocks[0], spec.block_k, self.m, self.k)
        self.b = Operand("b", spec.b, blocks[1], spec.block_k, self.n, self.k)
        self.left, self.right = (self.a, self.b)[::order]
        self.results = Results(spec.out_dtype, spec.out_vector, spec.epilogue, *shape[:3])
        # A cluster's tile of the result.
        self.tile = (config.block_m * config.cluster, config.block_n * config.cluster_n)[::order]

    def factors(self, a: tile.SharedTile, b: tile.SharedTile) -> tuple[tile.SharedTile, tile.SharedTile]:
        """As rows x K and K x columns, from the tiles of `left` and `right` as they are stored."""
        return a if self.left.side.k_major else a.T, b.T if self.right.side.k_major else b
