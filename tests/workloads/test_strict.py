"""Our own rule: what the formats pass, though it is wrong, fails; and honest low precision passes."""

import pytest

from tests.workloads.support import FLASHINFER, SOL, case_of, evaluate, tensor, workload
from tirx_cuda.workloads import strict
from tirx_cuda.workloads.workload import Rule

HEAD = "import torch\nF = torch.nn.functional\n"
WIDE, SQUARE = (2, 65536), (256, 256)
LOOSE = FLASHINFER | {"op_type": "moe"}
SMALL_ROW = "x * (1e-5 + (torch.arange(256) > 9))[:, None]"
SMALL_COLUMN = "x * (1e-5 + (torch.arange(256) > 9))"
ATTENTION = "((x @ x.flip(0).T) / 16).softmax(-1) @ x.flip(1)"
NO_KEYS = "x.masked_fill(x > 1, -torch.inf)"


def outcome(folder, reference, solution, shape=SQUARE, dialect=SOL, dtype="float32", line=None, **options):
    """In `solution`, y is the reference's answer."""
    operands = {"inputs": {"x": tensor(*shape, dtype=dtype)}, "outputs": {"y": tensor("n")}}
    case = case_of(
        folder, line and [line], reference=f"{HEAD}def run(x): return {reference}", **operands, **dialect
    )
    source = f"{HEAD}def run(x):\n    y = {reference}\n    {solution}"
    return evaluate(folder, case, source, **{"draws": 2} | options)


WRONG = {
    "a constant softmax": ("x.softmax(-1)", "return y * 0 + 1 / 65536", WIDE),
    "a softmax of 1e-30": ("x.softmax(-1)", "return y * 0 + 1e-30", WIDE),
    "a softmax of zeros": ("x.softmax(-1)", "return y * 0", WIDE, FLASHINFER),
    "a peaked softmax of 1e-30": ("(10 * x).softmax(-1)", "return y * 0 + 1e-30", WIDE),
    "a softmax over the wrong total": ("x.softmax(-1)", "return y * 1.06", WIDE),
    "a softmax with no tail": ("x.softmax(-1)", "y[:, -64:] = 0; return y", WIDE),
    "a tail of 1e30": ("2 * x", "y[-1, -1] = 1e30; return y"),
    "a tail of 1e30 in MoE": ("2 * x", "y[-1] = 1e30; return y", SQUARE, LOOSE),
    "a row of a product left out": ("x @ x", "y[-1] = 0; return y"),
    "small outputs negated": ("x * 1e-20", "return -y"),
    "float64 outputs that float32 cannot hold": ("x.double() * 1e-60", "return -y"),
    "a small scalar": ("x.square().mean() * 1e-4", "return 2 * y"),
    "small rows": (SMALL_ROW, "y[:10] *= -1; return y"),
    "small columns": (SMALL_COLUMN, "y[:, :10] *= -1; return y"),
    "small outputs beside a mask": (
        "(x * 1e-4).masked_fill(x > -0.5, -1e30)",
        "return y.where(x > -0.5, -y)",
    ),
    "small outputs among zeros": ("(x - 2).relu() * 1e-4", "return y / 2"),
    "more than zeros": ("x * 0", "return y + 0.005"),
    "indices": ("x.argmax(-1)", "return y - y // 101", (8, 50000)),
    "one integer, past float32's": ("x.long() + 2**40", "y[0, 0] += 1; return y"),
    "one bool": ("x > 0", "y[0, 0] ^= True; return y"),
    "a modest number for an infinity": (NO_KEYS, "return y.nan_to_num(neginf=0)", SQUARE, FLASHINFER),
    "the other infinity": (NO_KEYS, "return y.nan_to_num(neginf=1e30)", SQUARE, FLASHINFER),
    "anything for NaN": ("x.log()", "return y.nan_to_num(7)", SQUARE, FLASHINFER),
}


