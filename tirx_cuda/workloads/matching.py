"""Finds the library op for a problem, by the names, shapes and dtypes of its inputs and outputs."""

import ast
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from tirx_cuda.errors import RegistrationError
from tirx_cuda.workloads.definition import Operand, parse_python
from tirx_cuda.workloads.problem import Case

_HALVES, _FP8 = ("float16", "bfloat16"), ("float8_e4m3fn", "float8_e5m2")
_KINDS = {"half": _HALVES, "float": ("float32", *_HALVES), "fp8": _FP8, "int": ("int32", "int64")}
_FORM = re.compile(r"(\w+)(\??): *([\w|]+)(?:\[([\w, ]*)\])?")

Helper = Callable[..., Mapping[str, Any]]


class _Form(NamedTuple):
    is_optional: bool
    dtypes: frozenset[str]
    shape: tuple[str, ...] | None  # None for a scalar


@dataclass(frozen=True)
class Match:
    op: str
    inputs: dict[str, _Form]
    outputs: dict[str, _Form]
    solve: Helper
    draw: Helper
    reads: Helper

    def fits(self, case: Case) -> bool:
        definition, axes, sizes = case.definition, case.axes, dict[str, int]()

        def has_form(operand: Operand, form: _Form) -> bool:
            if operand.dtype not in form.dtypes or operand.shape is None or form.shape is None:
                return operand.dtype in form.dtypes and operand.shape is None and form.shape is None
            pairs = zip(form.shape, operand.sizes(axes), strict=False)
            return len(form.shape) == len(operand.shape) and all(
                name == "_" or size == (int(name) if name.isdecimal() else sizes.setdefault(name, size))
                for name, size in pairs
            )

        return all(
            operands.keys() <= forms.keys()
            and all(
                has_form(operands[name], form) if name in operands else form.is_optional
                for name, form in forms.items()
            )
            for operands, forms in ((definition.inputs, self.inputs), (definition.outputs, self.outputs))
        )


def _nothing() -> dict[str, Any]:
    return {}


def solves(
    op: str, signature: str, *, draw: Helper = _nothing, reads: Helper = _nothing
) -> Callable[[Helper], Match]:
    """Decorate a function that solves the problems with a signature, and returns their outputs by name.

    Each of its parameters gets what has that name: an input, an integer constant of the reference (in lower
    case), an axis, or `arch`. `**others` gets the inputs that are left. Likewise for `draw` and `reads`.

    op: what the table and the trace call it.
    signature: such as `"x: half[N, D]; eps?: float -> y: half[N, D]"`. `?` marks what may be absent, and a
        scalar has no brackets. One letter is one size throughout, and `_` is any. A type is a dtype, `half`,
        `float`, `fp8` or `int`, or several joined by `|`.
    draw: from random inputs to valid values for some of them.
    reads: from the inputs to the share of some of them that must be read.
    """
    sides = []
    for side in signature.split("->"):
        found = [_FORM.fullmatch(text.strip()) for text in side.split(";")]
        if not all(found) or signature.count("->") != 1:
            raise RegistrationError(
                f"{op}: a signature is like 'x: half[N]; a?: float -> y: half[N]', not {signature!r}"
            )
        sides.append({match[1]: _form(*match.groups()[1:]) for match in found if match})
    return lambda solve: Match(op, sides[0], sides[1], solve, draw, reads)


def _form(mark: str, types: str, shape: str | None) -> _Form:
    dtypes = frozenset(dtype for kind in types.split("|") for dtype in _KINDS.get(kind, (kind,)))
    return _Form(bool(mark), dtypes, None if shape is None else tuple(shape.replace(",", " ").split()))


def find(case: Case, candidates: Iterable[Any]) -> Match | None:
    """The first that fits, among a module's values."""
    return next((each for each in candidates if isinstance(each, Match) and each.fits(case)), None)


def call(function: Helper, case: Case, values: Mapping[str, Any], arch: str) -> Mapping[str, Any]:
    """See `solves`."""
    parameters = inspect.signature(function).parameters
    known = case.axes | _constants(case.definition.reference) | {"arch": arch} | dict(values)
    takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    return function(
        **{name: x for name, x in known.items() if name in parameters or (takes_all and name in values)}
    )


def _constants(reference: str) -> dict[str, int]:
    """Such as `N_GROUP = 8`, which no axis may tell."""
    found = {}
    for node in ast.walk(parse_python(reference)):
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(int(value))) if name.isupper() and len(name) > 1:
                found[name.lower()] = value
    return found
