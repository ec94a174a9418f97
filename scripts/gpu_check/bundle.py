"""Packs the checks into a zip file that Python runs."""

import inspect
import json
import lzma
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from scripts.gpu_check import intrinsics, kernels, launches
from tirx_cuda.arch import get_arch
from tirx_cuda.dtypes import name_of
from tirx_cuda.files import Kind, check_output, writing
from tirx_cuda.kernels.op import BENCHMARKS
from tirx_cuda.runtime import timing
from tirx_cuda.runtime.export import wheel
from tirx_cuda.tvm_compat.ffi import deferring_ctrl_c

MOST_BYTES = 50 << 20
_CHUNK = 6144  # a byte for each thread of an intrinsic's check, so that equal operands are equal chunks
_FAR_REPEATS = {
    "id": lzma.FILTER_LZMA2,
    "preset": 1,
    "dict_size": 64 << 20,
}  # a load gives its operands again
_BUNDLE = Kind("a bundle", rb"PK\x03\x04.{26}__main__\.py.*(artifacts/0\.tirx|tirx_cuda_runtime/)")
_REMOTE = Path(__file__).with_name("remote")

Check = dict[str, Any]


class Store:
    """Where a recording puts its artifacts and its tensors."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.chunks = folder, dict[bytes, int]()
        (folder / "artifacts").mkdir()

    def artifact(self, write: Callable[[Path], None]) -> str:
        name = f"artifacts/{len(list((self.folder / 'artifacts').iterdir()))}.tirx"
        write(self.folder / name)
        return name

    def tensor(self, value: Any) -> Any:
        """A number is kept as it is."""
        if isinstance(value, int | float):
            return value
        if torch.is_tensor(value):
            data = value.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            dtype, strides = name_of(value.dtype), value.stride()
        else:
            data, dtype, strides = value.tobytes(), value.dtype.name, None
        pieces = (data[at : at + _CHUNK].ljust(_CHUNK, b"\0") for at in range(0, len(data), _CHUNK))
        chunks = [self.chunks.setdefault(piece, len(self.chunks)) for piece in pieces]
        return {"dtype": dtype, "shape": list(value.shape), "strides": strides, "chunks": chunks}


def build(path: Path, arch_name: str, python: str, only: str) -> int:
    arch = get_arch(arch_name)
    check_output(path, _BUNDLE)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _add_packages(folder / "site", python)
        store, checks = Store(folder), []
        # What can be wrong comes before what can be slow, in case the time runs out.
        for source in (launches.checks, intrinsics.checks, kernels.checks, kernels.timings):
            for title, record in source(arch):
                if re.search(only, title):
                    print(f"recording {title}", file=sys.stderr)
                    checks += [{"name": title} | check for check in record(store)]
        if not checks:
            sys.exit(f"no check's name matches {only!r}")
        checks.sort(key=lambda check: check["kind"] == "compiled")
        about = {"arch": arch.name, "python": python, "commit": _commit(), "chunk_bytes": _CHUNK}
        about["nvrtc"] = metadata.version("nvidia-cuda-nvrtc")
        (folder / "plan.json").write_text(json.dumps({"version": 1, "bundle": about, "checks": checks}))
        (folder / "chunks.xz").write_bytes(lzma.compress(b"".join(store.chunks), filters=[_FAR_REPEATS]))
        shutil.copytree(_REMOTE, folder, dirs_exist_ok=True)
        with (folder / "references.py").open("a") as file:
            for op, case in BENCHMARKS.items():
                for table, function in ("FUNCTIONS", case.reference), ("INPUTS", case.inputs):
                    file.write(
                        f"\n\n{inspect.getsource(function)}\n\n{table}[{op!r}] = {function.__name__}\n"
                    )
        source = Path(timing.__file__).read_text().replace("from tirx_cuda.", f"from {wheel.NAME}.")
        (folder / "timing.py").write_text(source)
        with (
            writing(path, _BUNDLE) as file,
            deferring_ctrl_c(),
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            for member in _files(folder):
                archive.write(member, member.relative_to(folder))
    size = path.stat().st_size
    print(f"{path}: {len(checks)} checks for {arch}, {size / 2**20:.1f} MiB")
    if size > MOST_BYTES:
        print(f"that is over {MOST_BYTES >> 20} MiB; split it with --only", file=sys.stderr)
    return int(size > MOST_BYTES)


def _files(folder: Path) -> Iterator[Path]:
    return (path for path in sorted(folder.rglob("*")) if path.is_file() and path.suffix != ".pyc")


def _add_packages(site: Path, python: str) -> None:
    """Ours and tvm-ffi. What they need besides, torch needs too."""
    ffi = metadata.distribution("apache-tvm-ffi")
    with tempfile.TemporaryDirectory() as name:
        wheel.write_wheel(Path(name))
        if python == "{}.{}".format(*sys.version_info):
            for top in {file.parts[0] for file in ffi.files or ()} - {".."}:
                shutil.copytree(str(ffi.locate_file(top)), site / top)
        else:
            target = "--python-version", python, "--platform", f"manylinux_2_28_{platform.machine()}"
            options = "--quiet", "--no-deps", "--only-binary=:all:", "--dest", name, *target
            pip = sys.executable, "-m", "pip", "download"
            subprocess.run([*pip, *options, f"{ffi.name}=={ffi.version}"], check=True)
        for package in Path(name).iterdir():
            shutil.unpack_archive(package, site, "zip")


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    found = (
        shutil.which("git") and subprocess.run(command, cwd=_REMOTE, capture_output=True, text=True).stdout
    )
    return (found or "unknown").strip()
