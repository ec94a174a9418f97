"""What published Blackwell kernels do (see `scripts/survey`), in a few lines each."""

import ctypes

import numpy as np
import pytest
import torch
from cuda.bindings import driver
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.emulator import test_tensor_memory as tensor
from tests.emulator.harness import fault, launch_body, module
from tirx_cuda import emulator

LOAD_BOX = """mbarrier.init.shared.b64 [bar], 1; mbarrier.arrive.expect_tx.shared.b64 _, [bar], 32;
    cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [s], [%rd0, {4, 1}], [bar];
    { again: mbarrier.try_wait.parity.shared.b64 %p0, [bar], 0; @!%p0 bra again; }
    fence.proxy.async; cp.async.bulk.global.shared::cta.bulk_group [%rd1], [s], 32;
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
REPLACE = "tensormap.replace.tile.{}.global.b1024.{} [%rd0], {};"
MATRIX = np.arange(64, dtype="f4").reshape(4, 16)


def box_through(descriptor, *reachable):
    """The box of 2 x 4 floats at row 1 and column 4."""
    out = np.zeros((2, 4), "f4")
    ptx = module(LOAD_BOX, 2, declarations=".shared .align 128 .b8 s[32]; .shared .b64 bar;")
    emulator.launch(ptx, "k", 1, 1, [descriptor, out], reachable=reachable)
    return out


def descriptor_of(array):
    return np.frombuffer(bytes(emulator.TensorMap(array, box=(2, 4))), "u1").copy()


def test_the_first_half_of_a_tensor_map_is_enough():
    matrix = torch.tensor(MATRIX)
    descriptor = descriptor_of(matrix)
    descriptor[64:] = 255
    assert (box_through(descriptor, matrix) == MATRIX[1:3, 4:8]).all()


def test_one_launch_may_prepare_a_tensor_map_for_the_next():
    descriptor, matrix = descriptor_of(torch.zeros(4, 8)), torch.tensor(MATRIX)
    body = REPLACE.format("global_address", "b64", "%rd1") + REPLACE.format("global_stride", "b64", "0, 64")
    emulator.launch(module(body, 2), "k", 1, 1, [descriptor, matrix[1:]])
    assert (box_through(descriptor, matrix) == MATRIX[2:4, 4:8]).all()
    assert "in no buffer" in fault("out-of-bounds", box_through, descriptor)


@pytest.mark.parametrize("size", [0, 257])
def test_a_box_size_that_a_tensor_map_cannot_hold_is_reported(size):
    ptx = module(REPLACE.format("box_dim", "b32", f"0, {size}"))
    assert ".box_dim" in fault("trap", emulator.launch, ptx, "k", 1, 1, [np.zeros(128, "u1")])


def test_a_pointer_left_in_memory_is_good_in_the_next_launch():
    table, x, other = np.zeros(1, "u8"), np.zeros(4, "u4"), np.zeros(4, "u4")
    emulator.launch(module("st.global.u64 [%rd0], %rd1;", 2), "k", 1, 1, [table, x])
    follow = module("ld.global.u64 %rd3, [%rd0]; st.global.u32 [%rd3 + 4], 7;", 3)
    emulator.launch(follow, "k", 1, 1, [table, other, x])
    assert (x.tolist(), other.tolist()) == ([0, 7, 0, 0], [0] * 4)


def test_cuda_s_bindings_make_tensor_maps_inside_emulate():
    def encode(box):
        kind = driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32
        sizes = [[driver.cuuint64_t(n) for n in each] for each in ((16, 4), (64,))]
        sizes += [[driver.cuuint32_t(n) for n in each] for each in (box, (1, 1))]
        return driver.cuTensorMapEncodeTiled(kind, 2, matrix.data_ptr(), *sizes, 0, 0, 0, 0)

    with tc.emulate("sm_90a"):
        matrix = torch.tensor(MATRIX, device="cuda")
        status, made = encode((4, 2))
        with pytest.raises(tc.LaunchError, match="not a multiple of 16"):
            encode((3, 2))
    descriptor = np.frombuffer(ctypes.string_at(made.getPtr(), 128), "u1").copy()
    assert status == driver.CUresult.CUDA_SUCCESS
    assert (box_through(descriptor, matrix) == MATRIX[1:3, 4:8]).all()


def test_each_role_may_set_its_own_register_limit():
    shrink = "setmaxnreg.dec.sync.aligned.u32 40;"
    roles = f"""setp.lt.u32 %p0, %t, 32; setp.lt.u32 %p1, %t, 128; mov.u32 %r0, 0;
        @%p0 {shrink} @%p0 bra done; @%p1 {{}} @!%p1 setmaxnreg.inc.sync.aligned.u32 232; done:"""
    launch_body(roles.format(shrink), block=256)
    report = fault("divergent-sync", launch_body, roles.format("mov.u32 %r0, 1;"), block=256)
    assert "threads 32-127 of block 0 never run setmaxnreg" in report


def test_a_required_block_size_builds_beside_launch_bounds():
    @T.prim_func
    def kernel(out: T.Buffer((32,), "int32")):
        T.device_entry()
        T.attr({"tirx.launch_bounds_min_blocks_per_sm": 2})
        T.attr({"tirx.required_block_size": 1})
        T.cta_id([1])
        t = T.thread_id([32])
        out[t] = t

    built, out = tc.build(kernel, "sm_100a"), np.zeros(32, "i4")
    built(out)
    assert out.tolist() == list(range(32))
    assert ".reqntid 32" in built.ptx
    assert ".minnctapersm 2" in built.ptx


def test_a_copy_that_ends_at_an_mbarrier_needs_no_proxy_fence():
    copy = "@%p0 cp.async.cg.shared.global [s], [%rd0], 16;"
    product = f"{tensor.BAR} {tensor.MMA} {tensor.DONE}"
    tensor.launch(
        f"{copy} @%p0 cp.async.mbarrier.arrive.noinc.shared.b64 [bars + 8]; {tensor.wait(1)} {product}"
    )
    assert "fence.proxy.async" in fault("race", tensor.launch, f"{copy} cp.async.wait_all; {product}")


def test_one_thread_may_free_what_its_warp_has_moved_to_tensor_memory():
    read, overwrite = "@%p5 ld.shared.u32 %r9, [s];", "@%p0 st.shared.u32 [s], 7;"
    tensor.launch(f"{read} {tensor.ST} {tensor.WAIT_ST} {overwrite}")
    fault("race", tensor.launch, f"{tensor.ST} {tensor.WAIT_ST} {read} {overwrite}")


def test_a_relaxed_barrier_orders_tensor_memory_and_no_other():
    relaxed = "barrier.cluster.arrive.relaxed; barrier.cluster.wait;"
    tensor.launch(f"{tensor.ST} {tensor.WAIT_ST} {relaxed} {tensor.MMA} {tensor.DONE}")
    fault("race", tensor.launch, f"{tensor.ST} {relaxed} {tensor.MMA} {tensor.DONE}")
    handed_over = f"@%p0 st.shared.u32 [s], 7; {relaxed} @%p1 ld.shared.u32 %r9, [s];"
    fault("race", tensor.launch, f"{tensor.ST} {tensor.WAIT_ST} {handed_over}")
