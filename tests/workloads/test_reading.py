import functools
import json
import os
import re

import pytest
import torch
from safetensors.torch import save_file

import tirx_cuda as tc
from tests.workloads.support import (
    FLASHINFER,
    case_of,
    definition,
    public_problems,
    scalar,
    tensor,
    workload,
    write_problem,
)
from tirx_cuda.workloads import expressions, files, layouts
from tirx_cuda.workloads.definition import Definition
from tirx_cuda.workloads.problem import Problem
from tirx_cuda.workloads.solution import load_solution
from tirx_cuda.workloads.workload import Dialect

VAR = {"type": "var"}


def const(value):
    return {"type": "const", "value": value}


def expr(text):
    return {"type": "expr", "expression": text}


def complaint(path, **overrides):
    with pytest.raises(tc.FileError) as raised:
        Problem(path).cases(overrides)
    return str(raised.value)


@pytest.mark.parametrize(
    ("text", "value"),
    [("a / 2 * 4", 10), ("-a // 2 + b", 9), ("-a % b", 7), ("2 ** a", 32), ("0.1 * 30", 3), (" (a) ", 5),
     ("a / 49 * 49", 5), ("16 ** 0.5", 4), ("2**62 + 1", 4611686018427387905), ("odd name", 3)],
)  # fmt: skip
def test_expressions_are_exact(text, value):
    assert expressions.evaluate(text, {"a": 5, "b": 12, "odd name": 3}) == value


@pytest.mark.parametrize(
    ("text", "reason"),
    [("a / 2", "whole number"), ("1 - a", "whole number"), ("a % 0", "zero"), ("9**9**9**9", "range"),
     ("(2**64)**64", "range"), ("1e999", "range"), ("(-a) ** 0.5", "range"), ("len('ab')", "only"),
     ("a.real", "only"), ("a << 2", "only"), ("True", "only"), ("", "only"), ("-" * 300 + "1", "256")],
)  # fmt: skip
def test_expressions_that_are_not_sizes(text, reason):
    with pytest.raises(tc.FileError, match=reason):
        expressions.evaluate(text, {"a": 5})


def test_axes_resolve_in_order_and_dimensions_take_every_form(tmp_path):
    axes = {"half": expr("k // 2"), "n": VAR, "k": const(6), "sum": expr("half + n")}
    case = case_of(tmp_path, axes=axes, inputs={"x": tensor("sum", 2, "3", "k / 2")})
    assert case.axes == {"n": 8, "k": 6, "half": 3, "sum": 11}
    assert case.definition.inputs["x"].sizes(case.axes) == (11, 2, 3, 3)


def test_axes_bind_from_shapes():
    inputs = {"a": tensor("m", "k"), "b": tensor("k", "n")}
    model = Definition(**definition(axes={"m": VAR, "n": VAR, "k": VAR}, inputs=inputs))
    assert model.bind({"a": torch.empty(2, 3).shape, "b": (3, 4)}) == {"m": 2, "k": 3, "n": 4}
    with pytest.raises(tc.Error, match="its k is 5, but 3 elsewhere"):
        model.bind({"a": (2, 3), "b": (5, 4)})
    with pytest.raises(tc.Error, match=r"not \[m, k\]"):
        model.bind({"a": (2,)})


def test_a_reference_may_keep_the_byte_order_mark_of_the_file_that_it_came_from(tmp_path):
    reference = "\ufeffdef run(x): return x  # größe"
    assert case_of(tmp_path, reference=reference).definition.reference == reference


