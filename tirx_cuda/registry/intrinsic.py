"""An intrinsic as a kernel meets it: something to call in TVMScript."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, Unpack, overload

import tvm_ffi
from tvm import ir
from tvm.script.ir_builder import IRBuilder

from tirx_cuda.errors import BuildError, OperandError, RegistrationError
from tirx_cuda.registry.arguments import to_ir
from tirx_cuda.registry.binding import example_arguments
from tirx_cuda.registry.codegen import Codegen
from tirx_cuda.registry.effects import Effect
from tirx_cuda.registry.reference import Options, Reference, Scenario, describe
from tirx_cuda.registry.types import Scalar, Written
from tirx_cuda.tvm_compat.nodes import calls_in, op_name, set_stamp, side_effects_in, to_expressions
from tirx_cuda.tvm_compat.parsing.objects import KernelValue, first_of
from tirx_cuda.tvm_compat.script import (
    allocate_registers,
    emit,
    expression_context,
    open_frames,
)

SomeFunction = TypeVar("SomeFunction", bound=Callable[..., Any])
SomeScenario = TypeVar("SomeScenario", bound=Scenario)


class Intrinsic:
    """A registered op. A kernel calls this object, or the same one under its name, as `T.cuda.x`."""

    # A higher layer's work, which the plugin supplies as it loads.
    _on_tensors: ClassVar[Callable[["Intrinsic", tuple[Any, ...], dict[str, Any]], Any]]

    def __init__(self, codegen: Codegen) -> None:
        functools.update_wrapper(self, codegen.definition, updated=())
        self._codegen = codegen
        self.__signature__ = codegen.signature.python  # for `help`: a kernel does not pass the `Arch`
        parameters = enumerate(codegen.signature.parameters or ())
        self._written = tuple((place, p.name) for place, p in parameters if isinstance(p.type, Written))

    @property
    def name(self) -> str:
        """The Op's name, such as `tirx.cuda.x`."""
        return self._codegen.name

    def __repr__(self) -> str:
        return f"<intrinsic {self.name}{self._codegen.signature}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        codegen, signature = self._codegen, self._codegen.signature
        has_tensor = any(hasattr(type(arg), "__dlpack__") for arg in (*args, *kwargs.values()))
        if has_tensor and codegen.backend == "cuda":  # so this is no kernel's call, but an op of a graph
            return self._on_tensors(args, kwargs)
        if (tile := first_of(KernelValue, [*args, *kwargs.values()])) is not None:
            return tile.lift(self._call_pure, *args, **kwargs)
        if not signature.is_typed and len(args) == 1 and isinstance(args[0], list | tuple | tvm_ffi.Array):
            return codegen(args[0])  # as what TVM's decorator returns is called
        with codegen.named_in_errors():
            if codegen.backend != "cuda":
                raise BuildError(
                    f"is registered for backend {codegen.backend!r}; only CUDA ops can be called"
                )
            if self._has_destinations(args):
                return self._call(to_ir(signature.in_ir, list(args)))
            values = signature.order(args, kwargs)
            if signature.parameters is None:
                return self._call(to_expressions(values))
            inputs = to_ir(signature.parameters, values)
            return self._call_for_results(inputs) if signature.results else self._call(inputs)

    @overload
    def reference(self, function: SomeFunction, /, **options: Unpack[Options]) -> SomeFunction: ...
    @overload
    def reference(self, /, **options: Unpack[Options]) -> Callable[[SomeFunction], SomeFunction]: ...
    def reference(self, function: Any = None, /, **options: Unpack[Options]) -> Any:
        """Decorate a NumPy function that says what the intrinsic computes, for `tc.check_intrinsic`.

        It takes the same parameters in order, with each operand as an array of shape (blocks, threads) and
        floats as float64. An array, a pair or a pointer's memory has one more axis. It returns the results,
        and changes in place what the intrinsic writes.

        cases: what to try for a type variable, an attribute, or the length of an array or a pointer's memory.
        domain: for an operand, a function from arbitrary samples to valid ones.
        ulps, rtol, atol: the error allowed before rounding. `atol` may be a function of the parameters.
        """

        def attach(function: Callable[..., Any]) -> Callable[..., Any]:
            with self._codegen.named_in_errors():
                reference = Reference.checked(self._codegen.signature, function, options)
            self._codegen.references[repr(reference.cases)] = reference
            return function

        return attach if function is None else attach(function)

    def scenario(self, function: SomeScenario) -> SomeScenario:
        """Decorate a test for `tc.check_intrinsic`, where one call alone would show nothing.

        It receives `run`, calls `run(prim_func, *args)` on CPU tensors, and asserts what they then hold.
        """
        if not callable(function):
            raise RegistrationError(f"{self.name}: a scenario is a function, not {function!r}")
        self._codegen.scenarios[describe(function)] = function
        return function

    def backward(self, function: SomeFunction) -> SomeFunction:
        """Decorate the tensor code that gives autograd its gradient, for calls on torch's tensors.

        It takes a gradient for each result and then the operands, with the attributes among them if it has
        a parameter for each. It returns a gradient for each operand, or None for one that has none.
        """
        signature = self._codegen.signature
        with self._codegen.named_in_errors():
            if not callable(function):
                raise RegistrationError(f"a backward is a function, not {function!r}")
            if self._written:
                raise RegistrationError("writes an operand, so it can have no backward; return that value")
            if signature.is_typed:
                signature.backward_parameters(function)
        self._codegen.backward = function
        return function

    def _call_pure(self, *args: Any, **kwargs: Any) -> Any:
        """Calls it on one element of a tile. Several threads may hold that, so it must be pure."""
        codegen, frame = self._codegen, open_frames()[-1]
        before, result = len(frame.stmts), self(*args, **kwargs)
        calls = [call for call in calls_in([result, *frame.stmts[before:]]) if op_name(call) == codegen.op]
        with codegen.named_in_errors():
            if self._written or any(codegen.preview(list(call.args)).effect > Effect.PURE for call in calls):
                raise OperandError(
                    "cannot be applied to tiles: it must be pure, and return its results. If it depends on "
                    "its operands alone, register it with pure=True"
                )
        return result

    def _has_destinations(self, args: tuple[Any, ...]) -> bool:
        """Whether the results' registers follow the inputs, as they do in a printed script."""
        signature = self._codegen.signature
        extra = args[len(signature.parameters or ()) :]
        return 0 < len(signature.results) == len(extra) and all(
            isinstance(e, tuple | ir.Tuple) for e in extra
        )

    def _call(self, args: list[ir.Expr]) -> ir.Call:
        codegen, signature = self._codegen, self._codegen.signature
        if not signature.declares_result:  # only the body knows
            result = codegen.preview(args).func_call.type
        else:
            value = codegen.bind(args).value if signature.variables else signature.value
            result = value.dtype.tvm if isinstance(value, Scalar) else "void"
        call = ir.Call(codegen.op, args, ret_ty=result)
        if not (codegen.origin.is_ours or IRBuilder.is_in_scope()):  # which stamps what it has built
            set_stamp(call, codegen.number)
        return call

    def _call_for_results(self, inputs: list[ir.Expr]) -> Any:
        """Emit the call as a statement that fills fresh registers, and return those."""
        codegen, results = self._codegen, self._codegen.signature.results
        context = expression_context()
        if context == "outside":
            raise OperandError("returns several values, so it can be called only inside a TVMScript kernel")
        stand_ins = example_arguments(codegen.signature)[len(inputs) :]
        operands = codegen.bind([*inputs, *stand_ins]).operands[-len(results) :]
        buffers = [allocate_registers(o.scalar.dtype.tvm, o.length or 1) for o in operands]
        args = [*inputs, *to_ir(results, buffers)]
        # Unless it is indexed at once, the call runs once, before the expression that it stands in.
        if context == "loop test" or (
            context == "conditional"
            and (side_effects_in(inputs) or codegen.preview(args).effect > Effect.PURE)
        ):
            raise OperandError(
                f"returns several values, so it cannot stand in a {context}; assign them first"
            )
        emit(self._call(args))
        values = [buffer if o.length else buffer[0] for o, buffer in zip(operands, buffers, strict=True)]
        return values[0] if results[0].name == "out" else tuple(values)
