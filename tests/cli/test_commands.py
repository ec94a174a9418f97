import json
import textwrap

import pytest
import torch
from typer.testing import CliRunner

from tirx_cuda.arch import get_arch
from tirx_cuda.cli import tables
from tirx_cuda.cli.application import app
from tirx_cuda.kernels.op import OPS
from tirx_cuda.runtime.timing import Timing
from tirx_cuda.tools import bench

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="checks the report without a GPU")


def run(*args, code=0):
    result = CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stderr if code == 2 else result.stdout


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "mine.py"
    text = '''
        import torch
        import tirx_cuda as tc
        from tvm.script import tirx as T

        print("noise from the file")

        @tc.register_codegen("ptx.cli_negate", arch="sm_80")
        def negate(x: tc.f32) -> tc.f32:
            """Flips the [sign]."""
            return tc.asm("neg.f32 $out, $x;")

        @T.prim_func
        def transpose(a: T.handle, B: T.Buffer((32, 32), "float32")):
            n = T.int32()
            A = T.match_buffer(a, (n, 32), "float32")
            T.device_entry()
            T.cta_id([1])
            t = T.thread_id([32])
            tile = T.alloc_shared((32, 32), "float32")
            for i in range(32):
                tile[i, t] = negate(A[i, t])
            T.cuda.cta_sync()
            B[0, t] = tile[t, 0]

        def arguments():
            return torch.ones(32, 32), torch.ones(32, 32)

        def one():
            return torch.ones(2, 32, 32)

        def named():
            return {"a": torch.ones(32, 32), "B": torch.ones(32, 32)}
    '''
    path.write_text(textwrap.dedent(text))
    return path


@no_gpu
def test_bench_labels_counts_as_counts():
    assert "emulator counts and a roofline bound, not times" in run("bench", "softmax", "--shape", "2x64")
    (record,) = json.loads(
        run("bench", "silu_mul", "--shape", "8x4096", "--dtype", "f32", "--arch", "sm_80", "--json")
    )
    assert (record["passed"], record["device"], "timing" in record) == (True, "emulator", False)
    assert record["bytes"] == 3 * 8 * 4096 * 4 == 32 * record["emulator_counts"]["global_sectors"]
    assert record["roofline"] == {
        "gpu": "A100 SXM 80GB",
        "bound_us": pytest.approx(record["bytes"] / 2.039e6),
    }


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("options", "names"),
    [
        ("--shape 2x64 --arch sm_75", ["rmsnorm", "silu_mul", "softmax"]),
        ("--shape 8x8x4096 --dtype f32", ["gemm"]),
        ("--shape 1x2x70x64", ["attention", "paged_attention", "ragged_attention"]),
    ],
)
def test_bench_runs_the_kernels_that_take_its_options(options, names):
    assert [record["name"] for record in json.loads(run("bench", *options.split(), "--json"))] == names


@pytest.mark.parametrize(
    "wrong", [lambda x, **options: None, lambda x, arch, out: out.copy_(x.softmax(-1) * 1.03)]
)
def test_bench_fails_a_wrong_kernel(monkeypatch, wrong):
    def ours(x, **options):
        real(x)
        wrong(x, **options)

    real = OPS["softmax"].function
    monkeypatch.setattr(OPS["softmax"], "function", ours)
    assert "WRONG" in run("bench", "softmax", "--shape", "2x64", code=1)


def test_the_gpu_report_from_known_times(monkeypatch, capsys):
    times = iter([10.0, 9.0, 30.0, 12.0])  # ours, the copy, eager, compiled
    monkeypatch.setattr(bench, "time_on_gpu", lambda call, device: (call(), Timing(next(times), 0, 0, 1))[1])
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    record = {
        "name": "softmax",
        "shape": {"rows": 2},
        "passed": True,
        "registers": 8,
        "bytes": 25_000_000,
        "flops": 0,
    }
    x = torch.ones(2, 8)
    record |= bench._times(OPS["softmax"], [x], x.clone(), get_arch("sm_80"), record)
    tables.bench([record | {"device": "a GPU", "dtype": "float32"}])
    assert capsys.readouterr().out.splitlines()[-1].split()[4:] == [
        "10.0",
        "2500",
        "90%",
        "-",
        "30.0",
        "ATen",
        "12.0",
    ]


def test_ops(file):
    assert "T.cuda.tc.warp_sum" in run("ops")
    assert "tirx.cuda.tc.warp_sum" in [op["name"] for op in json.loads(run("ops", "NEIGHBOURING", "--json"))]
    assert "T.cuda.fdividef" in run("ops", "fdiv", "--builtins")
    assert "Flips the [sign]." in run("ops", "cli_neg", "--file", file)
    shown = json.loads(run("ops", "ptx_cli_negate", "--file", file, "--json"))
    assert (shown["signature"], shown["arch"], shown["effect"]) == ("(x: f32) -> f32", "sm_80", "pure")
    assert 'asm("neg.f32 %0, %1;" : "=f"(out) : "f"(x));' in shown["source"]
    assert "max.NaN" in run("ops", "max_nan")
    assert "max.NaN" not in run("ops", "max_nan", "--arch", "sm_75")


