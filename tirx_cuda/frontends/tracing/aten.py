"""The table of ATen ops. Each takes its op's arguments, with lazy tensors, and its result is cast to torch's.

An op that is not here is a view, or is the plain op and a write, or goes through torch's own decomposition.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch

from tirx_cuda.errors import GraphError
from tirx_cuda.frontends.tensor.tensor import ONE, ZERO, Operand, Tensor
from tirx_cuda.frontends.tracing import compat, windows
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import computed_in

Lowering = Callable[..., Any]

_METHODS = """
    abs acos amax amin any all argmax argmin asin atan atan2 bitwise_not cat ceil clamp clamp_max clamp_min
    cos cosh cumprod cumsum eq erf exp exp2 expm1 flip floor ge gelu gt hardswish index_add index_copy
    index_copy_ index_select isfinite isinf isnan le leaky_relu linear log log10 log1p log2 log_softmax
    logical_and logical_not logical_or logical_xor logsumexp lt masked_fill matmul max maximum mean min
    minimum ne neg prod reciprocal relu repeat rms_norm round rsqrt scaled_dot_product_attention scatter_add
    sigmoid sign silu sin sinh softmax softplus sqrt sum tan tanh topk tril triu trunc
"""
_BINARY = """
    bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor div floor_divide fmod mul
    remainder
"""


def filled(like: Tensor, value: Operand) -> Tensor:
    return like._fitted(value, like.shape)


def _binary(method: Lowering) -> Lowering:
    """Its first operand may be a number."""

    def lowering(a: Operand, b: Operand, **options: Any) -> Any:
        if not isinstance(a, Tensor):
            if method is Tensor.mul:
                return b * a
            a = b._beside(a)
        return method(a, b, **options)

    return lowering


def _scaled(name: str) -> Lowering:
    """`add` or `sub`. Either operand may be a number, and `alpha` has no keyword after one."""

    def lowering(a: Operand, b: Operand, alpha: Any = 1) -> Any:
        if isinstance(a, Tensor):
            return getattr(a, name)(b, alpha=alpha)
        if alpha == 1:
            return getattr(b, f"__r{name}__")(a)
        dtype = computed_in(b._common(a))
        return getattr(b._holding(b._as(a, dtype)), name)(b.to(dtype), alpha=alpha)

    return lowering


def _addmm(
    bias: Tensor, a: Tensor, b: Tensor, out_dtype: Any = None, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    sums = a.matmul(b, out_dtype=computed_in(a._dtype))
    beta, alpha = (factor if a.is_floating_point() else int(factor) for factor in (beta, alpha))
    sums, bias = sums if alpha == 1 else sums * alpha, bias.to(sums._dtype)
    return sums if beta == 0 else sums + (bias if beta == 1 else bias * beta)


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Any = None,
    scale_result: Any = None,
    *_: Any,
) -> Tensor:
    if scale_result is not None or scale_a.dtype != torch.float32:
        raise GraphError("only float32 scales for each tensor, row or column are supported")
    sums = a._scaled_product(b, scale_a, scale_b)
    return sums if bias is None else sums + bias.float()


def _variance(x: Tensor, *args: Any, **options: Any) -> Tensor:
    """One overload takes `unbiased` alone."""
    if args and isinstance(args[0], bool):
        return x._widened().var(unbiased=args[0])
    return x._widened().var(*args, **options)


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    masks = [index for index in indices if index is not None and index.dtype in (torch.bool, torch.uint8)]
    if masks and len(masks) == sum(index is not None for index in indices) == 1 and values.numel() == 1:
        before = next(place for place, index in enumerate(indices) if index is not None)
        mask = masks[0].bool().reshape(*masks[0].shape, *[1] * (x.ndim - before - masks[0].ndim))
        value = values.reshape(())
        return x.set(mask._select(x + value if accumulate else value.to(x.dtype), x))
    if masks:
        raise compat.DependsOnValues(torch.ops.aten.index_put.default)
    if accumulate:
        return x.set(x.index_put(_key(indices), values, True))
    x._put(_key(indices), values, False)
    return x


def _scatter(x: Tensor, dim: int, index: Tensor, src: Operand, *, reduce: str | None = None) -> Tensor:
    if reduce == "multiply":
        raise GraphError("reduce='multiply' is not supported")
    if reduce:
        return x.set(x.scatter_add(dim, index, src))
    x._scatter_along(dim, index, src, False)
    return x


def _power(base: Operand, exponent: Operand) -> Any:
    if type(base) is int and base == 2 and not exponent.is_floating_point():  # as in packing bits
        return 1 << exponent
    return _binary(Tensor.pow)(base, exponent)


def _one_hot(classes: Tensor, count: int) -> Tensor:
    """Torch 2.11's own decomposition does not check the classes."""
    is_valid = (classes >= ZERO) & (classes < count)
    checked = classes._checked(is_valid, 0, f"one_hot has a class outside 0 to {count - 1}", True)
    return checked.unsqueeze(-1).eq(classes._new(build.arange(count)))