def test_loading_never_runs_the_reference(tmp_path):
    case_of(tmp_path, reference=f"open({str(tmp_path / 'ran')!r}, 'w')\ndef run(x): return x")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "field", "on_line", "reason"),
    [
        ({"outputs": {"x": tensor("n", dtype="int8")}}, "outputs.x", '"x"', "an input has this name"),
        ({"inputs": {"x": tensor("n", "m")}}, "inputs.x.shape.1", '"m"', "'m' is not an axis"),
        ({"inputs": {"x": tensor("n", dtype="f33")}}, "inputs.x.dtype", "f33", "unknown dtype"),
        ({"inputs": {"x": {"dtype": "int8"}}}, "inputs.x.shape", '"x"', "missing"),
        ({"inputs": {"x": tensor(*[1] * 17)}}, "inputs.x.shape", "shape", "at most 16"),
        ({"axes": {"n": const(-1)}}, "axes.n.value", "-1", "greater than or equal to 0"),
        ({"axes": {"n": const(True)}}, "axes.n.value", "true", "not true or false"),
        ({"axes": {"n": {"type": "var "}}}, "axes.n.type", "var ", "'var' or 'expr'; it is 'var '"),
        ({"axes": {"n": {"type": "const"}}}, "axes.n.value", '"n"', "type const needs it"),
        ({"axes": {"n": expr("m"), "m": expr("n")}}, "axes.n.expression", '"m"', "declared before"),
        ({"reference": "def run(x:"}, "reference", "def run", "not valid Python"),
        ({"reference": "x = " + "(" * 5000}, "reference", "(((", "not valid Python"),
        ({"reference": "class A:\n def run(x): pass"}, "reference", "class", "top level"),
        ({"custom_inputs_entrypoint": "make"}, "custom_inputs_entrypoint", "make", "no such function"),
        ({"constraints": ["n > 0", "n >"]}, "constraints.1", '"n >"', "not valid Python"),
    ],
)
def test_a_bad_definition_gets_its_file_line_and_field(tmp_path, changes, field, on_line, reason):
    path = write_problem(tmp_path, **changes)
    line, rest = re.fullmatch(rf"{path}:(\d+): (.*)", complaint(path)).groups()
    assert rest.startswith(f"{field}: ")
    assert reason in rest
    assert on_line in path.read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"axes": {"n": 1.5}}, "axes.n: "),
        ({"axes": {"n": 1, "m": 1}}, "axes.m: the definition has no such axis"),
        ({"axes": {"n": 1, "k": 3}}, "axes.k: the definition makes it 2, not 3"),
        ({"axes": {}}, "axes: no value for n; give a workload, or --axis n=N"),
        ({"axes": {"n": 2**60}}, "axes: the tensors take 2**63 bytes, over the limit"),
        ({"inputs": {"z": {"type": "random"}}}, "inputs.z: the definition has no such input"),
        ({"inputs": {"x": {"type": "scalar", "value": 1}}}, "inputs.x: the definition makes it a tensor"),
        ({"inputs": {"s": {"type": "scalar", "value": 1.5}}}, "inputs.s.value: 1.5 is not of type int32"),
        ({"inputs": {"x": {"type": "custom"}}}, "inputs.x: the definition has no custom_inputs_entrypoint"),
        ({"inputs": {"s": {"type": "scalar", "value": "N/A"}}}, "inputs.s.value: expected a number, true or"),
        ({"tolerance": {"max_atol": -1}}, "tolerance.max_atol: "),
        ({"tolerance": {"max_atol": True}}, "tolerance.max_atol: expected a number, not true or false"),
        ({"tolerance": {"required_matched_ratio": 99}}, "tolerance.required_matched_ratio: "),
    ],
)
def test_so_does_a_bad_workload(tmp_path, changes, message):
    inputs, axes = {"x": tensor("n"), "s": scalar("int32")}, {"n": VAR, "k": const(2)}
    path = write_problem(tmp_path, [workload(), workload(4, **changes)], inputs=inputs, axes=axes)
    assert complaint(path).startswith(f"{tmp_path}/workload.jsonl:2: {message}")


SAVINGS = {
    "mark": lambda values, text: text.encode("utf-8-sig"),
    "crlf": lambda values, text: text.replace("\n", "\r\n").encode(),
    "cr": lambda values, text: text.replace("\n", "\r").encode(),
    "blank lines": lambda values, text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "utf-16": lambda values, text: text.encode("utf-16"),
    "utf-16, no mark": lambda values, text: text.encode("utf-16-be"),
    "array": lambda values, text: json.dumps(values, indent=1).encode(),
    "indented": lambda values, text: "\n".join(json.dumps(v, indent=1) for v in values).encode(),
    "joined": lambda values, text: b"".join(
        json.dumps(v, ensure_ascii=False).encode("utf-8-sig") for v in values
    ),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_files_read_the_same_however_they_were_saved(tmp_path, saving):
    path = write_problem(tmp_path, [workload(1), workload(2)], name="größe")
    clean = Problem(path).cases({})
    for file, values in {
        path: [definition(name="größe")],
        tmp_path / "workload.jsonl": [workload(1), workload(2)],
    }.items():
        file.write_bytes(SAVINGS[saving](values, file.read_text()))
    assert Problem(path).cases({}) == clean
    assert [case.axes for case in clean] == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("spelling", ["bfloat16", "bf16", "torch.bfloat16", "BF16"])
def test_dtypes_as_people_spell_them(tmp_path, spelling):
    assert (
        case_of(tmp_path, inputs={"x": tensor("n", dtype=spelling)}).definition.inputs["x"].dtype
        == "bfloat16"
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", ": expected one JSON object, but found 0"),
        (b"7", ":1: a definition must be a JSON object"),
        (b'{\n"name": 1,,\n}', ":2: not valid JSON"),
        (b'{\n"name": "caf\xe9"}', ":2: not UTF-8"),
        (b'{"name": "a", "name": "b"}', ":1: the key 'name' appears twice"),
        (b"[" * 33 + b"]" * 33, ":1: nested over 32 deep"),
        (b"[" * 100_000, ":1: nested over 32 deep"),
    ],
    ids=range(7),
)
def test_files_that_are_not_definitions(tmp_path, data, message):
    (path := tmp_path / "a.json").write_bytes(data)
    assert complaint(path).startswith(f"{path}{message}")


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ('{"a": 1,\n}', "comma"),
        ("// mine\n{}", "no comments"),
        ("```json\n{}\n```", "it has '```json' there"),
    ],
)
def test_what_other_languages_allow_is_named(tmp_path, text, hint):
    (path := tmp_path / "a.json").write_text(text)
    assert hint in complaint(path).partition("not valid JSON")[2]


