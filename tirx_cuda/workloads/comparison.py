"""Whether an output matches the reference's, by each dialect's own rule."""

import math
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from tirx_cuda.workloads.problem import Case
from tirx_cuda.workloads.trace import Correctness, Failure, Status
from tirx_cuda.workloads.workload import Dialect, Tolerance

WORST_SHOWN = 5
_CHUNK = 1 << 22  # elements compared at once, so that the float32 copies stay small
_FLASHINFER_EPSILON = 1e-8


@dataclass
class Verdict:
    """What the comparisons so far have found."""

    absolute: float = 0.0
    relative: float = 0.0
    has_nan: bool = False
    has_inf: bool = False
    complaints: list[str] = field(default_factory=list)  # by the format's rule
    objections: list[str] = field(default_factory=list)  # by ours

    def correctness(self, dialect: Dialect) -> Correctness:
        """Each dialect has its own way to say that a value was not finite."""
        absolute, relative = self.absolute, self.relative
        if self.has_nan or self.has_inf:
            absolute = relative = 0.0 if dialect == Dialect.SOL else math.nan if self.has_nan else math.inf
        errors = Correctness(max_absolute_error=absolute, max_relative_error=relative)
        flags = {"has_nan": self.has_nan, "has_inf": self.has_inf and not self.has_nan}
        return errors.model_copy(update=flags) if dialect == Dialect.SOL else errors


def check_form(name: str, actual: Tensor, expected: Tensor) -> None:
    if actual.shape != expected.shape:
        found, wanted = list(actual.shape), list(expected.shape)
        raise Failure(Status.INCORRECT_SHAPE, f"{name} has shape {found}, but the reference's has {wanted}")
    if actual.dtype != expected.dtype:
        raise Failure(
            Status.INCORRECT_DTYPE, f"{name} is {actual.dtype}, but the reference's {expected.dtype}"
        )


def compare(case: Case, name: str, actual: Tensor, expected: Tensor, verdict: Verdict) -> None:
    limits, tally = tolerance_of(case), _Tally()
    actual, expected = unpacked(actual), unpacked(expected.to(actual.device))
    for start in range(0, expected.numel(), _CHUNK):
        x, y = (tensor.view(-1)[start : start + _CHUNK].float() for tensor in (actual, expected))
        tally.add(x, y, start, case.dialect, limits)
    verdict.absolute = max(verdict.absolute, tally.absolute)
    verdict.relative = max(verdict.relative, tally.relative)
    verdict.has_nan |= tally.has_nan
    verdict.has_inf |= tally.not_finite > 0
    if problem := tally.problem(expected.numel(), case.dialect, limits):
        verdict.complaints.append(f"{name}: {problem}")
        verdict.complaints += [
            describe(name, actual, expected, at) for _, at in sorted(tally.worst)[:WORST_SHOWN]
        ]


def describe(name: str, actual: Tensor, expected: Tensor, place: int) -> str:
    """A log's line about one element, which is counted in row-major order."""
    index = [int(i) for i in np.unravel_index(place, tuple(expected.shape))]
    numbers = (tensor.view(-1)[place].item() for tensor in (actual, expected))
    got, wanted = (f"{x:.7g}" if isinstance(x, float) else str(x) for x in numbers)
    if got == wanted and got in ("nan", "inf", "-inf"):
        return f"  {name}{index} is {got}, as the reference's is, but the format demands a finite number"
    return f"  {name}{index} is {got}, expected {wanted}"


@dataclass
class _Tally:
    """Of one output. `x` is its value and `y` the reference's."""

    absolute: float = 0.0
    relative: float = 0.0
    missed: int = 0
    not_finite: int = 0
    has_nan: bool = False
    any_x: bool = False
    any_y: bool = False
    worst: list[tuple[float, int]] = field(default_factory=list)  # -error, index

    def add(self, x: Tensor, y: Tensor, start: int, dialect: Dialect, limits: Tolerance) -> None:
        finite = x.isfinite() & y.isfinite()
        error, size = (x - y).abs().where(finite, 0), y.abs().where(finite, 0)
        if dialect == Dialect.SOL:
            relative = (error / size.clamp(min=limits.max_atol)).nan_to_num(0)
            misses = error > limits.max_atol + limits.max_rtol * size
            broken = ~finite & ~((x == -math.inf) & (y == -math.inf) & limits.allow_negative_inf)
        else:
            relative = error / (size + _FLASHINFER_EPSILON)
            misses = (error > limits.max_atol) & (relative > limits.max_rtol)
            broken = ~x.isfinite()  # and any finite number matches a y that is not
        self.absolute = max(self.absolute, float(error.max()))
        self.relative = max(self.relative, float(relative.max()))
        self.missed += int(misses.sum())
        self.not_finite += int(broken.sum())
        self.has_nan |= bool((broken & (x.isnan() | y.isnan())).any())
        self.any_x |= bool(x.any())
        self.any_y |= bool(y.any())
        if limits.max_error_cap is not None:
            misses |= error > limits.max_error_cap
        if misses.any() or broken.any():
            errors, places = (error * misses).masked_fill(broken, math.inf).topk(min(WORST_SHOWN, len(x)))
            found = zip(errors.tolist(), places.tolist(), strict=True)
            self.worst += [(-bad, start + at) for bad, at in found if bad]

    def problem(self, total: int, dialect: Dialect, limits: Tolerance) -> str | None:
        if self.not_finite:
            hint = " (NaN may mean never written)" * self.has_nan
            return f"{self.not_finite:,} of {total:,} elements are not finite{hint}"
        if dialect == Dialect.SOL and self.any_y and not self.any_x:
            return "all zero, but the reference's is not"
        if self.missed and (total - self.missed) / total < limits.required_matched_ratio:
            needed = f"{limits.required_matched_ratio * 100:g}% must match"
            return f"{self.missed:,} of {total:,} elements differ; {needed}"
        if limits.max_error_cap is not None and self.absolute > limits.max_error_cap:
            return f"an error of {self.absolute:.3g} is over the cap of {limits.max_error_cap:g}"
        return None


def tolerance_of(case: Case) -> Tolerance:
    if case.dialect == Dialect.SOL:
        return case.workload.tolerance or Tolerance()
    return Tolerance(required_matched_ratio=0.95 if case.definition.op_type == "moe" else 1.0)


def unpacked(tensor: Tensor) -> Tensor:
    """Contiguous, and of a type that torch can convert, which fp4 is not."""
    if tensor.dtype != torch.float4_e2m1fn_x2:
        return tensor.contiguous()
    pairs = tensor.view(torch.uint8).cpu()
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).numpy()
    return torch.from_numpy(codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32))
