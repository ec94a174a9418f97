"""Codegens in TVM's own form."""

import pickle

import pytest
import torch
import tvm
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import map_function, run_map, stock_source

X = torch.arange(32.0)
TWICE = "__device__ float twice(float x) { return 2 * x; }"


def call(name, *args, source=TWICE, dtype="float32"):
    return T.cuda.func_call(name, *args, source_code=source, return_type=dtype)


def by_name(name):
    """A call that TVMScript never checked."""
    return map_function(lambda x: T.call_intrin("float32", f"tirx.cuda.{name}", x), "float32")


both_builds = pytest.mark.parametrize("build", [tc.build, stock_source])


def test_a_call_and_tags():
    @tc.register_codegen("cuda_plus_pi")
    def plus_pi(x, times=1):
        source = "__device__ float plus_pi(float x, int n) { return x + n * CUDART_PI_F; }"
        return call("plus_pi", x, times.value * 2, source=source), ["math_constants"]

    torch.testing.assert_close(run_map(plus_pi, X), X + 2 * torch.pi)
    torch.testing.assert_close(run_map(lambda x: T.cuda.plus_pi(x, times=3), X), X + 6 * torch.pi)


def test_variadic_and_void():
    @tc.register_codegen("cuda.store_sum")
    def store_sum(*args):
        source = "template <class... A> __device__ void store_sum(float* p, A... a) { *p = (a + ...); }"
        return call("store_sum", *args, source=source, dtype="void")

    @T.prim_func
    def kernel(A: T.Buffer((1,), "float32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        store_sum(A.ptr_to([0]), 1.5, 2, 4.0)

    a = torch.zeros(1)
    tc.build(kernel)(a)
    assert a.item() == 7.5


def test_typed_parameters_may_return_a_func_call():
    @tc.register_codegen("cuda.typed_twice")
    def typed_twice(x: tc.f32) -> tc.f32:
        return call("twice", x + 1.0)

    assert torch.equal(run_map(typed_twice, X), 2 * (X + 1))


@both_builds
@pytest.mark.parametrize(
    ("result", "shown"),
    [
        (lambda x: None, "None"),
        (T.exp, r"T\.exp"),
        (lambda x: "x", "x"),
        (lambda x: (x, []), ""),
        (lambda x: (), ""),
    ],
)
def test_anything_but_a_func_call_is_an_error(build, result, shown):
    tc.register_codegen("cuda.returns_junk", override=True)(lambda x: result(x))
    with pytest.raises(tc.BuildError, match=rf"tirx.cuda.returns_junk: its codegen returned {shown}"):
        build(by_name("returns_junk"))


@both_builds
def test_a_wrong_result_type_shows_both(build):
    @tc.register_codegen("cuda.wrong_type")
    def wrong_type(x) -> tc.f32:
        return call("twice", x, dtype="int32")

    for function in (map_function(wrong_type, "float32"), by_name("wrong_type")):
        with pytest.raises(tc.BuildError, match=r"wrong_type.*int32.*float32"):
            build(function)


@both_builds
def test_a_codegens_exception_is_the_cause(build):
    tc.register_codegen("cuda.divides")(lambda x: 1 / 0)
    with pytest.raises(tc.BuildError, match=r"(?s)tirx.cuda.divides.*support.py:\d+") as caught:
        build(by_name("divides"))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(tc.BuildError, match="divides") as caught:
        map_function(T.cuda.divides, "float32")
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@both_builds
def test_an_exception_after_lowering_keeps_its_type(build):
    @tc.register_codegen("cuda.late")
    def late(x) -> tc.f32:
        if "threadIdx" in str(x):
            raise KeyError("only once lowered")
        return call("twice", x)

    with pytest.raises(tc.BuildError, match=r"tirx\.cuda\.late") as caught:
        build(map_function(late, "float32"))
    assert isinstance(caught.value.__cause__, KeyError)


@both_builds
@pytest.mark.parametrize("tags", [["fp61"], "fp16", [3], None])
def test_an_unknown_tag_names_the_op_and_the_valid_tags(build, tags):
    tc.register_codegen("cuda.bad_tag")(lambda x: (call("twice", x), tags))
    with pytest.raises(tc.BuildError, match=r"bad_tag.*valid tags.*'bf16'"):
        build(by_name("bad_tag"))


@both_builds
@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_the_codegen_sees_the_true_target(build, arch):
    @tc.register_codegen("cuda.which_arch")
    def which_arch(x):
        name = f"on_{tvm.target.Target.current().attrs['arch']}"
        return call(name, x, source=TWICE.replace("twice", name))

    with tvm.target.Target({"kind": "cuda", "arch": "sm_75"}):
        built = build(map_function(which_arch, "float32"), arch)
    assert f"on_{arch}(" in getattr(built, "cuda_source", built)


def test_shared_and_ordered_helpers():
    shared = """
        #define STEP 1.0f
        struct Pair { float a, b; };
        // One brace in a comment: {
        __device__ float step(Pair p) { if (p.a > 1e9f) { return 0; } return p.a + p.b; }
    """

    def register(name, body, before=""):
        source = f"{before}__device__ float {name}(float x) {{ return {body}; }}"
        return tc.register_codegen(f"cuda.{name}")(lambda x: call(name, x, source=source))

    outer = register("outer_h", "inner_h(x) * 10")  # defined only by another op's source
    inner = register("inner_h", "step({x, STEP})", shared)
    other = register("other_h", "step({x, 2 * STEP})", shared)
    assert torch.equal(run_map(lambda x: outer(x) + other(x) + inner(x), X), (X + 1) * 10 + (X + 2) + (X + 1))


def test_a_codegen_may_call_other_intrinsics_but_not_for_ever():
    @tc.register_codegen("cuda.countdown")
    def countdown(x, steps) -> tc.f32:
        return call(
            "twice", T.cuda.countdown(x, steps.value - 1) if steps.value else T.cuda.tc.max_nan(x, 1.0)
        )

    assert torch.equal(run_map(lambda x: countdown(x, 2), X), 8 * X.clamp(min=1))
    with pytest.raises(tc.BuildError, match=r"countdown.*never end"):
        run_map(lambda x: countdown(x, -1), X)


def test_a_false_pure_is_refused():
    source = '__device__ float noisy(float x) { asm("bar.sync 0;"); return x; }'
    noisy = tc.register_codegen("cuda.noisy", pure=True)(lambda x: call("noisy", x, source=source))
    with pytest.raises(tc.RegistrationError, match=r"pure=True.*bar\.sync"):
        map_function(noisy, "float32")
