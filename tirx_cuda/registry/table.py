"""The registry, and the decorator that fills it."""

from __future__ import annotations

import collections
import contextlib
import copyreg
import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.errors import Error, RegistrationError
from tirx_cuda.registry import namespaces, printf
from tirx_cuda.registry.codegen import Codegen
from tirx_cuda.registry.effects import Effect
from tirx_cuda.registry.intrinsic import Intrinsic
from tirx_cuda.registry.names import LIBRARY, NAMESPACES, canonical_name, check_callable, script_path
from tirx_cuda.registry.origin import Origin
from tirx_cuda.registry.requirement import Archs, Requirement
from tirx_cuda.registry.signature import read_signature
from tirx_cuda.registry.unit import Unit
from tirx_cuda.tvm_compat.ffi import crosses_ffi, wrap_global
from tirx_cuda.tvm_compat.nodes import calls_in, identity, op_name, set_stamp, stamp_of
from tirx_cuda.tvm_compat.ops import BUILTIN_OPS, TVM_CODEGENS, define_op, is_lowered_early

Definition = Callable[..., Any]

_lock = threading.RLock()
_codegens: dict[str, dict[str, Codegen]] = {"cuda": {}}  # by backend, then by canonical name
_cuda = _codegens["cuda"]
_earlier: dict[str, Codegen] = {}  # those that have been run again since, by their own Ops' names
_numbers = collections.Counter[str]()  # how many definitions each name has had
_watchers: list[Callable[[], None]] = []


