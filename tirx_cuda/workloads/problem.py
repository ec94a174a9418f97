"""From a definition's file to its cases: workloads in which every axis and input is settled."""

import contextlib
import json
import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import safetensors

from tirx_cuda.errors import FileError
from tirx_cuda.workloads import expressions, files, layouts
from tirx_cuda.workloads.definition import Axis, Definition, Operand
from tirx_cuda.workloads.files import Entry
from tirx_cuda.workloads.models import FieldError
from tirx_cuda.workloads.workload import Dialect, Input, Scalar, Workload

MOST_TENSOR_BYTES = 256 << 30
# For a scalar that has no value. Most are scales or epsilons: a negative one gives NaN, and 1 hides a bug.
_SOME_FLOAT = 0.5


@dataclass(frozen=True)
class Case:
    definition: Definition
    workload: Workload  # it names every input
    dialect: Dialect
    blobs: dict[str, Path]  # the safetensors files that were found, by input

    @property
    def axes(self) -> dict[str, int]:
        return self.definition.resolve(self.workload.axes)


class Problem:
    """A definition and its workloads, read and validated."""

    def __init__(self, path: Path) -> None:
        self._entry = files.read_one(path)
        self.definition = self._entry.parse(Definition)
        self._file = layouts.workload_file(path)
        self._workloads: list[tuple[Entry, Workload]] = []
        is_bare = False
        for line in files.read(self._file) if self._file else ():
            entry = self._unwrapped(line)
            is_bare = is_bare if self._workloads else entry is line
            self._workloads.append((entry, entry.parse(Workload)))
        self.dialect = self._dialect(is_bare)

    def cases(self, overrides: Mapping[str, int], most: int | None = None) -> list[Case]:
        """The first `most` workloads, with those of the `overrides` that are this problem's axes."""
        overrides = {name: size for name, size in overrides.items() if name in self.definition.axes}
        if self._file and not (self._workloads or overrides):
            raise FileError(f"{self._file}: it holds no workload; add one, delete it, or give --axis NAME=N")
        constants = {
            name: Axis(type="const", value=size)
            for name, size in overrides.items()
            if self.definition.axes[name].type != "var"
        }
        definition = self.definition.model_copy(update={"axes": self.definition.axes | constants})
        found: dict[str, Case] = {}
        for entry, workload in self._workloads or [(self._entry, self._blank())]:
            if len(found) == most:
                break
            try:
                case = self._case(definition, workload, overrides)
            except FieldError as error:
                raise entry.locate(error) from None
            found.setdefault(case.workload.model_dump_json(), case)
        return list(found.values())

    def _case(self, definition: Definition, workload: Workload, overrides: Mapping[str, int]) -> Case:
        if unknown := workload.inputs.keys() - definition.inputs.keys():
            known = ", ".join(definition.inputs)
            raise FieldError(f"the definition has no such input, only {known}", "inputs", min(unknown))
        inputs = {name: _settled(definition, name, workload.inputs.get(name)) for name in definition.inputs}
        blobs = {
            name: path
            for name, source in inputs.items()
            if source.path and self._file and (path := layouts.blob_file(source.path, self._file))
        }
        shapes = {name: _shape(path, inputs[name]) for name, path in blobs.items()}
        axes = definition.bind(shapes) | workload.axes | dict(overrides)
        axes |= _implied(definition, axes, overrides)
        if (size := definition.nbytes(definition.resolve(axes))) > MOST_TENSOR_BYTES:
            limit = f"the limit of {MOST_TENSOR_BYTES >> 30} GiB"
            raise FieldError(f"the tensors take 2**{math.log2(size):.0f} bytes, over {limit}", "axes")
        settled = workload.model_copy(update={"axes": axes, "inputs": inputs})
        if not self._workloads or workload.axes | dict(overrides) != workload.axes:
            # It is no longer the workload that its uuid names. Those that became the same get the same one.
            content = json.dumps([definition.name, settled.model_dump(exclude={"uuid"})], sort_keys=True)
            settled = settled.model_copy(update={"uuid": str(uuid.uuid5(uuid.NAMESPACE_OID, content))})
        return Case(definition, settled, self.dialect, blobs)

    def _blank(self) -> Workload:
        kind = Input(type="custom" if self.definition.custom_inputs_entrypoint else "random")
        return Workload(uuid="blank", axes={}, inputs=dict.fromkeys(self.definition.inputs, kind))

    def _unwrapped(self, line: Entry) -> Entry:
        """FlashInfer wraps each workload in a trace."""
        if not (isinstance(line.value, dict) and "workload" in line.value):
            return line
        if line.value.get("definition", self.definition.name) != self.definition.name:
            line.warn(f"it names another definition than {self.definition.name}", "definition")
        for key in sorted(line.value.keys() - {"definition", "workload", "solution", "evaluation"}):
            if key in Workload.model_fields:
                raise line.locate(FieldError("a workload's own keys go inside `workload`", key))
            line.stray([key], line.value[key], list(Workload.model_fields))
        return line["workload"]

    def _dialect(self, is_bare: bool) -> Dialect:
        """No file names its dialect, so go by what only one of them allows."""
        definition = self.definition
        needs_sol = (
            definition.hf_id
            or definition.custom_inputs_entrypoint
            or any(axis.type == "expr" for axis in definition.axes.values())
            or any(workload.tolerance for _, workload in self._workloads)
        )
        looks_like_sol = definition.tags is None and (is_bare or definition.op_type is None)
        return Dialect.SOL if needs_sol or looks_like_sol else Dialect.FLASHINFER


