"""TVM's tables of Ops and of their codegens."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from tvm import ir
from tvm.backend.cuda.codegen import registry, schema

TVM_CODEGENS: dict[str, Callable[[Any], Any]] = registry.CODEGEN_REGISTRY
BUILTIN_OPS = frozenset(map(str, ir.Op.list_op_names()))
EFFECT_KINDS = {"pure": 1, "reads": 2, "opaque": 3}  # CallEffectKind

_stock_codegens = dict(TVM_CODEGENS)
_defined: set[str] = set()


def define_op(name: str, *, effect: str, vectorizable: bool) -> None:
    """Create an Op, or give an existing one new attributes."""
    attributes = {
        "TCallEffectKind": EFFECT_KINDS[effect],
        "TScriptPrinterName": name.removeprefix("tirx."),
        "TIRxOpCategory": "device_intrin",
        "TDeviceIntrinsicNamespace": name.split(".")[1] if name.count(".") > 1 else "cuda",
        "TVectorizable": vectorizable,
    }
    if name not in _defined:
        _defined.add(name)
        ir.register_op_attr(name, "tirx_cuda.registered", True)  # the first attribute creates the Op
    op = ir.Op.get(name)
    for key, value in attributes.items():
        op.reset_attr(key)
        op.set_attr(key, value, 9)  # below the default level, at which older code may set it again


def helper_codegen(op_name: str, **parameters: Any) -> Callable[..., Any]:
    """The codegen that TVM's `device_intrinsic` makes, which it would put in TVM's own registry."""
    made: list[Callable[..., Any]] = []
    stock = schema.device_intrinsic
    ours = FunctionType(stock.__code__, stock.__globals__ | {"register_codegen": lambda _: made.append})
    ours.__kwdefaults__ = stock.__kwdefaults__
    ours(op_name, **parameters)
    return made[0]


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
