"""A pytest plugin that repeats each emulated launch on a real GPU, and logs where the two differ.

python -m pytest -p scripts.beside_gpu --differences=log.jsonl tests/emulator

A test goes on with the GPU's results, so its own assertions judge the hardware too. Only launches that the
emulator finished are repeated, so no planted race or deadlock reaches the GPU.
"""

import collections
import inspect
import json
import os
import pickle
import re
import select
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from tirx_cuda import emulator
from tirx_cuda.emulator import api, arguments, settings, tensor_map, views
from tirx_cuda.emulator.decode import decode
from tirx_cuda.emulator.machine import geometry

_PATIENCE = 20  # seconds
_EXAMPLES = 6
_DRIVER_CODES = {name: code for code, name in enumerate(tensor_map._DRIVER_TYPES.values())}


class Gpu:
    """`driver.py`, in a process that is replaced after a fault or a hang."""

    child: Any = None

    def run(self, request: dict[str, Any]) -> dict[str, Any]:
        if self.child is None:
            command = [sys.executable, str(Path(__file__).with_name("driver.py"))]
            self.child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        pickle.dump(request, self.child.stdin)
        self.child.stdin.flush()
        if not select.select([self.child.stdout], [], [], _PATIENCE)[0]:
            answer = {"status": "hung"}
        else:
            answer = pickle.load(self.child.stdout) if self.child.stdout.peek(1) else {"status": "faulted"}
        if answer["status"] in ("hung", "faulted"):
            self.close()
        return answer

    def close(self) -> None:
        if self.child:
            self.child.kill()
            self.child.wait()
        self.child = None


def _regions(given: list[views.View]) -> list[tuple[int, np.ndarray, int]]:
    """Views that overlap share a region: its address, its bytes, and its offset from an aligned address."""
    spans: list[list[int]] = []
    for view in sorted(given, key=lambda view: view.address):
        if not spans or view.address >= spans[-1][1]:
            skew = 0 if view.is_allocation else view.address % arguments._ALLOCATION_ALIGNMENT
            spans.append([view.address, 0, skew])
        spans[-1][1] = max(spans[-1][1], view.address + len(view.extent))
    return [(low, np.asarray(views._Memory(given, low, high - low, True)), skew) for low, high, skew in spans]


def _request(call: dict[str, Any]) -> tuple[dict[str, Any], list[np.ndarray]]:
    """What the GPU is sent, before the emulator changes the tensors; and the regions themselves."""
    kernel, args = decode(call["ptx"], call["entry"]), call["args"]
    given = {
        place: arg.view if isinstance(arg, emulator.TensorMap) else views.view_of(arg, "")
        for place, arg in enumerate(args)
        if isinstance(arg, emulator.TensorMap) or views.is_tensor(arg)
    }
    regions = _regions([view for view in given.values() if len(view.extent)])
    parameters: list[Any] = []
    for place, (arg, (declaration, _)) in enumerate(zip(args, kernel.linked.parameters, strict=True)):
        if place not in given or not len(given[place].extent):
            parameters.append(arguments._encode(None, None if place in given else arg, declaration, ""))
            continue
        first = given[place].address + given[place].origin
        number = max(n for n, (low, *_) in enumerate(regions) if low <= first)
        tiling = vars(arg.tiling) if isinstance(arg, emulator.TensorMap) else None
        tiling = tiling and tiling | {"element": _DRIVER_CODES[tiling["element"]]}
        parameters.append((number, first - regions[number][0], tiling))
    shape = geometry.plan(kernel, call["grid"], call["block"], call["cluster"])
    request = {name: call[name] for name in ("ptx", "entry", "cubin", "shared_bytes")} | {
        "shape": (*shape.grid, *shape.block),
        "cluster": call["cluster"] and shape.cluster,
        "parameters": parameters,
        "regions": [(memory.tobytes(), skew) for _, memory, skew in regions],
    }
    return request, [memory for _, memory, _ in regions]


def _differences(call: dict[str, Any], before: list[bytes], ours: list[Any], real: list[bytes]) -> list[Any]:
    """For each region: how many words differ, and for a few their place in every region of as many words."""
    sizes = {views.view_of(x, "").address: x.itemsize for x in call["args"] if views.is_tensor(x)}
    kinds = [f"u{min(sizes.get(memory.ctypes.data, 1), 8)}" for memory in ours]
    kinds = [kind if len(x) % int(kind[1]) == 0 else "u1" for kind, x in zip(kinds, ours, strict=True)]
    inputs, found = [np.frombuffer(data, kind) for data, kind in zip(before, kinds, strict=True)], []
    for number, kind in enumerate(kinds):
        a, b = ours[number].view(kind), np.frombuffer(real[number], kind)
        if len(places := np.flatnonzero(a != b)):
            alike = [x for n, x in enumerate(inputs) if len(x) == len(a) and n != number][:4]
            examples = {
                int(at): f"emulator {a[at]:x}, GPU {b[at]:x}, beside {' '.join(f'{x[at]:x}' for x in alike)}"
                for at in places[:: -(-len(places) // _EXAMPLES)]
            }
            found.append({"region": number, "differ": len(places), "of": len(a), "examples": examples})
    return found


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--differences", type=Path, default="differences.jsonl", help="a file to append to")


@pytest.fixture(scope="session")
def _real_gpu() -> Iterator[Gpu]:
    yield (gpu := Gpu())
    gpu.close()


@pytest.fixture(autouse=True)
def _beside_gpu(request: pytest.FixtureRequest, _real_gpu: Gpu) -> Iterator[None]:
    counts, notes, process = collections.Counter[str](), [], os.getpid()

    def launch(*args: Any, **kwargs: Any) -> emulator.Profile:
        mistake = None
        try:
            (bound := inspect.signature(api.launch).bind(*args, **kwargs)).apply_defaults()
            call, chosen = bound.arguments, settings.resolve(bound.arguments["options"])
            is_whole = not (api.interceptor.get() or chosen.blocks or call["reachable"])
            sent, memories = _request(call) if is_whole and os.getpid() == process else (None, [])
        except Exception as error:  # if the launch is a bad one, the emulator says why
            mistake = error
        profile = api.launch(*args, **kwargs)
        if mistake:
            raise mistake
        # A module's variables would not last from one launch to the next.
        if not sent or profile.output or decode(call["ptx"], call["entry"]).linked.variables:
            return profile
        answer = _real_gpu.run(sent)
        if real := answer.pop("regions", None):
            found = _differences(call, [data for data, _ in sent["regions"]], memories, real)
            answer = {"status": "differs" if found else "same", "differences": found, "exact": chosen.exact}
            for number in (each["region"] for each in found):
                memories[number][:] = np.frombuffer(real[number], np.uint8)
        counts[answer["status"]] += 1
        if answer["status"] != "same" and len(notes) < _EXAMPLES:
            opcodes = {line.opcode for line in profile.lines if not re.match(r"ld|st|mov|ret", line.opcode)}
            notes.append(answer | {"entry": call["entry"], "opcodes": sorted(opcodes)[:60]})
        if answer["status"] in ("hung", "faulted", "refused"):
            pytest.fail(f"the emulator ran {call['entry']}, but the GPU did not: {answer}")
        return profile

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(emulator, "launch", launch)
        yield
    if counts:
        with request.config.getoption("--differences").open("a") as file:
            file.write(json.dumps({"test": request.node.nodeid, "launches": counts, "notes": notes}) + "\n")
