"""GEMM for sm_80 and later: a ring of `cp.async` stages feeds `ldmatrix` and `mma.sync`."""

from tvm.tirx.script import builder as T

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.intrinsics.copies import cp_async_commit, cp_async_wait
from tirx_cuda.kernels.matmul.products import Float32Units, TensorCores
from tirx_cuda.kernels.matmul.results import Corner
from tirx_cuda.kernels.matmul.spec import GemmSpec, Parameters
from tirx_cuda.kernels.parts.language import (
    Expr,
    assign,
    ceil_div,
    divide,
    do,
    integers,
    keep,
    launch,
    loop,
    shared_memory,
    template,
    variable,
)
from tirx_cuda.kernels.parts.shared_tile import Copier
from tirx_cuda.kernels.parts.sums import Sums


@template
def gemm_mma(spec: GemmSpec) -> None:
    """With `splits` above 1, `out` has that many matrices for each product, each over a part of K."""
    config, p = spec.config, Parameters(spec)
    (splits,) = integers("splits")
    warps_m, warps_n = config.warps
    block, warp, lane = launch(p.tiles * splits, warps_m * warps_n)
    shared = shared_memory(config.shared_bytes)
    thread, threads = warp * WARP_SIZE + lane, warps_m * warps_n * WARP_SIZE

    split, tile = divide(block, p.tiles)
    batch, row, column = p.locate(tile)
    span = ceil_div(ceil_div(p.k, spec.block_k), splits) * spec.block_k
    k_start = keep("k_start", split * span)
    k_left = variable("k_left", T.min(p.k - k_start, span))  # of what is not yet being copied
    k_tiles = keep("k_tiles", ceil_div(T.max(k_left, 0), spec.block_k))
    copiers = [
        Copier(
            operand.matrices, operand.matrices.offset(*operand.index(batch, first, k_start)), thread, threads
        )
        for operand, first in ((p.a, row), (p.b, column))
    ]

    def fetch(stage: Expr) -> None:
        lefts = (p.m - row, p.n - column)
        for operand, copier, tile, left in zip(
            (p.a, p.b), copiers, p.stage(shared + stage), lefts, strict=True
        ):
            copier.copy(tile, *operand.stored(left, k_left))
            copier.move(*operand.stored(0, spec.block_k))
        assign(k_left, k_left - spec.block_k)
        do(cp_async_commit())

    def await_stage() -> None:
        do(cp_async_wait(config.stages - 2))
        do(T.cuda.cta_sync())

    shape = (config.block_m // warps_m, config.block_n // warps_n)
    warp_row, warp_column = warp // warps_n * shape[0], warp % warps_n * shape[1]
    sums = Sums("sums", lane, *shape, spec.sum_dtype)
    partial = Sums("partial", lane, *shape) if spec.promotes else sums
    product = (Float32Units if spec.a.kind == "f32" else TensorCores)(spec, partial, warp_row, warp_column)

    with loop(0, config.stages - 1) as stage:
        fetch(stage * p.stage_bytes)
    reading, writing = variable("reading", 0), variable("writing", (config.stages - 1) * p.stage_bytes)
    await_stage()
    product.load(0, *p.stage(shared + reading), 0)

    # Each step multiplies what the last one loaded, so the barrier falls before the tile's last step.
    with loop(0, k_tiles):
        for step in range(product.steps):
            if step == product.steps - 1:
                await_stage()
                assign(writing, reading)
                assign(
                    reading,
                    T.Select(reading == (config.stages - 1) * p.stage_bytes, 0, reading + p.stage_bytes),
                )
            product.load((step + 1) % 2, *p.stage(shared + reading), (step + 1) % product.steps)
            if step == 0:
                fetch(writing)
            product.multiply(step % 2)
        if spec.promotes:
            sums.add(partial)
            partial.clear()
    do(cp_async_wait())

    p.results.store(sums, Corner(split * p.batches + batch, row + warp_row, column + warp_column))
