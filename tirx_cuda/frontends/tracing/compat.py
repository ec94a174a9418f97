"""Every use that the tracer makes of torch's private interfaces, which move between releases."""

from __future__ import annotations

import builtins
import collections
import contextlib
import functools
import logging
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dynamo import convert_frame, exc, guards, pgo, source, symbolic_convert, utils, variables
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex as with_batched_indexing
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr as function_modes
from torch._guards import TracingContext, tracing
from torch._ops import HigherOrderOperator
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tirx_cuda.frontends import origin
from tirx_cuda.frontends.tracing.decompositions import DECOMPOSITIONS
from tirx_cuda.frontends.tracing.gaps import Gaps
from tirx_cuda.frontends.tracing.refusals import refusal

__all__ = [
    "FakeTensor",
    "HigherOrderOperator",
    "TorchDispatchMode",
    "decomposition_table",
    "pytree",
    "with_batched_indexing",
]

# What an op on stand-ins raises if it needs their values, and if torch cannot say what it would give.
DependsOnValues = fake_tensor.DataDependentOutputException
ON_VALUES = (DependsOnValues, fake_tensor.DynamicOutputShapeException)
UNSUPPORTED = (fake_tensor.UnsupportedOperatorException, NotImplementedError)
DynamoError, OpFailed = exc.TorchDynamoException, exc.TorchRuntimeError
RaisedInside, RAISED_AS = exc.ObservedException, exc.observed_exception_map  # by the function that it follows
RESTARTS = exc.RestartAnalysis  # by which a backend has Dynamo follow a function again

set_grad_enabled = torch._C._set_grad_enabled  # as Dynamo's graphs call it
is_any_autocast_enabled = torch._C._is_any_autocast_enabled

# Torch would log an error in the user's shapes, with its own traceback, before raising it.
fake_tensor.log.addFilter(lambda _: not origin.is_replaying())


def fake_mode(environment: Any) -> AbstractContextManager[Any]:
    """Inside it, new tensors are stand-ins, whose sizes may be the symbols of a `shape_environment`."""
    return fake_tensor.FakeTensorMode(allow_fallback_kernels=False, shape_env=environment)


def with_symbolic_ops() -> AbstractContextManager[Any]:
    """Many ops find their result's shape in C++, which fixes each size, unless Python dispatches them."""
    return torch._C._EnablePythonDispatcher()


@contextlib.contextmanager
def with_plain_recurrences() -> Iterator[None]:
    """Torch's decomposition of `lstm` would give a CPU's layers to oneDNN, each as one op."""
    with convert_frame.compile_lock, mock.patch.object(torch._C, "_get_mkldnn_enabled", return_value=False):
        yield


def with_autograd(
    module: fx.GraphModule,
    examples: Sequence[Any],
    forward: Callable[[fx.Graph, list[bool]], Callable[..., Any]],
    backward: Callable[[fx.Graph], Callable[..., Any]],
) -> Callable[..., Any]:
    """AOTAutograd, while Dynamo's guards are still open. `forward` is also told which inputs are written."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch._aot_autograd.utils import make_boxed_func

    def of_forward(own: fx.GraphModule, _: Any) -> Any:
        inputs = TracingContext.get().fw_metadata.input_info  # type: ignore[union-attr]
        return make_boxed_func(forward(own.graph, [x.mutates_data for x in inputs]))

    compiler = aot_autograd(
        fw_compiler=of_forward,
        bw_compiler=lambda own, _: make_boxed_func(backward(own.graph)),
        keep_inference_input_mutations=True,
    )
    # As in eager, a graph may be kept for a second backward pass, which is outside autocast.
    with (
        torch._functorch.config.patch(donated_buffer=False, backward_pass_autocast="off"),
        with_plain_recurrences(),
    ):
        return compiler(module, list(examples))


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def shape_environment(owner: Any) -> Any:
    environment: Any = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    environment.tirx_cuda_owner = owner
    return environment


def new_symbol(environment: Any, hint: int | float, number: int) -> Any:
    place = source.LocalSource(f"symbol{number}")
    if isinstance(hint, float):
        symbol = environment.create_unspecified_symbol(hint, place, DimDynamic.DYNAMIC)
        return environment.create_symfloatnode(symbol, hint=hint, source=place)
    symbol = environment.create_symbol(hint, place, DimDynamic.DYNAMIC)
    return environment.create_symintnode(symbol, hint=hint, source=place)


def owner_of(symbolic: Any) -> Any:
    return symbolic.node.shape_env.tirx_cuda_owner


def formula_of(symbolic: Any) -> Any:
    return symbolic.node.expr


def hint_of(number: Any) -> Any:
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number


def guards_of(environment: Any) -> list[Any]:
    """What torch has assumed of its symbols, as sympy's conditions."""
    later = [x for checks in environment.deferred_runtime_asserts.values() for x in checks]
    return [guard.expr for guard in (*environment.guards, *later)]


