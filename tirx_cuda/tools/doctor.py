"""Whether this installation works. Imports happen inside the checks, since any of them may be what fails."""

import platform
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

from tirx_cuda.errors import Error


def _versions() -> str:
    from packaging.requirements import Requirement

    found = [f"Python {platform.python_version()}", f"tirx-cuda {metadata.version('tirx-cuda')}"]
    for requirement in map(Requirement, metadata.requires("tirx-cuda") or ()):
        if requirement.marker is None:
            version = metadata.version(requirement.name)
            if not requirement.specifier.contains(version, prereleases=True):
                raise Error(f"{requirement.name} is {version}; run: pip install '{requirement}'")
            if requirement.name in ("apache-tvm", "apache-tvm-ffi", "torch", "nvidia-cuda-nvrtc"):
                found.append(f"{requirement.name} {version}")
    return ", ".join(found)


def _plugin() -> str:
    if not metadata.entry_points(group="tvm.backends", name="tirx_cuda"):
        raise Error("TVM will not find the plugin; install the package with pip")
    from tirx_cuda.registry.packs import PACKS
    from tirx_cuda.registry.table import CODEGEN_REGISTRY

    if broken := [f"{pack.name}: {pack.error}" for pack in PACKS if pack.error]:
        raise Error(f"a pack failed to load: {'; '.join(broken)}")
    return f"{len(CODEGEN_REGISTRY)} intrinsics; packs: {', '.join(pack.name for pack in PACKS) or 'none'}"


def _cache() -> str:
    from tirx_cuda.compiler import cache

    cache.folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache.folder()):
        return str(cache.folder())


def _compiler() -> str:
    from tirx_cuda.compiler import nvrtc, toolkit
    from tirx_cuda.runtime.gpu import default_arch

    source = '#include <cuda_bf16.h>\nextern "C" __global__ void copy(__nv_bfloat16* x) { x[0] = x[1]; }'
    if "STG" not in toolkit.disassemble(nvrtc.compile_source(source, default_arch()).cubin):
        raise Error("the disassembly of a copy has no store")
    return f"NVRTC and nvdisasm work for {default_arch()}"


def _run_softmax(device: str) -> None:
    import torch

    from tirx_cuda import kernels

    x = torch.linspace(-4, 4, 3000, device=device).reshape(3, 1000)
    torch.testing.assert_close(kernels.softmax(x), x.softmax(-1), rtol=1e-5, atol=0)


def _emulator() -> str:
    _run_softmax("cpu")
    return "softmax agrees with torch"


def _gpu() -> str | None:
    import torch

    if not torch.cuda.is_available():
        return None
    _run_softmax("cuda")
    return f"softmax agrees with torch on {torch.cuda.get_device_name()}"


_CHECKS: dict[str, Callable[[], str | None]] = {
    "versions": _versions,
    "plugin": _plugin,
    "cache": _cache,
    "compiler": _compiler,
    "emulator": _emulator,
    "gpu": _gpu,
}


def checks() -> Iterator[dict[str, Any]]:
    for name, check in _CHECKS.items():
        try:
            detail = check()
            status = "ok" if detail else "absent"
        except Exception as error:
            status, detail = "failed", str(error) if isinstance(error, Error) else repr(error)
        yield {
            "check": name,
            "status": status,
            "detail": detail or "torch sees no GPU; CPU tensors still run",
        }
