"""A Definition: a problem's axes, tensors and reference. Nothing here runs the reference."""

import ast
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tirx_cuda.dtypes import DTYPES
from tirx_cuda.workloads import expressions
from tirx_cuda.workloads.models import FieldError, Model, Name, Size, check_fields_of_type, in_field

MOST_RANK = 16
MOST_SOURCE_CHARACTERS = 1 << 20

FP4 = "float4_e2m1fn_x2"
_BITS = {dtype.tvm: dtype.bits for dtype in DTYPES.values() if dtype.lanes == 1} | {FP4: 4}
_SPELLINGS = (
    {dtype.name: dtype.tvm for dtype in DTYPES.values()}
    | {f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)}
    | {"half": "float16", "float": "float32", "double": "float64", "long": "int64", "float4_e2m1": FP4}
)


def _dtype(text: str) -> str:
    name = text.strip().lower().removeprefix("torch.")
    name = _SPELLINGS.get(name, name)
    if name not in _BITS:
        raise FieldError(f"unknown dtype {text!r}; choose from {', '.join(_BITS)}")
    return name


def _dimension(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


Shape = tuple[int, ...]


class Axis(Model):
    type: Literal["const", "var", "expr"]
    value: Size | None = None
    expression: str | None = None
    description: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_fields_of_type(self, value="const", expression="expr")
        return self


class Operand(Model):
    """An input or output. With a `shape` of None it is a Python scalar."""

    shape: Annotated[list[Annotated[str, BeforeValidator(_dimension)]], Field(max_length=MOST_RANK)] | None
    dtype: Annotated[str, AfterValidator(_dtype)]
    description: str | None = None
    optional: bool = False  # in real files, though in no schema; we pass the input all the same

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def sizes(self, axes: Mapping[str, int]) -> Shape:
        return tuple(expressions.evaluate(dimension, axes) for dimension in self.shape or ())

    def nbytes(self, axes: Mapping[str, int]) -> int:
        return 0 if self.shape is None else math.prod(self.sizes(axes)) * _BITS[self.dtype] // 8


class Definition(Model):
    """The fields of both dialects. The order of `inputs` and `outputs` is that of the arguments."""

    name: Name
    axes: dict[Name, Axis]
    inputs: dict[Name, Operand]
    outputs: Annotated[dict[Name, Operand], Field(min_length=1)]
    reference: Annotated[str, Field(max_length=MOST_SOURCE_CHARACTERS)]
    description: str | None = None
    op_type: str | None = None
    constraints: list[str] | None = None
    tags: list[str] | None = None
    hf_id: str | None = None
    custom_inputs_entrypoint: str | None = None

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        known = {name for name, axis in self.axes.items() if axis.type != "expr"}
        for name, axis in self.axes.items():
            if axis.expression is not None:
                with in_field("axes", name, "expression"):
                    _check_reads(axis.expression, known)
                known.add(name)
        for side, name, operand in self._operands():
            if side == "outputs" and name in self.inputs:
                raise FieldError("an input has this name too; rename one", side, name)
            for index, dimension in enumerate(operand.shape or ()):
                with in_field(side, name, "shape", index):
                    _check_reads(dimension, known)
        return self

    @model_validator(mode="after")
    def _check_code(self) -> Self:
        with in_field("reference"):
            functions = {s.name for s in parse_python(self.reference).body if isinstance(s, ast.FunctionDef)}
        if "run" not in functions:
            raise FieldError("it must define a function `run` at its top level", "reference")
        if self.custom_inputs_entrypoint:
            if self.custom_inputs_entrypoint not in functions:
                raise FieldError("the reference defines no such function", "custom_inputs_entrypoint")
            if shared := self.inputs.keys() & self.axes.keys():  # the entry point gets both in one dict
                raise FieldError("an axis has this name too; rename one", "inputs", min(shared))
        for index, constraint in enumerate(self.constraints or ()):
            with in_field("constraints", index):
                parse_python(constraint.strip())
        return self

    def resolve(self, given: Mapping[str, int]) -> dict[str, int]:
        """Every axis's value, from those of the variable axes."""
        if unknown := given.keys() - self.axes.keys():
            known = ", ".join(self.axes)
            raise FieldError(f"the definition has no such axis, only {known}", "axes", min(unknown))
        if unset := [name for name, axis in self.axes.items() if axis.type == "var" and name not in given]:
            options = " ".join(f"--axis {name}=N" for name in unset)
            raise FieldError(f"no value for {', '.join(unset)}; give a workload, or {options}", "axes")
        axes = {**given, **{name: axis.value for name, axis in self.axes.items() if axis.value is not None}}
        for name, axis in self.axes.items():
            with in_field("axes", name):
                if axis.expression is not None:
                    axes[name] = expressions.evaluate(axis.expression, axes)
                if given.get(name, axes[name]) != axes[name]:
                    raise FieldError(f"the definition makes it {axes[name]}, not {given[name]}")
        return axes

    def bind(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
        """The variable axes that the shapes of actual inputs give."""
        bound: dict[str, int] = {}
        for name, shape in shapes.items():
            declared = self.inputs[name].shape or []
            if len(shape) != len(declared):
                raise FieldError(f"its shape is {list(shape)}, not [{', '.join(declared)}]", "inputs", name)
            for axis, size in zip(declared, shape, strict=True):
                is_variable = axis in self.axes and self.axes[axis].type == "var"
                if is_variable and bound.setdefault(axis, size) != size:
                    raise FieldError(f"its {axis} is {size}, but {bound[axis]} elsewhere", "inputs", name)
        return bound

    def nbytes(self, axes: Mapping[str, int]) -> int:
        """Of all inputs and outputs."""
        return sum(operand.nbytes(axes) for _, _, operand in self._operands())

    def _operands(self) -> Iterator[tuple[str, str, Operand]]:
        for side in ("inputs", "outputs"):
            yield from ((side, name, operand) for name, operand in getattr(self, side).items())


def parse_python(source: str | bytes) -> ast.Module:
    """As Python reads a file, which may start with a byte-order mark. Text is saved as UTF-8."""
    try:
        return ast.parse(source.encode() if isinstance(source, str) else source)
    except SyntaxError as error:
        raise FieldError(f"not valid Python: {error.msg}, on its line {error.lineno}") from None
    except (ValueError, RecursionError, MemoryError):
        raise FieldError("not valid Python: it is nested too deeply, or holds a null character") from None


def _check_reads(expression: str, known: set[str]) -> None:
    if expression not in known and (unknown := expressions.names(expression) - known):
        raise FieldError(f"{min(unknown)!r} is not an axis declared before this; add it to `axes`")
