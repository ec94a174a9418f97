"""Stress runs in child processes, forked from one that has imported TVM, so that each starts at once."""

import gc
import multiprocessing
import os
from pathlib import Path

import torch

import tirx_cuda as tc
from tests.support import map_function

X = torch.arange(32.0)

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "tirx_cuda.kernels", "tirx_cuda.selection.library"])


def start(cache, function, *args):
    child = _context.Process(target=_with_cache, args=(cache, function, *args), daemon=True)
    child.start()
    return child


def _with_cache(cache, function, *args):
    os.environ["TIRX_CUDA_CACHE_DIR"] = str(cache)
    function(*args)


def exit_code(child):
    child.join(600)
    child.kill()
    return child.exitcode


def run(cache, function, *args):
    assert exit_code(start(cache, function, *args)) == 0


def adding(amount):
    return map_function(lambda x: x + float(amount), "float32")


def check_adding(amount):
    out = torch.zeros(32)
    tc.build(adding(amount))(X, out)
    assert torch.equal(out, X + amount)


def resident_mib():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
