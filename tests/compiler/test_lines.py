"""Build errors, faults and profiles at the Python line. A comment on each such line lets a test find it."""

import pickle
import re
import runpy
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import map_function, start_python, stock_source
from tirx_cuda import emulator
from tirx_cuda.compiler import lines, nvrtc
from tirx_cuda.source_map import SourceMap

LINES = Path(__file__).read_text().splitlines()


def line(tag):
    (number,) = [n for n, text in enumerate(LINES, 1) if text.endswith(f"# {tag}")]
    return emulator.SourceLine(__file__, number, LINES[number - 1].strip())


def fault_of(function, *args):
    with pytest.raises(emulator.KernelFault) as caught:
        tc.build(function)(*args)
    return caught.value


def error_of(function, arch=None):
    with pytest.raises(tc.BuildError) as caught:
        tc.build(function, arch)
    assert len(str(caught.value)) < 1500
    return caught.value


def sectors_of(function, *args):
    with emulator.record() as profiles:
        tc.build(function)(*args)
    rows = [row for profile in profiles for row in profile.by_line.items()]
    return {place: counts["global_sectors"] for place, counts in rows if counts["global_sectors"]}


def floats(*shape):
    return np.ones(shape, np.float32)


@T.inline
def put(tile, i, value):
    tile[i] = value  # inlined store


@T.prim_func
def racy(A: T.Buffer((64,), "float32")):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([64])
    tile = T.alloc_shared((64,), "float32")
    put(tile, t, A[t])  # inlining call
    A[t] = tile[63 - t]  # racing load


def test_a_fault_quotes_both_lines_and_keeps_the_rest_for_details():
    fault = fault_of(racy, floats(64))
    assert fault.python == line("racing load")
    assert str(fault).splitlines()[1:] == [
        f"  at {line('racing load')}",
        "The earlier access is",
        f"  at {line('inlined store')}",
        f"    from {line('inlining call')}",
    ]
    assert re.search(rf"(?s)PTX line {fault.line}: ld.shared.*A_ptr\[.*st\.shared", fault.details)
    copy = pickle.loads(pickle.dumps(fault))
    assert (str(copy), copy.python, copy.details) == (str(fault), fault.python, fault.details)


@tc.register_codegen("cuda.nested_load")
def nested_load(p: tc.ptr(tc.f32)) -> tc.f32:
    return tc.cpp("return get(p);", helpers="__device__ float get(volatile float* p) { return *p; }")


@T.prim_func
def unrolled(A: T.Buffer((4096,), "float32"), B: T.Buffer((128,), "float32")):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([128])
    x = T.float32(0)
    for j in range(4):
        for i in T.unroll(4):
            x = x + nested_load(A.ptr_to([j * 512 + i * 128 + t]))  # four loads
        x = x * nested_load(A.ptr_to([j]))  # one load
        x = x - nested_load(A.ptr_to([2048 + j * 256 + 2 * t]))  # strided load
    B[t] = x  # result


def test_later_trips_of_an_unrolled_loop_keep_their_lines():
    expected = {"four loads": 4 * 4 * 16, "one load": 4 * 4, "strided load": 4 * 32, "result": 16}
    found = sectors_of(unrolled, floats(4096), floats(128))
    assert found == {line(tag): count for tag, count in expected.items()}


