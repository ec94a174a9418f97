"""The arguments of `bench`, `ops`, `inspect` and `doctor`."""

import enum
import functools
import sys
from pathlib import Path
from typing import Annotated

import typer

from tirx_cuda import files
from tirx_cuda.cli import tables
from tirx_cuda.cli.application import Arch, Gpu, Json, app, arch_for, exit_codes, finish


class Section(enum.StrEnum):
    cuda = "cuda"
    ptx = "ptx"
    sass = "sass"
    resources = "resources"


@app.command()
def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            help="Kernels of the library, or your own FILE:NAME. Default: all that take the options."
        ),
    ] = None,
    dtype: Annotated[str, typer.Option(help="float32, float16 or bfloat16.")] = "bfloat16",
    shape: Annotated[str | None, typer.Option(help="Sizes joined by x, such as 256x4096.")] = None,
    arch: Arch = None,
    gpu: Gpu = None,
    sizes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=NUMBER", help="For FILE:NAME: a size or scalar."),
    ] = None,
    inputs: Annotated[
        str | None, typer.Option(help="For FILE:NAME: a function of the file that returns the arguments.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Build the library's kernels and check them against torch. Times on a GPU; counts without one."""
    with exit_codes():
        from tirx_cuda.tools import bench as tool

        arch, records = arch_for(gpu, arch), []
        own = [name for name in names or [] if ".py" in name]
        if (sizes or inputs) and not own:
            raise typer.BadParameter("--set and --inputs are for a FILE:NAME of your own")
        library = [name for name in names or [] if name not in own]
        for name in tool.select(library, dtype, shape, arch) if library or not own else []:
            print(f"running {name}", file=sys.stderr)
            records.append(tool.run(name, dtype, shape, arch, gpu))
        records += [tool.run_own(target, arch, inputs, sizes or [], gpu) for target in own]
    finish(records, as_json, tables.bench, all(record.get("passed", True) for record in records))


@app.command()
def ops(
    query: Annotated[str, typer.Argument(help="An op's name to show it, or text to search for.")] = "",
    file: Annotated[list[Path] | None, typer.Option(help="Run this file first, for its intrinsics.")] = None,
    builtins: Annotated[bool, typer.Option("--builtins", help="Include TVM's own ops.")] = False,
    arch: Annotated[str | None, typer.Option(help="Show or check it for this architecture.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Hold the ops found to their references.")] = False,
    new_pack: Annotated[
        str | None, typer.Option(metavar="NAME", help="Write a pack of intrinsics into a new folder.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List or search the registered intrinsics, show one with its generated source, or check them."""
    if new_pack is not None:
        if query or file or builtins or arch or check:
            raise typer.BadParameter("it takes no query, and no option but --json", param_hint="--new-pack")
        with exit_codes():
            from tirx_cuda.tools import packs

            pack = packs.create(new_pack)
        finish(pack, as_json, tables.new_pack)
    with exit_codes():
        from tirx_cuda.tools import catalogue, user_files

        for path in file or ():
            user_files.load(path)
        shown = catalogue.show(query, arch) if query else None
        data = shown or catalogue.search(query, builtins and not check)
        if check:
            data = catalogue.check([data] if isinstance(data, dict) else data, arch, in_detail=bool(query))
    finish(data, as_json, tables.checks if check else tables.op if shown else tables.ops)


@app.command()
def inspect(
    target: Annotated[
        str, typer.Argument(metavar="FILE[:NAME]", help="A Python file, which is run, or a .cu file.")
    ],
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
    grid: Annotated[str | None, typer.Option(help="For a .cu file: its blocks, such as 8x4.")] = None,
    block: Annotated[str | None, typer.Option(help="For a .cu file: the threads of a block.")] = None,
    shared_bytes: Annotated[int, typer.Option(min=0, help="For a .cu file: dynamic shared memory.")] = 0,
    gpu: Gpu = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the estimate as an HTML page.")
    ] = None,
    details: Annotated[
        bool, typer.Option("--details", help="Add the generated C++ and PTX to a profile or an error.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show a kernel's CUDA, PTX, SASS and resources, or where its instructions and memory traffic go."""
    if output and not gpu:
        raise typer.BadParameter("it writes an estimate, so it needs --gpu", param_hint="--output")
    with exit_codes(details):
        from tirx_cuda.tools import cuda_files, user_files
        from tirx_cuda.tools.inspection import inspect_kernel

        if output:
            from tirx_cuda.estimation import page

            files.check_output(output, page.PAGE)
        request = (target, arch_for(gpu, arch), fast_math, profile, inputs, sizes or [], gpu)
        geometry = cuda_files.Geometry(grid, block, shared_bytes)
        if user_files.split_target(target)[0].suffix in cuda_files.SUFFIXES:
            report = cuda_files.inspect_cuda(*request, geometry)
        elif geometry != cuda_files.Geometry():
            raise user_files.UserFileError("--grid, --block and --shared-bytes are only for a .cu file")
        else:
            report = inspect_kernel(*request)
        if output:
            page.write(report["estimate"], output)
    if gpu and as_json:
        report["estimate"] = report["estimate"].as_dict()
    wanted = show or ([Section.resources] if (gpu or "profile" in report) and not as_json else list(Section))
    report = {key: value for key, value in report.items() if key in wanted or key not in list(Section)}
    finish(report, as_json, functools.partial(tables.inspection, details=details))


@app.command()
def doctor(as_json: Json = False) -> None:
    """Check that this installation can build, emulate and, if there is a GPU, launch."""
    with exit_codes():
        from tirx_cuda.tools.doctor import checks

        results = list(checks())
    finish(results, as_json, tables.doctor, all(result["status"] != "failed" for result in results))
