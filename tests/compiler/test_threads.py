"""TVM's reductions for any thread count, and its barriers and shared buffers around intrinsics."""

import numpy as np
import pytest
from tvm import s_tir, te

import tirx_cuda as tc
from tests.compiler.support import in_threads, parse, run


@tc.register_codegen("ptx.barriers.put_shared")
def put(p: tc.ptr(tc.i32, "shared"), v: tc.i32) -> None:
    return tc.asm("st.shared.s32 [$p], $v;")


@tc.register_codegen("ptx.barriers.get_shared")
def get(p: tc.ptr(tc.i32, "shared")) -> tc.i32:
    return tc.asm("ld.shared.s32 $out, [$p];")


@tc.register_codegen("ptx.barriers.get_next_shared")
def get_next(p: tc.ptr(tc.i32, "shared")) -> tc.i32:
    return tc.asm("ld.shared.s32 $out, [$p + 4];")


@pytest.mark.parametrize(
    ("dtype", "n", "rows"),
    [
        ("float32", 48, 1),
        ("int32", 100, 1),
        ("int32", 3, 1),
        ("int8", 32, 3),
        ("float16", 33, 2),
        ("int32", 96, 2),
    ],
)
def test_a_scheduled_sum(dtype, n, rows):
    function = parse(f"""
        @T.prim_func(s_tir=True)
        def kernel(A: T.Buffer(({rows}, {n}), "{dtype}"), B: T.Buffer(({rows},), "{dtype}")):
            for r in T.thread_binding({rows}, thread="threadIdx.y"):
                for t in T.thread_binding({n}, thread="threadIdx.x"):
                    with T.sblock("sum"):
                        row, column = T.axis.remap("SR", [r, t])
                        with T.init():
                            B[row] = T.cast(0, "{dtype}")
                        B[row] = B[row] + A[row, column]
    """)
    x = np.random.default_rng(0).integers(0, 4, (rows, n)).astype(dtype)
    assert run(function, x, np.zeros(rows, dtype)).tolist() == x.sum(1).tolist()


def test_a_reduction_stores_only_the_rows_that_exist():
    a, column = te.placeholder((7, 64)), te.reduce_axis((0, 64))
    schedule = s_tir.Schedule(
        te.create_prim_func([a, te.compute((7,), lambda i: te.sum(a[i, column], column), "B")])
    )
    rows, columns = schedule.get_loops(schedule.get_sblock("B"))
    loops = [*schedule.split(rows, [None, 4]), schedule.split(columns, [None, 32])[1]]
    for loop, thread in zip(loops, ["blockIdx.x", "threadIdx.y", "threadIdx.x"], strict=True):
        schedule.bind(loop, thread)
    x = np.arange(7 * 64, dtype=np.float32).reshape(7, 64)
    assert run(schedule.mod, x, np.zeros(7, np.float32)).tolist() == x.sum(1).tolist()


@pytest.mark.parametrize("threads", [20, 96, 100, 128])
def test_the_built_in_reductions(threads):
    text = f"""
        S = T.alloc_buffer((4,), "int32", scope="shared")
        B[0, t] = T.cuda.cta_max(A[t], {-(-threads // 32)}, S.ptr_to([0]))
        B[1, t] = T.cuda.cta_sum(A[t] & 255, {-(-threads // 32)}, S.ptr_to([0]))
        B[2, t] = T.Cast("int32", T.cuda.warp_sum(T.Cast("float32", A[t] & 255)))
        B[3, t] = T.cuda.warp_min(A[t])
    """
    function = in_threads(
        f'A: T.Buffer(({threads},), "int32"), B: T.Buffer((4, {threads}), "int32")', text, threads
    )
    x = np.random.default_rng(0).integers(2**30, 2**31 - 1, threads, np.int32)
    warps = [x[t // 32 * 32 :][:32] for t in range(threads)]
    expected = [
        [x.max()] * threads,
        [(x & 255).sum()] * threads,
        [(w & 255).sum() for w in warps],
        [w.min() for w in warps],
    ]
    assert run(function, x, np.zeros((4, threads), np.int32)).tolist() == expected


SHARED = {
    "a write": "put(S.ptr_to([t]), A[t])\nB[t] = S[63 - t]",
    "a read": "S[t] = A[t]\nB[t] = get(S.ptr_to([63 - t]))",
    "a named pointer": "p = S.ptr_to([t])\nq = S.ptr_to([63 - t])\nQ[t] = 0\nput(p, A[t])\n"
    "B[t] = get(q) + Q[63 - t]",
    "two buffers": "put(S.ptr_to([t]), A[t])\nput(Q.ptr_to([t]), 0)\n"
    "B[t] = get(Q.ptr_to([63 - t])) + get(S.ptr_to([63 - t]))",
    "a loop": "for i in range(3):\n    put(S.ptr_to([t]), A[t] * (i - 1))\n"
    "    B[t] = get(S.ptr_to([63 - t]))",
    "one thread's branch": "if t == 0:\n    for i in range(64):\n        put(S.ptr_to([i]), A[i])\n"
    "B[t] = S[63 - t]",
    "every thread's branch": "if n > 0:\n    put(S.ptr_to([t]), A[t])\n    B[t] = get(S.ptr_to([63 - t]))",
    "a while": "d = 3\nwhile d > 0:\n    d -= 1\n    S[t] = A[t] * (1 - d)\n"
    "    B[t] = get(S.ptr_to([63 - t]))",
    "a variable index": "k = 63 - t\nS[k] = A[t]\nB[t] = S[t]",
    "past the address": "S[t + 1] = A[t]\nB[t] = get_next(S.ptr_to([63 - t]))",
    "one word": "if t == 0:\n    put(W.ptr_to([0]), 7)\nS[t] = A[t]\nw: T.let = W[0]\n"
    "B[t] = S[63 - t] + w - 7",
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("scope", ["shared", "shared.dyn"])
@pytest.mark.parametrize("use", SHARED)
def test_barriers_and_merging_see_an_intrinsics_pointer(use, scope):
    sizes = {"S": 65, "Q": 64, "W": 1}
    text = "".join(
        f'{name} = T.alloc_buffer(({size},), "int32", scope="{scope}")\n' for name, size in sizes.items()
    )
    parameters = 'A: T.Buffer((64,), "int32"), B: T.Buffer((64,), "int32"), n: T.int32'
    function = in_threads(parameters, text + SHARED[use], 64, True, put=put, get=get, get_next=get_next)
    x = np.arange(64, dtype=np.int32)
    assert run(function, x, x * 0, 1).tolist() == x[::-1].tolist()
