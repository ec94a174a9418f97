"""The external functions behind `printf` and `assert`."""

import re
import struct
from collections.abc import Callable, Sequence

import numpy as np

from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.machine import spaces
from tirx_cuda.emulator.machine.batch import Batch, Reader, Run
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.machine.races import Strength
from tirx_cuda.emulator.ptx.layout import align_up
from tirx_cuda.emulator.ptx.syntax import Address, Operand, Symbol

_MAX_STRING = 1 << 16
_MAX_MESSAGES = 1 << 16  # like the GPU's printf buffer, ours is finite
_MAX_WIDTH = 9999


def system_call(op: Op, name: str, results: Sequence[Operand], arguments: Sequence[Operand]) -> Run:
    if name not in _SYSTEM_CALLS:
        raise op.unsupported(
            f"{name} has no body here; the only external calls modelled are printf and assert"
        )
    types, perform = _SYSTEM_CALLS[name]
    if len(arguments) != len(types):
        raise op.invalid(f"{name} takes {len(types)} arguments")
    reads = [_argument(op, argument, type_) for argument, type_ in zip(arguments, types, strict=True)]
    places = [op.address(Address(result), "local") for result in results if isinstance(result, Symbol)]

    def run(batch: Batch, lanes: Mask) -> None:
        threads = spaces.threads_of(batch, lanes, batch.rows)
        columns = [spaces.flatten(batch, read(batch, lanes), threads, batch.rows).tolist() for read in reads]
        returned = np.zeros((batch.rows, batch.geometry.lanes), np.int32)
        for thread, *values in zip(threads.tolist(), *columns, strict=True):
            returned.flat[thread] = perform(batch, thread, *values)
        for place in places:
            spaces.store(batch, "local", place(batch), lanes, returned.view(np.uint32), Strength.PLAIN)

    return run


def _argument(op: Op, operand: Operand, type_: str) -> Callable[[Batch, Mask], np.ndarray]:
    if not isinstance(operand, Symbol):
        read: Reader = op.source(operand, type_)
        return lambda batch, lanes: read(batch)
    place, size = op.address(Address(operand), "local"), int(type_[1:]) // 8
    return lambda batch, lanes: spaces.load(batch, "local", place(batch), lanes, size, Strength.PLAIN)


def _string(batch: Batch, thread: int, address: int) -> str:
    if address == 0:
        return "(null)"
    text = bytearray()
    while (
        len(text) < _MAX_STRING
        and (byte := spaces.read_bytes(batch, address + len(text), thread, 1)) != b"\0"
    ):
        text += byte
    return text.decode(errors="replace")


_CONVERSION = re.compile(r"%([-+ #0]*)(\*|\d{0,4})(\.\d{0,4})?(hh|h|ll|l|z|j|t)?([diuoxXcpfFeEgGaAs%])")


def _printf(batch: Batch, thread: int, template: int, arguments: int) -> int:
    """Arguments are promoted as in C and packed at their natural alignment. Returns their number."""
    end = count = 0

    def take(code: str) -> int | float:
        nonlocal end, count
        size = struct.calcsize(code)
        start = align_up(end, size)
        end, count = start + size, count + 1
        value: int | float = struct.unpack(code, spaces.read_bytes(batch, arguments + start, thread, size))[0]
        return value

    def convert(match: re.Match[str]) -> str:
        flags, width, precision, length, kind = match.groups("")
        if kind == "%":
            return "%"
        if width == "*":
            width = str(max(-_MAX_WIDTH, min(int(take("<i")), _MAX_WIDTH)))
        flags += width + precision
        if kind in "sp":
            address = int(take("<Q"))
            return f"%{flags}s" % (_string(batch, thread, address) if kind == "s" else hex(address))
        if kind in "fFeEgGaA":
            return float(take("<d")).hex() if kind in "aA" else f"%{flags}{kind}" % take("<d")
        bits = 8 if kind == "c" else {"hh": 8, "h": 16, "": 32}.get(length, 64)
        value = int(take("<Q" if bits == 64 else "<I")) % (1 << bits)
        return f"%{flags}{kind}" % (value - (value >> bits - 1 << bits) if kind in "di" else value)

    if len(batch.launch.output) < _MAX_MESSAGES:
        key = ("printf template", template)
        text = batch.launch.cache.get(key) or _string(batch, thread, template)
        if spaces.is_global(template):
            batch.launch.cache[key] = text
        batch.launch.output.append(_CONVERSION.sub(convert, text))
    return count


def _assert_failed(
    batch: Batch, thread: int, message: int, file: int, line: int, function: int, _: int
) -> int:
    condition, place, inside = (_string(batch, thread, address) for address in (message, file, function))
    raise batch.fault(
        "trap", f"{batch.who(thread)} failed the assertion `{condition}` at {place}:{line} ({inside})"
    )


_SYSTEM_CALLS: dict[str, tuple[tuple[str, ...], Callable[..., int]]] = {
    "vprintf": (("b64", "b64"), _printf),
    "__assertfail": (("b64", "b64", "b32", "b64", "b64"), _assert_failed),
}