def without_view_tracking() -> AbstractContextManager[Any]:
    """Even in inference mode, torch would tie a view of a real tensor to its base, and fail on a stand-in."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView))


def is_literal(tensor: torch.Tensor) -> bool:
    """Whether it is a stand-in whose one value torch knows."""
    return getattr(tensor, "constant", None) is not None


def outside_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes()


def address_of(tensor: torch.Tensor) -> int:
    """Unseen by a `TorchFunctionMode`."""
    with torch._C.DisableTorchFunction():
        return tensor.data_ptr()


def storage_key(tensor: torch.Tensor) -> object:
    """Equal for tensors that share a storage, and never reused for another."""
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def schema_of(op: Any) -> Any:
    return op._schema


def schemas_of(overloads: Any) -> Any:
    return overloads._schemas.values()


def is_composite(op: Any) -> bool:
    """Whether `op.decompose` gives it in terms of other ops."""
    return bool(op._can_decompose())


def example_of(node: fx.Node) -> Any:
    """Dynamo's or AOTAutograd's stand-ins for a node's value."""
    return node.meta.get("val", node.meta.get("example_value"))


# Having Dynamo follow one call, with none of `torch.compile`'s caches, limits or fallbacks.

_LOGGING = ("debug", "info", "warning", "error", "exception", "critical", "log")
_SETTINGS = {
    "assume_static_by_default": True,
    "allow_unspec_int_on_nn_module": True,  # such as a cache's position
    # By default Dynamo takes it that these never change.
    "assume_dunder_attributes_remain_unchanged": False,
    "skip_nnmodule_hook_guards": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    # These reach the graph, so that our tracer lowers them, or names the op that it cannot.
    "allow_rnn": True,
    "capture_dynamic_output_shape_ops": True,
    "capture_scalar_outputs": True,
    "reorderable_logging_functions": {print, warnings.warn},
    "ignore_logging_functions": {getattr(x, name) for x in (logging, logging.Logger) for name in _LOGGING},
}

_PURE = (np.prod, np.sum, np.mean, np.min, np.max, np.round, np.clip, np.float64, np.int64)  # and ufuncs
_SUBSTITUTES: dict[int, Any] = {  # by the id of a function of torch's
    id(torch.backends.mha.get_fastpath_enabled): lambda: False,  # that path is one op, which we cannot lower
    id(torch.backends.cudnn.is_acceptable): lambda _: False,  # a recurrent layer would repack its weights
    id(torch.gru_cell): DECOMPOSITIONS[torch.ops.aten.gru_cell.default],  # a GPU's has no stand-ins
}


class Followed(NamedTuple):
    holds: Callable[[Any], bool]  # of a call: whether all that was read is still the same
    with_graph: Callable[[Callable[..., Any]], Callable[..., Any]]  # the bytecode, calling this for the graph