def test_huge_files_and_pipes_are_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(files.MOST_FILE_BYTES + 1)
    os.mkfifo(tmp_path / "pipe.json")
    assert "limit of 64 MiB" in complaint(tmp_path / "huge.json")
    assert "not a regular file" in complaint(tmp_path / "pipe.json")


def test_a_harmless_key_is_warned_of_once(tmp_path, caplog):
    case_of(tmp_path, [workload(n, note=1) for n in (1, 2)])
    assert caplog.messages == [f"warning: {tmp_path}/workload.jsonl:1: note: unknown key, ignored"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (workload(tolerance={"atol": 1e-6}), "tolerance.atol: unknown key; did you mean max_atol?"),
        (workload(tolerance={"rtol": "1e-6"}), "tolerance.rtol: unknown key; did you mean max_rtol?"),
        (workload(tolerance={"required_match_ratio": 1}), "did you mean required_matched_ratio?"),
        (workload(tolerance={"ulps": 1}), "tolerance.ulps: unknown key; a workload's `tolerance` takes"),
        (workload(tolerence={}), "tolerence: unknown key; did you mean tolerance?"),
        (workload(atol=1e-6), "atol: unknown key; a workload's `tolerance` takes max_atol"),
        ({"uuid": "u", "axes": {"n": 1}, "input": {}}, "input: unknown key; did you mean inputs?"),
        ({"workload": workload(), "tolerance": {}}, "tolerance: a workload's own keys go inside"),
    ],
)
def test_a_key_that_may_be_meant_to_change_the_verdict_is_refused(tmp_path, line, message):
    assert message in complaint(write_problem(tmp_path, [line]))


def test_a_definition_has_no_tolerance_and_an_empty_file_no_workload(tmp_path):
    assert "tolerance: unknown key" in complaint(write_problem(tmp_path, tolerance={"max_atol": 0}))
    path = write_problem(tmp_path, axes={"n": const(4)})
    (tmp_path / "workload.jsonl").write_text("\n")
    assert "it holds no workload" in complaint(path)
    assert Problem(path).cases({"n": 2})[0].axes == {"n": 2}


def test_reading_decodes_no_more_than_it_must(tmp_path, monkeypatch, caplog):
    calls = []
    for decoder in (files._DECODER, files._SKIPPER):
        counting = functools.partial(
            lambda decode, *args: calls.append(1) or decode(*args), decoder.raw_decode
        )
        monkeypatch.setattr(decoder, "raw_decode", counting)
    case_of(tmp_path, **{f"key{n}": n for n in range(1000)})
    assert len(caplog.messages) == 20
    assert len(calls) < 50 * 1000
    path, _ = write_problem(tmp_path), calls.clear()
    (tmp_path / "workload.jsonl").write_text(json.dumps([0] * 100_000))
    assert "a workload must be a JSON object" in complaint(path)
    assert len(calls) == 100_000 + 2  # each item is passed over once, and only the first is built
    (tmp_path / "workload.jsonl").write_text(json.dumps([{}] * (2 * files.MOST_VALUES)))
    assert "workload.jsonl:1: the array holds over 524,288 items" in complaint(path)
    assert len(calls) < 100_010 + files.MOST_VALUES
    assert "holds over 524,288 values" in complaint(write_problem(tmp_path, constraints=[0] * 2**19))


