"""Video instructions, without their operand selectors and masks (PTX ISA 9.7.18)."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.machine.batch import Run
from tirx_cuda.emulator.numerics.arrays import Array, DType, pack, unpack
from tirx_cuda.emulator.ptx.syntax import Name

_OPERATIONS: dict[str, Callable[[Array, Array], Any]] = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vabsdiff": lambda a, b: np.abs(a - b),
    "vavrg": lambda a, b: a + b + (a + b >= 0) >> 1,
    "vmin": np.minimum,
    "vmax": np.maximum,
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_PACKED = "|".join(f"{name}{count}" for name in _OPERATIONS for count in (2, 4))


def _part(type_: str, count: int) -> DType:
    return np.dtype(f"{'i' if type_ == 's32' else 'u'}{4 // count}")


@form(
    "vadd|vsub|vabsdiff|vmin|vmax u32|s32 u32|s32 u32|s32 [sat] [add]",
    f"{_PACKED} u32|s32 u32|s32 u32|s32 [sat|add]",
    f"vset|vset2|vset4 u32|s32 u32|s32 {'|'.join(_COMPARISONS)} [add]",
)
def _video(op: Op) -> Run:
    if any(isinstance(operand, Name) and "." in operand.text for operand in op.operands):
        raise op.unsupported("the selectors and masks of video instructions are not modelled")
    count = int(op.name[-1]) if op.name[-1].isdigit() else 1
    meaning = _OPERATIONS.get(op.name.rstrip("24")) or getattr(operator, op.pick(_COMPARISONS))
    result = np.iinfo(_part(op.types[0], count))
    saturates = op.has("sat")
    adds = op.has("add")
    left, right = (_part(type_, count) for type_ in op.types[-2:])

    def apply(a: Array, b: Array, *c: Array) -> Array:
        pairs = zip(unpack(a, left), unpack(b, right), strict=True)
        parts = [meaning(x.astype(np.int64), y.astype(np.int64)) for x, y in pairs]
        if saturates:
            parts = [np.clip(part, result.min, result.max) for part in parts]
        return (
            np.asarray(sum(parts, c[0]), np.uint32) if adds else pack([x.astype(result.dtype) for x in parts])
        )

    return op.compute(apply, "b32", *["b32"] * (3 if adds or count > 1 else 2))
