"""What an emulated GPU says of itself, and what it refuses."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from tirx_cuda.arch import Arch
from tirx_cuda.errors import DeviceError

DEFAULT_SHARED_BYTES = 48 << 10  # what a block may have without opting in


@dataclass(frozen=True)
class Gpu:
    arch: Arch

    @property
    def name(self) -> str:
        """Never a real model's, since programs file their tuning results under it."""
        return f"tirx-cuda emulator ({self.arch})"

    @property
    def capability(self) -> tuple[int, int]:
        return divmod(self.arch.capability, 10)

    @property
    def processors(self) -> int:
        return self.arch.usual_sizes[0]

    @property
    def memory_bytes(self) -> int:
        return self.arch.usual_sizes[1] << 30

    @property
    def l2_bytes(self) -> int:
        return self.arch.usual_sizes[2] << 20


def check_index(index: int | None) -> None:
    if index is not None and index > 0:
        raise DeviceError(f"there is no cuda:{index}; one GPU is emulated")


def refusal(what: str, reason: str = "only kernels that come as PTX can be") -> Callable[..., NoReturn]:
    """A function that stands in for something that cannot be emulated."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise DeviceError(f"{what} cannot be emulated: {reason}")

    return refuse


def no_time(timer: str) -> float:
    """What every timer gives. The warning names the line that called the timer."""
    warnings.warn(f"{timer} gives NaN, since the emulator's time says nothing of a GPU's", stacklevel=3)
    return math.nan
