"""Runs every OpInfo sample of the ops that we claim. Exits with 1 if one fails.

python -m scripts.torch_ops [--device DEVICE] [--enough N] [OP...]
"""

import argparse
import sys
import traceback
from collections import Counter

from scripts.torch_ops.claims import CLAIMED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP", help="OpInfo names. Default: all that we claim.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--enough", type=int, help="Stop each op once so many samples have passed.")
    options = parser.parse_args()
    from scripts.torch_ops import samples  # which takes torch several seconds

    if unknown := set(options.ops) - set(samples.OPS):
        parser.error(f"torch has no OpInfo called {', '.join(sorted(unknown))}")
    total, failed = Counter[str](), []
    for name in options.ops or CLAIMED:
        try:
            counts = samples.run(name, options.device, options.enough)
        except Exception as error:
            failed.append(name)
            print(f"{name}: FAILED", *traceback.format_exception_only(error), flush=True)
        else:
            total += counts
            print(f"{name}: {counts['passed']} passed, {counts['refused']} refused", flush=True)
    print(f"{total['passed']} samples passed and {total['refused']} were refused; ops that failed: {failed}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
