"""Judges generated kernels, and shrinks those that fail: `python -m scripts.fuzz 5000`."""

import argparse
import collections
import os
import sys
import tempfile

from scripts.fuzz import generator, judge, undoing


def judge_all(seeds: range, shrunk: int) -> bool:
    totals = collections.Counter[str]()
    for seed in seeds:
        program = generator.program(seed)
        failure = judge.verdict(program)
        totals["agree" if failure is None else failure if failure == judge.UNSPECIFIED else "fail"] += 1
        if failure not in (None, judge.UNSPECIFIED):
            if is_shrunk := totals["fail"] <= shrunk:
                program, failure = judge.shrink(program, failure)
            how = f"{program.arch}{', printed and parsed again' * program.is_reparsed}"
            print(f"seed {seed} ({how}): {failure[:500]}" + f"\n{program}" * is_shrunk, flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in totals.items()))
    return not totals["fail"]


def undo_each(names: list[str], seeds: range) -> bool:
    """Prints the first seed that notices each."""
    found = {}
    for name in names or undoing.MENDS:
        found[name] = next(
            (seed for seed in seeds if undoing.is_noticed(name, generator.program(seed))), None
        )
        print(f'"{name}": {found[name]},', flush=True)
    return None not in found.values()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--shrink", type=int, default=3, help="how many failures to shrink")
    parser.add_argument(
        "--undo", nargs="*", metavar="MEND", help="switch off these mends in turn, or all of them"
    )
    arguments = parser.parse_args()
    chosen = range(arguments.first, arguments.first + arguments.count)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TIRX_CUDA_CACHE_DIR"] = folder
        passed = (
            judge_all(chosen, arguments.shrink)
            if arguments.undo is None
            else undo_each(arguments.undo, chosen)
        )
    sys.exit(not passed)
