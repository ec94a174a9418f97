"""What each instruction means. A family's file registers its forms, each with a decoder.

table.py        the forms: their syntax, matching, and the list that the documentation is made from
op.py           one instruction being decoded: its modifiers, and readers and writers for its operands
special.py      special registers
integer.py      integer arithmetic
bits.py         logic, shifts and bit fields
video.py        byte and half-word arithmetic
floating.py     floating-point arithmetic
approximate.py  the .approx and .full forms, with the error that the ISA allows
compare.py      comparison and selection
convert.py      cvt
move.py         mov and address conversions
memory.py       ld, st and cache hints
fence.py        memory and proxy fences
atomic.py       atom and red
control.py      branches, calls, exit and trap
system_calls.py printf and assert
convergence.py  waiting for the rest of a warp or of a member mask
warp.py         shuffles, votes and other warp collectives
barrier.py      the barriers of a block
cluster.py      the barrier of a cluster, and cluster launch control
mbarrier.py     mbarrier
copy.py         cp.async
transfers.py    bulk copies in flight
bulk.py         bulk copies and reductions, st.bulk, st.async
tma.py          tensor copies and tensor maps
matrix.py       mma, ldmatrix, stmatrix and movmatrix
wmma.py         warp matrix fragments with no specified layout
wgmma.py        warpgroup matrix multiplication
accumulators.py wgmma's accumulators, kept as matrices
descriptors.py  the matrices in shared memory that tcgen05 reads
tcgen05.py      allocating, filling and synchronising tensor memory
tcgen05_registers.py  tcgen05.ld and tcgen05.st
tcgen05_mma.py  tcgen05.mma
"""

from tirx_cuda.emulator.isa import (  # noqa: F401  (importing a family registers it)
    approximate,
    atomic,
    barrier,
    bits,
    bulk,
    cluster,
    compare,
    control,
    convert,
    copy,
    fence,
    floating,
    integer,
    matrix,
    mbarrier,
    memory,
    move,
    tcgen05,
    tcgen05_mma,
    tcgen05_registers,
    tma,
    video,
    warp,
    wgmma,
    wmma,
)
from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.isa.table import FORMS, decode

__all__ = ["FORMS", "Op", "decode"]
