"""Triton: a driver whose launches run in the emulator, and an autotuner and timers that time nothing."""

import contextlib
import functools
import inspect
import linecache
import math
import re
import subprocess
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import triton.testing
from triton import knobs
from triton.backends.nvidia.driver import CudaDriver
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime import _allocation, driver
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources, PTXASError

from tirx_cuda import source_map
from tirx_cuda.arch import MAX_THREADS_PER_BLOCK, REGISTERS_PER_SM, WARP_SIZE
from tirx_cuda.emulation import marks, patches
from tirx_cuda.emulation.gpus import Gpu, no_time, refusal
from tirx_cuda.emulation.triton_kernels import TritonKernel
from tirx_cuda.errors import DeviceError
from tirx_cuda.runtime import allocations, gpu


class _Index(int):
    """Device 0. Triton caches a kernel's target and code by device, so each GPU's is a key of its own."""

    capability: int

    def __hash__(self) -> int:
        return 1000 + self.capability


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        files = get_cache_manager(metadata.hash).get_group(f"{source.name[:150]}.json") or {}
        paths = [path for name, path in files.items() if name.endswith(".ptx")]
        if not paths:
            refusal(f"{metadata.name}, a cubin with no PTX,", "unset TRITON_STORE_BINARY_ONLY")()
        self._kernel = TritonKernel.of(Path(paths[0]).read_text(), source.signature, metadata)
        self._alignment = metadata.global_scratch_align
        self._code = {"source": _lines_of(source), "cubin": Path(paths[0]).with_suffix(".cubin").read_bytes()}

    def __call__(self, x: int, y: int, z: int, stream: int, _: Any, __: Any, *rest: Any) -> None:
        metadata, on_entry, on_exit, *args = rest
        if gpu.emulated is None:
            raise DeviceError("this kernel was loaded inside tirx_cuda.emulate, and that block has ended")
        size = self._kernel.scratch_for((x, y, z))
        scratch = _allocation._allocator.get()(size, self._alignment, stream) if size else None
        if on_entry:
            on_entry(metadata)
        if x * y * z > 0:
            reachable = allocations.everything()
            self._kernel.launch((x, y, z), *args, scratch=scratch, reachable=reachable, **self._code)
        if on_exit:
            on_exit(metadata)


def _lines_of(source: Any) -> str | None:
    """Triton's PTX refers to the lines of the kernel's Python file, so each of those stands for itself."""
    if not hasattr(source, "fn"):
        return None
    file = source.fn.fn.__code__.co_filename
    return source_map.annotate(
        [("", ((file, n),)) for n in range(1, len(linecache.getlines(file)) + 1)] + [("", ())]
    )


class _Utilities:
    set_printf_fifo_size = staticmethod(lambda _: None)

    def __init__(self, emulated: Gpu) -> None:
        self._gpu = emulated

    def get_device_properties(self, _: int) -> dict[str, int]:
        return {
            "max_shared_mem": self._gpu.arch.shared_per_block,
            "max_num_regs": REGISTERS_PER_SM,
            "multiprocessor_count": self._gpu.processors,
            "warpSize": WARP_SIZE,
            **dict.fromkeys(["sm_clock_rate", "mem_clock_rate", "mem_bus_width"], 0),
        }

    def load_binary(self, name: str, cubin: bytes, *_: Any) -> tuple[Any, ...]:
        """A module, a function, its registers, its words of local memory and its largest block."""
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(cubin)
            report = subprocess.check_output(
                [knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
            )
        usage = dict(re.findall(r"(\w+):(\d+)", report.partition(f"Function {name}:")[2])[::-1])
        registers, sizes = int(usage["REG"]), range(MAX_THREADS_PER_BLOCK, 0, -WARP_SIZE)
        threads = next(size for size in sizes if self._gpu.arch.occupancy(size, registers, 0))
        return name, name, registers, int(usage["STACK"]) // 4, threads

    def unload_module(self, _: Any) -> None:
        pass


class _Driver(CudaDriver):  # type: ignore[misc]
    def __init__(self, emulated: Gpu) -> None:
        index = _Index()
        index.capability = emulated.arch.capability
        self.utils, self.launcher_cls = _Utilities(emulated), _Launcher
        self.get_current_device = lambda: index
        self.set_current_device = marks.is_cuda
        self.get_current_stream = lambda _=None: 0
        self.get_device_capability = lambda _=None: emulated.capability

    def get_active_torch_device(self) -> torch.device:
        return marks.CUDA

    # A `do_bench` that was imported before the block asks for this first.
    get_empty_cache_for_benchmark = refusal("A GPU's timer", "the emulator's time says nothing of a GPU's")


def _untimed(name: str) -> Callable[..., Any]:
    stock = getattr(triton.testing, name)

    @functools.wraps(stock)
    def run_once(*args: Any, **options: Any) -> Any:
        if gpu.emulated is None:  # it was imported inside the block
            return stock(*args, **options)
        given = inspect.signature(stock).bind(*args, **options).arguments
        given["fn"]()
        time, count = no_time(name), len(given.get("quantiles") or ())
        return (
            [time] * max(count, 1) if count > 1 or (not count and given.get("return_mode") == "all") else time
        )

    return run_once


def _first_configuration(stock: Callable[..., Any]) -> Callable[..., Any]:
    """The choice is kept apart from the tuner's own, and off the disk, where a GPU's run would find it."""
    chosen: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def run(tuner: Any, *args: Any, **options: Any) -> Any:
        def first(keywords: Any) -> list[Any]:
            configs = Autotuner.prune_configs(tuner, keywords)
            config = next((each for each in configs if _loads(tuner, each, args, options)), configs[0])
            message = f"{tuner.base_fn.__name__} is not autotuned in the emulator, and takes its first "
            warnings.warn(f"{message}configuration that fits: {config}", stacklevel=1)
            return [config]

        untimed = {"prune_configs": first, "_bench": lambda *_, **__: [math.nan] * 3}
        with patches.replaced(tuner, cache=chosen.setdefault(tuner, {}), cache_results=False, **untimed):
            return stock(tuner, *args, **options)

    return run


def _loads(tuner: Any, config: Any, args: Any, options: Any) -> bool:
    """A GPU's autotuner passes over a configuration that fails in one of these ways."""
    options = {**options, **config.all_kwargs()}
    if config.pre_hook:
        config.pre_hook({**tuner.nargs, **options})
    try:
        tuner.fn.run(*args, **{**options, "warmup": True})._init_handles()
    except (OutOfResources, CompileTimeAssertionFailure, PTXASError):
        return False
    return True


_stock_run = Autotuner.run


@contextlib.contextmanager
def installed(emulated: Gpu) -> Iterator[None]:
    timers = {name: _untimed(name) for name in ("do_bench", "do_bench_cudagraph")}
    with (
        patches.replaced(driver, _active=_Driver(emulated)),  # as `set_active` does
        patches.replaced(Autotuner, run=_first_configuration(_stock_run)),
        patches.replaced(triton.testing, **timers),
    ):
        yield
