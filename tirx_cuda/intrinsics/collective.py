"""The PTX of a reduction or a scan across a warp, from which warp.py and block.py make their intrinsics."""

from typing import Any, Literal, NamedTuple, TypeVar

import tirx_cuda as tc
from tirx_cuda.intrinsics.snippets import extremum, ptx_type

Number = TypeVar("Number", tc.f32, tc.f64, tc.i32, tc.u32, tc.i64, tc.u64)
Operation = Literal["sum", "max", "min"]

_INFINITIES = {"f32": ("0fFF800000", "0f7F800000"), "f64": ("0dFFF0000000000000", "0d7FF0000000000000")}


class Collective(NamedTuple):
    """One operation on one type. Each method works in place on the register `value`."""

    operation: Operation
    scalar: Any
    arch: tc.Arch

    @property
    def type(self) -> str:
        return ptx_type(self.scalar)

    @property
    def identity(self) -> str:
        if self.operation == "sum":
            return "0.0" if self._is_float else "0"
        sign = 1 << (self.scalar.bits - 1)
        if self._is_float:
            lowest, highest = _INFINITIES[self.type]
        elif self.type.startswith("s"):
            lowest, highest = hex(sign), hex(sign - 1)
        else:
            lowest, highest = hex(0), hex(2 * sign - 1)
        return lowest if self.operation == "max" else highest

    def combine(self, value: str, other: str) -> str:
        if not self._is_float:
            return f"{self._mnemonic}.{self.type} {value}, {value}, {other};"
        if self.operation == "sum":
            # A plain add may fuse with the lane's own multiplication (PTX ISA, 9.7.3.3); lanes would differ.
            return f"add.rn.{self.type} {value}, {value}, {other};"
        return extremum(self.arch, self.operation, self.type, value, value, other)

    def reduce(self, value: str, lanes: int = 32) -> str:
        if lanes == 32 and self.type in ("s32", "u32") and self.arch.has("sm_80"):
            return f"redux.sync.{self._mnemonic}.{self.type} {value}, {value}, -1;"
        if lanes == 32 and self.type == "f32" and self.operation != "sum" and self.arch.has("sm_100f"):
            return f"redux.sync.{self.operation}.NaN.f32 {value}, {value}, -1;"
        steps = [
            f"{self.shuffle('bfly', 'other', value, f'{1 << bit}, 31')}\n{self.combine(value, 'other')}"
            for bit in reversed(range(lanes.bit_length() - 1))
        ]
        return "\n".join([f"{{ .reg .{self.type} other;", *steps, "}"])

    def scan(self, value: str, lanes: int = 32) -> str:
        """Inclusive, by doubling the distance at each step."""
        steps = [
            f"{self._from_below('other', value, 1 << bit, lanes)}\n{self.combine(value, 'other')}"
            for bit in range(lanes.bit_length() - 1)
        ]
        return "\n".join([f"{{ .reg .{self.type} other;", *steps, "}"])

    def shift(self, value: str, lanes: int = 32) -> str:
        """From an inclusive scan to an exclusive one."""
        return self._from_below(value, value, 1, lanes)

    def shuffle(self, mode: str, result: str, value: str, source: str, flag: str = "") -> str:
        """`source` is the instruction's operands b and c (PTX ISA, 9.7.9.6), and `flag` its `|p`."""
        if self.scalar.bits == 32:
            return f"shfl.sync.{mode}.b32 {result}{flag}, {value}, {source}, -1;"
        return f"""{{ .reg .b32 low, high;
            mov.b64 {{low, high}}, {value};
            shfl.sync.{mode}.b32 low{flag}, low, {source}, -1;
            shfl.sync.{mode}.b32 high, high, {source}, -1;
            mov.b64 {result}, {{low, high}}; }}"""

    @property
    def _is_float(self) -> bool:
        return self.type in _INFINITIES

    @property
    def _mnemonic(self) -> str:
        return "add" if self.operation == "sum" else self.operation

    def _from_below(self, result: str, value: str, distance: int, lanes: int) -> str:
        """The value of the lane `distance` lower in the same group, or the identity if there is none."""
        return f"""{{ .reg .pred exists;
            {self.shuffle("up", result, value, f"{distance}, {(32 - lanes) << 8}", "|exists")}
            @!exists mov.{self.type} {result}, {self.identity}; }}"""
