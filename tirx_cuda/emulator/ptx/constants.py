"""What constants mean (PTX ISA 4.5)."""

import struct

from tirx_cuda.emulator.ptx.syntax import TYPE_BITS, Number


def number_bits(number: Number, type_: str) -> int | None:
    """The bit pattern of a constant as an operand of `type_`, or None if it cannot be one."""
    bits, value = TYPE_BITS[type_], number.value
    if type_ == "pred":
        return int(value != 0)
    if number.float_bits == bits:
        return int(value)
    if isinstance(value, int) and not number.float_bits:
        return value % (1 << bits) if type_ not in ("f32", "f64") else _float_bits(value, bits)
    if type_ not in ("f32", "f64", "b32", "b64"):
        return None
    if number.float_bits:
        layout = "<f" if number.float_bits == 32 else "<d"
        (value,) = struct.unpack(layout, int(value).to_bytes(number.float_bits // 8, "little"))
    return _float_bits(value, bits)


def _float_bits(value: float, bits: int) -> int:
    try:
        return int.from_bytes(struct.pack("<f" if bits == 32 else "<d", value), "little")
    except (OverflowError, struct.error):
        return 0xFF800000 if value < 0 else 0x7F800000
