"""Runs checks in order, and writes a line of JSON for each."""

import contextlib
import json
import lzma
import math
import pkgutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import references
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Record = dict[str, Any]
Launch = Callable[..., Any]

_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
FOLDER = Path(__file__).parent
PLAN = json.loads((FOLDER / "plan.json").read_text())
CHUNKS = lzma.decompress((FOLDER / "chunks.xz").read_bytes())


def stored(record: Any) -> Any:
    """A tensor on the CPU, or a number."""
    if not isinstance(record, dict):
        return record
    size = PLAN["bundle"]["chunk_bytes"]
    data = bytearray().join(CHUNKS[index * size : (index + 1) * size] for index in record["chunks"])
    values = like(record, torch.frombuffer(data, dtype=torch.uint8))
    if record["strides"] is None:
        return values.clone()
    return torch.empty_strided(values.shape, record["strides"], dtype=values.dtype).copy_(values)


def like(record: Record, memory: torch.Tensor) -> torch.Tensor:
    dtype = getattr(torch, record["dtype"])
    return memory[: math.prod(record["shape"]) * dtype.itemsize].view(dtype).view(record["shape"])


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def differs(found: torch.Tensor, recorded: torch.Tensor) -> torch.Tensor:
    """For each element, in any bit but a NaN's."""
    unequal = (bytes_of(found) != bytes_of(recorded)).view(-1, found.itemsize).any(1)
    if found.is_floating_point():
        unequal &= ~(widened(found).isnan() & widened(recorded).isnan())
    return unequal


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.float() if tensor.itemsize < 4 else tensor).double().flatten()


def arguments(machine: Any, check: Record) -> list[Any]:
    return [arg.to(machine.device) if torch.is_tensor(arg) else arg for arg in map(stored, check["args"])]


def intrinsic(machine: Any, check: Record, launch: Launch) -> Record:
    args, differences = arguments(machine, check), []
    launch(*args)
    memory = [bytes_of(arg).cpu() if torch.is_tensor(arg) else None for arg in args]
    for result in check["results"]:
        found = like(result["emulator"], memory[result["argument"]][result["offset"] :])
        recorded = stored(result["emulator"])
        wrong = unequal = differs(found, recorded)
        if "allowed" in result:
            low, high = (widened(stored(end)) for end in result["allowed"])
            wrong = unequal & ~((low <= widened(found)) & (widened(found) <= high))
        if unequal.any():
            index = int((wrong if wrong.any() else unequal).nonzero()[0])
            counts = {"wrong": int(wrong.sum()), "differ_from_emulator": int(unequal.sum()), "of": len(wrong)}
            values = {
                "found": repr(found.flatten()[index].item()),
                "emulator": repr(recorded.flatten()[index].item()),
            }
            differences.append({"name": result["name"], **counts, "example": {"index": index, **values}})
    passed = not any(difference["wrong"] for difference in differences)
    return verdict(passed, kernel=check["detail"], results=len(check["results"]), differences=differences)


def kernel(machine: Any, check: Record, launch: Launch) -> Record:
    return judged(launch(*arguments(machine, check)).cpu(), check)


def stream(machine: Any, check: Record, launch: Launch) -> Record:
    real = arguments(machine, check)
    args = [torch.zeros_like(arg) for arg in real]
    with machine.late_stream():  # loading the kernel, and growing the stream's pool, might wait for the GPU
        launch(*args)
    with machine.late_stream():
        for arg, values in zip(args, real, strict=True):
            arg.copy_(values)
        found = launch(*args)
    return judged(found.cpu(), check)


def graph(machine: Any, check: Record, launch: Launch) -> Record:
    real = arguments(machine, check)
    args = [torch.zeros_like(arg) for arg in real]
    launch(*args)
    replay = machine.captured(lambda: launch(*args))
    for arg, values in zip(args, real, strict=True):
        arg.copy_(values)
    return judged(replay().cpu(), check)


def judged(found: torch.Tensor, check: Record) -> Record:
    error = references.error_of(found, check, [stored(arg) for arg in check["args"]])
    unequal = differs(found, stored(check["emulator"]))
    counts = {"differ_from_emulator": int(unequal.sum()), "of": len(unequal), "exact_mode": check["exact"]}
    return verdict(error <= check["tolerance"], error=error, tolerance=check["tolerance"], **counts)


def timing(machine: Any, check: Record, launch: Launch) -> Record:
    inputs = references.draw(check["inputs"], machine.device)
    found = launch(*inputs)
    error, moved = references.error_of(found, check, inputs), sum(t.nbytes for t in (*inputs, found))
    record = verdict(error <= check["tolerance"], error=error, tolerance=check["tolerance"])
    if record["status"] != "passed":
        return record
    times = {"ours": machine.microseconds(lambda: launch(*inputs))}
    if check["peers"]:
        eager, source = (
            references.FUNCTIONS[check["function"]],
            found.new_zeros(moved // 2, dtype=torch.uint8),
        )
        copy = torch.empty_like(source)  # it moves as many bytes as the kernel must
        times[check["peer"]] = machine.microseconds(lambda: eager(*inputs, **check["options"]))
        for name, backend in _BACKENDS.items() if check["function"] == "attention" else ():
            with contextlib.suppress(RuntimeError), sdpa_kernel(backend):  # it may not take these inputs
                times[name] = machine.microseconds(lambda: eager(*inputs, **check["options"]))
        times["device copy"] = machine.microseconds(lambda: copy.copy_(source))
    if ours := times["ours"]:
        record |= {"gigabytes_per_second": moved / ours / 1e3, "teraflops": check["flops"] / ours / 1e6}
    return record | {"microseconds": times, "estimates": check["estimates"]}


def compiled(machine: Any, check: Record, launch: Launch) -> Record:
    inputs = references.draw(check["inputs"], machine.device)
    function = torch.compile(references.FUNCTIONS[check["function"]], dynamic=False, fullgraph=True)
    times = {"torch.compile": machine.microseconds(lambda: function(*inputs, **check["options"]))}
    return verdict(True, microseconds=times)


def verdict(passed: bool, **details: Any) -> Record:
    return {"status": "passed" if passed else "failed", **details}


KINDS = {function.__name__: function for function in (intrinsic, kernel, stream, graph, timing, compiled)}


def main(pipe: str, machine_class: str, *indices: str) -> None:
    with open(int(pipe), "w", buffering=1) as answers:
        try:
            machine = pkgutil.resolve_name(machine_class)(PLAN["bundle"]["arch"])
            print(json.dumps({"status": "ready", **machine.describe()}), file=answers)
            for check in (PLAN["checks"][int(index)] for index in indices):
                launch = machine.load(FOLDER / check["artifact"])
                result = machine.instead_of(check, launch) or KINDS[check["kind"]](machine, check, launch)
                machine.wait()  # so that a fault is blamed on the check that caused it
                print(json.dumps(result), file=answers)
        except Exception:
            print(json.dumps({"status": "error", "error": traceback.format_exc()[-2000:]}), file=answers)


main(*sys.argv[1:])
