"""`launch`: checks the request, runs the grid and totals the counters."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Unpack

import numpy as np

from tirx_cuda.emulator import arguments, settings
from tirx_cuda.emulator.decode import decode
from tirx_cuda.emulator.faults import InvalidPTX, Unsupported
from tirx_cuda.emulator.machine import geometry
from tirx_cuda.emulator.machine import grid as grid_runner
from tirx_cuda.emulator.machine.batch import Counters, Launch
from tirx_cuda.emulator.machine.places import Places
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.profile import LineProfile, Profile, publish
from tirx_cuda.errors import LaunchError
from tirx_cuda.inlining import lines_behind
from tirx_cuda.source_map import SourceMap, traceback

_variables: dict[str, dict[str, Array]] = {}  # of each module, by its text
# While it is set, it is given each launch and its cubin, and the grid does not run.
interceptor: ContextVar[Callable[[Launch, bytes | None], None] | None] = ContextVar(
    "interceptor", default=None
)


def launch(
    ptx: str,
    entry: str,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[Any] = (),
    shared_bytes: int = 0,
    cluster: int | Sequence[int] | None = None,
    *,
    names: Sequence[str] | None = None,
    source: str | None = None,
    reachable: Sequence[Any] = (),
    variables: dict[str, Array] | None = None,
    cubin: bytes | None = None,
    **options: Unpack[settings.Overrides],
) -> Profile:
    """Run one kernel on the CPU, in place on its arguments.

    Args:
        ptx: The text of a PTX module. It is parsed and decoded once, however often it is launched.
        entry: The name of the kernel in it.
        grid, block, cluster: Up to three sizes each, x first.
        args: For each parameter, a CPU tensor or NumPy array (a pointer to its memory), a number,
            None (a null pointer), bytes (a struct by value) or a `TensorMap`.
        shared_bytes: Dynamic shared memory for each block.
        names: What reports call the arguments.
        source: The CUDA source that the PTX's `.loc` lines refer to, for reports to quote.
        reachable: Tensors that the kernel reaches through host addresses in a struct or a table.
        variables: Holds the bytes of the module's `__device__` variables by name, from launch to launch.
            By default all launches of the same PTX text share them; pass `{}` for a fresh module.
        cubin: The PTX as assembled with line information, which only `tc.estimate` reads.
        options: `checks`, `exact`, `seed`, `blocks`, `max_steps` and `max_threads`; see `emulator.options`.

    Raises:
        KernelFault: The kernel has a bug. Its outputs may be partly written.
        Unsupported: The PTX uses something that is not modelled.
        LaunchError: The PTX is malformed, or a GPU would refuse the launch.
    """
    chosen = settings.resolve(options)
    if not isinstance(ptx, str) or not isinstance(entry, str):
        raise LaunchError(f"ptx and entry must be text, not {type(ptx).__name__} and {type(entry).__name__}")
    lines = SourceMap.of(source or "")
    with _naming_python(ptx, lines):
        kernel = decode(ptx, entry)
    shape = geometry.plan(kernel, grid, block, cluster)
    geometry.check_shared_bytes(kernel, shared_bytes)
    if (lanes := shape.clusters * shape.lanes) > chosen.max_threads:
        raise LaunchError(
            f"grid {shape.grid} of block {shape.block} is {lanes:,} threads in whole warps, "
            f"over the limit of {chosen.max_threads:,}; raise the option max_threads if you mean it"
        )
    if variables is None:
        variables = _variables.setdefault(ptx, {}) if kernel.linked.variables else {}
    random = None if chosen.seed is None else np.random.default_rng(chosen.seed)
    with np.errstate(all="ignore"):
        memory = arguments.bind(kernel, args, names, reachable, variables)
        intercept = interceptor.get()
        if chosen.checks and not intercept:
            memory.shadow_targets(kernel.write_origins, kernel.flag_origins)
        places, counters = Places(kernel, lines), Counters(len(kernel.steps))
        state = Launch(kernel, shape, chosen, memory, int(shared_bytes), places, counters, random)
        try:
            with _naming_python(ptx, lines):
                blocks = (intercept(state, cubin) or 0) if intercept else grid_runner.run(state)
        finally:
            if state.output:
                print("".join(state.output), end="", flush=True)
    profile = _profile(state, ptx, blocks)
    if not intercept:
        publish(profile)
    return profile


@contextmanager
def _naming_python(ptx: str, source: SourceMap) -> Iterator[None]:
    try:
        yield
    except (Unsupported, InvalidPTX) as error:
        python = [line for number in lines_behind(ptx, error.line) for line in source.python(number)]
        error.args = (f"{error}{traceback(python)}",)
        raise


def _profile(state: Launch, ptx: str, blocks: int) -> Profile:
    kernel, counters = state.kernel, state.counters
    columns = (
        counters.warps,
        counters.bytes_read,
        counters.bytes_written,
        counters.sectors,
        counters.conflicts,
    )
    lines = []
    for pc, (step, counts) in enumerate(zip(kernel.steps, zip(*columns, strict=True), strict=True)):
        instruction = step.instruction
        if counts[0] and not instruction.implicit:
            text = kernel.module.text(instruction.line)
            cuda, python, intrinsic = state.places.lines(pc)
            row = (instruction.line, text, instruction.opcode, cuda + python, *counts)
            lines.append(LineProfile(*row, python[0] if python else None, intrinsic))
    lines.sort(key=lambda line: line.line)
    buffers = state.memory.buffers.values()
    return Profile(
        entry=kernel.entry.name,
        ptx=ptx,
        grid=state.geometry.grid,
        block=state.geometry.block,
        warp_instructions=sum(line.warp_instructions for line in lines),
        global_bytes_read=sum(counters.bytes_read),
        global_bytes_written=sum(counters.bytes_written),
        distinct_bytes_read=sum(buffer.read.count() for buffer in buffers),
        distinct_bytes_written=sum(buffer.written.count() for buffer in buffers),
        global_sectors=sum(counters.sectors),
        shared_bank_conflicts=sum(counters.conflicts),
        lines=tuple(lines),
        output="".join(state.output),
        blocks=blocks,
    )
