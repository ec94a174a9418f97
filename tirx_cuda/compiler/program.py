"""A whole build, and its result as plain data that the disk cache can hold."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar

from tvm import ir, tirx

from tirx_cuda.arch import Arch, parse_arch
from tirx_cuda.compiler import cache, fingerprint, header, host, nvrtc, pointers, scalars
from tirx_cuda.compiler.launches import Launches, addresses_of
from tirx_cuda.compiler.lower import (
    DYNAMIC_SHARED,
    KernelSignature,
    as_module,
    bind_target,
    entry_of,
    kernel_signatures,
    lower,
)
from tirx_cuda.compiler.origins import Origins
from tirx_cuda.errors import BuildError, Error
from tirx_cuda.registry.arguments import constant
from tirx_cuda.selection import rewrite
from tirx_cuda.source_map import without_python
from tirx_cuda.tvm_compat import packed
from tirx_cuda.tvm_compat.backend import (
    codegen_build,
    compiled_by,
    kernel_table,
    serialised_cuda_module,
    split_host_device_mods,
)
from tirx_cuda.tvm_compat.ffi import deferring_ctrl_c
from tirx_cuda.tvm_compat.nodes import calls_in, dtype_of

Entry = TypeVar("Entry", "Program", nvrtc.Compiled)

# TVM's runtime cannot pass these. The driver copies only the low bytes that the cubin's parameter has.
_PASSED_AS = dict.fromkeys(["bool", "int8", "uint8", "int16", "uint16"], "int32") | {"uint64": "int64"}


@dataclass(frozen=True)
class Resources:
    """What a kernel takes of an SM. If a function launches several kernels, the most that any takes."""

    registers: int  # for each thread
    spill_bytes: int  # spill stores and spill loads together
    shared_bytes: int  # for each block: static, plus dynamic if its size is a constant
    stack_bytes: int  # local memory for each thread
    threads: int | None  # in a block, if that is a constant


class Signature(TypedDict):
    """What the host function passes to launch one kernel: a value for each parameter, then each size."""

    parameters: list[str]
    sizes: dict[str, int | None]  # by TVM's tag, such as "blockIdx.x"; with the value, if it is a constant


@dataclass(frozen=True)
class Program:
    name: str
    arch: str
    parameters: list[str]
    cuda_source: str
    ptx: str
    cubin: bytes
    log: str
    fast_math: bool
    host: str  # the host function, from `host.assembled`
    kernels: dict[str, Signature]
    kernel_table: str  # the same as TVM's runtime reads it, in base 64
    written: list[int]  # the places of the tensors that it may write
    rules: dict[str, int] = dataclasses.field(default_factory=dict)  # that fired; never in the cache

    @property
    def resources(self) -> Resources:
        def most(pattern: str) -> int:
            return max((sum(map(int, match.groups())) for match in re.finditer(pattern, self.log)), default=0)

        launches = [kernel["sizes"] for kernel in self.kernels.values()]
        blocks = [[size for tag, size in sizes.items() if tag.startswith("threadIdx")] for sizes in launches]
        threads = [math.prod(size or 0 for size in block) for block in blocks]
        dynamic = max((sizes.get(DYNAMIC_SHARED) or 0 for sizes in launches), default=0)
        return Resources(
            registers=most(r"Used (\d+) registers"),
            spill_bytes=most(r"(\d+) bytes spill stores, (\d+) bytes spill loads"),
            shared_bytes=most(r"(\d+) bytes smem") + dynamic,
            stack_bytes=most(r"(\d+) bytes stack frame"),
            threads=max(threads, default=None) if all(threads) else None,
        )

    @property
    def cuda_module(self) -> bytes:
        """The cubin as TVM's runtime loads it."""
        return serialised_cuda_module(base64.b64decode(self.kernel_table), self.cubin)

    def for_overlapping_tensors(self) -> Program:
        """TVM promises NVRTC that no two tensors overlap, so that it may reorder their loads and stores."""
        source = self.cuda_source.replace("__restrict__", "")
        compiled = compile_cached([source], parse_arch(self.arch), self.fast_math)
        return dataclasses.replace(
            self, cuda_source=source, ptx=compiled.ptx, cubin=compiled.cubin, log=compiled.log
        )


def compile_function(func: Any, arch: Arch, fast_math: bool, select: bool = True) -> Program:
    module = bind_target(as_module(func), arch)
    module, rules = rewrite.select(module, fast_math) if select else (module, {})
    key = fingerprint.of_module(module, arch, fast_math)
    return dataclasses.replace(_cached(Program, key, lambda: _compile(module, arch, fast_math)), rules=rules)


def device_code(source: str, arch: Arch) -> nvrtc.Compiled:
    """The PTX and cubin of a lowered module, as a build without fast math has them."""
    return compile_cached(header.candidates(source, arch), arch, False)


