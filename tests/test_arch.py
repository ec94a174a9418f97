import re
import shutil
import subprocess

import pytest

from tirx_cuda.arch import ARCHS
from tirx_cuda.compiler import nvrtc, toolkit

CALCULATOR = """
#include <stdio.h>
#include <cuda_occupancy.h>
int main() {
  cudaOccDeviceProp gpu;
  cudaOccFuncAttributes kernel;
  cudaOccDeviceState state;
  cudaOccResult result;
  int threads;
  gpu.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
  gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536;
  gpu.warpSize = 32;
  gpu.numSms = 1;
  while (scanf("%d %d %d %zu %zu %d %d %zu", &gpu.computeMajor, &gpu.computeMinor,
               &gpu.maxThreadsPerMultiprocessor, &gpu.sharedMemPerMultiprocessor,
               &gpu.reservedSharedMemPerBlock, &threads, &kernel.numRegs, &kernel.sharedSizeBytes) == 8) {
    gpu.sharedMemPerBlock = 49152;
    gpu.sharedMemPerBlockOptin = gpu.sharedMemPerMultiprocessor - gpu.reservedSharedMemPerBlock;
    if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state, threads, 0)) return 1;
    printf("%d\\n", result.activeBlocksPerMultiprocessor);
  }
}
"""


@pytest.mark.parametrize("arch", [arch for arch in ARCHS.values() if not arch.suffix], ids=str)
def test_threads_and_blocks_on_an_sm_agree_with_ptxas(arch):
    """It ignores launch bounds that an SM could not meet, and says so."""
    filling = arch.threads_per_sm // 128
    bounds = {
        "all_threads": (128, filling),
        "more_threads": (128, filling + 1),
        "all_blocks": (32, arch.blocks_per_sm),
        "more_blocks": (32, arch.blocks_per_sm + 1),
    }
    source = "".join(
        f'extern "C" __global__ void __launch_bounds__{pair} {name}() {{}}' for name, pair in bounds.items()
    )
    log = nvrtc.compile_source(source, arch).log
    assert set(re.findall(r"for entry (\w+) is out of range", log)) == {"more_threads", "more_blocks"}, log


@pytest.mark.skipif(not shutil.which("c++"), reason="NVIDIA's calculator needs a C++ compiler")
def test_occupancy_agrees_with_nvidias_calculator(tmp_path):
    (tmp_path / "main.cpp").write_text(CALCULATOR)
    subprocess.run(["c++", f"-I{toolkit.include_folders()[0]}", "main.cpp"], cwd=tmp_path, check=True)
    cases = [
        (arch, threads, registers, shared)
        for arch in ARCHS.values()
        for threads in (32, 96, 128, 384, 1024)
        for registers in (16, 33, 51, 64, 168)
        for shared in (0, 80, 7200, 20000, 49152)
    ]
    text = "".join(
        f"{a.capability // 10} {a.capability % 10} {a.threads_per_sm} {a.shared_per_sm} "
        f"{a.reserved_shared} {t} {r} {s}\n"
        for a, t, r, s in cases
    )
    blocks = subprocess.run(
        [tmp_path / "a.out"], input=text, capture_output=True, text=True, check=True
    ).stdout
    for (arch, threads, *rest), count in zip(cases, blocks.split(), strict=True):
        assert arch.occupancy(threads, *rest) == int(count) * threads / arch.threads_per_sm, (
            arch.name,
            threads,
            rest,
        )
