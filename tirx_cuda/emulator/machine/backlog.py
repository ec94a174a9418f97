"""The clusters of a launch that have not started, which running ones may cancel to take over their work."""

from collections.abc import Iterator

import numpy as np

from tirx_cuda.emulator.machine.kernel import Kernel
from tirx_cuda.emulator.numerics.arrays import Array

_STARTED_SHARE = 3


class Backlog:
    def __init__(self) -> None:
        self.batches: Iterator[Array] = iter(())
        self.held: Array = np.zeros(0, np.int64)

    def schedule(self, kernel: Kernel, batches: Iterator[Array]) -> Iterator[Array]:
        """The batches to start. If the kernel can cancel, most of each is held back so that it does."""
        if not any("try_cancel" in step.instruction.opcode for step in kernel.steps):
            yield from batches
            return
        self.batches = batches
        while self._has(1):
            yield self.cancel(-(-len(self.held) // _STARTED_SHARE))

    def cancel(self, count: int) -> Array:
        """Takes that many clusters, or all that are left."""
        self._has(count)
        taken, self.held = self.held[:count], self.held[count:]
        return taken

    def _has(self, count: int) -> bool:
        while len(self.held) < count and (more := next(self.batches, None)) is not None:
            self.held = np.concatenate([self.held, more])
        return len(self.held) >= count
