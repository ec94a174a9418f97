"""Every intrinsic of the library against its reference, and the files that are generated from it."""

import ast
import inspect
import itertools

import pytest
from tvm.script import tirx as T

import tirx_cuda as tc
from scripts import generate_library
from tests.support import ROOT, run_python
from tirx_cuda import ops
from tirx_cuda.arch import ARCHS

MODULES = {
    module.rpartition(".")[2]: list(codegens)
    for module, codegens in itertools.groupby(generate_library.library(), lambda c: c.origin.module)
}


@pytest.mark.sampled(len(MODULES))
@pytest.mark.parametrize("module", MODULES)
def test_it_agrees_with_its_reference_on_every_architecture_it_claims(module):
    """An intrinsic with no reference fails here too. Where there is a GPU, this runs on it as well."""
    codegens = MODULES[module]
    places = tc.check_intrinsic(*(codegen.name for codegen in codegens))
    claimed = [name for name, arch in ARCHS.items() if any(c.exists_on(arch) for c in codegens)]
    assert list(places) == claimed
    assert places[claimed[0]] != "built"


@pytest.mark.parametrize("intrinsic", [ops.pin, ops.prefetch, ops.setmaxnreg], ids=lambda op: op.name)
def test_an_intrinsic_that_changes_no_value_fails_its_check_if_it_does_nothing(intrinsic, monkeypatch):
    monkeypatch.setattr(tc.CODEGEN_REGISTRY[intrinsic.name], "definition", lambda **_: tc.cpp(""))
    with pytest.raises(tc.CheckError, match=r"the scenario .* fails: (a value|ptxas)"):
        tc.check_intrinsic(intrinsic, archs="sm_90a")


@pytest.mark.parametrize("path", generate_library.FILES, ids=lambda path: path.name)
def test_generated_files_are_fresh(path):
    assert path.read_text() == generate_library.FILES[path](), "run: python -m scripts.generate_library"


def test_the_stubs_describe_what_ops_holds():
    tree = ast.parse((ROOT / "tirx_cuda" / "ops.pyi").read_text())
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    assert sorted(functions) == dir(ops)
    for name, node in functions.items():
        intrinsic = getattr(ops, name)
        assert intrinsic is getattr(T.cuda.tc, name)
        assert [argument.arg for argument in node.args.args] == list(inspect.signature(intrinsic).parameters)
    with pytest.raises(AttributeError, match="no 'warp_summ'"):
        _ = ops.warp_summ


@pytest.mark.slow
def test_importing_tvm_loads_no_reference_and_no_rule(tmp_path):
    code = "import sys, tvm; print(*(name for name in sys.modules if name.startswith('tirx_cuda.')))"
    packages = {name.split(".")[1] for name in run_python(tmp_path, code).split()}
    assert "intrinsics" in packages
    assert not packages & {"checking", "selection", "emulator", "runtime", "kernels"}
