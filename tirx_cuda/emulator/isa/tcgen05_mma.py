"""Matrix products into tensor memory (PTX ISA 9.7.16.10).

A block computes a row of D in each lane. Where it has fewer rows than lanes, either half of each quarter
of the lanes stays idle, or the rows repeat and each repeat takes its own part of the columns of B.
"""

from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np

from tirx_cuda.emulator.isa import transfers
from tirx_cuda.emulator.isa.descriptors import SharedMatrix
from tirx_cuda.emulator.isa.matrix import decode_elements
from tirx_cuda.emulator.isa.op import Op
from tirx_cuda.emulator.isa.table import form
from tirx_cuda.emulator.isa.tcgen05 import GROUPS, TARGETS, blocks_of, region_at, shift_down
from tirx_cuda.emulator.machine.batch import Batch, Run
from tirx_cuda.emulator.machine.kernel import Mask
from tirx_cuda.emulator.machine.tensor_memory import (
    ALL_LANES,
    LANES,
    QUARTER,
    Doubt,
    TensorMemory,
    lane_numbers,
)
from tirx_cuda.emulator.machine.tensor_races import Region, User
from tirx_cuda.emulator.numerics import tensor_core
from tirx_cuda.emulator.numerics.arrays import Array
from tirx_cuda.emulator.numerics.formats import F16, F32, FORMATS, SCALES
from tirx_cuda.emulator.ptx.syntax import Address, Group

_SMALL = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
_FLOATS = {0: "f16", 1: "f32"}
# For each kind: the codes of the types of A and B, those of D, and the bits that an element takes along K.
_KINDS: dict[str, tuple[dict[int, str], dict[int, str], int]] = {
    "kind::f16": ({0: "f16", 1: "bf16"}, _FLOATS, 16),
    "kind::tf32": ({2: "tf32"}, {1: "f32"}, 32),
    "kind::f8f6f4": (_SMALL, _FLOATS, 8),
    "kind::i8": ({0: "u8", 1: "s8"}, {2: "s32"}, 8),
    "kind::mxf8f6f4": (_SMALL, {}, 8),
    "kind::mxf4": ({1: "e2m1"}, {}, 4),
    "kind::mxf4nvf4": ({1: "e2m1"}, {}, 4),
}
_PADDED_BITS = {"e2m1": 4, "e2m3": 6, "e3m2": 6}
_HALF_OF_EACH_QUARTER = 0x0000FFFF_0000FFFF_0000FFFF_0000FFFF
_DEPTH = 32  # bytes of K


@dataclass(frozen=True)
class _Variant:
    """What the opcode says."""

    kind: str
    blocks: int
    stationary: bool  # .ws
    scales: int  # along K, for each row


