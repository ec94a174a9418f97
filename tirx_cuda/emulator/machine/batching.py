"""Decides which clusters of a grid run, and which of them run together as a batch."""

import math
from collections.abc import Iterator

import numpy as np

from tirx_cuda.emulator.machine.batch import Batch, Launch
from tirx_cuda.emulator.numerics.arrays import Array

BATCH_LANES = 16384  # enough to hide NumPy's cost per call, few enough for registers to stay in cache
BATCH_BYTES = 32 << 20
_MAX_PERIOD = 512
_MIN_REPEATS = 8  # clusters that must repeat a pattern before it is believed


class Batching:
    """A batch whose rows loop different numbers of times runs slowly, or forks.

    Those numbers often repeat along the grid, as with causal attention's heads. Once the first batches
    have shown the period, later ones take clusters that lie a period apart.
    """

    def __init__(self, launch: Launch) -> None:
        geometry, kernel, sample = launch.geometry, launch.kernel, launch.settings.blocks
        row_bytes = geometry.ranks * launch.shared_stride
        row_bytes += geometry.lanes * (kernel.linked.local_bytes + 4 * kernel.live_peak)
        self._rows = max(min(BATCH_LANES // geometry.lanes, BATCH_BYTES // row_bytes), 1)
        self._random, self._total = launch.random, geometry.clusters
        self.count = self._total  # of the clusters that will run
        if sample is not None:
            self.count = min(max(-(-sample // geometry.ranks), min(sample, 2)), self._total)
        # Blocks that wait for others may count on starting in order.
        self._learns = self.count == self._total and not kernel.flag_origins and self._rows > 1
        self._trips = np.full(min(self._total, 2 * _MAX_PERIOD), -1)

    def note(self, batch: Batch) -> None:
        """Records the trips that a finished batch made through its loops."""
        early = batch.clusters < len(self._trips)
        self._trips[batch.clusters[early]] = batch.trips[early]

    def __iter__(self) -> Iterator[Array]:
        positions = self._in_order() if self._random is None else self._shuffled(self._random)
        if self.count == self._total:
            return positions
        return (each * (self._total - 1) // max(self.count - 1, 1) for each in positions)

    def _in_order(self) -> Iterator[Array]:
        start, period = 0, 1
        while start < self.count:
            if period == 1 and self._learns and start <= len(self._trips):
                period = _period(self._trips[:start])
            end = min(start + period * self._rows, self.count)
            for first in range(start, min(start + period, end)):
                yield np.arange(first, end, period)
            start = end

    def _shuffled(self, random: np.random.Generator) -> Iterator[Array]:
        """A stride that is coprime to the count visits every batch once, with no table."""
        count = -(-self.count // self._rows)
        first, stride = (int(value) for value in random.integers(count, size=2))
        while math.gcd(stride, count) != 1:
            stride += 1
        for turn in range(count):
            start = (first + turn * stride) % count * self._rows
            yield random.permutation(np.arange(start, min(start + self._rows, self.count)))


def _period(values: Array) -> int:
    periods = range(1, len(values) - _MIN_REPEATS + 1)
    return next((each for each in periods if (values[each:] == values[:-each]).all()), 1)
