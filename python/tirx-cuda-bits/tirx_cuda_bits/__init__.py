"""Bit manipulation as `T.ptx.bits.*`. Once this is installed, kernels use it without importing it."""

import tirx_cuda as tc


@tc.register_codegen("ptx.bits.reverse")
def reverse(x: tc.u32) -> tc.u32:
    """The 32 bits in the opposite order."""
    return tc.asm("brev.b32 $out, $x;")


@tc.register_codegen("ptx.bits.swap_bytes")
def swap_bytes(x: tc.u32) -> tc.u32:
    """The four bytes in the opposite order."""
    return tc.asm("prmt.b32 $out, $x, 0, 0x0123;")


@tc.register_codegen("ptx.bits.rotate_left")
def rotate_left(x: tc.u32, amount: tc.u32) -> tc.u32:
    """Rotate by `amount` modulo 32."""
    return tc.asm("shf.l.wrap.b32 $out, $x, $x, $amount;")
