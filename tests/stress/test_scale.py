"""Many registrations, builds and launches. Memory is measured once it has had time to settle."""

import os
import shutil

import pytest
import torch
from tvm.script import tirx as T

import tirx_cuda as tc
from scripts import standin
from tests.stress.support import X, adding, resident_mib, run
from tests.support import ROOT, run_map, run_python

pytestmark = pytest.mark.slow


def registering(count):
    def define(amount):
        @tc.register_codegen(f"ptx.stress_add_{amount}")
        def add(x: tc.i32) -> tc.i32:
            return tc.asm(f"add.s32 $out, $x, {amount};")

    before, x = len(tc.CODEGEN_REGISTRY), X.int()
    for amount in range(count):
        define(amount)
    assert len(tc.CODEGEN_REGISTRY) == before + count
    for amount in (0, count // 2, count - 1):
        assert torch.equal(run_map(getattr(T.ptx, f"stress_add_{amount}"), x), x + amount)


def test_ten_thousand_registrations(tmp_path):
    run(tmp_path, registering, 10_000)


def growth_mib(work, count):
    for number in range(count // 5):
        work(number)
    before = resident_mib()
    for number in range(count // 5, count):
        work(number)
    return resident_mib() - before


def building(count):
    """Each is a different kernel. Keeping even their PTX and cubins would take 10 MiB."""
    os.environ["TIRX_CUDA_CACHE_MIB"] = "4"
    growth = growth_mib(lambda number: tc.build(adding(number)), count)
    assert growth < 8, growth


def test_a_thousand_builds(tmp_path):
    run(tmp_path, building, 1000)


def emulating(count):
    kernel, out = tc.build(adding(1)), torch.zeros(32)
    growth = growth_mib(lambda _: kernel(X, out), count)
    assert growth < 1, growth
    assert torch.equal(out, X + 1)


def test_emulated_launches(tmp_path):
    run(tmp_path, emulating, 10_000)


@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in driver needs a C compiler")
@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of torch needs the real libcudart")
def test_a_hundred_thousand_launches(tmp_path):
    code = """
        import sys
        import torch
        import tirx_cuda as tc
        from scripts import standin
        from tests.stress.support import X, adding
        from tests.stress.test_scale import growth_mib

        kernel, x, y = tc.build(adding(1)), standin.as_cuda(X), standin.as_cuda(X.clone())
        tc.export(lambda a, b: kernel(a, b), sys.argv[1], X, X.clone())
        loaded = tc.load(sys.argv[1])
        torch.cuda.current_stream = lambda device: Stream

        class Stream:
            cuda_stream = 0

        for launch in (kernel, lambda a, b: tc.kernels.softmax(a, out=b), loaded):
            print(growth_mib(lambda _: launch(x, y), 100_000))
            with standin.watching() as driver:
                launch(x, y)
            assert len(driver.launches) == 1
    """
    environment = standin.environment(tmp_path) | {"PYTHONPATH": str(ROOT)}
    growths = run_python(tmp_path, code, tmp_path / "a.tirx", **environment).split()
    assert max(map(float, growths)) < 1, growths  # 16 bytes a launch would be more
