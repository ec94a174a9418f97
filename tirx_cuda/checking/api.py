"""`check_intrinsic`, and the scenarios that it runs."""

import importlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tirx_cuda.arch import ARCHS, Arch, get_arch
from tirx_cuda.checking import targets
from tirx_cuda.checking.cases import Case, cases_of
from tirx_cuda.checking.harness import Deviation, Harness
from tirx_cuda.checking.trials import lay_out
from tirx_cuda.errors import ArchError, CheckError
from tirx_cuda.registry.codegen import Codegen
from tirx_cuda.registry.intrinsic import Intrinsic
from tirx_cuda.registry.reference import Scenario
from tirx_cuda.registry.table import CODEGEN_REGISTRY


@dataclass(frozen=True)
class Result:
    """The outcome of a check on one architecture."""

    place: targets.Place
    deviations: list[Deviation]


def check_intrinsic(*intrinsics: Intrinsic | str, archs: Iterable[str] | str | None = None) -> dict[str, str]:
    """Build intrinsics for every architecture that they claim, and hold them to their references.

    Raises `CheckError` at the first disagreement. Otherwise it says, for each architecture, where the code
    ran: "emulator", "cuda" for both that and the GPU present, or "built" if its PTX is the same as on an
    architecture that ran.

    archs: check only these.
    """
    return {name: result.place for name, result in examine(intrinsics, archs, measures=False).items()}


def examine(
    intrinsics: Iterable[Intrinsic | str], archs: Iterable[str] | str | None, measures: bool
) -> dict[str, Result]:
    """`check_intrinsic`, which also finds the largest errors if `measures` is set."""
    codegens = [_codegen(intrinsic) for intrinsic in intrinsics]
    if not codegens:
        raise CheckError("check_intrinsic needs at least one intrinsic")
    names = ARCHS if archs is None else [archs] if isinstance(archs, str) else archs
    wanted = sorted(map(get_arch, names), key=list(ARCHS.values()).index)
    if not wanted:
        raise ArchError("archs is empty; leave it out to check every architecture")
    claims = {codegen: _claimed(codegen, wanted) for codegen in codegens}

    reached: dict[str, set[Arch]] = defaultdict(set)
    places: dict[str, targets.Place] = {}
    deviations: dict[str, list[Deviation]] = defaultdict(list)
    for scenario, subjects, candidates in _scenarios(claims, measures=measures):
        for arch, (place, returned) in targets.run_on_each(scenario, subjects, candidates).items():
            places[arch.name] = max(place, places.get(arch.name, place), key=targets.PLACES.index)
            deviations[arch.name] += returned if isinstance(scenario, Harness) else []
            for name in subjects:
                reached[name].add(arch)
    for codegen, claimed in claims.items():
        if missed := [arch.name for arch in claimed if arch not in reached[codegen.name]]:
            raise CheckError(
                f"{codegen.name} claims {', '.join(missed)}, but no case or scenario of it exists there; "
                "add one, or raise its arch="
            )
    return {name: Result(places[name], deviations[name]) for name in ARCHS if name in places}


def scenarios_of(name: str, arch: Arch) -> list[Scenario]:
    """What `check_intrinsic` would run for one intrinsic on one architecture, without its longest sweeps.

    Some may be a `Harness`.
    """
    return [scenario for scenario, _, _ in _scenarios({_codegen(name): [arch]}, is_thorough=False)]


def _codegen(intrinsic: Intrinsic | str) -> Codegen:
    name = intrinsic.name if isinstance(intrinsic, Intrinsic) else intrinsic
    codegen = CODEGEN_REGISTRY.get(name) if isinstance(name, str) else None
    if codegen is None or (isinstance(intrinsic, Intrinsic) and intrinsic._codegen is not codegen):
        raise CheckError(f"{intrinsic!r} is not a CUDA intrinsic in the registry, nor the name of one")
    if codegen.origin.is_ours:
        importlib.import_module("tirx_cuda.checking.library")
    if not (codegen.references or codegen.scenarios):
        short = codegen.name.rpartition(".")[2]
        raise CheckError(f"{codegen.name} has no reference; add @{short}.reference or @{short}.scenario")
    return codegen


def _claimed(codegen: Codegen, wanted: list[Arch]) -> list[Arch]:
    claimed = [arch for arch in wanted if codegen.exists_on(arch)]
    if not claimed:
        raise ArchError(f"{codegen.name} needs {codegen.arch}, which none of the architectures to check has")
    return claimed


def _scenarios(
    claims: dict[Codegen, list[Arch]], measures: bool = False, is_thorough: bool = True
) -> Iterator[tuple[Scenario, set[str], list[Arch]]]:
    """Each scenario, the ops that it must call, and the architectures to try it on."""
    batches: dict[tuple[Arch, ...], list[Case]] = defaultdict(list)
    owners: dict[Scenario, list[Codegen]] = defaultdict(list)
    for codegen, claimed in claims.items():
        for reference in codegen.references.values():
            for case in cases_of(codegen, reference, claimed):
                batches[tuple(case.functions)].append(case)
        for scenario in codegen.scenarios.values():
            owners[scenario].append(codegen)
    for archs, cases in batches.items():
        for arena in lay_out(cases, is_thorough):
            yield Harness(arena, measures), {trial.case.codegen.name for trial in arena.trials}, list(archs)
    for scenario, codegens in owners.items():
        shared = [arch for arch in claims[codegens[0]] if all(arch in claims[other] for other in codegens)]
        yield scenario, {codegen.name for codegen in codegens}, shared
