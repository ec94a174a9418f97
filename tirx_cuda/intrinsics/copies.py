"""Asynchronous copies between global and shared memory: `cp.async` on Ampere, and TMA on Hopper.

A tensor map is `T.address_of` the handle that the host code filled with `T.tensormap_encode_tiled`.
Coordinates are in the map's order, innermost first. A box's shared address is a multiple of 128.
"""

from typing import Any

import tirx_cuda as tc
from tirx_cuda.intrinsics.memory import Global
from tirx_cuda.intrinsics.snippets import multicast_mask, wait_for_groups

Coordinates: Any = tc.i32[...]


def _tensor_copy(coordinates: Any) -> str:
    if len(coordinates) > 5:
        raise tc.OperandError(f"a tensor map has at most 5 dimensions, not {len(coordinates)}")
    return f"cp.async.bulk.tensor.{len(coordinates)}d"


@tc.register_codegen("cuda.tc.cp_async", arch="sm_80")
def cp_async(destination: tc.i32, source: Global, zero: tc.pred = False) -> None:
    """Start copying 16 aligned bytes to a shared address. If `zero`, write zeros and read nothing."""
    return tc.asm("cp.async.cg.shared.global.L2::128B [$destination], [$source], 16, $zero;")


@tc.register_codegen("cuda.tc.cp_async_word", arch="sm_80")
def cp_async_word(destination: tc.i32, source: Global, zero: tc.pred = False) -> None:
    """`cp_async` for 4 aligned bytes, which go through L1."""
    return tc.asm("cp.async.ca.shared.global [$destination], [$source], 4, $zero;")


@tc.register_codegen("cuda.tc.cp_async_commit", arch="sm_80")
def cp_async_commit() -> None:
    """Makes one group of this thread's copies since the last commit."""
    return tc.asm("cp.async.commit_group;")


@tc.register_codegen("cuda.tc.cp_async_wait", arch="sm_80")
def cp_async_wait(pending: int = 0) -> None:
    """Waits until at most `pending` of this thread's latest groups are unfinished."""
    return wait_for_groups("cp.async.wait_group", pending)


@tc.register_codegen("cuda.tc.cp_async_arrive", arch="sm_80")
def cp_async_arrive(barrier: tc.i32) -> None:
    """Arrive at an mbarrier once this thread's copies so far have landed."""
    return tc.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$barrier];")


@tc.register_codegen("cuda.tc.tma_load", arch="sm_90")
def tma_load(
    destination: tc.i32,
    tensor_map: tc.u64,
    coordinates: Coordinates,
    barrier: tc.i32,
    multicast: int = 0,
    first_rank: tc.i32 = 0,
    paired: bool = False,
    *,
    arch: tc.Arch,
) -> None:
    """Start copying a box to a shared address; its bytes count towards `barrier`. Outside the tensor is zero.

    `multicast` is a mask of the cluster's blocks from `first_rank` on, each of which gets the box and the
    count. With `paired`, for Blackwell's pairs of blocks, the count goes to the first block of each pair.
    """
    # For sm_120, ptxas makes a copy that may reach another block a call of a function.
    space = "cta" if arch.has("sm_120") and not multicast else "cluster"
    opcode = f"{_tensor_copy(coordinates)}.shared::{space}.global.mbarrier::complete_tx::bytes"
    lines, modifier, mask = multicast_mask(multicast)
    if paired:
        lines += """.reg .b32 leader; mov.u32 leader, %cluster_ctarank; and.b32 leader, leader, -2;
            mapa.shared::cluster.u32 leader, $barrier, leader;"""
    operands = f"[$destination], [$tensor_map, $coordinates], [{'leader' if paired else '$barrier'}]{mask}"
    return tc.asm(f"{lines}\n{opcode}{modifier}{'.cta_group::2' * paired} {operands};")


@tc.register_codegen("cuda.tc.prefetch_tensor_map", arch="sm_90")
def prefetch_tensor_map(tensor_map: tc.u64) -> None:
    """Start to fetch a tensor map, for which the first copy would otherwise wait."""
    return tc.asm("prefetch.tensormap [$tensor_map];")


@tc.register_codegen("cuda.tc.tma_store", arch="sm_90")
def tma_store(tensor_map: tc.u64, coordinates: Coordinates, source: tc.i32) -> None:
    """Start copying a box from a shared address, as a group of its own. Outside the tensor is dropped."""
    return tc.asm(f"""
        {_tensor_copy(coordinates)}.global.shared::cta.bulk_group [$tensor_map, $coordinates], [$source];
        cp.async.bulk.commit_group;""")


@tc.register_codegen("cuda.tc.tma_store_wait", arch="sm_90")
def tma_store_wait(pending: int = 0) -> None:
    """Waits until at most `pending` of this thread's latest stores have yet to read their source.

    The others' shared memory is then free. Their writes to global memory may still be under way.
    """
    return wait_for_groups("cp.async.bulk.wait_group.read", pending)


@tc.register_codegen("cuda.tc.fence_async_proxy", arch="sm_90")
def fence_async_proxy() -> None:
    """Makes this thread's writes to shared memory visible to TMA and wgmma."""
    return tc.asm("fence.proxy.async.shared::cta;")
