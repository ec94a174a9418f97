"""The autotuner: on a GPU it checks and times an op's candidates, and remembers the winner.

A winner is one JSON file under the cache folder: `{"version": 1, "gpu", "problem", "config", "median_us"}`.
With no GPU it ranks them by estimate. That file has `estimated_us`, and a `gpu` that is no real one's name.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from tirx_cuda.compiler import cache
from tirx_cuda.errors import BuildError, DeviceError
from tirx_cuda.kernels import launches
from tirx_cuda.kernels.launches import Launches
from tirx_cuda.runtime import sampling
from tirx_cuda.runtime.timing import time_on_gpu
from tirx_cuda.timing.gpus import Gpu, like

Config = TypeVar("Config")

FORMAT = 1
_MOST_ESTIMATED = 6  # candidates, since each takes seconds
_TOLERANCE = 2**-6  # of the largest value: four times bfloat16's rounding, and far below a wrong tile's error

_is_tuning = ContextVar("tirx_cuda_autotune", default=False)


@dataclass(frozen=True)
class Task(Generic[Config]):
    key: tuple[Any, ...]  # JSON values that name the class of problems that share a winner
    candidates: Sequence[Config]  # the default first
    why_not: Callable[[Config], str | None]
    allocate: Callable[[Launches], torch.Tensor]  # a result
    launch: Callable[[Launches, Config, torch.Tensor], None]  # adds those that write such a tensor
    expected: Callable[[], torch.Tensor] | None  # if None, what the default gives


@contextlib.contextmanager
def autotune() -> Iterator[None]:
    """Inside this block, a call first tunes its kernel, unless a winner is already known.

    Winners are kept on disk and used from then on, outside the block too. One that was chosen by estimate,
    for CPU tensors, serves only the emulator, estimates and exports.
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
    default, real = task.candidates[0], _gpu_name(call.gpu)
    model = like(call.arch)
    if not (name := real or (model and f"{model.name}, by estimate")):
        return default
    with contextlib.suppress(TypeError):  # it has no winner, or one with other fields
        winner = type(default)(**_load(cache.folder(), name, task.key))
        if not task.why_not(winner):
            return winner
    if not is_tuning():
        return default
    try:
        with torch.no_grad():
            times = _measured(call, task, name) if real or not model else _estimated(call, task, model)
    except torch.OutOfMemoryError:
        warnings.warn(f"{task.key} is not tuned: the reference result does not fit in memory", stacklevel=1)
        return default
    if not times:
        return default
    winner = min(times, key=times.__getitem__)
    record = {"version": FORMAT, "gpu": name, "problem": task.key, "config": dataclasses.asdict(winner)}  # type: ignore[call-overload]
    record["median_us" if real else "estimated_us"] = times[winner]
    cache.write_atomically(_path(cache.folder(), name, task.key), json.dumps(record).encode())
    _load.cache_clear()
    launches.forget()
    return winner


def _trials(
    call: Launches, task: Task[Config], out: torch.Tensor, most: int
) -> Iterator[tuple[Config, Launches]]:
    for config in task.candidates[:most]:
        try:
            task.launch(trial := call.afresh(), config, out)
        except BuildError as error:
            warnings.warn(f"{config} is skipped: {error}", stacklevel=1)
        else:
            yield config, trial


def _estimated(call: Launches, task: Task[Config], gpu: Gpu) -> dict[Config, float]:
    trials = _trials(call, task, task.allocate(call.afresh()), _MOST_ESTIMATED)
    return {
        config: sum(x.microseconds for x in sampling.estimates(trial.run, gpu)) for config, trial in trials
    }


def _measured(call: Launches, task: Task[Config], gpu: str) -> dict[Config, float]:
    call.run()
    out, times = task.allocate(call.afresh()), {}
    if task.expected is None:
        next(_trials(call, task, out, 1))[1].run()
    expected = (task.expected().to(out.dtype) if task.expected else out).to(torch.float32, copy=True)
    floor = torch.finfo(out.dtype).tiny if out.is_floating_point() else 0
    allowed = _TOLERANCE * expected.abs().max().clamp(min=floor)
    if not allowed.isfinite():
        warnings.warn(f"{task.key[0]} is not tuned on inputs whose result is not finite", stacklevel=1)
        return {}
    for config, trial in _trials(call, task, out, len(task.candidates)):
        out.fill_(torch.nan if out.is_floating_point() else torch.iinfo(out.dtype).max)
        trial.run()
        if ((out - expected).abs() <= allowed).all():
            times[config] = time_on_gpu(trial.run, out.device, 20).median_us
        else:
            warnings.warn(f"{config} gives a wrong result for {task.key}, and is skipped", stacklevel=1)
    if not times:
        raise DeviceError(f"no configuration gives the right result for {task.key} on {gpu}")
    return times


@functools.cache
def _gpu_name(device: torch.device | None) -> str | None:
    return device and torch.cuda.get_device_name(device)  # type: ignore[return-value]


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