def test_ops_check(file):
    assert list(json.loads(run("ops", "funnel", "--check", "--arch", "sm_80", "--json"))) == ["sm_80"]
    assert "emulator" in run("ops", "popcount", "--check", "--arch", "sm_75")
    assert run("ops", "cli_negate", "--file", file, "--check", code=1) == ""


@pytest.mark.slow
def test_ops_check_reports_the_largest_error_and_the_cost(tmp_path):
    path = tmp_path / "rough.py"
    path.write_text(
        """
import tirx_cuda as tc

@tc.register_codegen("ptx.cli_rough")
def rough(x: tc.u16, arch: tc.Arch) -> tc.f32:
    more = " ex2.approx.ftz.f32 t, t; add.f32 $out, $out, t;" * (arch.capability == 86)
    return tc.asm(".reg .f32 t; cvt.rn.f32.u16 $out, $x; sub.f32 t, -999.0, $out;" + more)

rough.reference(lambda x: x + (x == 5000) * 3 * 2.0**-11, ulps=4)
"""
    )
    rows = [" ".join(row.split()) for row in run("ops", "cli_rough", "--file", path, "--check").splitlines()]
    worst = "3.00 out=5000.0 for x=5000, but its reference gives 5000.00146484375"
    assert f"T.ptx.cli_rough sm_86 4 {worst}" in rows
    assert any(
        row.startswith("T.ptx.cli_rough sm_75 to sm_80, sm_87 to") and f" 1 {worst}" in row for row in rows
    )
    report = json.loads(run("ops", "cp_async_commit", "--check", "--arch", "sm_80", "--json"))
    call = {"call": "tirx.cuda.tc.cp_async_commit", "max_ulps": None, "at": None, "sass_instructions": 1}
    assert report == {"sm_80": {"where": "emulator", "calls": [call]}}


def test_inspect_shows_the_rules_that_fired(tmp_path):
    path = tmp_path / "selected.py"
    path.write_text("from scripts.bench_selection import butterfly")
    assert "rules that fired: butterfly x1" in run("inspect", path, "--arch", "sm_80")
    assert json.loads(run("inspect", path, "--arch", "sm_75", "--json"))["rules"] == {}


def test_inspect(file):
    report = json.loads(run("inspect", file, "--arch", "sm_80", "--json"))
    assert report["resources"]["shared_bytes"] == 4096
    assert ("__global__" in report["cuda"], ".target sm_80" in report["ptx"], "STG" in report["sass"]) == (
        True,
    ) * 3
    assert run("inspect", f"{file}:transpose", "--arch", "sm_80", "--show", "ptx") == report["ptx"] + "\n"
    assert "registers" in run("inspect", file)


@pytest.mark.parametrize("options", [["--set", "n=32"], ["--inputs", "arguments"]])
def test_inspect_says_which_line_has_the_conflicts(file, options):
    lines = json.loads(run("inspect", file, "--profile", *options, "--json"))["profile"]["cuda_lines"]
    (conflicted,) = [line for line in lines if line["shared_bank_conflicts"]]
    assert (conflicted["text"][:5], conflicted["shared_bank_conflicts"], conflicted["global_sectors"]) == (
        "B_ptr",
        31,
        4,
    )
    (loading,) = [line for line in lines if line["intrinsics"]]
    assert (loading["intrinsics"], loading["global_sectors"]) == (["tirx.ptx.cli_negate"], 128)
    assert "[T.ptx.cli_negate]" in run("inspect", file, *options)


def test_a_fault_while_profiling_is_a_failed_check(file):
    assert run("inspect", file, "--set", "n=31", code=1) == ""


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("bench nothing", "choose from attention, gemm"),
        ("bench softmax --shape 4", "rows x width"),
        ("bench softmax --shape 0x4", "rows x width"),
        pytest.param(f"bench softmax --shape {10**20}x4", "too large", marks=no_gpu),
        ("bench --dtype int8", "unknown dtype"),
        ("bench --arch hopper", "unknown architecture"),
        ("ops warp_summ", "did you mean warp_sum"),
        ("inspect absent.py", "no such file"),
        ("inspect {}:absent", "one of transpose"),
        ("inspect {} --arch sm_75", "needs sm_80"),
        ("inspect {} --profile", "--set n=NUMBER"),
        ("inspect {} --set n=32 --set m=1", "names m"),
        ("inspect {} --set n=32.5", "not of type int32"),
        ("inspect {} --set n=nan", "not of type int32"),
        ("inspect {} --set n=3e9", "not of type int32"),
        ("inspect {} --set n=1e9", "too large to emulate"),
        ("inspect {} --set n=32 --inputs arguments", "not both"),
        ("inspect {} --inputs one", "Expected 2 arguments"),  # and is not taken for two
        ("inspect {} --inputs named", "in order"),
        ("inspect {} --set n", "NAME=NUMBER"),
        ("inspect {} --inputs absent", "no function called absent"),
    ],
)
def test_bad_input_exits_with_2(file, args, message):
    assert message in run(*args.format(file).split(), code=2)


