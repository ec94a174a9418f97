"""A function whose statements depend on its target, as a tile kernel's do, is parsed again for another."""

import contextlib
import copy
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.parser.core.parser import VarTable

from tirx_cuda.arch import Arch
from tirx_cuda.tvm_compat.backend import cuda_functions
from tirx_cuda.tvm_compat.contexts import setting
from tirx_cuda.tvm_compat.nodes import identity, rewrite
from tirx_cuda.tvm_compat.parsing.attempts import attempt_of, current_parser

_MOST_KEPT = 1024  # an older function stays as it was parsed

_wanted: ContextVar[Arch | None] = ContextVar("tirx_cuda_traced_target", default=None)
_lock = threading.Lock()


@dataclass(frozen=True)
class _Origin:
    body: Any  # held, so that its identity stays its own
    name: str | None  # in its module
    arch: Arch
    parser: Any
    names: dict[str, Any]


_origins: OrderedDict[int, _Origin] = OrderedDict()  # by body


def tracing_for(arch: Arch) -> contextlib.AbstractContextManager[None]:
    return setting(_wanted, arch)


def traced_target(default: Callable[[], Arch]) -> Arch:
    """The target to emit code for."""
    if arch := _wanted.get():
        return arch
    if parser := current_parser():
        attempt_of(parser).target = arch = default()
    return arch or default()


def parse_noting_target(stock: Callable[..., Any], parser: Any, extra_vars: Any = None) -> None:
    unused = copy.copy(parser)
    stock(parser, extra_vars)
    if (arch := attempt_of(parser).target) is None:
        return
    built, text = IRBuilder.current().get(), parser.diag.source.source
    names = {name: value for name, value in (extra_vars or {}).items() if name in text}
    is_module = isinstance(built, ir.IRModule)
    for name, function in built.functions.items() if is_module else [(None, built)]:
        if isinstance(function, tirx.PrimFunc):
            with _lock:
                origin = _Origin(function.body, name and name.name_hint, arch, unused, names)
                _origins[identity(function.body)] = origin
                if len(_origins) > _MOST_KEPT:
                    _origins.popitem(last=False)


def for_own_targets(module: ir.IRModule) -> ir.IRModule:
    """The module, with each function parsed for the target that it is bound to."""
    for name, function, arch in list(cuda_functions(module)) if _origins else ():
        if (origin := _origins.get(identity(function.body))) and origin.arch != arch:
            parser = copy.copy(origin.parser)
            parser.var_table, parser.dispatch_tokens = VarTable(), ["default"]
            with tracing_for(arch), IRBuilder() as builder:
                parser.parse(origin.names)
            parsed = builder.get()[origin.name] if origin.name else builder.get()
            body = rewrite(parsed.body, ir.GlobalVar, lambda var, m=module: m.get_global_var(var.name_hint))  # type: ignore[misc]
            module = module.clone()
            module[name] = parsed.with_body(body, parsed.span).with_attrs(dict(function.attrs))
    return module
