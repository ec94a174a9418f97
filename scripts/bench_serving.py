"""How near the serving ops come to the speed of a copy, by estimate; and how often a sampler reads its row.

.venv/bin/python -m scripts.bench_serving [rows] [decode] [moe] [recurrences] [sampling] [--gpu G]

Only the necessary bytes count: the rows, the keys and values, the experts that have a route, or the states.
"""

import argparse
import functools

import torch

import tirx_cuda as tc
from scripts.bench_timings import blank, decode

FP8 = torch.float8_e4m3fn


@functools.cache
def copy_rate(gpu: str) -> float:
    x = blank(2**28)
    return 2 * x.nbytes / tc.estimate(tc.compile(torch.neg, "emulator"), x, gpu=gpu).microseconds


def show(what: str, size: int, estimate: tc.Estimate) -> None:
    times = " + ".join(f"{each.microseconds:.1f}" for each in estimate.launches)
    share = size / estimate.microseconds / copy_rate(estimate.gpu)
    print(f"  {share:.2f} of a copy's speed: {what}, {size / 1e6:.0f} MB in {times} us", flush=True)


def long_rows(gpu: str) -> None:
    for shape in (4096, 32768), (1024, 131072), (512, 262144), (16, 262144):
        x = blank(*shape)
        show(f"softmax of {shape}", 2 * x.nbytes, tc.estimate(tc.kernels.softmax, x, gpu=gpu))


def paged_decode(gpu: str) -> None:
    for batch, length in (1, 32768), (16, 4096), (64, 1024), (256, 2048):
        row = {"batch": batch, "length": length, "heads": 32, "kv_heads": 8, "head_dim": 128, "window": 0}
        show(f"{batch} x {length} keys", batch * length * 8 * 128 * 4, decode(row, gpu))


def mixtures(gpu: str) -> None:
    layers = {
        "Qwen3-30B": (128, 8, 2048, 768),
        "Mixtral": (8, 2, 4096, 14336),
        "DeepSeek-V3": (256, 8, 7168, 2048),
    }
    for name, (count, top_k, width, inner) in layers.items():
        for dtype, tokens in (torch.bfloat16, 16), (FP8, 16), (FP8, 1):
            logits = torch.randn(tokens, count, generator=torch.manual_seed(0))
            shapes = {"gate_up": (count, 2 * inner, width), "down": (count, width, inner)}
            weights = {key: blank(*shape, dtype=dtype) for key, shape in shapes.items()}
            size = sum(x.nbytes for x in weights.values()) // count * len(logits.topk(top_k).indices.unique())
            if dtype == FP8:
                blocks = {f"{key}_scales": (e, n // 128, k // 128) for key, (e, n, k) in shapes.items()}
                blocks["x_scales"] = tokens, width // 128
                weights |= {key: blank(*shape, dtype=torch.float32) for key, shape in blocks.items()}
            found = tc.estimate(
                tc.kernels.moe, blank(tokens, width, dtype=dtype), logits, top_k=top_k, gpu=gpu, **weights
            )
            show(f"{name} in {str(dtype)[6:]}, {tokens} tokens", size, found)


def recurrences(gpu: str) -> None:
    state, q, v = blank(64, 32, 128, 128, dtype=torch.float32), blank(64, 1, 16, 128), blank(64, 1, 32, 128)
    gates = blank(64, 1, 32), blank(64, 1, 32), blank(32), blank(32)
    show(
        "the delta rule",
        2 * state.nbytes,
        tc.estimate(tc.kernels.gated_delta_rule, state, q, q, v, *gates, gpu=gpu),
    )
    state, x, b, d = blank(64, 128, 64, 128), blank(64, 128, 64), blank(64, 8, 128), blank(128, 64)
    rates = blank(*state.shape[1:], dtype=torch.float32)
    show(
        "Mamba",
        2 * state.nbytes,
        tc.estimate(tc.kernels.mamba_update, state, x, x, rates, b, b, d, d, gpu=gpu),
    )


def sampling(gpu: str) -> None:
    """Counted by the emulator, as the bytes that threads load."""
    probs = torch.randn(12, 128256, generator=torch.manual_seed(0)).softmax(1)
    for top_k, top_p in (
        (50, None),
        (1000, None),
        (None, 0.1),
        (None, 0.9),
        (50, 0.9),
        (1000, 0.9),
        (10000, 0.9),
    ):
        with tc.emulator.record() as profiles:
            tc.kernels.sample(probs, top_k, top_p)
        time = tc.estimate(tc.kernels.sample, probs, top_k, top_p, gpu=gpu).microseconds
        reads = profiles[0].global_bytes_read / probs.nbytes
        print(f"  top_k={top_k}, top_p={top_p}: {reads:.1f} reads, {time:.0f} us", flush=True)


PARTS = {
    "rows": long_rows,
    "decode": paged_decode,
    "moe": mixtures,
    "recurrences": recurrences,
    "sampling": sampling,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--gpu", default="H100")
    options = parser.parse_args()
    for part in options.parts or PARTS:
        print(part)
        PARTS[part](options.gpu)
