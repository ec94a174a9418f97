"""`tc.asm` and `tc.cpp`, run in the emulator against torch."""

import re
from typing import Literal, TypeVar

import pytest
import torch
import tvm
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import dtype_name, map_function, run_map

TYPES = {
    tc.i8: torch.int8, tc.i16: torch.int16, tc.i32: torch.int32, tc.i64: torch.int64,
    tc.u8: torch.uint8, tc.u16: torch.uint16, tc.u32: torch.uint32, tc.u64: torch.uint64,
    tc.f16: torch.float16, tc.bf16: torch.bfloat16, tc.f32: torch.float32, tc.f64: torch.float64,
    tc.e4m3: torch.float8_e4m3fn, tc.e5m2: torch.float8_e5m2,
}  # fmt: skip
Anything = TypeVar("Anything", *TYPES)
X = torch.arange(32.0)


def assert_round_trips(function):
    tvm.ir.assert_structural_equal(tvm.script.from_source(function.script()), function)


@tc.register_codegen("ptx.flip_low_bit")
def flip_low_bit(x: Anything) -> Anything:
    width = max(x.type.bits, 16)
    return tc.asm(f".reg .b{width} t; mov.b{width} t, $x; xor.b{width} t, t, 1; mov.b{width} $out, t;")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", TYPES.values(), ids=dtype_name)
def test_every_type_arrives_and_returns_bit_for_bit(dtype, arch):
    """Stock TVM would hand the codegen float32 in place of fp8 before sm_89, and of bf16 before sm_80."""
    x = torch.randint(256, (64 * dtype.itemsize,), generator=torch.manual_seed(0)).byte().view(dtype)
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    assert torch.equal(run_map(flip_low_bit, x, arch=arch).view(bits), x.view(bits) ^ 1)


def test_popc_needs_no_constraint_letters():
    @tc.register_codegen("ptx.count_ones")
    def count_ones(x: tc.u32) -> tc.u32:
        return tc.asm("popc.b32 $out, $x;")

    assert run_map(count_ones, torch.tensor([0, 0xF0F0, 0xFFFFFFFF], dtype=torch.uint32)).tolist() == [
        0,
        8,
        32,
    ]


@tc.register_codegen("ptx.split_halves")
def split_halves(x: tc.u32) -> tuple[tc.f16, tc.f16]:
    return tc.asm("mov.b32 {$out0, $out1}, $x;")


