"""Operand types, as written in an intrinsic's annotations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar, cast

from tirx_cuda.dtypes import DTYPES, DType
from tirx_cuda.errors import RegistrationError

STATE_SPACES = ("global", "shared", "local")


@dataclass(frozen=True)
class Scalar:
    """One value in a register: `tc.f32`."""

    dtype: DType

    @property
    def name(self) -> str:
        return self.dtype.name

    @property
    def bits(self) -> int:
        return self.dtype.bits

    def __repr__(self) -> str:
        return self.name

    def __getitem__(self, length: Any) -> Array:
        return cast(Array, array(self, length))


@dataclass(frozen=True)
class Array:
    """A register array: `tc.f32[4]`, or `tc.f32[...]` for whatever length the call passes."""

    element: Scalar | TypeVar
    length: int | None

    def __repr__(self) -> str:
        return f"{self.element}[{self.length or '...'}]"


def array(element: Any, length: Any = ...) -> Any:
    """`element[length]`, for a `TypeVar` too, which Python cannot subscript."""
    if not is_scalar(element):
        raise RegistrationError(f"an array's element is a type such as tc.f32, not {element!r}")
    if length is not ... and not (type(length) is int and length > 0):
        raise RegistrationError(f"{element}[{length!r}]: an array's length is a positive int, or ... for any")
    return Array(element, None if length is ... else length)


@dataclass(frozen=True)
class Pointer:
    """An address: `tc.ptr`, narrowed as `tc.ptr(tc.f32, "shared")` or `tc.ptr[tc.f32, "shared"]`.

    With `readonly=True` the body may only read through it, and is held to that.
    """

    element: Scalar | TypeVar | None = None
    space: str | None = None
    readonly: bool = False

    def __call__(self, element: Any = None, space: str | None = None, *, readonly: bool = False) -> Pointer:
        if isinstance(element, str) and space is None:
            element, space = None, element
        if element is not None and not is_scalar(element):
            raise RegistrationError(f"a pointer's element is a type such as tc.f32, not {element!r}")
        if space is not None and space not in STATE_SPACES:
            raise RegistrationError(f"unknown state space {space!r}; choose from {', '.join(STATE_SPACES)}")
        if not isinstance(readonly, bool):
            raise RegistrationError(f"readonly is True or False, not {readonly!r}")
        return Pointer(element, space, readonly)

    def __getitem__(self, parts: Any) -> Pointer:
        return self(*parts) if isinstance(parts, tuple) else self(parts)

    def __repr__(self) -> str:
        parts = [str(part).lstrip("~") for part in (self.element, self.space) if part is not None]
        parts += ["readonly"] * self.readonly
        return f"ptr({', '.join(parts)})" if parts else "ptr"


@dataclass(frozen=True)
class Written:
    """Registers of the caller that the intrinsic writes: `tc.out[tc.f32[8]]`, `tc.inout[tc.f32]`."""

    reads: bool
    target: Any = None

    def __getitem__(self, target: Any) -> Written:
        if not (is_scalar(target) or isinstance(target, Array)):
            raise RegistrationError(f"{self} takes a scalar type or a register array, not {target!r}")
        return Written(self.reads, target)

    def __repr__(self) -> str:
        return ("inout" if self.reads else "out") + (f"[{self.target}]" if self.target else "")


def is_scalar(annotation: object) -> bool:
    """Whether this is a scalar type, or a `TypeVar` that chooses among scalar types."""
    if isinstance(annotation, TypeVar):
        choices = annotation.__constraints__
        return bool(choices) and all(isinstance(choice, Scalar) for choice in choices)
    return isinstance(annotation, Scalar)


def is_operand_type(annotation: object) -> bool:
    return is_scalar(annotation) or isinstance(annotation, Array | Pointer | Written)


# These are values that stand in annotations, which type checkers allow only for `Any`.
pred: Any = Scalar(DTYPES["pred"])
i8: Any = Scalar(DTYPES["i8"])
i16: Any = Scalar(DTYPES["i16"])
i32: Any = Scalar(DTYPES["i32"])
i64: Any = Scalar(DTYPES["i64"])
u8: Any = Scalar(DTYPES["u8"])
u16: Any = Scalar(DTYPES["u16"])
u32: Any = Scalar(DTYPES["u32"])
u64: Any = Scalar(DTYPES["u64"])
e4m3: Any = Scalar(DTYPES["e4m3"])
e5m2: Any = Scalar(DTYPES["e5m2"])
e8m0: Any = Scalar(DTYPES["e8m0"])
f16: Any = Scalar(DTYPES["f16"])
bf16: Any = Scalar(DTYPES["bf16"])
f32: Any = Scalar(DTYPES["f32"])
f64: Any = Scalar(DTYPES["f64"])
f16x2: Any = Scalar(DTYPES["f16x2"])
bf16x2: Any = Scalar(DTYPES["bf16x2"])
e4m3x2: Any = Scalar(DTYPES["e4m3x2"])
e5m2x2: Any = Scalar(DTYPES["e5m2x2"])
e2m1x2: Any = Scalar(DTYPES["e2m1x2"])
ptr: Any = Pointer()
out: Any = Written(reads=False)
inout: Any = Written(reads=True)
