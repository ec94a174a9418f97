"""One specialisation of attention, and its parameters. Sizes other than a head's are run-time values."""

from dataclasses import dataclass
from typing import Any, Literal

from tvm.tirx.script import builder as T

from tirx_cuda.codegen.scalars import ScalarFunction
from tirx_cuda.kernels.flash.config import MOST_WIDTH, AttentionConfig, padded
from tirx_cuda.plan.loop import Loop
from tirx_cuda.tile.language import Expr, flat_parameter, integers
from tirx_cuda.tile.schedule import Divisor
from tirx_cuda.tile.tensors import GlobalTensor


@dataclass(frozen=True)
class AttentionSpec:
    config: AttentionConfig
    dtype: str
    cache_dtype: str  # of keys and values
    depths: tuple[int, ...]  # a query or a key is these parts side by side, each from a tensor of its own
    width: int  # of a value
    group: int  # query heads for each key head
    keys: Literal["dense", "ragged", "paged"]
    has_ragged_queries: bool = False
    has_last_page_lengths: bool = False
    causal: bool = False
    has_window: bool = False
    has_softcap: bool = False
    sinks: str | None = None  # their dtype
    mask: str | None = None
    score_mod: Loop | None = None  # see `lower_scores`
    mask_mod: Loop | None = None  # the same. It gives 0 for a key that is visible, and otherwise the score.
    has_lse: bool = False
    is_split: bool = False  # `out` and `lse` are then float32, with 1 and 2 batches for each split

    @property
    def depth(self) -> int:
        return sum(map(padded, self.depths))

    @property
    def parts(self) -> int:
        """Of the values, each of which is another block's."""
        return -(-self.width // MOST_WIDTH)

    @property
    def own_width(self) -> int:
        return min(-(-self.width // 16) * 16, MOST_WIDTH)

    @property
    def has_lists(self) -> bool:
        """Whether an earlier kernel has listed the tiles that `mask_mod` leaves."""
        return bool(self.mask_mod) and self.keys == "dense"


class Parameters:
    """Tensors are [batch, heads, length, columns]. A ragged one's batch is 1, and a cache's is its pages."""

    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec
        self.batch, self.key_heads, self.queries, self.keys, self.pages = integers(
            "batch", "key_heads", "queries", "keys", "pages"
        )
        is_late, self.window, self.splits, self.section = integers(
            "bottom_right", "window", "splits", "section"
        )
        self.shift = is_late * (self.keys - self.queries)  # for dense keys; see `Work`
        (self.blocks,) = integers("blocks")
        self.scale, self.softcap, self.v_scale, self.lse_scale, self.if_unseen = (
            T.arg(x, T.float32()) for x in ("scale", "softcap", "v_scale", "lse_scale", "if_unseen")
        )
        self.heads = self.key_heads * spec.group
        rows = 1 if spec.has_ragged_queries else self.batch, self.heads, self.queries
        cache = T.max(self.pages, 1), self.key_heads, T.max(self.keys, 1)  # a tensor map cannot be empty
        self.q = [GlobalTensor.parameter(f"q{n}", spec.dtype, (*rows, x)) for n, x in enumerate(spec.depths)]
        self.k = [
            GlobalTensor.parameter(f"k{n}", spec.cache_dtype, (*cache, x)) for n, x in enumerate(spec.depths)
        ]
        self.v = GlobalTensor.parameter("v", spec.cache_dtype, (*cache, spec.width))
        self.out = GlobalTensor.parameter(
            "out", "float32" if spec.is_split else spec.dtype, (*rows, spec.width)
        )
        self.lse = _optional("lse", spec.has_lse and "float32", rows)
        self.sinks = _optional("sinks", spec.sinks, (self.heads,))
        self.mask = _optional("mask", spec.mask, (*rows, self.keys))
        self.qo_indptr = _indices("qo_indptr", spec.has_ragged_queries)
        self.kv_indptr = _indices("kv_indptr", spec.keys != "dense")
        self.kv_indices = _indices("kv_indices", spec.keys == "paged")
        self.last_page_lengths = _indices("kv_last_page_len", spec.has_last_page_lengths)
        self.listed_pages = integers("listed_pages")[0] if spec.keys == "paged" else 0
        self.score_mod: Any = spec.score_mod and ScalarFunction(spec.score_mod, "score")
        self.mask_mod: Any = spec.mask_mod and ScalarFunction(spec.mask_mod, "mask")
        # For each tile of rows: its count of visits, and then each one's first key and whether it is partial.
        self.lists = _optional(
            "lists",
            spec.has_lists and "int32",
            integers("list_batch", "list_heads", "tiles", "most") if spec.has_lists else (),
        )
        self.by_splits = Divisor(self.splits if spec.is_split else 1)
        self.by_page_size = Divisor(self.keys if spec.keys == "paged" else 1)


def _optional(name: str, dtype: Any, shape: Any) -> Any:
    return GlobalTensor.parameter(name, dtype, shape, any_strides=True) if dtype else None


def _indices(name: str, exists: bool) -> Expr:
    return flat_parameter(name, "int32") if exists else None
