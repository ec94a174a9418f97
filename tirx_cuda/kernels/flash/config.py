"""Tile shapes: the default for a problem, and the autotuner's candidates."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

from tirx_cuda.arch import KIB, TENSOR_COLUMNS, Arch
from tirx_cuda.intrinsics import tcgen05
from tirx_cuda.tile.transfers import PANEL_COLUMNS

MOST_WIDTH = 256  # of a block's result. Wider values are cut into parts.
MOST_SPLITS = 64
FEW_ROWS = 64
FEWEST_TILES_IN_A_SPLIT = 2

_FULL = 0.8  # of the SMs' places in all waves


@dataclass(frozen=True)
class AttentionConfig:
    """How attention is cut up. A block takes `block_m` rows through the keys, `block_n` at a time.

    A row is one head of one query, and a block's rows share a key head.
    """

    template: Literal["mma", "wgmma", "tcgen05"]
    block_m: int
    block_n: int
    splits: int = 1  # this many blocks share the keys, and a second kernel merges their results

    @property
    def teams(self) -> int:
        """On Blackwell, two tiles of rows take turns at the tensor cores."""
        return 2 if self.block_m == 256 else 1

    @property
    def warps(self) -> int:
        return 4 if self.template == "tcgen05" else self.block_m // 16


@dataclass(frozen=True)
class Problem:
    """What the choice of a configuration depends on."""

    sequences: int  # times key heads, and parts of the values
    rows: int  # of each, on average
    keys: int | None  # None if it must serve any length
    depth: int  # of a query, as it lies in shared memory
    width: int  # of a block's values
    is_plain: bool  # whether its scores need no registers for a mask or a function
    arch: Arch
    processors: int  # SMs

    @property
    def templates(self) -> tuple[str, ...]:
        """Those that can serve it, the best last."""
        newer = (
            "wgmma"
            if self.arch.has("sm_90a")
            else "tcgen05"
            if any(map(self.arch.has, tcgen05.TARGETS))
            else ""
        )
        return ("mma", newer) if newer else ("mma",)


def padded(columns: int) -> int:
    return -(-columns // PANEL_COLUMNS) * PANEL_COLUMNS


def stages(config: AttentionConfig, depth: int, width: int, arch: Arch) -> tuple[int, int, int] | None:
    """Of queries, keys and values: as many as fit and help."""
    sizes = config.block_m * depth, config.block_n * depth, config.block_n * padded(width)
    counts = [(2, 4, 4), (2, 3, 3)] * (config.block_m <= FEW_ROWS or config.template == "tcgen05") + [
        (2, 2, 2),
        (1, 2, 2),
        (1, 2, 1),
        (1, 1, 1),
    ]
    fitting = (
        each for each in counts if 2 * sum(map(int.__mul__, each, sizes)) + KIB <= arch.shared_per_block
    )
    return next(fitting, None)


def places(config: AttentionConfig, width: int) -> int:
    """For each team's scores, in tensor memory."""
    return min((TENSOR_COLUMNS // config.teams - width) // config.block_n, 2)


def why_not(config: AttentionConfig, problem: Problem) -> str | None:
    """The reason that a configuration cannot serve a problem, if there is one."""
    heights = {"wgmma": (64, 128, 192), "tcgen05": (64, 128, 256)}.get(config.template, (64, 128))
    allowed = {"template": problem.templates, "block_m": heights}
    for name, choices in allowed.items():
        if type(value := getattr(config, name)) is not type(choices[0]) or value not in choices:
            return f"{name} must be one of {choices} on {problem.arch}, not {value!r}"
    if type(config.block_n) is not int or config.block_n not in range(16, 257, 16):
        return "block_n must be a multiple of 16 up to 256"
    if type(config.splits) is not int or not 1 <= config.splits <= MOST_SPLITS:
        return f"splits must be 1 to {MOST_SPLITS}"
    if not stages(config, problem.depth, problem.width, problem.arch):
        return f"its tiles do not fit the shared memory of {problem.arch}"
    if config.template == "tcgen05":
        fits = config.block_n <= 128 and places(config, problem.width) > 0
        return None if fits else "its scores and results do not fit in tensor memory"
    held = problem.width // 2 + config.block_n * 3 // 4
    most = {64: 224, 128: 180 if config.template == "wgmma" else 136, 192: 112}[config.block_m]
    return None if held <= most else "its scores and results do not fit in registers"


@functools.lru_cache(maxsize=1024)
def candidates(problem: Problem) -> list[AttentionConfig]:
    """The default first."""
    shapes = _shapes(problem)
    first = replace(shapes[0], splits=_splits(problem, shapes[0]))
    splits = (
        replace(first, splits=min(count, MOST_SPLITS))
        for count in (1, 2 * first.splits, first.splits // 2 or 1)
    )
    return list(
        dict.fromkeys([first, *(replace(c, splits=_splits(problem, c)) for c in shapes[1:4]), *splits])
    )


def _shapes(problem: Problem) -> list[AttentionConfig]:
    """The tallest tile with enough rows and blocks, and then the widest that has two of every buffer."""
    template = problem.templates[-1]
    heights = {"mma": (128, 64), "wgmma": (192, 128, 64), "tcgen05": (256, 128, 64)}[template]
    widths = (64, 32, 16) if template == "mma" or not problem.is_plain else (128, 96, 80, 64, 32, 16)
    found = []
    for block_m in heights:
        tiles = problem.sequences * -(-problem.rows // block_m)
        is_tall = block_m > 128 and (
            tiles < problem.processors or (template == "wgmma" and problem.width > 64)
        )
        is_wasted = block_m > FEW_ROWS and (problem.rows <= block_m - 64 or is_tall)
        for block_n in widths:
            config = AttentionConfig(template, block_m, block_n)  # type: ignore[arg-type]
            if not why_not(config, problem):
                counts = stages(config, problem.depth, problem.width, problem.arch) or (0, 0, 0)
                has_one_place = template == "tcgen05" and places(config, problem.width) < 2
                found.append((is_wasted, counts[2] < 2, has_one_place, block_n < 64, config))
    return [each[-1] for each in sorted(found, key=lambda each: each[:-1])]


def _splits(problem: Problem, config: AttentionConfig) -> int:
    """The fewest that nearly fill their waves."""
    tiles, most = problem.sequences * -(-problem.rows // config.block_m), MOST_SPLITS
    if problem.keys is not None:
        most = min(most, max(problem.keys // config.block_n // (2 * FEWEST_TILES_IN_A_SPLIT), 1))
    if tiles >= problem.processors * (2 if problem.rows <= FEW_ROWS else 0.5):
        return 1

    def share(count: int) -> float:
        return min(count * tiles / (-(-count * tiles // problem.processors) * problem.processors), _FULL)

    return max(range(1, most + 1), key=share)
