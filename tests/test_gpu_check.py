"""A small bundle in rehearsal, on a machine with planted faults."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from scripts import standin
from scripts.gpu_check import bundle
from tests.support import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in driver needs a C compiler"),
    pytest.mark.skipif(
        torch.version.cuda is not None, reason="a CUDA build of torch needs the real libcudart"
    ),
]

FAULTY = """
import os, time, torch
from scripts.gpu_check.rehearsal import StandIn

class Faulty(StandIn):
    def instead_of(self, check, launch):
        self.name = check["name"]
        return super().instead_of(check, launch)

    def load(self, path):
        launch = super().load(path)

        def faulty(*args):
            result = launch(*args)
            if self.name in ("intrinsic exp2_approx", "intrinsic rcp_approx"):
                x, results = args[0].view(torch.float32).view(2, -1)
                true = x.double().exp2() if "exp2" in self.name else 1 / x.double()
                is_ordinary = (results.abs() > 1e-3) & (results.abs() < 1e3)
                results[is_ordinary] = true.float()[is_ordinary]
                results.view(torch.int32)[is_ordinary] += 1 if "exp2" in self.name else 3  # ulps
            if self.name == "intrinsic named_barrier":
                args[1][5] = 0
            if self.name == "intrinsic cluster_barrier":
                os.abort()
            if self.name.startswith("kernel softmax 5x1001"):
                result[4, 1000] *= 1.04
            if self.name.startswith("stream"):
                time.sleep(1000)
            return result

        return faulty

class Broken(StandIn):
    def load(self, path):
        raise RuntimeError(f"kernel_{path.stem}: the driver refuses {len(str(path)) + os.getpid()} bytes")
"""
EXPECTED = {
    "intrinsic exp2_approx": "passed",
    "intrinsic rcp_approx": "failed",
    "intrinsic named_barrier": "failed",
    "intrinsic cluster_barrier": "crashed",
    "intrinsic tma_store": "passed",
    "kernel softmax 8x4096 bfloat16": "passed",
    "kernel softmax 5x1001 bfloat16": "failed",
    "stream softmax 8x4096 bfloat16": "hung",
    "graph softmax 8x4096 bfloat16": "passed",
    "timing rmsnorm 8x4096 bfloat16": "passed",
    "timing softmax 16384x4096 bfloat16": "launched",
}


def test_faults_are_reported_and_stop_nothing(tmp_path):
    path, output = tmp_path / "check.pyz", tmp_path / "report.json"
    assert bundle.build(path, "sm_90a", "{}.{}".format(*sys.version_info), f"^({'|'.join(EXPECTED)})$") == 0
    (tmp_path / "faulty.py").write_text(FAULTY)
    environment = standin.environment(tmp_path) | {"PYTHONPATH": f"{tmp_path}:{ROOT}"}

    def run(*options):
        command = [sys.executable, path, "-o", output, "--only", "^(?!torch)", *options]
        child = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert child.returncode == 1
        return json.loads(output.read_text()) | {"stderr": child.stderr}

    checks = {
        check["name"]: check for check in run("--machine", "faulty:Faulty", "--patience", "8")["checks"]
    }
    assert {name: check["status"] for name, check in checks.items()} == EXPECTED
    (difference,) = checks["intrinsic exp2_approx"]["differences"]
    assert difference["differ_from_emulator"] > 1000 > difference["wrong"] == 0
    assert checks["intrinsic named_barrier"]["differences"][0]["example"]["index"] == 5
    assert checks["kernel softmax 8x4096 bfloat16"]["differ_from_emulator"] == 0
    assert set(checks["timing rmsnorm 8x4096 bfloat16"]["microseconds"].values()) == {None}

    report = run("--machine", "faulty:Broken")  # a fault that every check shares
    assert report["summary"] == {"error": 3, "not run": len(EXPECTED) - 3}
    assert report["stopped_by"] == report["checks"][0]
    assert report["checks"][0]["error"] in report["stderr"]

    report = run()  # the real machine, which finds no GPU
    assert (report["machine"]["status"], report["summary"]) == ("error", {"not run": len(EXPECTED)})
