"""What an epilogue can compute, in the emulator, with ragged edges, against torch in float64."""

# ruff: noqa: F821
import ast
import importlib
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tirx_cuda as tc
from tests.frontends.epilogues.support import (
    NARROW_TILES,
    assert_close,
    both,
    check,
    epilogue_of,
    expected_of,
    factors,
    randn,
    slow,
    widened,
)
from tests.kernels.support import held_to_standard
from tirx_cuda.kernels import GemmConfig, gemm

M, N = 70, 75  # an odd width also leaves every other row misaligned

CUTLASS = [
    ("(accum + C) * alpha - row / 2.5", None),
    ("maximum(accum, C) + minimum(column, 0.25)", "accum.maximum(C) + column.clamp(max=0.25)"),
    ("multiply_add(accum, column, identity(one))", "accum * column + one"),
    ("exp(accum)", "accum.exp()"),
    ("relu(accum)", "F.relu(accum)"),
    ("tanh(accum)", "accum.tanh()"),
    ("sigmoid(accum)", "accum.sigmoid()"),
    ("silu(accum)", "F.silu(accum)"),
    ("hardswish(3 * accum)", "F.hardswish(3 * accum)"),
    ("gelu(accum)", "F.gelu(accum)"),
]
BEYOND = [
    ("-accum ** 2 + 2 ** accum + abs(C) ** alpha", None),
    ("accum if accum > C else -1", "torch.where(accum > C, accum, -1)"),
    ("-0.5 < accum <= 0.5", "(-0.5 < accum) & (accum <= 0.5)"),
    ("accum == 0 or (mask and not C > 0)", "(accum == 0) | (mask & ~(C > 0))"),
    ("min(accum, C, 0.5) + max(0, accum)", "accum.minimum(C).clamp(max=0.5) + accum.relu()"),
    ("leaky_relu(accum, 0.1)", "F.leaky_relu(accum, 0.1)"),
    ("F.gelu(accum, approximate='tanh') + torch.clamp(C, min=0) * math.sqrt(2)", None),
    ("torch.where(mask, accum.abs().sqrt(), float('-inf'))", None),
    ("(accum * 37).to(C.dtype).float() + int(accum * 3)", "(accum * 37).bfloat16() + (accum * 3).trunc()"),
    ("accum + flat[:, None] + table[tokens]", None),
    ("(accum * 16) // 3 + (accum * 16) % 3", None),
]


def operands():
    return {
        "C": randn(M, N),
        "row": randn(N, dtype=torch.float16),
        "column": randn(M, 1, dtype=torch.float32),
        "one": randn(),
        "alpha": 1.5,
        "mask": torch.rand(M, N) < 0.5,
        "flat": randn(M),
        "table": randn(5, N),
        "tokens": torch.randint(5, (M,)),
    }


@both
@pytest.mark.parametrize("cases", [CUTLASS, pytest.param(BEYOND, marks=slow)], ids=["cutlass", "beyond"])
def test_elementwise_functions_are_one_launch(cases, arch):
    assert len(check(cases, *factors(M, N), operands(), arch)) == 1


def test_it_is_its_own_reference():
    cases, (a, b), given = CUTLASS + BEYOND, factors(M, N), operands()
    f, accum = epilogue_of(cases, given), a.double() @ b.double()
    for (name, _), actual, expected in zip(
        cases, f(accum, **given), expected_of(cases, a, b, given), strict=True
    ):
        assert actual.dtype == (torch.float32 if "float()" in name else expected.dtype), name
        assert_close(actual, expected, name)


def test_a_reference_returns_what_it_is_given():
    f = tc.epilogue("def f(accum, bias):\n    return relu(accum + bias)")
    assert f(np.array([[-3.0, 1]]), np.array([1.0, 1])).tolist() == [[0, 2]]
    assert isinstance(f(np.ones((1, 2)), 1), np.ndarray)
    assert f(torch.ones(1, 2).half(), bias=2).dtype == torch.float32
    lazy = f(tc.Tensor([[-3.0, 1]], "interpreter") @ torch.eye(2), torch.ones(2))
    assert len(lazy.plan().schedule.work_items) == 1
    assert lazy.tolist() == [[0, 2]]


@both
@pytest.mark.parametrize("b_batch", [pytest.param((), marks=slow), (3,)])
def test_batched_broadcasts_and_views(arch, b_batch):
    n = 42
    given = {
        "rows": randn(3, 1, n),
        "columns": randn(3, M, 1),
        "each": randn(3, 1, 1),
        "shared": randn(M, n),
        "whole": randn(3, M, n),
        "transposed": randn(n, M).T,
        "sliced": randn(M, n + 3)[:, 1:-2],
        "expanded": randn(n).expand(M, n),
    }
    cases = [(f"accum + {name}", None) for name in given]
    assert len(check(cases, *factors(M, n, (3,), b_batch), given, arch)) == 1


