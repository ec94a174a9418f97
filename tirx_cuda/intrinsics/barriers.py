"""Synchronisation for warp-specialised kernels. An mbarrier is 8 aligned bytes at a shared address."""

import tirx_cuda as tc


@tc.register_codegen("cuda.tc.mbarrier_init", arch="sm_80")
def mbarrier_init(barrier: tc.i32, arrivals: tc.i32, arch: tc.Arch) -> None:
    """Set up a barrier whose every phase takes this many arrivals. Synchronise before others use it."""
    fences = "fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" * arch.has("sm_90")
    return tc.asm(f"mbarrier.init.shared::cta.b64 [$barrier], $arrivals; {fences}")


@tc.register_codegen("cuda.tc.mbarrier_arrive", arch="sm_80")
def mbarrier_arrive(barrier: tc.i32) -> None:
    """Arrive, without waiting."""
    return tc.asm("mbarrier.arrive.shared::cta.b64 _, [$barrier];")


@tc.register_codegen("cuda.tc.mbarrier_arrive_in", arch="sm_90")
def mbarrier_arrive_in(barrier: tc.i32, rank: tc.i32) -> None:
    """Arrive at the barrier that has this address in block `rank` of the cluster.

    It releases at the scope of its own block, as `mbarrier_wait` acquires. So it can say that a buffer is
    free, but it does not make this thread's writes visible to the other block; `cluster_barrier` does.
    """
    return tc.asm("""
        .reg .b32 remote;
        mapa.shared::cluster.u32 remote, $barrier, $rank;
        mbarrier.arrive.shared::cluster.b64 _, [remote];""")


@tc.register_codegen("cuda.tc.mbarrier_expect", arch="sm_90")
def mbarrier_expect(barrier: tc.i32, size: tc.i32) -> None:
    """Arrive, and make the phase wait for `size` bytes of copies too."""
    return tc.asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $size;")


@tc.register_codegen("cuda.tc.mbarrier_wait", arch="sm_80")
def mbarrier_wait(barrier: tc.i32, parity: tc.i32, arch: tc.Arch) -> None:
    """Wait until the phase of this parity has ended. On a new barrier, parity 1 counts as ended."""
    test = "try_wait" if arch.has("sm_90") else "test_wait"
    return tc.asm(f"""
        .reg .pred ended;
    again:
        mbarrier.{test}.parity.shared::cta.b64 ended, [$barrier], $parity;
        @!ended bra again;""")


@tc.register_codegen("cuda.tc.named_barrier")
def named_barrier(number: tc.i32, threads: tc.i32, wait: bool = True) -> None:
    """Whole warps arrive at barrier 1 to 15 and, if `wait`, stay until `threads` threads have."""
    return tc.asm(f"bar.{'sync' if wait else 'arrive'} $number, $threads;")


@tc.register_codegen("cuda.tc.cluster_barrier", arch="sm_90")
def cluster_barrier(relaxed: bool = False) -> None:
    """Wait for every thread of the cluster. A warp's lanes need not arrive together.

    If `relaxed`, it waits for no store, and so makes nothing visible but new mbarriers.
    """
    return tc.asm(f"barrier.cluster.arrive{'.relaxed' * relaxed}; barrier.cluster.wait;")


@tc.register_codegen("cuda.tc.await_previous_launch", arch="sm_90")
def await_previous_launch() -> None:
    """Wait until the stream's earlier kernels have ended, and their writes are visible.

    It is for a kernel with TVM's launch tag `tirx.use_programtic_dependent_launch`, which may start early,
    and so must not touch global memory before this call.
    """
    return tc.asm("griddepcontrol.wait;")


@tc.register_codegen("cuda.tc.allow_next_launch", arch="sm_90")
def allow_next_launch() -> None:
    """Once every block has called this, the stream's next kernel may start, if it has that tag."""
    return tc.asm("griddepcontrol.launch_dependents;")


@tc.register_codegen("cuda.tc.setmaxnreg", arch=["sm_90a", "sm_100f", "sm_110f", "sm_120f"])
def setmaxnreg(registers: int = 40, grow: bool = False) -> None:
    """A warpgroup gives registers back to its block or, if `grow`, waits to take more.

    `registers` is each thread's new total. ptxas may ignore the call unless the kernel limits its registers,
    as `tirx.launch_bounds_min_blocks_per_sm` does. Synchronise the warpgroup between two calls.
    """
    if registers not in range(24, 257, 8):
        raise tc.OperandError(f"a thread has a multiple of 8 registers from 24 to 256, not {registers}")
    return tc.asm(f"setmaxnreg.{'inc' if grow else 'dec'}.sync.aligned.u32 $registers;")
