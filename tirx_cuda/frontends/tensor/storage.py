"""What a tensor and its views share: a value that is pending or in memory. And realising it."""

from __future__ import annotations

import bisect
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import torch

from tirx_cuda.devices.device import Device
from tirx_cuda.devices.executable import Executable, executable_for
from tirx_cuda.devices.flags import error_of
from tirx_cuda.errors import GraphError
from tirx_cuda.frontends.tensor.data import input_of
from tirx_cuda.frontends.tensor.sharing import Origin, stamp_of
from tirx_cuda.graph import build
from tirx_cuda.graph.graph import reachable, structure_of
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS
from tirx_cuda.loader import history

NAME = "a tc.Tensor"  # for errors

loop_body: ContextVar[object] = ContextVar("tirx_cuda_loop_body", default=None)  # the one being traced

_pending: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()


class Storage:
    """`node` is its present value. If it `is_bound`, that is its memory or a chain of updates of it."""

    __slots__ = (
        "__weakref__", "_node", "body", "device", "error", "is_bound", "is_shared", "is_updated",
        "is_writable", "owner",
    )  # fmt: skip

    def __init__(self, node: Node, device: Device, is_bound: bool = False, is_writable: bool = True) -> None:
        self.device, self.is_bound, self.is_writable = device, is_bound, is_writable
        self.is_shared = False  # whether the user holds its memory too
        self.owner: torch.Tensor | None = None  # the torch tensor whose memory it is
        self.body = loop_body.get()
        self.is_updated = False
        self.error: GraphError | None = None
        self.node = node

    @property
    def node(self) -> Node:
        if self.error:
            raise self.error
        return self._node

    @node.setter
    def node(self, node: Node) -> None:
        self._node = node
        if self.is_realised:
            _pending.pop(id(self), None)
        else:
            _pending[id(self)] = self

    @property
    def dtype(self) -> str:
        """Known even if it has lost its value."""
        return self._node.dtype

    @property
    def is_realised(self) -> bool:
        return self.is_bound and self._node.op == "input"

    def read(self) -> Node:
        """Its value, for an op to use. Shared memory that has been written since is another input."""
        node = self.node
        if not (self.is_shared and self.is_realised):
            return node
        stamp = stamp_of(node.data)
        if node.origin.stamp is None:
            node.origin.stamp = stamp
        elif node.origin.stamp != stamp:
            self.node = _input(node.data.view(node.shape), Origin(node.origin.tracked, stamp))
        return self.node

    def share(self) -> None:
        """The user is about to be given its memory, which pending tensors may be counting on."""
        self.is_shared = True
        if _pending and self.node.origin.stamp is None:
            self.read()

    def update(self, op: str, *operands: Node, attrs: object) -> None:
        if loop_body.get() not in (None, self.body):
            raise GraphError("the body of iterate writes a tensor from outside; carry that tensor instead")
        if not self.is_writable:
            raise GraphError(
                "this tensor's memory is read-only, or is a copy of a reversed, byte-swapped or misaligned "
                "array, which a write would not reach; write to a clone() of it"
            )
        base = self.read() if self.is_bound or self.is_updated else build.typed("copy", (self.node,))
        node = build.typed(op, (base, *operands), attrs)
        if operands[0].size:
            replaces = (
                op == "set" and node.attrs.is_dense and node.attrs.size == node.size and not self.is_bound
            )
            self.node = separate(build.reshape(operands[0], node.shape)) if replaces else node
            self.is_updated = not replaces


def holding(memory: torch.Tensor, device: Device, tracked: Sequence[torch.Tensor] = ()) -> Storage:
    return Storage(_input(memory, Origin(tuple(tracked))), device, is_bound=True)


def _input(memory: torch.Tensor, origin: Origin) -> Node:
    return dataclasses.replace(input_of(memory), origin=origin)


def separate(node: Node) -> Node:
    """The value, for a new storage: not memory that another storage has."""
    return build.typed("copy", (node,)) if node.op in ("input", "set", "scatter") else node


