"""What the PTX shows of a kernel's pointers, and what a call's tensors show of their overlap."""

import random

import numpy as np
import pytest

from tirx_cuda.arch import get_arch
from tirx_cuda.compiler import nvrtc, pointers
from tirx_cuda.loader.arguments import overlap

SHARED = "(unsigned)__cvta_generic_to_shared(tile)"


@pytest.mark.parametrize(
    ("body", "written", "alignments"),
    [
        ("a[t] = b[t];", {0}, {0: 4, 1: 4}),
        ("((float4*)a)[t] = ((float4*)(b + blockIdx.x * n))[t];", {0}, {0: 16, 1: 16}),
        ("a[t] = ((float2*)(b + n))[t].y + ((float2*)(b + n))[t].x;", {0}, {0: 4, 1: 4}),
        ("((float2*)(a + 1))[t] = ((float2*)(b + 2 * n))[t];", {0}, {0: 4, 1: 8}),
        ("for (int i = t; i < n; i += 96) ((double*)a)[i] = ((char*)b)[i];", {0}, {0: 8}),
        ("atomicAdd(n ? a : b, 1.0f);", {0, 1}, {0: 4, 1: 4}),
        ("*(float**)a = b;", {0, 1}, {0: 8}),
        ("a[0] = (*(float**)b)[t];", {0}, {0: 4, 1: 8}),
        ("elsewhere(b); a[0] = 1;", {0, 1}, {0: 4}),
        ("*(float4*)((size_t)a + 15 & ~15ull) = *(float4*)b;", {0}, {1: 16}),
        (
            f'asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" :: "r"({SHARED}), "l"(b));',
            set(),
            {1: 8},
        ),
        (
            'asm volatile("{ .reg .b64 p; add.u64 p, %0, 32; '
            f'cp.async.bulk.global.shared::cta.bulk_group [p], [%1], 64; }}" :: "l"(b), "r"({SHARED}));',
            {1},
            {1: 16},
        ),
    ],
)
def test_writes_and_alignments(body, written, alignments):
    source = f"""
        __noinline__ void elsewhere(float* p) {{ p[clock()] = 0; }}
        extern "C" __global__ void kernel_2(float* b) {{ *(float4*)b = make_float4(1, 2, 3, 4); }}
        extern "C" __global__ void kernel(float* a, float* b, int n) {{
            __shared__ float tile[64];
            int t = threadIdx.x;
            {body}
        }}"""
    use = pointers.uses(nvrtc.compile_source(source, get_arch("sm_90a")).ptx, "kernel", [0, 1])
    assert (use.written - {2}, use.alignments) == (written, alignments)


def test_no_overlap_is_missed_and_columns_do_not_overlap():
    memory, generator = np.zeros((6, 8), np.int16), random.Random(0)

    def view():
        slices = [slice(*sorted(generator.sample(range(9), 2)), generator.randint(1, 3)) for _ in range(2)]
        return generator.choice([memory, memory.T, memory.reshape(8, 6), memory.view(np.int8)])[*slices]

    for first, second in ((view(), view()) for _ in range(2000)):
        assert overlap([first, 1.0, second], [0]) or not np.shares_memory(first, second)
    assert not overlap([memory[:, :3], memory[:, 3:], memory[:0]], [0, 1, 2])
