"""A line on the terminal that shows how far a long launch has got."""

import sys
import time

QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.2


class Progress:
    def __init__(self, name: str, blocks: int) -> None:
        self._name, self._blocks, self._done = name, blocks, 0
        self._terminal = sys.stderr if sys.stderr is not None and sys.stderr.isatty() else None
        self._start = time.monotonic()
        self._due = self._start + QUIET_SECONDS
        self._width = 0

    def advance(self, blocks: int = 0) -> None:
        self._done += blocks
        if self._terminal and (now := time.monotonic()) >= self._due:
            self._due = now + _REFRESH_SECONDS
            seconds = now - self._start
            self._show(
                f"emulating {self._name:.32}: {self._done:,} of {self._blocks:,} blocks, {seconds:.0f} s"
            )

    def close(self) -> None:
        if self._width:
            self._show("")

    def _show(self, text: str) -> None:
        print(f"\r{text:{self._width}}\r", end="", file=self._terminal, flush=True)
        self._width = len(text)
