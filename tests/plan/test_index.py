"""However an index is simplified, it has the value that plain arithmetic gives."""

import itertools
import random

import numpy as np

from tirx_cuda.graph.layout import Layout
from tirx_cuda.plan.index import Index, located


def value(index, variables):
    def of(atom):
        if atom.inner is None:
            return variables[atom.name]
        quotient = value(atom.inner, variables) // atom.divisor
        return quotient % atom.extent if atom.extent else quotient

    return index.constant + sum(of(atom) * factor for atom, factor in index.terms)


def test_simplification_keeps_the_value():
    grid = dict(zip("abc", np.meshgrid(range(40), range(6), range(8)), strict=True))
    for seed in range(600):
        choose = random.Random(seed)
        pool = [
            (Index.variable(name, extent), grid[name]) for name, extent in zip("abc", (0, 6, 8), strict=True)
        ]
        for _ in range(10):
            (x, x_value), (y, y_value) = choose.choices(pool, k=2)
            n, k = choose.choice([2, 3, 4, 6, 8, 12, 48]), choose.randint(-9, 9)
            index, expected = choose.choice([
                (x * n + y, x_value * n + y_value),
                (x * k + n, x_value * k + n),
                (x // n, x_value // n),
                (x % n, x_value % n),
                (x // n * n + x % n, x_value),
            ])  # fmt: skip
            low, high = index.bounds
            assert np.all(value(index, grid) == expected), seed
            assert low <= expected.min() <= expected.max() <= high, seed
            pool.append((index, expected))


def test_a_reshape_and_its_inverse_cancel():
    element = Index.variable("e")
    there = located(element, (5, 4, 6), (6, 30, 1))
    assert located(there, (4, 5, 6), (6, 24, 1)).stride("e") is None  # the batch's size would decide it
    assert located(element, (7, 4, 6), (24, 6, 1)) == element
    assert located(Index.variable("row") * 64 + Index.variable("column", 64), (9, 64), (0, 1)).variables == {
        "column"
    }


def test_a_layout_reshapes_just_when_numpy_can():
    base = np.arange(4 * 6 * 4).reshape(4, 6, 4)
    for order, step in itertools.product(itertools.permutations(range(3)), (1, 2)):
        array = base[:, ::step].transpose(order)
        layout = Layout(array.shape, tuple(stride // base.itemsize for stride in array.strides))
        for shape in itertools.product(range(1, 25), repeat=2):
            if array.size % (shape[0] * shape[1]) == 0:
                expected = array.reshape(*shape, -1)
                reshaped = layout.reshape(expected.shape)
                assert (reshaped is not None) == np.shares_memory(expected, base)
                if reshaped:
                    assert np.all(np.tensordot(reshaped.strides, np.indices(expected.shape), 1) == expected)
