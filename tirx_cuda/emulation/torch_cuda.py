"""`torch.cuda` as a program sees it. A launch ends before it returns, so streams order nothing."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from tirx_cuda.arch import MAX_THREADS_PER_BLOCK, REGISTERS_PER_SM, WARP_SIZE
from tirx_cuda.emulation import patches
from tirx_cuda.emulation.gpus import DEFAULT_SHARED_BYTES, Gpu, check_index, no_time, refusal
from tirx_cuda.emulation.marks import CUDA, is_cuda

_Generator, _stock_fork_rng = torch.Generator, torch.random.fork_rng


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _always(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


class Event:
    __init__ = record = wait = synchronize = _nothing
    query = _always(True)

    def elapsed_time(self, end_event: "Event") -> float:
        return no_time("torch.cuda.Event.elapsed_time")


class Stream(contextlib.nullcontext[None]):
    device, device_index, cuda_stream = CUDA, 0, 0
    wait_event = wait_stream = synchronize = _nothing
    query = _always(True)

    def __init__(self, *_: Any, **__: Any) -> None:
        self.enter_result: Any = self

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


class _Device(contextlib.nullcontext[None]):
    def __init__(self, device: Any) -> None:
        super().__init__()
        _choose(device)


def _choose(device: Any = None) -> None:
    if isinstance(device, int):
        check_index(device)
    else:
        is_cuda(device)


class _AnyGenerator(type):
    """Makes a CPU generator for `device="cuda"`, and is the class of every generator."""

    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return _Generator("cpu" if is_cuda(device) else device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _Generator)


def _autocast(stock: Callable[..., None]) -> Callable[..., None]:
    """The ops run on the CPU, so that is where they must be cast."""

    def initialise(self: Any, device_type: str, dtype: Any = None, *args: Any, **options: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        stock(self, device_type, dtype, *args, **options)

    return initialise


def _process_group(stock: Callable[..., Any]) -> Callable[..., Any]:
    def initialise(backend: str | None = None, *args: Any, **options: Any) -> Any:
        if "nccl" in str(backend).lower():
            refusal("NCCL", "one GPU is emulated")()
        return stock(backend, *args, **options)

    return initialise


def _fork_rng(_devices: Any = None, *args: Any, **options: Any) -> Any:
    """The CPU's generator is the only one."""
    options.pop("devices", None)
    return _stock_fork_rng([], *args, **options)


def _accelerator(functions: dict[str, Any]) -> dict[str, Any]:
    """The same GPU, as `torch.accelerator` shows it."""
    same = ("is_available", "device_count", "current_stream", "set_stream", "synchronize", "empty_cache")
    return {name: functions[name] for name in same} | {
        "current_accelerator": _always(torch.device("cuda")),
        "current_device_index": _always(0),
        "set_device_index": _choose,
    }


def _functions(gpu: Gpu) -> dict[str, Any]:
    arch, stream = gpu.arch, Stream()
    properties = SimpleNamespace(
        name=gpu.name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=gpu.memory_bytes,
        L2_cache_size=gpu.l2_bytes,
        multi_processor_count=gpu.processors,
        warp_size=WARP_SIZE,
        max_threads_per_block=MAX_THREADS_PER_BLOCK,
        max_threads_per_multi_processor=arch.threads_per_sm,
        regs_per_multiprocessor=REGISTERS_PER_SM,
        shared_memory_per_block=DEFAULT_SHARED_BYTES,
        shared_memory_per_block_optin=arch.shared_per_block,
        shared_memory_per_multiprocessor=arch.shared_per_sm,
    )
    answers = {
        "is_available": True,
        "is_initialized": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": gpu.name,
        "get_device_capability": gpu.capability,
        "get_device_properties": properties,
        "is_bf16_supported": arch.has("sm_80"),
        "mem_get_info": (gpu.memory_bytes, gpu.memory_bytes),
        "current_stream": stream,
        "default_stream": stream,
        "stream": stream,
        "is_current_stream_capturing": False,
    }
    idle = ("init", "empty_cache", "set_stream", "reset_peak_memory_stats", "reset_max_memory_allocated")
    graphs = refusal("A CUDA graph", "torch's ops run at once on the CPU, so call the function itself")
    return {
        **{name: _always(value) for name, value in answers.items()},
        **dict.fromkeys(idle, _nothing),
        **dict.fromkeys(["set_device", "synchronize"], _choose),
        **dict.fromkeys(["graph", "make_graphed_callables"], graphs),
        "CUDAGraph": type("CUDAGraph", (), {"__init__": graphs}),
        "manual_seed": torch.manual_seed,
        "manual_seed_all": torch.manual_seed,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "Event": Event,
        "Stream": Stream,
        "device": _Device,
    }


@contextlib.contextmanager
def installed(gpu: Gpu) -> Iterator[None]:
    ranges = dict.fromkeys(["range_push", "range_pop", "mark"], _nothing)
    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.shown_to_program(torch.cuda, **(functions := _functions(gpu))))
        stack.enter_context(patches.shown_to_program(torch.accelerator, **_accelerator(functions)))
        stack.enter_context(patches.shown_to_program(torch.random, fork_rng=_fork_rng))
        stack.enter_context(patches.shown_to_program(torch, Generator=_AnyGenerator("Generator", (), {})))
        stack.enter_context(patches.replaced(torch.cuda.nvtx, **ranges))
        stack.enter_context(patches.replaced(torch.autocast, __init__=_autocast(torch.autocast.__init__)))
        if torch.distributed.is_available():
            initialise = _process_group(torch.distributed.init_process_group)
            stack.enter_context(patches.replaced(torch.distributed, init_process_group=initialise))
        yield
