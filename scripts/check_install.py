"""Installs the last commit as a user would, and checks that it works. It needs a package index.

    python3 scripts/check_install.py [install] [nvrtc] [resolve] [--python PYTHON]... [--folder FOLDER]

install  From a wheel and from a git URL, for each Python: the README's example, `emulate`, an estimate,
         `--help`, `doctor`, `bench` and `run`. They run outside the checkout and with nothing on PATH but the
         new environment, so with no CUDA toolkit or C compiler.
nvrtc    The emulator's, the intrinsics' and the kernels' tests pass on the PTX of the newest NVRTC.
resolve  The requirements resolve beside each CUDA build of torch that we support.

A Python that already has torch, such as conda's, lends it to its environment, which saves gigabytes.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PARTS = ("install", "nvrtc", "resolve")
TORCH_RELEASES = ("2.11", "2.12", "2.13", "2.14", "2.16")
_TOOLKIT_VARIABLES = ("CC", "CXX", "CUDA_HOME", "CUDA_PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
_DEFINITION = {
    "name": "scaled_softmax",
    "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 256}},
    "inputs": {"x": {"shape": ["rows", "width"], "dtype": "bfloat16"}},
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "bfloat16"}},
    "reference": "def run(x):\n    return (x.float() * 4).softmax(-1).to(x.dtype)\n",
}
_WORKLOAD = {"uuid": "small", "axes": {"rows": 8}, "inputs": {"x": {"type": "random"}}}
_TVM_SCRIPT = """
import numpy as np, tvm
from tvm.script import tirx as T

@T.prim_func
def double(A: T.Buffer((64,), "float32")):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([64])
    A[t] = A[t] * 2.0

