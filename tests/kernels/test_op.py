"""One declaration gives an op its function, its torch op, its export and its benchmark."""

import inspect

import pytest
import torch
from torch import Tensor
from tvm.tirx.script import builder as T

import tirx_cuda as tc
from tirx_cuda import tile
from tirx_cuda.kernels.launches import Launches, strided
from tirx_cuda.kernels.op import BENCHMARKS, OPS, Benchmark, library_op
from tirx_cuda.tile.language import integers, template
from tirx_cuda.tile.tensors import GlobalTensor
from tirx_cuda.tools import bench


@template
def centre_rows(width):
    (rows,), scale = integers("rows"), T.arg("scale", T.float32())
    x, out = (GlobalTensor.parameter(name, "float32", (rows, width), vector=1) for name in ("x", "out"))
    T.device_entry()
    corner = T.cta_id([rows]), 0
    tile.Block(warps=1)
    row = tile.load(x, corner, (1, width))
    tile.store(out, corner, (row - row.sum() / width) * scale)


@pytest.fixture(scope="module")
def centre():
    @library_op(
        Benchmark(lambda x: x - x.mean(-1, True), lambda draw, *shape: [draw(*shape)], error_floor=1.0)
    )
    def centre(
        x: Tensor, scale: float = 1.0, *, arch: str | None = None, out: Tensor | None = None
    ) -> Launches:
        """Each row less its mean."""
        call = Launches({"x": x}, out, arch)
        x, result = x if x.is_contiguous() else call.copied(x), call.output(x.shape, x.dtype)
        call.launch(centre_rows, x.shape[1], len(x), scale, *strided(x), *strided(result))
        return call

    yield centre
    del OPS["centre"], BENCHMARKS["centre"]


def test_everything_derives_from_it(centre, tmp_path):
    x = torch.randn(64, 3, generator=torch.manual_seed(0)).T
    expected = 2 * (x - x.mean(-1, True))
    assert str(inspect.signature(centre)).endswith("-> torch.Tensor")
    assert centre.__doc__ == "Each row less its mean."
    for function in (
        centre,
        torch.ops.tirx_cuda.centre,
        torch.compile(lambda x, scale: centre(x, scale), backend="aot_eager", fullgraph=True),
        tc.compile(lambda x, scale: centre(x + 1, scale), device="emulator"),
    ):
        torch.testing.assert_close(function(x, 2.0), expected)
    tc.export(centre, tmp_path / "centre.tirx", x.contiguous())
    assert bench.run("centre", "f32", "3x64", None)["passed"]
