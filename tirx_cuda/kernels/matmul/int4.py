"""`int4_gemm`, whose weights are a prologue, and the functions that make such weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tvm.tirx.script import builder as T

from tirx_cuda.codegen import pairs
from tirx_cuda.codegen.prologue import Chunks, Computed
from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError
from tirx_cuda.intrinsics.bits import lop3
from tirx_cuda.intrinsics.memory import load_vector
from tirx_cuda.kernels import checks
from tirx_cuda.kernels.launches import Launches, strided
from tirx_cuda.kernels.matmul import api
from tirx_cuda.kernels.matmul.config import GemmConfig
from tirx_cuda.kernels.matmul.product import Factor, Product
from tirx_cuda.kernels.op import HALVES, Benchmark, library_op
from tirx_cuda.tile.language import Expr, assign, ceil_div, divide, do, pointing_to, registers, unrolled
from tirx_cuda.tile.panels import Corner
from tirx_cuda.tile.tensors import GlobalTensor

_IN_WORD, _IN_RUN = 8, 32  # codes
_MIDDLE = 8
# A code in the low bits of 1024 in f16, or of 128 in bf16, adds itself to that number.
_BASES = {"float16": 0x6400, "bfloat16": 0x4300}


@dataclass(frozen=True)
class Int4:
    dtype: str
    group: int
    has_zeros: bool

    def declare(self, name: str, shape: Sequence[Expr]) -> Computed:
        return _Weights(self, name, shape)

    def layout(self, matrices: Any) -> Sequence[int]:
        return ()


class _Weights(Computed):
    run, loaded = _IN_RUN // _IN_WORD, 6

    def __init__(self, spec: Int4, name: str, shape: Sequence[Expr]) -> None:
        super().__init__(shape)
        self._spec, (_, n, k) = spec, shape
        self._packed = GlobalTensor.parameter(name, "int32", (n, divide(k, _IN_WORD)[0]))
        self._by_group = [
            GlobalTensor.parameter(
                f"{name}_{part}", spec.dtype, (n, ceil_div(k, spec.group)), any_strides=True
            )
            for part in ("scales", "zeros")[: 1 + spec.has_zeros]
        ]

    def compute(self, count: int, place: Callable[[Expr], Corner]) -> Chunks:
        dtype, base = self._spec.dtype, _BASES[self._spec.dtype]
        codes, numbers = registers("codes", (count, 4), "uint32"), registers("numbers", (count, 2), "uint32")
        with unrolled(count) as run:
            _, row, column = place(run)
            source = pointing_to("uint32", T.address_of(self._packed[row, divide(column, _IN_WORD)[0]]))
            do(load_vector([codes[run, n] for n in range(4)], source, readonly=True))
            for number, tensor in enumerate(self._by_group):
                bits = T.reinterpret("uint16", tensor[row, divide(column, self._spec.group)[0]])
                assign(numbers[run, number], T.Cast("uint32", bits) * _twice(1))

        def pair(run: Expr, word: Expr) -> Expr:
            value = lop3(word, _twice(15), _twice(base))
            value = pairs.apply("sub", dtype, value, _twice(base + _MIDDLE * (not self._spec.has_zeros)))
            value = pairs.apply("sub", dtype, value, numbers[run, 1]) if self._spec.has_zeros else value
            return pairs.apply("mul", dtype, value, numbers[run, 0])

        return lambda run, chunk: [pair(run, codes[run, chunk] >> T.uint32(4 * n)) for n in range(4)]


def _twice(half: int) -> Expr:
    return T.uint32(half * 0x10001)


def pack_int4(codes: Tensor) -> Tensor:
    """Codes from 0 to 15, [N, K], as int32 [N, K / 8]. A word's low half has its even codes."""
    if not torch.is_tensor(codes) or codes.ndim != 2 or codes.shape[1] % _IN_RUN or codes.is_floating_point():
        raise LaunchError(f"pack_int4: takes integers of shape [N, K], where K is a multiple of {_IN_RUN}")
    if not codes.is_meta and codes.numel() and not 0 <= int(codes.min()) <= int(codes.max()) <= 15:
        raise LaunchError("pack_int4: a code is from 0 to 15; add 8 to signed ones")
    nibbles = codes.to(torch.uint8).reshape(len(codes), codes.shape[1] // _IN_WORD, 4, 2).mT.flatten(1)
    return (nibbles[:, ::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)


def quantise_int4(weight: Tensor, group: int = 128, symmetric: bool = False) -> tuple[Tensor, Tensor, Any]:
    """The `packed`, `scales` and `zeros` of `int4_gemm` for a weight [N, K], by rounding to nearest.

    If `symmetric`, `zeros` is None.
    """
    with checks.naming("quantise_int4"):
        checks.target({"weight": weight}, None, None) if not getattr(weight, "is_meta", False) else None
        checks.dtype_among("weight", weight, HALVES)
        if (
            weight.ndim != 2
            or type(group) is not int
            or group <= 0
            or group % _IN_RUN
            or weight.shape[1] % group
        ):
            raise LaunchError(f"weight must be [N, K], and group a multiple of {_IN_RUN} that divides K")
    groups = weight.detach().float().reshape(len(weight), weight.shape[1] // group, group)
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    scales = (torch.maximum(high, -low) / 7 if symmetric else (high - low) / 15).to(weight.dtype)
    zeros = _MIDDLE if symmetric else (-low / scales).nan_to_num(0, 0, 0).round().clamp(0, 15)
    codes = ((groups / scales).nan_to_num(0, 0, 0).round() + zeros).clamp(0, 15).flatten(1).to(torch.uint8)
    return (
        pack_int4(codes),
        scales[..., 0],
        None if isinstance(zeros, int) else zeros[..., 0].to(weight.dtype),
    )


def _reference(a: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    codes = torch.stack([packed >> shift & 15 for shift in (0, 16, 4, 20, 8, 24, 12, 28)], -1)
    return a @ ((codes.view(*scales.shape, -1) - zeros[..., None]) * scales[..., None]).flatten(1).T


def _inputs(draw: Any, m: int, n: int, k: int) -> list[Tensor]:
    packed = (draw(n, k // 2).float() * 1000).long().to(torch.uint8).view(torch.int32)
    return [draw(m, k), packed, draw(n, k // 128), (draw(n, k // 128) + 8).round()]


_BENCHMARK = Benchmark(
    _reference,
    _inputs,
    axes=("M", "N", "K"),
    on_gpu=(16, 8192, 8192),
    in_emulator=(16, 256, 512),
    flops=lambda m, n, k: 2 * m * n * k,
    error_floor=1.0,
    roundings=2,
    dtypes=HALVES,
    oldest="sm_80",
)


def _result(
    a: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor | None, *_: Any
) -> tuple[Any, torch.dtype]:
    checks.dtype_among("a", a, HALVES)
    checks.dtype_among("packed", packed, [torch.int32])
    if a.ndim == 0 or packed.ndim != 2 or a.shape[-1] != packed.shape[1] * _IN_WORD or a.shape[-1] % _IN_RUN:
        raise LaunchError(
            f"a must be [..., K] and packed [N, K / 8], where K is a multiple of {_IN_RUN}; "
            f"not {tuple(a.shape)} and {tuple(packed.shape)}"
        )
    k, groups = a.shape[-1], scales.shape[-1] if scales.ndim == 2 else 0
    if scales.shape != (len(packed), groups) or (k and (not groups or k % (groups * _IN_RUN))):
        raise LaunchError(
            f"scales has shape {tuple(scales.shape)}; it must be [{len(packed)}, {k} / group], "
            f"where a group is a multiple of {_IN_RUN}"
        )
    for name, tensor in {"scales": scales, "zeros": scales if zeros is None else zeros}.items():
        checks.dtype_among(name, tensor, [a.dtype])
        checks.shape_is(name, tensor, scales.shape)
    return (*a.shape[:-1], len(packed)), a.dtype


@library_op(_BENCHMARK, _result, family=api.family)
def int4_gemm(
    a: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    config: GemmConfig | None = None,
    arch: str | None = None,
    out: Tensor | None = None,
) -> Launches:
    """`a @ weight.T`, where the weight is `(codes - zeros) * scales` in the dtype of `a` [..., K].

    packed: the codes [N, K], from `pack_int4` or `quantise_int4`.
    scales, zeros: [N, K / group]. With no `zeros`, each is 8.
    """
    by_group = {"scales": scales} | ({} if zeros is None else {"zeros": zeros})
    call = Launches({"a": a, "packed": packed, **by_group}, out, arch, oldest="sm_80")
    shape, dtype = _result(a, packed, scales, zeros)
    m, (k, n) = api.free_rows(call, a, out), (a.shape[-1], len(packed))
    result = call.output(call.lengthened(shape), dtype)
    if not (result.numel() and k):
        call.zero(result)
        return call
    is_direct = result.is_contiguous() and not checks.overlaps(result, a, packed, *by_group.values())
    tensors = packed if checks.is_in_chunks(packed) else call.copied(packed), *by_group.values()
    weights = Factor(
        torch.empty(1, n, k, dtype=dtype, device="meta"),
        Int4(name_of(dtype), k // scales.shape[1], zeros is not None),
        args=[arg for tensor in tensors for arg in strided(tensor)],
    )
    with call.writing(result, is_direct) as written:
        Product(Factor(call.reshaped(a, 1, -1, k)), weights, 1, m).run(call, config, written.view(1, -1, n))
    return call
