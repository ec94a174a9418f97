"""`export`: runs a function on stand-ins for its tensors, and keeps its launches instead of making them."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError, TraceError
from tirx_cuda.loader.routine import Check, Launch, Number, Routine, View
from tirx_cuda.runtime import gpu
from tirx_cuda.runtime.custom_op import is_tracing
from tirx_cuda.runtime.export.writing import Archs, Location, chosen_archs, write_function
from tirx_cuda.runtime.kernel import Kernel, intercepting

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_READERS = {"item", "numpy", "tolist", "__array__"}  # most reach a tensor's memory without an op

_recording: ContextVar["_Recorder | None"] = ContextVar("tirx_cuda_recording", default=None)


def export(function: Callable[..., Any], path: Location, *args: Any, archs: Archs = None) -> None:
    """Write an artifact of a function that calls `Kernel`s, such as one of `tirx_cuda.kernels`.

    args: examples, on any device. They fix each tensor's shape, strides and dtype, and each number's value.
    archs: the default is the GPU present, or else `"sm_90a"`. A function with a parameter called `arch`
        is given each in turn.
    """
    if not callable(function):
        raise TraceError(f"export takes a function, then a path; got {type(function).__name__} first")
    if hasattr(function, "export") and not isinstance(function, Kernel):  # a compiled function
        function.export(path, *args, archs=archs)
        return
    name = getattr(getattr(function, "func", function), "__name__", getattr(function, "name", "function"))
    routines = {}
    for arch in chosen_archs(archs, gpu.default_arch):
        options = {"arch": arch.name} if _takes_arch(function) else {}
        routines[arch.name] = trace(name, function, args, options)
    write_function(path, name, routines)


def _takes_arch(function: Callable[..., Any]) -> bool:
    with contextlib.suppress(ValueError):  # a builtin has no signature
        return "arch" in inspect.signature(function).parameters
    return False


def trace(name: str, function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Routine:
    if bad := [arg for arg in args if not isinstance(arg, torch.Tensor | Number)]:
        raise LaunchError(
            f"cannot export {name}: pass torch tensors and numbers, not {type(bad[0]).__name__}"
        )
    # They are on the CPU, so that the library takes none of its shortcuts to a GPU. No page is ever touched.
    inputs = [
        torch.empty_strided(arg.shape, arg.stride(), dtype=arg.dtype, device="cpu")
        if isinstance(arg, torch.Tensor)
        else arg
        for arg in args
    ]
    recorder = _Recorder(name, inputs)
    token = _recording.set(recorder)
    try:
        with torch.no_grad(), _NoReading(name), recorder, intercepting(recorder.launch):
            result = function(*inputs, **options)
    finally:
        _recording.reset(token)
    if not recorder.launches:
        raise TraceError(f"cannot export {name}: it launches no kernel")
    described = [recorder.describe(value) for value in inputs]
    outputs = pytree.tree_map(recorder.describe, result)
    return Routine(described, recorder.buffers(), recorder.launches, outputs, recorder.checks)


def is_exporting() -> bool:
    return _recording.get() is not None


def keep_checks(flags: torch.Tensor, meanings: Sequence[tuple[bool, str]]) -> None:
    """An export in progress leaves it to the artifact to zero these flags, and to read them after a call."""
    if recorder := _recording.get():
        recorder.checks += [
            Check(recorder.describe(flags[n]), *meaning) for n, meaning in enumerate(meanings)
        ]


class _NoReading(TorchFunctionMode):
    def __init__(self, name: str) -> None:
        self.name = name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READERS and not is_tracing():
            raise TraceError(f"cannot export {self.name}: it reads a tensor's values, with {func.__name__}")
        return func(*args, **kwargs or {})


class _Recorder(TorchDispatchMode):
    """Memory that is neither an input nor allocated by the function is a constant."""

    def __init__(self, name: str, inputs: list[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.name, self._first = name, len(inputs)
        self.launches: list[Launch] = []
        self.checks: list[Check] = []
        self._numbers = {_key(t): index for index, t in enumerate(inputs) if isinstance(t, torch.Tensor)}
        self._allocated: set[StorageWeakRef] = set()
        self._storages: dict[StorageWeakRef, torch.UntypedStorage] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_tracing():  # a compiled function's first call; its launches come afterwards
            return func(*args, **kwargs or {})
        op = func.overloadpacket.__name__
        if not (func.is_view or op in _ALLOCATORS or op == "_unsafe_view") or op == "lift_fresh":
            raise TraceError(
                f"cannot export {self.name}: torch would compute {op}, but an artifact holds only kernels, "
                "views and empty tensors; use tc.compile(function).export, or else compute constants "
                "beforehand and use contiguous tensors"
            )
        if func.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):  # such as reshape, which may copy
            with self:
                return func.decompose(*args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if op in _ALLOCATORS:
            self._allocated.add(_key(result))
        return result

    def launch(self, kernel: Kernel, args: Sequence[Any]) -> None:
        self.launches.append(Launch(kernel, [self.describe(arg) for arg in args]))

    def describe(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        key = _key(value)
        if key not in self._numbers:
            if value.is_meta and key not in self._allocated:
                raise TraceError(f"cannot export {self.name}: it uses a meta tensor, which has no values")
            self._numbers[key] = self._first + len(self._storages)
            self._storages[key] = value.untyped_storage()
        layout = name_of(value.dtype), tuple(value.shape), value.stride()
        return View(self._numbers[key], *layout, int(value.storage_offset()) * value.itemsize)

    def buffers(self) -> list[int | bytes]:
        return [
            storage.nbytes() if key in self._allocated else _bytes_of(storage)
            for key, storage in self._storages.items()
        ]


def _bytes_of(storage: torch.UntypedStorage) -> bytes:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu().numpy().tobytes()


def _key(tensor: torch.Tensor) -> StorageWeakRef:
    """Unlike an address, it is not reused while we hold it, and empty tensors have different ones."""
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]