PERMUTED = [
    ("permute(accum + C, indices=(0, 2, 1))", "(accum + C).mT"),
    ("reshape(accum, new_shape=(2, -1))", "accum.reshape(2, -1)"),
    (
        "permute(reshape(relu(accum), new_shape=(2, accum.shape[1], 5, 8)), indices=(0, 2, 1, 3))",
        "accum.relu().reshape(2, -1, 5, 8).transpose(1, 2)",
    ),
    (
        "permute(permute(accum, indices=(2, 0, 1)) * 2 + permute(C, indices=(2, 0, 1)), indices=(1, 2, 0))",
        "accum * 2 + C",
    ),
    ("accum.mT + C.reshape(2, 40, -1)", None),
]


@both
def test_permuted_outputs_are_stored_in_place(arch):
    (profile,) = check(PERMUTED, *factors(M, 40, (2,)), {"C": randn(2, M, 40)}, arch)
    assert profile.global_bytes_written == len(PERMUTED) * 2 * M * 40 * 4


@both
def test_a_permutation_of_the_bare_product(arch):
    assert len(check([("accum.T", None)], *factors(M, N), {}, arch, out_dtype=torch.float16)) == 1


def test_any_graph_on_the_cpu_stores_a_permutation_with_its_product():
    a, b = (x.float() for x in factors(M, 40))
    lazy = (tc.Tensor(a, "cpu") @ b).T.contiguous()
    assert len(lazy.plan().schedule.work_items) == 1
    assert torch.equal(lazy.torch(), (a @ b).T)


REDUCED = [
    ("sum(accum + C, dim=[2])", "(accum + C).sum(2)"),
    ("sum(accum + C, dim=[0, 1])", "(accum + C).sum((0, 1))"),
    ("max(accum - 9, dim=[1])", "(accum - 9).amax(1)"),
    ("max(accum - 9, dim=[0, 2])", "(accum - 9).amax((0, 2))"),
    ("min(accum + 9, dim=[0, 1, 2])", "(accum + 9).amin()"),
]


@both
@pytest.mark.parametrize("n", [N, pytest.param(64, marks=slow), pytest.param(10, marks=slow)])
def test_reductions_never_store_the_sums(arch, n):
    cases, (a, b) = [*REDUCED, ("accum", None)], factors(M, n, (2,), (2,))
    profiles = check(cases, a, b, {"C": randn(M, n)}, arch)
    by_row, by_column = 2 * M * math.ceil(n / 16), 2 * math.ceil(M / 16) * n
    assert profiles[0].global_bytes_written == 4 * (2 * M * n + 3 * by_row + 2 * by_column)
    assert all(profile.global_bytes_read <= 4 * max(by_row, by_column) for profile in profiles[1:])


@slow
@both
def test_reductions_and_permutations_at_the_widest_tiles(arch):
    config = GemmConfig("mma", 128, 256, 3) if arch == "sm_80" else GemmConfig("wgmma", 128, 256, 4, 2)
    cases = [REDUCED[0], REDUCED[2], ("accum.mT", None)]
    with held_to_standard(seed=2):
        check(cases, *factors(150, 266, (2,), (2,)), {"C": randn(150, 266)}, arch, config=config)


@slow
@both
@pytest.mark.parametrize(
    ("m", "ours", "theirs", "stores_sums"),
    [
        (70, "max(accum.view(-1, 32), dim=[1])", "accum.view(-1, 32).amax(1)", False),
        (80, "sum(accum, dim=[1])", "accum.sum(1)", False),
        (70, "sum(accum, dim=[1])", "accum.sum(1)", True),  # 16 rows may be of two products
        (70, "sum(accum, dim=[0])", "accum.sum(0)", True),
        (70, "sum(accum.mT > 0, dim=[1])", "(accum > 0).sum(2)", False),
        (70, "mean(accum * accum, -1, keepdim=True).rsqrt()", "accum.square().mean(-1, True).rsqrt()", False),
    ],
)  # fmt: skip
def test_other_reductions(arch, m, ours, theirs, stores_sums):
    options = {"config": None} if "view" in ours else {}  # a narrow tile cannot hold such a block in one warp
    profiles = check([(ours, theirs)], *factors(m, 96, (2,)), {}, arch, **options)
    assert (profiles[0].global_bytes_written >= 4 * 2 * m * 96) == stores_sums


