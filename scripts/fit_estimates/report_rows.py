"""The times of our own kernels in a report of the GPU check."""

import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import tirx_cuda as tc
from scripts.fit_estimates.rows import Row
from scripts.gpu_check import kernels
from scripts.gpu_check.remote import references
from tirx_cuda.emulator.sampling.sample import Sample
from tirx_cuda.estimation.stand_ins import StandIns
from tirx_cuda.runtime.sampling import samples_of
from tirx_cuda.timing.gpus import GPUS, Gpu


def samples(call: kernels.Call, gpu: Gpu) -> list[Sample]:
    with tc.emulate(gpu.arch.name):
        inputs = StandIns().of("inputs", references.draw(call.inputs, torch.device("meta")))
        return samples_of(lambda: call.ours(*inputs, arch=gpu.arch.name), gpu)


def measured(path: Path) -> Iterator[tuple[Row, Callable[[], list[Sample]]]]:
    report = json.loads(path.read_bytes())
    name = report["machine"]["gpu"]
    if (gpu := next((gpu for gpu in GPUS.values() if gpu.name in name), None)) is None:
        raise SystemExit(f"{path} is from a {name}, which is not one of {', '.join(GPUS)}")
    calls = {f"timing {call}": call for call in kernels.large_calls(gpu.arch)}
    for check in report["checks"]:
        if (call := calls.get(check["name"])) and (time := check.get("microseconds", {}).get("ours")):
            row = Row("gpu-check", f"our {call.function}", str(call).replace("/", "-"), gpu.name, time)
            yield row, functools.partial(samples, call, gpu)
