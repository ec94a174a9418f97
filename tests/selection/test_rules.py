"""The pass, and rules of a user's own."""

import pickle
from typing import TypeVar

import pytest
import torch
import tvm
from tvm import tirx
from tvm.script import ir as I
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import map_function, stock_source
from tirx_cuda import ops
from tirx_cuda.compiler import narrow_types
from tirx_cuda.compiler.lower import as_module
from tirx_cuda.selection import rules

X = torch.arange(-16, 16, dtype=torch.int32)


@pytest.fixture(autouse=True)
def _no_rule_outlives_its_test():
    yield
    for rule in list(rules._rules.values()):
        if not rule.origin.is_ours:
            rule.unregister()


@tc.register_codegen("ptx.selection_sad")
def sad(a: tc.i32, b: tc.i32, c: tc.i32) -> tc.i32:
    return tc.asm("sad.s32 $out, $a, $b, $c;")


@tc.register_codegen("ptx.selection_ticket")
def ticket(counter: tc.ptr(tc.i32, "global")) -> tc.i32:
    return tc.asm("atom.global.add.s32 $out, [$counter], 1;")


def run(function, x=X, s_tir=False, **options):
    kernel, out = tc.build(map_function(function, "int32", s_tir=s_tir), **options), torch.zeros_like(x)
    kernel(x, out)
    return kernel, out


@pytest.mark.parametrize("s_tir", [False, True])
def test_a_rule_applies_inside_its_own_operands(s_tir):
    @tc.register_rule(lambda a, b, c: T.max(a, b) - T.min(a, b) + c)
    def distance(a: tc.i32, b: tc.i32, c: tc.i32):
        return sad(a, b, c)

    kernel, out = run(lambda x: (T.max(x, 3) - T.min(3, x) + 1) + (T.max(x, -x) - T.min(x, -x)), s_tir=s_tir)
    assert kernel.rules == pickle.loads(pickle.dumps(kernel)).rules == {"distance": 2}
    assert kernel.ptx.count("sad.s32") == 2
    assert torch.equal(out, (X - 3).abs() + 1 + 2 * X.abs())


def test_a_kernel_with_no_match_is_unchanged():
    function = map_function(lambda x: T.exp(x) * x + T.tanh(x), "float32", lanes=4)
    selected, plain = (tc.build(function, fast_math=True, select=select) for select in (True, False))
    assert (selected.rules, selected.cuda_source) == ({}, plain.cuda_source)
    # Our pipeline keeps a kernel's meaning even so, as it does for any module that is marked as ours.
    ours = narrow_types.mark(as_module(function))
    assert stock_source(function, pipeline="tirx_cuda") == stock_source(ours, pipeline="tirx")


@pytest.mark.parametrize("stock", ["tirx", "s_tir"])
def test_only_our_pipeline_selects(stock):
    function = map_function(lambda x: x << x | x >> 32 - x, "uint32", s_tir=stock == "s_tir")
    assert "shf.l" in stock_source(function, pipeline="tirx_cuda")
    assert "shf.l" not in stock_source(function, pipeline=stock)
    assert tc.build(function, select=False).rules == {}


def test_our_pipeline_takes_fast_math_from_tvms_own_switch():
    function = map_function(lambda x: x * T.sigmoid(x), "float32")
    assert "tanh.approx" not in stock_source(function, pipeline="tirx_cuda")
    with tvm.transform.PassContext(config={"tirx.enable_fast_math": True}):
        assert "tanh.approx" in stock_source(function, pipeline="tirx_cuda")


def test_our_pipeline_leaves_other_targets_alone():
    @T.prim_func
    def on_cpu(A: T.Buffer((1,), "int32")):
        A[0] = T.popcount(A[0])

    x = torch.tensor([7], dtype=torch.int32)
    tvm.compile(on_cpu, "llvm", tir_pipeline="tirx_cuda")(x)
    assert x.item() == 3


def test_host_code_is_left_alone_and_device_functions_are_not():
    @I.ir_module
    class Module:
        @T.prim_func(private=True)
        def ones(x: T.int32) -> T.int32:
            return T.popcount(x)

        @T.prim_func
        def main(A: T.Buffer((32,), "int32"), mask: T.int32):
            assert T.popcount(mask) > 1, "too few threads"
            T.device_entry()
            T.cta_id([1])
            t = T.thread_id([T.popcount(mask)])
            A[t] = Module.ones(t) + 2

    kernel, out = tc.build(Module), torch.zeros(32, dtype=torch.int32)
    kernel(out, 0b101111)
    assert kernel.rules == {"popcount": 1}
    assert out[:6].tolist() == [2, 3, 3, 4, 3, 0]


def test_the_cache_follows_rules_as_they_are_added_edited_and_removed():
    def result():
        return run(lambda x: x * 7)[1][-1].item()

    assert result() == 105
    for addend in (1, 2):

        @tc.register_rule(lambda x: x * 7)
        def wrong(x: tc.i32):
            return x + addend  # noqa: B023

        assert result() == 15 + addend
        addend = 100  # what a rule reads may change too
        assert result() == 115
    wrong.unregister()
    assert result() == 105


