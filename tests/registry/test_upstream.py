"""A tree of TVM's own codegens ports by changing its imports."""

import inspect
import re

import pytest
import torch
from tvm.backend.cuda.cpp import builtins
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import run_map
from tirx_cuda.tvm_compat.ops import TVM_CODEGENS

X = torch.arange(32.0)
IMPORTS = {
    "from ..codegen.registry import register_codegen": "from tirx_cuda import register_codegen",
    "from ..codegen.schema import device_intrinsic": "from tirx_cuda import device_intrinsic",
    "from ..codegen.utils": "from tvm.backend.cuda.codegen.utils",
}
REGISTRATION = r'((?:device_intrinsic|register_codegen)\(\s*"cuda_)(\w+)'


@pytest.fixture(scope="module")
def ported():
    source = inspect.getsource(builtins)
    for old, new in IMPORTS.items():
        source = source.replace(old, new)
    exec(compile(re.sub(REGISTRATION, r"\1ported_\2", source), "ported.py", "exec"), {"__name__": "ported"})
    return [name for _, name in re.findall(REGISTRATION, source)]


def test_every_one_of_tvms_builtins_is_ported(ported):
    starts = ("device_intrinsic(", "@register_codegen(")
    assert len(ported) == sum(line.startswith(starts) for line in inspect.getsourcelines(builtins)[0]) > 30
    x, pointer = T.float32(1), T.handle()
    arguments = {
        "warp_reduce": [x, "sum", 32],
        "cta_reduce": [x, "max", 4, pointer],
        "ldg": [pointer, "float32"],
        "atomic_add": [pointer, x],
        "atomic_cas": [pointer, x, x],
    }
    for name in ported:
        assert isinstance(getattr(T.cuda, f"ported_{name}"), tc.Intrinsic)
        args = arguments.get(name, [])
        ours, our_tags = tc.CODEGEN_REGISTRY[f"tirx.cuda_ported_{name}"](args)
        theirs, their_tags = TVM_CODEGENS[f"tirx.cuda_{name}"](args)
        assert ours.args[-1].value.replace("ported_", "") == theirs.args[-1].value
        assert (ours.ty, our_tags) == (theirs.ty, their_tags)


def test_a_sample_of_them_runs_beside_tvms_own(ported):
    @T.prim_func
    def kernel(A: T.Buffer((64,), "float32"), B: T.Buffer((7, 64), "float32"), C: T.Buffer((1,), "int32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([64])
        scratch = T.alloc_shared((2,), "float32")
        x = T.cuda.ported_ldg(A.ptr_to([t]), "float32")
        B[0, t] = T.cuda.ported_warp_reduce(x, "sum", 32) - T.cuda.warp_reduce(x, "sum", 32) / 2
        B[1, t] = T.cuda.ported_cta_reduce(x, "max", 2, scratch.ptr_to([0]))
        B[2, t] = T.cuda.ported_float2_y(T.cuda.ported_make_float2(x, -x))
        B[3, t] = T.Cast("float32", T.cuda.ported_ffs_u32(T.Cast("uint32", t)))
        B[4, t] = T.cuda.ported_uint_as_float(T.cuda.ported_float22bfloat162_rn(T.float32(0), x))
        B[5, t] = T.cuda.ported_half2float(T.Cast("float16", x))
        B[6, t] = T.Cast("float32", T.cuda.ported_syncthreads_or(T.Cast("int32", t == 5)))
        T.cuda.ported_cta_sync()
        T.cuda.ported_atomic_add(C.ptr_to([0]), t)

    x, out, total = torch.arange(64.0), torch.zeros(7, 64), torch.zeros(1, dtype=torch.int32)
    tc.build(kernel)(x, out, total)
    lowest = torch.tensor([(t & -t).bit_length() for t in range(64)])
    sums = x.view(2, 32).sum(1).repeat_interleave(32)
    assert torch.equal(out, torch.stack([sums / 2, x * 0 + 63, -x, lowest, x, x, x * 0 + 1]))
    assert total == 2016


def test_device_intrinsic_takes_attributes_and_our_options():
    op = tc.device_intrinsic(
        "ptx.group.plus",
        helper_name=lambda x, n: f"plus_{int(n)}",
        c_signature="(float x)",
        body=lambda x, n: f"return x + {int(n)};",
        n_attrs=1,
        return_type="float",
        arch="sm_80",
        pure=True,
    )
    assert torch.equal(run_map(lambda x: op(x, 2) * T.ptx.group.plus(x, 3), X, lanes=4), (X + 2) * (X + 3))
    with pytest.raises(tc.RegistrationError, match=r"already defined by device_intrinsic at .*test_upstream"):
        tc.device_intrinsic("ptx.group.plus", body="")
    with pytest.raises(tc.RegistrationError, match="c_sig"):
        tc.device_intrinsic("cuda_misspelt", c_sig="()", body="")


def test_one_codegen_calls_another():
    @tc.register_codegen("_inner_impl")
    def inner(x, mode, n):
        source = f"__device__ float inner(float x) {{ return x {'+' if mode == 'add' else '?'} {n}; }}"
        return T.cuda.func_call("inner", x, source_code=source, return_type="float32")

    @tc.register_codegen("cuda.typed_inner")
    def typed(x: tc.f32, y: tc.f32, n: int = 4) -> tc.f32:
        return tc.cpp("return twice(x) + y + n;", helpers="__device__ float twice(float x) { return 2 * x; }")

    callers = [
        lambda x: tc.CODEGEN_REGISTRY["tirx._inner_impl"]([x, "add", 2]),
        lambda x: inner([x, "add", 3])[0],
        lambda x: tc.CODEGEN_REGISTRY["tirx.cuda_typed_inner"]([x, 0.5]),
        lambda x: tc.CODEGEN_REGISTRY["tirx.cuda_uint_as_float"]([T.reinterpret("uint32", x)]),
    ]
    ops = [tc.register_codegen(f"cuda_caller_{n}")(caller) for n, caller in enumerate(callers)]
    assert torch.equal(run_map(lambda x: sum(op(x) * 10**n for n, op in enumerate(ops)), X), 1211 * X + 482)
    assert "tirx.cuda_uint_as_float" not in tc.CODEGEN_REGISTRY
    with pytest.raises(KeyError):
        tc.CODEGEN_REGISTRY["tirx.cuda_nothing"]
