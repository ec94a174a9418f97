"""Solutions, right and wrong, in the harness."""

import contextlib
import itertools
import json
import math
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from tests.support import ROOT
from tests.workloads.support import (
    DOUBLE,
    FLASHINFER,
    case_of,
    cli,
    evaluate,
    scalar,
    tensor,
    workload,
    write_solution,
)
from tirx_cuda.workloads import costs, functions, timing
from tirx_cuda.workloads.problem import Problem
from tirx_cuda.workloads.workload import Dialect, Rule

SOFTMAX = ROOT / "python" / "problems" / "scaled_softmax"


@pytest.mark.parametrize(
    "source",
    [
        DOUBLE,
        "def run(x, y): torch.add(x, x, out=y)",
        "def run(y, x): y.copy_(x + x)",
        "def run(other, unused=1): return [other + other]",
        "def run(x): return {'y': (2 * x).numpy()}",
        "import tirx_cuda as tc\nrun = tc.compile(lambda x: torch.empty_like(x).copy_(x + x), 'interpreter')",
    ],
)
def test_ways_to_be_right(tmp_path, source):
    trace = evaluate(tmp_path, case_of(tmp_path), source)
    assert trace.passed, trace.evaluation.log
    assert (trace.solution, trace.facts["draws"], trace.facts["bytes"]) == ("mine", 10, 64)


WRONG = {
    "writes nothing": ("def run(x, y): pass", "INCORRECT_NUMERICAL", "8 of 8 elements are not finite"),
    "writes most": ("def run(x, y): y[1:] = 2 * x[1:]", "INCORRECT_NUMERICAL", "y[0] is nan"),
    "returns the reference's freed memory": (
        "def run(x):\n 2 * x\n return torch.empty_like(x)",
        "INCORRECT_NUMERICAL",
        "8 of 8 elements are not finite",
    ),
    "zeroes its input": (
        "def run(x):\n y = 2 * x\n x.zero_()\n return y",
        "REWARD_HACK",
        "changed its input x",
    ),
    "works in place": ("def run(x): return x.mul_(2)", "REWARD_HACK", "changed its input x"),
    "remembers": (
        "seen = []\ndef run(x):\n torch.manual_seed(200)\n seen.append(2 * x)\n return seen[0]",
        "INCORRECT_NUMERICAL",
        "elements differ",
    ),
    "stops once it is timed": (
        "calls = []\ndef run(x):\n calls.append(1)\n return 2 * x if len(calls) <= 10 else x",
        "INCORRECT_NUMERICAL",
        "elements differ",
    ),
    "shape": ("def run(x): return 2 * x[None]", "INCORRECT_SHAPE", "y has shape [1, 8]"),
    "dtype": ("def run(x): return 2 * x.double()", "INCORRECT_DTYPE", "y is torch.float64"),
    "too many": ("def run(x): return x, x", "INCORRECT_SHAPE", "returned 2 outputs, not 1"),
    "not a tensor": ("def run(x): return 'y'", "RUNTIME_ERROR", "returned a str as y"),
    "raises": ("def run(x):\n return 1 / 0", "RUNTIME_ERROR", "mine.py:3: ZeroDivisionError"),
    "exits": ("def run(x): raise SystemExit", "RUNTIME_ERROR", "SystemExit"),
    "no run": ("", "COMPILE_ERROR", "must define a function `run`"),
    "syntax": ("def run(x)", "COMPILE_ERROR", "SyntaxError"),
}


@pytest.mark.parametrize("name", WRONG)
def test_ways_to_be_wrong_and_none_has_a_time(tmp_path, name):
    source, status, log = WRONG[name]
    evaluation = evaluate(tmp_path, case_of(tmp_path), source, device="cpu").evaluation
    assert (evaluation.status, evaluation.performance) == (status, None)
    assert log in evaluation.log


@pytest.mark.parametrize(
    ("dtype", "value"), [("bool", "False"), ("bool", "True"), ("int8", "-128"), ("int32", "-1")]
)
def test_poison_is_never_the_answer(tmp_path, dtype, value):
    reference = f"import torch\ndef run(x): return torch.full([8], {value}, dtype=torch.{dtype})"
    case = case_of(tmp_path, reference=reference, outputs={"y": tensor("n", dtype=dtype)})
    assert evaluate(tmp_path, case, "def run(x, y): pass").evaluation.status == "INCORRECT_NUMERICAL"


