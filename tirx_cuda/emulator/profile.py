"""What a launch did, in counts. Nothing here is a time."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tirx_cuda.source_map import SourceLine

COUNTS = (
    "warp_instructions",
    "global_bytes_read",
    "global_bytes_written",
    "global_sectors",
    "shared_bank_conflicts",
)


@dataclass(frozen=True)
class LineProfile:
    """The counts of one PTX instruction."""

    line: int
    text: str
    opcode: str
    sources: tuple[SourceLine, ...]  # the line itself, then each call that inlined it: C++, then Python
    warp_instructions: int
    global_bytes_read: int
    global_bytes_written: int
    global_sectors: int
    shared_bank_conflicts: int
    python: SourceLine | None = None  # the innermost Python line, which may be in a `T.inline` body
    intrinsic: str | None = None  # the one that it is part of

    @property
    def innermost(self) -> SourceLine | None:
        """The source line that the instruction was compiled from."""
        return self.sources[0] if self.sources else None

    @property
    def outermost(self) -> SourceLine | None:
        """The line of the kernel itself, in Python if it has any, even for an inlined instruction."""
        return self.sources[-1] if self.sources else None


@dataclass(frozen=True)
class Profile:
    """The counts of one launch."""

    entry: str
    ptx: str = field(repr=False)
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    warp_instructions: int  # one for each warp with a lane on the instruction's path, predicated off or not
    global_bytes_read: int  # summed over threads
    global_bytes_written: int
    distinct_bytes_read: int  # of global memory, each once: the least that must cross the memory bus
    distinct_bytes_written: int
    global_sectors: int  # distinct 32-byte sectors, summed over warp instructions
    shared_bank_conflicts: int  # wavefronts beyond the fewest possible
    lines: tuple[LineProfile, ...] = field(repr=False)  # every instruction that was issued, in PTX order
    output: str = field(default="", repr=False)  # what the kernel printed
    blocks: int = 0  # that ran, and that the counts are of: the whole grid, but for the option `blocks`

    @property
    def opcodes(self) -> Counter[str]:
        """Warp instructions by full opcode, such as `ld.global.nc.v4.u32`."""
        counts: Counter[str] = Counter()
        for line in self.lines:
            counts[line.opcode] += line.warp_instructions
        return counts

    @property
    def by_line(self) -> dict[SourceLine | None, Counter[str]]:
        """The counts of each line that the kernel's author wrote, in order. `None` holds what has no line.

        That is the innermost Python line, or for a kernel written in C++ the outermost line.
        """
        has_python = any(line.python for line in self.lines)
        counts: dict[SourceLine | None, Counter[str]] = {}
        for line in self.lines:
            place = line.python if has_python else line.outermost
            counts.setdefault(place, Counter()).update({name: getattr(line, name) for name in COUNTS})
        return dict(sorted(counts.items(), key=lambda item: item[0] or SourceLine("", 0)))


_recordings: ContextVar[tuple[list[Profile], ...]] = ContextVar("emulator_recordings", default=())


@contextmanager
def record() -> Iterator[list[Profile]]:
    """Collect the `Profile` of every launch that finishes inside a `with` block. Blocks may nest."""
    profiles: list[Profile] = []
    token = _recordings.set((*_recordings.get(), profiles))
    try:
        yield profiles
    finally:
        _recordings.reset(token)


def publish(profile: Profile) -> None:
    for profiles in _recordings.get():
        profiles.append(profile)
