"""Running a script or a module as `python` would, inside `emulate`."""

import importlib.util
import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import tirx_cuda
from tirx_cuda import emulator
from tirx_cuda.emulation.session import emulate
from tirx_cuda.errors import Error, FileError
from tirx_cuda.runtime import gpu

ARCH_VARIABLE = "TIRX_CUDA_EMULATE"  # tells the pytest plugin in a child process, such as a worker of xdist

_MACHINERY = (str(Path(tirx_cuda.__file__).parent) + os.sep, "<frozen runpy>", runpy.__file__)


def check(program: str, is_module: bool) -> None:
    """Refuses a script or a module that does not exist, and puts the program's folder on the path."""
    if not is_module and not os.path.exists(program):
        raise FileError(f"{program}: no such file")
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(program))
    if is_module and not (program[:1].isidentifier() and importlib.util.find_spec(program.partition(".")[0])):
        raise FileError(f"there is no module called {program}")


def run(program: str, is_module: bool, args: Sequence[str], arch: str | None, checks: bool) -> None:
    """The program's `SystemExit` passes through, and any other exception becomes one."""
    sys.argv = [program, *args]
    with emulate(arch), emulator.options(checks=checks):
        os.environ[ARCH_VARIABLE] = str(gpu.emulated)
        try:
            if is_module:
                runpy.run_module(program, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(os.path.abspath(program), run_name="__main__")
        except Exception as error:
            _show(error)
            raise SystemExit(1) from None


def _show(error: Exception) -> None:
    """The traceback is the program's own."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith(_MACHINERY):
        entry = entry.tb_next
    if not isinstance(error, Error):
        sys.excepthook(type(error), error.with_traceback(entry), entry)
        return
    report = traceback.TracebackException(type(error), error, entry)
    report.stack[:] = [
        frame
        for frame in report.stack
        if frame.filename.endswith(".py") and not frame.filename.startswith(_MACHINERY)
    ]
    report.__suppress_context__ = True
    print("".join(report.format()), end="", file=sys.stderr)
