"""The tiles of keys that a tile of rows visits, from the last to the first. There is always one."""

from collections.abc import Callable, Iterator

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.intrinsics.block import block_max
from tirx_cuda.kernels.flash.config import FEWEST_TILES_IN_A_SPLIT
from tirx_cuda.kernels.flash.spec import AttentionSpec, Parameters
from tirx_cuda.kernels.flash.work import Tiles, Work
from tirx_cuda.tile.language import (
    Expr,
    assign,
    ceil_div,
    divide,
    either,
    keep,
    loop,
    template,
    variable,
    when,
)

_LISTING_WARPS = 16


class Visits:
    """Those in which its position lets some query see a key. None sees a key from `end` on."""

    def __init__(self, p: Parameters, work: Work, is_whole: bool = False) -> None:
        """is_whole: those of all splits."""
        spec, self._size = p.spec, p.spec.config.block_n
        first, last = (divide(work.row + n, spec.group)[0] for n in (0, spec.config.block_m - 1))
        first, last = first + work.shift, T.min(last, work.queries - 1) + work.shift  # their own keys
        self._start = keep("start", T.max(first + 1 - p.window, 0)) if spec.has_window else 0
        self.end = T.min(last + 1, work.keys) if spec.causal else work.keys
        count = ceil_div(T.max(self.end - self._start, 0), self._size)
        if spec.is_split and not is_whole:
            before, count = _share(p, work, count)
            self._start = keep("start", self._start + before * self._size)
            self.end = T.Select(count > 0, T.min(self.end, self._start + count * self._size), 0)
        self.end, self.count = keep("end", self.end), keep("count", T.max(count, 1))
        # Every query sees the keys between these.
        self._seen_from = keep("seen_from", last + 1 - p.window) if spec.has_window else None
        self._seen_until = keep("seen_until", T.min(first + 1, self.end)) if spec.causal else self.end

    def key(self, step: Expr) -> Expr:
        """A tile's first."""
        return keep("key", self._start + (self.count - 1 - step) * self._size)

    def is_partial(self, step: Expr, key: Expr) -> Expr:
        """Whether some query may not see all of it."""
        is_late = key + self._size > self._seen_until
        return is_late if self._seen_from is None else tirx.any(is_late, key < self._seen_from)


class Listed(Visits):
    """Those that `attention_list_tiles` has kept."""

    def __init__(self, p: Parameters, work: Work) -> None:
        lists, self._p = p.lists, p
        place = T.min(work.batch, lists.shape[0] - 1), T.min(work.head, lists.shape[1] - 1)
        self._list = keep("list", lists.offset(*place, divide(work.row, p.spec.config.block_m)[0], 0))
        count, self._before = keep("listed", lists.memory()[self._list]), 0
        if p.spec.is_split:
            self._before, count = _share(p, work, count)
        self.end, self.count = keep("end", T.Select(count > 0, work.keys, 0)), keep("count", T.max(count, 1))

    def _entry(self, step: Expr) -> Expr:
        return T.if_then_else(self.end > 0, self._p.lists.memory()[self._list + 1 + self._before + step], 1)

    def key(self, step: Expr) -> Expr:
        return keep("key", self._entry(step) >> 1)

    def is_partial(self, step: Expr, key: Expr) -> Expr:
        return self._entry(step) & 1 == 1


def of_block(
    p: Parameters, tiles: Tiles, block: Expr, idle: Callable[[Work], None] = lambda _: None
) -> Iterator[tuple[Work, Visits]]:
    """Yields once, in a loop over a block's work. `idle` is for a split, not the first, that has no keys."""
    for work in tiles.of_block(block):
        visits = Listed(p, work) if p.spec.has_lists else Visits(p, work)
        if not p.spec.is_split:
            yield work, visits
            continue
        with either(tirx.any(work.split == 0, visits.end > 0)) as (busy, otherwise):
            with busy:
                yield work, visits
            with otherwise:
                idle(work)


def _share(p: Parameters, work: Work, count: Expr) -> tuple[Expr, Expr]:
    """Of so many tiles: how many come before a split's, and how many it has."""
    each = keep("each", T.max(p.by_splits.divide(count + p.splits - 1)[0], FEWEST_TILES_IN_A_SPLIT))
    before = keep("before", T.min(work.split * each, count))
    return before, T.min(each, count - before)


@template
def attention_list_tiles(spec: AttentionSpec) -> None:
    """A block tries `mask_mod` on every score of one tile of rows."""
    p, (height, width) = Parameters(spec), (spec.config.block_m, spec.config.block_n)
    batches, heads, tiles, _ = p.lists.shape
    T.device_entry()
    number, block = T.cta_id([batches * heads * tiles]), tile.Block(_LISTING_WARPS)
    (batch, head), own = divide(divide(number, tiles)[0], heads), divide(number, tiles)[1]
    work = Work(batch, head, 0, 0, keep("row", own * height), 0, p.queries, 0, p.keys, p.shift)
    visits, count = Visits(p, work, is_whole=True), variable("kept", 0)
    with loop(0, visits.count) as step:
        key, shows, hides = visits.key(step), variable("shows", 0), variable("hides", 0)
        with loop(block.thread, height * width, block.threads) as element:
            row, column = divide(element, width)
            place = work.place(p, work.row + row)
            with when(tirx.all(place[2] < p.queries, key + column < visits.end)):
                verdict = keep("verdict", p.mask_mod(T.float32(0), *place, key + column))
                assign(shows, shows | T.Cast("int32", tirx.Not(verdict < 0)))
                assign(hides, hides | T.Cast("int32", tirx.Not(verdict == 0)))
        is_shown, is_hidden = (keep("any", block_max(flag)) > 0 for flag in (shows, hides))
        with when(tirx.all(is_shown, block.thread == 0)):
            assign(count, count + 1)
            is_partial = tirx.any(is_hidden, visits.is_partial(step, key))
            assign(p.lists[batch, head, own, count], 2 * key + T.Cast("int32", is_partial))
    with when(block.thread == 0):
        assign(p.lists[batch, head, own, 0], count)
