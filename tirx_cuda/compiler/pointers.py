"""What a kernel does with its pointers: which it may write through, and how each must be aligned.

Only the PTX shows this, since an intrinsic's accesses are text to TVM.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

_FUNCTION = re.compile(r"(?m)^(?:\.\w+ +)?\.(?:entry|func)\b")
_HEAD = re.compile(r"\s*(?:\([^)]*\)\s*)?([\w$]+)")  # a result, and the name
_NOT_CODE = re.compile(r"//.*|/\*[\s\S]*?\*/|\.loc\s.*")
_INSTRUCTION = re.compile(r"[\s{}]*(?:[\w$%]+ *:(?!:)[\s{}]*)*(?:@ *!?\S+\s+)?([a-z][\w.:]*)([\s\S]*)")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_NAME = re.compile(r"(?<!\w)[%$A-Za-z_][\w$.]*")
_ADDRESS = re.compile(r"\[\s*([%$\w]+)\s*\+?\s*(-?\s*\w+)?\s*\]")
_INTEGER = re.compile(r"-?\s*(0x[\da-f]+|\d+)u?", re.IGNORECASE)
_VECTOR, _TYPE = re.compile(r"\.v(\d)\b"), re.compile(r"\.(?:[bsuf]|bf)(\d+)(x2)?\b")
_POSITION = re.compile(r"%(tid|ctaid|laneid|clusterid|cluster_cta)")

_READERS = ("ld", "prefetch", "fence", "wmma.load", "multimem.ld")
_ARITHMETIC = ("add", "sub", "mul", "fma", "max", "min")
_INSPECTORS = {"and", "or", "xor", "rem", "shr", "shl", "bfe", "cvt", "neg", "not"}
_ZERO = 1 << 64  # stands for the alignment of 0, which is a multiple of everything
_BULK_ALIGNMENT = 16


@dataclass(frozen=True)
class PointerUse:
    """Which of a kernel's parameters it writes through, and the alignment that each needs, by position."""

    written: set[int]  # errs towards more: a pointer that is stored counts
    alignments: dict[int, int]  # in bytes; errs towards less


class _Instruction(NamedTuple):
    opcode: str
    operands: list[str]
    is_access: bool  # it has an address, and is not the load of a parameter


class _Value(NamedTuple):
    """A parameter's pointer, or else nothing, plus a multiple of `multiple`."""

    bases: frozenset[int] = frozenset()
    multiple: int = 1


def uses(ptx: str, kernel: str, pointers: Collection[int]) -> PointerUse:
    """`pointers` has the places of the parameters that are addresses."""
    texts = {head[1]: part[head.end() :] for part in _FUNCTION.split(ptx) if (head := _HEAD.match(part))}
    code, parameters = _read(texts.pop(kernel))
    given = {parameters[place]: _Value(frozenset([place]), _ZERO) for place in pointers}

    @functools.cache
    def written_by(function: str) -> set[int] | None:
        """The parameters that a device function writes through, or that its result derives from.

        None if we do not have its code, or if it calls itself.
        """
        text = texts.pop(function, "")
        return _written(*_read(text), written_by) if "{" in text.partition(";")[0] else None

    return PointerUse(_written(code, parameters, written_by), _alignments(code, given))


def _read(text: str) -> tuple[list[_Instruction], list[str]]:
    """A function's instructions, and its parameters' names."""
    head, _, body = _NOT_CODE.sub("", text).partition("{")
    parameters = re.findall(r"\.param\b[^,)]*?([\w$]+)(?:\[\d+\])?\s*[,)]", head)
    matches = map(_INSTRUCTION.match, body.split(";"))
    return [
        _Instruction(opcode, _OPERAND.findall(rest), "[" in rest and not opcode.startswith("ld.param"))
        for opcode, rest in (match.groups() for match in matches if match)
    ], parameters


def _written(
    code: list[_Instruction], parameters: list[str], written_by: Callable[[str], set[int] | None]
) -> set[int]:
    """Follows each register that reaches a write back to all that it is computed from."""
    sources: dict[str, list[str]] = defaultdict(list)  # the operands that each register is computed from
    reaching: list[str] = []
    passed: list[tuple[int, str]] = []  # to the next call, with their places
    for opcode, operands, is_access in code:
        if opcode.startswith("st.param") and (place := re.match(r"\[param(\d+)", operands[0])):
            passed.append((int(place[1]), operands[1]))
        elif opcode.startswith("call"):
            places = written_by(next(name for name in _names(operands) if not name.startswith("retval")))
            reaching += [*operands, *(value for at, value in passed if places is None or at in places)]
            passed = []
        elif opcode.startswith("cp."):  # whose first operand is the destination
            reaching += [] if "prefetch" in opcode else operands[:1]
        elif is_access:
            reaching += [] if opcode.startswith(_READERS) else operands
        elif not opcode.startswith(("setp", "isspacep", "createpolicy")):  # which give no address
            for result in _names(operands[:1]):
                sources[result] += operands[1:]
    found: set[str] = set()
    while new := set(_names(reaching)) - found:
        found |= new
        reaching = [operand for name in new for operand in sources.get(name, ())]
    return {place for place, name in enumerate(parameters) if name in found}


