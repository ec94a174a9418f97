"""What a call owes to the tensors that it is given: their versions, their streams and their overlaps."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tvm_ffi

from . import driver
from .dlpack import device_of

# The addresses where a tensor starts and ends; and unless it is dense, each axis's stride and reach in bytes.
_Span = tuple[int, int, Sequence[tuple[int, int]]]
_NOWHERE: _Span = (0, 0, ())


def _torch_tensor() -> Any:
    """torch's tensor class for `isinstance`, without importing torch."""
    return getattr(sys.modules.get("torch"), "Tensor", ())


@functools.cache
def _history() -> Any:
    from . import history

    return history


def untraced(name: str, launch: Callable[..., Any]) -> Any:
    """A launch that is no op of torch's. `torch.compile` makes it between two graphs; other tracers raise."""
    if (torch := sys.modules.get("torch")) is None:
        return launch
    # Dynamo may run this frame as it is, and still follow the next.
    if torch.compiler.is_dynamo_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback():
        return torch.compiler.disable(launch)
    _history().refuse_recording(name)
    return launch


def mark_written(name: str, args: Sequence[Any], places: Iterable[int]) -> None:
    """Autograd then refuses a backward pass that needs what these tensors held, or that goes through one."""
    if "torch" in sys.modules:
        _history().written(name, [args[place] for place in places if place < len(args)], args)


def mark_computed(name: str, result: Any, args: Sequence[Any]) -> Any:
    """A new tensor, through which autograd refuses a backward pass."""
    is_torchs = isinstance(result, _torch_tensor())
    return _history().computed(name, result, _history().tracked(args)) if is_torchs else result


def overlap(args: Sequence[Any], places: Iterable[int]) -> bool:
    """Whether a tensor at one of these places may share memory with another argument."""
    kind = _torch_tensor()
    spans = [_span(arg, kind) for arg in args]
    for place in places:
        start, end, _ = span = spans[place] if place < len(spans) else _NOWHERE
        for other, its in enumerate(spans):
            if its[0] < end and start < its[1] and other != place and not _interleave(span, its):
                return True
    return False


def _span(value: Any, torch_tensor: Any) -> _Span:
    if isinstance(value, torch_tensor):
        start = value.data_ptr()
        if value.is_contiguous():
            return (start, start + value.nbytes, ()) if start else _NOWHERE
        size, strides = value.itemsize, [stride * value.itemsize for stride in value.stride()]
    elif hasattr(value, "__array_interface__") and hasattr(value, "ctypes"):  # NumPy's, of any dtype
        start, size, strides = value.ctypes.data, value.itemsize, value.strides
    elif hasattr(value, "__dlpack_device__"):
        value = tvm_ffi.from_dlpack(value)
        start, size = value.data_ptr(), value.dtype.itemsize
        strides = [stride * size for stride in value.strides]
    else:
        return _NOWHERE
    axes = [(stride, (extent - 1) * stride) for extent, stride in zip(value.shape, strides, strict=True)]
    return _NOWHERE if 0 in value.shape else (start, start + sum(reach for _, reach in axes) + size, axes)


def _interleave(first: _Span, second: _Span) -> bool:
    """Whether each keeps to its own part of every row, as the two halves of a matrix's columns do."""

    def width(span: _Span, row: int) -> int:
        return span[1] - span[0] - sum(reach for stride, reach in span[2] if stride % row == 0)

    rows = {stride for stride, _ in (*first[2], *second[2]) if stride > 0}
    return any(width(first, row) <= (second[0] - first[0]) % row <= row - width(second, row) for row in rows)


def in_stream_order(function: Callable[..., Any], args: Sequence[Any]) -> Any:
    """Call a launcher so that it follows the work queued for its tensors, and precedes what comes next.

    tvm-ffi sees to that for torch's tensors and its own, but would use the default stream for all others.
    """
    known = (_torch_tensor(), int, float, tvm_ffi.Tensor)
    if not (foreign := [x for x in args if not isinstance(x, known) and hasattr(x, "__dlpack_device__")]):
        return function(*args)
    device = tvm_ffi.device("cuda", device_of(args))
    if tvm_ffi.get_raw_stream(device):  # the caller's choice
        return function(*args)
    tensors = [arg for arg in args if hasattr(arg, "__dlpack_device__")]
    streams = {getattr(tensor, "__cuda_array_interface__", {}).get("stream") for tensor in foreign}
    if len(foreign) == len(tensors) and len(streams) == 1 and None not in streams:
        with tvm_ffi.use_raw_stream(device, *streams):
            return function(*args)
    for tensor in foreign:
        tvm_ffi.from_dlpack(tensor)  # DLPack has its owner queue what it still holds back
    driver.wait_for(device.index)
    result = function(*args)
    driver.wait_for(device.index)
    return result
