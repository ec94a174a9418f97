"""What every command shares. Exit 0 is success, 1 a failed check and 2 bad input."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from tirx_cuda.errors import ArchError, CheckError, DeviceError, Error

app = typer.Typer(
    help="Add a GPU instruction to TVM with one decorator, and check the kernel with no GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Arch = Annotated[str | None, typer.Option(help="Such as sm_80. Default: the GPU present, else sm_90a.")]
Gpu = Annotated[str | None, typer.Option(help="Estimate the time on an A100, H100, H200 or B200.")]


def arch_for(gpu: str | None, arch: str | None) -> str | None:
    """What to build for."""
    if gpu is None:
        return arch
    from tirx_cuda.timing.gpus import get_gpu

    if arch not in (None, (chosen := get_gpu(gpu)).arch.name):
        raise ArchError(f"{chosen.name} is {chosen.arch}, not {arch}; leave out --arch")
    return chosen.arch.name


def main() -> None:
    app(prog_name="tirx-cuda")


@contextlib.contextmanager
def exit_codes(details: bool = False) -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a kernel's printf must not spoil the JSON
            yield
    except Error as error:
        from tirx_cuda.emulator import KernelFault

        print(f"error: {error}", file=sys.stderr)
        if details and error.details:
            print(f"\nIn full:\n{error.details}", file=sys.stderr)
        raise typer.Exit(1 if isinstance(error, KernelFault | CheckError | DeviceError) else 2) from None


def finish(data: Any, as_json: bool, show: Callable[[Any], None], passed: bool = True) -> None:
    if as_json:
        print(json.dumps(data, indent=2))
    else:
        show(data)
    raise typer.Exit(0 if passed else 1)
