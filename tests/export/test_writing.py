"""Writing and reading artifacts. `on_standin.py` launches them."""

import json
import math
import os
import pickle
import random
import shutil
import zipfile

import pytest
import torch
from typer.testing import CliRunner

import tirx_cuda as tc
from tests.runtime.programs import axpy
from tirx_cuda.cli.application import app
from tirx_cuda.loader import manifest
from tirx_cuda.loader.routine import Check, Launch, Routine, View
from tirx_cuda.runtime.export.writing import write_function

pytestmark = pytest.mark.skipif(not shutil.which("ld"), reason="exporting needs a linker")

X = torch.ones(8)


@pytest.fixture(scope="module")
def kernel():
    return tc.build(axpy, "sm_80")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.tirx"


@pytest.fixture(scope="module")
def good(kernel, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "good.tirx"
    tc.export(lambda y: kernel(X, y, math.inf), path, X, archs="sm_80")
    return path


def rewritten(source, path, edit):
    with zipfile.ZipFile(source) as archive, zipfile.ZipFile(path, "w") as copy:
        for name in archive.namelist():
            data = archive.read(name)
            copy.writestr(name, edit(data.decode()) if name == "manifest.json" else data)
    return path


def test_each_architecture_gets_its_own_cubin_and_exports_are_repeatable(kernel, path):
    kernel.export(path, ["sm_90a", "sm_80", "sm_90a"])
    artifact, first = tc.load(str(path)), path.read_bytes()
    assert (artifact.name, artifact.archs) == ("axpy", ("sm_90a", "sm_80"))
    assert pickle.loads(pickle.dumps(artifact)).archs == artifact.archs
    for arch, library in manifest.read(path).variants.items():
        assert tc.build(axpy, arch).cubin in library.contents
    kernel.export(path, ("sm_90a", "sm_80"))
    assert path.read_bytes() == first
    kernel.export(path)
    assert tc.load(path).archs == ("sm_80",)


def test_a_failed_export_keeps_the_old_file(kernel, path, monkeypatch):
    kernel.export(path)
    old = path.read_bytes()
    for archs in ([], "sm_81", [80], 80):
        with pytest.raises(tc.ArchError):
            kernel.export(path, archs)
    with pytest.raises(tc.ArchError, match="unpickled"):
        pickle.loads(pickle.dumps(kernel)).export(path, "sm_90")
    os.mkfifo(path.with_name("pipe"))
    for place in (path.parent, path.parent / "missing" / "a", path.with_name("pipe"), None):
        with pytest.raises(tc.FileError):
            kernel.export(place)
    monkeypatch.setenv("LD", "false")
    with pytest.raises(tc.BuildError, match="false cannot link axpy"):
        kernel.export(path)
    monkeypatch.setattr(os, "environ", {"PATH": ""})
    with pytest.raises(tc.BuildError, match="needs a linker"):
        kernel.export(path)
    assert (path.read_bytes(), sorted(os.listdir(path.parent))) == (old, ["out.tirx", "pipe"])


def test_damage_is_refused_unless_it_changes_nothing(good, path):
    data, generator, contents = good.read_bytes(), random.Random(0), manifest.read(good)
    for bad in (b"", b"text", data[: len(data) // 2], data[:-1]):
        path.write_bytes(bad)
        with pytest.raises(tc.FileError, match="damaged"):
            tc.load(path)
    refused = 0
    for at in [*generator.sample(range(len(data)), 300), *range(len(data) - 300, len(data))]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << generator.randrange(8)]) + data[at + 1 :])
        try:
            assert manifest.read(path) == contents
        except tc.FileError:
            refused += 1
    assert refused > 400


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        ('"version": 3', '"version": 99', tc.FileError, "version 99, but this loader reads only up to"),
        ('"host": "', '"host": "riscv', tc.ArchError, "exported on riscv"),
        ("tirx-cuda artifact", "something else", tc.FileError, "not an artifact"),
        ('"buffer": 1', '"buffer": 2', tc.FileError, "does not lie in its buffer"),
        ('"offset": 0}}, {"view"', '"offset": 4}}, {"view"', tc.FileError, "does not lie in its buffer"),
        ('"strides": [1]', '"strides": [-1]', tc.FileError, "negative"),
        ('"sm_80"', '"gfx90"', tc.FileError, "gfx90"),
        ('"kernels/', '"lost/', tc.FileError, "lost/"),
    ],
)
def test_a_manifest_that_we_cannot_follow(good, path, old, new, error, message):
    with pytest.raises(error, match=message):
        tc.load(rewritten(good, path, lambda text: text.replace(old, new)))


