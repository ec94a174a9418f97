"""What every device does."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tirx_cuda.arch import Arch
from tirx_cuda.graph.elements import ELEMENTS
from tirx_cuda.graph.layout import Layout
from tirx_cuda.plan.abilities import Abilities
from tirx_cuda.plan.describe import Task
from tirx_cuda.plan.loop import Loop

TORCH_TYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in ELEMENTS}


class Scan(NamedTuple):
    """A scan or a sort. Its kernel takes the input and the output, both flat, the rows and the width."""

    op: str
    dtype: str


class Flash(NamedTuple):
    """Its kernel takes Q, K, V and the output as `kernels.attention` does, and then those of `scores`."""

    causal: bool
    scale: float
    scores: Loop | None = None  # in place of the scale; see `lower_scores`
    is_guarded: bool = False  # whether a query that sees no key gives zeros, and not NaN


class Product(NamedTuple):
    """Its kernel takes strided [batch, m, k] and [batch, k, n], then the epilogue's arguments.

    An operand that is a view of a loop's result is not among them. That loop's arguments come first.
    """

    epilogue: Loop
    prologues: tuple[tuple[Loop, Layout] | None, ...] = (None, None)


Work = Loop | Product | Scan | Flash | Task  # only the interpreter is given a `Task`, and nothing else
Compiled = Callable[..., Any]


class Device(abc.ABC):
    """Memory is torch's, so that results need no copy."""

    name: str
    memory = torch.device("cpu")
    abilities: Abilities
    has_any_arch = False  # no target was named and it has no GPU, so an intrinsic may choose another

    def __init__(self, arch: Arch) -> None:
        self.arch = arch  # for any PTX that it runs

    @property
    def place(self) -> tuple[object, ...]:
        """Tensors may meet if their devices have the same, whether or not the target was named."""
        return self.name, self.memory, self.arch

    @property
    def named_arch(self) -> str | None:
        """The `arch` that gives a device like this one."""
        return None if self.has_any_arch else self.arch.name

    def allocate(self, count: int, dtype: str) -> torch.Tensor:
        """Flat, and aligned to 16 bytes."""
        return torch.empty(count, dtype=TORCH_TYPES[dtype], device=self.memory)

    def copy(self, source: torch.Tensor) -> torch.Tensor:
        """To new, contiguous memory of this device."""
        return source.to(self.memory, copy=True, memory_format=torch.contiguous_format)

    @abc.abstractmethod
    def compile(self, work: Work) -> Compiled:
        """Equal work is compiled once."""

    def synchronise(self) -> None:  # noqa: B027 - only a GPU runs behind its caller
        """Wait for everything that was run."""

    def is_captured(self) -> bool:
        """Whether a CUDA graph is recording the launches, so that none may be waited for."""
        return False

    def is_dry(self) -> bool:
        """Whether launches are only being recorded, so that memory holds nothing."""
        return False

    def __str__(self) -> str:
        return self.name
