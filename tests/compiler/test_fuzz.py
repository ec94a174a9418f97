"""Generated kernels agree with plain Python, and would notice each mend's loss."""

import dataclasses

import pytest

from scripts.fuzz import generator, judge, tiles, undoing
from scripts.fuzz.syntax import Node
from tirx_cuda.tvm_compat.parsing import statements

# A seed that notices each. After a change to the generator, `python -m scripts.fuzz --undo` prints new ones.
NOTICED_BY = {
    "steps": 1, "bounds read once": 67, "jumps": 55, "tuple assignment": 1, "assignment to a name": 13,
    "a literal's variable": 9, "guards": 66, "guards in vectors": 50, "effects once": 65,
    "left to right": 4576, "effects in folded operators": 20, "effects in bounds": 63,
    "effects in augmented assignments": 29,
    "effects in inline arguments": 70, "loads in inline arguments": 789, "narrow integers": 162,
    "signed overflow": 14, "casts": 2, "float identities": 97, "float zeros": 1076, "literals rounded": 0,
    "literals rounded before folding": 797, "literals that wrap": 14, "literals printed": 92,
    "dependent trips": 1645, "lanes": 40,
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("first", [100, *(pytest.param(n, marks=pytest.mark.slow) for n in (125, 150, 175))])
def test_generated_kernels_agree_with_python(first):
    verdicts = {seed: judge.verdict(generator.program(seed)) for seed in range(first, first + 25)}
    assert {seed: v for seed, v in verdicts.items() if v not in (None, judge.UNSPECIFIED)} == {}
    assert list(verdicts.values()).count(None) >= 20


@pytest.mark.slow
@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (6, 12, 18))])
def test_generated_assignments_of_tiles_agree_with_python(first):
    assert [tiles.verdict(seed) for seed in range(first, first + 6)] == [None] * 6


def test_they_would_notice_a_tile_that_is_not_copied(monkeypatch):
    monkeypatch.setattr(statements, "detached", lambda value: value)
    assert any(map(tiles.verdict, range(6)))


@pytest.mark.sampled(15)
@pytest.mark.parametrize("mend", undoing.MENDS)
def test_undoing_a_mend_is_noticed(mend):
    assert undoing.is_noticed(mend, generator.program(NOTICED_BY[mend]))


def test_a_failure_shrinks_to_its_cause(monkeypatch):
    monkeypatch.setitem(judge.reference.INTRINSICS, "held", lambda value: -value)
    wrong = Node(
        "B[t, 0] = {}", (Node("({} + A[t, 1])", (Node("held(T.float32(2))", dtype="float32"),), "float32"),)
    )
    body = (Node("C[t, 0] = 1"), Node("for i in range(2):", bodies=((Node("C[t, i] = 2"), wrong),)))
    program = dataclasses.replace(generator.program(9), body=body, is_reparsed=False)
    smallest, failure = judge.shrink(program, judge.verdict(program))
    assert list(map(str, smallest.body)) == ["B[t, 0] = held(T.float32(2))"]
    assert failure == "wrong result: B[0, 0] is 2.0, and Python gives -2.0"