def prepare(
    wanted: Sequence[Storage], fuse: bool, waiting: Sequence[Storage] = ()
) -> tuple[list[Storage], Executable, list[Node]]:
    """The storages to realise so as to have these, how, and from what. Those `waiting` need these first."""
    devices = {storage.device.place: storage.device for storage in wanted}
    if len(devices) != 1:
        names = " and ".join(f"{device} ({device.arch})" for device in devices.values())
        raise GraphError(f"tensors realised together need one device, not {names}")
    storages = [storage for storage in dict.fromkeys(wanted) if storage.node and not storage.is_realised]
    while True:
        structure, arguments = structure_of([storage.node for storage in storages])
        updated = {inputs[0] for op, inputs, _ in structure.nodes if OPS[op].kind == "update"}
        numbers = (number for number, (op, _, _) in enumerate(structure.nodes) if op in ("input", "scalar"))
        written = [node for number, node in zip(numbers, arguments, strict=True) if number in updated]
        affected = _affected([node.data for node in written if node.op == "input"], storages)
        if not affected:
            return storages, executable_for(structure, arguments, wanted[0].device, fuse), arguments
        storages += [storage for storage in affected if storage.device.place in devices]
        if foreign := [storage for storage in affected if storage.device.place not in devices]:
            if foreign[0] in waiting:
                raise GraphError(
                    f"tensors on {wanted[0].device} and {foreign[0].device} each write memory that the other "
                    "uses; realise one write before making the other"
                )
            realise(foreign[:1], fuse, [*waiting, *storages])


def realise(wanted: Sequence[Storage], fuse: bool, waiting: Sequence[Storage] = ()) -> None:
    if all(storage.node and storage.is_realised for storage in wanted):
        return
    storages, executable, arguments = prepare(wanted, fuse, waiting)
    if any(node.data is None for node in arguments):
        raise GraphError("this tensor has no values yet: it belongs to a function that is being traced")
    if stale := {node for node in arguments if _is_stale(node)}:
        _give_up(storages, stale)
        realise(wanted, fuse, waiting)  # which raises, unless only others needed those values
        return
    sources = [node for node in arguments if node.origin and node.origin.tracked]
    history.increment_versions([arguments[number].data for number in executable.written])
    writes: list[bool] = []
    try:
        outputs, failed = executable.attempt([x.data for x in arguments], (), lambda: writes.append(True))
    except BaseException as error:
        for storage in storages if writes else ():  # another try would write twice
            storage.error = GraphError(
                f"this tensor has no value: its run had begun to write in place when it stopped at {error!r}"
            )
            _pending.pop(id(storage), None)
        raise
    if failed and not executable.written:
        raise error_of(failed[0])
    spoilt = (
        _depending([s.node for s in storages], lambda x: x.op == "check" and x.attrs in failed)
        if failed
        else ()
    )
    derived = {x: _depending([s.node for s in storages], {x}.__contains__) for x in sources}
    for storage, memory, shape in zip(storages, outputs, executable.shapes, strict=True):
        tracked = {id(t): t for x in sources if storage.node in derived[x] for t in x.origin.tracked}
        if storage.owner is not None:
            history.overwritten(NAME, storage.owner, list(tracked.values()))
        if storage.node in spoilt and not storage.is_bound:
            storage.error = error_of(failed[0])  # its inputs have changed, so it cannot be tried again
        storage.is_bound, storage.is_updated = True, False
        storage.node = _input(memory.view(shape), Origin(tuple(tracked.values())))
    if failed:
        raise error_of(failed[0])


def _is_stale(node: Node) -> bool:
    return (
        node.origin is not None and node.origin.stamp is not None and node.origin.stamp != stamp_of(node.data)
    )


def _give_up(storages: list[Storage], stale: set[Node]) -> None:
    """On those that need values which the user has overwritten."""
    lost = _depending([storage.node for storage in storages], stale.__contains__)
    for storage in [storage for storage in storages if storage.node in lost]:
        storage.error = GraphError(
            "this tensor has no value: memory that it reads was written after it was made, and before it was "
            "realised; call realize() before the write, or give tc.Tensor a copy"
        )
        _pending.pop(id(storage), None)


def _affected(written: list[torch.Tensor | None], chosen: list[Storage]) -> list[Storage]:
    """The other pending storages that use this memory. They must be computed before it changes."""
    spans = sorted((x.data_ptr(), x.data_ptr() + x.nbytes) for x in written if x is not None)
    if not spans:
        return []

    def is_written(node: Node) -> bool:
        if node.op != "input" or node.data is None:
            return False
        before = bisect.bisect_left(spans, (node.data.data_ptr() + node.data.nbytes,))
        return before > 0 and spans[before - 1][1] > node.data.data_ptr()

    taken = set(chosen)
    others = [s for s in (ref() for ref in _pending.valuerefs()) if s is not None and s not in taken]
    nodes = [storage.node for storage in others]
    affected = _depending(nodes, is_written) - _depending(nodes, lambda x: x.op == "input" and x.data is None)
    return sorted((storage for storage in others if storage.node in affected), key=lambda s: s.node.serial)


def _depending(nodes: list[Node], is_source: Callable[[Node], bool]) -> set[Node]:
    found: set[Node] = set()
    for node in reachable(nodes):
        if is_source(node) or not found.isdisjoint(node.inputs):
            found.add(node)
    return found
