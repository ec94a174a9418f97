"""The processor that kernels are compiled for."""

import functools
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi

REGISTERS = 4  # in one of our vectors, so that their instructions overlap


@dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: tuple[str, ...] = field(hash=False)  # as `-avx512f`: a hypervisor may hide what `cpu` implies

    @property
    def lanes(self) -> int:
        """Of float32."""
        return REGISTERS * (16 if "+avx512f" in self.features else 8 if "+avx" in self.features else 4)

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
