import pytest
import torch
from torch.utils import _pytree as pytree

import tirx_cuda as tc

newer_dynamo = pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 follows less of Python")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def copies(args):
    return pytree.tree_map_only(torch.Tensor, torch.clone, args)


def agrees(function, *args, compiled=None, **tolerances):
    """With eager, in its results and in what becomes of its arguments. Returns the results."""
    compiled, others = compiled or tc.compile(function, "interpreter"), copies(args)
    results = compiled(*args)
    torch.testing.assert_close(results, function(*others), **tolerances)
    torch.testing.assert_close(args, others, **tolerances)
    return results


def kinds(function, *args):
    return [item.kind for item in tc.compile(function, "emulator").plan(*args).schedule.work_items]
