"""Runs a function on stand-ins for its tensors, and lowers each ATen op that it calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch._subclasses import fake_tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tirx_cuda.devices.device import Device
from tirx_cuda.errors import GraphError, LaunchError
from tirx_cuda.frontends.tensor import core
from tirx_cuda.frontends.tensor.promotion import dtype_name
from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.frontends.tracing import aten, library
from tirx_cuda.frontends.tracing.memory import Memory, span_of
from tirx_cuda.frontends.tracing.refusals import refusal, user_line
from tirx_cuda.graph import build
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.runtime import custom_op
from tirx_cuda.runtime.kernel import intercepting

_LOWERINGS = aten.LOWERINGS | library.LOWERINGS
_READERS = {"numpy", "tolist", "data_ptr", "__array__", "__dlpack__"}  # they reach memory without an op
_ON_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)

# Torch would log an error in the user's shapes, with its own traceback, before raising it.
fake_tensor.log.addFilter(lambda _: core.origin.get() is None)


class Shared(NamedTuple):
    """Where a tensor lies in memory that it shares with others, counted in elements."""

    first: int  # the number of the tensor that starts lowest
    offset: int
    span: int


class Tracer(TorchDispatchMode):
    """Tensors are numbered as they are met: the arguments, and then those that the function closes over."""

    supports_higher_order_operators = True  # so as to refuse them by name

    def __init__(self, device: Device, sharing: Mapping[int, Shared]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory = Memory(device)
        self.tensors: list[torch.Tensor] = []
        self.standins: list[torch.Tensor] = []
        self.sources: dict[Node, int] = {}  # the tensor at which each starts
        self.assertions: list[Node] = []  # a plan must compute them, though nothing reads them
        self._sharing = sharing
        self._bases: dict[int, torch.Tensor] = {}
        self._captured: dict[int, torch.Tensor] = {}
        self._outermost: Any = None
        self._fake = fake_tensor.FakeTensorMode(allow_fallback_kernels=False)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # With no autograd, composite ops such as `linear` and `softmax` arrive whole.
        with torch.inference_mode(), self._fake, self, _NoReading(), intercepting(custom_op.call):
            yield

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        """A stand-in for one more input."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            raise GraphError("a tensor is sparse, nested or lazily negated; pass a plain one")
        number, dtype = len(self.tensors), dtype_name(tensor.dtype)
        first, offset, span = self._sharing.get(number) or (number, 0, span_of(tensor))
        with torch._C.DisableTorchFunction():
            is_aligned = (tensor.data_ptr() - offset * tensor.itemsize) % 16 == 0
        with torch.inference_mode(), self._fake:
            if first not in self._bases:
                self._bases[first] = torch.empty(span, dtype=tensor.dtype, device=self._placed(tensor.device))
                is_whole = tensor.is_contiguous() and tensor.numel() == span
                source = build.source(tuple(tensor.shape) if is_whole else (span,), dtype, None, is_aligned)
                self.sources[source] = first
                self.memory.declare(self._bases[first], source)
            self.standins.append(self._bases[first].as_strided(tensor.shape, tensor.stride(), offset))
        self.tensors.append(tensor)
        return self.standins[-1]

    def standin(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, fake_tensor.FakeTensor):
            return tensor
        if id(tensor) not in self._captured:
            self._captured[id(tensor)] = self.add(tensor)
        return self._captured[id(tensor)]

    def _placed(self, device: torch.device) -> torch.device:
        return self.memory.device.memory if device.type == "meta" else device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, torch._ops.HigherOrderOperator):
            raise refusal(
                f"cannot compile {func.name()}: it holds functions", func.name() in ("cond", "while_loop")
            )
        if func.namespace == "prim":  # a stand-in's own properties
            return func(*args, **kwargs or {})
        if self._outermost:
            return self._dispatch(func, args, kwargs or {})
        token, self._outermost = core.origin.set(user_line()), func
        try:
            return self._dispatch(func, args, kwargs or {})
        except (GraphError, LaunchError) as error:
            raise refusal(f"cannot compile {_name(func)}: {error}") from None
        except _ON_VALUES:
            why = "it makes a shape, a branch or a Python number depend on a tensor's values"
            raise refusal(f"cannot compile {_name(func)}: {why}; try torch.where", True) from None
        except (fake_tensor.UnsupportedOperatorException, NotImplementedError):
            raise refusal(f"cannot compile {_name(func)}: there is no lowering for it") from None
        finally:
            core.origin.reset(token)
            self._outermost = None

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = _name(func).removeprefix("aten.")
        if name in ("lift_fresh", "lift_fresh_copy") and not isinstance(args[0], fake_tensor.FakeTensor):
            return self._literal(func, args[0])
        args, kwargs = pytree.tree_map_only(torch.Tensor, self.standin, (args, kwargs))
        args, kwargs = pytree.tree_map_only(torch.device, self._placed, (args, kwargs))
        written = [argument for argument in func._schema.arguments if argument.is_write]
        outs = [argument.name for argument in written if argument.is_out]
        if name == "tirx_cuda.launch":
            func(*args)
            return library.launch(self.memory, *args)
        if name == "_assert_async":
            holds = self.memory.read(args[0]).bool()
            return self.assertions.append(holds._checked(holds, 0, (*args, "an assertion failed")[1])._node)
        if name.startswith("as_strided") and func is self._outermost:
            self._check_restriding(func, args, kwargs)
        if not outs and (name in _LOWERINGS or name in aten.FACTORIES):
            return self._lower(func, name, args, kwargs, bool(written))
        if func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs)
        if func.is_view or name in aten.VIEWS:
            result = func(*args, **kwargs)
            if any(x.is_neg() or x.is_complex() for x in pytree.tree_leaves(result)):
                raise self._missing(func)
            return result
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise GraphError("it draws random numbers; for a module's dropout, call eval() first")
        if func.namespace != "aten" and func not in decomposition_table:
            raise self._missing(func)
        if written and (outs or name.endswith("_")):
            return self._mutate(func, name, args, kwargs, outs)
        return self._decompose(func, args, kwargs)

    def _check_restriding(self, func: Any, args: Any, kwargs: Any) -> None:
        """An input's stand-in has only the memory that the input spans, counted from its first element."""
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
        storage = self.memory.held(args[0]).storage
        reach = Layout(tuple(given["size"]), tuple(given["stride"]), args[0].storage_offset()).reach[1]
        is_outside = 0 not in given["size"] and reach >= storage.node.size
        if storage.is_bound and (given.get("storage_offset") is not None or is_outside):
            raise GraphError("on an input it can have no storage_offset, and cannot reach past the end")

    def _missing(self, func: Any) -> GraphError:
        part = "it" if func is self._outermost else f"{_name(func)}, which it needs"
        return GraphError(f"there is no lowering for {part}")

    def _decompose(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if isinstance(result, int | float):  # such as a literal's item()
            return result
        with self:
            parts = (
                decomposition_table[func](*args, **kwargs) if func in decomposition_table else NotImplemented
            )
        if parts is NotImplemented:
            raise self._missing(func)
        return self._bind(result, self._lazy(parts))

    def _lower(self, func: Any, name: str, args: Any, kwargs: Any, writes: bool) -> Any:
        result = func(*args, **kwargs)
        if name in aten.FACTORIES:
            self._bind(result, aten.FACTORIES[name](self.memory.blank(result), *self._lazy(args)))
            if "empty" in name:
                self.memory.unwritten.add(self.memory.held(result).storage.node)
            return result
        first = self.memory.target(args[0]) if writes else self._lazy(args[0])
        values = _LOWERINGS[name](first, *self._lazy(args[1:]), **self._lazy(kwargs))
        return result if writes else self._bind(result, values)

    def _mutate(self, func: Any, name: str, args: Any, kwargs: Any, outs: list[str]) -> Any:
        """An op that works in place, or has `out=`, is the plain op and then a write."""
        plain = getattr(torch.ops.aten, name if outs else name[:-1], None)
        first = func._schema.arguments[0].name
        if plain is None or all(x.arguments[0].name != first for x in plain._schemas.values() if x.arguments):
            raise self._missing(func)
        with self:
            results = plain(*args, **{key: value for key, value in kwargs.items() if key not in outs})
        values, targets = self._lazy(results), pytree.tree_leaves([kwargs[key] for key in outs] or args[0])
        sizes = [target.untyped_storage().nbytes() for target in targets]
        result = func(*args, **kwargs)
        for target, size, value in zip(targets, sizes, pytree.tree_leaves(values), strict=True):
            if size == target.untyped_storage().nbytes():
                self.memory.target(target).set(value)
            elif size or self.memory.held(target).storage.is_bound:
                raise GraphError("it would resize its `out`; pass one of the right shape")
            else:
                self.memory.bind(target, value)
        return result

    def _literal(self, func: Any, data: torch.Tensor) -> Any:
        """What `torch.tensor` made."""
        result = func(data)
        with _disable_current_modes():
            number = data.item() if data.numel() == 1 and not data.is_meta else None
            data = data if data.is_meta else data.to(self.memory.device.memory)
        if number is None:
            return self._bind(result, self.memory.read(self.add(data)))
        return self._bind(result, aten.filled(self.memory.blank(result), number))

    def _lazy(self, tree: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, self.memory.read, tree)

    def _bind(self, result: Any, values: Tensor | tuple[Tensor, ...]) -> Any:
        for standin, value in zip(pytree.tree_leaves(result), pytree.tree_leaves(values), strict=True):
            if standin is not None:
                self.memory.bind(standin, value if standin.numel() else self.memory.blank(standin))
        return result


class _NoReading(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READERS and getattr(args[0], "constant", None) is None:
            raise refusal(f"cannot compile {name}(): it reads a tensor's values", data_dependent=True)
        return func(*args, **kwargs or {})


@functools.cache
def _name(func: Any) -> str:
    return str(func.overloadpacket)
