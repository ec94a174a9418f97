"""The `tvm.backends` entry point: everything that the plugin does to TVM starts here.

TVM calls `load` at the end of `import tvm`, which may itself run inside one of our imports. So this
module imports nothing of ours at its top, and each package that needs TVM imports it before anything
else: none of our modules is half initialised when `load` runs.
"""

from typing import Any

_started = False


def load() -> None:
    """Install the registry, the build hook, our intrinsics and the installed packs, once."""
    global _started
    import tvm  # calls this function again, if TVM finds the entry point

    if _started:
        return
    _started = True
    tvm.backend.load("cuda")  # already done, unless TVM_DEVICE_BACKEND_AUTOLOAD=0

    from tirx_cuda import intrinsics
    from tirx_cuda.compiler import hook
    from tirx_cuda.registry import packs
    from tirx_cuda.registry.intrinsic import Intrinsic
    from tirx_cuda.tvm_compat import spans

    Intrinsic._on_tensors = _apply_to_tensors
    hook.install()
    spans.keep_lines_of_tile_primitives()
    spans.show_parser_errors()
    intrinsics.register_all()
    packs.load_all()


def trace_mod(kind: str, function: Any) -> Any:
    """For attention, which lies below the front end that traces its functions."""
    from tirx_cuda.frontends.epilogues.mods import trace

    return trace(kind, function)


def _apply_to_tensors(intrinsic: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from tirx_cuda.frontends.intrinsics import apply  # only now, since it needs torch

    return apply(intrinsic, args, kwargs)
