"""References and scenarios for mma, wgmma and their fragments.

Operands are small integers, so that every sum is exact however a tensor core orders and truncates it.
"""

from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch
from tvm.script import tirx as T

from tirx_cuda.checking.compare import rounded
from tirx_cuda.checking.library.support import Run, assert_same, compiled, covers, ops
from tirx_cuda.checking.values import Array

_ELEMENTS = {
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "tf32": np.dtype(np.float32),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "s8": np.dtype(np.int8),
}
FLOAT_PAIRS = [("f16", "f16"), ("bf16", "bf16"), ("tf32", "tf32"), ("e4m3", "e5m2"), ("e5m2", "e4m3")]


def small(name: str, words: Array) -> Array:
    """As many words, of elements from -4 to 3."""
    count = words.shape[-1] * 4 // _ELEMENTS[name].itemsize
    numbers = np.random.default_rng(words.shape).integers(-4, 4, (*words.shape[:-1], count))
    return np.asarray(numbers.astype(_ELEMENTS[name]).view(np.uint32))


def elements(name: str, words: Array) -> Any:
    return np.ascontiguousarray(words).view(_ELEMENTS[name]).astype(np.float64)


# Fragments (PTX ISA, 9.7.14.5): lane 4 * g + t holds word t of row g of each 8 x 16 byte part of a matrix.


def to_fragments(matrix: Array, row_parts: int) -> Any:
    """From (..., 8 * row_parts, 4 * n) words to (..., lane, register), with the row parts first."""
    parts = matrix.reshape(*matrix.shape[:-2], row_parts, 8, -1, 4)
    return np.einsum("...rgct->...gtcr", parts).reshape(*matrix.shape[:-2], 32, -1)


def _from_fragments(registers: Array, row_parts: int) -> Any:
    """The inverse, with one matrix for each warp."""
    parts = registers.reshape(-1, 8, 4, registers.shape[-1] // row_parts, row_parts)
    return np.einsum("wgtcr->wrgct", parts).reshape(len(parts), 8 * row_parts, -1)


def to_sums(tiles: Array) -> Any:
    """From (warp, 16, N) to (thread, register): a lane holds two neighbouring sums in place of each word."""
    return np.einsum("wrgcti->wgtcri", tiles.reshape(len(tiles), 2, 8, -1, 4, 2)).reshape(len(tiles) * 32, -1)


def _mma(sums: Array, a: Array, b: Array, a_type: str = "s8", b_type: str = "s8") -> None:
    left, right = elements(a_type, _from_fragments(a, 2)), elements(b_type, _from_fragments(b, 1))
    sums += to_sums(left @ right.swapaxes(1, 2)).reshape(sums.shape).astype(sums.dtype)


for _a, _b in FLOAT_PAIRS:
    ops.mma.reference(
        _mma,
        cases={"a_type": [_a], "b_type": [_b]},
        domain={
            "sums": lambda sums: np.rint(np.clip(np.nan_to_num(sums), -99, 99)),
            "a": partial(small, _a),
            "b": partial(small, _b),
        },
    )
ops.mma_int8.reference(_mma)


@ops.pack_fragment.reference(domain={"low": np.nan_to_num, "high": np.nan_to_num})  # a NaN's bits are free
def _pack_fragment(low: Array, high: Array, dtype: str) -> Any:
    pairs = rounded(np.stack([low, high], -1), _ELEMENTS[dtype])
    return pairs.astype(_ELEMENTS[dtype]).view(np.uint32)[..., 0]


@ops.round_tf32.reference(domain={"bits": lambda bits: np.where(bits << 1 >= 0xFE << 24, 0, bits)})
def _round_tf32(bits: Array) -> Any:
    """Rounds to TF32. It is right for finite numbers short of the last binade."""
    x = bits.view(np.float32).astype(np.float64)
    unit = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, -126) - 10)
    return np.copysign(np.floor(np.abs(x) / unit + 0.5) * unit, x).astype(np.float32).view(np.uint32)


