"""`check_intrinsic` passes what is right, and finds each kind of mistake."""

import itertools
from typing import Literal, TypeVar

import numpy as np
import pytest
import torch
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import map_function
from tirx_cuda.arch import ARCHS

Half = TypeVar("Half", tc.f16, tc.bf16)
NUMBERS = itertools.count()


def intrinsic(**options):
    return tc.register_codegen(f"cuda.checked_{next(NUMBERS)}", **options)


def check(op, archs="sm_90a"):
    return tc.check_intrinsic(op, archs=archs)


def test_every_claimed_architecture_is_built_and_each_new_source_is_run():
    @intrinsic(arch="sm_100f")
    def twice(x: tc.f32, arch: tc.Arch) -> tc.f32:
        return tc.asm("add.f32 $out, $x, $x;" if arch.has("sm_103") else "mul.f32 $out, $x, 2.0;")

    twice.reference(lambda x: 2 * x)
    places = tc.check_intrinsic(twice)
    assert list(places) == ["sm_100a", "sm_100f", "sm_103a", "sm_103f"]
    assert torch.cuda.is_available() or list(places.values()) == ["emulator", "built"] * 2


@pytest.mark.gpu
def test_it_runs_on_the_gpu():
    assert "cuda" in tc.check_intrinsic("cuda.tc.tanh_approx").values()


def test_what_a_gpu_computes_is_copied_back_and_compared(monkeypatch):
    """The "GPU" here is the emulator on copies of the tensors, which a faulty one then spoils."""
    copies = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: copies.append(1) or tensor.clone())
    assert check("cuda.tc.popcount", ["sm_80", "sm_86"]) == {"sm_80": "emulator", "sm_86": "cuda"}
    assert copies == [1]
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor * 0)
    with pytest.raises(tc.CheckError, match="on sm_86 on the GPU"):
        check("cuda.tc.popcount", "sm_86")


@pytest.mark.parametrize("language", ["asm", "cpp"])
def test_a_wrong_branch_for_one_architecture(language):
    @intrinsic()
    def negate(x: tc.i32, arch: tc.Arch) -> tc.i32:
        if language == "cpp":
            return tc.cpp("#if __CUDA_ARCH__ < 890\nreturn 0u - x;\n#else\nreturn ~x;\n#endif")
        return tc.asm("not.b32 $out, $x;" if arch.has("sm_89") else "neg.s32 $out, $x;")

    negate.reference(np.negative)
    with pytest.raises(
        tc.CheckError, match=r"on sm_89 in the emulator, tirx.cuda.checked_\d+ gives out=.* for x="
    ):
        tc.check_intrinsic(negate)


def test_a_claim_that_ptxas_refuses():
    @intrinsic(arch="sm_100")
    def largest(x: tc.f32) -> tc.f32:
        return tc.asm("redux.sync.max.NaN.f32 $out, $x, -1;")

    largest.reference(lambda x: x.reshape(-1, 32).max(1).repeat(32).reshape(x.shape))
    assert check(largest, ["sm_100a"])
    with pytest.raises(tc.BuildError, match="does not compile for sm_120a"):
        check(largest, ["sm_120a", "sm_100a"])


@pytest.mark.parametrize(
    ("template", "reference"),
    [
        ("max.f32 $out, $a, $b;", np.maximum),  # drops NaN
        ("mul.ftz.f32 $out, $a, $b;", np.multiply),  # flushes subnormal numbers
        ("add.rz.f32 $out, $a, $b;", np.add),  # is one unit off
        ("sub.f32 $out, $b, $a;", np.subtract),
    ],
)
def test_the_samples_reach_the_corners(template, reference):
    @intrinsic()
    def binary(a: tc.f32, b: tc.f32) -> tc.f32:
        return tc.asm(template)

    binary.reference(reference)
    with pytest.raises(tc.CheckError, match="but its reference gives"):
        check(binary)


