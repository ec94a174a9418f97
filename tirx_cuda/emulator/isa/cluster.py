"""The barrier of a cluster (PTX ISA, barrier.cluster)."""

import numpy as np

from tirx_cuda.emulator.isa.convergence import converged
from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine.batch import Batch, Run, Unit
from tirx_cuda.emulator.machine.clocks import Clocks
from tirx_cuda.emulator.machine.kernel import Mask, Outcome, Wait
from tirx_cuda.emulator.numerics.arrays import Array


class _ClusterBarrier(Unit):
    def __init__(self, batch: Batch) -> None:
        self.arrived = np.zeros(batch.geometry.lanes, bool)  # in the current phase
        self.passed = np.zeros(batch.geometry.lanes, bool)  # arrived in a finished phase, and yet to wait
        self.releasing = self.released = batch.unit(Clocks).empty()

    def settle(self, batch: Batch, alive: Array) -> None:
        if self.arrived.any() and (self.arrived | ~alive).all():
            clocks = batch.unit(Clocks)
            self.passed, self.arrived = self.passed | self.arrived, np.zeros_like(alive)
            self.released, self.releasing = self.releasing, clocks.empty()
            clocks.spans_blocks = batch.released = True


def _aligned(op: Op, run: Run) -> Run:
    return converged(run, op.instruction.opcode, may_exit=True) if op.has("aligned") else run


@form("barrier cluster arrive [release|relaxed] [aligned]", since="sm_90")
def _arrive(op: Op) -> Run:
    op.take(0)

    def run(batch: Batch, lanes: Mask) -> None:
        here, alive = batch.common_mask(lanes), batch.common_mask(batch.alive)
        barrier, clocks = batch.unit(_ClusterBarrier), batch.unit(Clocks)
        if (again := here & (barrier.arrived | barrier.passed)).any():
            problem = (
                f"{batch.who_all(again[None])} arrive at the cluster barrier twice without waiting between"
            )
            raise batch.fault("divergent-sync", problem)
        barrier.arrived = barrier.arrived | here
        vector = (
            clocks.release_fenced(here.nonzero()[0])
            if op.has("relaxed")
            else clocks.release(here.nonzero()[0])
        )
        barrier.releasing = np.maximum(barrier.releasing, vector)
        barrier.settle(batch, alive)

    return _aligned(op, run)


@form("barrier cluster wait [acquire] [aligned]", since="sm_90")
def _wait(op: Op) -> Run:
    op.take(0)

    def run(batch: Batch, lanes: Mask) -> Outcome:
        here, alive = batch.common_mask(lanes), batch.common_mask(batch.alive)
        barrier = batch.unit(_ClusterBarrier)
        barrier.settle(batch, alive)
        leaving, staying = here & barrier.passed, here & ~barrier.passed
        if leaving.any():
            barrier.passed = barrier.passed & ~leaving
            batch.unit(Clocks).acquire(leaving.nonzero()[0], barrier.released)
        if not staying.any():
            return None
        reason = (
            f"at the cluster barrier, which {barrier.arrived.sum()} of {alive.sum()} threads have reached"
        )
        return (Wait(staying[None], lambda: reason),)

    return _aligned(op, run)
