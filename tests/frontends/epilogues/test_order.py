"""Moving permutations and starting reductions early changes no result, whatever the chain of views."""

import random

import torch

import tirx_cuda as tc
from tests.frontends.epilogues.support import factors
from tirx_cuda.frontends.epilogues import order
from tirx_cuda.graph.graph import reachable
from tirx_cuda.graph.ops import evaluate


def values_of(outputs):
    values = {}
    for node in reachable(outputs):
        is_input = node.op == "input"
        operands = [values[x] for x in node.inputs]
        values[node] = node.data.numpy().reshape(node.shape) if is_input else evaluate(node, operands)
    return [torch.tensor(values[node].copy()) for node in outputs]


def random_chain(generator):
    """The same steps on a lazy product and on torch's. Every value is a small multiple of 1/16, so exact."""
    m, n = (generator.choice([1, 6, 16, 20, 32, 48]) for _ in range(2))
    a, b = (x.float() for x in factors(m, n, (2,), generator.choice([(), (2,)])))
    pair = tc.Tensor(a, "interpreter") @ b, a @ b
    for _ in range(generator.randint(0, 4)):
        shape, step = pair[1].shape, generator.choice(["permute", "permute", "split", "merge", "add"])
        axis = generator.randrange(len(shape))
        if step == "permute":
            axes = generator.sample(range(len(shape)), len(shape))
            pair = [x.permute(axes) for x in pair]
        elif step == "split":
            part = generator.choice([d for d in (1, 2, 3, 16) if shape[axis] % d == 0])
            pair = [x.unflatten(axis, (-1, part)) for x in pair]
        elif step == "merge":
            pair = [x.flatten(max(axis - 1, 0), axis) for x in pair]
        else:
            other = torch.randint(9, [generator.choice([1, size]) for size in shape]).float()
            pair = [x.relu() + other for x in pair]
    dims = generator.sample(range(pair[1].ndim), generator.randint(1, pair[1].ndim))
    op = generator.choice(["sum", "amax"])
    return [[x.half().float(), getattr(x, op)(dims)] for x in pair]


def test_a_seeded_sweep():
    generator, partials = random.Random(0), 0
    for case in range(300):
        lazy, expected = random_chain(generator)
        outputs = order.with_partials(order.with_permutations_last([x._node for x in lazy]))
        partials += any(node.op == "partial" for node in reachable(outputs))
        for actual, wanted in zip(values_of(outputs), expected, strict=True):
            assert torch.equal(actual, wanted), case
    assert partials > 75
