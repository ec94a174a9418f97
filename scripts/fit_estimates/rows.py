"""A measured time with the samples of its launches, kept in a folder so that a fit need not build again."""

import gzip
import multiprocessing
import pickle
import resource
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tirx_cuda.emulator.sampling.sample import Sample
from tirx_cuda.runtime.sampling import listing_of


@dataclass
class Row:
    source: str  # who measured it
    family: str  # rows that are left out of the fit together
    name: str
    gpu: str
    microseconds: float
    is_warm: bool = False  # L2 was not flushed between calls
    launches: list[tuple[Sample, str]] = field(default_factory=list)  # each with its SASS
    failure: str = ""  # why it has none

    def path(self, folder: Path) -> Path:
        return folder / f"{self.source}-{self.gpu}-{self.name}.pickle.gz"


def collect(row: Row, take: Callable[[], list[Sample]], folder: Path, seconds: int, retry: bool) -> None:
    """In a process of its own, since other people's programs change their modules and may never end."""
    path = row.path(folder)
    if path.exists() and not (retry and _load(path).failure):
        return
    folder.mkdir(parents=True, exist_ok=True)
    row.failure = "it crashed"
    _save(row, path)
    process = multiprocessing.get_context("fork").Process(target=_take, args=(row, take, path, seconds))
    process.start()
    process.join()


def _take(row: Row, take: Callable[[], list[Sample]], path: Path, seconds: int) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 10))
    signal.signal(signal.SIGXCPU, signal.default_int_handler)
    try:
        row.launches = [(sample, listing_of(sample.shape)) for sample in take()]
        row.failure = "" if row.launches else "it launched nothing"
    except KeyboardInterrupt:
        row.failure = f"it took over {seconds} s\n{traceback.format_exc(-6)}"
    except BaseException as error:
        row.failure = f"{type(error).__name__}: {error}\n{traceback.format_exc(-6)}"
    _save(row, path)
    print(
        f"{row.name}: {time.process_time():.0f} s {row.failure.splitlines()[0][:200] if row.failure else ''}",
        flush=True,
    )


def _save(row: Row, path: Path) -> None:
    path.write_bytes(gzip.compress(pickle.dumps(row), 1))


def _load(path: Path) -> Row:
    return pickle.loads(gzip.decompress(path.read_bytes()))


def rows_in(folder: Path) -> Iterator[Row]:
    return map(_load, sorted(folder.glob("*.pickle.gz")))