@both
def test_nan_passes_through_max_min_and_relu(arch):
    bias = torch.zeros(M, 40).index_put_((torch.tensor(69), torch.tensor(39)), torch.tensor(torch.nan))
    cases = [
        ("relu(accum + bias)", "F.relu(accum + bias)"),
        ("max(accum + bias, dim=[1])", "(accum + bias).amax(1)"),
        ("min(accum + bias, dim=[0])", "(accum + bias).amin(0)"),
    ]
    check(cases, *factors(M, 40), {"bias": bias}, arch)


@both
def test_using_a_reduction_takes_a_second_launch(arch):
    @tc.epilogue
    def softmax_of(accum, bias):
        x = accum + bias
        powers = exp(x - max(x, dim=[1], keepdim=True))
        return powers / reshape(sum(powers, dim=[1]), new_shape=(-1, 1))

    (a, b), bias = factors(M, N), randn(N)
    plan = softmax_of.plan(a, b, bias=bias, arch=arch)
    assert [item.kind for item in plan.schedule.work_items] == ["dot_general", "row_pipeline"]
    with tc.emulator.record() as profiles:
        actual = gemm(a, b, epilogue=softmax_of, bias=bias, arch=arch, config=NARROW_TILES[arch])
    assert (len(profiles), actual.dtype) == (2, torch.bfloat16)
    assert_close(actual, (a.double() @ b.double() + bias).softmax(1))


@both
def test_a_value_used_twice_and_an_output_read_again(arch):
    f = tc.epilogue("""
        def f(accum):
            D = accum * accum
            E = D - accum
            return D, E
    """)
    result = gemm(torch.ones(1, 1).half(), torch.tensor([[3, -2]]).half(), epilogue=f, arch=arch)
    assert (result.D.tolist(), result.E.tolist()) == ([[9, 4]], [[6, 6]])


def shifted(x, by=2, *, scale=1.0):
    """A helper."""
    return (x + by) * scale, by


@tc.register_codegen("cuda.epilogue_lerp", pure=True)
def lerp(a: tc.f32, b: tc.f32, t: tc.f32) -> tc.f32:
    return tc.cpp("return fmaf(t, b - a, a);")


@both
def test_statements_closures_helpers_intrinsics_and_names(arch):
    slope = 0.25

    @tc.epilogue
    def f(accum, threadIdx, b, int32, tensor0=3):
        """The operands' names mean other things to CUDA, to TVM and to `gemm`."""

        def twice(x):
            return x + x

        x = alias = twice(accum)
        x += threadIdx
        x, by = shifted(x, scale=slope)
        x: float = x * by
        mixed = lerp(x, b, int32) + tc.ops.max_nan(alias, 0.0)
        return mixed, alias * tensor0

    (a, w), given = factors(M, N), {"threadIdx": randn(N), "b": randn(M, 1), "int32": 0.75}
    accum, wide = a.double() @ w.double(), widened(given)
    x = (2 * accum + wide["threadIdx"] + 2) * 0.25 * 2
    expected = torch.lerp(x, wide["b"], 0.75) + (2 * accum).relu(), 6 * accum
    with tc.emulator.record() as profiles:
        actual = gemm(
            a, w, epilogue=f, **given, out_dtype=torch.float32, arch=arch, config=NARROW_TILES[arch]
        )
    assert (len(profiles), actual._fields) == (1, ("mixed", "_1"))
    for results in (actual, [x.float() for x in f(accum, **given)]):
        for result, wanted in zip(results, expected, strict=True):
            assert_close(result, wanted)


@both
def test_each_output_has_its_own_dtype(arch):
    @tc.epilogue(examples={"accum": torch.empty(8, 8), "C": torch.empty(8, 8), "E": np.empty((8, 8), "f2")})
    def f(accum, C):
        D = E = G = H = accum + C
        small, wide, mask, total = D.to(torch.float8_e4m3fn), D.float(), D > 0, sum(D, dim=[1])
        return D, E, G, H, small, wide, mask, total

    (a, b), c, given = factors(M, 42), randn(M, 42), torch.empty(M, 42, dtype=torch.float64)
    options = {"out_dtype": {"G": torch.int8}, "out": {"H": given}, "config": NARROW_TILES[arch]}
    result = gemm(a, b, epilogue=f, C=c, arch=arch, **options)
    names = ["bfloat16", "float16", "int8", "float64", "float8_e4m3fn", "float32", "bool", "float32"]
    assert [x.dtype for x in result] == [getattr(torch, name) for name in names]
    assert result.H is given
    d = (a.double() @ b.double() + c).float().double()
    for name, actual, expected in zip(result._fields, result, [*[d] * 6, d > 0, d.sum(1)], strict=True):
        assert_close(actual, expected, name)


