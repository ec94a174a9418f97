"""Scenarios for asynchronous copies and barriers.

In each, one thread reads what another wrote, so the emulator reports a race if a wait does too little.
"""

from typing import Any

import torch
from tvm.script import tirx as T

from tirx_cuda.checking.library.support import Run, assert_same, compiled, covers, ops


def _numbers(*shape: int) -> torch.Tensor:
    return torch.arange(1.0, torch.Size(shape).numel() + 1).view(shape)


@covers(ops.cp_async, ops.cp_async_commit, ops.cp_async_wait)
def _two_groups(run: Run) -> None:
    @T.prim_func
    def copy(A: T.Buffer((2, 32, 4), "float32"), B: T.Buffer((2, 32, 4), "float32")) -> None:
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        tiles = T.alloc_buffer((2, 32, 4), "float32", scope="shared", align=16)
        for stage in T.unroll(2):
            ops.cp_async(ops.shared_address(tiles.ptr_to([stage, t, 0])), A.ptr_to([stage, t, 0]), t >= 20)
            ops.cp_async_commit()
        ops.cp_async_wait(1)
        T.cuda.cta_sync()
        for i in range(4):
            B[0, t, i] = tiles[0, 31 - t, i]
        ops.cp_async_wait(0)
        T.cuda.cta_sync()
        for i in range(4):
            B[1, t, i] = tiles[1, 31 - t, i]

    a, b = _numbers(2, 32, 4), torch.ones(2, 32, 4)
    run(copy, a, b)
    assert_same(b, (a * (torch.arange(32) < 20)[:, None]).flip(1))


@ops.cp_async_word.scenario
def _single_words(run: Run) -> None:
    @T.prim_func
    def reverse(A: T.Buffer((33,), "float32"), B: T.Buffer((32,), "float32")) -> None:
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        words = T.alloc_shared((32,), "float32")
        ops.cp_async_word(ops.shared_address(words) + 4 * t, A.ptr_to([t + 1]), t >= 20)
        ops.cp_async_commit()
        ops.cp_async_wait()
        T.cuda.cta_sync()
        B[t] = words[31 - t]

    a, b = _numbers(33), torch.ones(32)
    run(reverse, a, b)
    assert_same(b, (a[1:] * (torch.arange(32) < 20)).flip(0))


@ops.cp_async_arrive.scenario
def _another_warps_copies(run: Run) -> None:
    @T.prim_func
    def relay(A: T.Buffer((32, 4), "float32"), B: T.Buffer((32, 4), "float32")) -> None:
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([64])
        tile, full = (
            T.alloc_buffer((32, 4), "float32", scope="shared", align=16),
            T.alloc_shared((1,), "uint64"),
        )
        if t == 0:
            ops.mbarrier_init(ops.shared_address(full), 32)
        T.cuda.cta_sync()
        if t < 32:
            ops.cp_async(ops.shared_address(tile.ptr_to([t, 0])), A.ptr_to([t, 0]))
            ops.cp_async_arrive(ops.shared_address(full))
        else:
            ops.mbarrier_wait(ops.shared_address(full), 0)
            for i in range(4):
                B[t - 32, i] = tile[63 - t, i]
        T.cuda.cta_sync()

    a, b = _numbers(32, 4), torch.zeros(32, 4)
    run(relay, a, b)
    assert_same(b, a.flip(0))


@ops.named_barrier.scenario
def _producer_and_consumer(run: Run) -> None:
    @T.prim_func
    def hand_over(A: T.Buffer((32,), "float32"), B: T.Buffer((32,), "float32")) -> None:
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([96])  # the third warp takes no part
        cells = T.alloc_shared((32,), "float32")
        if t >= 32 and t < 64:
            cells[t - 32] = A[t - 32]
            ops.named_barrier(1, 64, wait=False)
        if t < 32:
            ops.named_barrier(1, 64)
            B[t] = cells[t]

    a, b = _numbers(32), torch.zeros(32)
    run(hand_over, a, b)
    assert_same(b, a)


