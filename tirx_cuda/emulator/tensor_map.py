"""Tensor maps, the descriptors of TMA copies, with the validity rules of `cuTensorMapEncodeTiled`."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from tirx_cuda.emulator.views import View, view_of
from tirx_cuda.errors import LaunchError

MAX_RANK = 5
DESCRIPTOR_BYTES = 128

# PTX's element types (ISA, tensormap.replace) in the order of their codes, with their bits in global memory.
ELEMENT_BITS = {
    "u8": 8,
    "u16": 16,
    "u32": 32,
    "s32": 32,
    "u64": 64,
    "s64": 64,
    "f16": 16,
    "f32": 32,
    "f32.ftz": 32,
    "f64": 64,
    "bf16": 16,
    "tf32": 32,
    "tf32.ftz": 32,
    "b4x16": 4,
    "b4x16_p64": 4,
    "b6x16_p32": 6,  # .b6p2x16 when it is stored
}
ELEMENT_CODES = list(ELEMENT_BITS)
PADDED = ("b4x16_p64", "b6x16_p32")  # 16 elements take 16 bytes of shared memory
# The members of CUtensorMapDataType, which has an order of its own.
_DRIVER_TYPES = {
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
    "int32": "s32",
    "uint64": "u64",
    "int64": "s64",
    "float16": "f16",
    "float32": "f32",
    "float64": "f64",
    "bfloat16": "bf16",
    "float32_ftz": "f32.ftz",
    "tfloat32": "tf32",
    "tfloat32_ftz": "tf32.ftz",
    "16u4_align8b": "b4x16",
    "16u4_align16b": "b4x16_p64",
    "16u6_align16b": "b6x16_p32",
}
_COPIED_AS = {"int8": "uint8", "bool": "uint8", "int16": "uint16", "float4_e2m1fn": "16u4_align16b"}
SWIZZLE_BYTES = (0, 32, 64, 128)
# The members of CUtensorMapSwizzle: the bytes of the span, and of the units that move within it.
SWIZZLES = ((16, 16), (32, 16), (64, 16), (128, 16), (128, 32), (128, 32), (128, 64))
WIDEST, FLIPPING = 3, 5  # the plain 128-byte swizzle, and the one that also swaps 8-byte halves

# The real layout is opaque, but lies in the first half: kernels that run on a B200 copy no more.
USED_BYTES = 64
# Ours: field -> (offset, the bytes of an entry, entries, the least value, which is stored as 0).
FIELDS = {
    "global_address": (0, 8, 1, 0),
    "global_dim": (8, 4, MAX_RANK, 1),
    "global_stride": (28, 5, MAX_RANK - 1, 0),
    "box_dim": (48, 1, MAX_RANK, 1),
    "element_stride": (53, 1, MAX_RANK, 1),
    "rank": (58, 1, 1, 0),  # less one
    "elemtype": (59, 1, 1, 0),
    "interleave_layout": (60, 1, 1, 0),
    "swizzle_mode": (61, 1, 1, 0),
    "fill_mode": (62, 1, 1, 0),
    "swizzle_atomicity": (63, 1, 1, 0),
}


@dataclass(frozen=True)
class Tiling:
    """All of a tensor map but its address. Dimension 0 is the innermost."""

    element: str
    dims: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of dimensions 1 and up
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    interleave: int
    swizzle: int  # an index into SWIZZLES
    fill_nan: int

    @property
    def bits(self) -> int:
        return ELEMENT_BITS[self.element]

    @property
    def row_bytes(self) -> int:
        """The bytes of one row of a box in shared memory."""
        return self.box[0] if self.element in PADDED else self.box[0] * self.bits // 8

    def objection(self, address: int) -> str | None:
        """Why the driver would refuse this map, if it would."""
        rank, inner = len(self.dims), self.row_bytes if self.box else 0
        padded = self.element in PADDED
        unit = 32 if self.interleave == 2 or padded else 16
        span = SWIZZLES[self.swizzle][0] if self.swizzle in range(1, len(SWIZZLES)) else 0
        rules = [
            (1 <= rank <= MAX_RANK, f"its rank must be 1 to {MAX_RANK}, not {rank}"),
            (
                len(self.box) == len(self.element_strides) == rank,
                f"it needs {rank} box sizes and element strides",
            ),
            (len(self.strides) == rank - 1, f"it needs {rank - 1} strides, one for each outer dimension"),
            (self.interleave in range(3), f"interleave must be 0, 1 or 2, not {self.interleave}"),
            (span or self.swizzle == 0, f"swizzle mode {self.swizzle} is not one of 0 to 6"),
            (self.fill_nan in range(2), f"oob_fill must be 0 or 1, not {self.fill_nan}"),
            (rank >= 3 or not self.interleave, "an interleaved map must have rank 3 or more"),
            (address % unit == 0, f"the tensor's address must be a multiple of {unit}"),
            (
                all(1 <= dim <= 2**32 for dim in self.dims),
                f"each of the sizes {self.dims} must be 1 to 2**32",
            ),
            (
                all(0 <= stride < 2**40 and stride % unit == 0 for stride in self.strides),
                f"each of the byte strides {self.strides} must be a multiple of {unit} below 2**40",
            ),
            (
                all(1 <= size <= 256 for size in self.box),
                f"each of the box sizes {self.box} must be 1 to 256",
            ),
            (all(1 <= step <= 8 for step in self.element_strides), "each element stride must be 1 to 8"),
            (self.interleave or inner % 16 == 0, f"the box's rows have {inner} bytes, not a multiple of 16"),
            (
                self.interleave or not span or inner <= span,
                f"the box's rows have {inner} bytes, more than the swizzle's {span}",
            ),
            (self.interleave != 2 or span == 32, "a 32-byte interleave needs the 32-byte swizzle"),
            (
                self.bits != 4 or sum(self.dims[:1]) % 2 == 0,
                "rows of 4-bit elements must have an even length",
            ),
            (
                not padded or (inner == 128 and sum(self.dims[:1]) % 128 == 0),
                "with padded elements, the box's rows must hold 128 and the tensor's a multiple of that",
            ),
            (
                not padded or self.swizzle in ((0, 3, 4) if self.bits == 4 else (0, 3, 4, 6)),
                f"padded elements do not take swizzle mode {self.swizzle}",
            ),
            (not self.fill_nan or "f" in self.element, "only floating-point tensors can be filled with NaN"),
        ]
        return next((problem for holds, problem in rules if not holds), None)

    def pack(self, address: int) -> bytes:
        values: list[Sequence[int]] = [[address], self.dims, self.strides, self.box, self.element_strides]
        values += [[len(self.dims) - 1], [ELEMENT_CODES.index(self.element)]]
        values += [[self.interleave], [min(self.swizzle, WIDEST)], [self.fill_nan]]
        values += [[max(self.swizzle - WIDEST, 0)]]
        data = bytearray(DESCRIPTOR_BYTES)
        for (offset, size, _, least), entries in zip(FIELDS.values(), values, strict=True):
            field = b"".join((entry - least).to_bytes(size, "little") for entry in entries)
            data[offset : offset + len(field)] = field
        return bytes(data)

    @classmethod
    def unpack(cls, data: bytes) -> Self | None:
        """None if the bytes cannot be a descriptor."""
        fields = [
            tuple(least + int.from_bytes(data[offset + size * n :][:size], "little") for n in range(count))
            for offset, size, count, least in FIELDS.values()
        ]
        _, dims, strides, box, steps, (outer,), (element,), (interleave,), (swizzle,), (fill,), atoms = fields
        swizzle += atoms[0] * (swizzle == WIDEST)
        if outer >= MAX_RANK or element >= len(ELEMENT_CODES):
            return None
        shape = dims[: outer + 1], strides[:outer], box[: outer + 1], steps[: outer + 1]
        return cls(ELEMENT_CODES[element], *shape, interleave, swizzle, fill)


class TensorMap:
    """A TMA descriptor, to pass where a kernel takes a `CUtensorMap` by value.

    Args:
        tensor: A CPU tensor or NumPy array of 1 to 5 dimensions, the last of them contiguous.
        box: The shape of one copy, in the tensor's own dimension order.
        swizzle: The span of the shared-memory swizzle, in bytes: 0, 32, 64 or 128.
        fill_nan: Whether elements outside the tensor read as NaN instead of zero.

    `TensorMap.encode_tiled` takes the driver's own arguments instead.
    """

    view: View
    tiling: Tiling

    def __init__(
        self, tensor: Any, box: Sequence[int], swizzle: int | None = 0, *, fill_nan: bool = False
    ) -> None:
        view = view_of(tensor, "a tensor map's tensor")
        element = _element(view.dtype)
        if (swizzle or 0) not in SWIZZLE_BYTES:
            raise LaunchError(f"a tensor map's swizzle is 0, 32, 64 or 128 bytes, not {swizzle!r}")
        if view.shape and view.shape[-1] > 1 and view.strides[-1] * 8 != ELEMENT_BITS[element]:
            raise LaunchError(
                "a tensor map's last dimension must be contiguous; map the transposed tensor instead"
            )
        # The stride of a dimension of length 1 is arbitrary, and never used.
        strides = tuple(
            stride * (length > 1) for length, stride in zip(view.shape, view.strides, strict=True)
        )
        shape = view.shape[::-1], strides[-2::-1], _integers("box", box)[::-1], (1,) * len(view.shape)
        self._set(view, Tiling(element, *shape, 0, SWIZZLE_BYTES.index(swizzle or 0), int(fill_nan)))

    @classmethod
    def encode_tiled(
        cls,
        memory: Any,
        dtype: int | str,
        dims: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
        element_strides: Sequence[int] | None = None,
        interleave: int = 0,
        swizzle: int = 0,
        l2_promotion: int = 0,
        oob_fill: int = 0,
    ) -> Self:
        """A map from the arguments of `cuTensorMapEncodeTiled`, with the innermost dimension first.

        `memory` is an array that starts at the global address and bounds every copy. `dtype` is a
        `CUtensorMapDataType` or a name such as "bfloat16". `strides` are in bytes and leave out
        dimension 0. The last four are the driver's enumerations: swizzle 3 is the 128-byte one.
        """
        modes = _integers("modes", (interleave, swizzle, oob_fill, l2_promotion))
        if modes[3] not in range(4):
            raise LaunchError(f"invalid tensor map: l2_promotion must be 0 to 3, not {l2_promotion}")
        sizes = _integers("dims", dims)
        steps = (
            (1,) * len(sizes) if element_strides is None else _integers("element_strides", element_strides)
        )
        tiling = Tiling(
            _element(dtype), sizes, _integers("strides", strides), _integers("box", box), steps, *modes[:3]
        )
        made = cls.__new__(cls)
        made._set(view_of(memory, "a tensor map's memory"), tiling)
        return made

    def _set(self, view: View, tiling: Tiling) -> None:
        if problem := tiling.objection(0 if view.is_allocation else view.address + view.origin):
            raise LaunchError(f"invalid tensor map (dimensions are listed innermost first): {problem}")
        self.view, self.tiling = view, tiling

    def __bytes__(self) -> bytes:
        """The descriptor, for a struct or a table. List the tensor in the launch's `reachable`."""
        return self.tiling.pack(self.view.address + self.view.origin)

    def __repr__(self) -> str:
        tiling = self.tiling
        shapes = f"shape={tiling.dims[::-1]}, box={tiling.box[::-1]}"
        return f"TensorMap({tiling.element}, {shapes}, swizzle={SWIZZLE_BYTES[min(tiling.swizzle, WIDEST)]})"


def _integers(what: str, values: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(operator.index(value) for value in values)
    except TypeError:
        raise LaunchError(f"a tensor map's {what} must be integers, not {values!r}") from None


def _element(dtype: int | str) -> str:
    name = dict(enumerate(_DRIVER_TYPES)).get(dtype) if not isinstance(dtype, str) else dtype.lower()
    name = "uint8" if name and name.startswith("float8") else _COPIED_AS.get(name or "", name)
    if name not in _DRIVER_TYPES:
        raise LaunchError(
            f"a tensor map cannot have dtype {dtype!r}; it takes {', '.join(_DRIVER_TYPES)} or fp8"
        )
    return _DRIVER_TYPES[name]
