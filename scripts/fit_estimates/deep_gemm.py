"""Stands in for DeepGEMM, with which some benchmarks quantise their operands. Only shapes are right."""

import sys
import types
from typing import Any

import torch

from tirx_cuda.estimation.stand_ins import StandIns
from tirx_cuda.timing.gpus import GPUS


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def align(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def blank(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return StandIns().of("", torch.empty(shape, dtype=dtype, device="meta"))


def cast(x: torch.Tensor, block: tuple[int, int], is_fp4: bool = False, is_packed: bool = False) -> Any:
    (m, n), dtype = x.shape, torch.int8 if is_fp4 else torch.float8_e4m3fn
    counts = ceil_div(m, block[0]), ceil_div(n, block[1] * (4 if is_packed else 1))
    return blank(m, n >> is_fp4, dtype=dtype), blank(
        *counts, dtype=torch.int32 if is_packed else torch.float32
    )


def packed_scales(
    _: Any, mn: int, k: int, recipe: tuple[int, ...], groups: int | None = None, **__: Any
) -> Any:
    """Four to a word, with M or N innermost."""
    words = blank(
        *[groups] * (groups is not None), ceil_div(k, 4 * recipe[-1]), align(mn, 4), dtype=torch.int32
    )
    return words.transpose(-1, -2)[..., :mn, :]


def install() -> None:
    utils = types.SimpleNamespace(
        ceil_div=ceil_div,
        align=align,
        per_token_cast_to_fp8=lambda x, use_ue8m0, gran_k=128: cast(x, (1, gran_k)),
        per_block_cast_to_fp8=lambda x, use_ue8m0, gran_k=128: cast(x, (gran_k, gran_k)),
        per_channel_cast_to_fp8=lambda x, use_ue8m0, gran_k=128: cast(x, (gran_k, 1)),
        per_custom_dims_cast_to_fp8=lambda x, *_: (cast(x, (1, 1))[0], blank(len(x))),
        per_token_cast_to_fp4=lambda x, use_ue8m0, gran_k=128, use_packed_ue8m0=False: cast(
            x, (1, gran_k), True, use_packed_ue8m0
        ),
        cast_back_from_fp4=lambda pairs, *_, **__: blank(len(pairs), 2 * pairs.shape[1]),
    )
    sys.modules["deep_gemm.utils"] = sys.modules["deep_gemm.utils.math"] = utils
    sys.modules["deep_gemm"] = types.SimpleNamespace(
        utils=utils,
        get_num_sms=lambda: GPUS["B200"].processors,
        fp8_fp4_mqa_logits=None,
        tf32_hc_prenorm_gemm=None,
        set_mk_alignment_for_contiguous_layout=lambda _: None,
        transform_sf_into_required_layout=packed_scales,
    )
