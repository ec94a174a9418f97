"""Turns a work item into a call of its device."""

from __future__ import annotations

import copy
import functools
import inspect
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tirx_cuda.arch import ARCHS
from tirx_cuda.devices import interpreter
from tirx_cuda.devices.device import TORCH_TYPES, Compiled, Device, Flash, Product, Scan
from tirx_cuda.devices.table import emulator_for
from tirx_cuda.errors import GraphError
from tirx_cuda.graph.graph import Graph
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.sizes import is_symbolic
from tirx_cuda.plan import attention
from tirx_cuda.plan.describe import Task
from tirx_cuda.plan.lowering import Parameter, lower, lower_scores
from tirx_cuda.plan.prologues import epilogue_of, operands_of
from tirx_cuda.runtime.kernel import Kernel, build


class Step(NamedTuple):
    """`run` takes one argument for each parameter: flat memory, or a scalar's value. Then any `sizes`."""

    run: Compiled
    parameters: Sequence[Parameter]
    sizes: tuple[Any, ...] = ()  # which are symbolic, and so have new values in each run


def step_for(graph: Graph, task: Task, device: Device) -> Step:
    """For any item but an `iterate`."""
    foreign = [node for node in task.ops if node.op in ("intrinsic", "kernel_call")]
    if foreign and device.name == "cpu":
        name = (foreign[0].attrs[0] if foreign[0].op == "intrinsic" else foreign[0].attrs[1]).name
        warnings.warn(f"{name} is GPU code, so on the device 'cpu' it runs in the emulator", stacklevel=1)
    device = _suited(emulator_for(device), foreign) if foreign else device
    if task.kind == "kernel_call":
        return _kernel_call(task, device)
    if isinstance(device, interpreter.Interpreter):
        return Step(device.compile(task), interpreter.parameters(task))
    if task.kind == "flash_attention":
        return _attention(graph, task, device)
    if task.kind == "scan":
        (x,), width = task.root.inputs, task.root.shape[-1]
        return _step(
            device.compile(Scan(task.root.op, x.dtype)), (), [x, task.root], [x.size // width, width]
        )
    if task.kind == "dot_general":
        return _product(task, device)
    call = lower(task)
    return _step(device.compile(call.loop), (), [*call.buffers, *call.scalars], call.integers)


def _product(task: Task, device: Device) -> Step:
    operands, last = operands_of(task) or (), lower(epilogue_of(task))
    calls = [lower(x.prologue) if x.prologue else None for x in operands]
    views = [x[:2] for x in operands if not x.prologue]
    flat: list[Parameter] = []
    places: list[int] = []  # of each prologue's integers
    for call, x in zip(calls, operands, strict=True):
        flat += [each for each in (*call.buffers, *call.scalars) if each is not x.base] if call else []
        places.append(len(views) + len(flat))
    flat += [*last.buffers, *last.scalars]
    if not any(calls):
        return _step(device.compile(Product(last.loop)), views, flat, last.integers)

    def run(*given: Any) -> None:
        *args, layouts, integers = given
        for place, numbers in zip(reversed(places), reversed(integers), strict=True):
            args[place:place] = numbers
        made = tuple(
            (call.loop, layout) if call else None for call, layout in zip(calls, layouts, strict=True)
        )
        device.compile(Product(last.loop, made))(*args)

    sizes = tuple(x.layout for x in operands), tuple(tuple(call.integers if call else ()) for call in calls)
    return _step(run, views, flat, [*last.integers, *sizes])


def _suited(device: Device, nodes: list[Node]) -> Device:
    """With an architecture that has every intrinsic among the nodes, if the choice is free."""
    calls = [node.attrs[0].target for node in nodes if node.op == "intrinsic"]
    found = (arch for arch in (device.arch, *ARCHS.values()) if all(call.exists_on(arch) for call in calls))
    if (arch := next(found, device.arch)) != device.arch and device.has_any_arch and not device.is_dry():
        device = copy.copy(device)
        device.arch = arch
    return device


def viewing(memory: torch.Tensor, layout: Layout) -> torch.Tensor:
    return memory.as_strided(layout.shape, layout.strides, memory.storage_offset() + layout.offset)


def _step(
    kernel: Compiled,
    views: Sequence[tuple[Node, Layout]],
    flat: Sequence[Parameter] = (),
    integers: Sequence[Any] = (),
) -> Step:
    """For a kernel that takes these, in this order."""
    bases, layouts = zip(*views, strict=True) if views else ((), ())
    if is_symbolic(sizes := (layouts, tuple(integers))):
        return Step(
            lambda *args: kernel(*map(viewing, args, args[-1][0]), *args[len(views) : -1], *args[-1][1]),
            [*bases, *flat],
            sizes,
        )
    if not views:
        return Step(lambda *args: kernel(*args, *integers), flat)
    return Step(
        lambda *args: kernel(*map(viewing, args, layouts), *args[len(views) :], *integers), [*bases, *flat]
    )


def _attention(graph: Graph, task: Task, device: Device) -> Step:
    found = attention.match(graph, task.root, task.writes[0])
    assert found is not None
    views = found.tensors(task.reads)
    assert views  # the planner has seen to that
    work = Flash(bool(found.masks), found.scale)
    if not found.rewrite:
        return _step(device.compile(work), views)
    rewrite = Task.of(found.rewrite.ops, [found.rewrite.scores], task.computed)
    call = lower_scores(rewrite, (*views[0][1].shape[:3], views[1][1].shape[2]))
    work = work._replace(scores=call.loop, is_guarded=found.is_guarded)
    return _step(device.compile(work), views, [*call.buffers[1:], *call.scalars], call.integers)


def _launcher(function: Any, outputs: Sequence[int], device: Device) -> Compiled:
    if inspect.isfunction(function):
        return functools.partial(function, arch=device.arch.name)
    kernel = function if isinstance(function, Kernel) else build(function, device.arch.name)
    if stray := sorted(set(kernel._program.written) - set(outputs)):  # others may still need its values
        name = kernel._program.parameters[stray[0]]
        raise GraphError(f"{kernel.name} writes {name}, so kernel_call needs a tc.Output in its place")
    return kernel


def _kernel_call(task: Task, device: Device) -> Step:
    call = task.root
    types, opaque, places = call.attrs
    function = opaque.target.function
    types, operands = (
        [(tuple(map(int, shape)), dtype) for shape, dtype in x] for x in (types, opaque.target.operands)
    )
    kernel = _launcher(function, places, device)
    wanted = [result.attrs for result in task.writes]

    def run(*args: Any) -> None:
        given = [
            x.view(TORCH_TYPES[dtype]).view(shape) if dtype else x
            for x, (shape, dtype) in zip(args, operands, strict=False)
        ]
        results = dict(zip(wanted, args[len(call.inputs) :], strict=True))
        for number, (place, (shape, dtype)) in enumerate(zip(places, types, strict=True)):
            memory = results[number] if number in results else device.allocate(math.prod(shape), dtype)
            given.insert(place, memory.view(shape))
        kernel(*given)

    return Step(run, [*call.inputs, *task.writes])
