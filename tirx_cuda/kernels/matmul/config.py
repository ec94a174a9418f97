"""How a GEMM can be cut up, and which ways can serve a problem."""

from dataclasses import dataclass
from typing import Any, Literal

from tirx_cuda.arch import KIB, MOST_IN_CLUSTER, TENSOR_COLUMNS, WARP_SIZE, Arch
from tirx_cuda.intrinsics import tcgen05
from tirx_cuda.tile.panels import scratch_bytes
from tirx_cuda.tile.tensor_memory import LANES, SCALE_BYTES
from tirx_cuda.tile.tensors import PANEL
from tirx_cuda.tile.transfers import STAGING_BYTES

MOST_GROUPS = 1024
MOST_SCALE_WORDS = 4  # for one row of a stage


@dataclass(frozen=True)
class GemmConfig:
    """How a GEMM is cut up. A block computes `block_m` x `block_n` sums, 128 bytes of K at a time."""

    template: Literal["mma", "wgmma", "tcgen05"]
    block_m: int
    block_n: int
    stages: int
    cluster: int = 1  # not mma: so many blocks along M share each tile of B. For tcgen05 each two are a pair.
    splits: int = 1  # so many blocks share K. Their cluster adds up their sums, or for mma a second kernel.
    cluster_n: int = 1  # not mma: so many blocks along N share each tile of A
    swap: bool = False  # not mma: it computes the transpose, so M and N change places in all of the above
    pingpong: bool = False  # wgmma: each of two warpgroups has its own tiles, and they multiply in turn

    @property
    def warps(self) -> int:
        """That share a tile."""
        is_small = self.pingpong or self.block_m < (64 if self.template == "mma" else 128)
        return 4 if is_small else 12 if self.block_m == 192 else 8

    @property
    def own_sums(self) -> int:
        """In one thread."""
        return self.block_m * self.block_n // (self.warps * WARP_SIZE)

    @property
    def cluster_splits(self) -> int:
        return 1 if self.template == "mma" else self.splits

    @property
    def blocks(self) -> int:
        """In a cluster."""
        return self.cluster * self.cluster_n * self.cluster_splits

    @property
    def panel(self) -> int:
        """The most columns that a warp finishes at once, unless they leave by TMA."""
        return 16 if self.swap else 32 if self.cluster_splits > 1 else PANEL // 2

    @property
    def scratch_bytes(self) -> int:
        return scratch_bytes(self.block_m, self.block_n, self.warps, self.panel, self.splits)

    @property
    def can_stage(self) -> bool:
        """Whether its results can leave by TMA."""
        return self.template != "mma" and self.splits == 1 and not self.swap and self.block_n >= PANEL // 2


