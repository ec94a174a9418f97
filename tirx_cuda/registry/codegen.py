"""A decorated function as TVM's CUDA codegen meets it: a call's arguments in, C++ out."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import InitVar, dataclass, field, replace
from typing import Any

from tvm import ir, tirx

from tirx_cuda.arch import Arch
from tirx_cuda.errors import ArchError, BuildError, Error, RegistrationError
from tirx_cuda.registry import adapters, effects
from tirx_cuda.registry.adapters import Adapted
from tirx_cuda.registry.arguments import to_ir
from tirx_cuda.registry.binding import Binding, bind, example_arguments, registers
from tirx_cuda.registry.bodies import Body
from tirx_cuda.registry.capture import Captured, Witnesses
from tirx_cuda.registry.effects import Effect
from tirx_cuda.registry.func_call import FuncCall
from tirx_cuda.registry.function import Function, render, settle_effect
from tirx_cuda.registry.origin import Origin
from tirx_cuda.registry.reference import Reference, Scenario
from tirx_cuda.registry.requirement import DEFAULT, Requirement
from tirx_cuda.registry.scope import Scope
from tirx_cuda.registry.signature import Attribute, Signature
from tirx_cuda.registry.unit import Unit
from tirx_cuda.source_map import python_lines, traceback
from tirx_cuda.tvm_compat.backend import cuda_target, current_arch
from tirx_cuda.tvm_compat.nodes import calls_in, dtype_of, identity, split_lanes, string_attrs, to_expressions
from tirx_cuda.tvm_compat.spans import stack_of


@dataclass(frozen=True)
class Expansion:
    """What one call becomes."""

    func_call: FuncCall
    effect: Effect
    function: Function | None = None  # from `asm` or `cpp`: the same however the call is lowered


@dataclass(eq=False, repr=False)
class Codegen:
    """A value of the registry."""

    name: str
    definition: Callable[..., Any]
    signature: Signature
    origin: Origin
    arch: Requirement | None
    pure: bool | None
    backend: str
    earlier: InitVar[Codegen | None] = None  # the same definition, when it last ran
    op: str = field(init=False)  # its Op's name: `name`, until the definition is run again
    number: int = 0  # among the definitions that have had this name
    backward: Callable[..., Any] | None = None
    effect: Effect = field(init=False)  # holds for every call; one call's may be weaker
    # Keyed so that a notebook's cell, run again, replaces what it added before.
    references: dict[str, Reference] = field(default_factory=dict)
    scenarios: dict[str, Scenario] = field(default_factory=dict)

    def __post_init__(self, earlier: Codegen | None) -> None:
        self.op, self.witnesses = self.name, Witnesses()
        self._bodies: dict[tuple[Binding, Arch], Body] = {}
        late = earlier._captured.late if earlier and earlier._captured is not None else ()
        self._captured: Captured | None = None if self.origin.is_ours else Captured(self.definition, late)
        with cuda_target(self.example_arch) if self._captured is not None else contextlib.nullcontext():
            self.effect = self._check_definition()
        if self._captured is not None:
            self._captured.is_defining = False

    def __repr__(self) -> str:
        return f"<codegen {self.name}{self.signature}>"

    def exists_on(self, arch: Arch) -> bool:
        return self.arch is None or self.arch.is_met_by(arch)

    def bind(self, args: Sequence[ir.Expr], call: ir.Call | None = None) -> Binding:
        """The specialisation for these arguments, with the types that `check` noted on `call`."""
        return bind(self.signature, args, string_attrs(call))

    def check(self, call: ir.Call, unit: Unit) -> tuple[ir.Call, Expansion]:
        """Verify a call before lowering, however it was made, and note on it what lowering may lose."""
        with self.named_in_errors(call):
            args = list(call.args)
            is_scalar = split_lanes(dtype_of(call))[1] == 1
            if self.signature.is_typed and is_scalar and len(args) == len(self.signature.in_ir):
                args = to_ir(self.signature.in_ir, args)
            expansion = self._expand(args, unit, call, exact=True)
            noted = dict(self.bind(args).variables) if self.signature.variables else None
            checked = ir.Call(call.op, args, attrs=noted or call.attrs, span=call.span, ret_ty=call.ty)
        return checked, expansion

    def __call__(self, args: Sequence[Any]) -> tuple[ir.Call, list[str]]:
        """As in TVM's registry: a call's arguments in, a `func_call` with its source and header tags out."""
        signature, values = self.signature, list(args)
        with self.named_in_errors():
            if signature.is_typed:  # in TVM's own form it gets Python's numbers and strings as they are
                is_whole = len(values) == len(signature.in_ir)
                values = values if is_whole or signature.results else signature.order(tuple(values), {})
                if len(values) == len(signature.in_ir) and _lanes(values) == 1:
                    values = to_ir(signature.in_ir, values)
            func_call = self._expand(values, Unit(current_arch() or self.example_arch), None).func_call
        scope = Scope(self.name, func_call)
        source = "\n".join(item.text for item in (*scope.includes, *scope.items))
        return func_call.to_ir(source if func_call.sources[1:] else func_call.sources[0]), list(
            func_call.tags
        )

    def generate(self, args: Sequence[ir.Expr]) -> tuple[ir.Call, list[str]]:
        """The call that TVM's C++ codegen prints.

        In a build, the source goes to the module and not into the call.
        """
        if (unit := Unit.current()) is None:
            return self(to_expressions(args))
        call = unit.calls.get((self.op, identity(args)))
        with self.named_in_errors(call):
            expansion = self._expand(to_expressions(args), unit, call)
            func_call = expansion.func_call
            if expansion.function is None:
                unit.expect_generated(calls_in(list(func_call.args)), by=call)
        return replace(func_call, name=unit.sources.add(self.name, func_call)).to_ir(""), list(func_call.tags)

    def preview(self, args: list[ir.Expr], arch: Arch | None = None) -> Expansion:
        """A call's expansion outside a build, by default for a target on which the op exists."""
        arch = arch or self.example_arch
        with cuda_target(arch):
            return self._expand(args, Unit(arch), None)

    def example_source(self, arch: Arch) -> str:
        """The CUDA source of one plausible call."""
        with self.named_in_errors():
            return "\n\n".join(self.preview(example_arguments(self.signature), arch).func_call.sources)

    def example_effect(self) -> Effect:
        """The effect of one plausible call, which says more than `effect` if the body varies."""
        with contextlib.suppress(Error):
            if self.signature.is_typed:
                return self.preview(example_arguments(self.signature)).effect
        return self.effect

    @property
    def example_arch(self) -> Arch:
        """A target on which it exists, for when the true one is not known yet."""
        return self.arch.example if self.arch else DEFAULT

    def _expand(
        self, args: list[ir.Expr], unit: Unit, call: ir.Call | None, exact: bool = False
    ) -> Expansion:
        """`exact` holds `call` to the declared result type, which lowering may change later."""
        if self.arch and not self.exists_on(unit.arch):
            later = "" if self.arch.choices[-1].suffix else " or later"
            raise ArchError(f"needs {self.arch}{later}, but the target is {unit.arch}")
        if self.signature.parameters is not None:
            binding = self.bind(args, call)
            key = (self, binding)
            if key not in unit.functions:
                body = self._body(binding, unit)
                is_typed = isinstance(body, Body)
                unit.functions[key] = render(self.name, body, binding, self.pure) if is_typed else None
            if function := unit.functions[key]:
                return self._expand_typed(function, binding, args, call, exact)
        self._verify(unit)
        return self._expand_func_call(args, unit.arch, call)

    def _body(self, binding: Binding, unit: Unit) -> Any:
        """A specialisation keeps the first `asm` or `cpp` that it gave."""
        if (binding, unit.arch) in self._bodies:
            return self._bodies[binding, unit.arch]
        self._verify(unit)
        body = self._run_typed(binding, binding.placeholders(), unit.arch)
        if isinstance(body, Body) and self._captured is not None:
            self._bodies[binding, unit.arch] = body
        return body

    def _verify(self, unit: Unit) -> None:
        if self not in unit.verified:
            self.witnesses.verify()
            unit.verified.add(self)

    def _expand_typed(
        self, function: Function, binding: Binding, args: list[ir.Expr], call: ir.Call | None, exact: bool
    ) -> Expansion:
        declared = binding.value.dtype.tvm if binding.value else ""
        takes_lanes = self.signature.is_elementwise and not binding.has_pairs
        lanes = _lanes(args) if takes_lanes else 1
        expected = f"{declared}x{lanes}" if lanes > 1 else declared
        result = expected if call is None else dtype_of(call)
        if exact and result != expected:
            raise BuildError(f"gives {expected or 'no value'}, but the call has type {result or 'void'}")
        args = self._operands(args)
        if lanes > 1:
            types = [operand.scalar.dtype.tvm for operand in binding.operands]
            adapted = adapters.each_lane(function, types, args, declared, result)
        else:
            adapted = adapters.flatten(function, binding, args, result)
        return Expansion(_func_call(adapted, result), function.effect, function)

    def _expand_func_call(self, args: list[ir.Expr], arch: Arch, call: ir.Call | None) -> Expansion:
        """A codegen in TVM's own form. If it is pure, vectorised loops apply it to each lane."""
        element, lanes = split_lanes(dtype_of(call)) if call is not None else ("", 1)
        by_lane = bool(self.pure) and lanes > 1 and _lanes(args) == lanes
        scalars = [_one_lane(arg) for arg in args] if by_lane else args
        func_call = self._run_for_func_call(scalars, arch)
        effect = settle_effect(effects.of_cpp(func_call.sources[0]), self.pure)
        returned = func_call.dtype
        if by_lane and returned == element:
            vectors = func_call.substitute(scalars, args).args
            if not all(isinstance(arg, tirx.Var | ir.Constant) for arg in func_call.args):
                vectors = self._run_for_func_call(args, arch).args  # it computes with its operands
            function = Function(func_call.name, func_call.sources, effect)
            types = [dtype_of(arg) for arg in func_call.args]
            adapted = adapters.each_lane(function, types, vectors, returned, dtype_of(call))
            return Expansion(_func_call(adapted, dtype_of(call), func_call.tags), effect)
        if by_lane:  # the kernel's own vectors, which the codegen takes whole
            func_call = self._run_for_func_call(args, arch)
        if call is not None and dtype_of(call) not in ("", func_call.dtype):
            raise BuildError(f"its codegen returned {func_call.dtype or 'void'} for a {dtype_of(call)} op")
        return Expansion(func_call, effect)

    def _run_for_func_call(self, args: list[ir.Expr], arch: Arch) -> FuncCall:
        if self.signature.parameters is None:
            target = {self.signature.arch_parameter: arch} if self.signature.arch_parameter else {}
            returned = self._run(arch, args, target)
            if isinstance(returned, Body):
                raise RegistrationError("a tc.asm or tc.cpp body needs typed parameters, as in `x: tc.f32`")
            return FuncCall.parse(returned)
        binding = self.bind(args)
        placeholders = binding.placeholders()
        func_call = FuncCall.parse(self._run_typed(binding, placeholders, arch))
        old = [p for held in placeholders.values() for p in (held if isinstance(held, tuple) else [held])]
        return func_call.substitute(old, [value for arg in self._operands(args) for value in registers(arg)])

    def _run_typed(self, binding: Binding, placeholders: dict[str, Any], arch: Arch) -> Any:
        values = placeholders | dict(binding.attributes)
        arguments = {name: values[name] for name in self.signature.python.parameters}
        if self.signature.arch_parameter:
            arguments[self.signature.arch_parameter] = arch
        by_position = [n for n, p in self.signature.python.parameters.items() if p.kind is p.POSITIONAL_ONLY]
        return self._run(arch, [arguments.pop(name) for name in by_position], arguments)

    def _run(self, arch: Arch, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        returned = self._call_definition(args, kwargs)
        if self._captured is not None:
            self.witnesses.add(returned, functools.partial(self._run_again, arch, args, kwargs))
        return returned

    def _run_again(self, arch: Arch, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with cuda_target(arch):
            return self._call_definition(args, kwargs)

    def _call_definition(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return (self.definition if self._captured is None else self._captured.function)(*args, **kwargs)
        except Error:
            raise
        except Exception as error:
            raise BuildError(f"its codegen ({self.origin}) raised {type(error).__name__}: {error}") from error

    def _operands(self, args: Sequence[ir.Expr]) -> list[ir.Expr]:
        pairs = zip(self.signature.in_ir, args, strict=True)
        return [arg for parameter, arg in pairs if not isinstance(parameter.type, Attribute)]

    def _check_definition(self) -> Effect:
        """Refuse a bad template or a false `pure=True` now, and give an effect that holds for every call."""
        signature, assumed = self.signature, Effect.PURE if self.pure else Effect.OPAQUE
        if signature.parameters is None:
            return assumed
        binding = self.bind(example_arguments(signature))
        try:
            body = self._body(binding, Unit(self.example_arch))
        except RegistrationError:
            raise
        except Error:  # it may dislike these arguments, or use a name defined further down
            return assumed
        if not isinstance(body, Body):
            return assumed
        if self.pure and not (binding.value or any(operand.writes for operand in binding.operands)):
            raise RegistrationError("is declared pure=True but has no result, so it would never run")
        effect = render(self.name, body, binding, self.pure).effect
        return effect if signature.is_fixed else assumed

    @contextlib.contextmanager
    def named_in_errors(self, call: ir.Call | None = None) -> Iterator[None]:
        try:
            yield
        except Error as error:
            where = "" if call is None else traceback(python_lines(stack_of(call)))
            error.args = (f"{self.name}: {error}{where}",)
            raise


def _lanes(args: Sequence[ir.Expr]) -> int:
    return max((split_lanes(dtype_of(arg))[1] for arg in args if ir.is_prim_expr(arg)), default=1)


def _one_lane(arg: ir.Expr) -> ir.Expr:
    if isinstance(arg, tirx.Broadcast):
        return arg.value
    return tirx.Var("lane", split_lanes(dtype_of(arg))[0]) if _lanes([arg]) > 1 else arg


def _func_call(adapted: Adapted, result: str, tags: tuple[str, ...] = ()) -> FuncCall:
    return FuncCall(
        adapted.name, tuple(adapted.args), adapted.sources, ir.PrimType(result or "void"), adapted.tags + tags
    )
