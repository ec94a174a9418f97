"""An artifact holds only the bytes of a tensor that it uses."""

import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch

import tirx_cuda as tc
from tests.runtime.programs import axpy
from tirx_cuda.loader import manifest
from tirx_cuda.loader.routine import View, map_views
from tirx_cuda.runtime.export import writing

pytestmark = pytest.mark.skipif(not shutil.which("ld"), reason="exporting needs a linker")

TABLE = torch.arange(1.0, 1 + 20 * 8).view(20, 8)  # no two alike, and no zero
X = torch.linspace(1, 2, 8)
PARTS = {
    "a row": lambda t: t[3],
    "a misaligned run": lambda t: t.view(-1)[5:13],
    "a column": lambda t: t[2:10, 3],
    "a broadcast element": lambda t: t[7, 7].expand(8),
    "a view of a view": lambda t: t.T.reshape(-1)[17:25],
}


def stored(path):
    with zipfile.ZipFile(path) as archive:
        data = b"".join(archive.read(name) for name in archive.namelist() if name.startswith("constants"))
    return sorted(np.frombuffer(data, "float32").tolist())


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """Exports a function of X. Gives the numbers in the file, and the result of its launches, emulated."""
    kernels, link = {}, writing.link

    def remembering(program):
        library = link(program)
        kernels[library] = tc.Kernel(program)
        return library

    def export(function):
        monkeypatch.setattr(writing, "link", remembering)
        tc.export(function, path := tmp_path / "a.tirx", X, archs="sm_90a")
        routine = pickle.loads(pickle.dumps(manifest.read(path))).variants["sm_90a"]
        memory = [X.clone(), *(torch.tensor([*bytes(b)], dtype=torch.uint8) for b in routine.buffers)]

        def tensor(view: View):
            rest = memory[view.buffer].view(torch.uint8)[view.offset : view.end]
            return rest.view(getattr(torch, view.dtype)).as_strided(view.shape, view.strides)

        for launch in routine.launches:
            kernels[launch.kernel](*map_views(tensor, launch.args))
        return stored(path), map_views(tensor, routine.outputs)

    return export


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("name", PARTS)
def test_a_compiled_function_keeps_the_elements_that_it_reads(exported, name, is_inside):
    part = PARTS[name](TABLE)
    numbers, result = exported(tc.compile(lambda x: x * (PARTS[name](TABLE) if is_inside else part)))
    assert numbers == sorted(set(part.tolist()))
    assert result.equal(X * part)


def test_so_does_one_that_another_function_calls_and_a_lazy_tensor(exported):
    inner = tc.compile(lambda x: x * TABLE[2], device="emulator")
    numbers, result = exported(lambda x: (tc.Tensor(TABLE, "emulator")[9] + inner(x)).torch())
    assert numbers == TABLE[[2, 9]].flatten().tolist()
    assert result.equal(X * TABLE[2] + TABLE[9])


def test_the_gap_between_two_views_is_left_out(exported):
    kernel = tc.build(axpy, "sm_90a")

    def function(x):
        kernel(TABLE[1], x, 1.0)
        kernel(TABLE[18], x, 1.0)
        return x, TABLE[5, ::4]

    numbers, (result, returned) = exported(function)
    assert numbers == sorted([*TABLE[1].tolist(), *TABLE[18].tolist(), *TABLE[5, ::4].tolist()])
    assert result.equal(X + TABLE[1] + TABLE[18])
    assert returned.equal(TABLE[5, ::4])


def test_a_table_that_a_tensor_indexes_is_read_whole(exported):
    numbers, result = exported(tc.compile(lambda x: TABLE[4:8][x.long()]))
    assert numbers == TABLE[4:8].flatten().tolist()
    assert result.equal(TABLE[4:8][X.long()])
