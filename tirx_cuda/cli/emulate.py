"""`tirx-cuda emulate`."""

import sys
from typing import Annotated

import typer

from tirx_cuda.arch import get_arch
from tirx_cuda.cli.application import Arch, app, exit_codes


@app.command(context_settings={"allow_interspersed_args": False})
def emulate(
    program: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARG...]", help="Its arguments.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    arch: Arch = None,
    checks: Annotated[bool, typer.Option(help="Run the sanitizers. Bounds are checked either way.")] = True,
) -> None:
    """Run a TVM, Triton or torch program unchanged, with its kernels in the emulator."""
    with exit_codes():
        if arch is not None:
            get_arch(arch)
        from tirx_cuda.emulation import programs

        programs.check(program, is_module)
    print("tirx-cuda: kernels run in the emulator, so no clock's time is a GPU's", file=sys.stderr)
    programs.run(program, is_module, args or [], arch, checks)
