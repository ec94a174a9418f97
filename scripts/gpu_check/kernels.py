"""The library's kernels: every template and configuration when small, and the timed ones at full size."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch

import tirx_cuda as tc
from scripts.gpu_check.remote import references
from tirx_cuda.arch import Arch
from tirx_cuda.kernels import GemmConfig
from tirx_cuda.kernels.capacity import clusters_at_once
from tirx_cuda.kernels.flash import config as flash
from tirx_cuda.kernels.matmul import choice
from tirx_cuda.kernels.matmul import config as matmul
from tirx_cuda.kernels.op import BENCHMARKS, OPS, Benchmark
from tirx_cuda.timing.gpus import GPUS

if TYPE_CHECKING:
    from scripts.gpu_check.bundle import Check, Store

Source = Iterator[tuple[str, Callable[["Store"], list["Check"]]]]

_PROCESSORS = 132
_BY_HAND = ("gemm", "attention")  # whose cases are chosen below; any other op gets its own benchmark's
_SCHEDULES = [
    GemmConfig(template, *shape)
    for template in ("wgmma", "tcgen05")
    for shape in (
        (128, 256, 4, 2),
        (128, 208, 4, 2, 1, 2),
        (192, 128, 4, 1, 1, 4),
        (64, 48, 4, 1, 3, 2, True),
        (128, 128, 4, 2, 1, 1, False, True),
    )
] + [GemmConfig("mma", 128, 128, 3), GemmConfig("mma", 16, 64, 4, splits=3)]
_TF32_EPSILONS = 2**16  # tensor cores drop the last 13 bits of each float32 operand


def _generated(name: str, **fields: Any) -> Benchmark:
    return Benchmark(references.FUNCTIONS[name], references.INPUTS[name], error_floor=1.0, **fields)


def _quantised(a: torch.Tensor, b: torch.Tensor, *, format: str, arch: str) -> torch.Tensor:
    (a, scale_a), (b, scale_b) = (OPS[f"quantise_{format}"].function(x, arch=arch) for x in (a, b))
    return tc.kernels.scaled_gemm(a, b.T, scale_a, scale_b.T, arch=arch)


references.FUNCTIONS.update({name: case.reference for name, case in BENCHMARKS.items()})
references.INPUTS.update({name: case.inputs for name, case in BENCHMARKS.items()})
GENERATED = {
    "transposed_add": _generated("transposed_add"),
    "layer_norm": _generated("layer_norm"),
    "column_sums": _generated("column_sums", terms=lambda m, n: m),
    "running_sums": _generated("running_sums", terms=lambda m, n: n),
    "merged_heads": _generated("merged_heads", peer="SDPA", roundings=2),
} | {
    name: _generated(name, flops=BENCHMARKS["gemm"].flops, peer="cuBLAS")
    for name in ("linear_relu", "relu_linear", "block_maxima")
}
# fp8's own rounding is worth 8 of bfloat16's epsilons, in each operand.
CASES = BENCHMARKS | GENERATED | {"quantised": _generated("quantised", roundings=8)}
CASES |= {name: _generated(name, roundings=2) for name in ("capped_window", "delta_rule", "mamba")}
CASES["greedy"] = _generated("greedy", roundings=0)
_OURS = {name: op.function for name, op in OPS.items()} | {
    "quantised": _quantised,
    "capped_window": functools.partial(tc.kernels.attention, window=70, softcap=2.0),
    "delta_rule": lambda *x, arch: tc.kernels.gated_delta_rule(*x[:5], *x[4:], x[5], arch=arch)[1],
    "mamba": lambda state, x, a, b, d, arch: tc.kernels.mamba_update(state, x, x, a, b, b, d, d, arch=arch)[
        1
    ],
    "greedy": lambda probs, seed, arch: OPS["sample"].function(probs, seed, None, None, 5, 0.0, arch),
}


@dataclass(frozen=True)
class Call:
    function: str
    sizes: tuple[int, ...]  # as `tirx-cuda bench --shape` takes them
    dtype: str = "bfloat16"
    options: dict[str, Any] = field(default_factory=dict)
    transposed: tuple[int, ...] = ()  # which inputs are
    cache: tuple[int, int] | None = None  # attention: the heads and length of k and v, if not q's

    def __str__(self) -> str:
        words = [self.function, "x".join(map(str, self.sizes)), self.dtype]
        words += [f"{'ab'[index]}.T" for index in self.transposed]
        words += [f"keys={self.cache[0]}x{self.cache[1]}"] if self.cache else []
        for name, value in self.options.items():
            words.append(f"{name}={'/'.join(map(str, vars(value).values())) if name == 'config' else value}")
        return " ".join(words)

    @property
    def inputs(self) -> dict[str, Any]:
        shapes = dict.fromkeys("12", (self.sizes[0], *self.cache, self.sizes[3])) if self.cache else {}
        return {name: getattr(self, name) for name in ("function", "sizes", "dtype", "transposed")} | {
            "shapes": shapes
        }

    def describe(self, store: Store, arch: Arch) -> Check:
        case, inputs = CASES[self.function], self.inputs
        examples = references.draw(inputs, torch.device("meta"))
        is_generated = self.function in GENERATED
        export = (
            tc.compile(case.reference).export if is_generated else functools.partial(tc.export, self.ours)
        )
        artifact = store.artifact(lambda path: export(path, *examples, archs=arch.name))
        # In epsilons of the result's type.
        tolerance = {"float32": 32 + 2 * math.sqrt(case.terms(*self.sizes)), "int8": 0}.get(self.dtype, 2)
        tolerance = _TF32_EPSILONS if self.options.get("tf32") else tolerance * case.roundings
        flops = case.flops(*self.sizes) * (self.cache[1] / self.sizes[2] if self.cache else 1)
        return {
            "function": self.function,
            "artifact": artifact,
            "inputs": inputs,
            "options": {name: value for name, value in self.options.items() if name == "causal"},
            "tolerance": tolerance,
            "floor": case.error_floor,
            "flops": flops / (2 if self.options.get("causal") else 1),
            "peer": case.peer,
        }

    @property
    def ours(self) -> Callable[..., torch.Tensor]:
        if self.function not in GENERATED:
            return functools.partial(_OURS[self.function], **self.options)
        reference = CASES[self.function].reference
        return lambda *inputs, arch: tc.compile(reference, device="emulator", arch=arch)(*inputs)


def checks(arch: Arch) -> Source:
    def record(call: Call, store: Store, kind: str = "kernel") -> list[Check]:
        check = call.describe(store, arch)
        inputs = references.draw(check["inputs"], torch.device("cpu"))
        try:
            with tc.emulator.options(exact=True):
                result, check["exact"] = call.ours(*inputs, arch=arch.name), True
        except tc.emulator.Unsupported:  # not every tensor core's rounding has a model
            result, check["exact"] = call.ours(*inputs, arch=arch.name), False
        if (error := references.error_of(result, check, inputs)) > check["tolerance"]:
            raise tc.CheckError(f"{call} is wrong in the emulator, by {error} epsilons")
        return [
            check | {"kind": kind, "args": [*map(store.tensor, inputs)], "emulator": store.tensor(result)}
        ]

    for call in _small(arch):
        yield f"kernel {call}", functools.partial(record, call)
    for call in [Call("softmax", (8, 4096)), *[Call("gemm", (136, 264, 200))] * arch.has("sm_80")]:
        for kind in ("stream", "graph"):
            yield f"{kind} {call}", functools.partial(record, call, kind=kind)


def timings(arch: Arch) -> Source:
    def record(call: Call, is_large: bool, store: Store) -> list[Check]:
        check = call.describe(store, arch) | {"kind": "timing", "large": is_large}
        has_peers = "config" not in call.options and call.dtype == "bfloat16"
        compiled = check | {"kind": "compiled", "name": f"torch.compile {call}"}
        gpus = [name for name, gpu in GPUS.items() if gpu.arch == arch and "config" not in call.options]
        # A sampler's values steer it.
        inputs = references.draw(call.inputs, torch.device("cpu" if call.function == "greedy" else "meta"))
        ours = functools.partial(call.ours, arch=arch.name)
        estimates = {name: tc.estimate(ours, *inputs, gpu=name).microseconds for name in gpus}
        return [check | {"peers": has_peers, "estimates": estimates}, *[compiled] * has_peers]

    yield f"timing {(small := Call('rmsnorm', (8, 4096)))}", functools.partial(record, small, False)
    if arch.has("sm_80"):  # what a launch costs, and what a rehearsal can run in full
        for small in (Call("gemm", (128, 128, 128)), Call("attention", (1, 2, 128, 64))):
            yield f"timing {small}", functools.partial(record, small, False)
    for call in large_calls(arch):
        yield f"timing {call}", functools.partial(record, call, True)


def _gemm_configs(call: Call, arch: Arch) -> Iterator[Call]:
    m, n, k = call.sizes
    clusters = clusters_at_once(None, arch, arch.usual_sizes[0], True)
    problem = matmul.Problem(
        1, m, n, -(-k // 64), "bf16", arch, clusters, transposed=(False, not call.transposed)
    )
    configs = choice.candidates(problem)[:6] + [c for c in _SCHEDULES if not matmul.why_not(c, problem)] * (
        m < 1024
    )
    return (replace(call, options={"config": config}) for config in dict.fromkeys(configs))


def _attention_configs(call: Call, arch: Arch) -> Iterator[Call]:
    batch, heads, length, head_dim = call.sizes
    problem = flash.Problem(batch * heads, length, length, head_dim, head_dim, True, arch, _PROCESSORS)
    return (replace(call, options=call.options | {"config": config}) for config in flash.candidates(problem))


def _small(arch: Arch) -> Iterator[Call]:
    for function, case in BENCHMARKS.items():
        if case.axes != Benchmark.axes:  # which are those of rows
            yield from [Call(function, case.in_emulator)] * arch.has(case.oldest) * (function not in _BY_HAND)
            continue
        for dtype in ("bfloat16", "float16", "float32"):
            yield from (Call(function, sizes, dtype) for sizes in ((8, 4096), (5, 1001)))
        yield from (Call(function, sizes) for sizes in ((70, 64), (1, 131072)))
    for name in ("transposed_add", "layer_norm", "column_sums", "running_sums"):
        yield Call(name, (70, 1000), "float32")
    yield from (
        Call("delta_rule", (2, 2, 32)),
        Call("mamba", (2, 2, 32)),
        Call("greedy", (2, 9000), "float32"),
    )
    if not arch.has("sm_80"):
        return
    yield from (Call(name, (136, 272, 200)) for name in ("linear_relu", "relu_linear", "block_maxima"))
    yield from (Call("quantised", (136, 72, 256), options={"format": x}) for x in ("fp8", "mxfp8", "nvfp4"))
    yield Call("merged_heads", (2, 200, 3, 64))
    ragged = Call("gemm", (264, 264, 584))  # tiles hang over each edge, and every stage is used again
    yield from _gemm_configs(replace(ragged, transposed=(1,)), arch)
    yield ragged
    for transposed in ((0,), (1,), (0, 1)):
        yield replace(ragged, transposed=transposed)
    for dtype in ("float16", "float32", "int8", "float8_e4m3fn", "float8_e5m2"):
        yield from (Call("gemm", (rows, 136, 272), dtype, transposed=(1,)) for rows in (8, 136))
    yield Call("gemm", (136, 136, 272), "float32", {"tf32": True})
    yield from (Call("gemm", sizes) for sizes in ((131, 67, 77), (4, 128, 2048)))  # packed; split along K
    for head_dim, dtype in ((64, "float16"), (128, "bfloat16")):
        for causal in (False, True):
            yield from _attention_configs(
                Call("attention", (1, 1, 400, head_dim), dtype, {"causal": causal}), arch
            )
    yield Call("attention", (1, 8, 1, 128), cache=(2, 700))
    for head_dim in (40, 256):
        yield Call("attention", (1, 2, 200, head_dim), options={"causal": True})
    yield Call("capped_window", (1, 2, 300, 128))


def large_calls(arch: Arch) -> Iterator[Call]:
    names = [
        name for name in (*BENCHMARKS, "layer_norm") if name not in _BY_HAND and arch.has(CASES[name].oldest)
    ]
    yield from (Call(name, CASES[name].on_gpu) for name in names)
    if not arch.has("sm_80"):
        return
    square, long = Call("gemm", CASES["gemm"].on_gpu), Call("attention", CASES["attention"].on_gpu)
    yield square
    for sizes in (16, 4096, 4096), (128, 1024, 8192), (256, 8192, 8192), (8192, 4096, 1024):
        yield Call("gemm", sizes, transposed=(1,))
    yield Call("softmax", (256, 131072))
    yield from (
        Call("delta_rule", (64, 32, 128)),
        Call("mamba", (64, 32, 128)),
        Call("greedy", (64, 128256), "float32"),
    )
    yield Call("linear_relu", square.sizes)
    yield from (long, replace(long, options={"causal": True}))
    yield Call("attention", (16, 32, 1, 128), cache=(8, 4096))
    yield replace(square, dtype="float8_e4m3fn", transposed=(1,))
    # Every choice of the autotuner's, which shows whether the defaults are the right ones.
    yield from _gemm_configs(replace(square, transposed=(1,)), arch)
    yield from _attention_configs(replace(long, options={"causal": False}), arch)
