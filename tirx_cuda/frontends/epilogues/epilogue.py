"""`tc.epilogue` and `tc.Epilogue`."""

from __future__ import annotations

import ast
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, overload

import numpy as np
import torch

from tirx_cuda.errors import GraphError, LaunchError, TraceError
from tirx_cuda.frontends.epilogues import fused, source
from tirx_cuda.frontends.epilogues.call import SCALES, Call
from tirx_cuda.frontends.epilogues.evaluation import Evaluation
from tirx_cuda.frontends.epilogues.names import IN_TEXT, Function, Scope
from tirx_cuda.frontends.epilogues.precision import COMPUTE_DTYPES, Precision
from tirx_cuda.frontends.epilogues.recipe import ACCUM, Recipe
from tirx_cuda.frontends.tensor.arguments import as_number
from tirx_cuda.frontends.tensor.promotion import dtype_name
from tirx_cuda.frontends.tensor.tensor import Tensor, realize
from tirx_cuda.graph import build
from tirx_cuda.kernels.matmul.api import Options
from tirx_cuda.kernels.op import refuse_tracing
from tirx_cuda.plan.plan import Plan
from tirx_cuda.runtime.custom_op import is_tracing

Examples = Mapping[str, Any] | None

_RESERVED = {"epilogue", *Options._fields} - set(SCALES)
_EXAMPLE_SIZE = 128


class Epilogue:
    """A function of a product's sums, for `tc.kernels.gemm(a, b, epilogue=...)`. `tc.epilogue` makes one."""

    def __init__(
        self,
        function: Callable[..., Any] | str,
        examples: Examples = None,
        *,
        compute_dtype: torch.dtype = torch.float32,
    ) -> None:
        compute = dtype_name(compute_dtype)
        if compute not in COMPUTE_DTYPES:
            raise GraphError(f"compute_dtype must be {' or '.join(COMPUTE_DTYPES)}, not {compute}")
        self._parsed = parsed = _parse(function, compute)
        self.__name__, self.__signature__ = parsed.name, parsed.signature
        self.__doc__ = ast.get_docstring(parsed.definition) if parsed.name != "lambda" else None  # type: ignore[arg-type]
        parameters = parsed.signature.parameters
        for node in ast.iter_child_nodes(parsed.definition.args):
            if isinstance(node, ast.arg) and node.arg in _RESERVED:
                raise parsed.source.error(node, f"gemm has its own {node.arg}=; rename this parameter")
        if ACCUM not in parameters:
            raise parsed.source.error(parsed.definition, f"an epilogue needs a parameter named {ACCUM}")
        if not isinstance(examples, Mapping | None):
            raise GraphError(
                f"examples must be a dict of tensors and numbers, not a {type(examples).__name__}"
            )
        self._examples = examples and {name: _without_data(x) for name, x in examples.items()}
        outputs = {name: x for name, x in (self._examples or {}).items() if name not in parameters}
        self._recipe = Recipe(parsed, compute, {name: _tensor(name, x).dtype for name, x in outputs.items()})
        if examples is not None:
            self._check(outputs)

    def __repr__(self) -> str:
        return f"<epilogue {self.__name__}({', '.join(self.__signature__.parameters)})>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Apply it to plain tensors, op by op in NumPy. If `accum` is float64, so is the arithmetic.

        Its results are of `accum`'s kind: torch tensors, NumPy arrays or lazy tensors.
        """
        if torch.compiler.is_dynamo_compiling() or is_tracing():
            refuse_tracing(f"cannot trace <epilogue {self.__name__}>; write it in torch")
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise GraphError(f"{self!r}: {error}") from None
        bound.apply_defaults()
        given = bound.arguments[ACCUM]
        accum = given if isinstance(given, Tensor) else Tensor(given, "interpreter")
        precision = Precision(self._recipe.compute, is_exact=accum._dtype == "float64")

        def lazy(x: Any) -> Any:
            if (number := as_number(x)) is not None:
                return accum._new(build.scalar(number, precision.number_dtype(number)))
            return None if x is None else precision.entering(accum._lift(x))

        operands = {name: lazy(x) for name, x in bound.arguments.items() if name != ACCUM}
        outputs = self._recipe.outputs(Evaluation(precision), accum, operands)
        if isinstance(given, Tensor):
            return outputs.pack(outputs.values)
        values = [x.clone() for x in outputs.values]
        realize(*values)
        if isinstance(given, np.ndarray):
            return outputs.pack([x.numpy() for x in values])
        return outputs.pack([x.torch().to(getattr(given, "device", "cpu")) for x in values])

    def plan(self, a: torch.Tensor | None = None, b: torch.Tensor | None = None, /, **keywords: Any) -> Plan:
        """What `gemm(a, b, epilogue=self, **keywords)` would run. Meta tensors will do, and nothing is built.

        With no tensors, it is planned for its examples, or else for square matrices.
        """
        return self._prepare(a, b, keywords).executable.plan

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Write a picture of `plan()`, as `Plan.draw` does."""
        self.plan().draw(path)

    def _multiply(self, a: Any, b: Any, options: Options, operands: dict[str, Any]) -> Any:
        if is_tracing():
            raise TraceError("cannot trace gemm with epilogue=; write both in torch, and they fuse too")
        return fused.multiply(self._recipe, a, b, options, operands)

    def _prepare(self, a: Any, b: Any, keywords: dict[str, Any]) -> fused.Fused:
        if a is None and b is None:
            parameters = self.__signature__.parameters
            square = torch.empty(_EXAMPLE_SIZE, _EXAMPLE_SIZE, dtype=torch.float16, device="meta")
            needed = {name: square for name, p in parameters.items() if p.default is inspect.Parameter.empty}
            examples = needed if self._examples is None else self._examples
            keywords = {name: x for name, x in examples.items() if name in parameters} | keywords
            shape = _tensor(ACCUM, keywords.pop(ACCUM, None)).shape
            dtype = torch.int8 if self._recipe.compute == "int32" else torch.float16
            a, b = (square.new_empty(s, dtype=dtype) for s in ((*shape[:-1], 64), (64, *shape[-1:])))
        options = Options(**{name: keywords.pop(name) for name in Options._fields if name in keywords})
        return fused.Fused(self._recipe, Call.of(self._recipe, a, b, options, keywords), options, is_dry=True)

    def _check(self, outputs: dict[str, torch.Tensor]) -> None:
        """An output's example may have further dimensions of size 1."""
        prepared = self._prepare(None, None, {})
        for name, shape in zip(prepared.names, prepared.shapes, strict=True):
            if name in outputs and list(outputs[name].squeeze().shape) != [n for n in shape if n != 1]:
                raise LaunchError(f"{name} has shape {shape}, but its example {tuple(outputs[name].shape)}")


