"""A loop, compiled and ready to launch."""

import functools
from typing import Any

import torch

from tirx_cuda.devices.cpu import jit, loops
from tirx_cuda.devices.cpu.frame import signature
from tirx_cuda.devices.cpu.host import Host
from tirx_cuda.devices.cpu.passes import cost
from tirx_cuda.devices.cpu.threads import Launcher
from tirx_cuda.devices.device import Compiled
from tirx_cuda.plan.loop import Loop, steps_in

_RUN = 256  # neighbouring rows that a thread takes at least, if it reads them column by column


@functools.lru_cache(maxsize=1024)
def kernel_for(loop: Loop, host: Host) -> Compiled:
    code = jit.compiled(repr(loop), functools.partial(loops.emit, loop, host.lanes), host)
    launch, count = Launcher(code, signature(loop), _multiple(loop, host)), len(loop.buffers)
    work = cost(loop, range(len(loop.steps))) + len(loop.stores)

    def kernel(*args: Any) -> None:
        rows = args[-2]
        launch([*map(torch.Tensor.data_ptr, args[:count]), *args[count:]], rows, rows * args[-1] * work)

    return kernel


def _multiple(loop: Loop, host: Host) -> int | None:
    """Stores that may meet are made in order, by one thread. Those of a check's flag all write the same."""
    if any(store.adds or steps_in(store.access.element) for store in loop.stores):
        return None
    if not loops.spans_rows(loop):
        return 1
    return _RUN if loop.reductions else host.lanes
