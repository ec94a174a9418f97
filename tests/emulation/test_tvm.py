"""Stock TVM inside `emulate`."""

import ctypes
import math
import shutil

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.frontend.torch import from_exported_program
from tvm.script import tirx as T
from tvm.support import nvcc
from tvm.testing import env

import tirx_cuda as tc
from tests.emulation import support
from tests.emulation.support import line_of, racy, scale
from tests.runtime.programs import axpy, fetch_tile, reverse_in_cluster, tma_copy
from tirx_cuda.emulation import patches

X = np.arange(50, dtype="float32")
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="checks that there is no GPU afterwards")


def compiled(function, target="cuda"):
    return tvm.compile(function, target=target, tir_pipeline="tirx")


def on_gpu(array):
    return tvm.runtime.tensor(array, tvm.cuda())


def scaled(library):
    y = tvm.runtime.empty(X.shape, "float32", tvm.cuda())
    library(on_gpu(X), y, 3.0)
    return y.numpy()


@pytest.mark.parametrize(("arch", "version", "processors"), [("sm_80", "8.0", 108), ("sm_100a", "10.0", 148)])
def test_a_kernel_runs_on_the_chosen_gpu(arch, version, processors):
    with tc.emulate(arch), tc.emulator.record() as launches:
        gpu = tvm.cuda()
        assert (gpu.exist, gpu.compute_version, gpu.multi_processor_count) == (True, version, processors)
        assert (gpu.max_thread_dimensions, tvm.cuda(1).exist) == ([1024, 1024, 64], False)
        assert arch in gpu.device_name
        assert env.has_cuda_compute(int(float(version)), exact=True)
        np.testing.assert_array_equal(scaled(compiled(scale)), 3 * X)
        assert tc.build(scale).arch == arch
    (launch,) = launches
    assert f".target {arch}" in launch.ptx
    busy = [line for line, counts in launch.by_line.items() if counts["global_bytes_written"]]
    assert [(line.file, line.line) for line in busy] == [(support.__file__, line_of("the product"))]


@no_gpu
def test_leaving_the_block_restores_everything():
    def state():
        names = tvm_ffi.registry.list_global_func_names()
        return tvm.cuda().exist, env.has_cuda(), nvcc.compile_cuda, type(torch.cuda), set(names)

    earlier, before = compiled(scale, {"kind": "cuda", "arch": "sm_90a"}), state()
    with pytest.raises(ZeroDivisionError), tc.emulate("sm_90a"):  # noqa: PT012
        with tc.emulate("sm_80"):
            assert tvm.cuda().compute_version == "8.0"
        assert tvm.cuda().compute_version == "9.0"
        library, x = compiled(scale), on_gpu(X)
        assert library.mod.imports[0].inspect_source() == earlier.mod.imports[0].inspect_source()
        np.testing.assert_array_equal(scaled(earlier), 3 * X)
        _ = 1 / 0
    assert state() == before
    np.testing.assert_array_equal(x.numpy(), X)
    with pytest.raises(Exception, match="Device API cuda is not enabled"):
        on_gpu(X)
    with pytest.raises(tc.DeviceError, match="that block has ended"):
        earlier(x, x, 1.0)
    with pytest.raises(RuntimeError, match="CUDA runtime is not linked"):
        library(x, x, 1.0)


def test_a_fault_names_the_python_line():
    with tc.emulate(), pytest.raises(tc.emulator.KernelFault, match="race") as caught:
        compiled(racy)(on_gpu(np.zeros(64, "float32")))
    assert (caught.value.python.file, caught.value.python.line) == (support.__file__, line_of("the race"))


