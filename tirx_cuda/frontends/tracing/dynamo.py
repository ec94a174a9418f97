"""Has Dynamo follow one call, with none of `torch.compile`'s caches, limits or fallbacks.

Like compat.py, it uses torch's private interfaces.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import logging
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import fx
from torch._dynamo import convert_frame, exc, guards, source, symbolic_convert, utils, variables
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr as function_modes

from tirx_cuda.errors import Error, GraphError, LaunchError
from tirx_cuda.frontends import origin
from tirx_cuda.frontends.tracing import compat
from tirx_cuda.frontends.tracing.gaps import Gaps
from tirx_cuda.frontends.tracing.refusals import ON_VALUES, refusal

_LOGGING = ("debug", "info", "warning", "error", "exception", "critical", "log")
_SETTINGS = {
    # A trace is for one set of shapes and numbers.
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": False,
    "specialize_float": True,
    "specialize_int": True,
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
# Dynamo's words for mistakes in the function, and what Python would raise.
_MISTAKES: dict[str, type[Exception]] = {
    "assertion failed": AssertionError,
    "failed to find name": NameError,
    "failed to bind arguments": TypeError,
    "TypeError when making fake": TypeError,
}
_UNKNOWN = re.compile(r"trace the builtin `(<unknown module>\.)?(.*?)\.`|marked that the function `(.*?)`")
_ON_VALUES = re.compile(r"data.dependent|dynamic shape|tolist|argument types \[[^]]*'Tensor'", re.IGNORECASE)


class Followed(NamedTuple):
    module: fx.GraphModule | None  # None if no op was called
    holds: Callable[[Any], bool]  # of a call: whether all that was read is still the same
    with_graph: Callable[[Callable[..., Any]], Callable[..., Any]]  # the bytecode, calling this for the graph


def _frame(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def follow(call: Any, memory: str, is_for_export: bool) -> Followed:
    """`call` has the locals of `_frame`. `memory` is the kind of device that meta tensors stand for."""
    scope: dict[str, Any] = {"__name__": __name__, "__builtins__": vars(builtins)}  # Dynamo adds to it
    frame = types.FunctionType(_frame.__code__, scope)
    reads = _Reads()
    settings = _SETTINGS | {"side_effect_replay_policy": "error" if is_for_export else "silent"}
    with (
        convert_frame.compile_lock,
        torch._dynamo.config.patch(settings),
        torch._functorch.config.patch(fake_tensor_prefer_device_type=memory),
        utils.get_metrics_context(),
        utils.dynamo_timed("fullgraph_capture"),
        mock.patch.object(VariableBuilder, "_wrap", lambda builder, value: reads.wrap(builder, value)),
        mock.patch.object(_Inlining, "get_globals_source_and_value", lambda tx, name: reads.named(tx, name)),
        origin.replaying(origin.user_line()),
        _explaining(),
    ):
        with compat.outside_modes(), function_modes:
            found = convert_frame.fullgraph_capture(frame, (), dict(call))
        output, backend = found.graph_capture_output, found.backend_input
        checks = _Guards(frame.__code__, output.output_graph)
    gaps = Gaps(reads.objects, set(output.traced_code), reads.results)
    reads.objects.clear()
    module, code = (backend.graph_module if backend else None), output.bytecode
    if is_for_export and module and any(map(_is_random, module.graph.nodes)):
        raise refusal("cannot export a function that draws random numbers; pass them as arguments")
    has_signs = _signs_guard(reads.zeros, scope)
    names = [backend.backend_id] if backend else []
    return Followed(
        module,
        lambda call: checks.check(call) and gaps.hold() and has_signs(call),
        lambda graph: types.FunctionType(code, scope | dict.fromkeys(names, graph)),
    )


def _is_random(node: fx.Node) -> bool:
    return isinstance(getattr(node.meta.get("grapharg"), "source", None), source.RandomValueSource)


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
        if value is torch.backends.mha.get_fastpath_enabled:  # that path is one op, which we cannot lower
            return variables.UserFunctionVariable(lambda: False)  # type: ignore[arg-type]
        found: Any = _dynamo_wrap(builder, value)
        if isinstance(value, functools._lru_cache_wrapper) and type(found) in _Cached.__bases__:
            builder.install_guards(guards.GuardBuilder.ID_MATCH)
            return _Cached(value, self.results, source=found.source)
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
    def can_reorder_logs(fn: Any, args: Any, kwargs: Any) -> bool:
        return _are_known(*kwargs.values())


_REPLACED: dict[type, Any] = {
    variables.NumpyVariable: _NumPyFunction,
    variables.misc.DebuggingVariable: _Printing,
}


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    """Turns Dynamo's errors into the function's own, or into refusals at the user's line."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Dynamo does not know how to trace")  # the refusal will say
            yield
    except Exception as error:
        stack = [(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()]
        with origin.replaying(place := origin.innermost(stack)):
            explained = _explained(error)
        explained.__suppress_context__ = True
        if isinstance(explained, Error):
            raise explained from None
        file, _, line = place.rpartition(":")  # which never ran, and so is in no traceback yet
        code = compile("raise error", file, "exec").replace(co_firstlineno=int(line), co_name="<compiled>")
        exec(code, {"error": explained})


def _explained(error: BaseException) -> BaseException:
    text, causes = str(error), [error]
    while isinstance(causes[-1], exc.TorchDynamoException) and (
        x := causes[-1].__cause__ or causes[-1].__context__
    ):
        causes.append(x)
    first = causes[-1]
    if re.search(r"\bSym(Int|Float|Bool)\b", text):  # every size is known, so a symbol is a tensor's value
        return refusal(f"cannot compile this call: {ON_VALUES}", data_dependent=True)
    context = text.partition("Developer debug context: ")[2].partition("\n")[0]
    if observed := [x for x in causes if isinstance(x, exc.ObservedException)]:
        return _raised(observed[0], context.removeprefix("raised exception "))
    explanation = text.partition("Explanation: ")[2].partition("\n")[0].rstrip(". ")
    for words, kind in _MISTAKES.items():
        if words in text.partition("\n")[0]:
            return kind(context if kind is TypeError else explanation if kind is NameError else "")
    if isinstance(error, exc.TorchRuntimeError) and not isinstance(first, compat.UNSUPPORTED):
        is_ours = isinstance(first, GraphError | LaunchError) or "no fake impl" in str(first)
        return refusal(f"cannot compile this call: {first}") if is_ours else first
    if effects := re.search(r"side effects happened.*double check: (.*)", text):
        return refusal(f"cannot export a function that changes Python's state: {effects[1]}")
    if not isinstance(error, exc.TorchDynamoException | AssertionError):
        return error
    if _ON_VALUES.search(text.partition("Hint:")[0]):
        return refusal(f"cannot compile this call: {ON_VALUES}", data_dependent=True)
    if message := re.search(r"User-inserted graph break. Message: (.*)", text):
        return refusal(message[1])
    if "inplace view" in explanation:
        return refusal("cannot compile this call: it changes an input's shape or strides in place")
    if unknown := _UNKNOWN.search(text):
        explanation = f"it calls {unknown[2] or unknown[3]}, whose results cannot be guarded"
    return refusal(
        f"cannot compile this call: {explanation or text.splitlines()[0]}. Move it out of the function, or "
        "use torch.compile(backend='tirx_cuda'), which runs such code between its graphs"
    )


def _raised(observed: BaseException, described: str) -> BaseException:
    """The exception that the function itself raises, of which Dynamo keeps only the class and the `repr`."""
    kinds = [kind for kind, its in exc.observed_exception_map.items() if its is type(observed)]
    try:
        args = ast.literal_eval(f"[{described.partition('(')[2][:-1]}]")
    except (SyntaxError, ValueError):
        args = [described]
    try:
        return kinds[0](*args)
    except (LookupError, TypeError):
        return refusal(f"the function raises {described}")
