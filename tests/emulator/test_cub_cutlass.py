"""PTX that nvcc makes from NVIDIA's own libraries must give the right results, with no report."""

import ctypes
import importlib.metadata
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from cuda.pathfinder import find_nvidia_header_directory

from tests.emulator.harness import fault
from tirx_cuda import emulator

SOURCES = Path(__file__).parent / "cuda"
pytestmark = pytest.mark.skipif(shutil.which("nvcc") is None, reason="nvcc is not on PATH")


def nvcc(*arguments):
    command = ["nvcc", "-std=c++17", f"-I{find_nvidia_header_directory('cccl')}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


@cache
def ptx_of(name, arch):
    with tempfile.TemporaryDirectory() as folder:
        nvcc("-ptx", f"-arch={arch}", "-o", f"{folder}/out.ptx", SOURCES / f"{name}.cu")
        return Path(folder, "out.ptx").read_text()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("seed", [None, 1])
class TestCub:
    @pytest.mark.parametrize(
        ("entry", "threads", "dtype"),
        [("reduce_warps", 256, "f4"), ("reduce_raking", 256, "f4"), ("reduce_ragged", 200, "i4")],
    )
    def test_reduce(self, arch, seed, entry, threads, dtype):
        x = np.random.default_rng(0).integers(-1000, 1000, (5, threads)).astype(dtype)
        for valid in (threads, 77):
            out = np.zeros(5, dtype)
            emulator.launch(ptx_of("cub_blocks", arch), entry, 5, threads, [x, out, valid], seed=seed)
            np.testing.assert_array_equal(out, x[:, :valid].sum(axis=1))

    @pytest.mark.parametrize(("entry", "dtype"), [("scan_warps", "i4"), ("scan_raking", "f8")])
    def test_scan(self, arch, seed, entry, dtype):
        x = np.random.default_rng(0).integers(-1000, 1000, (5, 512)).astype(dtype)
        out = np.zeros_like(x)
        emulator.launch(ptx_of("cub_blocks", arch), entry, 5, 128, [x, out], seed=seed)
        np.testing.assert_array_equal(out, x.cumsum(axis=1))

    @pytest.mark.parametrize(
        ("entry", "dtype"), [("sort_radix", "i4"), ("sort_floats", "f4"), ("sort_merge", "i4")]
    )
    def test_sort(self, arch, seed, entry, dtype):
        x = np.random.default_rng(0).integers(-(2**31), 2**31, (3, 512)).astype(dtype)
        out = np.zeros_like(x)
        emulator.launch(ptx_of("cub_blocks", arch), entry, 3, 128, [x, out], seed=seed)
        np.testing.assert_array_equal(out, np.sort(x, axis=1))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize(
    ("entry", "arch"),
    [(entry, arch) for entry in ("with_barrier", "with_pipeline") for arch in ("sm_75", "sm_80", "sm_90a")]
    + [("with_cluster", "sm_90a")],
)
def test_libcudacxx_and_cooperative_groups(entry, arch, seed):
    x, out = np.random.default_rng(0).integers(0, 1000, (4, 5 * 128), "i4"), np.zeros(4, "i4")
    emulator.launch(ptx_of("staged_sums", arch), entry, 4, 128, [x, out, 5], seed=seed)
    np.testing.assert_array_equal(
        out, x.sum(axis=1)[[1, 0, 3, 2] if entry == "with_cluster" else slice(None)]
    )


def build_cutlass(name, arch, folder):
    """The kernel's PTX, and its host half as a library."""
    try:
        headers = importlib.metadata.distribution("nvidia-cutlass").locate_file(
            "cutlass_library/source/include"
        )
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("CUTLASS's headers are missing: pip install --no-deps nvidia-cutlass")
    flags = ["-shared", "-Xcompiler=-fPIC", "--expt-relaxed-constexpr", "-DNDEBUG", f"-I{headers}"]
    flags.append(f"-DARCH={arch.removesuffix('a')}")
    keep = [f"-gencode=arch=compute_{arch},code=compute_{arch}", "--keep", f"--keep-dir={folder}"]
    nvcc(*flags, *keep, "-o", folder / "host.so", SOURCES / f"{name}.cu")
    return (folder / f"{name}.ptx").read_text(), ctypes.CDLL(str(folder / "host.so"))


def check_gemm(ptx, host, m, n, k, **options):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(rows, k, generator=generator).half() for rows in (m, n))
    d = torch.full((m, n), torch.nan, dtype=torch.half)
    by_address = {tensor.data_ptr(): tensor for tensor in (a, b, d)}
    u64s, u32s = ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_uint32)
    pointer, integer = ctypes.c_void_p, ctypes.c_int

    @ctypes.CFUNCTYPE(integer, pointer, integer, integer, pointer, u64s, u64s, u32s, u32s, *[integer] * 4)
    def encode(out, dtype, rank, address, dims, strides, box, steps, *modes):
        shape = dims[:rank], strides[: rank - 1], box[:rank], steps[:rank]
        ctypes.memmove(
            out, bytes(emulator.TensorMap.encode_tiled(by_address[address], dtype, *shape, *modes)), 128
        )
        return 0

    params, sizes = ctypes.create_string_buffer(4096), (ctypes.c_int * 6)()
    host.prepare(m, n, k, *map(pointer, by_address), encode, params, sizes)
    *grid, threads, shared_bytes, size = sizes
    profile = emulator.launch(
        ptx, "gemm", grid, threads, [params[:size]], shared_bytes, reachable=[a, b, d], **options
    )
    torch.testing.assert_close(d, (a.double() @ b.double().T).half(), rtol=1e-3, atol=1e-3)
    return " ".join(profile.opcodes)


@pytest.mark.slow
def test_cutlass_sm80_gemm(tmp_path):
    ptx, host = build_cutlass("cutlass_sm80", "80", tmp_path)
    assert "mma.sync" in check_gemm(ptx, host, 256, 512, 320)
    assert "cp.async" in check_gemm(ptx, host, 136, 264, 200, seed=1)


@pytest.mark.slow
def test_cutlass_warp_specialised_sm90_gemm(tmp_path):
    ptx, host = build_cutlass("cutlass_tma", "90a", tmp_path)
    opcodes = check_gemm(ptx, host, 512, 384, 320, cluster=2)
    assert all(word in opcodes for word in ("wgmma.mma_async", "multicast", "setmaxnreg", "stmatrix"))
    for seed in (1, 2):
        check_gemm(ptx, host, 200, 264, 456, cluster=2, seed=seed)


@pytest.mark.slow
def test_cutlass_sm100_gemm_in_pairs_of_blocks(tmp_path):
    ptx, host = build_cutlass("cutlass_tma", "100a", tmp_path)
    opcodes = check_gemm(ptx, host, 512, 256, 200, cluster=2)
    assert all(word in opcodes for word in ("tcgen05.mma.cta_group::2", "get_first_ctaid"))
    check_gemm(ptx, host, 200, 264, 72, cluster=2, seed=1)
    (wait,) = re.findall(r"tcgen05\.(?:wait|fence)[^;]*;", ptx)
    assert "tcgen05.ld" in fault("race", check_gemm, ptx.replace(wait, ""), host, 512, 256, 200, cluster=2)
