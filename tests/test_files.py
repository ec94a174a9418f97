"""Every output replaces only an empty file or one of its own kind, whole, and keeps its permissions."""

import contextlib
import os
import resource
import shutil
import zipfile

import pytest
import torch

import tirx_cuda as tc
from tests.runtime.programs import axpy
from tirx_cuda.runtime.export import wheel
from tirx_cuda.workloads import plot

needs_linker = pytest.mark.skipif(not shutil.which("ld"), reason="exporting needs a linker")
X = torch.ones(8)

WRITERS = {
    "kernel.tirx": lambda path: tc.build(axpy, "sm_80").export(path),
    "function.tirx": lambda path: tc.compile(lambda x: x * X).export(path, X),
    "w.safetensors": lambda path: tc.save_safetensors({"w": tc.Tensor(X)}, path),
    "plan.dot": lambda path: (tc.Tensor(X) * 2).plan().draw(path),
    "plot.png": lambda path: plot.save([], path),
    "plot.svg": lambda path: plot.save([], path),
    "plot.pdf": lambda path: plot.save([], path),
    "wheel": lambda path: wheel.write_wheel(path.parent),
}
FOREIGN = [
    b"K = 2.0\n",
    b"\n",
    b'{"a": 1}',
    b"digraph { a -> b }",
    b"%PDF-1.4 a thesis",
    b"\x89PNG\r\n a photo",
    b"<?xml?><svg/>",
]


@pytest.fixture(params=[pytest.param(n, marks=[needs_linker] * n.endswith(".tirx")) for n in WRITERS])
def output(request, tmp_path):
    """A file that has been written once, and the function that wrote it."""
    write = WRITERS[request.param]
    if request.param.startswith("plot"):
        pytest.importorskip("matplotlib")
    write(tmp_path / request.param)
    [path] = tmp_path.iterdir()
    return path, write


@contextlib.contextmanager
def room_for(size):
    """A limit on a file's size stands for a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.sampled(3)
def test_it_replaces_its_own_kind_and_keeps_the_permissions(output):
    path, write = output
    (plain := path.with_name("plain")).touch()
    assert path.stat().st_mode == plain.stat().st_mode
    for old, mode in ((path.read_bytes(), 0o600), (b"", 0o750)):
        path.write_bytes(old)
        path.chmod(mode)
        os.utime(path, (0, 0))
        write(path)
        assert path.stat().st_mode & 0o777 == mode
        assert path.stat().st_size > 0 < path.stat().st_mtime


def test_it_refuses_any_other_file(output):
    path, write = output
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", '{"name": "a browser extension"}')
    for old in (path.read_bytes(), *FOREIGN[: 2 if path.suffix in (".whl", ".tirx") else None]):
        path.write_bytes(old)
        with pytest.raises(tc.FileError, match="it exists, and is not"):
            write(path)
        assert path.read_bytes() == old


def test_a_full_disk_leaves_the_old_file(output):
    path, write = output
    old = path.read_bytes()
    for room in (64, len(old) // 2):
        with pytest.raises(tc.FileError, match="cannot write"), room_for(room):
            write(path)
        assert (path.read_bytes(), list(path.parent.iterdir())) == (old, [path])


@needs_linker
def test_a_damaged_artifact_can_be_exported_again(tmp_path):
    path, write = tmp_path / "a.tirx", WRITERS["kernel.tirx"]
    write(path)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    write(path)
    assert path.read_bytes() == whole


@pytest.mark.skipif(os.getuid() != 0, reason="only root may give a file away")
def test_a_file_keeps_its_owner(tmp_path):
    (path := tmp_path / "w").touch()
    os.chown(path, 1234, 5678)
    WRITERS["w.safetensors"](path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)
