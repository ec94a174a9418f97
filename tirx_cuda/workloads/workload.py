"""A workload: one size of a problem, and where its inputs come from."""

import enum
import reprlib
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator

from tirx_cuda.workloads.models import Amount, FieldError, Name, Size, Sparse, check_fields_of_type

Scalar = float | int | bool


class Dialect(enum.StrEnum):
    SOL = "SOL-ExecBench"
    FLASHINFER = "FlashInfer-Bench"


class Rule(enum.StrEnum):
    STRICT = "strict"  # the format's, and also ours
    OFFICIAL = "official"


class Input(Sparse):
    type: Literal["random", "scalar", "safetensors", "custom"]
    value: Scalar | None = None
    path: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=1024)] | None = None
    tensor_key: str | None = None

    @field_validator("value", mode="wrap")
    @classmethod
    def _one_complaint(cls, value: Any, parse: ValidatorFunctionWrapHandler) -> Any:
        """pydantic has one for each type of a union, and names that type as if it were a field."""
        try:
            return parse(value)
        except ValidationError:
            raise FieldError(f"expected a number, true or false; it is {reprlib.repr(value)}") from None

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_fields_of_type(self, value="scalar", path="safetensors", tensor_key="safetensors")
        return self


class Tolerance(Sparse):
    max_atol: Amount = 0.01
    max_rtol: Amount = 0.01
    required_matched_ratio: Annotated[Amount, Field(le=1)] = 0.99
    max_error_cap: Amount | None = None
    allow_negative_inf: bool = False


class Workload(Sparse):
    uuid: Annotated[Name, Field(coerce_numbers_to_str=True)]
    axes: dict[str, Size]
    inputs: dict[str, Input] = Field(default_factory=dict)
    tolerance: Tolerance | None = None

    def as_recorded(self) -> Self:
        """SOL's reader refuses any other input beside a custom one, but lets it be left out."""
        custom = {name: source for name, source in self.inputs.items() if source.type == "custom"}
        return self.model_copy(update={"inputs": custom}) if custom else self
