"""Tile shapes: the default for a problem, and the autotuner's candidates."""

from dataclasses import dataclass
from typing import Literal

from tirx_cuda.arch import Arch

FEW_QUERIES = 64
_FEWEST_KEYS_IN_A_SPLIT = 256


@dataclass(frozen=True)
class AttentionConfig:
    """How attention is cut up. A block takes `block_m` queries through the keys, `block_n` at a time."""

    template: Literal["mma", "wgmma"]
    block_m: int
    block_n: int
    splits: int = 1  # mma, not causal: this many blocks share the keys, and a second kernel merges them


@dataclass(frozen=True)
class Problem:
    """What the choice of a configuration depends on."""

    heads: int  # over the whole batch
    queries: int
    keys: int
    head_dim: int
    causal: bool
    arch: Arch
    processors: int  # SMs


def _shapes(problem: Problem) -> list[AttentionConfig]:
    """Those that fit in registers. The best for a large problem comes first."""
    hopper = [AttentionConfig("wgmma", 128, 128)] if problem.arch.has("sm_90a") else []
    # 32 rows a warp halve the reads of K and V, but at head size 128 ptxas spills them for sm_100 and later.
    is_tight = problem.head_dim == 128 and problem.arch.has("sm_100")
    blocks = [*([] if is_tight else [(128, 64)]), (64, 64), (64, 128)]
    return [*hopper, *(AttentionConfig("mma", *block) for block in blocks)]


def why_not(config: AttentionConfig, problem: Problem) -> str | None:
    """The reason that a configuration cannot serve a problem, if there is one."""
    shapes = [(c.template, c.block_m, c.block_n) for c in _shapes(problem)]
    if (config.template, config.block_m, config.block_n) not in shapes:
        return f"(template, block_m, block_n) must be one of {shapes} on {problem.arch}"
    most = 64 if config.template == "mma" and not problem.causal else 1
    if type(config.splits) is not int or not 1 <= config.splits <= most:
        return "splits must be 1 to 64 for mma without a causal mask, and otherwise 1"
    return None


def default(problem: Problem) -> AttentionConfig:
    return _few_queries(problem, waves=2) if problem.queries <= FEW_QUERIES else _shapes(problem)[0]


def candidates(problem: Problem) -> list[AttentionConfig]:
    split = [_few_queries(problem, waves) for waves in (1, 2, 4)]
    return list(dict.fromkeys([default(problem), *split, *_shapes(problem)]))


def _few_queries(problem: Problem, waves: int) -> AttentionConfig:
    """Few queries make few tiles, so the keys are split until every SM has `waves` blocks reading them."""
    tiles = problem.heads * -(-problem.queries // FEW_QUERIES)
    splits = min(waves * problem.processors // tiles, problem.keys // _FEWEST_KEYS_IN_A_SPLIT, 64)
    return AttentionConfig("mma", FEW_QUERIES, 64, 1 if problem.causal else max(1, splits))
