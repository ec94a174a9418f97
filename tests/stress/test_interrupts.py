"""Ctrl-C at any moment arrives as KeyboardInterrupt, and spoils nothing for the next try."""

import random
import signal
import sys
import time
import zipfile

import pytest
import torch
import tvm_ffi
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.stress.support import X, adding, run
from tests.support import map_function
from tirx_cuda.compiler import cache
from tirx_cuda.runtime.export.wheel import write_wheel


def interrupted(work, rounds):
    """Timers only choose the moments. `work` takes a number that it has not had before."""
    raised, generator, count = [], random.Random(0), 0

    def interrupt(_, frame):
        raised.append(True)
        signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    signal.signal(signal.SIGALRM, interrupt)
    sys.unraisablehook = lambda _: raised.clear()  # Python itself drops one that strikes in a `__del__`
    work(0)
    started = time.perf_counter()
    work(1)
    seconds = time.perf_counter() - started
    for number in range(2, 2 + rounds):
        raised.clear()
        try:
            signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-4, seconds))
            work(number)
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert not raised, "an interrupt was swallowed"
        except KeyboardInterrupt:
            count += 1
            work(number)
    assert count


def building(rounds):
    functions = [
        map_function(lambda x, n=n: T.cuda.tc.max_nan(x, float(n)), "float32") for n in range(rounds + 2)
    ]

    def work(number):
        out = torch.zeros(32)
        tc.build(functions[number])(X, out)
        assert torch.equal(out, X.clamp(min=number))

    interrupted(work, rounds)


def emulating(rounds):
    x = torch.randn(16, 1024)

    def work(_):
        with tc.emulator.record() as profiles:
            torch.testing.assert_close(tc.kernels.softmax(x), x.softmax(-1))
        assert len(profiles) == 1

    interrupted(work, rounds)


@pytest.mark.slow
@pytest.mark.parametrize(("work", "rounds"), [(building, 30), (emulating, 60)])
def test_ctrl_c(tmp_path, work, rounds):
    run(tmp_path, work, rounds)


def pressing(count):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    survived = []

    @tvm_ffi.register_global_func("tvm_callback_cuda_postproc")
    def press(source, target):
        for number in range(count):
            signal.raise_signal(signal.SIGINT)
            survived.append(number)
        return source

    with pytest.raises(KeyboardInterrupt):
        tc.build(adding(1))
    assert (survived, signal.getsignal(signal.SIGINT)) == ([0], signal.default_int_handler)


@pytest.mark.parametrize("count", [1, 3])
def test_the_first_ctrl_c_waits_for_tvm_and_the_second_does_not(tmp_path, count):
    run(tmp_path, pressing, count)


ZIP_WRITERS = {
    "cache entry": lambda folder: cache.store("0" * 64, {"part": b"data"}),
    "artifact": lambda folder: tc.build(adding(1)).export(folder / "a.tirx"),
    "wheel": write_wheel,
}


def pressing_inside_zipfile(kind, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ZIP_WRITERS[kind](folder)  # so that no build is left to write a cache entry first
    before = {path: (path.stat().st_ino, path.read_bytes()) for path in folder.iterdir()}
    stock = zipfile._get_compressor

    def press_once(*args):
        zipfile._get_compressor = stock
        signal.raise_signal(signal.SIGINT)
        return stock(*args)

    zipfile._get_compressor = press_once
    with pytest.raises(KeyboardInterrupt):
        ZIP_WRITERS[kind](folder)
    assert {path: (path.stat().st_ino, path.read_bytes()) for path in folder.iterdir()} == before


@pytest.mark.parametrize("kind", ZIP_WRITERS)
def test_ctrl_c_while_a_zip_file_is_packed(tmp_path, kind):
    (folder := tmp_path / "out").mkdir()
    run(tmp_path / "cache", pressing_inside_zipfile, kind, folder)
