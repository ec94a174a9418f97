"""From a work item to its loop: each value is asked for at an element's number, which views change."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tirx_cuda.graph import build
from tirx_cuda.graph.elements import FLOATS, NARROW, computed_in
from tirx_cuda.graph.graph import reachable
from tirx_cuda.graph.layout import Layout
from tirx_cuda.graph.node import Node
from tirx_cuda.graph.ops import OPS, is_aligned, stored_part
from tirx_cuda.graph.rewrites import HELD_ROW
from tirx_cuda.graph.sizes import divides, is_symbolic, unguarded
from tirx_cuda.plan.describe import Task
from tirx_cuda.plan.index import Index, located, total
from tirx_cuda.plan.loop import COLUMN, OF_A_SCORE, ROW, Access, Buffer, Loop, Step, Store, steps_in
from tirx_cuda.plan.operands import array_length, reorders

Guard = int | None  # a step that is false where an element does not exist

# TVM would fold `x != x` and `x - x`, whatever x is. It does not see through a copy.
_NOT_REFLEXIVE = ("eq", "ne", "le", "sub", "div")
LARGE = 2**31 - 2**20  # leaves room for a tile past the end


class Flag(NamedTuple):
    """An int32 that a `check` sets if it fails."""

    check: Node


Parameter = Node | Flag


@dataclass(frozen=True)
class Call:
    """A loop, and what to run it on."""

    loop: Loop
    buffers: list[Parameter]
    scalars: list[Node]
    integers: list[int]  # the parameters, the rows and the width


def lower(task: Task, buffers: Sequence[Node] = (), scalars: Sequence[Node] = ()) -> Call:
    """Those of its buffers and scalars that are given come first, in that order."""
    lowering = _Lowering(task)
    lowering.buffers |= {node: number for number, node in enumerate(buffers)}
    lowering.scalars |= {node: number for number, node in enumerate(scalars)}
    return lowering.call()


def lower_scores(task: Task, shape: Sequence[int] = (), arguments: Sequence[Node] = ()) -> Call:
    """What becomes of one of attention's scores, which is `accum`. Buffer 0 stands for the result.

    shape: of all scores, if the task starts from their product. Its axes are `OF_A_SCORE`.
    arguments: otherwise, the scalars that stand for a score and for those.
    """
    lowering, (result,) = _Lowering(task), task.writes
    axes = zip(OF_A_SCORE, shape, Layout.dense(tuple(shape)).strides, strict=False)
    element = total(Index.variable(name, size) * stride for name, size, stride in axes)
    for node, name in zip(arguments, ("", *OF_A_SCORE), strict=False):
        step = (
            lowering.step("index", "int64", attr=Index.variable(name))
            if name
            else lowering.step("accum", node.dtype)
        )
        lowering.known[node, Index(), None] = lowering.converted(step, node.dtype)
    lowering.arrays = {}
    lowering.stores.append(Store(Access(lowering.buffer(result), Index()), lowering.value(result, element)))
    return Call(lowering.loop(), list(lowering.buffers), list(lowering.scalars), [*lowering.parameters, 1, 1])


class _Lowering:
    def __init__(self, task: Task) -> None:
        self.task, self.reads = task, set(task.reads)
        self.steps: dict[Step, int] = {}
        self.listed: list[Step] = []
        self.stores: list[Store] = []
        self.buffers: dict[Parameter, int] = {}
        self.scalars: dict[Node, int] = {}
        self.parameters: list[int] = []
        self.known: dict[tuple[Node, Index, Guard], int] = {}
        self.counted: dict[int, Index] = {}  # the steps of `arange`
        self.anchors = set(task.of_kind("dot", "reduce"))  # which it can meet only in order
        self.is_large = False
        self.sizes: dict[str, str] = {}  # the parameter for each symbolic size, by its text
        self.has_slices = any(map(_is_slice, reachable(task.writes, self.reads.__contains__)))

        sizes = {stored_part(x).size for x in task.writes}
        widths = [x.shape for x in task.of_kind("dot")] or [x.inputs[0].shape for x in task.of_kind("reduce")]
        self.folds = {x: int(x.inputs[0].shape[-1]) for x in task.of_kind("reduce") if task.of_kind("dot")}
        self.count = math.prod(widths[0]) if widths else max(sizes)
        operands = (x for node in task.ops if node.op == "intrinsic" for x in node.inputs)
        arrays = {x: array_length(x) for x in operands if x not in self.reads and array_length(x) > 1}
        if not (widths or task.of_kind("update")):  # it goes over the arrays' elements, and not over arrays
            spread = (x.inputs[0].size for x, n in arrays.items() if self.count * n % x.inputs[0].size == 0)
            self.count = max([self.count, *(size for size in spread if size % self.count == 0)])
        arrays = {x: length for x, length in arrays.items() if x.inputs[0].size == self.count}
        self.width = widths[0][-1] if widths else self.count // min(sizes)
        if not widths and max(arrays.values(), default=1) % self.width == 0:
            self.width = 1
        is_flat = not widths and self.width == 1
        self.arrays = {x: length for x, length in arrays.items() if is_flat or self.width % length == 0}
        self.grain = max([1, *self.arrays.values(), *self.folds.values()])
        self.is_one_row = bool(widths) and all(len(shape) == 1 for shape in widths)
        self.row = Index() if self.is_one_row else Index.variable(ROW)
        self.element = self.row * self.width + Index.variable(COLUMN, self.width)

    def loop(self) -> Loop:
        written = {store.access.buffer for store in self.stores}
        buffers = [
            Buffer("int32", False, True)
            if isinstance(x, Flag)
            else Buffer(x.dtype, is_aligned(x), n in written)
            for x, n in self.buffers.items()
        ]
        return Loop(
            tuple(buffers),
            tuple(x.dtype for x in self.scalars),
            len(self.parameters),
            tuple(self.listed),
            tuple(self.stores),
            ROW,
            None,
            self.is_large or self.count >= LARGE,
        )

    def call(self) -> Call:
        for node in self.task.writes:
            self.write(node)
        loop = self.loop()
        if self.width > 1 and not self.suits_lanes_by_row(loop):
            is_streamed = self.is_one_row and (loop.is_flat or self.width > HELD_ROW)
            is_any_width = (is_streamed or is_symbolic(self.width)) and loop.grain == 1
            loop = dataclasses.replace(loop, lanes=COLUMN, width=None if is_any_width else int(self.width))
        integers = [*self.parameters, self.count // self.width, self.width]
        return Call(loop, list(self.buffers), list(self.scalars), integers)

    def suits_lanes_by_row(self, loop: Loop) -> bool:
        """Whether more of what it reads is contiguous from row to row than along a row."""
        loads = [load.element for load in loop.loads]
        across = sum(COLUMN in x.variables and _is_contiguous(x, ROW) for x in loads)
        along = sum(_is_contiguous(x, COLUMN) for x in loads)
        is_plain = loop.is_flat and not any(COLUMN in store.access.element.variables for store in loop.stores)
        return is_plain and across > along and not self.task.of_kind("dot") and loop.grain == 1

    def place(self, node: Node) -> Index:
        """Where the loop is in a value that it meets in order."""
        repeats = self.count // node.size
        return (
            self.element if repeats == 1 else self.row if repeats == self.width else self.element // repeats
        )

    def once(self, node: Node) -> Guard:
        """For a value that the loop meets once for each element of an array: whether this is the first."""
        repeats = self.count // node.size
        if repeats == 1 or (repeats == self.width and repeats > self.grain):
            return None
        return self.step("negative", "bool", attr=self.general(self.element % repeats + -1))

    def write(self, node: Node) -> None:
        if OPS[node.op].kind == "update":
            self.update(node)
        elif node.op == "partial":
            value = self.value(node.inputs[0], self.element)
            self.stores.append(Store(Access(self.buffer(node), Index()), value, partial=node.attrs))
        else:
            source, element, guard = node, self.place(node), self.once(node)
            place = element
            if reorders(node) and not self.anchors.isdisjoint(reachable([node], self.reads.__contains__)):
                source, place = node.inputs[0], located(element, *node.attrs.inverse)  # the store moves
            access = Access(self.buffer(node), self.general(place))
            self.stores.append(Store(access, self.value(source, element), guard))

    def update(self, node: Node) -> None:
        base, source, *indices = node.inputs
        element = self.place(source)
        value, guard = self.value(source, element), None
        layout, adds = (node.attrs, False) if node.op == "set" else node.attrs
        if indices:
            coordinates, within = self.coordinates(indices, layout.shape, element, None)
            for step in (step for coordinate in coordinates for step in steps_in(coordinate)):
                guard = self.both(guard, self.step("le", "bool", self.step("const", "int64", attr="0"), step))
            rest = Layout(layout.shape[len(indices) :], layout.strides[len(indices) :], layout.offset)
            place = total([located(within, *rest), *map(Index.__mul__, coordinates, layout.strides)])
        else:
            place = located(element, *layout)
        self.stores.append(Store(Access(self.buffer(base), self.movable(place)), value, guard, adds))

    def value(self, node: Node, element: Index, guard: Guard = None) -> int:
        if not node.shape:
            element, guard = Index(), None if node.op in ("scalar", "const") else guard
        key = (node, element, guard)
        if key not in self.known:
            self.is_large |= node.size >= LARGE
            self.known[key] = self.compute(node, element, guard)
        return self.known[key]

    def compute(self, node: Node, element: Index, guard: Guard) -> int:
        kind = OPS[node.op].kind
        if node in self.reads:
            access = Access(self.buffer(node), self.movable(element))
            return self.step("load", node.dtype, *([] if guard is None else [guard]), attr=access)
        if node.op == "scalar":
            return self.step("scalar", node.dtype, attr=self.scalars.setdefault(node, len(self.scalars)))
        if node.op == "const":
            return self.step("const", node.dtype, attr=node.attrs[2])
        if node.op == "arange":
            step = self.step("index", "int64", attr=self.movable(element))
            self.counted[step] = element
            return step
        if node.op == "view":
            return self.view(node, located(element, *node.attrs), guard)
        if node.op == "cat":
            return self.cat(node, element, guard)
        if node.op == "gather":
            source, *indices = node.inputs
            coordinates, within = self.coordinates(indices, source.shape, element, guard)
            strides = Layout.dense(source.shape).strides
            return self.value(source, total([within, *map(Index.__mul__, coordinates, strides)]), guard)
        if kind == "reduce":
            op, attr = ("fold", (self.folds[node], node.op)) if self.folds else (node.op, None)
            return self.step(op, node.dtype, self.value(node.inputs[0], self.element), attr=attr)
        if kind == "dot":
            return self.converted(self.step("accum", computed_in(node.dtype)), node.dtype)
        value = self.operand if node.op == "intrinsic" else self.value
        return self.elementwise(node, [value(x, element, guard) for x in node.inputs], guard)

    def view(self, node: Node, element: Index, guard: Guard) -> int:
        """`element` is its input's."""
        (source,), length, place = node.inputs, self.arrays.get(node), node.attrs.offset
        if length and guard is None:
            is_own = element == self.element // length * length + place
            if is_own or not self.anchors.isdisjoint(reachable([node], self.reads.__contains__)):
                return self.step(
                    "register", node.dtype, self.value(source, self.element), attr=(int(length), int(place))
                )
        return self.value(source, element, guard)

    def operand(self, node: Node, element: Index, guard: Guard) -> int:
        """Of an intrinsic. The count that chooses among its results is compiled in, so that the choice is."""
        base, layout = build.viewed(node)
        if base.op != "arange" or not self.reads.isdisjoint([node, base]):
            return self.value(node, element, guard)
        return self.step("index", "int64", attr=self.general(located(element, *layout)))

    def elementwise(self, node: Node, operands: list[int], guard: Guard) -> int:
        if node.op in ("copy", "cast"):
            return self.converted(operands[0], node.dtype)
        if node.op == "check":
            failed = self.both(guard, self.step("not", "bool", operands[0]))
            flag = Access(self.buffers.setdefault(Flag(node), len(self.buffers)), Index())
            self.stores.append(Store(flag, self.step("const", "int32", attr="1"), failed))
            return self.step("where", node.dtype, *operands)
        if node.op in _NOT_REFLEXIVE and operands[0] == operands[1] and node.inputs[0].dtype in FLOATS:
            operands[1] = self.step("bitcast", self.listed[operands[1]].dtype, operands[1])
        attr = node.attrs[0] if node.op == "intrinsic" else None
        if OPS[node.op].exact or node.dtype not in NARROW:
            return self.step(node.op, node.dtype, *operands, attr=attr)
        return self.converted(self.step(node.op, "float32", *operands), node.dtype)

    def converted(self, value: int, dtype: str) -> int:
        have = self.listed[value].dtype
        if have == dtype:
            return value
        if have != computed_in(dtype) and not (dtype in NARROW and have in NARROW):
            value = self.step("cast", computed_in(dtype), value)
        return self.step("round_to", dtype, value) if dtype in NARROW else value

    def cat(self, node: Node, element: Index, guard: Guard) -> int:
        axis = node.attrs
        inner = math.prod(node.shape[axis + 1 :])
        outer, place = (Index(), element) if axis == 0 else element.digits((0, node.shape[axis] * inner))
        start, result, is_past = 0, -1, None
        for part in node.inputs:
            size = part.shape[axis] * inner
            is_last = start + size == node.shape[axis] * inner
            is_before_end = None if is_last else self.is_negative(place + -(start + size))
            exists = guard if build.number_in(part) else self.both(guard, is_past, is_before_end)
            value = self.value(part, outer * size + place + -start, exists)
            result = value if is_past is None else self.step("where", node.dtype, is_past, value, result)
            start += size
            is_past = None if is_before_end is None else self.step("not", "bool", is_before_end)
        return result

    def coordinates(
        self, indices: list[Node], shape: tuple[int, ...], element: Index, guard: Guard
    ) -> tuple[list[Index], Index]:
        """For a gather or a scatter: the indices' values at an element, and its place in the other axes."""
        which, within = element.digits((0, math.prod(shape[len(indices) :])))
        steps = [self.value(index, which, guard) for index in indices]
        return [
            self.counted.get(step) or Index.variable(f"v{step}", max(size, 2))
            for step, size in zip(steps, shape, strict=False)
        ], within

    def is_negative(self, index: Index) -> int:
        return self.step("negative", "bool", attr=self.movable(index, (64, 32, 16, 8, 1)))  # a CPU's lanes

    def both(self, *guards: Guard) -> Guard:
        given = [guard for guard in guards if guard is not None]
        return functools.reduce(lambda a, b: self.step("and", "bool", a, b), given) if given else None

    def movable(self, index: Index, alignments: tuple[int, ...] = (16, 8, 1)) -> Index:
        """With its constant as a parameter, and only its alignment compiled in."""
        if not (index.constant or self.has_slices):
            return self.general(index)
        factor = next(f for f in alignments if divides(f, index.constant))
        self.parameters.append(index.constant // factor)
        parameter = Index.variable(f"p{len(self.parameters) - 1}")
        return self.general(Index(index.terms)) + parameter * factor

    def general(self, index: Index) -> Index:
        """Without the extents of its variables, which may be batch sizes, and without symbolic sizes."""

        def parameter(size: int) -> str:
            if repr(size) not in self.sizes:
                self.sizes[repr(size)] = f"p{len(self.parameters)}"
                self.parameters.append(size)
            return self.sizes[repr(size)]

        index = index.substitute(lambda atom: Index.variable(atom.name))
        return index.with_parameters(parameter) if index.is_symbolic else index

    def buffer(self, node: Node) -> int:
        self.is_large |= node.size >= LARGE
        return self.buffers.setdefault(node, len(self.buffers))

    def step(self, op: str, dtype: str, *args: int, attr: object = None) -> int:
        step = Step(op, dtype, args, attr)
        if step not in self.steps:
            self.steps[step] = len(self.listed)
            self.listed.append(step)
        return self.steps[step]


def _is_slice(node: Node) -> bool:
    """Whether it is a part of its input, which may start elsewhere in the next call."""
    if node.op != "view":
        return False
    shape, strides, _ = node.attrs
    with unguarded():
        return math.prod(n for n, stride in zip(shape, strides, strict=True) if stride) < node.inputs[0].size


def _is_contiguous(index: Index, name: str) -> bool:
    """Whether it mostly moves by one with a variable: directly, or by that variable's last digit."""
    return any(
        factor == 1
        and atom.name[:1] not in ("*", "/")
        and (atom.name == name or (atom.divisor == 1 and atom.inner and _is_contiguous(atom.inner, name)))
        for atom, factor in index.terms
    )