def test_memory_is_bounded_unwritten_and_freed():
    @T.prim_func
    def overrun(A: T.Buffer((31,), "float32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        A[t] = 1.0

    with tc.emulate():
        held = len(tc.runtime.allocations.everything())
        assert np.isnan(tvm.runtime.empty((3,), "float32", tvm.cuda()).numpy()).all()
        with pytest.raises(KeyError):  # the tensor is freed while the exception is on its way
            _ = [on_gpu(X), {}["missing"]]
        assert len(tc.runtime.allocations.everything()) <= held
        with pytest.raises(tc.emulator.KernelFault, match=r"offset 124 of argument 0 'A' \(124 bytes\)"):
            compiled(overrun)(on_gpu(X[:31]))
        with pytest.raises(Exception, match="no cuda:1"):
            tvm.runtime.tensor(X, tvm.cuda(1))
        with pytest.raises(Exception, match="out of memory"):
            tvm.runtime.empty((2**60,), "uint8", tvm.cuda())
        with pytest.raises(ValueError, match="device_type"):
            compiled(scale)(tvm.runtime.tensor(X), on_gpu(X), 1.0)


def test_intrinsics_clusters_and_tensor_maps():
    a = np.arange(16 * 64, dtype="float32").reshape(16, 64)
    with tc.emulate("sm_90a"):
        y, ranks, tile = on_gpu(X), on_gpu(np.zeros((4, 64), "int32")), on_gpu(np.zeros((8, 32), "float32"))
        compiled(axpy, {"kind": "cuda", "arch": "sm_80"})(on_gpu(X - 9), y, 2.0)
        compiled(reverse_in_cluster)(ranks)
        compiled(tma_copy)(on_gpu(a), tile)
    np.testing.assert_array_equal(y.numpy(), np.maximum(X - 9, 0) * 2 + X)
    np.testing.assert_array_equal(ranks.numpy(), np.arange(4)[:, None] % 2 * 100 + np.arange(64)[::-1])
    np.testing.assert_array_equal(tile.numpy(), a[8:, 32:])


def test_a_tensor_map_encoded_in_python_and_read_from_global_memory():
    @T.prim_func
    def fetch(descriptor: T.Buffer((128,), "uint8"), B: T.Buffer((8, 32), "float32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        tile = T.alloc_buffer((8, 32), "float32", scope="shared", align=128)
        barrier = T.alloc_shared((1,), "uint64")
        fetch_tile(tile, T.reinterpret("uint64", T.address_of(descriptor[0])), barrier)
        for i, j in T.grid(8, 32):
            B[i, j] = tile[i, j]

    with tc.emulate("sm_90a"):
        a, b = torch.randn(16, 64, device="cuda"), torch.zeros(8, 32, device="cuda")
        descriptor, encode = np.zeros(128, "uint8"), tvm.get_global_func("runtime.cuTensorMapEncodeTiled")
        pointers = ctypes.c_void_p(descriptor.ctypes.data), "float32", 2, ctypes.c_void_p(a.data_ptr())
        encode(*pointers, 64, 16, 256, 32, 8, 1, 1, 0, 0, 0, 0)
        compiled(fetch)(on_gpu(descriptor), b)
        assert torch.equal(b, a[8:, 32:])
        with pytest.raises(tc.LaunchError, match="multiple of 16"):
            encode(*pointers, 64, 16, 250, 32, 8, 1, 1, 0, 0, 0, 0)


def test_tensors_pass_between_torch_tvm_and_our_kernels():
    with tc.emulate():
        library, x, y = compiled(scale), torch.from_numpy(X).cuda(), torch.zeros(50, device="cuda")
        library(x, y, 2.0)
        library(tvm.runtime.from_dlpack(y), tvm.runtime.from_dlpack(torch.utils.dlpack.to_dlpack(x)), 2.0)
        assert x.tolist() == (4 * X).tolist()
        theirs = on_gpu(X)
        shared = torch.from_dlpack(theirs)
        tc.build(scale)(x, theirs, 0.25 * 5)
        assert (shared.is_cuda, shared.tolist()) == (True, (5 * X).tolist())
        compiled(scale)(shared, y, 1.0)
        assert torch.equal(y, shared)
        with pytest.raises(ValueError, match="device_type"):
            library(x.cpu(), y, 1.0)


@pytest.mark.parametrize("graphs", [False, True])
def test_a_relax_model_matches_torch(graphs):
    torch.manual_seed(0)
    layers = torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.LayerNorm(32), torch.nn.Linear(32, 8)
    model, x = torch.nn.Sequential(*layers, torch.nn.Softmax(-1)).eval(), torch.randn(4, 16)
    with tc.emulate(), tc.emulator.record() as launches, torch.no_grad():
        module = from_exported_program(torch.export.export(model, (x,)), unwrap_unit_return_tuple=True)
        with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": graphs}):
            executable = tvm.compile(module, tvm.target.Target.from_device(tvm.cuda()))
        machine = relax.VirtualMachine(executable, tvm.cuda())
        results = [torch.from_numpy(machine["main"](on_gpu(x.numpy())).numpy()), machine["main"](x.cuda())]
        assert results[1].is_cuda
        for result in results:
            torch.testing.assert_close(result, model(x))
    assert len(launches) >= 8


@pytest.mark.skipif(not shutil.which("cc"), reason="TVM exports with a C compiler")
def test_an_exported_library_loads(tmp_path):
    compiled(scale, {"kind": "cuda", "arch": "sm_90a"}).export_library(str(tmp_path / "scale.so"))
    with tc.emulate():
        library = tvm.runtime.load_module(str(tmp_path / "scale.so"))
        np.testing.assert_array_equal(scaled(library["scale"]), 3 * X)


def test_a_program_s_own_compile_step():
    def doubling(code):
        return nvcc.compile_cuda(code.replace("* factor", "* 2 * factor"), target_format="ptx")

    with tc.emulate():
        with patches.registered({"tvm_callback_cuda_compile": doubling}):
            np.testing.assert_array_equal(scaled(compiled(scale)), 6 * X)
        cubin = patches.registered({"tvm_callback_cuda_compile": lambda _: b"\x7fELF"})
        with cubin, pytest.raises(tc.DeviceError, match="cubin with no PTX"):
            compiled(scale)


def test_a_timer_gives_no_time():
    with tc.emulate():
        y, timer = on_gpu(0 * X), compiled(scale).mod.time_evaluator("scale", tvm.cuda(), repeat=2)
        with pytest.warns(UserWarning, match="says nothing of a GPU"):
            assert math.isnan(timer(on_gpu(X), y, 2.0).mean)
        np.testing.assert_array_equal(y.numpy(), 2 * X)


def test_what_a_gpu_would_not_run_is_refused():
    @T.prim_func
    def narrow(A: T.Buffer((1,), "int8"), value: T.int8):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        A[0] = value

    with tc.emulate("sm_80"):
        with pytest.raises(tc.DeviceError, match="cuBLAS cannot be emulated"):
            tvm.get_global_func("tvm.contrib.cublas.matmul")()
        with pytest.raises(tc.LaunchError, match="cannot pass a int8"):
            compiled(narrow)(on_gpu(np.zeros(1, "int8")), 1)
        with pytest.raises(tc.ArchError, match="--arch sm_90a"):
            compiled(axpy, {"kind": "cuda", "arch": "sm_90a"})(on_gpu(X), on_gpu(X), 1.0)
    with pytest.raises(tc.ArchError, match="unknown architecture"), tc.emulate("h100"):
        pass