def _frame(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def follow(
    call: Any, memory: str, history: Any, backend: Callable[..., Any], is_for_export: bool
) -> Followed:
    """`call` has the locals of `_frame`. `memory` is the kind of device that meta tensors stand for.

    `backend` is given the graph and its examples, if any op was called, and may add to the guards.
    With a `history`, which it adds to, the sizes and numbers that differ from those before are symbolic.
    """
    scope: dict[str, Any] = {"__name__": __name__, "__builtins__": vars(builtins)}  # Dynamo adds to it
    frame = types.FunctionType(_frame.__code__, scope)
    reads = _Reads()
    settings = _SETTINGS | {"side_effect_replay_policy": "error" if is_for_export else "silent"}
    settings |= dict.fromkeys(("specialize_float", "specialize_int"), history is None)
    settings["automatic_dynamic_shapes"] = history is not None
    with (
        convert_frame.compile_lock,
        utils.get_metrics_context(),  # outside our settings, which torch 2.11 cannot log
        torch._dynamo.config.patch(settings),
        torch._functorch.config.patch(fake_tensor_prefer_device_type=memory),
        mock.patch.object(pgo, "_CODE_STATE", new_history() if history is None else history),
        utils.dynamo_timed("fullgraph_capture"),
        mock.patch.object(VariableBuilder, "_wrap", lambda builder, value: reads.wrap(builder, value)),
        mock.patch.object(_Inlining, "get_globals_source_and_value", lambda tx, name: reads.named(tx, name)),
    ):
        with outside_modes(), function_modes:
            found = convert_frame.fullgraph_capture(frame, (), dict(call))
        output, given = found.graph_capture_output, found.backend_input
        if given:
            context = TracingContext(given.fake_mode)
            context.tensor_to_context = given.tensor_to_context
            with tracing(context), outside_modes():
                backend(given.graph_module, given.example_inputs)
        checks = _Guards(frame.__code__, output.output_graph)
    gaps = Gaps(reads.objects, set(output.traced_code), reads.results)
    reads.objects.clear()
    code = output.bytecode
    if is_for_export and any(name.startswith("__gen_rand_values") for name in code.co_names):
        raise refusal("cannot export a function that draws random numbers; pass them as arguments")
    has_signs = _signs_guard(reads.zeros, scope)
    names = [given.backend_id] if given else []
    return Followed(
        lambda call: checks.check(call) and gaps.hold() and has_signs(call),
        lambda graph: types.FunctionType(code, scope | dict.fromkeys(names, graph)),
    )


def new_history() -> Any:
    return collections.defaultdict(pgo.CodeState)


class _Guards(guards.CheckFunctionManager):
    def __init__(self, code: types.CodeType, output: Any) -> None:
        self._kept: list[object] = []
        super().__init__(code, output)
        self.check = self.guard_manager.root.check
        self.output_graph = None  # which holds the first call's tensors

    def id_ref(self, obj: object, *_: Any) -> int:
        """An object that is guarded by its id is kept, so that no other can come to have that id."""
        self._kept.append(obj)
        return id(obj)


_Inlining = symbolic_convert.InliningInstructionTranslator
_dynamo_wrap, _dynamo_named = VariableBuilder._wrap, _Inlining.get_globals_source_and_value


class _Globals:
    """Its attributes are the globals of code that is in no imported module."""


class _Reads:
    """What the function reads from outside."""

    def __init__(self) -> None:
        self.objects: list[Any] = []
        self.results: list[tuple[Callable[[], Any], Any]] = []  # of cached functions
        self.zeros: dict[str, Any] = {}  # by Python's words for where each is
        self._globals: dict[int, _Globals] = {}

    def named(self, tx: Any, name: str) -> tuple[Any, Any, Any]:
        """A global. Dynamo would guard that of whichever module has the same `__name__`, if any has."""
        space, module = tx.f_globals, tx.f_globals.get("__name__")
        if (
            module in sys.modules
            and getattr(symbolic_convert._import_module(module), "__dict__", None) is space
        ):
            return _dynamo_named(tx, name)
        owner = self._globals.setdefault(id(space), _Globals())
        owner.__dict__ = space
        place = source.GlobalSource(tx.output.install_global_by_id("___globals", owner))
        return owner, VariableBuilder(tx, place)(owner), source.AttrSource(place, name)

    def wrap(self, builder: Any, value: Any) -> Any:
        """What stands for an object while Dynamo runs. These are the cases where we differ from Dynamo."""
        self.objects.append(value)
        if _zeros_in(value):
            self.zeros[builder.source.name] = _zeros_in(value)
        if isinstance(value, np.integer | np.float16 | np.float32 | np.float64):  # a number, not a tensor
            builder.install_guards(guards.GuardBuilder.EQUALS_MATCH)
            return variables.ConstantVariable.create(value.item())
        if own := _SUBSTITUTES.get(id(value)):
            return variables.UserFunctionVariable(own)
        found: Any = _dynamo_wrap(builder, value)
        if isinstance(value, functools._lru_cache_wrapper) and isinstance(found, _Cached.__bases__):
            builder.install_guards(guards.GuardBuilder.ID_MATCH)
            return _Cached(value, self.results, source=builder.source)
        ours = _REPLACED.get(type(found))
        return ours(found.value, source=found.source) if ours else found


def _zeros_in(value: Any) -> list[str]:
    return [
        repr(x) for x in (value if type(value) in (tuple, list) else [value]) if type(x) is float and x == 0
    ]


def _signs_guard(zeros: dict[str, Any], scope: dict[str, Any]) -> Callable[[Any], bool]:
    """Dynamo's guards take -0.0 for 0.0. It is asked after them, so that each place exists."""
    read = eval(f"lambda L: [{', '.join(zeros)}]", {**guards._get_closure_vars(), "G": scope})
    signs = list(zeros.values())
    return lambda call: not signs or list(map(_zeros_in, read(call))) == signs


class _Cached(variables.functions.WrapperUserFunctionVariable):
    """Dynamo would look past the cache, whose result may be older, or may have been written since."""

    def __init__(self, function: Any, results: list[Any], **options: Any) -> None:
        super().__init__(function, "__wrapped__", **options)
        self._remember = results.append  # Dynamo would search a list among a variable's fields

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        named = {name: _key_of(x) for name, x in kwargs.items()}
        get = functools.partial(self.wrapper_obj, *map(_key_of, args), **named)
        self._remember((get, value := get()))
        return VariableBuilder(tx, source.GlobalSource(tx.output.install_global_by_id("___cached", value)))(
            value
        )


def _key_of(argument: Any) -> Any:
    """The object that a cache would be given."""
    if isinstance(argument, variables.UserDefinedObjectVariable) and argument.source:
        guards.install_guard(argument.source.make_guard(guards.GuardBuilder.ID_MATCH))
        return argument.value
    if not argument.is_python_constant():
        raise refusal("cannot compile a call of a cached function on a tensor, or on an object made here")
    return argument.as_python_constant()


def _are_known(*values: Any) -> bool:
    return all(x.is_python_constant() for x in values)


class _NumPyFunction(variables.NumpyVariable):
    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        """Python may branch on `np.prod(x.shape)`, so it stays a number."""
        is_pure = isinstance(self.value, np.ufunc) or self.value in _PURE
        if is_pure and not kwargs and _are_known(*args):
            result = self.value(*(x.as_python_constant() for x in args))
            if isinstance(result, np.bool_ | np.int64 | np.float64):
                return variables.ConstantVariable.create(result.item())
        return super().call_function(tx, args, kwargs)


class _Printing(variables.misc.DebuggingVariable):
    """It is called after the graph, with whatever it was given but keywords."""

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        return super().call_function(tx.output.root_tx, args, kwargs)  # an inlined frame would lose it

    @staticmethod
    def can_reorder_logs(*call: Any) -> bool:
        return _are_known(*call[-1].values())  # its keywords


_REPLACED: dict[type, Any] = {
    variables.NumpyVariable: _NumPyFunction,
    variables.misc.DebuggingVariable: _Printing,
}