@pytest.mark.parametrize(
    ("enough", "too_little"),
    [
        ({"ulps": 2**14}, {"ulps": 2**12}),
        ({"rtol": 2**-10}, {"rtol": 2**-11}),
        ({"atol": 2**-9}, {"atol": 2**-10}),
        ({"atol": lambda x: x * 2**-10}, {"atol": lambda x: 2**-10 / x}),
    ],
)
def test_the_stated_error(enough, too_little):
    @intrinsic()
    def nearly(x: tc.f32) -> tc.f32:
        return tc.asm(f"mul.f32 $out, $x, {1 + 2**-10};")

    domain = {"x": lambda x: np.clip(np.nan_to_num(x), 1, 2)}
    nearly.reference(lambda x: x, domain=domain, **enough)
    assert check(nearly)
    nearly.reference(lambda x: x, domain=domain, **too_little)
    with pytest.raises(tc.CheckError):
        check(nearly)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [(None, None), ("type", "Half=bf16"), ("attribute", "op='max'"), ("packed", "in a vectorised loop")],
)
def test_each_type_attribute_and_packed_form_is_tried(mistake, message):
    @intrinsic(arch="sm_80")
    def pick(a: Half, b: Half, op: Literal["min", "max"]) -> Half:
        name = "f16" if mistake == "type" else a.type.name
        text = f"{'min' if mistake == 'attribute' else op}.NaN.{name}{{}} $out, $a, {{}};"
        return tc.asm(text.format("", "$b"), packed=text.format("x2", "$a" if mistake == "packed" else "$b"))

    pick.reference(lambda a, b, op: {"min": np.minimum, "max": np.maximum}[op](a, b))
    if mistake is None:
        assert check(pick)
        return
    with pytest.raises(tc.CheckError, match=message):
        check(pick)


@pytest.mark.parametrize("space", ["global", "shared", "local", None])
def test_memory_registers_and_several_results(space):
    @intrinsic()
    def swap(p: tc.ptr(tc.u32, space), held: tc.inout[tc.u32[2]], flag: tc.pred) -> tuple[tc.pred, tc.u32]:
        return tc.cpp("unsigned old = p[5]; p[5] = held[1]; held[0] = old; out0 = !flag; out1 = p[0];")

    def reference(p, held, flag, forget=False):
        held[..., 0] = p[..., 5]
        p[..., 5] = p[..., 5] if forget else held[..., 1]
        return ~flag, p[..., 0]

    swap.reference(reference, cases={"p": [6]})
    assert check(swap)
    swap.reference(lambda *args: reference(*args, forget=True), cases={"p": [6]})
    with pytest.raises(tc.CheckError, match="gives p="):
        check(swap)


def test_fp8_operands_and_tvms_own_form():
    @intrinsic()
    def halve(x: tc.e4m3) -> tc.e5m2:
        return tc.cpp("return __nv_fp8_e5m2(float(x) / 2);")

    @intrinsic()
    def triple(x):
        source = "template <class T> __device__ T checked_triple(T x) { return 3 * x; }"
        return T.cuda.func_call("checked_triple", x, source_code=source, return_type=x.ty.dtype)

    halve.reference(lambda x: x / 2)
    triple.reference(lambda x: 3 * x, cases={"x": [tc.f32, tc.u32]})
    assert tc.check_intrinsic(halve, triple, archs="sm_90a")


def test_arrays_of_a_type_variable():
    Word = TypeVar("Word", tc.f32, tc.i32)

    @intrinsic()
    def swap_first(values: tc.array(Word)) -> tc.array(Word, 2):
        return tc.asm("mov.b32 $out[0], $values[1]; mov.b32 $out[1], $values[0];")

    swap_first.reference(lambda values: values[..., [1, 0]])
    assert check(swap_first)
    for cases in ({"Word": [tc.f64]}, {"values": [0]}):
        with pytest.raises(tc.RegistrationError, match="which is not"):
            swap_first.reference(np.flip, cases=cases)