def test_calls_with_no_instruction_between_them_keep_their_lines():
    @tc.register_codegen("cuda.nested_follow")
    def follow(i: tc.u32) -> tc.u32:
        rotate = '__device__ int turn(int i) { asm volatile("brev.b32 %0, %0;" : "+r"(i)); return i; }'
        return tc.cpp("return turn(i);", helpers=rotate)

    @T.prim_func
    def chain(A: T.Buffer((1,), "uint32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        x = A[0]
        for _ in range(4):
            x = follow(x)  # first link
            x = follow(x)  # second link
        A[0] = x

    with emulator.record() as profiles:
        tc.build(chain)(np.ones(1, np.uint32))
    places = [row.python for row in profiles[0].lines if row.opcode == "brev.b32"]
    assert places == [line("first link"), line("second link")] * 4


@T.prim_func
def control(A: T.Buffer((32,), "int32"), B: T.Buffer((32,), "int32"), at: T.int32):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([32])
    if A[t + T.Select(at == 0, 32, 0)] > 0:  # condition
        B[t] = 1
    for i in range(A[t + T.Select(at == 1, 32, 0)]):  # bound
        B[t] = B[t] * 3 + i
    while A[t + T.Select(at == 2, 32, 0)] > B[t]:  # test
        B[t] = B[t] * 5 + 1


@pytest.mark.parametrize(("at", "tag"), list(enumerate(["condition", "bound", "test"])))
def test_a_fault_in_the_head_of_a_statement(at, tag):
    assert fault_of(control, np.ones(32, np.int32), np.ones(32, np.int32), at).python == line(tag)


def test_a_schedules_copies_and_reductions_belong_to_the_lines_that_they_serve():
    @T.prim_func(s_tir=True)
    def two(
        A: T.Buffer((8, 64), "float32"),
        B: T.Buffer((8,), "float32"),
        C: T.Buffer((8, 64), "float32"),
        D: T.Buffer((8, 64), "float32"),
    ):
        for i, j in T.grid(8, 64):
            with T.sblock("sum"):
                vi, vj = T.axis.remap("SR", [i, j])
                with T.init():
                    B[vi] = T.float32(0)
                B[vi] = B[vi] + A[vi, vj]  # reduction
        for i, j in T.grid(8, 64):
            with T.sblock("double"):
                vi, vj = T.axis.remap("SS", [i, j])
                D[vi, vj] = C[vi, vj] * 2  # cached

    schedule = tvm.s_tir.Schedule(two)
    for name in ("sum", "double"):
        i, j = schedule.get_loops(schedule.get_sblock(name))
        schedule.bind(i, "blockIdx.x")
        schedule.bind(j, "threadIdx.x")
    block = schedule.get_sblock("double")
    schedule.compute_at(schedule.cache_read(block, 0, "local"), j)
    schedule.reverse_compute_at(schedule.cache_write(block, 0, "local"), j)
    found = sectors_of(schedule.mod, floats(8, 64), floats(8), floats(8, 64), floats(8, 64))
    assert found == {line("reduction"): 64 + 8, line("cached"): 64 + 64}


def test_a_tile_primitive_is_at_its_call():
    @T.prim_func
    def staged(A: T.Buffer((64,), "float32"), B: T.Buffer((64,), "float32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([64])
        tile = T.alloc_shared((64,), "float32")
        T.cta.copy(tile[:], A[:])  # copy in
        T.cuda.cta_sync()
        T.cta.copy(B[:], tile[:])  # copy out

    assert sectors_of(staged, floats(64), floats(64)) == {line("copy in"): 8, line("copy out"): 8}


SCRIPT = """
from tvm.script import tirx as T
@T.prim_func
def beyond(A: T.Buffer((32,), "float32"), n: T.int32):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([32])
    A[t + n] = 0.0  # {}
"""


def test_the_cache_never_shows_stale_lines(tmp_path, monkeypatch):
    edits = [("a.py", 0, "first"), ("a.py", 0, "reworded"), ("a.py", 3, "moved"), ('b "é\\.py', 3, "moved")]
    for name, blanks, comment in edits:
        path = tmp_path / name
        path.write_text("\n" * blanks + SCRIPT.format(comment))
        fault = fault_of(runpy.run_path(str(path))["beyond"], floats(32), 1)
        assert fault.python == emulator.SourceLine(str(path), 8 + blanks, f"A[t + n] = 0.0  # {comment}")
        monkeypatch.setattr(nvrtc, "compile_source", None)  # no edit changes the C++


def test_with_no_text_to_quote_the_generated_code_is_shown():
    function = tvm.script.from_source(SCRIPT.partition("as T\n")[2], {"T": T})
    assert re.search(r"(?s)at <str>:6\n.*st\.global.*A_ptr\[", str(fault_of(function, floats(32), 1)))


@pytest.mark.parametrize("function", [racy, unrolled, control])
def test_lines_change_nothing_but_comments(function, monkeypatch, tmp_path):
    mapped = tc.build(function)
    monkeypatch.setenv("TIRX_CUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(lines.Markers, "insert", lambda _, device: device)
    plain = tc.build(function)
    assert __file__ in mapped.cuda_source
    assert __file__ not in plain.cuda_source
    assert "\n".join(SourceMap(mapped.cuda_source).lines).startswith(plain.cuda_source)
    assert (mapped.ptx, mapped.cubin) == (plain.ptx, plain.cubin)


def test_stock_builds_have_no_comments():
    assert "test_lines" not in stock_source(racy) + stock_source(unrolled)


def test_an_artifact_holds_no_path_and_no_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TIRX_CUDA_CACHE_DIR", str(tmp_path))
    (tmp_path / "mine.h").write_text("__device__ float cube(float x) { return x * x * x; }")

    @tc.register_codegen("cuda.cubed_by_header")
    def cubed(x: tc.f32) -> tc.f32:
        return tc.cpp("return cube(x);", includes=str(tmp_path / "mine.h"))

    kernel = tc.build(map_function(cubed, "float32"))
    kernel.export("kernel.tcx")
    with zipfile.ZipFile("kernel.tcx") as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    assert kernel.cubin in contents
    assert tmp_path.name in kernel.ptx
    assert not [
        s for s in (tmp_path.name, "support.py", "site-packages", "function(A") if s.encode() in contents
    ]


def test_a_tile_primitive_that_cannot_be_lowered():
    @T.prim_func
    def total(A: T.Buffer((64,), "float32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([64])
        tile = T.alloc_shared((64,), "float32")
        result = T.alloc_shared((1,), "float32")
        tile[t] = A[t]
        T.cta.sum(result[:], tile[:])  # refused primitive
        A[t] = result[0]

    error = error_of(total)
    assert f"  at {line('refused primitive')}" in str(error)
    assert "unsupported exec_scope cta" in str(error)
    assert "opcall:" in error.details


@pytest.mark.parametrize("s_tir", [False, True])
def test_an_error_in_tvms_printer_is_traced_to_its_statement(s_tir):
    error = error_of(
        map_function(
            lambda x: T.call_intrin("float32", "tirx.tvm_stack_alloca", "x", 1) + x, "float32", s_tir=s_tir
        )
    )
    assert re.search(r"at .*support.py:\d+: B\[.*\] = function", str(error))


def test_the_host_may_not_touch_a_tensor():
    @T.prim_func(s_tir=True)
    def unbound(A: T.Buffer((32,), "float32"), B: T.Buffer((32,), "float32")):
        for t in T.thread_binding(32, thread="threadIdx.x"):
            A[t] = 1.0
        for i in range(32):
            B[i] = 2.0  # on the host

    assert f"  at {line('on the host')}" in str(error_of(unbound))

    @T.prim_func
    def early(A: T.Buffer((32,), "int32")):
        A[1] = A[0]  # read by the host
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        A[t] = 2

    assert f"  at {line('read by the host')}" in str(error_of(early))


@pytest.mark.parametrize(
    ("call", "quoted"),
    [
        (lambda x: T.call_extern("float32", "no_such_function", x), "no_such_function"),
        (
            lambda x: T.cuda.func_call(
                "f", x, source_code="__device__ float f(float x) {\n  return x +;\n}", return_type="float32"
            ),
            "return x +;",
        ),
    ],
)
def test_an_error_of_nvrtc(call, quoted):
    error = error_of(map_function(call, "float32"))
    assert re.search(rf"(?s){re.escape(quoted)}.*at .*support.py:\d+: B\[.*\] = function", str(error))
    assert "kernel.cu" in error.details
    assert "kernel.cu" not in str(error)


@pytest.mark.parametrize("body", [tc.cpp("return y;"), tc.asm("negate.f32 $out, $x;")])
def test_a_broken_intrinsic_is_shown_with_its_call(body):
    @tc.register_codegen("cuda.broken_at_line")
    def broken(x: tc.f32) -> tc.f32:
        return body

    @T.prim_func
    def caller(A: T.Buffer((32,), "float32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        A[t] = tc.ops.exp2_approx(A[t])
        A[t] = broken(A[t])  # broken call

    assert str(error_of(caller)).endswith(f"  at {line('broken call')}")


def test_too_much_shared_memory_is_at_the_largest_buffer():
    @T.prim_func
    def greedy(A: T.Buffer((32,), "int32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        small = T.alloc_shared((32,), "int32")
        large = T.alloc_shared((100_000,), "int32")  # large buffer
        small[t] = t
        large[A[t]] = t
        T.cuda.cta_sync()
        A[t] = large[small[31 - t]]

    assert f"  at {line('large buffer')}" in str(error_of(greedy))


def test_an_error_of_a_whole_function_is_at_its_def():
    @T.prim_func
    def hostly(A: T.Buffer((1,), "float32")):  # no device code
        T.evaluate(T.call_extern("int32", "rand"))

    assert f"  at {line('no device code')}" in str(error_of(hostly))


def test_a_message_that_starts_with_a_place_quotes_it():
    place = line("result")
    error = tc.BuildError(f"{place.file}:{place.line}: a reason\nand advice")
    assert str(error).splitlines()[1:] == [f"    {place.text}", "and advice"]
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_what_the_emulator_lacks_is_at_its_line():
    @tc.register_codegen("ptx.unmodelled")
    def unmodelled(x: tc.i32) -> tc.i32:
        return tc.asm("vmad.s32.s32.s32 $out, $x, $x, $x;")

    with pytest.raises(emulator.Unsupported, match=r"(?s)vmad.*at .*support.py:\d+: B\["):
        tc.build(map_function(unmodelled, "int32"))(np.ones(32, np.int32), np.ones(32, np.int32))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typo", "shown"), [("missing", "Undefined variable: missing"), ("T.cuda.tc.exp2_approx(t)", "must be")]
)
def test_a_typo_in_a_script_is_shown_outside_pytest(tmp_path, monkeypatch, typo, shown):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    script = "import tirx_cuda" + SCRIPT.replace("0.0", typo)
    _, errors = start_python(tmp_path, script).communicate(timeout=600)
    assert re.search(rf"(?s){shown}.*program.py:8.*A\[t \+ n\] = {re.escape(typo)}", errors)
    assert len(errors) < 1000


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn"])
def test_printf_of_narrow_floats_and_pointers(dtype, capsys):
    @T.prim_func
    def show(A: T.Buffer((2,), "float32")):
        T.device_entry()
        T.cta_id([1])
        T.thread_id([1])
        T.cuda.printf("%.2f %p %p", T.Cast(dtype, A[0]), A.ptr_to([0]), A.ptr_to([1]))

    tc.build(show)(np.float32([1.5, 0]))
    value, first, second = capsys.readouterr().out.split()
    assert (value, int(second, 16) - int(first, 16)) == ("1.50", 4)
