"""Each command's arguments. Exit 0 is success, 1 a failed check and 2 bad input."""

import contextlib
import enum
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from tirx_cuda.cli import tables
from tirx_cuda.errors import CheckError, DeviceError, Error

app = typer.Typer(
    help="Add a GPU instruction to TVM with one decorator, and check the kernel with no GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Arch = Annotated[str | None, typer.Option(help="Such as sm_80. Default: the GPU present, else sm_90a.")]


class Section(enum.StrEnum):
    cuda = "cuda"
    ptx = "ptx"
    sass = "sass"
    resources = "resources"


def main() -> None:
    app(prog_name="tirx-cuda")


@contextlib.contextmanager
def _exit_codes() -> Iterator[None]:
    try:
        with contextlib.redirect_stdout(sys.stderr):  # a kernel's printf must not spoil the JSON
            yield
    except Error as error:
        from tirx_cuda.emulator import KernelFault

        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1 if isinstance(error, KernelFault | CheckError | DeviceError) else 2) from None


def _finish(data: Any, as_json: bool, show: Callable[[Any], None], passed: bool = True) -> None:
    if as_json:
        print(json.dumps(data, indent=2))
    else:
        show(data)
    raise typer.Exit(0 if passed else 1)


@app.command()
def bench(
    names: Annotated[
        list[str] | None, typer.Argument(help="Kernels to run. Default: all that take the options.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="float32, float16 or bfloat16.")] = "bfloat16",
    shape: Annotated[str | None, typer.Option(help="Sizes joined by x, such as 256x4096.")] = None,
    arch: Arch = None,
    as_json: Json = False,
) -> None:
    """Build the library's kernels and check them against torch. Times on a GPU; counts without one."""
    with _exit_codes():
        from tirx_cuda.tools import bench as tool

        records = []
        for name in tool.select(names or [], dtype, shape, arch):
            print(f"running {name}", file=sys.stderr)
            records.append(tool.run(name, dtype, shape, arch))
    _finish(records, as_json, tables.bench, all(record["passed"] for record in records))


@app.command()
def ops(
    query: Annotated[str, typer.Argument(help="An op's name to show it, or text to search for.")] = "",
    file: Annotated[list[Path] | None, typer.Option(help="Run this file first, for its intrinsics.")] = None,
    builtins: Annotated[bool, typer.Option("--builtins", help="Include TVM's own ops.")] = False,
    arch: Annotated[str | None, typer.Option(help="Show or check it for this architecture.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Hold the ops found to their references.")] = False,
    as_json: Json = False,
) -> None:
    """List or search the registered intrinsics, show one with its generated source, or check them."""
    with _exit_codes():
        from tirx_cuda.tools import catalogue, user_files

        for path in file or ():
            user_files.load(path)
        shown = catalogue.show(query, arch) if query else None
        data = shown or catalogue.search(query, builtins and not check)
        if check:
            data = catalogue.check([data] if isinstance(data, dict) else data, arch)
    _finish(data, as_json, tables.checks if check else tables.op if shown else tables.ops)


@app.command()
def inspect(
    target: Annotated[str, typer.Argument(metavar="FILE[:NAME]", help="A Python file, which is run.")],
    show: Annotated[list[Section] | None, typer.Option(help="Print only this; may be repeated.")] = None,
    arch: Arch = None,
    fast_math: Annotated[bool, typer.Option("--fast-math", help="Build with fast math.")] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Emulate it, and count its work by line.")
    ] = False,
    sizes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=NUMBER", help="A size or scalar to profile with."),
    ] = None,
    inputs: Annotated[
        str | None, typer.Option(help="A function of the file that returns the arguments.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a kernel's CUDA, PTX, SASS and resources, or where its instructions and memory traffic go."""
    with _exit_codes():
        from tirx_cuda.tools.inspection import inspect_kernel

        report = inspect_kernel(target, arch, fast_math, profile, inputs, sizes or [])
    wanted = show or ([Section.resources] if "profile" in report and not as_json else list(Section))
    report = {key: value for key, value in report.items() if key in wanted or key not in list(Section)}
    _finish(report, as_json, tables.inspection)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Check that this installation can build, emulate and, if there is a GPU, launch."""
    with _exit_codes():
        from tirx_cuda.tools.doctor import checks

        results = list(checks())
    _finish(results, as_json, tables.doctor, all(result["status"] != "failed" for result in results))
