"""Where a definition came from, to name it in errors and to recognise it when it runs again."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any


@dataclass(frozen=True)
class Origin:
    module: str
    qualname: str
    file: str
    line: int
    registered_by: CodeType | None = None  # the module, cell or function that applied the decorator

    @staticmethod
    def of(function: Callable[..., Any], registered_by: CodeType | None = None) -> Origin:
        function = inspect.unwrap(function)
        function = getattr(function, "func", function)  # a functools.partial
        code = getattr(function, "__code__", None)
        return Origin(
            getattr(function, "__module__", None) or "",
            getattr(function, "__qualname__", type(function).__qualname__),
            code.co_filename if code else "<unknown>",
            code.co_firstlineno if code else 0,
            registered_by,
        )

    def __str__(self) -> str:
        return f"{self.qualname} at {self.file}:{self.line}"

    @property
    def is_ours(self) -> bool:
        return self.module.startswith("tirx_cuda.")

    def is_rerun_of(self, earlier: Origin) -> bool:
        """Whether this is the same definition, run again by a reload or a notebook, perhaps edited."""
        if self.qualname != earlier.qualname or (self.module != earlier.module and self.file != earlier.file):
            return False
        return self.registered_by is not earlier.registered_by or self.line == earlier.line
