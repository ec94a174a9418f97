"""Every use of TVM's internals, written against TVM 0.27. Start here when moving to a new release."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, Literal, TypeVar, cast

import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.backend.cuda.codegen import header, registry
from tvm.ir.prim import _ffi_api as operators
from tvm.script import tirx as SCRIPT
from tvm.script.ir_builder import IRBuilder
from tvm.script.parser.core import doc
from tvm.script.parser.core.evaluator import ExprEvaluator
from tvm.tirx import compilation_pipeline
from tvm.tirx.script.builder import ir as builder

from tirx_cuda.arch import Arch, parse_arch
from tirx_cuda.dtypes import DType
from tirx_cuda.errors import BuildError, Error, OperandError

__all__ = ["SCRIPT"]

Result = TypeVar("Result")

TVM_CODEGENS: dict[str, Callable[[Any], Any]] = registry.CODEGEN_REGISTRY
HEADER_TAGS: set[str] = header.TAGS
PIPELINES: dict[str, Callable[..., Any]] = compilation_pipeline.PIPELINE_MAP
BUILTIN_OPS = frozenset(map(str, ir.Op.list_op_names()))
IF_THEN_ELSE = "prim.if_then_else"

_INT64_ARRAY_ELEMENT = 17  # in TVMStructFieldKind
_EFFECT_KINDS = {"pure": 1, "reads": 2, "opaque": 3}

_stock_header = header.header_generator
_stock_codegens = dict(TVM_CODEGENS)
_defined: set[str] = set()
_build = sys.modules["tvm.tirx.build"]  # `tirx.build` is the function, which hides its module
split_host_device_mods, codegen_build = _build.split_host_device_mods, _build.codegen_build


# Expressions


def dtype_of(expr: ir.Expr) -> str:
    """The dtype of a value, or of what a pointer points to; empty for void and for anything else."""
    return dtype_of_type(expr.ty)


def dtype_of_type(ty: ir.Type) -> str:
    if isinstance(ty, ir.PointerType):
        ty = ty.element_type
    return str(ty.dtype).replace("void", "") if isinstance(ty, ir.PrimType) else ""


@functools.cache
def split_lanes(dtype: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+)x(\d+)", dtype)
    return (match[1], int(match[2])) if match else (dtype, 1)


def identity(node: tvm_ffi.Object) -> int:
    """Equal for two Python handles of one living IR node."""
    return int(node.__chandle__())


def calls_in(node: Any) -> list[ir.Call]:
    calls: list[ir.Call] = []
    tvm_ffi.structural_walk(node, (ir.Call, calls.append))
    return calls


def op_name(node: Any) -> str:
    """Of the Op that a node calls; empty for any other node, and for a call of a function."""
    return str(node.op.name) if isinstance(node, ir.Call) and isinstance(node.op, ir.Op) else ""


def effects_in(node: Any) -> list[ir.Call]:
    """The calls that TVM does not know to be pure, operands first."""

    def is_pure(call: ir.Call) -> bool:
        kind = call.op.get_attr("TCallEffectKind") if isinstance(call.op, ir.Op) else None
        return kind is not None and kind <= _EFFECT_KINDS["pure"]

    return [call for call in calls_in(node) if not is_pure(call)]


def starts_threads(node: Any) -> bool:
    """Whether a statement's body runs on the device, while its extent is the host's to compute."""
    if isinstance(node, tirx.For):
        return bool(node.kind == tirx.ForKind.THREAD_BINDING)
    return isinstance(node, tirx.AttrStmt) and node.attr_key in ("tirx.device_entry", "thread_extent")


def with_body(node: tirx.Stmt, body: tirx.Stmt) -> tirx.Stmt:
    """A loop or an attribute around another body."""
    if isinstance(node, tirx.AttrStmt):
        return tirx.AttrStmt(node.node, node.attr_key, node.value, body, node.span)
    head = node.loop_var, node.min, node.extent, node.kind
    return tirx.For(*head, body, node.thread_binding, node.annotations, node.step, node.span)


def narrowed_size(value: ir.Expr) -> ir.Call | None:
    """If a host function's `value` is a cast of an entry of a tensor's shape, that int64 entry."""
    read: Any = value.value if isinstance(value, tirx.Cast) else None
    is_size = op_name(read) == "tirx.tvm_struct_get" and int(read.args[2]) == _INT64_ARRAY_ELEMENT
    return read if is_size else None


def is_row_major(buffer: Any) -> bool:
    """Whether a buffer has no layout but the one that it gets by default."""
    usual = tirx.decl_buffer(buffer.ty.shape, buffer.ty.dtype).ty.layout
    return buffer.ty.layout is None or bool(tvm_ffi.structural_equal(buffer.ty.layout, usual))


def to_expressions(values: Sequence[Any]) -> list[ir.Expr]:
    """Python numbers and strings as the constants that `T.call_intrin` would make of them."""
    try:
        return list(tirx.call_intrin("void", "tirx.cuda.func_call", *values).args)
    except (TypeError, ValueError):
        raise OperandError(f"takes expressions, numbers and strings, not {list(values)}") from None


def string_attrs(call: ir.Call | None) -> dict[str, str]:
    attrs = None if call is None else call.attrs
    return {str(key): str(value) for key, value in attrs.items()} if isinstance(attrs, ir.DictAttrs) else {}


def location(node: Any) -> str | None:
    """`file:line` of the TVMScript that made an IR node."""
    span: Any = None if node is None else node.span
    span = span.spans[-1] if hasattr(span, "spans") else span  # an inlined function's is a sequence
    return f"{span.source_name.name}:{span.line}" if span and span.source_name else None


def vector_type(element: DType, lanes: int) -> tuple[str, tuple[str, ...]]:
    """What `CodeGenCUDA::PrintType` calls a vector, and the header tags that declare it."""
    words = element.bits * lanes // 32
    unsigned = "u" if element.kind != "int" else ""
    if element.kind == "bool":
        return f"ushort{lanes}", ()
    if element.kind == "float" and element.bits <= 16:
        if lanes > 4:
            return f"uint{words}", ()
        if element.bits == 8:
            return f"__nv_fp8x{lanes}_{element.name}", ("fp8",)
        return (f"half{lanes}", ("fp16",)) if element.name == "f16" else (f"nv_bfloat16{lanes}", ("bf16",))
    if element.bits == 8 and lanes >= 4:
        return f"{unsigned}int{words if words > 1 else ''}", ()
    if lanes > 4:
        return f"{unsigned}{'int' if element.bits == 16 else 'longlong'}{lanes // 2}", ()
    if element.kind == "float":
        return f"{element.cuda}{lanes}", ()
    return f"{unsigned}{ {8: 'char', 16: 'short', 32: 'int', 64: 'longlong'}[element.bits] }{lanes}", ()


def wrap_folding_operators(wrapper: Callable[..., ir.Expr]) -> None:
    """Route the operators that can fold an operand away (`x * 0`, `x % 1`) through `wrapper`."""
    divisions = ("Div", "IndexDiv", "IndexMod", "TruncDiv", "TruncMod", "FloorDiv", "FloorMod")
    for name in ("Mul", "And", "Or", *divisions):
        original = getattr(operators, f"_Op{name}")
        setattr(operators, f"_Op{name}", functools.partial(wrapper, original, name in ("And", "Or")))


# Targets


def cuda_target(arch: Arch) -> tvm.target.Target:
    return tvm.target.Target({"kind": "cuda", "arch": arch.name})


def arch_of(target: tvm.target.Target | None) -> Arch | None:
    """The architecture of a CUDA target; None for any other."""
    return parse_arch(str(target.attrs["arch"])) if target and target.kind.name == "cuda" else None


def current_arch() -> Arch | None:
    return arch_of(tvm.target.Target.current(allow_none=True))


def stock_header(tags: Iterable[str]) -> str:
    return str(_stock_header(list(tags)))


def packed_with_cubin(host: Any, cubin: bytes) -> bytes:
    """A host module's one CUDA import as tvm-ffi reads it from a library, with `cubin` for its code.

    With no driver TVM would keep the source there. The import must have been "compiled" to its own source.
    """

    def field(data: bytes) -> bytes:
        return len(data).to_bytes(8, "little") + data

    packed = tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")(host)
    # The tree of imports, each module's kind, and then CUDA's: its format, its functions and its code.
    head, kind, module = ctypes.string_at(packed.data_ptr(), packed.numel())[8:].partition(field(b"cuda"))
    code = field(host.imports[0].inspect_source("cuda").encode())
    if not module.endswith(code):
        raise BuildError(f"TVM {tvm.__version__} stores a CUDA module in a way that we do not know")
    functions = module[16 + int.from_bytes(module[8:16], "little") : -len(code)]
    return field(head + kind + field(field(b"cubin") + functions + field(cubin)))


# Ops and TVMScript


def define_op(name: str, *, effect: str, vectorizable: bool) -> None:
    """Create an Op, or give an existing one new attributes."""
    attributes = {
        "TCallEffectKind": _EFFECT_KINDS[effect],
        "TScriptPrinterName": name.removeprefix("tirx."),
        "TIRxOpCategory": "device_intrin",
        "TVectorizable": vectorizable,
    }
    if name not in _defined:
        _defined.add(name)
        ir.register_op_attr(name, "tirx_cuda.registered", True)  # the first attribute creates the Op
    op = ir.Op.get(name)
    for key, value in attributes.items():
        op.reset_attr(key)
        op.set_attr(key, value, 9)  # below the default level, at which older code may set it again


def is_lowered_early(name: str) -> bool:
    """Whether a built-in is gone, or is needed as it is, by the time that codegens run."""
    return (
        name in BUILTIN_OPS
        and name not in TVM_CODEGENS
        and (name.count(".") < 2 or name.endswith("func_call"))
    )


def stock_codegens_changed() -> bool:
    """Whether TVM's own decorator has replaced one of TVM's codegens."""
    return any(TVM_CODEGENS.get(name) is not codegen for name, codegen in _stock_codegens.items())


def set_script_attribute(name: str, value: Any) -> None:
    builder.register_script_namespace(name, value)


def allocate_registers(dtype: str, length: int) -> Any:
    return builder.alloc_local((length,), dtype)


def emit(call: ir.Call) -> None:
    builder.evaluate(IRBuilder.current()._set_current_source_span(call))


def _frames() -> Iterator[FrameType]:
    """The frames of the Python stack, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _is_visit(frame: FrameType) -> bool:
    return frame.f_code is ExprEvaluator._visit_node.__code__


