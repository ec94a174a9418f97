"""The GPUs that can be estimated for: their SXM parts.

Sizes, clocks and rates are from NVIDIA's data sheets and the Programming Guide's table of instruction
throughput. What kernels really attain is in fitted.py.
"""

from dataclasses import dataclass

from tirx_cuda.arch import Arch, get_arch
from tirx_cuda.errors import ArchError


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: Arch
    groups: tuple[int, ...]  # SMs in each GPC, within which a cluster must lie; chips differ a little
    gigahertz: float  # boost
    dram_rate: float  # bytes per nanosecond, at the pins
    l2_bytes: int
    l2_rate: float  # bytes per cycle
    tensor_rate: int  # multiply-adds of 16 bits per SM and cycle
    warp_tensor_rate: int  # the same through mma.sync, which newer GPUs run more slowly
    fma_cycles: int  # for which a float32 instruction holds its pipe
    fp64_cycles: int

    @property
    def processors(self) -> int:
        return sum(self.groups)


_AMPERE = get_arch("sm_80"), (16, 16, 16, 16, 16, 14, 14), 1.41
_HOPPER = get_arch("sm_90a"), (18, 18, 16, 16, 16, 16, 16, 16), 1.98
_BLACKWELL = get_arch("sm_100a"), (20, 20, 18, 18, 18, 18, 18, 18), 1.965
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", *_AMPERE, 2039, 40 << 20, 5120, 1024, 1024, 2, 4),
        Gpu("H100", *_HOPPER, 3350, 50 << 20, 5120, 2048, 1280, 1, 2),
        Gpu("H200", *_HOPPER, 4800, 50 << 20, 5120, 2048, 1280, 1, 2),
        Gpu("B200", *_BLACKWELL, 8000, 126 << 20, 10240, 4096, 1024, 1, 2),
    )
}

# In cycles. These are round figures from published microbenchmarks of these GPUs, and are the same for all.
MEMORY_LATENCY = 700  # of a load from DRAM
L2_LATENCY = 260
L1_LATENCY = 32
BARRIER_LATENCY = 40  # from the last arrival until those who wait go on
COPY_LATENCY = 200  # that an asynchronous copy adds to memory's
TENSOR_LATENCY = 80  # from the end of an asynchronous product until its result can be read
PORT_RATE = 64  # bytes per cycle between an SM and L2


def get_gpu(name: str) -> Gpu:
    if not isinstance(name, str) or name.upper() not in GPUS:
        raise ArchError(f"there is no estimate for the GPU {name!r}; choose one of {', '.join(GPUS)}")
    return GPUS[name.upper()]


def like(arch: Arch) -> Gpu | None:
    """The first that has this compute capability."""
    return next((gpu for gpu in GPUS.values() if gpu.arch.capability == arch.capability), None)
