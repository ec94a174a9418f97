"""python -m scripts.gpu_check build|rehearse BUNDLE; docs/gpu-check.md has the details."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts import standin

_ROOT = Path(__file__).resolve().parent.parent.parent
_REHEARSAL_SECONDS = 3600  # the emulator is in no hurry


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu_check", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    build = commands.add_parser("build", help="write the bundle")
    build.add_argument("bundle", type=Path)
    build.add_argument("--arch", default="sm_90a")
    build.add_argument("--python", default="3.12", help="the version on the GPU machine")
    build.add_argument("--only", default="", metavar="REGEX", help="keep the checks whose names match")
    rehearse = commands.add_parser("rehearse", help="run it on the stand-in driver; other options go to it")
    rehearse.add_argument("bundle", type=Path)
    rehearse.add_argument("--python", default=sys.executable, help="with a CPU torch, NumPy and ml_dtypes")
    options, rest = parser.parse_known_args()

    if options.command == "build":
        from scripts.gpu_check import bundle

        parser.parse_args()
        return bundle.build(options.bundle, options.arch, options.python, options.only)
    with tempfile.TemporaryDirectory() as folder:
        environment = standin.environment(Path(folder)) | {"PYTHONPATH": str(_ROOT)}
        settings = ["--machine", "scripts.gpu_check.rehearsal:StandIn"]
        settings += ["--seconds", str(_REHEARSAL_SECONDS), "--patience", "120"]
        return subprocess.run([options.python, options.bundle, *settings, *rest], env=environment).returncode


sys.exit(main())
