"""The checks that the library's functions share."""

import itertools

import numpy as np
import torch

from tirx_cuda.kernels import checks


def test_overlap_is_seen_between_storages_of_one_memory():
    memory = np.zeros(4, np.float32)
    parts = [memory[start:stop] for start, stop in itertools.combinations(range(5), 2)]
    for a, b in itertools.product(parts, repeat=2):
        assert checks.overlaps(torch.from_numpy(a), torch.from_numpy(b)) == np.shares_memory(a, b)
