"""`export`: runs a function on stand-ins for its tensors, and keeps its launches instead of making them."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from tirx_cuda.dtypes import name_of
from tirx_cuda.errors import LaunchError, TraceError
from tirx_cuda.loader.routine import Check, Launch, Number, Routine, View
from tirx_cuda.runtime import gpu
from tirx_cuda.runtime.custom_op import LaunchMode, is_tracing
from tirx_cuda.runtime.export.constants import Read, used_part
from tirx_cuda.runtime.export.writing import Archs, Location, chosen_archs, write_function
from tirx_cuda.runtime.kernel import Kernel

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
        options = {"arch": arch.name} if takes_arch(function) else {}
        routines[arch.name] = trace(name, function, args, options)
    write_function(path, name, routines)


def takes_arch(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> bool:
    """Whether it has a parameter called `arch`, which these arguments leave open."""
    with contextlib.suppress(TypeError, ValueError):  # they do not fit, or a builtin has no signature
        signature = inspect.signature(function)
        given = signature.bind_partial(*args, **kwargs).arguments
        return "arch" in signature.parameters and "arch" not in given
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
        with torch.no_grad(), _NoReading(name), recorder:
            result = function(*inputs, **options)
    finally:
        _recording.reset(token)
    if not recorder.launches:
        raise TraceError(f"cannot export {name}: it launches no kernel")
    return recorder.routine(inputs, result)


def is_exporting() -> bool:
    return _recording.get() is not None


def keep_checks(flags: torch.Tensor, meanings: Sequence[tuple[bool, str]]) -> None:
    """An export in progress leaves it to the artifact to zero these flags, and to read them after a call."""
    if recorder := _recording.get():
        recorder.checks += [
            Check(recorder.describe(flags[n]), *meaning) for n, meaning in enumerate(meanings)
        ]


@contextlib.contextmanager
def reading_only(arguments: Sequence[Any], elements_read: Callable[[int], Any]) -> Iterator[None]:
    """Tells an export in progress that the launches inside read only some of these flat tensors.

    elements_read: from the place of a tensor among the arguments to a NumPy mask of its elements.
    """
    recorder = _recording.get()
    assert recorder is not None
    outer = recorder.declared
    constants = {n: x for n, x in enumerate(arguments) if recorder.is_constant(x)}
    for place, tensor in constants.items():
        recorder.reads[_key(tensor)].append(Read(recorder.view_of(tensor), elements_read(place)))
    recorder.declared = outer | set(map(_key, constants.values()))
    try:
        yield
    finally:
        recorder.declared = outer


class _NoReading(TorchFunctionMode):
    def __init__(self, name: str) -> None:
        self.name = name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READERS and not is_tracing():
            raise TraceError(f"cannot export {self.name}: it reads a tensor's values, with {func.__name__}")
        return func(*args, **kwargs or {})


class _Recorder(LaunchMode):
    """Memory that is neither an input nor allocated by the function is a constant."""

    def __init__(self, name: str, inputs: list[Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.name, self._first = name, len(inputs)
        self.launches: list[Launch] = []
        self.checks: list[Check] = []
        self._numbers = {_key(t): index for index, t in enumerate(inputs) if isinstance(t, torch.Tensor)}
        self.reads: dict[StorageWeakRef, list[Read]] = defaultdict(list)  # of each constant
        self.declared: set[StorageWeakRef] = set()  # the constants whose reads `reading_only` has given
        self._inputs = set(self._numbers)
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
        view = self.view_of(value)
        if self.is_constant(value):
            self.reads[_key(value)].append(Read(view, _key(value) not in self.declared))
        return view

    def is_constant(self, value: Any) -> bool:
        if not isinstance(value, torch.Tensor):
            return False
        return _key(value) not in self._inputs and _key(value) not in self._allocated

    def view_of(self, value: torch.Tensor) -> View:
        key = _key(value)
        if key not in self._numbers:
            if value.is_meta and key not in self._allocated:
                raise TraceError(f"cannot export {self.name}: it uses a meta tensor, which has no values")
            self._numbers[key] = self._first + len(self._storages)
            self._storages[key] = value.untyped_storage()
        layout = name_of(value.dtype), tuple(value.shape), value.stride()
        return View(self._numbers[key], *layout, int(value.storage_offset()) * value.itemsize)

    def routine(self, inputs: Sequence[Any], result: Any) -> Routine:
        described, outputs = list(map(self.describe, inputs)), pytree.tree_map(self.describe, result)
        buffers: list[int | bytes] = []
        starts: dict[int, int] = {}  # of each constant in its storage
        for key, storage in self._storages.items():
            if key in self._allocated:
                buffers.append(storage.nbytes())
            else:
                starts[self._numbers[key]], data = used_part(storage, self.reads[key])
                buffers.append(data)

        def moved(value: Any) -> Any:
            if not isinstance(value, View) or value.buffer not in starts:
                return value
            return replace(value, offset=value.offset - starts[value.buffer] if value.end else 0)

        launches = [replace(launch, args=list(map(moved, launch.args))) for launch in self.launches]
        return Routine(described, buffers, launches, pytree.tree_map(moved, outputs), self.checks)


def _key(tensor: torch.Tensor) -> StorageWeakRef:
    """Unlike an address, it is not reused while we hold it, and empty tensors have different ones."""
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]
