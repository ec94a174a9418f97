"""Memory and proxy fences (PTX ISA, membar and fence)."""

import numpy as np

from tirx_cuda.emulator.isa.memory import SCOPES
from tirx_cuda.emulator.isa.op import Op, nothing
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine import semantics
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.clocks import (
    ACQUIRED,
    ASYNC_GLOBAL,
    ASYNC_SHARED,
    INITIALIZED,
    RELEASED,
    TENSOR_MAP,
    Clocks,
)
from tirx_cuda.emulator.machine.kernel import Mask

_RESTRICTED = "sync_restrict::shared::cta|sync_restrict::shared::cluster"


@form(f"fence [sc|acq_rel|acquire|release] {SCOPES}", "membar cta|gl|sys")
@form(f"fence acquire|release {_RESTRICTED} cluster", since="sm_90")
def _fence(op: Op) -> Run:
    op.take(0)
    acquires, releases = not op.has("release"), not op.has("acquire")
    scope = semantics.SCOPES[op.pick(semantics.SCOPES)]
    rows = [ACQUIRED] * acquires + [RELEASED] * releases if scope is semantics.Scope.GRID else []

    def run(batch: Batch, lanes: Mask) -> None:
        if not batch.checks:
            return
        if rows and batch.launch.kernel.flag_origins:
            batch.unit(Clocks).fence(batch.common_lanes(lanes), rows)
        batch.unit(Clocks).memory_fence(np.flatnonzero(lanes.any(axis=0)), scope, acquires, releases)

    return run


@form(
    "fence|membar proxy async [global|shared::cta|shared::cluster]",
    f"fence proxy async::generic acquire|release {_RESTRICTED} cluster",
    f"fence proxy tensormap::generic acquire {SCOPES}",
    since="sm_90",
)
def _proxy_fence(op: Op) -> Run:
    if op.has("tensormap::generic"):
        rows = [TENSOR_MAP]
    else:
        op.take(0)
        only_shared = any("shared" in modifier for modifier in op.modifiers)
        rows = [ASYNC_SHARED] * (not op.has("global")) + [ASYNC_GLOBAL] * (not only_shared)
    return _passing(rows)


@form("fence mbarrier_init release cluster", since="sm_90")
def _mbarrier_fence(op: Op) -> Run:
    """A fence that releases the mbarrier.init before it, and no other write."""
    op.take(0)
    return _passing([INITIALIZED])


def _passing(rows: list[int]) -> Run:
    return lambda batch, lanes: (
        batch.unit(Clocks).fence(batch.common_lanes(lanes), rows) if batch.checks else None
    )


@form("fence|membar proxy alias")
@form(f"fence proxy tensormap::generic release {SCOPES}", since="sm_90")
def _unchecked_proxy_fence(op: Op) -> Run:
    return nothing