@both
@pytest.mark.parametrize(
    "dtype", [torch.float16, *(pytest.param(x, marks=slow) for x in (torch.bfloat16, torch.float64))]
)
def test_the_compute_dtype_rounds_each_op(arch, dtype):
    f = tc.epilogue("def f(accum, C):\n    return (accum + C) * C - 1", compute_dtype=dtype)
    (a, b), c = factors(M, 42), randn(M, 42, dtype=torch.float64) / 3
    actual = gemm(a, b, epilogue=f, C=c, out_dtype=torch.float64, arch=arch, config=NARROW_TILES[arch])
    assert_close(actual, ((a.double() @ b.double()).to(dtype) + c.to(dtype)) * c.to(dtype) - 1)


@both
def test_int32_arithmetic_is_exact(arch):
    f = tc.epilogue("def f(accum, bias, k):\n    return (accum + bias) * k", compute_dtype=torch.int32)
    a, b = (torch.randint(-128, 128, (size, 32), dtype=torch.int8) for size in (M, 42))
    bias = torch.randint(2**28, (42,), dtype=torch.int32)
    actual = gemm(a, b.T, epilogue=f, bias=bias, k=3, arch=arch, config=NARROW_TILES[arch])
    assert actual.dtype == torch.int32
    assert torch.equal(actual.long(), (a.long() @ b.long().T + bias) * 3)


def test_a_lambda_and_another_epilogue_as_a_helper():
    first, second = (
        tc.epilogue(lambda accum: F.relu(accum)),
        tc.epilogue(lambda accum, k=2: -first(accum) * k),
    )
    assert second(torch.tensor([-1.0, 2])).tolist() == [0, -4]


@pytest.mark.parametrize("text", ["pow(2, -1)", "round(2.567, 1)", "(5, 7)[round(0.9)]", "abs(-(2**63))"])
def test_numbers_alone_are_python_s(text):
    f = tc.epilogue(f"def f(accum): return accum * {text}")
    assert f(torch.ones(1, dtype=torch.float64)).item() == eval(text)


def test_an_edited_file_counts_once_it_is_reloaded(tmp_path, monkeypatch):
    def write(factor):
        (tmp_path / "edited.py").write_text(f"def scaled(accum):\n    return accum * {factor}\n")

    write(2)
    monkeypatch.syspath_prepend(tmp_path)
    module, x = importlib.import_module("edited"), torch.ones(1)
    caller = tc.epilogue(lambda accum: module.scaled(accum))
    assert caller(x) == 2
    write(30)
    assert caller(x) == 2
    importlib.reload(module)
    assert caller(x) == tc.epilogue(module.scaled)(x) == 30


@pytest.mark.parametrize("body", ["torch.relu(accum) * 30", "torch.tanh(accum) * 2", "torch.relu(accum) + 2"])
def test_a_file_that_was_edited_before_its_first_use_is_refused(tmp_path, body):
    path, names = tmp_path / "cell.py", {"torch": torch}
    text = "import torch\ndef f(accum):\n    return {} if accum.ndim else accum\n"
    path.write_text(text.format(body))
    _, definition = ast.parse(text.format("torch.relu(accum) * 2")).body
    exec(compile(ast.Module([definition], []), str(path), "exec"), names)  # alone, as a notebook does
    with pytest.raises(tc.TraceError, match="has been edited since f was defined"):
        tc.epilogue(names["f"])
    path.write_text(text.format("torch.relu(accum) * 2  ") + "\n\n\n")
    assert tc.epilogue(names["f"])(torch.ones(1)) == 2


def test_source_text_may_have_constants_and_helpers():
    lines = [
        "\ufeff'A module.'",
        "K = 2 * math.pi",
        "def g(x, y=K): return x * y",
        "def f(accum): return g(accum)",
    ]
    assert tc.epilogue("\r\n".join(lines))(torch.ones(1, dtype=torch.float64)).item() == 2 * math.pi


@slow
def test_functions_imported_from_cutlass_stand_for_ours():
    cutlass = pytest.importorskip("cutlass_cppgen.epilogue")
    f = tc.epilogue(lambda accum: cutlass.max(cutlass.relu(accum), dim=[1]))
    assert f(torch.tensor([[-1.0, -2], [3, 1]])).tolist() == [0, 3]
