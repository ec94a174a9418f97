"""Checks of a call, at the kernel's line."""

from typing import Literal

import pytest
import tvm
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import map_function, stock_source


@tc.register_codegen("ptx.checked")
def checked(value: tc.f32, count: tc.u8 = 1, mode: Literal["rn", "rz"] = "rn") -> tc.f32:
    return tc.asm("mul.$mode.f32 $out, $value, $value;")


@tc.register_codegen("ptx.checked_memory")
def checked_memory(source: tc.ptr(tc.f32, "shared"), into: tc.out[tc.f32[2]]) -> None:
    return tc.asm("ld.shared.v2.f32 $into, [$source];")


@tc.register_codegen("ptx.checked_pair")
def checked_pair() -> tuple[tc.u32, tc.u32]:
    return tc.asm("mov.u32 $out0, %clock; mov.u32 $out1, %clock;")


SCRIPT = """
@T.prim_func
def kernel(A: T.Buffer((8,), "float32"), D: T.Buffer((8,), "float64"), n: T.int32):
    T.device_entry()
    shared = T.alloc_shared((8,), "float32")
    halves = T.alloc_shared((8,), "float16")
    regs = T.alloc_local((3,), "float32")
    {}
"""


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("T.ptx.checked()", "missing a required argument: 'value'"),
        ("T.ptx.checked(A[0], 1, 'rn', 2)", "too many positional arguments"),
        ("T.ptx.checked(A[0], cuont=1)", "cuont"),
        ("T.ptx.checked(D[0])", "operand 'value' must be float32, not a run-time float64"),
        ("T.ptx.checked(n)", "operand 'value' must be float32, not a run-time int32"),
        ("T.ptx.checked(A)", "operand 'value' must be float32, not the buffer A"),
        ("T.ptx.checked(None)", "operand 'value' must be float32, not None"),
        ("T.ptx.checked(1e300)", "operand 'value' must be float32, not 1e+300"),
        ("T.ptx.checked(A[0], 256)", "operand 'count' must be uint8, not 256"),
        ("T.ptx.checked(A[0], 1.5)", "operand 'count' must be uint8, not 1.5"),
        ("T.ptx.checked(A[0], mode='up')", "operand 'mode' must be one of 'rn' | 'rz'"),
        ("T.ptx.checked(A[0], mode=n)", "operand 'mode' must be a compile-time str"),
        ("T.ptx.checked_memory(shared[0], regs[0:2])", "operand 'source' must be a pointer"),
        ("T.ptx.checked_memory(A, regs[0:2])", "must point to shared memory, not global"),
        ("T.ptx.checked_memory(halves, regs[0:2])", "must point to float32, not float16"),
        ("T.ptx.checked_memory(shared, regs)", "must be f32[2], but has 3 elements"),
        ("T.ptx.checked_memory(shared, regs[0:n])", "constant length"),
        ("T.ptx.checked_memory(shared, [regs[0], regs[1] * 2])", "operand 'into' is written"),
        ("n > 0 and T.max(*T.ptx.checked_pair()) > 0", "cannot stand in a conditional"),
        ("T.if_then_else(n > 0, T.max(*T.ptx.checked_pair()), 0)", "cannot stand in a conditional"),
        ("while T.max(*T.ptx.checked_pair()) > 0: A[0] = 1.0", "cannot stand in a loop test"),
    ],
)
def test_a_wrong_call_is_refused_at_its_line(line, message):
    with pytest.raises(tc.OperandError) as caught:
        tvm.script.from_source(SCRIPT.format(line))
    assert isinstance(caught.value, tvm.error.DiagnosticError)
    for part in ("tirx.ptx.checked", message, ":8:", line):
        assert part in str(caught.value)


@pytest.mark.parametrize("build", [tc.build, stock_source])
@pytest.mark.parametrize(
    ("result", "args", "message"),
    [
        ("float32", [T.float64(1), 1, "rn"], "must be float32"),
        ("float32", [], "has 0 arguments"),
        ("float32", [1.0, 1, 7], "compile-time str"),
        ("int32", [1.0, 1, "rn"], "gives float32, but the call has type int32"),
    ],
)
def test_a_call_made_by_name_is_checked_when_it_is_built(build, result, args, message):
    function = map_function(lambda x: T.call_intrin(result, "tirx.ptx.checked", *args), "float32", result)
    with pytest.raises(tc.Error, match=message):
        build(function)


@pytest.mark.parametrize("build", [tc.build, stock_source])
@pytest.mark.parametrize(
    ("need", "good", "bad"),
    [("sm_89", "sm_120", "sm_80"), ("sm_90a", "sm_90a", "sm_90"), ("sm_90a", "sm_90a", "sm_100a"),
     ("sm_100f", "sm_103a", "sm_120a"), ("sm_53", "sm_75", None)],
)  # fmt: skip
def test_the_architecture_is_checked(build, need, good, bad):
    @tc.register_codegen("ptx.needs_arch", arch=need)
    def needs_arch(x: tc.f32) -> tc.f32:
        return tc.asm("neg.f32 $out, $x;")

    build(map_function(needs_arch, "float32"), good)
    if bad:
        with pytest.raises(
            tc.ArchError, match=rf"(?s)tirx.ptx.needs_arch: needs {need}.*is {bad}\n.*support.py"
        ):
            build(map_function(needs_arch, "float32"), bad)


def test_an_intrinsic_outside_cuda_code_is_refused():
    @T.prim_func(s_tir=True)
    def on_host(A: T.Buffer((1,), "float32")):
        A[0] = checked(A[0])

    with pytest.raises(tc.BuildError, match=r"tirx.ptx.checked: runs only in CUDA device code"):
        tvm.compile(on_host, "llvm")