def _implied(definition: Definition, axes: Mapping[str, int], overrides: Mapping[str, int]) -> dict[str, int]:
    """Axes that a constraint gives, as `len_indptr == batch_size + 1` does, if they are unset or stale."""
    found, known = {}, {name: axis.value for name, axis in definition.axes.items() if axis.value} | dict(axes)
    for name, _, value in (text.strip().partition(" == ") for text in definition.constraints or ()):
        with contextlib.suppress(FieldError):  # it is no arithmetic on axes
            reads = expressions.names(value)
            is_open = name not in axes or (name not in overrides and reads & overrides.keys())
            if (
                name in definition.axes
                and definition.axes[name].type == "var"
                and is_open
                and reads <= known.keys()
            ):
                found[name] = expressions.evaluate(value, known)
    return found


def _settled(definition: Definition, name: str, source: Input | None) -> Input:
    operand, source = definition.inputs[name], source or Input(type="random")
    if source.type == "custom":
        if not definition.custom_inputs_entrypoint:
            raise FieldError("the definition has no custom_inputs_entrypoint", "inputs", name)
        return source
    if source.type == ("safetensors" if operand.shape is None else "scalar"):
        what = "a scalar" if operand.shape is None else "a tensor"
        raise FieldError(
            f"the definition makes it {what}, so its type cannot be {source.type}", "inputs", name
        )
    return source if operand.shape is not None else Input(type="scalar", value=_scalar(name, operand, source))


def _scalar(name: str, operand: Operand, source: Input) -> Scalar:
    kind = float if operand.is_float else bool if operand.dtype == "bool" else int
    if (given := source.value) is None:
        return _SOME_FLOAT if operand.is_float else kind(1)
    with contextlib.suppress(ValueError, OverflowError):
        if operand.is_float or kind(given) == given:
            return kind(given)
    raise FieldError(f"{given} is not of type {operand.dtype}", "inputs", name, "value")


def _shape(path: Path, source: Input) -> list[int]:
    """From the file's header alone."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            shape: list[int] = file.get_slice(source.tensor_key or "").get_shape()
    except (safetensors.SafetensorError, OSError) as error:
        raise FileError(f"{path}: cannot read the tensor {source.tensor_key!r}: {error}") from None
    return shape
