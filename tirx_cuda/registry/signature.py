"""An intrinsic's parameters and results, read from its annotations."""

from __future__ import annotations

import contextlib
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from tirx_cuda.arch import Arch
from tirx_cuda.errors import Error, OperandError, RegistrationError
from tirx_cuda.registry.types import Array, Pointer, Scalar, Written, is_operand_type, is_scalar

_EMPTY = inspect.Parameter.empty
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Attribute:
    """A compile-time value: annotated `int`, `float`, `bool`, `str` or `Literal[...]`."""

    kind: type
    choices: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        return " | ".join(map(repr, self.choices)) or self.kind.__name__


@dataclass(frozen=True)
class Parameter:
    name: str
    type: Scalar | TypeVar | Array | Pointer | Written | Attribute

    @property
    def held(self) -> Any:
        """Its type without `out` or `inout`."""
        return self.type.target if isinstance(self.type, Written) else self.type

    @property
    def element(self) -> Any:
        """The type of one of its registers, or of what it points to."""
        return self.held.element if isinstance(self.held, Array | Pointer) else self.held

    @property
    def has_any_length(self) -> bool:
        return isinstance(self.held, Array) and self.held.length is None


@dataclass(frozen=True)
class Signature:
    """What a kernel passes and gets back.

    A function with no operand types is in TVM's own form: `parameters` is None and it receives the
    call's expressions unchecked.
    """

    python: inspect.Signature  # without the `Arch` parameter, which kernels do not pass
    parameters: tuple[Parameter, ...] | None
    arch_parameter: str | None
    declares_result: bool
    value: Scalar | TypeVar | None  # a single result, which is the call's own value
    results: tuple[Parameter, ...]  # several results or an array, which are written to registers

    def __str__(self) -> str:
        if self.parameters is None:
            inputs = [str(p.replace(annotation=_EMPTY)) for p in self.python.parameters.values()]
        else:
            inputs = [f"{p.name}: {p.type}" for p in self.parameters]
        outputs = [str(self.value)] if self.value else [str(p.held) for p in self.results]
        text = f"({', '.join(inputs)})"
        if outputs:
            text += f" -> {outputs[0]}" if len(outputs) == 1 else f" -> ({', '.join(outputs)})"
        return text.replace("~", "")  # as Python prints a TypeVar

    @functools.cached_property
    def is_typed(self) -> bool:
        return self.parameters is not None

    @functools.cached_property
    def writes(self) -> bool:
        """Whether a call writes registers of its caller, which TVM must treat as a side effect."""
        return any(isinstance(p.type, Written) for p in self.in_ir)

    @functools.cached_property
    def in_ir(self) -> tuple[Parameter, ...]:
        """One parameter for each argument of the IR call: destinations follow the inputs."""
        return (*(self.parameters or ()), *self.results)

    @functools.cached_property
    def variables(self) -> set[TypeVar]:
        """The type variables that a call must settle."""
        return {p.element for p in self.parameters or () if isinstance(p.element, TypeVar)}

    @functools.cached_property
    def is_fixed(self) -> bool:
        """Whether every call on every architecture gets the same body."""
        if self.parameters is None or self.arch_parameter or self.variables:
            return False
        return not any(isinstance(p.type, Attribute) or p.has_any_length for p in self.parameters)

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Whether a call could be applied to each lane of a vector."""
        if self.parameters is None:
            return True
        types = [self.value, *(p.type for p in self.parameters if not isinstance(p.type, Attribute))]
        return all(is_scalar(t) and any(c.dtype.lanes == 1 for c in choices_of(t)) for t in types)

    def order(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        """A call's arguments by position, with defaults filled in."""
        if self.parameters is not None and not kwargs and len(args) == len(self.parameters):
            return list(args)  # printed scripts pass keyword-only parameters by position too
        try:
            bound = self.python.bind(*args, **kwargs)
        except TypeError as error:
            raise OperandError(f"{error}; it takes {self}") from None
        bound.apply_defaults()
        return list(bound.args if self.parameters is None else bound.arguments.values())

    def backward_parameters(self, function: Callable[..., Any]) -> list[str]:
        """Those that a backward takes after its gradients: all, or else just the operands."""
        parameters, gradients = self.parameters or (), ["grad"] * (len(self.results) or 1)
        operands = [p.name for p in parameters if not isinstance(p.type, Attribute)]
        for names in ([p.name for p in parameters], operands):
            with contextlib.suppress(TypeError):
                inspect.signature(function).bind(*gradients, *names)
                return names
        raise RegistrationError(f"its backward must take ({', '.join([*gradients, *operands])})")


