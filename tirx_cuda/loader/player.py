"""Runs a routine on one GPU."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tvm_ffi

from .arguments import mark_computed, mark_written, overlap
from .dlpack import DLTensor, device_of
from .manifest import Library
from .memory import Memory, TorchMemory, memory_for
from .routine import INPUT_ALIGNMENT, Check, Number, Routine, View, map_views

_NAME = "an exported function"


class Player:
    """A buffer lives only from its first use to its last, so that the allocator can hand it out again."""

    def __init__(self, routine: Routine, device: int, open_library: Callable[[Library], Any]) -> None:
        self._routine, self._device = routine, device
        self._constants: dict[type[Memory], dict[int, Any]] = {}
        self._steps: list[tuple[Any, list[View | Number], set[int]]] = []
        self._buffers: dict[int, Any] = dict(enumerate(routine.buffers, len(routine.inputs)))
        self._flag_buffers = {check.flag.buffer for check in routine.checks}
        self._graphs_flags: dict[int, Any] = {}  # which every CUDA graph sets, and which none clears
        self._was_captured = False
        written = [[each.args[n] for n in each.kernel.may_write(len(each.args))] for each in routine.launches]
        self._written = sorted(_buffers_in(written) & set(range(len(routine.inputs))))
        self._knows_writes = all(launch.kernel.written is not None for launch in routine.launches)
        needed_later = _buffers_in(routine.outputs) | self._flag_buffers
        for launch in reversed(routine.launches):
            used = _buffers_in(launch.args)
            self._steps.insert(0, (open_library(launch.kernel), launch.args, used - needed_later))
            needed_later |= used

    def __call__(self, *args: Any) -> Any:
        routine, memory = self._routine, memory_for(args, self._device)
        if len(args) != len(routine.inputs):
            raise TypeError(f"takes {len(routine.inputs)} arguments, but got {len(args)}")
        inputs = [self._check(index, arg) for index, arg in enumerate(args)]
        if self._written and self._knows_writes and overlap(args, self._written):
            raise ValueError("an argument that it writes shares memory with another; pass a copy of one")
        is_captured = bool(routine.checks) and memory.is_captured()
        flags = self._flags(memory, is_captured)
        mark_written(_NAME, args, self._written)
        live = dict(enumerate(args)) | self._uploaded(memory) | flags

        def buffer(view: View) -> Any:
            if view.buffer not in live:
                live[view.buffer] = memory.allocate(self._buffers[view.buffer])
            return live[view.buffer]

        def describe(view: View) -> DLTensor:
            address = inputs[view.buffer] if view.buffer < len(args) else buffer(view).data_ptr()
            return view.at(address, self._device)

        def result(view: View) -> Any:
            if view in routine.inputs:
                return buffer(view)
            return mark_computed(_NAME, memory.tensor(buffer(view), view), args)

        with memory.stream():
            for launch, arguments, finished in self._steps:
                values = [describe(arg) if isinstance(arg, View) else arg for arg in arguments]
                launch(*(value.handle if isinstance(value, DLTensor) else value for value in values))
                for number in finished:
                    del live[number]
        if not is_captured and (check := self._flagged(flags, memory)):
            raise check.error()
        return map_views(result, routine.outputs)

    def _flags(self, memory: Memory, is_captured: bool) -> dict[int, Any]:
        """The buffers of one call's error flags.

        A graph's replay cannot raise, so the next call from Python does.
        """

        def zeros() -> dict[int, Any]:
            return {number: memory.zeros(self._buffers[number]) for number in self._flag_buffers}

        if is_captured:
            if not self._graphs_flags:
                raise ValueError("call it once before a CUDA graph captures it")
            self._was_captured = True
            return self._graphs_flags
        if isinstance(memory, TorchMemory):
            self._graphs_flags = self._graphs_flags or zeros()
            if self._was_captured and (check := self._flagged(self._graphs_flags, memory)):
                for buffer in self._graphs_flags.values():
                    buffer.zero_()
                raise replace(check, message=f"in an earlier replay of a CUDA graph: {check.message}").error()
        return zeros()

    def _flagged(self, flags: dict[int, Any], memory: Memory) -> Check | None:
        data = {number: memory.download(buffer) for number, buffer in flags.items()}
        return next(
            (c for c in self._routine.checks if any(data[c.flag.buffer][c.flag.offset : c.flag.end])), None
        )

    def _uploaded(self, memory: Memory) -> dict[int, Any]:
        if type(memory) not in self._constants:
            uploaded = {
                n: memory.upload(data) for n, data in self._buffers.items() if isinstance(data, bytes)
            }
            self._constants.setdefault(type(memory), uploaded)
        return self._constants[type(memory)]

    def _check(self, index: int, arg: Any) -> int:
        """Its address. The host functions see only our views, so only this checks the caller's tensors."""
        wanted = self._routine.inputs[index]
        if not isinstance(wanted, View):
            found = arg if isinstance(arg, Number) else f"a {type(arg).__name__}"
            if found != wanted and repr(found) != repr(wanted):  # NaN differs from itself
                raise ValueError(f"argument {index} was fixed at {wanted} by the export, but got {found}")
            return 0
        if not hasattr(arg, "__dlpack_device__") or device_of([arg]) != self._device:
            raise ValueError(f"argument {index} must be a tensor on GPU {self._device}")
        tensor = tvm_ffi.from_dlpack(arg)
        if (str(tensor.dtype), tensor.shape) != (wanted.dtype, wanted.shape):
            raise ValueError(
                f"argument {index} must be {wanted.dtype} of shape {wanted.shape}, as at the export, "
                f"but is {tensor.dtype} of shape {tensor.shape}"
            )
        axes = zip(wanted.shape, wanted.strides, tensor.strides, strict=True)
        if wanted.end and any(size > 1 and expected != found for size, expected, found in axes):
            raise ValueError(f"argument {index} must have strides {wanted.strides}, not {tensor.strides}")
        if wanted.end and tensor.data_ptr() % INPUT_ALIGNMENT:
            raise ValueError(f"argument {index} must start at a multiple of {INPUT_ALIGNMENT} bytes; copy it")
        return int(tensor.data_ptr())


def _buffers_in(value: Any) -> set[int]:
    numbers: set[int] = set()
    map_views(lambda view: numbers.add(view.buffer), value)
    return numbers
