"""Estimates of the launches that a call makes in the emulator, which follows only a sample of each."""

import functools
from collections.abc import Callable

from tirx_cuda.arch import get_arch
from tirx_cuda.compiler import toolkit
from tirx_cuda.emulator.sampling.sample import Extent, Sample, Shape
from tirx_cuda.emulator.sampling.sampler import Sampler
from tirx_cuda.errors import ArchError
from tirx_cuda.timing import demand, sass
from tirx_cuda.timing.estimate import LaunchEstimate, estimates_of
from tirx_cuda.timing.gpus import Gpu

Blank = Callable[[Extent], str | None]  # names memory whose integers have no values


def estimates(call: Callable[[], object], gpu: Gpu, blank: Blank = lambda _: None) -> list[LaunchEstimate]:
    samples = samples_of(call, gpu, blank)
    return estimates_of([demand.analyse(each, listing_of(each.shape), gpu) for each in samples], gpu)


def samples_of(call: Callable[[], object], gpu: Gpu, blank: Blank = lambda _: None) -> list[Sample]:
    def concurrent(shape: Shape) -> int:
        if get_arch(shape.arch).capability != gpu.arch.capability:
            raise ArchError(f"{shape.entry} was built for {shape.arch}; build it for {gpu.name}'s {gpu.arch}")
        return demand.concurrent_clusters(gpu, shape)

    sampler = Sampler(concurrent, blank)
    with sampler.taking_over():
        call()
    return sampler.samples


def listing_of(shape: Shape) -> str:
    return _listing(shape.cubin, shape.entry)


@functools.lru_cache(maxsize=64)
def _listing(cubin: bytes, entry: str) -> str:
    symbol, _ = sass.symbol_and_registers(cubin, entry)
    return toolkit.disassemble(cubin, *sass.OPTIONS, f"--cuda-function-index={symbol}")
