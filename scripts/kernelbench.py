"""Which of KernelBench's problems `tc.compile` takes, at reduced sizes, and whether its results are eager's.

python -m scripts.kernelbench FOLDER [--device cpu] [--only REGEX]

FOLDER is the one in a checkout of ScalingIntelligence/KernelBench that holds level1, level2 and level3. Their
files are run. Two of them need einops. Models are in eval mode, and the reference is eager in float64.
"""

import argparse
import ast
import collections
import copy
import itertools
import re
import time
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

import tirx_cuda as tc

CAPS = (16, 32, 64, 256, 1024, 2**62)


def reduced(path: Path, cap: int, has_small_batch: bool) -> tuple[torch.nn.Module, list[Any]]:
    """The model and its inputs, with the file's sizes halved down to `cap`, and perhaps a batch of 2."""
    tree = ast.parse(path.read_text())
    for statement in tree.body:
        for node in ast.walk(statement) if isinstance(statement, ast.Assign) else ():
            while isinstance(node, ast.Constant) and type(node.value) is int and node.value > cap:
                node.value //= 2
        if has_small_batch and ast.unparse(statement).startswith("batch_size = "):
            statement.value = ast.copy_location(ast.Constant(2), statement.value)
    names: dict[str, Any] = {"__name__": path.stem}
    torch.manual_seed(0)
    exec(compile(tree, str(path), "exec"), names)
    return names["Model"](*names["get_init_inputs"]()).eval(), names["get_inputs"]()


def smallest(path: Path) -> tuple[torch.nn.Module, list[Any], list[torch.Tensor]]:
    """With eager's results, at the least sizes that eager takes."""
    for cap, has_small_batch in itertools.product(CAPS, (True, False)):
        try:
            model, inputs = reduced(path, cap, has_small_batch)
            return model, inputs, pytree.tree_leaves(copy.deepcopy(model)(*copy.deepcopy(inputs)))
        except (RuntimeError, ValueError, AssertionError, IndexError):
            if cap == CAPS[-1]:
                raise
    raise AssertionError


@torch.no_grad()
def verdict(path: Path, device: str) -> tuple[str, str]:
    model, inputs, eager = smallest(path)
    wide = pytree.tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, inputs)
    try:
        exact = pytree.tree_leaves(copy.deepcopy(model).double()(*wide))
    except RuntimeError:  # it makes tensors of float32 itself
        exact = eager
    try:
        ours = pytree.tree_leaves(tc.compile(model, device)(*inputs))
    except tc.TraceError as error:
        return "refused", str(error).partition(": ")[2][:200]
    for found, theirs, wanted in zip(ours, eager, exact, strict=True):
        if (found.shape, found.dtype) != (theirs.shape, theirs.dtype):
            return "wrong", f"{found.dtype}{list(found.shape)}, not {theirs.dtype}{list(theirs.shape)}"
        error, allowed = ((x.double() - wanted).abs().max().item() for x in (found, theirs))
        if not error <= max(4 * allowed, 1e-5 * wanted.abs().max().item()):
            return "wrong", f"an error of {error:.1e}, where eager's is {allowed:.1e}"
    return "right", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="a pattern to find in a problem's path")
    options, counts = parser.parse_args(), collections.Counter()
    for path in sorted(options.folder.glob("level[123]/*.py")):
        if re.search(options.only, name := f"{path.parent.name}/{path.stem}"):
            start = time.perf_counter()
            try:
                kind, why = verdict(path, options.device)
            except Exception as error:
                kind, why = "error", repr(error)[:200]
            counts[kind] += 1
            print(f"{kind:8}{name} ({time.perf_counter() - start:.1f} s) {why}", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    raise SystemExit(bool(counts["wrong"] or counts["error"] or not counts))


if __name__ == "__main__":
    main()
