"""What a failed check, such as of an index, leaves behind."""

import collections
import functools

import pytest
import torch

import tirx_cuda as tc
from tests.devices.support import on_every_device
from tests.runtime.programs import axpy
from tirx_cuda.devices import flags
from tirx_cuda.devices.table import device_for


def writes(state, cache, table, i, divisor):
    state[1:].add_(table[i])
    cache.index_copy_(0, torch.arange(2, device=i.device), state[:2])
    cache[2:].copy_(i // divisor)


@on_every_device
def test_no_value_that_was_read_through_a_bad_index_is_written(device):
    compiled, tensor = (
        tc.compile(writes, device),
        functools.partial(torch.tensor, device=device_for(device).memory),
    )
    for index, divisor, error, expected in (
        ([1, 3], [1, 1], None, [[1, 12, 14], [1, 12, 1, 3]]),
        ([1, 9], [1, 1], tc.IndexingError, [[1, 1, 1], [5, 5, 1, 9]]),
        ([1, 3], [1, 0], tc.GraphError, [[1, 12, 14], [1, 12, 5, 5]]),
    ):
        state, cache, raised = tensor([1.0] * 3), tensor([5.0] * 4), None
        try:
            compiled(state, cache, tensor([10.0, 11, 12, 13]), tensor(index), tensor(divisor))
        except tc.GraphError as caught:
            raised = type(caught)
        assert raised is error
        assert [state.tolist(), cache.tolist()] == expected


def test_a_kernel_may_write_only_its_outputs():
    x = tc.Tensor(torch.ones(8), "emulator")
    with pytest.raises(tc.GraphError, match=r"writes \w+, so kernel_call needs a tc.Output"):
        tc.kernel_call(axpy, tc.Output((8,), torch.float32), x, 2.0).realize()


def test_a_scatter_s_own_index_costs_no_launch():
    cache = tc.Tensor(torch.zeros(8, 4), "emulator")
    cache.index_copy_(0, torch.tensor([1, 5]), torch.ones(2, 4))
    assert len(cache.plan().schedule.work_items) == 1


def test_a_replay_s_failure_is_raised_by_the_next_call(monkeypatch):
    """A call made while the device claims to be captured stands for the capture and one replay."""
    monkeypatch.setattr(flags, "_captured", collections.defaultdict(dict))
    device, table = device_for("cpu"), torch.arange(5.0)
    compiled = tc.compile(lambda i: table[i] + 0.25, "cpu")

    def replay(index):
        with monkeypatch.context() as patch:
            patch.setattr(device, "is_captured", lambda: True)
            patch.setattr(device, "synchronise", None)  # a capture forbids it
            return compiled(torch.tensor([index] * 7))

    with pytest.raises(tc.GraphError, match="once before capturing"):
        replay(1)
    compiled(torch.tensor([0] * 7))
    replay(9)
    assert replay(2).tolist() == [2.25] * 7
    with pytest.raises(tc.IndexingError, match="earlier replay of a CUDA graph"):
        compiled(torch.tensor([3] * 7))
    assert compiled(torch.tensor([3] * 7)).tolist() == [3.25] * 7
