"""Parsing again, with notes.

Some meanings depend on what comes later: an argument needs a copy only if the body overwrites its source.
The parser emits as it reads, so it leaves a note where it finds one, and the function is parsed again. Most
functions leave none, and so come out exactly as TVM alone would make them.
"""

import collections
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tvm.script.ir_builder import IRBuilder
from tvm.script.parser.core.parser import Parser


@dataclass
class Attempt:
    notes: dict[Hashable, Any]  # from the attempts before
    visits: collections.Counter[Hashable] = field(default_factory=collections.Counter)
    # For each statement being parsed, outermost first: its place, its body and index there, and its scope.
    open_statements: list[Any] = field(default_factory=list)
    # Each variable that has no annotation, by its buffer's identity, and its note if a number began it.
    inferred: dict[int, Any] = field(default_factory=dict)
    target: Any = None  # that was assumed, if a statement asked for it

    def place(self, parser: Parser, node: Any) -> Hashable:
        """Names this visit of `node` in every attempt. An inlined body is visited once for each call."""
        source = parser.diag.source
        position = source.source_name, source.start_line, node.lineno, node.col_offset, type(node).__name__
        return position, self.count(position)

    def count(self, event: Hashable) -> int:
        self.visits[event] += 1
        return self.visits[event]


_parser: ContextVar[Parser | None] = ContextVar("tirx_cuda_parser", default=None)


def current_parser() -> Parser | None:
    return _parser.get()


def attempt_of(parser: Parser) -> Attempt:
    attempt: Attempt = vars(parser).setdefault("_tirx_cuda_attempt", Attempt({}))
    return attempt


def parse_until_settled(stock: Callable[..., Any], parser: Parser, extra_vars: Any = None) -> None:
    notes: dict[Hashable, Any] = {}
    token, builder = _parser.set(parser), IRBuilder.current()
    try:
        while True:
            known = dict(notes)
            vars(parser)["_tirx_cuda_attempt"] = Attempt(notes)
            stock(parser, extra_vars)
            if notes == known:
                return
            builder.__exit__(None, None, None)  # entering again forgets its result
            builder.__enter__()
    finally:
        _parser.reset(token)