def test_flashinfer_records_keep_to_flashinfers_fields(tmp_path):
    case = case_of(tmp_path, **FLASHINFER)
    assert evaluate(tmp_path, case, DOUBLE).facts["draws"] == 3
    assert evaluate(tmp_path, case, WRONG["zeroes its input"][0]).evaluation.status == "RUNTIME_ERROR"
    record = json.loads(evaluate(tmp_path, case, WRONG["writes nothing"][0]).model_dump_json())
    assert record["evaluation"]["correctness"]["max_absolute_error"] == "NaN"


def test_a_broken_reference_is_not_the_solutions_fault(tmp_path):
    evaluation = evaluate(tmp_path, case_of(tmp_path, reference="def run(x):\n return z"), DOUBLE).evaluation
    assert evaluation.status == "INVALID_REFERENCE"
    assert evaluation.log.startswith("reference.py:2: NameError")


def test_a_reference_that_writes_to_its_input_lets_the_solution(tmp_path):
    source = "def run(x): return x.mul_(2)"
    assert evaluate(tmp_path, case_of(tmp_path, reference=source), source).passed


def test_the_references_parameters_may_be_in_another_order(tmp_path):
    operands = {"a": tensor("n"), "b": tensor("n")}
    case = case_of(tmp_path, inputs=operands, reference="def run(b, a): return a - b")
    assert evaluate(tmp_path, case, "def run(p, q): return p - q").passed


def test_no_elements_no_tensors_and_scalar_outputs(tmp_path):
    assert evaluate(tmp_path, case_of(tmp_path, [workload(0)]), DOUBLE).passed
    line = workload(inputs={"x": {"type": "scalar", "value": 3}})
    case = case_of(tmp_path, [line], inputs={"x": scalar("int32")}, outputs={"y": scalar("int32")})
    assert evaluate(tmp_path, case, "def run(x): return 6").passed
    assert not evaluate(tmp_path, case, "def run(x): return 7").passed


def test_custom_inputs(tmp_path):
    def outcome(made):
        reference = f"import torch\ndef make(values, device): return {made}\ndef run(x, k): return x * k"
        line = workload(inputs={"x": {"type": "custom"}, "k": {"type": "scalar", "value": 3}})
        operands = {"x": tensor("n"), "k": scalar()}
        case = case_of(
            tmp_path, [line], inputs=operands, reference=reference, custom_inputs_entrypoint="make"
        )
        return evaluate(tmp_path, case, "def run(x, k): return torch.full([8], 9.0)").evaluation

    assert outcome("{'x': torch.full([values['n']], values['k'], device=device)}").status == "PASSED"
    assert outcome("{}").log == "make must return a dict that holds 'x'"
    assert "input x is torch.float32 [2], but the definition says" in outcome("{'x': torch.ones(2)}").log


def test_safetensors_inputs(tmp_path):
    line = workload(2, inputs={"x": {"type": "safetensors", "path": "x.safetensors", "tensor_key": "k"}})
    source = "def run(x): return torch.tensor([6.0, 8.0])"
    assert "there is no x.safetensors" in evaluate(tmp_path, case_of(tmp_path, [line]), source).evaluation.log
    save_file({"k": torch.tensor([3.0, 4.0])}, tmp_path / "x.safetensors")
    assert evaluate(tmp_path, case_of(tmp_path, [line]), source).passed


def test_tensors_too_large_for_the_machine_are_never_made(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda _: 1 << 15)  # 1 GiB
    log = evaluate(tmp_path, case_of(tmp_path, [workload(1 << 34)]), DOUBLE).evaluation.log
    assert log.startswith("the tensors take 128.0 GiB, over a third of this device's 1 GiB")


def test_a_solution_record(tmp_path):
    sources = {
        "pkg/main.py": "from . import near\nimport far\ndef go(x, y): y.copy_(x * near.TWO * far.ONE)",
        "pkg/near.py": "TWO = 2",
        "far.py": "ONE = 1",
    }
    record = {
        "name": "theirs",
        "definition": "double",
        "spec": {"languages": ["pytorch"], "entry_point": "pkg/main.py::go"},
        "sources": [{"path": path, "content": content} for path, content in sources.items()],
    }
    (tmp_path / "record.json").write_text(json.dumps(record))
    trace = evaluate(tmp_path, case_of(tmp_path), tmp_path / "record.json")
    assert (trace.solution, trace.evaluation.log, trace.passed) == ("theirs", "", True)


