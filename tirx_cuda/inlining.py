"""PTX's `.loc` directives as whole chains of inlined calls.

`inlined_at` names only the nearest call, and NVVM writes the calls around that one just once. So in the
later trips of an unrolled loop, one name stands for every line of the kernel that leads to that call. The
lines before and after it tell them apart, since a trip runs its statements in order.
"""

import bisect
import re
from collections import Counter
from dataclasses import dataclass, field

Position = tuple[int, ...]  # a file's number, a line and a column
Chain = tuple[Position, ...]  # innermost first

_LOC = re.compile(
    r"\.loc\s+(\d{1,9})\s+(\d{1,9})\s+(\d{1,9})(?:[^\n;]*?inlined_at\s+(\d{1,9})\s+(\d{1,9})\s+(\d{1,9}))?"
)


@dataclass
class _Call:
    """A position that others are inlined at."""

    chains: list[Chain] = field(default_factory=list)  # each way to it
    current: Chain = ()
    seen: Counter[Position] = field(default_factory=Counter)  # inside it, since `current` changed
    usual: Counter[Position] = field(default_factory=Counter)  # the same, for one whole call

    def enter(self, chain: Chain) -> None:
        if chain not in self.chains:
            self.chains.append(chain)
        self.usual = self.usual or self.seen
        self.current, self.seen = chain, Counter()

    def choose(self, here: Position, first: Position, last: Position, restart: Position) -> None:
        """For `here`, between the kernel's positions `first` and `last`. A loop between goes to `restart`."""
        possible = [
            chain for chain in self.chains if first <= chain[-1] and (chain[-1] <= last or last < first)
        ]
        if last < first:
            possible += [chain for chain in self.chains if restart <= chain[-1] <= last]
        if possible and self.current not in possible:
            self.enter(possible[0])
        elif possible and self.seen[here] >= max(self.usual[here], 1):
            self.enter(possible[(possible.index(self.current) + 1) % len(possible)])


def locations(ptx: str) -> dict[int, tuple[tuple[int, int], ...]]:
    """By the line of each directive: the numbers of its files and lines, innermost first."""
    directives, line, offset = [], 1, 0
    for match in _LOC.finditer(ptx):
        line, offset = line + ptx.count("\n", offset, match.start()), match.start()
        numbers = tuple(int(number) for number in match.groups() if number)
        directives.append((line, numbers[:3], numbers[3:]))
    lines = {line for line, *_ in directives}  # one that another follows at once has no instruction
    outermost = [(n, here) for n, here, caller in directives if here[1] and not caller and n + 1 not in lines]
    known = sorted({here for _, here in outermost})
    calls: dict[Position, _Call] = {}
    found: dict[int, tuple[tuple[int, int], ...]] = {}
    previous: tuple[int, Position] = (0, ())
    for line, here, caller in directives:
        chain: Chain = (here, caller) if caller else (here,)
        if call := calls.get(caller):
            if len(call.chains) > 1 and previous != (line - 1, caller):
                at = bisect.bisect(outermost, (line,))
                first, last = (outermost[n][1] if 0 <= n < len(outermost) else () for n in (at - 1, at))
                below = bisect.bisect_left(known, last)
                call.choose(here, first, last, known[below - 1] if below else ())
            call.seen[here] += 1
            chain = (here, *call.current)
        calls.setdefault(here, _Call()).enter(chain)
        previous = (line, here)
        found[line] = tuple((file, number) for file, number, _ in chain if number)  # line 0 is no one line
    return found


def lines_behind(ptx: str, line: int) -> list[int]:
    """The lines of the CUDA source that a line of its PTX came from, innermost first."""
    chain = next((chain for at, chain in reversed(locations(ptx).items()) if chain and at <= line), ())
    return [number for file, number in chain if file == chain[-1][0]]
