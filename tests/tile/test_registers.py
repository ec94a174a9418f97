"""Arithmetic, reductions, intrinsics, loads and stores of tiles, against torch."""

import math

import pytest
import torch
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import global_accesses, is_128_bits, run_python
from tirx_cuda import tile
from tirx_cuda.dtypes import name_of

FRAGMENTS, ROWS = (64, 32), (2, 512)  # one shape for each layout of four warps
both = pytest.mark.parametrize("shape", [FRAGMENTS, ROWS], ids=["fragments", "rows"])


def run(function, x, like, shape=None, other=0, **block):
    """`function` of the one tile that covers `x`, stored to a tensor like `like`."""
    found = torch.zeros_like(like)

    @T.prim_func
    def kernel(
        X: T.Buffer(tuple(x.shape), name_of(x.dtype)), Y: T.Buffer(tuple(like.shape), name_of(like.dtype))
    ):
        T.device_entry()
        T.cta_id([1])
        tile.Block(**block)
        tile.store(Y, (0, 0), function(tile.load(X, (0, 0), shape or tuple(x.shape), other=other)))

    tc.build(kernel)(x, found)
    return found


def randn(shape, dtype=torch.float32):
    return (3 * torch.randn(shape, generator=torch.manual_seed(0))).to(dtype)


@both
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int32, torch.int8, torch.float64], ids=name_of
)
def test_operators_are_those_of_the_type(shape, dtype):
    def function(x):
        return (abs(x) * 3 - x + 100) * -x

    x = randn(shape, dtype)
    torch.testing.assert_close(run(function, x, x), function(x))


@both
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("across", [1, 2])
def test_reductions_broadcast_back(shape, axis, across):
    x = randn(shape)
    x[1, 5] = math.nan
    expected = x - x.amax(axis, True) + x.sum(axis, True) * x.amin(1 - axis, True).nan_to_num(0)

    def function(x):
        least = x.min(1 - axis)
        return x - x.max(axis) + x.sum(axis, partial=True).sum(axis) * tile.where(least == least, least, 0)

    torch.testing.assert_close(
        run(function, x, x, across=across), expected, equal_nan=True, atol=1e-3, rtol=1e-5
    )


@both
def test_edges_that_are_not_whole_vectors(shape):
    x = randn((shape[0] - 1, shape[1] - 3), torch.float16) - 20
    assert torch.equal(run(lambda x: x.max(), x, x[:, :1].clone(), shape, -math.inf), x.amax(1, True))
    assert torch.equal(run(lambda x: x + 1, x, x, shape), x + 1)
    torch.testing.assert_close(run(lambda x: x.sum(), x, x[:, :1].float(), shape), x.float().sum(1, True))


@both
def test_masks_and_indices(shape):
    x, (rows, columns) = randn(shape), torch.meshgrid(*map(torch.arange, shape), indexing="ij")
    found = run(lambda x: x.masked(x.row_indices(3), -1) + x.column_indices(10).to("float32"), x, x)
    assert torch.equal(found, x.where(columns < rows + 3, -1) + (columns + 10))


@tc.register_codegen("ptx.tile_tests.order")
def order(a: tc.f32, b: tc.f32) -> tuple[tc.f32, tc.f32]:
    return tc.asm("min.f32 $out0, $a, $b; max.f32 $out1, $a, $b;")


@tc.register_codegen("cuda.tile_tests.differences", pure=True)
def differences(x: tc.f32[8], scale: int) -> tc.f32[4]:
    return tc.cpp(f"for (int i = 0; i < 4; ++i) out[i] = x[i] - {scale} * x[7 - i];")


@both
def test_intrinsics_with_several_results_and_with_arrays(shape):
    x = randn(shape)
    assert torch.equal(
        run(lambda x: order(x, 1.0)[1] - order(b=x, a=x.max(0) / 2)[0], x, x),
        x.clamp(1) - x.minimum(x.amax(0) / 2),
    )
    groups = x.unflatten(1, (-1, 8))
    expected = (groups[..., :4] - 2 * groups.flip(-1)[..., :4]).flatten(1)
    assert torch.equal(run(lambda x: tile.join(differences(x.split(8), 2)), x, expected), expected)


