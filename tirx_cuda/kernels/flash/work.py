"""The tiles of rows that a block takes. Whatever an index tensor holds, each lies inside its tensors."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.kernels.flash.spec import Parameters
from tirx_cuda.tile.language import Expr, assign, ceil_div, divide, keep, loop, variable, when
from tirx_cuda.tile.schedule import Divisor


class Work(NamedTuple):
    """Row `r` of a sequence is head `r % group` of query `r // group`, among those of one key head."""

    batch: Expr
    head: Expr  # of keys
    part: Expr
    split: Expr
    row: Expr  # the first
    first_query: Expr  # of the sequence, in a ragged tensor
    queries: Expr
    first_key: Expr  # likewise; or the place of its first page in `kv_indices`
    keys: Expr
    shift: Expr  # the key that is query 0's own

    def place(self, p: Parameters, row: Expr) -> tuple[Expr, Expr, Expr]:
        """A row's batch, head and query in their tensors."""
        query, head = divide(row, p.spec.group)
        return (
            0 if p.spec.has_ragged_queries else self.batch,
            self.head * p.spec.group + head,
            self.first_query + query,
        )


class Tiles:
    """Made on the host. The longest go first, across a section of heads whose keys fit in L2 together."""

    def __init__(self, p: Parameters) -> None:
        spec, self._p = p.spec, p
        lanes = p.batch * p.key_heads * spec.parts * p.by_splits.value
        self._slots = T.Bind(ceil_div(p.queries * spec.group, spec.config.block_m))
        if spec.has_ragged_queries:
            self._all_slots = T.Bind(divide(p.queries * spec.group, spec.config.block_m)[0] + p.batch + 2)
            self._slots = T.Bind(ceil_div(self._all_slots, p.batch))
            self._short = T.Bind(self._slots * p.batch - self._all_slots)  # the first hands, by one
        self._schedule = tile.Schedule((lanes, self._slots), (1, 1), height=p.section)
        self._count, self._by_heads = T.Bind(self._schedule.count), Divisor(p.key_heads)
        self.blocks = T.Bind(T.min(self._count, p.blocks))
        self._rounds = T.Bind(ceil_div(self._count, self.blocks))

    def of_block(self, block: Expr) -> Iterator[Work]:
        """Yields once, in a loop. Rounds go in turn backwards and, last, forwards, to even out lengths."""
        own = variable("own", T.Select(self._rounds % 2 == 1, block, self.blocks - 1 - block))
        with loop(0, self._count, self.blocks) as first:
            number = keep("number", first + own)
            assign(own, self.blocks - 1 - own)
            with when(number < self._count):
                work = self.locate(number)
                with (
                    when(work.row < work.queries * self._p.spec.group)
                    if self._p.spec.has_ragged_queries
                    else nullcontext()
                ):
                    yield work

    def locate(self, number: Expr) -> Work:
        p, spec = self._p, self._p.spec
        lane, slot = self._schedule.corner(number)
        lane, split = p.by_splits.divide(lane)
        lane, part = divide(lane, spec.parts)
        (batch, head), slot = self._by_heads.divide(lane), self._slots - 1 - slot
        first_query, queries = 0, p.queries
        if spec.has_ragged_queries:
            exists, slot = self._dealt(batch, slot)
            batch = self._sequence_of(slot, guess=batch)
            first_query = keep("first_query", self._first_query(batch))
            queries = T.max(self._first_query(batch + 1) - first_query, 0)
            tiles = ceil_div(queries * spec.group, spec.config.block_m)
            slot = keep("tile", slot - self._first_slot(batch + 1) + tiles)  # so the spare slot is taken last
            queries = keep("queries", T.Select(tirx.all(exists, slot >= 0), queries, 0))
        first_key, keys = self._keys_of(batch)
        shift = p.shift if spec.keys == "dense" else keys - queries
        row = keep("row", T.max(slot, 0) * spec.config.block_m)
        return Work(batch, head, part, split, row, first_query, queries, first_key, keys, shift)

    def _first_query(self, sequence: Expr) -> Expr:
        """Tokens before the first sequence and after the last are sequences -1 and `batch`, with no keys."""
        p = self._p
        given = _clamped(p.qo_indptr[_clamped(sequence, 0, p.batch)], 0, p.queries)
        return T.Select(sequence < 0, 0, T.Select(sequence > p.batch, p.queries, given))

    def _first_slot(self, sequence: Expr) -> Expr:
        """Each sequence has a slot for each of its tiles, and at most one to spare. So no sums are needed."""
        spec = self._p.spec
        return divide(self._first_query(sequence) * spec.group, spec.config.block_m)[0] + sequence + 1

    def _dealt(self, hand: Expr, place: Expr) -> tuple[Expr, Expr]:
        """Slots are dealt into `batch` hands, which are the sequences if those are equally long."""
        slot = keep("slot", hand * self._slots - T.min(hand, self._short) + place + 1)
        return tirx.any(hand >= self._short, place < self._slots - 1), T.Select(
            slot < self._all_slots, slot, 0
        )

    def _sequence_of(self, slot: Expr, guess: Expr) -> Expr:
        low = variable("low", T.Select(self._first_slot(guess) <= slot, guess, -1))
        high = variable("high", T.Select(self._first_slot(guess + 1) > slot, guess, self._p.batch))
        with T.While(low < high):
            middle = keep("middle", low + divide(high - low + 1, 2)[0])
            is_before = keep("is_before", self._first_slot(middle) <= slot)
            assign(low, T.Select(is_before, middle, low))
            assign(high, T.Select(is_before, high, middle - 1))
        return low

    def _keys_of(self, sequence: Expr) -> tuple[Expr, Expr]:
        p = self._p
        if p.spec.keys == "dense":
            return 0, p.keys
        most, own = p.listed_pages if p.spec.keys == "paged" else p.keys, _clamped(sequence, 0, p.batch - 1)
        first = keep("first_key", _clamped(p.kv_indptr[own], 0, most))
        count = T.Select(tirx.EQ(own, sequence), _clamped(p.kv_indptr[own + 1], first, most) - first, 0)
        if p.spec.keys == "paged":
            last = _clamped(p.last_page_lengths[own], 0, p.keys) if p.spec.has_last_page_lengths else p.keys
            count = T.Select(count > 0, (count - 1) * p.keys + last, 0)
        return first, keep("keys", count)


def _clamped(value: Expr, low: Expr, high: Expr) -> Expr:
    return T.min(T.max(value, low), high)
