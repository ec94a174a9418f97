"""A buffer in tensor memory, at the address that `tcgen05.alloc` leaves in shared memory."""

import runpy

import pytest
import torch
import tvm

import tirx_cuda as tc
from tests.compiler.test_hook import WITHOUT_PLUGIN
from tests.support import run_python

KERNEL = """
import tvm
from tvm.script import tirx as T
from tvm.script.tirx import tile as Tx
from tvm.tirx.layout import S, TCol, TileLayout, TLane, tid_in_wg

@T.prim_func
def flip(A: T.Buffer((128, 32), "float32")):
    T.device_entry()
    T.cta_id([1])
    warp = T.warp_id([4])
    T.warpgroup_id([1])
    T.warp_id_in_wg([4])
    T.lane_id([32])
    t = T.thread_id_in_wg([128])
    address = T.alloc_shared([1], "uint32")
    layout = T.meta_var(TileLayout(S[(128, 32) : (1 @ TLane, 1 @ TCol)]))
    memory = T.decl_buffer((128, 32), "float32", scope="tmem", allocated_addr=address[0], layout=layout)
    if warp == 0:
        T.ptx.tcgen05.alloc.cta_group__1.sync.aligned.shared__cta.b32(T.address_of(address), T.uint32(32))
    T.cuda.cta_sync()
    row = T.alloc_local((32,), "float32")
    rows = row.view(128, 32, layout=TileLayout(S[(128, 32) : (1 @ tid_in_wg, 1)]))
    for i in range(32):
        row[i] = A[t, i]
    Tx.wg.copy_async(memory[:, :], rows[:, :])
    T.ptx.tcgen05.wait__st.sync.aligned()
    for i in range(32):
        row[i] = 0.0
    Tx.wg.copy_async(rows[:, :], memory[:, :])
    T.ptx.tcgen05.wait__ld.sync.aligned()
    for i in range(32):
        A[t, i] = row[31 - i]
    T.cuda.cta_sync()
    if warp == 0:
        T.ptx.tcgen05.dealloc.cta_group__1.sync.aligned.b32(address[0], T.uint32(32))
"""
STOCK = """
with tvm.target.Target({"kind": "cuda", "arch": "sm_100a"}, host="c") as target:
    module = tvm.tirx.transform.BindTarget(target)(tvm.IRModule({"flip": flip}))
    try:
        tvm.tirx.get_tir_pipeline("tirx")[0](module)
    except tvm.error.InternalError as error:
        print(error)
"""


def test_it_runs_under_either_compiler(tmp_path):
    (path := tmp_path / "flip.py").write_text(KERNEL)
    flip, a = runpy.run_path(str(path))["flip"], torch.randn(128, 32)
    tc.build(flip, "sm_100a")(found := a.clone())
    assert torch.equal(found, a.flip(1))
    with tc.emulate("sm_100a"):
        tvm.compile(tvm.IRModule({"flip": flip}), target="cuda", tir_pipeline="tirx")(found := a.cuda())
        assert torch.equal(found.cpu(), a.flip(1))


@pytest.mark.slow
def test_tvm_alone_still_cannot_lower_it(tmp_path):
    assert "address.source" in run_python(tmp_path, WITHOUT_PLUGIN + KERNEL + STOCK)
