"""torch's functions on marked tensors. The mark passes from an op's inputs to its results.

So `.cuda()` and `.cpu()` copy exactly when they would with a GPU, and the program is told the device that it
expects.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from tirx_cuda.emulation import patches
from tirx_cuda.emulation.dlpack import to_dlpack
from tirx_cuda.emulation.marks import CUDA, expose, is_cuda, is_marked, mark, marked, storage_of
from tirx_cuda.runtime import allocations

_Tensor = torch.Tensor
_ANSWERS: dict[Any, Any] = {
    _Tensor.device.__get__: CUDA,
    _Tensor.is_cuda.__get__: True,  # type: ignore[attr-defined]
    _Tensor.is_cpu.__get__: False,  # type: ignore[attr-defined]
    _Tensor.get_device: 0,
    _Tensor.__dlpack_device__: (torch.utils.dlpack.DLDeviceType.kDLCUDA, 0),
}
_MOVES = (_Tensor.to, _Tensor.cuda, _Tensor.cpu, _Tensor.type_as)
_ALIASING = (torch.as_tensor, torch.asarray)
_BACKWARD = (_Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_NARROW_SUMS = (torch.layer_norm, torch.nn.functional.layer_norm)  # the CPU sums their gradients in 16 bits
_PRODUCTS = (torch.mm, torch.bmm, torch.addmm, torch.baddbmm)  # the CPU has no `out_dtype` for them
_ONLY_PARSING = (torch.device, torch._C._nn._parse_to)

_noted: ContextVar[dict[str, None] | None] = ContextVar("torch_ops", default=None)


def _tensors(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], float):
            yield from _tensors(value)


def _in_float32(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """As on a GPU, the result and each gradient are rounded once."""

    def widened(value: Any) -> Any:
        is_narrow = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
        return value.float() if is_narrow else value

    dtype = kwargs.pop("out_dtype", None) or (args[0] if args else kwargs["input"]).dtype
    return func(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()}).to(dtype)


@contextlib.contextmanager
def noting_ops() -> Iterator[dict[str, None]]:
    """Its keys are the program's calls of torch for which a GPU would run a kernel."""
    token = _noted.set(noted := dict[str, None]())
    try:
        yield noted
    finally:
        _noted.reset(token)


def _is_work(func: Any, inputs: list[torch.Tensor], result: Any) -> bool:
    name = getattr(func, "__name__", "")
    if (
        "empty" in name
        or name == "requires_grad_"
        or "tirx_cuda" in str(getattr(func, "_qualified_op_name", func))
    ):
        return False
    storages = [storage_of(tensor) for tensor in inputs]
    is_new = any(all(storage_of(tensor) is not old for old in storages) for tensor in _tensors([result]))
    return (
        is_new
        or name.startswith(("__setitem", "__iadd", "__imul"))
        or (name[-2:] != "__" and name.endswith("_"))
    )


