"""The default configuration for a problem, and the autotuner's candidates.

One formula gives the cycles of every configuration at once, from its waves, from what bounds a step along K,
and from what it reads of L2. DRAM is left out, since it costs them all the same.
"""

import functools
import itertools
import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from tirx_cuda.kernels.lengths import bucket
from tirx_cuda.kernels.matmul.config import GemmConfig, Problem, why_not
from tirx_cuda.tile.tensors import PANEL

_CANDIDATES = 12
_MOST_STAGES = 8
_MOST_SWAPPED = 256  # rows. A transposed result cannot leave by TMA.
# Cycles, or bytes in a cycle, on one SM.
_PORT_RATE, _L2_RATE = 64, {"mma": 44, "wgmma": 39, "tcgen05": 69}
_TENSOR_RATE = {"mma": 1024, "wgmma": 2048, "tcgen05": 4096}  # multiply-adds of 16 bits
_LATENCY = 1100  # of a stage, from being free to being full
_LEAST_STEP = {"mma": 150, "wgmma": 220, "tcgen05": 140}
_START, _CLUSTER, _SECOND_KERNEL = 1300, 200, 3000
_UNUSUAL = 400  # that a tile must gain to be worth a kernel of its own, so that small problems share a few
_IDLE = 0.1  # for SMs with no work, which keep no bytes in flight
_EXPOSED = 1.5  # a cycle of waiting costs more than it seems to, since something else always waits too
_THROTTLING = 0.3  # of a cycle of tensor cores, padding included, is lost to the power limit


@functools.lru_cache(maxsize=2**15)
def rows_like(m: int) -> range:
    """The values of M that get the same configuration."""
    return bucket(m, 8 if m <= 2048 else 32)


@functools.lru_cache(maxsize=4096)
def candidates(problem: Problem) -> list[GemmConfig]:
    """The most promising first."""
    configs, table = _table(replace(problem, batch=1, m=1, n=1, k_tiles=1, groups=min(problem.groups, 1)))
    cycles = _cycles(replace(problem, m=rows_like(problem.m)[-1]), table)
    return [
        configs[number]
        for number in np.argsort(cycles, kind="stable")[:_CANDIDATES]
        if cycles[number] < np.inf
    ]


def default(problem: Problem) -> GemmConfig:
    return candidates(problem)[0]


@functools.lru_cache(maxsize=256)
def _table(problem: Problem) -> tuple[list[GemmConfig], SimpleNamespace]:
    """All that suit a kind of problem, each with as many stages as fit; and an array of each field."""
    template: Any = problem.templates[-1]
    if template == "mma":
        splits = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
        shapes = itertools.product((16, 32, 64, 128), (64, 128, 256), splits)
        found = [GemmConfig("mma", m, n, 2, splits=count) for m, n, count in shapes]
    else:
        clusters = [(1, count, 1) for count in (1, 2, 3, 4, 5, 6, 8)]
        clusters += [(m, count, n) for m, n in ((2, 1), (1, 2)) for count in (1, 2, 4)]
        clusters += [(2, 1, 2), (4, 1, 1), (1, 1, 4)]
        orders = (False, False), (True, False), (False, True)
        shapes_ = itertools.product((64, 128, 192, 256), range(16, 257, 16), clusters, orders)
        found = [GemmConfig(template, m, n, 2, *cluster, *order) for m, n, cluster, order in shapes_]
    configs = []
    for config in filter(functools.partial(_suits, problem), found):
        room = (problem.arch.shared_per_block - problem.beside_stages(config)) // problem.stage_bytes(config)
        most = _MOST_STAGES if problem.has_roles(config) else 3 if config.own_sums > 64 else 4
        if not why_not(config := replace(config, stages=min(room, most)), problem):
            configs.append(config)
    names = ("block_m", "block_n", "stages", "cluster", "splits", "cluster_n", "swap", "pingpong", "blocks")
    table = {name: np.array([getattr(c, name) for c in configs]) for name in (*names, "can_stage")}
    table |= {
        name: np.array([*map(getattr(problem, name), configs)]) for name in ("is_paired", "stores_late")
    }
    return configs, SimpleNamespace(**table)


def _suits(problem: Problem, config: GemmConfig) -> bool:
    """Whether it reads both operands in place, and promotes whole products."""
    extents = (config.block_m, config.block_n >> problem.is_paired(config))[:: -1 if config.swap else 1]
    panel = PANEL // (4 if problem.kind == "f32" else 2)
    if any(
        extent % panel for extent, is_turned in zip(extents, problem.transposed, strict=True) if is_turned
    ):
        return False
    if config.swap and config.block_n > 128:
        return False
    return not problem.promotes(config) or math.gcd(config.block_n, 128) >= min(config.block_n, 64)


def _together(*times: Any) -> Any:
    """Work for different units overlaps, but not quite."""
    return sum(np.asarray(time, float) ** 6 for time in times) ** (1 / 6)


