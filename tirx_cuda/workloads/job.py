"""A job: all that a worker needs to make one trace, and the key by which a sweep finds that trace again."""

import datetime
import functools
import hashlib
import importlib.metadata
import json
import site
from dataclasses import dataclass
from pathlib import Path

from tirx_cuda.arch import get_arch
from tirx_cuda.workloads import trace
from tirx_cuda.workloads.problem import Case
from tirx_cuda.workloads.solution import Solution
from tirx_cuda.workloads.trace import Correctness, Environment, Evaluation, Performance, Status, Trace
from tirx_cuda.workloads.workload import Dialect, Rule

WAY_OUT = "use --device cpu, smaller sizes with --axis, or fewer --draws"  # from the emulator's slowness
_DRAWS = {Dialect.SOL: 10, Dialect.FLASHINFER: 3}


@dataclass(frozen=True)
class Options:
    """What the jobs of a sweep share."""

    device: str | None = None  # None, until a sweep settles it: a GPU if there is one, else the emulator
    arch: str | None = None
    draws: int | None = None  # None: as many as the dialect makes
    time_limit: float = 300  # seconds
    solution: Solution | None = None  # None: compile the reference
    solution_file: Path | None = None
    gpus: tuple[str, ...] = ()  # the kinds of GPU that may run it
    rule: Rule = Rule.STRICT
    estimate_for: str | None = None  # a GPU's name
    matches: Path | None = None  # a Python file of the user's own

    def __post_init__(self) -> None:
        if self.arch is not None:
            get_arch(self.arch)

    @property
    def folder(self) -> Path:
        """From which a record names the files that its job read."""
        return self.solution_file.parent if self.solution_file else Path("/")


@dataclass(frozen=True)
class Job:
    case: Case
    options: Options

    @property
    def draws(self) -> int:
        return self.options.draws or _DRAWS[self.case.dialect]

    @property
    def label(self) -> str:
        return label(self.case.definition.name, self.case.workload.axes)

    @property
    def keys(self) -> tuple[str, str]:
        """That of any record but a timeout, and that of a timeout, which another limit must try again."""
        return self._digest, f"{self._digest}/{self.options.time_limit:g}s"

    def record(
        self,
        status: Status,
        log: str = "",
        correctness: Correctness | None = None,
        performance: Performance | None = None,
        hardware: str | None = None,
    ) -> Trace:
        options = self.options
        if self.case.dialect != Dialect.SOL and status in (Status.INVALID_REFERENCE, Status.REWARD_HACK):
            status = Status.RUNTIME_ERROR
        places: dict[str | None, str] = {"emulator": trace.EMULATOR, "cuda": " or ".join(options.gpus)}
        libs = _versions() | {
            trace.FORMAT_KEY: trace.FORMAT,
            trace.JOB_KEY: self.keys[status == Status.TIMEOUT],
        }
        return Trace(
            definition=self.case.definition.name,
            workload=self.case.workload.as_recorded(),
            solution=options.solution.name if options.solution else "tirx-cuda",
            evaluation=Evaluation(
                status=status,
                environment=Environment(
                    hardware=hardware or places.get(options.device, trace.CPU), libs=libs
                ),
                timestamp=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
                log=log.encode(errors="replace").decode(),
                correctness=correctness,
                performance=performance,
            ),
        )

    @functools.cached_property
    def _digest(self) -> str:
        case, options = self.case, self.options
        blobs = {name: (path.stat().st_size, path.stat().st_mtime) for name, path in case.blobs.items()}
        models = [
            model and model.model_dump() for model in (case.definition, case.workload, options.solution)
        ]
        settings = [case.dialect, options.device, options.arch, options.gpus, self.draws, options.rule]
        settings += [options.estimate_for, str(options.matches)]
        return hashlib.sha256(json.dumps([models, blobs, settings, _installation()]).encode()).hexdigest()[
            :32
        ]


def label(name: str, axes: dict[str, int]) -> str:
    return " ".join([name, *(f"{axis}={size}" for axis, size in axes.items())])


@functools.cache
def _installation() -> str:
    """The versions of all packages, and our own source, which a checkout changes under one version."""
    folders = [*site.getsitepackages(), site.getusersitepackages()]
    packages = sorted(path.name for folder in folders for path in Path(folder).glob("*.dist-info"))
    ours = [path.read_bytes() for path in sorted(Path(__file__).parent.parent.rglob("*.py"))]
    return hashlib.sha256(b"\0".join([repr([packages, _versions()]).encode(), *ours])).hexdigest()


@functools.cache
def _versions() -> dict[str, str]:
    return {name: importlib.metadata.version(name) for name in ("tirx-cuda", "apache-tvm", "torch")}
