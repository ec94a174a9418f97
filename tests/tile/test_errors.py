"""A wrong shape, layout, budget or order is an error at the user's line."""

import runpy
import textwrap

import pytest
import torch
from tvm.script import tirx as T

import tirx_cuda as tc
from tirx_cuda import tile

KERNEL = """
@T.prim_func
def kernel(A: T.Buffer((256, 256), "float16"), F: T.Buffer((256, 250), "float32"),
           V: T.Buffer((256,), "float32"), n: T.int32):
    a, b = tile.Boxes(A, (128, 64)), tile.Boxes(A, (64, 64))
{host}
    T.device_entry()
    T.cta_id([1])
    block = tile.Block(warps=8, producer=True)
    ring, single = tile.Pipeline(a, b, stages=2), tile.Pipeline(b, stages=1)
{setup}
    with block.producer():
        pass
{producer}
    with block.consumers():
        acc, x, y = tile.Accumulator((128, 64)), tile.copy(a[0, 0]), tile.copy(b[0, 0])
        halves = tile.zeros((128, 64), "float16")
{consumers}
"""
INDENTS = {"host": 4, "setup": 4, "producer": 8, "consumers": 8}

# The line that is to be blamed ends in `#`.
MISTAKES = [
    ("host", "tile.Boxes(A, (128, 48))  #", "multiple of 8 rows and of 64 columns"),
    ("host", "tile.Boxes(A, (512, 64))  #", "at most 256 rows"),
    ("host", "tile.Boxes(F, (64, 32))  #", "each row of F must .* multiple of 16 bytes"),
    ("host", "tile.staged(F)  #", "only halves"),
    ("host", "rows = 128 // 2\ntile.Boxes(A, (rows, 64))  #", "must be a constant.*T.meta_var"),
    ("host", "tile.zeros((128, 64))  #", "make a tile.Block first"),
    ("host", "tile.Block()  #", "after T.device_entry"),
    ("setup", "tile.Boxes(A, (64, 64))  #", "before T.device_entry"),
    ("setup", "tile.Pipeline(a, b, stages=8)  #", "shared memory to 254,976 bytes, but sm_90a has 232,448"),
    ("setup", "tile.zeros((128, 64))  #", "only consumers hold tiles"),
    ("setup", "tile.target('sm_80')  #", "put tile.target"),
    ("producer", "ring.load(b[0, 0], a[0, 0])  #", r"in order: float16\[128, 64\], float16\[64, 64\]"),
    ("producer", "ring.load(a[0], b[0, 0])  #", "a corner in A is 2 integers"),
    ("producer", "single.load(b[0, 4])  #", "multiple of 16 bytes"),
    ("consumers", "single.load(b[0, 0])  #", "only the producer loads"),
    ("consumers", "tile.Pipeline(a)  #", "before the block's roles"),
    ("consumers", "tile.Accumulator((96, 64))  #", "a multiple of 128 rows"),
    ("consumers", "tile.Accumulator((256, 256))  #", "256 registers of each thread, which has 232"),
    ("consumers", "acc.mma(y, x.T)  #", r"cannot add \[64, 64\] @ \[64, 128\]"),
    ("consumers", "acc.mma(acc, y)  #", "cannot multiply float32 by float16"),
    ("consumers", "acc.mma(x, halves)  #", "by a shared tile"),
    ("consumers", "z = acc + tile.zeros((128, 32))  #", "64 and 32 columns do not broadcast"),
    ("consumers", "z = acc + tile.zeros((256, 64)).sum(0) + tile.zeros((8, 64)).sum(0)  #", "like="),
    ("consumers", "z = x + acc  #", "not in registers"),
    ("consumers", "z = T.cuda.tc.warp_sum(acc)  #", "must be pure"),
    ("consumers", "z = acc.split(3)  #", "cannot be split by 3"),
    ("consumers", "z = bool(acc > 0)  #", "neither true nor false"),
    ("consumers", "z = not acc.to('int32')  #", "neither true nor false"),
    ("consumers", "z = (acc > 0) and (acc < 1)  #", "neither true nor false"),
    ("consumers", "z = n > 0 or acc > 0  #", "neither true nor false"),
    ("consumers", "z = 0 < acc < 1  #", "neither true nor false"),
    ("consumers", "tile.store(V, 0, acc)  #", "a row or a column"),
    ("consumers", "while (acc + 1).own[0, 0] > 0:  #\n    pass", "computed only once"),
    (
        "consumers",
        "for i in range(n):\n    acc = acc.sum()  #\nz = acc + 1",
        "cannot make it a tile of float32.128, 1",
    ),
    ("consumers", "if n > 0:\n    y = x  #\nz = y.T", "a loop or a branch cannot make it"),
    ("consumers", "acc.start_mma(x, y)\nz = acc * 2  #", "has a product in flight"),
    ("consumers", "acc.start_mma(halves, y)\nhalves = halves * 2  #", "a product in flight is reading"),
    ("consumers", "acc.start_mma(x, y)\ntile.copy(b[64, 0], y)  #", "a product in flight is reading"),
    ("consumers", "acc.start_mma(x, y)\nif n > 0:\n    acc.wait()  #", "might not be waited for"),
    (
        "consumers",
        "for i in range(n):  #\n    acc *= 2\n    acc.start_mma(x, y)\nacc.wait()",
        "the next trip",
    ),
    ("consumers", "for i in range(n):  #\n    acc.start_mma(halves * 2, y)\nacc.wait()", "the next trip"),
    (
        "consumers",
        "for i in range(n):  #\n    with single.next() as z:\n        acc.start_mma(x, z)\nacc.wait()",
        "too many stages",
    ),
    ("consumers", "acc.start_mma(x, y)", "nothing waits for the product"),
]