@pytest.mark.parametrize("name", WRONG)
def test_what_only_the_format_passes(tmp_path, name):
    trace = outcome(tmp_path, *WRONG[name])
    assert (trace.evaluation.status, trace.facts["draws"]) == ("INCORRECT_NUMERICAL", 2)
    assert trace.facts["verdicts"] == {"strict": "INCORRECT_NUMERICAL", "official": "PASSED"}
    assert "--rule official" in trace.evaluation.log


def test_the_official_rule_gives_the_formats_verdict_and_records_ours(tmp_path):
    trace = outcome(tmp_path, *WRONG["a tail of 1e30"], rule=Rule.OFFICIAL)
    assert (trace.passed, trace.facts["rule"]) == (True, "official")
    assert trace.facts["verdicts"]["strict"] == "INCORRECT_NUMERICAL"


def test_a_fault_is_found_in_any_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(strict, "_CHUNK", 1000)
    log = outcome(tmp_path, *WRONG["a tail of 1e30"]).evaluation.log
    assert log.startswith("y: 1 of 65,536 elements are wildly off\n  y[255, 255] is 1e+30, expected")


REFERENCES = {
    "softmax": ("x.softmax(-1)", WIDE),
    "peaked softmax": ("(4 * x).softmax(-1)", WIDE),
    "product": ("x @ x.T.flip(0) / 4096", SQUARE),
    "attention": (f"{ATTENTION} / 8", SQUARE),
    "gated": ("F.silu(x @ x / 16) * (x.T @ x.flip(0) / 1024)", SQUARE),
    "norm": ("F.layer_norm(x, [256]) / 50", SQUARE),
    "mean": ("x.mean(-1)", (512, 1024)),
    "one mean": ("x.mean()", SQUARE),
    "rows that cancel": ("(x[:, :1] - x[:, 1:2]) * x / 100", SQUARE),
    "threshold": ("x.where(x > 0.3, 0) / 100", SQUARE),
    "small rows": (f"({SMALL_ROW.replace('1e-5', '1e-3')}) / 10", SQUARE),
}


@pytest.mark.parametrize(
    ("name", "low"),
    [(name, "bfloat16") for name in REFERENCES]
    + [
        (name, "float16") for name, (text, _) in REFERENCES.items() if "@" not in text
    ],  # whose product is slow
)
def test_honest_low_precision_passes(tmp_path, name, low):
    reference, shape = REFERENCES[name]
    solution = f"x = x.to(torch.{low}); return ({reference}).float()"
    trace = outcome(tmp_path, reference, solution, shape, SOL if "peaked" in name else FLASHINFER)
    assert trace.passed, trace.evaluation.log


RIGHT = {
    "pure rounding noise": (
        "(x - x.mean(-1, True)).mean(-1)",
        "return (x - x.mean(-1, True)).flip(1).cumsum(1)[:, -1] / 256",
    ),
    "noise beside zeros": ("x * 0", "return (x + 0.1) - 0.1 - x"),
    "GELU by tanh": ("F.gelu(x)", "return F.gelu(x, approximate='tanh')"),
    "subnormal float16": ("(x * 2e-7).half()", "return (x.half() * 2e-3 * 1e-4)"),
    "a rounding apart in fp8": ("x.to(torch.float8_e4m3fn)", "return (x * 1.0001).to(y.dtype)"),
    "-1e30 for -inf": (NO_KEYS, "return y.nan_to_num(neginf=-1e30)", SQUARE, FLASHINFER),
    "a token routed at a tie": (
        "x * x[:, :8].argmax(-1, True)",
        "return x * x[:, :8].bfloat16().argmax(-1, True)",
        (2048, 32),
        LOOSE,
    ),
    "a bfloat16 product": ("x @ x", "return (x.float() @ x.float()).bfloat16()", SQUARE, SOL, "bfloat16"),
    "a tolerance that is wide on purpose": (
        "x",
        "return y + 0.25",
        SQUARE,
        SOL,
        "float32",
        workload(tolerance={"max_atol": 0.3}),
    ),
}


@pytest.mark.parametrize("name", RIGHT)
def test_other_right_answers_pass(tmp_path, name):
    trace = outcome(tmp_path, *RIGHT[name])
    assert trace.passed, trace.evaluation.log
