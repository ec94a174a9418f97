"""The C++ name and parameters of a `__global__` function, from its symbol and its source."""

import ctypes
import re
from dataclasses import dataclass

from tirx_cuda.dtypes import DTYPES
from tirx_cuda.registry.syntax import strip_comments

_QUALIFIERS = re.compile(r"\b(?:const|volatile|__restrict__|__restrict|restrict|__grid_constant__)\b|\bstd::")
_TYPES = {dtype.cuda: dtype.tvm for dtype in DTYPES.values() if dtype.lanes == 1} | {
    **{f"{name}_t": name for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))},
    "half": "float16",
    "nv_bfloat16": "bfloat16",
    "char": "int8",
    "int": "int32",
    "unsigned int": "uint32",
    **dict.fromkeys(["long", "long long"], "int64"),
    **dict.fromkeys(["unsigned long", "unsigned long long", "size_t"], "uint64"),
}


@dataclass(frozen=True)
class Parameter:
    name: str
    declared: str  # its C++ type with no qualifiers, such as "float *"; empty if a macro hides it
    is_const: bool = False  # it points to what the kernel only reads

    @property
    def is_pointer(self) -> bool:
        return self.declared.endswith("*")

    @property
    def dtype(self) -> str | None:
        """Its own, or that of what it points to."""
        return _TYPES.get(self.declared.removesuffix(" *"))


def demangled(symbol: str) -> tuple[str, list[str] | None]:
    """A name such as `rows::scale<float, 4>`, and the parameters' types unless it is `extern "C"`."""
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_void_p
    if not (symbol.startswith("_Z") and (text := demangle(symbol.encode(), None, None, None))):
        return symbol, None
    spelt = ctypes.string_at(text).decode().replace("(anonymous namespace)::", "").removeprefix("void ")
    ctypes.CDLL(None).free(ctypes.c_void_p(text))
    name, listed = _outside_brackets(spelt.removesuffix(")"), "(", most=1)
    return re.sub(r"_GLOBAL__N_\w+::", "", name), _outside_brackets(listed, ",") if listed else []


def parameters(symbol: str, source: str, count: int) -> list[Parameter]:
    name, types = demangled(symbol)
    bare = re.escape(name.partition("<")[0].rpartition("::")[2])
    heads = re.findall(rf"__global__[^;{{]*?\b{bare}\s*\(([^;{{]*)\)\s*\{{", strip_comments(source))
    fitting = [listed for head in heads if len(listed := _outside_brackets(head, ",")) == count]
    found = []
    for place, text in enumerate(fitting[0] if fitting else [""] * count):
        written = re.fullmatch(r"(.*[\s*])(\w+)\s*(\[\w*\])?", _plain(text.partition("=")[0]), re.S)
        declared = written[1] + "*" * bool(written[3]) if written and len(fitting) == 1 else ""
        if types and len(types) == count:
            declared = text = types[place]
        is_const = bool(re.search(r"\bconst\b[^*]*\*[^*]*$", text))
        found.append(Parameter(written[2] if written else f"parameter {place}", _plain(declared), is_const))
    return found


def _plain(text: str) -> str:
    return " ".join(_QUALIFIERS.sub("", text).replace("*", " * ").split())


def _outside_brackets(text: str, separator: str, most: int = -1) -> list[str]:
    parts, depth = [""], 0
    for letter in text:
        if letter == separator and not depth and len(parts) - 1 != most:
            parts.append("")
        else:
            depth += (letter in "<([") - (letter in ">)]")
            parts[-1] += letter
    return parts
