"""A trace: the record of one solution on one workload. It has no field that the formats lack."""

import enum
import json
import math
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from tirx_cuda.errors import Error
from tirx_cuda.workloads.models import FieldError, Model, Sparse
from tirx_cuda.workloads.workload import Dialect, Workload

FORMAT = "1"
# Keys of `environment.libs`, the one open field that every status has.
FORMAT_KEY, JOB_KEY, READS_KEY = "tirx-cuda.format", "tirx-cuda.job", "tirx-cuda.reads"
EMULATOR = "tirx-cuda emulator"
CPU = "CPU"


class Status(enum.StrEnum):
    PASSED = "PASSED"
    INCORRECT_NUMERICAL = "INCORRECT_NUMERICAL"
    INCORRECT_SHAPE = "INCORRECT_SHAPE"
    INCORRECT_DTYPE = "INCORRECT_DTYPE"
    RUNTIME_ERROR = "RUNTIME_ERROR"
    COMPILE_ERROR = "COMPILE_ERROR"
    TIMEOUT = "TIMEOUT"
    INVALID_REFERENCE = "INVALID_REFERENCE"  # SOL only
    REWARD_HACK = "REWARD_HACK"  # SOL only


class Failure(Error):
    """Ends a job with a record that has no results."""

    def __init__(self, status: Status, log: str) -> None:
        super().__init__(status, log)
        self.status, self.log = status, log


class Correctness(Sparse):
    max_absolute_error: float = 0.0
    max_relative_error: float = 0.0
    has_nan: bool | None = None  # SOL only
    has_inf: bool | None = None  # SOL only
    extra: dict[str, Any] | None = None


class Performance(Model):
    """The formats demand it of every record that passed, even one that was not timed."""

    latency_ms: Annotated[float, Field(ge=0)] = 0.0
    reference_latency_ms: float = 0.0
    speedup_factor: float = 0.0

    @classmethod
    def untimed(cls, dialect: Dialect) -> Self:
        """FlashInfer-Bench's scores raise on a latency of zero. An infinite one just never wins."""
        return cls(latency_ms=math.inf if dialect == Dialect.FLASHINFER else 0)


class Environment(Model):
    hardware: str
    libs: dict[str, str] = Field(default_factory=dict)


class Evaluation(Model):
    status: Status
    environment: Environment
    timestamp: str
    log: str = ""
    correctness: Correctness | None = None
    performance: Performance | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for field, statuses in {
            "correctness": (Status.PASSED, Status.INCORRECT_NUMERICAL),
            "performance": (Status.PASSED,),
        }.items():
            if (getattr(self, field) is None) == (self.status in statuses):
                raise FieldError(f"only a record with status {' or '.join(statuses)} has it, and must", field)
        return self


class Trace(Model):
    definition: str
    workload: Workload
    solution: str | None
    evaluation: Evaluation

    def line(self) -> str:
        """In ASCII, which no terminal's encoding or reader's idea of a line can spoil."""
        return json.dumps(json.loads(self.model_dump_json()), separators=(",", ":"))

    def amended(self, **changes: Any) -> Self:
        """With these fields of its evaluation."""
        return self.model_copy(update={"evaluation": self.evaluation.model_copy(update=changes)})

    @property
    def passed(self) -> bool:
        return self.evaluation.status == Status.PASSED

    @property
    def facts(self) -> dict[str, Any]:
        """What we counted: `correctness.extra`."""
        return (self.evaluation.correctness or Correctness()).extra or {}

    @property
    def times(self) -> Performance:
        """All zero where nothing was timed."""
        times = self.evaluation.performance
        return times if times and math.isfinite(times.latency_ms) else Performance()

    @property
    def gpu_time_us(self) -> float | None:
        is_gpu = self.evaluation.environment.hardware not in (EMULATOR, CPU)
        return self.times.latency_ms * 1e3 if is_gpu and self.times.latency_ms else None
