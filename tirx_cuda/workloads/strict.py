"""Our own rule, which an output must meet besides its format's. docs/definitions.md states it.

The formats' absolute tolerance passes anything if the outputs are small, and their share of free elements
passes any value in those. So here errors are measured against the size of the outputs around them.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from tirx_cuda.workloads.comparison import WORST_SHOWN, describe, tolerance_of, unpacked
from tirx_cuda.workloads.problem import Case

_CHUNK = 1 << 22  # elements
_SLACK = 3  # times the format's relative tolerance, so that arithmetic in bfloat16 passes
_LEAST_TOLERANCE, _MOST_MATCHED = 0.01, 0.99
_WILD = 0.25  # of an element and its neighbours
_HUGE = 1e4  # what may stand for an infinity, as FlashInfer's own 5e4 does
_FP8_STEP, _FP4_STEP, _FLOAT16_LEAST = 2**-3, 2**-1, 2**-24
_BESIDE_ZEROS = 1e-6  # the error allowed if the reference gives nothing but zeros
_MOST_SAMPLED, _FEWEST_SAMPLED = 512, 16  # elements of a row or a column, for its median
_MEDIAN_TO_RMS = 1.5  # for a normal distribution
_NOISE, _PURE_NOISE = 2, 32  # times the reference's own movement: an element's, and the median

# The reference's output for each of a few sets of inputs, which differ from the real ones only by rounding.
Neighbours = Callable[[], Iterable[Tensor]]


class _Suspects(NamedTuple):
    """The elements that are outside the tolerance."""

    places: Tensor
    errors: Tensor
    is_wild: Tensor

    def where(self, mask: Tensor) -> "_Suspects":
        return _Suspects(*(field[mask] for field in self))


def objections(case: Case, name: str, actual: Tensor, expected: Tensor, neighbours: Neighbours) -> list[str]:
    """The lines of a log, if there is any fault. It is for an output that meets its format's rule."""
    step = _FP4_STEP if expected.dtype == torch.float4_e2m1fn_x2 else 0.0
    x, y = unpacked(actual), unpacked(expected.to(actual.device))
    if y.is_floating_point():
        places, fault = _not_finite(x, y)
        if not len(places):
            places, fault = _too_far(case, x, y, step, neighbours)
    else:
        places, fault = (x != y).view(-1).nonzero()[:, 0], "differ; integers must be exact"
    if not len(places):
        return []
    worst = (describe(name, x, y, place) for place in places[:WORST_SHOWN].tolist())
    return [f"{name}: {len(places):,} of {y.numel():,} elements {fault}", *worst]


def _chunks(*tensors: Tensor) -> Iterable[tuple[int, list[Tensor]]]:
    for start in range(0, tensors[0].numel(), _CHUNK):
        yield start, [_wide(tensor.view(-1)[start : start + _CHUNK]) for tensor in tensors]


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _not_finite(actual: Tensor, expected: Tensor) -> tuple[Tensor, str]:
    """FlashInfer's rule lets any number match a NaN or an infinity of the reference's."""
    huge, places = min(_HUGE, torch.finfo(expected.dtype).max), [torch.empty(0, dtype=torch.int64)]
    for start, (x, y) in _chunks(actual, expected):
        places.append(start + (y.isnan() | (y.isinf() & (x * y.sign() < huge))).nonzero()[:, 0].cpu())
    fault = f"are not finite in the reference; ±{huge:g} or more matches an infinity, and nothing a NaN"
    return torch.cat(places), fault


def _too_far(case: Case, x: Tensor, y: Tensor, step: float, neighbours: Neighbours) -> tuple[Tensor, str]:
    ratio = min(tolerance_of(case).required_matched_ratio, _MOST_MATCHED)

    def are_tolerable(found: _Suspects) -> bool:
        return not found.is_wild.any() and y.numel() - len(found.places) >= ratio * y.numel()

    if not y.numel():
        return y.view(-1), ""
    suspects = _outside(case, x, y, step)
    if not are_tolerable(suspects):  # only now, since it runs the reference again
        suspects = suspects.where(suspects.errors > _noise(y, suspects.places, neighbours))
    if are_tolerable(suspects):
        return suspects.places[:0], ""
    is_few = y.numel() - len(suspects.places) >= ratio * y.numel()
    places, errors, _ = suspects.where(suspects.is_wild) if is_few else suspects
    fault = "are wildly off" if is_few else f"differ, for outputs this small; {ratio * 100:g}% must match"
    return places[errors.argsort(descending=True)], fault