def test_a_routine_reads_back_as_it_was_written(path):
    x, check = View(0, "float32", (8,), (1,)), Check(View(1, "int32", (), (), 4), True, "bad")
    routine = Routine([x], [8], [Launch(manifest.Library("k", b"abc"), [x, 0.5])], None, [check])
    contents = manifest.Contents("f", {"sm_80": routine})
    with path.open("wb") as file:
        manifest.write(file, contents)
    assert manifest.read(path) == contents


@pytest.mark.parametrize(
    "flag",
    [
        View(0, "int32", (), ()),
        View(1, "int32", (), ()),
        View(2, "int8", (), ()),
        View(2, "int32", (), (), 4),
    ],
)
def test_a_flag_is_one_int32_of_the_call_s_own(flag):
    routine = Routine([View(0, "int32", (8,), (1,))], [bytes(4), 4], [], None, [Check(flag, True, "bad")])
    with pytest.raises(ValueError, match=r"a flag must be|does not lie"):
        routine.validate()


def test_loading_and_calling_with_no_gpu(good, path):
    for missing in (path, path.parent, 3):
        with pytest.raises(tc.FileError):
            tc.load(missing)
    with pytest.raises(tc.LaunchError, match="needs CUDA tensors"):
        tc.load(good)(X)
    with zipfile.ZipFile(good) as archive:
        json.loads(archive.read("manifest.json"), parse_constant=pytest.fail)


def test_tracing_tells_inputs_constants_and_workspaces_apart(kernel, path):
    table = torch.arange(12.0)

    def function(x, alpha):
        scratch = x.new_empty(16)
        kernel(table[4:], x[1], alpha)
        kernel(x.reshape(-1), scratch, 2)
        return {"tail": scratch[8:].view(2, 4).T, "rest": [x, None]}

    tc.export(function, path, torch.empty(2, 8, device="meta"), 0.5, archs="sm_90")
    routine = manifest.read(path).variants["sm_90"]
    whole = View(0, "float32", (2, 8), (8, 1))
    assert (routine.inputs, routine.buffers) == ([whole, 0.5], [table[4:].numpy().tobytes(), 64])
    assert [launch.args for launch in routine.launches] == [
        [View(2, "float32", (8,), (1,)), View(0, "float32", (8,), (1,), 32), 0.5],
        [View(0, "float32", (16,), (1,)), View(3, "float32", (16,), (1,)), 2],
    ]
    assert routine.outputs == {"tail": View(3, "float32", (4, 2), (1, 4), 32), "rest": [whole, None]}
    assert tc.build(axpy, "sm_90").cubin in routine.launches[0].kernel.contents


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda k, x: k(x + 1, x, 1), tc.TraceError, "compute add"),
        (lambda k, x: k(torch.zeros(8), x, 1), tc.TraceError, "compute zeros"),
        (lambda k, x: k(torch.tensor([1.0] * 8), x, 1), tc.TraceError, "compute lift_fresh"),
        (lambda k, x: k(x.view(2, 4).T.reshape(-1), x, 1), tc.TraceError, "compute clone"),
        (lambda k, x: k(x.half(), x, 1), tc.TraceError, "compute _to_copy"),
        (lambda k, x: k(x, x, x[0].item()), tc.TraceError, "reads a tensor's values"),
        (lambda k, x: k(x, x, x.tolist()[0]), tc.TraceError, "reads a tensor's values"),
        (lambda k, x: x, tc.TraceError, "launches no kernel"),
        (lambda k, x: k(x[1:], x, 1), tc.LaunchError, r"axpy: .*shape\[0\]"),
        (lambda k, x: k(x, x, "1"), tc.LaunchError, "not str"),
        (lambda k, x: (k(x, x, 1), object()), tc.LaunchError, "not object"),
        (lambda k, x: tc.kernels.softmax(x, arch="sm_90"), tc.ArchError, "must be given arch="),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_what_an_artifact_cannot_hold_is_refused(kernel, path, body, error, message, inference):
    with torch.inference_mode(inference), pytest.raises(error, match=message):
        tc.export(lambda x: body(kernel, x), path, X, archs="sm_80")
    assert not path.exists()
    y = X.clone()
    kernel(X, y, 1.0)  # launches are no longer intercepted
    assert y.tolist() == [2.0] * 8


