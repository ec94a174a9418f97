"""The least time that a reference GPU could take. A bound from data sheets, never a measurement."""

from dataclasses import dataclass, replace

from tirx_cuda.arch import Arch
from tirx_cuda.timing.gpus import Gpu


@dataclass(frozen=True)
class ReferenceGPU:
    name: str
    gigabytes_per_second: float
    half_teraflops: float  # dense, on tensor cores, with float32 accumulation

    def bound_us(self, bytes_moved: int, flops: int = 0) -> float:
        return max(bytes_moved / self.gigabytes_per_second / 1e3, flops / self.half_teraflops / 1e6)


_BY_CAPABILITY = {
    75: ReferenceGPU("T4", 320, 65),
    80: ReferenceGPU("A100 SXM 80GB", 2039, 312),
    86: ReferenceGPU("RTX 3090", 936, 71),
    89: ReferenceGPU("RTX 4090", 1008, 165),
    90: ReferenceGPU("H100 SXM", 3350, 989),
    100: ReferenceGPU("B200", 8000, 2250),
    120: ReferenceGPU("RTX 5090", 1792, 209),
}


def of(gpu: Gpu) -> ReferenceGPU:
    """One that has estimates. An H200 is an H100 with faster memory."""
    return replace(reference_gpu(gpu.arch), gigabytes_per_second=gpu.dram_rate)


def reference_gpu(arch: Arch) -> ReferenceGPU:
    """A well-known GPU of this architecture, or else of the nearest one before it."""
    return _BY_CAPABILITY[max(known for known in _BY_CAPABILITY if known <= arch.capability)]
