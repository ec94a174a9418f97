"""A plan takes its inputs to be separate memory. A caller's tensors need not be."""

from collections.abc import Iterator, Sequence, Set
from typing import Any

import torch

from tirx_cuda.devices.device import Device
from tirx_cuda.errors import GraphError


def kept_apart(arguments: Sequence[Any], written: Set[int], device: Device) -> list[Any]:
    """With a copy in place of each input that shares the memory of a written one."""
    copied: set[int] = set()
    for pair in _overlapping(arguments):
        if pair <= written:
            raise GraphError("two tensors that share memory are both written; write through views of one")
        if pair & written:
            copied |= pair - written
    return [device.copy(x) if number in copied else x for number, x in enumerate(arguments)]


def _overlapping(arguments: Sequence[Any]) -> Iterator[set[int]]:
    """The places of each two flat tensors that share memory."""
    tensors = {n: x for n, x in enumerate(arguments) if isinstance(x, torch.Tensor) and not x.is_meta}
    ends: dict[int, int] = {}  # of those that started earlier, and reach this far
    for start, number in sorted((x.data_ptr(), n) for n, x in tensors.items() if x.numel()):
        ends = {other: end for other, end in ends.items() if end > start}
        yield from ({number, other} for other in ends)
        ends[number] = start + tensors[number].nbytes
