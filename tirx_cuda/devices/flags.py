"""The flags that a plan's checks set when they fail, as at a bad index."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch

from tirx_cuda.devices.device import Device
from tirx_cuda.errors import GraphError, IndexingError

Check = tuple[bool, str]  # whether it is of an index, and its message

# For good: a CUDA graph may be replayed after its plan has left the cache.
_captured: defaultdict[Device, dict[Flags, None]] = defaultdict(dict)


class Flags:
    """A run has flags of its own. Nothing reads a CUDA graph's at a replay, so it sets lasting ones."""

    def __init__(self, device: Device, checks: Sequence[Check]) -> None:
        self._device, self._checks = device, checks
        self._lasting: torch.Tensor | None = None

    def for_run(self) -> torch.Tensor:
        """Raises first if a check has failed in the replay of any CUDA graph on the device."""
        for other in list(_captured[self._device]):
            other._raise_for_replays()
        if self._lasting is None:
            self._lasting = self._zeros()
        return self._zeros()

    def for_capture(self) -> torch.Tensor:
        if self._lasting is None:  # zeroing them now would be part of the graph
            raise GraphError("this call checks an index or a divisor; make it once before capturing it")
        _captured[self._device][self] = None
        return self._lasting

    def failed(self, flags: torch.Tensor) -> list[Check]:
        """Waits for the device."""
        self._device.synchronise()
        return [check for check, flag in zip(self._checks, flags.tolist(), strict=True) if flag]

    def _raise_for_replays(self) -> None:
        assert self._lasting is not None
        if failed := self.failed(self._lasting):
            with torch.inference_mode():  # in which it may have been made
                self._lasting.zero_()
            raise error_of((failed[0][0], f"{failed[0][1]}, in an earlier replay of a CUDA graph"))

    def _zeros(self) -> torch.Tensor:
        return self._device.allocate(len(self._checks), "int32").zero_()


def error_of(check: Check) -> GraphError:
    is_index, message = check
    return (IndexingError if is_index else GraphError)(message)
