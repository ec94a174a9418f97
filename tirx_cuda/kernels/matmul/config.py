"""Tile shapes: the default for a problem, and the autotuner's candidates."""

from dataclasses import dataclass, replace
from typing import Literal

from tirx_cuda.arch import Arch
from tirx_cuda.intrinsics import tcgen05
from tirx_cuda.tile.tensors import PANEL

SKINNY_ROWS = 64
_BESIDE_STAGES = 33 * 1024  # bytes of shared memory, for barriers and for staging the result
_FEWEST_TILES_IN_A_SPLIT = 4  # of K: fewer would not fill the pipeline


@dataclass(frozen=True)
class GemmConfig:
    """How a GEMM is cut up. A block computes `block_m` x `block_n` sums, 128 bytes of K at a time."""

    template: Literal["mma", "wgmma", "tcgen05"]
    block_m: int
    block_n: int
    stages: int
    cluster: int = 1  # not mma: 2 makes a pair of blocks share each tile of B
    splits: int = 1  # mma: this many blocks share K, and a second kernel adds up their sums

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.block_m + self.block_n) * PANEL + _BESIDE_STAGES * (self.template != "mma")


@dataclass(frozen=True)
class Problem:
    """What the choice of a configuration depends on."""

    batch: int
    m: int
    n: int
    k_tiles: int
    kind: str  # the instruction's type: f16, bf16, tf32, e4m3, e5m2, s8; or f32 for no tensor cores
    arch: Arch
    processors: int  # SMs

    @property
    def holds_two_sums(self) -> bool:
        """Whether a thread needs about twice the registers for each sum, which halves the largest tile."""
        return self.kind in ("e4m3", "e5m2", "f32")

    @property
    def templates(self) -> tuple[str, ...]:
        """Those that can serve it."""
        if self.kind != "f32" and self.arch.has("sm_90a"):
            return "mma", "wgmma"
        targets = tcgen05.INT8_TARGETS if self.kind == "s8" else tcgen05.TARGETS
        return ("mma", "tcgen05") if self.kind != "f32" and any(map(self.arch.has, targets)) else ("mma",)

    @property
    def widens_fp8(self) -> bool:
        """For sm_90 to sm_110 ptxas turns an fp8 `mma.sync` into f16 ones, which take more registers."""
        return self.kind in ("e4m3", "e5m2") and 90 <= self.arch.capability < 120


def why_not(config: GemmConfig, problem: Problem) -> str | None:
    """The reason that a configuration cannot serve a problem, if there is one."""
    is_specialised = config.template != "mma"
    is_narrow = problem.holds_two_sums and config.template != "tcgen05"
    allowed = {
        "template": problem.templates,
        "block_m": (128,) if is_specialised else (16, 32, 64) if problem.widens_fp8 else (16, 32, 64, 128),
        "block_n": (64, 128) if is_narrow else (64, 128, 256),
        "stages": range(2, 9),
        "cluster": (1, 2) if is_specialised else (1,),
        "splits": (1,) if is_specialised else range(1, 65),
    }
    for name, choices in allowed.items():
        value = getattr(config, name)
        if type(value) is not type(choices[0]) or value not in choices:
            listed = (
                f"{choices[0]} to {choices[-1]}"
                if isinstance(choices, range)
                else " or ".join(map(str, choices))
            )
            return f"{name} must be {listed} for {problem.kind} on {problem.arch}, not {value!r}"
    if config.shared_bytes > problem.arch.shared_per_block:
        return f"it needs {config.shared_bytes} bytes of shared memory, more than {problem.arch} has"
    return None


def default(problem: Problem) -> GemmConfig:
    """M matters only through three thresholds, so that a new M seldom means a new kernel."""
    if problem.m <= SKINNY_ROWS:
        return _skinny(problem, 128, waves=2)
    # The widest tile reads the fewest bytes, but is worth it only if there are enough to go round.
    wide_tiles = problem.batch * -(-problem.m // 128) * -(-problem.n // 256)
    widest = 256 if problem.n > 128 and 2 * wide_tiles > problem.processors else 128
    return next(c for c in _wide_configs() if c.block_n <= widest and not why_not(c, problem))


def candidates(problem: Problem) -> list[GemmConfig]:
    skinny = [_skinny(problem, block_n, waves) for block_n in (64, 128) for waves in (0, 1, 2, 4)]
    found = [default(problem), *(skinny if problem.m <= 4 * SKINNY_ROWS else ()), *_wide_configs()]
    return [config for config in dict.fromkeys(found) if not why_not(config, problem)]


def _wide_configs() -> list[GemmConfig]:
    """The best for a large problem comes first."""
    specialised = [
        GemmConfig(template, 128, n, stages, cluster)
        for template in ("wgmma", "tcgen05")
        for n, stages in ((256, 4), (128, 6), (64, 8))
        for cluster in (2, 1)
    ]
    shapes = ((128, 256, 3), (128, 128, 4), (128, 128, 3), (128, 128, 2), (64, 128, 3), (64, 64, 4))
    return [*specialised, *(GemmConfig("mma", *shape) for shape in shapes)]


def _skinny(problem: Problem, block_n: int, waves: int) -> GemmConfig:
    """Few rows make few tiles, so K is split until every SM has `waves` blocks reading B."""
    config = GemmConfig("mma", 16 if problem.m <= 16 else SKINNY_ROWS, block_n, stages=4)
    tiles = problem.batch * -(-problem.m // config.block_m) * -(-problem.n // block_n)
    splits = min(waves * problem.processors // tiles, problem.k_tiles // _FEWEST_TILES_IN_A_SPLIT, 64)
    return replace(config, splits=max(1, splits))
