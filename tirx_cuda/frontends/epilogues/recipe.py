"""What an epilogue takes and gives, however it is called."""

from __future__ import annotations

import ast
import collections
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tirx_cuda.errors import GraphError, LaunchError
from tirx_cuda.frontends.epilogues.evaluation import Evaluation
from tirx_cuda.frontends.epilogues.names import Function
from tirx_cuda.frontends.epilogues.source import body_of
from tirx_cuda.frontends.tensor.tensor import Tensor

ACCUM = "accum"


class Outputs(NamedTuple):
    names: list[str]
    values: list[Tensor]
    pack: Callable[[Sequence[Any]], Any]  # into what the function returns: one value, or a named tuple


@dataclass(frozen=True, eq=False)
class Recipe:
    function: Function
    compute: str
    dtypes: Mapping[str, torch.dtype]  # of the outputs that have examples

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """For every operand, in order. One that has none has `inspect.Parameter.empty`."""
        return {name: p.default for name, p in self.function.signature.parameters.items() if name != ACCUM}

    def operands(self, given: Mapping[str, Any]) -> dict[str, Any]:
        operands = {**self.defaults, **given}
        missing = [name for name, x in operands.items() if x is inspect.Parameter.empty]
        if missing or len(operands) > len(self.defaults):
            unknown = [name for name in given if name not in self.defaults]
            problem = f"has no operand {unknown[0]}" if unknown else f"needs {missing[0]}="
            takes = ", ".join(self.defaults) or "none"
            raise LaunchError(f"gemm: the epilogue {self.function.name} {problem}; it takes {takes}")
        return operands

    def outputs(self, evaluation: Evaluation, accum: Tensor, operands: dict[str, Any]) -> Outputs:
        function = self.function
        result = evaluation.enter(function, {ACCUM: accum.to(evaluation.precision.compute), **operands})
        returned: Any = body_of(function.definition)[-1]
        values = list(result) if isinstance(result, tuple) else [result]
        if not values or not all(isinstance(x, Tensor) for x in values):
            raise function.source.error(
                returned, "an epilogue returns a tensor, or a tuple of them", GraphError
            )
        parts = returned.value.elts if isinstance(returned.value, ast.Tuple | ast.List) else [returned.value]
        names = [getattr(part, "id", "") for part in parts]
        if len(names) != len(values):  # one expression gave the tuple
            names = [""] * len(values)
        if not isinstance(result, tuple):
            return Outputs([names[0] or "_0"], values, lambda results: results[0])
        kind = _named_tuple(tuple(names))
        return Outputs(list(kind._fields), values, kind._make)


@functools.cache
def _named_tuple(names: tuple[str, ...]) -> Any:
    """An output with no name of its own is called by its place, such as `_1`."""
    return collections.namedtuple("Outputs", names, rename=True)