def test_the_newest_rule_goes_first_and_may_decline():
    @tc.register_rule(T.popcount)
    def older(x: tc.i32):
        return x + 1

    @tc.register_rule(T.popcount, arch="sm_80")
    def newer(x: tc.i32, arch: tc.Arch):
        return x + 2 if arch.has("sm_90") else None

    assert [run(T.popcount, arch=arch)[0].rules for arch in ("sm_75", "sm_80", "sm_90")] == [
        {"older": 1},
        {"older": 1},
        {"newer": 1},
    ]


def test_a_rule_whose_result_holds_its_pattern_ends():
    @tc.register_rule(lambda x: x * 7)
    def grow(x: TypeVar("Number", tc.f32, tc.i32)):
        return x * 7 + 1

    assert torch.equal(run(lambda x: x * 7 * 7)[1], (X * 7 + 1) * 7 + 1)


def test_an_expression_deeper_than_python_can_recurse():
    def horner(x, module=T):
        y = x * module.sigmoid(x)
        for _ in range(600):
            y = (y + 1) * x
        return y

    kernel, x = tc.build(map_function(horner, "float32"), fast_math=True), torch.linspace(-0.5, 0.5, 32)
    out = torch.zeros(32)
    kernel(x, out)
    assert kernel.rules == {"silu": 1}
    torch.testing.assert_close(out, horner(x, torch))


def test_a_call_that_stands_in_two_places_still_runs_once():
    @tc.register_rule(lambda x: x * 7)
    def times_seven(x: tc.i32):
        return x * 8 - x

    def square(value):
        return value * value

    @T.prim_func
    def function(A: T.Buffer((2,), "int32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([1])
        A[1] = square(ticket(A.ptr_to([t * 7])))

    x = torch.tensor([5, 0], dtype=torch.int32)
    tc.build(function)(x)
    assert x.tolist() == [6, 25]


def test_a_rule_for_a_class_of_statement():
    @tc.register_rule(tirx.BufferStore)
    def streaming_store(store, function: tirx.PrimFunc):
        if any(map(store.buffer.same_as, function.params)):
            return tirx.Evaluate(
                ops.store(store.buffer.ptr_to(list(store.indices)), store.value, "no_allocate")
            )
        return None

    kernel, out = run(lambda x: T.popcount(x & 15))
    assert kernel.rules == {"popcount": 1, "streaming_store": 1}
    assert "st.global.L1::no_allocate" in kernel.ptx
    assert out.tolist() == [(x & 15).bit_count() for x in X.tolist()]


@pytest.mark.parametrize(
    ("pattern", "replace", "fires"),
    [
        (lambda a, b: a * 7 - b, lambda a, b: sad(a * 7, b, 0), True),
        (lambda a, b: a * 7 - b, lambda a, b: a * 8 - a - b, False),  # would repeat a call
        (lambda a, b: a * 7 - b, lambda a, b: a * 7, False),  # would drop one
        (lambda a, b: a * 7 - b, lambda a, b: sad(b, a * 7, 0), False),  # would swap them
    ],
)
def test_side_effects_are_kept(pattern, replace, fires):
    @tc.register_rule(pattern)
    def rule(a: tc.i32, b: tc.i32):
        return replace(a, b)

    @tc.register_rule(lambda a: a * 7 - a)  # the two calls look the same, and are not
    def same_twice(a: tc.i32):
        return a * 6

    @T.prim_func
    def function(A: T.Buffer((2,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        A[1] = ticket(A) * 7 - ticket(A)

    kernel, x = tc.build(function), torch.tensor([5, 0], dtype=torch.int32)
    kernel(x)
    assert (kernel.rules, x.tolist()) == ({"rule": 1} if fires else {}, [7, 5 * 7 - 6])


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
        (lambda x: T.Cast("float32", x), "type float32 in place of an expression of type int32"),
        (lambda x: 3, "returned 3 in place of"),
        (lambda x: tirx.Evaluate(x), "returned a statement"),
        (lambda x: ops.exp2_approx(x), "must be float32"),
    ],
)
def test_a_faulty_rule_is_named_with_the_kernels_line(replace, message):
    @tc.register_rule(lambda x: x * 7)
    def faulty(x: tc.i32):
        return replace(x)

    with pytest.raises(
        tc.BuildError, match=rf"(?s)rule .*faulty at .*test_rules.py:\d+ .*{message}.*support.py:"
    ):
        run(lambda x: x * 7)


def typed(x: tc.f32, y: tc.f32): ...


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: tc.register_rule(), "needs patterns"),
        (lambda: tc.register_rule("tirx.exp"), "needs patterns"),
        (lambda: tc.register_rule(typed), "needs patterns"),
        (lambda: tc.register_rule(T.exp)(3), "above a function"),
        (lambda: tc.register_rule(T.exp)(lambda x: x), "annotate 'x'"),
        (lambda: tc.register_rule(lambda x, y: x + 1)(typed), "never uses 'y'"),
        (lambda: tc.register_rule(lambda x, y: x)(typed), "must compute something"),
        (lambda: tc.register_rule(lambda x: x + 1)(typed), "pattern raised TypeError"),
        (lambda: tc.register_rule(tirx.For)(typed), "takes one parameter"),
        (lambda: tc.register_rule(int)(lambda node: None), "class of expression or statement"),
        (lambda: tc.register_rule(lambda x, y: x + y, arch="hopper")(typed), "unknown architecture"),
    ],
)
def test_bad_definitions(register, message):
    with pytest.raises(tc.Error, match=message):
        register()
