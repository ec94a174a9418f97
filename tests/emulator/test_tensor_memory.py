"""tcgen05 in hand-written PTX: layouts as CuTe's traits give them, and each sanitizer with a correct twin."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.harness import fault, module
from tirx_cuda import emulator

RANDOM = np.random.default_rng(0)
SHARED_BYTES = 32768
DECLARATIONS = f".shared .align 1024 .b8 s[{SHARED_BYTES}]; .shared .align 8 .b8 bars[32]; .shared .b32 base;"
ALIGNED = "sync.aligned"


def registers(count, first=20):
    return "{" + ", ".join(f"%r{first + i}" for i in range(count)) + "}"


def wait(bar=0):
    return f"{{ again: mbarrier.try_wait.parity.shared.b64 %p2, [bars + {8 * bar}], 0; @!%p2 bra again; }}"


def commit(guard="%p0", bar=0):
    return (
        f"@{guard} tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [bars + {8 * bar}];"
    )


def launch(body, shared=None, cells=None, columns=128, blocks=1, target="sm_100a", **options):
    """Runs `body` between filling the memories and reading tensor memory back, as (blocks, lanes, columns).

    `%r1` is the allocation, `%r2` the same at the warp's own lanes, `%rd4` shared memory for a descriptor,
    and `%rd2` the thread's 128 words of `out`. `%p0` holds in the first thread, and `%p1` in thread 32.
    """
    group = f"cta_group::{blocks}"
    image = np.zeros((blocks, SHARED_BYTES), "u1") if shared is None else shared
    memory = (
        np.zeros((blocks, 128, columns), "u4") if cells is None else cells.reshape(blocks, 128, -1).copy()
    )
    out = np.zeros((blocks, 128, 128), "u4")

    def each_column(statement):
        return f"""{{ mov.u32 %r6, 0; again: add.u32 %r7, %r2, %r6; mad.wide.u32 %rd7, %r6, 4, %rd1;
            {statement}
            add.u32 %r6, %r6, 4; setp.lt.u32 %p3, %r6, {columns}; @%p3 bra again; }}"""

    sync = "barrier.cluster.arrive; barrier.cluster.wait;"
    fill = (
        f"ld.global.v4.u32 {registers(4)}, [%rd7]; tcgen05.st.{ALIGNED}.32x32b.x4.b32 [%r7], {registers(4)};"
    )
    dump = (
        f"tcgen05.ld.{ALIGNED}.32x32b.x4.b32 {registers(4)}, [%r7]; st.global.v4.u32 [%rd7], {registers(4)};"
    )
    code = f"""
        mov.u32 %r3, %ctaid.x; mad.lo.u32 %r4, %r3, 128, %t;
        setp.eq.u32 %p0, %r4, 0; setp.eq.u32 %p1, %r4, 32; setp.eq.u32 %p4, %t, 0; setp.lt.u32 %p5, %t, 32;
        mad.wide.u32 %rd0, %r3, {SHARED_BYTES}, %rd0; mad.wide.u32 %rd1, %r4, {4 * columns}, %rd1;
        mad.wide.u32 %rd2, %r4, 512, %rd2;
        mov.u64 %rd4, s; and.b64 %rd4, %rd4, 0x3FFFF; shr.u64 %rd4, %rd4, 4;
        @%p5 tcgen05.alloc.{group}.{ALIGNED}.shared::cta.b32 [base], {columns};
        {" ".join(f"@%p4 mbarrier.init.shared.b64 [bars + {8 * bar}], 1;" for bar in range(4))}
        @%p4 mbarrier.arrive.expect_tx.shared.b64 _, [bars + 24], {image.shape[1]};
        @%p4 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
            [s], [%rd0], {image.shape[1]}, [bars + 24];
        bar.sync 0; {wait(3)}
        ld.shared.u32 %r1, [base]; and.b32 %r2, %t, 96; mad.lo.u32 %r2, %r2, 65536, %r1;
        {"" if cells is None else each_column(fill)} tcgen05.wait::st.{ALIGNED}; {sync}
        {body}
        {sync} {"" if cells is None else each_column(dump)} tcgen05.wait::ld.{ALIGNED}; {sync}
        @%p5 tcgen05.dealloc.{group}.{ALIGNED}.b32 %r1, {columns};"""
    ptx = module(code, 3, target, DECLARATIONS)
    emulator.launch(ptx, "k", blocks, 128, [image, memory, out], cluster=blocks, **options)
    return memory, out


def words(*shape):
    return RANDOM.integers(2**32, size=shape, dtype="u4")


def strided(shape, stride):
    """A CuTe layout, as the list of its values. The first mode runs fastest."""
    return np.array([np.dot(at[::-1], stride) for at in itertools.product(*map(range, shape[::-1]))])


# CuTe's DstLayout for two repeats, in cells of a row-major tile: its width, then threads and then values.
FRAGMENTS = {
    "32x32b": (2, ((32,), (2,)), ((2,), (1,))),
    "16x64b": (4, ((2, 2, 8), (32, 1, 4)), ((2,), (2,))),
    "16x128b": (8, ((4, 8), (1, 8)), ((2, 2), (64, 4))),
    "16x256b": (16, ((4, 8), (2, 16)), ((2, 2, 2), (1, 128, 8))),
    "16x32bx2": (4, ((16, 2), (4, 2)), ((2,), (1,))),
}


@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize("shape", FRAGMENTS)
def test_loads_and_stores_of_every_shape(shape, halves):
    width, threads, values = FRAGMENTS[shape]
    lane, column = np.divmod(strided(*threads)[:, None] + strided(*values), width)
    first, count = 0 if shape == "32x32b" else 16, lane.shape[1]
    lane = (np.arange(4)[:, None, None] * 32 + first + lane).reshape(128, -1)
    column = np.tile(column, (4, 1)) << halves
    split, cells = f"{2 << halves}, " * (shape == "16x32bx2"), words(128, 128)
    body = f"""
        tcgen05.ld.{ALIGNED}.{shape}.x2{".pack::16b" * halves}.b32
            {registers(count)}, [%r2 + {first << 16 | 3}] {", " + split[:-2] if split else ""};
        {" ".join(f"st.global.u32 [%rd2 + {4 * i}], %r{20 + i};" for i in range(count))}
        tcgen05.st.{ALIGNED}.{shape}.x2{".unpack::16b" * halves}.b32
            [%r2 + {first << 16 | 64}], {split} {registers(count)};
        tcgen05.wait::st.{ALIGNED};"""
    (after,), (out,) = launch(body, cells=cells)
    loaded, stored = cells[lane, 3 + column], cells.copy()
    stored[lane, 64 + column] = loaded & 0xFFFF if halves else loaded
    if halves:
        stored[lane, 65 + column] = cells[lane, 4 + column] & 0xFFFF
        loaded = loaded & 0xFFFF | cells[lane, 4 + column] << 16
    assert (out[:, :count] == loaded).all()
    assert (after == stored).all()


def test_a_load_that_also_reduces():
    cells = RANDOM.standard_normal((128, 128), "f4")
    body = f"""tcgen05.ld.red.{ALIGNED}.32x32b.x8.max.abs.f32 {registers(8)}, %r10, [%r2];
        st.global.u32 [%rd2], %r10;"""
    _, (out,) = launch(body, cells=cells.view("u4"), target="sm_103a")
    assert (out[:, 0].view("f4") == np.abs(cells[:, :8]).max(axis=1)).all()


def core_matrices(rows):
    """K-major with no swizzle: 8 rows of 16 bytes, then the next 16 bytes of K, then the next 8 rows."""
    padded = np.zeros((-(-len(rows) // 8) * 8, 32), "u1")
    padded[: len(rows), : rows.shape[1]] = rows
    return padded.reshape(-1, 8, 2, 16).swapaxes(1, 2).ravel()


def descriptor(register, offset):
    return f"add.u64 {register}, %rd4, {offset // 16 | 8 << 16 | 16 << 32 | 1 << 46};"


def shared_image(*blocks):
    """Each block's matrices, 8 KiB apart."""
    image = np.zeros((len(blocks), SHARED_BYTES), "u1")
    for memory, matrices in zip(image, blocks, strict=True):
        for position, rows in enumerate(matrices):
            memory[8192 * position :][: -(-len(rows) // 8) * 256] = core_matrices(rows)
    return image


def packed(codes, bits):
    """Each 16 codes, least significant bit first, at the start of 16 bytes."""
    flags = np.unpackbits(codes[..., None], axis=-1, count=bits, bitorder="little").reshape(-1, 16 * bits)
    octets = np.packbits(flags, axis=1, bitorder="little")
    return np.pad(octets, ((0, 0), (0, 16 - 2 * bits)), constant_values=0xA5).reshape(codes.shape)


@pytest.mark.parametrize(
    ("form", "quarters", "bits"),
    [
        ("128x256b", (0, 1, 2, 3), 8),
        ("128x128b.b8x16.b6x16_p32", (0, 1, 2, 3), 6),
        ("128x256b.b8x16.b4x16_p64", (0, 1, 2, 3), 4),
        ("64x128b.warpx2::02_13", (0, 1, 0, 1), 8),
        ("64x128b.warpx2::01_23", (0, 0, 1, 1), 8),
        ("32x128b.warpx4", (0, 0, 0, 0), 8),
    ],
)
def test_copies_from_shared_memory(form, quarters, bits):
    codes, cells = (
        RANDOM.integers(1 << bits, size=(128, 32 if "256b" in form else 16), dtype="u1"),
        words(128, 128),
    )
    body = f"{descriptor('%rd5', 0)} @%p0 tcgen05.cp.cta_group::1.{form} [%r1 + 8], %rd5; {commit()} {wait()}"
    (after,), _ = launch(body, shared_image([packed(codes, bits)]), cells)
    expected = codes.reshape(4, 32, -1)[list(quarters)].reshape(128, -1) << 2 * (bits == 4)
    cells[:, 8 : 8 + codes.shape[1] // 4] = expected.view("u4")
    assert (after == cells).all()


def test_a_shift_and_a_copy_slide_a_window_over_rows():
    fresh, cells = words(4, 8), words(128, 128)
    body = f"""{descriptor("%rd5", 0)} @%p0 tcgen05.shift.cta_group::1.down [%r1];
        @%p0 tcgen05.cp.cta_group::1.4x256b [%r1 + {31 << 16}], %rd5; {commit()} {wait()}"""
    (after,), _ = launch(body, shared_image([fresh.view("u1")]), cells)
    windows = cells.reshape(4, 32, 128)[..., :8]
    windows[:] = np.concatenate([windows[:, 1:], fresh[:, None]], axis=1)
    assert (after == cells).all()


TYPES = {  # the dtype, the descriptor's code, and the bits of a code
    "f16": (np.float16, 0, 16),
    "bf16": (ml_dtypes.bfloat16, 1, 16),
    "tf32": (np.float32, 2, 32),
    "e4m3": (ml_dtypes.float8_e4m3fn, 0, 8),
    "e5m2": (ml_dtypes.float8_e5m2, 1, 8),
    "e2m3": (ml_dtypes.float6_e2m3fn, 3, 6),
    "e3m2": (ml_dtypes.float6_e3m2fn, 4, 6),
    "e2m1": (ml_dtypes.float4_e2m1fn, 5, 4),
    "s8": (np.int8, 1, 8),
    "u8": (np.uint8, 0, 8),
}


def factor(rows, type_):
    """Small integers, and their bytes in shared memory."""
    dtype, _, bits = TYPES[type_]
    values = RANDOM.integers(0 if type_ == "u8" else -3, 4, (rows, 256 // max(bits, 8)))
    octets = values.astype("f4").astype(dtype).view("u1")
    return values, octets if bits >= 8 else packed(octets, bits)


def instruction(m, n, a="f16", b="f16", d=1):
    return d << 4 | TYPES[a][1] << 7 | TYPES[b][1] << 10 | n >> 3 << 17 | m >> 4 << 24


def mma(idesc, form="cta_group::1.kind::f16", d="%r1", a="%rd5", tail="1", guard="%p0"):
    operands = f"[{d}], {a}, %rd6, {idesc}, {tail}"
    return f"{descriptor('%rd5', 0)} {descriptor('%rd6', 8192)} @{guard} tcgen05.mma.{form} {operands};"


@pytest.mark.parametrize("in_tensor_memory", [False, True])
@pytest.mark.parametrize(
    ("kind", "a_type", "b_type", "d_type"),
    [
        ("f16", "f16", "f16", "f2"),
        ("f16", "bf16", "bf16", "f4"),
        ("tf32", "tf32", "tf32", "f4"),
        ("f8f6f4", "e2m1", "e4m3", "f4"),
        ("f8f6f4", "e3m2", "e2m3", "f2"),
        ("f8f6f4", "e5m2", "e2m1", "f4"),
        ("i8", "s8", "u8", "i4"),
    ],
)
def test_products_of_every_kind(kind, a_type, b_type, d_type, in_tensor_memory):
    (a, a_bytes), (b, b_bytes), c = factor(128, a_type), factor(48, b_type), RANDOM.integers(-9, 9, (128, 48))
    cells = np.zeros((128, 128), "u4")
    cells[:, :48] = c.astype(d_type).view(f"u{d_type[1]}")
    cells[:, 64:72] = (a.astype("f4").astype(TYPES[a_type][0]).view("u1") << 2 * (a_type == "e2m1")).view(
        "u4"
    )
    idesc = instruction(128, 48, a_type, b_type, ["f2", "f4", "i4"].index(d_type))
    body = mma(idesc, f"cta_group::1.kind::{kind}", a="[%r1 + 64]" if in_tensor_memory else "%rd5")
    (after,), _ = launch(
        body + commit() + wait(), shared_image([a_bytes * (not in_tensor_memory), b_bytes]), cells
    )
    assert (after[:, :48].astype(f"u{d_type[1]}").view(d_type) == a @ b.T + c).all()


def test_negation_a_scaled_accumulator_and_disabled_lanes():
    (a, a_bytes), (b, b_bytes), c = factor(128, "f16"), factor(16, "f16"), RANDOM.integers(-9, 9, (128, 128))
    body = mma(instruction(128, 16) | 1 << 14, tail="{1, 0, 0xFFFF0000, 0}, 1, 2") + commit() + wait()
    (after,), _ = launch(body, shared_image([a_bytes, b_bytes]), c.astype("f4").view("u4"))
    expected, disabled = c[:, :16] / 4 - a @ b.T, [0, *range(80, 96)]
    expected[disabled] = c[disabled, :16]
    assert (after[:, :16].view("f4") == expected).all()


PAIRED_COMMIT = (
    "@%p0 tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [bars], 3;"
)


@pytest.mark.parametrize(
    ("form", "m", "first", "layout"),
    [  # CuTe's tmem_frg and tmem_frg_ws: from (row, column) to lane + 128 * column
        ("cta_group::1", 64, 0, ((16, 4, 64), (1, 32, 128))),
        ("cta_group::1", 64, 16, ((16, 4, 64), (1, 32, 128))),
        ("ws.cta_group::1", 32, 0, ((32, 16, 4), (1, 128, 32))),
        ("ws.cta_group::1", 64, 0, ((64, 32, 2), (1, 128, 64))),
        ("cta_group::2", 128, 0, ((64, 32, 2), (1, 128, 64))),
        ("cta_group::2", 256, 0, ((128, 64), (1, 128))),
    ],
)
def test_where_the_accumulator_lies(form, m, first, layout):
    blocks = int(form[-1])
    (a, a_bytes), (b, b_bytes) = factor(m, "f16"), factor(64, "f16")
    image = shared_image(*zip(np.split(a_bytes, blocks), np.split(b_bytes, blocks), strict=True))
    body = mma(instruction(m, 64), f"{form}.kind::f16", f"%r1 + {first << 16}", tail="0")
    body += (commit() if blocks == 1 else PAIRED_COMMIT) + wait()
    after, _ = launch(body, image, np.zeros((blocks, 128, 128), "u4"), blocks=blocks)
    expected = np.zeros((blocks, 128 * 128), "f4")
    expected[:, strided(*layout) + first] = (
        (a @ b.T).reshape(blocks, -1, 64).swapaxes(1, 2).reshape(blocks, -1)
    )
    assert (after.view("f4") == expected.reshape(blocks, 128, 128).swapaxes(1, 2)).all()


def test_the_isa_s_example_of_zeroed_and_shifted_columns():
    (a, a_bytes), (b, b_bytes) = factor(32, "f16"), factor(66, "f16")
    mask = 0x01020100 | 0b0011 << 32 | 1 << 39 | 2 << 40 | 3 << 48 | 2 << 56
    body = mma(instruction(32, 64), "ws.cta_group::1.kind::f16", tail=f"0, {mask}") + commit() + wait()
    (after,), _ = launch(body, shared_image([a_bytes, b_bytes]), np.zeros((128, 128), "u4"))
    for part, bits in enumerate(["00001110000111", "0000111000011", "111000011100", "1110000111000"]):
        used = np.array([bit == "0" for bit in bits[::-1]])
        expected = a @ b[2 + 16 * part :][: len(used)].T * used
        assert (after[32 * part :][:32, : len(used)].view("f4") == expected).all()


@pytest.mark.parametrize(
    ("form", "count", "first", "scale_type"),
    [
        ("mxf8f6f4.block_scale", 1, 3, ml_dtypes.float8_e8m0fnu),
        ("mxf4.block_scale", 2, 2, ml_dtypes.float8_e8m0fnu),
        ("mxf4nvf4.block_scale.block16", 4, 0, ml_dtypes.float8_e4m3fn),
    ],
)
def test_block_scales(form, count, first, scale_type):
    cells, factors, matrices = np.zeros((128, 128), "u4"), [], []
    for rows, column in ((128, 96), (64, 112)):
        values = RANDOM.integers(-3, 4, (rows, 32 if count == 1 else 64))
        codes = values.astype("f4").astype(ml_dtypes.float4_e2m1fn).view("u1")
        matrices.append(packed(codes, 4) if count == 1 else codes[:, ::2] | codes[:, 1::2] << 4)
        scales = 2.0 ** RANDOM.integers(-2, 3, (rows, 4))
        by_column = scales.astype(scale_type).view("u4").reshape(-1, 32).T
        cells[:, column : column + rows // 32] = np.tile(by_column, (4, 1))
        factors.append(values * scales[:, first : first + count].repeat(values.shape[1] // count, axis=1))
    code = 5 if count == 1 else 1
    idesc = first << 4 | code << 7 | code << 10 | 8 << 17 | (count < 4) << 23 | 1 << 27 | first << 29
    body = mma(idesc, f"cta_group::1.kind::{form}", tail="[%r1 + 96], [%r1 + 112], 0") + commit() + wait()
    (after,), _ = launch(body, shared_image(matrices), cells)
    assert (after[:, :64].view("f4") == factors[0] @ factors[1].T).all()


IDESC = instruction(128, 16)
MMA, ADD = mma(IDESC, tail="0"), mma(IDESC)
LD, ST = f"tcgen05.ld.{ALIGNED}.32x32b.x1.b32 %r9, [%r2];", f"tcgen05.st.{ALIGNED}.32x32b.x1.b32 [%r2], %t;"
WAIT_LD, WAIT_ST = f"tcgen05.wait::ld.{ALIGNED};", f"tcgen05.wait::st.{ALIGNED};"
BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
USE, BAR, DONE = "st.global.u32 [%rd2], %r9;", "bar.sync 0;", commit() + wait()
SECOND = mma(IDESC, guard="%p1") + commit("%p1") + wait()
OVERWRITE = "@%p1 st.shared.u32 [s], 7;"

# Each body is correct, and has the fault without the part in angle brackets.
MUTANTS = [
    ("race", "wait on its mbarrier", f"{MMA} {commit()} <{wait()}> {LD} {USE} {wait()}"),
    (
        "race",
        "wait on its mbarrier",
        f"{MMA} {commit()} {wait()} {MMA} <{commit(bar=1)} {wait(1)}> {LD} {USE}",
    ),
    ("race", "frees", f"{MMA} <{DONE}>"),
    ("race", "No tcgen05.wait::st", f"{ST} <{WAIT_ST}> {LD} {USE} {WAIT_ST}"),
    ("race", "No tcgen05.wait::st", f"{ST} <{WAIT_ST}> {BEFORE} {BAR} {AFTER} {MMA} {DONE}"),
    ("race", "No barrier", f"{ST} {WAIT_ST} <{BAR}> {MMA} {DONE}"),
    ("race", "No tcgen05.wait::ld", f"{ST} {WAIT_ST} {LD} <{WAIT_LD}> {BAR} {MMA} {DONE} {USE}"),
    (
        "race",
        "No tcgen05.wait::ld",
        f"{ST} {WAIT_ST} {LD} add.u32 %r9, %r9, 1; <{USE}> {BAR} {MMA} {DONE} {USE}",
    ),
    ("race", "fence::before_thread_sync", f"{MMA} <{BEFORE}> {BAR} {AFTER} {SECOND}"),
    ("race", "fence::after_thread_sync", f"{MMA} {BEFORE} {BAR} <{AFTER}> {SECOND}"),
    ("race", "fence::after_thread_sync", f"{MMA} {BEFORE} <{BAR}> {AFTER} {SECOND}"),
    ("race", "writes offset 0 of shared s", f"{MMA} {commit()} {BAR} <{wait()}> {OVERWRITE} {wait()}"),
    ("race", "fence.proxy.async", f"{OVERWRITE} <fence.proxy.async;> {BAR} {MMA} {DONE}"),
    ("uninitialized", "lane 0 and column 0 of tensor memory", f"<{ST} {WAIT_ST}> {LD} {USE}"),
    ("uninitialized", "tcgen05.mma", f"<{MMA}> {ADD} {DONE} {LD} {USE}"),
]


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize(("kind", "words", "body"), MUTANTS, ids=range(len(MUTANTS)))
def test_a_missing_step_is_reported(kind, words, body, seed):
    launch(body.replace("<", "").replace(">", ""), seed=seed)
    assert words in fault(kind, launch, body[: body.index("<")] + body[body.index(">") + 1 :], seed=seed)


def test_unwritten_rows_of_a_spoil_only_their_own_lanes():
    """B is filled, but only the first 32 rows of this A."""
    body = f"""{descriptor("%rd7", 16384 - 1024)} {mma(IDESC, a="%rd7", tail="0")} {DONE} {LD} {WAIT_LD}"""
    launch(f"{body} @%p5 {USE}", np.zeros((1, 16384), "u1"))
    assert "shared s" in fault("uninitialized", launch, body + USE, np.zeros((1, 16384), "u1"))


ALLOCATE = f"@%p5 tcgen05.alloc.cta_group::1.{ALIGNED}.shared::cta.b32 [s], "


@pytest.mark.parametrize(
    ("kind", "words", "body"),
    [
        ("out-of-bounds", "has allocated 128 columns", mma(IDESC, d="%r1 + 120")),
        ("out-of-bounds", "can reach only lanes 0-31", LD.replace("%r2", f"%r2 + {32 << 16}")),
        (
            "out-of-bounds",
            "has allocated none",
            f"@%p5 tcgen05.dealloc.cta_group::1.{ALIGNED}.b32 %r1, 128; {BAR} {ST}",
        ),
        ("divergent-sync", "different operands", f"add.u32 %r2, %r2, %t; {LD}"),
        ("divergent-sync", "tcgen05.ld", f"@%p0 {LD}"),
        ("misaligned", "lane 0", mma(IDESC, d=f"%r1 + {16 << 16}")),
        ("trap", "M is 96", mma(instruction(96, 16))),
        ("trap", "not one of .kind::f16", mma(instruction(128, 16, "tf32"))),
        ("trap", "bits 46-48", mma(IDESC, a="%rd4")),
        ("trap", "power of two", f"{ALLOCATE} 96;"),
        ("trap", "largest allocation first", f"{ALLOCATE} 256;"),
        ("trap", "given up", f"tcgen05.relinquish_alloc_permit.cta_group::1.{ALIGNED}; {ALLOCATE} 32;"),
        ("trap", "32 columns of tensor memory still allocated", f"{ALLOCATE} 32;"),
        ("deadlock", "tcgen05.alloc", f"{ALLOCATE} 128; bar.warp.sync -1;" * 4),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_misuse_is_reported(kind, words, body):
    assert words in fault(kind, launch, body)


@pytest.mark.parametrize(
    ("body", "words", "options"),
    [
        (mma(IDESC, "sp.cta_group::1.kind::f16"), "tcgen05.mma.sp", {}),
        (MMA, "exact mode", {"exact": True}),
        (
            mma(1 << 31 | 0x8840480, "cta_group::1.kind::mxf4.block_scale", tail="[%r1], [%r1], 0"),
            "K = 96",
            {},
        ),
    ],
    ids=["sparse", "exact", "K = 96"],
)
def test_what_is_not_modelled_is_refused_by_name(body, words, options):
    with pytest.raises(emulator.Unsupported, match=words):
        launch(body, **options)