@overload
def epilogue(
    function: Callable[..., Any] | str, examples: Examples = None, *, compute_dtype: torch.dtype = ...
) -> Epilogue: ...
@overload
def epilogue(
    *, examples: Examples = None, compute_dtype: torch.dtype = ...
) -> Callable[[Callable[..., Any]], Epilogue]: ...
def epilogue(function: Any = None, examples: Examples = None, *, compute_dtype: Any = torch.float32) -> Any:
    """Parse a function, or source text that ends with one, for `tc.kernels.gemm(a, b, epilogue=...)`.

    Its parameter `accum` is the product, and `gemm` is given the others by name.

    examples: a tensor or number for each parameter, with which it is checked now. One for an output gives
        that output its dtype.
    compute_dtype: what `accum` and float operands are converted to.
    """
    if function is None:
        return functools.partial(Epilogue, examples=examples, compute_dtype=compute_dtype)
    return Epilogue(function, examples, compute_dtype=compute_dtype)


def _parse(function: Any, compute: str) -> Function:
    if isinstance(function, Epilogue):
        return function._parsed
    if isinstance(function, FunctionType):
        return Function.of(function)
    if not isinstance(function, str):
        raise TraceError(
            f"tc.epilogue takes a Python function or its source, not a {type(function).__name__}"
        )
    scope = Scope({}, Scope(IN_TEXT))
    return Evaluation(Precision(compute)).run(*source.of_text(function), scope)  # type: ignore[no-any-return]


def _without_data(example: Any) -> Any:
    if not isinstance(example, torch.Tensor | np.ndarray):
        return example
    dtype = getattr(torch, dtype_name(example.dtype))
    return torch.empty(tuple(example.shape), dtype=dtype, device="meta")


def _tensor(name: str, example: Any) -> torch.Tensor:
    if not isinstance(example, torch.Tensor):
        raise GraphError(f"the examples need a tensor for {name}, not {example!r}")
    return example