def expression_context() -> Literal["outside", "statement", "conditional", "loop test"]:
    """Whether the expression that TVMScript is evaluating runs exactly once, with its statement."""
    if not IRBuilder.is_in_scope():
        return "outside"
    child, conditional = None, False
    for frame in _frames():
        if _is_visit(frame):
            node = frame.f_locals["node"]
            conditional |= child is not None and any(child is branch for branch in _branches(node))
            child = node
        elif child is not None and frame.f_code.co_name.startswith("visit_"):
            if frame.f_code.co_name == "visit_while":
                return "loop test"
            break
    return "conditional" if conditional else "statement"


def _branches(node: Any) -> Sequence[Any]:
    if isinstance(node, doc.BoolOp):
        return list(node.values[1:])
    if isinstance(node, doc.IfExp):
        return [node.body, node.orelse]
    is_choice = isinstance(node, doc.Call) and getattr(node.func, "attr", "") in ("if_then_else", "Select")
    return list(node.args[1:]) if is_choice else []


@contextlib.contextmanager
def errors_at_kernel_line() -> Iterator[None]:
    """Add the kernel's line to our errors, and keep TVMScript's parser from replacing their type."""
    try:
        yield
    except Error as error:
        visit = next(filter(_is_visit, _frames()), None)
        parser = visit and visit.f_locals["self"].parser
        if visit is None or parser is None or isinstance(error, tvm.error.DiagnosticError):
            raise
        try:
            parser.diag.error(visit.f_locals["node"], str(error))
        except tvm.error.DiagnosticError as diagnostic:
            message = str(diagnostic).removeprefix("error: ")
        raise _as_diagnostic(cast(Any, type(error)))(message) from error.__cause__


