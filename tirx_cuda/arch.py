"""GPU architectures and their limits.

Limits are those of the CUDA Programming Guide's "Technical Specifications per Compute Capability"
and of `cuda_occupancy.h`.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from .errors import ArchError  # relative, since the runtime's wheel ships this file too

KIB = 1024
WARP_SIZE = 32
CHUNK = 16  # bytes: a thread's widest access, and the unit of every asynchronous copy
MAX_THREADS_PER_BLOCK = 1024
MOST_IN_CLUSTER = 8  # blocks, on any GPU that has clusters
REGISTERS_PER_SM = 65536
TENSOR_COLUMNS = 512  # of an SM's tensor memory
DEFAULT_ARCH = "sm_90a"

# compute capability: threads, blocks and KiB of shared memory that one SM holds
_LIMITS = {
    75: (1024, 16, 64),
    80: (2048, 32, 164),
    86: (1536, 16, 100),
    87: (1536, 16, 164),
    89: (1536, 24, 100),
    90: (2048, 32, 228),
    100: (2048, 32, 228),
    103: (2048, 32, 228),
    110: (1536, 24, 228),
    120: (1536, 24, 100),
    121: (1536, 24, 100),
}
_TEGRA = (87, 110)
# compute capability: SMs, GiB of memory and MiB of L2 cache of a well-known GPU that has it
_USUAL_SIZES = {
    75: (40, 16, 4),  # T4
    80: (108, 80, 40),  # A100
    86: (82, 24, 6),  # RTX 3090
    87: (16, 64, 4),  # Jetson AGX Orin
    89: (128, 24, 72),  # RTX 4090
    90: (132, 80, 50),  # H100 SXM
    100: (148, 180, 126),  # B200
    120: (170, 32, 96),  # RTX 5090
}


@dataclass(frozen=True)
class Arch:
    """A compilation target such as `sm_80` or `sm_90a`."""

    capability: int
    suffix: str  # "a": features of this chip alone; "f": features of its family; "": portable
    threads_per_sm: int
    blocks_per_sm: int
    shared_per_sm: int

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return f"sm_{self.capability}{self.suffix}"

    @property
    def reserved_shared(self) -> int:
        """Bytes of shared memory that the driver keeps for each block."""
        return KIB if self.capability >= 80 else 0

    @property
    def shared_per_block(self) -> int:
        """The most shared memory, in bytes, that a block can opt in to."""
        return self.shared_per_sm - self.reserved_shared

    @property
    def usual_sizes(self) -> tuple[int, int, int]:
        """The SMs, GiB of memory and MiB of L2 cache to assume where there is no GPU."""
        return _USUAL_SIZES[max(known for known in _USUAL_SIZES if known <= self.capability)]

    def has(self, need: "str | Arch") -> bool:
        """Whether code that needs `need` can be built for this target (PTX ISA, `.target`)."""
        need = parse_arch(need)
        if need.suffix == "a":
            return self == need
        if need.suffix == "f" and not (self.suffix and self.capability // 10 == need.capability // 10):
            return False
        return self.capability >= need.capability

    def runs_on(self, capability: int) -> bool:
        """Whether a GPU can load this target's cubins (Programming Guide, "Binary Compatibility")."""
        if self.suffix == "a" or self.capability in _TEGRA or capability in _TEGRA:
            return capability == self.capability
        return capability // 10 == self.capability // 10 and capability >= self.capability

    def occupancy(self, threads: int, registers: int, shared_bytes: int) -> float:
        """The share of an SM's warp slots that blocks of this size can fill."""
        warps = -(-threads // WARP_SIZE)
        # Registers are handed to a warp in units of 256, from one of the SM's four partitions.
        per_warp = -(-max(registers, 1) * WARP_SIZE // 256) * 256
        unit = 128 if self.capability >= 80 else 256  # bytes in which shared memory is handed out
        per_block = -(-(shared_bytes + self.reserved_shared) // unit) * unit
        blocks = min(
            self.blocks_per_sm,
            self.threads_per_sm // (warps * WARP_SIZE),
            REGISTERS_PER_SM // 4 // per_warp * 4 // warps,
            self.shared_per_sm // max(per_block, 1),
        )
        return blocks * warps * WARP_SIZE / self.threads_per_sm


def _suffixes(capability: int) -> tuple[str, ...]:
    return ("", "a", "f") if capability >= 100 else ("", "a") if capability == 90 else ("",)


ARCHS = {
    f"sm_{capability}{suffix}": Arch(capability, suffix, threads, blocks, shared * KIB)
    for capability, (threads, blocks, shared) in _LIMITS.items()
    for suffix in _suffixes(capability)
}


def get_arch(name: str | Arch) -> Arch:
    """The architecture called `name`."""
    if isinstance(name, Arch):
        return name
    if not isinstance(name, str) or name not in ARCHS:
        raise ArchError(f"unknown architecture {name!r}; choose one of {', '.join(ARCHS)}")
    return ARCHS[name]


def best_for(capability: int, archs: Iterable[Arch] = ARCHS.values()) -> Arch | None:
    """The newest and most specific of these targets whose cubins a GPU can run."""
    usable = (arch for arch in archs if arch.runs_on(capability))
    return max(usable, key=lambda arch: (arch.capability, ("", "f", "a").index(arch.suffix)), default=None)


def parse_arch(name: str | Arch) -> Arch:
    """Like `get_arch`, but also for chips that we do not build for, which take the nearest limits.

    An intrinsic may date from `sm_53`, and stock `tvm.compile` may target anything.
    """
    match = re.fullmatch(r"sm_([3-9]\d|1\d\d)([af]?)", name) if isinstance(name, str) else None
    if match is None or name in ARCHS:
        return get_arch(name)
    capability = int(match[1])
    if match[2] not in _suffixes(capability):
        return get_arch(name)
    threads, blocks, shared = _LIMITS[min(_LIMITS, key=lambda known: abs(known - capability))]
    return Arch(capability, match[2], threads, blocks, shared * KIB)