def test_several_results_in_both_pipelines():
    @T.prim_func
    def native(A: T.Buffer((1,), "uint32"), B: T.Buffer((2,), "float16")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        low, high = split_halves(A[0])
        B[0] = low
        B[1] = high

    @T.prim_func(s_tir=True)
    def scheduled(A: T.Buffer((1,), "uint32"), B: T.Buffer((2,), "float16")):
        for _t in T.thread_binding(1, thread="threadIdx.x"):
            B[0] = split_halves(A[0])[0]
            B[1] = split_halves(A[0])[1]

    for function in (native, scheduled):
        out = torch.zeros(2, dtype=torch.float16)
        tc.build(function)(torch.tensor([0xC0003C00], dtype=torch.uint32), out)
        assert out.tolist() == [1.0, -2.0]
    assert_round_trips(native)


def test_predicates_in_and_out():
    @tc.register_codegen("ptx.is_big")
    def is_big(x: tc.f32) -> tc.pred:
        return tc.asm("setp.gt.f32 $out, $x, 20.0;")

    @tc.register_codegen("ptx.negate_unless")
    def negate_unless(keep: tc.pred, x: tc.f32) -> tuple[tc.f32, tc.pred]:
        return tc.asm("mov.f32 $out0, $x; @!$keep neg.f32 $out0, $x; not.pred $out1, $keep;")

    def both(x):
        value, negated = negate_unless(is_big(x), x)
        return value + T.Select(negated, 100.0, 0.0)

    assert torch.equal(run_map(is_big, X, torch.bool), X > 20)
    assert torch.equal(run_map(both, X), torch.where(X > 20, X, 100 - X))


def test_a_load_is_not_merged_across_a_store():
    @tc.register_codegen("ptx.lds")
    def lds(p: tc.ptr(tc.i32, "shared")) -> tc.i32:
        return tc.asm("ld.shared.s32 $out, [$p];")

    @T.prim_func
    def kernel(B: T.Buffer((2,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        s = T.alloc_shared((2,), "int32")
        s[0] = 3
        a = lds(s)
        s[0] = 8
        b = lds(s.ptr_to([0]))
        B[0] = a
        B[1] = b

    out = torch.zeros(2, dtype=torch.int32)
    tc.build(kernel)(out)
    assert out.tolist() == [3, 8]
    assert_round_trips(kernel)


@pytest.mark.parametrize("space", [None, "global"])
def test_pointers_and_register_arrays(space):
    @tc.register_codegen("ptx.load4")
    def load4(p: tc.ptr(tc.f32, space)) -> tc.f32[4]:
        return tc.asm(f"ld{'.global' if space else ''}.v4.f32 $out, [$p];")

    @tc.register_codegen("ptx.accumulate")
    def accumulate(total: tc.inout[tc.f32[...]], more: tc.f32[...]) -> None:
        return tc.asm("".join(f"add.f32 $total[{i}], $total[{i}], $more[{i}];" for i in range(len(total))))

    @tc.register_codegen("cuda.reverse")
    def reverse(values: tc.inout[tc.f32[4]], count: tc.inout[tc.i32]) -> tc.f32:
        return tc.cpp("""
            for (int i = 0; i < 2; ++i) { float v = values[i]; values[i] = values[3 - i]; values[3 - i] = v; }
            return ++count;""")

    @tc.register_codegen("ptx.store4")
    def store4(p: tc.ptr, low: tc.f32[2], high: tc.f32[2]) -> None:
        return tc.asm("st.v4.f32 [$p], {$low, $high};")

    @T.prim_func
    def kernel(A: T.Buffer((8, 4), "float32"), B: T.Buffer((8, 4), "float32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([8])
        row = load4(A.ptr_to([t, 0]))
        calls = 9
        accumulate(row[0:2], [100.0, reverse(row, calls)])
        store4(B.ptr_to([t, 0]), row[0:2], [row[2], row[3] + T.Cast("float32", calls)])

    a, out = X.reshape(8, 4), torch.zeros(8, 4)
    tc.build(kernel)(a, out)
    assert torch.equal(out, a.flip(1) + torch.tensor([100, 10, 0, 10]))
    assert_round_trips(kernel)


@pytest.mark.parametrize("arch", ["sm_80", "sm_100"])  # NVRTC has another compiler from sm_100
def test_a_template_may_write_before_its_last_read(arch):
    @tc.register_codegen("ptx.times_four")
    def times_four(x: tc.i32) -> tc.i32:
        return tc.asm("mul.lo.s32 $out, $x, 3; add.s32 $out, $out, $x;")

    @tc.register_codegen("ptx.add_twice")
    def add_twice(total: tc.inout[tc.i32], x: tc.i32) -> None:
        return tc.asm("add.s32 $total, $total, $x; add.s32 $total, $total, $x;")

    @T.prim_func
    def kernel(A: T.Buffer((2,), "int32"), trips: T.int32):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        carried = A[0]
        for _ in T.serial(trips, unroll=False):
            carried = times_four(carried)
        A[0] = carried
        both = A[1]
        add_twice(both, both)
        A[1] = both

    a = torch.ones(2, dtype=torch.int32)
    tc.build(kernel, arch)(a, 3)
    assert a.tolist() == [4**3, 3]


def test_a_first_operand_that_is_only_read_may_be_an_input():
    @tc.register_codegen("ptx.reads_first")
    def reads_first(x: tc.u32, flag: tc.pred) -> tc.u32:
        return tc.asm("nanosleep.u32 $x; not.pred $flag, $flag; selp.u32 $out, $x, 0, $flag;")

    x = torch.arange(32).to(torch.uint32)
    assert torch.equal(run_map(lambda x: reads_first(x, False), x), x)


@pytest.mark.parametrize("space", ["local", "shared"])
def test_each_call_has_its_own_variables(space):
    @tc.register_codegen(f"ptx.through_{space}")
    def through(x: tc.f32) -> tc.f32:
        return tc.asm(f".{space} .f32 cell; st.{space}.f32 [cell], $x; ld.{space}.f32 $out, [cell];")

    assert run_map(lambda x: through(through(x) + 1), torch.ones(1)).tolist() == [2]


def test_parameters_may_be_named_as_keywords_of_cpp():
    @tc.register_codegen("ptx.keywords")
    def in_ptx(new: tc.f32, register: tc.f32[2]) -> tc.f32:
        return tc.asm("fma.rn.f32 $out, $new, $register[0], $register[1];")

    @tc.register_codegen("cuda.keywords")
    def in_cpp(default: tc.f32, signed: bool) -> tc.f32:
        return tc.cpp("return signed_ ? -default_ : default_;")

    assert torch.equal(run_map(lambda x: in_cpp(in_ptx(x, [2.0, x]), True), X), -3 * X)


def test_slashes_in_a_string_start_no_comment():
    @tc.register_codegen("cuda.quotes_slashes")
    def quotes_slashes(x: tc.f32) -> tc.f32:
        return tc.cpp('const int size = sizeof("a//b"); return x + size;')

    assert torch.equal(run_map(quotes_slashes, X), X + 5)


def test_cpp_that_leaves_a_result_unwritten_is_refused():
    def definition(x: tc.f32) -> tuple[tc.f32, tc.f32]:
        return tc.cpp("out0 = x;  // and out1?")

    with pytest.raises(tc.RegistrationError, match="never writes out1"):
        tc.register_codegen("cuda.half_done")(definition)


def test_literals_in_an_array_take_the_type_of_the_expressions():
    Float = TypeVar("Float", tc.f32, tc.f16)

    @tc.register_codegen("cuda.weighted")
    def weighted(weights: tc.array(Float, 2), values: tc.array(Float, 2)) -> Float:
        return tc.cpp("return weights[0] * values[0] + weights[1] * values[1];")

    assert torch.equal(run_map(lambda x: weighted([2.0, 3.0], [0.5, x]), X.half()), 1 + 3 * X.half())


def test_compile_time_attributes():
    @tc.register_codegen("ptx.round_and_shift")
    def round_and_shift(x: tc.f32, by: int, *, mode: Literal["rzi", "rpi"] = "rzi") -> tc.i32:
        return tc.asm("cvt.${mode}.s32.f32 $out, $x; shl.b32 $out, $out, $by;")

    @tc.register_codegen("cuda.affine", pure=True)
    def affine(x: tc.f32, slope: float, negate: bool = False) -> tc.f32:
        return tc.cpp("if constexpr (negate) return -x * slope; else return x * slope;")

    def mixed(x):
        return round_and_shift(affine(x, 0.25), 1) + round_and_shift(
            affine(x, 0.5, negate=True), 4, mode="rpi"
        )

    assert torch.equal(run_map(mixed, X, torch.int32), ((X / 4).trunc() * 2 + (-X / 2).ceil() * 16).int())
    assert_round_trips(map_function(mixed, "float32", "int32"))


def test_includes_and_shared_helpers():
    square = "__device__ float square(float x) { return x * x; }"
    fourth = "__device__ float fourth(float x) { return square(square(x)); }"

    @tc.register_codegen("cuda.fourth_plus_one")
    def fourth_plus_one(x: tc.f32) -> tc.f32:
        return tc.cpp(
            "return fourth(x) + CUDART_ONE_F;", includes="math_constants.h", helpers=[fourth, square]
        )

    @tc.register_codegen("cuda.square_and_half")
    def square_and_half(x: tc.f32) -> tuple[tc.f32, tc.f32]:
        return tc.cpp("out0 = square(x); out1 = x / 2;", helpers=square)

    assert torch.equal(run_map(lambda x: fourth_plus_one(x) + square_and_half(x)[0], X), X**4 + 1 + X**2)


def test_libcudacxx_gets_the_full_header():
    @tc.register_codegen("cuda.largest")
    def largest(x: tc.i32) -> tc.i32:
        return tc.cpp("return cuda::std::numeric_limits<int16_t>::max() + x;", includes="cuda/std/limits")

    assert torch.equal(run_map(largest, X.int()), X.int() + 32767)


@pytest.mark.parametrize(("arch", "amount"), [("sm_75", 1), ("sm_86", 2), ("sm_120", 2)])
def test_a_body_that_differs_by_architecture(arch, amount):
    @tc.register_codegen("ptx.by_arch")
    def by_arch(x: tc.f32, arch: tc.Arch) -> tc.f32:
        return tc.asm(f"add.f32 $out, $x, {2.0 if arch.has('sm_80') else 1.0};")

    assert torch.equal(run_map(by_arch, X, arch=arch), X + amount)


def test_special_registers_labels_and_comments():
    @tc.register_codegen("ptx.triangle")
    def triangle(x: tc.u32) -> tc.u32:
        return tc.asm("""
            .reg .pred more;  // $unknown in a comment is no operand
            .reg .u32 left;
            mov.u32 left, %laneid;
            mov.u32 $out, $x;
        again:
            add.u32 $out, $out, left;
            setp.gt.u32 more, left, 1;
            sub.u32 left, left, 1;
            @more bra again;""")

    out = run_map(lambda x: triangle(triangle(x)), torch.zeros(32, dtype=torch.uint32))
    assert out.tolist() == [lane * (lane + 1) for lane in range(32)]


@pytest.mark.parametrize(
    ("template", "kind", "volatile", "clobbers"),
    [
        ("add.u32 $out, $x, 1;", 1, False, False),
        ("mov.u32 $out, %laneid;", 1, False, False),
        ("add.cc.u32 $out, $x, $x; addc.u32 $out, 0, 0;", 1, False, False),
        ("add.cc.u32 $out, $x, $x;", 3, True, False),
        ("addc.u32 $out, $x, 0;", 3, True, False),
        ("mov.u32 $out, %clock;", 3, True, False),
        ("shfl.sync.bfly.b32 $out, $x, 1, 31, -1;", 3, True, False),
        ("ld.shared.u32 $out, [$x];", 2, True, True),
        ("ld.volatile.shared.u32 $out, [$x];", 3, True, True),
        ("{ .reg .pred p; setp.eq.u32 p, $x, 0; L: @!p atom.shared.add.u32 $out, [$x], 1; }", 3, True, True),
        ("from_the_future.u32 $out, $x;", 3, True, True),
    ],
)
def test_effects_are_inferred(template, kind, volatile, clobbers):
    def definition(x: tc.u32) -> tc.u32:
        return tc.asm(template)

    tc.register_codegen("ptx.inferred")(definition)
    source = tc.get_codegen("ptx.inferred")([T.uint32(1)])[0].args[-1].value
    assert tvm.ir.Op.get("tirx.ptx.inferred").get_attr("TCallEffectKind") == kind
    assert ("asm volatile" in source, '"memory"' in source) == (volatile, clobbers)
    if kind == 1 or "future" in template:
        tc.register_codegen("ptx.inferred", pure=True)(definition)
    else:
        with pytest.raises(tc.RegistrationError, match="pure=True"):
            tc.register_codegen("ptx.inferred", pure=True)(definition)


@pytest.mark.parametrize(
    "code",
    [
        "return __shfl_xor_sync(-1, x, 1);",
        "return clock();",
        'asm("bar.sync 0;"); return x;',
        'asm("// wait\\n\\tbar.sync 0;");\nreturn x;',
        "return *p;",
    ],
)
def test_cpp_that_is_plainly_impure_cannot_be_declared_pure(code):
    second = tc.ptr[tc.u32] if "*p" in code else tc.u32

    def definition(x: tc.u32, p: second) -> tc.u32:
        return tc.cpp(code)

    with pytest.raises(tc.RegistrationError, match="pure=True"):
        tc.register_codegen("cuda.not_pure", pure=True)(definition)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (tc.asm("neg.f32 $out, $y;"), "names $y, but its operands are $out, $x"),
        (tc.asm("neg.f32 $out1, $x;"), "names $out1"),
        (tc.asm("neg.f32 $out, $x[1];"), "no such register"),
        (tc.asm("neg.f32 %0, %1;"), "name operands instead"),
        (tc.asm("neg.f32 $x, $x;"), "never writes $out"),
        (tc.asm("add.f32 $x, $x, 1.0; neg.f32 $out, $x;"), "`add.f32` writes $x, which is an input"),
        (tc.asm("{ again: @p ld.v2.f32 {${out}, ${x}}, [a]; }"), "`ld.v2.f32` writes ${x}"),
        (tc.asm("setp.eq.f32 $out | $x, a, b;"), "`setp.eq.f32` writes $x"),
        (tc.asm("atom.exch.b32 $x, [a], $out;"), "`atom.exch.b32` writes $x"),
        (tc.asm("neg.f32 $out, $;"), "names $,"),
        (tc.asm("neg.f32 $out, $x;", packed="neg.f16x2 $out, $x;"), "packed form needs"),
        (tc.cpp("x += 1;"), "never returns"),
    ],
)
def test_a_bad_body_is_refused_when_it_is_registered(body, message):
    def definition(x: tc.f32) -> tc.f32:
        return body

    with pytest.raises(tc.RegistrationError, match=f"tirx.ptx.bad_body.*{re.escape(message)}"):
        tc.register_codegen("ptx.bad_body")(definition)
    assert "ptx.bad_body" not in tc.CODEGEN_REGISTRY


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("(x: tc.f32, y) -> tc.f32", "'y' has no annotation"),
        ("(x: tc.f32, y: list) -> tc.f32", "'y' is annotated"),
        ("(x: tc.f32, *rest: tc.f32) -> tc.f32", "variadic"),
        ("(out: tc.f32) -> tc.f32", "names a result"),
        ("(x: tc.f32) -> float", "cannot return"),
        ("(x: tc.f32) -> tc.f32[...]", "cannot return"),
        ("(x: tc.f32) -> Anything", "type variable"),
        ("(x: tc.f32[0]) -> tc.f32", "positive int"),
        ("(x: tc.ptr('texture')) -> tc.f32", "state space"),
        ("(x: tc.inout[tc.ptr]) -> tc.f32", "scalar type or a register array"),
    ],
)
def test_a_bad_signature_is_refused(signature, message):
    code = f"from __future__ import annotations\n@tc.register_codegen('ptx.bad')\ndef f{signature}: ..."
    with pytest.raises(tc.RegistrationError, match=message):
        exec(code, {"tc": tc, "Anything": Anything})
