"""What a sample of a launch holds. A `pc` is an index into its `instructions`."""

from collections import Counter
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from tirx_cuda.source_map import SourceLine

SECTOR = 32  # bytes
WAVEFRONT = 128  # bytes that shared memory and L1 move at once

Extent = tuple[int, int]  # a buffer's host address and its size


class Queue(IntEnum):
    """Asynchronous work of a warp, which completes in order."""

    TENSOR = 0
    LOADS = 1
    STORES = 2


class Kind(IntEnum):
    RUN = 0  # the segment that starts at `pc`
    START = 1  # `work` on `queue`: multiply-adds of 16 bits, or bytes
    COMMIT = 2  # closes a group of `queue`
    DRAIN = 3  # waits until at most `work` groups of `queue` are in flight
    SIGNAL = 4  # arrives at `phase`: at once, or when the work on `queue` is done
    WAIT = 5  # for every signal of `phase`


class Event(NamedTuple):
    kind: Kind
    pc: int
    warps: bytes  # a boolean for each warp of the cluster
    queue: Queue | None = None
    work: int = 0  # of one block
    shared_bytes: int = 0  # that tensor cores read meanwhile
    phase: object = None  # of a barrier


class Hot(NamedTuple):
    """The word of a buffer that the most atomics hit."""

    atomics: int
    pc: int
    address: int


@dataclass
class Trace:
    """What one cluster did. Every signal comes before the events that wait for it."""

    cluster: int
    events: list[Event] = field(default_factory=list)
    # These are by pc.
    requests: Counter[int] = field(default_factory=Counter)  # to global memory, one for each warp
    bytes: Counter[int] = field(default_factory=Counter)  # the distinct ones of each request
    sectors: Counter[int] = field(default_factory=Counter)
    l2_bytes: Counter[int] = field(default_factory=Counter)
    wavefronts: Counter[int] = field(default_factory=Counter)  # of shared memory, with those of conflicts
    conflicts: Counter[int] = field(default_factory=Counter)
    multiply_adds: Counter[int] = field(default_factory=Counter)  # asynchronous ones, scaled to 16 bits
    # These are by buffer.
    read: Counter[Extent] = field(default_factory=Counter)  # bytes of distinct sectors
    written: Counter[Extent] = field(default_factory=Counter)
    hottest: dict[Extent, Hot] = field(default_factory=dict)
    tensor_columns: int = 0  # the most that a block allocates at once
    repeats: float = 1  # above 1 if it would take over more clusters' work than it was given


class Shape(NamedTuple):
    entry: str
    arch: str
    cubin: bytes
    clusters: int
    ranks: int  # blocks in a cluster
    threads: int
    shared_bytes: int


class Line(NamedTuple):
    """One PTX instruction."""

    number: int
    opcode: str
    source: SourceLine | None  # the line that its author wrote


class Segment(NamedTuple):
    """Instructions that run together. A branch ends one, as does anything that starts work or waits."""

    end: int
    block: int  # the pc at which its basic block starts


@dataclass
class Sample:
    shape: Shape
    instructions: list[Line]
    segments: dict[int, Segment]  # by first pc
    traces: list[Trace]  # the first cluster's, any that are spread evenly, then the last's
    block_index: int  # the pc that first reads %ctaid, or else 0
    takes_over: bool  # its clusters stay, and cancel others to do their work
