"""CPU time of `check_intrinsic` on a unary intrinsic, as a ratio to that of another checkout.

python -m scripts.bench_checker OTHER_CHECKOUT

Each figure is the least of several checks of a new intrinsic, so the disk cache serves none of them.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEATS = 5
BODIES = {
    "f16": "neg.f16 $out, $x;",
    "i32": "neg.s32 $out, $x;",
    "f32": "neg.f32 $out, $x;",
    "f32, approximate": "tanh.approx.f32 $out, $x;",
    "f64": "neg.f64 $out, $x;",
}
TARGETS = {"every architecture": None, "sm_90a": "sm_90a"}


def measure() -> dict[str, float]:
    import numpy as np

    import tirx_cuda as tc

    def seconds(name: str, archs: str | None) -> float:
        scalar = getattr(tc, name[:3])

        @tc.register_codegen(f"ptx.timed_{len(tc.CODEGEN_REGISTRY)}")
        def timed(x: scalar) -> scalar:
            return tc.asm(BODIES[name])

        timed.reference(np.tanh, rtol=2**-11) if "tanh" in BODIES[name] else timed.reference(np.negative)
        start = time.process_time()
        tc.check_intrinsic(timed, archs=archs)
        return time.process_time() - start

    return {
        f"{name} on {target}": min(seconds(name, archs) for _ in range(REPEATS))
        for target, archs in TARGETS.items()
        for name in BODIES
    }


def measured_in(checkout: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPATH": str(checkout), "TIRX_CUDA_CACHE_DIR": cache}
        return json.loads(subprocess.check_output([sys.executable, "-P", __file__], env=environment))


def main(other: str) -> None:
    theirs, ours = measured_in(Path(other).resolve()), measured_in(Path(__file__).resolve().parents[1])
    print(f"{'CPU seconds':40}{'other':>8}{'this':>8}{'ratio':>8}")
    for name, seconds in ours.items():
        print(f"{name:40}{theirs[name]:8.3f}{seconds:8.3f}{seconds / theirs[name]:8.2f}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(sys.argv[1])
    else:
        print(json.dumps(measure(), indent=2))
