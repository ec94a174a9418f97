"""Fast activations, each around one `tanh.approx`.

Their error bounds follow from that instruction's (PTX ISA, 9.7.3.22 and 9.7.4.9). Sigmoid, SiLU and GELU
compute halves in float32, and round once.
"""

import math
from typing import Any, TypeVar

import tirx_cuda as tc
from tirx_cuda.intrinsics.snippets import Snippet, for_type, in_float32

Narrow = TypeVar("Narrow", tc.f32, tc.f16, tc.bf16, tc.f16x2, tc.bf16x2)

_GELU_LINEAR = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
_GELU_FLAT = 20.0  # beyond which its slope is 0 or 1 in float32


def _tanh(result: str, x: str) -> str:
    return f"tanh.approx.f32 {result}, {x};"


def _sigmoid(result: str, x: str) -> str:
    return f"""{{ .reg .f32 t;
        mul.f32 t, {x}, 0.5;
        tanh.approx.f32 t, t;
        fma.rn.f32 {result}, t, 0.5, 0.5; }}"""


def _silu(result: str, x: str) -> str:
    return f"""{{ .reg .f32 half, t;
        mul.f32 half, {x}, 0.5;
        tanh.approx.f32 t, half;
        fma.rn.f32 {result}, half, t, half; }}"""


def _gelu(result: str, x: str) -> str:
    return f"""{{ .reg .f32 half, t;
        mul.f32 t, {x}, {x};
        fma.rn.f32 t, t, {_GELU_CUBIC}, {_GELU_LINEAR};
        mul.f32 t, t, {x};
        tanh.approx.f32 t, t;
        mul.f32 half, {x}, 0.5;
        fma.rn.f32 {result}, half, t, half; }}"""


def _activation(arch: tc.Arch, scalar: Any, compute: Snippet) -> Any:
    return for_type(scalar, lambda name: in_float32(arch, name, compute, "$out", "$x"))


@tc.register_codegen("cuda.tc.tanh_approx", pure=True)
def tanh_approx(x: Narrow, arch: tc.Arch) -> Narrow:
    """tanh(x) in one instruction; bf16 goes through float32 before sm_90.

    The relative error in float32 is at most 2**-11. The absolute error is at most 2**-10.987 in f16, and
    2**-8 in bf16.
    """
    if x.type in (tc.bf16, tc.bf16x2) and not arch.has("sm_90"):
        return _activation(arch, x.type, _tanh)
    return for_type(x.type, lambda name: f"tanh.approx.{name} $out, $x;")


@tc.register_codegen("cuda.tc.sigmoid_approx", pure=True)
def sigmoid_approx(x: Narrow, arch: tc.Arch) -> Narrow:
    """1 / (1 + exp(-x)) in three instructions, to an absolute error of 2**-12.

    So a result near zero, for x below about -8, has no correct digits.
    """
    return _activation(arch, x.type, _sigmoid)


@tc.register_codegen("cuda.tc.silu_approx", pure=True)
def silu_approx(x: Narrow, arch: tc.Arch) -> Narrow:
    """x * sigmoid(x) in three instructions, to an absolute error of |x| * 2**-12."""
    return _activation(arch, x.type, _silu)


@tc.register_codegen("cuda.tc.gelu_approx", pure=True)
def gelu_approx(x: Narrow, arch: tc.Arch) -> Narrow:
    """GELU's tanh form in six instructions, to an absolute error of |x| * 2**-12.

    That form, torch's `approximate="tanh"`, is itself within 0.0005 of the one with erf.
    """
    return _activation(arch, x.type, _gelu)


# The gradients are those of the exact functions, computed in float32.


@tanh_approx.backward
def _tanh_backward(grad: Any, x: Any) -> Any:
    return grad * (1 - x.float().tanh().square())


@sigmoid_approx.backward
def _sigmoid_backward(grad: Any, x: Any) -> Any:
    return grad * x.float().sigmoid() * (-x.float()).sigmoid()


@silu_approx.backward
def _silu_backward(grad: Any, x: Any) -> Any:
    x = x.float()
    return grad * x.sigmoid() * (1 + x * (-x).sigmoid())


@gelu_approx.backward
def _gelu_backward(grad: Any, x: Any) -> Any:
    x = x.float().clamp(-_GELU_FLAT, _GELU_FLAT)
    twice = 2 * x * (_GELU_LINEAR + _GELU_CUBIC * x * x)  # GELU is x * sigmoid(twice)
    slope = 2 * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x)
    return grad * twice.sigmoid() * (1 + x * slope * (-twice).sigmoid())
