"""An epilogue's dtypes: what it computes in, and its casts."""

import functools
from typing import Any

import torch

from tirx_cuda.errors import GraphError
from tirx_cuda.frontends.tensor.promotion import DTypeLike, category, dtype_name
from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.graph.elements import FLOATS, computed_in
from tirx_cuda.registry.intrinsic import Intrinsic

COMPUTE_DTYPES = ("float32", "float16", "bfloat16", "float64", "int32")

_CASTS = {
    "half": "float16", "bfloat16": "bfloat16", "float": "float32", "double": "float64", "int": "int32",
    "long": "int64", "bool": "bool",
}  # fmt: skip
_OVER_INT32 = ("int64", "uint32", "uint64")
_BUILT_IN = {"float": float, "int": int, "bool": bool}


class Precision:
    """`is_exact` widens the compute dtype to float64, for a reference."""

    def __init__(self, compute: str, is_exact: bool = False) -> None:
        self.declared, self.compute = compute, "float64" if is_exact else compute
        self._stated: dict[int, tuple[Tensor, torch.dtype]] = {}  # by the `id` of a storage
        self.methods = {
            **{name: functools.partial(self._cast, dtype=dtype) for name, dtype in _CASTS.items()},
            "to": self._cast,
            "type_as": lambda x, other: self._cast(x, self.dtype_of(other)),
        }
        self.functions = {
            **{name: functools.partial(self._built_in, name) for name in _BUILT_IN},
            "cast": self._cast,
        }

    def entering(self, operand: Tensor) -> Tensor:
        """A float goes to the compute dtype, and so does an integer if that is one and holds it."""
        is_alike = category(operand._dtype) == category(self.compute) and operand._dtype not in _OVER_INT32
        return self._stating(operand.to(self.compute) if is_alike else operand, operand.dtype)

    def number_dtype(self, number: Any) -> str:
        if isinstance(number, bool):
            return "bool"
        if isinstance(number, int):
            return "int64"
        return computed_in(self.compute) if self.compute in FLOATS else "float32"

    def dtype_of(self, x: Any) -> torch.dtype:
        """As the function sees it: an operand's is what it was given in."""
        if not isinstance(x, Tensor):
            raise GraphError(f"a {type(x).__name__} has no dtype")
        return self.stated(x) or x.dtype

    def stated(self, x: Tensor) -> torch.dtype | None:
        """The dtype of an operand or of a cast's result, and of their views."""
        return self._stated.get(id(x._storage), (x, None))[1]

    def apply(self, intrinsic: Intrinsic, *args: Any, **kwargs: Any) -> Any:
        """An intrinsic has its own types, so a reference gives it what the kernel would."""

        def narrowed(x: Any) -> Any:
            return x.to(self.declared) if isinstance(x, Tensor) and x._dtype == self.compute else x

        def widened(x: Tensor) -> Tensor:
            return x.to(self.compute) if x._dtype == self.declared else x

        if intrinsic._written:
            raise GraphError(f"{intrinsic.name} writes an operand, and an epilogue changes nothing in place")
        if not any(isinstance(x, Tensor) for x in (*args, *kwargs.values())):
            raise GraphError(f"{intrinsic.name} needs a tensor among its operands")
        result = intrinsic(*map(narrowed, args), **{name: narrowed(x) for name, x in kwargs.items()})
        return tuple(map(widened, result)) if isinstance(result, tuple) else widened(result)

    def _stating(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        self._stated[id(x._storage)] = x, dtype
        return x

    def _cast(self, x: Any, dtype: DTypeLike) -> Tensor:
        if not isinstance(x, Tensor):
            raise GraphError(f"only a tensor can be cast to {dtype}, not a {type(x).__name__}")
        cast = x.clone() if x._dtype == dtype_name(dtype) else x.to(dtype)
        return self._stating(cast, cast.dtype)

    def _built_in(self, name: str, x: Any) -> Any:
        return self._cast(x, _CASTS[name]) if isinstance(x, Tensor) else _BUILT_IN[name](x)
