"""The two typed bodies of an intrinsic: a PTX template, or C++ statements."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tirx_cuda.errors import RegistrationError


@dataclass(frozen=True)
class Body:
    language: Literal["asm", "cpp"]
    text: str
    packed: str | None = None
    preamble: tuple[str, ...] = ()  # C++ that must stand before the function


# Both return `Any` so that `return tc.asm(...)` satisfies a function annotated `-> tc.f32`.


def asm(template: str, *, packed: str | None = None) -> Any:
    """A body of PTX instructions, in which `$x` is the parameter `x` and `$out` the result.

    Several results are `$out0`, `$out1`. `$a` is a whole register array in braces, and `$a[1]` one of
    its registers. `packed` is the same template over f16x2 or bf16x2, for vectorised loops.
    """
    return Body("asm", _text(template), packed and _text(packed))


def cpp(
    code: str,
    *,
    includes: str | Sequence[str] = (),
    helpers: str | Sequence[str] = (),
    packed: str | None = None,
) -> Any:
    """A body of CUDA C++ statements over the parameters, which returns the result.

    Several results are assigned to `out0`, `out1`. `includes` names headers. `helpers` are C++
    definitions that the body uses; a module gets each once, however many intrinsics list it. `packed`
    is the same body over `__half2` or `__nv_bfloat162`, for vectorised loops.
    """
    headers = [name if name[:1] in '<"' else f"<{name}>" for name in _texts(includes)]
    preamble = (*(f"#include {header}" for header in headers), *_texts(helpers))
    return Body("cpp", _text(code), packed and _text(packed), preamble)


def _text(text: object) -> str:
    if not isinstance(text, str):
        raise RegistrationError(f"expected source text, not {text!r}")
    return inspect.cleandoc(text)


def _texts(texts: str | Sequence[str]) -> list[str]:
    return [_text(text) for text in (texts if isinstance(texts, list | tuple) else [texts])]