@covers(ops.mbarrier_init, ops.mbarrier_arrive, ops.mbarrier_wait)
def _one_buffer_four_times(run: Run) -> None:
    @T.prim_func
    def relay(A: T.Buffer((4, 32), "float32"), B: T.Buffer((4, 32), "float32")) -> None:
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([64])
        cells = T.alloc_shared((32,), "float32")
        barriers = T.alloc_shared((2,), "uint64")
        full = ops.shared_address(barriers)
        empty = full + 8
        if t == 0:
            ops.mbarrier_init(full, 32)
            ops.mbarrier_init(empty, 32)
        T.cuda.cta_sync()
        for turn in range(4):
            if t < 32:
                ops.mbarrier_wait(empty, 1 - turn % 2)
                cells[t] = A[turn, t]
                ops.mbarrier_arrive(full)
            else:
                ops.mbarrier_wait(full, turn % 2)
                B[turn, t - 32] = cells[63 - t]
                ops.mbarrier_arrive(empty)

    a, b = _numbers(4, 32), torch.zeros(4, 32)
    run(relay, a, b)
    assert_same(b, a.flip(1))


def _encode(tensor_map: Any, buffer: Any) -> Any:
    """Encodes a tensor map for boxes of 8 x 32 in a float32 matrix."""
    rows, columns = (int(extent) for extent in buffer.ty.shape)
    sizes = columns, rows, columns * 4, 32, 8, 1, 1
    return T.tensormap_encode_tiled(tensor_map, buffer.data, *sizes, descriptor_dtype="float32", rank=2)


@covers(ops.tma_load, ops.mbarrier_expect, ops.tma_store, ops.tma_store_wait, ops.fence_async_proxy)
def _boxes_over_the_edge(run: Run) -> None:
    @T.prim_func
    def add_one(A: T.Buffer((12, 64), "float32"), B: T.Buffer((8, 48), "float32")) -> None:
        source: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        target: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        _encode(source, A)
        _encode(target, B)
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        tile = T.alloc_buffer((8, 32), "float32", scope="shared", align=128)
        barrier = T.alloc_shared((1,), "uint64")
        if t == 0:
            ops.mbarrier_init(ops.shared_address(barrier), 1)
            ops.mbarrier_expect(ops.shared_address(barrier), 1024)
            ops.tma_load(ops.shared_address(tile), T.address_of(source), [32, 8], ops.shared_address(barrier))
        T.cuda.cta_sync()
        ops.mbarrier_wait(ops.shared_address(barrier), 0)
        for row in range(8):
            tile[row, t] += 1
        ops.fence_async_proxy()
        T.cuda.cta_sync()
        if t == 0:
            ops.tma_store(T.address_of(target), [32, 0], ops.shared_address(tile))
            ops.tma_store_wait(0)
            tile[0, 0] = -1

    a, b, expected = _numbers(12, 64), torch.zeros(8, 48), torch.zeros(8, 48)
    run(add_one, a, b)
    expected[:, 32:] = 1
    expected[:4, 32:] += a[8:, 32:48]
    assert_same(b, expected)


