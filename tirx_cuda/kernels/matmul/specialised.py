"""GEMM for sm_90a and Blackwell: one thread feeds two warpgroups by TMA, in persistent blocks."""

from tvm.tirx.script import builder as T

from tirx_cuda import tile
from tirx_cuda.kernels.matmul.spec import GemmSpec, Parameters
from tirx_cuda.tile.language import ceil_div, integers, loop, template


@template
def gemm_specialised(spec: GemmSpec) -> None:
    config, p, (processors,) = spec.config, Parameters(spec), integers("processors")
    a, b = tile.Boxes(p.a.tensor, p.a.box), tile.Boxes(p.b.tensor, p.b.box, shared_by=config.cluster)
    if spec.out_vector == 8:
        p.results.out = tile.staged(p.results.out)
    clusters, steps = T.min(p.schedule.count, processors // config.cluster), ceil_div(p.k, spec.block_k)

    T.device_entry()
    number = T.cta_id([clusters * config.cluster])
    block = tile.Block(warps=8, producer=True, cluster=config.cluster, instruction=config.template)
    ring, own_rows = tile.Pipeline(a, b, stages=config.stages), number % config.cluster * config.block_m

    with block.producer(), loop(number // config.cluster, p.schedule.count, clusters) as current:
        batch, row, column = p.schedule.corner(current)
        with loop(0, steps) as step:
            k = step * spec.block_k
            ring.load(a[p.a.corner(batch, row + own_rows, k)], b[p.b.corner(batch, column, k)])

    with block.consumers():
        products = tile.Accumulator((config.block_m, config.block_n), spec.sum_dtype)
        with loop(number // config.cluster, p.schedule.count, clusters) as current:
            sums = tile.zeros(products) if spec.promotes else products
            with loop(0, steps) as step:
                with ring.next() as stage:
                    accumulate = False if spec.promotes else step > 0
                    products.start_mma(*p.factors(*stage), accumulate, tf32=True)
                if spec.promotes:  # the other warpgroup keeps the tensor cores busy while this one adds
                    products.wait()
                    sums += products
            products.wait()
            batch, row, column = p.schedule.corner(current)
            p.results.store((batch, row + own_rows, column), sums)
