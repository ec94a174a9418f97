"""A plan, ready to run, and the cache of those."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tirx_cuda.compiler import includes
from tirx_cuda.devices.aliases import kept_apart
from tirx_cuda.devices.device import Compiled, Device
from tirx_cuda.devices.flags import Flags, error_of
from tirx_cuda.devices.steps import Step, step_for
from tirx_cuda.errors import TraceError
from tirx_cuda.graph import elements
from tirx_cuda.graph.graph import Graph, Structure
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS, stored_part
from tirx_cuda.graph.reads import elements_read
from tirx_cuda.graph.sizes import Symbols, Values, is_symbolic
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
    structure: Structure,
    arguments: Sequence[Node],
    device: Device,
    fuse: bool = True,
    symbols: Symbols | None = None,
) -> Executable:
    """Planned once for each structure, whatever the arguments hold. Kernels are compiled by its first run.

    With `symbols` it is the caller's alone, and its kernels are compiled now, as choosing them adds guards.
    """
    includes.notice_changes()
    if symbols and symbols.hints:
        with _without_collection():
            return Executable(Graph.of(structure, arguments), device, fuse, symbols)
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


class _Launch(NamedTuple):
    run: Compiled
    slots: list[int]  # of its arguments
    writes_input: bool
    first: list[int]  # the plan's own buffers that no launch needs before it
    last: list[int]  # and after it


class Executable:
    """A run keeps everything in one list of slots: the plan's buffers, the scalars, the flags and sizes."""

    def __init__(self, graph: Graph, device: Device, fuse: bool, symbols: Symbols | None = None) -> None:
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
        self._own = {n: b.dtype for n, b in enumerate(schedule.buffers) if b.input is None}
        self._sizes: list[Any] = [buffer.element_count for buffer in schedule.buffers]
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
        self._computed: list[tuple[int, int, str]] = []  # each symbolic scalar's slot, size and dtype
        for node in (node for node in scalars if is_symbolic(node.data)):
            self._computed.append((self._slots[node], len(self._sizes), node.dtype))
            self._sizes.append(node.data)
        self._evaluate = (
            symbols.evaluator(self._sizes, Layout) if symbols and self._steps is not None else None
        )

    def suits(self, arguments: Sequence[Any]) -> bool:
        """Whether the scalars that shaped the plan, such as an attention's scale, still have their values."""
        return all(arguments[number] == value for number, value in self._assumed)

    def run(
        self, arguments: Sequence[Any], into: Sequence[Any] = (), values: Values = ()
    ) -> list[torch.Tensor]:
        """Takes flat memory for each input, and a number for each scalar. Its outputs are flat too.

        into: for each output, None or flat, aligned memory that nothing else in the run uses.
        values: of its symbols, from which it works out each symbolic scalar by itself.
        """
        outputs, failed = self.attempt(arguments, into, values=values)
        if failed:
            raise error_of(failed[0])
        return outputs

    def attempt(
        self,
        arguments: Sequence[Any],
        into: Sequence[Any] = (),
        on_write: Callable[[], None] | None = None,
        values: Values = (),
    ) -> tuple[list[torch.Tensor], list[Any]]:
        """The outputs, and the attributes of the checks that failed. Only checks make it wait for a GPU.

        on_write: called before each step that changes an input's memory.
        """
        device, steps = self._device, self._steps
        if is_exporting() and not device.is_dry():  # the artifact would lack this work
            raise TraceError(f"cannot export work on the device {device.name!r}; give it device='emulator'")
        sizes = self._evaluate(values) if self._evaluate else self._sizes
        slots: list[Any] = [None] * self._count + sizes
        if self.written:
            arguments = kept_apart(arguments, set(self.written), device)
        for slot, value in zip(self._arguments, arguments, strict=True):
            slots[slot] = value - 2**64 if type(value) is int and value >= 2**63 else value  # as an int64
        for slot, place, dtype in self._computed:
            slots[slot] = _as_argument(sizes[place], dtype)
        for slot, memory in zip(self._outputs, into, strict=False):
            slots[slot] = memory

        def allocate(buffers: Iterable[int]) -> None:
            for slot in buffers:
                if slots[slot] is None:
                    slots[slot] = device.allocate(sizes[slot], self._own[slot])

        # A recording knows each buffer by its address, so it has them all from start to end.
        if is_dry := device.is_dry():
            allocate(self._own)
        if self._checks:
            if is_dry:
                flags = device.allocate(len(self._checks), "int32")
            else:
                flags = self._flags.for_capture() if device.is_captured() else self._flags.for_run()
            slots[self._count - len(flags) : self._count] = [flags[n : n + 1] for n in range(len(flags))]
        with reading_only(arguments, self._elements_read) if is_exporting() else _AS_USUAL:
            for run, parameters, writes_input, first, last in steps:
                if first:
                    allocate(first)
                if writes_input and on_write:
                    on_write()
                run(*[slots[slot] for slot in parameters])
                for slot in () if is_dry else last:
                    slots[slot] = None
        allocate(self._outputs)  # an empty one has no step
        outputs = [slots[slot] for slot in self._outputs]
        if not self._checks:
            return outputs, []
        if is_dry:
            keep_checks(flags, [node.attrs for node in self._checks])
            return outputs, []
        return outputs, [] if device.is_captured() else self._flags.failed(flags)

    def _elements_read(self, place: int) -> Any:
        return elements_read(self.plan._graph, self.plan._graph.arguments[place])

    @functools.cached_property
    def _steps(self) -> list[_Launch]:
        graph = self.plan._graph
        tasks = [task for task in self.plan._tasks if task.kind == "kernel_call" or _has_elements(task)]
        steps = [self._iterate(t) if t.kind == "iterate" else step_for(graph, t, self._device) for t in tasks]
        slots, given = self._slots, set(self._arguments)
        found: list[_Launch] = []
        for (run, parameters, sizes), task in zip(steps, tasks, strict=True):
            places = [slots[name] for name in parameters] + [self._count + len(self._sizes)] * bool(sizes)
            found.append(_Launch(run, places, any(slots[x] in given for x in task.writes), [], []))
            self._sizes += [sizes] * bool(sizes)
        for slot, launch in {
            slot: x for x in reversed(found) for slot in x.slots if slot in self._own
        }.items():
            launch.first.append(slot)
        for slot, launch in {slot: x for x in found for slot in x.slots if slot in self._own}.items():
            launch.last.extend([slot] * (slot not in self._outputs))
        return found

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


def _as_argument(value: int | float, dtype: str) -> Any:
    return value if dtype == "int64" and type(value) is int else elements.number(value, dtype)


def _has_elements(task: Task) -> bool:
    return any(stored_part(x).size for x in task.writes)
