"""One specialisation of attention, and the parameters that both templates take."""

from dataclasses import dataclass

from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.kernels.flash.config import AttentionConfig
from tirx_cuda.tile.language import Expr, ceil_div, divide, integers, keep
from tirx_cuda.tile.tensors import GlobalTensor


@dataclass(frozen=True)
class AttentionSpec:
    config: AttentionConfig
    dtype: str
    head_dim: int
    causal: bool
    is_split: bool = False  # `out` is then float32, with one result for each split


@dataclass(frozen=True)
class Work:
    """One block's queries."""

    batch: Expr
    head: Expr
    key_head: Expr
    first_query: Expr
    key_end: Expr  # no query of the block sees this key or a later one


class Parameters:
    def __init__(self, spec: AttentionSpec) -> None:
        self.spec, config = spec, spec.config
        self.batches, self.heads, self.key_heads, self.queries, self.keys = integers(
            "batches", "heads", "key_heads", "queries", "keys"
        )
        self.scale = T.arg("scale", T.float32())  # includes log2(e)
        self.q = GlobalTensor.parameter(
            "q", spec.dtype, (self.batches, self.heads, self.queries, spec.head_dim)
        )
        cache = self.batches, self.key_heads, self.keys, spec.head_dim
        self.k, self.v = (GlobalTensor.parameter(name, spec.dtype, cache) for name in "kv")
        self.out = GlobalTensor.parameter("out", "float32" if spec.is_split else spec.dtype, self.q.shape)
        self._down = ceil_div(self.queries, config.block_m)
        self.tiles = self.batches * self.heads * self._down

    def locate(self, number: Expr) -> Work:
        """A head's blocks run together, to share its keys in L2, and the longest go first."""
        block_m = self.spec.config.block_m
        sequence, down = divide(number, self._down)
        batch, head = (keep("head", part) for part in divide(sequence, self.heads))
        key_head = keep("key_head", divide(head, divide(self.heads, self.key_heads)[0])[0])
        first = keep("first_query", (self._down - 1 - down) * block_m)
        end = T.min(self.keys, T.min(first + block_m, self.queries)) if self.spec.causal else self.keys
        return Work(batch, head, key_head, first, keep("key_end", end))

    def visible_keys(self, query: Expr) -> Expr:
        """A query, or each of a tile of them, sees this many from the first on."""
        least = tile.minimum if isinstance(query, tile.Tile) else T.min
        return least(self.keys, query + 1) if self.spec.causal else self.keys
