"""Runs a function on stand-ins for its tensors, and lowers each ATen op that it calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from tirx_cuda.devices.device import Device
from tirx_cuda.errors import GraphError, LaunchError
from tirx_cuda.frontends import origin
from tirx_cuda.frontends.tensor.tensor import Tensor
from tirx_cuda.frontends.tracing import aten, compat, flex, library
from tirx_cuda.frontends.tracing.compat import FakeTensor, decomposition_table, pytree
from tirx_cuda.frontends.tracing.decompositions import DECOMPOSITIONS
from tirx_cuda.frontends.tracing.inputs import Inputs, OpsOnly, Shared
from tirx_cuda.frontends.tracing.memory import Memory, bytes_in
from tirx_cuda.frontends.tracing.refusals import ON_VALUES, refusal
from tirx_cuda.frontends.tracing.varying import SYMBOLIC, Varying, ours
from tirx_cuda.graph.node import Node
from tirx_cuda.runtime import custom_op


class Tracer(custom_op.LaunchMode):
    supports_higher_order_operators = True  # for `flex_attention`, and to refuse the others by name

    def __init__(self, device: Device, sharing: Mapping[int, Shared], varying: Varying) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory = Memory(device)
        self.inputs = Inputs(self.memory, sharing, varying)
        self.assertions: list[Node] = []  # a plan must compute them, though nothing reads them
        self._outermost: Any = None
        self._is_symbolic = bool(varying.symbols.hints)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        # With no autograd, composite ops such as `linear` and `softmax` arrive whole.
        with (
            torch.inference_mode(),
            compat.without_view_tracking(),
            compat.with_symbolic_ops() if self._is_symbolic else contextlib.nullcontext(),
            self.inputs.fake,
            self,
            OpsOnly(),
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, compat.HigherOrderOperator):
            if (name := func.__name__) == "flex_attention":
                return flex.lowered(
                    self.memory, self, *pytree.tree_map_only(torch.Tensor, self.inputs.standin, args)
                )
            raise refusal(f"cannot compile {name}: it holds functions", name in ("cond", "while_loop"))
        if func.namespace == "prim" or _name(func).startswith(
            ("aten.sym_", "aten.is_contiguous")
        ):  # a stand-in's own properties
            return func(*args, **kwargs or {})
        if self._outermost:
            return self._dispatch(func, args, kwargs or {})
        self._outermost = func
        try:
            with origin.replaying(origin.user_line()):
                return self._dispatch(func, args, kwargs or {})
        except (GraphError, LaunchError) as error:
            raise refusal(f"cannot compile {_name(func)}: {error}") from None
        except compat.ON_VALUES:
            raise refusal(f"cannot compile {_name(func)}: {ON_VALUES}", True) from None
        except compat.UNSUPPORTED:
            raise refusal(f"cannot compile {_name(func)}: there is no lowering for it") from None
        finally:
            self._outermost = None

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = _name(func).removeprefix("aten.")
        if name in ("lift_fresh", "lift_fresh_copy") and not isinstance(args[0], FakeTensor):
            return self._literal(func, args[0])
        args, kwargs = pytree.tree_map_only(torch.Tensor, self.inputs.standin, (args, kwargs))
        args, kwargs = pytree.tree_map_only(torch.device, self.inputs.placed, (args, kwargs))
        written = [argument for argument in compat.schema_of(func).arguments if argument.is_write]
        outs = [argument.name for argument in written if argument.is_out]
        if name == "tirx_cuda.launch":
            func(*args)
            return library.launch(self.memory, *args)
        if name in ("set_", "shallow_copy_data_"):
            raise GraphError("it replaces a tensor's .data; use copy_()")
        if name == "_assert_async":
            return self._assert(*args)
        if name.startswith("as_strided") and func is self._outermost:
            self.inputs.check_restriding(func, args, kwargs)
        if not outs and (_lowering(name) or name in aten.FACTORIES):
            return self._lower(func, name, args, kwargs, bool(written))
        if compat.is_composite(func):
            with self, compat.with_plain_recurrences() if name == "lstm" else contextlib.nullcontext():
                return DECOMPOSITIONS.get(func, func.decompose)(*args, **kwargs)
        if func.is_view or name in aten.VIEWS:
            result = func(*args, **kwargs)
            if any(x.is_neg() or x.is_complex() for x in pytree.tree_leaves(result)):
                raise self._missing(func)
            return result
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise GraphError("it draws random numbers; draw outside it, or for dropout, call eval() first")
        if func.namespace != "aten" and func not in decomposition_table:
            raise self._missing(func)
        if written and (outs or name.endswith("_")):
            return self._mutate(func, name, args, kwargs, outs)
        return self._decompose(func, args, kwargs)

    def _assert(self, condition: torch.Tensor, message: str = "an assertion failed") -> None:
        holds = self.memory.read(condition).bool()
        self.assertions.append(holds._checked(holds, 0, message)._node)

    def _missing(self, func: Any) -> GraphError:
        part = "it" if func is self._outermost else f"{_name(func)}, which it needs"
        return GraphError(f"there is no lowering for {part}")

    def _decompose(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if isinstance(result, (int, float, *SYMBOLIC)):  # such as a literal's item()
            return result
        if not (decomposition := DECOMPOSITIONS.get(func) or decomposition_table.get(func)):
            raise self._missing(func)
        with self:
            parts = decomposition(*args, **kwargs)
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
        values = _lowering(name)(first, *self._lazy(args[1:]), **self._lazy(kwargs))
        return result if writes else self._bind(result, values)

    def _mutate(self, func: Any, name: str, args: Any, kwargs: Any, outs: list[str]) -> Any:
        """An op that works in place, or has `out=`, is the plain op and then a write."""
        plain: Any = getattr(torch.ops.aten, name if outs else name[:-1], None)
        first = compat.schema_of(func).arguments[0].name
        schemas = compat.schemas_of(plain) if plain else ()
        if not any(x.arguments and x.arguments[0].name == first for x in schemas):
            raise self._missing(func)
        with self:
            results = plain(*args, **{key: value for key, value in kwargs.items() if key not in outs})
        values, targets = self._lazy(results), pytree.tree_leaves([kwargs[key] for key in outs] or args[0])
        sizes = list(map(bytes_in, targets))
        result = func(*args, **kwargs)
        for target, size, value in zip(targets, sizes, pytree.tree_leaves(values), strict=True):
            if size == bytes_in(target):
                self.memory.target(target).set(value)
            elif size or self.memory.held(target).storage.is_bound:
                raise GraphError("it would resize its `out`; pass one of the right shape")
            else:
                self.memory.bind(target, value)
        return result

    def _literal(self, func: Any, data: torch.Tensor) -> Any:
        """What `torch.tensor` made."""
        result = func(data)
        with compat.outside_modes():
            number = data.item() if data.numel() == 1 and not data.is_meta else None
            data = data if data.is_meta else data.to(self.memory.device.memory)
        if number is None:
            return self._bind(result, self.memory.read(self.inputs.add(data)))
        return self._bind(result, aten.filled(self.memory.blank(result), number))

    def _lazy(self, tree: Any) -> Any:
        return pytree.tree_map(
            lambda x: self.memory.read(x) if isinstance(x, torch.Tensor) else ours(x), tree
        )

    def _bind(self, result: Any, values: Tensor | tuple[Tensor, ...]) -> Any:
        for standin, value in zip(pytree.tree_leaves(result), pytree.tree_leaves(values), strict=True):
            if standin is not None:
                self.memory.bind(standin, value if ours(standin.numel()) else self.memory.blank(standin))
        return result


@functools.cache
def _lowering(name: str) -> Any:
    return aten.LOWERINGS.get(name) or library.lowering(name)


def _name(func: Any) -> str:
    return str(func.overloadpacket)
