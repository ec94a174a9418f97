"""Makes `.venv` with pinned versions, using only the standard library."""

import hashlib
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
_PINS = ROOT / "scripts" / "constraints.txt"


def ensure(dev: bool) -> None:
    """Install the project, with the test tools if `dev`, unless that is already done."""
    if sys.version_info < (3, 11):  # noqa: UP036 - this script runs on whatever python3 is
        sys.exit("tirx-cuda needs Python 3.11 or later")
    inputs = b"".join([bytes(ROOT), _PINS.read_bytes(), (ROOT / "pyproject.toml").read_bytes()])
    stamp, wanted = VENV / "installed.txt", hashlib.sha256(inputs).hexdigest()
    if stamp.exists() and stamp.read_text() in (f"{wanted} True", f"{wanted} {dev}"):
        return
    print(f"installing into {VENV}, which takes a few minutes the first time", file=sys.stderr)
    if not (VENV / "bin" / "pip").exists():
        venv.create(VENV, with_pip=True, symlinks=True)
    # The emulator's tests compile CUTLASS's headers, and need none of its Python dependencies.
    installs = (
        [["--editable", f"{ROOT}[dev]"], ["--no-deps", "nvidia-cutlass"]] if dev else [["--editable", ROOT]]
    )
    for arguments in installs:
        pip = [PYTHON, "-m", "pip", "install", "--quiet", "--constraint", _PINS, *arguments]
        if subprocess.run(pip, stdout=sys.stderr).returncode:
            sys.exit("pip could not install the project; its messages are above")
    stamp.write_text(f"{wanted} {dev}")
