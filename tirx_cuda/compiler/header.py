"""TVM's header as NVRTC wants it."""

import re

_STOCK = re.compile(r"  #include <cuda/std/cstdint>\n.*?  namespace std \{.*?\n  \}\n", re.S)

_TRIMMED = """\
  typedef signed char int8_t;
  typedef short int16_t;
  typedef int int32_t;
  typedef long long int64_t;
  typedef unsigned char uint8_t;
  typedef unsigned short uint16_t;
  typedef unsigned int uint32_t;
  typedef unsigned long long uint64_t;
  namespace std {
    template <class A, class B> constexpr bool is_same_v = false;
    template <class A> constexpr bool is_same_v<A, A> = true;
  }
"""

_FROM_HOST = {
    "CUtensorMap": "typedef struct alignas(64) CUtensorMap_st { long long words[16]; } CUtensorMap;\n",
    "INFINITY": "#define INFINITY __int_as_float(0x7f800000)\n",
    "NAN": "#define NAN __int_as_float(0x7fffffff)\n",
}

# Any other name from `std`, and any header that is not known to do without it.
_NEEDS_STOCK = re.compile(
    r"\bstd\s*::(?!is_same_v\b)|\busing\s+namespace\s+(?:cuda|std)\b|\b(?:u?int(?:ptr|max)_t|U?INT\d+_M[AI][XN])\b"
    r"|#\s*include\s*[<\"](?!(?:cuda(?:_fp\d+|_bf16)?\.h|cstdint|type_traits|math_constants\.h|sm_61_intrinsics\.h)>)"
)


def complete(source: str) -> str:
    """Add what the module uses of the host's headers, which NVRTC cannot include."""
    return "".join(text for name, text in _FROM_HOST.items() if re.search(rf"\b{name}\b", source)) + source


def trim(source: str) -> str:
    """Drop libcu++, which takes over 90% of NVRTC's time for a few names, unless the module needs more."""
    stock = _STOCK.search(source)
    if stock is None:
        return source
    before, after = source[: stock.start()], source[stock.end() :]
    return source if _NEEDS_STOCK.search(before + after) else before + _TRIMMED + after