@functools.cache
def _as_diagnostic(kind: Any) -> type[Error]:
    members = {"__module__": kind.__module__, "__reduce__": lambda self: (kind, self.args)}
    return type(kind.__name__, (kind, tvm.error.DiagnosticError), members)


# The FFI


def wrap_global(name: str, wrapper: Callable[..., Any]) -> Any:
    """Replace a global function by `wrapper(original, *args)`, and return the original."""
    original = tvm_ffi.get_global_func(name)
    tvm_ffi.register_global_func(name, crosses_ffi(functools.partial(wrapper, original)), override=True)
    return original


@contextlib.contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """Until the block ends, or a second Ctrl-C comes.

    If one strikes while tvm-ffi converts a callback's string argument, it frees that string twice.
    """
    handler, pending = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def defer(*details: Any) -> None:
        pending.append(details)
        if len(pending) > 1:
            pending.clear()
            handler(*details)

    try:
        signal.signal(signal.SIGINT, defer)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for details in pending:
            handler(*details)


_in_flight = threading.local()
_MAX_NESTING = 200  # of callbacks: tvm-ffi crashes if Python's own limit is reached inside one


# Ctrl-C can strike in any callback, TVM's too, and would come back from C++ as an empty RuntimeError.
tvm_ffi.register_error("KeyboardInterrupt", KeyboardInterrupt)


@tvm_ffi.register_error("TirxCudaError")
class _Carrier(Exception):
    """Takes an exception through C++, which keeps only a type's name and a message.

    tvm-ffi rebuilds the error by calling this class, and so gets the original back.
    """

    def __new__(cls, message: str) -> Any:
        return getattr(_in_flight, "error", None) or Error(message)


def crosses_ffi(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a function that C++ calls: its exceptions reach the Python caller with type and cause."""

    @functools.wraps(function, assigned=(), updated=())  # tvm-ffi reads a callback's signature
    def crossing(*args: Any) -> Result:
        depth = _in_flight.depth = getattr(_in_flight, "depth", 0) + 1
        try:
            if depth > _MAX_NESTING:
                raise BuildError(f"calls nest over {_MAX_NESTING} deep; assign a part of them to a variable")
            return function(*args)
        except BaseException as error:
            # Crossing as TVM's do, an error doubles its traceback at each of the nested callbacks.
            is_ours = isinstance(error, Error) or error is getattr(_in_flight, "error", None)
            if not is_ours and hasattr(error, "__tvm_ffi_error__"):
                raise  # TVM's own, which crosses as it is
            _in_flight.error = error
            raise Exception.__new__(_Carrier, str(error)) from None
        finally:
            _in_flight.depth = depth - 1

    return crossing
