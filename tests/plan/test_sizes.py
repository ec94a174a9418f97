"""Symbolic sizes, and indices made of them, against Python's integers."""

import itertools
import operator
import random

import numpy as np
import pytest

from tirx_cuda.graph.sizes import Symbols, divides, surely_not_negative
from tirx_cuda.plan.index import Index, located

VALUES = list(itertools.product((2, 3, 4, 6, 12), repeat=2))


def formula(choose, depth):
    """A function of two numbers, which may branch."""
    if not depth:
        number = choose.randint(-3, 6)
        return choose.choice([lambda a, b: a, lambda a, b: b, lambda a, b: number])
    left, right = formula(choose, depth - 1), formula(choose, choose.randrange(depth))
    op = choose.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max])
    divisor = op in (operator.floordiv, operator.mod)
    return lambda a, b: op(left(a, b), (right(a, b) or 1) if divisor else right(a, b))


def test_a_size_is_right_wherever_its_guards_hold():
    choose, served = random.Random(0), 0
    for _ in range(300):
        function, symbols, hints = formula(choose, 3), Symbols(), choose.choice(VALUES)
        size = function(*map(symbols.new, hints))
        holds, evaluate = symbols.closed(), symbols.evaluator([size])
        assert holds(*hints)
        for values in (values for values in VALUES if holds(*values)):
            served += 1
            assert evaluate(values) == [exact := function(*values)]
            assert exact >= 0 or not surely_not_negative(size)
            assert exact % 2 == 0 or not divides(2, size)
    assert served > 150 * len(VALUES)


def test_a_plain_number_fixes_a_size_and_no_guard_may_come_late():
    symbols = Symbols()
    a, b = symbols.new(3), symbols.new(5)
    assert list(range(a)) == [0, 1, 2]
    holds = symbols.closed()
    assert (holds(3, 9), holds(4, 5)) == (True, False)
    with pytest.raises(AssertionError):
        int(b)


def value_of(index, variables):
    def of(atom):
        if atom.inner is None:
            return variables[atom.name]
        inner = value_of(atom.inner, variables)
        if atom.name:
            op = {"*": operator.mul, "/": operator.floordiv, "%": operator.mod}[atom.name[0]]
            return op(inner, variables[atom.name[1:]])
        return inner // atom.divisor % atom.extent if atom.extent else inner // atom.divisor

    return index.constant + sum(of(atom) * factor for atom, factor in index.terms)


@pytest.mark.parametrize("order", [*itertools.permutations(range(4))])
def test_an_index_with_parameters_finds_a_view_s_elements(order):
    def view(a, b):
        """A transpose of a slice, in which one axis runs backwards."""
        shape, strides = (a, 4, b - 1, 2), (8 * b, -2 * b, 2, 1)
        return [shape[axis] for axis in order], [strides[axis] for axis in order], 6 * b + 2

    symbols, parameters = Symbols(), []
    shape, strides, offset = view(symbols.new(5), symbols.new(7))
    element = Index.variable("row") * shape[-1] + Index.variable("column", shape[-1])
    index = located(element, shape, strides, offset)
    index = index.with_parameters(lambda size: parameters.append(size) or f"p{len(parameters) - 1}")
    holds, evaluate = symbols.closed(), symbols.evaluator(parameters)
    for values in (values for values in VALUES if values[1] > 2):
        assert holds(*values)
        shape, strides, offset = view(*values)
        expected = (np.indices(shape).T @ strides + offset).T.ravel()
        variables = {f"p{number}": value for number, value in enumerate(evaluate(values))}
        variables["row"], variables["column"] = divmod(np.arange(len(expected)), shape[-1])
        assert (value_of(index, variables) == expected).all()
