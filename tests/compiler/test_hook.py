"""The plugin inside stock TVM, in fresh processes."""

import tomllib

import pytest
import torch
import tvm

from tests.support import ROOT, map_function, run_python, start_python, stock_source
from tirx_cuda import emulator
from tirx_cuda.compiler import nvrtc

WITHOUT_PLUGIN = """
import importlib.metadata as metadata
entry_points = metadata.entry_points
metadata.entry_points = lambda **k: [] if k.get("group") == "tvm.backends" else entry_points(**k)
"""

PLAIN_KERNELS = """
import sys
import tvm
from tvm.script import tirx as T

@T.prim_func
def native(A: T.Buffer((128,), "float16"), N: T.Buffer((1,), "int32")):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([32])
    for i in T.vectorized(4):
        A[t * 4 + i] = T.exp(A[t * 4 + i]) + T.Cast("float16", t * 0)
    N[0] = T.cuda.atomic_add(N.ptr_to([0]), 1) // 3 + T.cuda.atomic_add(N.ptr_to([0]), 1) * 0

@T.prim_func(s_tir=True)
def scheduled(A: T.Buffer((32,), "float32")):
    for t in T.thread_binding(32, thread="threadIdx.x"):
        A[t] = T.cuda.fdividef(A[t], A[0])

print("tirx_cuda" in sys.modules)
for function, pipeline in ((native, "tirx"), (scheduled, "default")):
    built = tvm.compile(function, {"kind": "cuda", "arch": "sm_90a"}, tir_pipeline=pipeline)
    print(built.mod.imports[0].inspect_source())
"""

USES_OURS = """
import tvm
from tvm.script import tirx as T

@T.prim_func
def kernel(A: T.Buffer((32,), "float32")):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([32])
    A[t] = T.cuda.tc.warp_max(T.cuda.tc.exp2_approx(A[t])) + T.cuda.tc.rcp_approx(A[t])

print(tvm.compile(kernel, "cuda", tir_pipeline="tirx").mod.imports[0].inspect_source())
"""


@pytest.mark.slow
def test_a_kernel_without_our_intrinsics_is_unchanged(tmp_path):
    loaded, ours = run_python(tmp_path, PLAIN_KERNELS).split("\n", 1)
    absent, stock = run_python(tmp_path, WITHOUT_PLUGIN + PLAIN_KERNELS).split("\n", 1)
    assert (loaded, absent) == ("True", "False")
    assert ours == stock
    assert ours.count("__global__") == 4


@pytest.mark.slow
def test_any_import_order_gives_the_same_source(tmp_path):
    starts = [
        "import tvm",
        "import tirx_cuda as tc; tc.register_codegen",
        "from tirx_cuda.kernels import softmax",
        "import tirx_cuda.tvm_compat.nodes",
        "import tirx_cuda.intrinsics.warp",
        WITHOUT_PLUGIN + "import tirx_cuda as tc; tc.build",
    ]
    strict = "import warnings; warnings.filterwarnings('error', '.*(autoload|pack)')\n"
    sources = {
        run_python(tmp_path, strict + start + USES_OURS, PYTHONHASHSEED=str(n))
        for n, start in enumerate(starts)
    }
    assert len(sources) == 1
    assert "ex2.approx" in sources.pop()


def test_the_emulator_and_help_import_neither_tvm_nor_torch(tmp_path):
    code = """
        import sys
        import tirx_cuda as tc
        from tirx_cuda.cli import main
        tc.emulator.launch, tc.Error
        sys.argv = ["tirx-cuda", "--help"]
        try:
            main()
        finally:
            print("loaded:", sorted({"tvm", "torch"} & set(sys.modules)))
    """
    assert "loaded: []" in run_python(tmp_path, code)


def install_pack(folder, name, module):
    """What pip would leave, as far as entry points go."""
    info = folder / f"{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[tirx_cuda.intrinsics]\n{name} = {module}\n")


@pytest.mark.slow
@pytest.mark.parametrize("first", ["tvm", "tirx_cuda_bits"])
def test_packs_load_and_a_broken_one_only_warns(tmp_path, first):
    pack = ROOT / "python" / "tirx-cuda-bits"
    declared = tomllib.loads((pack / "pyproject.toml").read_text())["project"]["entry-points"]
    ((name, module),) = declared["tirx_cuda.intrinsics"].items()
    install_pack(tmp_path, name, module)
    install_pack(tmp_path, "a_broken", "no_such_module")
    code = f"""
        import {first}
        import torch
        from tvm.script import tirx as T
        from tests.support import run_map
        x = torch.tensor([1, 0x12345678], dtype=torch.uint32)
        print([hex(v) for f in (T.ptx.bits.reverse, T.ptx.bits.swap_bytes) for v in run_map(f, x).tolist()])
        print([hex(v) for v in run_map(lambda v: T.ptx.bits.rotate_left(v, 8), x).tolist()])
    """
    out, errors = start_python(tmp_path, code, PYTHONPATH=f"{pack}:{ROOT}").communicate()
    assert out.splitlines() == [
        "['0x80000000', '0x1e6a2c48', '0x1000000', '0x78563412']",
        "['0x100', '0x34567812']",
    ]
    assert "intrinsic pack 'a_broken' failed to load" in errors


def test_our_pipeline_compiles_without_fast_math(monkeypatch):
    """With fast math `x / (x + x)` is 0 for 1e38."""
    compiled, compile_source = [], nvrtc.compile_source
    monkeypatch.setattr(
        nvrtc, "compile_source", lambda *a: compiled.append(compile_source(*a)) or compiled[-1]
    )
    source = stock_source(map_function(lambda x: x / (x + x), "float32"), pipeline="tirx_cuda")
    assert bytes(tvm.get_global_func("tvm_callback_cuda_compile")(source)) == compiled[-1].cubin
    x, y = torch.full((32,), 1e38), torch.zeros(32)
    emulator.launch(compiled[-1].ptx, "mapped_kernel", 1, 32, [x, y])
    assert y.tolist() == [0.5] * 32
