"""Products and pipelines of tiles against float64, on each kind of tensor core."""

import pytest
import torch
import tvm
from tvm.script import ir as I
from tvm.script import tirx as T
from tvm.script.ir_builder import IRBuilder

import tirx_cuda as tc
from tests.kernels.support import held_to_standard
from tirx_cuda import tile
from tirx_cuda.compiler import program

ARCHS = ["sm_80", "sm_90a", "sm_100a"]
each_arch = pytest.mark.parametrize("arch", ARCHS)


def small(*shape, dtype="float16"):
    """Integers, whose sums are exact."""
    values = torch.randint(-3, 4, shape, generator=torch.manual_seed(sum(shape)))
    return values.to(getattr(torch, dtype))


def matmul(m, n, k, dtype="float16", box=(128, 64), transposed="b", out="float32", **block):
    """It stores A as [K, M] if "a" is transposed, and B as [N, K] if "b" is."""
    depth = 128 // getattr(torch, dtype).itemsize
    order_a, order_b = -1 if "a" in transposed else 1, -1 if "b" in transposed else 1
    sums, rows, columns = "int32" if dtype == "int8" else "float32", *box

    def oriented(x, order):
        return x.T if order < 0 else x

    def stored(pair, order):
        return pair[::order]

    @T.prim_func
    def kernel(
        A: T.Buffer(stored((m, k), order_a), dtype),
        B: T.Buffer(stored((k, n), order_b), dtype),
        C: T.Buffer((m, n), out),
    ):
        a, b = tile.Boxes(A, stored((rows, depth), order_a)), tile.Boxes(B, stored((depth, columns), order_b))
        c = tile.staged(C) if out == "float16" else C
        T.device_entry()
        first = T.cta_id([2])
        warps = tile.Block(producer=True, **block)
        ring, schedule = tile.Pipeline(a, b, stages=2), tile.Schedule((m, n), box)
        with warps.producer():
            for number in range(first, schedule.count, 2):
                row, column = schedule.corner(number)
                for at in range(0, k, depth):
                    ring.load(a[stored((row, at), order_a)], b[stored((at, column), order_b)])
        with warps.consumers():
            acc = tile.Accumulator(box, sums)
            for number in range(first, schedule.count, 2):
                for at in range(0, k, depth):
                    with ring.next() as (x, y):
                        acc.start_mma(oriented(x, order_a), oriented(y, order_b), at > 0)
                acc.wait()
                tile.store(c, schedule.corner(number), acc)

    def check(build):
        a, b = small(m, k, dtype=dtype), small(k, n, dtype=dtype)
        c = torch.full((m, n), 99, dtype=getattr(torch, out))
        build(kernel)(oriented(a, order_a).contiguous(), oriented(b, order_b).contiguous(), c)
        assert torch.equal(c.double(), a.double() @ b.double())

    return kernel, check


