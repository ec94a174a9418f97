"""Compares the SASS and the resources of every library kernel with those of another commit.

    python -m scripts.diff_kernels COMMIT [--only REGEX] [--estimate] [--keep FOLDER]

Each call is made in both trees, through the public functions, and its kernels are built but not run. Only
what differs is listed. With --estimate, calls for sm_80, sm_90a and sm_100a also get the time that
`tc.estimate` gives for an A100, an H100 and a B200. --keep leaves both listings of each kernel, for `diff`.
Exits with 1 if a main loop is longer, or a kernel takes more registers or spills more.
"""

import argparse
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
GPUS = {"sm_80": "A100", "sm_90a": "H100", "sm_100a": "B200"}
EPILOGUES = {
    "bias": "accum + bias",
    "GELU and residual": "gelu(accum + bias) + C",
    "column maxima": "accum, max(accum, dim=[0])",
}
LIMITS = ("loop", "registers", "spills")


def calls():
    """Each one's name, targets, function, tensors and keywords."""
    import torch

    import tirx_cuda as tc

    k, both = tc.kernels, ("sm_80", "sm_90a")

    def blank(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    for dtype, width in (
        (torch.bfloat16, 4096),
        (torch.float32, 4096),
        (torch.half, 1001),
        (torch.half, 2**16),
    ):
        x, name = blank(2**24 // width, width, dtype=dtype), f"{str(dtype)[6:]} {width}"
        yield f"rmsnorm {name}", ["sm_90a"], k.rmsnorm, (x, blank(width, dtype=dtype)), {}
        yield f"softmax {name}", ["sm_90a"], k.softmax, (x,), {}
        yield f"silu_mul {name}", ["sm_90a"], k.silu_mul, (x, torch.empty_like(x)), {}
    yield "silu_mul halves", ["sm_90a"], k.silu_mul, blank(4096, 8192).chunk(2, -1), {}

    a, b = blank(4096, 4096), blank(4096, 4096)
    yield "gemm", [*GPUS, "sm_120"], k.gemm, (a, b.T), {}
    yield "gemm transposed", both, k.gemm, (a.T, b), {}
    yield "gemm small", both, k.gemm, (a[:512], b[:512].T), {}
    yield "gemm split", ["sm_90a"], k.gemm, (a[:16], b.T), {}
    yield "gemm packed", ["sm_90a"], k.gemm, (a[:, 1:], b[1:]), {"out_dtype": torch.float32}
    for dtype in torch.float32, torch.int8, torch.float8_e4m3fn:
        operands = blank(4096, 4096, dtype=dtype), blank(4096, 4096, dtype=dtype).T
        yield f"gemm {str(dtype)[6:]}", ["sm_89", "sm_90a"], k.gemm, operands, {}
    scales = {"scale_a": blank(4096, 1).float(), "scale_b": blank(1, 4096).float()}
    yield "gemm scaled", ["sm_89", "sm_90a"], k.gemm, operands, scales
    yield "gemm tf32", both, k.gemm, (a.float(), b.float().T), {"tf32": True}
    for name, text in EPILOGUES.items():
        epilogue = tc.epilogue(f"def f(accum, bias, C): return {text}")
        yield f"gemm {name}", both, k.gemm, (a, b.T), {"epilogue": epilogue, "bias": blank(4096), "C": a}

    for size, causal in (64, False), (128, False), (128, True):
        name, operands = f"attention {size}{' causal' * causal}", [blank(2, 16, 2048, size) for _ in "qkv"]
        yield name, [*GPUS] if causal else both, k.attention, operands, {"causal": causal}
    cache = blank(4, 8, 4096, 128)
    yield "attention decode", ["sm_90a"], k.attention, (blank(4, 32, 1, 128), cache, cache.clone()), {}


def describe(options):
    """Prints a line of JSON for each kernel of whichever tree is on the path."""
    from unittest import mock

    import sass

    import tirx_cuda as tc

    for name, archs, function, tensors, keywords in calls():
        for arch in (arch for arch in archs if re.search(options.only, f"{name} {arch}")):
            call = functools.partial(function, *tensors, arch=arch, **keywords)
            with mock.patch.object(tc.Kernel, "__call__", autospec=True) as launch:
                call()
            has_time = options.estimate and arch in GPUS
            times = (
                [each.microseconds for each in tc.estimate(call, gpu=GPUS[arch]).launches] if has_time else []
            )
            for number, kernel in enumerate(each.args[0] for each in launch.call_args_list):
                listing = sass.instructions(kernel.sass)
                main = next((loop for loop in sass.loops(kernel.sass) if loop.multiplies), None)
                record = {
                    "name": f"{name} {arch}{f' #{number + 1}' * bool(number)}",
                    "listing": listing,
                    "instructions": len(listing),
                    "loop": len(main.instructions) if main else 0,
                    "registers": kernel.resources.registers,
                    "spills": kernel.resources.spill_bytes,
                    "shared": kernel.resources.shared_bytes,
                    "estimate": round(times[number], 1) if times else None,
                }
                print(json.dumps(record))


def kernels_of(tree):
    command = [sys.executable, __file__, *sys.argv[1:], "--describe"]
    environment = os.environ | {"PYTHONPATH": str(tree)}
    lines = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return {record.pop("name"): record for record in map(json.loads, lines)}


def compare(options):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", options.commit, "tirx_cuda"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        before, after = kernels_of(folder), kernels_of(ROOT)
    same, worse = 0, False
    for name in before | after:
        if name not in before or name not in after:
            print(f"{name:40}{'new' if name in after else 'gone'}")
            continue
        old, new = before[name], after[name]
        for side, record in {"before": old, "after": new}.items() if options.keep else ():
            (options.keep / side).mkdir(parents=True, exist_ok=True)
            (options.keep / side / name).write_text("\n".join(record["listing"]) + "\n")
        changes = [f"{key} {old[key]} -> {new[key]}" for key in [*old][1:] if old[key] != new[key]]
        is_worse = any(new[key] > old[key] for key in LIMITS)
        same, worse = same + (old == new), worse or is_worse
        if old != new:
            print(
                f"{name:40}{', '.join(changes) or 'another order, or other registers'}{'  WORSE' * is_worse}"
            )
    print(f"{same} of {len(after)} kernels are as they were.")
    sys.exit(worse)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("--only", default="", metavar="REGEX")
    parser.add_argument("--estimate", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    parser.add_argument("--describe", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    (describe if options.describe else compare)(options)
