"""`device_intrinsic`, with which most of TVM's own codegens are written."""

import sys
from typing import Any

from tirx_cuda.errors import RegistrationError
from tirx_cuda.registry import table
from tirx_cuda.registry.intrinsic import Intrinsic
from tirx_cuda.registry.origin import Origin
from tirx_cuda.registry.requirement import Archs
from tirx_cuda.tvm_compat.ops import helper_codegen


def device_intrinsic(
    op_name: str,
    *,
    arch: Archs | None = None,
    pure: bool | None = None,
    override: bool = False,
    **helper: Any,
) -> Intrinsic:
    """Register an op that calls one C++ function, as TVM's function of this name does.

    `helper` has TVM's parameters: `body`, `c_signature`, `return_type`, `helper_name`, `n_attrs`,
    `tvm_return_type`, `templated` and `extra_deps`. The others are those of `register_codegen`.
    """
    name, caller = table.checked_name(op_name), sys._getframe(1)
    try:
        definition = helper_codegen(op_name.removeprefix("tirx.").replace(".", "_"), **helper)
    except TypeError as error:
        raise RegistrationError(f"{name}: {error}") from None
    module, code = caller.f_globals.get("__name__", ""), caller.f_code
    origin = Origin(module, "device_intrinsic", code.co_filename, caller.f_lineno, code)
    return table.register(name, definition, origin, {}, arch=arch, pure=pure, override=override)
