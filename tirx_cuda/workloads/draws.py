"""Random tensors, distributed as each dialect's harness distributes them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from tirx_cuda.workloads.definition import FP4, Shape
from tirx_cuda.workloads.problem import Case
from tirx_cuda.workloads.trace import Failure, Status
from tirx_cuda.workloads.workload import Dialect

_INTEGER_RANGE = 1024
_FP8_RANGE = 2.0
_MOST_TOP_K = 64


@dataclass(frozen=True)
class _Rule:
    """A distribution that SOL gives to an input with such a name, or such a description."""

    make: Callable[[Tensor], Tensor]  # in place, if it can, from standard normal values
    name: str
    description: str = "(?!)"  # matched against "NAME: DESCRIPTION"
    fits: Callable[[Shape], bool] = lambda _: True


def _causal(x: Tensor) -> Tensor:
    return x.fill_(torch.finfo(x.dtype).min).triu_(1)


_SOL_RULES = (  # the first that matches wins
    _Rule(lambda x: x.fill_(1), r".*norm\d*_weight"),
    _Rule(lambda x: x.zero_(), r".*norm\d*_bias"),
    _Rule(
        _causal,
        "(attention|causal)_mask",
        "(?=.*attention mask)(?=.*causal)",
        lambda shape: len(shape) > 1 and shape[-1] == shape[-2],
    ),
    _Rule(
        lambda x: x.bernoulli_(0.5),
        "(x|text|aspect_ratio|drop|attention)_mask",
        r"\w+_mask: .*(binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked)",
    ),
    _Rule(lambda x: x.clamp_(-math.pi, math.pi).cos_(), "cos|cos_cached|rope_cos"),
    _Rule(lambda x: x.clamp_(-math.pi, math.pi).sin_(), "sin|sin_cached|rope_sin"),
    _Rule(lambda x: x.abs_().add_(0.1), r"(.*_)?(r?std|var|variance)\d*"),
    _Rule(lambda x: x.uniform_(-0.1, 0).cumsum_(-1), "A_cumsum"),
    _Rule(lambda x: x.uniform_(-5, -1), "A_log"),
    _Rule(lambda x: x.uniform_(-1, -0.001), "A"),
    _Rule(lambda x: x.uniform_(-5, 0), "g"),
    _Rule(lambda x: x.softmax(-1), "(attn|attention|routing)_weights", ".*?: (?=.*softmax)(?=.*output)"),
    _Rule(
        lambda x: x.div_(math.sqrt(x.shape[-1])),
        r"(weight|.*_(weights?|projs?|weight_matrix))\d*",
        fits=lambda shape: len(shape) > 1,
    ),
)


def stored_shape(case: Case, name: str) -> Shape:
    """Two fp4 values share a byte."""
    operand = case.definition.inputs[name]
    shape = operand.sizes(case.axes)
    if operand.dtype != FP4:
        return shape
    if not shape or shape[-1] % 2:
        raise Failure(Status.INVALID_REFERENCE, f"input {name}: fp4 needs a last dimension that is even")
    return (*shape[:-1], shape[-1] // 2)


def random_tensor(case: Case, name: str, device: torch.device) -> Tensor:
    """From torch's global generator, which a custom entry point uses too."""
    operand = case.definition.inputs[name]
    shape, dtype = stored_shape(case, name), getattr(torch, operand.dtype)
    if case.definition.op_type == "sampling" and name in ("top_k", "top_p"):  # so that each one filters
        share = torch.empty(shape, device=device).uniform_(0.1, 0.9)
        return (share if name == "top_p" else share * _MOST_TOP_K).to(dtype)
    if dtype == torch.bool:
        return torch.randint(2, shape, dtype=dtype, device=device)
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        low, end = max(info.min, -_INTEGER_RANGE), min(info.max + 1, _INTEGER_RANGE)
        return torch.randint(low, end, shape, dtype=dtype, device=device)
    if operand.dtype == FP4:
        codes = torch.randn(*shape, 2).numpy().astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
        return torch.from_numpy(codes[..., 0] | codes[..., 1] << 4).to(device).view(dtype)
    if dtype.itemsize == 1:
        return torch.randn(shape, device=device).clamp_(-_FP8_RANGE, _FP8_RANGE).to(dtype)
    normal = torch.randn(shape, dtype=dtype, device=device)
    if name == "probs" and case.definition.op_type == "sampling":
        return normal.softmax(-1)
    described = f"{name}: {operand.description or ''}".lower()
    for rule in _SOL_RULES if case.dialect == Dialect.SOL else ():
        is_named = re.fullmatch(rule.name, name) or re.match(rule.description, described, re.DOTALL)
        if is_named and rule.fits(shape):
            return rule.make(normal)
    return normal