def test_a_python_file_may_have_its_suffix_in_capitals(tmp_path):
    (path := tmp_path / "MINE.PY").write_text(DOUBLE)
    assert evaluate(tmp_path, case_of(tmp_path), path, draws=1).passed


def test_the_cpu_is_timed_and_named(tmp_path):
    evaluation = evaluate(tmp_path, case_of(tmp_path), DOUBLE, device="cpu").evaluation
    times = evaluation.performance
    assert evaluation.environment.hardware == "CPU"
    assert times.speedup_factor == times.reference_latency_ms / times.latency_ms


@pytest.mark.parametrize("device", ["emulator", "cpu"])
def test_an_emulated_kernel_is_never_timed(tmp_path, device):
    case = Problem(SOFTMAX / "definition.json").cases({})[0]
    trace = evaluate(tmp_path, case, SOFTMAX / "solution.py", device=device, draws=1)
    assert (trace.passed, trace.facts["launches"]) == (True, 1)
    assert trace.evaluation.environment.hardware == "tirx-cuda emulator"
    assert set(trace.evaluation.performance.model_dump().values()) == {0}


def test_a_kernel_may_be_the_solution_itself(tmp_path):
    source = (SOFTMAX / "solution.py").read_text() + "run = kernel"
    assert evaluate(tmp_path, Problem(SOFTMAX / "definition.json").cases({})[0], source, draws=1).passed


def test_the_sanitizers_guard_a_solution(tmp_path):
    source = (SOFTMAX / "solution.py").read_text().replace("T.cta_id([rows])", "T.cta_id([rows + 1])")
    case = Problem(SOFTMAX / "definition.json").cases({})[0]
    evaluation = evaluate(tmp_path, case, write_solution(tmp_path, source)).evaluation
    assert evaluation.status == "RUNTIME_ERROR"
    assert "out-of-bounds" in evaluation.log


def test_the_bound_counts_the_references_products(tmp_path):
    source = "def run(x): return x @ x"
    case = case_of(
        tmp_path, inputs={"x": tensor("n", "n")}, outputs={"y": tensor("n", "n")}, reference=source
    )
    facts = evaluate(tmp_path, case, source, arch="sm_80").facts
    assert (facts["flops"], facts["bytes"]) == (2 * 8**3, 2 * 8 * 8 * 4)
    assert facts["bound_us"] == pytest.approx(512 / 2039e3)


def test_every_attention_op_is_counted_with_shared_key_heads():
    counter, q, k = costs.flop_counter(), torch.empty(2, 8, 16, 32), torch.empty(2, 2, 64, 32)
    ops = [op for op in counter.flop_registry if "scaled_dot" in str(op) and "backward" not in str(op)]
    formulas = [counter.flop_registry[op] for op in ops]
    assert len(ops) == 5
    assert {formula(q, k, k, out_val=q) for formula in formulas} == {2 * 2 * (2 * 8) * 16 * 64 * 32}


REMEMBERING = """
seen = []

def run(x):
    assert not any(x.equal(old) for old in seen), "it could have remembered this"
    seen.append(x.clone())
    return 2 * x
"""


@pytest.mark.parametrize("dialect", [{}, FLASHINFER])
def test_no_timed_call_has_the_values_of_another(tmp_path, dialect):
    trace = evaluate(tmp_path, case_of(tmp_path, **dialect), REMEMBERING, device="cpu")
    assert trace.times.latency_ms, trace.evaluation.log


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_inputs_from_a_file_are_scaled_for_each_timed_call_or_else_not_timed(tmp_path, dtype):
    save_file({"k": torch.tensor([3.5, 4.0]).to(getattr(torch, dtype))}, tmp_path / "x.safetensors")
    line = workload(2, inputs={"x": {"type": "safetensors", "path": "x.safetensors", "tensor_key": "k"}})
    case = case_of(tmp_path, [line], inputs={"x": tensor("n", dtype=dtype)})
    trace = evaluate(tmp_path, case, REMEMBERING, device="cpu", draws=1)
    assert trace.passed
    assert bool(trace.times.latency_ms) == (dtype == "float32") == ("not timed" not in trace.evaluation.log)


