"""Memory and proxy fences (PTX ISA, membar and fence)."""

import numpy as np

from tirx_cuda.emulator.isa.memory import SCOPES
from tirx_cuda.emulator.isa.op import Op, nothing
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.clocks import Clocks
from tirx_cuda.emulator.machine.kernel import Mask

_RESTRICTED = "sync_restrict::shared::cta|sync_restrict::shared::cluster"


@form(f"fence [sc|acq_rel|acquire|release] {SCOPES}", "membar cta|gl|sys")
@form(
    "fence mbarrier_init release cluster",
    f"fence acquire|release {_RESTRICTED} cluster",
    since="sm_90",
)
def _fence(op: Op) -> Run:
    op.take(0)
    acquires, releases = not op.has("release"), not op.has("acquire")

    def run(batch: Batch, lanes: Mask) -> None:
        batch.unit(Clocks).memory_fence(np.flatnonzero(lanes.any(axis=0)), acquires, releases)

    return run


@form(
    "fence|membar proxy async [global|shared::cta|shared::cluster]",
    f"fence proxy async::generic acquire|release {_RESTRICTED} cluster",
    since="sm_90",
)
def _proxy_fence(op: Op) -> Run:
    op.take(0)
    if op.has("global"):
        return nothing
    return lambda batch, lanes: (
        batch.unit(Clocks).proxy_fence(batch.common_lanes(lanes)) if batch.checks else None
    )


@form("fence|membar proxy alias")
@form(f"fence proxy tensormap::generic acquire|release {SCOPES}", since="sm_90")
def _unchecked_proxy_fence(op: Op) -> Run:
    return nothing
