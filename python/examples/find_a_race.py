"""A kernel that lacks a barrier passes most runs on a GPU. The emulator reports it every time."""

import torch
from tvm.script import tirx as T

import tirx_cuda as tc


def make_reverse(with_barrier: bool):
    @T.prim_func
    def reverse(A: T.Buffer((64,), "float32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([64])
        staged = T.alloc_shared((64,), "float32")
        staged[t] = A[t]
        T.cuda.cta_sync()
        mirrored = staged[63 - t]
        if with_barrier:
            T.cuda.cta_sync()
        staged[t] = mirrored * 2.0  # another warp may still have to read the old value
        T.cuda.cta_sync()
        A[t] = staged[(t + 1) % 64]

    return reverse


if __name__ == "__main__":
    try:
        tc.build(make_reverse(with_barrier=False))(torch.arange(64.0))
    except tc.emulator.KernelFault as fault:
        print(fault)
    else:
        raise SystemExit("the race went unreported")

    a = torch.arange(64.0)
    with tc.emulator.record() as profiles:
        tc.build(make_reverse(with_barrier=True))(a)
    assert torch.equal(a, 2 * torch.arange(64.0).flip(0).roll(-1))
    print(f"\nWith the barrier: {profiles[0].warp_instructions} warp instructions and no report")
