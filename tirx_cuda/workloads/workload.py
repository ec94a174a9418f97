"""A workload: one size of a problem, and where its inputs come from."""

import enum
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from tirx_cuda.workloads.definition import Name, Size
from tirx_cuda.workloads.files import Model, check_fields_of_type

Scalar = float | int | bool
_Margin = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Dialect(enum.StrEnum):
    SOL = "SOL-ExecBench"
    FLASHINFER = "FlashInfer-Bench"


class Sparse(Model):
    """Leaves out the fields that are None, which the formats' own readers would refuse."""

    @model_serializer(mode="wrap")
    def _without_nones(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if getattr(self, key) is not None}


class Input(Sparse):
    type: Literal["random", "scalar", "safetensors", "custom"]
    value: Scalar | None = None
    path: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=1024)] | None = None
    tensor_key: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_fields_of_type(self, value="scalar", path="safetensors", tensor_key="safetensors")
        return self


class Tolerance(Sparse):
    max_atol: _Margin = 0.01
    max_rtol: _Margin = 0.01
    required_matched_ratio: Annotated[float, Field(ge=0, le=1)] = 0.99
    max_error_cap: _Margin | None = None
    allow_negative_inf: bool = False


class Workload(Sparse):
    uuid: Annotated[Name, Field(coerce_numbers_to_str=True)]
    axes: dict[str, Size]
    inputs: dict[str, Input] = Field(default_factory=dict)
    tolerance: Tolerance | None = None