def _arange(blank: Tensor, *bounds: Any) -> Tensor:
    start, step = (0, 1) if len(bounds) == 1 else (bounds[0], bounds[2] if len(bounds) > 2 else 1)
    counted = blank._positions(0)
    if not blank.is_floating_point():
        start, step = (x if isinstance(x, Integral) else int(x) for x in (start, step))
    elif not (isinstance(start, Integral) and isinstance(step, Integral)):
        counted = counted.double()
    return (counted if step == 1 else counted * step) + start


LOWERINGS: dict[str, Lowering] = {
    **{name: getattr(Tensor, name) for name in _METHODS.split()},
    **{name: _binary(getattr(Tensor, name)) for name in _BINARY.split()},
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), lambda a, b, dtype=None: a.matmul(b, out_dtype=dtype)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _addmm),
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh_copy"), lambda x, **_: x),
    **dict.fromkeys(("index", "_unsafe_index"), lambda x, indices: x[_key(indices)]),
    "__lshift__": Tensor.bitwise_left_shift,
    "__rshift__": Tensor.bitwise_right_shift,
    "_int_mm": lambda a, b: a.matmul(b, out_dtype="int32"),
    "_log_softmax": lambda x, dim, to_float: x._widened().log_softmax(dim),
    "_scaled_mm": _scaled_mm,
    "_softmax": lambda x, dim, to_float: x._widened().softmax(dim),
    "add": _scaled("add"),
    "avg_pool2d": functools.partial(windows.average_pool, 2),
    "avg_pool3d": functools.partial(windows.average_pool, 3),
    "constant_pad_nd": lambda x, pad, value=None: x.pad(pad, value=value),
    "convolution": windows.convolution,
    "copy": lambda x, source, *_: filled(x, source),
    "copy_": lambda x, source, *_: x.set(source),
    "embedding": lambda weight, indices, *_: indices.embedding(weight),
    "gather": lambda x, dim, index, **_: x.gather(dim, index),
    "index_put": lambda x, *args: _index_put(x.clone(), *args),
    "index_put_": _index_put,
    "layer_norm": lambda x, *args: x.layer_norm(*args[:4]),
    "max_pool2d_with_indices": functools.partial(windows.max_pool, 2),
    "max_pool3d_with_indices": functools.partial(windows.max_pool, 3),
    "one_hot": _one_hot,
    "pow": _power,
    "prims.convert_element_type": lambda x, dtype: x,
    "prims.copy_to": Tensor.set,
    "prims.div": lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"),
    "prims.fma": lambda a, b, c: (
        c._widened() + _binary(Tensor.mul)(*(x._widened() if isinstance(x, Tensor) else x for x in (a, b)))
    ),
    "prims.fmax": lambda a, b: b.where(a.isnan(), a.where(b.isnan(), a.maximum(b))),
    "prims.fmin": lambda a, b: b.where(a.isnan(), a.where(b.isnan(), a.minimum(b))),
    "prims.signbit": lambda x: (
        x.view(f"int{8 * x.dtype.itemsize}") < ZERO if x.is_floating_point() else x < ZERO
    ),
    "prims.sum": lambda x, dims, **_: x.sum(dims) if dims else x,
    "prims.var": lambda x, dims, correction=1, **_: x.var(dims, correction=correction),
    "rsub": lambda a, b, *scale, **alpha: _scaled("sub")(b, a, *scale, **alpha),
    "scatter": lambda x, *args, **options: _scatter(x.clone(), *args, **options),
    "scatter_": _scatter,
    "sort": lambda x, *args, stable=None, **options: x.sort(*args, **options),
    "std": lambda *args, **options: _variance(*args, **options).sqrt(),
    "sub": _scaled("sub"),
    "var": _variance,
    "where": lambda condition, a, b: condition.bool()._select(a, b),
}
LOWERINGS |= {f"prims.{name}": LOWERINGS[name] for name in ("abs", "neg", "sqrt", "where")}

# These take zeros of their result's shape and dtype first.
FACTORIES: dict[str, Lowering] = {
    **dict.fromkeys(
        ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
        lambda blank, *_: blank,
    ),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), lambda blank, *_: blank),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda blank, *_: filled(blank, ONE)),
    **dict.fromkeys(
        ("full", "full_like", "new_full", "fill", "scalar_tensor", "prims.scalar_tensor"),
        lambda blank, *args: filled(blank, args[-1]),
    ),
    "arange": _arange,
}

# Views that their schemas do not call so, and ops that change only a tensor's shape and strides.
VIEWS = {
    "_unsafe_view", "as_strided_", "detach_", "squeeze_", "t_", "transpose_", "unsafe_split",
    "unsafe_split_with_sizes", "unsqueeze_",
}  # fmt: skip
