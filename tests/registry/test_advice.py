"""What an error advises is read from its message, and followed."""

import re

import numpy as np
import pytest
import torch
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import map_function, run_map

X = torch.arange(32.0)


def refusal(action, *args):
    with pytest.raises(tc.Error) as caught:
        action(*args)
    return str(caught.value).partition("\n")[0]


def conversions(message):
    """Each `T.something(... ...)` in it, as a function of what the dots stand for."""
    found = re.findall(r"(?:with|as) (T\..*?\))(?:, or|$)", message)
    assert found
    return [eval(f"lambda x: {text.replace('...', 'x')}") for text in found]


def identity(kind):
    def same(x: kind) -> kind:
        return tc.cpp("return x;")

    return tc.register_codegen(f"cuda.same_{kind}", pure=True, override=True)(same)


def pair(x):
    return tc.ops.pack_f16x2(x, x)


def low(x):
    return T.Cast("float32", T.Shuffle([x], [0]))


def widened(x):
    return T.Cast("float32", x)


HALF_BITS = X.half().view(torch.int16).float()


@pytest.mark.parametrize(
    ("make", "kind", "read", "results"),
    [
        (lambda x: x, tc.i32, widened, [X]),
        (lambda x: x, tc.pred, widened, [(X != 0).float()]),
        (lambda x: T.int32(-1), tc.u8, widened, [X * 0 + 255]),
        (pair, tc.u32, lambda x: widened(x & T.uint32(0xFFFF)), [HALF_BITS, X]),
        (pair, tc.f64, widened, [X]),
        (pair, tc.bf16x2, low, [X]),
        (lambda x: T.Cast("int32", x), tc.f16x2, low, [X * 2**-24, X]),
        (lambda x: T.Cast("float16", x), tc.bf16x2, low, [X]),
    ],
)
def test_an_operand_of_the_wrong_type(make, kind, read, results):
    same = identity(kind)
    ways = conversions(refusal(map_function, lambda x: read(same(make(x))), "float32"))
    for convert, expected in zip(ways, results, strict=True):
        assert torch.equal(run_map(lambda x, convert=convert: read(same(convert(make(x)))), X), expected)


def test_registers_of_the_wrong_type():
    @tc.register_codegen("ptx.add_into")
    def add_into(total: tc.inout[tc.f32], parts: tc.f32[2]) -> None:
        return tc.asm("add.f32 $total, $parts[0], $parts[1];")

    def summing(dtype, passed):
        @T.prim_func
        def kernel(A: T.Buffer((2,), "int32")):
            T.device_entry()
            T.cta_id([1])
            T.thread_id([1])
            total = T.alloc_local((1,), dtype)
            total[0] = T.Cast(dtype, 0)
            add_into(total, passed(A))
            A[0] = T.Cast("int32", total[0])

        return kernel

    (dtype,) = re.findall(r'T.alloc_local\(\.\.\., "(\w+)"\)', refusal(summing, "int32", lambda a: a))
    message = refusal(summing, dtype, lambda a: a)
    (convert,), a = conversions(message), np.int32([3, 4])
    assert "a list of the elements" in message
    tc.build(summing(dtype, lambda a: [convert(a[0]), convert(a[1])]))(a)
    assert a[0] == 7


@pytest.mark.parametrize(("kind", "operand"), [(tc.f32, "$x"), (tc.f32[2], "$x[1]"), (tc.ptr, "$x")])
def test_a_template_that_writes_an_input(kind, operand):
    def define(annotation):
        def clear(x: annotation) -> None:
            return tc.asm(f"mov.b32 {operand}, 0;")

        return tc.register_codegen("ptx.clears", override=True)(clear)

    advised = re.findall(r"annotate 'x' as (.*)", refusal(define, kind))
    assert len(advised) == (kind is not tc.ptr)
    for annotation in advised:
        assert f"inout[{kind}]" in repr(define(eval(annotation)))


@pytest.mark.parametrize("name", ["exp", "cuda.func_call", "cuda", "cuda.wgmma", "cuda.tc", "cta", "warp"])
def test_a_name_that_is_taken_for_good(name):
    def negate(x: tc.f32) -> tc.f32:
        return tc.asm("neg.f32 $out, $x;")

    message = refusal(tc.register_codegen(name), negate)
    assert "override=True" not in message
    for advised in re.findall(r"such as (\S+)", message):
        assert torch.equal(run_map(tc.register_codegen(advised)(negate), X), -X)


def test_a_function_that_must_be_specialised():
    @T.jit
    def fill(A: T.Buffer((32,), "float32"), *, value: T.constexpr):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        A[t] = T.float32(value)

    assert ".specialize(...)" in refusal(tc.build, fill)
    a = torch.zeros(32)
    tc.build(fill.specialize(value=3))(a)
    assert a.tolist() == [3] * 32


def test_each_kind_of_function_is_told_its_own_way_to_the_device():
    def scheduled(loop):
        @T.prim_func(s_tir=True)
        def fill(A: T.Buffer((32,), "float32")):
            for t in loop():
                A[t] = 3.0

        return fill

    @T.prim_func
    def plain(A: T.Buffer((32,), "float32")):
        A[0] = 3.0

    assert "T.device_entry()" in refusal(tc.build, plain)
    advised = re.search(r"such as (.*)", refusal(tc.build, scheduled(lambda: T.serial(32))))[1]
    a = torch.zeros(32)
    tc.build(scheduled(lambda: eval(advised)))(a)
    assert a.tolist() == [3] * 32
