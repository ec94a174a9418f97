"""Times the library and the compiler on a GPU, beside their peers in the same run.

python -m scripts.bench_gpu run times.jsonl [--only REGEX] [--configs] [--seed S]   # on a GPU
python -m scripts.bench_gpu estimate times.jsonl                                     # anywhere
python -m scripts.bench_gpu show times.jsonl

Each ratio is a peer's time over ours, so more is better. `estimate` adds `tc.estimate`'s times to the file.
"""

import argparse
import collections
import dataclasses
import functools
import json
import multiprocessing
import os
import re
import statistics
import traceback
from pathlib import Path
from typing import Any

import torch

import tirx_cuda as tc
from scripts.bench_gpu import cases
from tirx_cuda.runtime.timing import time_on_gpu

Record = dict[str, Any]

_REPEATS = 15


def chosen(only: str, seed: int) -> dict[str, Any]:
    named = {" ".join(map(str, (make.__name__, *sizes))): (make, sizes) for make, sizes in cases.every(seed)}
    return {name: case for name, case in named.items() if re.search(only, name)}


def entrants(contest: cases.Contest, with_configs: bool) -> dict[str, cases.Function]:
    configs = {
        "/".join(map(str, dataclasses.astuple(config))): functools.partial(contest.ours, config=config)
        for config in contest.configs * with_configs
    }
    return contest.peers | {"ours": contest.ours} | configs


def checked(contest: cases.Contest, with_configs: bool) -> Record:
    """It builds each entrant. One of ours must agree with the first peer, and give the same bits twice."""
    expected, failures = None, {}
    for name, function in entrants(contest, with_configs).items():
        try:
            found = function(*contest.args)
            expected = found.float().flatten() if expected is None and name in contest.peers else expected
            error = ((found.float().flatten() - expected).norm() / expected.norm()).item()
            if not error <= contest.tolerance:
                failures[name] = f"it is off by {error:.3g} of the reference's norm"
            elif name not in contest.peers and not torch.equal(found, function(*contest.args)):
                failures[name] = "a second call gave other bits"
        except Exception:
            failures[name] = traceback.format_exc()[-1500:]
    return {"peers": list(contest.peers), "flops": contest.flops, "failures": failures}


def timed(contest: cases.Contest, with_configs: bool, failures: Record) -> Record:
    calls = {
        name: functools.partial(function, *contest.args)
        for name, function in entrants(contest, with_configs).items()
        if name not in failures
    }
    if contest.bytes:
        target, source = torch.empty(2, contest.bytes // 512 * 256, dtype=torch.uint8, device="cuda")
        calls["copy"] = functools.partial(target.copy_, source)
    times = {name: time_on_gpu(call, torch.device("cuda"), _REPEATS) for name, call in calls.items()}
    return {
        "microseconds": {name: round(time.median_us, 2) for name, time in times.items()},
        "includes_host": [name for name, time in times.items() if time.includes_host],
    }


@torch.no_grad()
def work(options: argparse.Namespace, taken: Any, built: Any, turn: Any) -> None:
    """All processes build at once. Then each has the GPU to itself in turn."""
    torch._dynamo.config.recompile_limit = 64
    waiting, own = list(chosen(options.only, options.seed).items()), []
    try:
        while True:
            with taken.get_lock():
                number, taken.value = taken.value, taken.value + 1
            if number >= len(waiting):
                break
            name, (make, sizes) = waiting[number]
            try:
                contest = make(cases.Draw("cuda"), *sizes)
                own.append((contest, {"name": name, **checked(contest, options.configs)}))
            except Exception:
                print(f"{name} cannot be set up: {traceback.format_exc()}", flush=True)
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    finally:
        built.wait()
    with turn, options.file.open("a", buffering=1) as file:
        for contest, record in own:
            about = {"gpu": torch.cuda.get_device_name(), "seed": options.seed}
            print(json.dumps(record | about | timed(contest, options.configs, record["failures"])), file=file)
        torch.cuda.empty_cache()


def run(options: argparse.Namespace) -> None:
    os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
    options.file.open("x").close()
    context, count = (
        multiprocessing.get_context("spawn"),
        min(options.jobs, len(chosen(options.only, options.seed))),
    )
    shared = options, context.Value("i"), context.Barrier(count), context.Lock()
    workers = [context.Process(target=work, args=shared) for _ in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def estimate(records: list[Record], only: str) -> None:
    for record in records:
        make, sizes = chosen("", record["seed"])[record["name"]]
        if re.search(only, record["name"]) and make is not cases.llama:
            contest, gpu = make(cases.Draw("meta"), *sizes), re.search(r"[AHB]\d00", record["gpu"])[0]
            found = tc.estimate(contest.ours, *contest.args, gpu=gpu)
            record["estimate"] = [round(time, 2) for time in (found.low, found.microseconds, found.high)]


def show(records: list[Record]) -> None:
    ratios = collections.defaultdict(list)
    for record in sorted(records, key=lambda record: [x.rjust(20) for x in record["name"].split()]):
        times, part = dict(record["microseconds"]), record["name"].split()[0]
        for name, failure in record["failures"].items():
            print(f"{record['name']}: {name} FAILED: {failure.strip().splitlines()[-1][:200]}")
        if not (ours := times.pop("ours", None)):
            continue
        found = {name: times.pop(name) / ours for name in (*record["peers"], "copy") if name in times}
        best = min(times, key=times.__getitem__, default=None)
        found |= {"the best candidate": times[best] / ours} if best else {}
        found |= {"the estimate": record["estimate"][1] / ours} if "estimate" in record else {}
        words = [f"{ours:.1f} us", *[f"{record['flops'] / ours / 1e6:.0f} TFLOP/s"] * bool(record["flops"])]
        words += [f"{name} {ratio:.2f}" for name, ratio in found.items()] + [best] * bool(best)
        words += [f"{name} waited for Python" for name in record["includes_host"]]
        print(f"  {record['name']}: {', '.join(words)}")
        for name, ratio in found.items():
            ratios[part, name].append(ratio)
    for (part, name), each in ratios.items():
        mean = statistics.geometric_mean(each)
        print(
            f"{part}, {name} over ours: {mean:.2f} for {len(each)}, from {min(each):.2f} to {max(each):.2f}"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["run", "estimate", "show"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--only", default="", metavar="REGEX")
    parser.add_argument("--configs", action="store_true", help="time the autotuner's candidates too")
    parser.add_argument("--seed", type=int, default=0, help="of the products' shapes")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="processes that build")
    options = parser.parse_args()
    if options.command == "run":
        run(options)
    records = [json.loads(line) for line in options.file.read_text().splitlines()]
    if options.command == "estimate":
        estimate(records, options.only)
        options.file.write_text("".join(json.dumps(record) + "\n" for record in records))
    show(records)
    is_short = options.command == "run" and len(records) < len(chosen(options.only, options.seed))
    return int(is_short or any(set(record["failures"]) - set(record["peers"]) for record in records))


if __name__ == "__main__":
    raise SystemExit(main())
