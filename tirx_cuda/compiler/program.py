"""A whole build, and its result as plain data that the disk cache can hold."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm import ir, tirx

from tirx_cuda.arch import Arch
from tirx_cuda.compiler import cache, fingerprint, header, nvrtc
from tirx_cuda.compiler.lower import (
    DYNAMIC_SHARED,
    as_module,
    bind_target,
    entry_of,
    kernel_signatures,
    lower,
)
from tirx_cuda.errors import BuildError
from tirx_cuda.registry.arguments import constant
from tirx_cuda.registry.compat import calls_in
from tirx_cuda.selection import rewrite

Entry = TypeVar("Entry", "Program", nvrtc.Compiled)


@dataclass(frozen=True)
class Resources:
    """What a kernel takes of an SM. If a function launches several kernels, the most that any takes."""

    registers: int  # for each thread
    spill_bytes: int  # spill stores and spill loads together
    shared_bytes: int  # for each block: static, plus dynamic if its size is a constant
    stack_bytes: int  # local memory for each thread
    threads: int | None  # in a block, if that is a constant


@dataclass(frozen=True)
class Program:
    name: str
    arch: str
    parameters: list[str]
    cuda_source: str
    ptx: str
    cubin: bytes
    log: str
    launcher: str  # `Lowered.launcher` as TVM's JSON
    threads: int | None
    dynamic_shared_bytes: int
    rules: dict[str, int] = dataclasses.field(default_factory=dict)  # that fired; never in the cache

    @property
    def resources(self) -> Resources:
        def most(pattern: str) -> int:
            return max((sum(map(int, match.groups())) for match in re.finditer(pattern, self.log)), default=0)

        return Resources(
            registers=most(r"Used (\d+) registers"),
            spill_bytes=most(r"(\d+) bytes spill stores, (\d+) bytes spill loads"),
            shared_bytes=most(r"(\d+) bytes smem") + self.dynamic_shared_bytes,
            stack_bytes=most(r"(\d+) bytes stack frame"),
            threads=self.threads,
        )

    def static_shared_bytes(self, kernel: str) -> int:
        report = self.log.partition(f"entry function '{kernel}'")[2].partition("entry function")[0]
        return int(match[1]) if (match := re.search(r"(\d+) bytes smem", report)) else 0


def compile_function(func: Any, arch: Arch, fast_math: bool, select: bool = True) -> Program:
    module = bind_target(as_module(func), arch)
    module, rules = rewrite.select(module, fast_math) if select else (module, {})
    key = fingerprint.of_module(module, arch, fast_math)
    return dataclasses.replace(_cached(Program, key, lambda: _compile(module, arch, fast_math)), rules=rules)


def compile_recipe(recipe: str, trace: Callable[[], tirx.PrimFunc], arch: Arch) -> Program:
    """Build one of our templates, with no selection. `recipe` must describe in full what `trace` returns."""
    key = fingerprint.of_recipe(recipe, arch)
    return _cached(Program, key, lambda: _compile(bind_target(as_module(trace()), arch), arch, False))


def _compile(module: ir.IRModule, arch: Arch, fast_math: bool) -> Program:
    entry, lowered = entry_of(module), lower(module, arch)
    sources = header.candidates(lowered.source, arch)
    key = fingerprint.of_source(sources[-1], arch, fast_math)
    with ThreadPoolExecutor(1) as background:  # NVRTC lets go of the GIL
        saving = background.submit(lambda: (ir.save_json(lowered.launcher), _launch_sizes(lowered.launcher)))
        compiled = _cached(nvrtc.Compiled, key, lambda: _first_that_compiles(sources, arch, fast_math))
    launcher, launches = saving.result()
    blocks = [[size for tag, size in sizes.items() if tag.startswith("threadIdx")] for sizes in launches]
    is_constant = all(isinstance(size, int) for block in blocks for size in block)
    shared = [sizes.get(DYNAMIC_SHARED) for sizes in launches]
    return Program(
        name=str(entry.attrs["global_symbol"]),
        arch=arch.name,
        parameters=[str(parameter.name) for parameter in entry.params],
        cuda_source=compiled.source,
        ptx=compiled.ptx,
        cubin=compiled.cubin,
        log=compiled.log,
        launcher=launcher,
        threads=max(map(math.prod, blocks), default=None) if is_constant else None,
        dynamic_shared_bytes=max((size for size in shared if isinstance(size, int)), default=0),
    )


def _first_that_compiles(sources: list[str], arch: Arch, fast_math: bool) -> nvrtc.Compiled:
    for source in sources[:-1]:
        with contextlib.suppress(BuildError):
            return nvrtc.compile_source(source, arch, fast_math)
    return nvrtc.compile_source(sources[-1], arch, fast_math)


def _launch_sizes(launcher: ir.IRModule) -> list[dict[str, Any]]:
    """For each launch in the host code, its sizes by tag: ints where they are constants."""
    kernels, launches = kernel_signatures(launcher), []
    for call in calls_in(launcher):
        callee = call.args[0] if call.args else None
        if isinstance(callee, ir.StringImm) and callee.value in kernels:
            _, sizes = kernels[callee.value].split([constant(arg) for arg in call.args[1:]])
            launches.append(sizes)
    return launches


def _cached(kind: type[Entry], key: str | None, make: Callable[[], Entry]) -> Entry:
    if key and (parts := cache.load(key)):
        return kind(cubin=parts["cubin"], **json.loads(parts["fields.json"]))
    entry = make()
    if key:
        fields = dataclasses.asdict(entry)
        cache.store(key, {"cubin": fields.pop("cubin"), "fields.json": json.dumps(fields).encode()})
    return entry
