"""Nothing is skipped in silence: what an epilogue cannot mean is refused at its place."""

import functools

import pytest
import torch

import tirx_cuda as tc

X = torch.ones(4, 4)


def marked(error):
    """The text above the carets."""
    *_, line, carets = str(error.value).split("\n")
    return line[carets.index("^") : len(carets)]


@pytest.mark.parametrize(
    ("statement", "place", "message"),
    [
        ("if accum > 0: accum = 1", "if accum > 0: accum = 1", "a if condition else b"),
        ("for i in (1, 2): accum += i", "for i in (1, 2): accum += i", "write each step out"),
        ("while accum: pass", "while accum: pass", "statement"),
        ("accum.relu_()", "accum.relu_()", "its value is not used"),
        ("assert accum", "assert accum", "statement"),
        ("del accum", "del accum", "statement"),
        ("global x", "global x", "statement"),
        ("import os", "import os", "import outside"),
        ("accum[0] = 1", "accum[0]", "only to names"),
        ("x: float", "x: float", "no value"),
        ("é = [y for y in accum]", "[y for y in accum]", "expression"),
        ("x = (y := accum)", "y := accum", "expression"),
        ("x = {1: accum}", "{1: accum}", "expression"),
        ("x = f'{accum}'", "f'{accum}'", "expression"),
        ("x = relu(*accum)", "*accum", "expression"),
        ("x = relu(**accum)", "**accum", r"\*\* in a call"),
        ("x = accum @ accum", "accum @ accum", "`@`"),
        ("x = accum is None", "accum is None", "`is`"),
        ("x = 2j", "2j", "complex"),
        ("x = lambda *rest: 1", "rest", "name each parameter"),
        ("x = = 1", "=", "invalid syntax"),
    ],
)
def test_other_syntax_is_refused_when_it_is_defined(statement, place, message):
    with pytest.raises(tc.TraceError, match=f"^<epilogue>:2: .*{message}") as error:
        tc.epilogue(f"def f(accum):\n    {statement}\n    return accum")
    assert marked(error) == place


@pytest.mark.parametrize(
    ("expression", "place", "message"),
    [
        ("1 + gleu(accum)", "gleu", "gleu is not defined"),
        ("print(accum)", "print(accum)", "cannot call print"),
        ("torch.fft.fft(accum)", "torch.fft.fft(accum)", "cannot call"),
        ("F.dropout(accum)", "F.dropout(accum)", "cannot call dropout"),
        ("math.gamma(accum)", "math.gamma(accum)", "takes only numbers"),
        ("torch.nothing(accum)", "torch.nothing", "torch has no nothing"),
        ("accum.item()", "accum.item", "a tensor's item"),
        ("accum.add_(1)", "accum.add_", "a tensor's add_"),
        ("relu(accum, 1)", "relu(accum, 1)", "argument"),
        ("sum(accum, axis=[0])", "sum(accum, axis=[0])", "axis"),
        ("-sum(accum, dim=[2])", "sum(accum, dim=[2])", "no dimension 2"),
        ("reshape(accum, new_shape=(3, 3))", "reshape(accum, new_shape=(3, 3))", "cannot reshape"),
        ("accum * (1 / 0)", "1 / 0", "division by zero"),
        ("accum * 'two'", "accum * 'two'", "not a str"),
        ("f(accum)", "f(accum)", "calls itself"),
        ("tc.ops.warp_sum(accum)", "tc.ops.warp_sum(accum)", "must be pure"),
        ("accum, 1", "return accum, 1", "returns a tensor"),
    ],
)
def test_what_has_no_meaning_is_refused_when_it_is_used(expression, place, message):
    f = tc.epilogue(f"def f(accum):\n    return {expression}")
    with pytest.raises(tc.Error, match=f"^<epilogue>:2: .*{message}") as error:
        f(X)
    assert marked(error) == place


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("def f(accum):\n    return accum\n    accum += 1", ":3: .*would never run"),
        ("def f(accum):\n    D = accum", ":2: .*must end by returning"),
        ("def f(accum):\n    'Nothing.'", ":1: .*must end by returning"),
        ("def f(x):\n    return x", "needs a parameter named accum"),
        ("def f(accum, arch):\n    return accum", "gemm has its own arch="),
        ("def f(accum, accum):\n    return accum", "duplicate"),
        ("@torch.no_grad()\ndef f(accum):\n    return accum", ":1: .*decorator"),
        ("accum + 1", "must end with a `def`"),
        ("", "must end with a `def`"),
        ("def f(accum):\0", "null"),
        (eval("lambda accum: accum"), "cannot find the source"),
        (functools.partial(torch.add, other=1), "not a partial"),
        (torch.no_grad()(lambda accum: accum), "name each parameter"),
    ],
)
def test_a_bad_definition_is_refused(function, message):
    with pytest.raises(tc.TraceError, match=message):
        tc.epilogue(function)


def looping(x):
    for _ in range(2):
        x = x * x
    return x


def test_an_error_names_the_file_and_line_of_a_helper():
    line = looping.__code__.co_firstlineno + 1
    with pytest.raises(
        tc.TraceError, match=rf"test_refusals.py:{line}: .*\n    for _ in range\(2\):\n    \^"
    ):
        tc.epilogue(lambda accum: looping(accum))(X)


def test_a_captured_tensor_is_refused():
    with pytest.raises(tc.TraceError, match="make it a parameter") as error:
        tc.epilogue(lambda accum: accum + X)(X)
    assert marked(error) == "X"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"examples": {"accum": X, "bias": X[0, :3]}}, "do not broadcast"),
        ({"examples": {"accum": X}}, "needs bias="),
        ({"examples": {"bias": X}}, "need a tensor for accum"),
        ({"examples": {"accum": X, "bias": 1, "E": X}}, "E is neither a parameter nor an output"),
        ({"examples": {"accum": X, "bias": 1, "D": X}}, r"D has shape \(4,\), but its example \(4, 4\)"),
        ({"examples": [X]}, "must be a dict"),
        ({"compute_dtype": torch.int8}, "compute_dtype must be float32"),
    ],
)
def test_examples_check_it_ahead_of_time(options, message):
    text = "def f(accum, bias):\n    D = sum(accum + bias, dim=[1])\n    return D"
    tc.epilogue(text, {"accum": X, "bias": X[0], "D": X[:, :1]})
    with pytest.raises(tc.Error, match=message):
        tc.epilogue(text, **options)
