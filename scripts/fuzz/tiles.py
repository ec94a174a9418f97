"""Seeded kernels that assign tiles in loops and branches. Their text also runs as Python, on arrays."""

import random
import runpy
import tempfile
import textwrap
import types

import numpy as np
from tvm.script import tirx as T

import tirx_cuda as tc

SHAPE = (128, 16)
NAMES = ("x", "y", "z", "acc")
ARCHS = ("sm_80", "sm_90a", "sm_100a")

_KERNEL = """
@T.prim_func
def kernel(A: T.Buffer((3, 128, 16), "int32"), B: T.Buffer((6, 128, 16), "int32"), n: T.int32):
    T.device_entry()
    T.cta_id([1])
    block = tile.Block(warps=4, producer=True)
    with block.producer():
        pass
    with block.consumers():
        x, y, z = [tile.load(A, (i, 0, 0), (128, 16)) for i in range(3)]
        acc = tile.Accumulator((128, 16), "int32")
        pair = [x, y + 1]
{body}
        store_all(B, x, y, z, acc, *pair)
"""


class Value(np.ndarray):
    """`x += y` makes a new one, as for a number."""

    def __iadd__(self, other):
        return self + other

    def __imul__(self, other):
        return self * other

    def __ixor__(self, other):
        return self ^ other

    def sum(self, axis):
        return np.add.reduce(self, axis, np.int32, keepdims=True)

    def max(self, axis):
        return np.maximum.reduce(self, axis, keepdims=True)


def _store_all(buffer, *tiles) -> None:
    for number, each in enumerate(tiles):
        tc.tile.store(buffer, (number, 0, 0), each)


def body_of(seed: int) -> str:
    draw = random.Random(seed)

    def place() -> str:
        return draw.choice([*NAMES, *NAMES, "pair[0]", "pair[1]"])

    def expression(scalars: list[str], depth: int = 2) -> str:
        if not depth or draw.random() < 0.25:
            return place()
        a, b, scalar = expression(scalars, depth - 1), expression(scalars, depth - 1), draw.choice(scalars)
        reduced = f"({b}).{draw.choice(['sum', 'max'])}({draw.randrange(2)})"
        return draw.choice([
            f"({a} + {b})", f"({a} * {scalar})", f"({scalar} - {a})", f"({a} ^ {reduced})", f"(-{a})",
            f"tile.where({a} > {b}, {place()}, {scalar})", f"tile.where({scalar} < {a}, {b}, 1)",
            f"tile.maximum({a}, {b})", f"T.min({a}, {scalar})",
        ])  # fmt: skip

    def statement(scalars: list[str], depth: int) -> str:
        kind, (a, b) = draw.randrange(8 if depth else 5), draw.sample([*NAMES, "pair[1]"], 2)
        if kind < 5:
            kept = f"kept{draw.randrange(10**6)}"
            return [
                f"{a} = {expression(scalars)}",
                f"{a} {draw.choice('+*^')}= {expression(scalars, 1)}",
                f"{a}, {b} = {b}, {draw.choice([a, expression(scalars, 1)])}",
                f"{a} = {b} = {expression(scalars, 1)}",
                f"{kept} = {a}\n{a} = {expression(scalars, 1)}\n{b} = {b} + {kept}",
            ][kind]
        if kind == 5:
            return f"for i{depth} in range(n):\n{block([*scalars, f'i{depth}'], depth - 1)}"
        first = f"if {draw.choice(scalars[1:])} % 2 == {draw.randrange(2)}:\n{block(scalars, depth - 1)}"
        return first + f"\nelse:\n{block(scalars, depth - 1)}" * (kind == 7)

    def block(scalars: list[str], depth: int) -> str:
        return textwrap.indent(
            "\n".join(statement(scalars, depth) for _ in range(draw.randint(1, 2 + depth))), "    "
        )

    return textwrap.dedent(block(["3", "n"], 2))


def verdict(seed: int) -> str | None:
    """None if the kernel agrees with Python."""
    body, n = body_of(seed), 2 + seed % 2
    inputs = np.random.default_rng(seed).integers(-99, 99, (3, *SHAPE), np.int32)
    x, y, z = inputs.view(Value)
    names = {"x": x, "y": y, "z": z, "acc": 0 * x, "pair": [x, y + 1], "n": n}
    names["tile"] = types.SimpleNamespace(
        where=lambda *a: np.where(*a).astype(np.int32).view(Value), maximum=np.maximum
    )
    exec(body, names | {"T": types.SimpleNamespace(min=np.minimum)}, names)
    expected = np.stack([*(names[name] for name in NAMES), *names["pair"]])

    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        file.write(_KERNEL.format(body=textwrap.indent(body, " " * 8)))
        file.flush()
        kernel = runpy.run_path(file.name, {"T": T, "tile": tc.tile, "store_all": _store_all})["kernel"]
        tc.build(kernel, ARCHS[seed % len(ARCHS)])(inputs, found := np.zeros_like(expected), n)
    wrong = [
        name
        for name, a, b in zip((*NAMES, "pair[0]", "pair[1]"), found, expected, strict=True)
        if (a != b).any()
    ]
    return f"wrong result in {', '.join(wrong)}:\n{body}" if wrong else None