def test_scenarios():
    @intrinsic(arch="sm_80")
    def total(x: tc.i32) -> tc.i32:
        return tc.asm("redux.sync.add.s32 $out, $x, -1;")

    def scenario(run, function=total):
        x, out = torch.arange(32).int(), torch.zeros(32).int()
        run(map_function(function, "int32"), x, out)
        assert out.tolist() == [496] * 32, "not the sum"

    total.scenario(scenario)
    assert list(check(total, ["sm_75", "sm_80", "sm_86"])) == ["sm_80", "sm_86"]

    def replace(function):
        total.scenario(lambda run: scenario(run, function))

    replace(lambda x: total(x) + 1)
    with pytest.raises(tc.CheckError, match=r"on sm_90a .* scenario .*replace.* fails: not the sum"):
        check(total)
    replace(T.cuda.warp_sum)
    with pytest.raises(tc.CheckError, match="runs no kernel that calls"):
        check(total)


def test_a_claimed_architecture_must_be_reached():
    @intrinsic()
    def picky(x: tc.i32, arch: tc.Arch) -> tc.i32:
        if not arch.has("sm_80"):
            raise tc.ArchError("needs sm_80")
        return tc.asm("mov.b32 $out, $x;")

    picky.reference(lambda x: x)
    with pytest.raises(tc.CheckError, match="claims sm_75, but"):
        check(picky, list(ARCHS)[:2])


def test_a_fault_says_what_was_being_checked():
    @intrinsic()
    def misaligned(p: tc.ptr(tc.u32, "global")) -> tc.u32:
        return tc.asm("ld.global.u32 $out, [$p+2];")

    misaligned.reference(lambda p: p[..., 0])
    with pytest.raises(tc.emulator.KernelFault, match=f"(?s)while checking {misaligned.name}"):
        check(misaligned)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda op: None, "has no reference"),
        (lambda op: op.reference(lambda x, n: None), "must return 1 result"),
        (lambda op: op.reference(lambda x, n: x[0, :5]), "does not fit out"),
        (lambda op: op.reference(lambda x: x), "raised TypeError"),
        (lambda op: op.reference(np.add, cases={"n": [-1]}), "refuses every call.*negative"),
        (lambda op: op.reference(np.add, cases={"m": [1]}), "cases can name x, n; not 'm'"),
        (lambda op: op.reference(np.add, cases={"n": 1}), "is a list of values"),
        (lambda op: op.reference(np.add, domain={"x": (0, 1)}), "maps samples"),
        (lambda op: op.reference(np.add, tolerance=1), "not 'tolerance'"),
        (lambda op: op.reference(np.add, cases={"x": [1]}), "its values are sampled"),
        (lambda op: op.reference(lambda x, n: x + 1.5), "but its reference gives"),
        (lambda op: (op.reference(np.add), check(op, [])), "archs is empty"),
        (lambda op: check(tc.register_codegen(op.name, "rocm")(lambda x: x)), "is not a CUDA intrinsic"),
        (lambda op: op.reference(3), "is a function"),
        (lambda op: op.scenario(3), "is a function"),
        (lambda op: tc.check_intrinsic(), "at least one"),
        (lambda op: tc.check_intrinsic("cuda.absent"), "is not a CUDA intrinsic"),
        (lambda op: (op.reference(np.add), check(op, "sm_75")), "needs sm_80"),
    ],
)
def test_misuse(attempt, message):
    @intrinsic(arch="sm_80")
    def plus(x: tc.i32, n: int) -> tc.i32:
        if n < 0:
            raise tc.OperandError("n is negative")
        return tc.asm("add.s32 $out, $x, $n;")

    with pytest.raises(tc.Error, match=message):
        _ = attempt(plus), check(plus)


def test_a_template_that_is_wrong_for_one_choice_is_not_skipped():
    @tc.register_codegen("ptx.check_typo")
    def typo(x: tc.f32, negate: bool = False) -> tc.f32:
        return tc.asm("neg.f32 $out, $y;" if negate else "mov.f32 $out, $x;")

    typo.reference(lambda x, negate: -x if negate else x)
    with pytest.raises(tc.RegistrationError, match=r"tirx.ptx.check_typo: the template names \$y"):
        tc.check_intrinsic(typo, archs="sm_80")