@dataclass(frozen=True)
class Problem:
    """What the choice of a configuration depends on. Pairs are of A and B."""

    batch: int
    m: int
    n: int
    k_tiles: int
    kind: str  # the instruction's type: f16, bf16, tf32, e4m3, e5m2, e2m1, s8; or f32 for no tensor cores
    arch: Arch
    clusters: tuple[int, ...]  # that run at once, for each size from 1
    transposed: tuple[bool, bool] = (False, False)  # whether M or N is contiguous, and not K
    computed: tuple[bool, bool] = (False, False)  # whether threads make it
    scales: Literal["", "promoted", "hardware"] = ""  # how those along K are applied
    fine_scales: tuple[bool, bool] = (False, False)  # whether they differ within a tile's M or N
    groups: int = 0
    grain: int = 1  # columns that its epilogue must see together
    epilogue: int = 0  # about how many instructions that takes for each element

    @property
    def processors(self) -> int:
        return self.clusters[0]

    @property
    def templates(self) -> tuple[str, ...]:
        """Those that can serve it, the best last."""
        if self.scales == "hardware":
            return ("tcgen05",)
        if self.kind != "f32" and self.arch.has("sm_90a"):
            return "mma", "wgmma"
        targets = tcgen05.INT8_TARGETS if self.kind == "s8" else tcgen05.TARGETS
        return ("mma", "tcgen05") if self.kind != "f32" and any(map(self.arch.has, targets)) else ("mma",)

    @property
    def widens_fp8(self) -> bool:
        """For sm_90 to sm_110 ptxas turns an fp8 `mma.sync` into f16 ones, which take more registers."""
        return self.kind in ("e4m3", "e5m2") and 90 <= self.arch.capability < 120

    @property
    def has_loaders(self) -> bool:
        return any(self.computed) or self.scales == "hardware"

    def has_roles(self, config: GemmConfig) -> bool:
        """Whether it takes the warp-specialised kernel."""
        return config.template != "mma" or any((*self.computed, self.scales, self.groups))

    def promotes(self, config: GemmConfig) -> bool:
        """Whether each tile of K is added on in float32. Before Blackwell, fp8's sums keep only 14 bits."""
        is_coarse = config.template == "wgmma" or (config.template == "mma" and not self.widens_fp8)
        return self.scales == "promoted" or (self.kind in ("e4m3", "e5m2") and is_coarse)

    def stores_late(self, config: GemmConfig) -> bool:
        """Whether a result of halves can be stored during the next tile's products, with no second team."""
        is_plain = not (self.has_loaders or self.epilogue or self.groups or self.promotes(config))
        return (
            is_plain
            and config.template == "wgmma"
            and config.can_stage
            and config.own_sums <= (64 if config.warps == 12 else 128)
            and not config.pingpong
        )

    def is_paired(self, config: GemmConfig) -> bool:
        return (
            config.template == "tcgen05"
            and config.cluster > 1
            and config.block_m > 64
            and not self.has_loaders
        )

    def stage_bytes(self, config: GemmConfig) -> int:
        scales = (
            MOST_SCALE_WORDS * (1 + -(-config.block_n // LANES)) * SCALE_BYTES * (self.scales == "hardware")
        )
        return (config.block_m + (config.block_n >> self.is_paired(config))) * PANEL + scales

    def beside_stages(self, config: GemmConfig) -> int:
        """Bytes of shared memory: for barriers, and for a table of groups or for staging the result."""
        staging = config.warps * (1 + config.pingpong) * STAGING_BYTES * config.can_stage
        return (KIB + (9 * KIB if self.groups else staging)) * self.has_roles(config)


def _choices(config: GemmConfig, problem: Problem) -> dict[str, Any]:
    if config.template == "mma":
        is_tight = problem.widens_fp8 or problem.scales
        is_narrow = problem.kind in ("e4m3", "e5m2", "f32") or problem.has_roles(config)
        heights, widths = (16, 32, 64, 128)[: 3 if is_tight else 4], (64, 128, 256)[: 2 if is_narrow else 3]
        return {"block_m": heights, "block_n": widths, "splits": range(1, 65)}
    has_three = config.template == "wgmma" and not (config.pingpong or problem.has_loaders)  # warpgroups
    sharers = (1,) if any(problem.computed) else (1, 2, 4)
    return {
        "block_m": (128,) if problem.scales == "hardware" else (64, 128, *[192] * has_three, 256),
        "block_n": range(16, 257, 16),
        "cluster": sharers,
        "splits": range(1, MOST_IN_CLUSTER + 1),
        "cluster_n": sharers,
        "swap": (False, True),
        "pingpong": (False, True) if config.template == "wgmma" else (False,),
    }


def why_not(config: GemmConfig, problem: Problem) -> str | None:
    """The reason that a configuration cannot serve a problem, if there is one."""
    allowed: dict[str, Any] = {"template": problem.templates, "stages": range(2, 17)}
    allowed |= {"cluster": (1,), "cluster_n": (1,), "swap": (False,), "pingpong": (False,)}
    allowed |= _choices(config, problem) | ({"splits": (1,)} if problem.groups else {})
    for name, choices in allowed.items():
        value = getattr(config, name)
        if type(value) is not type(choices[0]) or value not in choices:
            listed = " or ".join(map(str, choices))
            if isinstance(choices, range):
                listed = f"{choices[0]} to {choices[-1]}" + f" in steps of {choices.step}" * (
                    choices.step > 1
                )
            return f"{name} must be {listed} for {problem.kind} on {problem.arch}, not {value!r}"
    stages = config.stages * problem.stage_bytes(config)
    if (needed := stages + problem.beside_stages(config)) > problem.arch.shared_per_block:
        return f"it needs {needed} bytes of shared memory, more than {problem.arch} has"
    if problem.grain > (16 if config.swap else config.block_n & -config.block_n) // (
        4 if config.template == "mma" else 1
    ):
        return f"the epilogue takes {problem.grain} columns together, which would lie in several warps"
    if config.template == "mma":
        return "a second kernel cannot run this epilogue" if config.splits > 1 and problem.grain > 1 else None
    is_plain = not (problem.has_loaders or problem.epilogue or problem.promotes(config) or config.splits > 1)
    most = 160 if is_plain and config.template == "wgmma" else 128
    if config.warps == 12:
        most = 64 if problem.promotes(config) else 96
    rules = {
        f"a cluster has at most {MOST_IN_CLUSTER} blocks": config.blocks <= MOST_IN_CLUSTER,
        f"a thread holds at most {most} sums": config.own_sums <= most,
        "each block's share of B is a multiple of 8 columns": config.block_n % (8 * config.cluster) == 0,
        "a pair takes int8 in 32s of columns": problem.kind != "s8"
        or config.block_n % 32 == 0
        or not problem.is_paired(config),
        "fp8 or scales leave no room for 256 rows": config.block_m < 256 or not problem.promotes(config),
        "a scale for each column leaves no room for over 64": config.block_n <= 64
        or not (problem.scales == "promoted" and problem.fine_scales[not config.swap]),
        "scales leave no room for over 128 columns": config.block_n <= 128
        or config.template == "wgmma"
        or not problem.promotes(config),
        "loaders leave wgmma 192 columns": config.block_n <= 192
        or config.template != "wgmma"
        or not problem.has_loaders,
        "split sums must fit in the stages": config.splits == 1 or config.scratch_bytes <= stages,
        "pingpong takes no splits, fp8, scales or computed operands": not config.pingpong
        or not (config.splits > 1 or problem.has_loaders or problem.promotes(config)),
    }
    return next((rule for rule, holds in rules.items() if not holds), None)


def accumulators(config: GemmConfig, has_scales: bool) -> int:
    """How many tensor memory holds, beside any scales."""
    columns = TENSOR_COLUMNS - 4 * MOST_SCALE_WORDS * 3 * has_scales
    return min(columns // (-(-config.block_m // LANES) * config.block_n), 4)
