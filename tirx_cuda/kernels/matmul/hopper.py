"""GEMM for sm_90a: one thread feeds two wgmma warpgroups by TMA, and each block stays for many tiles."""

from tvm.tirx.script import builder as T

from tirx_cuda.intrinsics.barriers import cluster_barrier
from tirx_cuda.intrinsics.wgmma import wgmma, wgmma_commit, wgmma_fence, wgmma_int8, wgmma_wait
from tirx_cuda.kernels.matmul.results import Corner
from tirx_cuda.kernels.matmul.spec import GemmSpec, Parameters
from tirx_cuda.kernels.parts import pipeline
from tirx_cuda.kernels.parts.language import (
    SWIZZLE_ALIGNMENT,
    Expr,
    assign,
    ceil_div,
    do,
    integers,
    launch,
    loop,
    shared_memory,
    template,
    variable,
    when,
)
from tirx_cuda.kernels.parts.matrices import PANEL
from tirx_cuda.kernels.parts.pipeline import CONSUMER_WARPS, GROUP_ROWS, GROUP_WARPS, Cursor, Pipeline
from tirx_cuda.kernels.parts.shared_tile import STEP
from tirx_cuda.kernels.parts.sums import STAGING, STAGING_BYTES, Sums, finish_stores


@template
def gemm_wgmma(spec: GemmSpec) -> None:
    config, p = spec.config, Parameters(spec)
    (processors,) = integers("processors")
    cluster, out = config.cluster, p.results.out
    a_map = p.a.matrices.tensor_map(p.a.shape, p.a.tile.box_rows())
    b_map = p.b.matrices.tensor_map(p.b.shape, p.b.tile.box_rows(cluster))
    out_map = out.tensor_map((p.batches, p.m, p.n), STAGING.rows) if out and spec.out_vector == 8 else None

    clusters = T.min(p.tiles, processors // cluster)
    block, warp, lane = launch(clusters * cluster, pipeline.WARPS, cluster)
    rank, k_tiles = block % cluster, ceil_div(p.k, spec.block_k)
    shared = shared_memory(config.shared_bytes - SWIZZLE_ALIGNMENT, SWIZZLE_ALIGNMENT)
    staging = shared + config.stages * p.stage_bytes
    ring = Pipeline(shared, p.stage_bytes, config.stages, staging + CONSUMER_WARPS * STAGING_BYTES, cluster)
    pipeline.set_up(warp, lane, ring)

    def produce(cursor: Cursor, batch: Expr, row: Expr, column: Expr) -> None:
        with loop(0, k_tiles) as k:
            buffer, full = cursor.produce()
            a, b = p.stage(buffer)
            itemsize, depth = p.a.matrices.itemsize, k * spec.block_k
            a.load_by_tma(a_map, p.a.index(batch, row + rank * config.block_m, depth)[::-1], itemsize, full)
            b.load_by_tma(b_map, p.b.index(batch, column, depth)[::-1], itemsize, full, rank, cluster)

    def multiply(sums: Sums, buffer: Expr, first_row: Expr, accumulate: Expr) -> None:
        a, b = p.stage(buffer)
        do(wgmma_fence())
        for step in range(PANEL // STEP):
            operands = (
                sums.all,
                a.descriptor(first_row, step),
                b.descriptor(0, step),
                step > 0 or accumulate,
            )
            types = (spec.a.kind, spec.b.kind, not a.k_major, not b.k_major)
            do(wgmma_int8(*operands) if spec.a.kind == "s8" else wgmma(*operands, *types))
        do(wgmma_commit())

    def consume(cursor: Cursor, sums: Sums, first_row: Expr) -> None:
        """One group stays in flight, so a stage is released while the next is being multiplied."""
        previous = variable("previous", 0)
        sums.pin()
        with loop(0, k_tiles) as k:
            buffer, stage = cursor.consume()
            multiply(sums, buffer, first_row, k > 0)
            do(wgmma_wait(1))
            with when(k > 0):
                cursor.release(previous, lane)
            assign(previous, stage)
        do(wgmma_wait())
        sums.pin()
        cursor.release(previous, lane)

    def consume_promoting(cursor: Cursor, sums: Sums, first_row: Expr) -> None:
        """The other warpgroup keeps the tensor cores busy while this one adds."""
        partial = Sums("partial", lane, sums.rows, sums.columns)
        sums.clear()
        with loop(0, k_tiles):
            buffer, stage = cursor.consume()
            partial.pin()
            multiply(partial, buffer, first_row, False)
            do(wgmma_wait())
            partial.pin()
            cursor.release(stage, lane)
            sums.add(partial)

    with pipeline.roles(warp) as (producer, consumer):
        with producer:
            cursor = Cursor(ring)
            with loop(block // cluster, p.tiles, clusters) as tile:
                produce(cursor, *p.locate(tile))
        with consumer as own:
            cursor, sums = Cursor(ring), Sums("sums", lane, 16, config.block_n, spec.sum_dtype)
            with loop(block // cluster, p.tiles, clusters) as tile:
                (consume_promoting if spec.promotes else consume)(
                    cursor, sums, own // GROUP_WARPS * GROUP_ROWS
                )
                batch, row, column = p.locate(tile)
                corner = Corner(batch, row + rank * config.block_m + own * 16, column)
                if out_map is None:
                    p.results.store(sums, corner)
                else:
                    p.results.store_by_tma(sums, corner, staging + own * STAGING_BYTES, out_map)
            finish_stores(lane)
    if cluster > 1:  # a block must outlive its partner's arrivals at its barriers
        do(cluster_barrier())
