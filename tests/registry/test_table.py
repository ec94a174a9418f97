"""Names, conflicts, overrides and the FFI global."""

import pickle

import pytest
import torch
import tvm
import tvm_ffi
from tvm.backend.cuda.codegen import registry as tvm_registry
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import map_function, run_map, stock_source

X = torch.arange(32.0)


def times(factor):
    def scale(x: tc.f32) -> tc.f32:
        return tc.cpp(f"return x * {factor};")

    return scale


@pytest.mark.parametrize("namespace", ["cuda", "ptx", "ptx_legacy", "s_tir", "nvshmem", "nki"])
def test_every_spelling_is_one_op(namespace):
    name = f"tirx.{namespace}.spelled_x"
    spellings = [name, f"{namespace}.spelled_x", f"{namespace}_spelled_x", f"tirx.{namespace}_spelled_x"]
    intrinsic = tc.register_codegen(name)(times(2))
    assert getattr(T, namespace).spelled_x is intrinsic
    for spelling in spellings:
        assert tc.canonical_name(spelling) == name
        assert tc.get_codegen(spelling) is tc.CODEGEN_REGISTRY[spelling] is tc.CODEGEN_REGISTRY[name]
    assert torch.equal(run_map(intrinsic, X), 2 * X)


@pytest.mark.parametrize("name", ["cuda.group.deeper.scale", "flat_scale"])
def test_grouped_and_flat_names_print_and_parse(name):
    function = map_function(tc.register_codegen(name)(times(3)), "float32")
    assert f"T.{name}(" in function.script()
    tvm.ir.assert_structural_equal(tvm.script.from_source(function.script()), function)


@pytest.mark.parametrize(
    "name",
    [
        "",
        "cuda.",
        "cuda.a b",
        "cuda.class",
        "cuda..x",
        "cdua.x",
        "cuda.é",
        None,
        3,
        "cuda.wgmma",
        "ptx.cvt.x",
    ],
)
def test_bad_names_are_refused(name):
    with pytest.raises(tc.RegistrationError):
        tc.register_codegen(name)(times(2))


def test_decorator_without_a_name():
    with pytest.raises(tc.RegistrationError, match="needs the op's name"):
        tc.register_codegen(times(2))


@pytest.mark.parametrize("options", [{"arch": "ampere"}, {"arch": 80}, {"backend": "sm_80"}, {"pure": "yes"}])
def test_bad_options_register_nothing(options):
    with pytest.raises(tc.Error, match="bad_options"):
        tc.register_codegen("cuda.bad_options", **options)(times(2))
    assert tc.get_codegen("cuda.bad_options") is None
    assert not hasattr(T.cuda, "bad_options")


def test_registry_is_read_only():
    with pytest.raises(TypeError):
        tc.CODEGEN_REGISTRY["tirx.cuda.x"] = None
    assert tc.get_codegen("cuda.never_registered") is None


def test_a_second_definition_names_both_places():
    @tc.register_codegen("cuda.taken")
    def first(x: tc.f32) -> tc.f32:
        return tc.cpp("return x + 1;")

    def second(x: tc.f32) -> tc.f32:
        return tc.cpp("return x + 2;")

    with pytest.raises(
        tc.RegistrationError, match=r"first at .*test_table.py:\d+.*second at .*override=True"
    ):
        tc.register_codegen("cuda_taken")(second)
    assert torch.equal(run_map(T.cuda.taken, X), X + 1)
    tc.register_codegen("cuda_taken", override=True)(second)
    assert torch.equal(run_map(T.cuda.taken, X), X + 2)


CELL = """
@tc.register_codegen("cuda.{name}")
def cell(x: tc.f32) -> tc.f32:
    return tc.asm("add.f32 $out, $x, {amount};")
"""


def test_a_notebook_cell_run_again_replaces_its_definition():
    notebook = {"tc": tc, "__name__": "__main__"}
    for run, amount in enumerate([1.0, 5.0]):
        exec(
            compile("\n" * run + CELL.format(name="rerun", amount=amount), f"<cell {run}>", "exec"), notebook
        )
        assert torch.equal(run_map(T.cuda.rerun, X), X + amount)


def test_two_definitions_in_one_file_conflict_even_with_one_python_name():
    with pytest.raises(tc.RegistrationError, match="already defined"):
        exec(CELL.format(name="pasted", amount=1.0) * 2, {"tc": tc, "__name__": "pasted"})


