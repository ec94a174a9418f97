"""TVM's header as NVRTC wants it: complete, and no longer than the module needs.

Parsing headers is most of NVRTC's time: over 90% for libcu++, and then a quarter for `cuda_bf16.h`.
"""

import re
from collections.abc import Sequence

from tirx_cuda.arch import Arch, parse_arch
from tirx_cuda.compiler import narrow_types
from tirx_cuda.tvm_compat.backend import stock_header

_END = "// end of TVM's header for:"
_PRECISE = "; no fast math, on "

# CUDA 13.0 refuses a bound on the threads beside their exact number, which says more. A bound of 0 is none.
_BOUND_BESIDE_A_SIZE = re.compile(r"(__block_size__\((?:\([\d, ]+\),? ?)+\) __launch_bounds__\()\d+")
_LIBCUDACXX = re.compile(r"  #include <cuda/std/cstdint>\n.*?  namespace std \{.*?\n  \}\n", re.S)
_INSTEAD_OF_LIBCUDACXX = """\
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
_INCLUDE = re.compile(r"#\s*include\s*[<\"](.*?)[>\"]")
_LIGHT_HEADERS = re.compile(
    r"cuda(_fp\d+|_bf16)?\.h|cstdint|type_traits|math_constants\.h|sm_61_intrinsics\.h"
)
_NAMES_FROM_LIBCUDACXX = (
    "std::",
    "namespace std",
    "namespace cuda",
    "intptr_t",
    "intmax_t",
    *(f"INT{bits}_M" for bits in (8, 16, 32, 64)),
)

# A half type that can only be stored, and cast to and from float. Anything else fails to compile.
_STORAGE = """
struct alignas(2) {name} {{
  unsigned short bits;
  {name}() = default;
  template <class T> {name}(T) = delete;
  explicit __device__ {name}(float x) {{ asm("cvt.rn.{ptx}.f32 %0, %1;" : "=h"(bits) : "f"(x)); }}
  explicit __device__ operator float() const {{ float x; asm("{widen}" : "=f"(x) : "h"(bits)); return x; }}
}};
typedef {name} {alias};
"""
_HALF_TAGS = {"fp16", "bf16"}
_TAGS_WITHOUT_HALVES = {"math_constants", "warp_shuffle", "cast_smem_ptr_to_int", "elect_one_sync"}
_HALF_INCLUDES = re.compile(r"#include <cuda_(?:fp16|bf16)\.h>")
_MORE_THAN_STORAGE = ("half2", "half4", "2half", "bfloat162", "bfloat164", "2bfloat16")

# What a module may use of the host's headers, which NVRTC cannot include.
_FROM_HOST = {
    "CUtensorMap": "typedef struct alignas(64) CUtensorMap_st { long long words[16]; } CUtensorMap;\n",
    "INFINITY": "#define INFINITY __int_as_float(0x7f800000)\n",
    "NAN": "#define NAN __int_as_float(0x7fffffff)\n",
}


def delimited(header: str, tags: Sequence[str], precise_for: Arch | None) -> str:
    """TVM's header for a module of ours, with a last line by which `candidates` finds it again."""
    request = f"{_PRECISE}{precise_for}" if precise_for else ""
    return f"{narrow_types.unguard(header)}\n{_END} {' '.join(sorted(map(str, tags)))}{request}\n"


def is_delimited(source: str) -> bool:
    return _END in source


def precise_arch(source: str) -> Arch | None:
    """The target of a module that asks to be compiled without fast math."""
    name = source.partition(_END)[2].partition("\n")[0].partition(_PRECISE)[2]
    return parse_arch(name) if name else None


def candidates(source: str, arch: Arch) -> list[str]:
    """Versions of a module, quickest first. Any that compiles means the same as the last."""
    header, _, rest = source.partition(_END)
    tag_line, _, body = rest.partition("\n")
    body = _BOUND_BESIDE_A_SIZE.sub(r"\g<1>0", body)
    tags = set(tag_line.partition(_PRECISE)[0].split())
    versions = [(header, body)]
    uses_halves = tags & _HALF_TAGS or _HALF_INCLUDES.search(body)
    bare = _HALF_INCLUDES.sub("", body)
    is_plain = tags <= _HALF_TAGS | _TAGS_WITHOUT_HALVES and not _INCLUDE.search(bare)
    may_only_store = not any(word in bare for word in _MORE_THAN_STORAGE)
    if uses_halves and is_plain and may_only_store and arch.has("sm_80"):
        versions.insert(0, (stock_header(tags - _HALF_TAGS) + _storage_types(arch), bare))
    from_host = "".join(text for name, text in _FROM_HOST.items() if name in body)
    return [from_host + _without_libcudacxx(header, body) + body for header, body in versions]


def _without_libcudacxx(header: str, body: str) -> str:
    trimmed = _LIBCUDACXX.sub(_INSTEAD_OF_LIBCUDACXX, header, count=1)
    is_light = all(_LIGHT_HEADERS.fullmatch(name) for name in _INCLUDE.findall(trimmed + body))
    return trimmed if is_light and not any(name in body for name in _NAMES_FROM_LIBCUDACXX) else header


def _storage_types(arch: Arch) -> str:
    widen_bf16 = "cvt.f32.bf16 %0, %1;" if arch.has("sm_90") else "mov.b32 %0, {0, %1};"
    f16 = _STORAGE.format(name="__half", alias="half", ptx="f16", widen="cvt.f32.f16 %0, %1;")
    return f16 + _STORAGE.format(name="__nv_bfloat16", alias="nv_bfloat16", ptx="bf16", widen=widen_bf16)
