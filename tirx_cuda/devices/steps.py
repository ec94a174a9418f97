"""Turns a work item into a call of its device."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tirx_cuda.devices import interpreter
from tirx_cuda.devices.device import Device, Flash, Scan
from tirx_cuda.devices.table import emulator_for
from tirx_cuda.graph.graph import Graph
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.plan import attention
from tirx_cuda.plan.describe import Task
from tirx_cuda.plan.lowering import lower
from tirx_cuda.plan.operands import strided
from tirx_cuda.runtime.kernel import Kernel, build


class Step(NamedTuple):
    """`run` takes a list with one entry for each parameter: flat memory, a scalar's value, or a flag."""

    run: Callable[[list[Any]], None]
    parameters: list[tuple[Node, bool]]  # a value; or with True, the flag of a check


def step_for(graph: Graph, task: Task, device: Device) -> Step:
    """For any item but an `iterate`."""
    foreign = [node for node in task.ops if node.op in ("intrinsic", "kernel_call")]
    if foreign and device.name == "cpu":
        name = (foreign[0].attrs[0] if foreign[0].op == "intrinsic" else foreign[0].attrs[1]).name
        warnings.warn(f"{name} is GPU code, so on the device 'cpu' it runs in the emulator", stacklevel=1)
    device = emulator_for(device) if foreign else device
    if task.kind == "kernel_call":
        return _kernel_call(task, device)
    if isinstance(device, interpreter.Interpreter):
        return _launch(device, task, interpreter.parameters(task))
    if task.kind == "flash_attention":
        return _attention(graph, task, device)
    if task.kind == "scan":
        (x,), width = task.root.inputs, task.root.shape[-1]
        return _launch(device, Scan(task.root.op, x.dtype), _values(x, task.root), x.size // width, width)
    call = lower(task)
    parameters = [*call.buffers, *_values(*call.scalars)]
    if task.kind != "dot_general":
        return _launch(device, call.loop, parameters, *call.integers)
    operands = [found for x in task.root.inputs if (found := strided(x, x.shape, task.reads))]
    (a, a_layout), (b, b_layout) = operands

    def multiply(args: list[Any]) -> None:
        device.matmul(
            viewing(args[0], a_layout), viewing(args[1], b_layout), call.loop, args[2:] + call.integers
        )

    return Step(multiply, [*_values(a, b), *parameters])


def viewing(memory: torch.Tensor, layout: Layout) -> torch.Tensor:
    return memory.as_strided(layout.shape, layout.strides, memory.storage_offset() + layout.offset)


def _values(*nodes: Node) -> list[tuple[Node, bool]]:
    return [(node, False) for node in nodes]


def _launch(device: Device, work: Any, parameters: list[tuple[Node, bool]], *fixed: int) -> Step:
    kernel, tail = device.compile(work), list(fixed)
    return Step(lambda args: device.run(kernel, args + tail), parameters)


def _attention(graph: Graph, task: Task, device: Device) -> Step:
    found = attention.match(graph, task.root)
    assert found is not None
    bases, layouts = zip(*found.tensors(task.reads) or (), strict=True)
    kernel = device.compile(Flash(bool(found.masks), found.scale))
    return Step(
        lambda args: device.run(kernel, [*map(viewing, args, layouts), args[3]]), _values(*bases, task.root)
    )


def _kernel_call(task: Task, device: Device) -> Step:
    call = task.root
    types, opaque, places = call.attrs
    kernel = (
        opaque.target
        if isinstance(opaque.target, Kernel)
        else build(opaque.target.function, device.arch.name)
    )
    wanted = [result.attrs for result in task.writes]

    def run(args: list[Any]) -> None:
        given = [
            x if node.op == "scalar" else x.view(node.shape)
            for x, node in zip(args, call.inputs, strict=False)
        ]
        results = dict(zip(wanted, args[len(call.inputs) :], strict=True))
        for number, (place, (shape, dtype)) in enumerate(zip(places, types, strict=True)):
            memory = results[number] if number in results else device.allocate(math.prod(shape), dtype)
            given.insert(place, memory.view(shape))
        device.run(kernel, given)

    return Step(run, _values(*call.inputs, *task.writes))
