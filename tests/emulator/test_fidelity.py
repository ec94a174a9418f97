"""Details of the hardware that kernels rely on, and bugs that are easy to miss, as users meet them."""

import numpy as np
import pytest
import torch
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.emulator.harness import fault, module, run
from tirx_cuda import emulator


def on_one_thread(body, values, declarations=""):
    """`%r0` and `%r1` are loaded from `values`, and stored back after `body`."""
    x = np.array(values, np.uint32)
    body = f"ld.global.v2.u32 {{%r0, %r1}}, [%rd0]; {body} st.global.v2.u32 [%rd0], {{%r0, %r1}};"
    emulator.launch(module(body, declarations=declarations), "k", 1, 1, [x])
    return x.tolist()


def test_shared_variables_lie_side_by_side_in_order_of_declaration():
    declared = ".shared .align 128 .b8 tile[1000]; .shared .align 16 .b8 bar[8];"
    tile, bar = on_one_thread(declared + "mov.u32 %r1, bar; mov.u32 %r0, tile;", [0, 0])
    assert (tile, bar) == (1024, 1024 + 1008)


@pytest.mark.parametrize(("values", "carry"), [([1, 2], 0), ([2, 1], 1), ([2, 2], 1)])
def test_the_carry_after_a_subtraction_is_the_inverse_of_its_borrow(values, carry):
    """As ZLUDA's tests record it on hardware."""
    assert on_one_thread("sub.cc.u32 %r0, %r0, %r1; addc.u32 %r1, 0, 0;", values)[1] == carry


def test_a_vector_register_as_an_argument():
    total = ".func (.reg .u32 r) total(.reg .v2 .u32 v) { add.u32 r, v.x, v.y; ret; }"
    body = ".reg .v2 .u32 v; ld.global.v2.u32 v, [%rd0]; call (%r0), total, (v);"
    assert on_one_thread(body, [1, 2], total)[0] == 3


def test_a_device_variable_lasts_as_long_as_its_module():
    source, out = "__device__ int calls = 10; KERNEL k(int* out) { *out = ++calls; }", np.zeros(1, "i4")
    kept = {}
    for variables, expected in [(kept, 11), (kept, 12), ({}, 11)]:
        run(source, out, block=1, variables=variables)
        assert out[0] == expected


@pytest.mark.parametrize("zeroed", [False, True])
def test_an_accumulator_must_be_zeroed(zeroed):
    @T.prim_func
    def k(a: T.handle, C: T.Buffer((32, 4), "float32")):
        n = T.int32()
        A = T.match_buffer(a, (n, 32, 4), "uint32")
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        acc = T.alloc_local((4,), "float32")
        for i in T.unroll(4 if zeroed else 0):
            acc[i] = 0.0
        for step in range(n):
            tc.ops.mma(acc, A[step, t, 0:4], A[step, t, 0:2], "f16", "f16")
        for i in T.unroll(4):
            C[t, i] = acc[i]

    kernel, ones, out = tc.build(k, arch="sm_80"), torch.ones(3, 32, 8).half(), torch.empty(32, 4)
    if zeroed:
        kernel(ones.view(torch.uint32), out)
        assert (out == 3 * 16).all()
    else:
        fault("uninitialized", kernel, ones.view(torch.uint32), out)


def test_a_widened_load_of_seven_written_halves_is_no_fault():
    @T.prim_func
    def k(A: T.Buffer((7,), "float16"), B: T.Buffer((7,), "float16")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        tile = T.alloc_shared((8,), "float16")
        if t < 7:
            tile[t] = A[t]
        T.cuda.cta_sync()
        if t == 0:
            for i in range(7):
                B[i] = tile[i]

    out = np.zeros(7, np.float16)
    tc.build(k)(np.arange(7, dtype=np.float16), out)
    assert out.tolist() == list(range(7))


def test_a_warpgroup_beside_one_more_warp_is_no_fault():
    source = """KERNEL k(int* out) {
      if (tid < 128 || BUG) asm volatile("wgmma.fence.sync.aligned;"); out[tid] = 1; }"""
    out = np.zeros(160, "i4")
    run(source, out, block=160, define="BUG=0")
    assert out.all()
    fault("divergent-sync", run, source, out, block=160, define="BUG=1")


def test_a_required_block_size_runs():
    @T.prim_func
    def k(A: T.Buffer((32,), "int32")):
        T.device_entry()
        T.attr({"tirx.required_block_size": 1})
        T.cta_id([1])
        t = T.thread_id([32])
        A[t] = t

    out = np.zeros(32, np.int32)
    tc.build(k, arch="sm_100a")(out)
    assert out.tolist() == list(range(32))


def test_a_tensor_map_type_that_tvms_runtime_refuses_is_refused():
    @T.prim_func
    def k(A: T.Buffer((16, 16), "float32")):
        m: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
        T.call_packed(
            "runtime.cuTensorMapEncodeTiled", m, "float32", 2, A.data, 16, 16, 64, 4, 16, 1, 1, 0, 0, 0, 0, 7
        )
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([16])
        A[0, t] = 1.0

    with pytest.raises(tc.Error, match="can only force 11"):
        tc.build(k)(np.zeros((16, 16), np.float32))


def test_a_write_between_a_views_rows_is_reported():
    source, whole = "KERNEL k(float* out) { out[bid * 8 + tid] = 1; }", torch.zeros(4, 8)
    run(source, whole[:, :4], grid=4, block=4)
    assert whole.sum(0).tolist() == [4] * 4 + [0] * 4
    assert "between the elements" in fault("out-of-bounds", run, source, whole[:, :4], grid=3, block=5)


def test_an_integer_divided_by_zero_is_reported():
    @T.prim_func
    def k(A: T.Buffer((2,), "int32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        A[0] = A[0] // A[1]

    kernel, values = tc.build(k), np.array([7, -2], np.int32)
    kernel(values)
    assert values[0] == -4
    assert "division by zero" in fault("uninitialized", kernel, np.array([7, 0], np.int32))
