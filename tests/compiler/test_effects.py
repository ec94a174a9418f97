"""Calls with side effects run as often as Python would run them."""

import pytest
import torch
import tvm
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import run_map


@tc.register_codegen("ptx.ticket")
def ticket(counter: tc.ptr(tc.i32, "global")) -> tc.i32:
    return tc.asm("atom.global.add.s32 $out, [$counter], 1;")


@tc.register_codegen("cuda.raw_ticket")
def raw_ticket(counter):
    source = "__device__ int raw_ticket(int* p) { return atomicAdd(p, 1); }"
    return T.cuda.func_call("raw_ticket", counter, source_code=source, return_type="int32")


HEADS = {
    "tirx": """
@T.prim_func
def kernel(N: T.Buffer((1,), "int32"), A: T.Buffer((16,), "int32"), F: T.Buffer((1,), "float8_e4m3fn")):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([1])
    if True:
""",
    "s_tir": """
@T.prim_func(s_tir=True)
def kernel(N: T.Buffer((1,), "int32"), A: T.Buffer((16,), "int32"), F: T.Buffer((1,), "float8_e4m3fn")):
    for t in T.thread_binding(1, thread="threadIdx.x"):
""",
}

# Each is both TVMScript and Python, and Python says what it means. `f()` counts up from 7.
STATEMENTS = [
    "A[0] = f() // 3",
    "A[0] = f() % 3 + 10 * (f() // 2)",
    "A[0] = f() * 0",
    "A[0] = 0 * (f() + 1) + f()",
    "A[0] = f() % 1",
    "A[0] = f() - f()",
    "A[0] = T.abs(f() - 9)",
    "A[0] = T.max(f(), 3)",
    "A[f()] += 5",
    "A[0] = T.if_then_else(A[1] > 100, 4, 5) + f()",
    "A[0] = f() // 2 if A[1] > 100 else 2",
    "A[0] = f() // 2 if A[1] < 100 else f()",
    "A[0] = (f() if A[1] > 100 else 3) * 0",
    "A[0] = (f() * 0 if f() > 6 else f()) // 3",
    "A[0] = 1 if A[1] > 100 and f() > 0 else 2",
    "A[0] = 1 if A[1] < 100 or f() > 0 else 2",
    "A[0] = 1 if f() > 7 or f() // 4 == 2 and f() > 0 else 2",
    "A[0] = 1 if f() > 0 and False else 2",
    "A[0] = 1 if 0 < f() < 8 else 2",
    "if f() // 2 == 3: A[0] = f() // 4",
    "while f() // 2 < 6: A[0] += 1",
    "while A[0] < 4 and f() < 100: A[0] += 1",
    "for i in range(f() // 2): A[i] = 9",
    "for i in T.vectorized(4): A[i] = f()",
    "for i in T.vectorized(4): A[i] = f() // 2",
    "f() * 0",
]


def run(statement, pipeline, intrinsic="T.ptx.ticket", arch="sm_80"):
    text = HEADS[pipeline] + " " * 8 + statement.replace("f()", f"{intrinsic}(N.ptr_to([0]))")
    function = tvm.script.from_source(text)
    count, a = torch.tensor([7], dtype=torch.int32), torch.arange(16, dtype=torch.int32)
    narrow = torch.zeros(1, dtype=torch.float8_e4m3fn)
    tc.build(function, arch)(count, a, narrow)
    return count.item(), a.tolist(), narrow.item()


class Python:
    abs, max, vectorized = abs, max, range

    @staticmethod
    def if_then_else(condition, a, b):
        return a if condition else b


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("pipeline", "intrinsic"), [("tirx", "T.ptx.ticket"), ("s_tir", "T.cuda.raw_ticket")]
)
@pytest.mark.parametrize("statement", STATEMENTS)
def test_as_python_would(statement, pipeline, intrinsic):
    tickets, expected = iter(range(7, 100)), list(range(16))
    exec(statement, {"f": lambda: next(tickets), "A": expected, "T": Python})
    assert run(statement, pipeline, intrinsic)[:2] == (next(tickets), expected)


@pytest.mark.parametrize("pipeline", HEADS)
@pytest.mark.parametrize(("condition", "count", "value"), [("A[1] > 100", 7, -1), ("A[1] < 100", 8, 2)])
def test_if_then_else_runs_only_its_taken_branch(pipeline, condition, count, value):
    calls, a, _ = run(f"A[0] = T.if_then_else({condition}, f() // 3, -1)", pipeline)
    assert (calls, a[0]) == (count, value)


@pytest.mark.parametrize("pipeline", HEADS)
def test_a_cast_to_a_type_that_the_target_lacks_calls_once(pipeline):
    calls, _, value = run('F[0] = T.Cast("float8_e4m3fn", T.Cast("float32", f()))', pipeline)
    assert (calls, value) == (8, 7.0)


def test_a_kept_call_prints_and_parses():
    function = tvm.script.from_source(HEADS["tirx"] + " " * 8 + "A[0] = T.ptx.ticket(N.ptr_to([0])) * 0")
    assert "T.ptx.ticket" in function.script()
    tvm.ir.assert_structural_equal(tvm.script.from_source(function.script()), function)


def test_calls_nested_deeper_than_python_can_recurse():
    def chain(value, intrinsic):
        for number in range(600):
            value = intrinsic(value, number)
        return value

    x = torch.tensor([1.0, 1000.0])
    assert run_map(lambda v: chain(v, T.cuda.tc.max_nan), x).tolist() == [599, 1000]
    assert run_map(lambda v: chain(v, lambda value, _: value + 1.0), x, lanes=2).tolist() == [601, 1600]
    with pytest.raises(tc.BuildError, match="nest over 200 deep"):
        run_map(lambda v: chain(v, lambda value, _: T.cuda.tc.warp_sum(value) + 1), x)
