"""What the intrinsics of one CUDA module share while it is generated."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tvm import ir

from tirx_cuda.arch import Arch
from tirx_cuda.errors import BuildError
from tirx_cuda.registry.sources import Sources
from tirx_cuda.tvm_compat.nodes import identity, op_name

_DEEPEST_EXPANSION = 32

_current: ContextVar[Unit | None] = ContextVar("tirx_cuda_unit", default=None)


@dataclass
class Unit:
    arch: Arch
    sources: Sources = field(default_factory=Sources)
    calls: dict[tuple[str, int], ir.Call] = field(default_factory=dict)  # by op and identity of arguments
    functions: dict[Any, Any] = field(default_factory=dict)  # bodies that are already rendered
    verified: set[Any] = field(default_factory=set)  # codegens whose bodies are as they were
    _depths: dict[int, int] = field(default_factory=dict)  # of calls that codegens made

    @staticmethod
    def current() -> Unit | None:
        return _current.get()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def expect(self, call: ir.Call) -> None:
        """Note a call. A codegen gets only its arguments, yet needs its type and its line."""
        self.calls[call.op.name, identity(call.args)] = call

    def expect_generated(self, calls: Sequence[ir.Call], by: ir.Call | None) -> None:
        """Note the calls that a codegen made itself. TVM would expand an endless chain until it crashed."""
        depth = 1 + self._depths.get(identity(by), 0) if by is not None else 1
        for call in calls:
            if op_name(call) and (op_name(call), identity(call.args)) not in self.calls:
                self.expect(call)
                self._depths[identity(call)] = depth
        if depth > _DEEPEST_EXPANSION:
            raise BuildError("its codegen returns a call that leads back to it, so it would never end")
