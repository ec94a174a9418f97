"""The graph compiler's figures that need no GPU.

python -m scripts.bench_graph [counts] [planning] [calls]
"""

import functools
import gc
import math
import sys
import time
import timeit

import torch

import tirx_cuda as tc
from scripts import bench_models
from scripts.baselines import inductor_kernels

ROWS = 64  # of the 4096 that Inductor's kernels are specialised to; each row costs the same


def rmsnorm_residual(x, residual, weight):
    total = x + residual
    return total, total.rms_norm(x.shape[-1], weight, 1e-6)


def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return [x * cos + tc.Tensor.cat([-second, first], -1) * sin]


# By the name of Inductor's kernel.
CASES = {
    "rmsnorm_residual": rmsnorm_residual,
    "layernorm_gelu": lambda x, w: [x.layer_norm(x.shape[-1], w).gelu()],
    "softmax": lambda x: [x.softmax(-1)],
    "rope": rope,
    "silu_mul": lambda gate, up: [gate.silu() * up],
}


def compare(name: str, rows: int = ROWS) -> tuple[tc.Plan, tc.emulator.Profile, tc.emulator.Profile]:
    """Our plan, our one launch and Inductor's, each checked against torch."""
    function, *shapes = (inductor_kernels.CASES | inductor_kernels.GRAPH_CASES)[name]
    torch.manual_seed(0)
    inputs = [torch.randn((rows, *shape[1:]) if len(shape) > 1 else shape).bfloat16() for shape in shapes]
    expected = function(*inputs)
    expected = list(expected) if isinstance(expected, tuple) else [expected]

    first, *rest = CASES[name](*(tc.Tensor(x, "emulator", arch="sm_90a") for x in inputs))
    plan = first.plan(*rest)
    with tc.emulator.record() as profiles:
        first.realize(*rest)
    (ours,) = profiles

    kernel, outputs = inductor_kernels.build(name), [torch.empty_like(x) for x in expected]
    sizes = [rows, inductor_kernels.WIDTH] if "r0_numel" in kernel.signature else [expected[0].numel()]
    theirs = kernel.launch((sizes[0] // kernel.constants["XBLOCK"],), *inputs, *outputs, *sizes)
    for results in ([x.torch() for x in (first, *rest)], outputs):
        torch.testing.assert_close(results, expected, atol=3e-2, rtol=2e-2)
    return plan, ours, theirs


def counts() -> None:
    print(f"bf16, {ROWS} rows of 4096, sm_90a")
    for name in CASES:
        plan, ours, theirs = compare(name)
        ratio = ours.warp_instructions / theirs.warp_instructions
        moved = ours.distinct_bytes_read + ours.distinct_bytes_written
        print(
            f"  {name:17} warp instructions {ratio:.2f} of Inductor's "
            f"({ours.warp_instructions // ROWS} / {theirs.warp_instructions // ROWS} a row); "
            f"plan's bytes {plan.static_total_bytes / moved:.3f} of the emulator's"
        )


def layers(ops: int, width: int) -> tc.Tensor:
    """About 20 ops a layer: a norm, two products, an activation and a residual."""
    x, weight = (tc.Tensor(torch.zeros(rows, width), "emulator") for rows in (8, width))
    for _ in range(ops // 20):
        x = x + (x.layer_norm(width) @ weight).gelu() @ weight
    return x


def chain(ops: int, width: int) -> tc.Tensor:
    x = tc.Tensor(torch.zeros(width), "emulator")
    for _ in range(ops // 2):
        x = (x + 1).tanh()
    return x


def planning() -> None:
    print("planning, least processor time of 5")
    for graph in (chain, layers):
        least = dict.fromkeys((2_000, 20_000), math.inf)
        for attempt in range(5):
            for ops in least:
                result = graph(ops, 16 + 8 * attempt)  # a new shape, so that no plan is remembered
                gc.collect()
                start = time.process_time()
                result.plan()
                least[ops] = min(least[ops], time.process_time() - start)
        small, large = least.values()
        print(
            f"  {graph.__name__:7} 20,000 ops take {large / small:.1f} times as long as 2,000 ({large:.2f} s)"
        )


def calls() -> None:
    """Its tensors are so small that a call's time is all Python's."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    x, llama = torch.randn(2, 8), bench_models.model("llama", 4, torch.float32)
    layer = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))
    cases = {
        "x * 2": (lambda x: x * 2, x, False),
        "a layer": (layer, x, False),
        "a layer, with autograd on": (layer, x, True),
        "a Llama of 4 layers": (lambda ids: llama(ids, use_cache=False).logits, torch.tensor([[1]]), False),
    }
    print("tc.compile on the device cpu, least time of 200 rounds")
    for name, (function, argument, is_grad_enabled) in cases.items():
        with torch.set_grad_enabled(is_grad_enabled):
            compiled, start = tc.compile(function, "cpu"), time.process_time()
            compiled.plan(argument)
            first = time.process_time() - start
            torch.testing.assert_close(compiled(argument), function(argument), rtol=1e-4, atol=1e-4)
            pair = [functools.partial(f, argument) for f in (compiled, function)]
            rounds = [[timeit.timeit(f, number=4) / 4e-6 for f in pair] for _ in range(200)]
        ours, eager = map(min, zip(*rounds, strict=True))
        print(
            f"  {name:26} warm call {ours / eager:.2f} of eager's ({ours:.1f} and {eager:.1f} us); "
            f"tracing and planning {first:.2f} s"
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["counts", "planning", "calls"]:
        {"counts": counts, "planning": planning, "calls": calls}[part]()