@covers(ops.shared_address, ops.load_shared_floats, ops.store_shared)
def _shared_rows(run: Run) -> None:
    @T.prim_func
    def reverse_rows(A: T.Buffer((32, 4), "float32"), B: T.Buffer((32, 4), "float32")) -> None:
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        tile = T.alloc_buffer((32, 4), "float32", scope="shared", align=16)
        ops.store_shared(ops.shared_address(tile) + t * 16, A[t, 0:4])
        T.cuda.cta_sync()
        ops.load_shared_floats(B[t, 0:4], ops.shared_address(tile) + (31 - t) * 16)

    a, b = torch.arange(128.0).view(32, 4), torch.zeros(32, 4)
    run(reverse_rows, a, b)
    assert_same(b, a.flip(0))


def _move_matrices(run: Run, stores: bool, count: int, transpose: bool) -> None:
    @T.prim_func
    def move(Rows: T.Buffer((32, 4), "uint32"), Fragments: T.Buffer((32, count), "uint32")) -> None:
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        tile = T.alloc_buffer((32, 4), "uint32", scope="shared", align=16)
        for i in range(4):
            tile[t, i] = Rows[t, i]
        T.cuda.cta_sync()
        if stores:
            ops.stmatrix(ops.shared_address(tile.ptr_to([t, 0])), Fragments[t, 0:count], transpose)
        else:
            ops.ldmatrix(Fragments[t, 0:count], ops.shared_address(tile.ptr_to([t, 0])), transpose)
        T.cuda.cta_sync()
        for i in range(4):
            Rows[t, i] = tile[t, i]

    random = np.random.default_rng(0)
    rows, fragments = (random.integers(0, 2**32, (32, width), np.uint32) for width in (4, count))
    given = (fragments if stores else rows).copy()
    run(move, rows, fragments)
    assert_same(fragments if stores else rows, given)
    matrices = rows.view(np.uint16).reshape(4, 8, 8)[:count]
    words = np.ascontiguousarray(matrices.swapaxes(1, 2) if transpose else matrices).view(np.uint32)
    assert_same(fragments, to_fragments(words.reshape(-1, 4), count))


for _count, _transpose in ((1, False), (2, True), (4, False), (4, True)):
    ops.ldmatrix.scenario(partial(_move_matrices, stores=False, count=_count, transpose=_transpose))
    ops.stmatrix.scenario(partial(_move_matrices, stores=True, count=_count, transpose=_transpose))


# Warpgroups


@ops.wgmma_descriptor.reference(
    cases={"leading_bytes": [16, 4096], "stride_bytes": [1024, 2**17]},
    domain={"address": lambda address: address & 0x3FFF0},
)
def _descriptor(address: Array, leading_bytes: int, stride_bytes: int, swizzle: int) -> Any:
    """PTX ISA, 9.7.15.5.1.2.2."""
    mode = [0, 128, 64, 32].index(swizzle)
    return address.astype(np.uint64) // 16 + (
        leading_bytes // 16 << 16 | stride_bytes // 16 << 32 | mode << 62
    )


ops.pin.reference(lambda value: None)  # it leaves every bit as it is


@ops.pin.scenario
def _nothing_moves_across(run: Run) -> None:
    """Left alone, the compiler would square only in the branch, and fold 3 * 1111."""

    @T.prim_func
    def pinned(A: T.Buffer((32,), "float32"), B: T.Buffer((32,), "int32")) -> None:
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        square = A[t] * A[t]
        three = 3
        ops.pin(square)
        T.cuda.cta_sync()
        ops.pin(three)
        if t < 16:
            A[t] = square
            B[t] = three * 1111

    x = torch.arange(32.0)
    a, b = x.clone(), torch.zeros(32).int()
    run(pinned, a, b)
    assert_same(a, torch.where(x < 16, x * x, x))
    assert_same(b, (x < 16) * 3333)
    before, after = compiled(pinned).ptx.split("bar.sync")
    assert "mul.f32" in before, "a value was computed after its pin"
    assert ", 1111;" in after, "a value was used before its pin"