def _cycles(problem: Problem, c: SimpleNamespace) -> Any:
    template, count, m = problem.templates[-1], problem.batch, problem.m
    if problem.groups:  # as if rows fell on groups at random, and the larger of those decided
        count = round(problem.groups * -math.expm1(-m / problem.groups)) or 1
        m = min(m, math.ceil(m / count + math.sqrt(m / count)))
    rows, columns = np.where(c.swap, problem.n, m), np.where(c.swap, m, problem.n)
    down, across = -(-rows // (c.block_m * c.cluster)), -(-columns // (c.block_n * c.cluster_n))
    rows, columns = np.minimum(rows, c.block_m), np.minimum(columns, c.block_n)  # that exist, in a full block
    clusters = count * down * across * (c.splits if template == "mma" else 1)
    waves = -(-clusters // np.take(problem.clusters, c.blocks - 1))
    steps = -(-problem.k_tiles // c.splits)

    units, wait = _step(problem, c, rows / c.cluster_n + columns / c.cluster)
    load, tile = waves * steps * _together(*units), steps * functools.reduce(np.maximum, units, wait)
    path = _START + (c.blocks > 1) * _CLUSTER + _with_epilogues(problem, c, waves, tile, rows, columns)
    if template == "mma":
        path = path + (c.splits > 1) * (_SECOND_KERNEL + c.splits * count * m * problem.n / 500)
    a, b = np.where(c.swap, down, across), np.where(c.swap, across, down)  # how often each operand is read
    l2 = count * ((a * m + b * problem.n) * problem.k_tiles * PANEL + 2 * m * problem.n)
    cycles = _together(
        load + _EXPOSED * np.maximum(path - load, 0), l2 / _L2_RATE[template] / problem.processors
    )
    cycles = cycles + _THROTTLING * clusters * c.blocks * steps * units[0] / problem.processors
    cycles = cycles * (1 + _IDLE * (1 - np.minimum(clusters * c.blocks / problem.processors, 1)))
    is_usual = (c.block_m <= 128) & (c.block_n % 64 == 0) & (c.blocks == 1) & ~c.swap & ~c.pingpong
    cycles = cycles + _UNUSUAL * ~is_usual
    is_sensible = (c.splits <= max(problem.k_tiles // 2, 1)) & ~(c.swap & (m > _MOST_SWAPPED))
    return np.where(is_sensible, cycles, np.inf)


def _step(problem: Problem, c: SimpleNamespace, fetched: Any) -> tuple[list[Any], Any]:
    """The cycles of each unit in one step along K, tensor cores first; and the least that latency allows."""
    template, held = problem.templates[-1], c.block_n >> c.is_paired
    height = np.maximum(c.block_m, 128) if template == "tcgen05" else c.block_m
    tensor = height * c.block_n * (PANEL // 2) / _TENSOR_RATE[template] * (8 if problem.kind == "f32" else 1)
    shared = {
        "mma": 4 * c.block_m + 2 * held,
        "wgmma": c.block_m // 64 * (64 + held),
        "tcgen05": c.block_m + held * height // 128,
    }
    computes_a, computes_b = problem.computed
    made = np.where(
        c.swap, c.block_m * computes_b + held * computes_a, c.block_m * computes_a + held * computes_b
    )
    wait = np.maximum(_LATENCY / (c.stages - 1), _LEAST_STEP[template])
    if (
        problem.scales == "promoted" and template != "wgmma"
    ):  # with A along the columns, a thread loads a scale for each of its own
        wait = wait + c.swap * 6 * c.block_n
    if (
        problem.kind in ("e4m3", "e5m2") and template == "wgmma"
    ):  # a warpgroup multiplies a part, then adds it
        wait = np.maximum(
            wait, 3 * c.block_n + 230 * c.block_n // np.gcd(c.block_n, 128) + c.swap * 6 * c.block_n
        )
    return [tensor, shared[template] + made, fetched * PANEL / _PORT_RATE, 3 * made], wait


def _with_epilogues(
    problem: Problem, c: SimpleNamespace, waves: Any, tile: Any, rows: Any, columns: Any
) -> Any:
    """The cycles of a block's tiles, with whatever of their epilogues nothing hides."""
    template, area = problem.templates[-1], np.maximum(rows, 64) * columns
    direct = np.where(c.can_stage & (not problem.groups), c.block_n % 64, c.block_n) / c.block_n
    finish = 300 + area * (3 + problem.epilogue + direct * (5 + 3 * c.swap)) / 100 / c.splits
    if template == "mma":
        return waves * (tile + finish)
    if template == "tcgen05":
        unsplit = waves * np.maximum(tile, finish) + np.minimum(tile, finish)
    else:
        in_turn = waves * np.maximum(tile + 150, (tile + 1.5 * finish) / 2) + 1.5 * finish
        late = waves * (tile + 250 + area / 100) + finish
        unsplit = np.where(c.pingpong, in_turn, np.where(c.stores_late, late, waves * (tile + 200 + finish)))
    return np.where(c.splits > 1, waves * (tile + finish + 700 + area / 14) + (waves - 1) * _START, unsplit)
