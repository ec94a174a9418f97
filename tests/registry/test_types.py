"""Packed fp8 and fp4, the e8m0 scale, read-only pointers, and lists of architectures."""

import pytest
import torch
from tvm.script import tirx as T

import tirx_cuda as tc
from tests.support import run_map

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLACKWELL = ["sm_100f", "sm_120f"]


@tc.register_codegen("ptx.to_fp4", arch=BLACKWELL)
def to_fp4(p: tc.ptr(tc.f32, readonly=True)) -> tc.e2m1x2:
    return tc.asm(".reg .f32 a, b; ld.v2.f32 {a, b}, [$p]; cvt.rn.satfinite.e2m1x2.f32 $out, b, a;")


@tc.register_codegen("ptx.from_fp4", arch=BLACKWELL)
def from_fp4(pair: tc.e2m1x2) -> tc.f16x2:
    return tc.asm("cvt.rn.f16x2.e2m1x2 $out, $pair;")


@T.prim_func
def through_fp4(A: T.Buffer((16,), "float32"), B: T.Buffer((8,), "uint8"), C: T.Buffer((16,), "float16")):
    T.device_entry()
    T.cta_id([1])
    t = T.thread_id([8])
    pair = to_fp4(A.ptr_to([2 * t]))
    B[t] = T.reinterpret("uint8", pair)
    C[T.Ramp(2 * t, 1, 2)] = from_fp4(pair)


@pytest.mark.parametrize("arch", ["sm_100a", "sm_121a"])
def test_fp4_pairs_on_each_listed_family(arch):
    codes, values = torch.empty(8, dtype=torch.uint8), torch.empty(16, dtype=torch.float16)
    tc.build(through_fp4, arch)(FP4 * 1.05, codes, values)
    assert codes.tolist() == [0x10 + 0x22 * i for i in range(8)]
    assert torch.equal(values.float(), FP4)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100", "sm_110a"])
def test_a_target_outside_the_list_is_refused(arch):
    with pytest.raises(tc.ArchError, match=f"needs sm_100f or sm_120f, but the target is {arch}"):
        tc.build(through_fp4, arch)


@pytest.mark.parametrize("arch", [[], ["sm_80", "hopper"], [80]])
def test_a_bad_list_is_refused(arch):
    with pytest.raises(tc.Error, match="bad_list"):
        tc.register_codegen("ptx.bad_list", arch=arch)(to_fp4)


@pytest.mark.parametrize(
    ("pair", "dtype"), [(tc.e4m3x2, torch.float8_e4m3fn), (tc.e5m2x2, torch.float8_e5m2)]
)
def test_fp8_pairs(pair, dtype):
    @tc.register_codegen(f"ptx.to_{pair.name}", arch="sm_89")
    def narrow(x: tc.f32) -> pair:
        return tc.asm(f"cvt.rn.satfinite.{pair.name}.f32 $out, 1.0, $x;")

    @tc.register_codegen(f"cuda.sum_of_{pair.name}")
    def total(p: pair) -> tc.f32:
        return tc.cpp("float2 v = float2(p); return v.x - v.y;")

    x = torch.linspace(-40, 40, 32)
    assert torch.equal(run_map(lambda x: total(narrow(x)), x), x.to(dtype).float() - 1)


def test_e8m0():
    @tc.register_codegen("ptx.scale_of", arch=BLACKWELL)
    def scale_of(x: tc.f32) -> tc.e8m0:
        return tc.asm("cvt.rp.satfinite.ue8m0x2.f32 $out, $x, $x;")

    x = torch.linspace(0.01, 100, 32)
    scales = run_map(scale_of, x, torch.float8_e8m0fnu, "sm_100a")
    assert torch.equal(scales.float(), x.log2().ceil().exp2())


@pytest.mark.parametrize(
    "template",
    [
        "st.f32 [$p+4], $x;",
        "atom.add.f32 _, [$p], $x;",
        "cp.async.bulk.global.shared::cta.bulk_group [$p], [0], 16;",
    ],
)
def test_a_template_may_not_write_through_a_readonly_pointer(template):
    with pytest.raises(tc.RegistrationError, match=r"writes through \$p, which is readonly"):

        @tc.register_codegen("ptx.writes_anyway")
        def writes(p: tc.ptr(tc.f32, readonly=True), x: tc.f32) -> None:
            return tc.asm(template)


def copying(op):
    @T.prim_func
    def kernel(W: T.Buffer((32,), "uint32"), Y: T.Buffer((32,), "uint32")):
        T.device_entry()
        T.cta_id([1])
        t = T.thread_id([32])
        op(Y.ptr_to([t]), W.ptr_to([t]))

    return tc.build(kernel)


def test_nor_may_cpp():
    @tc.register_codegen("cuda.swaps_anyway")
    def swaps(y: tc.ptr(tc.u32), w: tc.ptr(tc.u32, readonly=True)) -> None:
        return tc.cpp("*w = *y;")

    with pytest.raises(tc.BuildError, match="modifiable"):
        copying(swaps)


@pytest.mark.parametrize("given", [torch.int32, torch.uint8])
@pytest.mark.parametrize("inline", ["__forceinline__", "__noinline__"])
def test_weights_are_neither_copied_nor_marked_as_written(given, inline):
    @tc.register_codegen("cuda.copies")
    def copies(y: tc.ptr(tc.u32), w: tc.ptr(tc.u32)) -> None:
        helper = f"__device__ {inline} void put(unsigned* y, const unsigned* w) {{ *y = *w + 1; }}"
        return tc.cpp("put(y, w);", helpers=helper)

    kernel, weights = copying(copies), torch.arange(32, dtype=torch.int32).view(given).view(2, -1)

    def layer(w):
        y = torch.empty(32, dtype=torch.uint32)
        kernel(w.view(torch.uint32).view(-1), y)
        return y

    with tc.emulator.record() as launches:
        y = tc.compile(layer, device="emulator")(weights)
    assert len(launches) == 1
    assert y.tolist() == layer(weights).tolist() == list(range(1, 33))
    assert weights._version == 0
    assert layer(weights)._version == 1
