"""Cache keys. Each covers everything that decides its entry, or is refused."""

import functools
import hashlib
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tvm
import tvm_ffi
from tvm import ir, tirx

from tirx_cuda.arch import Arch
from tirx_cuda.compiler import includes, nvrtc, toolkit
from tirx_cuda.registry.names import LIBRARY
from tirx_cuda.registry.table import CODEGEN_REGISTRY, codegen_of
from tirx_cuda.registry.unit import Unit
from tirx_cuda.tvm_compat.backend import cuda_target
from tirx_cuda.tvm_compat.nodes import nodes_in
from tirx_cuda.tvm_compat.ops import BUILTIN_OPS, stock_codegens_changed

_PACKAGE = Path(__file__).parent.parent


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


@functools.cache
def _installation() -> str:
    """The tools that were found and our own source, so that an edited checkout never meets a stale entry.

    And the kind of CPU, since an entry holds host code, and machines may share a home folder.
    """
    emulator = _PACKAGE / "emulator"  # it has no part in a build
    files = sorted(set(_PACKAGE.rglob("*.py")) - set(emulator.rglob("*.py")))
    ours = hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()
    return _digest(ours, platform.machine(), tvm.__version__, tvm_ffi.__version__, toolkit.identity())


def of_source(source: str, arch: Arch, fast_math: bool) -> str | None:
    """The key of NVRTC's result. None if we cannot tell which headers the source includes."""
    if (headers := includes.contents(source)) is None:
        return None
    return _digest("cubin", _installation(), source, headers, nvrtc.options(source, arch, fast_math))


def of_module(module: ir.IRModule, arch: Arch, fast_math: bool) -> str | None:
    """The key of a whole build, so that a hit skips lowering too.

    `module` is the result of instruction selection, so the key need not know the rules. Refused if
    lowering would run other people's Python, whose results only the final source shows.
    """
    nodes = nodes_in(module, ir.Call, tirx.TilePrimitiveCall)
    if _lowering_is_customised() or any(isinstance(node, tirx.TilePrimitiveCall) for node in nodes):
        return None
    unit, functions = Unit(arch), []
    with ThreadPoolExecutor(1) as background, cuda_target(arch):
        saving = background.submit(ir.save_json, module)  # which lets go of the GIL
        for call in nodes:
            if codegen := codegen_of(call):
                functions.append(codegen.check(call, unit)[1].function)
            elif isinstance(call.op, ir.Op) and call.op.name not in BUILTIN_OPS:
                return None
    text = saving.result()
    if None in functions or includes.may_name_user_file(f"{text}{functions}"):
        return None
    return _digest("module", _installation(), arch.name, fast_math, text, functions)


def of_recipe(recipe: str, arch: Arch) -> str | None:
    """The key of one of our templates, which `recipe` describes in full, so that a hit skips tracing too."""
    library = (codegen for name, codegen in CODEGEN_REGISTRY.items() if name.startswith(f"{LIBRARY}."))
    replaced = not all(codegen.origin.is_ours for codegen in library)
    if replaced or _lowering_is_customised():
        return None
    return _digest("recipe", _installation(), arch.name, recipe)


def of_host_code(recipe: str) -> str:
    """The key of a CPU kernel.

    `recipe` describes it and its processor in full, and no pass of TVM's runs on it.
    """
    return _digest("host", _installation(), recipe)


def _lowering_is_customised() -> bool:
    context = tvm.transform.PassContext.current()
    has_settings = context.config or context.disabled_pass or context.required_pass or context.instruments
    postprocessor = tvm_ffi.get_global_func("tvm_callback_cuda_postproc", allow_missing=True)
    # Lowering may introduce calls of built-ins that the module does not show.
    overrides = not BUILTIN_OPS.isdisjoint(CODEGEN_REGISTRY) or stock_codegens_changed()
    return bool(has_settings or context.opt_level != 2 or postprocessor or overrides)
