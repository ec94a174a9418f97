"""The autotuner: on a GPU it checks and times a template's candidates, and remembers the winner.

A winner is one JSON file under the cache folder: `{"version": 1, "gpu", "problem", "config", "median_us"}`.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from tirx_cuda.compiler import cache
from tirx_cuda.errors import BuildError, DeviceError
from tirx_cuda.kernels import launches
from tirx_cuda.kernels.launches import Launches
from tirx_cuda.runtime.timing import time_on_gpu

Config = TypeVar("Config")

FORMAT = 1
_TOLERANCE = 2**-6  # of the largest value: four times bfloat16's rounding, and far below a wrong tile's error

_is_tuning = ContextVar("tirx_cuda_autotune", default=False)


@dataclass(frozen=True)
class Task(Generic[Config]):
    key: tuple[Any, ...]  # JSON values that name the class of problems that share a winner
    out: torch.Tensor
    default: Config
    candidates: Callable[[], list[Config]]
    launch: Callable[[Launches, Config, torch.Tensor], None]  # adds those that write this tensor
    expected: Callable[[], torch.Tensor]


@contextlib.contextmanager
def autotune() -> Iterator[None]:
    """Inside this block, a call on a GPU first tunes its kernel, unless a winner is already known.

    Winners are kept on disk and used from then on, outside the block too. CPU tensors are never tuned.
    """
    token = _is_tuning.set(True)
    launches.forget()
    try:
        yield
    finally:
        _is_tuning.reset(token)


def is_tuning() -> bool:
    return _is_tuning.get()


def choose(call: Launches, task: Task[Config]) -> Config:
    """`call` has the steps that prepare the task's operands."""
    gpu = _gpu_name(task.out.device)
    if gpu is None:
        return task.default
    stored = _load(cache.folder(), gpu, task.key)
    if stored is not None:
        # A winner that this release no longer offers for the problem is passed over.
        winner = next((c for c in task.candidates() if _fields(c) == stored), None)
        if winner is not None:
            return winner
    if not is_tuning():
        return task.default
    try:
        with torch.no_grad():
            return _tune(call, task, gpu)
    except torch.OutOfMemoryError:
        warnings.warn(f"{task.key} is not tuned: the reference result does not fit in memory", stacklevel=1)
        return task.default


def _tune(call: Launches, task: Task[Config], gpu: str) -> Config:
    call.run()
    expected, times = task.expected().to(task.out.dtype).float(), {}
    floor = torch.finfo(task.out.dtype).tiny if task.out.is_floating_point() else 0
    allowed = _TOLERANCE * expected.abs().max().clamp(min=floor)
    if not allowed.isfinite():
        warnings.warn(f"{task.key[0]} is not tuned on inputs whose result is not finite", stacklevel=1)
        return task.default
    out = torch.empty_like(task.out)
    for config in task.candidates():
        out.fill_(torch.nan if out.is_floating_point() else torch.iinfo(out.dtype).max)
        try:
            task.launch(trial := call.afresh(), config, out)
            trial.run()
        except BuildError as error:
            warnings.warn(f"{config} is skipped: {error}", stacklevel=1)
            continue
        if ((out - expected).abs() <= allowed).all():
            times[config] = time_on_gpu(trial.run, out.device, 20).median_us
        else:
            warnings.warn(f"{config} gives a wrong result for {task.key}, and is skipped", stacklevel=1)
    if not times:
        raise DeviceError(f"no configuration gives the right result for {task.key} on {gpu}")
    winner = min(times, key=times.__getitem__)
    record = {
        "version": FORMAT,
        "gpu": gpu,
        "problem": task.key,
        "config": _fields(winner),
        "median_us": times[winner],
    }
    cache.write_atomically(_path(cache.folder(), gpu, task.key), json.dumps(record).encode())
    _load.cache_clear()
    launches.forget()
    return winner


@functools.cache
def _gpu_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def _fields(config: Any) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}


def _path(folder: Path, gpu: str, key: tuple[Any, ...]) -> Path:
    return folder / "tuning" / f"{hashlib.sha256(json.dumps([gpu, key]).encode()).hexdigest()[:32]}.json"


@functools.lru_cache(maxsize=4096)
def _load(folder: Path, gpu: str, key: tuple[Any, ...]) -> Any:
    """A damaged file, or one from a later release, is no winner."""
    try:
        record = json.loads(_path(folder, gpu, key).read_bytes())
        return record["config"] if record["version"] == FORMAT else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
