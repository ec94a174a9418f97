"""Launch options, given to one launch or set for a block of code."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields, replace
from typing import TypedDict, Unpack

from tirx_cuda.errors import LaunchError


class Overrides(TypedDict, total=False):
    """The keywords that `launch` and `options` share."""

    checks: bool
    exact: bool
    seed: int | None
    max_steps: int
    max_threads: int
    blocks: int | None


@dataclass(frozen=True)
class Settings:
    checks: bool = True
    exact: bool = False
    seed: int | None = None
    max_steps: int = 2_000_000
    max_threads: int = 2**32
    blocks: int | None = None

    def __post_init__(self) -> None:
        for name in ("checks", "exact"):
            if getattr(self, name) not in (True, False):
                raise LaunchError(f"{name} must be True or False, not {getattr(self, name)!r}")
        for name in ("max_steps", "max_threads"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise LaunchError(f"{name} must be a positive integer, not {getattr(self, name)!r}")
        if self.blocks is not None and (not isinstance(self.blocks, int) or self.blocks < 1):
            raise LaunchError(f"blocks must be None or a positive integer, not {self.blocks!r}")
        if self.seed is not None and (not isinstance(self.seed, int) or self.seed < 0):
            raise LaunchError(f"seed must be None or a non-negative integer, not {self.seed!r}")


_current: ContextVar[Settings | None] = ContextVar("emulator_settings", default=None)


def resolve(overrides: Overrides) -> Settings:
    """The settings in force, with `overrides` on top."""
    known = [field.name for field in fields(Settings)]
    if unknown := [name for name in overrides if name not in known]:
        raise LaunchError(f"unknown emulator option {unknown[0]!r}; the options are {', '.join(known)}")
    return replace(_current.get() or Settings(), **overrides)


@contextmanager
def options(**overrides: Unpack[Overrides]) -> Iterator[None]:
    """Set options for every emulated launch inside a `with` block.

    Args:
        checks: Run the sanitizers (default True). Bounds and alignment are always checked.
        exact: Sum on tensor cores bit for bit as the hardware does (default False: in float32).
        seed: Shuffle the order of blocks and warps (default None: in order, in lockstep).
        max_steps: Instructions that a block may issue before it counts as hung (default 2,000,000).
        max_threads: The largest launch, in threads, that is not refused (default 2**32).
        blocks: Run only this many blocks, evenly spread from the first to the last (default None: all).
    """
    token = _current.set(resolve(overrides))
    try:
        yield
    finally:
        _current.reset(token)
