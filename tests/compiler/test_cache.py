import random
import types

import pytest
import torch
import tvm
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import ROOT, map_function, run_map, run_python
from tirx_cuda.compiler import fingerprint, nvrtc, program, toolkit

X = torch.arange(32.0)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIRX_CUDA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def steps(monkeypatch, folder):
    """The slow steps that ran."""
    ran = []
    for module, name in ((program, "lower"), (nvrtc, "compile_source")):
        step = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, step=step, name=name: ran.append(name) or step(*a))
    return ran


PROGRAM = """
    import sys
    import torch
    import tirx_cuda as tc
    from tests.support import run_map
    from tirx_cuda.compiler import program

    lower, misses = program.lower, []
    program.lower = lambda *args: misses.append(1) or lower(*args)
    for text in sys.argv[1:]:
        misses.clear()
        value = run_map(eval("lambda x: " + text), torch.tensor([2.0])).item()
        print(value, "miss" if misses else "hit")
"""


@pytest.mark.slow
def test_kernels_of_one_name_across_processes(tmp_path, folder):
    def run(*bodies):
        return run_python(tmp_path, PROGRAM, *bodies, PYTHONPATH=str(ROOT)).splitlines()

    assert run("x + 1", "x * 3") == ["3.0 miss", "6.0 miss"]
    assert run("x * 3", "x * 5") == ["6.0 hit", "10.0 miss"]


def test_the_key_sees_which_nvrtc_and_headers_were_found(tmp_path, monkeypatch):
    keys = [fingerprint._installation.__wrapped__()]
    library = types.SimpleNamespace(abs_path=str(tmp_path / "libnvrtc.so.13"))
    monkeypatch.setattr(toolkit.pathfinder, "load_nvidia_dynamic_lib", lambda name: library)
    monkeypatch.setattr(toolkit.pathfinder, "find_nvidia_header_directory", lambda name: str(tmp_path))
    for nvrtc_text, header_text in (("old", "old"), ("newer", "old"), ("newer", "newer")):
        (tmp_path / "libnvrtc.so.13").write_text(nvrtc_text)
        (tmp_path / "cuda_runtime.h").write_text(header_text)
        keys.append(fingerprint._installation.__wrapped__())
    assert len(set(keys)) == 4
    assert fingerprint._installation.__wrapped__() == keys[-1]


def test_a_hit_skips_lowering_and_options_are_in_the_key(steps):
    function = map_function(T.cuda.tc.exp2_approx, "float32")
    cold = tc.build(function)
    warm = tc.build(function)
    assert steps == ["lower", "compile_source"]
    assert (warm.cubin, warm.ptx, warm.resources) == (cold.cubin, cold.ptx, cold.resources)
    tc.build(function, "sm_80")
    tc.build(function, fast_math=True)
    assert steps.count("compile_source") == 3


@pytest.mark.parametrize("form", ["scalar", "packed", "func_call"])
def test_an_edited_intrinsic_is_a_miss(folder, form):
    amount = 0

    def typed(x: tc.f16) -> tc.f16:
        scalar, packed = (0, amount) if form == "packed" else (amount, 0)
        return tc.cpp(f"return x + __half({scalar});", packed=f"return x + __float2half2_rn({packed});")

    def raw(x):
        source = f"__device__ half edited(half x) {{ return x + __half({amount}); }}"
        return T.cuda.func_call("edited", x, source_code=source, return_type="float16")

    register = tc.register_codegen("cuda.edited", pure=True, override=True)
    for amount in (1, 2):
        edited = register(raw if form == "func_call" else typed)
        assert torch.equal(run_map(edited, X.half(), lanes=2 if form == "packed" else 1), X.half() + amount)


def test_an_edited_header_is_a_miss(folder, tmp_path):
    @tc.register_codegen("cuda.from_header")
    def from_header(x: tc.f32) -> tc.f32:
        return tc.cpp("return x + AMOUNT;", includes=str(tmp_path / "amount.h"))

    for amount in (1, 2):
        (tmp_path / "amount.h").write_text(f"#define AMOUNT {amount}\n")
        assert torch.equal(run_map(from_header, X), X + amount)


def test_pass_settings_are_not_served_a_stale_kernel(folder):
    function = map_function(T.exp, "float32")
    assert "__expf" not in tc.build(function).cuda_source
    with tvm.transform.PassContext(config={"tirx.enable_fast_math": True}):
        assert "__expf" in tc.build(function).cuda_source


def test_a_damaged_entry_is_a_miss(folder):
    function, generator = map_function(lambda x: x + 4.0, "float32"), random.Random(0)
    good = tc.build(function)
    entries = {path: path.read_bytes() for path in folder.rglob("*.zip")}

    def flipped(data):
        at = generator.choice([generator.randrange(len(data)), len(data) - 1 - generator.randrange(200)])
        return data[:at] + bytes([data[at] ^ 1 << generator.randrange(8)]) + data[at + 1 :]

    swapped = dict(zip(entries.values(), reversed(entries.values()), strict=True))
    for damage in (lambda data: b"", lambda data: data[: len(data) // 2], swapped.get, *[flipped] * 20):
        for path, data in entries.items():
            path.write_bytes(damage(data))
        kernel = tc.build(function)
        assert (kernel.cubin, kernel.ptx, kernel.cuda_source) == (good.cubin, good.ptx, good.cuda_source)


def test_a_folder_that_cannot_be_written_only_warns(folder):
    folder.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="TIRX_CUDA_CACHE_DIR"):
        assert torch.equal(run_map(lambda x: x + 9.0, X), X + 9)
