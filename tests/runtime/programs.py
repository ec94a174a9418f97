"""Kernels that use each part of a launch."""

from tvm.script import tirx as T

import tirx_cuda as tc


@T.prim_func
def axpy(x: T.handle, y: T.handle, alpha: T.float32):
    n = T.int32()
    X = T.match_buffer(x, (n,), "float32")
    Y = T.match_buffer(y, (n,), "float32")
    T.device_entry()
    b = T.cta_id([(n + 127) // 128])
    t = T.thread_id([128])
    if b * 128 + t < n:
        Y[b * 128 + t] = T.cuda.tc.max_nan(X[b * 128 + t], 0.0) * alpha + Y[b * 128 + t]


@T.prim_func
def reverse_in_cluster(B: T.Buffer((4, 64), "int32")):
    T.device_entry()
    rank = T.cta_id_in_cluster([2])
    b = T.cta_id([4])
    t = T.thread_id([64])
    shared = T.alloc_buffer((16384,), "int32", scope="shared.dyn")
    T.attr({"tirx.dyn_smem_bytes": 65536})
    shared[16383 - t] = 100 * rank + t
    T.cuda.cta_sync()
    B[b, t] = shared[16320 + t]


@T.prim_func
def chained(A: T.Buffer((4,), "int32"), B: T.Buffer((4,), "int32")):
    """Each store changes the next load, if B starts at A or one element after it."""
    T.device_entry()
    T.cta_id([1])
    T.thread_id([1])
    for i in T.unroll(3):
        B[i] = A[i] + 1
    B[3] = A[0] + A[3]


@T.prim_func
def double_in_fours(x: T.handle):
    n = T.int32()
    X = T.match_buffer(x, (n, 4), "float32")
    T.device_entry()
    b = T.cta_id([n])
    T.thread_id([1])
    for i in T.vectorized(4):
        X[b, i] = X[b, i] * 2.0


@tc.register_codegen("ptx.fetch_tile", arch="sm_90")
def fetch_tile(tile: tc.ptr("shared"), tensor_map: tc.u64, barrier: tc.ptr("shared")) -> None:
    return tc.asm("""
        .reg .pred done;
        mbarrier.init.shared::cta.b64 [$barrier], 1;
        fence.proxy.async;
        mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], 1024;
        cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
            [$tile], [$tensor_map, {32, 8}], [$barrier];
    wait:
        mbarrier.try_wait.parity.shared::cta.b64 done, [$barrier], 0;
        @!done bra wait;""")


@T.prim_func
def tma_copy(A: T.Buffer((16, 64), "float32"), B: T.Buffer((8, 32), "float32")):
    tensor_map: T.let[T.handle("tensormap")] = T.tvm_stack_alloca("tensormap", 1)
    T.tensormap_encode_tiled(tensor_map, A.data, 64, 16, 256, 32, 8, 1, 1, descriptor_dtype="float32", rank=2)
    T.device_entry()
    T.cta_id([1])
    T.thread_id([1])
    tile = T.alloc_buffer((8, 32), "float32", scope="shared", align=128)
    barrier = T.alloc_shared((1,), "uint64")
    fetch_tile(tile, T.address_of(tensor_map), barrier)
    for i, j in T.grid(8, 32):
        B[i, j] = tile[i, j]
