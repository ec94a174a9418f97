"""One specialisation of a GEMM, and the parameters that both templates take. Sizes are run-time values."""

from dataclasses import dataclass

from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.codegen.epilogue import Epilogue, Finisher
from tirx_cuda.dtypes import BY_TVM_NAME
from tirx_cuda.kernels.matmul.config import GemmConfig
from tirx_cuda.tile.language import Expr, integers
from tirx_cuda.tile.tensors import PANEL, GlobalTensor
from tirx_cuda.tile.transfers import PANEL_COLUMNS, Corner, panels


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
    out_dtype: str | None  # None if the epilogue makes every store itself
    out_vector: int  # elements that `out` can take in one aligned store: 1, 2, or 8 for TMA
    epilogue: Epilogue | None = None
    promotes: bool = False  # add each tile of K on in float32: fp8 tensor cores keep only 14 bits of a sum

    @property
    def sum_dtype(self) -> str:
        return "int32" if self.a.kind == "s8" else "float32"

    @property
    def block_k(self) -> int:
        return PANEL // BY_TVM_NAME[self.a.dtype].itemsize


class Operand:
    """A, or B transposed: its parameters, and the shape of its tiles as they are stored."""

    def __init__(self, name: str, side: Side, block: int, block_k: int, extent: Expr, k: Expr) -> None:
        self.k_major, (batches,) = side.k_major, integers(f"{name}_batches")  # 1 if every product shares it
        self.tensor = GlobalTensor.parameter(name, side.dtype, (batches, *self.stored(extent, k)))
        self.box = self.stored(block, block_k)

    def corner(self, batch: Expr, outer: Expr, k: Expr) -> Corner:
        return T.min(batch, self.tensor.shape[0] - 1), *self.stored(outer, k)

    def stored(self, outer: Expr, k: Expr) -> tuple[Expr, Expr]:
        """Something of M or N and something of K, as rows and columns."""
        return (outer, k) if self.k_major else (k, outer)


class Results:
    """Declares `out` and then the epilogue. With no `dtype` there is no `out`: the epilogue stores it all."""

    def __init__(self, dtype: str | None, vector: int, epilogue: Epilogue | None, *shape: Expr) -> None:
        self.shape, self.out = shape, GlobalTensor.parameter("out", dtype, shape, vector) if dtype else None
        self.finisher = Finisher(epilogue, *shape[1:]) if epilogue else None

    def store(self, corner: Corner, sums: tile.Tile) -> None:
        if self.out:
            tile.store(self.out, corner, sums, epilogue=self.finisher.panel if self.finisher else None)
        elif self.finisher:
            for panel in panels(sums.read(), corner, self.shape, PANEL_COLUMNS):
                self.finisher.panel(*panel)


class Parameters:
    def __init__(self, spec: GemmSpec) -> None:
        config = spec.config
        self.batches, self.m, self.n, self.k = shape = integers("batches", "m", "n", "k")
        self.a = Operand("a", spec.a, config.block_m, spec.block_k, self.m, self.k)
        self.b = Operand("b", spec.b, config.block_n, spec.block_k, self.n, self.k)
        self.results = Results(spec.out_dtype, spec.out_vector, spec.epilogue, *shape[:3])
        # A cluster's blocks lie along M.
        self.schedule = tile.Schedule(shape[:3], (config.block_m * config.cluster, config.block_n))

    def factors(self, a: tile.SharedTile, b: tile.SharedTile) -> tuple[tile.SharedTile, tile.SharedTile]:
        """As M x K and K x N, from their tiles as they are stored."""
        return a if self.a.k_major else a.T, b.T if self.b.k_major else b
