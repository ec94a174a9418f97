"""A plan, ready to run, and the cache of those."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from tirx_cuda.compiler import includes
from tirx_cuda.devices.aliases import kept_apart
from tirx_cuda.devices.device import Compiled, Device
from tirx_cuda.devices.flags import Flags, error_of
from tirx_cuda.devices.steps import Step, step_for
from tirx_cuda.errors import TraceError
from tirx_cuda.graph.graph import Graph, Structure
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS, stored_part
from tirx_cuda.graph.reads import elements_read
from tirx_cuda.plan import attention
from tirx_cuda.plan.describe import Task
from tirx_cuda.plan.lowering import Flag, Parameter
from tirx_cuda.plan.planner import make_plan
from tirx_cuda.registry import table
from tirx_cuda.runtime.recording import is_exporting, keep_checks, reading_only

_MOST_CACHED = 256
_AS_USUAL = contextlib.nullcontext()

_cache: OrderedDict[tuple[Structure, Device, bool], Executable] = OrderedDict()
_lock = threading.Lock()
table.on_replacement(_cache.clear)


def executable_for(
    structure: Structure, arguments: Sequence[Node], device: Device, fuse: bool = True
) -> Executable:
    """Planned once for each structure, whatever the arguments hold. Kernels are compiled by its first run."""
    includes.notice_changes()
    key = (structure, device, fuse)
    with _lock:
        found = _cache.pop(key, None)
    if found is None or not found.suits([node.data for node in arguments]):
        with _without_collection():
            found = Executable(Graph.of(structure, arguments), device, fuse)
    with _lock:
        _cache[key] = found
        if len(_cache) > _MOST_CACHED:
            _cache.popitem(last=False)
    return found


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Planning makes many objects and no garbage. Python would keep searching its whole heap for some."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Executable:
    """A run keeps everything in one list of slots: the plan's buffers, then the scalars, then the flags."""

    def __init__(self, graph: Graph, device: Device, fuse: bool) -> None:
        self.plan = make_plan(graph, device.abilities, fuse)
        self._device, self._fuse = device, fuse
        graph, schedule = self.plan._graph, self.plan.schedule
        homes = {buffer.input: number for number, buffer in enumerate(schedule.buffers)}
        homes |= {write.value: write.buffer for item in schedule.work_items for write in item.writes}
        self._slots: dict[Parameter, int] = {
            graph.nodes[x]: home for x, home in homes.items() if x is not None
        }
        scalars = [node for node in graph.arguments if node.op == "scalar"]
        self._checks = [node for node in graph.nodes if node.op == "check"]
        self._flags = Flags(device, [node.attrs for node in self._checks])
        self.can_fail = bool(self._checks)  # as at a bad index
        others: list[Parameter] = [*scalars, *map(Flag, self._checks)]
        self._slots |= {name: len(schedule.buffers) + number for number, name in enumerate(others)}
        self._count = len(schedule.buffers) + len(others)
        self._own = [(n, b.element_count, b.dtype) for n, b in enumerate(schedule.buffers) if b.input is None]
        self._arguments = [self._slots[node] for node in graph.arguments]
        self._outputs = [self._slots[node] for node in graph.outputs]
        self.shapes = [node.shape for node in graph.outputs]
        updated = {node.inputs[0] for node in graph.nodes if OPS[node.op].kind == "update"}
        self.written = [number for number, node in enumerate(graph.arguments) if node in updated]
        flash = [task for task in self.plan._tasks if task.kind == "flash_attention"]
        assumed = {node for task in flash for node in attention.assumptions(graph, task.root)}
        self._assumed = [
            (number, node.data) for number, node in enumerate(graph.arguments) if node in assumed
        ]

    def suits(self, arguments: Sequence[Any]) -> bool:
        """Whether the scalars that shaped the plan, such as an attention's scale, still have their values."""
        return all(arguments[number] == value for number, value in self._assumed)

    def run(self, arguments: Sequence[Any], into: Sequence[Any] = ()) -> list[torch.Tensor]:
        """Takes flat memory for each input, and a number for each scalar. Its outputs are flat too.

        into: for each output, None or flat, aligned memory that nothing else in the run uses.
        """
        outputs, failed = self.attempt(arguments, into)
        if failed:
            raise error_of(failed[0])
        return outputs

    def attempt(
        self, arguments: Sequence[Any], into: Sequence[Any] = (), on_write: Callable[[], None] | None = None
    ) -> tuple[list[torch.Tensor], list[Any]]:
        """The outputs, and the attributes of the checks that failed. Only checks make it wait for a GPU.

        on_write: called before each step that changes an input's memory.
        """
        device, steps = self._device, self._steps
        if is_exporting() and not device.is_dry():  # the artifact would lack this work
            raise TraceError(f"cannot export work on the device {device.name!r}; give it device='emulator'")
        slots: list[Any] = [None] * self._count
        if self.written:
            arguments = kept_apart(arguments, set(self.written), device)
        for slot, value in zip(self._arguments, arguments, strict=True):
            slots[slot] = value - 2**64 if type(value) is int and value >= 2**63 else value  # as an int64
        for slot, memory in zip(self._outputs, into, strict=False):
            slots[slot] = memory
        for slot, count, dtype in self._own:
            if slots[slot] is None:
                slots[slot] = device.allocate(count, dtype)
        if self._checks:
            if device.is_dry():
                flags = device.allocate(len(self._checks), "int32")
            else:
                flags = self._flags.for_capture() if device.is_captured() else self._flags.for_run()
            slots[-len(self._checks) :] = [flags[n : n + 1] for n in range(len(flags))]
        with reading_only(arguments, self._elements_read) if is_exporting() else _AS_USUAL:
            for run, parameters, writes_input in steps:
                if writes_input and on_write:
                    on_write()
                run(*[slots[slot] for slot in parameters])
        outputs = [slots[slot] for slot in self._outputs]
        if not self._checks:
            return outputs, []
        if device.is_dry():
            keep_checks(flags, [node.attrs for node in self._checks])
            return outputs, []
        return outputs, [] if device.is_captured() else self._flags.failed(flags)

    def _elements_read(self, place: int) -> Any:
        return elements_read(self.plan._graph, self.plan._graph.arguments[place])

    @functools.cached_property
    def _steps(self) -> list[tuple[Compiled, list[int], bool]]:
        """Each one's function, its arguments' slots, and whether it writes an input."""
        graph = self.plan._graph
        tasks = [task for task in self.plan._tasks if task.kind == "kernel_call" or _has_elements(task)]
        steps = [self._iterate(t) if t.kind == "iterate" else step_for(graph, t, self._device) for t in tasks]
        slots, given = self._slots, set(self._arguments)
        return [
            (run, [slots[name] for name in parameters], any(slots[x] in given for x in task.writes))
            for (run, parameters), task in zip(steps, tasks, strict=True)
        ]

    def _iterate(self, task: Task) -> Step:
        node, device = task.root, self._device
        types, structure, sources, most = node.attrs
        body = Executable(Graph.of(structure), device, self._fuse)

        def run(*args: Any) -> None:
            values = list(args[: len(node.inputs)])
            for _ in range(1 if device.is_dry() else most):
                if not device.is_dry() and values[len(types)]:
                    break
                values[: len(types) + 1] = body.run([values[i] for i in sources])
            for result, memory in zip(task.writes, args[len(node.inputs) :], strict=True):
                memory.copy_(values[result.attrs])

        return Step(run, [*node.inputs, *task.writes])


def _has_elements(task: Task) -> bool:
    return any(stored_part(x).size for x in task.writes)
