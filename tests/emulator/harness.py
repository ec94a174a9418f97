"""Ways to get PTX for a test: by hand, around one instruction, or from CUDA through NVRTC."""

import re
from functools import cache

import numpy as np
import pytest
from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from tirx_cuda import emulator

REGISTERS = """
    .reg .pred %p<16>;
    .reg .b8 %b<16>;
    .reg .b16 %h<16>;
    .reg .b32 %r<160>;
    .reg .b64 %rd<64>;
    .reg .b32 %t;
"""
PRELUDE = """
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
#define KERNEL extern "C" __global__ void
#define DEVICE __device__ __forceinline__
#define tid threadIdx.x
#define bid blockIdx.x
struct __align__(64) TensorMap { char opaque[128]; };
#define MAP const __grid_constant__ TensorMap
DEVICE u32 shared(const void* p) { return __cvta_generic_to_shared(p); }
DEVICE void bar_init(u64* bar, u32 count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(shared(bar)), "r"(count) : "memory");
}
DEVICE void bar_arrive(u64* bar) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(shared(bar)) : "memory");
}
DEVICE void bar_expect(u64* bar, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
               :: "r"(shared(bar)), "r"(bytes) : "memory");
}
DEVICE void bar_wait(u64* bar, u32 parity) {
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
               :: "r"(shared(bar)), "r"(parity) : "memory");
}
DEVICE void proxy_fence() { asm volatile("fence.proxy.async;" ::: "memory"); }
DEVICE void bulk_wait() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
DEVICE u32 cluster_rank() { u32 r; asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(r)); return r; }
template <class T> DEVICE T* in_block(T* p, u32 rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(p) : "r"(rank));
  return p;
}
#line 1
"""


def module(body: str, pointers: int = 1, target: str = "sm_90a", declarations: str = "") -> str:
    """An entry `k` whose parameter i is a pointer in `%rd<i>`, with the thread's index in `%t`."""
    parameters = ", ".join(f".param .u64 p{i}" for i in range(pointers))
    loads = " ".join(f"ld.param.u64 %rd{i}, [p{i}];" for i in range(pointers))
    return (
        f".version 9.0\n.target {target}\n.address_size 64\n{declarations}\n"
        f".visible .entry k({parameters})\n{{{REGISTERS}\n{loads}\nmov.u32 %t, %tid.x;\n{body}\nret;\n}}\n"
    )


def evaluate(code: str, results, *inputs, target: str = "sm_100a", **options):
    """Run `code` with one thread for each element of `inputs`.

    `$0`, `$1`, ... are registers: first one for each dtype in `results`, then one for each input.
    """
    dtypes = [np.dtype(dtype) for dtype in (results if isinstance(results, list) else [results])]
    count = len(inputs[0]) if inputs else 32
    arrays = [np.zeros(count, dtype) for dtype in dtypes] + [np.ascontiguousarray(x) for x in inputs]
    before = [
        "mov.u32 %r100, %ctaid.x; mad.lo.u32 %r100, %r100, 256, %t;",
        f"setp.ge.u32 %p15, %r100, {count}; @%p15 ret;",
    ]
    after, names = [], []
    for i, array in enumerate(arrays):
        bits, is_flag = 8 * array.itemsize, array.dtype == bool
        name = {8: f"%b{i}", 16: f"%h{i}", 32: f"%r{i}", 64: f"%rd{16 + i}"}[bits]
        names.append(f"%p{i}" if is_flag else name)
        before.append(f"mad.wide.u32 %rd{i}, %r100, {array.itemsize}, %rd{i};")
        if i >= len(dtypes) and is_flag:
            before.append(f"ld.global.u8 %h{i}, [%rd{i}]; setp.ne.u16 %p{i}, %h{i}, 0;")
        elif i >= len(dtypes):
            before.append(f"ld.global.b{bits} {name}, [%rd{i}];")
        elif is_flag:
            after.append(f"selp.u16 %h{i}, 1, 0, %p{i}; st.global.u8 [%rd{i}], %h{i};")
        else:
            after.append(f"st.global.b{bits} [%rd{i}], {name};")
    if "$" not in code:
        code = f"{code} {', '.join(names)};"
    body = "\n".join([*before, re.sub(r"\$(\d+)", lambda match: names[int(match[1])], code), *after])
    ptx = module(body, len(arrays), target)
    emulator.launch(ptx, "k", -(-count // 256), 256, arrays, **options)
    return arrays[: len(dtypes)] if isinstance(results, list) else arrays[0]


def launch_body(body, block=32, grid=1, **options):
    """Runs PTX that has 16 shared bytes `s`, and returns each thread's `%r0`."""
    out = np.zeros(block, "u4")
    store = "mad.wide.u32 %rd0, %t, 4, %rd0; st.global.u32 [%rd0], %r0;"
    ptx = module(f"{body}\n{store}", declarations=".shared .align 16 .b8 s[16];")
    emulator.launch(ptx, "k", grid, block, [out], **options)
    return out


@cache
def compile_cuda(source: str, arch: str = "sm_90a", flags: tuple[str, ...] = ()) -> str:
    """NVRTC's PTX. It assembles it too, so no test rests on PTX that ptxas would refuse."""
    _, program = nvrtc.nvrtcCreateProgram((PRELUDE + source).encode(), b"kernel.cu", 0, [], [])
    includes = [f"-I{find_nvidia_header_directory(name)}" for name in ("cudart", "cccl")]
    options = [option.encode() for option in (f"-arch={arch}", "-lineinfo", "-std=c++17", *includes, *flags)]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    failed = status != nvrtc.nvrtcResult.NVRTC_SUCCESS
    size, get = (
        (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        if failed
        else (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    )
    text = b" " * size(program)[1]
    get(program, text)
    nvrtc.nvrtcDestroyProgram(program)
    assert not failed, text.decode()
    return text.decode()


def run(source: str, *args, grid=1, block=32, arch="sm_90a", define="", flags=(), **options):
    """Compile CUDA with each of the macros in `define`, and launch its kernel `k`."""
    ptx = compile_cuda(source, arch, (*flags, *(f"-D{macro}" for macro in define.split())))
    return emulator.launch(ptx, "k", grid, block, list(args), source=source, **options)


def fault(kind: str, launch, *args, **options) -> str:
    """The report of the fault that `launch(*args, **options)` must raise."""
    with pytest.raises(emulator.KernelFault) as caught:
        launch(*args, **options)
    assert caught.value.kind == kind, str(caught.value)
    return str(caught.value)