@pytest.mark.parametrize(
    ("text", "message"), [("x = (", "SyntaxError"), ("\n1 / 0", ":2: ZeroDivisionError"), ("", "no @T")]
)
def test_a_broken_file(tmp_path, text, message):
    (tmp_path / "broken.py").write_text(text)
    assert message in run("inspect", tmp_path / "broken.py", code=2)


def test_doctor(monkeypatch, tmp_path):
    statuses = {result["check"]: result["status"] for result in json.loads(run("doctor", "--json"))}
    assert statuses.pop("gpu") == ("ok" if torch.cuda.is_available() else "absent")
    assert set(statuses.values()) == {"ok"}
    (tmp_path / "file").touch()
    monkeypatch.setenv("TIRX_CUDA_CACHE_DIR", str(tmp_path / "file"))
    assert "failed" in run("doctor", code=1)


def test_inspect_counts_by_python_line_and_shows_the_rest_on_request(file):
    lines = json.loads(run("inspect", file, "--set", "n=32", "--json"))["profile"]["python_lines"]
    (loading,) = [line for line in lines if line["intrinsics"]]
    text = file.read_text().splitlines()[loading["line"] - 1].strip()
    assert (loading["file"], loading["text"], loading["global_sectors"]) == (str(file), text, 128)
    assert text == "tile[i, t] = negate(A[i, t])"
    brief, whole = (run("inspect", file, "--set", "n=32", *more) for more in ([], ["--details"]))
    assert f"mine.py:{loading['line']}" in brief
    assert [(word in brief, word in whole) for word in ("A_ptr", "ld.global")] == [(False, True)] * 2


CUDA = """#include <cstdint>
#include <cstdio>
#include "factor.h"
namespace mine {
__global__ void scale(const float* __restrict__ x, float* y, uint32_t n) {
  uint32_t i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = FACTOR * x[2 * i];
}
}
extern "C" __global__ void stage(int* a) { __shared__ int s[64]; s[a[0]] = 1; __syncthreads(); a[1] = s[0]; }
"""


@pytest.fixture
def cuda_file(tmp_path):
    (tmp_path / "factor.h").write_text("#define FACTOR 2.0f\n")
    (tmp_path / "given.py").write_text("import torch\ndef make(): return torch.ones(128), torch.ones(64), 64")
    (tmp_path / "k.cu").write_text(CUDA)
    return tmp_path / "k.cu"


@pytest.mark.parametrize("options", ["--set n=64 --set x=128", "--inputs {}/given.py:make"])
def test_inspect_a_cuda_file(cuda_file, options):
    assert json.loads(run("inspect", f"{cuda_file}:stage", "--json"))["resources"]["shared_bytes"] == 256
    options = ["--grid", "2", "--block", "32", *options.format(cuda_file.parent).split(), "--json"]
    report = json.loads(run("inspect", f"{cuda_file}:scale", *options))
    assert (report["resources"]["shared_bytes"], "STG" in report["sass"]) == (0, True)
    (busy,) = [line for line in report["profile"]["cuda_lines"] if line["global_sectors"]]
    assert (busy["line"], busy["text"], busy["global_sectors"]) == (7, CUDA.splitlines()[6].strip(), 16 + 8)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("{}", "one of scale, stage"),
        ("{}x.cu", "no such file"),
        ("{}:scale --profile", "--block 128"),
        ("{}:scale --block 0", "such as 32x8"),
        ("{}:scale --block 32 --profile", "--set n=NUMBER"),
        ("{}:scale --block 32 --set n=1 --set x=-1", "cannot have -1 elements"),
        ("{}:scale --block 32 --inputs make", "FILE.py:FUNCTION"),
    ],
)
def test_bad_input_for_a_cuda_file(cuda_file, args, message):
    assert message in run("inspect", *args.format(cuda_file).split(), code=2)


def test_a_cuda_file_that_does_not_compile(cuda_file):
    cuda_file.write_text(CUDA.replace("FACTOR * x", "FACTOR * z"))
    assert f'{cuda_file}:7: identifier "z" is undefined\n    if (i < n)' in run("inspect", cuda_file, code=2)
