"""Products, norms and activations, named as in `torch.nn.functional`. Each rounds its result once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self

from tirx_cuda.errors import GraphError
from tirx_cuda.frontends.tensor.arguments import flag, integers, number
from tirx_cuda.frontends.tensor.elementwise import Operand
from tirx_cuda.frontends.tensor.maths import ONE, ZERO
from tirx_cuda.frontends.tensor.promotion import DTypeLike, Fixed, dtype_name
from tirx_cuda.frontends.tensor.reductions import Reductions
from tirx_cuda.graph import build
from tirx_cuda.graph.elements import FLOATS, computed_in, itemsize
from tirx_cuda.graph.node import Node

_EPSILONS = {"float32": 2.0**-23, "float64": 2.0**-52}
_HALF, _MINUS_INFINITY = Fixed(0.5), Fixed(-math.inf)


class Layers(Reductions):
    __slots__ = ()

    def matmul(self, other: Operand, *, out_dtype: DTypeLike | None = None) -> Self:
        """As `torch.matmul`. Sums are float32 for narrow floats and int32 for int8, until `out_dtype`."""
        other = self._lift(other)
        both_fp8 = all(x.is_floating_point() and itemsize(x._dtype) == 1 for x in (self, other))
        if (self._dtype != other._dtype and not both_fp8) or self._dtype == "bool":
            raise GraphError(f"matmul needs numbers of one dtype, not {self._dtype} and {other._dtype}")
        a, b = self[None] if self.ndim == 1 else self, other[:, None] if other.ndim == 1 else other
        if min(a.ndim, b.ndim) == 0 or a.shape[-1] != b.shape[-2]:
            raise GraphError(f"cannot multiply shapes {list(self.shape)} and {list(other.shape)}")
        (m, k), n = a.shape[-2:], b.shape[-1]
        batch = build.broadcast_shapes(a._layout.shape[:-2], b._layout.shape[:-2])
        # Products that share B are the rows of one, which reads it once.
        b = b.reshape(*[1] * (len(batch) + 2 - b.ndim), *b.shape)
        apart = max((axis + 1 for axis in range(len(batch)) if b.shape[axis] != 1), default=0)
        count, rows = math.prod(batch[:apart]), math.prod(batch[apart:]) * m
        left = build.reshape(a.expand(*batch, m, k)._node, (count, rows, k))
        right = build.reshape(b.expand(*batch[:apart], *b.shape[apart:])._node, (count, k, n))
        product = _product(left, right, self._dtype if out_dtype is None else dtype_name(out_dtype))
        return self._new(product).reshape((*batch, *[m] * (self.ndim > 1), *[n] * (other.ndim > 1)))

    __matmul__ = mm = bmm = matmul

    def __rmatmul__(self, other: Operand) -> Self:
        return self._lift(other).matmul(self)

    def _scaled_product(self, other: Self, *scales: Self | None) -> Self:
        """As `kernels.gemm` has it before rounding."""
        sums = self.matmul(other, out_dtype="float32" if self.is_floating_point() else "int32")
        for scale in scales:
            sums = sums if scale is None else sums.to("float32") * scale.to("float32")
        return sums

    def linear(self, weight: Operand, bias: Operand = None) -> Self:
        weight = self._lift(weight).t()
        if bias is None:
            return self.matmul(weight)
        sums = self.matmul(weight, out_dtype=computed_in(self._dtype))
        return (sums + self._lift(bias).to(sums._dtype)).to(self._dtype)

    def embedding(self, weight: Operand) -> Self:
        """The rows of `weight` that this tensor's integers name."""
        table = self._lift(weight)
        if not table.ndim:
            raise GraphError("an embedding's weight needs a dimension to index")
        return table._gather([table._index(self, 0)])

    def softmax(self, dim: int, dtype: DTypeLike | None = None) -> Self:
        x = self._in(dtype)
        if not x.numel():
            return x.clone()
        powers = x._shifted(dim, "softmax").exp()
        return (powers * powers.sum(dim, True).reciprocal()).to(x._dtype)

    def log_softmax(self, dim: int, dtype: DTypeLike | None = None) -> Self:
        x = self._in(dtype)
        if not x.numel():
            return x.clone()
        shifted = x._shifted(dim, "log_softmax")
        return (shifted - shifted.exp().sum(dim, True).log()).to(x._dtype)

    def _shifted(self, dim: int, function: str) -> Self:
        x = self._floats(function)
        return x - x.amax(self._axis(dim), True)

    def rms_norm(
        self, normalized_shape: int | Sequence[int], weight: Operand = None, eps: float | None = None
    ) -> Self:
        x, dims = self._floats("rms_norm"), self._last_axes(normalized_shape)
        eps = _EPSILONS[x._dtype] if eps is None else eps
        return self._affine(x * (x.square().mean(dims, True) + eps).rsqrt(), weight, None)

    def layer_norm(
        self,
        normalized_shape: int | Sequence[int],
        weight: Operand = None,
        bias: Operand = None,
        eps: float = 1e-5,
    ) -> Self:
        x, dims = self._floats("layer_norm"), self._last_axes(normalized_shape)
        centred = x - x.mean(dims, True)
        return self._affine(centred * (centred.square().mean(dims, True) + eps).rsqrt(), weight, bias)

    def _last_axes(self, shape: int | Sequence[int]) -> list[int]:
        sizes = integers(shape)
        if not sizes or self._layout.shape[-len(sizes) :] != sizes:
            raise GraphError(f"shape {list(self.shape)} does not end in {list(sizes)}")
        return list(range(-len(sizes), 0))

    def _affine(self, x: Self, weight: Operand, bias: Operand) -> Self:
        x = x if weight is None else x * self._lift(weight).to(x._dtype)
        return (x if bias is None else x + self._lift(bias).to(x._dtype)).to(self._dtype)

    def relu(self) -> Self:
        return self.maximum(ZERO)

    def leaky_relu(self, negative_slope: float = 0.01) -> Self:
        return self.where(self > ZERO, self * negative_slope)

    def silu(self) -> Self:
        x = self._floats("silu")
        return (x * x.sigmoid()).to(self._dtype)

    def gelu(self, approximate: str = "none") -> Self:
        x = self._floats("gelu")
        if approximate not in ("none", "tanh"):
            raise GraphError(f"approximate is 'none' or 'tanh', not {approximate!r}")
        if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel
            scale = 2 * math.sqrt(2 / math.pi)
            return (x * (x * (x * x * Fixed(0.044715 * scale) + Fixed(scale))).sigmoid()).to(self._dtype)
        return (x * _HALF * ((x * Fixed(math.sqrt(0.5))).erf() + ONE)).to(self._dtype)

    def hardswish(self) -> Self:
        x = self._floats("hardswish")
        return (x * (x + Fixed(3)).clamp(ZERO, Fixed(6)) / Fixed(6)).to(self._dtype)

    def softplus(self, beta: float = 1.0, threshold: float = 20.0) -> Self:
        x = self._floats("softplus")
        return x.where(x * beta > threshold, (x * beta).exp().log1p() / beta).to(self._dtype)

    def scaled_dot_product_attention(
        self,
        key: Operand,
        value: Operand,
        attn_mask: Operand = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Self:
        """This tensor is the query. A query that `attn_mask` leaves no key gives zeros."""
        key, value = self._lift(key), self._lift(value)
        is_causal, enable_gqa = flag("is_causal", is_causal), flag("enable_gqa", enable_gqa)
        if number("dropout_p", dropout_p):
            raise GraphError("dropout is for training; pass dropout_p=0, or call eval() on the module")
        if min(self.ndim, key.ndim, value.ndim) < 2 + enable_gqa or not self.is_floating_point():
            raise GraphError(
                "attention takes floats of shape [..., length, head_dim], with heads before for GQA"
            )
        if is_causal and attn_mask is not None:
            raise GraphError("attention takes is_causal or attn_mask, not both")

        def product(a: Self, b: Self, dtype: str) -> Self:
            if not enable_gqa or a.shape[-3] == b.shape[-3]:
                return a.matmul(b, out_dtype=dtype)
            if not b.shape[-3] or a.shape[-3] % b.shape[-3]:
                raise GraphError(f"{a.shape[-3]} query heads are not a multiple of {b.shape[-3]} key heads")
            return a.unflatten(-3, (b.shape[-3], -1)).matmul(b.unsqueeze(-3), out_dtype=dtype).flatten(-4, -3)

        scale = (self.shape[-1] or 1) ** -0.5 if scale is None else scale
        scores = product(self, key.mT, computed_in(self._dtype)) * scale
        if is_causal:
            scores = scores.where(scores._diagonals() <= ZERO, _MINUS_INFINITY)
        elif attn_mask is not None:
            mask = self._lift(attn_mask)
            scores = (
                scores.where(mask, _MINUS_INFINITY)
                if mask._dtype == "bool"
                else scores + mask.to(scores._dtype)
            )
        weights = scores.softmax(-1)
        if attn_mask is not None and scores.numel():
            weights = weights.masked_fill(scores.amax(-1, True).eq(_MINUS_INFINITY), ZERO)
        return product(weights.to(self._dtype), value, self._dtype)


def _product(a: Node, b: Node, dtype: str) -> Node:
    sums = "int32" if a.dtype == "int8" else computed_in(a.dtype)
    if a.shape[-1] == 0:
        return build.full((*a.shape[:2], b.shape[2]), build.const(0, dtype))
    narrow = [_before_widening(x) for x in (a, b)]
    # The products of halves are exact in float32, so tensor cores can serve.
    if narrow[0].dtype == narrow[1].dtype:
        a, b = narrow
    is_direct = dtype in FLOATS and computed_in(dtype) == sums and itemsize(dtype) > 1
    return build.cast(build.make("matmul", a, b, attrs=dtype if is_direct else sums), dtype)


def _before_widening(node: Node) -> Node:
    base, layout = build.viewed(node)
    if base.op == "cast" and base.dtype == "float32" and base.inputs[0].dtype in ("float16", "bfloat16"):
        return build.view(base.inputs[0], layout)
    return node
