"""Each intrinsic's C++ means what it would mean alone, and what they share on purpose is one thing."""

import itertools

import numpy as np
import pytest
from tvm.script import tirx as T

import tirx_cuda as tc

_numbers = itertools.count()


def typed(body, helpers=(), includes=()):
    def definition(a: tc.i32) -> tc.i32:
        return tc.cpp(body, helpers=list(helpers), includes=list(includes))

    return tc.register_codegen(f"cuda.apart_{next(_numbers)}")(definition)


def in_tvms_form(body, helpers=()):
    source = "\n".join([*helpers, f"__device__ int entry(int a) {{\n{body}\n}}"])
    return calling("entry", source)


def calling(name, source):
    return tc.register_codegen(f"cuda.apart_{next(_numbers)}")(
        lambda a: T.cuda.func_call(name, a, source_code=source, return_type="int32")
    )


def built(first, second, third):
    @T.prim_func
    def kernel(A: T.Buffer((3,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        A[0] = first(A[0])
        A[1] = second(A[1])
        A[2] = third(A[2])

    return tc.build(kernel)


def on_fives(first, second, third=lambda a: a):
    a = np.int32([5, 5, 5])
    built(first, second, third)(a)
    return a.tolist()


def device(text):
    return f"__device__ {text}"


PAIR = "struct P { char c; int i; };"
APPLY = device("int scaled(int a) { return a * K; }")

# The body, then helpers with which it doubles 5, then helpers with which it triples it.
RIVALS = {
    "macro": ("return a * K;", ["#define K 2"], ["#define K 3"]),
    "lowercase macro": ("return times(a);", ["#define times(x) (2 * x)"], ["#define times(x) (3 * x)"]),
    "macro in a shared helper": ("return scaled(a);", ["#define K 2", APPLY], ["#define K 3", APPLY]),
    "macro in a macro": ("return a * K;", ["#define K J", "#define J 2"], ["#define K J", "#define J 3"]),
    "pasted macro": (
        "return a * CAT(K, 1);",
        ["#define CAT(x, y) x##y", "#define K1 2"],
        ["#define CAT(x, y) x##y", "#define K1 3"],
    ),
    "default": ("return a * K;", ["#define K 2"], ["#ifndef K\n#define K 3\n#endif"]),
    "flag": ("#ifdef TWO\nreturn 2 * a;\n#else\nreturn 3 * a;\n#endif", ["#define TWO"], []),
    "undef": ("return scaled(a);", ["#define K 2", APPLY], ["#define K 3", APPLY, "#undef K", "#define K 9"]),
    "guard": (
        "return f(a);",
        [f"#ifndef H\n#define H\n{device('int f(int a) { return 2 * a; }')}\n#endif"],
        [f"#ifndef H\n#define H\n{device('int f(int a) { return 3 * a; }')}\n#endif"],
    ),
    "function": (
        "return f(a);",
        [device("int f(int a) { return 2 * a; }")],
        [device("int f(int a) { return 3 * a; }")],
    ),
    "overload": (
        "return f(a);",
        [device("int f(long long a) { return 2 * a; }")],
        [device("int f(long long a) { return 2 * a; }"), device("int f(int a) { return 3 * a; }")],
    ),
    "overload of CUDA's": (
        "return a * min(short(2), short(3));",
        [],
        [device("int min(short a, short b) { return 1 + min(int(a), int(b)); }")],
    ),
    "specialisation": (
        "return a * k<int>();",
        ["template <class T> __device__ int k() { return 2; }"],
        [
            "template <class T> __device__ int k() { return 2; }",
            "template <> __device__ int k<int>() { return 3; }",
        ],
    ),
    "operator": (
        "return f(int2{a, a}).x;",
        [device("int2 operator-(int2 v) { return {2 * v.x, 0}; }"), device("int2 f(int2 v) { return -v; }")],
        [device("int2 operator-(int2 v) { return {3 * v.x, 0}; }"), device("int2 f(int2 v) { return -v; }")],
    ),
    "struct": ("return a * sizeof(S);", ["struct S { char c[2]; };"], ["struct S { char c[3]; };"]),
    "typedef": ("return a * sizeof(w);", ["typedef char w[2];"], ["using w = char[3];"]),
    "constant": (
        "return scaled(a);",
        ["constexpr int J = 0, K = 2;", APPLY],
        ["static const int K{3};", APPLY],
    ),
    "enumerator": (
        "return scaled(a);",
        ["enum { J = 1 << 0, K };", APPLY],
        ["enum E : int { K = 3 };", APPLY],
    ),
    "table": ("return a * t[0];", ["__constant__ int t[] = {2};"], ["__constant__ int t[] = {3};"]),
    "namespace": (
        "return scaled(a);",
        ["namespace n { constexpr int K = 2; }", "using namespace n;", APPLY],
        ["namespace n { constexpr int K = 3; }", "using namespace n;", APPLY],
    ),
    "using": (
        "return scaled(a);",
        ["namespace x { constexpr int K = 2; }\nnamespace y { constexpr int K = 3; }", "using x::K;", APPLY],
        ["namespace x { constexpr int K = 2; }\nnamespace y { constexpr int K = 3; }", "using y::K;", APPLY],
    ),
    "pragma": ("return sizeof(P) == 8 ? 10 : 15;", [PAIR], ["#pragma pack(1)", PAIR]),
    "declared by a macro": (
        "return f(a);",
        ["#define MAKE(n, k) __device__ int n(int a) { return k * a; }", "MAKE(f, 2)"],
        ["#define MAKE(n, k) __device__ int n(int a) { return k * a; }", "MAKE(f, 3)"],
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", RIVALS)
def test_rival_helpers(kind):
    body, doubling, tripling = RIVALS[kind]
    assert on_fives(typed(body, doubling), typed(body, tripling), in_tvms_form(body, doubling)) == [
        10,
        15,
        10,
    ]
    assert on_fives(in_tvms_form(body, tripling), in_tvms_form(body, doubling), typed(body, doubling)) == [
        15,
        10,
        10,
    ]


def test_a_macro_in_a_body_ends_with_it():
    assert on_fives(typed("#define K 2\nreturn a * K;"), typed("int K = 3; return a * K;")) == [10, 15, 5]


def test_the_kernels_own_code_is_left_alone():
    meddler = typed(
        "return max(a, 0) + sizeof(uint);",
        ["#define max(x, y) 7", "#undef uint", "#define uint char", "#define A_ptr nullptr"],
    )
    overloader = typed("return min(short(a), short(1));", [device("int min(short, short) { return 99; }")])

    def own(a):
        least = T.min(T.Cast("int16", a), T.int16(3))
        return T.max(a, 6) + T.Cast("int32", least) + T.Cast("int32", T.Cast("uint32", a * 100))

    assert on_fives(meddler, overloader, own) == [8, 99, 509]


@pytest.mark.parametrize("name", ["twice", "TWICE"])
def test_a_macro_may_be_what_is_called(name):
    doubling, tripling = (calling(name, f"#define K {k}\n#define {name}(x) (K * (x))") for k in (2, 3))
    assert on_fives(doubling, tripling) == [10, 15, 5]


@pytest.mark.parametrize(
    "state",
    [
        "__device__ int total = 0;\n__device__ int& cell() { return total; }",
        "struct S { int extra; };\n__device__ S s = {0};\n__device__ int& cell() { return s.extra; }",
        "__device__ int& cell() { __shared__ int total; return total; }",
        "#ifndef H\n#define H\n__device__ int total;\n#define cell() total\n#endif",
        "__device__ int total;\n"
        '__device__ int& cell() { int* p; asm("cvta.global.u64 %0, total;" : "=l"(p)); return *p; }',
    ],
)
def test_shared_state_is_one_thing(state):
    own = ["#define K 2", device("int extra() { return K; }"), device("int2 operator-(int2 v) { return v; }")]
    writer, reader = typed("cell() = a * extra(); return 0;", [*own, state]), typed("return cell();", [state])
    assert on_fives(writer, reader, in_tvms_form("return cell() + 1;", [state])) == [0, 10, 11]


def test_a_shared_helper_is_written_once():
    helpers = ["#define K 2", APPLY]
    kernel = built(typed("return scaled(a);", helpers), typed("return -scaled(a);", helpers), lambda a: a)
    assert kernel.cuda_source.count("int scaled(int a)") == 1


def test_helpers_may_be_declared_first_and_passed_as_values():
    helpers = [
        "__device__ int odd(int a);\n__device__ int even(int a) { return a ? odd(a - 1) : 1; }",
        device("int odd(int a) { return a ? even(a - 1) : 0; }"),
        "template <class F> __device__ int apply(F f, int a) { return f(a); }",
    ]
    declared = typed("return even(a + 1);", ["__device__ int even(int);"])
    assert on_fives(declared, typed("return apply(odd, a);", helpers), typed("return even(a);", helpers)) == [
        1,
        1,
        0,
    ]


def test_a_librarys_template_may_be_specialised():
    helpers = [
        "struct Big {};",
        "template <> struct cuda::std::is_signed<Big> { static const int value = 7; };",
    ]
    special = typed("return cuda::std::is_signed<Big>::value;", helpers, ["cuda/std/type_traits"])
    assert on_fives(special, typed("return sizeof(Big);", ["struct Big { int i[4]; };"]))[:2] == [7, 16]


def test_headers(tmp_path):
    def header(name, text):
        (tmp_path / name).write_text(f"#pragma once\n{text}\n")
        return str(tmp_path / name)

    two = header("two.h", "#define K 2")
    users = [typed("return a * K;", includes=[two]) for _ in range(2)]
    assert on_fives(users[0], typed("return a * K;", ["#define K 3"]), users[1]) == [10, 15, 10]
    with pytest.raises(tc.BuildError, match=r"(?s)three\.h:2: incompatible redefinition.*`helpers`"):
        on_fives(users[0], typed("return a * K;", includes=[header("three.h", "#define K 3")]))

    scaled = header("scaled.h", APPLY)
    doubling, tripling = (typed("return scaled(a);", [f'#define K {k}\n#include "{scaled}"']) for k in (2, 3))
    assert on_fives(doubling, typed("return a * K;", ["#define K 3"])) == [10, 15, 5]
    with pytest.raises(tc.BuildError, match="after different macros"):
        on_fives(doubling, tripling)
