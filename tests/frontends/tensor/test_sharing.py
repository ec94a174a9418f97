"""Memory that the user holds too: a lazy tensor has the values of when it was made, or none."""

import numpy as np
import pytest
import torch

import tirx_cuda as tc
from tirx_cuda.frontends.tensor.sharing import Sums


def lazy(data):
    return tc.Tensor(data, "interpreter")


def in_inference_mode(x):
    with torch.inference_mode():
        x[1] = 9


SOURCES = {
    "torch": lambda: (x := torch.ones(3), lazy(x)),
    "inference": lambda: (x := torch.inference_mode()(torch.ones)(3), lazy(x)),
    "NumPy": lambda: (torch.from_numpy(x := np.ones(3, "f")), lazy(x)),
    "a result": lambda: ((x := lazy([0.0, 0, 0]) + 1).torch(), x),
}
WRITES = {
    "torch": in_inference_mode,
    ".data": lambda x: in_inference_mode(x.data),
    "NumPy": lambda x: x.numpy().put(1, 9),
    "compiled": tc.compile(lambda x: x[1:2].fill_(9) is None, "interpreter"),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("source", SOURCES)
def test_a_later_write_is_never_read(source, write):
    memory, x = SOURCES[source]()
    done, pending = (x * 2).realize(), x * 2
    with torch.inference_mode(source == "inference"):
        WRITES[write](memory)
    later = x * 2
    with pytest.raises(tc.GraphError, match="written after it was made"):
        pending.tolist()
    assert (done.tolist(), later.tolist(), x.tolist()) == ([2, 2, 2], [2, 18, 2], [1, 9, 1])


def test_nor_is_a_write_to_memory_that_is_handed_out_later():
    x = lazy([1.0, 2.0])
    pending = x * 2
    x.numpy()[0] = 5
    with pytest.raises(tc.GraphError, match="written after it was made"):
        pending.tolist()


def test_a_tensor_that_has_lost_its_value_spoils_no_other():
    memory = torch.ones(2)
    x = lazy(memory)
    lost = x * 2
    memory.fill_(3)
    x += 1
    assert x.tolist() == memory.tolist() == [4, 4]
    with pytest.raises(tc.GraphError, match="written after it was made"):
        lost.tolist()


@pytest.mark.parametrize(
    "data", [np.arange(3, dtype="f")[::-1], np.arange(3, dtype=">f4"), torch.ones(3)._neg_view()]
)
def test_a_write_that_would_not_reach_the_data_is_refused(data):
    x = lazy(data)
    with pytest.raises(tc.GraphError, match="would not reach"):
        x += 1
    assert x.tolist() == data.tolist()


def test_a_gpus_checksum_sees_a_changed_element_and_a_swap():
    x = torch.randn(5000, generator=torch.Generator().manual_seed(0))
    before = Sums.of(x)
    assert Sums.of(x.clone()) == before
    for i, j in [(0, 1), (7, 1500), (4998, 4999)]:
        changed, swapped = x.clone(), x.clone()
        changed[j] += 1
        swapped[[i, j]] = x[[j, i]]
        assert before not in (Sums.of(changed), Sums.of(swapped))
