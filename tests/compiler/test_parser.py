"""What we change in TVM's parser: only the meanings that it loses, and only while it still loses them."""

import json

import pytest
import tvm
import tvm_ffi
from tvm import tirx
from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder

from tests.compiler.test_hook import WITHOUT_PLUGIN
from tests.support import run_python

F = "T.cuda.atomic_add(N.ptr_to([0]), 1)"
# If one of these comes out the same without the plugin, TVM has mended it, and our mend can go.
LOST = {
    "a float zero": "X[0] = X[1] * 0.0",
    "a float literal": "X[0] = T.floor(T.float16(1023.9))",
    "a literal that wraps": "N[0] = T.int32(3) << 31",
    "a large literal": 'N[0] = T.Cast("int32", T.uint64(2**64 - 1))',
    "a dropped call": f"N[1] = {F} * 0",
    "a repeated call": f"N[1] = T.abs({F})",
    "a chained comparison": f"N[1] = 0 < {F} < 5",
    "a loop's bounds": f"for i in range({F}, {F}): N[1] = i",
    "an augmented assignment": f"N[{F}] += 1",
    "a tuple assignment": "a = N[0]\nb = N[1]\nif a > b: a, b = b, a\nN[0] = a",
    "an assignment to a parameter": "if n > 4: n = 4\nN[0] = n",
    "a literal's variable": "total = 0\ntotal += X[0]\nX[1] = total",
    "a loop's variable": "i = 0\nfor i in range(n): N[i] = 0\nN[0] = i",
    "a loop's else": "for i in range(n): N[i] = 0\nelse: N[0] = 1",
    "an annotated assignment": "a = N[0]\nif n > 0:\n    a: T.int32 = 1\nN[0] = a",
    "a wide mask": 'N[0] = T.Cast("int32", T.Cast("int64", n) & 0xFFFFFFFF00 > 0)',
    "a sum of bools": "N[0] = (n > 0) + (n > 1)",
    "membership": "N[0] = n in [1, 2]",
    "a grid's bounds": "for i, j in T.grid(2, N[0]): N[0] = 0",
    "a bare return": "if n > 0: return",
    "an inline argument": "@T.inline\ndef f(a):\n    N[0] = 0\n    N[1] = a\nf(N[0])",
}
KEPT = [
    "a, b = N[0], N[1]\nN[2] = a + b",
    "total = 0\nfor i in range(n): total += N[i]\nN[0] = total",
    "x = 0.0\nif n > 0: x = X[0] * 0.1 + T.float32(0.1)\nX[1] = x * 1.0",
    "if n > 4:\n    n = 4\n    N[0] = n",
    "i = N[0]\nN[1] = i\nfor i in range(4): N[i] = 0",
    f"for i in range({F}): N[1] += T.max(i, 0)",
    "@T.inline\ndef f(a, k):\n    N[k] = a + a\nf(N[0] + 1, t)",
    "N[0] = 0 < n < 5",
]

SCRIPTS = """
import json, runpy, sys, textwrap
import tvm
from tvm.script import tirx as T

HEAD = '''@T.prim_func
def kernel(N: T.Buffer((8,), "int32"), X: T.Buffer((8,), "float32"), n: T.int32):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([1])
'''
scripts = {}
for number, text in enumerate(json.loads(sys.argv[1])):
    path = f"{sys.argv[0]}{number}.py"
    with open(path, "w") as file:
        file.write(HEAD + textwrap.indent(text, "    "))
    try:
        scripts[text] = runpy.run_path(path, {"T": T})["kernel"].script()
    except tvm.error.DiagnosticError:
        scripts[text] = None
print(json.dumps(scripts))
"""


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """Each text as the parser reads it with the plugin, and without."""
    texts, folder = json.dumps([*LOST.values(), *KEPT]), tmp_path_factory.mktemp("scripts")
    return [json.loads(run_python(folder, start + SCRIPTS, texts)) for start in ("", WITHOUT_PLUGIN)]


@pytest.mark.slow
def test_tvm_still_loses_each_meaning_that_we_mend(scripts):
    ours, stock = scripts
    assert [name for name, text in LOST.items() if ours[text] == stock[text]] == []
    assert [name for name, text in LOST.items() if ours[text] is None] == ["a loop's else"]


def test_what_tvm_parses_rightly_is_left_alone(scripts):
    ours, stock = scripts
    assert all(stock[text] for text in KEPT)
    assert [ours[text] for text in KEPT] == [stock[text] for text in KEPT]


def test_an_equality_under_a_builder_is_no_literal():
    """There `n == 0` is an object that only later becomes an expression."""
    n = tirx.Var("n", "int32")
    with IRBuilder():
        made = [T.cast(n == 0, "uint32"), T.cast(n != 0, "bool"), 5 - (n == 0)]
    expected = [tirx.Cast("uint32", tirx.EQ(n, 0)), tirx.NE(n, 0), 5 - tirx.Cast("int32", tirx.EQ(n, 0))]
    assert all(map(tvm_ffi.structural_equal, made, expected))


def test_an_ill_formed_function_gets_tvms_own_report():
    shared = T.Buffer((4,), "float32")
    with pytest.raises(tvm.error.DiagnosticError, match="multiple nested definitions"):

        @T.prim_func
        def copy(A: shared, B: shared):
            B[0] = A[0]
