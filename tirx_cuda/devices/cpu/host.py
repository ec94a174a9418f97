"""The processor that kernels are compiled for."""

import functools
from typing import Any, NamedTuple

import tvm
import tvm_ffi


class Host(NamedTuple):
    triple: str
    cpu: str
    features: tuple[str, ...]  # as `+avx2` or `-avx512f`: a hypervisor may hide some that `cpu` implies

    @property
    def lanes(self) -> int:
        """Four registers of float32, whose instructions overlap."""
        return 64 if "+avx512f" in self.features else 32 if "+avx" in self.features else 16

    @property
    def target(self) -> Any:
        return _target(self)


@functools.cache
def this_host() -> Host:
    def ask(name: str) -> Any:
        return tvm_ffi.get_global_func(f"tvm.codegen.llvm.{name}")()

    features = sorted("-+"[bool(has)] + str(name) for name, has in ask("GetHostCPUFeatures").items())
    return Host(str(ask("GetProcessTriple")), str(ask("GetHostCPUName")), tuple(features))


@functools.cache
def _target(host: Host) -> Any:
    settings = {"mtriple": host.triple, "mcpu": host.cpu, "mattr": list(host.features)}
    return tvm.target.Target({"kind": "llvm", "opt-level": 1, **settings})
