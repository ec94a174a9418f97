"""What each instruction means. A family's file registers its forms, each with a decoder.

table.py        the forms: their syntax, matching, and the list that the documentation is made from
op.py           one instruction being decoded: its modifiers, and readers and writers for its operands
special.py      special registers
integer.py      integer arithmetic
bits.py         logic, shifts and bit fields
floating.py     floating-point arithmetic
compare.py      comparison and selection
convert.py      cvt
move.py         mov and address conversions
memory.py       ld, st, fences and cache hints
atomic.py       atom and red
control.py      branches, exit, trap, printf and assert
warp.py         shuffles, votes and other warp collectives
barrier.py      block and cluster barriers
"""

from tirx_cuda.emulator.isa import (  # noqa: F401  (importing a family registers it)
    atomic,
    barrier,
    bits,
    compare,
    control,
    convert,
    floating,
    integer,
    memory,
    move,
    warp,
)
from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.isa.table import FORMS, decode

__all__ = ["FORMS", "Op", "decode"]
