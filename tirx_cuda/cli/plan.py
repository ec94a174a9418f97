"""`tirx-cuda plan`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tirx_cuda.cli.application import Arch, Json, app, exit_codes, finish


@app.command()
def plan(
    target: Annotated[
        str,
        typer.Argument(
            metavar="FILE:FUNCTION", help="A torch function, a module or an epilogue. The file is run."
        ),
    ],
    args: Annotated[
        list[str] | None,
        typer.Option("--arg", help="An argument, such as bfloat16:8x4096 or 1e-6; repeat it for each."),
    ] = None,
    inputs: Annotated[
        str | None, typer.Option(help="A function of the file that returns example arguments.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="interpreter, cpu, emulator or cuda. Default: a GPU's plan.")
    ] = None,
    arch: Arch = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Draw it too: .svg, .png, .pdf or .dot.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the launches that a function would make. Nothing is built or launched."""
    if args and inputs:
        raise typer.BadParameter("pass --arg or --inputs, not both")
    with exit_codes():
        from tirx_cuda.tools import planning

        found = planning.plan_target(target, args or [], inputs, device, arch)
        if output is not None:
            found.draw(output)
    finish(json.loads(found.to_json()), as_json, lambda _: print(found))
