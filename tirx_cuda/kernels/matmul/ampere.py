"""GEMM for sm_80 and later: a ring of `cp.async` stages feeds `ldmatrix` and `mma.sync`."""

from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.kernels.matmul.spec import GemmSpec, Parameters
from tirx_cuda.tile.block import SWIZZLE_ALIGNMENT
from tirx_cuda.tile.copies import Copier, await_copies, commit_copies
from tirx_cuda.tile.language import Expr, assign, ceil_div, integers, keep, loop, template, variable
from tirx_cuda.tile.schedule import Divisor
from tirx_cuda.tile.tensors import PANEL
from tirx_cuda.tile.warp_products import warp_product


@template
def gemm_mma(spec: GemmSpec) -> None:
    """With `splits` above 1, `out` has that many matrices for each product, each over a part of K."""
    config, p, (splits,) = spec.config, Parameters(spec), integers("splits")
    schedule = tile.Schedule((p.batches, p.m, p.n), p.tile)
    tiles, span = (
        Divisor(schedule.count),
        T.Bind(ceil_div(ceil_div(p.k, spec.block_k), splits) * spec.block_k),
    )
    tile.launch_early()
    T.device_entry()
    number, block = T.cta_id([schedule.count * splits]), tile.Block(config.warps, across=4)
    block.await_previous_launch()
    split, number = tiles.divide(number)
    a, b = (tile.SharedTile(operand.box, operand.tensor.dtype, base=0) for operand in (p.a, p.b))
    stage_bytes, last = a.size + b.size, (config.stages - 1) * (a.size + b.size)
    ring = block.reserve(last + stage_bytes, SWIZZLE_ALIGNMENT)

    batch, row, column = schedule.corner(number)
    k_start = keep("k_start", split * span)
    k_left = variable("k_left", T.min(p.k - k_start, span))  # of what is not yet being copied
    k_tiles = keep("k_tiles", ceil_div(T.max(k_left, 0), spec.block_k))
    sides = [(p.a, row, p.m), (p.b, column, p.n)]
    copiers = [Copier(operand.tensor, operand.corner(batch, first, k_start)) for operand, first, _ in sides]

    def stage(offset: Expr) -> tuple[tile.SharedTile, tile.SharedTile]:
        return a.at(ring + offset), b.at(ring + offset + a.size)

    def fetch(offset: Expr) -> None:
        for (operand, first, extent), copier, shared in zip(sides, copiers, stage(offset), strict=True):
            copier.copy(shared, *operand.stored(extent - first, k_left))
            copier.move(*operand.stored(0, spec.block_k))
        assign(k_left, k_left - spec.block_k)
        commit_copies()

    sums = tile.zeros((config.block_m, config.block_n), spec.sum_dtype)
    partial = tile.zeros(sums) if spec.promotes else sums
    product = warp_product(partial, (spec.a.kind, spec.b.kind))
    steps = PANEL // product.step_bytes

    with loop(0, config.stages - 1) as filling:
        fetch(filling * stage_bytes)
    reading, writing = variable("reading", 0), variable("writing", last)
    await_copies(config.stages - 2)
    product.load(0, *p.factors(*stage(reading)), 0)

    # Each step multiplies what the last one loaded, so the barrier falls before the tile's last step.
    with loop(0, k_tiles):
        for step in range(steps):
            if step == steps - 1:
                await_copies(config.stages - 2)
                assign(writing, reading)
                assign(reading, T.Select(reading == last, 0, reading + stage_bytes))
            product.load((step + 1) % 2, *p.factors(*stage(reading)), (step + 1) % steps)
            if step == 0:
                fetch(writing)
            product.multiply(step % 2)
        if spec.promotes:
            sums += partial
            partial.assign(0)
    await_copies(is_barrier=False)
    p.results.store((split * p.batches + batch, row, column), sums, config)
