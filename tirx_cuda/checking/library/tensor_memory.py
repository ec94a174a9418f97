"""References and scenarios for tensor memory and tcgen05. Operands are small integers, as in matrices.py."""

from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from tvm.script import tirx as T

from tirx_cuda.checking.library.matrices import FLOAT_PAIRS, elements, small, swizzled, to_fragments, to_sums
from tirx_cuda.checking.library.support import Run, assert_same, covers, ops
from tirx_cuda.checking.values import Array

_MEMORY = (ops.tmem_alloc, ops.tmem_free, ops.tmem_load, ops.tmem_store)


@ops.tcgen05_descriptor.reference(
    cases={"leading_bytes": [16, 4096], "stride_bytes": [1024, 2**17]},
    domain={"address": lambda address: address & 0x3FFF0},
)
def _descriptor(address: Array, leading_bytes: int, stride_bytes: int, swizzle: int) -> Any:
    """PTX ISA, 9.7.16.4.1."""
    mode = {0: 0, 128: 2, 64: 4, 32: 6}[swizzle]
    fields = leading_bytes // 16 << 16 | stride_bytes // 16 << 32 | 1 << 46 | mode << 61
    return address.astype(np.uint64) // 16 + fields


def _shapes(run: Run, shape: str) -> None:
    """Each thread stores its own lane, and the warp loads its second 16 lanes in another shape."""
    columns = 16 if shape == "16x256b" else 8

    @T.prim_func
    def reshape(A: T.Buffer((128, 16), "uint32"), B: T.Buffer((128, columns // 2), "uint32")) -> None:
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([128])
        base, words = T.alloc_shared((1,), "int32"), T.alloc_local((16,), "uint32")
        if t < 32:
            ops.tmem_alloc(ops.shared_address(base), 32)
        T.cuda.cta_sync()
        for i in T.unroll(16):
            words[i] = A[t, i]
        ops.tmem_store(base[0] + (t // 32 * 32 << 16), words, "32x32b")
        ops.tmem_load([words[i] for i in range(columns // 2)], base[0] + (t // 32 * 32 + 16 << 16), shape)
        for i in T.unroll(columns // 2):
            B[t, i] = words[i]
        T.cuda.cta_sync()
        if t < 32:
            ops.tmem_free(base[0], 32)

    a, b = np.arange(2048, dtype=np.uint32).reshape(128, 16), np.zeros((128, columns // 2), np.uint32)
    run(reshape, a, b)
    lanes = a.reshape(4, 32, 16)[:, 16:, :columns]
    assert_same(b, (to_sums(lanes) if shape == "16x256b" else to_fragments(lanes, 2)).reshape(b.shape))


def _product(run: Run, a_type: str, b_type: str, transpose_b: bool = False, held: bool = False) -> None:
    """128 x 64 sums over 128 bytes of K. `held` takes `a` from tensor memory."""
    dtype, b_step = "int32" if a_type == "s8" else "float32", 2048 if transpose_b else 32  # bytes

    def multiply(base: Any, tiles: Any, k: Any) -> Any:
        b = ops.tcgen05_descriptor(tiles + 128 * 128 + k * b_step, 16, 1024)
        if held:
            return ops.tcgen05_mma_from_tmem(base, base + 64 + 8 * k, b, k > 0, 128, 64, a_type, transpose_b)
        a = ops.tcgen05_descriptor(tiles + 32 * k, 16, 1024)
        return ops.tcgen05_mma(base, a, b, k > 0, 128, 64, a_type, b_type, False, transpose_b)

    @T.prim_func
    def product(
        Tiles: T.Buffer((192, 32), "uint32"),
        Held: T.Buffer((128, 32), "uint32"),
        C: T.Buffer((128, 64), dtype),
    ) -> None:
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([128])
        tiles = T.alloc_buffer((192, 32), "uint32", scope="shared", align=1024)
        base, done = T.alloc_shared((1,), "int32"), T.alloc_shared((1,), "uint64")
        row, sums = T.alloc_local((32,), "uint32"), T.alloc_local((64,), dtype)
        if t < 32:
            ops.tmem_alloc(ops.shared_address(base), 128)
        if t == 0:
            ops.mbarrier_init(ops.shared_address(done), 1)
        T.cuda.cta_sync()
        own = base[0] + (t // 32 * 32 << 16)
        for i in range(t, 192 * 32, 128):
            tiles[i // 32, i % 32] = Tiles[i // 32, i % 32]
        for i in T.unroll(32):
            row[i] = Held[t, i]
        ops.tmem_store(own + 64, row, "32x32b")
        ops.fence_async_proxy()
        ops.tcgen05_fence("before")
        T.cuda.cta_sync()
        ops.tcgen05_fence("after")
        if t == 0:
            for k in T.unroll(4):
                multiply(base[0], ops.shared_address(tiles), k)
            ops.tcgen05_commit(ops.shared_address(done))
        ops.mbarrier_wait(ops.shared_address(done), 0)
        ops.tcgen05_fence("after")
        ops.tmem_load(sums, own, "32x32b")
        for i in T.unroll(64):
            C[t, i] = sums[i]
        T.cuda.cta_sync()
        if t < 32:
            ops.tmem_free(base[0], 128)

    a, b = small(a_type, np.empty((128, 32))), small(b_type, np.empty((64, 32)))
    left, right = elements(a_type, a), elements(b_type, b)
    tiles, c = np.concatenate([swizzled(a[:64]), swizzled(a[64:]), swizzled(b)]), np.full((128, 64), 7, dtype)
    run(product, tiles, a, c)
    assert_same(c, left @ (right if transpose_b else right.T))


@ops.tcgen05_fence.scenario
def _one_thread_continues_anothers_sum(run: Run) -> None:
    """With no commit between the two products, only the fences order them."""

    @T.prim_func
    def twice(C: T.Buffer((128, 16), "float32")) -> None:
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([128])
        ones = T.alloc_buffer((128, 64), "float16", scope="shared", align=1024)
        base, done = T.alloc_shared((1,), "int32"), T.alloc_shared((1,), "uint64")
        sums = T.alloc_local((16,), "float32")
        if t < 32:
            ops.tmem_alloc(ops.shared_address(base), 32)
        if t == 0:
            ops.mbarrier_init(ops.shared_address(done), 2)
        for i in range(64):
            ones[t, i] = 1
        ops.fence_async_proxy()
        matrix = ops.tcgen05_descriptor(ops.shared_address(ones), 16, 1024)
        for turn in range(2):
            T.cuda.cta_sync()
            if t == 32 * turn:
                ops.tcgen05_fence("after")
                ops.tcgen05_mma(base[0], matrix, matrix, turn > 0, 128, 16, "f16", "f16")
                ops.tcgen05_fence("before")
        T.cuda.cta_sync()
        if t == 0 or t == 32:
            ops.tcgen05_commit(ops.shared_address(done))
        ops.mbarrier_wait(ops.shared_address(done), 0)
        ops.tcgen05_fence("after")
        ops.tmem_load(sums, base[0] + (t // 32 * 32 << 16), "32x32b")
        for i in T.unroll(16):
            C[t, i] = sums[i]
        T.cuda.cta_sync()
        if t < 32:
            ops.tmem_free(base[0], 32)

    run(twice, c := np.zeros((128, 16), np.float32))
    assert_same(c, np.full_like(c, 32))


def _scaled_product(run: Run, format: str, block: int) -> None:
    """128 x 128 sums over 128 bytes of K. Scales are 1/2, 1 or 2, so the result is exact."""
    each = (64 if format == "e2m1" else 32) // block  # scales for one instruction

    def multiply(base: Any, tiles: Any) -> None:
        for step in range(4):
            (word, first), (a, b) = divmod(step * each, 4), (tiles + 32 * step + at for at in (0, 128 * 128))
            operands = (
                *(ops.tcgen05_descriptor(x, 16, 1024) for x in (a, b)),
                base + 128 + 4 * word,
                base + 144 + 4 * word,
            )
            T.evaluate(ops.tcgen05_mma_scaled(base, *operands, step > 0, 128, format, format, block, first))

    @T.prim_func
    def product(Tiles: T.Buffer((288, 32), "uint32"), C: T.Buffer((128, 128), "float32")) -> None:
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([128])
        tiles = T.alloc_buffer((288, 32), "uint32", scope="shared", align=1024)
        base, done = T.alloc_shared((1,), "int32"), T.alloc_shared((1,), "uint64")
        sums = T.alloc_local((128,), "float32")
        if t < 32:
            ops.tmem_alloc(ops.shared_address(base), 256)
        if t == 0:
            ops.mbarrier_init(ops.shared_address(done), 1)
        for i in range(t, 288 * 32, 128):
            tiles[i // 32, i % 32] = Tiles[i // 32, i % 32]
        ops.fence_async_proxy()
        T.cuda.cta_sync()
        if t == 0:
            for i in T.unroll(8):
                source = ops.tcgen05_descriptor(ops.shared_address(tiles) + 256 * 128 + 512 * i, 16, 128, 0)
                ops.tcgen05_copy_scales(base[0] + 128 + 4 * i, source)
            multiply(base[0], ops.shared_address(tiles))
            ops.tcgen05_commit(ops.shared_address(done))
        ops.mbarrier_wait(ops.shared_address(done), 0)
        ops.tcgen05_fence("after")
        ops.tmem_load(sums, base[0] + (t // 32 * 32 << 16), "32x32b")
        for i in T.unroll(128):
            C[t, i] = sums[i]
        T.cuda.cta_sync()
        if t < 32:
            ops.tmem_free(base[0], 256)

    random, scale_type = (
        np.random.default_rng(0),
        ml_dtypes.float8_e8m0fnu if block == 32 else ml_dtypes.float8_e4m3fn,
    )
    values, scales = (
        random.integers(-3, 4, (256, 128 << (format == "e2m1"))),
        2.0 ** random.integers(-1, 2, (256, 16)),
    )
    codes = values.astype(ml_dtypes.float4_e2m1fn if format == "e2m1" else ml_dtypes.float8_e4m3fn).view(
        np.uint8
    )
    words = np.ascontiguousarray(codes[:, ::2] | codes[:, 1::2] << 4 if format == "e2m1" else codes).view(
        np.uint32
    )
    # By operand, word, and then row % 32 and row // 32.
    placed = scales.astype(scale_type).view(np.uint32).reshape(2, 4, 32, 4).transpose(0, 3, 2, 1)
    tiles = np.concatenate([*map(swizzled, np.split(words, 4)), placed.reshape(32, 32)])
    run(product, tiles, c := np.zeros((128, 128), np.float32))
    a, b = np.split(values * scales[:, : 4 * each].repeat(block, 1), 2)
    assert_same(c, a @ b.T)


for _format, _block in ("e4m3", 32), ("e2m1", 32), ("e2m1", 16):
    covers(ops.tcgen05_copy_scales, ops.tcgen05_mma_scaled)(
        partial(_scaled_product, format=_format, block=_block)
    )
for _shape in ("16x256b", "16x128b"):
    covers(*_MEMORY)(partial(_shapes, shape=_shape))
for _a, _b in FLOAT_PAIRS:
    covers(ops.tcgen05_mma, ops.tcgen05_commit)(partial(_product, a_type=_a, b_type=_b))
ops.tcgen05_mma.scenario(partial(_product, a_type="bf16", b_type="bf16", transpose_b=True))
for _a, _transposes in ("f16", False), ("bf16", True):
    ops.tcgen05_mma_from_tmem.scenario(
        partial(_product, a_type=_a, b_type=_a, transpose_b=_transposes, held=True)
    )
