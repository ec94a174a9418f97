import json
import textwrap

import pytest

import tirx_cuda as tc
from tests.cli.test_commands import run

HALVES = ["--arg", "float16:512x64", "--arg", "float16:64x256"]


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "model.py"
    text = """
        import torch
        import tirx_cuda as tc

        print("noise from the file")

        def layer(x, w, scale=1.0):
            return (x @ w * scale).softmax(-1)

        def branching(x):
            return x if x.sum() > 0 else -x

        @tc.epilogue
        def biased(accum, bias):
            return accum + bias

        on_cpu, module, three = tc.compile(layer, "cpu"), torch.nn.LayerNorm(8), 3

        def example():
            return {"x": torch.ones(4, 8), "w": torch.ones(8, 2)}
    """
    path.write_text(textwrap.dedent(text))
    return path


def kinds(*args):
    return [item.kind for item in tc.Plan.from_json(run("plan", *args, "--json")).schedule.work_items]


def test_table_json_and_picture(file, tmp_path):
    table = run("plan", f"{file}:layer", *HALVES, "--arg", "0.5", "-o", tmp_path / "plan.dot")
    assert all(word in table for word in ("dot_general", "row_pipeline", "work items: 2"))
    assert "noise" not in table
    assert (tmp_path / "plan.dot").read_text().count("subgraph cluster_") == 2
    product, _ = json.loads(run("plan", f"{file}:layer", *HALVES, "--json"))["schedule"]["work_items"]
    assert product["resources"]["static_write_bytes"] == 512 * 256 * 2


def test_each_kind_of_target(file):
    assert kinds(f"{file}:on_cpu", "--inputs", "example") == ["dot_general", "row_pipeline"]
    assert kinds(f"{file}:module", "--arg", f"float32:{2**40}x8", "--arch", "sm_80") == ["row_pipeline"]
    assert (
        kinds(f"{file}:biased") == kinds(f"{file}:biased", *HALVES, "--arg", "float32:256") == ["dot_general"]
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("", [], "FILE:FUNCTION"),
        ("missing", [], "no function called missing"),
        ("three", [], "no function called three"),
        ("layer", [], "--arg float16:8x64"),
        ("layer", ["--inputs", "missing"], "no function called missing"),
        ("layer", ["--inputs", "example", "--arg", "1"], "not both"),
        ("layer", ["--arg", "float17:8"], "DTYPE:SIZES"),
        ("layer", ["--arg", f"float16:{2**70}"], "DTYPE:SIZES"),
        ("layer", ["--arg", "float16:8x3", "--arg", "float16:4x8"], "model.py:8"),
        ("layer", [*HALVES, "--device", "tpu"], "no device 'tpu'"),
        ("layer", [*HALVES, "--arch", "sm_1"], "sm_1"),
        ("layer", [*HALVES, "-o", "plan.docx"], "cannot draw"),
        ("branching", ["--arg", "float32:3"], "model.py:11: cannot compile"),
        ("biased", [*HALVES, *["--arg", "1"] * 2], "at most 3"),
    ],
)
def test_bad_input(file, name, options, message):
    assert message in run("plan", f"{file}:{name}", *options, code=2)
