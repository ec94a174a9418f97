"""What a case costs: its arithmetic, its memory, and its time in the emulator."""

import math
import os
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from tirx_cuda.workloads.problem import Case
from tirx_cuda.workloads.trace import Failure, Status

_COPIES = 3  # the inputs as drawn, the copy that a function gets, and room for temporaries
# Rough rates of the emulator on one core, with its checks on.
_BYTES_PER_SECOND, _TENSOR_CORE_FLOPS, _PLAIN_FLOPS = 6e7, 1.5e9, 1.2e8
_SECONDS_PER_LAUNCH = 0.08
_ATTENTIONS = (
    "flash_attention",
    "flash_attention_for_cpu",
    "efficient_attention",
    "cudnn_attention",
    "fused_attention_overrideable",
)


def flop_counter() -> FlopCounterMode:
    """torch's counter of matrix products, with our formula for attention.

    torch has none for a CPU, and up to 2.11 its own refuses query heads that share a key head.
    """

    def attention(q: Any, k: Any, v: Any, *_: Any, **__: Any) -> int:  # shapes
        return int(2 * math.prod(q[:-1]) * k[-2] * (q[-1] + v[-1]))

    mapping = {getattr(torch.ops.aten, f"_scaled_dot_product_{name}"): attention for name in _ATTENTIONS}
    return FlopCounterMode(display=False, custom_mapping=mapping)


def check_memory(case: Case, device: torch.device) -> None:
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (size := case.definition.nbytes(case.axes)) * _COPIES > memory:
        sizes = f"{size / 2**30:.1f} GiB, over a third of this device's {memory / 2**30:.0f} GiB"
        raise Failure(Status.RUNTIME_ERROR, f"the tensors take {sizes}; choose smaller sizes with --axis")


def emulator_seconds(case: Case, nbytes: int, operations: int, launches: int) -> float:
    """For one call. It is right to within a few times."""
    is_half = any(operand.dtype.endswith("float16") for operand in case.definition.inputs.values())
    arithmetic = operations / (_TENSOR_CORE_FLOPS if is_half else _PLAIN_FLOPS)
    return nbytes / _BYTES_PER_SECOND + arithmetic + launches * _SECONDS_PER_LAUNCH