class _Registry(Mapping[str, Codegen]):
    """The CUDA codegens registered through tirx-cuda. Read-only; a key may be spelled any way.

    Indexing also finds TVM's own, so that a codegen can call any other.
    """

    def __getitem__(self, name: str) -> Codegen:
        if (found := get_codegen(name) if isinstance(name, str) else None) is None:
            raise KeyError(name)
        return cast(Codegen, found)

    def get(self, name: object, default: Any = None) -> Any:
        return _cuda.get(canonical_name(name), default) if isinstance(name, str) else default

    def __contains__(self, name: object) -> bool:
        return self.get(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(list(_cuda))

    def __len__(self) -> int:
        return len(_cuda)

    def __repr__(self) -> str:
        return f"<{len(self)} codegens>"


CODEGEN_REGISTRY: Mapping[str, Codegen] = _Registry()


def register_codegen(
    op: str,
    backend: str = "cuda",
    *,
    arch: Archs | None = None,
    pure: bool | None = None,
    override: bool = False,
) -> Callable[[Definition], Intrinsic]:
    """Make the decorated function an intrinsic that TVMScript kernels can call.

    op: its name. `"ptx.tanh_approx"` gives `T.ptx.tanh_approx`.
    backend: TVM's CUDA codegen sees only `"cuda"`; other backends' codegens are kept apart.
    arch: the oldest architecture that has it, such as `"sm_80"`, or a list of which any one will do.
    pure: whether its results depend on its operands' values alone. Inferred for a `tc.asm` body; any
        other is assumed impure unless this says otherwise.
    override: replace an op of that name, one of TVM's built-ins included.
    """
    if callable(op):
        raise RegistrationError(
            'register_codegen needs the op\'s name: write @register_codegen("cuda.my_op")'
        )
    name = checked_name(op)
    if not (isinstance(backend, str) and backend.isidentifier()) or backend.startswith("sm_"):
        raise RegistrationError(
            f'{name}: backend is a name such as "cuda", not {backend!r}; did you mean arch=?'
        )

    def decorate(definition: Definition) -> Intrinsic:
        caller = sys._getframe(1)
        origin = Origin.of(definition, caller.f_code)
        return register(name, definition, origin, caller.f_locals, arch, pure, override, backend)

    return decorate


def checked_name(op: str) -> str:
    check_callable(name := canonical_name(op))
    return name


def register(
    name: str,
    definition: Definition,
    origin: Origin,
    scope: Mapping[str, Any],
    arch: Archs | None,
    pure: bool | None,
    override: bool,
    backend: str = "cuda",
) -> Intrinsic:
    """`scope` holds the local names that postponed annotations may use."""
    existing = _codegens.get(backend, {}).get(name)
    earlier = existing if existing and origin.is_rerun_of(existing.origin) else None
    codegen = _define(name, definition, origin, scope, arch, pure, backend, earlier)
    with _lock:
        _check_free(codegen, override)
        if earlier and backend == "cuda" and name not in BUILTIN_OPS and not origin.is_ours:
            earlier.op = _own_op(name, earlier.number)
            _earlier[earlier.op] = earlier
            _define_op(Intrinsic(earlier))
        return _install(codegen)


@contextlib.contextmanager
def override_codegen(
    op: str, definition: Definition, *, arch: Archs | None = None, pure: bool | None = None
) -> Iterator[Intrinsic]:
    """Replace an op's codegen, in every thread, until the `with` block ends."""
    name = canonical_name(op)
    caller = sys._getframe(2)
    codegen = _define(name, definition, Origin.of(definition, caller.f_code), caller.f_locals, arch, pure)
    with _lock:
        previous, attribute = _cuda.get(name), namespaces.find(name)
        if previous is None and _describe_builtin(name) is None:
            raise RegistrationError(f"there is no op {name} to override; use register_codegen for a new one")
        _check_free(codegen, override=True)
        intrinsic = _install(codegen)
    try:
        yield intrinsic
    finally:
        with _lock:
            if previous:
                _install(previous)
            else:
                del _cuda[name]
                notify()
            if attribute is not None:
                namespaces.place(name, attribute)


def get_codegen(name: str, backend: str = "cuda") -> Callable[[Any], Any] | None:
    """An op's codegen, ours or else TVM's, or None. It maps a list of arguments to `(func_call, tags)`."""
    name = canonical_name(name)
    ours = _codegens.get(backend, {}).get(name)
    return ours or (TVM_CODEGENS.get(name) if backend == "cuda" else None)


def codegen_of(call: Any) -> Codegen | None:
    """Our codegen for an IR call, if it has one."""
    name = op_name(call)
    return _cuda.get(name) or (_of_op(name) if name.startswith("tirx.") else None)


def stamp_calls(built: Any) -> None:
    """Tie each call in a new function to the definition that its name has now, even if made by name."""
    if isinstance(built, tirx.PrimFunc | ir.IRModule) and _numbers:
        for call in calls_in(built):
            if (codegen := codegen_of(call)) and not codegen.origin.is_ours and stamp_of(call) is None:
                set_stamp(call, codegen.number)


def as_written(module: ir.IRModule) -> ir.IRModule:
    """Gives each call the definition that it was written with, where that has since been replaced."""
    if not _earlier:
        return module
    moved: dict[int, ir.Call] = {}  # one node may stand in several places, and must stay one node

    def op_of(call: ir.Call) -> str | None:
        op = _own_op(op_name(call), stamp_of(call)) if codegen_of(call) else None
        return op if op in _earlier else None

    def visit(call: ir.Call, mutator: Any) -> ir.Call:
        if (key := identity(call)) not in moved:
            new, op = mutator.default_mutate(call), op_of(call)
            moved[key] = ir.Call(op, new.args, attrs=new.attrs, span=call.span, ret_ty=new.ty) if op else new
        return moved[key]

    pinned = module.clone()
    for name, function in module.functions.items():
        if isinstance(function, tirx.PrimFunc) and any(map(op_of, calls := calls_in(function.body))):
            body = tvm_ffi.structural_mutate([*calls, function.body], (ir.Call, visit))[-1]
            pinned[name] = function.with_body(body, function.span)
    return pinned


def _own_op(name: str, number: int | None) -> str:
    return f"{name}__{number}"


def _of_op(name: str) -> Codegen | None:
    return _cuda.get(canonical_name(name)) or _earlier.get(name)


def on_replacement(callback: Callable[[], None]) -> None:
    """Call this whenever an existing op changes its meaning, so that kernels kept in memory can go."""
    _watchers.append(callback)


def _pickled(intrinsic: Intrinsic) -> tuple[Any, ...]:
    codegen = intrinsic._codegen
    return restore, (codegen.op, codegen.backend, codegen.origin.module)


copyreg.pickle(Intrinsic, _pickled)


def restore(name: str, backend: str, module: str) -> Intrinsic:
    """Unpickle an intrinsic. Like a function, it travels by name and its module defines it again."""
    if name in _earlier:
        return cast(Intrinsic, namespaces.find(name))
    if name not in _codegens.get(backend, {}):
        with contextlib.suppress(ImportError, ValueError):
            importlib.import_module(module)
    if name not in _codegens.get(backend, {}):
        raise RegistrationError(f"cannot unpickle {name}: importing {module} does not register it")
    placed = namespaces.find(name)
    return (
        placed if backend == "cuda" and isinstance(placed, Intrinsic) else Intrinsic(_codegens[backend][name])
    )


def take_over_ffi_global() -> None:
    """Answer TVM's C++ codegen ourselves, and pass on the names that we do not know."""

    def lookup(fall_through: Callable[[str], Any], name: str) -> Any:
        codegen = _of_op(str(name))
        if codegen is None and Unit.current() and canonical_name(name) == printf.NAME:
            return crosses_ffi(functools.partial(printf.promoting, fall_through(name)))
        return crosses_ffi(codegen.generate) if codegen else fall_through(name)

    wrap_global("tirx.intrinsics.cuda.get_codegen", lookup)


def _define(
    name: str,
    definition: Definition,
    origin: Origin,
    scope: Mapping[str, Any],
    arch: Archs | None,
    pure: bool | None,
    backend: str = "cuda",
    earlier: Codegen | None = None,
) -> Codegen:
    if isinstance(definition, Intrinsic):  # stacked decorators give one definition several names
        definition = inspect.unwrap(definition, stop=lambda inner: not isinstance(inner, Intrinsic))
    if not callable(definition):
        raise RegistrationError(f"{name}: a codegen is a function, not {definition!r}")
    if not isinstance(pure, bool | None):
        raise RegistrationError(f"{name}: pure is True, False or None, not {pure!r}")
    try:
        need = None if arch is None else Requirement.parse(arch)
        signature = read_signature(definition, scope)
        codegen = Codegen(name, definition, signature, origin, need, pure, backend, earlier)
    except Error as error:
        error.args = (f"{name} ({origin}): {error}",)
        raise
    if not origin.is_ours:
        with _lock:
            _numbers[name] += 1
            codegen.number = _numbers[name]
    return codegen


def _check_free(codegen: Codegen, override: bool) -> None:
    name = codegen.name
    if codegen.backend == "cuda" and namespaces.is_namespace(namespaces.find(name)):
        inside = name if script_path(name)[0] in NAMESPACES and name != LIBRARY else "tirx.cuda"
        raise RegistrationError(
            f"{name} is a group of ops; register a name inside one, such as {inside}.my_op"
        )
    if codegen.backend == "cuda" and is_lowered_early(name):
        raise RegistrationError(
            f"{name} is already defined by {_describe_builtin(name)}, and again by {codegen.origin}; choose "
            "another name. It cannot be overridden: TVM lowers it before any codegen is asked"
        )
    existing = _codegens.get(codegen.backend, {}).get(name)
    if existing:
        holder = None if codegen.origin.is_rerun_of(existing.origin) else str(existing.origin)
    else:
        holder = _describe_builtin(name) if codegen.backend == "cuda" else None
    if holder and not override:
        raise RegistrationError(
            f"{name} is already defined by {holder}, and again by {codegen.origin}; "
            "choose another name, or pass override=True to replace it"
        )


def _describe_builtin(name: str) -> str | None:
    """Who holds this name on TVM's side, if anyone does."""
    if name in TVM_CODEGENS:
        return f"a built-in of TVM's registry ({Origin.of(TVM_CODEGENS[name])})"
    attribute = namespaces.find(name)
    if name in BUILTIN_OPS or getattr(attribute, "__module__", "").startswith("tvm."):
        return f"TVM's built-in T.{name.removeprefix('tirx.')}"
    return None


def _install(codegen: Codegen) -> Intrinsic:
    name, intrinsic = codegen.name, Intrinsic(codegen)
    table = _codegens.setdefault(codegen.backend, {})
    replaces = name in table or name in TVM_CODEGENS
    table[name] = codegen
    # A built-in keeps TVM's Op and its TVMScript wrapper: only the generated code changes.
    if codegen.backend == "cuda" and name not in BUILTIN_OPS:
        _define_op(intrinsic)
    if replaces:
        notify()
    return intrinsic


def _define_op(intrinsic: Intrinsic) -> None:
    codegen = intrinsic._codegen
    effect = Effect.OPAQUE if codegen.signature.writes else codegen.effect
    define_op(
        codegen.op,
        effect={Effect.PURE: "pure", Effect.READS: "reads"}.get(effect, "opaque"),
        vectorizable=codegen.signature.is_elementwise and (codegen.pure or codegen.signature.is_typed),
    )
    namespaces.place(codegen.op, intrinsic)


def notify() -> None:
    """Some op has changed its meaning."""
    for codegen in (*_cuda.values(), *_earlier.values()):
        codegen.witnesses.forget_func_calls()
    for callback in _watchers:
        callback()
