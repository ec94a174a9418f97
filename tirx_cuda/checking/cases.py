"""The specialisations of an intrinsic that a check tries."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tirx_cuda.arch import Arch
from tirx_cuda.dtypes import BY_TVM_NAME
from tirx_cuda.errors import ArchError, CheckError, OperandError
from tirx_cuda.registry import effects
from tirx_cuda.registry.binding import Binding, Operand, example_arguments
from tirx_cuda.registry.codegen import Codegen
from tirx_cuda.registry.function import Function
from tirx_cuda.registry.reference import Reference
from tirx_cuda.registry.signature import Attribute, choices_of
from tirx_cuda.registry.template import MissingRegister
from tirx_cuda.registry.types import Pointer, Scalar

Choice = dict[str, Any]

_LENGTHS = (1, 2, 4, 8)


@dataclass(frozen=True, eq=False)
class Case:
    codegen: Codegen
    reference: Reference
    chosen: Choice
    binding: Binding
    functions: dict[Arch, Function | None]  # its C++ wherever it exists; None in TVM's own form
    is_packed: bool  # whether it has a second body for pairs, which a vectorised loop uses
    is_arithmetic: bool  # whether nothing shows that it involves memory or other threads

    def __str__(self) -> str:
        chosen = ", ".join(f"{name}={value!r}" for name, value in self.chosen.items())
        return self.codegen.name + (f" with {chosen}" if chosen else "")

    def in_order(self, operands: list[Any]) -> list[Any]:
        """A call's arguments: the attributes among `operands`, which may end with those of the results."""
        attributes, waiting = dict(self.binding.attributes), iter(operands)
        names = [parameter.name for parameter in self.codegen.signature.parameters or ()]
        return [*(attributes[name] if name in attributes else next(waiting) for name in names), *waiting]

    def ask(self, function: Callable[..., Any], args: list[Any]) -> Any:
        """Call one of the reference's functions, which is to blame if it raises."""
        try:
            return function(*args)
        except Exception as error:
            raise CheckError(f"the reference of {self} raised {type(error).__name__}: {error}") from error


def cases_of(codegen: Codegen, reference: Reference, archs: list[Arch]) -> list[Case]:
    """Enough of the calls that the intrinsic accepts to try each pair of choices together."""
    axes = _axes(codegen, reference.cases)
    choices = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    waiting = dict(enumerate(map(_pairs, choices)))
    cases: list[Case] = []
    tried: set[Any] = set()
    refusal: Exception | None = None
    while waiting:
        best = max(waiting, key=lambda index: len(waiting[index] - tried))
        pairs = waiting.pop(best)
        if pairs <= tried:
            break
        try:
            with codegen.named_in_errors():
                cases.append(_case(codegen, reference, choices[best], archs))
            tried |= pairs
        except (OperandError, ArchError, MissingRegister) as error:
            refusal = error
    if not cases and not isinstance(refusal, ArchError):
        reason = str(refusal).removeprefix(f"{codegen.name}: ")
        raise CheckError(f"{codegen.name} refuses every call that was tried ({reason}); list some in cases=")
    return cases


def _pairs(chosen: Choice) -> set[Any]:
    items = [(name, repr(value)) for name, value in chosen.items()]
    return set(itertools.combinations(items, min(len(items), 2)))


def _axes(codegen: Codegen, given: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    signature = codegen.signature
    variables = sorted(signature.variables, key=lambda variable: variable.__name__)
    axes: dict[str, Sequence[Any]] = {variable.__name__: choices_of(variable) for variable in variables}
    for parameter in signature.parameters or ():
        declared = parameter.type
        if isinstance(declared, Attribute) and (declared.choices or declared.kind is bool):
            axes[parameter.name] = declared.choices or (False, True)
        elif parameter.has_any_length:
            axes[parameter.name] = _LENGTHS
    return {**axes, **given}


def _case(codegen: Codegen, reference: Reference, chosen: Choice, archs: list[Arch]) -> Case:
    """Raises the intrinsic's refusal if it takes this call on no architecture."""
    args, expansions = example_arguments(codegen.signature, chosen), {}
    for arch in archs:
        try:
            expansions[arch] = codegen.preview(args, arch)
        except ArchError:
            if arch is archs[-1] and not expansions:
                raise
    returned = next(iter(expansions.values())).func_call.dtype
    value = Scalar(BY_TVM_NAME[returned]) if returned else None
    if codegen.signature.is_typed:
        binding = replace(codegen.bind(args), value=value)
    else:
        binding = Binding(tuple(Operand(str(arg.name), arg.type) for arg in args), (), value, ())
    functions = {arch: expansion.function for arch, expansion in expansions.items()}
    is_packed = any(function is not None and function.packed for function in functions.values())
    sources = {source for expansion in expansions.values() for source in expansion.func_call.sources}
    has_pointer = any(isinstance(operand.type, Pointer) for operand in binding.operands)
    is_arithmetic = not has_pointer and not any(effects.of_cpp(source).evidence for source in sources)
    return Case(codegen, reference, chosen, binding, functions, is_packed, is_arithmetic)