def parsed(folder, place, code):
    parts = dict.fromkeys(INDENTS, "") | {place: textwrap.indent(code, " " * INDENTS[place])}
    (path := folder / "kernel.py").write_text(text := KERNEL.format(**parts))
    lines = [number for number, line in enumerate(text.splitlines(), 1) if line.endswith("#")]
    return lambda: runpy.run_path(str(path), {"T": T, "tile": tile})["kernel"], lines


@pytest.mark.sampled(4)
@pytest.mark.skipif(torch.cuda.is_available(), reason="the messages are those for the default target")
@pytest.mark.parametrize(("place", "code", "message"), MISTAKES, ids=[code for _, code, _ in MISTAKES])
def test_a_mistake_is_named_at_its_line(tmp_path, place, code, message):
    parse, lines = parsed(tmp_path, place, code)
    with pytest.raises(tc.Error, match=message) as caught:
        parse()
    assert all(f"kernel.py:{line}:" in str(caught.value) for line in lines)


def test_the_kernel_without_a_mistake_builds_and_each_target_has_its_own_budget(tmp_path):
    kernel = parsed(tmp_path, "consumers", "more = [tile.Accumulator((128, 256)) for _ in range(2)]")[0]()
    tc.build(kernel, "sm_90a")
    with pytest.raises(tc.OperandError, match=r"(?s)tensor memory to 576 columns.*kernel.py:\d+"):
        tc.build(kernel, "sm_100a")
    with pytest.raises(tc.ArchError, match="a pipeline needs sm_80"):
        tc.build(kernel, "sm_75")


def test_a_fault_names_the_users_line():
    @T.prim_func
    def kernel(given: T.handle, column: T.int32):
        width = T.int32()
        A = T.match_buffer(given, (8, width), "float16")
        a = tile.Boxes(A, (8, 64))
        T.device_entry()
        T.cta_id([1])
        tile.Block(warps=1)
        tile.copy(a[0, column])

    built = tc.build(kernel, "sm_80")
    with pytest.raises(tc.LaunchError, match="each row of A must"):
        built(torch.zeros(8, 68).half(), 0)
    with pytest.raises(tc.emulator.KernelFault, match=r"(?s)misaligned.*tile.copy\(a\[0, column\]\)"):
        built(torch.zeros(8, 128).half(), 4)