@covers(ops.tma_load, ops.mbarrier_arrive_in, ops.cluster_barrier)
def _multicast_when_both_are_ready(run: Run) -> None:
    @T.prim_func
    def share(A: T.Buffer((8, 32), "float32"), B: T.Buffer((2, 8, 32), "float32")) -> None:
        source: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        _encode(source, A)
        T.device_entry()
        rank = T.cta_id_in_cluster([2])
        T.cta_id([2])
        t = T.thread_id([32])
        tile = T.alloc_buffer((8, 32), "float32", scope="shared", align=128)
        barriers = T.alloc_shared((2,), "uint64")
        full = ops.shared_address(barriers)
        ready = full + 8
        if t == 0:
            ops.mbarrier_init(full, 1)
            ops.mbarrier_init(ready, 2)
        ops.cluster_barrier()
        if t == 0:
            ops.mbarrier_expect(full, 1024)
            ops.mbarrier_arrive_in(ready, 1)
            if rank == 1:
                ops.mbarrier_wait(ready, 0)
                ops.tma_load(ops.shared_address(tile), T.address_of(source), [0, 0], full, multicast=0b11)
        ops.mbarrier_wait(full, 0)
        for row in range(8):
            B[rank, row, t] = tile[row, t]
        ops.cluster_barrier()

    a, b = _numbers(8, 32), torch.zeros(2, 8, 32)
    run(share, a, b)
    assert_same(b, torch.stack([a, a]))


@covers(ops.store_in_block, ops.cp_async_word)
def _to_the_other_block(run: Run) -> None:
    @T.prim_func
    def swap(A: T.Buffer((2, 32), "float32"), B: T.Buffer((2, 32), "float32")) -> None:
        T.device_entry()
        rank = T.cta_id_in_cluster([2])
        T.cta_id([2])
        t = T.thread_id([32])
        own, other = T.alloc_shared((32,), "float32"), T.alloc_shared((32,), "float32")
        ops.cp_async_word(ops.shared_address(own) + 4 * t, A.ptr_to([rank, t]), t >= 20)
        ops.cp_async_commit()
        ops.cp_async_wait()
        ops.cluster_barrier(relaxed=True)
        ops.store_in_block(ops.shared_address(other) + 4 * t, 1 - rank, [own[t]])
        ops.cluster_barrier()
        B[rank, t] = other[31 - t]

    a, b = _numbers(2, 32), torch.ones(2, 32)
    run(swap, a, b)
    assert_same(b, (a * (torch.arange(32) < 20)).flip(0, 1))


@covers(ops.await_previous_launch, ops.allow_next_launch, ops.prefetch_tensor_map)
def _launches_that_overlap(run: Run) -> None:
    """The emulator runs one launch after another, so only the SASS and a GPU can show these at work."""

    @T.prim_func
    def double(A: T.Buffer((8, 32), "float32")) -> None:
        T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        source: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        _encode(source, A)
        T.device_entry()
        row = T.cta_id([8])
        t = T.thread_id([32])
        ops.prefetch_tensor_map(T.address_of(source))
        ops.await_previous_launch()
        ops.allow_next_launch()
        A[row, t] *= 2

    a = _numbers(8, 32)
    for _ in range(3):
        run(double, a)
    assert_same(a, 8 * _numbers(8, 32))
    before = compiled(double).sass.partition("LDG")[0]
    assert all(name in before for name in ("UTMACCTL.PF", "ACQBULK", "PREEXIT")), (
        "one of them is not in the SASS"
    )


@ops.setmaxnreg.scenario
def _registers_change_hands(run: Run) -> None:
    """Each thread starts with 168 registers, so it can hold 200 values only if the exchange is made."""

    @T.prim_func
    def reverse(A: T.Buffer((200, 256), "float32")) -> None:
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 1})
        T.cta_id([1])
        t = T.thread_id([384])
        held = T.alloc_local((200,), "float32")
        if t < 256:
            ops.setmaxnreg(232, grow=True)
            for i in T.unroll(200):
                held[i] = A[i, t]
            ops.named_barrier(1, 256)
            for i in T.unroll(200):
                A[199 - i, 255 - t] = held[i]
        else:
            ops.setmaxnreg(40)

    a = _numbers(200, 256)
    run(reverse, a)
    assert_same(a, _numbers(200, 256).flip(0, 1))
    resources = compiled(reverse).resources
    assert 3 * resources.registers >= 232 + 232 + 40, "on a GPU, the request would wait for ever"
    assert resources.spill_bytes == 0, "ptxas did not use the new registers"
