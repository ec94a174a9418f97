"""What the formats' pydantic models share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from tirx_cuda.errors import FileError

MOST_SIZE = 2**63 - 1


class FieldError(FileError):
    """What is wrong with a field. `Entry.locate` adds the file and the line."""

    def __init__(self, message: str, *field: str | int) -> None:
        super().__init__(message)
        self.field = field


@contextmanager
def in_field(*field: str | int) -> Iterator[None]:
    """Says which field the block's `FieldError` is about."""
    try:
        yield
    except FieldError as error:
        raise FieldError(str(error), *field) from None


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Sparse(Model):
    """Leaves out the fields that are None, which the formats' own readers would refuse."""

    @model_serializer(mode="wrap")
    def _without_nones(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if getattr(self, key) is not None}


def _no_bool(value: Any) -> Any:
    """pydantic would take true for 1."""
    if isinstance(value, bool):
        raise FieldError("expected a number, not true or false")
    return value


Name = Annotated[str, Field(min_length=1, max_length=256)]
Size = Annotated[int, Field(ge=0, le=MOST_SIZE), BeforeValidator(_no_bool)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_no_bool)]


def check_fields_of_type(model: Any, **types: str) -> None:
    """Each of these fields belongs to one `type` of the model, which needs it."""
    for name, owner in types.items():
        if getattr(model, name) is None and model.type == owner:
            raise FieldError(f"this field is missing or null, and type {owner} needs it", name)
        if getattr(model, name) is not None and model.type != owner:
            raise FieldError(f"this field is for type {owner}, but the type is {model.type}", name)