def _outside(case: Case, actual: Tensor, expected: Tensor, step: float) -> _Suspects:
    limits, info = tolerance_of(case), torch.finfo(expected.dtype)
    is_coarse = any(x.dtype.startswith(("float8", "float4")) for x in case.definition.inputs.values())
    step = max(step, info.eps, _FP8_STEP * is_coarse)
    relative = max(_SLACK * max(limits.max_rtol, _LEAST_TOLERANCE), step)
    spread = max(relative, _SLACK * limits.max_atol)  # the absolute tolerance, for outputs of size 1
    wild = max(_WILD, 2 * spread)
    largest = max(float(y.abs().nan_to_num(0, 0).max()) for _, (y,) in _chunks(expected))
    # What underflows, in the output's type or in a float16 on the way, need not be kept.
    least = info.tiny * (info.eps if info.bits < 32 and info.tiny > 1e-30 else 1)
    floor = max(least, min(_FLOAT16_LEAST, 1e-3 * largest), step * (step == _FP4_STEP))
    floor = floor if largest else max(floor, _BESIDE_ZEROS)
    size_near, found = _sizes(expected, largest), []
    for start, (x, y) in _chunks(actual, expected):
        errors = (x - y).abs().where(y.isfinite(), 0)
        places = (errors > (relative * y.abs()).clamp(min=floor)).nonzero()[:, 0]
        errors, own, near = errors[places], y[places].abs(), size_near(start + places)
        is_wild = errors > wild * (own + near)
        is_outside = errors > relative * own + spread * near
        found.append(_Suspects(start + places, errors, is_wild).where(is_outside))
    return _Suspects(*map(torch.cat, zip(*found, strict=True)))


def _sizes(y: Tensor, largest: float) -> Callable[[Tensor], Tensor]:
    """From elements' places to the usual size around them: that of their row or column, if it is less."""
    width = y.shape[-1] if y.dim() else 1
    table = y.view(-1, width)
    rows, columns = _medians(table), _medians(table.T)
    overall = float(_medians(_sample(y.view(1, -1), _MOST_SAMPLED**2), 1, y.numel()).nan_to_num(largest))

    def near(places: Tensor) -> Tensor:
        return rows[places // width].fmin(columns[places % width]).nan_to_num(overall) * _MEDIAN_TO_RMS

    return near


def _sample(table: Tensor, most: int) -> Tensor:
    """Of each row. The stride is odd, so that it does not meet only one of a pair or a group."""
    return table[:, :: table.shape[1] // most | 1]


def _medians(table: Tensor, fewest: int = _FEWEST_SAMPLED, most: int = _MOST_SAMPLED) -> Tensor:
    """Of each row's magnitudes, less zeros and a mask's infinities. NaN where too few are left."""
    if table.shape[1] < fewest:
        return torch.tensor(math.nan, device=table.device).expand(len(table))
    medians, sample = [], _sample(table, most)
    for part in torch.split(sample, max(_CHUNK // sample.shape[1], 1)):
        sizes = _wide(part).abs()
        counts = (sizes > 0) & (sizes < min(torch.finfo(table.dtype).max, 1e30))
        median = sizes.where(counts, math.nan).nanmedian(1).values
        medians.append(median.where(counts.sum(1) >= fewest, math.nan))
    return torch.cat(medians)


def _noise(y: Tensor, places: Tensor, neighbours: Neighbours) -> Tensor:
    """How far these elements may move for no fault of the solution's: where terms cancel, or at a tie."""
    sample = torch.arange(0, y.numel(), y.numel() // _MOST_SAMPLED | 1, device=y.device)
    places = torch.cat([places, sample])
    own = _wide(y.view(-1)[places])
    noise = torch.zeros_like(own)
    for other in (unpacked(x.to(y.device)) for x in neighbours()):
        if other.shape == y.shape:
            noise = noise.maximum((_wide(other.view(-1)[places]) - own).abs().nan_to_num(0, 0))
    usual, size = (float(x[-len(sample) :].abs().median()) for x in (noise, own))
    is_all_noise = usual > size / 2  # as the mean of centred data is
    return (_NOISE * noise[: -len(sample)]).clamp(min=_PURE_NOISE * usual * is_all_noise)
