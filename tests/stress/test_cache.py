"""One cache folder under contention and mistreatment. tests/compiler/test_cache.py damages its entries."""

import ctypes
import os
import resource
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import tirx_cuda as tc
from tests.stress.support import adding, check_adding, exit_code, run, start
from tirx_cuda.compiler import cache, program


def suffixes(folder):
    return sorted(path.suffix for path in folder.rglob("*") if path.is_file())


def builds_in_turn(worker, limit=""):
    os.environ["TIRX_CUDA_CACHE_MIB"] = limit
    for step in range(4):
        check_adding(1 + (worker + step) % 4)
    x = torch.randn(3, 64 + 8 * (worker % 2))
    torch.testing.assert_close(tc.kernels.softmax(x), x.softmax(-1))


def all_are_hits(*amounts):
    with mock.patch.object(program, "lower", side_effect=AssertionError("a miss")):
        for amount in amounts:
            check_adding(amount)


def eight_threads():
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(builds_in_turn, range(8)))


@pytest.mark.slow
def test_eight_threads(tmp_path):
    run(tmp_path, eight_threads)
    run(tmp_path, all_are_hits, 1, 2, 3, 4)
    assert suffixes(tmp_path) == [".zip"] * 12  # for each of six kernels, the whole build and NVRTC's part


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["", pytest.param("0.1", marks=pytest.mark.slow)])
def test_eight_processes(tmp_path, limit):
    """Under a limit, they also remove one another's entries."""
    children = [start(tmp_path, builds_in_turn, worker, limit) for worker in range(8)]
    assert list(map(exit_code, children)) == [0] * 8
    if limit:
        assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*.zip")) <= 0.1 * 2**20
    else:
        run(tmp_path, all_are_hits, 1, 2, 3, 4)
        assert suffixes(tmp_path) == [".zip"] * 12


def with_room_for(size, dies):
    """The system cuts a write short at this size, and then kills the process or reports an error."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if dies else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    with pytest.warns(UserWarning, match="cannot write the cache"):
        check_adding(5)


def test_a_kill_in_the_middle_of_a_write(tmp_path):
    assert exit_code(start(tmp_path, with_room_for, 3000, True)) == -signal.SIGXFSZ
    (unfinished,) = tmp_path.rglob("*.tmp")
    assert (unfinished.stat().st_size, suffixes(tmp_path)) == (3000, [".tmp"])
    run(tmp_path, check_adding, 5)
    assert unfinished.exists()  # for all that others know, its writer is at work
    os.utime(unfinished, (0, 0))
    run(tmp_path, check_adding, 6)
    assert suffixes(tmp_path) == [".zip"] * 4


def test_a_full_disk(tmp_path):
    run(tmp_path, with_room_for, 3000, False)
    assert suffixes(tmp_path) == []


def reading_only():
    # capset(2) with empty sets, without which root could write anyway
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
    all_are_hits(7)
    with pytest.warns(UserWarning, match="Permission denied"):
        check_adding(8)


def test_a_read_only_folder_still_serves(tmp_path):
    run(tmp_path, check_adding, 7)
    (tmp_path / "v1").chmod(0o555)
    try:
        run(tmp_path, reading_only)
    finally:
        (tmp_path / "v1").chmod(0o755)
    assert suffixes(tmp_path) == [".zip"] * 2


def test_the_limit_removes_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv("TIRX_CUDA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TIRX_CUDA_CACHE_MIB", "1")
    parts = {"data": bytes(300_000)}
    for age, key in enumerate("abc"):
        cache.store(key, parts)
        os.utime(tmp_path / "v1" / f"{key}.zip", (age, age))
    (tmp_path / "v1" / "notes.txt").write_bytes(bytes(2 << 20))
    assert cache.load("a") == parts
    cache.store("d", parts)
    assert sorted(os.listdir(tmp_path / "v1")) == ["a.zip", "c.zip", "d.zip", "notes.txt"]

    for bad in ("1GB", "-1", "nan"):
        monkeypatch.setenv("TIRX_CUDA_CACHE_MIB", bad)
        with pytest.warns(UserWarning, match="TIRX_CUDA_CACHE_MIB"):
            cache.store("e", parts)
    assert suffixes(tmp_path).count(".zip") == 4
    monkeypatch.setenv("TIRX_CUDA_CACHE_MIB", "0")
    assert tc.build(adding(9)).cubin
    assert suffixes(tmp_path) == [".txt"]
