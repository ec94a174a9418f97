"""`tirx-cuda export`."""

from pathlib import Path
from typing import Annotated

import typer

from tirx_cuda.cli import tables
from tirx_cuda.cli.application import Json, app, exit_codes, finish


@app.command()
def export(
    target: Annotated[
        str | None, typer.Argument(metavar="[FILE[:NAME]]", help="A Python file, which is run.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The artifact. Default: NAME.tirx.")
    ] = None,
    archs: Annotated[
        list[str] | None,
        typer.Option("--arch", help="Such as sm_80; may be repeated. Default: the GPU present, else sm_90a."),
    ] = None,
    inputs: Annotated[
        str | None, typer.Option(help="A function of the file that returns example arguments.")
    ] = None,
    fast_math: Annotated[bool, typer.Option("--fast-math", help="Build with fast math.")] = False,
    runtime: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write the wheel that loads artifacts there.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a kernel or a function as a file that launches without the compiler."""
    if target is None and (runtime is None or output or archs or inputs or fast_math):
        raise typer.BadParameter("name a file to export, or pass --runtime alone")
    with exit_codes():
        from tirx_cuda.tools import export as tool

        written = [] if target is None else [tool.export_target(target, output, archs, inputs, fast_math)]
        written += [] if runtime is None else [tool.export_runtime(runtime)]
    finish(written, as_json, tables.exported)