def compile_recipe(recipe: str, trace: Callable[[], tirx.PrimFunc], arch: Arch) -> Program:
    """Build one of our templates, with no selection. `recipe` must describe in full what `trace` returns."""
    key = fingerprint.of_recipe(recipe, arch)
    return _cached(Program, key, lambda: _compile(bind_target(as_module(trace()), arch), arch, False))


def _compile(module: ir.IRModule, arch: Arch, fast_math: bool) -> Program:
    entry, lowered = entry_of(module), lower(module, arch)
    name, sources = str(entry.attrs["global_symbol"]), header.candidates(lowered.source, arch)
    functions, devices = split_host_device_mods(lowered.launcher)
    kernels = kernel_signatures(lowered.launcher)
    with deferring_ctrl_c():
        table = _kernel_table(devices)

    def compile_host() -> tuple[str, dict[str, Signature], Origins, Launches]:
        origins = Origins(functions, kernels)
        launches = Launches(kernels, origins, arch)
        module = host.assembled(scalars.checked(launches.guarded(packed.for_any_layout(functions))), name)
        return module, _signatures(functions, kernels), origins, launches

    with ThreadPoolExecutor(1) as background:  # NVRTC lets go of the GIL
        compiling = background.submit(compile_host)
        compiled = compile_cached(sources, arch, fast_math)
    if (error := compiling.exception()) and not isinstance(error, Error):
        reason = str(error).partition("\n")[0]
        raise BuildError(f"TVM cannot compile the host code of {name}: {reason}") from error
    assembly, signatures, origins, launches = compiling.result()
    uses = {key: pointers.uses(compiled.ptx, key, addresses_of(kernel)) for key, kernel in kernels.items()}
    blanks: dict[str, int] = {}
    for key, use in uses.items():
        blanks |= launches.blanks(key, use.alignments, _static_shared_bytes(compiled.log, key))
    return Program(
        name=name,
        arch=arch.name,
        parameters=[str(parameter.name) for parameter in entry.params],
        cuda_source=compiled.source,
        ptx=compiled.ptx,
        cubin=compiled.cubin,
        log=compiled.log,
        fast_math=fast_math,
        host=host.filled(assembly, blanks),
        kernels=signatures,
        kernel_table=base64.b64encode(table).decode(),
        written=origins.written({key: use.written for key, use in uses.items()}),
    )


def compile_cached(sources: list[str], arch: Arch, fast_math: bool) -> nvrtc.Compiled:
    """A kernel that has only moved in its file is a hit, with the comments of its new lines."""
    by_code = {without_python(source): source for source in sources}
    key = fingerprint.of_source("".join(by_code), arch, fast_math)
    compiled = _cached(nvrtc.Compiled, key, lambda: _first_that_compiles(sources, arch, fast_math))
    return dataclasses.replace(compiled, source=by_code[without_python(compiled.source)])


def _first_that_compiles(sources: list[str], arch: Arch, fast_math: bool) -> nvrtc.Compiled:
    for source in sources[:-1]:
        with contextlib.suppress(BuildError):
            return nvrtc.compile_source(source, arch, fast_math)
    return nvrtc.compile_source(sources[-1], arch, fast_math)


def _static_shared_bytes(log: str, kernel: str) -> int:
    report = log.partition(f"entry function '{kernel}'")[2].partition("entry function")[0]
    return int(match[1]) if (match := re.search(r"(\d+) bytes smem", report)) else 0


def _signatures(functions: ir.IRModule, kernels: dict[str, KernelSignature]) -> dict[str, Signature]:
    signatures = {}
    for call in calls_in(functions):
        if kernel := kernels.get(name := packed.callee_of(call)):
            _, sizes = kernel.split([constant(arg) for arg in call.args[1:]])
            signatures[name] = Signature(
                parameters=[str(parameter.name).removesuffix("_ptr") for parameter in kernel.parameters],
                sizes={tag: size if isinstance(size, int) else None for tag, size in sizes.items()},
            )
    return signatures


def _kernel_table(devices: dict[Any, ir.IRModule]) -> bytes:
    """TVM derives it from the kernels' signatures, and then asks for code."""

    def passable(var: tirx.Var) -> tirx.Var:
        wider = isinstance(var.ty, ir.PrimType) and _PASSED_AS.get(dtype_of(var))
        return tirx.Var(var.name, wider) if wider else var

    ((target, signatures),) = devices.items()
    for name, f in signatures.functions.items():
        signatures[name] = tirx.PrimFunc([*map(passable, f.params)], f.body, f.ret_type, f.attrs)
    with compiled_by(str.encode):
        return kernel_table(codegen_build(signatures, target))


def _cached(kind: type[Entry], key: str | None, make: Callable[[], Entry]) -> Entry:
    if key and (parts := cache.load(key)):
        return kind(cubin=parts["cubin"], **json.loads(parts["fields.json"]))
    entry = make()
    if key:
        fields = dataclasses.asdict(entry)
        cache.store(key, {"cubin": fields.pop("cubin"), "fields.json": json.dumps(fields).encode()})
    return entry