def swizzled(words: Array) -> Array:
    """64 rows of 128 bytes, with 16-byte piece p of row r moved to place p ^ r % 8."""
    places = np.arange(8) ^ np.arange(64)[:, None] % 8
    return np.take_along_axis(words.reshape(64, 8, 4), places[..., None], 1).reshape(64, 32)


def _warpgroup_product(
    run: Run,
    a_type: str,
    b_type: str,
    transpose_a: bool = False,
    transpose_b: bool = False,
    held: bool = False,
) -> None:
    """A 64 x 64 product over 128 bytes of K. `held` takes `a` from registers."""
    dtype = "int32" if a_type == "s8" else "float32"
    a_step, b_step = (2048 if transposed else 32 for transposed in (transpose_a, transpose_b))  # bytes

    def multiply(sums: Any, a: Any, fragment: Any, b: Any, accumulate: Any) -> Any:
        if a_type == "s8":
            return ops.wgmma_int8(sums, a, b, accumulate)
        if held:
            return ops.wgmma_from_registers(sums, fragment, b, accumulate, a_type, transpose_b)
        return ops.wgmma(sums, a, b, accumulate, a_type, b_type, transpose_a, transpose_b)

    @T.prim_func
    def product(
        Tiles: T.Buffer((128, 32), "uint32"),
        Held: T.Buffer((128, 16), "uint32"),
        C: T.Buffer((128, 32), dtype),
    ) -> None:
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([128])
        tiles = T.alloc_buffer((128, 32), "uint32", scope="shared", align=1024)
        sums = T.alloc_local((32,), dtype)
        fragments = T.alloc_local((16,), "uint32")
        for i in T.unroll(32):
            tiles[t, i] = Tiles[t, i]
            sums[i] = C[t, i]
            ops.pin(sums[i])
        for i in T.unroll(16):
            fragments[i] = Held[t, i]
            ops.pin(fragments[i])
        ops.fence_async_proxy()
        T.cuda.cta_sync()
        ops.wgmma_fence()
        for k in T.unroll(4):
            a = ops.wgmma_descriptor(ops.shared_address(tiles) + k * a_step, 16, 1024)
            b = ops.wgmma_descriptor(ops.shared_address(tiles.ptr_to([64, 0])) + k * b_step, 16, 1024)
            multiply(sums, a, [fragments[4 * k + i] for i in range(4)], b, k > 0)
        ops.wgmma_commit()
        ops.wgmma_wait(0)
        for i in T.unroll(32):
            ops.pin(sums[i])
            C[t, i] = sums[i]

    a = small(a_type, np.empty((64, 32)))
    b = small(b_type, np.empty((1, 64, 32)))[0]  # another shape draws other numbers
    left, right = elements(a_type, a), elements(b_type, b)
    expected = (left.T if transpose_a else left) @ (right if transpose_b else right.T)
    tiles, c = np.concatenate([swizzled(a), swizzled(b)]), np.full((128, 32), 7, dtype)
    run(product, tiles, to_fragments(a.reshape(4, 16, 32), 2).reshape(128, 16), c)
    assert_same(c, to_sums(expected.reshape(4, 16, 64)))


_PROTOCOL = (ops.wgmma_fence, ops.wgmma_commit, ops.wgmma_wait)
for _a, _b in FLOAT_PAIRS:
    covers(ops.wgmma, *_PROTOCOL)(partial(_warpgroup_product, a_type=_a, b_type=_b))
ops.wgmma.scenario(partial(_warpgroup_product, a_type="f16", b_type="f16", transpose_a=True))
ops.wgmma.scenario(partial(_warpgroup_product, a_type="bf16", b_type="bf16", transpose_b=True))
ops.wgmma_int8.scenario(partial(_warpgroup_product, a_type="s8", b_type="s8"))
for _a, _transpose in (("f16", False), ("bf16", True)):
    ops.wgmma_from_registers.scenario(
        partial(_warpgroup_product, a_type=_a, b_type=_a, transpose_b=_transpose, held=True)
    )