@pytest.mark.sampled(5)
@each_arch
@pytest.mark.parametrize(
    "options",
    [
        {"warps": 8, "out": "float16"},
        {"warps": 4, "transposed": "a", "dtype": "bfloat16", "box": (128, 64)},
        {"warps": 8, "box": (256, 48), "across": 1},
        pytest.param(
            {"warps": 4, "box": (256, 64), "out": "float16", "transposed": ""}, marks=pytest.mark.slow
        ),
        pytest.param({"warps": 8, "dtype": "int8", "out": "int32", "across": 2}, marks=pytest.mark.slow),
        pytest.param(
            {"warps": 8, "dtype": "float32", "transposed": "a", "box": (128, 32)}, marks=pytest.mark.slow
        ),
        pytest.param({"warps": 8, "dtype": "float32", "box": (128, 32)}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_persistent_gemm_with_ragged_edges(arch, options):
    _, check = matmul(264, 136, 272, **options)
    with held_to_standard(seed=1):
        check(lambda kernel: tc.build(kernel, arch))


@pytest.mark.parametrize(
    ("arch", "instruction"),
    [
        ("sm_89", "mma.sync"),
        ("sm_90", "mma.sync"),
        ("sm_90a", "wgmma"),
        ("sm_103a", "tcgen05.mma"),
        ("sm_120a", "mma.sync"),
    ],
)
def test_one_function_is_parsed_again_for_each_target(arch, instruction):
    kernel, check = matmul(128, 64, 256, "float8_e4m3fn", warps=8)
    assert instruction in tc.build(kernel, arch).ptx
    check(lambda kernel: tc.build(kernel, arch))


def test_in_a_module_and_under_stock_compile():
    kernel, _ = matmul(128, 64, 64, warps=8)
    module = tvm.IRModule({"main": kernel.with_attr("global_symbol", "main")})
    assert "tcgen05" in tc.build(module, "sm_100a").ptx
    with tc.emulate("sm_80"):
        built = tvm.compile(module, target="cuda", tir_pipeline="tirx")
        a, c = small(128, 64), torch.zeros(128, 64, device="cuda")
        built(a.cuda(), a[:64].cuda(), c)
        assert torch.equal(c.cpu(), a.float() @ a[:64].float().T)

    @I.ir_module
    class Module:
        @T.prim_func
        def main(A: T.Buffer((1,), "int32")):
            T.device_entry()
            T.cta_id([1])
            A[T.thread_id([1])] = tile.target().capability

    tc.build(Module, "sm_86")(found := torch.zeros(1).int())
    assert found.item() == 86


def test_it_is_cached_on_disk(monkeypatch):
    first = tc.build(matmul(128, 64, 128, warps=4)[0], "sm_80")
    monkeypatch.setattr(program, "_compile", None)
    assert tc.build(matmul(128, 64, 128, warps=4)[0], "sm_80").cubin == first.cubin


@pytest.mark.parametrize("arch", ARCHS[1:])
def test_a_cluster_shares_its_loads(arch):
    @T.prim_func
    def kernel(
        A: T.Buffer((256, 320), "float16"),
        B: T.Buffer((64, 320), "float16"),
        C: T.Buffer((256, 64), "float32"),
    ):
        a, b = tile.Boxes(A, (128, 64)), tile.Boxes(B, (64, 64), shared_by=2)
        T.device_entry()
        row = T.cta_id([2]) * 128
        block = tile.Block(warps=8, producer=True, cluster=2)
        ring = tile.Pipeline(a, b, stages=2)
        with block.consumers():
            acc = tile.Accumulator((128, 64))
            for _ in range(5):
                with ring.next() as (x, y):
                    acc.mma(x, y.T)
            tile.store(C, (row, 0), acc)
        with block.producer():
            for k in range(0, 320, 64):
                ring.load(a[row, k], b[0, k])

    a, b, c = small(256, 320), small(64, 320), torch.zeros(256, 64)
    with held_to_standard(seed=2) as (profiles, _):
        tc.build(kernel, arch)(a, b, c)
    assert torch.equal(c, a.float() @ b.float().T)
    assert profiles[0].global_bytes_read == a.nbytes + b.nbytes


@each_arch
def test_a_block_with_no_roles_loads_for_itself(arch):
    @T.prim_func
    def kernel(A: T.Buffer((48, 256), "float16"), C: T.Buffer((48, 48), "float32")):
        a = tile.Boxes(A, (48, 64))
        T.device_entry()
        T.cta_id([1])
        tile.Block(warps=3)
        ring, acc = tile.Pipeline(a, stages=2), tile.Accumulator((48, 48))
        ring.load(a[0, 0])
        for k in range(64, 320, 64):
            if k < 256:
                ring.load(a[0, k])
            with ring.next() as x:
                acc.mma(x, x.T)
        tile.store(C, (0, 0), acc)

    a, c = small(48, 256), torch.zeros(48, 48)
    with held_to_standard(seed=3):
        tc.build(kernel, arch)(a, c)
    assert torch.equal(c, a.float() @ a.float().T)


@pytest.mark.sampled(3)
@each_arch
def test_a_result_goes_through_shared_memory_into_the_next_product(arch):
    """Three products take turns in one buffer, and two others are in flight at once."""

    @T.prim_func
    def kernel(
        A: T.Buffer((128, 64), "float16"), P: T.Buffer((64, 64), "float16"), C: T.Buffer((128, 64), "float32")
    ):
        a, p = tile.Boxes(A, (128, 64)), tile.Boxes(P, (64, 64))
        T.device_entry()
        T.cta_id([1])
        block = tile.Block(warps=8, producer=True)
        with block.producer():
            pass
        with block.consumers():
            x, permutation, turns = tile.copy(a[0, 0]), tile.copy(p[0, 0]), tile.Turns()
            for _ in range(3):
                tile.store(x, tile.dot(x, permutation) + 1)
            left, right, held = tile.Accumulator((128, 64)), tile.Accumulator((128, 64)), tile.load(x)
            with turns.take():
                left.start_mma(x, permutation)
                right.start_mma(held, permutation.T)
            left.wait()
            doubled = left * 2
            right.wait()
            tile.store(C, (0, 0), doubled + right + x[5, 7])

    a, p, c = small(128, 64), torch.eye(64).roll(3, 0), torch.zeros(128, 64)
    with tc.emulator.options(seed=4):
        tc.build(kernel, arch)(a, p.half(), c)
    x = a.float() @ p @ p @ p + 3
    assert torch.equal(c, 2 * x @ p + x @ p.T + x[5, 7])


def test_the_same_operations_work_under_a_builder():
    with IRBuilder() as builder, tvm.tirx.script.builder.prim_func():
        T.func_name("doubling")
        A = T.arg("A", T.Buffer((64, 64), "float32"))
        T.device_entry()
        T.cta_id([1])
        tile.Block()
        x = tile.load(A, (0, 0), (64, 64))
        with T.serial(3) as i:
            x *= 2
            inner = T.Cast("float32", i) + x
            x.assign(inner)
        with pytest.raises(tc.OperandError, match="made in a loop or a branch that has ended"):
            inner + 1
        tile.store(A, (0, 0), x)
    a = small(64, 64, dtype="float32")
    tc.build(builder.get())(found := a.clone())
    assert torch.equal(found, a * 8 + 4)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("arch", [*ARCHS, "sm_120a"])
def test_a_box_keeps_its_corner_a_stage_can_be_written_and_any_number_is_a_condition(arch):
    @T.prim_func
    def kernel(A: T.Buffer((128, 192), "float16"), C: T.Buffer((128, 128), "float32")):
        a = tile.Boxes(A, (128, 64))
        T.device_entry()
        T.cta_id([1])
        block = tile.Block(warps=8, producer=True)
        ring = tile.Pipeline(a, stages=2)
        with block.producer():
            column = 0
            while column < 192:
                box = a[0, column]
                column += 64
                ring.load(box)
        with block.consumers():
            acc = tile.Accumulator((128, 128))
            acc += 7
            for trip in range(3):
                with ring.next() as x:
                    acc.mma(x, x.T, trip)
                    tile.store(x, tile.load(x) + 1)
                    acc.mma(x, x.T, 1)
            tile.store(C, (0, 0), acc)

    a, c = small(128, 192), torch.zeros(128, 128)
    with tc.emulator.options(seed=5):
        tc.build(kernel, arch)(a, c)
    a = a.float()
    assert torch.equal(c, a @ a.T + (a + 1) @ (a + 1).T)


def test_a_loop_that_may_have_no_trip_keeps_wgmma_in_flight():
    @T.prim_func
    def kernel(A: T.Buffer((256, 256), "float16"), C: T.Buffer((256, 256), "float32"), depth: T.int32):
        a, b = tile.Boxes(A, (128, 64)), tile.Boxes(A, (256, 64), shared_by=2)
        T.device_entry()
        row = T.cta_id([2]) * 128
        block = tile.Block(warps=8, producer=True, cluster=2)
        ring = tile.Pipeline(a, b, stages=3)
        with block.producer():
            for k in range(0, depth, 64):
                ring.load(a[row, k], b[0, k])
        with block.consumers():
            acc = tile.Accumulator((128, 256))
            for _ in range(0, depth, 64):
                with ring.next() as (x, y):
                    acc.start_mma(x, y.T)
            acc.wait()
            tile.store(C, (row, 0), acc)

    a, c = small(256, 256), torch.ones(256, 256)
    for depth in (0, 192):
        with held_to_standard():
            tc.build(kernel, "sm_90a")(a, c, depth)
        assert torch.equal(c, a[:, :depth].float() @ a[:, :depth].float().T)
