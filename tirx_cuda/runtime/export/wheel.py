"""`tirx_cuda_runtime`: the loader and TVM's two runtime libraries, as a wheel of their own."""

import base64
import hashlib
import os
import platform
import re
import zipfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tirx_cuda.files import Kind, reporting, writing
from tirx_cuda.loader import driver

NAME = "tirx_cuda_runtime"

_WHEEL = Kind("the runtime's wheel", rb"PK\x03\x04.{26}" + NAME.encode())
_PACKAGE = Path(driver.__file__).parent.parent
_REQUIRED = ("apache-tvm-ffi", "nvidia-cuda-runtime")
_FRONT_DOOR = f'''"""Loads and launches what tirx-cuda exported, without its compiler."""

from {NAME}.errors import ArchError, DeviceError, Error, FileError, GraphError, IndexingError, LaunchError
from {NAME}.loader.artifact import Artifact, load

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
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()

    path = folder / f"{stem}-{tag}.whl"
    with reporting(path):
        os.makedirs(folder, exist_ok=True)
    with writing(path, _WHEEL) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in files.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o100644 << 16  # a regular file that anyone may read
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return path


def _package() -> dict[str, bytes]:
    """It has a name of its own, so that it can be installed beside the whole of tirx-cuda."""
    files = {"__init__.py": _FRONT_DOOR.encode(), "py.typed": b""}
    for path in (_PACKAGE / "errors.py", _PACKAGE / "arch.py", *sorted(_PACKAGE.glob("loader/*.py"))):
        source = re.sub(rb"(?m)^from tirx_cuda\b", f"from {NAME}".encode(), path.read_bytes())
        files[path.relative_to(_PACKAGE).as_posix()] = source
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


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
