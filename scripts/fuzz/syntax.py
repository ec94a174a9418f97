"""A kernel as a tree that can print itself, and the smaller trees near it."""

import dataclasses
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

THREADS, COLUMNS = 2, 32  # of each buffer; a thread touches only its own row


@dataclass(frozen=True)
class Node:
    """`template` is formatted with the parts' texts. An expression has a dtype, and a statement has none."""

    template: str
    parts: tuple["Node", ...] = ()
    dtype: str = ""
    bodies: tuple[tuple["Node", ...], ...] = ()  # a second one is the `else`

    def __str__(self) -> str:
        text = self.template.format(*self.parts)
        blocks = [textwrap.indent(block(body), "    ") for body in self.bodies]
        return "\n".join([text, "\nelse:\n".join(blocks)]) if blocks else text

    def smaller(self) -> Iterator["Node"]:
        if self.dtype and self.parts:
            yield from (part for part in self.parts if part.dtype == self.dtype)
            yield Node(f"T.{self.dtype}(1)", dtype=self.dtype)
        for i, body in enumerate(self.bodies):
            for other in smaller_blocks(body):
                yield dataclasses.replace(self, bodies=(*self.bodies[:i], other, *self.bodies[i + 1 :]))
        for i, part in enumerate(self.parts):
            for other in part.smaller():
                yield dataclasses.replace(self, parts=(*self.parts[:i], other, *self.parts[i + 1 :]))


def block(statements: tuple[Node, ...]) -> str:
    return "\n".join(map(str, statements)) or "T.evaluate(0)"


def smaller_blocks(statements: tuple[Node, ...]) -> Iterator[tuple[Node, ...]]:
    for i, statement in enumerate(statements):
        for instead in ((), *statement.bodies):
            yield (*statements[:i], *instead, *statements[i + 1 :])
    for i, statement in enumerate(statements):
        yield from ((*statements[:i], other, *statements[i + 1 :]) for other in statement.smaller())


@dataclass(frozen=True)
class Program:
    seed: int
    buffers: dict[str, str]  # their dtypes, by name
    body: tuple[Node, ...]
    is_scheduled: bool
    is_reparsed: bool  # whether it is printed and parsed again before it is built
    arch: str

    def __str__(self) -> str:
        parameters = [
            f'{name}: T.Buffer(({THREADS}, {COLUMNS}), "{dtype}")' for name, dtype in self.buffers.items()
        ]
        head = f"def kernel({', '.join(parameters)}, n: T.int32):"
        if self.is_scheduled:
            start = f'    for t in T.thread_binding({THREADS}, thread="threadIdx.x"):'
            return (
                f"@T.prim_func(s_tir=True)\n{head}\n{start}\n{textwrap.indent(block(self.body), ' ' * 8)}\n"
            )
        start = f"T.device_entry()\nT.cta_id([1])\nt = T.thread_id([{THREADS}])"
        return f"@T.prim_func\n{head}\n" + textwrap.indent(f"{start}\n{block(self.body)}\n", "    ")
