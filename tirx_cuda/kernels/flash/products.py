"""The loop over keys. Each way hides softmax behind products, so that the tensor cores are not idle."""

from collections.abc import Callable
from contextlib import ExitStack

from tvm import tirx
from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.intrinsics import barriers
from tirx_cuda.intrinsics.tcgen05 import tcgen05_fence
from tirx_cuda.intrinsics.wgmma import pin
from tirx_cuda.kernels.flash.config import places
from tirx_cuda.kernels.flash.loading import Feed
from tirx_cuda.kernels.flash.softmax import RunningSoftmax
from tirx_cuda.kernels.flash.spec import AttentionSpec
from tirx_cuda.tile.block import MBARRIER_BYTES
from tirx_cuda.tile.language import Expr, assign, do, keep, loop, variable, when
from tirx_cuda.tile.rings import Ring
from tirx_cuda.tile.shared import SharedTile
from tirx_cuda.tile.tensor_memory import TensorTile

Change = Callable[[tile.Tile, Expr], None]  # of a step's scores


def _used(spec: AttentionSpec, shared: SharedTile) -> SharedTile:
    """Of queries or keys: without the zeros that only fill the last panel."""
    return shared.part(1, 0, spec.depth - -spec.depths[-1] % 64 // 16 * 16)


class ByConsumers:
    """Made in the consumers' role, for `mma.sync` and `wgmma`."""

    def __init__(self, spec: AttentionSpec, feed: Feed) -> None:
        self._spec, self._feed, (m, n) = spec, feed, (spec.config.block_m, spec.config.block_n)
        self._scores, self._result = tile.Accumulator((m, n)), tile.Accumulator((m, spec.own_width))
        self._turns = tile.Turns()

    def attend(self, count: Expr, change: Change, softmax: RunningSoftmax) -> tile.Tile:
        """The result, before it is normalised."""
        (self._in_order if self._spec.config.template == "mma" else self._overlapped)(count, change, softmax)
        return self._result

    def _start_scores(self, query: SharedTile) -> None:
        with self._feed.keys.next() as key:
            self._scores.start_mma(_used(self._spec, query), _used(self._spec, key).T, False)

    def _start_result(self, weights: tile.Tile, accumulate: Expr) -> None:
        with self._feed.values.next() as value:
            self._result.start_mma(weights, value.part(1, 0, self._spec.own_width), accumulate)

    def _rescale(self, softmax: RunningSoftmax) -> None:
        with when(softmax.has_shrunk()):
            self._result.assign(self._result * softmax.shrink)

    def _in_order(self, count: Expr, change: Change, softmax: RunningSoftmax) -> None:
        """Other warps fill the gaps."""
        self._result.assign(0)
        with self._feed.queries.next() as query, loop(0, count) as step:
            self._start_scores(query)
            self._scores.wait()
            change(self._scores, step)
            softmax.weigh(self._scores)
            self._rescale(softmax)
            self._start_result(self._scores.to(self._spec.dtype), True)
            self._result.wait()

    def _overlapped(self, count: Expr, change: Change, softmax: RunningSoftmax) -> None:
        """As in FlashAttention-3: warpgroups take turns, and each weighs scores during its last product."""
        scores, result = self._scores, self._result
        with self._feed.queries.next() as query:
            with self._turns.take():
                self._start_scores(query)
            scores.wait()
            change(scores, 0)
            softmax.weigh(scores)
            weights = scores.to(self._spec.dtype)
            with loop(1, count) as step:
                with self._turns.take():
                    self._start_scores(query)
                    self._start_result(weights, step > 1)
                scores.wait()
                change(scores, step)
                softmax.weigh(scores)
                # ptxas would hoist the next wait above all of that, but not above another loop.
                with scores.each() as place:
                    do(pin(scores.held[place]))
                self._feed.queries.await_again()
                result.wait()
                self._rescale(softmax)
                weights.assign(scores)
        with self._turns.take():
            self._start_result(weights, count > 1)
        result.wait()


class WithMultiplier:
    """For Blackwell, as in FlashAttention-4. Made before the roles.

    Each team has one or two places for scores in tensor memory, and weights overwrite them there. The
    multiplier stays so many steps ahead of its products with values.
    """

    def __init__(self, spec: AttentionSpec, feed: Feed) -> None:
        self._spec, self._feed, block = spec, feed, tile.Block.current()
        self._teams, height = block.teams, spec.config.block_m // block.teams
        self._lead = places(spec.config, spec.own_width)
        count = self._teams * self._lead
        self._ring = Ring(count, 1, block.warps)  # it is full of scores, and "empty" once they are weights
        self._added = block.mbarriers(1, count)  # a phase ends when a place's weights have been multiplied
        self._scores = TensorTile((height, spec.config.block_n), address=0)
        self._result = TensorTile((height, spec.own_width), address=0)
        self._places = block.tensor_memory.reserve(count * self._scores.size)
        self._results = block.tensor_memory.reserve(block.teams * self._result.size)
        self._scored, self._weighed = variable("scored", 0), variable("weighed", 0)  # steps, so far

    def _place(self, steps: Expr, team: Expr) -> tuple[Expr, Expr, Expr]:
        """After so many steps: the place's number, its parity and its address."""
        number = team * self._lead + (steps & self._lead - 1)
        return number, steps >> self._lead - 1 & 1, self._places + number * self._scores.size

    def _own_result(self, team: Expr) -> TensorTile:
        return self._result.at(self._results + team * self._result.size)

    def _weights_at(self, address: Expr) -> TensorTile:
        return TensorTile(self._scores.shape, self._spec.dtype, address)

    def multiply(self, count: Expr) -> None:
        """In the multiplier's role."""
        ahead = keep("ahead", T.min(self._lead, count))
        with self._feed.queries.next() as query:
            with loop(0, ahead):
                self._step(query, None)
            with loop(0, count - ahead) as step:
                self._step(query, step > 0)
        with loop(count - ahead, count) as step:
            self._step(None, step > 0)

    def _step(self, query: SharedTile | None, accumulate: Expr) -> None:
        """For each team: weights times values, unless `accumulate` is None; and with a query, scores."""
        spec, ring, height = self._spec, self._ring, self._scores.shape[0]
        with ExitStack() as values, ExitStack() as keys:
            value = None if accumulate is None else values.enter_context(self._feed.values.next())
            for team in range(self._teams):
                if value:
                    number, parity, address = self._place(self._weighed, team)
                    do(barriers.mbarrier_wait(ring.empty(number), parity))
                    do(tcgen05_fence("after"))
                    self._own_result(team).mma(
                        self._weights_at(address), value.part(1, 0, spec.own_width), accumulate
                    )
                    ring.commit(self._added + number * MBARRIER_BYTES)
                if team == self._teams - 1:
                    values.close()
                if query:
                    if not team:
                        key = _used(spec, keys.enter_context(self._feed.keys.next()))
                    number, _, address = self._place(self._scored, team)
                    self._scores.at(address).mma(
                        _used(spec, query).part(0, team * height, height), key.T, False
                    )
                    ring.commit(ring.full(number))
        for steps, has_moved in (self._weighed, value), (self._scored, query):
            assign(steps, steps + bool(has_moved))

    def attend(self, count: Expr, change: Change, softmax: RunningSoftmax) -> TensorTile:
        """In the consumers' role."""
        team, ring = tile.Block.current().team, self._ring
        result = self._own_result(team)

        def await_result() -> None:
            number, parity, _ = self._place(self._weighed - 1, team)
            do(barriers.mbarrier_wait(self._added + number * MBARRIER_BYTES, parity))
            do(tcgen05_fence("after"))

        with loop(0, count) as step:
            number, parity, address = self._place(self._weighed, team)
            do(barriers.mbarrier_wait(ring.full(number), parity))
            do(tcgen05_fence("after"))
            scores = self._scores.at(address).load()
            change(scores, step)
            softmax.weigh(scores)
            self._weights_at(address).store(scores.to(self._spec.dtype))
            with when(tirx.all(softmax.has_shrunk(), step > 0)):
                await_result()
                for part, _ in result.parts():
                    part.store(part.load() * softmax.shrink)
            do(tcgen05_fence("before"))
            do(T.cuda.warp_sync())
            ring.arrive(ring.empty(number))
            assign(self._weighed, self._weighed + 1)
        await_result()
        return result
