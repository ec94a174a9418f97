"""The barrier of a cluster, and cluster launch control (PTX ISA 9.7.13)."""

import numpy as np

from tirx_cuda.emulator.isa import transfers
from tirx_cuda.emulator.isa.bulk import ON_MBARRIER
from tirx_cuda.emulator.isa.convergence import converged
from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine.backlog import Backlog
from tirx_cuda.emulator.machine.batch import Batch, Run, Unit
from tirx_cuda.emulator.machine.clocks import Clocks
from tirx_cuda.emulator.machine.kernel import Mask, Outcome, Wait
from tirx_cuda.emulator.machine.shared_addresses import OFFSET_MASK, RANK_SHIFT
from tirx_cuda.emulator.numerics.arrays import CELLS, Array, unpack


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
            batch.released = True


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


_TRY_CANCEL = f"clusterlaunchcontrol try_cancel async [shared::cta] {ON_MBARRIER}"
_FIRST_BLOCK = ("get_first_ctaid::x", "get_first_ctaid::y", "get_first_ctaid::z")


@form(f"{_TRY_CANCEL} b128", since="sm_100")
@form(f"{_TRY_CANCEL} multicast::cluster::all b128", since="sm_100f or sm_110f or sm_120f")
def _try_cancel(op: Op) -> Run:
    """The response is opaque. Ours holds the first block's x, y and z, and then 1; or else all ones."""
    readers, to_all = [op.shared_address(place) for place in op.take(2)], op.has("multicast::cluster::all")

    def run(batch: Batch, lanes: Mask) -> None:
        geometry = batch.geometry
        for lane, place, barrier in transfers.per_thread(batch, lanes, readers):
            taken = batch.launch.unit(Backlog).cancel(batch.rows)
            response = np.full((batch.rows, 4), 0xFFFFFFFF, np.uint32)
            response[: len(taken), 3] = 1
            for axis in range(3):
                response[: len(taken), axis] = geometry.block_index(taken, 0, axis)
            for rank in range(geometry.ranks) if to_all else [int(geometry.rank[lane])]:
                target, signal = (each & OFFSET_MASK | rank << RANK_SHIFT for each in (place, barrier))
                footprint = transfers.chunks(batch, lane, np.array([target]))
                transfers.deliver(batch, footprint, response.view(CELLS[16]), signal, "try_cancel")

    return run


@form(
    "clusterlaunchcontrol query_cancel is_canceled pred b128",
    "clusterlaunchcontrol query_cancel get_first_ctaid v4 b32 b128",
    f"clusterlaunchcontrol query_cancel {'|'.join(_FIRST_BLOCK)} b32 b128",
    since="sm_100",
)
def _query_cancel(op: Op) -> Run:
    if op.has("is_canceled"):
        return op.compute(lambda response: unpack(response, np.uint32)[3] == 1, "pred", "b128")
    result, response = op.take(2)
    axes = range(4) if op.has("v4") else [_FIRST_BLOCK.index(op.pick(_FIRST_BLOCK))]
    writes, read = op.destinations(result, "b32", len(axes)), op.source(response, "b128")
    op.computes = True

    def run(batch: Batch, lanes: Mask) -> None:
        words = unpack(read(batch), np.uint32)
        for write, axis in zip(writes, axes, strict=True):
            write(batch, lanes, words[axis])

    return run
