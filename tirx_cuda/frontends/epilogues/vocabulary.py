"""The functions that an epilogue may call. Most are `Tensor`'s methods of the same names."""

import builtins
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch

from tirx_cuda.errors import GraphError
from tirx_cuda.frontends.tensor.promotion import Fixed
from tirx_cuda.frontends.tensor.tensor import Tensor

Operation = Callable[..., Any]

_METHODS = """
    abs acos add amax amin argmax argmin asin atan atan2 bitwise_and bitwise_not bitwise_or bitwise_xor ceil
    chunk clamp clip clone contiguous cos cosh cumsum div eq erf exp exp2 expm1 flatten floor floor_divide
    fmod ge gelu gt hardswish isfinite isinf isnan layer_norm le leaky_relu log log10 log1p log2 log_softmax
    logical_and logical_not logical_or logical_xor logsumexp lt masked_fill max maximum mean min minimum mul
    ne neg permute pow prod reciprocal relu remainder reshape rms_norm round rsqrt sigmoid sign silu sin sinh
    size softmax softplus split sqrt square squeeze std sub sum t tan tanh transpose tril triu trunc
    unflatten unsqueeze var
""".split()  # noqa: SIM905


def _method(name: str) -> Operation:
    def call(x: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(x, Tensor | int | float):
            raise GraphError(f"{name} takes a tensor or a number, not a {type(x).__name__}")
        if isinstance(x, Tensor):
            return getattr(x, name)(*args, **kwargs)
        other = next((y for y in (*args, *kwargs.values()) if isinstance(y, Tensor)), None)
        if other is not None:
            return call(other._beside(x), *args, **kwargs)
        number = Tensor(torch.tensor(x, dtype=torch.float64 if type(x) is float else None), "interpreter")
        result = call(number, *args, **kwargs).item()
        return call(float(x), *args, **kwargs) if type(result) is float and type(x) is not float else result

    return call


METHODS = {name: _method(name) for name in _METHODS}


def _extreme(name: str) -> Operation:
    """Of several values, as in Python; or of one over a list of dimensions, as in CUTLASS."""

    def call(x: Any, *others: Any, **kwargs: Any) -> Any:
        if isinstance(x, tuple) and x and not others:
            x, *others = x  # type: ignore[assignment]
        if others and not kwargs and not isinstance(others[0], tuple):
            return functools.reduce(METHODS[f"{name}imum"], others, x)
        return METHODS[f"a{name}"](x, *others, **kwargs)

    return call


def where(condition: Any, input: Any, other: Any) -> Any:
    if isinstance(condition, Tensor):
        return condition.to("bool")._select(input, other)
    return input if condition else other


def _with_keyword(name: str, keyword: str) -> Operation:
    """CUTLASS has a name of its own for the last argument."""

    def call(*args: Any, **kwargs: Any) -> Any:
        last = [kwargs.pop(keyword)] if keyword in kwargs else []
        return METHODS[name](*args, *last, **kwargs)

    return call


def _for_tensors(python: Operation, ours: Operation | None) -> Operation:
    """One of Python's own functions, which numbers alone still go to."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(x, Tensor) for x in (*args, *kwargs.values())):
            return python(*args, **kwargs)
        if ours is None:
            raise GraphError(f"math.{python.__name__} takes only numbers")
        return ours(*args, **kwargs)

    return call


METHODS["view"] = METHODS["reshape"]
METHODS["where"] = lambda x, condition, other: where(condition, x, other)
_QUALIFIED: dict[str, Operation] = {  # after `torch.`, `F.` or `math.`
    **METHODS,
    "where": where,
    "identity": lambda x: x,
    "multiply_add": lambda x, y, z: x * y + z,
    "hardsigmoid": lambda x: METHODS["clamp"](x + 3, Fixed(0), Fixed(6)) / 6,
    "cat": Tensor.cat,
}
BARE = {
    **_QUALIFIED,
    **{name: _for_tensors(getattr(builtins, name), METHODS[name]) for name in ("abs", "pow", "round")},
    "max": _extreme("max"),
    "min": _extreme("min"),
    "reshape": _with_keyword("reshape", "new_shape"),
    "permute": _with_keyword("permute", "indices"),
}

_KNOWN: dict[Any, Operation] = {
    getattr(module, name): ours
    for module in (math, torch, torch.nn.functional)
    for name, ours in _QUALIFIED.items()
    if callable(getattr(module, name, None))
}
del _KNOWN[math.prod], _KNOWN[math.remainder]  # they mean other things than torch's
_KNOWN[math.fabs] = METHODS["abs"]
_KNOWN |= {getattr(builtins, name): BARE[name] for name in ("abs", "max", "min", "pow", "round", "sum")}


def standing_for(function: Any) -> Operation | None:
    """Ours, for a function of torch, of `math` or of CUTLASS's epilogues, however it was imported."""
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    if package in ("cutlass", "cutlass_cppgen"):
        return BARE.get(getattr(function, "__name__", ""))
    known = _KNOWN.get(function) if isinstance(function, Hashable) else None
    return _for_tensors(function, known) if package == "math" else known
