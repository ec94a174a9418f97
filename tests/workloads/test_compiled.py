"""Problems whose reference is compiled."""

import json

import pytest

from scripts import run_definitions
from tests.support import ROOT
from tests.workloads.support import case_of, check_fields, cli, evaluate, public_problems, tensor, workload
from tirx_cuda.workloads import harness
from tirx_cuda.workloads.problem import Problem

PROBLEMS = ROOT / "python" / "problems"


@pytest.mark.sampled(4)
@pytest.mark.parametrize("device", ["emulator", "cpu", "interpreter"])
@pytest.mark.parametrize("name", ["add_rmsnorm", "linear_gelu", "scaled_softmax"])
def test_our_compiled_problems_are_one_launch(tmp_path, name, device):
    trace = evaluate(
        tmp_path, Problem(PROBLEMS / name / "definition.json").cases({})[0], device=device, draws=1
    )
    assert (trace.evaluation.log, trace.passed, trace.facts["launches"]) == ("", True, 1)
    assert trace.facts["planned_bytes"] == trace.facts["bytes"]
    assert bool(trace.evaluation.performance.latency_ms) == (device == "cpu")


@pytest.mark.slow
def test_the_main_command(tmp_path):
    pytest.importorskip("matplotlib")
    lines = cli(PROBLEMS, "--draws", 1, "--json", "--plot", tmp_path / "a.svg").stdout.splitlines()
    assert len(lines) == 7
    for line in lines:
        check_fields(json.loads(line))
    assert "linear_gelu" in (tmp_path / "a.svg").read_text()


def test_a_wrong_compiler_would_be_caught(tmp_path, monkeypatch):
    compile = harness.compile
    monkeypatch.setattr(harness, "compile", lambda _, *options: compile(lambda x: 3 * x, *options))
    assert (
        evaluate(tmp_path, case_of(tmp_path), device="interpreter").evaluation.status == "INCORRECT_NUMERICAL"
    )


@pytest.mark.parametrize(
    ("body", "status", "start"),
    [
        ("x if x.sum() > 0 else -x", "COMPILE_ERROR", "the reference branches on data: reference.py:1: "),
        ("x.histc(8)", "COMPILE_ERROR", "reference.py:1: cannot compile aten.histc"),
        ("x.nonsense()", "INVALID_REFERENCE", "reference.py:1: AttributeError"),
    ],
)
def test_a_reference_that_does_not_compile_gets_one_line(tmp_path, body, status, start):
    evaluation = evaluate(tmp_path, case_of(tmp_path, reference=f"def run(x): return {body}")).evaluation
    [line] = evaluation.log.splitlines()
    assert (evaluation.status, line[: len(start)]) == (status, start)
    assert ("--solution" in line) == (status == "COMPILE_ERROR")


def test_work_too_large_for_the_emulator_is_not_started(tmp_path):
    square = {"inputs": {"x": tensor("n", "n")}, "outputs": {"y": tensor("n", "n")}}
    case = case_of(tmp_path, [workload(1 << 16)], reference="def run(x): return x @ x", **square)
    evaluation = evaluate(tmp_path, case).evaluation
    assert evaluation.status == "TIMEOUT"
    assert evaluation.log.startswith("not run: the emulator would take about")
    assert "--device cpu" in evaluation.log


def test_long_work_is_announced(tmp_path):
    notes, case = [], case_of(tmp_path)
    assert evaluate(tmp_path, case, draws=1, note=notes.append).passed
    assert not notes
    evaluate(tmp_path, case, "def run(x): return x", draws=1000, note=notes.append)
    [note] = notes
    assert note.startswith("double n=8: the emulator would take about")


def test_names_never_become_code_or_paths(tmp_path):
    name = '../*/ "; #error\n{x}'
    operands = {"inputs": {name: tensor(name + "n")}, "outputs": {name + "y": tensor(name + "n")}}
    line = workload(uuid=name, axes={name + "n": 5})
    case = case_of(tmp_path / "a", [line], name=name, axes={name + "n": {"type": "var"}}, **operands)
    trace = evaluate(tmp_path / "a", case, draws=1)
    assert (trace.passed, trace.definition) == (True, name)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "flashinfer/fused_add_rmsnorm_h2048",
        "flashinfer/gemm_n128_k2048",
        "flashinfer/rope_with_cos_sin_cache_neox_style_d128_rd64",
        "sol-examples/custom_matmul",
        "sol-examples/softmax_h4096",
    ],
)
def test_a_sample_of_the_public_problems(tmp_path, name):
    case = run_definitions.small_case(public_problems() / name / "definition.json")
    assert [is_fine for _, is_fine, _ in run_definitions.build([case])] == [True] * 3
    for device in ("cpu", "emulator"):
        trace = evaluate(tmp_path, case, device=device, draws=1)
        assert trace.passed, trace.evaluation.log


def test_a_public_problem_that_branches_on_data_can_judge_a_solution(tmp_path):
    path = public_problems() / "flashinfer/top_k_top_p_sampling_from_probs_v128256/definition.json"
    case = run_definitions.reduced(Problem(path).cases({"batch_size": 1})[0])
    assert "--solution" in evaluate(tmp_path, case, device="cpu").evaluation.log
    unfiltered = "def run(probs, top_k, top_p): return probs.argmin(-1)"
    assert evaluate(tmp_path, case, unfiltered).evaluation.status == "INCORRECT_NUMERICAL"