def test_an_rmsnorm_of_any_number_of_rows_mixes_with_plain_statements():
    @T.inline
    def halve(x):
        x = x * 0.5

    @T.prim_func
    def rmsnorm(given: T.handle, W: T.Buffer((1000,), "float32"), result: T.handle):
        rows = T.int32()
        X, Y = (
            T.match_buffer(given, (rows, 1000), "bfloat16"),
            T.match_buffer(result, (rows, 1000), "bfloat16"),
        )
        T.device_entry()
        row = T.cta_id([rows])
        tile.Block(warps=4)
        x = tile.load(X, (row, 0), (1, 1024)).to("float32")
        y = x * T.rsqrt((x * x).sum() / 1000 + 1e-6) * tile.load(W, 0, like=x)
        for j in T.unroll(y.own_shape[1]):
            if y.column(j) == row:
                y.own[0, j] = 8
        halve(y)
        tile.store(Y, (row, 0), y)

    x, w = randn((3, 1000), torch.bfloat16), randn(1000)
    with tc.emulator.record() as profiles:
        tc.build(rmsnorm)(x, w, y := torch.empty_like(x))
    expected = torch.nn.functional.rms_norm(x.float(), (1000,), w, 1e-6).fill_diagonal_(8) / 2
    torch.testing.assert_close(y, expected.bfloat16())
    assert all(map(is_128_bits, global_accesses(profiles[0])))


def test_an_epilogue_sees_each_panel_with_its_corner():
    @T.prim_func
    def kernel(
        X: T.Buffer((100, 120), "float32"),
        Bias: T.Buffer((120,), "float32"),
        Y: T.Buffer((100, 120), "float16"),
    ):
        y = tile.staged(Y)
        T.device_entry()
        row = T.cta_id([2]) * 64
        tile.Block()
        x = tile.load(X, (row, 0), (64, 128))
        tile.store(y, (row, 0), x, epilogue=lambda part, at: part + tile.load(Bias, at[1], like=part))

    x, bias = randn((100, 120)), randn(120)
    for arch in ("sm_80", "sm_90a"):
        tc.build(kernel, arch)(x, bias, y := torch.zeros(100, 120).half())
        assert torch.equal(y, (x + bias).half())


@pytest.mark.slow
def test_importing_it_loads_no_graph_and_no_plan(tmp_path):
    code = (
        "import sys, tirx_cuda.tile; print(*(name for name in sys.modules if name.startswith('tirx_cuda.')))"
    )
    assert not {name.split(".")[1] for name in run_python(tmp_path, code).split()} & {"graph", "plan"}


@both
def test_a_vector_serves_as_a_row_or_a_column_and_a_tile_transposes(shape):
    rows, columns = shape

    @T.prim_func
    def kernel(
        X: T.Buffer(shape, "float16"),
        R: T.Buffer((rows + 1,), "float32"),
        C: T.Buffer((columns,), "float32"),
        Y: T.Buffer((columns, rows), "float16"),
    ):
        T.device_entry()
        T.cta_id([1])
        tile.Block()
        x = tile.load(X, (0, 0), shape)
        y = x * tile.load(R, 1, (rows, 1), like=x) + tile.load(C, 0, like=x)
        tile.store(Y, (0, 0), y.to("float16").T)
        tile.store(R, 1, y.max())

    x, r, c = randn(shape, torch.float16), randn((rows + 1,)), randn((columns,))
    expected, found = x * r[1:, None] + c, torch.zeros(columns, rows).half()
    tc.build(kernel)(x, maxima := r.clone(), c, found)
    torch.testing.assert_close(found, expected.half().T)
    torch.testing.assert_close(maxima, torch.cat([r[:1], expected.amax(1)]))