def _names(operands: list[str]) -> list[str]:
    return _NAME.findall(" ".join(operands))


def _alignments(code: list[_Instruction], values: dict[str, _Value]) -> dict[int, int]:
    """Follows the first thread of the first block through the code once, as if it took no branch.

    Nothing is asked of a pointer whose bits the kernel looks at, since it then chooses its own accesses.
    """

    def value_of(operand: str) -> _Value:
        if operand in values:
            return values[operand]
        if number := _INTEGER.fullmatch(operand):
            bits = int(number[1], 16 if "x" in operand.lower() else 10)
            return _Value(multiple=bits & -bits or _ZERO)
        return _Value(multiple=_ZERO if _POSITION.match(operand) else 1)

    needed: dict[int, int] = {}
    inspected: set[int] = set()
    for opcode, operands, is_access in code:
        if not operands or (opcode.endswith(".f32") and opcode.startswith(_ARITHMETIC)):
            continue  # arithmetic on floats, which is most of a kernel, makes no address
        result, family = _Value(), opcode.partition(".")[0]
        if opcode.startswith("ld.param"):
            result = value_of(operands[1].strip("[]"))
        elif is_access:
            for register, offset in _addresses(operands):
                bases, multiple = value_of(register)
                size = min(_access_size(opcode, operands), multiple, value_of(offset).multiple)
                needed |= {base: max(size, needed.get(base, 1)) for base in bases}
        elif inputs := [value_of(operand) for operand in operands[1:]]:
            if family in _INSPECTORS or "{" in operands[0]:
                inspected.update(*(value.bases for value in inputs))
            result = _result(opcode, inputs, operands)
        if not operands[0].startswith("["):
            names = _names(operands[:1])
            values |= dict.fromkeys(names, _Value() if "{" in operands[0] else result)
    return {base: size for base, size in needed.items() if size > 1 and base not in inspected}


def _addresses(operands: list[str]) -> Iterator[tuple[str, str]]:
    return ((match[1], match[2] or "0") for match in map(_ADDRESS.fullmatch, operands) if match)


def _access_size(opcode: str, operands: list[str]) -> int:
    if opcode.startswith(("cp.async.bulk", "cp.reduce.async.bulk")):
        return _BULK_ALIGNMENT
    if opcode.startswith(("cp.async.ca", "cp.async.cg")):
        return int(operands[2]) if operands[2].isdigit() else 1
    vector, element = _VECTOR.search(opcode), _TYPE.search(opcode)
    if not element or not opcode.startswith(("ld.", "ldu.", "st.", "atom.", "red.", "multimem.")):
        return 1
    return int(vector[1] if vector else 1) * int(element[1]) * (2 if element[2] else 1) // 8


def _result(opcode: str, inputs: list[_Value], operands: list[str]) -> _Value:
    first, factors = inputs[0], [1 if value.bases else value.multiple for value in inputs]
    match family := opcode.partition(".")[0]:
        case "mov" | "cvta" | "cvt" if not re.search(r"\.b?f\d", opcode):
            return first
        case "add" | "selp":
            return _Value(first.bases | inputs[1].bases, min(first.multiple, inputs[1].multiple))
        case "sub" if not inputs[1].bases:
            return _Value(first.bases, min(first.multiple, factors[1]))
        case "mul" | "mad":
            product = min(factors[0] * factors[1], _ZERO)
            if ".hi" in opcode and product < _ZERO:
                product = 1
            bases, multiple = inputs[2] if family == "mad" else _Value(multiple=_ZERO)
            return _Value(bases, min(product, multiple))
        case "shl":
            return _Value(multiple=min(factors[0] << int(operands[2].isdigit() and operands[2]), _ZERO))
        case "and":
            return _Value(multiple=max(factors))
        case "or" | "xor" | "min" | "max" | "neg":
            return _Value(multiple=min(factors))
        case "shr" | "div" | "rem" | "bfe" | "shfl" if factors[0] == _ZERO:
            return first
    return _Value()
