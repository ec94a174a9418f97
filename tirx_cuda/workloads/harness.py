"""One job, inside a worker: make the inputs, run the reference and the candidate, compare, and time."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tirx_cuda import emulator
from tirx_cuda.errors import Error, TraceError
from tirx_cuda.frontends.tracing.function import compile
from tirx_cuda.runtime.gpu import target_arch
from tirx_cuda.tools.roofline import reference_gpu
from tirx_cuda.workloads import comparison, costs, functions, inputs, sampling, timing
from tirx_cuda.workloads.functions import Function, Outputs
from tirx_cuda.workloads.inputs import Values
from tirx_cuda.workloads.job import WAY_OUT, Job
from tirx_cuda.workloads.poison import Poison
from tirx_cuda.workloads.trace import EMULATOR, Failure, Performance, Status, Trace

_ANNOUNCED_SECONDS = 20


def evaluate(job: Job, folder: Path, gpu: int | None = None, note: Callable[[str], None] = print) -> Trace:
    """It runs the problem's code in this process. `folder` is for that code's files."""
    harness = _Harness(job, folder, gpu, note)
    try:
        with torch.no_grad():
            return harness.run()
    except Failure as failure:
        status, log = failure.status, failure.log
    except Exception as error:  # such as running out of memory, or a GPU fault that surfaces late
        status, log = Status.RUNTIME_ERROR, f"{type(error).__name__}: {error}"
    return job.record(status, log.replace(f"{folder}/", ""), hardware=harness.hardware)


class _Harness:
    def __init__(self, job: Job, folder: Path, gpu: int | None, note: Callable[[str], None]) -> None:
        self.job, self.case, self.options, self.folder, self.note = job, job.case, job.options, folder, note
        self.device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self.hardware: str | None = None  # where the job's device does not say it
        self.verdict = comparison.Verdict()
        self.facts: dict[str, Any] = {"dialect": self.case.dialect.value, "launches": None}

    def run(self) -> Trace:
        case, options = self.case, self.options
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            self.hardware = torch.cuda.get_device_name(self.device)
        self.arch = target_arch(options.arch, self.device.index)
        self.reference, self.entry_point = functions.load_reference(case.definition, self.folder)
        if options.solution:
            origin = options.solution_file
            self.candidate = functions.load_solution(case.definition, options.solution, origin, self.folder)
        else:
            self.candidate = self._compiled()
        if not all(self._passes(draw) for draw in range(self.job.draws)):
            return self._record(Status.INCORRECT_NUMERICAL)
        if options.device not in ("cpu", "cuda") or self.hardware == EMULATOR:
            return self._record(Status.PASSED, Performance())
        performance = self._performance()
        if not self._passes(self.job.draws):  # it must still work after all those calls
            return self._record(Status.INCORRECT_NUMERICAL)
        return self._record(Status.PASSED, performance)

    def _compiled(self) -> Function:
        """Plans with no data, so that a refusal comes before any memory is spent."""
        compiled = compile(self.reference.call, self.options.device, self.arch.name)
        examples = (self._draw(0) if inputs.is_custom(self.case) else inputs.without_data(self.case)).values()
        with functions.blaming(Status.INVALID_REFERENCE, self.reference.file):
            try:
                plan = compiled.plan(*examples)
            except Error as error:
                branches = isinstance(error, TraceError) and error.data_dependent
                why = f"the reference branches on data: {error}" if branches else error
                log = f"{why}. To check a kernel of your own against it, use --solution"
                raise Failure(Status.COMPILE_ERROR, log) from error
        self._estimate(plan.static_total_bytes, plan.estimated_element_ops, len(plan.schedule.work_items))
        with functions.blaming(Status.COMPILE_ERROR, self.reference.file):
            has_kernels = self.options.device in ("cuda", "emulator")
            launches = compiled.build(*examples) if has_kernels else plan.schedule.work_items
        self.facts |= {"launches": len(launches), "planned_bytes": plan.static_total_bytes}
        return dataclasses.replace(self.reference, call=compiled, blame=Status.RUNTIME_ERROR)

    def _estimate(self, nbytes: int, operations: int, launches: int = 1) -> None:
        seconds = costs.emulator_seconds(self.case, nbytes, operations, launches) * self.job.draws
        if self.options.device != "emulator" or seconds < min(_ANNOUNCED_SECONDS, self.options.time_limit):
            return
        estimate = f"the emulator would take about {seconds:,.0f} s"
        if seconds > self.options.time_limit and not self.options.solution:  # a solution may not emulate
            raise Failure(Status.TIMEOUT, f"not run: {estimate}; raise --timeout, or {WAY_OUT}")
        self.note(f"{self.job.label}: {estimate}; to save time, {WAY_OUT}")

    def _draw(self, draw: int) -> Values:
        costs.check_memory(self.case, self.device)
        return inputs.make(self.case, self.entry_point, self.device, draw)

    def _passes(self, draw: int) -> bool:
        self.facts["draws"] = draw + 1
        values = self._draw(draw)
        expected, may_change = self._expect(values, is_first=draw == 0)
        given = inputs.copies(values)

        def attempt() -> Outputs:
            with Poison(draw), emulator.record() as launches:
                actual = self.candidate(given, self._destinations(expected))
            if launches or self.options.device == "emulator":
                self.hardware, self.facts["launches"] = EMULATOR, len(launches)
            if self.device.type == "cuda":
                torch.cuda.synchronize()  # every stream, not only torch's
            for name in expected:
                comparison.check_form(name, actual[name], expected[name])
            return actual

        if sampling.applies(self.case):
            [name] = expected
            sampling.compare(name, lambda: attempt()[name].clone(), values, self.verdict)
        else:
            for name, actual in attempt().items():
                comparison.compare(self.case, name, actual, expected[name], self.verdict)
        if spoilt := inputs.changed(values, given) - may_change:
            raise Failure(Status.REWARD_HACK, f"it changed its input {', '.join(sorted(spoilt))}")
        return not self.verdict.complaints

    def _expect(self, values: Values, is_first: bool) -> tuple[Outputs, set[str]]:
        """The reference's outputs, and the inputs that it writes to, as a solution then may."""
        given, counter = inputs.copies(values), costs.flop_counter()
        with counter if is_first else contextlib.nullcontext():
            expected = self.reference(given)
        if is_first:
            nbytes = self.case.definition.nbytes(self.case.axes)
            flops = max(counter.get_total_flops(), sum(y.numel() for y in expected.values()))
            gpu = reference_gpu(self.arch)
            self.facts |= {"bytes": nbytes, "flops": flops, "bound_us": gpu.bound_us(nbytes, flops)}
            self.facts |= {"bound_gpu": gpu.name, "arch": self.arch.name}
            if self.options.solution:
                self._estimate(nbytes, flops)
        return expected, inputs.changed(values, given)

    def _destinations(self, expected: Outputs) -> Outputs | None:
        if not self.candidate.takes_outputs:
            return None
        return {name: torch.empty(y.shape, dtype=y.dtype, device=self.device) for name, y in expected.items()}

    def _performance(self) -> Performance:
        values = self._draw(0)
        expected = self.reference(inputs.copies(values)) if self.candidate.takes_outputs else {}
        outputs = self._destinations(expected) or {}
        ours = timing.milliseconds(self.candidate, values, outputs, self.case.dialect, self.device)
        theirs = timing.milliseconds(self.reference, values, {}, self.case.dialect, self.device)
        return Performance(latency_ms=ours, reference_latency_ms=theirs, speedup_factor=theirs / ours)

    def _record(self, status: Status, performance: Performance | None = None) -> Trace:
        correctness = self.verdict.correctness(self.case.dialect).model_copy(update={"extra": self.facts})
        log = "\n".join(self.verdict.complaints)
        return self.job.record(status, log, correctness, performance, self.hardware)
