"""One job, inside a worker: make the inputs, run the reference and the candidate, compare, and time."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import tirx_cuda
from tirx_cuda import emulator
from tirx_cuda.errors import Error, TraceError
from tirx_cuda.frontends.tracing.function import compile
from tirx_cuda.runtime.gpu import target_arch
from tirx_cuda.timing.gpus import get_gpu
from tirx_cuda.tools import roofline, user_files
from tirx_cuda.workloads import (
    comparison,
    costs,
    functions,
    inputs,
    matches,
    matching,
    sampling,
    strict,
    timing,
)
from tirx_cuda.workloads.functions import Function, Outputs
from tirx_cuda.workloads.inputs import Values
from tirx_cuda.workloads.job import WAY_OUT, Job
from tirx_cuda.workloads.poison import Poison
from tirx_cuda.workloads.trace import EMULATOR, Failure, Performance, Status, Trace
from tirx_cuda.workloads.workload import Rule

_ANNOUNCED_SECONDS = 20
_RESCALING = 2**-8  # for each timed call; enough to change a bfloat16


def evaluate(job: Job, folder: Path, gpu: int | None = None, note: Callable[[str], None] = print) -> Trace:
    """It runs the problem's code in this process. `folder` is for that code's files."""
    harness = _Harness(job, folder, gpu, note, may_match=True)
    trace = harness.attempt()
    if trace.passed or not harness.uses_library:
        return trace
    compiled = _Harness(job, folder, gpu, note, may_match=False).attempt()
    return compiled if compiled.passed else trace


class _Harness:
    def __init__(
        self, job: Job, folder: Path, gpu: int | None, note: Callable[[str], None], may_match: bool
    ) -> None:
        self.job, self.case, self.options, self.folder, self.note = job, job.case, job.options, folder, note
        self.may_match, self.uses_library = may_match, False
        self.device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        self.hardware: str | None = None  # where the job's device does not say it
        self.verdict = comparison.Verdict()
        self.remarks: list[str] = []
        self.facts: dict[str, Any] = {"dialect": self.case.dialect.value, "launches": None}

    def attempt(self) -> Trace:
        try:
            with torch.no_grad():
                return self._run()
        except Failure as failure:
            status, log = failure.status, failure.log
        except Exception as error:  # such as running out of memory, or a GPU fault that surfaces late
            status, log = Status.RUNTIME_ERROR, f"{type(error).__name__}: {error}"
        log = f"with the library's {self.facts['solver']}: {log}" if self.uses_library else log
        return self.job.record(status, log.replace(f"{self.folder}/", ""), hardware=self.hardware)

    def _run(self) -> Trace:
        case, options = self.case, self.options
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            self.hardware = torch.cuda.get_device_name(self.device)
        self.arch = target_arch(options.arch, self.device.index)
        self.reference, self.entry_point = functions.load_reference(case.definition, self.folder)
        theirs = self._users_matches()
        self.match = matching.find(case, [*theirs, *vars(matches).values()])
        if self.match and (missing := inputs.missing(case)):
            self.remarks.append(f"drawn, since their files are missing: {', '.join(missing)}")
        if options.solution:
            origin = options.solution_file
            self.candidate = functions.load_solution(case.definition, options.solution, origin, self.folder)
        elif self.match and self.may_match and options.device in ("cuda", "emulator"):
            self.candidate = self._from_library(self.match)
        else:
            self.candidate = self._compiled()
        for draw in range(self.job.draws):
            if not self.verdict.complaints:  # a fault by our rule alone leaves the format's verdict open
                self._check(draw)
        if options.estimate_for and self._passes(options.rule):
            self._estimate_time(options.estimate_for)
        performance = Performance.untimed(case.dialect)
        if self._passes(options.rule) and options.device in ("cpu", "cuda") and self.hardware != EMULATOR:
            try:
                performance = self._performance()
            except timing.Untimed as reason:
                self.remarks.append(f"not timed: {reason}")
        return self._record(performance)

    def _passes(self, rule: Rule) -> bool:
        return not (self.verdict.complaints or (rule == Rule.STRICT and self.verdict.objections))

    def _users_matches(self) -> Iterable[Any]:
        if not (path := self.options.matches):
            return ()
        with functions.blaming(Status.COMPILE_ERROR, path):
            return user_files.load(path).values()

    def _from_library(self, match: matching.Match) -> Function:
        """Builds with no data, so that a refusal comes before any memory is spent."""
        self.uses_library, self.facts["solver"] = True, match.op
        function = functions.of_match(self.case, match, self.arch.name)
        self.facts["launches"] = len(functions.kernels_of(function, inputs.without_data(self.case)))
        return function

    def _ask(self, helper: matching.Helper, values: Values) -> Mapping[str, Any]:
        return matching.call(helper, self.case, values, self.arch.name)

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
                if self.match:
                    log += f". On the devices cuda and emulator, the library's {self.match.op} solves it"
                raise Failure(Status.COMPILE_ERROR, log) from error
        self._estimate(plan.static_total_bytes, plan.estimated_element_ops, len(plan.schedule.work_items))
        with functions.blaming(Status.COMPILE_ERROR, self.reference.file):
            has_kernels = self.options.device in ("cuda", "emulator")
            launches = compiled.build(*examples) if has_kernels else plan.schedule.work_items
        self.facts |= {
            "solver": "compiler",
            "launches": len(launches),
            "planned_bytes": plan.static_total_bytes,
        }
        return dataclasses.replace(self.reference, call=compiled, blame=Status.RUNTIME_ERROR)

    def _estimate(self, nbytes: int, operations: int, launches: int = 1) -> None:
        seconds = costs.emulator_seconds(self.case, nbytes, operations, launches) * self.job.draws
        seconds *= sampling.SAMPLES if sampling.applies(self.case) else 1
        if self.options.device != "emulator" or seconds < min(_ANNOUNCED_SECONDS, self.options.time_limit):
            return
        estimate = f"the emulator would take about {seconds:,.0f} s"
        if seconds > self.options.time_limit and not self.options.solution:  # a solution may not emulate
            raise Failure(Status.TIMEOUT, f"not run: {estimate}; raise --timeout, or {WAY_OUT}")
        self.note(f"{self.job.label}: {estimate}; to save time, {WAY_OUT}")

    def _estimate_time(self, gpu: str) -> None:
        """It goes among the facts, and never into the trace's `performance`."""
        candidate = self.candidate
        if not (self.options.solution or self.uses_library):
            candidate = dataclasses.replace(
                candidate, call=compile(self.reference.call, "emulator", self.arch.name)
            )
        try:
            found = tirx_cuda.estimate(candidate, self._draw(0), self._destinations(), gpu=gpu)
            self.facts["estimate"] = found.summary()
            bound = roofline.of(get_gpu(gpu)).bound_us(self.facts["bytes"], self.facts["flops"])
            self.facts["roofline_share"] = bound / found.microseconds
        except (Error, Failure) as error:
            self.remarks.append(f"not estimated: {error.log if isinstance(error, Failure) else error}")

    def _draw(self, draw: int) -> Values:
        costs.check_memory(self.case, self.device)
        valid = functools.partial(self._ask, self.match.draw) if self.match else None
        return inputs.make(self.case, self.entry_point, self.device, draw, valid)

    def _check(self, draw: int) -> None:
        self.facts["draws"] = draw + 1
        values = self._draw(draw)
        if self.options.rule == Rule.STRICT:
            inputs.check_constraints(self.case, values)
        expected, may_change = self._expect(values, is_first=draw == 0)
        given = inputs.copies(values)

        def attempt() -> Outputs:
            with Poison(draw), emulator.record() as launches:
                actual = self.candidate(given, self._destinations())
            if launches or self.options.device == "emulator":
                self.hardware, self.facts["launches"] = EMULATOR, len(launches)
            if self.device.type == "cuda":
                torch.cuda.synchronize()  # every stream, not only torch's
            for name in expected:
                comparison.check_form(name, actual[name], expected[name])
            return actual

        if sampling.applies(self.case):
            [name] = expected
            if self.uses_library:  # the rule itself never looks at the reference
                theirs = inputs.copies(values)
                sampling.compare(name, lambda: self.reference(theirs)[name], values, self.verdict, True)
            if self._passes(self.options.rule):
                sampling.compare(name, lambda: attempt()[name].clone(), values, self.verdict)
        else:
            self._compare(attempt(), expected, values)
        if spoilt := inputs.changed(values, given) - may_change:
            raise Failure(Status.REWARD_HACK, f"it changed its input {', '.join(sorted(spoilt))}")

    def _compare(self, actual: Outputs, expected: Outputs, values: Values) -> None:
        def neighbours(name: str) -> Iterator[torch.Tensor]:
            with contextlib.suppress(Failure):  # the reference may insist on its inputs as they were
                yield from (self.reference(moved)[name] for moved in inputs.rounded(values))

        for name in expected:
            comparison.compare(self.case, name, actual[name], expected[name], self.verdict)
        if self._passes(Rule.STRICT):
            for name, y in expected.items():
                others = functools.partial(neighbours, name)
                self.verdict.objections += strict.objections(self.case, name, actual[name], y, others)

    def _expect(self, values: Values, is_first: bool) -> tuple[Outputs, set[str]]:
        """The reference's outputs, and the inputs that it writes to, as a solution then may."""
        given, counter = inputs.copies(values), costs.flop_counter()
        with counter if is_first else contextlib.nullcontext():
            expected = self.reference(given)
        self.forms = {name: (y.shape, y.dtype) for name, y in expected.items()}
        if is_first:
            nbytes = self.case.definition.nbytes(self.case.axes) - self._unread(values)
            flops = max(counter.get_total_flops(), sum(y.numel() for y in expected.values()))
            gpu = roofline.reference_gpu(self.arch)
            self.facts |= {"bytes": nbytes, "flops": flops, "bound_us": gpu.bound_us(nbytes, flops)}
            self.facts |= {"bound_gpu": gpu.name, "arch": self.arch.name}
            if self.options.solution or self.uses_library:
                self._estimate(nbytes, flops, self.facts["launches"] or 1)
        return expected, inputs.changed(values, given)

    def _unread(self, values: Values) -> int:
        """Bytes, such as those of a cache's other pages."""
        with contextlib.suppress(Error):  # the op refuses these inputs, which a solution may still take
            shares = self._ask(self.match.reads, values) if self.match else {}
            return round(sum(values[name].nbytes * (1 - share) for name, share in shares.items()))
        return 0

    def _destinations(self) -> Outputs | None:
        if not self.candidate.takes_outputs:
            return None
        forms = self.forms.items()
        return {name: torch.empty(shape, dtype=dtype, device=self.device) for name, (shape, dtype) in forms}

    def _performance(self) -> Performance:
        ours, theirs, values, actual = timing.measure(
            self.candidate,
            self.reference,
            self._new_draws(),
            self._destinations(),
            self.case.dialect,
            self.device,
        )
        expected = self.reference(inputs.copies(values))
        for name in expected:
            comparison.check_form(name, actual[name], expected[name])
        if sampling.applies(self.case):  # one sample shows little
            self._check(self.job.draws)
        else:
            self._compare(actual, expected, values)
        return Performance(latency_ms=ours, reference_latency_ms=theirs, speedup_factor=theirs / ours)

    def _new_draws(self) -> Iterator[Values]:
        """Inputs that no call has had. Those that are the same in every draw, as a file's are, are scaled."""
        draws = map(self._draw, itertools.count(self.job.draws + 1))
        first = next(draws)
        if inputs.changed(first, second := next(draws)):
            waiting = [second, first]
            del first, second  # they may be large
            while True:
                yield waiting.pop() if waiting else next(draws)
        if not inputs.changed(first, inputs.rescaled(first, 2)):
            raise timing.Untimed("no input can take new values, so a call could remember its answer")
        yield from (inputs.rescaled(first, 1 - call * _RESCALING) for call in itertools.count(1))

    def _record(self, performance: Performance) -> Trace:
        case, rule, verdict = self.case, self.options.rule, self.verdict
        verdicts = {x.value: Status.PASSED if self._passes(x) else Status.INCORRECT_NUMERICAL for x in Rule}
        facts = self.facts | {"rule": rule.value, "verdicts": {x: y.value for x, y in verdicts.items()}}
        recorded = case.workload.as_recorded().inputs
        if others := {
            name: x.model_dump() for name, x in case.workload.inputs.items() if name not in recorded
        }:
            facts["inputs"] = others
        correctness = verdict.correctness(case.dialect).model_copy(update={"extra": facts})
        if verdict.objections and not verdict.complaints:
            verdict.objections.append(
                "It meets the format's own rule, which is all that --rule official asks."
            )
        if self.uses_library and not self._passes(rule):
            failed = f"the library's {self.facts['solver']} fits its inputs, but not its reference's results"
            (verdict.complaints or verdict.objections).insert(
                0, f"{failed}; to check a kernel of your own, use --solution"
            )
        log = "\n".join([*(verdict.complaints or verdict.objections), *self.remarks])
        timed = performance if self._passes(rule) else None
        return self.job.record(verdicts[rule], log, correctness, timed, self.hardware)
