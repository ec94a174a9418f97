"""Running a trace with no memory, to build or export its kernels."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tirx_cuda.frontends.tensor.data import flat, span_of
from tirx_cuda.frontends.tracing import compat
from tirx_cuda.frontends.tracing.compat import pytree
from tirx_cuda.frontends.tracing.refusals import refusal
from tirx_cuda.frontends.tracing.trace import Trace
from tirx_cuda.loader.routine import Routine
from tirx_cuda.runtime import recording
from tirx_cuda.runtime.custom_op import LaunchMode
from tirx_cuda.runtime.kernel import Kernel

_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Linux's value; Python names it from 3.13


def kernels_of(trace: Trace) -> list[Kernel]:
    with _Untouched() as untouched:
        arguments = trace.numbers.copy()
        for place, _, source in trace.inputs:
            skipped = int(not source.attrs[2])  # so that it is as misaligned as the real one
            arguments[place] = trace.device.allocate(source.size + skipped, source.dtype)[skipped:]
        trace.executable.run(arguments)
    return untouched.kernels  # type: ignore[no-any-return]


def routine_of(
    name: str,
    trace: Trace,
    tensors: Sequence[torch.Tensor],
    examples: Sequence[Any],
    returning: Callable[[list[Any]], Any],
) -> Routine:
    """`trace` is for the emulator, whose kernels are a GPU's. Those of its `tensors` that are not among the
    `examples` become constants. `returning` gives the function's result for the trace's.
    """
    places = {id(x): place for place, x in enumerate(examples) if isinstance(x, torch.Tensor)}
    if any(id(tensors[number]) not in places for number in trace.written):
        raise refusal(
            f"cannot export {name}: it writes a tensor that it closes over; pass that as an argument"
        )
    constants = {
        id(x): flat(x, span_of(x)).to("cpu" if x.is_cuda else x.device).as_strided(x.shape, x.stride())
        for x in tensors
        if id(x) not in places
    }

    def run(*given: Any) -> Any:
        known = constants | {key: given[place] for key, place in places.items()}
        result = returning(trace.run([known[id(x)] for x in tensors]))
        return pytree.tree_map_only(torch.Tensor, lambda x: known.get(id(x), x), result)

    return recording.trace(name, run, examples, {})


class _Untouched(LaunchMode):
    """Computes nothing, and gives each new CPU tensor addresses that no memory is set aside for."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kernels: list[Kernel] = []

    def launch(self, kernel: Kernel, args: Sequence[Any]) -> None:
        self.kernels.append(kernel)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if compat.is_composite(func):
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or func.overloadpacket is torch.ops.aten._unsafe_view:
            return func(*args, **kwargs)
        if compat.schema_of(func).is_mutable:
            return args[0]
        device = kwargs.get("device") or args[0].device
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        like = func(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if device.type != "cpu" or not like.numel():
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
        pages = mmap.mmap(-1, span_of(like) * like.itemsize, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        return torch.frombuffer(pages, dtype=like.dtype).as_strided(like.shape, like.stride())
