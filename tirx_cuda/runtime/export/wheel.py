"""`tirx_cuda_runtime`: the loader and TVM's two runtime libraries, as a wheel of their own."""

import platform
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from wheel.wheelfile import WheelFile

from tirx_cuda.files import Kind, reporting, writing
from tirx_cuda.loader import driver
from tirx_cuda.tvm_compat.ffi import deferring_ctrl_c

NAME = "tirx_cuda_runtime"

_WHEEL = Kind("the runtime's wheel", rb"PK\x03\x04.{26}" + NAME.encode())
_PACKAGE = Path(driver.__file__).parent.parent
_REQUIRED = ("apache-tvm-ffi", "nvidia-cuda-runtime")
_FRONT_DOOR = b'''"""Loads and launches what tirx-cuda exported, without its compiler."""

from .errors import ArchError, DeviceError, Error, FileError, GraphError, IndexingError, LaunchError
from .loader.artifact import Artifact, load

__all__ = [
    "ArchError", "Artifact", "DeviceError", "Error", "FileError", "GraphError", "IndexingError",
    "LaunchError", "load",
]
'''


def write_wheel(folder: Path) -> Path:
    ours = metadata.metadata("tirx-cuda")
    stem, tag = f"{NAME}-{ours['Version']}", f"py3-none-linux_{platform.machine()}"
    info = f"{stem}.dist-info"
    fields = {"Metadata-Version": "2.1", "Name": NAME, "Summary": "Launches what tirx-cuda exported."}
    fields |= {"License": "Apache-2.0"} | {key: ours[key] for key in ("Version", "Requires-Python")}
    needs = [need for need in ours.get_all("Requires-Dist", []) if Requirement(need).name in _REQUIRED]
    lines = [*fields.items(), *(("Requires-Dist", need) for need in needs)]
    wheel = {"Wheel-Version": "1.0", "Generator": "tirx-cuda", "Root-Is-Purelib": "false", "Tag": tag}
    files = _package() | {f"{info}/METADATA": _headers(lines), f"{info}/WHEEL": _headers([*wheel.items()])}

    path = folder / f"{stem}-{tag}.whl"
    with reporting(path):
        folder.mkdir(parents=True, exist_ok=True)
    with writing(path, _WHEEL) as file, tempfile.TemporaryDirectory() as scratch:
        packed = Path(scratch, path.name)  # WheelFile reads the wheel's name and version from its path
        with deferring_ctrl_c(), WheelFile(packed, "w") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        file.write(packed.read_bytes())
    return path


def _package() -> dict[str, bytes]:
    """The package's files. It has its own name, so that it can be installed beside tirx-cuda."""
    files = {"__init__.py": _FRONT_DOOR, "py.typed": b""}
    for path in (_PACKAGE / "errors.py", _PACKAGE / "arch.py", *sorted(_PACKAGE.glob("loader/*.py"))):
        files[path.relative_to(_PACKAGE).as_posix()] = path.read_bytes()
    libraries = driver.library_folder()
    notices = [
        libraries.parent / "LICENSE",
        libraries.parent / "NOTICE",
        *libraries.parent.glob("licenses/*.*"),
    ]
    for path in (*(libraries / name for name in driver.LIBRARIES), *sorted(notices)):
        files[f"loader/lib/{path.name}"] = path.read_bytes()
    return {f"{NAME}/{name}": data for name, data in files.items()}


def _headers(fields: list[tuple[str, str]]) -> bytes:
    return "".join(f"{key}: {value}\n" for key, value in fields).encode()