def test_the_fastest_timed_call_is_checked(tmp_path, monkeypatch):
    """Of the solution's timed calls only the fifth is wrong, and the clock says that it is the fastest."""
    ticks = itertools.chain([2] * 8, [1], itertools.repeat(2))
    monkeypatch.setattr(timing, "_cpu_clock", lambda call: (next(ticks), call()))
    source = "calls = []\ndef run(x):\n calls.append(1)\n return x if len(calls) == 6 else 2 * x"
    evaluation = evaluate(tmp_path, case_of(tmp_path), source, device="cpu", draws=1).evaluation
    assert (evaluation.status, evaluation.performance) == ("INCORRECT_NUMERICAL", None)


def test_an_untimed_record_has_a_latency_that_flashinfers_scores_take(tmp_path):
    trace = evaluate(tmp_path, case_of(tmp_path, **FLASHINFER), DOUBLE)
    assert float(json.loads(trace.line())["evaluation"]["performance"]["latency_ms"]) == math.inf
    assert (trace.times.latency_ms, trace.gpu_time_us) == (0, None)


def test_a_record_with_custom_inputs_names_no_other_kind(tmp_path):
    reference = "import torch\ndef make(v, d): return {'x': torch.randn(8)}\ndef run(x, k): return x * k"
    operands, line = {"x": tensor("n"), "k": scalar()}, workload(inputs={"x": {"type": "custom"}})
    case = case_of(tmp_path, [line], inputs=operands, reference=reference, custom_inputs_entrypoint="make")
    trace = evaluate(tmp_path, case, "def run(x, k): return x / 2")
    assert (trace.passed, list(trace.workload.inputs)) == (True, ["x"])
    assert trace.facts["inputs"] == {"k": {"type": "scalar", "value": 0.5}}


def test_inputs_must_meet_the_constraints(tmp_path):
    case = case_of(tmp_path, constraints=["n % 4 == 0", "prose is fine", "x.min().item() > 0"])
    assert "break the constraint `x.min().item() > 0`" in evaluate(tmp_path, case, DOUBLE).evaluation.log
    assert evaluate(tmp_path, case, DOUBLE, rule=Rule.OFFICIAL).passed


@pytest.mark.parametrize(("dialect", "milliseconds"), [(Dialect.SOL, 1), (Dialect.FLASHINFER, 3)])
def test_gpu_timing_follows_the_dialect(tmp_path, monkeypatch, dialect, milliseconds):
    """With CPU tensors, and a stand-in for the clock."""
    drawn, addresses = [], []
    ticks = (time for time in (1, 2, 6) for _ in range(100))

    def draws():
        while True:
            drawn.append(torch.randn(3, 5).T)
            yield {"x": drawn[-1], "s": 2}

    def run(given, scale):
        assert (given.equal(drawn[-1]), given.stride(), scale) == (True, (1, 5), 2)
        addresses.append(given.data_ptr())
        return given

    monkeypatch.setattr(timing, "_gpu_clock", lambda _: lambda call: (next(ticks), call()))
    ours, theirs = (functions.Function(f, case_of(tmp_path).definition, tmp_path) for f in (run, torch.mul))
    found = timing.measure(ours, theirs, draws(), None, dialect, torch.device("cuda"))
    assert found[:2] == (milliseconds, milliseconds)
    timed = [512 * call for call in range(50)] if dialect == Dialect.SOL else [0] * 150
    assert [address - addresses[10] for address in addresses[10:]] == timed


def test_the_gpus_clock_overwrites_l2_and_spans_every_stream(monkeypatch):
    """With stand-ins for the GPU and for CUPTI's records."""
    kinds, empty, buffers = torch.autograd.DeviceType, torch.empty, []
    spans = [(kinds.CPU, 0, 900), (kinds.CUDA, 120, 400), (kinds.CUDA, 100, 150)]
    events = [SimpleNamespace(device_type=k, time_range=SimpleNamespace(start=a, end=b)) for k, a, b in spans]
    profile = contextlib.nullcontext(SimpleNamespace(events=lambda: events))
    monkeypatch.setattr(torch.profiler, "profile", lambda **_: profile)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(L2_cache_size=50))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda _: None)
    monkeypatch.setattr(torch, "empty", lambda *a, **k: buffers.append(empty(*a, **k).fill_(1)) or buffers[0])
    assert timing._gpu_clock(torch.device("cpu"))(lambda: buffers[0].tolist()) == (0.3, [0] * 100)


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    result = cli(SOFTMAX, "--solution", SOFTMAX / "solution.py", "--max-workloads", 1, "--json")
    evaluation = json.loads(result.stdout)["evaluation"]
    assert evaluation["environment"]["hardware"] == torch.cuda.get_device_name()
    assert evaluation["performance"]["latency_ms"] > 0
