"""The Python line of each line of CUDA source.

TVM's printer ignores spans. So a marker is put before each statement, as a string that it prints on a
line of its own, and those lines then become comments. The C++ is otherwise as it would be without them.
"""

import functools
import itertools
import re
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tirx_cuda import source_map
from tirx_cuda.source_map import Stack
from tirx_cuda.tvm_compat.ffi import crosses_ffi
from tirx_cuda.tvm_compat.nodes import nodes_in, spans_of
from tirx_cuda.tvm_compat.spans import stack_of

_COMPOUND = (tirx.For, tirx.While, tirx.IfThenElse)
_PRINTED = (*_COMPOUND, tirx.BufferStore, tirx.Evaluate, tirx.Bind, tirx.AllocBuffer, tirx.AssertStmt)
_CACHE = re.compile(r"_(?:local|shared|warp)[\w.]*$")  # what a schedule adds to a buffer's name
_MARKER = re.compile(r'\s*"python line (\d+)";')


class Author:
    """Finds the Python behind a statement, even one that a schedule or a pass has made, which has no span."""

    def __init__(self, module: ir.IRModule) -> None:
        self._module = module

    def of(self, statement: tirx.Stmt) -> Stack:
        if stack := stack_of(statement):
            return stack
        if isinstance(statement, tirx.For | tirx.IfThenElse):
            return self._head(statement)
        if isinstance(statement, tirx.BufferStore | tirx.Evaluate | tirx.Bind):
            stack = stack_of(statement.value) if isinstance(statement.value, ir.Call) else ()
        return stack or (self._copy(statement) if isinstance(statement, tirx.BufferStore) else ())

    def first(self, root: Any = None) -> Stack:
        """The Python lines of the first statement that has a span, under `root` or in the whole module."""
        found: list[Stack] = [()]

        def visit(statement: tirx.Stmt) -> Any:
            found[0] = stack_of(statement)
            return tvm_ffi.VisitInterrupt() if found[0] else None

        kinds = (*_PRINTED, tirx.TilePrimitiveCall)
        tvm_ffi.structural_walk(self._module if root is None else root, (kinds, visit), order="pre")
        return found[0]

    def _head(self, statement: tirx.For | tirx.IfThenElse) -> Stack:
        """The innermost such statement around the same body, with the same variable or condition."""
        inner = self.first(statement)
        if isinstance(statement, tirx.For):
            heads = self._heads.get(statement.loop_var.name, [])
        else:
            parts = set(map(stack_of, nodes_in(statement.condition, ir.TensorLoad, ir.Call)))
            parts.add(stack_of(statement.condition))
            heads = [(stack, last_line) for stack, last_line in self._heads.get("if", []) if stack in parts]
        for stack, last_line in heads:
            (file, first_line), depth = stack[-1], len(stack) - 1
            if inner[:depth] == stack[:depth] and (file, first_line) <= (*inner, ("", 0))[depth] <= (
                file,
                last_line,
            ):
                return stack
        return inner

    def _copy(self, store: tirx.BufferStore) -> Stack:
        """A cache's write or a reduction's result stands for a store, and a cache's read for a load."""
        stores, loads = self._accesses
        if store.buffer.name in stores:
            return stores[store.buffer.name]
        read = nodes_in(store.value, ir.TensorLoad)
        known = (stack_of(load) or loads.get(load.source.name) for load in read if load.source.name in loads)
        return next(filter(None, known), ())

    @functools.cached_property
    def _heads(self) -> dict[str, list[tuple[Stack, int]]]:
        """Each loop by its variable's name, and each `if`, with its last line. Inner ones come first."""
        heads: dict[str, list[tuple[Stack, int]]] = {}
        for head in nodes_in(self._module, tirx.For, tirx.IfThenElse):
            if stack := stack_of(head):
                name = head.loop_var.name if isinstance(head, tirx.For) else "if"
                heads.setdefault(name, []).append((stack, spans_of(head)[-1].end_line))
        return heads

    @functools.cached_property
    def _accesses(self) -> tuple[dict[str, Stack], dict[str, Stack]]:
        """The last statement that writes each buffer, and the first that reads it, by the buffer's name."""
        stores: dict[str, Stack] = {}
        loads: dict[str, Stack] = {}
        scheduled = [function for function in self._module.functions.values() if function.attrs.get("s_tir")]
        for store in nodes_in(scheduled, tirx.BufferStore):
            if stack := stack_of(store):
                written = store.buffer.name
                stores[written] = stores[_CACHE.sub("", written)] = stack
                for load in nodes_in(store.value, ir.TensorLoad):
                    read = load.source.name
                    loads.setdefault(read, stack)
                    loads.setdefault(_CACHE.sub("", read), stack)
        return stores, loads


class Markers:
    """Carries Python lines into a module's CUDA: `insert` before TVM prints it, and `to_comments` after."""

    def __init__(self, author: Author) -> None:
        self._author = author
        self._markers: dict[Stack, tirx.Stmt] = {}  # the empty stack means that of the next statement

    def insert(self, device: ir.IRModule) -> ir.IRModule:
        if not self._author.first():  # it was traced, as the library's kernels are
            return device
        device, mark = device.clone(), crosses_ffi(self._marked)
        for name, function in list(device.functions.items()):
            device[name] = function.with_body(tvm_ffi.structural_map(function.body, (_PRINTED, mark)))
        return device

    def _marked(self, statement: tirx.Stmt) -> tirx.Stmt:
        """Puts a marker of its line before a statement, which would else count as part of the last."""
        stack = self._author.of(statement)
        is_hoisted = isinstance(statement, tirx.Bind) and statement.var.name.startswith("cse_")
        if not (stack or is_hoisted or isinstance(statement, _COMPOUND)):
            return statement
        if stack not in self._markers:
            self._markers[stack] = tirx.Evaluate(ir.StringImm(f"python line {len(self._markers)}"))
        return tirx.SeqStmt([self._markers[stack], statement])

    def to_comments(self, source: str) -> str:
        if not self._markers or '"python line ' not in source:  # a post-processor may replace it all
            return source
        stacks = list(self._markers)
        texts: list[str] = []
        marked: dict[int, Stack] = {}  # by the number of the line that each marker stands before
        start = source.rfind("\n", 0, source.find('"python line ')) + 1  # the header is long, and has none
        for text in source[start:].split("\n"):
            if match := _MARKER.fullmatch(text):
                marked[len(texts)] = stacks[int(match[1])]
            else:
                texts.append(text)
        for later, number in itertools.pairwise(reversed(marked)):
            marked[number] = marked[number] or marked[later]
        lines = []
        current: Stack = ()
        for number, text in enumerate(texts):
            current = marked.get(number, current) if text.startswith(" ") else ()  # a function has ended
            is_code = text.strip() not in ("{", "}") and not text.endswith("\\")
            lines.append((text, current if is_code else ()))
        return source[:start] + source_map.annotate(lines)
