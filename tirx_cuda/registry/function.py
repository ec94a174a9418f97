"""A typed body to a C++ device function."""

import functools
import hashlib
import json
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tirx_cuda.errors import RegistrationError
from tirx_cuda.registry import effects, template
from tirx_cuda.registry.binding import Binding, Operand
from tirx_cuda.registry.bodies import Body
from tirx_cuda.registry.effects import Effect, Finding
from tirx_cuda.registry.syntax import cpp_name, strip_comments
from tirx_cuda.registry.types import Pointer, Scalar

BIT_CAST = """\
template <class To, class From>
__device__ __forceinline__ To tc_bits(From from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}"""


@dataclass(frozen=True)
class Function:
    name: str
    sources: tuple[str, ...]  # what it needs, then its own definition
    effect: Effect
    packed: "Function | None" = None


@functools.lru_cache(maxsize=1024)  # a build asks twice: before lowering, and after
def render(op: str, body: Body, binding: Binding, pure: bool | None) -> Function:
    """The function for one specialisation of `op`, whose author declared it `pure` or not."""
    attributes = dict(binding.attributes)
    if body.language == "asm":
        text = template.fill_attributes(body.text, attributes)
        effect = settle_effect(effects.of_ptx(text), pure)
        lines = _asm_lines(text, binding, effect)
    else:
        effect = settle_effect(_cpp_finding(body, binding), pure)
        _check_cpp_results(body, binding)
        lines = [*(_constant(cpp_name(name), value) for name, value in attributes.items()), body.text]

    parameters = [_declaration(operand) for operand in binding.operands]
    types = [binding.value, *(operand.type for operand in binding.operands)]
    needs = [*includes(types), *body.preamble, *([BIT_CAST] if any("tc_bits" in s for s in lines) else [])]
    result = binding.value.dtype.cuda if binding.value else "void"
    function = Function(*define(re.sub(r"^tirx\.", "tc_", op), result, parameters, lines, needs), effect)
    if body.packed is None:
        return function
    pairs = binding.packed()
    if pairs is None:
        raise RegistrationError(
            "a packed form needs every operand and the result to be f16, or all bf16 or one fp8"
        )
    packed = render(op, replace(body, text=body.packed, packed=None), pairs, pure)
    return replace(function, effect=max(effect, packed.effect), packed=packed)


def define(
    stem: str,
    result: str,
    parameters: Sequence[str],
    lines: Iterable[str],
    needs: Sequence[str],
    prefix: str = "",
) -> tuple[str, tuple[str, ...]]:
    """A function's name and sources. The name ends in a digest, so that variants never collide."""
    rest = f"({', '.join(parameters)}) {{\n" + textwrap.indent("\n".join(lines), "  ") + "\n}"
    digest = hashlib.sha256((stem + result + rest).encode()).hexdigest()[:6]
    name = re.sub(r"\W", "_", f"{stem}_{digest}")
    return name, (*needs, f"{prefix}__device__ __forceinline__ {result} {name}{rest}")


def includes(types: Iterable[Any]) -> list[str]:
    scalars = (t.element if isinstance(t, Pointer) else t for t in types)
    return sorted(
        {f"#include <{t.dtype.header}>" for t in scalars if isinstance(t, Scalar) and t.dtype.header}
    )


def cuda_type(operand_type: Scalar | Pointer) -> str:
    if isinstance(operand_type, Scalar):
        return operand_type.dtype.cuda
    element = operand_type.element
    return (
        f"{'const ' * operand_type.readonly}{element.dtype.cuda if isinstance(element, Scalar) else 'void'}*"
    )


def settle_effect(finding: Finding, pure: bool | None) -> Effect:
    """Weigh what the text shows against what its author declared."""
    if pure and finding.evidence:
        raise RegistrationError(
            f"is declared pure=True, but `{finding.evidence}` depends on more than its operands' values, "
            "so calls would be merged or dropped; remove pure=True"
        )
    if pure is None:
        return finding.effect
    return Effect.PURE if pure else Effect.OPAQUE


def _declaration(operand: Operand) -> str:
    cuda = cuda_type(operand.type)
    if operand.length:
        return f"{'' if operand.writes else 'const '}{cuda} (&{operand.variable})[{operand.length}]"
    return f"{cuda}{'&' if operand.writes else ''} {operand.variable}"


def _asm_lines(text: str, binding: Binding, effect: Effect) -> list[str]:
    lines = template.statements(text, binding.value_operand + binding.operands, effect)
    return [f"{binding.value.dtype.cuda} out;", *lines, "return out;"] if binding.value else lines


def _check_cpp_results(body: Body, binding: Binding) -> None:
    """NVRTC at most warns of a missing result, and the kernel would then compute garbage."""
    if binding.value and not re.search(r"\breturn\b", strip_comments(body.text)):
        raise RegistrationError(f"its result is {binding.value}, but the body never returns one")
    words = set(re.findall(r"\w+", strip_comments("\n".join([*body.preamble, body.text]))))
    for operand in binding.operands:
        if not operand.reads and operand.variable not in words:
            raise RegistrationError(f"the body never writes {operand.variable}")


def _cpp_finding(body: Body, binding: Binding) -> Finding:
    pointer = next((o.name for o in binding.operands if isinstance(o.type, Pointer)), None)
    finding = effects.of_cpp("\n".join([*body.preamble, body.text]))
    return replace(finding, evidence=finding.evidence or (pointer and f"*{pointer}"))


def _constant(name: str, value: Any) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        bits = "0x7ff8" if math.isnan(value) else "0x7ff0" if value > 0 else "0xfff0"
        return f"const double {name} = __longlong_as_double({bits}ull << 48);"
    return f"constexpr auto {name} = {json.dumps(value)};"
