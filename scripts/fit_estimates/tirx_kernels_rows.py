"""The B200 times that PyPI's `tirx-kernels` records. Its own benchmarks run, with a sampler for a timer."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import tvm.tirx.bench
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import tirx_cuda as tc
from scripts.fit_estimates import deep_gemm
from scripts.fit_estimates.rows import Row
from tirx_cuda.emulator import api
from tirx_cuda.emulator.machine import grid
from tirx_cuda.emulator.sampling.sample import Sample
from tirx_cuda.estimation.stand_ins import zeros
from tirx_cuda.runtime import emulated
from tirx_cuda.runtime.sampling import samples_of
from tirx_cuda.timing.gpus import GPUS

LARGE = 1 << 20  # elements
PACKED_FP4 = 13  # CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN8B
ALIGNMENT = 256
INDICES = (torch.int32, torch.int64, torch.bool)
# Kernels that share an algorithm or their authors' code, by a word of their names. The first match counts.
FAMILIES = {
    "top-k": ("topk_clusters", "filtered_topk", "radix_topk", "sort_topk"),
    "sparse MLA": ("flashmla",),
    "attention": ("attention", "bsa_backward", "bsa_forward_blk"),
    "DeepGEMM": ("deepgemm", "mega_moe"),
    "other GEMMs": ("gemm",),
    "state space": ("selective_state",),
    "recurrent decode": ("decode",),
    "linear attention": ("gdn", "kda"),
    "norms": ("norm",),
    "elementwise": ("",),
}


class Sampled(BaseException):
    pass


class SkipLargeData(TorchDispatchMode):
    """Making the operands would take most of the time, so large ones are zeros. Indices are computed."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.compute(func, args, kwargs or {})
        is_new = isinstance(result, torch.Tensor) and not (func.is_view or func._schema.is_mutable)
        if not (is_new and result.is_cpu and result.numel() >= ALIGNMENT and result.data_ptr() % ALIGNMENT):
            return result
        return like(result).copy_(result)  # some benchmarks insist on a GPU's alignment

    def compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        inputs = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if func.is_view or (inputs and max(each.numel() for each in inputs) < LARGE // 64):
            return func(*args, **kwargs)
        try:
            shapes = pytree.tree_map_only(
                torch.Tensor,
                lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta"),
                (args, kwargs),
            )
            result = func(*shapes[0], **shapes[1] | ({"device": "meta"} if "device" in kwargs else {}))
        except Exception:  # its shape depends on its data
            return func(*args, **kwargs)
        if not isinstance(result, torch.Tensor) or result.numel() < LARGE:
            return func(*args, **kwargs)
        if result.dtype in INDICES and result.numel() < 16 * LARGE:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0] if args else None)
        return like(result)


def like(tensor: torch.Tensor) -> torch.Tensor:
    memory = zeros(tensor.untyped_storage().nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(memory, 0, tensor.shape, tensor.stride())


def forgiving(check: Any, *args: Any, **kwargs: Any) -> Any:
    """The launches that a benchmark checks before it times them have not run."""
    try:
        return check(*args, **kwargs)
    except AssertionError:
        return 0.0


def with_packed_fp4(encode: Any, memory: Any, dtype: Any, rank: int, *rest: int) -> Any:
    """The TVM that the times were measured with could ask for this type of tensor map, and 0.27 cannot."""
    if rest[4 * rank + 3 :] == (PACKED_FP4,):
        return encode(memory, "16u4_align8b", rank, *rest[:-1])
    return encode(memory, dtype, rank, *rest)


def run_if_small(launch: Any, _: Any) -> None:
    """Launches before the timed one either prepare it or check it."""
    has_products = any("mma" in step.instruction.opcode for step in launch.kernel.steps)
    if not has_products and launch.geometry.clusters * launch.geometry.lanes <= 4096:
        grid.run(launch)


def samples(kernel: str, label: str, family: str) -> list[Sample]:
    from tirx_kernels import registry, runner

    def timer(functions: dict[str, Callable[[], object]], **_: Any) -> None:
        raise Sampled(next(function for name, function in functions.items() if name.startswith("tir")))

    tvm.tirx.bench.bench = timer
    emulated.tensor_map = functools.partial(with_packed_fp4, emulated.tensor_map)
    deep_gemm.install()
    module = registry.load_kernel(kernel, strict=True)
    for name, function in list(vars(module).items()):
        if callable(function) and re.match(r"_?(assert|validate|check)_", name):
            setattr(module, name, functools.partial(forgiving, function))
    config = next(each for each in getattr(module, "BENCH_CONFIGS", module.CONFIGS) if each["label"] == label)
    with tc.emulate("sm_100a"), tc.emulator.options(checks=False):
        api.interceptor.set(run_if_small)
        prepared = runner.prepare_kernel_bench(
            kernel, config, module=module, require_cuda_uninitialized=False
        )
        try:
            with torch.no_grad() if family == "top-k" else SkipLargeData():  # top-k is steered by its data
                runner.run_prepared_kernel_bench(prepared)
        except Sampled as found:
            return samples_of(found.args[0], GPUS["B200"])
    return []


def measured() -> Iterator[tuple[Row, Callable[[], list[Sample]]]]:
    import tirx_kernels.registry

    tirx_kernels.registry.kernel_index()  # which takes seconds, so it is done before the processes fork
    results = json.loads((Path(tirx_kernels.__file__).parent / "bench_suite/baseline.json").read_text())[
        "results"
    ]
    for result in results:
        kernel, label = result["kernel"], result["config"]
        family = next(name for name, words in FAMILIES.items() if any(word in kernel for word in words))
        time = next(time for name, time in result["impls"].items() if name.startswith("tir"))
        row = Row("tirx-kernels", family, f"{kernel}.{label}", "B200", time)
        yield row, functools.partial(samples, kernel, label, family)
