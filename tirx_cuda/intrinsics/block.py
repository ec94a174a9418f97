"""Reductions and scans across a block of whole warps. Every thread must make the call.

Each call has its own 128 or 256 bytes of static shared memory, and passes barrier 0 twice.
"""

from typing import Any

import tirx_cuda as tc
from tirx_cuda.intrinsics.collective import Collective, Number, Operation

_PLACE = """.reg .u32 lane, warp, warps, size;
    mov.u32 warp, %tid.z;
    mov.u32 size, %ntid.y;
    mov.u32 lane, %tid.y;
    mad.lo.u32 warp, warp, size, lane;
    mov.u32 warps, %ntid.z;
    mul.lo.u32 warps, warps, size;
    mov.u32 size, %ntid.x;
    mov.u32 lane, %tid.x;
    mad.lo.u32 warp, warp, size, lane;
    mul.lo.u32 warps, warps, size;
    and.b32 lane, warp, 31;
    shr.u32 warp, warp, 5;
    shr.u32 warps, warps, 5;"""


def _gather(collective: Collective, count: str) -> str:
    """Reduce into `total` the `$out` of each of the first `count` warps' last lanes."""
    type, size = collective.type, collective.scalar.bits // 8
    return f"""{_PLACE}
        .shared .align {size} .b8 partials[{32 * size}];
        .reg .u32 start, slot; .reg .{type} total; .reg .pred takes_part;
        mov.u32 start, partials;
        mad.lo.u32 slot, warp, {size}, start;
        setp.eq.u32 takes_part, lane, 31;
        @takes_part st.shared.{type} [slot], $out;
        bar.sync 0;
        mov.{type} total, {collective.identity};
        mad.lo.u32 slot, lane, {size}, start;
        setp.lt.u32 takes_part, lane, {count};
        @takes_part ld.shared.{type} total, [slot];
        bar.sync 0;  // a loop may come round to the store again
        {collective.reduce("total")}"""


def _reduce(collective: Collective) -> Any:
    return tc.asm(f"""mov.{collective.type} $out, $x;
        {collective.reduce("$out")}
        {_gather(collective, "warps")}
        mov.{collective.type} $out, total;""")


@tc.register_codegen("cuda.tc.block_sum")
def block_sum(x: Number, arch: tc.Arch) -> Number:
    """The sum over the block, in every thread."""
    return _reduce(Collective("sum", x.type, arch))


@tc.register_codegen("cuda.tc.block_max")
def block_max(x: Number, arch: tc.Arch) -> Number:
    """The maximum over the block, or NaN if a thread holds NaN, in every thread."""
    return _reduce(Collective("max", x.type, arch))


@tc.register_codegen("cuda.tc.block_min")
def block_min(x: Number, arch: tc.Arch) -> Number:
    """The minimum over the block, or NaN if a thread holds NaN, in every thread."""
    return _reduce(Collective("min", x.type, arch))


@tc.register_codegen("cuda.tc.block_scan")
def block_scan(x: Number, op: Operation = "sum", exclusive: bool = False, *, arch: tc.Arch) -> Number:
    """The running sum, maximum or minimum over the block's threads, with `exclusive` as in `warp_scan`."""
    collective = Collective(op, x.type, arch)
    return tc.asm(f"""mov.{collective.type} $out, $x;
        {collective.scan("$out")}
        {_gather(collective, "warp")}
        {collective.shift("$out") * exclusive}
        {collective.combine("$out", "total")}""")
