"""What an author says that an intrinsic means. `tc.check_intrinsic` holds the generated code to it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

from tirx_cuda.errors import RegistrationError
from tirx_cuda.registry.signature import Attribute, Signature, choices_of
from tirx_cuda.registry.types import Pointer, Scalar

Scenario = Callable[[Callable[..., None]], object]


class Options(TypedDict, total=False):
    cases: Mapping[str, Sequence[Any]]
    domain: Mapping[str, Callable[[Any], Any]]
    ulps: float
    rtol: float
    atol: float | Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Reference:
    """The arguments of `Intrinsic.reference`."""

    function: Callable[..., Any]
    cases: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    domain: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    ulps: float = 0
    rtol: float = 0
    atol: float | Callable[..., Any] = 0

    @staticmethod
    def checked(signature: Signature, function: Callable[..., Any], options: Options) -> "Reference":
        if not callable(function):
            raise RegistrationError(f"a reference is a function, not {function!r}")
        _check_names("a reference's options are", options, list(Options.__annotations__))
        reference, parameters = Reference(function, **options), list(signature.python.parameters)
        variables = sorted(variable.__name__ for variable in signature.variables)
        _check_names("cases can name", reference.cases, parameters + variables)
        _check_names("domain can name", reference.domain, parameters)
        for name, values in reference.cases.items():
            if isinstance(values, str) or not (isinstance(values, Sequence) and values):
                raise RegistrationError(f"cases[{name!r}] is a list of values to try, not {values!r}")
            for value in values:
                _check_case(signature, name, value)
        for name, valid in reference.domain.items():
            if not callable(valid):
                raise RegistrationError(f"domain[{name!r}] maps samples to valid ones; it is {valid!r}")
        return reference


def _check_case(signature: Signature, name: str, value: Any) -> None:
    parameters = {parameter.name: parameter for parameter in signature.parameters or ()}
    choices = {variable.__name__: choices_of(variable) for variable in signature.variables}
    if name in choices:
        fits, wanted = value in choices[name], f"one of {choices[name]}"
    elif not signature.is_typed:
        fits, wanted = isinstance(value, Scalar), "a type such as tc.f32"
    elif isinstance(parameters[name].type, Pointer) or parameters[name].has_any_length:
        fits, wanted = type(value) is int and value > 0, "a length"
    else:  # an attribute's value is checked as in any call
        fits = isinstance(parameters[name].type, Attribute)
        wanted = "possible: its values are sampled, within domain="
    if not fits:
        raise RegistrationError(f"cases[{name!r}] has {value!r}, which is not {wanted}")


def _check_names(subject: str, given: Iterable[str], known: list[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise RegistrationError(f"{subject} {', '.join(known) or 'nothing'}; not {unknown[0]!r}")


def describe(scenario: Scenario) -> str:
    """A scenario's name, with its arguments if it is a `functools.partial`."""
    function = getattr(scenario, "func", scenario)
    keywords = (f"{name}={value!r}" for name, value in getattr(scenario, "keywords", {}).items())
    arguments = ", ".join([*map(repr, getattr(scenario, "args", ())), *keywords])
    return getattr(function, "__qualname__", repr(function)) + (f"({arguments})" if arguments else "")