@dataclass(frozen=True)
class _Factor:
    type: str
    bits: int
    transposed: bool
    first_scale: int  # a byte of each cell

    def shared(self, descriptor: int, extent: int) -> SharedMatrix:
        padded = _PADDED_BITS.get(self.type, 0) if self.bits == 8 else 0
        return SharedMatrix(descriptor, extent, _DEPTH, self.transposed * self.bits // 8, padded)

    def decode(self, octets: Array) -> Array:
        return decode_elements(octets, f"{self.type}x2" if self.bits == 4 else self.type)


@dataclass(frozen=True)
class _Product:
    """What the instruction descriptor says. `m` is one block's share."""

    m: int
    n: int
    a: _Factor
    b: _Factor
    d_type: str
    scale_type: str
    negates: bool
    saturates: bool
    lanes: int  # a bit mask
    parts: int  # into which the lanes divide N


@lru_cache(maxsize=256)
def _product(variant: _Variant, descriptor: int) -> _Product | str:
    """A string says why the descriptor is invalid."""

    def field(first: int, count: int = 1) -> int:
        return descriptor >> first & (1 << count) - 1

    (types, d_types, bits), scales, blocks = _KINDS[variant.kind], variant.scales, variant.blocks
    m, n = field(24, 5) * 16, field(17, 6) * 8
    a = _Factor(types.get(field(7, 3), ""), bits, bool(field(15)), field(29, 2))
    b = _Factor(types.get(field(10, 3), ""), bits, bool(field(16)), field(4, 2))
    d_type = "f32" if scales else d_types.get(field(4, 2), "")
    heights = (
        (32, 64, 128)
        if variant.stationary
        else (128, 256)
        if blocks == 2
        else (128,)
        if scales
        else (64, 128)
    )
    step = 8 * blocks * (2 if (bits == 8 and b.transposed) or (d_type == "s32" and n * blocks > 32) else 1)
    is_nvfp4 = variant.kind == "kind::mxf4nvf4" and scales == 4
    rules = [
        (a.type and b.type and d_type, f"a type of A, B or D is not one of .{variant.kind}"),
        (bits != 16 or a.type == b.type, "A and B must have the same type"),
        (d_type != "f16" or a.type != "bf16", "products of bf16 need a float32 accumulator"),
        (not field(2), "it is sparse, but the instruction is not"),
        (m in heights, f"M is {m}, but must be {' or '.join(map(str, heights))}"),
        (not variant.stationary or n in (64, 128, 256), f"N is {n}, but must be 64, 128 or 256"),
        (0 < n <= 256 and n % step == 0, f"N is {n}, but must be a multiple of {step} up to 256"),
        (bits != 4 or not field(15, 2), "packed 4-bit matrices cannot be transposed"),
        (d_type != "s32" or not field(13, 2), "integer matrices cannot be negated"),
        (not scales or field(23) or is_nvfp4, "only .kind::mxf4nvf4 with blocks of 16 takes ue4m3 scales"),
        (not scales or a.first_scale % scales == b.first_scale % scales == 0, "a scale's ID is misaligned"),
    ]
    if problem := next((problem for holds, problem in rules if not holds), ""):
        return problem
    is_half = m == 64 and not variant.stationary
    layout = (_HALF_OF_EACH_QUARTER, 1) if is_half else (ALL_LANES, LANES * blocks // m)
    scale_type = "ue8m0" if field(23) else "ue4m3"
    return _Product(m // blocks, n, a, b, d_type, scale_type, field(13) != field(14), bool(field(3)), *layout)


def _zeroed_columns(product: _Product, descriptor: int) -> Array:
    """Which columns of B a zero-column mask descriptor replaces with zeros (ISA 9.7.16.4.3)."""
    zeroed, used = (descriptor >> 40 & 255) + 1, (descriptor >> 48 & 255) + 1
    parts = []
    for part in range(product.parts):
        start = (descriptor >> 8 * part & 255) + used * (descriptor >> 32 + part & 1)
        parts.append((start + np.arange(product.n // product.parts)) % (used + zeroed) >= used)
    return np.asarray(np.concatenate(parts) & bool(descriptor >> 39 & 1))


class _Issue:
    """One thread's instruction. It gathers the doubts about what it reads, as (columns, lanes) of D."""

    def __init__(self, batch: Batch, user: User, variant: _Variant, product: _Product) -> None:
        self.batch, self.user, self.variant, self.product = batch, user, variant, product
        self.memory = batch.unit(TensorMemory)
        self.height, self.width = product.lanes.bit_count(), product.n // product.parts
        self.doubts: list[Doubt] = []

    def cells(self, region: Region) -> tuple[Array, Doubt | None]:
        self.memory.claim(self.batch, self.user, region, writes=False)
        return self.memory.read(self.batch, self.user, region)

    def b(self, descriptor: int, ranks: list[int], mask: int) -> Array:
        """As (rows, N, K). Each block of a pair holds half of it."""
        product, skipped = self.product, mask >> 56 & 63
        if skipped and product.b.transposed:
            raise self.batch.unsupported("a column shift of a transposed B is not modelled")
        matrix = product.b.shared(descriptor, product.n // len(ranks) + skipped)
        halves = [matrix.read(self.batch, self.user, rank) for rank in ranks]
        octets = np.concatenate([octets for octets, _ in halves], axis=1)[:, skipped:]
        used = ~_zeroed_columns(product, mask) if mask else np.ones(1, bool)
        if found := next((doubt for _, doubt in halves if doubt), None):
            flags = [(doubt or found).where.any(axis=1) & (doubt is not None) for _, doubt in halves]
            by_part = (np.concatenate(flags)[skipped:] & used).reshape(product.parts, -1).T
            self.doubts.append(Doubt(by_part.repeat(self.height // product.parts, axis=1), found.origin))
        return product.b.decode(octets * used[:, None] if mask else octets)

    def shared_a(self, descriptor: int, rank: int) -> Array:
        """As (rows, lanes, K)."""
        product = self.product
        octets, doubt = product.a.shared(descriptor, product.m).read(self.batch, self.user, rank)
        if doubt:
            self.doubts.append(Doubt(np.tile(doubt.where.any(axis=1), product.parts), doubt.origin))
        return np.tile(product.a.decode(octets), (1, product.parts, 1))

    def tensor_a(self, address: int, rank: int) -> Array:
        cells, doubt = self.cells(region_at(address, rank, _DEPTH // 4, self.product.lanes))
        if doubt:
            self.doubts.append(Doubt(doubt.where.max(axis=0), doubt.origin))
        octets = np.ascontiguousarray(cells.swapaxes(1, 2)).view(np.uint8)
        return self.product.a.decode(octets)

    def scaled(self, values: Array, address: int, rank: int, is_a: bool) -> Array:
        """`values` are (rows, quarters, n, K). Each quarter has a copy of the scales, 32 to a column."""
        product, count = self.product, self.variant.scales
        quarter, position = np.ogrid[:4, : values.shape[2]]
        row = (quarter * QUARTER + position) % product.m if is_a else position
        at = row // QUARTER, quarter * QUARTER + row % QUARTER
        cells, doubt = self.cells(region_at(address & 0xFFFF, rank, int(row.max()) // QUARTER + 1))
        if doubt:
            flags = doubt.where[at]
            self.doubts.append(
                Doubt(flags.ravel() if is_a else flags.T.repeat(QUARTER, axis=1), doubt.origin)
            )
        first = (product.a if is_a else product.b).first_scale
        codes = cells[:, at[0], at[1], None] >> 8 * np.arange(first, first + count) & 255
        blocks = values.reshape(*values.shape[:-1], count, -1) * SCALES[product.scale_type][codes][..., None]
        return np.asarray(blocks.reshape(*blocks.shape[:-2], -1))

    def accumulate(self, a: Array, b: Array, whole: Region, disabled: int, keep: float) -> None:
        """D = A * B + D * keep, except in `disabled` lanes. `a` and `b` are (rows, groups, n, K)."""
        batch, d_type = self.batch, self.product.d_type
        region = Region(whole.rank, whole.lanes & ~disabled, whole.column, whole.width)
        if not region.lanes:
            return
        self.memory.claim(batch, self.user, region, writes=True)
        enabled: Array | slice = slice(None)
        if disabled:
            enabled = np.isin(lane_numbers(whole.lanes), lane_numbers(region.lanes))
        zero = np.zeros((), np.int32)
        sums = tensor_core.integer(b, a, zero, False) if d_type == "s32" else b @ a.swapaxes(-1, -2)
        sums = sums.swapaxes(1, 2).reshape(len(sums), self.width, self.height)[..., enabled]
        shape = self.width, self.height
        doubts = [
            Doubt(np.broadcast_to(doubt.where, shape)[:, enabled], doubt.origin) for doubt in self.doubts
        ]
        if keep:
            cells, doubt = self.memory.read(batch, self.user, region)
            doubts += [doubt] if doubt else []
            if d_type == "s32":
                sums = sums + cells.view(np.int32).astype(np.int64)
            else:
                before = F16.decode(cells & 0xFFFF) if d_type == "f16" else F32.decode(cells)
                sums = sums + (before if keep == 1 else before * np.float32(keep))
        if d_type == "s32":
            bits = (np.clip(sums, -(2**31), 2**31 - 1) if self.product.saturates else sums).astype(np.uint32)
        else:
            bits = FORMATS[d_type].encode(sums)
        doubts = [doubt for doubt in doubts if doubt.where.any()]
        where = reduce(np.logical_or, (doubt.where for doubt in doubts), np.zeros((), bool))
        self.memory.write(region, bits, Doubt(where, doubts[0].origin) if doubts else None)


def _collectors(*buffers: str) -> str:
    uses = ("fill", "use", "lastuse", "discard")
    return f"[{'|'.join(f'collector::{buffer}::{use}' for buffer in buffers for use in uses)}]"


_MMA, _WS = f"tcgen05 mma {GROUPS}", "tcgen05 mma ws cta_group::1"
_A, _B = _collectors("a"), _collectors("b0", "b1", "b2", "b3")
_PLAIN = "kind::f16|kind::tf32|kind::f8f6f4"


@form(
    f"{_MMA} {_PLAIN} [ashift] {_A}",
    f"{_WS} {_PLAIN} {_B}",
    f"{_MMA} kind::mxf8f6f4 block_scale [scale_vec::1X|block32] {_A}",
    f"{_MMA} kind::mxf4 block_scale [scale_vec::2X|block32] {_A}",
    f"{_MMA} kind::mxf4nvf4 block_scale scale_vec::2X|scale_vec::4X|block16|block32 {_A}",
    since=TARGETS,
)
@form(f"{_MMA} kind::i8 [ashift] {_A}", f"{_WS} kind::i8 {_B}", since="sm_100a or sm_110a")
def _multiply(op: Op) -> Run:
    """A collector buffer is a cache that the hardware may or may not use, so it changes no result."""
    kind, stationary, paired, shifts = op.pick(_KINDS), op.has("ws"), op.has("cta_group::2"), op.has("ashift")
    scales = 4 if op.has("scale_vec::4X", "block16") else 8 // _KINDS[kind][2] * op.has("block_scale")
    variant = _Variant(kind, 1 + paired, stationary, scales)
    d, a, b, descriptor, *rest = op.take(7) if scales else op.take(5, 6) if stationary else op.take(5, 6, 7)
    in_tensor_memory = isinstance(a, Address)
    readers = [op.address(d, "tmem"), op.address(a, "tmem") if in_tensor_memory else op.source(a, "b64")]
    readers += [op.source(b, "b64"), op.source(descriptor, "b32")]
    # The scales' addresses, the words of the mask of disabled lanes, or the descriptor of zeroed columns.
    extras = [op.address(rest.pop(0), "tmem") for _ in range(2 if scales else 0)]
    if isinstance(rest[0], Group) and not (scales or stationary):
        extras = op.sources(rest.pop(0), "b32", 4 * variant.blocks)
    if not rest or len(rest) > 1 + (stationary or kind in ("kind::f16", "kind::tf32")):
        raise op.invalid(f"these are not the operands of {op.instruction.opcode}")
    readers.append(op.source(rest.pop(0), "pred"))
    readers += [op.source(rest.pop(), "b64")] if stationary and rest else extras
    d_scale = 0.5 ** op.immediate(rest[0], range(16)) if rest else 1.0
    if shifts and not in_tensor_memory:
        raise op.invalid(".ashift needs A in tensor memory")
    op.reads_async_proxy = True

    def issue(
        batch: Batch, thread: int, d: int, a: int, b: int, descriptor: int, keep: int, *more: int
    ) -> None:
        user = User("mma", thread)
        ranks, product = blocks_of(batch, user, paired), _product(variant, descriptor)
        if isinstance(product, str):
            problem = (
                f"{user.name(batch)} has the invalid instruction descriptor {descriptor:#010x}: {product}"
            )
            raise batch.fault("trap", problem)
        if product.a.bits == 4 and descriptor >> 31:
            raise batch.unsupported("a tcgen05.mma with K = 96 is not modelled")
        if batch.launch.settings.exact and product.d_type != "s32":
            raise batch.unsupported(
                f"exact mode has no recorded model of this on {op.arch}; pass exact=False"
            )
        if d >> 16 not in ((0,) if product.lanes == ALL_LANES else (0, 16)) or (
            in_tensor_memory and a >> 16 != d >> 16
        ):
            problem = (
                f"{user.name(batch)} needs its matrices to start at lane 0, or all at lane 16 if M is 64"
            )
            raise batch.fault("misaligned", problem)

        work = _Issue(batch, user, variant, product)
        b_parts = work.b(b, ranks, sum(more) if stationary else 0)
        b_parts = b_parts.reshape(len(b_parts), product.parts, work.width, -1)
        about_b = work.doubts
        for position, rank in enumerate(ranks):
            work.doubts = list(about_b)
            left = work.tensor_a(a, rank) if in_tensor_memory else work.shared_a(a, rank)
            left = left.reshape(len(left), 4 if scales else product.parts, -1, left.shape[-1])
            left, right = -left if product.negates else left, b_parts
            if scales:
                left = work.scaled(left, more[0], rank, is_a=True)
                right = work.scaled(b_parts.repeat(4 // product.parts, axis=1), more[1], rank, is_a=False)
            words = () if scales or stationary else more[4 * position :][:4]
            disabled = sum(word << 32 * place for place, word in enumerate(words))
            work.accumulate(
                left, right, region_at(d, rank, work.width, product.lanes), disabled, keep * d_scale
            )
            if shifts:
                shift_down(batch, user, a, rank)

    def run(batch: Batch, lanes: Mask) -> None:
        for values in transfers.per_thread(batch, lanes, readers):
            issue(batch, *values)

    return run