@pytest.mark.parametrize("is_traced", [False, True])
def test_work_on_the_cpu_is_never_left_out_in_silence(kernel, path, is_traced):
    doubled = tc.compile(lambda x: x * 2)
    if is_traced:
        doubled(X)
    for inner in (doubled, lambda x: (tc.Tensor(x, device="cpu") * 2).torch()):
        with pytest.raises(tc.TraceError, match="cannot export work on the device 'cpu'"):
            tc.export(lambda x, inner=inner: kernel(inner(x), x, 1), path, X, archs="sm_80")
    tc.export(doubled, path, X, archs="sm_80")  # alone, it is planned again for a GPU
    assert len(manifest.read(path).variants["sm_80"].launches) == 1


def test_a_list_of_launches_is_checked(kernel, path):
    x = View(0, "float32", (8,), (1,))
    launch = Launch(kernel, [x, View(1, "float32", (8,), (1,)), 1.0])
    with pytest.raises(tc.LaunchError, match="does not lie in its buffer"):
        write_function(path, "f", {"sm_80": Routine([x], [31], [launch], None)})


def test_the_command(tmp_path, monkeypatch):
    def run(*args, code=0):
        result = CliRunner().invoke(app, ["export", *args], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.stderr if code else result.stdout

    monkeypatch.chdir(tmp_path)
    source = """
import torch, tirx_cuda as tc
from tests.runtime.programs import axpy
softmax = tc.kernels.softmax
def example(): return torch.empty(2, 64)
"""
    (tmp_path / "mine.py").write_text(source)
    (record,) = json.loads(run("mine.py", "--arch", "sm_80", "--arch", "sm_90", "--json"))
    size = os.path.getsize("axpy.tirx")
    assert record == {"path": "axpy.tirx", "name": "axpy", "archs": ["sm_80", "sm_90"], "bytes": size}
    table = run("mine.py:softmax", "--inputs", "example", "--arch", "sm_80", "-o", "s", "--runtime", "dist")
    assert "dist/tirx_cuda_runtime-" in table
    assert tc.load("s").name == "softmax"
    for args, message in {
        (): "name a file",
        ("--runtime", "dist", "-o", "a"): "name a file",
        ("absent.py",): "no such file",
        ("mine.py:other",): "no kernel called other",
        ("mine.py:softmax",): "--inputs",
        ("mine.py:softmax", "--inputs", "other"): "no function called other",
        ("mine.py:softmax", "--inputs", "example", "--fast-math"): "applies only",
        ("mine.py", "--arch", "hopper"): "unknown architecture",
        ("mine.py", "-o", "mine.py"): "is not an artifact",
        ("--runtime", "mine.py"): "cannot write",
    }.items():
        assert message in run(*args, code=2)
