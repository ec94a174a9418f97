"""`grouped_gemm`."""

from typing import Any

import torch
from torch import Tensor

from tirx_cuda.errors import LaunchError
from tirx_cuda.kernels import checks
from tirx_cuda.kernels.launches import Launches
from tirx_cuda.kernels.matmul import api
from tirx_cuda.kernels.matmul.config import MOST_GROUPS, GemmConfig
from tirx_cuda.kernels.matmul.product import Factor, Product
from tirx_cuda.kernels.op import Benchmark, library_op


def _reference(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    return torch.cat(
        [rows @ matrix for rows, matrix in zip(a.tensor_split(offsets[:-1].tolist()), b, strict=True)]
    )


def _inputs(draw: Any, groups: int, m: int, n: int, k: int) -> list[Tensor]:
    a, ends = draw(m, k), [m * number**2 // groups**2 for number in range(1, groups + 1)]
    return [
        a,
        draw(groups, n, k).mT,
        torch.tensor(ends, dtype=torch.int32, device="cpu" if a.is_meta else a.device),
    ]


_BENCHMARK = Benchmark(
    _reference,
    _inputs,
    axes=("groups", "M", "N", "K"),
    on_gpu=(8, 8192, 4096, 4096),
    in_emulator=(4, 300, 256, 256),
    flops=lambda groups, m, n, k: 2 * m * n * k,
    terms=lambda groups, m, n, k: k,
    peer="cuBLAS",
    oldest="sm_80",
    error_floor=1.0,
)


def _result(a: Tensor, b: Tensor, offsets: Tensor, out_dtype: Any, *_: Any) -> tuple[Any, torch.dtype]:
    if a.ndim != 2 or b.ndim != 3 or a.shape[1] != b.shape[1]:
        raise LaunchError(f"a must be [M, K] and b [groups, K, N], not {tuple(a.shape)} and {tuple(b.shape)}")
    checks.dtype_among("offsets", offsets, [torch.int32])
    checks.shape_is("offsets", offsets, b.shape[:1])
    if len(b) > MOST_GROUPS:
        raise LaunchError(f"there are at most {MOST_GROUPS} groups, not {len(b)}")
    return (a.shape[0], b.shape[2]), api.result_dtype(a, b, False, out_dtype)


@library_op(_BENCHMARK, _result, family=api.family)
def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    config: GemmConfig | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Launches:
    """Each group of the rows of `a` [M, K] times its matrix of `b` [groups, K, N], as `torch._grouped_mm`.

    offsets: each group's end row, in int32. Only the GPU reads them. One that is less than an earlier one
        makes an empty group, and one past M counts as M. Rows after the last group give zeros.
    """
    call = Launches({"a": a, "b": b, "offsets": offsets}, out, arch, oldest="sm_80")
    shape, dtype = _result(a, b, offsets, getattr(out, "dtype", None) if out_dtype is None else out_dtype)
    m = api.free_rows(call, a, out)
    result = call.output((m, shape[1]), dtype)
    if not (result.numel() and b.numel()):
        call.zero(result)
        return call
    ends = offsets if offsets.is_contiguous() else call.copied(offsets)
    with call.writing(
        result, result.is_contiguous() and not checks.overlaps(result, a, b, offsets)
    ) as written:
        Product(Factor(a[None]), Factor(b.mT), 1, m, ends=ends).run(call, config, written[None])
    return call