a = tvm.runtime.tensor(np.ones(64, "float32"), tvm.cuda())
tvm.compile(double, target="cuda", tir_pipeline="tirx")(a)
assert (a.numpy() == 2).all()
print("a TVM script doubles its tensor")
"""

Checks = Iterator[tuple[str, Callable[[], str]]]


class Failure(Exception):
    pass


def call(*command: object, cwd: Path, env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    if done.returncode:
        raise Failure(
            f"{' '.join(done.args)} exits {done.returncode}:\n{(done.stdout + done.stderr)[-3000:]}"
        )
    return done


def pinned(name: str) -> str:
    return next(
        line for line in (ROOT / "scripts/constraints.txt").open() if line.startswith(f"{name}==")
    ).strip()


class Environment:
    def __init__(self, python: str, folder: Path) -> None:
        self.base, self.folder = python, folder
        self.version = call(
            python, "-c", "import sys; print(sys.version.split()[0])", cwd=folder
        ).stdout.strip()
        self.home = folder / f"python-{self.version}"

    def pip(self, *args: object) -> None:
        if not self.home.exists():
            has_torch = (
                subprocess.run([self.base, "-I", "-c", "import torch"], capture_output=True).returncode == 0
            )
            call(self.base, "-m", "venv", *["--system-site-packages"] * has_torch, self.home, cwd=self.folder)
            if not has_torch:
                self.pip("install", pinned("torch"))
        call(self.home / "bin/python", "-m", "pip", "--quiet", *args, cwd=self.folder)

    def run(self, program: str, *args: object, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
        variables = {name: value for name, value in os.environ.items() if name not in _TOOLKIT_VARIABLES}
        variables |= {"PATH": str(self.home / "bin"), "TIRX_CUDA_CACHE_DIR": str(self.home / "cache")}
        return call(self.home / "bin" / program, *args, cwd=cwd or self.folder, env=variables)

    def install(self, source: object) -> str:
        self.pip("uninstall", "--yes", "tirx-cuda")
        self.pip("install", source)
        shutil.rmtree(self.home / "cache", ignore_errors=True)
        return "installed"

    def help(self) -> str:
        log = self.run("python", "-X", "importtime", self.home / "bin/tirx-cuda", "--help").stderr
        if heavy := {"torch", "tvm", "tvm_ffi"} & {
            line.rpartition("|")[2].strip() for line in log.splitlines()
        }:
            raise Failure(f"it imports {', '.join(sorted(heavy))}")
        return "imports neither TVM nor torch"

    def doctor(self) -> str:
        return str(json.loads(self.run("tirx-cuda", "doctor", "--json").stdout)[0]["detail"])

    def readme(self, checkout: Path) -> str:
        blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (checkout / "README.md").read_text())
        if not blocks:
            raise Failure("it has no Python")
        (script := self.folder / "readme.py").write_text("\n".join(blocks))
        self.run("python", script)
        return f"{len(blocks)} blocks run"

    def emulate(self) -> str:
        (script := self.folder / "for_a_gpu.py").write_text(_TVM_SCRIPT)
        return self.run("tirx-cuda", "emulate", script).stdout.strip()

    def estimate(self, checkout: Path) -> str:
        script = shutil.copy(checkout / "python/examples/slow_kernel.py", self.folder)
        report = self.run("tirx-cuda", "inspect", f"{script}:slow", "--gpu", "H100").stdout
        if not (headline := re.search(r"Estimate for H100.*", report)):
            raise Failure(report)
        return headline[0]

    def bench(self) -> str:
        return ", ".join(
            record["name"] for record in json.loads(self.run("tirx-cuda", "bench", "--json").stdout)
        )

    def run_definition(self, device: str) -> str:
        problem = self.folder / "problem"
        problem.mkdir(exist_ok=True)
        (problem / "definition.json").write_text(json.dumps(_DEFINITION))
        (problem / "workload.jsonl").write_text(json.dumps(_WORKLOAD))
        trace = json.loads(self.run("tirx-cuda", "run", problem, "--device", device, "--json").stdout)
        if trace["evaluation"]["status"] != "PASSED":
            raise Failure(json.dumps(trace))
        return "PASSED"

    def newest_nvrtc(self, wheel: Path, checkout: Path) -> str:
        self.install(wheel)
        newest = [f"nvidia-cuda-{part}<14" for part in ("nvrtc", "runtime", "cccl", "crt")]
        self.pip(
            "install", "--upgrade", *newest, *map(pinned, ("pytest", "hypothesis", "expecttest", "ruff"))
        )
        suites = "tests/emulator", "tests/intrinsics", "tests/kernels"
        summary = self.run(
            "python", "-m", "pytest", "-q", "--slow", *suites, cwd=checkout
        ).stdout.splitlines()[-1]
        script = "from cuda.bindings import nvrtc; print(*nvrtc.nvrtcVersion()[1:], sep='.')"
        return f"NVRTC {self.run('python', '-c', script).stdout.strip()}: {summary}"


def resolve(environment: Environment, checkout: Path, release: str) -> str:
    environment.pip("install", "uv")
    wanted = environment.folder / "torch.in"
    wanted.write_text(f"torch=={release}.*")
    options = "--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_28", "--no-annotate"
    command = environment.home / "bin/uv", "pip", "compile", checkout / "pyproject.toml", wanted, *options
    pins = re.findall(
        r"(?m)^(?:torch|nvidia-cuda-nvrtc|nvidia-cublas)==\S+", call(*command, cwd=checkout).stdout
    )
    if len(pins) != 3:
        raise Failure(f"this is not a build for CUDA 13: {pins}")
    return ", ".join(pins)


def checks(parts: list[str], pythons: list[str], folder: Path) -> Checks:
    checkout, environments = folder / "checkout", [Environment(python, folder) for python in pythons]
    for stale in (checkout, folder / "dist"):
        shutil.rmtree(stale, ignore_errors=True)
    call("git", "clone", "--quiet", ROOT, checkout, cwd=folder)
    environments[0].pip("wheel", "--no-deps", "--wheel-dir", "dist", checkout)
    (wheel,) = (folder / "dist").glob("*.whl")
    for environment in environments if "install" in parts else ():
        for kind, source in {"wheel": wheel, "git": f"git+{checkout.as_uri()}"}.items():
            steps = {"pip": partial(environment.install, source), "--help": environment.help}
            steps |= {"README": partial(environment.readme, checkout), "emulate": environment.emulate}
            steps |= {"estimate": partial(environment.estimate, checkout)}
            steps |= {"doctor": environment.doctor, "bench": environment.bench}
            steps |= {
                f"run on {name}": partial(environment.run_definition, name) for name in ("cpu", "emulator")
            }
            yield from (
                (f"Python {environment.version}, {kind}, {name}", step) for name, step in steps.items()
            )
    for release in TORCH_RELEASES if "resolve" in parts else ():
        yield f"resolves beside torch {release}", partial(resolve, environments[0], checkout, release)
    if "nvrtc" in parts:
        yield "tests on the newest NVRTC", partial(environments[0].newest_nvrtc, wheel, checkout)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--python", action="append", help="may be repeated; default: this one")
    parser.add_argument("--folder", type=Path, help="keep the environments here, for the next run")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part called {min(unknown)}; choose from {', '.join(PARTS)}")
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for name, check in checks(options.parts or list(PARTS), options.python or [sys.executable], folder):
            try:
                print(f"ok      {name}: {check()}", flush=True)
            except Failure as failure:
                failures += 1
                print(f"FAILED  {name}: {failure}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(str(failure))
