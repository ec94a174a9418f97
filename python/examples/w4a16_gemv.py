"""A matrix of 4-bit weights times an f16 vector, with an intrinsic of our own that converts the weights.

One `lop3` puts two weights under the exponent of 1024, where a unit in the last place is 1. So it makes a
pair of halves with no conversion instruction, and one subtraction then removes both 1024 and the zero point.
"""

import numpy as np
import torch
from tvm.script import tirx as T

import tirx_cuda as tc

GROUP = 128  # weights that share a scale
ZERO = 8  # a code of 8 is a weight of 0
ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # which weight each nibble holds, so that a pair's are 16 bits apart
WARPS = 4


@tc.register_codegen("ptx.int4_pairs")
def int4_pairs(word: tc.u32) -> tc.f16x2[4]:
    """Eight weights in nine instructions. 0xea means (a & b) | c, and a high nibble needs dividing by 16."""
    return tc.asm("""
        .reg .b32 upper, pair, magic, low_bias, sixteenth, high_bias;
        mov.b32 magic, 0x64006400;      // 1024
        mov.b32 low_bias, 0x64086408;   // 1024 + 8
        mov.b32 sixteenth, 0x2c002c00;
        mov.b32 high_bias, 0xd480d480;  // -(64 + 8)
        shr.u32 upper, $word, 8;
        lop3.b32 pair, $word, 0x000f000f, magic, 0xea;
        sub.f16x2 $out[0], pair, low_bias;
        lop3.b32 pair, $word, 0x00f000f0, magic, 0xea;
        fma.rn.f16x2 $out[1], pair, sixteenth, high_bias;
        lop3.b32 pair, upper, 0x000f000f, magic, 0xea;
        sub.f16x2 $out[2], pair, low_bias;
        lop3.b32 pair, upper, 0x00f000f0, magic, 0xea;
        fma.rn.f16x2 $out[3], pair, sixteenth, high_bias;
    """)


@int4_pairs.reference
def _(word):
    codes = word[..., None] >> 4 * np.argsort(ORDER).astype(np.uint32) & 15
    return (codes.astype(np.float64) - ZERO).reshape(*word.shape, 4, 2)


def gemv(rows, columns):
    """A warp takes each row, and a lane 32 weights at a time: one load of 16 bytes."""

    @T.prim_func
    def w4a16_gemv(
        W: T.Buffer((rows, columns // 8), "uint32"),
        S: T.Buffer((rows, columns // GROUP), "float16"),
        X: T.Buffer((columns // 2,), "uint32"),
        Y: T.Buffer((rows,), "float16"),
    ):
        T.device_entry()
        block = T.cta_id([T.ceildiv(rows, WARPS)])
        thread = T.thread_id([32 * WARPS])
        row, lane = block * WARPS + thread // 32, thread % 32
        words, xs = T.alloc_local((4,), "uint32"), T.alloc_local((4,), "uint32")
        if row < rows:
            total = T.float32(0)
            for k in range(lane * 32, columns, 32 * 32):
                tc.ops.load_vector(words, W.ptr_to([row, k // 8]), "no_allocate", readonly=True)
                part = T.float32(0)
                for i in T.unroll(4):
                    tc.ops.load_vector(xs, X.ptr_to([k // 2 + 4 * i]), readonly=True)
                    weights = int4_pairs(words[i])
                    sums = tc.ops.half_mul(weights[0], T.reinterpret("float16x2", xs[0]))
                    for j in T.unroll(1, 4):
                        sums = tc.ops.half_fma(weights[j], T.reinterpret("float16x2", xs[j]), sums)
                    low, high = tc.ops.unpack_pair(sums)
                    part += low + high
                total += part * T.Cast("float32", S[row, k // GROUP])
            total = tc.ops.warp_sum(total)
            if lane == 0:
                Y[row] = T.Cast("float16", total)

    return w4a16_gemv


def pack(codes):
    nibbles = codes.unflatten(-1, (-1, 8))[..., ORDER]
    return (nibbles << 4 * torch.arange(8)).sum(-1).to(torch.uint32)


if __name__ == "__main__":
    torch.manual_seed(0)
    rows, columns = 62, 2304
    codes, scales = torch.randint(16, (rows, columns)), (torch.rand(rows, columns // GROUP) / 64).half()
    x, y = torch.randn(columns).half(), torch.empty(rows, dtype=torch.float16)
    weights = (codes - ZERO) * scales.float().repeat_interleave(GROUP, -1)

    tc.check_intrinsic(int4_pairs, archs="sm_80")
    assert torch.equal(int4_pairs(pack(codes)).flatten(1), (codes - ZERO).half())  # on tensors, too

    kernel = tc.build(gemv(rows, columns))
    kernel(pack(codes), scales, x.view(torch.uint32), y)
    error = (y - weights @ x.float()).abs().max() / y.abs().max()
    print(f"largest error: {error:.1e} of the largest result; {kernel.resources.registers} registers")
    assert error < 2e-3