class _Mode(TorchFunctionMode):
    is_in_backward = False  # autograd makes gradients where no mode sees it

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if torch.compiler.is_compiling():  # a graph is traced for the CPU, where its tensors are
            if is_cuda(kwargs.get("device")):
                kwargs["device"] = "cpu"
            return func(*args, **kwargs)
        if func in _ONLY_PARSING:
            return func(*args, **kwargs)
        if func in _ANSWERS and self._is_on_gpu(args[0]):
            if patches.is_program(sys._getframe(1)):
                return _ANSWERS[func]
            return allocations.DEVICE if _ANSWERS[func] is CUDA else func(*args, **kwargs)
        if func is _Tensor.__dlpack__ and self._is_on_gpu(args[0]) and patches.is_program(sys._getframe(1)):
            return to_dlpack(args[0])
        if func in _MOVES:
            return self._move(func, args, kwargs, patches.package_of(sys._getframe(1)) == "tirx_cuda")
        if func is _Tensor.data_ptr and patches.is_program(sys._getframe(1)):
            expose(args[0])
        if func is _Tensor.pin_memory:
            return args[0].clone()
        if func is _Tensor.record_stream:
            return None
        return self._compute(func, types, args, kwargs, patches.package_of(sys._getframe(1)) == "tirx_cuda")

    def _is_on_gpu(self, tensor: torch.Tensor) -> bool:
        return is_marked(tensor) or (self.is_in_backward and storage_of(tensor) is not None)

    def _compute(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any], is_ours: bool) -> Any:
        inputs = list(_tensors((*args, *kwargs.values())))
        device = kwargs.get("device")
        if device is None and func in _device._device_constructors() and not (inputs and func in _ALIASING):
            device = _device.CURRENT_DEVICE
        on_gpu = any(map(self._is_on_gpu, inputs)) if device is None else is_cuda(device)
        if on_gpu and device is not None:
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        result = self._call(func, types, args, kwargs, on_gpu)
        if func in _ALIASING and device is not None:  # which may share a tensor's or an array's memory
            data = args[0] if args else None
            if on_gpu != (isinstance(data, torch.Tensor) and is_marked(data)):
                result = result.clone()
        if on_gpu and not is_ours and (noted := _noted.get()) is not None and _is_work(func, inputs, result):
            noted[func.__name__] = None
        if on_gpu:
            on_host = [storage_of(tensor) for tensor in inputs if not is_marked(tensor)]
            for tensor in _tensors([result]):
                if not any(storage_of(tensor) is storage for storage in on_host):  # as for `host.copy_(x)`
                    mark(tensor)
        return result

    def _call(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any], on_gpu: bool) -> Any:
        """A mode is off inside a call, but a backward pass and a custom op go back into the program."""
        if on_gpu and (func in _NARROW_SUMS or (func in _PRODUCTS and kwargs.keys() == {"out_dtype"})):
            return _in_float32(func, args, kwargs)
        name = getattr(func, "_qualified_op_name", None) or getattr(func, "_name", "")
        is_custom = isinstance(name, str) and "::" in name and not name.startswith(("aten:", "tirx_cuda:"))
        redispatch: Callable[..., Any] | None = getattr(torch.overrides, "redispatch_function", None)
        if not (on_gpu and redispatch and (is_custom or func in _BACKWARD)):
            return func(*args, **kwargs)
        with self, patches.replaced(self, is_in_backward=self.is_in_backward or not is_custom):
            return redispatch(func, types, args, kwargs)

    def _move(self, func: Any, args: Any, kwargs: dict[str, Any], is_ours: bool) -> Any:
        tensor, *rest = args
        named = [kwargs.get(name) for name in ("device", "other", "tensor")]
        places = (x for x in (*rest[:1], *named) if isinstance(x, int | str | torch.device | torch.Tensor))
        place = next(places, None)
        if func in (_Tensor.cuda, _Tensor.cpu):
            wanted = func is _Tensor.cuda and is_cuda("cuda" if place is None else place)
            func, rest, kwargs = (
                _Tensor.to,
                ["cpu"],
                {k: v for k, v in kwargs.items() if k == "memory_format"},
            )
        elif place is None or isinstance(place, torch.Tensor):
            wanted = self._is_on_gpu(tensor if place is None else place)
        elif (wanted := is_cuda(place)) and "device" in kwargs:
            kwargs["device"] = "cpu"
        elif wanted:
            rest[0] = "cpu"
        result = func(tensor, *rest, **kwargs)
        if result is tensor:
            if wanted == self._is_on_gpu(tensor) or is_ours:  # to our code, both are the same memory
                return tensor
            result = tensor.clone()
        return mark(result) if wanted else result


def _restore(storage: Any, location: str) -> Any:
    """Puts a storage on the emulated GPU, for `torch.load`."""
    if not (location.startswith("cuda") and is_cuda(location)):
        return None
    marked.add(storage)
    return storage


@contextlib.contextmanager
def installed() -> Iterator[None]:
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    if any(isinstance(mode, _Mode) for mode in modes):
        yield
        return
    devices = sorted(
        [(0, lambda _: None, _restore), *torch.serialization._package_registry], key=lambda x: x[0]
    )
    with _Mode(), patches.replaced(torch.serialization, _package_registry=devices):
        yield
