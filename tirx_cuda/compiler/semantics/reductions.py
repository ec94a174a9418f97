"""TVM's reductions across threads are right for any number of threads."""

import math
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from tirx_cuda.arch import WARP_SIZE
from tirx_cuda.registry.table import codegen_of
from tirx_cuda.tvm_compat.backend import cuda_functions
from tirx_cuda.tvm_compat.ffi import crosses_ffi
from tirx_cuda.tvm_compat.nodes import calls_in, dtype_of, nodes_in, op_name, rewrite, starts_threads
from tirx_cuda.tvm_compat.pieces import refusal
from tirx_cuda.tvm_compat.script import SCRIPT

_COMBINE = {"sum": "a + b", "max": "max(a, b)", "min": "min(a, b)"}

# THREADS is the block's size. Each group of WIDTH lanes reduces those of them that exist.
_SOURCE = """
template <int THREADS, int WIDTH, class T>
__forceinline__ __device__ T NAME_lanes(T a, int thread) {
  const bool is_whole = THREADS % 32 == 0 || thread < THREADS / 32 * 32;
  const unsigned mask = is_whole ? 0xffffffffu : (1u << THREADS % 32) - 1;
  #pragma unroll
  for (int distance = WIDTH / 2; distance > 0; distance /= 2) {
    const bool exists = THREADS % WIDTH == 0 || (thread ^ distance) < THREADS;
    T b = __shfl_xor_sync(mask, a, exists ? distance : 0);
    if (exists) a = COMBINE;
  }
  return THREADS % WIDTH == 0 ? a : T(__shfl_sync(mask, a, 0, WIDTH));
}

template <int THREADS, int WIDTH, int WARPS, class T>
__forceinline__ __device__ T NAME_threads(T a, T* scratch) {
  const int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  a = NAME_lanes<THREADS, WIDTH>(a, thread);
  if (WARPS == 0) return a;
  if (thread % 32 == 0 && thread / 32 < WARPS) scratch[thread / 32] = a;
  __syncthreads();
  a = scratch[0];
  #pragma unroll
  for (int warp = 1; warp < WARPS; ++warp) {
    T b = scratch[warp];
    a = COMBINE;
  }
  __syncthreads();  // the scratch is free again when this returns
  return a;
}
"""


def inside_a_block(function: tirx.PrimFunc) -> tirx.Stmt:
    """Puts a scheduled reduction in a loop over blocks. Without one the host would allocate its buffers."""

    def visit(stmt: Any, mutator: Any) -> tirx.Stmt:
        if not starts_threads(stmt):
            return mutator.default_mutate(stmt)
        loops = [loop for loop in nodes_in(stmt, tirx.For) if starts_threads(loop)]
        if not isinstance(stmt, tirx.For) or not all(
            "threadIdx" in loop.thread_binding.thread_tag for loop in loops
        ):
            return stmt
        block = tirx.Var("block", stmt.loop_var.ty)
        axis = tirx.IterVar(None, tirx.Var("block", block.ty), tirx.IterVar.ThreadIndex, "blockIdx.x")
        zero, one = (tirx.IntImm(block.ty, value) for value in (0, 1))
        return tirx.For(block, zero, one, tirx.ForKind.THREAD_BINDING, stmt, axis, span=stmt.span)

    return tvm_ffi.structural_mutate(function.body, ((tirx.For, tirx.AttrStmt), crosses_ffi(visit)))


def keep_predicates(function: tirx.PrimFunc) -> tirx.Stmt:
    """The store of a reduction's result keeps only those tests of `T.where` that it finds under an `and`."""

    def visit(realize: Any) -> tirx.Stmt:
        test = realize.predicate
        if realize.block.init is None or isinstance(test, tirx.And | tirx.IntImm):
            return realize
        return s_tir.SBlockRealize(realize.iter_values, tirx.And(test, test), realize.block, realize.span)

    return rewrite(function.body, s_tir.SBlockRealize, visit)


def lower_allreduce(stock: Any, module: ir.IRModule) -> ir.IRModule:
    """TVM's shuffles need whole warps, and its other way takes a warp's lanes to run in step, which no GPU
    since Volta promises. Told that a warp is one thread, it puts a barrier after every step instead."""
    lowered = stock(module)
    for name, function, _ in cuda_functions(module):
        if _needs_barriers(function, lowered[name]):
            target = function.attrs["target"]
            narrow = tvm.target.Target({**target.export(), "thread_warp_size": 1})
            again = stock(ir.IRModule({name: function.with_attr("target", narrow)}))
            lowered[name] = again[name].with_attr("target", target)
    return lowered


def _needs_barriers(function: tirx.PrimFunc, lowered: tirx.PrimFunc) -> bool:
    if not any(op_name(call) == "tirx.tvm_thread_allreduce" for call in calls_in(function.body)):
        return False
    syncs = [
        call.args[0].value for call in calls_in(lowered.body) if op_name(call) == "tirx.tvm_storage_sync"
    ]
    sizes = [size.value for size in _thread_extents(function) if isinstance(size, tirx.IntImm)]
    return "warp" in syncs or (math.prod(sizes) < WARP_SIZE and WARP_SIZE % math.prod(sizes) != 0)


def _thread_extents(function: tirx.PrimFunc) -> list[Any]:
    launches = [node for node in nodes_in(function.body, tirx.AttrStmt) if node.attr_key == "thread_extent"]
    by_tag = {node.node.thread_tag: node.value for node in launches}
    return [size for tag, size in by_tag.items() if tag.startswith("threadIdx")]


def replace_builtins(function: tirx.PrimFunc) -> tirx.Stmt:
    """`T.cuda.warp_sum` reads lanes that a partial warp lacks. `T.cuda.cta_sum` also needs a power of two of
    warps, takes an integer's maximum through float, and races with the next use of its scratch."""

    def visit(call: ir.Call) -> Any:
        name = op_name(call)
        if name not in ("tirx.cuda.warp_reduce", "tirx.cuda.cta_reduce") or codegen_of(call):
            return call
        sizes = _thread_extents(function)
        if not sizes or not all(isinstance(size, tirx.IntImm) for size in sizes):
            return call
        value, operation, count, *scratch = call.args
        threads = math.prod(size.value for size in sizes)
        if operation.value not in _COMBINE or (not scratch and threads % count.value == 0):
            return call
        width, warps = (WARP_SIZE, count.value) if scratch else (count.value, 0)
        if scratch and warps != -(-threads // WARP_SIZE):
            raise refusal(
                call, f"a block of {threads} threads has {-(-threads // WARP_SIZE)} warps, not {warps}"
            )
        base = f"tirx_cuda_{operation.value}_{threads}_{width}_{warps}"
        source = _SOURCE.replace("NAME", base).replace("COMBINE", _COMBINE[operation.value])
        source += (
            f"template <class T> __forceinline__ __device__ T {base}(T a, void* scratch = nullptr) "
            f"{{ return {base}_threads<{threads}, {width}, {warps}>(a, (T*)scratch); }}\n"
        )
        return SCRIPT.cuda.func_call(base, value, *scratch, source_code=source, return_type=dtype_of(call))

    return rewrite(function.body, ir.Call, visit)