@pytest.mark.parametrize("name", ["cuda.fdividef", "ptx.popc", "cuda.warp_sum", "cuda_printf", "exp"])
def test_a_builtin_name_is_refused(name):
    with pytest.raises(tc.RegistrationError, match=r"built-in.*scale at .*test_table.py"):
        tc.register_codegen(name)(times(2))


def test_an_override_that_could_never_run_is_refused():
    with pytest.raises(tc.RegistrationError, match="lowers it before"):
        tc.register_codegen("exp", override=True)(times(2))


def test_override_inside_a_with_block():
    def subtract(a: tc.f32, b: tc.f32) -> tc.f32:
        return tc.asm("sub.f32 $out, $a, $b;")

    def halve(x):
        return T.cuda.fdividef(x, T.float32(2))

    before, codegen = stock_source(map_function(halve, "float32")), tc.get_codegen("cuda.fdividef")
    assert torch.equal(run_map(halve, X), X / 2)
    with tc.override_codegen("cuda.fdividef", subtract):
        assert torch.equal(run_map(halve, X), X - 2)
    with pytest.raises(KeyError), tc.override_codegen("cuda.fdividef", subtract):
        raise KeyError
    assert torch.equal(run_map(halve, X), X / 2)
    assert tc.get_codegen("cuda.fdividef") is codegen
    assert stock_source(map_function(halve, "float32")) == before


def test_overrides_nest_and_reach_the_kernel_library():
    def constant(x: tc.f32) -> tc.f32:
        return tc.asm("mov.f32 $out, 0.25;")

    x = torch.zeros(1, 8, dtype=torch.float16)
    assert tc.kernels.softmax(x).unique() == 0.125
    with tc.override_codegen("cuda.tc.rcp_approx", constant):
        with tc.override_codegen("cuda.tc.rcp_approx", times(2)):
            assert tc.kernels.softmax(x).unique() == 16
        assert tc.kernels.softmax(x).unique() == 0.25
    assert tc.kernels.softmax(x).unique() == 0.125


def test_only_an_existing_op_can_be_overridden_for_a_while():
    with pytest.raises(tc.RegistrationError, match="no op"), tc.override_codegen("cuda.absent", times(2)):
        pass


def test_another_backend_is_kept_apart():
    tc.register_codegen("cuda.two_backends")(times(2))
    tc.register_codegen("cuda.two_backends", backend="rocm")(times(9))
    only_rocm = tc.register_codegen("cuda.only_rocm", backend="rocm")(times(9))
    assert torch.equal(run_map(T.cuda.two_backends, X), 2 * X)
    assert tc.get_codegen("cuda.only_rocm", backend="rocm") is not None
    assert tc.get_codegen("cuda.only_rocm") is None
    assert tvm_ffi.get_global_func("tirx.intrinsics.cuda.get_codegen")("tirx.cuda.only_rocm") is None
    with pytest.raises(tc.Error, match="rocm"):
        only_rocm(1.0)


def test_the_ffi_global_serves_ours_and_falls_through_to_tvm():
    lookup = tvm_ffi.get_global_func("tirx.intrinsics.cuda.get_codegen")
    tc.register_codegen("cuda.through_ffi")(times(7))
    call, _ = lookup("tirx.cuda.through_ffi")([T.float32(1)])
    assert call.op.name == "tirx.cuda.func_call"
    assert "x * 7" in call.args[-1].value
    assert "__fdividef" in lookup("tirx.cuda.fdividef")([T.float32(1), T.float32(2)])[0].args[-1].value
    assert tc.get_codegen("cuda_fdividef") is tvm_registry.CODEGEN_REGISTRY["tirx.cuda.fdividef"]


def test_older_code_may_still_set_the_ops_attributes():
    tvm.ir.register_op_attr("tirx.cuda.old_style", "TCallEffectKind", 3)
    tc.register_codegen("cuda_old_style")(times(2))
    tvm.ir.register_op_attr("tirx.cuda.old_style", "TScriptPrinterName", "cuda.old_style")
    assert torch.equal(run_map(lambda x: T.call_intrin("float32", "tirx.cuda_old_style", x), X), 2 * X)


def test_pickling():
    intrinsic = tc.register_codegen("cuda.pickled")(times(2))
    assert pickle.loads(pickle.dumps(intrinsic)) is intrinsic
    function = pickle.loads(pickle.dumps(map_function(intrinsic, "float32")))
    kernel, out = pickle.loads(pickle.dumps(tc.build(function))), torch.zeros(32)
    kernel(X, out)
    assert torch.equal(out, 2 * X)