def choices_of(scalar: Any) -> tuple[Scalar, ...]:
    return scalar.__constraints__ if isinstance(scalar, TypeVar) else (scalar,)


def read_signature(function: Callable[..., Any], scope: Mapping[str, Any]) -> Signature:
    """`scope` holds the local names that postponed annotations may use."""
    python = inspect.signature(function)
    annotations = annotations_of(function, scope)
    returns = _evaluate(python.return_annotation, function, scope)

    arch_parameter = next((name for name, a in annotations.items() if a is Arch), None)
    passed = [p for p in python.parameters.values() if p.name != arch_parameter]
    types = {p.name: annotations[p.name] for p in passed}
    typed = any(map(is_operand_type, types.values())) or all(map(_attribute, types.values()))
    parameters = tuple(_parameter(p, types[p.name]) for p in passed) if typed else None

    declares_result = returns is None or is_scalar(returns) or (typed and returns is not _EMPTY)
    value = returns if is_scalar(returns) else None
    results = _results(returns) if declares_result and returns is not value else ()
    signature = Signature(
        python.replace(parameters=passed), parameters, arch_parameter, declares_result, value, results
    )
    _check_results(signature)
    return signature


def annotations_of(function: Callable[..., Any], scope: Mapping[str, Any]) -> dict[str, Any]:
    """Each parameter's annotation, evaluated."""
    parameters = inspect.signature(function).parameters
    return {name: _evaluate(p.annotation, function, scope) for name, p in parameters.items()}


def _evaluate(annotation: Any, function: Callable[..., Any], scope: Mapping[str, Any]) -> Any:
    if not isinstance(annotation, str):
        return annotation
    try:
        return eval(annotation, {**getattr(inspect.unwrap(function), "__globals__", {}), **scope})
    except Error:
        raise
    except Exception:  # TVM's own form may name types that are imported only for checkers
        return annotation


def _attribute(annotation: Any) -> Attribute | None:
    if typing.get_origin(annotation) is Literal:
        choices = typing.get_args(annotation)
        kinds = {type(choice) for choice in choices}
        return Attribute(kinds.pop(), choices) if len(kinds) == 1 and kinds <= {int, bool, str} else None
    return Attribute(annotation) if any(annotation is kind for kind in (int, float, bool, str)) else None


def _parameter(parameter: inspect.Parameter, annotation: Any) -> Parameter:
    if parameter.kind in _VARIADIC:
        raise RegistrationError(f"{parameter.name!r} is variadic; take a register array such as tc.f32[...]")
    if is_operand_type(annotation) and not (isinstance(annotation, Written) and annotation.target is None):
        return Parameter(parameter.name, annotation)
    if attribute := _attribute(annotation):
        return Parameter(parameter.name, attribute)
    found = "has no annotation" if annotation is _EMPTY else f"is annotated {annotation!r}"
    raise RegistrationError(
        f"parameter {parameter.name!r} {found}; give it an operand type such as tc.f32, or int, float, "
        "bool, str or Literal[...] for a compile-time attribute"
    )


def _results(returns: Any) -> tuple[Parameter, ...]:
    if typing.get_origin(returns) is tuple:
        returns = typing.get_args(returns)
    several = isinstance(returns, tuple)
    named = {f"out{i}": t for i, t in enumerate(returns)} if several else {"out": returns}
    for result in named.values():
        if not (is_scalar(result) or (isinstance(result, Array) and result.length)):
            raise RegistrationError(
                f"cannot return {result!r}; a result is a scalar type, an array of fixed length, "
                "a tuple of those, or None"
            )
    return tuple(Parameter(name, Written(False, result)) for name, result in named.items())


def _check_results(signature: Signature) -> None:
    taken = {p.name for p in signature.results} | ({"out"} if signature.value else set())
    for parameter in signature.parameters or ():
        if parameter.name in taken:
            raise RegistrationError(f"{parameter.name!r} names a result; call the parameter something else")
    for result in (signature.value, *(p.element for p in signature.results)):
        if isinstance(result, TypeVar) and result not in signature.variables:
            raise RegistrationError(f"no parameter settles the result's type variable {result.__name__}")
