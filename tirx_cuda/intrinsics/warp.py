"""Reductions and scans across a warp. All 32 lanes must make the call."""

from typing import Any, Literal

import tirx_cuda as tc
from tirx_cuda.intrinsics.collective import Collective, Number, Operation

Lanes = Literal[32, 16, 8, 4, 2, 1]


def _reduce(collective: Collective, lanes: int) -> Any:
    return tc.asm(f"mov.{collective.type} $out, $x;\n{collective.reduce('$out', lanes)}")


@tc.register_codegen("cuda.tc.warp_sum")
def warp_sum(x: Number, lanes: Lanes = 32, *, arch: tc.Arch) -> Number:
    """The sum over each group of `lanes` neighbouring lanes, in all of them.

    32-bit integers over the whole warp take one instruction from sm_80.
    """
    return _reduce(Collective("sum", x.type, arch), lanes)


@tc.register_codegen("cuda.tc.warp_max")
def warp_max(x: Number, lanes: Lanes = 32, *, arch: tc.Arch) -> Number:
    """The maximum over each group of `lanes` neighbouring lanes, or NaN if one holds NaN.

    Over the whole warp, 32-bit integers take one instruction from sm_80, and float32 on sm_100f.
    """
    return _reduce(Collective("max", x.type, arch), lanes)


@tc.register_codegen("cuda.tc.warp_min")
def warp_min(x: Number, lanes: Lanes = 32, *, arch: tc.Arch) -> Number:
    """The minimum, as `warp_max` gives the maximum."""
    return _reduce(Collective("min", x.type, arch), lanes)


@tc.register_codegen("cuda.tc.warp_scan")
def warp_scan(
    x: Number, op: Operation = "sum", lanes: Lanes = 32, exclusive: bool = False, *, arch: tc.Arch
) -> Number:
    """The running sum, maximum or minimum within each group of `lanes` neighbouring lanes.

    With `exclusive` a lane's own value is left out, and the first lane gets the identity: zero, or the
    type's lowest or highest value, which for floats is infinite.
    """
    collective = Collective(op, x.type, arch)
    return tc.asm(f"""mov.{collective.type} $out, $x;
        {collective.scan("$out", lanes)}
        {collective.shift("$out", lanes) * exclusive}""")
