"""An intrinsic keeps its meaning: through loops, factories, reloads, changed values and edited headers."""

import importlib
import os
import pickle
import sys
import types

import pytest
import torch
import tvm
from tvm import te
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import map_function, run_map, stock_source

X = torch.arange(32.0)


def run(function, arch=None):
    out = torch.zeros(32)
    tc.build(function, arch)(X, out)
    return out[1].item()


def in_tvms_form(x, factor):
    source = f"__device__ float times(float x) {{ return x * {factor}; }}"
    return T.cuda.func_call("times", x, source_code=source, return_type="float32")


LOOP = """
def text():
    return f"return x * {factor};"

ops = []
for factor in (2, 3):
    @tc.register_codegen(f"cuda.looped_{factor}", pure=True)
    def times(x: tc.f32) -> tc.f32:
        return tc.cpp(text())
    ops.append(times)
factor = 9
"""


def test_intrinsics_made_in_a_loop_keep_their_own_values():
    module = {"tc": tc, "__name__": "looping"}
    exec(LOOP, module)
    ops = []
    for factor in (4, 5):
        ops.append(tc.register_codegen(f"cuda.closed_{factor}", pure=True)(lambda x: in_tvms_form(x, factor)))  # noqa: B023
    assert [run_map(op, X)[1] for op in module["ops"] + ops] == [2, 3, 4, 5]
    assert [op(X)[1] for op in module["ops"] + ops] == [2, 3, 4, 5]


def scaled(factor, **options):
    @tc.register_codegen("cuda.from_factory", pure=True, **options)
    def scale(x: tc.f32) -> tc.f32:
        return tc.cpp(f"return x * {factor};")

    return scale


def scheduled(op):
    a = te.placeholder((32,))
    schedule = tvm.s_tir.Schedule(te.create_prim_func([a, te.compute((32,), lambda i: op(a[i]), name="B")]))
    schedule.bind(schedule.get_loops(schedule.get_sblock("B"))[0], "threadIdx.x")
    return schedule.mod


@pytest.mark.parametrize(
    "write",
    [
        lambda op: map_function(op, "float32", lanes=4),
        lambda op: map_function(
            lambda x: T.call_intrin("float32", "tirx.cuda_from_factory", x) + 0, "float32"
        ),
        lambda op: pickle.loads(pickle.dumps(map_function(op, "float32", s_tir=True))),
        scheduled,
    ],
    ids=["vectorised", "by name", "pickled", "scheduled"],
)
def test_a_kernel_keeps_the_definition_that_it_was_written_with(write):
    assert [run(kernel) for kernel in [write(scaled(2)), write(scaled(3, override=True))]] == [2, 3]


def test_an_earlier_intrinsic_keeps_its_body_everywhere():
    double = scaled(2)
    before, compiled = map_function(double, "float32"), tc.compile(lambda x: double(x) + 0, device="emulator")
    triple = scaled(3)
    both = map_function(lambda x: double(x) + 10 * triple(x), "float32")
    assert run(both) == run(tvm.script.from_source(both.script())) == 32
    assert "x * 2" in stock_source(before)
    assert "x * 3" not in stock_source(before)
    assert [double(X)[1], compiled(X)[1], double(tc.Tensor(X, "emulator")).torch()[1]] == [2, 2, 2]
    assert pickle.loads(pickle.dumps(double))(X)[1] == 2
    assert T.cuda.from_factory is triple
    assert not any("from_factory__" in name for name in tc.CODEGEN_REGISTRY)


def test_an_earlier_kernel_keeps_its_effects():
    def counter(is_pure):
        @tc.register_codegen("cuda.maybe_counting", pure=is_pure)
        def count(x: tc.f32) -> tc.f32:
            body = "return x;" if is_pure else "return atomicAdd(&calls, 1.f);"
            return tc.cpp(body, helpers="__device__ float calls;")

        return count

    kernel = map_function(lambda x, op=counter(False): op(x) * 0, "float32")  # noqa: B008
    counter(True)
    assert "atom" in tc.build(kernel).ptx


@pytest.mark.parametrize("is_typed", [True, False])
def test_a_change_inside_an_object_is_refused(is_typed):
    settings = types.SimpleNamespace(factor=2)

    def typed(x: tc.f32) -> tc.f32:
        return tc.cpp(f"return x * {settings.factor};")

    body = typed if is_typed else lambda x: in_tvms_form(x, settings.factor)
    op = tc.register_codegen(f"cuda.reads_settings_{is_typed}", pure=True)(body)
    kernel = map_function(op, "float32")
    assert op(X)[1] == 2
    settings.factor = 3
    assert op(X)[1] == 2
    with pytest.raises(tc.BuildError, match="has changed"):
        run(kernel, "sm_80")
    settings.factor = 2
    assert run(kernel, "sm_80") == 2


def test_a_body_may_number_its_labels():
    count = 0

    @tc.register_codegen("cuda.numbered")
    def numbered(x: tc.f32) -> tc.f32:
        nonlocal count
        count += 1
        return tc.cpp(f"float v{count} = x * 2; return v{count};")

    assert [run(map_function(numbered, "float32"), arch) for arch in ("sm_80", "sm_90a")] == [2, 2]
    assert count > 1


MODULE = """
import tirx_cuda as tc
ABOVE = {0}

@tc.register_codegen("cuda.reloaded", pure=True)
def op(x: tc.f32) -> tc.f32:
    return tc.cpp(f"return x * {{ABOVE}} + {{BELOW}};")

BELOW = {1}
"""


def test_a_reload_sees_values_above_and_below_the_definition(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    results, module = [], None
    for values in [(2, 10), (3, 20), (4, 30)]:
        (tmp_path / "reloaded_ops.py").write_text(MODULE.format(*values))
        module = importlib.reload(module) if module else importlib.import_module("reloaded_ops")
        results.append((run_map(module.op, X)[1], module.op(X)[1]))
    assert results == [(12, 12), (23, 23), (34, 34)]


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "line", ['#include "{}"', '#  include\t  "{}"', "#include <{}>", '#define K_H "{}"\n#include K_H']
)
def test_an_edited_header_is_seen(line, tmp_path):
    (tmp_path / "outer.h").write_text('#include "inner.h"\n')

    @tc.register_codegen("cuda.by_header", pure=True)
    def op(x: tc.f32) -> tc.f32:
        return tc.cpp("return x * K;", helpers=line.format(tmp_path / "outer.h"))

    compiled = tc.compile(lambda x: op(x), device="emulator")
    for factor in (2, 3):
        (tmp_path / "inner.h").write_text(f"#define K {factor}\n")
        assert [op(X)[1], compiled(X)[1], run_map(op, X)[1]] == [factor] * 3


def test_a_header_that_is_unchanged_is_a_hit(tmp_path, monkeypatch):
    (tmp_path / "k.h").write_text("#define K 5\n")
    monkeypatch.chdir(tmp_path)

    @tc.register_codegen("cuda.by_relative_header")
    def op(x: tc.f32) -> tc.f32:
        return tc.cpp("return x * K;", includes='"k.h"')

    kernel = map_function(op, "float32")
    assert run(kernel) == 5
    os.utime(tmp_path / "k.h")
    monkeypatch.delattr("tirx_cuda.compiler.nvrtc.compile_source")
    assert run(kernel) == 5