@pytest.mark.parametrize(
    ("text", "hint"),
    [("[{}\n{}]", ":2: "), ("[{},\n]", "comma"), ("[{}", "delimiter"), ("[", "Expecting"), ("[,]", ",")],
)
def test_an_array_is_still_strict_json(tmp_path, text, hint):
    with pytest.raises(tc.FileError, match="not valid JSON") as raised:
        list(files.entries(tmp_path, text))
    assert hint in str(raised.value)


@pytest.mark.parametrize(
    ("changes", "lines", "dialect"),
    [
        ({}, [], Dialect.SOL),
        ({"op_type": "gemm"}, [workload()], Dialect.SOL),
        ({"op_type": "gemm"}, [{"definition": "double", "workload": workload()}], Dialect.FLASHINFER),
        (FLASHINFER, [workload()], Dialect.FLASHINFER),
        (FLASHINFER, [workload(tolerance={})], Dialect.SOL),
    ],
)
def test_dialects(tmp_path, changes, lines, dialect):
    assert Problem(write_problem(tmp_path, lines, **changes)).dialect == dialect


def test_overrides(tmp_path):
    axes = {"n": VAR, "k": const(2), "twice": expr("2 * k")}
    problem = Problem(write_problem(tmp_path, [workload(1), workload(2), workload(3)], axes=axes))
    assert [case.workload.uuid for case in problem.cases({"other": 5}, most=2)] == ["w1", "w2"]
    [merged] = problem.cases({"n": 9})
    assert merged.axes["n"] == 9
    assert merged.workload.uuid not in ("w1", "w2", "w3")
    assert problem.cases({"k": 5})[2].axes == {"n": 3, "k": 5, "twice": 10}


def test_an_axis_makes_a_workload_where_there_is_no_file(tmp_path):
    path = write_problem(tmp_path, [], inputs={"x": tensor("n"), "eps": scalar()})
    assert "--axis n=N" in complaint(path)
    [case] = Problem(path).cases({"n": 4})
    assert (case.axes, case.workload.inputs["eps"].value) == ({"n": 4}, 0.5)


def test_both_layouts_in_one_tree(tmp_path):
    folder = write_problem(tmp_path / "sol" / "level1" / "one")
    (folder.parent / "solution.json").write_text("{}")
    source = {"type": "safetensors", "path": "./blob/x.safetensors", "tensor_key": "x"}
    line = {"definition": "double", "workload": workload(axes={}, inputs={"x": source})}
    root = tmp_path / "trace"
    for name, value in {
        "definitions/op/double.json": definition(**FLASHINFER),
        "workloads/op/double.jsonl": line,
        "solutions/op/mine.json": {"name": "mine", "definition": "double"},
    }.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(json.dumps(value))
    (root / "blob").mkdir()
    save_file({"x": torch.ones(6)}, root / "blob" / "x.safetensors")
    assert layouts.definition_files(tmp_path) == [folder, root / "definitions/op/double.json"]
    assert Problem(root / "definitions/op/double.json").cases({})[0].axes == {"n": 6}  # from the tensor
    (root / "blob" / "x.safetensors").write_bytes(b"version https://git-lfs")
    assert "x.safetensors: cannot read the tensor 'x'" in complaint(root / "definitions/op/double.json")


@pytest.mark.parametrize(
    ("path", "entry_point", "message"),
    [
        ("../a.py", "../a.py::run", "sources.0.path: '../a.py' must be a relative path"),
        ("/a.py", "/a.py::run", "sources.0.path: '/a.py' must be a relative path"),
        ("a.py", "b.py::run", "spec.entry_point: expected FILE::FUNCTION"),
        ("a.cu", "a.cu::run", "spec.entry_point: only Python solutions"),
    ],
)
def test_bad_solution_records(tmp_path, path, entry_point, message):
    sources = [{"path": path, "content": ""}]
    record = {"name": "s", "definition": "double", "spec": {"entry_point": entry_point}, "sources": sources}
    (tmp_path / "s.json").write_text(json.dumps(record))
    with pytest.raises(tc.FileError, match=re.escape(f"s.json:1: {message}")):
        load_solution(tmp_path / "s.json")


def test_every_public_problem_loads_without_a_warning(caplog):
    root = public_problems()
    paths = layouts.definition_files(root)
    assert len(paths) == 165
    for path in paths:
        problem, lines = Problem(path), path.with_name("workload.jsonl")
        assert (problem.dialect == Dialect.SOL) == ("sol-examples" in path.parts)
        if lines.exists():
            assert len(problem.cases({})) == len(lines.read_text().strip().splitlines())
    assert not caplog.messages
